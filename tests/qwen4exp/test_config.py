import dataclasses
import json

import pytest
import torch

from qwen4exp import Qwen4ExpError
from qwen4exp.config import Config, parse_config, read_config
from qwen4exp.model import ngrams
from qwen4exp.model.layers import NgramTable
from qwen4exp.model.model import Qwen4Exp
from qwen4exp.model.presets import config_from
from qwen4exp.ops.ple import ngram_rows
from tests.qwen4exp.support import OFFICIAL_CONFIG, TINY, oracle_config


def test_official_config():
    config = read_config(OFFICIAL_CONFIG)
    assert config.qsa_layers == tuple(range(3, 48, 4))
    assert (config.ple_layers, config.eos_token_ids) == ((1,), (248_044,))
    assert (config.rotary_dim, config.rope_theta, config.gdn_conv_dim) == (64, 1e7, 10_240)
    assert (config.seed, config.norm_topk_prob, config.output_gate_type) == (1234, True, "sigmoid")


def test_bench_is_the_official_model_with_fewer_experts_and_ngrams():
    official, bench = read_config(OFFICIAL_CONFIG), config_from("bench")
    assert bench == dataclasses.replace(official, num_experts=64, ngram_vocab_size_base=200_000)
    assert 20e9 < sum(parameter.numel() for parameter in Qwen4Exp(bench).parameters()) < 21e9


def test_official_hash():
    config = read_config(OFFICIAL_CONFIG)
    assert ngrams.multipliers(config, 0) == [23703573157769, 20109073645365, 8052911324071]
    table = NgramTable(config, 0)
    constants = table.layer_multipliers, table.ngram_heads_vocab_sizes, table.ngram_heads_offsets
    assert table.ngram_embedding.weight.shape == (320_001_536, 160)
    rows = ngram_rows(torch.tensor([[5, 4, 3]]), *constants, eos=248_044)
    assert rows[0, [0, 8, 15]].tolist() == [8807125, 171649727, 319013232]


def test_absent_keys_mean_what_they_do_to_transformers():
    theirs = oracle_config({})
    defaults = {f.name: f.default for f in dataclasses.fields(Config)}
    defaults = {name: value for name, value in defaults.items() if value is not dataclasses.MISSING}
    assert defaults.pop("output_gate_type") == theirs.hidden_act
    del defaults["shard"], defaults["whole"]  # No file has these.
    assert defaults == {name: getattr(theirs, name) for name in defaults}


@pytest.mark.parametrize("name", ["full_attention", "qwen_sparse_attention", "indexed_attention"])
def test_names_of_qsa(name):
    kinds = [name, "linear_attention", name, "linear_attention"]
    assert parse_config(TINY | {"layer_types": kinds}).qsa_layers == (0, 2)


def test_head_may_be_tied_beside_the_text_config():
    assert parse_config({"text_config": TINY, "tie_word_embeddings": True}).tie_word_embeddings


def test_interval_stands_in_for_layer_types():
    assert parse_config(TINY | {"full_attention_interval": 2}).qsa_layers == (1, 3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_ordinary_files(tmp_path, encoding):
    extra = {"note": "déjà", "type": "mine", "pad_token_id": None, "rope_scaling": None}
    text = json.dumps(TINY | extra, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    assert config_from(tmp_path) == config_from(TINY) == config_from(oracle_config())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama"}, "model_type must be 'qwen4_exp'"),
        ({"hidden_size": "64"}, "hidden_size must be an integer"),
        ({"indexer_budget": None}, "indexer_budget is missing"),
        ({"indexer_budget": 18}, "multiple of indexer_compress_ratio"),
        ({"num_experts_per_tok": 9}, "num_experts_per_tok must be an integer from 1 to 8"),
        ({"layer_types": ["linear_attention"]}, "each of the 4 layers"),
        ({"layer_types": ["sliding_attention"] * 4}, "not 'sliding_attention'"),
        ({"ple_layer_ids": [0]}, "ple_layer_ids must be an integer from 1 to 4"),
        ({"eos_token_id": []}, "eos_token_id is missing"),
        ({"attention_bias": True}, "attention_bias must be False"),
        ({"hidden_act": "gelu"}, "hidden_act must be 'silu'"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 4.0}}, "not 'llama3'"),
        ({"rope_parameters": TINY["rope_parameters"] | {"rope_type": "yarn"}}, "YaRN's factor"),
        ({"rope_scaling": {"rope_type": "default"}}, "rope_parameters and rope_scaling differ"),
        ({"rope_parameters": {}}, "partial_rotary_factor is 64"),
        ({"quantization_config": {"quant_method": "awq"}}, "quant_method 'awq', but only 'fp8'"),
        ({"quantization_config": {"bits": 4}}, "quant_method None"),
        ({"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}}, "fmt 'e5m2'"),
        (
            {"quantization_config": {"quant_method": "fp8", "weight_block_size": [64, 64]}},
            r"weight_block_size \[64, 64\], but only \[128, 128\]",
        ),
    ],
)
def test_bad_config(tmp_path, changes, message):
    (tmp_path / "config.json").write_text(json.dumps(TINY | changes))
    with pytest.raises(Qwen4ExpError, match=f"config.json: .*{message}"):
        config_from(tmp_path)


@pytest.mark.parametrize(("text", "message"), [("{", "not valid JSON"), ("[]", "JSON object")])
def test_damaged_file(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(Qwen4ExpError, match=message):
        config_from(tmp_path)


def test_unknown_preset():
    with pytest.raises(Qwen4ExpError, match=r"'tinny' is not a preset \(tiny, slice, bench\)"):
        config_from("tinny")
