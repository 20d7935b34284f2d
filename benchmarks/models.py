"""transformers' models at the sizes of trained ones, with random weights, and prompts for them."""

from typing import Any

import torch
import transformers
from torch import Tensor

_DENSE = {"tie_word_embeddings": True, "num_key_value_heads": 8}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "Llama 3.2 1B": (
        "LlamaConfig",
        _DENSE
        | {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192}
        | {"num_hidden_layers": 16, "num_attention_heads": 32, "head_dim": 64},
    ),
    "Qwen3 0.6B": (
        "Qwen3Config",
        _DENSE
        | {"vocab_size": 151936, "hidden_size": 1024, "intermediate_size": 3072}
        | {"num_hidden_layers": 28, "num_attention_heads": 16, "head_dim": 128},
    ),
    "Gemma3 1B": (
        "Gemma3TextConfig",
        {"vocab_size": 262144, "hidden_size": 1152, "intermediate_size": 6912}
        | {"num_hidden_layers": 26, "num_attention_heads": 4, "num_key_value_heads": 1}
        | {"head_dim": 256, "sliding_window": 512},
    ),
    "GPT-2": ("GPT2Config", {}),
    "Llama 3.1 8B": (
        "LlamaConfig",
        {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
        | {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8},
    ),
    # These are the sizes of Qwen3-30B-A3B, with 8 of its 48 layers.
    "Qwen3-MoE": (
        "Qwen3MoeConfig",
        {"vocab_size": 151936, "hidden_size": 2048, "moe_intermediate_size": 768}
        | {"num_hidden_layers": 8, "num_attention_heads": 32, "num_key_value_heads": 4}
        | {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True},
    ),
}
_DRY = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
_DRY_EXTRAS = {
    "GPT-2": {"num_attention_heads": 2},
    "Qwen3-MoE": {"num_experts": 8, "moe_intermediate_size": 8},
}


def random_model(name: str, dry_run: bool) -> Any:
    config_class, settings = MODELS[name]
    if dry_run:
        settings = settings | _DRY | _DRY_EXTRAS.get(name, {})
    torch.manual_seed(0)
    config = getattr(transformers, config_class)(**settings, eos_token_id=None, pad_token_id=0)
    with torch.device("cpu" if dry_run else "cuda"):
        dtype = torch.float32 if dry_run else torch.bfloat16
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    # Each token is checked for the end of the text, as with a trained model, but none is.
    model.generation_config.eos_token_id = config.vocab_size
    if hasattr(config, "num_experts"):
        # With the default of 0.02, the layers drown the embeddings, and rounding flips choices of
        # experts until the error hides a real fault.
        torch.nn.init.normal_(model.get_input_embeddings().weight, std=1)
    return model


def prompt_for(model: Any, batch: int, length: int) -> dict[str, Tensor]:
    """The rows of a batch have from half of `length` to all of it, and are padded on the left."""
    lengths = length - torch.arange(batch) * length // (2 * batch)
    mask = (torch.arange(length, 0, -1) <= lengths[:, None]).long()
    ids = torch.randint(1, model.config.vocab_size, mask.shape) * mask
    return {"input_ids": ids.to(model.device), "attention_mask": mask.to(model.device)}


def bytes_read(model: Any) -> float:
    """Count the weights that one token needs: the head's, and of experts the chosen share."""
    config, head = model.config, model.get_output_embeddings().weight
    tables = {x.weight for x in model.modules() if isinstance(x, torch.nn.Embedding)} - {head}
    share = getattr(config, "num_experts_per_tok", 1) / getattr(config, "num_experts", 1)
    weights = (weight for weight in model.parameters() if weight not in tables)
    return sum(weight.nbytes * (share if weight.dim() == 3 else 1) for weight in weights)
