"""A hit gives what a miss gives, and hits come where users expect them."""

import pytest
import torch

from graphsplit.testing import assert_steady
from qwen4exp import Prompt, Qwen4ExpError
from qwen4exp.engine.requests import SamplingParams
from tests.qwen4exp.scripted import run, scripted
from tests.qwen4exp.support import (
    FP8_CONFIG,
    ODD_SIZES,
    PENALTIES,
    TWO_LAYERS,
    assert_rows_close,
    assert_same_reply,
    finish,
    ids_of,
    is_idle,
    tiny,
    tokens,
    with_pages,
)

SAMPLED = {"temperature": 0.9, "top_k": 40, "seed": 11}
PROMPT = ids_of(150)


def pair(device="cpu", config=TWO_LAYERS, **options):
    """With the cache, and eager without it."""
    plain = options | {"mode": "eager", "enable_prefix_caching": False}
    return tiny(device, config, **options), tiny(device, config, **plain)


def reply(llm, prompt, max_tokens=4, **sampling):
    prompt = prompt if isinstance(prompt, Prompt) else Prompt(prompt)
    request = llm._engine.request(prompt, SamplingParams(max_tokens=max_tokens, **sampling))
    return llm._engine.complete([request])[0]


def cached(llms, prompt, max_tokens=4, **sampling):
    """How many tokens a prompt finds, once its reply is known to be right."""
    got, wanted = (reply(llm, prompt, max_tokens, **sampling) for llm in llms)
    assert_same_reply(got, wanted)
    return got.cached_tokens


def prefilled(llm, monkeypatch):
    """Returns a list that gets the length of every prefill."""
    runner, lengths = llm._engine._runner, []

    def forward(chunks, original=runner.forward):
        lengths.extend(chunk.length for chunk in chunks if not chunk.is_decode)
        return original(chunks)

    monkeypatch.setattr(runner, "forward", forward)
    return lengths


def converse(llms, **sampling):
    history = PROMPT
    for turn in range(3):
        got, wanted = (reply(llm, history, 30, **sampling) for llm in llms)
        assert_same_reply(got, wanted)
        assert got.cached_tokens > len(history) - 20 - 40 if turn else got.cached_tokens == 0
        history = got.tokens + ids_of(20, seed=turn)


@pytest.mark.parametrize("drafts", [0, 2])
@pytest.mark.slow
def test_a_conversation_in_each_mode(wrapped, drafts):
    sizes = {"max_num_batched_tokens": 64, "capture_sizes": [4, 64], "max_num_seqs": 1}
    llms = pair(wrapped.device, mode=wrapped.mode, draft_tokens=drafts, **sizes, **wrapped.options)
    with assert_steady():
        converse(llms, **SAMPLED, **PENALTIES)


@pytest.mark.parametrize(
    ("changes", "options"),
    [(ODD_SIZES, {}), (FP8_CONFIG, {"indexer_dtype": "fp8"})],
    ids=["odd sizes", "fp8"],
)
def test_other_configs(device, changes, options):
    converse(pair(device, TWO_LAYERS | changes, draft_tokens=1, **options))


@pytest.mark.parametrize("chunk", [5, 59, 117, 118, 119, 256])
def test_a_snapshot_anywhere_in_a_step(device, chunk):
    llms = pair(device, max_num_batched_tokens=chunk)
    assert [cached(llms, PROMPT) for _ in range(2)] == [0, 118]


def test_a_snapshot_costs_no_step(monkeypatch):
    llm = tiny(config=TWO_LAYERS)
    lengths = prefilled(llm, monkeypatch)
    assert [llm.generate([PROMPT], 1)[0].cached_tokens for _ in range(2)] == [0, 118]
    assert lengths == [150, 32]


@pytest.mark.parametrize("length", [7, 8, 39, 40, 120])
def test_a_reply_that_comes_back_changed(length):
    """Without its last tokens, as when it is trimmed; or rendered anew from the prompt's end."""
    llms = pair()
    first = reply(llms[0], PROMPT, length)
    assert cached(llms, first.tokens[:-8] + [9] * 30) > len(first.tokens) - 40
    assert cached(llms, PROMPT[:-20] + [9] * 60) == 118
    assert cached(llms, first.tokens) > len(first.tokens) - 40


