import pytest
import torch

from qwen4exp import Prompt
from qwen4exp.engine.requests import EngineRequest, SamplingParams
from qwen4exp.ops.bodies import use_kernels
from qwen4exp.ops.sampling import sample, splitmix
from tests.qwen4exp.support import ids_of, tiny, tokens

PROBABILITIES = torch.tensor([0.1, 0.4, 0.05, 0.3, 0.15, 0.0])
DRAWS = 8000


def choose(logits, **asked):
    request = EngineRequest(Prompt([0]), SamplingParams(**asked), 2)
    settings = logits.new_tensor(request.settings_for(logits.shape[1]), dtype=torch.float64)
    indices = torch.arange(len(logits), dtype=torch.int32, device=logits.device)
    with use_kernels(logits.is_cuda):
        return sample(logits, None, settings.repeat(len(logits), 1), indices)


@pytest.mark.parametrize("impossible", [0, 100], ids=["listed", "checked"])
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
def test_distribution(device, settings, weights, impossible):
    """With more than 64 tokens and no top-k, the kernels draw by rejection."""
    logits = torch.cat([PROBABILITIES, torch.zeros(impossible)]).log().to(device)
    drawn, _ = choose(logits.expand(DRAWS, -1), **{"temperature": 1, "seed": 0} | settings)
    counts = drawn.cpu().bincount(minlength=6)
    wanted = torch.as_tensor(weights) / sum(weights)
    deviation = (DRAWS * wanted * (1 - wanted)).sqrt()
    assert ((counts - DRAWS * wanted).abs() <= 4 * deviation).all()


def test_random_numbers_are_those_of_splitmix64(device):
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    got = splitmix(torch.tensor(1234567.0, device=device), torch.arange(3, device=device))
    assert [value % 2**64 for value in got.tolist()] == published


def test_a_flat_vocabulary_of_real_size_is_drawn_evenly(device):
    """There the winner's random number is a few millionths, so coarse ones would tie."""
    draws = 400 if device == "cuda" else 60
    drawn, _ = choose(
        torch.zeros(1, 248_320, device=device).expand(draws, -1), temperature=1, seed=0
    )
    assert abs(drawn.float().mean() / 248_320 - 0.5) < 4 * (12 * draws) ** -0.5
    assert len(drawn.unique()) >= draws - 2


def test_each_request_has_its_own_settings(device):
    llm, prompts = tiny(device), [ids_of(length) for length in (3, 4, 5, 6)]
    settings = [{}, {"top_k": 5, "logprobs": 2}, {"logprobs": 999}, {"top_p": 0.5, "min_p": 0.1}]
    asked = [
        SamplingParams(max_tokens=6, temperature=n, seed=n, **each)
        for n, each in enumerate(settings)
    ]
    engine = llm._engine
    together = engine.complete([*map(engine.request, map(Prompt, prompts), asked)])
    for request, listed in zip(together, (0, 2, 256, 0), strict=True):
        (alone,) = engine.complete([engine.request(request.prompt, request.sampling)])
        assert request.generated == alone.generated
        best = llm.logits(request.tokens[:-1])[-6:].topk(listed).indices[:, :9]
        assert [[*each][:9] for each in request.top_logprobs] == best.tolist()
        assert {*map(len, request.top_logprobs)} == {listed}


def test_logprobs_of_bfloat16_logits_are_float32(device):
    logits = torch.randn(1, 500, device=device).bfloat16()
    wanted = logits.double().log_softmax(-1).max().item()
    assert choose(logits)[1].item() == pytest.approx(wanted, abs=1e-5)


def test_seeds():
    llm, prompts = tiny(), [[2, 3]] * 2
    first, same = tokens(llm, prompts, temperature=1, seed=0)
    assert first == same != tokens(llm, prompts, temperature=1, seed=1)[0]

    torch.manual_seed(5)
    unseeded = tokens(llm, prompts, temperature=1)
    torch.manual_seed(5)
    assert unseeded == tokens(llm, prompts, temperature=1)
    assert unseeded[0] != unseeded[1]
