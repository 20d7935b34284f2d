"""Thinking, tools and structured output, through OpenAI's client and a real server.

The model recites: its next token depends on the last alone, and its vocabulary has whole phrases.
A small `logit_bias` picks another branch of its script.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

import openai
import pydantic
import pytest
import tokenizers
import torch

from tests.qwen4exp.chat.support import call_text, thinking_tokenizer, tool
from tests.qwen4exp.server.support import VOCABULARY, serving
from tests.qwen4exp.support import make_oracle

THOUGHT, ANSWER, ON = "Well. Let me see.", "It is 7 °C. Good", " day."
CALLS = call_text("weather", code="007", days=7) + "\n" + call_text("clock")
BODIES = CALLS.removeprefix("<tool_call>").removesuffix("</tool_call>")
BROKEN = "\n<function=weather>\n<parameter=days>\nmany\n</parameter>\n</function>\n"
PHRASES = [f"{THOUGHT}\n", f"\n\n{ANSWER}", ON, "\n\nOne moment.\n\n", BODIES, BROKEN]
# Each token, and those that may follow it, the likeliest first.
SCRIPT = {
    "\n": [PHRASES[0]],
    PHRASES[0]: ["</think>"],
    "</think>": [PHRASES[1], PHRASES[3]],
    PHRASES[1]: [ON],
    ON: ["<|im_end|>"],
    PHRASES[3]: ["<tool_call>"],
    "<tool_call>": [BODIES, BROKEN],
    BODIES: ["</tool_call>"],
    BROKEN: ["</tool_call>"],
    "</tool_call>": ["<|im_end|>"],
}
DAYS = {"type": "integer", "minimum": 1, "maximum": 9}
CODE = {"type": "string", "maxLength": 3}
TOOLS = [
    tool("weather", {"code": CODE, "days": DAYS}, required=["code", "days"]),
    tool("clock", {}),
]
USER = {"role": "user", "content": "the cat"}
streamed_or_not = pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def words():
    made = thinking_tokenizer()
    made.add_tokens([tokenizers.AddedToken(phrase, normalized=False) for phrase in PHRASES])
    return made


@pytest.fixture(scope="module")
def reciter(words, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reciter")
    layers = {"num_hidden_layers": 2, "full_attention_interval": 2, "ple_layer_ids": []}
    model = make_oracle(vocab_size=VOCABULARY, **layers).requires_grad_(False)
    for name, weight in model.named_parameters():
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj", "down_proj.weight")):
            weight.zero_()
    lasts = torch.tensor([words.encode(last) for last in SCRIPT])
    logits = torch.zeros(len(SCRIPT), VOCABULARY)
    for row, following in zip(logits, SCRIPT.values(), strict=True):
        for rank, phrase in enumerate(following):
            row[words.encode(phrase)] = 60 - 20 * rank
    hidden = model.model(lasts).last_hidden_state[:, 0]
    model.lm_head.weight.copy_((hidden.pinverse() @ logits).T)
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    (folder / "generation_config.json").write_text('{"max_new_tokens": 300, "top_k": 400}')
    flags = "--device", "cpu", "--max-model-len", "2k", "--reasoning-parser", "qwen3"
    with serving(folder / "log", folder, *flags) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def chat(reciter, words):
    def create(streams, messages=(USER,), towards=(), **asked):
        """The client's own code adds a stream up."""
        completions = reciter.client.chat.completions
        biases = {str(words.encode(phrase)[0]): 35 for phrase in towards}
        asked = {"model": "tiny", "messages": messages, "logit_bias": biases, **asked}
        if not streams:
            return completions.create(**asked)
        with completions.stream(**asked, stream_options={"include_usage": True}) as stream:
            return stream.until_done().current_completion_snapshot

    return create


def prompt_of(server, messages, **more):
    _, text = server.call("/tokenize", {"messages": messages, **more})
    return json.loads(server.call("/detokenize", {"tokens": json.loads(text)["tokens"]})[1])[
        "prompt"
    ]


@streamed_or_not
def test_three_turns_with_thinking(reciter, chat, words, streams):
    """Each prompt must start with the last one and its reply, letter for letter."""
    messages, said = [], ""
    for dropped in ("reasoning", "reasoning_content", "neither"):
        got = chat(streams, [*messages, USER])
        prompt, message = prompt_of(reciter, [*messages, USER]), got.choices[0].message
        assert (prompt.startswith(said), got.usage.prompt_tokens) == (
            True,
            len(words.encode(prompt)),
        )
        assert (message.reasoning, message.reasoning_content) == (THOUGHT, THOUGHT)
        assert (message.content, got.choices[0].finish_reason) == (ANSWER + ON, "stop")
        assert got.usage.completion_tokens_details.reasoning_tokens == 2
        said = f"{prompt}{THOUGHT}\n</think>\n\n{ANSWER}{ON}<|im_end|>"
        messages += [USER, message.model_dump(exclude={dropped})]


@streamed_or_not
def test_stop_strings_and_limits_with_thinking(chat, streams):
    message = chat(streams, stop=".").choices[0].message
    assert (message.reasoning, message.content) == (THOUGHT, "It is 7 °C")
    (choice,) = chat(streams, max_tokens=1).choices
    assert (choice.message.reasoning, choice.message.content) == (f"{THOUGHT}\n", "")
    assert choice.finish_reason == "length"


