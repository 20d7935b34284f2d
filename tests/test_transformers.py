"""Unmodified transformers models, with their real weights where there is a network."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.integrations import sdpa_attention
from transformers.models.llama import modeling_llama

import graphsplit
from tests.support import Machine, counting

EXAMPLE = Path(__file__).parents[1] / "examples" / "generate.py"
ATTENTION = [F.scaled_dot_product_attention]


def check_logits(machine, model, make_inputs, splits, *, may_break=False, **options):
    report = graphsplit.explain(model, **make_inputs(), options=machine.options | options)
    assert len(report.split_points) == splits
    assert may_break or report.graph_breaks == 0
    fast = machine.compile(model, **options)
    with counting() as grown:
        for _ in range(4):
            inputs = make_inputs()
            got, wanted = fast(**inputs).logits, model(**inputs).logits
            torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)
    assert (grown.replays, grown.fallbacks) == (2 * (report.graph_breaks + 1), 0)
    return grown


def ids(machine, length):
    return torch.randint(3, 100, (2, length), device=machine.device)


@pytest.mark.hub
def test_gpt2(device):
    machine = Machine(device, "inductor")
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2").to(device)
    grown = check_logits(
        machine, model, lambda: {"input_ids": ids(machine, 9)}, 12, split_ops=ATTENTION
    )
    assert grown.compiles == 3


@pytest.mark.hub
def test_t5(device):
    machine = Machine(device, "inductor")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small").to(device)

    def make_inputs():
        return {"input_ids": ids(machine, 9), "decoder_input_ids": ids(machine, 4)}

    # Dynamo cannot trace the deep copy that T5 makes.
    check_logits(machine, model, make_inputs, 18, may_break=True, split_ops=ATTENTION)


@pytest.mark.parametrize(
    ("implementation", "module", "name"),
    [
        ("eager", modeling_llama, "eager_attention_forward"),
        ("sdpa", sdpa_attention, "sdpa_attention_forward"),
    ],
)
@pytest.mark.filterwarnings("ignore:(?s)not capturing.*copies Python data")
def test_llama_split_at_a_function_of_transformers(machine, implementation, module, name):
    config = transformers.LlamaConfig(
        vocab_size=100,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        attn_implementation=implementation,
    )
    model = transformers.LlamaForCausalLM(config).to(machine.device).eval()
    graphsplit.split_at(module, name)
    check_logits(machine, model, lambda: {"input_ids": ids(machine, 7)}, 3)


def run_example(*arguments):
    command = [sys.executable, EXAMPLE, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "GraphsplitWarning" not in result.stderr
    assert "30 split points, 31 pieces (3 distinct), 0 graph breaks" in result.stdout
    assert "tokens/s" in result.stdout
    tokens = int(re.search(r"Same (\d+) tokens as eager", result.stdout)[1])
    # Of three generations, prefill and decode each spend one call warming up and one recording.
    assert f"2 recordings, {3 * tokens - 4} replays, 0 fallbacks" in result.stdout
    return result.stdout


@pytest.mark.hub
def test_main_example():
    assert "Paris" in run_example("--prompt", "What is the capital of France?", "--tokens", "12")


def test_main_example_with_random_weights(gpu):
    assert "CUDA graphs" in run_example("--random-weights")
