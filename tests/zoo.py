"""Architectures from transformers, unmodified: a random model of each, and what to call it with."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from qwen4exp.bench.peer import cache_keyword

HEADS, VOCABULARY, IMAGE_PATCHES = 4, 1000, 8
Inputs = dict[str, Tensor]


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    tokens: int
    """Of a prompt or a text. A cache has room for as many again."""


TINY = Size(layers=2, width=32, tokens=16)


@dataclass(frozen=True)
class Architecture:
    model_class: str
    settings: Callable[[Size], dict[str, Any]]
    inputs: Callable[[Size], Inputs]
    """Random, and on the CPU."""
    also_split_at: list[str] = field(default_factory=list)
    """Functions of the model's own module."""


def _ids(length: int) -> Tensor:
    return torch.randint(3, VOCABULARY, (1, length))


def _next_token(size: Size) -> Inputs:
    return {"input_ids": _ids(1)}


def _padded_text(size: Size) -> Inputs:
    length = torch.randint(size.tokens // 2, size.tokens, (1, 1))
    mask = torch.arange(size.tokens) < length
    return {"input_ids": _ids(size.tokens), "attention_mask": mask.long()}


def _text_pair(size: Size) -> Inputs:
    return _padded_text(size) | {"decoder_input_ids": _ids(size.tokens // 4)}


def _image(size: Size) -> Inputs:
    return {"pixel_values": torch.randn(1, 3, size.tokens * 2, size.tokens * 2)}


def _spectrogram(size: Size) -> Inputs:
    features = torch.randn(1, 80, 2 * size.tokens)
    return {"input_features": features, "decoder_input_ids": _ids(size.tokens // 4)}


def _waveform(size: Size) -> Inputs:
    return {"input_values": torch.randn(1, 320 * size.tokens)}


def _stack(size: Size, **more: Any) -> dict[str, Any]:
    return {
        "num_hidden_layers": size.layers,
        "hidden_size": size.width,
        "intermediate_size": 2 * size.width,
        "num_attention_heads": HEADS,
        **more,
    }


def _text(size: Size, **more: Any) -> dict[str, Any]:
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return _stack(size, vocab_size=VOCABULARY, **tokens, **more)


def _decoder(size: Size, **more: Any) -> dict[str, Any]:
    return _text(size, num_key_value_heads=HEADS // 2, head_dim=size.width // HEADS, **more)


def _gemma(size: Size) -> dict[str, Any]:
    layer_types = ["sliding_attention", "full_attention"] * (size.layers // 2)
    return _decoder(size, sliding_window=size.tokens // 2, layer_types=layer_types)


def _experts(size: Size, **more: Any) -> dict[str, Any]:
    # `generate` also decodes with "batched_mm" on a GPU.
    return _decoder(size, num_experts_per_tok=2, experts_implementation="batched_mm", **more)


def _qwen_experts(size: Size, **more: Any) -> dict[str, Any]:
    return _experts(size, num_experts=8, moe_intermediate_size=size.width // 2, **more)


def _qwen_next(size: Size) -> dict[str, Any]:
    return _qwen_experts(
        size,
        layer_types=["linear_attention"] * (size.layers - 1) + ["full_attention"],
        shared_expert_intermediate_size=size.width // 2,
        linear_num_key_heads=HEADS // 2,
        linear_num_value_heads=HEADS,
        linear_key_head_dim=size.width // HEADS,
        linear_value_head_dim=size.width // HEADS,
    )


def _modern_bert(size: Size) -> dict[str, Any]:
    return _text(size, local_attention=size.tokens // 2, cls_token_id=1, sep_token_id=2)


def _t5(size: Size) -> dict[str, Any]:
    return {
        "vocab_size": VOCABULARY,
        "num_layers": size.layers // 2,
        "num_heads": HEADS,
        "d_model": size.width,
        "d_kv": size.width // HEADS,
        "d_ff": 2 * size.width,
        "use_cache": False,
    }


def _two_stacks(size: Size, **more: Any) -> dict[str, Any]:
    each = {"layers": size.layers // 2, "attention_heads": HEADS, "ffn_dim": 2 * size.width}
    both = {f"{side}_{name}": each[name] for side in ("encoder", "decoder") for name in each}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    rest = {"vocab_size": VOCABULARY, "d_model": size.width, "use_cache": False}
    return both | tokens | rest | more


def _whisper(size: Size) -> dict[str, Any]:
    # With the default weights, the positions drown the audio and a stale input would hardly show.
    return _two_stacks(size, max_source_positions=size.tokens, init_std=size.width**-0.5)


def _vit(size: Size) -> dict[str, Any]:
    return _stack(size, image_size=2 * size.tokens, patch_size=2 * size.tokens // IMAGE_PATCHES)


def _swin(size: Size) -> dict[str, Any]:
    """Stages of two layers, so that the second has shifted windows."""
    stages = size.layers // 2
    return {
        "image_size": 2 * size.tokens,
        "embed_dim": size.width // stages,
        "depths": [2] * stages,
        "num_heads": [HEADS] * stages,
        "window_size": 4,
    }


def _wav2vec2(size: Size) -> dict[str, Any]:
    return _stack(size, conv_dim=[size.width // 2] * 7, num_conv_pos_embeddings=16)


ARCHITECTURES = {
    "Llama": Architecture("LlamaForCausalLM", _decoder, _next_token),
    "Qwen3": Architecture("Qwen3ForCausalLM", _decoder, _next_token),
    "Gemma3": Architecture("Gemma3ForCausalLM", _gemma, _next_token),
    "GPT-2": Architecture("GPT2LMHeadModel", _text, _next_token),
    "Mixtral": Architecture("MixtralForCausalLM", _experts, _next_token),
    "Qwen3-MoE": Architecture("Qwen3MoeForCausalLM", _qwen_experts, _next_token),
    "Qwen3-Next": Architecture(
        "Qwen3NextForCausalLM",
        _qwen_next,
        _next_token,
        also_split_at=["torch_recurrent_gated_delta_rule"],
    ),
    "BERT": Architecture("BertModel", _text, _padded_text),
    "ModernBERT": Architecture("ModernBertModel", _modern_bert, _padded_text),
    "T5": Architecture("T5ForConditionalGeneration", _t5, _text_pair),
    "BART": Architecture("BartForConditionalGeneration", _two_stacks, _text_pair),
    "ViT": Architecture("ViTModel", _vit, _image),
    "Swin": Architecture("SwinModel", _swin, _image),
    "Whisper": Architecture("WhisperForConditionalGeneration", _whisper, _spectrogram),
    "Wav2Vec2": Architecture("Wav2Vec2Model", _wav2vec2, _waveform),
}


class Specimen:
    """A random model. A decoder is called for one token, on a `StaticCache` after a prompt."""

    def __init__(
        self, architecture: Architecture, size: Size, device: str, dtype: torch.dtype
    ) -> None:
        self._architecture, self._size = architecture, size
        self._device, self._dtype = device, dtype
        model_class = getattr(transformers, architecture.model_class)
        config = model_class.config_class(**architecture.settings(size))
        self.model = model_class(config).to(device, dtype).eval()
        module = importlib.import_module(model_class.__module__)
        self.split_ops = [
            F.scaled_dot_product_attention,
            *(getattr(module, name) for name in architecture.also_split_at),
        ]
        self._prompt = _ids(size.tokens).to(device)
        self._state: dict[str, Any] = {}
        if architecture.inputs is _next_token:
            cache = transformers.StaticCache(config, max_cache_len=2 * size.tokens)
            self._state[cache_keyword(self.model)] = cache
            self.model(self._prompt, **self._state)  # Allocates the cache.

    def reset(self) -> None:
        """Back to the end of the prompt."""
        for cache in self._state.values():
            cache.reset()
            self.model(self._prompt, **self._state)

    def new_arguments(self) -> dict[str, Any]:
        inputs = {
            name: tensor.to(self._device, self._dtype if tensor.is_floating_point() else None)
            for name, tensor in self._architecture.inputs(self._size).items()
        }
        return inputs | self._state


def tensors_of(output: Any) -> dict[str, Tensor]:
    """Copies, since stock's next call overwrites its outputs."""
    return {name: value.clone() for name, value in output.items() if isinstance(value, Tensor)}
