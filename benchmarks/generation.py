"""Whole `generate` calls of transformers' models, on prompts of new lengths.

Stock and eager are at their best. Stock is `cache_implementation="static"`, which compiles with
`reduce-overhead`, and Inductor's `coordinate_descent_tuning`. Both have cuDNN attention switched
off, since it plans anew for each length. `graphsplit.wrap` gets default options and settings.
So does "bare", which is `model.compile(backend="graphsplit")` with the default `DynamicCache`.
"""

import functools
import os
import statistics
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import transformers
from rich.table import Table
from torch import Tensor

import graphsplit
from benchmarks import cases, trials
from benchmarks.cases import Alone, Target

_DENSE = {"tie_word_embeddings": True, "num_key_value_heads": 8}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "Llama 3.2 1B": (
        "LlamaConfig",
        _DENSE
        | {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192}
        | {"num_hidden_layers": 16, "num_attention_heads": 32, "head_dim": 64},
    ),
    "Qwen3 0.6B": (
        "Qwen3Config",
        _DENSE
        | {"vocab_size": 151936, "hidden_size": 1024, "intermediate_size": 3072}
        | {"num_hidden_layers": 28, "num_attention_heads": 16, "head_dim": 128},
    ),
    "Gemma3 1B": (
        "Gemma3TextConfig",
        {"vocab_size": 262144, "hidden_size": 1152, "intermediate_size": 6912}
        | {"num_hidden_layers": 26, "num_attention_heads": 4, "num_key_value_heads": 1}
        | {"head_dim": 256, "sliding_window": 512},
    ),
    "GPT-2": ("GPT2Config", {}),
    "Llama 3.1 8B": (
        "LlamaConfig",
        {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
        | {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8},
    ),
    # These are the sizes of Qwen3-30B-A3B, with 8 of its 48 layers.
    "Qwen3-MoE": (
        "Qwen3MoeConfig",
        {"vocab_size": 151936, "hidden_size": 2048, "moe_intermediate_size": 768}
        | {"num_hidden_layers": 8, "num_attention_heads": 32, "num_key_value_heads": 4}
        | {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True},
    ),
}
IN_EVERY_MODE = ("Llama 3.2 1B", "Qwen3 0.6B")
MODES = ("compiled", "breakable")
CONTENDERS = ("eager", "stock", *MODES, "bare")
BATCHES, NEW_TOKENS = (1, 8), 65
# The longest comes first, so that stock's cache has its final size from the start.
FIRST_PROMPTS, PROMPTS = (777, 23), (41, 97, 150, 233, 310, 390, 530, 700)
SHORT_PROMPT = 400

# Qwen3NextConfig's defaults are the sizes of Qwen3-Next-80B-A3B. One card holds 12 of its layers.
HYBRID_LAYERS = 12
# What SGLang reports for its piecewise graphs, by the length of the prompt.
HYBRID_SPEEDUPS = {1024: 1.46, 2048: 1.48, 4096: 1.21}
_DRY = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
_DRY_EXTRAS = {
    "GPT-2": {"num_attention_heads": 2},
    "Qwen3-MoE": {"num_experts": 8, "moe_intermediate_size": 8},
}
_DRY_HYBRID = _DRY | {"num_hidden_layers": 4, "num_experts": 16, "linear_num_value_heads": 16}


def _random_model(config_class: str, settings: dict[str, Any], dry_run: bool) -> Any:
    torch.manual_seed(0)
    config = getattr(transformers, config_class)(**settings, eos_token_id=None, pad_token_id=0)
    with torch.device("cpu" if dry_run else "cuda"):
        dtype = torch.float32 if dry_run else torch.bfloat16
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    # Each token is checked for the end of the text, as with a trained model, but none is.
    model.generation_config.eos_token_id = config.vocab_size
    if hasattr(config, "num_experts"):
        # With the default of 0.02, the layers drown the embeddings, and rounding flips choices of
        # experts until Qwen3-Next is 0.45 off its own float32 result. At 1 it is 0.02 off, and a
        # wrong layer 0.1.
        torch.nn.init.normal_(model.get_input_embeddings().weight, std=1)
    return model


