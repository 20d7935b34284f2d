"""What OpenAI's own client gets, beside what `LLM` gives."""

import http.client
import json
import re
import socket

import openai
import pytest

from qwen4exp.server.bodies import most_text_bytes
from tests.qwen4exp.server.support import LONGEST, eventually
from tests.qwen4exp.support import PENALTIES

ENDLESS = {"extra_body": {"ignore_eos": True, "return_token_ids": True}}
GREEDY = {"model": "tiny", "temperature": 0, **ENDLESS}
SAMPLED = {"temperature": 0.8, "top_k": 20}
"""The checkpoint's own."""
MESSAGES = [{"role": "system", "content": "naïve"}, {"role": "user", "content": "猫?"}]
CHAT = (
    "<|im_start|>system\nnaïve<|im_end|>\n<|im_start|>user\n猫?<|im_end|>\n<|im_start|>assistant\n"
)


def test_models_and_health(server):
    assert server.url.startswith("http://127.0.0.1:")
    assert server.call("/health", key="")[0] == server.call("/metrics", key="")[0] == 200
    assert [model.id for model in server.client.models.list()] == ["tiny", "alias"]
    assert server.client.models.retrieve("alias").max_model_len == LONGEST


@pytest.mark.parametrize("prompt", ["the 猫", [5, 6, 7], ["a", "the mat"], [[5], [9, 8]]])
def test_completions(server, llm, prompt):
    prompts = prompt if isinstance(prompt, list) and not isinstance(prompt[0], int) else [prompt]
    wanted = llm.generate(prompts, 16, ignore_eos=True)
    got = server.client.completions.create(prompt=prompt, **GREEDY)
    assert [(c.index, c.text, c.token_ids, c.finish_reason) for c in got.choices] == [
        (index, each.text, each.token_ids, "length") for index, each in enumerate(wanted)
    ]
    given, new = sum(len(llm.logits(each)) for each in prompts), 16 * len(prompts)
    usage = {"prompt_tokens": given, "completion_tokens": new, "total_tokens": given + new}
    usage["prompt_tokens_details"] = {"cached_tokens": 0}
    assert (got.object, got.usage.to_dict()) == ("text_completion", usage)


def test_chat_applies_the_template_and_the_checkpoints_sampling(server, llm, chat_tokenizer):
    (wanted,) = llm.generate(CHAT + "Well", 20, seed=3, **SAMPLED)
    parts = [{"role": "developer", "content": [{"type": "text", "text": "naïve"}]}, MESSAGES[1]]
    for messages in (MESSAGES, parts):
        got = server.client.chat.completions.create(
            model="alias",
            messages=messages,
            max_completion_tokens=20,
            seed=3,
            extra_body={"chat_template_kwargs": {"opening": "Well"}},
        )
        (choice,) = got.choices
        assert (choice.message.role, choice.message.content) == ("assistant", wanted.text)
        assert (got.model, choice.finish_reason) == ("alias", wanted.finish_reason)
        assert got.usage.prompt_tokens == len(chat_tokenizer.encode(CHAT + "Well"))


def test_a_chat_goes_on_to_its_stop_token(server, llm):
    reply = {"role": "assistant", "content": "the", "refusal": None, "tool_calls": None}
    asked = {"model": "tiny", "messages": [*MESSAGES, reply, MESSAGES[1]], "temperature": 9}
    extra = {"return_token_ids": True, "top_k": -1}
    choices = server.client.chat.completions.create(**asked, n=2, seed=-1, extra_body=extra).choices
    for choice in choices:
        assert (choice.finish_reason, choice.token_ids[-1]) == ("stop", 1)
        assert choice.message.content == llm._tokenizer_info.tokenizer.decode(choice.token_ids)
    assert len(choices[0].token_ids) != len(choices[1].token_ids) > 16