@pytest.mark.parametrize("drafts", [1, 4])
def test_the_state_after_accepted_drafts(device, drafts):
    """The draft layer's too, which no token would show."""

    def after_the_prefill(llm, ids):
        request = llm._engine.add(Prompt(ids), SamplingParams(max_tokens=2 * drafts + 9))
        while not request.is_prefilled:
            llm._engine.step()
        state = llm._engine.pool.layers[-1]
        kv, keys = (state[n][request.pages].flatten(0, 1) for n in ("kv_cache", "index_cache"))
        finish(llm, request)
        return request, kv[: len(ids)], keys[: len(ids) // 4]

    llms, prompt = pair(device, draft_tokens=drafts), ids_of(70)
    for salt, lengths in enumerate([[drafts], [0, drafts], [1, drafts], [drafts, drafts - 1]]):
        own = [salt + 2, *prompt[1:]]
        (truth,) = tokens(llms[1], [own], 50)
        run(llms[0], scripted(llms[0], [own], [truth], lengths))
        (got, *state), (wanted, *right) = (after_the_prefill(x, own + truth) for x in llms)
        assert got.cached_tokens > len(own)
        assert_same_reply(got, wanted)
        for each in zip(state, right, strict=True):
            assert_rows_close(*each)


def test_with_drafts_the_token_after_a_snapshot_is_in_its_key():
    other = [*PROMPT[:118], 9, *PROMPT[119:]]
    for drafts, found in ((0, 118), (1, 0)):
        llms = pair(draft_tokens=drafts)
        assert [cached(llms, each) for each in (PROMPT, other)] == [0, found]


def test_a_reply_keeps_its_snapshot_when_an_equal_one_goes_on():
    llms = pair()
    asked = [SamplingParams(max_tokens=count) for count in (120, 50)]
    _, short = llms[0]._engine.complete([llms[0]._engine.request(Prompt(PROMPT), x) for x in asked])
    assert llms[0]._engine.scheduler.cache.snapshots == 3
    assert cached(llms, short.tokens) == 182


@pytest.mark.parametrize(("pages", "key_dim"), [(6, 16), (10, 512)])
def test_a_reply_does_not_evict_the_snapshot_of_its_prompt(pages, key_dim):
    """Neither for a page, nor for a snapshot where there is room for just one."""
    llm = with_pages(pages, config=TWO_LAYERS | {"linear_key_head_dim": key_dim}, max_num_seqs=1)
    replies = [reply(llm, PROMPT, 50, seed=seed, temperature=1) for seed in range(3)]
    assert [each.cached_tokens for each in replies] == [0, 118, 118]


def test_a_system_prompt_is_cached_once_it_was_seen_to_branch():
    llms = pair()
    assert [cached(llms, PROMPT + ids_of(70, seed)) for seed in range(4)] == [0, 0, 128, 128]


def test_a_batch_computes_what_it_shares_once(monkeypatch):
    (llm, plain), topics = pair(), [ids_of(100, seed) for seed in range(2)]
    prompts = [PROMPT + topic + ids_of(40, seed) for topic in topics for seed in range(3)]
    lengths = prefilled(llm, monkeypatch)
    got = llm.generate(prompts, 4, ignore_eos=True)
    assert [each.token_ids for each in got] == tokens(plain, prompts, 4)
    assert [each.cached_tokens for each in got] == [0, 192, 192, 128, 192, 192]
    assert sum(lengths) == sum(map(len, prompts)) - sum(each.cached_tokens for each in got)


@pytest.mark.parametrize("cancels", [False, True])
def test_completions_of_one_prompt_share_its_scores(cancels):
    llm, plain = pair(max_num_batched_tokens=50)
    asked = [SamplingParams(max_tokens=3, prompt_logprobs=1, temperature=1, seed=n) for n in (0, 1)]
    first, second = (llm._engine.request(Prompt(PROMPT), each) for each in asked)
    second.scored = first.scored
    for request in (first, second):
        llm._engine.submit(request)
    for _ in range(2):
        llm._engine.step()
    if cancels:
        llm._engine.cancel(first)
    finish(llm, first, second)
    wanted = reply(plain, PROMPT, 3, prompt_logprobs=1, temperature=1, seed=1)
    alone = reply(llm, PROMPT, 3, prompt_logprobs=1, temperature=1, seed=1)
    assert (second.cached_tokens, alone.cached_tokens) == (0 if cancels else 118, 0)
    for request in (second, alone):
        assert_same_reply(request, wanted)
        ours, theirs = ([entry[:2] for entry in each.scored] for each in (request, wanted))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


def test_logits_are_those_of_every_token():
    llm, plain = pair()
    llm.generate([PROMPT], 1)
    assert_rows_close(llm.logits(PROMPT), plain.logits(PROMPT))


def test_a_prompt_alone_warms_the_cache():
    llms = pair(draft_tokens=1, max_num_batched_tokens=64)
    reply(llms[0], PROMPT, 0)
    assert cached(llms, PROMPT) == 118
    assert llms[0]._engine.pool.layers[-1]["kv_cache"][1].isfinite().all()


def test_embeddings_positions_and_salts_are_in_the_key(device):
    llms, embeddings, positions = pair(device), torch.randn(150, 64), torch.randint(99, (3, 150))

    def changed(tensor, *place):
        tensor = tensor.clone()
        tensor[place] += 1
        return tensor

    prompts = [
        Prompt(PROMPT),
        Prompt(PROMPT, embeddings.to(device)),
        Prompt(PROMPT, changed(embeddings, 3, 63)),
        Prompt(PROMPT, embeddings.half()),
        Prompt(PROMPT, embeddings.half().view(torch.bfloat16)),
        Prompt(PROMPT, positions=positions),
        Prompt(PROMPT, positions=changed(positions, 2, 3)),
        Prompt(PROMPT, cache_salt="ours"),
        Prompt(PROMPT, cache_salt="theirs \udc80"),
    ]
    assert [cached(llms, prompt, 1) for prompt in prompts] == [0] * len(prompts)
    assert [cached(llms, prompt, 1) for prompt in prompts] == [118] * len(prompts)
    assert cached(llms, Prompt(PROMPT, changed(embeddings, 117, 0)), 1) == 0
    assert cached(llms, Prompt(PROMPT, changed(embeddings, 118, 0).T.contiguous().T), 1) == 118
    salted = llms[0].generate([PROMPT, prompts[-2]], 1, cache_salt="new")
    assert [each.cached_tokens for each in salted] == [0, 118]


def test_a_reply_is_cached_under_its_own_positions():
    llms, positions = pair(), torch.randint(40, (3, 150))
    first = reply(llms[0], Prompt(PROMPT, positions=positions), 40)
    after = torch.arange(40).expand(3, -1) + positions.max() + 1
    same, other = (Prompt(first.tokens, None, torch.cat([positions, after + n], 1)) for n in (0, 1))
    assert (cached(llms, same), cached(llms, other)) == (182, 118)


def test_a_failed_request_leaves_nothing():
    llm, plain = pair(max_num_batched_tokens=64)
    row = llm._engine.model.embed_tokens.weight[PROMPT[0]]
    right, row[:] = row.clone(), torch.nan
    with pytest.raises(Qwen4ExpError, match="not finite"):
        llm.generate([PROMPT, PROMPT])
    row[:] = right
    assert cached((llm, plain), PROMPT) == 0


@pytest.mark.parametrize("calls", range(1, 6))
def test_a_step_that_raises_leaves_nothing_wrong(calls):
    """It has written the state of the first layer, and not of the second."""
    llm, plain = pair(max_num_batched_tokens=64)
    left = iter(range(calls - 1, -1, -1))

    def fail(*_):
        if not next(left):
            raise MemoryError

    with llm._engine.model.layers[0].register_forward_hook(fail), pytest.raises(MemoryError):
        llm.generate([PROMPT, PROMPT], 9, ignore_eos=True)
    assert is_idle(llm)
    assert cached((llm, plain), PROMPT) == (118 if calls > 3 else 0)


def test_the_least_recently_used_gives_way():
    llm, prompts = with_pages(10), [ids_of(150, seed) for seed in range(4)]

    def found(*numbers):
        return [reply(llm, prompts[number], 1).cached_tokens for number in numbers]

    assert found(0, 1, 2, 0) == [0, 0, 0, 118]
    assert found(3, 0, 2, 1) == [0, 118, 118, 0]
    whole = reply(llm, ids_of(630), 10)
    assert (len(whole.tokens), llm._engine.scheduler.preemptions) == (640, 0)
    assert is_idle(llm)


def test_without_the_cache_nothing_is_kept():
    llm = tiny(config=TWO_LAYERS, enable_prefix_caching=False)
    assert [each.cached_tokens for each in llm.generate([PROMPT] * 2, 60)] == [0, 0]
    assert llm._engine.scheduler.allocator.free_pages == llm._engine.pool.pages
