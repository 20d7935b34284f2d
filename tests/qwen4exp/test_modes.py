"""One model, three modes: on simulated graphs, and on real ones where there is a GPU."""

import pytest
import torch

import graphsplit
from graphsplit.testing import assert_modes_agree, assert_steady
from qwen4exp import Prompt
from qwen4exp.engine import model_runner, transfers
from qwen4exp.engine.requests import SamplingParams
from qwen4exp.ops.batch import Batch
from tests.qwen4exp.support import (
    assert_rows_close,
    decoded,
    given_counts,
    ids_of,
    load,
    oracle_logits,
    tokens,
)
from tests.support import counting

PROMPTS = [ids_of(length) for length in (1, 70, 2, 33, 5, 130, 17)]
SIZES = {"max_num_batched_tokens": 48, "max_num_seqs": 6}


@pytest.mark.parametrize("mode", ["compiled", "breakable"])
def test_same_tokens_and_nothing_new_after_warm_up(oracle, saved, device, mode):
    wanted = tokens(load(saved, device), PROMPTS)
    llm = load(saved, device, mode=mode, **SIZES)
    with assert_steady():
        for count in (7, 1, 3, 2, 5, 4, 6):
            assert tokens(llm, PROMPTS[:count]) == wanted[:count]
        ids, logits = decoded(llm, Prompt(ids_of(100)), 32)
        llm.generate(Prompt([5, 6, 7], torch.randn(3, 64), torch.randint(9, (3, 3))))
    assert_rows_close(logits, oracle_logits(oracle, ids))

    # A graph break would give a step more than one tape.
    with counting() as grown:
        tokens(llm, [[2, 3, 4]] * 3, max_tokens=5)
    assert grown.replays == 5


@pytest.mark.parametrize(
    ("graphs", "bodies_per_decode", "replays"),
    [("full", 0, 4), ("piecewise", 7, 4), ("none", 7, 0)],
)
def test_graphs_option(saved, wrapped, monkeypatch, graphs, bodies_per_decode, replays):
    options = wrapped.options | SIZES | {"mode": wrapped.mode, "capture_sizes": [4, 16]}
    counts = given_counts(monkeypatch)
    llm = load(saved, wrapped.device, graphs=graphs, **options)
    prompts = [[2, 3], [4], [5, 6, 7]]
    wanted = tokens(load(saved, wrapped.device), prompts, max_tokens=4)

    counts.clear()
    with counting() as grown:
        assert tokens(llm, prompts, max_tokens=4) == wanted
    assert grown.replays == replays
    assert sum(count is None for count in counts) == 8 + 3 * bodies_per_decode


def test_a_decode_is_one_upload_and_one_replay(saved, wrapped, monkeypatch):
    """The embedding, the head and sampling are all inside its graph."""
    options = wrapped.options | SIZES | {"mode": wrapped.mode, "capture_sizes": [4, 16]}
    engine, uploads, ops = load(saved, wrapped.device, **options)._engine, [], []
    for temperature, top_k in (0, 0), (1, 5), (1, 0):
        asked = SamplingParams(max_tokens=9, temperature=temperature, top_k=top_k, top_p=0.9)
        engine.add(Prompt([2, 3]), asked)
    engine.step()
    monkeypatch.setattr(
        transfers, "upload", lambda *args, f=transfers.upload: uploads.append(args) or f(*args)
    )
    monkeypatch.setattr(model_runner, "draw", lambda *args: ops.append("draw"))
    with counting() as grown:
        engine.step()
    assert (len(uploads), ops, grown.replays) == (1, [], 1)
    assert [len(request.generated) for request in engine.step()] == [2] * 3


def test_padding_touches_no_other_request(saved, wrapped):
    sizes = SIZES | {"enable_prefix_caching": False}  # So that no view runs over the scratch page.
    options = wrapped.options | sizes | {"mode": wrapped.mode, "capture_sizes": [8, 48]}
    llm, plain = load(saved, wrapped.device, **options), load(saved, wrapped.device, **sizes)
    for each in (llm, plain):
        tokens(each, PROMPTS[:6])  # Leaves live-looking state in every slot.
        tokens(each, PROMPTS[2:5])

    for views, plain_views in zip(llm._engine.pool.layers, plain._engine.pool.layers, strict=True):
        for name, view in views.items():
            # NaN is what was never written, so it must be in the same places.
            torch.testing.assert_close(
                view[1:], plain_views[name][1:], rtol=1e-4, atol=1e-4, equal_nan=True
            )


def test_the_pool_is_as_in_eager_after_each_padded_prefill(saved):
    """On the CPU only: a GPU keeps any one of the writes to the scratch slot."""
    engine = load(saved)._engine

    def prefill(call, count):
        ids, indices = torch.randint(256, (count,)), torch.arange(count, dtype=torch.int32)
        pages, starts = indices.new_tensor([[0], [1]]), indices.new_tensor([0, count])
        batch = Batch(torch.ones_like(indices), indices, pages, starts, count, count)
        with graphsplit.metadata(**batch.as_metadata()):
            call(ids, indices[:, None].repeat(1, 3), engine.pool.layers)

    options = {"capture_sizes": [16], "token_dims": {"ids": 0, "positions": 0}}
    assert_modes_agree(engine.model, prefill, options=options, modes=["breakable"], sizes=[9, 14])
