"""Penalties, biases, grammars and the scores of prompts, against plain loops over the logits."""

import re
from collections import Counter

import pytest
import torch
import transformers

from qwen4exp import Prompt, Qwen4ExpError
from qwen4exp.engine import core
from qwen4exp.engine.requests import SamplingParams
from tests.qwen4exp.scripted import generated, run, scripted
from tests.qwen4exp.support import (
    EOS,
    PENALTIES,
    TINY,
    held_to,
    ids_of,
    is_idle,
    matcher_of,
    tiny,
    tokens,
)

# With so few ids, tokens repeat, also within one step's drafts.
FEW = TINY | {
    "vocab_size": 12,
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "ple_layer_ids": [1],
}
PROMPTS = [[3], [4, 5, 4, 9] * 6, [7, 8]]
SETTINGS = [
    {"presence_penalty": 1.5},
    {"frequency_penalty": -0.3},
    {"repetition_penalty": 1.7},
    {"logit_bias": {EOS: 50, 4: -100}, "min_tokens": 9},
    PENALTIES | {"logit_bias": {5: 2.5}, "min_tokens": 14},
]
GRAMMAR = r'start: /[a-c]{3,9}/ "=" /[0-9]{12}/'


def greedy_choice(logits, prompt, new, settings):
    scores = logits.clone()
    for token, bias in settings.get("logit_bias", {}).items():
        scores[token] += bias
    repeating = transformers.RepetitionPenaltyLogitsProcessor(
        settings.get("repetition_penalty", 1.0)
    )
    (scores,) = repeating(torch.tensor([prompt + new]), scores[None])
    for token, times in Counter(new).items():
        scores[token] -= settings.get("presence_penalty", 0)
        scores[token] -= settings.get("frequency_penalty", 0) * times
    if len(new) < settings.get("min_tokens", 0):
        scores[EOS] = -torch.inf
    return scores.argmax().item()


def test_each_token_is_the_best_after_penalties(device):
    """Slots are reused, and prompts come in chunks. Log-probabilities stay the model's own."""
    llm = tiny(device, FEW, max_num_seqs=2, max_num_batched_tokens=16)
    plain = llm.generate(PROMPTS, 16)
    for settings in SETTINGS:
        completions = llm.generate(PROMPTS, 16, **settings)
        assert [each.token_ids for each in completions] != [each.token_ids for each in plain]
        for prompt, completion in zip(PROMPTS, completions, strict=True):
            new = completion.token_ids
            rows = llm.logits(prompt + new[:-1])[len(prompt) - 1 :]
            assert new == [greedy_choice(x, prompt, new[:n], settings) for n, x in enumerate(rows)]
            own = rows.log_softmax(-1)[range(len(new)), new]
            assert completion.logprobs == pytest.approx(own.tolist(), abs=1e-4)
    assert llm.generate(PROMPTS, 16) == plain


def test_requests_in_one_batch_keep_their_own_settings(device):
    llm = tiny(device)
    asked = [SamplingParams(max_tokens=14, **each) for each in ({}, *SETTINGS, {})]
    alone = [llm._engine.complete([llm._engine.request(Prompt([3]), each)])[0] for each in asked]
    together = [llm._engine.request(Prompt([3]), each) for each in asked]
    held = llm._engine.request(Prompt([3]), SamplingParams(max_tokens=10, has_grammar=True))
    held.matcher = matcher_of(llm, GRAMMAR)
    llm._engine.complete([*together[:3], held, *together[3:]])
    assert generated(together) == generated(alone)
    assert held.generated == held_to(llm, GRAMMAR, [[3]])[0][:10]


@pytest.mark.parametrize("drafts", [1, 3])
def test_drafts_change_no_token(device, drafts):
    plain, llm = (tiny(device, FEW, draft_tokens=k, max_num_batched_tokens=19) for k in (0, drafts))
    for settings in (SETTINGS[3], SETTINGS[4] | {"temperature": 1, "seed": 3, "min_p": 0.1}):
        wanted = [each.token_ids for each in plain.generate(PROMPTS, 24, **settings)]
        asked = {"max_tokens": 24, "stop_ids": frozenset([EOS]), **settings}
        gains = run(llm, scripts := scripted(llm, PROMPTS, wanted, **asked))
        assert generated(scripts) == wanted
        assert max(map(max, gains)) == 1 + drafts


