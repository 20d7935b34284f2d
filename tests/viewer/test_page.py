"""The exported page, in Chromium."""

import shutil

import pytest

from graphsplit.viewer.cli import main
from tests.viewer import samples

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
if CHROMIUM is None:
    pytest.skip("needs Chromium on the PATH, such as Debian's `chromium`", allow_module_level=True)

# After the skip, since a machine with no browser may lack playwright too.
from playwright.sync_api import expect, sync_playwright  # noqa: E402


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a dump's page. It must load nothing, and report no error or breach of its policy."""
    page, path = browser.new_page(viewport={"width": 1366, "height": 768}), tmp_path / "page.html"
    page.set_default_timeout(10_000)
    complaints, requests = [], []
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("request", lambda request: requests.append(request.url))

    def open_page(dump, *flags, tab=None):
        dump = dump.write(tmp_path) if isinstance(dump, samples.Lines) else dump
        assert main(["view", str(dump), *map(str, flags), "--html", str(path)]) == 0
        page.goto(path.as_uri())
        if tab:
            page.get_by_role("tab", name=tab).click()
        return page

    yield open_page
    page.close()
    assert (complaints, {url.partition("#")[0] for url in requests}) == ([], {path.as_uri()})


def widths(page, lane):
    blocks = page.locator(f'.strip [data-lane="{lane}"] .block')
    return blocks.evaluate_all("all => all.map(block => block.getBoundingClientRect().width)")


def visit_everything(page):
    """The text of each tab of each graph."""
    return page.evaluate("""() => {
        const all = (selector) => [...document.querySelectorAll(selector)].map((each) => each.id);
        return all(".graphs button").flatMap((graph) => all("[role=tab]").map((tab) => {
            document.getElementById(graph).click();
            document.getElementById(tab).click();
            return document.body.querySelector("main").textContent;
        }));
    }""")


def test_strips_are_drawn_to_time(opened):
    page = opened(samples.model(8, sizes=2), tab="Pieces")
    host, gpu = widths(page, "host"), widths(page, "GPU")
    scale = host[2] / 80
    assert host[:3] == pytest.approx([6 * scale, 4 * scale, 80 * scale], rel=0.02)
    assert gpu[:3] == pytest.approx([2 * scale, 60 * scale, 20 * scale], rel=0.02)
    page.get_by_label("Zoom in").click()
    assert widths(page, "host")[2] == pytest.approx(2 * host[2], rel=0.02)
    page.get_by_role("tab", name="Tapes").click()
    expect(page.locator(".small-strip .lane")).to_have_count(8)
    page.get_by_role("button", name="2: full").click()
    assert len(widths(page, "GPU")) == 2


def test_a_click_shows_a_piece_beside_its_source(opened):
    page = opened(samples.model(8, sizes=1), tab="Pieces")
    page.locator('[data-lane="GPU"] .block.graph').nth(4).click()
    expect(page.locator(".detail h2")).to_have_text("piece 4")
    source, fx = (page.get_by_role("region", name=name) for name in ("Source", "FX"))
    expect(source.locator(".marked")).to_have_text("x = step_14(x)")
    expect(fx).to_contain_text("out_4 = aten.relu")
    assert source.bounding_box()["y"] == fx.bounding_box()["y"]
    page.get_by_role("button", name="Inductor code").click()
    expect(page.get_by_role("region", name="Inductor code")).to_contain_text("triton_fused_4")
    page.get_by_label("Next twin").click()
    expect(page.locator(".detail")).to_contain_text("twin 2 of 2")


def test_keyboard(opened):
    page = opened(samples.model(8, sizes=1))
    # The search box, two graphs, the tabs, the tape, two zoom buttons, then the strip.
    for key in ["Tab"] * 4 + ["ArrowRight"] + ["Tab"] * 4 + ["Home", "ArrowRight", "ArrowRight"]:
        page.keyboard.press(key)
    expect(page.locator(".detail h2")).to_have_text("demo::linear")
    for key in ["Shift+Tab"] * 4 + ["ArrowRight", "ArrowRight"]:
        page.keyboard.press(key)
    expect(page.get_by_role("tab", name="Passes")).to_be_focused()
    expect(page.locator(".line.added")).to_have_text("out_3 = gated(q_3, gate_3)")
    expect(page.locator(".panel")).to_contain_text("near miss: another eps")
    page.keyboard.type("/FUSED_5")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(page.locator(".line.found")).to_have_text("def triton_fused_5(): ...")


def test_a_deep_model_is_drawn_as_it_comes_into_view(opened):
    page = opened(samples.model(480), tab="Pieces")
    expect(page.locator(".repeat > b").first).to_have_text("\u00d7119")
    assert page.locator("*").count() < 5000
    page.get_by_role("tab", name="Traced").click()
    page.locator(".listing").evaluate("listing => listing.scrollTop = listing.scrollHeight")
    expect(page.get_by_text("return last_line")).to_be_in_viewport()
    assert page.locator(".line").count() < 500
    page.get_by_label("Search").fill("y_300_9 =")
    page.keyboard.press("Enter")
    expect(page.locator(".line.found")).to_be_in_viewport()


def test_problems_are_shown_with_their_fix(opened):
    page = opened(samples.troubled())
    expect(page.locator(".verdict")).to_contain_text("Largest obstacle (error): out of memory")
    page.locator(".notice.error summary").click()
    expect(page.get_by_text("Traceback: here")).to_be_visible()
    page.get_by_role("button", name="graph 2: sample").click()
    expect(page.locator(".panel")).to_contain_text("No tape was recorded: out of memory")
    expect(page.locator(".prose")).to_contain_text("Fix: keep a tensor.")


