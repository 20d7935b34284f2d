"""Drafts that are right for as long as we say. Random weights would accept almost none."""

import itertools
import random

import torch

from qwen4exp import Prompt
from qwen4exp.engine.requests import SamplingParams
from tests.qwen4exp.support import is_idle


class Script:
    """Makes each step of a request accept the next of `lengths`, if it generates `tokens`."""

    def __init__(self, engine, request, tokens, lengths):
        self._engine, self._request = engine, request
        drafts, index = [*request.prompt.token_ids, *tokens], len(request.prompt.token_ids)
        for length in lengths:
            if (index := index + length + 1) >= len(drafts):
                break
            drafts[index] = (drafts[index] + 1) % engine.model.config.vocab_size
        width, device = engine.settings.width, engine.settings.device
        self.drafts = torch.tensor(drafts + [0] * 3 * width, dtype=torch.int32, device=device)
        self._offsets = torch.arange(1, width, device=device)

    def supply(self):
        """After a step: replace the drafts that it makes, without waiting for the device."""
        request, decode_state = self._request, self._engine.decode_state
        if request.is_prefilled and request.slot:
            places = decode_state.indices[request.slot] + self._offsets
            decode_state.tokens[request.slot, 1:] = self.drafts[places]


def draft_all(llm):
    """Left to itself, the engine would soon stop drafting for random weights."""
    llm._engine.planner.best_count = lambda requests: llm._engine.settings.draft_tokens
    return llm


def scripted(llm, prompts, truths, lengths=None, keeps_logits=False, adapts=False, **sampling):
    """Requests with their scripts. By default, each accepts every length in a random order."""
    engine, scripts = (llm if adapts else draft_all(llm))._engine, {}
    for seed, (prompt, truth) in enumerate(zip(prompts, truths, strict=True)):
        asked = SamplingParams(**{"max_tokens": len(truth)} | sampling)
        request = engine.add(
            prompt if isinstance(prompt, Prompt) else Prompt(prompt), asked, keeps_logits
        )
        draw, width = random.Random(seed), engine.settings.width
        mixed = [length for _ in truth for length in draw.sample(range(width), width)]
        scripts[request] = Script(engine, request, truth, itertools.cycle(lengths or mixed))
    return scripts


def run(llm, scripts, after_each_step=lambda: None):
    """Returns how many tokens each step gave each request."""
    gains = {request: [] for request in scripts}
    while not all(request.finish_reason for request in scripts):
        llm._engine.step()
        after_each_step()
        for request, script in scripts.items():
            script.supply()
            gains[request] += filter(None, [len(request.generated) - sum(gains[request])])
    llm._engine.step()
    assert is_idle(llm)
    return [*gains.values()]


def generated(scripts):
    return [request.generated for request in scripts]
