"""Run the vision tower on the images that a step reaches, and keep their embeddings.

So an image whose tokens come from the prefix cache is not encoded at all, and a video is encoded a
few pairs of frames at a time, between other requests' tokens.
"""

import bisect
import itertools
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import Tensor

import graphsplit
from graphsplit_passes.kernels.launch import IS_INTERPRETED
from qwen4exp.engine.prompts import ImagePatches, Placeholder
from qwen4exp.engine.scheduler import Chunk
from qwen4exp.engine.step import GivenEmbeddings
from qwen4exp.lru_cache import LruCache
from qwen4exp.model.vision import VisionTower, places_of
from qwen4exp.ops.vision_attention import FEW_PATCHES
from qwen4exp.parallel.ranks import Ranks
from qwen4exp.settings import Settings
from qwen4exp.vision_config import MOST_IMAGE_TOKENS, VisionConfig

_CACHED_IMAGES = 4
"""The cache has room for so many images of the largest size."""
# The other options name the text model's ops and sizes.
_SHARED_OPTIONS = "compiler", "simulate", "cache_dir", "dump_dir", "dump_timings"
_LEAST_SIZE, _FINE_SIZES = 32, 2048
_DUMMY_TOKENS = 256


class VisionEncoder:
    def __init__(self, tower: VisionTower, settings: Settings, max_len: int, ranks: Ranks) -> None:
        self._config, self._settings, self._ranks = tower.config, settings, ranks
        self._most_tokens = min(max_len, MOST_IMAGE_TOKENS)
        given = settings.wrap_options
        options = {name: given[name] for name in _SHARED_OPTIONS if name in given}
        if settings.capture_sizes:
            options["capture_sizes"] = _capture_sizes(self._most_tokens)
            # The attention's reference reads the images' bounds on the host.
            options["graphs"] = given["graphs"] if settings.kernels else "piecewise"
        else:
            options["graphs"] = "none"
        dims = {"pixels": 0, "places": 0}
        self._tower = graphsplit.wrap(tower, settings.mode, passes=[], token_dims=dims, **options)
        self._cache = LruCache[Tensor](_CACHED_IMAGES * self._most_tokens, len)
        self.encoded_tokens = 0

    def embeddings(self, chunks: Sequence[Chunk], lead: int) -> GivenEmbeddings:
        """Return those of the chunks' images. With a `lead` of 1, rows get the next token's."""
        found = [*self._images_in(chunks, lead)]
        cached = {key: x for key, *_ in found if (x := self._cache.get(key)) is not None}
        if new := {key: each.patches for key, each, _, _ in found if key not in cached}:
            for key, embeddings in zip(new, self._encode_together([*new.values()]), strict=True):
                # A view would keep all the step's images alive.
                cached[key] = embeddings.clone()
                self._cache.add(key, cached[key])
        return [(row, cached[key][tokens]) for key, _, row, tokens in found]

    def encode(self, images: Sequence[ImagePatches]) -> Tensor:
        """Return the embeddings of these images, end to end, from one call of the tower."""
        device = self._settings.device
        pixels = torch.cat([each.pixels.to(device, non_blocking=True) for each in images])
        places = places_of(each.grid for each in images).to(device, non_blocking=True)
        return self._tower(pixels, places)

    def warm_up(self) -> None:
        """Record every size. Without graphs, compile the kernels."""

        def step(tokens: int) -> None:
            # Small images keep the attention short.
            whole, rest = divmod(tokens - 1, _DUMMY_TOKENS)
            self.encode([self.blank(_DUMMY_TOKENS)] * whole + [self.blank(rest + 1)])

        if self._settings.capture_sizes:
            graphsplit.warm_up(self._tower, step, progress_bar=self._settings.progress_bar)
        elif self._settings.kernels and not IS_INTERPRETED:
            for tokens in 2, FEW_PATCHES // self._config.token_shape[0] + 1:
                step(tokens)

    def blank(self, tokens: int) -> ImagePatches:
        shape = tokens, *self._config.token_shape
        return ImagePatches(
            torch.zeros(shape, dtype=self._settings.dtype, device="cpu"), (1, tokens)
        )

    def _images_in(
        self, chunks: Sequence[Chunk], lead: int
    ) -> Iterator[tuple[Hashable, Placeholder, int, slice]]:
        """Yield each image's key, its placeholder, its first row, and its tokens in the step."""
        rows = itertools.accumulate((chunk.length for chunk in chunks), initial=0)
        for chunk, row in zip(chunks, rows, strict=False):
            request, start, end = chunk.request, chunk.start + lead, chunk.end + lead
            if chunk.is_decode or not (placeholders := request.prompt.placeholders):
                continue
            # A hit saves time that a caller can measure, so it is shared only as prefixes are.
            scope = request.prompt.cache_salt if request.prefix_keys else request.number
            low = bisect.bisect(placeholders, start, key=lambda each: each.end)
            high = bisect.bisect_left(placeholders, end, key=lambda each: each.start)
            for each in placeholders[low:high]:
                first = max(start, each.start)
                tokens = slice(first - each.start, end - each.start)
                yield (scope, each.patches.digest), each, row + first - start, tokens

    def _encode_together(self, images: Sequence[ImagePatches]) -> Sequence[Tensor]:
        """Return each image's embeddings. Every rank has the whole tower, and takes a share."""
        settings, lengths = self._settings, [len(each.pixels) for each in images]
        own = range(settings.shard.rank, len(images), settings.shard.size)
        shape = sum(lengths), self._config.out_hidden_size
        out = torch.zeros(shape, dtype=settings.dtype, device=settings.device)
        targets = out.split(lengths)
        for batch in _batches(own, lengths, self._most_tokens):
            results = self.encode([images[index] for index in batch])
            parts = results.split([lengths[index] for index in batch])
            for index, part in zip(batch, parts, strict=True):
                targets[index].copy_(part)
        self._ranks.all_reduce(out)
        self.encoded_tokens += len(out)
        return targets


def encoder_bytes(config: VisionConfig, settings: Settings, max_len: int) -> int:
    """Return the room for the cache, and for the intermediates of the largest image."""
    patches, values = config.token_shape
    call = patches * (3 * values + 2 * config.intermediate_size + 8 * config.hidden_size)
    token = call + (_CACHED_IMAGES + 2) * config.out_hidden_size
    return min(max_len, MOST_IMAGE_TOKENS) * token * settings.dtype.itemsize


def _batches(indices: range, lengths: Sequence[int], most: int) -> Iterator[list[int]]:
    batch, tokens = list[int](), 0
    for index in indices:
        if batch and tokens + lengths[index] > most:
            yield batch
            batch, tokens = [], 0
        batch.append(index)
        tokens += lengths[index]
    if batch:
        yield batch


def _capture_sizes(most: int) -> list[int]:
    """Return four sizes in each doubling, or two once attention, which skips padding, dominates."""
    sizes = [_LEAST_SIZE]
    while (size := sizes[-1]) < most:
        octave = 1 << size.bit_length() - 1
        sizes.append(size + max(_LEAST_SIZE, octave // (4 if size < _FINE_SIZES else 2)))
    return [*sizes[:-1], most]
