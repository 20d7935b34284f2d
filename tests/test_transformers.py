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
from graphsplit.testing import assert_modes_agree
from qwen4exp.bench.peer import cache_keyword
from tests.support import Machine, counting

EXAMPLE = Path(__file__).parents[1] / "examples" / "generate.py"
ATTENTION = [F.scaled_dot_product_attention]
GREEDY = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}


def check_logits(machine, model, make_inputs, splits, *, may_break=False, **options):
    options |= machine.options
    report = graphsplit.explain(model, **make_inputs(), options=options)
    assert len(report.split_points) == splits
    assert may_break or report.graph_breaks == 0
    assert_modes_agree(
        model, lambda call, _: call(**make_inputs()), options=options, modes=["compiled"]
    )
    return report


def ids(machine, length):
    return torch.randint(3, 100, (2, length), device=machine.device)


def tiny_llama(machine, **settings):
    config = transformers.LlamaConfig(
        vocab_size=100,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        eos_token_id=None,
        **settings,
    )
    return transformers.LlamaForCausalLM(config).to(machine.device).eval()


@pytest.mark.hub
def test_gpt2(device):
    machine = Machine(device, "inductor")
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2").to(device)
    report = check_logits(
        machine, model, lambda: {"input_ids": ids(machine, 9)}, 12, split_ops=ATTENTION
    )
    assert report.distinct_pieces == 3


@pytest.mark.hub
def test_t5(device):
    """It is here for its graph breaks, which need no Inductor on a CPU."""
    machine = Machine(device, "inductor" if device == "cuda" else "eager")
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
    model = tiny_llama(machine, attn_implementation=implementation)
    graphsplit.split_at(module, name)
    check_logits(machine, model, lambda: {"input_ids": ids(machine, 7)}, 3)


@pytest.mark.parametrize("graphs", ["piecewise", "full"])
@pytest.mark.parametrize("target", [ATTENTION[0], sdpa_attention.sdpa_attention_forward])
def test_generate_replays_over_a_static_cache(wrapped, graphs, target):
    model, prompt = tiny_llama(wrapped), ids(wrapped, 5)
    fast = wrapped.compile(model, split_ops=[target], graphs=graphs)
    cache = transformers.StaticCache(model.config, max_cache_len=24)
    if wrapped.mode == "compiled":  # Or the first call's graph would move a tensor to the device.
        cache.early_initialization(2, 2, 8, model.dtype, prompt.device)
    wanted = model.generate(prompt, **GREEDY)
    for _ in range(4):
        cache.reset()
        with counting() as grown:
            got = fast.generate(prompt, **{cache_keyword(model): cache}, **GREEDY)
        torch.testing.assert_close(got.logits, wanted.logits, rtol=1e-4, atol=1e-4)
    assert grown.replays >= 7
    assert (grown.fallbacks, list(fast.state_dict())) == (0, list(model.state_dict()))


# How wide the cuts are depends on the version of transformers.
@pytest.mark.filterwarnings("ignore:(?s).*which run between graphs.*`DynamicLayer")
def test_generate_over_a_dynamic_cache_is_cut_around_it(breakable):
    model, prompt = tiny_llama(breakable), ids(breakable, 5)
    fast, wanted = breakable.compile(model, split_ops=ATTENTION), model.generate(prompt, **GREEDY)
    with counting() as grown:
        got = [fast.generate(prompt, **GREEDY).logits for _ in range(6)]
    torch.testing.assert_close(got, [wanted.logits] * 6)
    assert grown.replays >= 14


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_each_call_gets_its_own_output_and_cache(breakable, implementation):
    model = tiny_llama(breakable, attn_implementation=implementation)
    fast, prompts = breakable.compile(model), [ids(breakable, 5) for _ in range(5)]
    with counting() as grown:
        outputs = [fast(prompt, attention_mask=torch.ones_like(prompt)) for prompt in prompts]
    assert grown.replays >= 2
    cache = cache_keyword(model)
    for prompt, output in zip(prompts, outputs, strict=True):
        wanted = model(prompt)
        assert (type(output), list(output)) == (type(wanted), list(wanted))
        pair = [model(prompt[:, :1], **{cache: o[cache]}) for o in (output, wanted)]
        torch.testing.assert_close([output.logits, pair[0][0]], [wanted.logits, pair[1][0]])


WARM_START = """
import sys, torch, transformers, graphsplit
from graphsplit._torch import frames, releases

releases.TESTED_RELEASES.append(torch.__version__)
if sys.argv[1] == "warm":
    frames.Frame.compile = None
sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=9, **sizes)).eval()
ids = torch.randint(9, (2, 5))
with torch.no_grad():
    got = graphsplit.wrap(model, compiler="eager")(ids)
    torch.testing.assert_close(got.logits, model(ids).logits)
"""


def test_a_second_process_skips_dynamo():
    """Its trace has guards on globals that Dynamo names by their addresses."""
    for start in ("cold", "warm"):
        command = [sys.executable, "-c", WARM_START, start]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr


def test_example_of_the_three_modes(device):
    command = [sys.executable, EXAMPLE.with_name("modes.py"), "--device", device]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "GraphsplitWarning" not in result.stderr
    replays = re.findall(r"(\w+): same tokens as the model, (\d+) replays", result.stdout)
    assert replays == [("eager", "0"), ("compiled", "27"), ("breakable", "27")]


def test_main_example_with_random_weights(gpu):
    """On a CPU, the tests of packaging run it."""
    command = [sys.executable, EXAMPLE, "--random-weights"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "GraphsplitWarning" not in result.stderr
    tokens = int(re.search(r"Same (\d+) tokens as eager", result.stdout)[1])
    # Prefill and decode each spend one call warming up and one recording.
    assert f"{2 * tokens - 4} of {2 * tokens} steps replayed CUDA graphs" in result.stdout
