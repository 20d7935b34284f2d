"""A message's content: a text, or a list of parts that are texts, images and videos."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from qwen4exp.errors import Qwen4ExpError
from qwen4exp.media.items import MediaItem

Content = str | list[str | MediaItem]
"""It is a list only if it has media, and then no two texts are neighbours."""

# OpenAI's types, and transformers'.
_KINDS = {"image_url": "image", "video_url": "video", "image": "image", "video": "video"}
# Qwen's own utilities read these from a part, and they would change the output.
_SIZING = (
    *("min_pixels", "max_pixels", "total_pixels", "resized_height", "resized_width"),
    *("fps", "sample_fps", "nframes", "min_frames", "max_frames", "video_start", "video_end"),
)


def content_of(given: Any) -> Content:
    if given is None or isinstance(given, str):
        return given or ""
    if not isinstance(given, list):
        raise Qwen4ExpError("the content must be a text or a list of parts")
    parts: list[Any] = []
    # Texts are joined here, or two of them could spell a control token that neither is checked for.
    for is_text, run in itertools.groupby(map(_part, given), lambda part: isinstance(part, str)):
        neighbours = [*run]
        parts += ["".join(neighbours)] if is_text else neighbours
    return parts if media_in([parts]) else "".join(parts)


def media_in(contents: Iterable[Content]) -> list[MediaItem]:
    lists = (content for content in contents if isinstance(content, list))
    return [part for parts in lists for part in parts if isinstance(part, MediaItem)]


def text_of(content: Content) -> str:
    return content if isinstance(content, str) else "".join(x for x in content if type(x) is str)


def for_template(content: Content) -> str | list[dict[str, str]]:
    if isinstance(content, str):
        return content
    return [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": part.kind}
        for part in content
    ]


def _part(part: Any) -> Any:
    name = part.get("type") if isinstance(part, Mapping) else None
    if name == "text" and isinstance(part.get("text"), str):
        return part["text"]
    if isinstance(name, str) and name in _KINDS:
        source = part.get(name)
        fields = {**part, **source} if isinstance(source, Mapping) else {**part, "source": source}
        if unread := [key for key in _SIZING if fields.get(key) is not None]:
            raise Qwen4ExpError(
                f"a part cannot have {unread[0]!r}. Set min_pixels, max_pixels, fps or max_frames "
                "in mm_processor_kwargs"
            )
        for key in "source", "url", "path":
            if fields.get(key) is not None:
                return MediaItem(_KINDS[name], fields[key])
    raise Qwen4ExpError(
        'each part must be like {"type": "text", "text": "..."} or {"type": "image_url", '
        '"image_url": {"url": "..."}}, or the same with video_url'
    )
