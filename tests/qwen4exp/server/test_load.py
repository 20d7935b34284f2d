"""Many clients at once, of which some leave."""

import asyncio
import random
from contextlib import suppress

import openai
import pytest

from tests.qwen4exp.server.support import eventually, serving

REQUESTS, CLIENTS, LONGEST_REPLY = 1000, 64, 10
TEXTS = ["the", "猫 sat on the mat", "naïve 🐈 " * 9, "日本語, café and the cat " * 6, "a", "too ."]
SYSTEM = "the naïve cat sat on 日本語 . 🐈 too ? " * 7
TEXTS += [SYSTEM + text for text in TEXTS[:3]]
SLOTS, PAGES = 16, 20


@pytest.fixture
def server(checkpoint, llm, tmp_path):
    """Its pool has too few pages for its slots."""
    size = llm._engine.pool.layout.bytes_for(SLOTS, PAGES)
    flags = "--pool-bytes", size, "--max-num-seqs", SLOTS, "--max-num-batched-tokens", 128
    with serving(tmp_path / "log", checkpoint, *flags, "--device", "cpu") as server:
        yield server
        assert "Traceback" not in server.log


def test_every_answer_is_right_and_the_pool_ends_empty(server, llm):
    chats = [f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n" for text in TEXTS]
    samplings = [{"temperature": 0}] + [{"temperature": 1.5, "seed": seed} for seed in range(4)]
    truths = [llm.generate(TEXTS + chats, LONGEST_REPLY, top_k=20, **each) for each in samplings]
    before, answered = server.metrics(), []

    async def one(client, number):
        draw = random.Random(number)
        which, how, count = (draw.randrange(n) for n in (2 * len(TEXTS), 5, LONGEST_REPLY))
        leaves, stream, text = number % 10 == 0, draw.random() < 0.5, TEXTS[which % len(TEXTS)]
        asked = {"model": "tiny", "stream": stream, **samplings[how]}
        asked["max_tokens"] = 1000 if leaves else count + 1
        asked["extra_body"] = {"return_token_ids": True, "ignore_eos": leaves}
        if is_chat := which >= len(TEXTS):
            messages = [{"role": "user", "content": text}]
            call = client.chat.completions.create(messages=messages, **asked)
        else:
            prompt = draw.choice([text, llm._tokenizer_info.tokenizer.encode(text)])
            call = client.completions.create(prompt=prompt, **asked)

        async def choices():
            if not stream:
                return (await call).choices
            async with await call as chunks:
                return [chunk.choices[0] async for chunk in chunks]

        if leaves:  # In the queue, in the prefill or while decoding.
            with suppress(TimeoutError):
                await asyncio.wait_for(choices(), 0.1 + draw.random())
                raise AssertionError("it was not cancelled")
            return
        got, wanted = await choices(), truths[how][which].token_ids[: count + 1]
        texts = [(c.delta if stream else c.message).content if is_chat else c.text for c in got]
        assert [token for c in got for token in getattr(c, "token_ids", [])] == wanted
        assert "".join(texts) == llm._tokenizer_info.tokenizer.decode(wanted)
        assert got[-1].finish_reason == ("stop" if wanted[-1] == 1 else "length")
        answered.append(number)

    async def everyone():
        numbers = iter(range(REQUESTS))

        async def with_device_lock(client):
            for number in numbers:
                await one(client, number)

        async with openai.AsyncOpenAI(**server.options) as client:
            await asyncio.gather(*(with_device_lock(client) for _ in range(CLIENTS)))

    asyncio.run(everyone())
    eventually(server.is_empty, seconds=10)
    grown = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert len(answered) == grown["e2e_request_latency_seconds_count"] == 900
    # One may leave before its request has reached the engine.
    assert 0 < grown["completions_total cancelled"] <= 100
    assert grown["prefix_cache_hits_total"] > 0
    assert grown["num_preemptions_total"] > 0
