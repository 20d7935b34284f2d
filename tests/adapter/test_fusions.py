"""Whole decoders under the passes for short steps."""

import copy
from collections import Counter

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

import graphsplit
from graphsplit_passes import DECODE_PASSES
from tests.adapter.models import DECODER, MODELS, STACK, WHOLE, check_generate, make, prompts
from tests.support import counting

PASSES = [*DECODE_PASSES]
NAMES = "projection", "experts", "shared_input", "norm", "rope", "pointwise"
# What each pass does to two layers, in the order of `NAMES`, and the settings of further models.
FUSIONS = {
    "Llama": (14, 0, 6, 4, 2, 6),
    "Qwen3": (14, 0, 6, 4, 2, 6),
    "GPT-2": (8, 0, 0, 4, 0, 6),
    "Gemma3": (14, 0, 6, 4, 2, 2),  # A norm lies between a projection and the residual add.
    "Qwen3-MoE": (10, 4, 4, 6, 2, 6),
    "GPT-OSS": (10, 4, 4, 6, 2, 6),  # Its RoPE tables have a column for each pair.
    "Phi3ForCausalLM": (8, 0, 0, 4, 2, 6),  # Its q, k and v are one weight, as are gate and up.
    "GlmForCausalLM": (12, 0, 4, 4, 2, 6),  # Its RoPE is interleaved, and partial.
    "GPTNeoXForCausalLM": (8, 0, 0, 4, 2, 4),  # Its q, k and v alternate by head.
}


def fusions_of(fast, inputs):
    counts = Counter(fusion.name for fusion in graphsplit.explain(fast, **inputs).fusions)
    return tuple(counts[f"graphsplit::{name}"] for name in NAMES)


@pytest.mark.parametrize("name", FUSIONS)
@pytest.mark.slow
def test_what_is_fused_and_eagers_results(machine, name):
    settings = {} if name in MODELS else STACK if "NeoX" in name else DECODER
    model = make(name, machine.device, **settings)
    fast = graphsplit.wrap(model, **machine.options, passes=PASSES)
    assert fusions_of(fast, prompts(model, 5, 3)) == FUSIONS[name]
    for lengths in [(5, 3), (19,)]:
        check_generate(model, fast, prompts(model, *lengths))


def test_rope_of_another_kind_is_a_near_miss(machine, monkeypatch):
    def without_the_sign(x):
        return torch.cat(x.chunk(2, -1)[::-1], -1)

    monkeypatch.setattr(modeling_llama, "rotate_half", without_the_sign)
    model = make("Llama", machine.device)
    fast = graphsplit.wrap(model, **machine.options, passes=PASSES)
    misses = graphsplit.explain(fast, **prompts(model, 1)).near_misses
    assert [miss.name for miss in misses] == ["graphsplit::rope"] * 2
    check_generate(model, fast, prompts(model, 1))


WIDER = {"hidden_size": 320, "intermediate_size": 1000, "head_dim": 64, "initializer_range": 0.04}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["Llama", "Qwen3", "Gemma3", "GPT-2", "Qwen3-MoE"])
def test_the_error_in_16_bits_is_near_eagers(gpu, name, dtype):
    sizes = {"hidden_size": 320, "initializer_range": 0.04} if name == "GPT-2" else WIDER
    model = make(name, "cuda", **sizes).to(dtype)
    if name == "Qwen3-MoE":  # A choice that flips would outweigh all rounding.
        model = make(name, "cuda", **sizes, num_experts_per_tok=4).to(dtype)
    fast, exact = graphsplit.wrap(model), copy.deepcopy(model).float()
    for batch in (1, 3):
        inputs = prompts(model, *[20] * batch)
        assert fusions_of(fast, prompts(model, *[1] * batch))[0]
        got = fast.generate(**inputs, **WHOLE, max_new_tokens=24)
        eager, wanted = (each(got.sequences[:, :-1]).logits[:, 20:] for each in (model, exact))
        ours = torch.stack(got.logits[1:], 1)
        assert (ours - wanted).norm() <= 1.5 * (eager - wanted).norm()


@pytest.mark.hub
@pytest.mark.slow
def test_smollm2_gives_eagers_tokens(machine):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model, tokenizer = model.to(machine.device), transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer("The sky is blue because", return_tensors="pt").to(machine.device)
    fast = graphsplit.wrap(model, **machine.options, passes=PASSES)
    with counting() as grown:
        got, wanted = (each.generate(**inputs, max_new_tokens=32) for each in (fast, model))
    assert got.tolist() == wanted.tolist()
    assert grown.replays > 16
