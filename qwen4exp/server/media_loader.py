"""Turn the URLs of a chat into patches, while the event loop and the engine go on.

The work is done in threads, by libraries that let go of the GIL.
"""

import asyncio
import hashlib
import os
from collections.abc import Awaitable, Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from qwen4exp.engine.core import EngineCore
from qwen4exp.errors import Qwen4ExpError, blaming
from qwen4exp.lru_cache import LruCache
from qwen4exp.media import data_urls
from qwen4exp.media.items import DecodedMedia, MediaItem, OpenedMedia, check_length, names_of
from qwen4exp.media.processor import MediaProcessor
from qwen4exp.memory import free_bytes
from qwen4exp.server.bodies import MOST_MEDIA_BYTES
from qwen4exp.server.errors import as_bad_request
from qwen4exp.server.media_memory import Lease, MediaMemory
from qwen4exp.server.media_sources import MediaSources
from qwen4exp.server.protocol import ChatBody

_FETCHES_AT_ONCE = 8
_CACHE_BYTES = 4 * 2**30
_T = TypeVar("_T")


class MediaLoader:
    def __init__(
        self, processor: MediaProcessor, sources: MediaSources, engine: EngineCore
    ) -> None:
        self._processor, self._sources, self._max_len = processor, sources, engine.max_len
        # Videos have threads of their own, so that long ones hold up no image.
        count = min(8, max(2, (os.cpu_count() or 1) // 2))
        self._threads = {kind: ThreadPoolExecutor(count, kind) for kind in ("image", "video")}
        self.memory = MediaMemory(free_bytes(torch.device("cpu")) // 2)
        room = min(_CACHE_BYTES, self.memory.size // 4) * engine.settings.enable_prefix_caching
        self._cache = LruCache[DecodedMedia](room, lambda each: processor.bytes_for(each.tokens))
        """Each turn of a chat sends its files again."""

    async def load(self, body: ChatBody, lease: Lease) -> list[DecodedMedia]:
        """Every item is opened and checked before any is decoded."""
        items, size, fetches = body.media, 0, asyncio.Semaphore(_FETCHES_AT_ONCE)

        def count(more: int) -> None:
            nonlocal size
            if (size := size + more) > MOST_MEDIA_BYTES:
                raise Qwen4ExpError(
                    f"the files of a call may have {MOST_MEDIA_BYTES:,} bytes. Send smaller ones."
                )
            lease.add(more)

        async def run(item: MediaItem, work: Callable[..., _T], *args: Any) -> _T:
            def job() -> _T:
                lease.check()
                return work(*args)

            return await asyncio.wrap_future(self._threads[item.kind].submit(job))

        async def opened(item: MediaItem) -> tuple[Hashable, OpenedMedia]:
            async with fetches:
                if data_urls.is_data_url(item.source):
                    data = await run(item, data_urls.bytes_of, item.source)
                    count(len(data))
                else:
                    data = await self._sources.read(item.source, count)
            digest = await run(item, hashlib.sha256, data)
            kwargs = body.mm_processor_kwargs
            # A hit saves time that a caller can measure, so it is shared only as prefixes are.
            key = body.cache_salt, item.kind, digest.digest(), *sorted(kwargs.items())
            if hit := self._cache.get(key):
                return key, OpenedMedia(hit.tokens, lambda: hit)
            return key, await run(item, self._processor.open, item._replace(source=data), kwargs)

        with as_bad_request("messages"):
            self._processor.check_counts(items)
            keys, headers = zip(*await _all_of(items, map(opened, items)), strict=True)
        with as_bad_request("messages", code="context_length_exceeded"):
            check_length(headers, self._max_len)
        lease.add(self._processor.bytes_for(sum(each.tokens for each in headers)))
        with as_bad_request("messages"):
            decoding = (run(x, each.decode) for x, each in zip(items, headers, strict=True))
            decoded = await _all_of(items, decoding)
        for key, each in zip(keys, decoded, strict=True):
            self._cache.add(key, each)
        return decoded


async def _all_of(items: list[MediaItem], jobs: Iterable[Awaitable[_T]]) -> list[_T]:
    """Run a job for each item. The first error names its item, and cancels the other jobs."""

    async def named(name: str, job: Awaitable[_T]) -> _T:
        with blaming(name):
            return await job

    tasks = [asyncio.create_task(named(*each)) for each in zip(names_of(items), jobs, strict=True)]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
