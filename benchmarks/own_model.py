"""A decoder with an opaque attention op: one token in every mode, and mixed token counts.

Stock is `torch.compile(mode="reduce-overhead")`. It leaves the op out of its graphs too.
"""

import copy
import functools
import gc
import random
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import graphsplit
from benchmarks.decoder import Decoder, attend, untagged_attention
from benchmarks.timing import MAX_RELATIVE_ERROR, Alone, Target, relative_error, seconds

Step = Callable[[], Tensor]

PEER = "breakable-cuda-graphs"
DECODE_CONTEXT = 512
# Short rounds, so that a busy spell on the host slows every contender alike.
ROUNDS, STEPS_PER_ROUND = 30, 8
CAPTURE_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 384, 512)
CALLS = 50

_stock: Callable[..., Any] = functools.partial(torch.compile, mode="reduce-overhead")


def new_decoder() -> Decoder:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return Decoder().bfloat16()


def decoder_step(model: Callable[..., Tensor], ids: Tensor) -> Step:
    start = DECODE_CONTEXT if len(ids) == 1 else 0
    positions = torch.arange(start, start + len(ids), device=ids.device)

    def step() -> Tensor:
        with graphsplit.metadata(start=start):
            return model(ids, positions)

    return step


def random_ids(*shape: int) -> Tensor:
    return torch.randint(32000, shape, device="cuda")


def _with_attention(model: Decoder, attention: Callable[..., Tensor]) -> Decoder:
    """Return the model with another attention. It shares the weights and the cache."""
    shared = (*model.parameters(), *model.buffers(), model.layers[0].attention)
    other = copy.deepcopy(model, {id(value): value for value in shared})
    for layer in other.layers:
        layer.attention = attention  # type: ignore[assignment]
    return other


def _peer(model: Decoder, ids: Tensor) -> Callable[..., Tensor]:
    """`breakable-cuda-graphs`, with no dispatcher and no checks. Inputs and output are copied."""
    from breakable_cuda_graphs import BreakableCUDAGraph, breakable_graph, no_graph

    @no_graph  # type: ignore[misc,untyped-decorator]
    def attend_into(out: Tensor, *args: Any) -> None:
        out.copy_(attend(*args))

    def attention(q: Tensor, *args: Any) -> Tensor:
        attend_into(out := q.new_empty(q.shape), q, *args)
        return out

    model, graph = _with_attention(model, attention), BreakableCUDAGraph()
    static_ids, static_positions = ids.clone(), torch.full_like(ids, DECODE_CONTEXT)
    with graphsplit.metadata(start=DECODE_CONTEXT):
        model(static_ids, static_positions)
        with breakable_graph(graph):
            output = model(static_ids, static_positions)

    def call(ids: Tensor, positions: Tensor) -> Tensor:
        static_ids.copy_(ids)
        static_positions.copy_(positions)
        graph.replay()
        return output.clone()

    return call


def _in_full_graph(step: Step) -> Tensor:
    with graphsplit.use_graphs("full"):
        return step()


def one_token(alone: Alone) -> dict[str, Any]:
    model, ids = new_decoder(), random_ids(1)
    with torch.inference_mode():
        peer = _peer(model, ids)
    models = {
        "eager": model,
        "stock": _stock(model),
        "stock, whole model": _stock(_with_attention(model, untagged_attention)),
        PEER: peer,
        "breakable": graphsplit.wrap(model, "breakable"),
        "compiled": graphsplit.wrap(model, "compiled"),
    }
    steps = {name: decoder_step(function, ids) for name, function in models.items()}
    for mode in ("breakable", "compiled"):
        steps[f"{mode}, full"] = functools.partial(_in_full_graph, steps[mode])
    results = _compare(steps, ids, alone)
    if graphsplit.stats().fallbacks:
        raise RuntimeError(f"some calls ran uncaptured: {graphsplit.stats()}")
    return results


@torch.inference_mode()  # Faster than `no_grad` for all of them, and for stock most of all.
def _compare(steps: dict[str, Step], ids: Tensor, alone: Alone) -> dict[str, Any]:
    """Hold each contender to eager. Then they take turns, and each step ends in a synchronize."""
    for step in steps.values():
        for _ in range(4):
            step()
    ids.copy_(random_ids(*ids.shape))  # New values, so that a frozen input would show.
    wanted = steps["eager"]()
    errors = {name: relative_error(step(), wanted) for name, step in steps.items()}
    if not all(error < MAX_RELATIVE_ERROR for error in errors.values()):
        raise RuntimeError(f"results differ from eager: {errors}")
    rounds: dict[str, list[float]] = {name: [] for name in steps}
    with alone():
        for _ in range(ROUNDS):
            for name, step in steps.items():
                times = [seconds(step) for _ in range(STEPS_PER_ROUND)]
                rounds[name].append(1000 * statistics.median(times))
    columns = "first quartile", "ms", "third quartile"
    return {
        name: dict(zip(columns, statistics.quantiles(times), strict=True)) | {"error": errors[name]}
        for name, times in rounds.items()
    }


def one_token_targets(rows: dict[str, Any]) -> Iterator[Target]:
    for ours, peer, bound in (
        ("compiled", "eager", 5),
        ("compiled", "stock", 1.4),
        ("breakable", PEER, 1),
        ("compiled, full", "stock", 2.5),
        ("compiled, full", "stock, whole model", 1),
    ):
        yield f"{ours}: speed over {peer}", rows[peer]["ms"] / rows[ours]["ms"], "at least", bound


def _device_bytes_in_use() -> int:
    """This counts the driver's memory for the graphs, beside what torch has reserved."""
    torch.cuda.synchronize()
    gc.collect()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return total - free


@torch.inference_mode()
def traffic(alone: Alone, name: str) -> dict[str, float]:
    """The same random token counts, three times over. Compiling comes before, and is left out."""
    model, generator = new_decoder(), random.Random(0)
    batches = [random_ids(generator.randint(1, CAPTURE_SIZES[-1])) for _ in range(CALLS)]
    if name == "stock":
        fast = _stock(model)
    else:
        fast = graphsplit.wrap(model, name, capture_sizes=CAPTURE_SIZES)

    def step(tokens: int) -> Tensor:
        return decoder_step(fast, random_ids(tokens))()

    with graphsplit.use_graphs("none"):
        for tokens in (CAPTURE_SIZES[-1], 2, 1):
            step(tokens)
    for ids in batches:  # Loads each count's kernels.
        decoder_step(model, ids)()
    steps = [decoder_step(fast, ids) for ids in batches]

    def serve() -> None:
        for call in steps:
            call()
            torch.cuda.synchronize()

    with alone():
        before = _device_bytes_in_use()
        warm_up = functools.partial(graphsplit.warm_up, fast, step, progress_bar=False)
        figures = {"warm-up, s": 0.0 if name == "stock" else seconds(warm_up)}
        ahead = graphsplit.stats()
        figures |= {f"pass {number}, s": seconds(serve) for number in (1, 2, 3)}
        after = _device_bytes_in_use()
    if name != "stock" and graphsplit.stats().replays - ahead.replays != 3 * CALLS:
        raise RuntimeError(f"not every call replayed: {graphsplit.stats()}")
    for ids, call in zip(batches[:8], steps, strict=False):
        if not relative_error(call(), decoder_step(model, ids)()) < MAX_RELATIVE_ERROR:
            raise RuntimeError(f"{name} differs from eager at {len(ids)} tokens")
    return figures | {"device memory added, MiB": (after - before) / 2**20}
