"""The arguments of each decode step of `generate`.

The model's own methods make them, at the cost of eight launches a step. Where those methods are the
usual ones, and all that changes is a position and the mask's length, one launch does.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from graphsplit.transformers import internals
from graphsplit.transformers.calls import CACHE_NAMES
from graphsplit.transformers.static_buffers import GROWS_FROM

_PLAIN = {
    "input_ids",
    "position_ids",
    "attention_mask",
    "use_cache",
    "logits_to_keep",
    *CACHE_NAMES,
}
_SPARE_COLUMNS = 256


class StepInputs:
    """Follows one call of `generate` from step to step."""

    def __init__(self, model: Any, model_kwargs: dict[str, Any]) -> None:
        self._model, self._kwargs = model, model_kwargs
        self._is_usual = internals.prepares_steps_as_usual(model)
        self._last: dict[str, Any] = {}
        """The arguments of the last step, or once `_is_plain` those of the next."""
        self._is_plain = False
        self._wide_mask: Tensor | None = None

    @property
    def cache(self) -> Any:
        return next((self._kwargs[name] for name in CACHE_NAMES if name in self._kwargs), None)

    def after(self, ids: Tensor) -> dict[str, Any]:
        """Return the arguments of the step that takes the last of `ids`."""
        if self._is_plain:
            return self._last | {
                "input_ids": ids.narrow(1, -1, 1).to(self._last["input_ids"].device)
            }
        prepare = self._model.prepare_inputs_for_generation
        self._last = prepare(ids, next_sequence_length=1, **self._kwargs)
        return self._last

    def advance(self, outputs: Any, *, is_bound: bool) -> None:
        """Move on past a step. One that `is_bound` to buffers has a plain cache and mask."""
        self._is_plain |= is_bound and self._is_usual and self._last.keys() <= _PLAIN
        if not self._is_plain:
            self._kwargs = internals.kwargs_after(self._model, outputs, self._kwargs)
            return
        if (positions := self._last.get("position_ids")) is not None:
            self._last["position_ids"] = positions + 1
        if isinstance(mask := self._last.get("attention_mask"), Tensor):
            if self._wide_mask is None or self._wide_mask.shape == mask.shape:
                self._wide_mask = F.pad(mask, (0, _SPARE_COLUMNS), value=1)
            self._last["attention_mask"] = longer = self._wide_mask.narrow(1, 0, mask.shape[1] + 1)
            setattr(longer, GROWS_FROM, self._wide_mask)
