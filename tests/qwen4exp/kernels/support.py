"""Hold a launcher against its reference: in the interpreter at odd sizes, on a GPU at real ones."""

import dataclasses
import itertools
import math
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import graphsplit
from qwen4exp.config import parse_config
from qwen4exp.model.presets import PRESETS
from qwen4exp.model.state import StateLayout, StatePool
from qwen4exp.ops.batch import Batch
from qwen4exp.ops.fp8 import FP8, cast
from tests.qwen4exp.support import ODD_SIZES, TINY, assert_within_one_code

CONFIGS = {
    "odd": parse_config(TINY | ODD_SIZES | {"head_dim": 40, "indexer_n_heads": 3}),
    "real": parse_config(PRESETS["bench"] | {"num_hidden_layers": 4, "ngram_vocab_size_base": 999}),
}
# Of the worst row, against the reference in float32.
BOUNDS = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def scattered(tensors):
    """No stride is 1, the order of the dims is reversed, and the gaps hold NaN or -1."""
    for x in tensors:
        shape = [2 * size + 1 for size in reversed(x.shape)]
        shape[:-1] = reversed(x.shape[1:])
        space = x.new_full(shape, torch.nan if x.is_floating_point() else -1)[..., 1::2]
        yield space.permute(*reversed(range(x.dim()))).copy_(x)


def far_apart(tensors):
    """The later entries of each first dim lie past 2**31 elements. Few pages are ever touched."""
    wide = [x for x in tensors if x.dtype == torch.float16 and len(x) > 1]
    period = sum(x[0].numel() for x in wide)
    size = 2**31 + 2**30 + period * (max(map(len, wide), default=0) + 1)
    space = tensors[0].new_empty(size, dtype=torch.float16)
    offset = 0
    for x in tensors:
        if not any(x is other for other in wide):
            yield x.clone()
            continue
        stride = math.ceil(3 * 2**30 / (len(x) - 1) / period) * period
        yield space.as_strided(x.shape, (stride, *x[0].contiguous().stride()), offset).copy_(x)
        offset += x[0].numel()


LAYOUTS = {
    "packed": lambda tensors: map(torch.clone, tensors),
    "scattered": scattered,
    "far": far_apart,
}


