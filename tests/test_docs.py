"""The Python in the README and the docs runs."""

import importlib
import re
from pathlib import Path

import pytest

from graphsplit.counters import listening
from graphsplit.testing.pins import Pins

ROOT = Path(__file__).parents[1]
PAGES = [
    "README.md",
    "docs/usage.md",
    "docs/modes.md",
    "docs/padding.md",
    "docs/passes.md",
    "docs/testing.md",
    "docs/qwen4exp.md",
]


@pytest.mark.parametrize("page", PAGES)
def test_code_blocks(page, tmp_path, monkeypatch):
    text, script = (ROOT / page).read_text(), tmp_path / f"page_{Path(page).stem}.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)))
    monkeypatch.syspath_prepend(tmp_path)
    with listening() as work:
        defined = vars(importlib.import_module(script.stem))
    assert work, "the page should compile or record something"

    # A test on a page must make the pin that the page shows.
    for name in [name for name in defined if name.startswith("test_")]:
        defined[name](graphsplit_pin=Pins(script, name, update=True))
        pin = script.with_suffix(".pins") / f"{name}.txt"
        assert f"```text\n{pin.read_text()}```" in text