def test_names_stay_text(opened):
    page = opened(samples.awkward())
    assert all("</script><!--<script><img src=x" in text for text in visit_everything(page))
    page.get_by_label("Search").fill("<img")
    expect(page.locator(".results mark").first).to_have_text("<img")
    assert page.locator("img").count() == 0
    assert page.title() == "graphsplit: run-a.jsonl"


def test_version_1_in_light_and_dark(opened):
    page = opened(samples.FROZEN)
    page.get_by_role("tab", name="Pieces").click()
    page.get_by_role("button", name="Inductor code").click()
    text = "".join(visit_everything(page))
    for part in ("demo::gated", "async_compile", "__compiled_fn", "LOAD_FAST", "not capturing"):
        assert part in text
    assert "NaN" not in text
    assert "undefined" not in text
    colours = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colours.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(colours) == 2


def test_a_tape_without_times_is_drawn_in_order(opened):
    lines = samples.model(4, sizes=1)
    lines[:] = [line for line in lines if line["kind"] != "timing"]
    page = opened(lines, tab="Pieces")
    assert len(widths(page, "order")) == 17
    expect(page.get_by_text("not timed")).to_be_visible()


def test_a_dump_with_gpu_times(opened):
    page = opened(samples.ON_GPU)
    expect(page.locator(".verdict")).to_contain_text("96% of calls replayed (96 of 100, ")
    # The op after the graph break takes most of the GPU's time, though it is in the second graph.
    row = page.get_by_role("row").filter(has_text="demo::retrieve")
    expect(row).to_contain_text("4812.6 ms29.3 ms44%")
    row.get_by_role("link", name="demo::retrieve").click()
    expect(page.locator(".lane-names")).to_have_text("host313 \u00b5sGPU623 \u00b5s")
    host, gpu = widths(page, "host"), widths(page, "GPU")
    assert sum(gpu) / sum(host) == pytest.approx(623 / 313, rel=0.01)
    assert max(gpu) == page.locator('[data-lane="GPU"] .selected').bounding_box()["width"]


def test_a_notice_has_its_line_a_link_and_a_fix_on_the_opening_view(opened):
    page = opened(samples.ON_GPU)
    for text in ("if x.isnan().any().item():", "keep the value as a tensor"):
        expect(page.locator(".notice p").filter(has_text=text)).to_be_in_viewport()
    page.locator(".notice").get_by_role("link", name="model.py:31").click()
    expect(page.locator(".line.found")).to_contain_text("x.isnan()")
    expect(page.locator(".line.found")).to_be_in_viewport()


def test_the_address_keeps_the_place(opened):
    page = opened(samples.model(8, sizes=1))
    page.get_by_label("Search").fill("triton_fused_5")
    page.keyboard.press("Enter")
    found = page.url
    page.reload()
    expect(page.locator(".line.found")).to_have_text("def triton_fused_5(): ...")
    page.get_by_role("button", name="piece 1").click()
    page.go_back()
    expect(page.locator(".line.found")).to_be_visible()
    page.go_back()
    expect(page.locator(".verdict")).to_be_visible()
    page.goto(found)
    expect(page.locator(".detail h2")).to_have_text("piece 5")
    page.goto(found.partition("#")[0] + "#tab=constructor&graph=9&step=999&entry=-1&file=99")
    expect(page.locator(".verdict")).to_be_visible()


def test_search_counts_what_it_does_not_list(opened):
    page = opened(samples.ON_GPU)
    results = page.locator(".results button")
    page.get_by_label("Search").fill("demo.attention(")
    expect(results.filter(has_text="traced")).to_have_count(6)
    page.get_by_label("Search").fill("demo::attention")
    expect(results.first).to_contain_text("\u00d76")
    page = opened(samples.model(48, sizes=1))
    page.get_by_label("Search").fill(".sigmoid()")
    expect(page.get_by_role("status")).to_have_text("26 results, of which 18 are listed")
    results.filter(has_text="4 more").first.click()
    expect(results).to_have_count(12)


def test_code_is_whole_on_a_laptop_and_no_pane_is_empty(opened):
    page = opened(samples.ON_GPU, tab="Pieces")
    for language in ("FX", "Inductor code"):
        page.get_by_role("button", name=language).click()
        assert page.locator(".pane").count() == page.locator(".pane .listing").count() == 2
        assert page.locator(".listing").evaluate_all(
            "all => all.every(each => each.scrollWidth <= each.clientWidth)"
        )
        assert page.get_by_role("region", name=language).bounding_box()["width"] > 700


def test_the_page_shows_a_diff(opened, tmp_path):
    after = samples.model(8, 1, activation="gelu", slowdown=2).write(tmp_path / "after")
    page = opened(samples.model(8, 1), "--diff", after)
    expect(page.locator(".verdict")).to_have_text("Changed: pieces.")
    expect(page.locator(".line.added")).to_contain_text("out_3 = aten.gelu(input_0)")
    expect(page.get_by_role("row").filter(has_text="GPU time").first).to_contain_text("+100%")
    opened(samples.awkward(), "--diff", after)
    expect(page.locator(".panel")).to_contain_text("<img src=x")
    assert page.locator("img").count() == 0
