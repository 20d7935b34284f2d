"""What a view adds to transformers' `generate`. Most of it overrides private methods of that."""

import copy
import functools
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import GenerationMixin, LogitsProcessor, StoppingCriteriaList
from transformers.generation import GenerationMode

from graphsplit.transformers.calls import CACHE_NAMES
from graphsplit.transformers.leases import lending
from graphsplit.transformers.stack import turn

_SEEN_BY_THE_USER = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")


@dataclass
class _Request:
    is_watched: bool
    """The user's code runs on each step, or the cache is the user's."""
    draws_last: bool = False
    """Each step ends with its processors, then a random draw, then its stopping criteria."""
    holds_turn: bool = False

    def end_turn(self) -> None:
        if self.holds_turn:
            self.holds_turn = False
            turn.release()


_request: ContextVar[_Request] = ContextVar("request")


class _BeforeTheDraw(LogitsProcessor):  # type: ignore[misc]
    """torch refuses a random draw while any thread captures a graph, so draws take turns too."""

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if not (request := _request.get()).holds_turn:
            request.holds_turn = turn.acquire()
        return scores


class _AfterTheDraw(StoppingCriteriaList):  # type: ignore[misc]
    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        _request.get().end_turn()
        return super().__call__(*args, **kwargs)


class Generating(GenerationMixin):  # type: ignore[misc]
    """It comes just before `GenerationMixin`, so a model's own `generate` sees finished caches."""

    @functools.wraps(GenerationMixin.generate)
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        given = (kwargs.get(name) for name in (*_SEEN_BY_THE_USER, *CACHE_NAMES))
        request = _Request(is_watched=len(args) > 2 or any(x is not None for x in given))
        token = _request.set(request)
        try:
            with lending():
                return super().generate(*args, **kwargs)
        finally:
            request.end_turn()
            _request.reset(token)

    def _prepare_cache_for_generation(
        self, settings: Any, model_kwargs: Any, mode: GenerationMode, *args: Any, **kwargs: Any
    ) -> Any:
        if request := _request.get(None):
            request.draws_last = mode in (GenerationMode.SAMPLE, GenerationMode.BEAM_SAMPLE)
        # A static cache that nobody gets to see is only a request for speed.
        if settings.cache_implementation == "static" and not settings.return_dict_in_generate:
            settings = copy.copy(settings)
            settings.cache_implementation = None
        return super()._prepare_cache_for_generation(settings, model_kwargs, mode, *args, **kwargs)

    def _valid_auto_compile_criteria(self, model_kwargs: Any, settings: Any) -> bool:
        """If so, newer releases launch a step before they know whether the last was final.

        That hides the host's time. A surplus step is undone, but its random draw and its calls of
        the user's code would show.
        """
        request, shows = _request.get(None), settings.do_sample or settings.return_dict_in_generate
        return not (request is None or request.is_watched or shows or settings.disable_compile)

    def _get_logits_processor(self, *args: Any, **kwargs: Any) -> Any:
        processors = super()._get_logits_processor(*args, **kwargs)
        if (request := _request.get(None)) and request.draws_last:
            return type(processors)([*processors, _BeforeTheDraw()])
        return processors

    def _get_stopping_criteria(self, *args: Any, **kwargs: Any) -> Any:
        criteria = super()._get_stopping_criteria(*args, **kwargs)
        return _AfterTheDraw(criteria) if _request.get(None) else criteria

    def _optimize_model_for_decode(self) -> Any:
        """Older releases would switch the experts of the user's model while other threads run."""
        return nullcontext()
