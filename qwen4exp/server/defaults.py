"""Defaults for what a call leaves out, from generation_config.json and the server's flags."""

import functools
import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from graphsplit.errors import suggest
from qwen4exp.config import token_ids
from qwen4exp.engine.requests import RANGES
from qwen4exp.errors import Qwen4ExpError, integer, number

_COMPLETION_TOKENS = 16
"""OpenAI's default."""

_count = functools.partial(integer, least=0)
_SAMPLING: dict[str, Callable[[str, Any], Any]] = {
    "top_k": functools.partial(integer, least=-1)
} | {
    name: functools.partial(number, least=least, most=most)
    for name, (least, most) in RANGES.items()
}
_LIMITS: dict[str, Callable[[str, Any], int]] = {
    "max_new_tokens": integer,
    "max_length": integer,
    "min_new_tokens": _count,
    "min_length": _count,
}
# With any other value, these keys of transformers' would change the output.
_UNSUPPORTED: dict[str, list[Any]] = {
    "bad_words_ids": [[]],
    "begin_suppress_tokens": [[]],
    "encoder_no_repeat_ngram_size": [0],
    "encoder_repetition_penalty": [1],
    "epsilon_cutoff": [0],
    "eta_cutoff": [0],
    "exponential_decay_length_penalty": [],
    "forced_bos_token_id": [],
    "forced_eos_token_id": [],
    "guidance_scale": [1],
    "no_repeat_ngram_size": [0],
    "num_beams": [1],
    "penalty_alpha": [0],
    "sequence_bias": [[], {}],
    "suppress_tokens": [[]],
    "typical_p": [1],
}
_KNOWN = {*_SAMPLING, *_LIMITS, *_UNSUPPORTED, "do_sample", "eos_token_id", "stop_strings"}
_log = logging.getLogger("qwen4exp")


@dataclass(frozen=True)
class Defaults:
    sampling: Mapping[str, Any] = field(default_factory=dict)
    limits: Mapping[str, int] = field(default_factory=dict)
    stops: tuple[str, ...] = ()
    eos_ids: frozenset[int] = frozenset()
    ceiling: int | None = None
    """The most new tokens that any call gets, whatever it asks for."""
    template_variables: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls, config: Mapping[str, Any], overrides: Mapping[str, Any], variables: Mapping[str, Any]
    ) -> "Defaults":
        """Read a generation config, with the overrides from the server's flags."""
        for name in overrides.keys() - _KNOWN:
            _log.warning(
                "Ignoring %r in --override-generation-config.%s", name, suggest(name, _KNOWN)
            )
        merged = {**config, **overrides}
        has_own_temperature = "temperature" in overrides and "do_sample" not in overrides
        if merged.get("do_sample") is False and not has_own_temperature:
            merged["temperature"] = 0
        given = {name: value for name, value in merged.items() if value is not None}
        for name, value in given.items():
            if value not in _UNSUPPORTED.get(name, [value]):
                without = json.dumps({name: None})
                raise Qwen4ExpError(
                    f"the generation config has {name}={value!r:.80}, which is not supported. To "
                    f"serve without it, add --override-generation-config '{without}'."
                )
        sampling, limits = (
            {
                n: check(f"{n} in the generation config", given[n])
                for n, check in checks.items()
                if n in given
            }
            for checks in (_SAMPLING, _LIMITS)
        )
        stops = [stop] if isinstance(stop := given.get("stop_strings", []), str) else stop
        if not isinstance(stops, list) or not all(isinstance(each, str) for each in stops):
            raise Qwen4ExpError(f"stop_strings must be a list of strings, not {stops!r:.80}.")
        ceiling = overrides.get("max_new_tokens")
        eos_ids = frozenset(token_ids("eos_token_id", given.get("eos_token_id")))
        return cls(sampling, limits, tuple(filter(None, stops)), eos_ids, ceiling, variables)

    def capped(self, asked: int) -> int:
        return min(asked, self.ceiling or asked)

    def max_tokens(self, prompt: int, is_chat: bool, max_len: int) -> int:
        if "max_new_tokens" in self.limits:
            return self.limits["max_new_tokens"]
        if "max_length" in self.limits:
            return max(1, self.limits["max_length"] - prompt)
        return max_len if is_chat else _COMPLETION_TOKENS

    def min_tokens(self, prompt: int) -> int:
        return self.limits.get("min_new_tokens", max(0, self.limits.get("min_length", 0) - prompt))
