"""The host time that guards add to a replay of the 32-layer decoder. It needs no GPU."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import graphsplit
from benchmarks.cases import Target
from benchmarks.decoder import Decoder
from graphsplit.guards.outside_state import OutsideState
from graphsplit.runtime.devices.simulated import SimulatedCapture

SETUPS = [(mode, graphs) for mode in ("breakable", "compiled") for graphs in ("piecewise", "full")]
_ROUNDS, _CALLS = 60, 50


@graphsplit.split_op("bench::idle", mutates_args=("cache",))
def idle(q: Tensor, k: Tensor, v: Tensor, cache: Tensor, layer: int) -> Tensor:
    return q.new_zeros(q.shape)


idle.register_fake(lambda q, *_: q.new_empty(q.shape))


def measure(alone: Callable[[], AbstractContextManager[Any]], mode: str, graphs: str) -> Any:
    """Graphs and attention do nothing here, so a call is all host time."""
    model, ids = Decoder(hidden=64, vocabulary=100, context=8), torch.arange(1)
    for layer in model.layers:
        vars(layer)["attention"] = idle
    end = SimulatedCapture.end

    fast = graphsplit.wrap(model, mode, graphs=graphs, simulate=True, compiler="eager")
    key, keys = OutsideState.key, dict[int, Any]()

    def microseconds() -> float:
        start = time.perf_counter()
        for _ in range(_CALLS):
            fast(ids, ids)
        return (time.perf_counter() - start) / _CALLS * 1e6

    def unchecked_key(state: OutsideState) -> Any:
        return keys[id(state)] if id(state) in keys else keys.setdefault(id(state), key(state))

    def unchecked() -> float:
        with mock.patch.object(OutsideState, "key", unchecked_key):
            return microseconds()

    with mock.patch.object(SimulatedCapture, "end", lambda self: end(self) and (lambda: None)):
        microseconds()
    with alone():
        rounds = [(microseconds(), unchecked()) for _ in range(_ROUNDS)]
    return {
        "a call, µs": statistics.median(whole for whole, _ in rounds),
        "outside state, µs": statistics.median(whole - rest for whole, rest in rounds),
    }


def targets(results: dict[str, Any]) -> Iterator[Target]:
    for name, row in results.items():
        yield (
            f"{name}: guards on outside state, over 30 µs",
            row["outside state, µs"] / 30,
            "at most",
            1,
        )
