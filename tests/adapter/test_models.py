"""One line, with default options, on each kind of model."""

import pytest
import torch

import graphsplit
from tests.adapter.models import MODELS, check_generate, make, prompts


@pytest.mark.parametrize("name", MODELS)
def test_generate_replays_and_gives_eagers_results(wrapped, name):
    model = make(name, wrapped.device)
    fast = wrapped.compile(model)
    for lengths in [(7, 4), (5, 8), (6, 7)]:
        check_generate(model, fast, prompts(model, *lengths))
    with graphsplit.testing.assert_steady():
        grown = check_generate(model, fast, prompts(model, 6, 2), tokens=12)
    assert grown.replays == grown.calls >= 12
    check_generate(model, fast, prompts(model, 3, 5), num_beams=2, tokens=5)
