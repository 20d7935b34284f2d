"""Time each entry of a tape, on its first replays."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphsplit import _torch
from graphsplit.runtime.tape import Tape, TapeEntry

TIMED_REPLAYS = 32
_CYCLES_PER_US = 2000
_MAX_HEAD_START_US = 200_000

TimingCallback = Callable[[int, list[float], list[float] | None], None]
"""A function of the number of replays, and each entry's microseconds on host and GPU."""


class TapeTimer:
    """A timer that takes the place of a tape's entries until it has timed them.

    Replays alternate between timing the host and the GPU, since timing either disturbs the other.
    """

    def __init__(self, tape: Tape, gpu: torch.device | None, report: TimingCallback) -> None:
        self._tape, self._entries, self._gpu, self._report = tape, tape.entries, gpu, report
        self._on_host: list[list[float]] = []
        self._on_gpu: list[list[float]] = []
        tape.entries = [self._timed]

    def _timed(self, slots: list[Any]) -> None:
        if self._gpu is not None and len(self._on_gpu) < len(self._on_host):
            with torch.cuda.device(self._gpu):
                self._on_gpu.append(_gpu_times(self._entries, slots, sum(self._on_host[-1])))
        else:
            self._on_host.append(_host_times(self._entries, slots))
        replays = len(self._on_host) + len(self._on_gpu)
        if replays.bit_count() == 1:
            self._report(replays, _medians(self._on_host), _medians(self._on_gpu) or None)
        if replays == TIMED_REPLAYS:
            self._tape.entries = self._entries


def _host_times(entries: Sequence[TapeEntry], slots: list[Any]) -> list[float]:
    marks = [time.perf_counter_ns()]
    for entry in entries:
        entry(slots)
        marks.append(time.perf_counter_ns())
    return [(end - start) / 1e3 for start, end in itertools.pairwise(marks)]


def _gpu_times(entries: Sequence[TapeEntry], slots: list[Any], host_us: float) -> list[float]:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(entries) + 1)]
    # The host gets a head start, so that the GPU does not wait for it between two marks.
    head_start = min(2 * host_us + 30 * len(marks), _MAX_HEAD_START_US)
    _torch.keep_gpu_busy(int(head_start * _CYCLES_PER_US))
    marks[0].record()
    for entry, mark in zip(entries, marks[1:], strict=True):
        entry(slots)
        mark.record()
    marks[-1].synchronize()
    return [start.elapsed_time(end) * 1e3 for start, end in itertools.pairwise(marks)]


def _medians(replays: Sequence[Sequence[float]]) -> list[float]:
    return [round(statistics.median(times), 2) for times in zip(*replays, strict=True)]
