"""The Python in the README and the docs runs."""

import re
import runpy
from pathlib import Path

import pytest

from tests.support import counting

ROOT = Path(__file__).parents[1]
PAGES = [
    "README.md",
    "docs/usage.md",
    "docs/modes.md",
    "docs/padding.md",
    "docs/passes.md",
    "docs/qwen4exp.md",
]


@pytest.mark.parametrize("page", PAGES)
def test_code_blocks(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    script = tmp_path / "page.py"
    script.write_text("\n".join(blocks))
    with counting() as grown:
        runpy.run_path(str(script))
    assert grown.compiles + grown.replays > 0