def test_streamed_text_is_the_same(server, llm):
    asked = {"model": "tiny", "max_tokens": 60, "seed": 0, "n": 8, "top_p": 1, "temperature": 9}
    asked["extra_body"] = ENDLESS["extra_body"] | {"top_k": 0}
    usage = {"stream": True, "stream_options": {"include_usage": True}}
    whole = server.client.completions.create(prompt=CHAT, **asked)
    texts = [llm._tokenizer_info.tokenizer.decode(choice.token_ids) for choice in whole.choices]
    assert [choice.text for choice in whole.choices] == texts
    alone = "".join(
        llm._tokenizer_info.tokenizer.decode([t]) for c in whole.choices for t in c.token_ids
    )
    assert {*"".join(texts)} - {*alone}, "some characters must span tokens"

    for chunks, text_of in [
        (server.client.completions.create(prompt=CHAT, **asked, **usage), lambda c: c.text),
        (
            server.client.chat.completions.create(messages=MESSAGES, **asked, **usage),
            lambda c: c.delta.content,
        ),
    ]:
        *chunks, last = chunks
        assert (last.choices, last.usage) == ([], whole.usage)
        for index, text in enumerate(texts):
            own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
            assert "".join(map(text_of, own)) == text
            assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + ["length"]
    assert own[0].delta.role == "assistant"


def test_stop_strings(server, llm):
    (wanted,) = llm.generate("the", 40, ignore_eos=True, seed=5, **SAMPLED)
    stop = re.search("[^\ufffd]{3}", wanted.text[15:])[0]
    count = next(
        n for n in range(41) if stop in llm._tokenizer_info.tokenizer.decode(wanted.token_ids[:n])
    )
    asked = {"model": "tiny", "prompt": "the", "max_tokens": 4000, "seed": 5, **ENDLESS}
    got = server.client.completions.create(stop=stop, **asked)
    streamed = server.client.completions.create(
        stop=[stop[:2] + "\0\0", stop], stream=True, **asked
    )
    text = "".join(chunk.choices[0].text for chunk in streamed)
    assert text == got.choices[0].text == wanted.text.partition(stop)[0]
    assert (got.choices[0].finish_reason, got.usage.completion_tokens) == ("stop", count)
    assert server.metrics()["generation_tokens_total"] >= 2 * count
    eventually(server.is_empty, seconds=5)


def test_logprobs(server, llm):
    (wanted,) = llm.generate(CHAT, 12, ignore_eos=True, logprobs=3)
    tops = [pytest.approx([*each.values()], abs=1e-4) for each in wanted.top_logprobs]
    asked = {"max_tokens": 12, **GREEDY}
    got = server.client.completions.create(prompt=CHAT, logprobs=3, **asked).choices[0].logprobs
    assert got.token_logprobs == pytest.approx(wanted.logprobs, abs=1e-4)
    assert [[*each.values()] for each in got.top_logprobs] == tops
    assert [next(iter(each)) for each in got.top_logprobs] == got.tokens
    assert got.text_offset == sorted(got.text_offset) != [0] * 12

    chunks = server.client.chat.completions.create(
        messages=MESSAGES, logprobs=True, top_logprobs=3, stream=True, **asked
    )
    entries = [each for chunk in [*chunks][1:] for each in chunk.choices[0].logprobs.content]
    assert [[top.logprob for top in each.top_logprobs] for each in entries] == tops
    assert [each.token for each in entries] == got.tokens
    assert b"".join(bytes(each.bytes) for each in entries).decode(errors="replace") == wanted.text


def test_penalties(server, llm):
    settings = PENALTIES | {"min_p": 0.2, "min_tokens": 9}
    (wanted,) = llm.generate("the", 20, seed=1, logit_bias={1: 50}, **SAMPLED, **settings)
    extra = settings | {"return_token_ids": True}
    asked = {"model": "tiny", "prompt": "the", "max_tokens": 20, "seed": 1, "extra_body": extra}
    (got,) = server.client.completions.create(logit_bias={"1": 50}, **asked).choices
    assert (got.token_ids, len(got.token_ids)) == (wanted.token_ids, 10)


