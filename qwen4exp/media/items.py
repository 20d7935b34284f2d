"""An image or a video at each stage: as it is given, opened, and decoded."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from qwen4exp.engine.prompts import ImagePatches
from qwen4exp.errors import Qwen4ExpError


class MediaItem(NamedTuple):
    kind: str
    """Either "image" or "video"."""
    source: Any


class DecodedMedia(NamedTuple):
    kind: str
    patches: Sequence[ImagePatches]
    """One for an image, and one for each pair of a video's frames."""
    seconds: Sequence[float] = ()
    """The time of each pair."""

    @property
    def tokens(self) -> int:
        return sum(len(each.pixels) for each in self.patches)


class OpenedMedia(NamedTuple):
    """An item that is within the limits, by its header. None of its pixels have been decoded."""

    tokens: int
    decode: Callable[[], DecodedMedia]


def names_of(items: Sequence[MediaItem]) -> list[str]:
    """Return a name for each item, such as "image 0", for error messages."""
    counts = {"image": itertools.count(), "video": itertools.count()}
    return [f"{item.kind} {next(counts[item.kind])}" for item in items]


def check_length(items: Sequence[OpenedMedia], max_len: int) -> None:
    if (tokens := sum(item.tokens for item in items)) >= max_len:
        raise Qwen4ExpError(
            f"the prompt is too long: its images and videos take {tokens:,} tokens, but the "
            f"maximum context length is {max_len:,}. Give fewer or smaller ones, or lower "
            "max_pixels in mm_processor_kwargs."
        )


def check_pixels(width: int, height: int, most: int) -> None:
    if not 0 < width * height <= most:
        raise Qwen4ExpError(
            f"it has {width:,} x {height:,} pixels, but must have from 1 to {most:,}. Resize it."
        )
    if max(width, height) > 200 * min(width, height):
        raise Qwen4ExpError(
            f"it has {width:,} x {height:,} pixels, but the model takes no side that is over 200 "
            "times the other. Crop it."
        )
