"""A reply's thought, its answer up to a stop string, and its tool calls."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qwen4exp import Qwen4ExpError
from qwen4exp.chat.reply import ReplyParts
from qwen4exp.chat.template import chat_prompt
from qwen4exp.chat.tools import ToolCall, tools_in
from tests.qwen4exp.chat.support import KINDS, call_text, read, tokenizer_with, tool
from tests.support import seeded

every_kind = pytest.mark.parametrize("kind", KINDS)
TOOLS = [tool("f", {"s": {"type": "string"}, "n": {"type": "integer"}}), tool("g", {})]
F, G = call_text("f", s="007", n=7), call_text("g")
CALLS = [ToolCall("f", '{"s": "007", "n": 7}'), ToolCall("g", "{}")]


def spelt(text):
    """With plain tokens alone."""
    return [token for letter in text for token in tokenizer_with().encode(letter)]


@every_kind
@pytest.mark.parametrize(
    ("reply", "thought", "answer"),
    [
        ("猫\nsat\n</think>\n\n  on\n\n🐈\n", "猫\nsat", "  on\n\n🐈\n"),
        ("</think>a", "", "a"),
        ("cut short\n</thi", "cut short\n</thi", ""),
        ("a\n</think>\n\n", "a", ""),
    ],
)
def test_thought_and_answer(kind, reply, thought, answer):
    assert read(reply, kind, starts_in_thought=True) == ReplyParts(thought, answer)


def test_only_the_token_ends_a_thought_and_only_once():
    ids = spelt("a</think>b") + tokenizer_with().encode("</think>c</think>")
    assert read(ids, starts_in_thought=True) == ReplyParts("a</think>b", "c</think>")
    assert read("a</think>b") == ReplyParts("", "a</think>b")


@every_kind
def test_stop_strings_and_calls_apply_to_the_answer_alone(kind):
    thought = f"a.\n\n{F}<|im_start|>b"
    asked = {"starts_in_thought": True, "stops": [".", "\n\n", "<|im_start|>"], "tools": TOOLS}
    got = read(f"{thought}\n</think>\n\nc\n\nd", kind, **asked)
    assert got.text == "c"
    assert (got.thought, got.calls) == (thought.replace("<|im_start|>", ""), [])


@pytest.mark.parametrize(
    ("stop", "reading", "text"),
    [
        ("<|im_start|>", {}, "a\n"),
        ("\n<|im_start|>user", {}, "a"),
        ("<|im_start|>other", {}, "a\nuser b"),
        ("<|im_start|>", {"includes_stop": True}, "a\n"),
        ("<|im_start|>", {"skips_special": False}, "a\n"),
        ("us", {"skips_special": False, "includes_stop": True}, "a\n<|im_start|>us"),
        ("b<|im_end|>", {"stop_ids": frozenset([1])}, "a\nuser "),
    ],
)
def test_stop_strings_with_special_tokens(stop, reading, text):
    assert read("a\n<|im_start|>user b<|im_end|>", stops=[stop], **reading).text == text


def test_a_special_token_that_is_spelt_out_stops_too():
    assert read(spelt("a<|im_start|>b"), stops=["<|im_start|>"]).text == "a"


@pytest.mark.parametrize(("least", "text"), [(0, "x"), (2, "x"), (3, "xabx"), (6, "xabxab")])
def test_no_stop_string_ends_within_min_tokens(least, text):
    assert read(spelt("xabxab"), stops=["ab"], min_tokens=least).text == text


@every_kind
@pytest.mark.parametrize(
    ("reply", "text"),
    [(f"{F}\n{G}", ""), (f"So:\n\n{F}\n{G}\n", "So:"), (f"a {F}\nb{G} c ", "a\nb c")],
)
def test_calls(kind, reply, text):
    assert read(reply, kind, TOOLS) == ReplyParts("", text, CALLS)
    assert read(reply, kind, TOOLS, has_parallel_calls=False).calls == CALLS[:1]


MALFORMED = [
    F[:-3],
    F.replace("=f", "=unknown"),
    F.replace("\n7\n", "\nseven\n"),
    F.replace("\n7\n", "\n7.5\n"),
    F.replace("\n7\n", "\n1e999\n"),
    F.replace("=n", "=s"),
    F.replace("</parameter>\n", "", 1),
    F.replace("7\n</parameter>\n</f", "7\n</f"),
    F.replace("</function>\n", ""),
    F.replace("</parameter>\n<p", "</parameter>\njunk<p"),
    '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>',
    "use <tool_call> for this  ",
]


@pytest.mark.parametrize("text", MALFORMED, ids=range(len(MALFORMED)))
def test_a_malformed_call_is_text_and_spoils_no_other(text):
    assert read(f"a \n{text}", tools=TOOLS) == ReplyParts("", f"a \n{text}")
    assert read(f"{text}\n{G}", tools=TOOLS) == ReplyParts("", text.rstrip(), CALLS[1:])


DEFINITIONS = {
    "count": {"type": "integer"},
    "loop": {"anyOf": [{"$ref": "#/$defs/loop"}, {"type": "null"}]},
}
TYPED = [
    ({"type": "string"}, "7", "7"),
    ({"type": "string"}, '"null"', '"null"'),
    ({"type": "string"}, "\n a\n\n", "\n a\n\n"),
    ({"type": "string"}, "", ""),
    (
        {"type": "string"},
        "<parameter>x</parameter> </tool_call>",
        "<parameter>x</parameter> </tool_call>",
    ),
    ({"type": "integer"}, " 3.0", 3),
    ({"type": "number"}, "3", 3),
    ({"type": "boolean"}, "True", True),
    ({"type": "array"}, '[1, "猫"]', [1, "猫"]),
    ({"type": ["string", "null"]}, "null", None),
    ({"type": ["string", "null"]}, "None", "None"),
    ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
    ({"oneOf": [{"type": "string"}, {"type": "integer"}]}, "007", "007"),
    ({"type": "integer", "nullable": True}, "None", None),
    ({"$ref": "#/$defs/count"}, "7", 7),
    ({"allOf": [{"$ref": "#/$defs/count"}], "description": "d"}, "7", 7),
    ({"$ref": "#/$defs/loop"}, "null", None),
    ({"$ref": "#"}, '{"x": {}}', {"x": {}}),
    ({"enum": ["1", 2]}, "1", "1"),
    ({"enum": ["1", 2]}, "2", 2),
    ({"const": "true"}, "true", "true"),
    ({"type": "number", "enum": [0.5, 1.0]}, "1", 1),
    ({"anyOf": [{"type": "string"}, {"type": "integer", "maximum": 9}]}, "55", "55"),
    ({}, "[1]", [1]),
    ({}, "NaN", "NaN"),
]


@pytest.mark.parametrize(("schema", "text", "value"), TYPED, ids=range(len(TYPED)))
def test_the_schema_types_a_value(schema, text, value):
    (call,) = read(
        call_text("f", x=text), tools=[tool("f", {"x": schema}, **{"$defs": DEFINITIONS})]
    ).calls
    assert call.arguments == json.dumps({"x": value}, ensure_ascii=False)


def test_additional_properties_have_types_too():
    tools = [tool("f", {}, additionalProperties={"type": "string"})]
    assert read(call_text("f", x=12), tools=tools).calls == [ToolCall("f", '{"x": "12"}')]


@seeded(60, "eager")
@given(
    st.text("a\n <>/猫7", max_size=12), st.integers(), st.text("a <\n", max_size=5).map(str.strip)
)
def test_a_reply_that_is_sent_back_is_rendered_as_it_was(string, number, text):
    tokenizer, user = tokenizer_with(), {"role": "user", "content": "?"}
    reply = (
        f"hm\n</think>\n\n{text}"
        + "\n\n" * bool(text)
        + f"{call_text('f', s=string, n=number)}\n{G}"
    )
    parts = read(reply, tools=TOOLS, starts_in_thought=True)
    calls = [{"function": {"name": each.name, "arguments": each.arguments}} for each in parts.calls]
    message = {
        "role": "assistant",
        "content": parts.text,
        "reasoning": parts.thought,
        "tool_calls": calls,
    }
    before, after = (
        tokenizer.decode(chat_prompt(turns, tokenizer, {}, tools=TOOLS)[0], False)
        for turns in ([user], [user, message, user])
    )
    assert (len(calls), after.startswith(f"{before}{reply}<|im_end|>")) == (2, True)


@seeded(100, "eager")
@given(st.lists(st.sampled_from([*F.replace("\n", "|\n|").split("|"), "<", " ", "x"]), max_size=12))
def test_text_with_no_call_is_kept_whole(pieces):
    got = read(text := "".join(pieces), tools=TOOLS[1:])
    assert got == ReplyParts("", text)


DOUBLING = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)}


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ([{"type": "web_search"}], "tool 0: it must be like"),
        ([tool("a>b", {})], "its name"),
        ([tool("f", {}), tool("f", {})], "tool 1: an earlier one"),
        ([{"function": {"name": "f", "parameters": "x"}}], "must be a JSON Schema"),
        ([tool("f", {"x": {"$ref": "#/$defs/0"}}, **{"$defs": DOUBLING})], "20,000 branches"),
    ],
)
def test_bad_tools(tools, message):
    with pytest.raises(Qwen4ExpError, match=message):
        tools_in(tools)