def prompt_for(model: Any, batch: int, length: int) -> dict[str, Tensor]:
    """The rows of a batch have from half of `length` to all of it, and are padded on the left."""
    lengths = length - torch.arange(batch) * length // (2 * batch)
    mask = (torch.arange(length, 0, -1) <= lengths[:, None]).long()
    ids = torch.randint(1, model.config.vocab_size, mask.shape) * mask
    return {"input_ids": ids.to(model.device), "attention_mask": mask.to(model.device)}


def request_ms(generate: Callable[..., Any], prompt: dict[str, Tensor], tokens: int) -> float:
    return 1000 * cases.seconds(lambda: generate(**prompt, max_new_tokens=tokens))


def logits_of(
    generate: Callable[..., Any], prompt: dict[str, Tensor], tokens: int
) -> tuple[Tensor, Callable[[Any], Tensor]]:
    """Return each step's logits, and a function that gets them from one eager pass of a model."""
    whole = {"output_logits": True, "return_dict_in_generate": True}
    got = generate(**prompt, max_new_tokens=tokens, **whole)
    mask = torch.nn.functional.pad(prompt["attention_mask"], (0, tokens - 1), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    given = {"attention_mask": mask, "position_ids": positions, "logits_to_keep": tokens}
    # `forward` is eager after `compile` too.
    return torch.stack(
        got.logits, 1
    ), lambda model: model.forward(got.sequences[:, :-1], **given).logits


def contender_for(name: str, contender: str, dry_run: bool) -> tuple[Any, Callable[..., Any]]:
    """Return the model and the contender's `generate`. This changes the process's settings."""
    config_class, settings = MODELS[name]
    small = _DRY | _DRY_EXTRAS.get(name, {})
    model = _random_model(config_class, settings | small if dry_run else settings, dry_run)
    generate = model.generate
    if contender in ("eager", "stock"):
        torch.backends.cuda.enable_cudnn_sdp(False)
    elif contender in MODES:
        generate = graphsplit.wrap(model, contender, simulate=dry_run).generate
    if contender == "stock":
        from torch._inductor import config

        config.coordinate_descent_tuning = True
        generate = functools.partial(generate, cache_implementation="static")
    return model, generate


def measure(alone: Alone, name: str, contender: str, dry_run: bool = False) -> dict[str, Any]:
    os.environ.pop("TORCHINDUCTOR_COMPILE_THREADS", None)  # It compiles alone.
    model, generate = contender_for(name, contender, dry_run)
    tokens = 12 if dry_run else NEW_TOKENS
    with alone():
        # What any first call of a process pays, such as loading cuBLAS, is nobody's warm-up.
        model.generate(**prompt_for(model, 1, 9), max_new_tokens=2)
        if contender == "bare":
            model.compile(backend="graphsplit", options=trials.DRY_OPTIONS if dry_run else None)
        batches = BATCHES[:1] if contender == "bare" else BATCHES
        return {str(n): _requests(model, generate, n, tokens, contender) for n in batches}


def failed(error: BaseException) -> dict[str, Any]:
    """Return the rows of a contender that has failed, which are none."""
    traceback.print_exception(error)
    return {}


def _requests(
    model: Any, generate: Callable[..., Any], batch: int, tokens: int, contender: str
) -> dict[str, float]:
    def times(lengths: Sequence[int], longer: int, tokens: int) -> list[float]:
        return [request_ms(generate, prompt_for(model, batch, n + longer), tokens) for n in lengths]

    row = {"warm-up s": sum(times(FIRST_PROMPTS, 0, tokens)) / 1000}
    trials.show_progress(title := f"{contender}, batch {batch}", row)
    if contender != "eager":
        before, early = graphsplit.stats(), times(PROMPTS, 0, tokens)
        after = graphsplit.stats()
        row["early ms a token"] = statistics.mean(early) / tokens
        if after.calls > before.calls:
            row["replayed"] = (after.replays - before.replays) / (after.calls - before.calls)
            row["compiles"] = after.compiles - before.compiles
        if contender == "bare":
            # A graph break makes several calls of a step, and a step that Dynamo skips makes none.
            steps, calls = len(PROMPTS) * tokens, after.calls - before.calls
            row["replayed"] = (after.replays - before.replays) / max(calls, steps)
            row["calls a step"] = calls / steps
        trials.show_progress(title, row)
        times(PROMPTS, 1, 2)
    row["ms a token"] = statistics.mean(times(PROMPTS, 2, tokens)) / tokens
    trials.show_progress(title, row)
    short = [length for length in PROMPTS if length < SHORT_PROMPT]
    passes = [times(short, longer, 1) for longer in range(3, 8)]
    firsts = [*map(statistics.median, zip(*passes, strict=True))]
    row["first token ms"], row["longest first token ms"] = statistics.mean(firsts), firsts[-1]
    got, eager_pass = logits_of(generate, prompt_for(model, batch, 250), 8)
    row["error"] = cases.relative_error(got, eager_pass(model))
    if not row["error"] < cases.MAX_RELATIVE_ERROR:
        raise RuntimeError(f"{contender} differs from eager: {row}")
    return row


def tables(results: dict[str, Any]) -> Iterator[Table]:
    columns = [*dict.fromkeys(c for job in results.values() for row in job.values() for c in row)]
    table = Table("generate", "batch", *columns)
    for job, rows in results.items():
        if not rows:
            table.add_row(job, "failed")
        for batch, row in rows.items():
            table.add_row(job, batch, *(f"{row[c]:.3g}" if c in row else "" for c in columns))
    yield table


def targets(results: dict[str, Any]) -> Iterator[Target]:
    comparisons = [
        ("compiled", "stock", "ms a token", 1),
        ("breakable", "eager", "ms a token", 0.25),
        ("bare", "eager", "ms a token", 0.333),
        *((mode, "eager", "first token ms", 0.6) for mode in MODES),
        *((mode, "eager", "longest first token ms", 0.6) for mode in MODES),
        ("compiled", "stock", "warm-up s", 1),
    ]
    for job, rows in results.items():
        name, _, contender = job.rpartition(", ")
        if not rows:
            yield f"{job}: ran and matches eager", 0, "at least", 1
        for batch, row in rows.items():
            title = f"{job}, batch {batch}:"
            if "replayed" in row:
                yield f"{title} replays over calls", row["replayed"], "at least", 0.9
            if "compiles" in row and contender in MODES:
                yield f"{title} compiles", row["compiles"], "at most", 0
            if contender == "breakable":
                yield f"{title} speed of warm-up, over 5 s", row["warm-up s"] / 5, "at most", 1
            for ours, peer, column, bound in comparisons:
                if ours == contender and (theirs := results.get(f"{name}, {peer}")):
                    ratio = row[column] / theirs[batch][column]
                    yield f"{title} speed, {column} over {peer}'s", ratio, "at most", bound


def measure_hybrid(alone: Alone, dry_run: bool = False) -> dict[str, Any]:
    """The first token of Qwen3-Next. Every contender runs flash-linear-attention's delta rule."""
    if not dry_run:
        import fla  # noqa: F401
    settings = _DRY_HYBRID if dry_run else {"num_hidden_layers": HYBRID_LAYERS}
    model = _random_model("Qwen3NextConfig", settings, dry_run)
    fast = {mode: graphsplit.wrap(model, mode, simulate=dry_run) for mode in MODES}
    contenders = {"eager": model} | fast
    lengths = {n: n // 64 if dry_run else n for n in HYBRID_SPEEDUPS}
    settings = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    rows = {}
    for length, tokens in reversed(lengths.items()):
        # Several prompts, since one token's error jumps where its choice of experts flips.
        prompts = [prompt_for(model, 1, tokens) for _ in range(3 if dry_run else 12)]
        wanted, *got = (
            torch.cat([each.generate(**prompt, **settings).logits[0] for prompt in prompts])
            for each in contenders.values()
        )
        errors = torch.tensor([cases.relative_error(logits, wanted) for logits in got])
        rows[str(length)] = {"error": errors.max().item()}
    with alone():
        for length, tokens in lengths.items():
            prompt = prompt_for(model, 1, tokens)
            rounds = [
                [request_ms(each.generate, prompt, 1) for each in contenders.values()]
                for _ in range(1 if dry_run else 15)
            ]
            for name, times in zip(contenders, zip(*rounds, strict=True), strict=True):
                rows[str(length)][f"{name} ms"] = statistics.median(times)
    return rows


def hybrid_targets(rows: dict[str, Any]) -> Iterator[Target]:
    for length, bound in HYBRID_SPEEDUPS.items():
        row = rows[str(length)]
        speedup = row["eager ms"] / row["compiled ms"]
        title = f"Qwen3-Next, {length} tokens:"
        yield f"{title} speed over eager's", speedup, "at least", bound
        yield f"{title} error", row["error"], "at most", cases.MAX_RELATIVE_ERROR