def test_a_stop_string_with_a_special_token(server):
    asked = {"prompt": "a", "logit_bias": {"0": 100}, "stop": "<|im_start|>", **GREEDY}
    got = server.client.completions.create(**asked)
    assert (got.choices[0].finish_reason, got.usage.completion_tokens) == ("stop", 1)


@pytest.mark.parametrize("new", [0, 3])
def test_echo(server, llm, chat_tokenizer, new):
    """The prompt takes two steps."""
    ids = chat_tokenizer.encode(prompt := CHAT * 7)
    (wanted,) = llm.generate(prompt, 3, ignore_eos=True)
    logprobs = llm.logits(ids).log_softmax(-1)[:-1]
    own = logprobs[range(len(ids) - 1), ids[1:]].tolist() + wanted.logprobs[:new]
    asked = {"echo": True, "logprobs": 1, "max_tokens": new, **GREEDY}
    whole = server.client.completions.create(prompt=[prompt, ids], **asked)
    assert (len(ids) > 128, whole.usage.completion_tokens) == (True, 2 * new)
    for choice in whole.choices:
        got = choice.logprobs
        assert (choice.text, choice.finish_reason) == (prompt + wanted.text * bool(new), "length")
        assert (got.token_logprobs[0], got.top_logprobs[0]) == (None, None)
        assert got.token_logprobs[1:] == pytest.approx(own, abs=1e-4)
        best = [max(each.values()) for each in got.top_logprobs[1 : len(ids)]]
        assert best == pytest.approx(logprobs.amax(1).tolist(), abs=1e-4)
        places = [*zip(got.tokens, got.text_offset, strict=True)][: len(ids)]
        assert all(prompt.startswith(name, at) for name, at in places if name[:6] != "bytes:")
    chunks = [
        c.choices[0] for c in server.client.completions.create(prompt=ids, stream=True, **asked)
    ]
    assert "".join(chunk.text for chunk in chunks) == choice.text
    assert [at for chunk in chunks for at in chunk.logprobs.text_offset] == got.text_offset


def test_prompt_logprobs(server, llm, chat_tokenizer):
    ids = chat_tokenizer.encode(CHAT)
    logprobs = llm.logits(ids).log_softmax(-1)[:-1]
    asked = {"model": "tiny", "max_tokens": 0, "extra_body": {"prompt_logprobs": 2}}
    for first, *rest in (
        server.client.completions.create(prompt=CHAT, **asked).choices[0].prompt_logprobs,
        server.client.chat.completions.create(messages=MESSAGES, **asked).prompt_logprobs,
    ):
        assert first is None
        for entries, token, row in zip(rest, ids[1:], logprobs, strict=True):
            assert {*map(int, entries)} == {token, *row.topk(2).indices.tolist()}
            for key, entry in entries.items():
                assert entry["logprob"] == pytest.approx(row[int(key)].item(), abs=1e-4)
                assert entry["rank"] == 1 + (row > row[int(key)]).sum()


def test_tokenize_and_detokenize(server, chat_tokenizer):
    ids = chat_tokenizer.encode(CHAT)
    wanted = {"count": len(ids), "max_model_len": LONGEST, "tokens": ids, "token_strs": None}
    for body in ({"prompt": CHAT, "messages": None}, {"messages": MESSAGES, "model": "alias"}):
        assert json.loads(server.call("/tokenize", body)[1]) == wanted
    assert json.loads(server.call("/detokenize", {"tokens": ids})[1]) == {"prompt": CHAT}
    assert server.call("/detokenize", {"tokens": [320]})[0] == 400


