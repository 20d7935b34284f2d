"""The kernels of the split ops, on several requests whose lengths miss every block boundary."""

import dataclasses
import functools
import itertools

import pytest
import torch

from graphsplit_passes.kernels.launch import Tiles
from qwen4exp import memory
from qwen4exp.model import ngrams
from qwen4exp.ops import attention, indexer
from qwen4exp.ops.attention import attend_reference, attend_triton
from qwen4exp.ops.batch import Batch
from qwen4exp.ops.fp8 import FP8, cast
from qwen4exp.ops.gdn import gdn_reference, gdn_triton
from qwen4exp.ops.indexer import select_reference, select_triton
from qwen4exp.ops.ple import ple_added_reference, ple_reference, ple_triton
from qwen4exp.ops.qsa import output_gate, qsa_gated_reference, qsa_reference, qsa_triton
from qwen4exp.ops.rotary import prepare_reference, prepare_triton
from tests.qwen4exp.kernels.support import poisoned_allocations
from tests.qwen4exp.support import assert_within_one_code

PLE_LAYER, GDN_LAYER, QSA_LAYER = 1, 2, 3
kinds = pytest.mark.parametrize("kind", ["decode", "mixed", "verify", "mixed verify"])
fused = pytest.mark.parametrize("is_fused", [False, True], ids=["alone", "fused"])


def traffic(case, kind, layer, long=11, **options):
    """Returns the real rows too. `long` is the longest prefill at odd sizes."""
    is_mixed = kind not in ("decode", "verify")
    width = {"verify": 3, "mixed verify": 5}.get(kind, 1)
    contexts = case.pick([int(width > 1), 2, 131], [int(width > 1), 2, 2049, 70_002])
    prefills = case.pick(
        [(0, 2), (44, long), (1, 3), (7, 1)],
        [(0, 2), (1990, 333), (1, 3), (0, 128), (5001, 65), (4000, 1)],
    )
    requests = [(before, width) for before in contexts[is_mixed:]] + prefills * is_mixed
    padding = 0 if is_mixed else width + 1
    if kind == "mixed":  # Snapshots nearer to the start, and to each other, than a ring is long.
        options["cuts"] = {0: [1], 1: [1, 3, prefills[1][1] - 2]}
    batch, state = case.traffic(requests, layer, padding, width, **options)
    return batch, state, slice(sum(rows for _, rows in requests))


def conv_weight(case, width, taps):
    return case.random(taps, 1, width, scale=0.5).permute(2, 1, 0)


def inputs(case, batch, rows, *shape, scale=1):
    x = case.random(len(batch.slots), *shape, scale=scale)
    x[rows.stop :] = torch.nan
    return x


def with_own_output(gdn):
    def run(qkv, z, *rest):
        out = (
            z.new_full((*z.shape, 2), torch.nan)[..., 0]
            if z.stride(-1) > 1
            else z.new_empty(z.shape)
        )
        gdn(qkv, z, *rest[:-2], out, *rest[-2:])
        return out.contiguous()

    return run


@pytest.mark.parametrize(
    ("kind", "gate_type"),
    [
        *itertools.product(["decode", "mixed"], ["sigmoid", "silu"]),
        ("verify", "silu"),
        ("mixed verify", "sigmoid"),
    ],
)
def test_gdn(case, kind, gate_type):
    c = case.config
    batch, state, rows = traffic(case, kind, GDN_LAYER, long=70 if gate_type == "silu" else 32)
    heads, dim = c.linear_num_value_heads, c.linear_value_head_dim
    shapes = (c.gdn_conv_dim,), (heads, dim), (heads,), (heads,)
    projections = [inputs(case, batch, rows, *shape) for shape in shapes]
    a_log = torch.linspace(-6, 4, heads).to(case.device, case.dtype)
    conv = conv_weight(case, c.gdn_conv_dim, c.linear_conv_kernel_dim)
    args = *projections, conv, a_log, case.random(heads), case.random(dim)
    args += state["conv_ring"], state["recurrent"], state.get("updates"), gate_type, 1e-4
    case.check(*map(with_own_output, (gdn_reference, gdn_triton)), *args, batch=batch, rows=rows)


