"""The loop of greedy search and sampling, which keeps the GPU one step ahead of the host.

transformers' loop waits for each token before it prepares the next step, and the GPU idles
meanwhile. This one launches the next step first. Logits processors, stopping criteria and streamers
are called as often, in the same order and with the same values. If the token turns out to be the
last, the step that was launched for nothing leaves no trace.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from transformers import PrefixConstrainedLogitsProcessor
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from graphsplit.transformers import internals
from graphsplit.transformers.calls import CACHE_NAMES
from graphsplit.transformers.patched_decoder import has_users_code_around
from graphsplit.transformers.sequence import NotAheadError, StepSequence
from graphsplit.transformers.step_inputs import StepInputs
from graphsplit.transformers.stopping import StopTracker

# torch gives a narrower row to one SM, whose `argmax` of Llama 3's logits takes 3x as long.
_WIDE_COLUMNS, _MOST_WIDE_ROWS = 2**17, 16


def suits(settings: Any, model_kwargs: Any) -> bool:
    """Whether the loop does all that these settings ask for. An assistant's steps get undone."""
    collects = settings.output_attentions or settings.output_hidden_states
    return bool(model_kwargs.get("use_cache")) and not (collects or settings.is_assistant)


def generate_tokens(
    model: Any,
    ids: Tensor,
    processors: Any,
    criteria: Any,
    settings: Any,
    streamer: Any,
    model_kwargs: dict[str, Any],
    after_draw: Callable[[], None],
) -> Any:
    """Extend `ids` until every row has stopped, and return what `generate` does."""
    is_whole = settings.return_dict_in_generate
    steps = _Steps(model, model_kwargs, [*processors, *criteria], streamer, is_whole)
    all_scores: Any = () if is_whole and settings.output_scores else None
    all_logits: Any = () if is_whole and settings.output_logits else None
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    pad_token = internals.pad_token_of(settings).to(ids.device) if pads else None
    stops = StopTracker(criteria)

    logits = steps.logits_of(internals.prefill(model, ids, settings, model_kwargs))
    needs_scores = settings.do_sample or processors or is_whole
    wide = None if needs_scores else _wide_scores(logits, ids.device)
    while True:
        if wide is None:
            logits = logits.to(ids.device, torch.float32, copy=True)
            scores = processors(ids, logits)
        else:
            wide.narrow(1, 0, logits.shape[1]).copy_(logits)
            scores = wide
        if all_scores is not None:
            all_scores += (scores,)
        if all_logits is not None:
            all_logits += (logits,)
        tokens = (
            scores.softmax(-1).multinomial(1)[:, 0] if settings.do_sample else scores.argmax(-1)
        )
        after_draw()
        if pad_token is not None and stops.has_stopped is not None:
            tokens = torch.where(stops.has_stopped, pad_token, tokens)
        ids = torch.cat([ids, tokens.unsqueeze(1)], -1)
        finish = stops.check(ids, tokens, all_scores)
        ahead = None if stops.is_full(ids) else steps.ahead(ids)
        on_host, is_last = finish()
        if streamer is not None:
            streamer.put(torch.empty_like(on_host).copy_(on_host))  # It is in pinned memory.
        if is_last:
            break
        logits = steps.next(ids, ahead)

    steps.end()
    if streamer is not None:
        streamer.end()
    if not is_whole:
        return ids
    is_seq2seq = model.config.is_encoder_decoder
    kind = GenerateEncoderDecoderOutput if is_seq2seq else GenerateDecoderOnlyOutput
    (cache_field,) = {field.name for field in dataclasses.fields(kind)} & {*CACHE_NAMES}
    return kind(sequences=ids, scores=all_scores, logits=all_logits, **{cache_field: steps.cache})


def _wide_scores(logits: Tensor, device: torch.device) -> Tensor | None:
    """Return a buffer with spare columns of -inf, in which `argmax` is faster, if there is one."""
    rows, columns = logits.shape
    if rows > _MOST_WIDE_ROWS or not _WIDE_COLUMNS // 4 < columns < _WIDE_COLUMNS:
        return None
    return torch.full((rows, _WIDE_COLUMNS), -torch.inf, dtype=torch.float32, device=device)


def _is_users(callback: Any) -> bool:
    """Whether a processor, a criterion or a streamer runs code of the user's."""
    package = type(callback).__module__.partition(".")[0]
    is_known = callback is None or package in ("transformers", "graphsplit")
    return not is_known or isinstance(callback, PrefixConstrainedLogitsProcessor)


class _Steps:
    """The model's decode steps in one call of `generate`."""

    def __init__(
        self,
        model: Any,
        model_kwargs: dict[str, Any],
        callbacks: list[Any],
        streamer: Any,
        returns_cache: bool,
    ) -> None:
        self._model, self._inputs = model, StepInputs(model, model_kwargs)
        self._hooks_made, self._has_users_code = (
            RemovableHandle.next_id,
            has_users_code_around(model),
        )
        is_users_cache = internals.is_users_cache(self.cache)
        self._is_cache_seen = returns_cache or is_users_cache
        self._streamer_has_cache = is_users_cache and _is_users(streamer)
        has_users_code = self._has_users_code or any(map(_is_users, [*callbacks, streamer]))
        self._sequence = StepSequence(is_sealed=not has_users_code)

    @property
    def cache(self) -> Any:
        return self._inputs.cache

    def logits_of(self, outputs: Any) -> Tensor:
        """Take in a step's outputs, and return the logits of its last token."""
        self._inputs.advance(
            outputs, is_bound=not self._has_users_code and bool(self._sequence.last)
        )
        return outputs.logits[:, -1]

    def ahead(self, ids: Tensor) -> Any:
        """Launch the step for the last of `ids`, if it can still be dropped. Return its outputs."""
        if self._hooks_made != RemovableHandle.next_id:
            self._hooks_made = RemovableHandle.next_id
            self._has_users_code = has_users_code_around(self._model)
        # The one would see a surplus step, and the other could change what the step reads.
        if self._has_users_code or self._streamer_has_cache:
            return None
        if not self._sequence.can_run_ahead(self._is_cache_seen):
            return None
        try:
            return self._run(ids, is_ahead=True)
        except NotAheadError:
            return None

    def next(self, ids: Tensor, ahead: Any) -> Tensor:
        """Return the logits after `ids`, from the step that was launched `ahead`, if any."""
        if ahead is None:
            return self.logits_of(self._run(ids, is_ahead=False))
        self._sequence.keep_step()
        return self.logits_of(ahead)

    def end(self) -> None:
        """Let go of the cache and the weights. A simulated graph keeps the sequence alive."""
        self._sequence.last = None

    def _run(self, ids: Tensor, *, is_ahead: bool) -> Any:
        inputs = self._inputs.after(ids)
        with self._sequence.step(is_ahead=is_ahead):
            return self._model(**inputs, return_dict=True)