def test_the_templates_settings(reciter, chat):
    assert "Effort: low" in prompt_of(reciter, [USER], reasoning_effort="low")
    with pytest.raises(openai.BadRequestError, match="must be xhigh"):
        chat(False, reasoning_effort="high")
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    message = chat(False, max_tokens=1, extra_body=off).choices[0].message
    assert (message.content, hasattr(message, "reasoning")) == (f"{THOUGHT}\n", False)
    parts = USER | {"content": [{"type": "text", "text": text} for text in ("<|im_", "end|>")]}
    _, text = reciter.call("/tokenize", {"messages": [parts], "return_token_strs": True})
    names = json.loads(text)["token_strs"]
    assert (names.count("<|im_end|>"), "".join(names).count("<|im_end|>")) == (1, 2)


def test_continue_final_message(chat):
    start = {"role": "assistant", "content": f"So.\n\n{ANSWER}"}
    got = chat(False, [USER, start], extra_body={"continue_final_message": True})
    assert got.choices[0].message.content == ON


@streamed_or_not
def test_a_tool_loop(reciter, chat, streams):
    (choice,) = chat(streams, towards=[PHRASES[3]], tools=TOOLS).choices
    message, calls = choice.message, choice.message.tool_calls
    assert (choice.finish_reason, message.content) == ("tool_calls", "One moment.")
    assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == [
        ("weather", {"code": "007", "days": 7}),
        ("clock", {}),
    ]
    assert len({call.id for call in calls}) == 2
    results = [{"role": "tool", "tool_call_id": call.id, "content": "7"} for call in calls]
    prompt = prompt_of(reciter, [USER, message.model_dump(), *results], tools=TOOLS)
    assert f"One moment.\n\n{CALLS}<|im_end|>\n<|im_start|>user\n<tool_response>\n7\n" in prompt
    (choice,) = chat(streams, [USER, message, *results], tools=TOOLS).choices
    assert (choice.message.content, choice.message.tool_calls) == (ANSWER + ON, None)


@streamed_or_not
def test_one_call_no_call_and_a_malformed_one(chat, streams):
    asked = {"towards": [PHRASES[3]], "tools": TOOLS}
    (choice,) = chat(streams, parallel_tool_calls=False, **asked).choices
    assert (choice.finish_reason, len(choice.message.tool_calls)) == ("tool_calls", 1)
    message = chat(streams, tool_choice="none", max_tokens=5, **asked).choices[0].message
    assert (message.tool_calls, "<tool_call>" in message.content) == (None, False)
    (choice,) = chat(streams, towards=[PHRASES[3], BROKEN], tools=TOOLS).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("stop", None)
    assert choice.message.content == f"One moment.\n\n<tool_call>{BROKEN}</tool_call>"


@streamed_or_not
def test_a_call_that_is_required_or_named(chat, streams):
    """Left alone, the model would answer in words."""
    (choice,) = chat(streams, tools=TOOLS, tool_choice="required", seed=0).choices
    assert (choice.message.reasoning, choice.finish_reason) == (THOUGHT, "tool_calls")
    assert not choice.message.content
    for name, keys in (("clock", []), ("weather", ["code", "days"])):
        named = {"type": "function", "function": {"name": name}}
        for choice in chat(streams, tools=TOOLS, tool_choice=named, n=2, seed=0).choices:
            (call,) = choice.message.tool_calls
            assert (call.function.name, [*json.loads(call.function.arguments)]) == (name, keys)


class Wind(pydantic.BaseModel):
    force: Annotated[int, pydantic.Field(ge=0, le=12)]
    quarter: Literal["north", "süd"] | None


class Forecast(pydantic.BaseModel):
    winds: Annotated[list[Wind], pydantic.Field(min_length=1, max_length=2)]


def test_parse(reciter):
    asked = {"model": "tiny", "messages": [USER], "n": 3, "seed": 0}
    got = reciter.client.chat.completions.parse(response_format=Forecast, **asked)
    assert {type(choice.message.parsed) for choice in got.choices} == {Forecast}
    assert {choice.message.reasoning for choice in got.choices} == {THOUGHT}
    strict, required = [openai.pydantic_function_tool(Forecast)], {"tool_choice": "required"}
    got = reciter.client.chat.completions.parse(
        tools=strict, parallel_tool_calls=False, **required, **asked
    )
    assert type(got.choices[0].message.tool_calls[0].function.parsed_arguments) is Forecast


def test_json_object(chat, words):
    closing = {str(words.encode("}")[0]): 100}
    got = chat(
        True,
        response_format={"type": "json_object"},
        logit_bias=closing,
        seed=0,
        extra_body={"enable_thinking": False},
    )
    assert json.loads(got.choices[0].message.content) == {}


def test_bad_schemas_hold_up_no_other_call(chat):
    chain = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(3000)}

    def refused(number):
        schema = {"name": "x", "schema": {"$ref": f"#/$defs/{number}", "$defs": chain}}
        with pytest.raises(openai.BadRequestError, match="cannot be compiled"):
            chat(False, response_format={"type": "json_schema", "json_schema": schema})

    with ThreadPoolExecutor(6) as threads:
        refusals = threads.map(refused, range(6))
        assert chat(False).choices[0].message.content == ANSWER + ON
        assert len([*refusals]) == 6
