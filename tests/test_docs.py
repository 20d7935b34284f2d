"""The Python in the README and the docs runs, and their links lead somewhere."""

import functools
import importlib
import re
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

# Its split ops must be among the marks that each test starts with.
import qwen4exp.model.model  # noqa: F401
from graphsplit.testing.pins import Pins
from graphsplit.testing.steadiness import tracking_activity

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCE_FOLDERS = "graphsplit", "passes", "qwen4exp", "examples", "benchmarks", "tests"


def python_in(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


def prose_in(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_in(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose_in(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def links_in(page):
    prose = re.sub(r"`[^`]*`", "", prose_in(page))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose) if "://" not in link]


def exists(link, folder, page=None):
    name, _, anchor = link.partition("#")
    target = folder / name if name else page
    return target.exists() and (not anchor or anchor in anchors_in(target))


def with_marks(page):
    return pytest.param(page, marks=[pytest.mark.hub] * ("from_pretrained" in python_in(page)))


@pytest.mark.parametrize("page", [*map(with_marks, filter(python_in, PAGES))], ids=lambda p: p.name)
def test_code_blocks(page, tmp_path, monkeypatch):
    # The tests of packaging run the whole of a pretrained model.
    shallow = functools.partial(AutoModelForCausalLM.from_pretrained, num_hidden_layers=2)
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", shallow)
    script = tmp_path / f"page_{page.stem}.py"
    script.write_text(python_in(page))
    monkeypatch.syspath_prepend(tmp_path)
    with tracking_activity() as activity:
        defined = vars(importlib.import_module(script.stem))
    assert activity.work, "the page should compile or record something"

    # A test on a page must make the pin that the page shows.
    for name in [name for name in defined if name.startswith("test_")]:
        defined[name](graphsplit_pin=Pins(script, name, update=True))
        pin = script.with_suffix(".pins") / f"{name}.txt"
        assert f"```text\n{pin.read_text()}```" in page.read_text()


def test_links_lead_somewhere():
    broken = [
        f"{page.name}: {link}"
        for page in PAGES
        for link in links_in(page)
        if not exists(link, page.parent, page)
    ]
    assert not broken, "\n".join(broken)


def test_pages_that_the_source_names_exist():
    broken = [
        f"{file.relative_to(ROOT)}: {link}"
        for folder in SOURCE_FOLDERS
        for file in (ROOT / folder).rglob("*")
        if file.suffix in (".py", ".js", ".css")
        for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", file.read_text())
        if not exists(link, ROOT)
    ]
    assert not broken, "\n".join(broken)