def test_usage_in_every_chunk(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    asked = {"prompt": "a", "max_tokens": 3, "stream": True, "stream_options": options, **GREEDY}
    counts = [chunk.usage.completion_tokens for chunk in server.client.completions.create(**asked)]
    assert counts == [1, 2, 3, 3]


def test_fields_that_change_nothing_are_accepted_and_unknown_ones_logged_once(server):
    neutral = {"presence_penalty": 0.0, "echo": False, "logit_bias": {}, "best_of": 1, "stop": ""}
    neutral |= {"modalities": ["text"], "skip_special_tokens": True, "add_generation_prompt": True}
    unknown = {"metadata": {"a": "b"}, "temprature": 1, "\x1b[2J\n": 0, "suffix": None}
    unknown["stream_options"] = {"include_obfuscation": False}
    asked, replies = {"messages": MESSAGES, "max_tokens": 4.0, "seed": 0}, []
    for more in ({}, neutral | unknown, unknown):
        _, text = server.call("/v1/chat/completions", json.dumps(asked | more).encode("utf-8-sig"))
        replies.append(json.loads(text)["choices"])
    assert replies == replies[:1] * 3
    assert len(re.findall("Ignoring the field 'temprature'.*temperature", server.log)) == 1
    assert server.log.count("'stream_options.include_obfuscation'") == 1
    assert "\x1b" not in server.log


@pytest.mark.parametrize("key", ["", "sesam", "sésame"])
def test_api_key(server, key):
    for path, body in (("/v1/models", None), ("/v1/completions", b"{"), ("/tokenize", b"{")):
        status, text = server.call(path, body, key)
        assert (status, json.loads(text)["error"]["code"]) == (401, "invalid_api_key")


USER = {"role": "user", "content": "a"}
IMPOSSIBLE = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "colour"}}}
DEEP = json.loads('{"a":' * 600 + "1" + "}" * 600)
REFUSALS = [
    (b'{"prompt": ', 400, None, "not valid JSON"),
    (b"\xff\xfe\xfd", 400, None, "not valid JSON"),
    (b"[" * 100_000, 400, None, "not valid JSON"),
    (b"[1]", 400, None, "must be a JSON object"),
    (b'{"prompt": "a", "temperature": NaN}', 400, "temperature", "finite"),
    (b"{}", 400, "prompt", "required"),
    ({"prompt": ""}, 400, "prompt", "empty"),
    ({"prompt": []}, 400, "prompt", "empty"),
    ({"prompt": 7}, 400, "prompt", "a text or a list"),
    ({"prompt": "猫 a" * 500_000}, 400, "prompt", "tokens or more"),
    (b'{"messages": []}', 400, "prompt", "to /v1/chat/completions"),
    ({"prompt": [1, 320]}, 400, "prompt", "outside the vocabulary"),
    ({"prompt": [[1], [True]]}, 400, "prompt", "prompt 1: .*not an integer"),
    ({"prompt": "a\ud800"}, 400, "prompt", "not valid Unicode"),
    ({"prompt": [5] * LONGEST}, 400, "prompt", "4,096 tokens.*Shorten it"),
    ({"max_tokens": LONGEST}, 400, "prompt", "Lower max_tokens to 4095"),
    ({"max_tokens": -1}, 400, "max_tokens", "greater than or equal to 0"),
    ({"max_tokens": 1.5}, 400, "max_tokens", "integer"),
    ({"min_tokens": 17}, 400, "min_tokens", "max_tokens is only 16"),
    ({"max_tokens": "3"}, 400, "max_tokens", "integer"),
    ({"top_p": 1.5}, 400, "top_p", "but it is 1.5"),
    ({"logprobs": 21}, 400, "logprobs", "20"),
    ({"stop": ["a" * 257]}, 400, "stop.0", "at most 256"),
    ({"stop_token_ids": [-1]}, 400, "stop_token_ids", "outside the vocabulary"),
    ({"n": 129}, 400, "n", "holds 128"),
    ({"presence_penalty": 3}, 400, "presence_penalty", "less than or equal to 2"),
    ({"logit_bias": {"320": 1}}, 400, "logit_bias", "outside the vocabulary"),
    ({"best_of": 2}, 400, "best_of", "not supported. Use n"),
    ({"guided_regex": "a"}, 400, "guided_regex", "Use response_format"),
    ({"response_format": {"type": "json_schema"}}, 400, "response_format", "needs"),
    ({"response_format": IMPOSSIBLE}, 400, "response_format", "cannot be compiled"),
    ({"model": "other"}, 404, "model", "'other' is not served"),
    ({"messages": []}, 400, "messages", "at least 1"),
    ({"messages": [USER | {"role": "robot"}]}, 400, "messages.0.role", "'user'"),
    ({"messages": [USER | {"role": "assistant"}]}, 400, "messages", "user goes first"),
    (
        {"messages": [USER | {"content": [{"type": "image_url"}]}]},
        400,
        "messages.0.content",
        "text",
    ),
    ({"messages": [USER | {"content": "猫" * 9000}]}, 400, "messages", "too long"),
    ({"messages": [USER], "tools": [{}]}, 400, "tools", "tool 0"),
    ({"messages": [USER], "tool_choice": "required"}, 400, "tool_choice", "there are no tools"),
    ({"messages": [USER], "tool_choice": "any"}, 400, "tool_choice", "must be"),
    ({"messages": [USER | {"more": DEEP}]}, 400, "messages", "nested too deeply"),
    ({"messages": [USER], "modalities": ["audio"]}, 400, "modalities", "not supported"),
    ({"messages": [USER], "top_logprobs": 2}, 400, "top_logprobs", "needs logprobs"),
    ({"messages": [USER], "chat_template_kwargs": {"chat_template": "x"}}, 400, "messages", "set"),
]


