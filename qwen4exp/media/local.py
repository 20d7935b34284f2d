"""The media of `LLM`'s prompts, which may be any file or object of the caller's own."""

import os
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from qwen4exp.errors import Qwen4ExpError, blaming
from qwen4exp.media import data_urls
from qwen4exp.media.items import DecodedMedia, MediaItem, check_length, names_of
from qwen4exp.media.processor import MediaProcessor
from qwen4exp.memory import free_bytes
from qwen4exp.tokenizer import PAD_TOKENS, marker_of


@dataclass(frozen=True)
class MediaPrompt:
    """A text with images and videos. No chat template is applied to it: for that, see `LLM.chat`.

    The text may have `<|vision_start|><|image_pad|><|vision_end|>` for each image, and the same
    with `<|video_pad|>` for each video. If it has none of a kind, those go before it.
    """

    text: str
    images: Sequence[Any] = ()
    """Each is a path, a file's bytes, a PIL image, or a uint8 array or tensor."""
    videos: Sequence[Any] = ()
    """Each is a path, a file's bytes, or a tuple of images and their rate: (frames, fps)."""
    cache_salt: str | None = None


def items_of(prompt: MediaPrompt) -> list[MediaItem]:
    items = []
    for kind, sources in ("image", prompt.images), ("video", prompt.videos):
        if not isinstance(sources, list | tuple):
            raise Qwen4ExpError(f"{kind}s must be a list, not a {type(sources).__name__}.")
        items += [MediaItem(kind, source) for source in sources]
    return items


def marked_text(prompt: MediaPrompt) -> str:
    if not isinstance(prompt.text, str):
        raise Qwen4ExpError(f"text must be a str, not a {type(prompt.text).__name__}.")
    unplaced = (item.kind for item in items_of(prompt) if PAD_TOKENS[item.kind] not in prompt.text)
    return "".join(map(marker_of, unplaced)) + prompt.text


def decode_all(
    prompts: Sequence[Sequence[MediaItem]],
    processor: MediaProcessor,
    kwargs: Mapping[str, Any],
    max_len: int,
) -> list[list[DecodedMedia]]:
    """Decode the items of each prompt, in threads, once all have been opened and checked.

    An item that several prompts have is decoded once.
    """
    names: dict[Hashable, str] = {}
    distinct: dict[Hashable, MediaItem] = {}
    for index, items in enumerate(prompts):
        with blaming(f"prompt {index}"):
            processor.check_counts(items)
        for name, item in zip(names_of(items), items, strict=True):
            names.setdefault(_identity(item), f"prompt {index}: {name}")
            distinct[_identity(item)] = item
    if not distinct:
        return [[] for _ in prompts]

    def for_each(work: Callable[[Any], Any], values: dict[Hashable, Any]) -> dict[Hashable, Any]:
        def run(key: Hashable) -> tuple[Hashable, Any]:
            with blaming(names[key]):
                return key, work(values[key])

        with ThreadPoolExecutor(min(8, os.cpu_count() or 1), "media") as threads:
            return dict(threads.map(run, values))

    opened = for_each(lambda item: processor.open(resolved(item), kwargs), distinct)
    for index, items in enumerate(prompts):
        with blaming(f"prompt {index}"):
            check_length([opened[_identity(item)] for item in items], max_len)
    needed = processor.bytes_for(sum(each.tokens for each in opened.values()))
    if needed > (free := free_bytes(torch.device("cpu"))):
        raise Qwen4ExpError(
            f"the media would take {needed / 1e9:.1f} GB of host memory, but {free / 1e9:.1f} GB "
            "are free. Give fewer prompts at a time."
        )
    decoded = for_each(lambda each: each.decode(), opened)
    return [[decoded[_identity(item)] for item in items] for items in prompts]


def _identity(item: MediaItem) -> Hashable:
    return item.kind, item.source if isinstance(item.source, str | Path) else id(item.source)


def resolved(item: MediaItem) -> MediaItem:
    """Turn its paths into `Path`s that can be read, and `data:` URLs into bytes."""
    return item._replace(source=_resolved(item.source))


def _resolved(source: Any) -> Any:
    if type(source) in (list, tuple):  # A video's frames.
        return type(source)(map(_resolved, source))
    if data_urls.is_data_url(source):
        return data_urls.bytes_of(source)
    if isinstance(source, str) and re.match(r"\w+://", source):
        raise Qwen4ExpError(f"{source!r:.80} is a URL, which only the server fetches. Give a path.")
    if isinstance(source, str | os.PathLike):
        try:
            open(source := Path(os.path.expanduser(source)), "rb").close()
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise Qwen4ExpError(f"cannot read {str(source)!r:.200}: {cause}.") from None
    return source
