"""A rank's part of the model is a model with fewer heads and narrower experts."""

from dataclasses import replace

from qwen4exp.config import Config, Shard
from qwen4exp.errors import Qwen4ExpError
from qwen4exp.ops.fp8 import BLOCK

_HEADS = ("num_attention_heads", "linear_num_key_heads", "linear_num_value_heads")
_KV_HEADS = "num_key_value_heads"


def config_of(whole: Config, shard: Shard) -> Config:
    """`vocab_size` and `num_experts` stay, since every rank sees all logits and routes all."""
    if shard.size == 1:
        return whole
    if obstacle := _obstacle(whole, shard):
        sizes = range(1, whole.num_attention_heads + 1)
        fitting = [n for n in sizes if not _obstacle(whole, replace(shard, size=n))]
        by_experts = not _obstacle(whole, replace(shard, splits_experts=True))
        raise Qwen4ExpError(
            f"tensor_parallel_size is {shard.size}, which {obstacle}. "
            f"Use {' or '.join(map(str, fitting))}"
            f"{', or set enable_expert_parallel' * by_experts}."
        )
    divided = {name: getattr(whole, name) // shard.size for name in _divided(shard)}
    divided[_KV_HEADS] = max(1, whole.num_key_value_heads // shard.size)
    return replace(whole, shard=shard, whole=whole, **divided)


def _divided(shard: Shard) -> list[str]:
    routed = [] if shard.splits_experts else ["moe_intermediate_size"]
    return [*_HEADS, "shared_expert_intermediate_size", *routed]


def _obstacle(config: Config, shard: Shard) -> str | None:
    names = [*_divided(shard), "vocab_size"]
    names += ["num_experts"] * shard.splits_experts
    names += ["make_ngram_vocab_size_divisible_by"] * bool(config.ple_layers)
    names += [_KV_HEADS] * bool(shard.size % config.num_key_value_heads)
    if uneven := [name for name in names if getattr(config, name) % shard.size]:
        return "does not divide " + ", ".join(f"{n} ({getattr(config, n):,})" for n in uneven)
    cuts_fp8 = config.fp8_experts and shard.size > 1 and not shard.splits_experts
    if cuts_fp8 and (width := config.moe_intermediate_size) % (shard.size * BLOCK):
        return f"would cut moe_intermediate_size ({width}) inside the FP8 blocks of {BLOCK}"
    return None