@contextmanager
def poisoned_allocations():
    """Every new tensor starts as NaN, or as the largest integer."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@dataclasses.dataclass
class Case:
    device: str
    sizes: str
    dtype: torch.dtype
    layout: str

    @property
    def config(self):
        return CONFIGS[self.sizes]

    def pick(self, odd, real):
        return real if self.sizes == "real" else odd

    def random(self, *shape, scale=1):
        return (torch.randn(shape, device=self.device) * scale).to(self.dtype)

    def matrix(self, *shape):
        return self.random(*shape, scale=shape[-1] ** -0.5)

    def laid_out(self, args):
        """Copies. A batch's tensors are left as they are."""
        is_batch = lambda value: isinstance(value, Batch)  # noqa: E731
        tensors = [x for x in tree_leaves(args, is_batch) if isinstance(x, torch.Tensor)]
        copies = iter(LAYOUTS[self.layout](tensors))
        return tree_map_only(torch.Tensor, lambda _: next(copies), args, is_leaf=is_batch)

    def check(self, reference, launcher, *args, batch=None, rows=slice(None)):
        """Results must be close in these `rows`, and so must all that was written to `args`."""
        exact = tree_map_only(
            torch.Tensor, lambda x: (x.float() if x.dtype in BOUNDS else x).clone(), args
        )
        given = self.laid_out(args)
        with graphsplit.metadata(**(batch.as_metadata() if batch else {})):
            wanted = reference(*exact)
            with poisoned_allocations():
                got = launcher(*given)
        for ours, theirs in zip(tree_leaves(got), tree_leaves(wanted), strict=True):
            if theirs is not None:
                assert ours.is_contiguous(), "as its fake function says"
                assert theirs[rows].float().isfinite().all()
                self.assert_close(ours[rows], theirs[rows])
        for ours, theirs in zip(tree_leaves(given), tree_leaves(exact), strict=True):
            if isinstance(ours, torch.Tensor):
                self.assert_close(ours[1:], theirs[1:])  # Past the scratch block, if it is state.

    def assert_close(self, got, wanted):
        """NaN marks what nothing has written, so it must be in the same places."""
        assert got.shape == wanted.shape
        if not got.is_floating_point():
            assert torch.equal(got, wanted)
        elif got.numel():
            assert torch.equal(got.isnan(), wanted.isnan())
            if got.dtype == FP8:
                got, wanted = (x.float().nan_to_num().to(FP8) for x in (got, wanted))
                return assert_within_one_code(got, wanted)
            got, wanted = (x.float().nan_to_num().reshape(len(x), -1) for x in (got, wanted))
            errors = (got - wanted).norm(dim=1) / wanted.norm(dim=1).clamp(min=1e-30)
            assert errors.max() <= BOUNDS[self.dtype], f"row {errors.argmax()}: {errors.max()}"

    def traffic(self, requests, layer, padding=0, width=1, indexer_dtype=None, cuts=None):
        """A batch of (tokens before, rows), and a layer's state, which is NaN where it is not live.

        The first requests, as far as they have `width` rows, are decodes. Padding rows claim to be
        a live request's, or far out of range. `cuts` maps a prefill's number to the rows before
        each of its snapshots.
        """
        recurrent = self.dtype if self.layout == "far" else torch.float32
        layout = StateLayout(self.config, self.dtype, recurrent, indexer_dtype, width - 1)
        needs = [layout.pages_for(before + rows) for before, rows in requests]
        pool = StatePool(
            layout,
            len(requests) + 1 + sum(map(len, (cuts or {}).values())),
            sum(needs) + 1,
            torch.device(self.device),
        )
        pool.memory.fill_(0xFF)
        state, free = pool.layers[layer], iter(torch.randperm(pool.pages) + 1)
        table = torch.zeros(pool.slots + 1, max(needs) + 1, dtype=torch.int32)
        slots, indices = [], []
        owned = (torch.randperm(pool.slots) + 1).tolist()
        for slot, (before, rows), need in zip(owned, requests, needs, strict=False):
            table[slot, :need] = torch.stack([*itertools.islice(free, need)])
            slots, indices = slots + [slot] * rows, [*indices, *range(before, before + rows)]
            for name, part in state.items():
                if name.endswith("cache"):
                    live = torch.arange(before * part.shape[1] // layout.page_tokens)
                    places = table[slot, live // part.shape[1]], live % part.shape[1]
                    part[places] = cast(self.random(len(live), *part.shape[2:]), part.dtype)
                elif before and part.is_floating_point():
                    part[slot] = self.random(*part.shape[1:])
                elif before:
                    part[slot] = torch.randint_like(part[slot], 4)

        prefills = [*itertools.dropwhile(lambda request: request[1] == width, requests)]
        lengths = [rows for _, rows in prefills]
        starts = [*itertools.accumulate(lengths, initial=len(slots) - sum(lengths))]
        spare, snapshots = iter(owned[len(requests) :]), None
        if cuts:
            inner = [starts[prefill] + rows for prefill, each in cuts.items() for rows in each]
            starts = sorted(starts + inner)
            snapshots = [next(spare) if end in inner else 0 for end in starts[1:]]
            snapshots = torch.tensor(snapshots, dtype=torch.int32, device=self.device)
        slots += [(owned[0], 10**8)[row % 2] for row in range(padding)]
        indices += [(requests[0][0], -(10**8))[row % 2] for row in range(padding)]
        tensors = [
            torch.tensor(x, dtype=torch.int32) for x in (slots, indices, table.tolist(), starts)
        ]
        context = max(map(sum, prefills), default=0)
        accepted = torch.zeros(pool.slots + 1, dtype=torch.int32)
        accepted[owned] = torch.arange(pool.slots, dtype=torch.int32) % width
        for slot, count in enumerate(accepted.tolist() if "updates" in state else ()):
            state["updates"][slot] *= 0.1
            state["updates"][slot, count:] = torch.nan
        rest = sum(lengths), context, width, accepted.to(self.device) if width > 1 else None
        return Batch(*(x.to(self.device) for x in tensors), *rest, snapshots), state
