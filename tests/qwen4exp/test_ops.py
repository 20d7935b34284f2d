"""What the kernels' references promise, beyond the model's parity with transformers."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import graphsplit
from graphsplit.testing import assert_op
from qwen4exp import memory
from qwen4exp.ops.attention import attend_reference
from qwen4exp.ops.batch import SCRATCH, Batch
from qwen4exp.ops.delta import delta_chunk, delta_step
from qwen4exp.ops.experts import experts
from qwen4exp.ops.gdn import gdn
from qwen4exp.ops.indexer import select_reference
from qwen4exp.ops.norm import norm
from qwen4exp.ops.ring_buffer import ring_window
from tests.qwen4exp.support import assert_rows_close, ids_of, tiny

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)


@seeded
@given(
    steps=st.lists(st.lists(st.integers(0, 12), min_size=3, max_size=3), min_size=1, max_size=6),
    taps=st.integers(1, 4),
    dilation=st.integers(1, 3),
    spare=st.integers(0, 2),
)
def test_look_back_over_any_batches(steps, taps, dilation, spare):
    reach = (taps - 1) * dilation
    whole = torch.randn(4, 80, 2)
    padded = F.pad(whole, (0, 0, reach, 0), value=7)
    ring, done = torch.full((4, max(1, reach + spare), 2), torch.nan), [0] * 4
    for lengths in filter(any, steps):
        rows = [(slot, done[slot] + i) for slot, n in enumerate(lengths, 1) for i in range(n)]
        done = [before + n for before, n in zip(done, [0, *lengths], strict=True)]
        slots, indices = torch.tensor(rows, dtype=torch.int32).T
        batch = Batch(slots, indices, None, None, False)
        got = ring_window(whole[slots, indices], ring, batch, taps, dilation, before_start=7)
        wanted = [padded[slot, index : index + reach + 1 : dilation] for slot, index in rows]
        assert torch.equal(got, torch.stack(wanted))


def test_each_op_is_as_declared(device):
    """On the arguments that the model gives it, unfused and fused, in a prefill and a decode."""
    checked = set()

    class Checking(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "qwen4exp" and type(args[0]) is torch.Tensor:
                case = op.name().removeprefix("qwen4exp::"), len(args[0])
                if case not in checked and case != ("end_step", 7):  # It leaves a prefill alone.
                    checked.add(case)
                    if case[0] == "end_step":  # Or its count of accepted drafts would stay 0.
                        args[-1].fill_(1)
                    assert_op(op, args, kwargs=kwargs)
            return op(*args, **(kwargs or {}))

    for llm in (tiny(device), tiny(device, mode="breakable", graphs="none")):
        with Checking():
            llm.generate([ids_of(7)], max_tokens=2, ignore_eos=True)
    split_ops = {"gdn", "qsa", "qsa_gated", "ple", "ple_added"}
    others = {"experts", "hyper", "linear", "moe_tail", "rope_table", "route", "begin_step"}
    cases = {(name, tokens) for name in split_ops | others for tokens in (7, 1)}
    assert checked == cases | {("end_step", 1)}


def test_no_live_place_is_written_twice_in_one_go(monkeypatch):
    """A CPU keeps the last of such writes, but a GPU keeps any."""
    llm, store, places = tiny(), torch.Tensor.__setitem__, []
    pool = llm._engine.pool.memory.untyped_storage().data_ptr()

    def watched(tensor, index, value):
        if isinstance(index, tuple) and tensor.untyped_storage().data_ptr() == pool:
            each = torch.broadcast_tensors(*map(torch.as_tensor, index))
            places.append(torch.stack(each, 1)[each[0] != SCRATCH])
        store(tensor, index, value)

    monkeypatch.setattr(torch.Tensor, "__setitem__", watched)
    llm.logits(ids_of(70))
    assert len(places) == 2 * (3 + 2 + 1) + 2, "all rings, also in a snapshot, and QSA's caches"
    assert all(len(each.unique(dim=0)) == len(each) for each in places)


@pytest.mark.parametrize("length", [2, 63, 64])
@pytest.mark.parametrize("rate", [0.01, 30])
def test_chunk_equals_steps(device, length, rate):
    q, k = F.normalize(torch.randn(2, length, 3, 8, device=device), dim=-1)
    decay, beta = torch.rand(2, length, 3, device=device)
    inputs = q, k, torch.randn(length, 3, 5, device=device), -rate * decay, beta
    first = torch.randn(3, 8, 5, device=device)
    state, outs = first[None], []
    for token in zip(*(x.split(1) for x in inputs), strict=True):
        out, state, _ = delta_step(state, *token)
        outs.append(out)
    got, last = delta_chunk(first, *inputs)
    assert_rows_close(got, torch.cat(outs))
    assert_rows_close(last[None], state)


@pytest.mark.parametrize(("count", "top_k"), [(1, 1), (1, 3), (2, 3), (5, 2), (67, 3), (9, 7)])
@pytest.mark.parametrize("routing", ["spread", "crowded"])
def test_experts(device, count, top_k, routing):
    x = torch.randn(12, count * 2, device=device).T[::2]
    gate_up, down = torch.randn(7, 10, 12, device=device), torch.randn(7, 5, 12, device=device).mT
    scores = torch.rand(count if routing == "spread" else 1, 7, device=device)
    chosen = scores.topk(top_k).indices.expand(count, -1)
    gate, up = torch.einsum("tkwh,th->tkw", gate_up[chosen], x).chunk(2, -1)
    wanted = torch.einsum("tkhw,tkw->tkh", down[chosen], F.silu(gate) * up)
    assert_rows_close(experts(x, chosen, gate_up, down, None, None, False), wanted)

    x[-1] = torch.nan
    torch.testing.assert_close(
        experts(x, chosen, gate_up, down, None, None, False)[:-1], wanted[:-1], rtol=1e-4, atol=1e-4
    )


def tokens_seen(queries, cache, indices, pages, kept):
    """With equal scores and one-hot values, a row's output shows what it attends to."""
    rows, device = slice(len(indices)), cache.device
    batch = Batch(indices * 0, indices, indices.new_zeros(1, pages), None)
    blocks = select_reference(queries, cache, batch, rows, 4, kept)
    kv = torch.eye(64, device=device)[None, :, None, None].expand(-1, -1, 2, -1, -1)
    q, out = torch.zeros(2, len(indices), 1, 64, device=device)
    attend_reference(q, kv, blocks, out, batch, rows, 4)
    return [row.nonzero()[:, 1].tolist() for row in out]


