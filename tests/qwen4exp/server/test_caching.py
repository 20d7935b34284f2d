"""The prefix cache and the default limit of a chat, as a client sees them."""

import openai
import pytest

from tests.qwen4exp.server.support import serving
from tests.qwen4exp.support import ids_of


def cached(response):
    return response.usage.prompt_tokens_details.cached_tokens


def growth(server, before):
    after = server.metrics()
    return [
        after[f"prefix_cache_{n}_total"] - before[f"prefix_cache_{n}_total"]
        for n in ("queries", "hits")
    ]


def test_a_second_turn_is_cached_under_its_salt(server):
    def chat(messages, salt):
        asked = {"model": "tiny", "max_tokens": 5, "temperature": 0}
        return server.client.chat.completions.create(
            messages=messages, extra_body={"cache_salt": salt}, **asked
        )

    history, before = [{"role": "user", "content": "Hello, 猫? " * 20}], server.metrics()
    first = chat(history, "ours")
    history += [first.choices[0].message.to_dict(), {"role": "user", "content": "And?"}]
    hit, miss = chat(history, "ours"), chat(history, "theirs")
    found = first.usage.prompt_tokens - 32
    assert [*map(cached, (first, hit, miss))] == [0, found, 0]
    assert hit.choices == miss.choices
    asked = first.usage.prompt_tokens + 2 * hit.usage.prompt_tokens
    assert growth(server, before) == [asked, found]
    for salt in ("", 5):
        with pytest.raises(openai.BadRequestError, match="cache_salt"):
            chat(history, salt)


@pytest.mark.parametrize("scored", [{}, {"echo": True, "logprobs": 1}], ids=["plain", "scored"])
def test_n_completions_compute_their_prompt_once(server, llm, scored):
    prompt = ids_of(290, seed=len(scored))
    extra = {"return_token_ids": True, "ignore_eos": True}
    for found in (0, *[0 if scored else 256] * 2):
        before = server.metrics()
        got = server.client.completions.create(
            model="tiny", prompt=prompt, n=3, max_tokens=4, seed=5, extra_body=extra, **scored
        )
        assert growth(server, before) == [3 * 290, found + 2 * 256]
        assert (got.usage.prompt_tokens, cached(got)) == (290, found)
    logprobs = llm.logits(prompt).log_softmax(-1)[range(289), prompt[1:]].tolist()
    for seed, choice in enumerate(got.choices, 5):
        (wanted,) = llm.generate([prompt], 4, temperature=0.8, top_k=20, seed=seed, ignore_eos=True)
        assert choice.token_ids == wanted.token_ids
        if scored:
            wanted = pytest.approx(logprobs + wanted.logprobs, abs=1e-4)
            assert choice.logprobs.token_logprobs[1:] == wanted


def test_a_chat_may_fill_the_context_of_a_tight_pool(checkpoint, llm, tmp_path):
    """And vLLM's flag turns the cache off."""
    flags = "--pool-bytes", llm._engine.pool.layout.bytes_for(8, 20), "--max-num-seqs", 8
    flags += "--device", "cpu", "--no-enable-prefix-caching"
    asked = {"model": "tiny", "messages": [{"role": "user", "content": "Hello, 猫? " * 15}]}
    with serving(tmp_path / "log", checkpoint, *flags) as server:
        whole = server.client.chat.completions.create(**asked, extra_body={"ignore_eos": True})
        again = server.client.chat.completions.create(**asked, max_tokens=1)
    assert whole.usage.completion_tokens > 1024
    assert (whole.usage.total_tokens, cached(again)) == (20 * 64, 0)
