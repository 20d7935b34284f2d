"""Compile and record every batch that can come, on the scratch slot."""

import functools
from collections.abc import Sequence
from contextlib import ExitStack

from torch import Tensor

from graphsplit.declarations.context import warming_up
from graphsplit_passes.kernels.launch import IS_INTERPRETED
from qwen4exp.engine.model_runner import ModelRunner
from qwen4exp.engine.prompts import Prompt
from qwen4exp.engine.requests import EngineRequest, SamplingParams
from qwen4exp.engine.scheduler import Chunk
from qwen4exp.ops.attention import SWEPT_TOKENS
from qwen4exp.ops.batch import Batch
from qwen4exp.ops.decode_state import fill_rows
from qwen4exp.ops.experts import FEW_ROWS
from qwen4exp.parallel.ranks import Ranks
from qwen4exp.settings import Settings


def warm_up(runner: ModelRunner, slots: int, max_len: int, ranks: Ranks) -> None:
    settings, target, drafters = runner.settings, runner.target, runner.drafters.values()
    records = bool(settings.capture_sizes)
    with warming_up(), ExitStack() as uncompiled:  # A dump does not count these calls as traffic.
        for module in target, *drafters:
            uncompiled.enter_context(module.uncompiled())
        for chunks in warmup_steps(settings, max_len, records):
            runner.sample_tokens(runner.forward(chunks), settings.draft_tokens)
    if records:
        target.record(functools.partial(_dummy_rows, runner), slots, ranks)
        for drafter in drafters:
            drafter.record(functools.partial(_dummy_streams, runner), slots, ranks)
    if runner.encoder:
        runner.encoder.warm_up()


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
    counts.add(min(FEW_ROWS + 1, most))  # The experts' other bounds depend on the config.
    if records and settings.mode == "breakable":
        # Without a compiler, the run before each recording launches the same kernels.
        counts -= {*settings.wrap_options["capture_sizes"]}
    widths = range(1, settings.width + 1)
    decodes = [prefills(1)[0]._replace(end=width, is_decode=True) for width in widths]
    # The largest step comes first, so that the smaller ones reuse its memory.
    steps = [prefills(tokens) for tokens in sorted(counts | {1}, reverse=True)]
    contexts = sorted({min(max_len, SWEPT_TOKENS), max_len})
    asked = SamplingParams(max_tokens=1, min_tokens=1, repetition_penalty=2, logit_bias={0: 1})
    penalized = Chunk(EngineRequest(Prompt([0]), asked, 2), 0, 1)
    steps += ([decode, *prefills(1, context)] for decode in decodes for context in contexts)
    return [*steps, *([decode] for decode in decodes), [penalized]]


def _dummy_rows(
    runner: ModelRunner, tokens: int, width: int | None
) -> tuple[Batch, Sequence[Tensor]]:
    rows, batch, _ = runner.input_builder.dummy(tokens, width)
    return batch, [rows]


def _dummy_streams(
    runner: ModelRunner, tokens: int, width: int | None
) -> tuple[Batch, Sequence[Tensor]]:
    rows, batch, _ = runner.input_builder.dummy(tokens, width)
    ids, positions = fill_rows(runner.decode_state, rows, batch.of_length(tokens))
    embeddings = runner.model.embed(ids)
    streams = embeddings[:, None].repeat(1, runner.model.config.hc_count, 1)
    return batch, [streams, positions, embeddings]
