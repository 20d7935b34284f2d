"""FP8 checkpoints against their dequantised models, and the FP8 indexer."""

import json

import pytest
import torch

from graphsplit.testing import assert_steady
from qwen4exp import Prompt, Qwen4ExpError
from qwen4exp.config import read_config
from qwen4exp.ops import qsa
from qwen4exp.ops.fp8 import FP8, cast
from qwen4exp.settings import Settings
from tests.qwen4exp.support import (
    FP8_CONFIG,
    OFFICIAL_CONFIG,
    TINY,
    assert_rows_close,
    assert_within_one_code,
    decoded,
    ids_of,
    load,
    make_oracle,
    oracle_logits,
    quantized,
    read,
    tiny,
    tokens,
    write,
)

# Several blocks each way, of which the last is short.
SIZES = {"hidden_size": 272, "moe_intermediate_size": 144, "num_experts": 4}
EXPERT = "model.layers.2.mlp.experts.1.up_proj.weight"
TABLE_SCALE = "model.layers.1.ple.ple_embedding.ngram_embedding.weight_scale"
IDS = ids_of(40)


@pytest.fixture
def pair(tmp_path):
    """An FP8 checkpoint, and the dequantised one."""
    folders = tmp_path / "fp8", tmp_path / "plain"
    oracle = make_oracle(**SIZES)
    for folder in folders:
        oracle.save_pretrained(folder)
    for folder, tensors in zip(folders, quantized(read(folders[0])), strict=True):
        write(folder, tensors)
    config = folders[0] / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | FP8_CONFIG))
    return folders


def test_against_transformers_on_the_dequantised_weights(oracle, pair, device):
    llm = load(pair[0], device)
    ids, logits = decoded(llm, Prompt(ids_of(70)), 8)
    assert_rows_close(logits, oracle_logits(type(oracle).from_pretrained(pair[1]), ids))

    weights = dict(llm._engine.model.named_parameters())
    in_fp8 = {name for name, weight in weights.items() if weight.dtype == FP8}
    assert in_fp8 == {name for name in weights if ".experts." in name or "ngram_emb" in name}


def test_against_the_dequantised_bfloat16_model(pair, device):
    """It is as near to float32 as that model is. Rounding flips some routes, hence the median."""
    exact = load(pair[1], device).logits(IDS)
    ours, theirs = (
        (load(folder, device, dtype="bfloat16").logits(IDS) - exact).norm(dim=1).median()
        for folder in pair
    )
    assert ours <= 1.25 * theirs


@pytest.mark.parametrize("mode", ["compiled", "breakable"])
def test_all_of_it_under_graphs(device, mode):
    options, prompts = {"config": TINY | FP8_CONFIG, "indexer_dtype": "fp8"}, [IDS, [5]]
    wanted = tokens(tiny(device, **options), prompts)
    sizes = {"max_num_batched_tokens": 16, "capture_sizes": [16]}
    llm = tiny(device, mode=mode, draft_tokens=1, **sizes, **options)
    with assert_steady():
        assert tokens(llm, prompts) == wanted


@pytest.mark.parametrize("scale_shape", [(), (1,)])
def test_what_is_stored_decides(folder, scale_shape):
    """Here the config says nothing of FP8, and then the experts alone are in it."""
    stored, plain = quantized(read(folder), scale_shape)
    write(folder, plain)
    wanted = load(folder).logits(IDS)
    experts = {name: tensor for name, tensor in stored.items() if ".experts." in name}
    for tensors in (stored, plain | experts):
        write(folder, tensors)
        assert_rows_close(load(folder).logits(IDS), wanted)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        (EXPERT + "_scale_inv", None, "is missing"),
        (TABLE_SCALE, None, "is missing"),
        (EXPERT + "_scale_inv", torch.ones(32, 1), r"has shape \[32, 1\], not \[1, 1\]"),
        (EXPERT, torch.ones(32, 64), "has dtype F32, not F8_E4M3"),
        (EXPERT, torch.ones(32, 64).to(torch.float8_e5m2), "has dtype F8_E5M2"),
    ],
)
def test_bad_tensor_is_named(folder, name, value, message):
    tensors = quantized(read(folder))[0] | {name: value}
    write(folder, {n: tensor for n, tensor in tensors.items() if tensor is not None})
    with pytest.raises(Qwen4ExpError, match=f"'{name}' .*{message}"):
        load(folder)


def test_random_weights_are_the_plain_ones_rounded(device):
    ours, plain = (tiny(device, config).logits(IDS) for config in (TINY | FP8_CONFIG, TINY))
    assert 0 < ((ours - plain).norm(dim=1) / plain.norm(dim=1)).median() < 0.1


def test_casts_saturate(device):
    x = torch.tensor([-torch.inf, -1e4, -465, 449, 1e30, torch.nan], device=device)
    *finite, last = cast(x, FP8).float().tolist()
    assert finite == [-448] * 3 + [448] * 2
    assert last != last


def test_the_comparison_allows_one_code_and_no_nan():
    codes = torch.arange(127, dtype=torch.uint8)
    values = torch.cat([(codes[1:] + 128).flip(0), codes]).view(FP8)
    assert_within_one_code(values[1:], values[:-1])
    nan = torch.tensor(torch.nan).to(FP8)
    for got, wanted in [*zip(values, values[2:], strict=False), (nan, nan), (nan, values[0])]:
        with pytest.raises(AssertionError):
            assert_within_one_code(got, wanted)


def test_indexer_cache_has_half_the_bytes():
    config = read_config(OFFICIAL_CONFIG)
    plain, fp8 = (Settings(indexer_dtype=name).layout(config) for name in ("bf16", "fp8"))
    assert (plain.page_bytes - fp8.page_bytes) / fp8.page_tokens == 12 * 32
    assert plain.slot_bytes == fp8.slot_bytes


def test_indexer_only_changes_which_blocks_are_chosen(device):
    """Up to 19 tokens, all blocks are."""
    llm, ids = tiny(device, indexer_dtype="fp8"), ids_of(200)
    assert llm._engine.pool.layers[3]["index_cache"].dtype == FP8
    ours, plain = llm.logits(ids), tiny(device).logits(ids)
    is_same = (ours - plain).norm(dim=1) <= 1e-4 * plain.norm(dim=1)
    assert is_same[:19].all()
    assert 0.7 < is_same.float().mean() < 1


def test_queries_of_another_dtype_than_the_cache_fail_at_start_up(device, monkeypatch):
    for name in ("prepare_reference", "prepare_triton"):
        original = getattr(qsa, name)
        spoilt = lambda *args, prepare=original: [x.float() for x in prepare(*args)]  # noqa: E731
        monkeypatch.setattr(qsa, name, spoilt)
    with pytest.raises(Qwen4ExpError, match=r"queries are torch\.float32, but its cache is .*e4m3"):
        tiny(device, indexer_dtype="fp8")
