"""Configs for models with random weights."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qwen4exp.config import Config, parse_config, read_config
from qwen4exp.errors import Qwen4ExpError

_TINY = {
    "vocab_size": 256,
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "eos_token_id": 1,
    "hc_lowrank": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "output_gate_type": "sigmoid",
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
    },
    # With few heads many blocks score exactly 0, and transformers breaks such ties arbitrarily.
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "ple_layer_ids": [2],
    "ngram_vocab_size_base": 101,
    "split_ngram_parts": 4,
    "max_position_embeddings": 4096,
}

# Qwen3.8-Flash-Next, with an eighth of its experts and a hundredth of its n-gram table.
_BENCH = {
    "vocab_size": 248_320,
    "hidden_size": 2560,
    "num_hidden_layers": 48,
    "eos_token_id": 248_044,
    "hc_lowrank": 320,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "output_gate_type": "sigmoid",
    "num_attention_heads": 24,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
    },
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "num_experts": 64,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640,
    "ple_layer_ids": [2],
    "ngram_vocab_size_base": 200_000,
    "split_ngram_parts": 128,
    "max_position_embeddings": 262_144,
}

# A sixth of its layers, with all their experts.
_SLICE = _BENCH | {"num_hidden_layers": 8, "num_experts": 512}

PRESETS: dict[str, dict[str, Any]] = {"tiny": _TINY, "slice": _SLICE, "bench": _BENCH}
"""The text configs."""

_TINY_TOWER = {
    "depth": 2,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_heads": 2,
    "num_position_embeddings": 25,
    "out_hidden_size": 64,
}
_REAL_TOWER = {"out_hidden_size": 2560}  # Its other sizes are the defaults.
TOWERS = {"tiny": _TINY_TOWER, "slice": _REAL_TOWER, "bench": _REAL_TOWER}


def config_from(source: Any, overrides: Mapping[str, Any] | None = None) -> Config:
    """Parse a preset's name, a dict, a transformers config, or a config.json or its folder."""
    if isinstance(source, str) and source in PRESETS:
        return parse_config(PRESETS[source] | {"vision_config": TOWERS[source]}, overrides)
    if isinstance(source, Mapping):
        return parse_config(source, overrides)
    if hasattr(source, "to_dict"):
        return parse_config(source.to_dict(), overrides)
    if isinstance(source, str | os.PathLike) and os.path.exists(os.path.expanduser(source)):
        path = Path(source).expanduser()
        return read_config(path / "config.json" if path.is_dir() else path, overrides)
    raise Qwen4ExpError(
        f"{source!r:.200} is not a preset ({', '.join(PRESETS)}), a config or the path of one."
    )
