"""The model's dimensions, under the names that config.json gives them."""

import json
import math
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields, replace
from pathlib import Path
from typing import Any

from qwen4exp.errors import Qwen4ExpError, blaming, integer, number, one_of
from qwen4exp.ops.fp8 import BLOCK
from qwen4exp.vision_config import VisionConfig, parse_vision_config

_GDN = "linear_attention"
_QSA = ("full_attention", "qwen_sparse_attention", "indexed_attention")
_ROPE_NAMES = ("rope_parameters", "rope_scaling")
# Any other value would need code that the model does not have.
_SUPPORTED = {"hidden_act": "silu", "attention_bias": False, "indexer_kv_heads": 1}
_MULTIPLES = {
    "num_attention_heads": "num_key_value_heads",
    "linear_num_value_heads": "linear_num_key_heads",
    "indexer_budget": "indexer_compress_ratio",
}


@dataclass(frozen=True)
class Shard:
    """Which part of a model a rank holds."""

    rank: int = 0
    size: int = 1
    splits_experts: bool = False
    """Whether it holds some experts whole (expert parallelism), and not a slice of each."""

    def rows(self, count: int) -> tuple[int | None, int]:
        """Return this rank's first of `count` rows, or None if it has all, and how many it has."""
        own = count // self.size
        return self.rank * own if self.size > 1 else None, own


@dataclass(frozen=True)
class Yarn:
    """RoPE scaling for longer contexts, from Peng et al., "YaRN" (arXiv:2309.00071)."""

    factor: float
    original_max_position_embeddings: int
    attention_factor: float
    beta_fast: float
    beta_slow: float


@dataclass(frozen=True, kw_only=True)
class Config:
    """The model's dimensions.

    The defaults are what an absent key means to transformers. They are not the real model's.
    """

    vocab_size: int = 248_320
    hidden_size: int = 2048
    num_hidden_layers: int = 40
    max_position_embeddings: int = 32_768
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    eos_token_ids: tuple[int, ...]

    hc_count: int = 4
    hc_lowrank: int = 320

    linear_num_key_heads: int = 16
    linear_num_value_heads: int = 32
    linear_key_head_dim: int = 128
    linear_value_head_dim: int = 128
    linear_conv_kernel_dim: int = 4
    output_gate_type: str = "silu"

    qsa_layers: tuple[int, ...]
    """The zero-based indices of the QSA layers. The other layers are GDN."""
    num_attention_heads: int = 16
    num_key_value_heads: int = 2
    head_dim: int = 256
    rotary_dim: int
    rope_theta: float
    mrope_section: tuple[int, ...]
    yarn: Yarn | None
    indexer_n_heads: int
    indexer_head_dim: int
    indexer_budget: int
    indexer_compress_ratio: int

    num_experts: int = 512
    num_experts_per_tok: int = 10
    moe_intermediate_size: int = 512
    shared_expert_intermediate_size: int = 512
    norm_topk_prob: bool = True

    ple_layers: tuple[int, ...]
    """The zero-based indices of the PLE layers. The file's `ple_layer_ids` are one-based."""
    ple_embed_dim: int
    ple_conv_kernel_size: int = 4
    ngram_size: int = 3
    heads_per_ngram: int = 8
    ngram_vocab_size_base: int = 20_000_000
    make_ngram_vocab_size_divisible_by: int = 128
    split_ngram_parts: int = 512
    seed: int = 1234

    fp8_experts: bool
    fp8_table: bool
    """Both FP8 flags follow `quantization_config`, unless the checkpoint's tensors differ."""

    unsupported_mtp: str | None
    """The config's setting for the draft layer that `mtp.Drafter` does not implement, if any."""

    vision: VisionConfig | None
    why_no_vision: str
    """If there is no vision tower, this is the cause, as a clause."""

    shard: Shard = Shard()
    whole: "Config | None" = None
    """The unsharded config, if the sizes above are one rank's. See `parallel.shards`."""

    def without_vision(self, why: str) -> "Config":
        return replace(self, vision=None, why_no_vision=why) if self.vision else self

    @property
    def draft_layer(self) -> int:
        """The index of MTP's one layer."""
        return self.num_hidden_layers

    def is_qsa(self, layer: int) -> bool:
        return layer in self.qsa_layers or layer == self.draft_layer

    @property
    def ngram_heads(self) -> int:
        return (self.ngram_size - 1) * self.heads_per_ngram

    @property
    def gdn_conv_dim(self) -> int:
        keys = self.linear_num_key_heads * self.linear_key_head_dim
        return 2 * keys + self.linear_num_value_heads * self.linear_value_head_dim


