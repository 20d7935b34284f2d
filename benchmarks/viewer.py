"""How long the viewer takes on a dump. It needs playwright, and Chromium on the PATH."""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

ROUNDS = 3

# The second frame comes after the first has been painted.
_PAINTED = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"


def viewer_seconds(dump: str | Path) -> dict[str, float]:
    """Medians: the overview and the export as whole commands, and the page until it is painted."""
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder) / "dump.html"
        return {
            "terminal": _median(lambda: _command_seconds(dump)),
            "export": _median(lambda: _command_seconds(dump, "--html", page)),
            "page": _page_seconds(page),
        }


def _median(measure: Callable[[], float]) -> float:
    return statistics.median(measure() for _ in range(ROUNDS))


def _command_seconds(*arguments: str | Path) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-m", "graphsplit", "view", *arguments]
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start


def _page_seconds(path: Path) -> float:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))

        def measure() -> float:
            page = browser.new_page()
            start = time.perf_counter()
            page.goto(path.as_uri())
            page.wait_for_selector("[role=tabpanel]")
            page.evaluate(_PAINTED)
            seconds = time.perf_counter() - start
            page.close()
            return seconds

        return _median(measure)
