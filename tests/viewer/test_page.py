"""The exported page, in Chromium."""

import shutil

import pytest

from graphsplit.viewer.page import export
from graphsplit.viewer.reader import open_dump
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
    page, path = browser.new_page(viewport={"width": 1300, "height": 900}), tmp_path / "page.html"
    complaints, requests = [], []
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("request", lambda request: requests.append(request.url))

    def open_page(dump):
        export(open_dump(dump.write(tmp_path) if isinstance(dump, samples.Lines) else dump), path)
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert (complaints, requests) == ([], [path.as_uri()])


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
    page = opened(samples.model(8, sizes=2))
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


def test_a_click_shows_a_piece_side_by_side(opened):
    page = opened(samples.model(8, sizes=1))
    page.locator('[data-lane="GPU"] .block.graph').nth(4).click()
    expect(page.locator(".detail h2")).to_have_text("piece 4")
    panes = [page.get_by_role("region", name=name) for name in ("Source", "FX", "Inductor code")]
    expect(panes[0].locator(".marked")).to_have_text("x = step_14(x)")
    expect(panes[1]).to_contain_text("out_4 = aten.relu")
    expect(panes[2]).to_contain_text("triton_fused_4")
    boxes = [pane.bounding_box() for pane in panes]
    assert len({box["y"] for box in boxes}) == 1
    assert boxes[0]["x"] < boxes[1]["x"] < boxes[2]["x"]
    page.get_by_label("Next twin").click()
    expect(page.locator(".detail")).to_contain_text("twin 2 of 2")


def test_keyboard(opened):
    page = opened(samples.model(8, sizes=1))
    # The search box, two graphs, the tabs, the tape, two zoom buttons, then the strip.
    for key in ["Tab"] * 8 + ["Home", "ArrowRight", "ArrowRight"]:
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
    page = opened(samples.model(480))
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
    page.get_by_role("button", name="graph 2: sample").click()
    page.locator(".notice.error summary").click()
    expect(page.get_by_text("Traceback: here")).to_be_visible()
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
    page = opened(lines)
    assert len(widths(page, "order")) == 17
    expect(page.get_by_text("not timed")).to_be_visible()
