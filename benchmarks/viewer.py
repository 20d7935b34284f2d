"""How long the viewer takes on a dump. It needs playwright, and Chromium on the PATH."""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import graphsplit
from benchmarks.cases import Alone
from benchmarks.decoder import Decoder

ROUNDS = 3
CAPTURE_SIZES = (2, 4, 8, 16)

# The second frame comes after the first has been painted.
_PAINTED = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"


def measure(alone: Alone, layers: int) -> dict[str, float]:
    """Medians: the overview and the export as whole commands, and the page until it is painted."""
    with tempfile.TemporaryDirectory() as folder:
        _dump_decoder(layers, folder)
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
        page = Path(folder) / "dump.html"
        with alone():
            return {
                "dump, MB": size / 1e6,
                "terminal, s": _median(lambda: _command_seconds(folder)),
                "export, s": _median(lambda: _command_seconds(folder, "--html", page)),
                "page, s": _page_seconds(page),
            }


def _dump_decoder(layers: int, folder: str) -> None:
    """Compiled, with a timed tape for each size."""
    model = Decoder(layers, hidden=64, vocabulary=50, context=max(CAPTURE_SIZES))
    fast = graphsplit.wrap(
        model, simulate=True, capture_sizes=CAPTURE_SIZES, dump_dir=folder, dump_timings=True
    )
    with graphsplit.metadata(start=0):
        for size in CAPTURE_SIZES * 3:
            fast(torch.arange(size), torch.arange(size))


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
