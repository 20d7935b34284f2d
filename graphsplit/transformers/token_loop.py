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
from transformers import PrefixConstrainedLogitsProcessor
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from graphsplit.transformers import internals
from graphsplit.transformers.calls import CACHE_NAMES
from graphsplit.transformers.patched_decoder import has_users_code_around
from graphsplit.transformers.sequence import NotAheadError, StepSequence
from graphsplit.transformers.step_inputs import StepInputs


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
) -> Any:
    """Extend `ids` until every row has stopped, and return what `generate` does."""
    is_whole = settings.return_dict_in_generate
    steps = _Steps(model, model_kwargs, [*processors, *criteria, streamer], is_whole)
    all_scores: Any = () if is_whole and settings.output_scores else None
    all_logits: Any = () if is_whole and settings.output_logits else None
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    pad_token = internals.pad_token_of(settings).to(ids.device) if pads else None
    longest, has_stopped = criteria.max_length, None

    logits = steps.logits_of(internals.prefill(model, ids, settings, model_kwargs))
    while True:
        logits = logits.to(ids.device, torch.float32, copy=True)
        scores = processors(ids, logits)
        if all_scores is not None:
            all_scores += (scores,)
        if all_logits is not None:
            all_logits += (logits,)
        tokens = (
            scores.softmax(-1).multinomial(1)[:, 0] if settings.do_sample else scores.argmax(-1)
        )
        if pad_token is not None and has_stopped is not None:
            tokens = torch.where(has_stopped, pad_token, tokens)
        ids = torch.cat([ids, tokens[:, None]], -1)
        stops = criteria(ids, all_scores).bool()
        has_stopped = stops if has_stopped is None else has_stopped | stops

        on_host = _download(has_stopped, *([] if streamer is None else [tokens]))
        ahead = steps.ahead(ids) if longest is None or ids.shape[1] < longest else None
        stopped_rows, *streamed = on_host()
        if streamer is not None:
            streamer.put(*streamed)
        if all(stopped_rows.tolist()):
            break
        logits = steps.next(ids, ahead)

    if streamer is not None:
        streamer.end()
    if not is_whole:
        return ids
    is_seq2seq = model.config.is_encoder_decoder
    kind = GenerateEncoderDecoderOutput if is_seq2seq else GenerateDecoderOnlyOutput
    (cache_field,) = {field.name for field in dataclasses.fields(kind)} & {*CACHE_NAMES}
    return kind(sequences=ids, scores=all_scores, logits=all_logits, **{cache_field: steps.cache})


def _download(*tensors: Tensor) -> Callable[[], list[Tensor]]:
    """Start copying tensors to the host. The result waits for those, and not for later work."""
    if not tensors[0].is_cuda:
        return lambda: [tensor.cpu() for tensor in tensors]
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    event = torch.cuda.current_stream(tensors[0].device).record_event()

    def wait() -> list[Tensor]:
        event.synchronize()
        return [torch.empty_like(copy).copy_(copy) for copy in copies]  # A streamer may keep many.

    return wait


def _is_users(callback: Any) -> bool:
    """Whether a processor, a criterion or a streamer runs code of the user's."""
    package = type(callback).__module__.partition(".")[0]
    is_known = callback is None or package in ("transformers", "graphsplit")
    return not is_known or isinstance(callback, PrefixConstrainedLogitsProcessor)


class _Steps:
    """The model's decode steps in one call of `generate`."""

    def __init__(
        self, model: Any, model_kwargs: dict[str, Any], callbacks: list[Any], returns_cache: bool
    ) -> None:
        self._model, self._inputs = model, StepInputs(model, model_kwargs)
        # Such code would see a step that was launched for nothing.
        self._may_run_ahead = not has_users_code_around(model)
        self._is_cache_seen = returns_cache or internals.is_users_cache(self.cache)
        self._sequence = StepSequence(self._may_run_ahead and not any(map(_is_users, callbacks)))

    @property
    def cache(self) -> Any:
        return self._inputs.cache

    def logits_of(self, outputs: Any) -> Tensor:
        """Take in a step's outputs, and return the logits of its last token."""
        self._inputs.advance(outputs, is_bound=self._may_run_ahead and bool(self._sequence.last))
        return outputs.logits[:, -1]

    def ahead(self, ids: Tensor) -> Any:
        """Launch the step for the last of `ids`, if it can still be dropped. Return its outputs."""
        if not (self._may_run_ahead and self._sequence.can_run_ahead(self._is_cache_seen)):
            return None
        try:
            return self._run(ids, is_ahead=True)
        except NotAheadError:
            return None

    def next(self, ids: Tensor, ahead: Any) -> Tensor:
        """Return the logits after `ids`, from the step that was launched `ahead`, if any."""
        is_done = ahead is not None and self._sequence.keep_step()
        return self.logits_of(ahead if is_done else self._run(ids, is_ahead=False))

    def _run(self, ids: Tensor, *, is_ahead: bool) -> Any:
        inputs = self._inputs.after(ids)
        with self._sequence.step(is_ahead=is_ahead):
            return self._model(**inputs, return_dict=True)