@pytest.mark.parametrize("drafts", [1, 3])
def test_a_grammar_holds_with_right_wrong_and_forbidden_drafts(device, drafts):
    settings, prompts = {"temperature": 1, "seed": 5, **PENALTIES}, [ids_of(n) for n in (1, 30, 4)]
    wanted = held_to(tiny(device), GRAMMAR, prompts, **settings)
    assert all(re.fullmatch(b"[a-c]{3,9}=[0-9]{12}\1", bytes(ids)) for ids in wanted)
    llm = tiny(device, draft_tokens=drafts, max_num_batched_tokens=19)
    assert held_to(llm, GRAMMAR, prompts, **settings) == wanted
    settings |= {"max_tokens": 60, "has_grammar": True, "stop_ids": frozenset([EOS])}
    for request in (scripts := scripted(llm, prompts, wanted, **settings)):
        request.matcher = matcher_of(llm, GRAMMAR)
    gains = run(llm, scripts)
    assert (generated(scripts), max(map(max, gains))) == (wanted, 1 + drafts)


def test_a_complete_grammar_overrules_min_tokens():
    assert held_to(tiny(), 'start: "ab"', [[3]], min_tokens=9) == [[*b"ab", EOS]]


def test_a_matcher_that_fails_ends_its_request_alone():
    llm = tiny()
    failing = llm._engine.request(Prompt([3]), SamplingParams(max_tokens=9, has_grammar=True))
    failing.matcher = matcher_of(llm, GRAMMAR)
    failing.matcher.consume_token(ord("!"))
    other = llm._engine.request(Prompt([4]), SamplingParams(max_tokens=9))
    llm._engine.complete([failing, other])
    assert (failing.generated, "the grammar cannot go on" in failing.fault) == ([], True)
    assert [other.generated] == tokens(llm, [[4]], 9)


@pytest.mark.parametrize(("drafts", "new"), [(0, 0), (2, 0), (2, 3)])
def test_a_prompt_is_scored_a_few_rows_at_a_time(device, monkeypatch, drafts, new):
    llm = tiny(device, draft_tokens=drafts, max_num_batched_tokens=32)
    prompts = [ids_of(70), [5], ids_of(26)]
    wanted = [llm.logits(prompt).log_softmax(-1)[:-1] for prompt in prompts]
    model, rows = llm._engine.model, []
    monkeypatch.setattr(core, "_LOGIT_ROWS_AT_ONCE", 10)
    monkeypatch.setattr(model, "logits", lambda x, f=model.logits: rows.append(len(x)) or f(x))
    asked = SamplingParams(max_tokens=new, prompt_logprobs=2)
    requests = llm._engine.complete([llm._engine.request(Prompt(each), asked) for each in prompts])
    assert (max(rows), is_idle(llm)) == (10, True)
    for prompt, request, logprobs in zip(prompts, requests, wanted, strict=True):
        assert (len(request.generated), request.finish_reason) == (new, "length")
        assert [entry.token for entry in request.scored] == prompt[1:]
        for entry, row in zip(request.scored, logprobs, strict=True):
            assert entry.logprob == pytest.approx(row[entry.token].item(), abs=1e-4)
            assert [*entry.top_logprobs] == row.topk(2).indices.tolist()
            assert entry.rank == 1 + (row > row[entry.token]).sum()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"presence_penalty": 3}, "from -2 to 2"),
        ({"repetition_penalty": 0}, "repetition_penalty must be"),
        ({"min_p": float("nan")}, "min_p must be"),
        ({"min_tokens": 33}, "max_tokens is only 32"),
        ({"logit_bias": {256: 1}}, "outside the vocabulary"),
        ({"logit_bias": {5: 101}}, "from -100 to 100"),
        ({"logit_bias": [5]}, "must map token ids"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(Qwen4ExpError, match=message):
        tiny().generate([[3]], **settings)
