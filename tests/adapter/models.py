"""Tiny random models of transformers, and a way to hold `generate` to eager's results."""

import torch
import transformers

from qwen4exp.bench.peer import cache_keyword
from tests.support import counting

VOCABULARY = 97
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
# With the default weights, attention is all but uniform, and a wrong position would hardly show.
STACK = TOKENS | {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
}
DECODER = STACK | {"num_key_value_heads": 2, "head_dim": 8}
WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
DELTA_RULE = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "head_dim": 32,
}
TWO_STACKS = TOKENS | {"d_model": 32, "decoder_start_token_id": 1, "init_std": 0.2}
TWO_STACKS |= {"encoder_layers": 3, "decoder_layers": 2}
for side in ("encoder", "decoder"):
    TWO_STACKS |= {f"{side}_attention_heads": 4, f"{side}_ffn_dim": 48}
T5 = {
    "d_model": 32,
    "d_kv": 8,
    "d_ff": 48,
    "num_layers": 3,
    "num_decoder_layers": 2,
    "num_heads": 4,
}
NO_SUPPRESSION = {"suppress_tokens": None, "begin_suppress_tokens": None}

MODELS = {
    "Llama": ("LlamaForCausalLM", DECODER),
    "Qwen3": ("Qwen3ForCausalLM", DECODER),
    "GPT-2": ("GPT2LMHeadModel", {k: v for k, v in STACK.items() if k != "intermediate_size"}),
    "Mixtral": ("MixtralForCausalLM", DECODER | {"num_local_experts": 4}),
    "Qwen3-MoE": ("Qwen3MoeForCausalLM", DECODER | EXPERTS),
    "Mistral": ("MistralForCausalLM", DECODER | {"sliding_window": 5}),
    "Gemma3": ("Gemma3ForCausalLM", DECODER | WINDOWS | {"query_pre_attn_scalar": 4}),
    "Qwen3-Next": (
        "Qwen3NextForCausalLM",
        DECODER | EXPERTS | DELTA_RULE | {"shared_expert_intermediate_size": 16},
    ),
    "Qwen3.5": ("Qwen3_5ForCausalLM", DECODER | DELTA_RULE),
    "T5": ("T5ForConditionalGeneration", TOKENS | T5 | {"decoder_start_token_id": 0}),
    "Whisper": (
        "WhisperForConditionalGeneration",
        TWO_STACKS | NO_SUPPRESSION | {"max_source_positions": 10, "eos_token_id": 2},
    ),
    # Each of these has something of its own, as its comment says.
    "OPT": ("OPTForCausalLM", STACK | {"ffn_dim": 48, "init_std": 0.2}),  # A stack further down.
    "BART": ("BartForConditionalGeneration", TWO_STACKS | {"forced_eos_token_id": None}),  # Slots.
    "Gemma2": (  # A soft cap.
        "Gemma2ForCausalLM",
        DECODER | WINDOWS | {"attn_logit_softcapping": 0.5, "attn_implementation": "eager"},
    ),
    "GPT-OSS": ("GptOssForCausalLM", DECODER | WINDOWS | {"num_local_experts": 4}),  # Sinks.
    "Gemma4": (  # Layers that share keys and values.
        "Gemma4ForCausalLM",
        DECODER
        | WINDOWS
        | {"num_hidden_layers": 4, "layer_types": WINDOWS["layer_types"] * 2}
        | {"num_kv_shared_layers": 2, "global_head_dim": 16, "initializer_range": 0.05}
        | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8},
    ),
    "LFM2": ("Lfm2ForCausalLM", DECODER | {"layer_types": ["conv", "full_attention"]}),  # A mixer.
}
WHOLE = {"return_dict_in_generate": True, "output_logits": True}


def make(name, device, **settings):
    model_class, own = MODELS.get(name) or (name, {})
    model_class = getattr(transformers, model_class)
    return model_class(model_class.config_class(**own | settings)).to(device).eval()


def prompts(model, *lengths):
    """A left-padded batch."""
    if model.main_input_name == "input_features":
        return {"input_features": torch.randn(len(lengths), 80, 20, device=model.device)}
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    ids = torch.randint(3, VOCABULARY, mask.shape) * mask
    return {"input_ids": ids.to(model.device), "attention_mask": mask.long().to(model.device)}


def cache_of(model, output):
    return output[cache_keyword(model)]


def tensors_in(cache):
    """Its keys, values, lengths and recurrent states."""
    if hasattr(cache, "cross_attention_cache"):
        return tensors_in(cache.self_attention_cache) + tensors_in(cache.cross_attention_cache)
    names = "keys", "values", "cumulative_length", "conv_states", "recurrent_states"
    names += ("cumulative_length_linear",)
    return [[getattr(layer, name, None) for name in names] for layer in cache.layers]


def assert_close(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3)


def check_generate(model, fast, inputs, tokens=8, **settings):
    """Returns how much each counter grew."""
    settings = inputs | WHOLE | {"max_new_tokens": tokens} | settings
    torch.manual_seed(1)
    wanted = model.generate(**settings)
    torch.manual_seed(1)
    with counting() as grown:
        got = fast.generate(**settings)
    assert got.sequences.tolist() == wanted.sequences.tolist()
    assert_close(got.logits, wanted.logits)
    if settings.get("use_cache", True):
        assert type(cache_of(model, got)) is type(cache_of(model, wanted))
        assert_close(tensors_in(cache_of(model, got)), tensors_in(cache_of(model, wanted)))
    return grown
