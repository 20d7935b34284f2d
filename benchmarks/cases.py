"""The backend's measurements. Each runs in a process of its own.

A case prepares what it needs, and then measures inside `with alone():`, when every other
process is idle.
"""

import contextlib
import functools
import gc
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import graphsplit
from benchmarks.decoder import Decoder, attention
from graphsplit.compiled.partition.split import split_graph
from graphsplit.utils.targets import resolve
from qwen4exp.bench.peer import cache_keyword

Alone = Callable[[], AbstractContextManager[Any]]
Step = Callable[[], Tensor]
# A name, the figure, "at least" or "at most", and the bound.
Target = tuple[str, float, str, float]

DECODE_CONTEXT = 512
# Short rounds, so that a busy spell on the host slows every contender alike.
ROUNDS, MIN_ROUNDS, STEPS_PER_ROUND = 30, 5, 8
# Fused bfloat16 kernels differ from eager by 0.01 to 0.03 here; a stale buffer gives about 1.
MAX_RELATIVE_ERROR = 0.05

COMPILERS: dict[str, Callable[..., Any]] = {
    "eager": lambda model, **_: model,
    "stock": functools.partial(torch.compile, mode="reduce-overhead"),
    "graphsplit": functools.partial(torch.compile, backend="graphsplit"),
}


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


def seconds(work: Callable[[], Any]) -> float:
    synchronize = torch.cuda.synchronize if torch.cuda.is_initialized() else torch.cpu.synchronize
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - start


def relative_error(got: Tensor, wanted: Tensor) -> float:
    return ((got.float() - wanted.float()).norm() / wanted.float().norm()).item()


def _device_work(step: Callable[[], Any]) -> dict[str, float]:
    """Beside a step's time, these tell whether the host or the kernels make it slow."""
    with torch.profiler.profile() as profile:
        seconds(step)
    events = profile.events()
    kernels = [event for event in events if event.device_type == torch.autograd.DeviceType.CUDA]
    kernels = [event for event in kernels if not event.is_user_annotation]
    return {
        "graphs": sum(event.name.startswith("cudaGraphLaunch") for event in events),
        "kernels": len(kernels),
        "kernel ms": sum(event.time_range.elapsed_us() for event in kernels) / 1000,
    }


def time_in_turns(
    steps: Mapping[str, Callable[[], Any]],
    reset: Callable[[], Any],
    alone: Alone,
    max_seconds: float = math.inf,
) -> dict[str, dict[str, Any]]:
    """Median time of a step that ends in a synchronize. Contenders take turns."""
    rounds: dict[str, list[float]] = {name: [] for name in steps}
    work = {}
    with alone():
        deadline = time.perf_counter() + max_seconds
        for number in range(ROUNDS):
            if number >= MIN_ROUNDS and time.perf_counter() > deadline:
                break
            for name, step in steps.items():
                reset()
                times = [seconds(step) for _ in range(STEPS_PER_ROUND)]
                rounds[name].append(1000 * statistics.median(times))
        # Last, because the profiler slows every launch after it.
        for name, step in steps.items():
            reset()
            work[name] = _device_work(step)
    return {
        name: {"ms": statistics.median(times), "quartiles": statistics.quantiles(times)[::2]}
        | work[name]
        for name, times in rounds.items()
    }


@torch.inference_mode()  # Faster than `no_grad` for all three, and for stock most of all.
def compare(
    steps: dict[str, Step], ids: Tensor, reset: Callable[[], Any], alone: Alone
) -> dict[str, Any]:
    """Hold each contender to eager, and time it."""
    for step in steps.values():
        reset()
        for _ in range(4):
            step()
    ids.copy_(random_ids(*ids.shape))  # New values, so that a frozen input would show.
    outputs = {}
    for name, step in steps.items():
        reset()
        outputs[name] = step().float()
    errors = {name: relative_error(output, outputs["eager"]) for name, output in outputs.items()}
    if not all(error < MAX_RELATIVE_ERROR for error in errors.values()):
        raise RuntimeError(f"results differ from eager: {errors}")
    rows = time_in_turns(steps, reset, alone)
    return {name: row | {"error": errors[name]} for name, row in rows.items()}


def decoder_steps(alone: Alone, tokens: int) -> dict[str, Any]:
    model, ids = new_decoder(), random_ids(tokens)
    steps = {name: decoder_step(wrap(model), ids) for name, wrap in COMPILERS.items()}
    return compare(steps, ids, lambda: None, alone)


def llama_steps(alone: Alone) -> dict[str, Any]:
    """One decode step of transformers' Llama at the sizes of Llama 3.2 1B."""
    from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = LlamaForCausalLM(config).bfloat16().eval()
    cache = StaticCache(config, max_cache_len=2 * DECODE_CONTEXT)
    cache.early_initialization(1, 8, config.head_dim, torch.bfloat16, torch.device("cuda"))
    prompt, ids = random_ids(1, DECODE_CONTEXT), random_ids(1, 1)
    state = {cache_keyword(model): cache}

    def prefill() -> None:
        cache.reset()
        model(prompt, **state)

    def step(forward: Callable[..., Any]) -> Tensor:
        return forward(ids, **state).logits

    split = {"split_ops": [F.scaled_dot_product_attention]}
    forwards = {
        "eager": model.forward,
        "stock": COMPILERS["stock"](model.forward),
        "graphsplit": COMPILERS["graphsplit"](model.forward, options=split),
        "graphsplit, no split point": COMPILERS["graphsplit"](model.forward),
    }
    steps: dict[str, Step] = {n: functools.partial(step, f) for n, f in forwards.items()}
    return compare(steps, ids, prefill, alone)


def memory_in_use() -> tuple[int, int]:
    """Bytes that torch has reserved, and that the device has handed out."""
    torch.cuda.synchronize()
    gc.collect()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return torch.cuda.memory_reserved(), total - free


def memory(alone: Alone, sizes: Sequence[int]) -> dict[str, float]:
    """MiB that recording `sizes` in this order adds to the weights and the cache."""
    model = COMPILERS["graphsplit"](new_decoder(), dynamic=True)
    steps = [decoder_step(model, random_ids(size)) for size in sizes]
    for step in steps:  # The plain runs, which also load each size's kernels.
        step()

    with alone():
        before = memory_in_use()
        for step in steps * 2:
            step()
        after = memory_in_use()
    if graphsplit.stats().replays != len(sizes):
        raise RuntimeError(f"not every size was recorded: {graphsplit.stats()}")
    return {"allocator": (after[0] - before[0]) / 2**20, "device": (after[1] - before[1]) / 2**20}


class _TracedError(Exception):
    pass


def splitting(alone: Alone, layers: int) -> float:
    """Seconds to split Dynamo's graph, best of three. Needs no GPU."""
    graphs = []

    def keep_graph(graph: torch.fx.GraphModule, inputs: Any) -> Any:
        graphs.append(graph)
        raise _TracedError  # Building the guards would take a while, and is not needed.

    model, ids = Decoder(layers, hidden=128, vocabulary=8, context=8), torch.tensor([1])
    with contextlib.suppress(torch._dynamo.exc.BackendCompilerFailed):
        torch.compile(model, backend=keep_graph, fullgraph=True)(ids, ids)
    target, times = resolve(attention), []
    with alone():
        for _ in range(3):
            start = time.perf_counter()
            program = split_graph(graphs[0], {target.key: target})
            times.append(time.perf_counter() - start)
    if len(program.pieces) != layers + 1:
        raise RuntimeError(f"{layers} layers gave {len(program.pieces)} pieces")
    return min(times)
