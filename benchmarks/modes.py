"""The measurements of `wrap`: modes and split points at one token, getting ready, and traffic."""

import copy
import functools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import graphsplit
from benchmarks import trials
from benchmarks.cases import (
    COMPILERS,
    DECODE_CONTEXT,
    MAX_RELATIVE_ERROR,
    Alone,
    Step,
    Target,
    compare,
    decoder_step,
    memory_in_use,
    new_decoder,
    random_ids,
    relative_error,
    seconds,
    time_in_turns,
)
from benchmarks.decoder import Attention, Decoder, attend, untagged_attention
from benchmarks.trials import Rows, Trial

CAPTURE_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 384, 512)
CALLS = 200

PEER = "breakable-cuda-graphs"
OUR_SPLIT_POINTS = ("breakable-op", "breakable-module", "compiled-op", "compiled-module")
SPLIT_POINT_CASES = ("eager", PEER, *OUR_SPLIT_POINTS)


def _with_attention(model: Decoder, attention: Callable[..., Tensor]) -> Decoder:
    """Shares the weights and the cache. Each layer gets its own copy of a module."""
    shared = (*model.parameters(), *model.buffers(), model.layers[0].attention)
    other = copy.deepcopy(model, {id(value): value for value in shared})
    for layer in other.layers:
        own = copy.deepcopy(attention) if isinstance(attention, nn.Module) else attention
        layer.attention = own  # type: ignore[assignment]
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
        "stock": COMPILERS["stock"](model),
        "stock, whole model": COMPILERS["stock"](_with_attention(model, untagged_attention)),
        PEER: peer,
        "breakable": graphsplit.wrap(model, "breakable"),
        "compiled": graphsplit.wrap(model, "compiled"),
    }
    steps = {name: decoder_step(function, ids) for name, function in models.items()}
    for mode in ("breakable", "compiled"):
        steps[f"{mode}, full"] = functools.partial(_in_full_graph, steps[mode])
    results = compare(steps, ids, lambda: None, alone)
    if graphsplit.stats().fallbacks:
        raise RuntimeError(f"some calls ran uncaptured: {graphsplit.stats()}")
    return results


def _split_at(model: Decoder, ids: Tensor, name: str, dry_run: bool) -> Callable[..., Tensor]:
    if name == "eager":
        return model
    if name == PEER:
        with torch.inference_mode():
            return _peer(model, ids)
    mode, split_point = name.split("-")
    options = trials.DRY_OPTIONS if dry_run else {}
    if split_point == "op":
        return graphsplit.wrap(model, mode, **options)
    with_modules = _with_attention(model, Attention())
    return graphsplit.wrap(with_modules, mode, split_ops=[Attention], **options)


@torch.inference_mode()
def _warm_up_and_check(step: Step, eager: Step, ids: Tensor, must_replay: bool) -> dict[str, float]:
    """Return the first figures of a contender. Raise if its time would mean nothing."""
    warm_up = sum(seconds(step) for _ in range(4))
    ids.add_(1)  # A new token, so that a frozen input would show.
    before = graphsplit.stats().replays
    if not (error := relative_error(step(), eager())) < MAX_RELATIVE_ERROR:
        raise RuntimeError(f"results differ from eager by {error}")
    if must_replay and graphsplit.stats().replays != before + 1:
        raise RuntimeError(f"the call was not one replay: {graphsplit.stats()}")
    return {"warm-up s": warm_up, "error": error}


def split_points(
    alone: Alone, names: Sequence[str] = SPLIT_POINT_CASES, dry_run: bool = False
) -> Rows:
    """Time one token, with the same attention as a custom op and as a module."""
    model = Decoder(layers=2, hidden=64, vocabulary=99) if dry_run else new_decoder()
    ids, steps, rows = torch.tensor([1], device=model.cache.device), {}, {}
    for name in names:
        if dry_run and name == PEER:  # It cannot simulate graphs.
            continue
        trial = Trial()
        with trial.noting_trouble():
            step = decoder_step(_split_at(model, ids, name, dry_run), ids)
            is_ours = name in OUR_SPLIT_POINTS
            trial.row |= _warm_up_and_check(step, decoder_step(model, ids), ids, is_ours)
            steps[name] = step
        rows[name] = trial.row
        trials.show_progress(name, trial.row)
    with torch.inference_mode():
        times = time_in_turns(steps, lambda: None, alone)
    return {name: row | times.get(name, {}) for name, row in rows.items()}


def split_point_targets(results: dict[str, Rows]) -> Iterator[Target]:
    for job, rows in results.items():
        yield trials.finished(job, rows)
        for mode in ("breakable", "compiled"):
            # A module may take a tenth longer than the op.
            yield from trials.speed_over(job, rows, f"{mode}-module", f"{mode}-op", 0.91)
        for name in ("breakable-op", "breakable-module"):
            yield from trials.speed_over(job, rows, name, PEER, 1)


@torch.inference_mode()
def ready(alone: Alone) -> dict[str, Any]:
    """Seconds from the first call of a size to the end of its recording."""
    model = new_decoder()
    for size in CAPTURE_SIZES:  # Loading each size's kernels is the same in every mode.
        decoder_step(model, random_ids(size))()

    def two_calls(fast: Callable[..., Tensor], size: int) -> float:
        step = decoder_step(fast, random_ids(size))
        return seconds(step) + seconds(step)

    with alone():
        fast = graphsplit.wrap(model, "breakable")
        sizes = {size: two_calls(fast, size) for size in reversed(CAPTURE_SIZES)}
        padded = graphsplit.wrap(model, "breakable", capture_sizes=CAPTURE_SIZES)
        check = two_calls(padded, CAPTURE_SIZES[-1]) - sizes[CAPTURE_SIZES[-1]]
    if graphsplit.stats().recordings != len(CAPTURE_SIZES) + 1:
        raise RuntimeError(f"not every size was recorded: {graphsplit.stats()}")
    return {"sizes": sizes, "padding check": check}


@torch.inference_mode()
def traffic(alone: Alone, name: str) -> dict[str, float]:
    """The same random token counts, three times over. Compiling comes before, and is left out."""
    model, generator = new_decoder(), random.Random(0)
    batches = [random_ids(generator.randint(1, CAPTURE_SIZES[-1])) for _ in range(CALLS)]
    if name == "stock":
        fast = COMPILERS["stock"](model)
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
        before = memory_in_use()
        warm_up = functools.partial(graphsplit.warm_up, fast, step, progress_bar=False)
        figures = {"warm-up, s": 0.0 if name == "stock" else seconds(warm_up)}
        ahead = graphsplit.stats()
        figures |= {f"pass {number}, s": seconds(serve) for number in (1, 2, 3)}
        after = memory_in_use()
    if name != "stock" and graphsplit.stats().replays - ahead.replays != 3 * CALLS:
        raise RuntimeError(f"not every call replayed: {graphsplit.stats()}")
    for ids, call in zip(batches[:8], steps, strict=False):
        got, wanted = call().float(), decoder_step(model, ids)().float()
        if not (got - wanted).norm() / wanted.norm() < MAX_RELATIVE_ERROR:
            raise RuntimeError(f"{name} differs from eager at {len(ids)} tokens")
    for kind, start, end in zip(("allocator", "device"), before, after, strict=True):
        figures[f"{kind}, MiB"] = (end - start) / 2**20
    return figures
