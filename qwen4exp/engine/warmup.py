"""Compile and record every batch that can come, on the scratch slot."""

import functools
from contextlib import nullcontext

from torch import Tensor

from graphsplit_passes.kernels.launch import IS_INTERPRETED
from qwen4exp.engine.model_runner import ModelRunner
from qwen4exp.engine.prompts import Prompt
from qwen4exp.engine.requests import EngineRequest, SamplingParams
from qwen4exp.engine.scheduler import Chunk
from qwen4exp.ops.attention import SWEPT_TOKENS
from qwen4exp.ops.batch import SCRATCH, Batch
from qwen4exp.parallel.ranks import Ranks
from qwen4exp.settings import Settings


def warm_up(runner: ModelRunner, slots: int, max_len: int, ranks: Ranks) -> None:
    settings, target, drafter = runner.settings, runner.target, runner.drafter
    records = bool(settings.capture_sizes)
    with target.uncompiled(), drafter.uncompiled() if drafter else nullcontext():
        for chunks in warmup_steps(settings, max_len, records):
            runner.decode_state.indices[SCRATCH] = 0
            runner.sample_tokens(runner.forward(chunks))
    if not records:
        return
    target.record(functools.partial(_dummy_ids, runner), [settings.width], slots, ranks)
    if drafter:
        # Each draft after the first comes from a single row.
        widths = [settings.width, 1] if settings.draft_tokens > 1 else [settings.width]
        drafter.record(functools.partial(_dummy_streams, runner), widths, slots, ranks)


def warmup_steps(settings: Settings, max_len: int, records: bool) -> list[list[Chunk]]:
    """Return steps that launch every kernel. Without kernels, one step checks the model."""

    def prefills(tokens: int, context: int = 0) -> list[Chunk]:
        """Return `tokens` rows, in as many prefills as `max_len` needs. The last is sampled."""
        whole, rest = divmod(tokens - 1, max_len)
        chunks = []
        for length, new_tokens in [(max_len, 0)] * whole + [(rest + 1, 1)]:
            end = max(length, context)
            request = EngineRequest(Prompt([0] * end), SamplingParams(), end + new_tokens)
            chunks.append(Chunk(request, end - length, end))
        return chunks

    if not settings.kernels:
        return [prefills(1)]
    if IS_INTERPRETED:
        return []
    most = settings.max_num_batched_tokens
    counts = {min(2**power, most) for power in range((most - 1).bit_length() + 1)}
    if records and settings.mode == "breakable":
        # Without a compiler, the run before each recording launches the same kernels.
        counts -= {*settings.wrap_options["capture_sizes"]}
    decode = prefills(1)[0]._replace(end=settings.width, is_decode=True)
    # The largest step comes first, so that the smaller ones reuse its memory.
    steps = [prefills(tokens) for tokens in sorted(counts | {1}, reverse=True)]
    contexts = sorted({min(max_len, SWEPT_TOKENS), max_len})
    asked = SamplingParams(max_tokens=1, min_tokens=1, repetition_penalty=2, logit_bias={0: 1})
    penalized = Chunk(EngineRequest(Prompt([0]), asked, 2), 0, 1)
    return [*steps, *([decode, *prefills(1, context)] for context in contexts), [penalized]]


def _dummy_ids(
    runner: ModelRunner, tokens: int, width: int | None
) -> tuple[Batch, Tensor, Tensor, Tensor]:
    ids, positions, batch, _ = runner.input_builder.dummy(tokens, width)
    return batch, ids, positions, runner.model.embed(ids)


def _dummy_streams(
    runner: ModelRunner, tokens: int, width: int | None
) -> tuple[Batch, Tensor, Tensor, Tensor]:
    batch, _, positions, embeddings = _dummy_ids(runner, tokens, width)
    streams = embeddings[:, None].repeat(1, runner.model.config.hc_count, 1)
    return batch, streams, positions, embeddings
