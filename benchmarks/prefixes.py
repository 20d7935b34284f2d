"""What the prefix cache saves and costs, and what a high `max_tokens` costs, without a server."""

import collections
import functools
import itertools
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import graphsplit
from benchmarks.cases import Alone, Target
from benchmarks.engines import random_model
from qwen4exp.bench.steps import SAMPLED
from qwen4exp.bench.timers import triton_compilations
from qwen4exp.engine.core import EngineCore
from qwen4exp.engine.prompts import Prompt
from qwen4exp.engine.requests import EngineRequest, SamplingParams
from qwen4exp.model.presets import PRESETS
from qwen4exp.settings import Settings


class Traffic(NamedTuple):
    """Conversations, of which `concurrency` run at once. A turn adds `inputs` and `outputs`."""

    inputs: int
    outputs: int
    concurrency: int
    conversations: int
    turns: int = 1
    max_tokens: int | None = None
    """A limit that is not reached: the client ends each reply after `outputs` tokens."""

    def __str__(self) -> str:
        turns = f"{self.turns} turns of " * (self.turns > 1)
        return f"{turns}{self.inputs:,}/{self.outputs:,} at {self.concurrency}"


HISTORY, NEW_TOKENS = 16_384, 50
CHATS = Traffic(478, 12, 16, 16, turns=8), Traffic(362, 128, 16, 16, turns=8)
UNSHARED = (
    Traffic(128, 128, 16, 16),
    Traffic(512, 128, 64, 64),
    Traffic(8192, 32, 4, 4),
    Traffic(1024, 1, 1, 1),
    Traffic(128, 1, 1, 1),
)
SHORT_REPLIES, LIMITS = Traffic(128, 24, 16, 16), (32, 100_000)
_POOL_BYTES = 16 * 10**9
_seeds = itertools.count()


def measure(alone: Alone, preset: str = "bench", **options: Any) -> dict[str, Any]:
    model, mode = random_model(PRESETS[preset], **options), options.pop("mode", "compiled")
    options = {"pool_bytes": _POOL_BYTES, "progress_bar": False, "mode": mode} | options
    engines = {
        name: EngineCore(model, Settings.parse(enable_prefix_caching=caches, **options))
        for name, caches in (("cache", True), ("no cache", False))
    }
    rows: dict[str, dict[str, float]] = {}

    def compare(name: str, works: Mapping[str, Callable[[], float]], rounds: int) -> None:
        """The two take turns. The last column has the first's median over the second's."""
        times = [[work() for work in works.values()] for _ in range(rounds)]
        first, second = (1e3 * statistics.median(each) for each in zip(*times, strict=True))
        label = f"{name}: {' against '.join(works)}"
        rows[label] = {"ms": first, "against, ms": second, "ratio": first / second}
        print(label, rows[label], file=sys.stderr, flush=True)

    def on_each(traffic: Traffic) -> dict[str, Callable[[], float]]:
        return {name: functools.partial(_seconds, each, traffic) for name, each in engines.items()}

    with alone(), triton_compilations() as compiled:
        before, engine = graphsplit.stats(), engines["cache"]
        compare("first token", _two_turns(engine), rounds=3)
        for traffic in CHATS:
            compare(str(traffic), on_each(traffic), rounds=3)
        for traffic in UNSHARED:  # The pool is full by now, so each new snapshot evicts one.
            # The host's noise is a large part of a lone request's time.
            compare(str(traffic), on_each(traffic), rounds=3 if traffic.concurrency > 1 else 151)
        limited = {
            f"max_tokens of {limit:,}": on_each(SHORT_REPLIES._replace(max_tokens=limit))["cache"]
            for limit in reversed(LIMITS)
        }
        compare(str(SHORT_REPLIES), limited, rounds=5)
    after = graphsplit.stats()
    late = len(compiled) + after.compiles - before.compiles + after.recordings - before.recordings
    return {"rows": rows, "compilations and recordings": late}


def _two_turns(engine: EngineCore) -> dict[str, Callable[[], float]]:
    """A second turn continues the conversation that the first turn before it has started."""
    history: list[int] = []

    def first_token(ids: list[int]) -> float:
        start = time.perf_counter()
        history[:] = engine.complete([_request(engine, ids, 1)])[0].tokens
        return time.perf_counter() - start

    def first_turn() -> float:
        return first_token(_text(engine, HISTORY - 1))

    first_turn()
    return {
        "second turn": lambda: first_token(history + _text(engine, NEW_TOKENS)),
        "first turn": first_turn,
    }


def _seconds(engine: EngineCore, traffic: Traffic) -> float:
    """Every text is new, so only a conversation's own history can be found in the cache."""
    count, limit = traffic.conversations * traffic.turns, traffic.max_tokens or traffic.outputs
    texts = [_text(engine, traffic.inputs) for _ in range(count)]
    histories = collections.deque(
        (list[int](), traffic.turns) for _ in range(traffic.conversations)
    )
    turns_left: dict[EngineRequest, int] = {}
    start = time.perf_counter()
    while histories or turns_left:
        while histories and len(turns_left) < traffic.concurrency:
            history, turns = histories.popleft()
            engine.submit(request := _request(engine, history + texts.pop(), limit))
            turns_left[request] = turns - 1
        for request in engine.step():
            if request.fault:
                raise RuntimeError(request.fault)
            if len(request.logprobs) >= traffic.outputs:
                engine.cancel(request)
                if turns := turns_left.pop(request):
                    histories.appendleft((request.tokens, turns))
    engine.drain()
    return time.perf_counter() - start


def _request(engine: EngineCore, ids: list[int], limit: int) -> EngineRequest:
    return engine.request(Prompt(ids), SamplingParams(max_tokens=limit, seed=len(ids), **SAMPLED))


def _text(engine: EngineCore, length: int) -> list[int]:
    return random.Random(next(_seeds)).choices(range(engine.model.config.vocab_size), k=length)


def targets(results: dict[str, Any]) -> Iterator[Target]:
    ratios = {name.partition(":")[0]: row["ratio"] for name, row in results["rows"].items()}
    yield "a second turn's first token, over the first's", ratios["first token"], "at most", 0.1
    yield f"{CHATS[0]}: speed with the cache", 1 / ratios[str(CHATS[0])], "at least", 3
    for traffic in UNSHARED:
        yield f"{traffic}: time with the cache", ratios[str(traffic)], "at most", 1.02
    yield "short replies: time with a high limit", ratios[str(SHORT_REPLIES)], "at most", 1.02
    late = results["compilations and recordings"]
    yield "compilations and recordings after the warm-up", late, "at most", 0