def read_config(path: Path, overrides: Mapping[str, Any] | None = None) -> Config:
    given = read_json(path)
    with blaming(str(path)):
        return parse_config(given, overrides)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise Qwen4ExpError(f"cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise Qwen4ExpError(f"{path} is not valid JSON: {error}. Mend or replace it.") from None
    return dict(_mapping(str(path), content))


def parse_config(whole: Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> Config:
    """Parse a flat config, or one with a `text_config`. Unused keys are ignored."""
    one_of("model_type", whole.get("model_type", "qwen4_exp"), ("qwen4_exp", "qwen4_exp_text"))
    text = _mapping("text_config", whole.get("text_config") or whole)
    if overrides:
        changes = {**overrides, **_mapping("text_config", overrides.get("text_config", {}))}
        whole, text = _overridden(whole, changes), _overridden(text, changes)
    given: dict[str, Any] = {f.name: f.default for f in fields(Config) if f.default is not MISSING}
    given |= {name: value for name, value in text.items() if value is not None}
    for name, supported in _SUPPORTED.items():
        one_of(name, given.get(name, supported), [supported])
    given.setdefault("ple_embed_dim", given["hidden_size"])
    given["tie_word_embeddings"] = whole.get("tie_word_embeddings") or given["tie_word_embeddings"]
    quantization = whole.get("quantization_config") or text.get("quantization_config")
    given["fp8_experts"] = given["fp8_table"] = _is_fp8(quantization)

    values: dict[str, Any] = {}
    for field in fields(Config):
        name, value = field.name, given.get(field.name)
        if field.type is bool:
            values[name] = one_of(name, value, (True, False))
        elif field.type is int and name != "rotary_dim":
            if value is None:
                raise Qwen4ExpError(f"{name} is missing, and has no default. Add it.")
            values[name] = integer(name, value, least=0 if name == "seed" else 1)
    ple_ids = _integers("ple_layer_ids", given.get("ple_layer_ids"), 1, values["num_hidden_layers"])
    rotary = _rotary(given)
    if yarn := rotary["yarn"]:
        longest = int(yarn.factor * yarn.original_max_position_embeddings)
        values["max_position_embeddings"] = max(values["max_position_embeddings"], longest)
    config = Config(
        **values,
        **rotary,
        **_vision(whole.get("vision_config"), values["hidden_size"]),
        unsupported_mtp=_unsupported_mtp(given, rotary["rope_theta"]),
        rms_norm_eps=number("rms_norm_eps", given["rms_norm_eps"]),
        output_gate_type=one_of("output_gate_type", given["output_gate_type"], ("sigmoid", "silu")),
        eos_token_ids=token_ids("eos_token_id", given.get("eos_token_id")),
        qsa_layers=_qsa_layers(given),
        ple_layers=tuple(sorted({n - 1 for n in ple_ids})),
    )
    _check_together(config)
    return config


def token_ids(name: str, value: Any) -> tuple[int, ...]:
    return _integers(name, value, 0, 2**31)


def _integers(name: str, value: Any, least: int, most: int) -> tuple[int, ...]:
    items = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return tuple(integer(f"each of {name}", item, least, most) for item in items)


def _mapping(name: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise Qwen4ExpError(f"{name} must be a JSON object, not a {type(value).__name__}.")
    return value


def _overridden(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `changes` into a config. RoPE's settings have two names, and either one overrides."""
    merged = dict(config)
    for name, value in changes.items():
        names = _ROPE_NAMES if name in _ROPE_NAMES else [name]
        for each in [n for n in names if merged.get(n)] or [name]:
            old = merged.get(each)
            is_merged = isinstance(old, Mapping) and isinstance(value, Mapping)
            merged[each] = {**old, **value} if is_merged else value  # type: ignore[dict-item]
    return merged


def _vision(given: Any, hidden_size: int) -> dict[str, Any]:
    """A tower that cannot run does not keep the text model from running."""
    if given is None:
        return {"vision": None, "why_no_vision": "the config has no vision_config"}
    try:
        vision = parse_vision_config(_mapping("it", given), hidden_size)
    except Qwen4ExpError as error:
        return {"vision": None, "why_no_vision": f"in vision_config, {str(error).rstrip('.')}"}
    return {"vision": vision, "why_no_vision": ""}


def _unsupported_mtp(given: Mapping[str, Any], rope_theta: float) -> str | None:
    block = given.get("mtp", {})
    if not isinstance(block, Mapping):
        return f"mtp is {block!r:.80}"
    supported: dict[str, list[Any]] = {
        "mtp_num_hidden_layers": [1],
        "mtp_use_dedicated_embeddings": [False],
        "mtp.num_hidden_layers": [1],
        "mtp.layer_types": [[kind] for kind in _QSA],
        "mtp.hybrid": [True],
        "mtp.rope_theta": [rope_theta],
    }
    found = {name: value for name, value in given.items() if name.startswith("mtp_")}
    for name, value in (found | {f"mtp.{name}": value for name, value in block.items()}).items():
        if value is not None and value not in supported.get(name, ()):
            return f"{name} is {value!r:.80}"
    return None


def _is_fp8(quantization: Any) -> bool:
    if not quantization:
        return False
    supported = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [BLOCK, BLOCK]}
    given = supported | {"quant_method": None} | {**_mapping("quantization_config", quantization)}
    for name, wanted in supported.items():
        value = given[name]
        if ([*value] if isinstance(value, tuple) else value) != wanted:
            raise Qwen4ExpError(
                f"quantization_config has {name} {value!r:.80}, but only {wanted!r} is "
                "supported. Use the official FP8 checkpoint, or the BF16 one."
            )
    return True


def _qsa_layers(given: Mapping[str, Any]) -> tuple[int, ...]:
    count, kinds = given["num_hidden_layers"], given.get("layer_types")
    if kinds is None:
        interval = integer("full_attention_interval", given.get("full_attention_interval", 4))
        return tuple(range(interval - 1, count, interval))
    if not isinstance(kinds, list | tuple) or len(kinds) != count:
        raise Qwen4ExpError(f"layer_types must list one type for each of the {count} layers.")
    kinds = [one_of("each of layer_types", kind, (_GDN, *_QSA)) for kind in kinds]
    return tuple(index for index, kind in enumerate(kinds) if kind != _GDN)


def _rotary(given: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {"rope_theta": 1e4, "partial_rotary_factor": 1.0, "mrope_section": [11, 11, 10]}
    rope = {name: given.get(name, default) for name, default in defaults.items()}
    new, old = (_mapping(name, given.get(name, {})) for name in _ROPE_NAMES)
    rope |= {**new, **old}
    kinds = [one_of(n, rope.get(n, "default"), ["default", "yarn"]) for n in ("rope_type", "type")]
    if new and old and new != old:
        raise Qwen4ExpError("rope_parameters and rope_scaling differ. Keep only one of them.")
    one_of("mrope_interleaved", rope.get("mrope_interleaved", True), [True])
    share = number("partial_rotary_factor", rope["partial_rotary_factor"], most=1)
    sections = _integers("mrope_section", rope["mrope_section"], 0, 2**31)
    if len(sections) != 3:
        raise Qwen4ExpError("mrope_section must list three sizes: time, height and width.")
    return {
        "rotary_dim": int(given["head_dim"] * share),
        "rope_theta": number("rope_theta", rope["rope_theta"], least=1),
        "mrope_section": sections,
        "yarn": _yarn(rope, given["max_position_embeddings"]) if "yarn" in kinds else None,
    }


def _yarn(rope: Mapping[str, Any], positions: int) -> Yarn:
    for name, supported in {"mscale": None, "mscale_all_dim": None, "truncate": True}.items():
        one_of(name, rope.get(name, supported), [supported])
    factor = number("YaRN's factor", rope.get("factor"), 1, 1024)
    original = "original_max_position_embeddings"
    defaults = {"attention_factor": 1 + math.log(factor) / 10, "beta_fast": 32, "beta_slow": 1}
    others = {name: number(name, rope.get(name) or x, 1e-3) for name, x in defaults.items()}
    return Yarn(factor, integer(original, rope.get(original) or positions), **others)


def _check_together(config: Config) -> None:
    for name, divisor in _MULTIPLES.items():
        if getattr(config, name) % getattr(config, divisor):
            raise Qwen4ExpError(f"{name} must be a multiple of {divisor}.")
    integer("num_experts_per_tok", config.num_experts_per_tok, most=config.num_experts)
    if config.rotary_dim not in range(2, config.indexer_head_dim + 1, 2):
        raise Qwen4ExpError(
            f"head_dim times partial_rotary_factor is {config.rotary_dim}, but must be an even "
            f"number from 2 to indexer_head_dim, which is {config.indexer_head_dim}."
        )
    if not config.ple_layers:
        return
    integer("ngram_size", config.ngram_size, least=2)
    if config.ple_embed_dim % config.ngram_heads:
        raise Qwen4ExpError(f"ple_embed_dim must be a multiple of {config.ngram_heads} heads.")
    if not config.eos_token_ids:
        raise Qwen4ExpError("eos_token_id is missing. PLE's n-grams start after that token.")