def test_gdn_of_one_token_repeated(case):
    """Equal keys that are never forgotten are the hardest case for a chunk's inverse."""
    c = case.config
    batch, state = case.traffic([(0, 67)], GDN_LAYER)
    heads, dim = c.linear_num_value_heads, c.linear_value_head_dim
    qkv, z = case.random(1, c.gdn_conv_dim).repeat(67, 1), case.random(67, heads, dim)
    a, b = qkv.new_full((67, heads), -9), qkv.new_full((67, heads), 9)
    conv = conv_weight(case, c.gdn_conv_dim, c.linear_conv_kernel_dim)
    args = qkv, z, a, b, conv, case.random(heads), case.random(heads), case.random(dim)
    args += state["conv_ring"], state["recurrent"], None, "sigmoid", 1e-2
    case.check(*map(with_own_output, (gdn_reference, gdn_triton)), *args, batch=batch)


@kinds
@pytest.mark.parametrize(
    ("is_fused", "is_fp8", "first_row"),
    [(False, False, None), (True, False, 200), (True, True, None)],
)
def test_ple(case, kind, is_fused, is_fp8, first_row, monkeypatch):
    monkeypatch.setattr("qwen4exp.ops.ple.padded_all_reduce", lambda x: x.mul_(2))
    c = case.config
    batch, state, rows = traffic(case, kind, PLE_LAYER, long=14)
    width, sizes = c.hc_count * c.hidden_size, torch.tensor(ngrams.head_sizes(c, 0))
    ids = torch.randint(4, batch.slots.shape, dtype=torch.int32, device=case.device)
    ids[ids == 3] = 248_319  # At odd sizes its products wrap, and some hashes are negative.
    hashing = torch.tensor(ngrams.multipliers(c, 0)), sizes, sizes.cumsum(0) - sizes
    args = inputs(case, batch, rows, c.hc_count, c.hidden_size), ids
    table = case.random(sizes.sum(), c.ple_embed_dim // c.ngram_heads)
    table = table[first_row:-first_row] if first_row else table
    args += ((table * 50).to(FP8), table.new_tensor([0.03]).float()) if is_fp8 else (table, None)
    args += tuple(x.to(case.device) for x in hashing)
    args += (case.matrix(width + c.hidden_size, c.ple_embed_dim),)
    args += *case.random(3, width, scale=0.3), conv_weight(case, width, c.ple_conv_kernel_size)
    args += state["id_ring"], state["ple_ring"], first_row, 1, 1e-2
    args += (inputs(case, batch, rows, c.hc_count, c.hidden_size),) * is_fused
    reference = ple_added_reference if is_fused else ple_reference
    case.check(reference, ple_triton, *args, batch=batch, rows=rows)


def qsa_arguments(case, batch, state, rows):
    c = case.config
    dim, index_dim, kv = c.head_dim, c.indexer_head_dim, (c.num_key_value_heads, c.head_dim)
    shapes = (c.num_attention_heads, dim), kv, kv, (c.indexer_n_heads, index_dim), (index_dim,)
    projections = tuple(inputs(case, batch, rows, *shape) for shape in shapes)
    angles = inputs(case, batch, rows, c.rotary_dim // 2, scale=3)
    norms = tuple(case.random(size, scale=0.3) for size in (dim, dim, index_dim, index_dim))
    caches = state["kv_cache"], state["index_cache"], state["index_ring"]
    return projections, torch.cat([angles.cos(), angles.sin()], 1), norms, caches


@kinds
def test_qsa_prepare(case, kind):
    batch, state, rows = traffic(case, kind, QSA_LAYER)
    case.check(
        lambda *args: prepare_reference(*args, batch.without_padding(), 1e-2),
        lambda *args: prepare_triton(*args, batch, 1e-2),
        *qsa_arguments(case, batch, state, rows),
        rows=rows,
    )


@pytest.mark.parametrize("scale", [2**-8, 1, 1000], ids=["denormal", "usual", "saturating"])
def test_qsa_prepare_in_fp8(case, scale):
    """Unlike the other kernels' references, this one runs in the kernel's own dtype."""
    batch, state, rows = traffic(case, "mixed verify", QSA_LAYER, indexer_dtype=FP8)
    projections, cos_sin, norms, caches = qsa_arguments(case, batch, state, rows)
    norms = *norms[:2], *((1 + norm) * scale - 1 for norm in norms[2:])
    args = projections, cos_sin, norms, caches
    given, ratio = case.laid_out(args), case.config.indexer_compress_ratio
    _, wanted = prepare_reference(*args, batch, 1e-2)
    with poisoned_allocations():
        _, got = prepare_triton(*given, batch, 1e-2)
    assert_within_one_code(got, wanted)

    ends = batch.indices % ratio == ratio - 1
    blocks, per_page = batch.indices[ends] // ratio, caches[1].shape[1]
    places = batch.page_table[batch.slots[ends], blocks // per_page], blocks % per_page
    keys = given[3][1][places]
    assert_within_one_code(keys, caches[1][places])
    assert [x.float().abs().max() == 448 for x in (got, keys)] == [scale == 1000] * 2


def parts_of(batch):
    """The decodes and the prefills, each cut in the middle of a request."""
    cuts = sorted(
        {
            0,
            batch.width + 1,
            batch.decode_rows,
            min(batch.decode_rows + 7, len(batch.slots)),
            len(batch.slots),
        }
    )
    return [*map(slice, cuts, cuts[1:])]


def stored(case, kind, **options):
    """A batch whose own keys and values are in the caches."""
    batch, state, rows = traffic(case, kind, QSA_LAYER, **options)
    prepare_reference(*qsa_arguments(case, batch, state, rows), batch.without_padding(), 1e-6)
    return batch, state, rows


@kinds
@pytest.mark.parametrize(
    ("scores", "dtype"), [("spread", None), ("tied", None), ("zero", None), ("small", FP8)]
)
def test_select(case, kind, scores, dtype, monkeypatch):
    """Small integers make every score exact, so the blocks must be the very same."""
    c, (batch, state, rows) = case.config, stored(case, kind, indexer_dtype=dtype)
    if case.sizes == "odd":  # So that there are more blocks, and more candidates, than lanes.
        for name in ("_SELECT_DECODES", "_SELECT_PREFILLS"):
            monkeypatch.setattr(indexer, name, Tiles(cols=8))
    scale = {"spread": 8, "small": 2, "tied": 0.3, "zero": 0}[scores]
    cache = cast((state["index_cache"].float() * 3).round(), dtype or case.dtype)
    queries = inputs(case, batch, rows, c.indexer_n_heads, c.indexer_head_dim, scale=scale).round()
    queries = cast(queries, cache.dtype)
    ratio = c.indexer_compress_ratio
    kept = c.indexer_budget // ratio
    for part in parts_of(batch):
        wanted = select_reference(queries, cache, batch.without_padding(), part, ratio, kept)
        given = case.laid_out((queries, cache))
        with poisoned_allocations():
            got = select_triton(*given, batch, part, ratio, kept)
        complete = (batch.without_padding().indices[part, None] + 1) // ratio
        is_listed = torch.arange(kept, device=case.device) < complete
        assert torch.equal(got[is_listed], wanted[is_listed])


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize(("scale", "dtype"), [(8, None), (0.3, None), (0, None), (2, FP8)])
@pytest.mark.slow
def test_select_in_a_long_context(case, width, scale, dtype, monkeypatch):
    """Contexts end on a vector's edge, inside one, and between a decode's rows.

    Each one's last blocks score highest, since they have no maximum.
    """
    c, dtype = case.config, dtype or case.dtype
    ratio, kept = c.indexer_compress_ratio, c.indexer_budget // c.indexer_compress_ratio
    if case.sizes == "odd":
        monkeypatch.setattr(indexer, "_SELECT_DECODES", Tiles(cols=16))
    pages = case.pick(19, 2**14)
    ends = [pages * 16 * ratio - short for short in (0, 5 * ratio, 16 * ratio - 1)]
    ints = functools.partial(torch.tensor, dtype=torch.int32, device=case.device)
    table = torch.randperm(3 * pages, device=case.device).int().view(3, pages)
    indices = ints([index for end in ends for index in range(end - width, end)])
    batch = Batch(
        ints(range(3)).repeat_interleave(width), indices, table, ints([3 * width]), width=width
    )
    cache = case.random(3 * pages, 16, c.indexer_head_dim).round()
    cache[table[:, -1]] *= 2
    queries = case.random(3 * width, c.indexer_n_heads, c.indexer_head_dim, scale=scale).round()
    args, rest = (
        (cast(queries, dtype), cast(cache, dtype)),
        (batch, slice(0, 3 * width), ratio, kept),
    )
    with poisoned_allocations():
        got = select_triton(*case.laid_out(args), *rest)
    assert torch.equal(got, select_reference(*args, *rest))


@pytest.mark.parametrize("kind", ["decode", "swept", "gathered"])
@fused
def test_attend(case, kind, is_fused, monkeypatch):
    c, (batch, state, rows) = case.config, stored(case, kind)
    if kind == "gathered":
        monkeypatch.setattr(attention, "SWEPT_TOKENS", 0)
    ratio, plain = c.indexer_compress_ratio, batch.without_padding()
    kept = (
        case.pick(23, c.indexer_budget // ratio) if kind == "decode" else c.indexer_budget // ratio
    )
    queries = inputs(case, batch, rows, c.indexer_n_heads, c.indexer_head_dim)
    blocks = select_reference(queries, state["index_cache"], plain, slice(None), ratio, kept)

    def by_parts(attend, batch):
        def run(q, cache, blocks, *gate):
            out = q.new_empty(q.shape)
            for part in parts_of(batch):
                attend(q, cache, blocks[part], out, batch, part, ratio, *gate)
            return out

        return run

    q = inputs(case, batch, rows, c.num_attention_heads, c.head_dim, scale=2)
    gate = [inputs(case, batch, rows, *q.shape[1:], scale=2)] * is_fused

    def reference(q, cache, blocks, *gate):
        out = by_parts(attend_reference, plain)(q, cache, blocks)
        return output_gate(out, *gate) if gate else out

    launcher = by_parts(attend_triton, batch)
    case.check(reference, launcher, q, state["kv_cache"], blocks, *gate, rows=rows)


@pytest.mark.parametrize(
    ("kind", "is_fused"), [("decode", False), ("mixed", True), ("verify", True)]
)
def test_qsa_in_slices(case, kind, is_fused, monkeypatch):
    """In float32, since rounding would change which blocks are chosen."""
    if case.layout == "far":
        pytest.skip("its parts are tested so")
    case = dataclasses.replace(case, dtype=torch.float32)
    batch, state, rows = traffic(case, kind, QSA_LAYER)
    projections, cos_sin, norms, caches = qsa_arguments(case, batch, state, rows)
    monkeypatch.setattr(memory, "ELEMENTS", case.pick(400, 2**19))
    args = *projections, cos_sin, *norms, *caches, case.config.indexer_budget, 1e-6
    args += (inputs(case, batch, rows, *projections[0].shape[1:]),) * is_fused
    reference = qsa_gated_reference if is_fused else qsa_reference
    case.check(reference, qsa_triton, *args, batch=batch, rows=rows)


@pytest.mark.parametrize("beyond", [0, 1])
def test_qsa_on_both_sides_of_its_budget(case, beyond):
    """A prefill that leaves out no token skips the indexer."""
    case, c = dataclasses.replace(case, dtype=torch.float32, layout="packed"), case.config
    length = c.indexer_budget + c.indexer_compress_ratio - 1 + beyond
    batch, state = case.traffic([(length + 9, 1), (length - 3, 3)], QSA_LAYER)
    projections, cos_sin, norms, caches = qsa_arguments(case, batch, state, slice(4))
    args = *projections, cos_sin, *norms, *caches, c.indexer_budget, 1e-6
    case.check(qsa_reference, qsa_triton, *args, batch=batch)
