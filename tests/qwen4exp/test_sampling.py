import pytest
import torch

from qwen4exp import Prompt
from qwen4exp.engine.requests import EngineRequest, SamplingParams
from qwen4exp.engine.sampling import SamplerOutput
from qwen4exp.ops.sampling import uniform_numbers
from tests.qwen4exp.support import tiny, tokens

PROBABILITIES = torch.tensor([0.1, 0.4, 0.05, 0.3, 0.15, 0.0])
DRAWS = 8000


def choose(logits, requests):
    indices = torch.arange(len(logits), dtype=torch.int32, device=logits.device)
    return SamplerOutput(logits, requests, indices).wait()


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 1e-300}, [0, 1, 0, 0, 0, 0]),
        ({"top_k": 3}, [0, 0.4, 0, 0.3, 0.15, 0]),
        ({"top_k": 10**30}, PROBABILITIES),
        ({"top_p": 0.6}, [0, 0.4, 0, 0.3, 0, 0]),
        ({"min_p": 0.3}, [0, 0.4, 0, 0.3, 0.15, 0]),
        ({"min_p": 0.3, "temperature": 0.5}, [0, 0.16, 0, 0.09, 0, 0]),
        ({"top_p": 0}, [0, 1, 0, 0, 0, 0]),
        # Top-p applies to what top-k leaves: alone, it would keep three tokens.
        ({"top_k": 3, "top_p": 0.8}, [0, 0.4, 0, 0.3, 0, 0]),
    ],
)
def test_distribution(device, settings, weights):
    request = EngineRequest(
        Prompt([0]), SamplingParams(**{"temperature": 1, "seed": 0} | settings), 2
    )
    drawn = choose(PROBABILITIES.log().expand(DRAWS, -1).to(device), [request] * DRAWS)
    counts = torch.tensor([entry.token for entry in drawn]).bincount(minlength=6)
    wanted = torch.as_tensor(weights) / sum(weights)
    deviation = (DRAWS * wanted * (1 - wanted)).sqrt()
    assert ((counts - DRAWS * wanted).abs() <= 4 * deviation).all()


def test_uniform_numbers_are_those_of_splitmix64(device):
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    got = uniform_numbers(torch.tensor(1234567.0, device=device), torch.arange(3, device=device))
    assert got.tolist() == [(value >> 11) / 2**53 for value in published]


def test_each_request_has_its_own_settings(device):
    settings = [{}, {"temperature": 5, "top_k": 1, "logprobs": 2}, {"logprobs": 99}]
    requests = [EngineRequest(Prompt([0]), SamplingParams(**each), 2) for each in settings]
    logits = torch.stack([PROBABILITIES.roll(shift) for shift in range(3)]).log().to(device)
    drawn = choose(logits, requests)
    assert [entry.token for entry in drawn] == [1, 2, 3]
    assert [list(entry.top_logprobs) for entry in drawn] == [[], [2, 4], [3, 5, 0, 2, 4, 1]]


def test_logprobs_of_bfloat16_logits_are_float32(device):
    logits = torch.randn(1, 500, device=device).bfloat16()
    (entry,) = choose(logits, [EngineRequest(Prompt([0]), SamplingParams(), 2)])
    assert entry.logprob == pytest.approx(logits.double().log_softmax(-1).max().item(), abs=1e-5)


def test_seeds():
    llm, prompts = tiny(), [[2, 3]] * 2
    first, same = tokens(llm, prompts, temperature=1, seed=0)
    assert first == same != tokens(llm, prompts, temperature=1, seed=1)[0]

    torch.manual_seed(5)
    unseeded = tokens(llm, prompts, temperature=1)
    torch.manual_seed(5)
    assert unseeded == tokens(llm, prompts, temperature=1)
    assert unseeded[0] != unseeded[1]
