"""Pages on demand, preemption and fairness, on pools that are too small for their traffic."""

import os
import random
import signal

import pytest
import torch

from qwen4exp import Prompt
from qwen4exp.engine.allocator import Allocator
from qwen4exp.engine.requests import SamplingParams
from tests.qwen4exp.support import (
    ODD_SIZES,
    PENALTIES,
    TWO_LAYERS,
    assert_accounted_for,
    assert_same_reply,
    finish,
    held_to,
    ids_of,
    is_idle,
    tiny,
    with_pages,
)

SAMPLED = {"temperature": 0.9, "top_k": 40, "seed": 11}
EFFORT = int(os.environ.get("GRAPHSPLIT_TEST_EFFORT", "1"))


def add(llm, length, max_tokens, text=0, **sampling):
    asked = SamplingParams(max_tokens=max_tokens, **sampling)
    return llm._engine.add(Prompt(ids_of(length, text)), asked)


def assert_as_alone(requests, roomy):
    for request in requests:
        wanted = roomy._engine.request(request.prompt, request.sampling)
        assert_same_reply(request, *roomy._engine.complete([wanted]))
        if request.finish_reason != "cancelled":
            ours, theirs = ([entry[:2] for entry in each.scored] for each in (request, wanted))
            torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


def next_request(draw, earlier):
    """A new prompt, a later turn, a question after a system prompt, or the same again."""

    def text(*lengths):
        return draw.choices(range(8), k=draw.choice(lengths))

    ids, before = text(1, 3, 60, 150, 280), draw.choice(earlier[-4:]).tokens if earlier else []
    if (kind := draw.choice(["new", "turn", "turn", "system", "again"])) == "turn":
        ids = before[: len(before) - draw.choice([0, 1, 5])] + text(1, 9, 50)
    elif kind == "system":
        ids = random.Random(0).choices(range(8), k=140) + text(1, 40, 70)
    elif kind == "again" and earlier:
        ids = earlier[-1].prompt.token_ids
    settings = {"temperature": 1.5, "seed": draw.randrange(3)}
    settings |= draw.choice([{}, {}, PENALTIES, {"prompt_logprobs": 1}])
    asked = SamplingParams(max_tokens=draw.choice([0, 1, 2, 9, 30, 70, 70]), **settings)
    return Prompt(ids[:300], cache_salt=draw.choice([None] * 7 + ["other"])), asked