@pytest.mark.parametrize(("body", "status", "param", "cause"), REFUSALS, ids=range(len(REFUSALS)))
def test_refusals(server, body, status, param, cause):
    path = "/chat/completions" if isinstance(body, dict) and "messages" in body else "/completions"
    if isinstance(body, dict):
        given = {} if "messages" in body else {"prompt": "a"}
        body = json.dumps({"stream": True} | given | body).encode()
    with pytest.raises(openai.APIStatusError, match=cause) as raised:
        server.client.post(path, content=body, cast_to=object)
    error = raised.value
    assert (error.status_code, error.param, error.type) == (status, param, "invalid_request_error")
    assert re.match(
        f"Refused '/v1{path}' with {status}: .*{cause}",
        server.log.splitlines()[-1].replace("\\'", "'"),
    )


def test_other_routes(server):
    for path, status in (("/v1/embeddings", 404), ("/docs", 404), ("/v1/completions", 405)):
        got, text = server.call(path)
        assert (got, path in json.loads(text)["error"]["message"]) == (status, True)


@pytest.mark.parametrize("states_its_length", [True, False])
def test_an_oversized_body(server, states_its_length):
    parts = [b" " * 2**20] * (most_text_bytes(LONGEST) // 2**20) + [b"{}"]
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    body = b"".join(parts) if states_its_length else iter(parts)
    connection.request("POST", "/v1/completions", body, {"Authorization": "Bearer sesame"})
    response = connection.getresponse()
    assert (response.status, json.load(response)["error"]["code"]) == (413, "request_too_large")
    connection.close()


def send_and_wait(server, **body):
    """A connection whose answer is not read."""
    data = json.dumps({"prompt": "a", "max_tokens": 4000, "ignore_eos": True} | body).encode()
    head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer sesame\r\n"
    connection = socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])))
    connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
    return connection


@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_and_then_a_dropped_client(server, stream):
    before = server.metrics()
    with send_and_wait(server, n=128, stream=stream):
        eventually(lambda: server.metrics()["num_requests_waiting"] == 96)
        with pytest.raises(openai.RateLimitError, match="the queue is full") as raised:
            server.client.completions.create(prompt="a", **GREEDY)
        assert raised.value.response.headers["retry-after"] == "1"
    eventually(server.is_empty, seconds=10)
    after, grown = (
        server.metrics(),
        {"completions_total cancelled": 128, "http_errors_total 429": 1},
    )
    assert {name: after[name] - before.get(name, 0) for name in grown} == grown
    assert server.client.completions.create(prompt="a", **GREEDY).usage.completion_tokens == 16
