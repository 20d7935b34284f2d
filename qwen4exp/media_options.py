"""Check the options for images and videos: how many a prompt may have, and how they are sized."""

from collections.abc import Mapping
from typing import Any

from qwen4exp.errors import Qwen4ExpError, integer, number, one_of

_DEFAULT_ITEM_LIMITS = {"image": 2048, "video": 64}
_LEAST_INTEGERS = {"min_pixels": 1, "max_pixels": 1, "max_frames": 2}


def checked_item_limits(given: Any) -> dict[str, int]:
    # Commands for vLLM often turn audio off.
    limits = _checked_keys("limit_mm_per_prompt", given, [*_DEFAULT_ITEM_LIMITS, "audio"])
    return {
        kind: integer(f"limit_mm_per_prompt's {kind}", limits.get(kind, default), least=0)
        for kind, default in _DEFAULT_ITEM_LIMITS.items()
    }


def checked_processor_kwargs(given: Any) -> dict[str, Any]:
    kwargs = _checked_keys(
        "mm_processor_kwargs", given, [*_LEAST_INTEGERS, "fps", "do_sample_frames"]
    )
    one_of("do_sample_frames", kwargs.pop("do_sample_frames", True), [True])
    for name in kwargs.keys() & _LEAST_INTEGERS:
        integer(name, kwargs[name], _LEAST_INTEGERS[name], 2**31)
    if kwargs.get("min_pixels", 0) > kwargs.get("max_pixels", 2**31):
        raise Qwen4ExpError("min_pixels must be at most max_pixels.")
    if "fps" in kwargs:
        number("fps", kwargs["fps"], 1e-3, 1000)
    return kwargs


def _checked_keys(name: str, given: Any, keys: list[str]) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise Qwen4ExpError(f"{name} must be a dict, not {given!r:.80}.")
    return {one_of(f"each key of {name}", key, keys): value for key, value in given.items()}