@pytest.mark.parametrize("seed", range(4 * EFFORT))
@pytest.mark.slow
def test_random_traffic_on_a_small_pool(device, seed):
    # With so few ids, many drafts are right. At odd sizes, a snapshot covers several pages.
    config = TWO_LAYERS | {"vocab_size": 8} | [{}, ODD_SIZES | {"head_dim": 64}][seed // 2 % 2]
    options = {"draft_tokens": [0, 2, 4, 0][seed % 4], "max_num_batched_tokens": 40 + seed % 4 * 30}
    llm, draw = with_pages(8, device, config, **options), random.Random(seed)
    engine, scheduler, requests = llm._engine, llm._engine.scheduler, []
    schedule, lengths = scheduler.schedule, []

    def watched(width):
        result = schedule(width)
        lengths.append(sum(chunk.length for chunk in result.chunks))
        return result

    scheduler.schedule = watched
    while len(requests) < 50 or not is_idle(llm):
        while len(requests) < 50 and len(scheduler.waiting) < 3 and draw.random() < 0.2:
            asked = next_request(draw, requests)
            requests += (
                siblings := [engine.request(*asked) for _ in range(draw.choice([1, 1, 2]))]
            )
            for request in siblings:
                request.scored = siblings[0].scored
                engine.submit(request)
        if requests and draw.random() < 0.02:
            engine.cancel(draw.choice([*scheduler.running, *scheduler.waiting, requests[-1]]))
        engine.step()
        assert_accounted_for(engine)
    assert max(lengths) == options["max_num_batched_tokens"]
    assert {request.finish_reason for request in requests} <= {"length", "cancelled"}
    if seed < 4:  # A further seed may happen to lack one of these.
        assert any(request.finish_reason == "cancelled" for request in requests)
        assert scheduler.preemptions
        assert scheduler.cache.hit_tokens
    assert_as_alone(requests, tiny(device, config, enable_prefix_caching=False))
    taken = {*iter(lambda: scheduler.cache.allocate("page"), None)}
    assert taken == {*range(1, 9)}
    assert not scheduler.cache._page_users
    assert not scheduler.cache._by_last_page
    assert not scheduler.cache._scorers


def test_a_limit_that_is_never_reached_takes_no_pages():
    llm = with_pages(8)
    requests = [add(llm, 9, 100_000, seed) for seed in range(4)]
    for _ in range(9):
        llm._engine.step()
    assert [(len(each.pages), len(each.generated)) for each in requests] == [(1, 8)] * 4


@pytest.mark.parametrize("caches", [False, True])
@pytest.mark.parametrize("drafts", [0, 3])
def test_the_newest_is_preempted_and_resumes_as_it_would_have_gone_on(device, drafts, caches):
    llm = with_pages(5, device, draft_tokens=drafts, enable_prefix_caching=caches, max_num_seqs=3)
    asked = SAMPLED | PENALTIES | {"logit_bias": {7: 2}, "min_tokens": 30, "prompt_logprobs": 0}
    own = Prompt(ids_of(50), torch.randn(50, 64), torch.randint(99, (3, 50)))
    requests = [add(llm, 50, 30, seed, **asked) for seed in range(2)]
    requests.append(llm._engine.add(own, SamplingParams(max_tokens=30, **asked)))
    while not llm._engine.scheduler.preemptions:
        llm._engine.step()
    assert llm._engine.scheduler.waiting == requests[2:]
    assert requests[2].generated
    finish(llm, *requests)
    assert_as_alone(requests, tiny(device, TWO_LAYERS, enable_prefix_caching=False))
    assert [request.cached_tokens for request in requests] == [0] * 3
    assert is_idle(llm)


def test_a_grammar_goes_on_after_a_preemption():
    llm, prompts = with_pages(4, max_num_seqs=3), [ids_of(50, seed) for seed in range(3)]
    grammar = "start: /[a-f]{20}[0-9]{9}/"
    got, wanted = (held_to(x, grammar, prompts, **SAMPLED) for x in (llm, tiny(config=TWO_LAYERS)))
    assert got == wanted
    assert llm._engine.scheduler.preemptions


def test_small_requests_pass_a_large_one_and_do_not_starve_it():
    llm = with_pages(8)
    first, large = add(llm, 130, 20), add(llm, 480, 2)
    small = [add(llm, 9, 8)]
    while not large.finish_reason:  # There is never a moment without a small one.
        if len(llm._engine.scheduler.waiting) < 2:
            small.append(add(llm, 9, 8, text=len(small)))
        llm._engine.step()
        assert len(small) < 20
        assert not first.finish_reason or small[0].finish_reason
    finish(llm, *small)
    assert llm._engine.scheduler.preemptions
    assert_as_alone([large, *small], tiny(config=TWO_LAYERS, enable_prefix_caching=False))


def test_short_prompts_share_the_steps_of_a_long_one():
    llm = tiny(config=TWO_LAYERS, max_num_batched_tokens=40)
    requests, progress = [add(llm, length, 1) for length in (400, 200, 15, 30)], []
    for _ in range(4):
        llm._engine.step()
        progress.append([request.computed for request in requests])
    assert progress == [[20, 0, 15, 5], [40, 0, 15, 25], [75, 0, 15, 30], [115, 0, 15, 30]]


def test_who_waits_for_a_snapshot_keeps_its_slot():
    llm = tiny(config=TWO_LAYERS, max_num_seqs=3)
    siblings, newer = [add(llm, 100, 9) for _ in range(3)], add(llm, 9, 99)
    finish(llm, siblings[0])
    assert [len(each.generated) for each in siblings] == [9, 7, 7]
    assert not newer.generated


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_inside_the_scheduler_loses_no_page(monkeypatch):
    llm, take = with_pages(8), Allocator.take

    def interrupted(allocator, block):
        number = take(allocator, block)
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)
        return number

    monkeypatch.setattr(Allocator, "take", interrupted)
    with pytest.raises(KeyboardInterrupt):
        llm.generate([ids_of(100)])
    assert is_idle(llm)