@pytest.mark.parametrize("pages", [1, 40])
def test_selection(device, pages):
    """Block 2 alone scores, so the others tie. Two blocks fit the budget."""
    cache = torch.zeros(1, 16, 1, device=device)
    cache[0, 2] = 1
    indices = torch.tensor([0, 3, 9, 19, 22], device=device)
    assert tokens_seen(cache.new_ones(5, 2, 1), cache, indices, pages, kept=2) == [
        [0],
        [0, 1, 2, 3],
        list(range(10)),
        [0, 1, 2, 3, 8, 9, 10, 11],  # This token does not see itself.
        [0, 1, 2, 3, 8, 9, 10, 11, 20, 21, 22],
    ]


def test_scores_that_bfloat16_would_tie_are_ranked(device):
    cache = torch.zeros(1, 16, 2, dtype=torch.bfloat16, device=device)
    cache[0, :2, 0], cache[0, 1, 1] = 1, 2**-10
    index = torch.tensor([7], device=device)
    assert tokens_seen(cache.new_ones(1, 1, 2), cache, index, 1, kept=1) == [[4, 5, 6, 7]]


def test_norm_rounds_once(device):
    x, weight = torch.randn(9, 32, device=device).bfloat16(), torch.randn(32, device=device) / 100
    weight = weight.bfloat16()
    assert torch.equal(norm(x, weight, 1e-6), norm(x.float(), weight.float(), 1e-6).bfloat16())


def test_gdn_computes_and_keeps_float32_from_bfloat16(device):
    """A decode row and a prefill, both from earlier state."""
    shapes = (6, 32), (6, 2, 8), (6, 2), (6, 2), (32, 1, 4), (2,), (2,), (8,), (3, 3, 32)
    inputs = [torch.randn(shape, device=device).bfloat16() for shape in shapes]
    half = torch.randn(3, 2, 8, 8, device=device)
    full = half.clone()
    slots, indices = torch.tensor([[1, 2, 2, 2, 2, 2], [9, 4, 5, 6, 7, 8]], device=device)
    with graphsplit.metadata(
        **Batch(slots, indices, None, slots.new_tensor([1, 6]), 5).as_metadata()
    ):
        gdn(*(x.float() for x in inputs), full, None, wanted := inputs[1].float(), "silu", 1e-6)
        gdn(*inputs, half, None, got := inputs[1].clone(), "silu", 1e-6)
    assert torch.equal(got, wanted.bfloat16())
    assert_rows_close(half, full, 1e-6)


def test_slices_change_nothing(monkeypatch):
    llm = tiny()
    wanted = llm.logits(ids_of(70))
    monkeypatch.setattr(memory, "ELEMENTS", 15_000)
    assert_rows_close(llm.logits(ids_of(70)), wanted)


def test_padding_rows_of_nan_change_no_live_byte(device):
    """Here the padding rows claim to be tokens of requests in the batch, and of one outside it."""

    def step(slots, indices, real):
        llm = tiny(device, enable_prefix_caching=False)  # So that no view runs over another.
        llm.generate([ids_of(70), ids_of(71), ids_of(72)], max_tokens=2, ignore_eos=True)
        engine = llm._engine
        slots, indices = torch.tensor([slots, indices], dtype=torch.int32, device=device)
        embeddings = engine.model.embed(slots)
        embeddings[real:] = torch.nan
        batch = Batch(
            slots, indices, engine._runner.input_builder.page_table, slots.new_tensor([real])
        )
        before = [view.clone() for views in engine.pool.layers for view in views.values()]
        with engine._step_context(), graphsplit.metadata(**batch.as_metadata()):
            positions = indices[:, None].repeat(1, 3)
            _, out = engine.model(slots, positions, engine.pool.layers, embeddings)
        after = [view for views in engine.pool.layers for view in views.values()]
        changed = [
            (old.view(torch.uint8) != new.view(torch.uint8)).flatten(1).any(1)[1:].tolist()
            for old, new in zip(before, after, strict=True)
        ]
        return out[:real].clone(), changed, [view[1:].float().nan_to_num(1e9) for view in after]

    wanted, wanted_changes, wanted_state = step([1, 3], [71, 73], real=2)
    got, changes, state = step([1, 3, 3, 2, 1], [71, 73, 73, 10**6, 3], real=2)
    assert_rows_close(got, wanted)
    assert changes == wanted_changes
    torch.testing.assert_close(state, wanted_state, rtol=1e-4, atol=1e-4)
