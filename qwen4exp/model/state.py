"""One packed pool for all the state that requests keep between steps.

The pool holds blocks of two kinds. A request has one *slot*, for its recurrent state, its ring
buffers and its token counts, and one *page* of the KV cache for every few tokens. A block packs the
tensors of all layers end to end, so each tensor's view has its own offset, and the block's size as
its stride.

A *snapshot* is a slot that the prefix cache holds. The slots' views run on over the pages, so the
same memory can serve as either. `engine.allocator` keeps the two apart.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from qwen4exp.config import Config

Block = Literal["slot", "page"]
LayerState = dict[str, Tensor]
"""A layer's views of the pool, each [blocks, ...]. Block 0 is scratch."""

_INDEX_KEYS_PER_PAGE = 16
_ALIGNMENT = 256


@dataclass(frozen=True)
class StateSpec:
    """One tensor of state: its name, and its shape within a slot or a page."""

    block: Block
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def bytes(self) -> int:
        size = math.prod(self.shape) * self.dtype.itemsize
        return size + -size % _ALIGNMENT


class StateLayout:
    """What a slot and a page hold, and how many bytes they take."""

    def __init__(
        self,
        config: Config,
        dtype: torch.dtype,
        recurrent_dtype: torch.dtype,
        indexer_dtype: torch.dtype | None = None,
        drafts: int = 0,
        has_snapshots: bool = False,
    ) -> None:
        """With `drafts`, the draft layer's state follows that of the model's own layers."""
        self.page_tokens = _INDEX_KEYS_PER_PAGE * config.indexer_compress_ratio
        self.drafts, self.width, self.has_snapshots = drafts, 1 + drafts, has_snapshots
        self.layers = [
            [*self._specs(config, index, dtype, recurrent_dtype, indexer_dtype or dtype)]
            for index in range(config.num_hidden_layers + bool(drafts))
        ]
        self.sampler = [
            StateSpec("slot", "counts", (config.vocab_size,), torch.int32),
            StateSpec("slot", "biases", (config.vocab_size,), torch.float32),
        ]
        specs = [*itertools.chain(*self.layers, self.sampler)]
        self.slot_bytes, self.page_bytes = (
            sum(spec.bytes for spec in specs if spec.block == block) for block in ("slot", "page")
        )
        # A model without attention has nothing in its pages, but its snapshots need their room.
        self.page_bytes = self.page_bytes or self.slot_bytes

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def bytes_for(self, slots: int, pages: int) -> int:
        """Return the size of a pool, including the scratch slot and the scratch page."""
        return (slots + 1) * self.slot_bytes + (pages + 1) * self.page_bytes

    def divide(self, size: int, requests: int, tokens: int, promised: int) -> tuple[int, int]:
        """Return how many slots and pages to make of `size` bytes.

        It makes no more than `requests` requests of `tokens` tokens can use. If memory is short,
        pages for `promised` tokens come first, and slots get at most half.
        """
        longest = self.pages_for(tokens)
        for_slots = min(size // 2, size - self.bytes_for(0, self.pages_for(promised)))
        slots = max(1, min(requests, for_slots // self.slot_bytes))
        return slots, min(self.pages_beside(slots, size), slots * longest)

    def pages_beside(self, slots: int, size: int) -> int:
        """Return how many pages a pool of `size` bytes has room for."""
        return (size - self.bytes_for(slots, 0)) // self.page_bytes

    def _specs(
        self,
        c: Config,
        layer: int,
        dtype: torch.dtype,
        recurrent_dtype: torch.dtype,
        indexer_dtype: torch.dtype,
    ) -> Iterator[StateSpec]:
        def ring(name: str, history: int, width: int, dtype: torch.dtype = dtype) -> StateSpec:
            # The spare rows are where a decode writes. See `ops.ring_buffer`.
            return StateSpec("slot", name, (history + self.width, width), dtype)

        if layer in c.ple_layers:
            history = (c.ple_conv_kernel_size - 1) * c.ngram_size
            yield ring("id_ring", c.ngram_size - 1, 1, torch.int64)
            yield ring("ple_ring", history, c.hc_count * c.hidden_size)
        if c.is_qsa(layer):
            kv_shape = self.page_tokens, 2, c.num_key_value_heads, c.head_dim
            yield StateSpec("page", "kv_cache", kv_shape, dtype)
            keys_shape = _INDEX_KEYS_PER_PAGE, c.indexer_head_dim
            yield StateSpec("page", "index_cache", keys_shape, indexer_dtype)
            # Raw keys wait here for the rest of their block, each with its RoPE cos and sin.
            # Drafting runs ahead of a step's rows, and must not overwrite what a snapshot needs.
            history = c.indexer_compress_ratio - 1 + self.drafts
            yield ring("index_ring", history, c.indexer_head_dim + c.rotary_dim)
        else:
            shape = c.linear_num_value_heads, c.linear_key_head_dim, c.linear_value_head_dim
            yield StateSpec("slot", "recurrent", shape, recurrent_dtype)
            yield ring("conv_ring", c.linear_conv_kernel_dim - 1, c.gdn_conv_dim)
            if self.drafts:
                update = c.linear_key_head_dim + c.linear_value_head_dim + 1
                yield StateSpec("slot", "updates", (self.drafts, shape[0], update), torch.float32)


class Copy(NamedTuple):
    """A copy of one block of the pool to another of its kind."""

    block: Block
    source: int
    target: int


class StatePool:
    """The pool's memory, and each layer's views of it.

    Slots and pages count from 1. Nothing is ever cleared, since no op reads what it did not write.
    """

    def __init__(self, layout: StateLayout, slots: int, pages: int, device: torch.device) -> None:
        self.layout, self.slots, self.pages = layout, slots, pages
        self.memory = torch.empty(layout.bytes_for(slots, pages), dtype=torch.uint8, device=device)
        all_slots = len(self.memory) // layout.slot_bytes if layout.has_snapshots else slots + 1
        self.counts: dict[Block, int] = {"slot": all_slots, "page": pages + 1}
        self.strides: dict[Block, int] = {"slot": layout.slot_bytes, "page": layout.page_bytes}
        self.starts: dict[Block, int] = {"slot": 0, "page": (slots + 1) * layout.slot_bytes}
        offsets = dict(self.starts)
        self.layers: list[LayerState] = [{} for _ in layout.layers]
        self.sampler: LayerState = {}
        owners = [*self.layers, self.sampler]
        for views, specs in zip(owners, [*layout.layers, layout.sampler], strict=True):
            for spec in specs:
                views[spec.name] = self._view(spec, offsets[spec.block])
                offsets[spec.block] += spec.bytes

    def bytes_of(self, block: Block, number: int) -> slice:
        start = self.starts[block] + number * self.strides[block]
        return slice(start, start + self.strides[block])

    def copy(self, block: Block, source: int, target: int) -> None:
        self.memory[self.bytes_of(block, target)] = self.memory[self.bytes_of(block, source)]

    def _view(self, spec: StateSpec, offset: int) -> Tensor:
        item = spec.dtype.itemsize
        blocks, stride = self.counts[spec.block], self.strides[spec.block]
        inner = [math.prod(spec.shape[dim + 1 :]) for dim in range(len(spec.shape))]
        return self.memory.new_empty(0, dtype=spec.dtype).set_(
            self.memory.untyped_storage(),
            offset // item,
            (blocks, *spec.shape),
            (stride // item, *inner),
        )
