"""Whatever a grammar allows is read back as what was asked for, and natural replies are allowed."""

import functools
import json
import random

import jsonschema
import llguidance
import numpy as np
import pytest
from llguidance.numpy import fill_next_token_bitmask_par_with_draft_tokens

from qwen4exp import Qwen4ExpError
from qwen4exp.chat import matchers
from qwen4exp.chat.grammar import Constraint, grammar_of
from qwen4exp.chat.matchers import GrammarCompiler
from qwen4exp.chat.tools import tools_in
from qwen4exp.tokenizer import ByteTokenizer, MissingTokenizer
from tests.qwen4exp.chat.support import KINDS, call_text, read, tokenizer_with, tool
from tests.qwen4exp.server.support import VOCABULARY

EOS = 1
SMALL = {"type": "integer", "minimum": 0, "maximum": 99}
SCHEMA = {
    "type": "object",
    "properties": {
        "n": SMALL,
        "s": {"type": "string", "maxLength": 4},
        "t": {"const": "a<|im_end|>"},
    },
    "required": ["n"],
    "additionalProperties": False,
}
PROPERTIES = {
    "code": {"type": "string", "pattern": r"^\d{3}/$"},
    "unit": {"enum": ["°C", 'a "b" <think><|im_end|>', 3.0]},
    "zip": {"anyOf": [{"type": "string", "pattern": "^[1-9]{5}$"}, SMALL]},
    "note": {"anyOf": [{"type": "string", "minLength": 1, "maxLength": 6}, {"type": "null"}]},
    "where": {"$ref": "#/$defs/place"},
    "many": {"type": "array", "items": {"$ref": "#/properties/where"}, "maxItems": 2},
}
STRICT = tool("f", PROPERTIES, True, required=["code", "where"], **{"$defs": {"place": SCHEMA}})
LOOSE = tool(
    "h",
    {"text": {"type": "string"}, "n": SMALL | {"not": {"const": 3}}},
    additionalProperties=SMALL,
)
TOOLS = [STRICT, tool("g", {})]


@functools.cache
def matchers_for(kind="added"):
    return GrammarCompiler(tokenizer_with(kind), VOCABULARY, [EOS, VOCABULARY + 9])


def walk(matcher, draw, ids):
    """After the given ids, random ones that the grammar allows."""
    matcher, ids = matcher.deep_copy(), [*ids]
    assert matcher.consume_tokens(ids)
    while ids[-1:] != [EOS]:
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8).nonzero()[0]
        ids.append(int(draw.choice(allowed)))
        assert matcher.consume_token(ids[-1]), matcher.get_error()
        assert len(ids) < 3000
    return ids


def allows(constraint, text, kind="added", thinks=False):
    ids = tokenizer_with(kind).encode(text)
    matcher = matchers_for(kind).matcher(constraint, thinks)
    return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("thought", ["", "{ <tool_call> 猫\n</think>"])
def test_random_replies_fit(kind, thought):
    constraint = Constraint(schema=SCHEMA, tools=[*tools_in(TOOLS).values()])
    matcher, seen = matchers_for(kind).matcher(constraint, bool(thought)), set()
    for seed in range(40):
        ids = walk(matcher, random.Random(seed), tokenizer_with(kind).encode(thought))
        parts = read(ids, kind, TOOLS, starts_in_thought=bool(thought))
        assert bool(parts.text) != bool(parts.calls)
        if parts.text:
            jsonschema.validate(json.loads(parts.text), SCHEMA)
        for call in parts.calls:
            arguments = json.loads(call.arguments)
            jsonschema.validate(
                arguments, STRICT["function"]["parameters"] if call.name == "f" else {"const": {}}
            )
            seen |= {call.name, *arguments}
        seen.add(min(len(parts.calls), 2))
    assert seen == {0, 1, 2, "f", "g", *PROPERTIES}


@pytest.mark.parametrize("kind", KINDS)
def test_what_is_allowed(kind):
    tools = [*tools_in([*TOOLS, LOOSE]).values()]
    good = call_text("f", code="007/", note="null", where='{"n": 5, "s": "a b"}')
    loose = call_text("h", text="\n<a>\n x</parameter> 猫", n=4, other=5)
    required, auto = Constraint(tools=tools), Constraint(tools=tools, allows_text=True)
    for constraint, text, is_allowed in [
        (required, f"{good}\n{loose}\n{call_text('h', text='')}", True),
        (Constraint(tools=tools, has_parallel_calls=False), f"{good}\n{good}", False),
        (required, "text", False),
        (required, good.replace("007", "7"), False),
        (required, call_text("f", code="007/"), False),
        (auto, "Some text.", True),
        (auto, f"Some text.\n\n{good}", True),
        (auto, f"Some text.\n\n{call_text('unknown')}", False),
        (
            Constraint(schema=SCHEMA),
            json.dumps({"n": 5, "s": "猫"}, indent=4, ensure_ascii=False),
            True,
        ),
        (Constraint(schema=SCHEMA), '{"n":  5}', False),
        (Constraint(schema={"type": "object"}), '{"a": [1, {"b": null}]}', True),
    ]:
        assert allows(constraint, text, kind) == is_allowed, text
        assert allows(constraint, f"hm\n</think>\n\n{text}", kind, thinks=True) == is_allowed, text
    assert not allows(auto, "The thought must end.", kind, thinks=True)


@pytest.mark.parametrize("kind", KINDS)
def test_drafts_may_cross_the_end_of_a_thought_and_leave_no_trace(kind):
    """The thought has a special token, a stray byte, and an id that the tokenizer lacks."""
    tokenizer, draw = tokenizer_with(kind), random.Random(0)
    constraint = Constraint(schema=SCHEMA, tools=[*tools_in(TOOLS).values()])
    odd = [0, VOCABULARY - 1, tokenizer.encode("🐈")[-1]] * (kind != "spelt")
    thought, threads = [*odd, *tokenizer.encode("a cat\n</think>")], llguidance.LLExecutor(1)
    for _ in range(6):
        drafting, plain = (matchers_for(kind).matcher(constraint, True) for _ in range(2))
        ids = walk(plain, draw, thought)
        wanted = []
        for token in ids:
            wanted.append(plain.compute_bitmask()[: VOCABULARY // 8])
            plain.consume_token(token)
        at = 0
        while at < len(ids):
            right = ids[at : at + draw.randrange(4)][: len(ids) - at - 1]
            drafts = [*right, *draw.choices([EOS, *tokenizer.added.values(), 70, 319], k=3)][:3]
            if at > len(thought) and draw.random() < 0.7:  # They are wrong, but allowed.
                drafts = [*walk(drafting, draw, right), EOS, EOS][:3]
            masks = np.zeros((4, VOCABULARY // 32), np.int32)
            fill_next_token_bitmask_par_with_draft_tokens(threads, [(drafting, 0, drafts)], masks)
            end = at + len(right) + 1
            assert [row.tobytes() for row in masks[: end - at]] == wanted[at:end]
            assert drafting.consume_tokens(ids[at:end]) or end == len(ids)
            at = end


def test_a_tool_that_is_not_strict_is_at_least_held_to_its_types():
    emails = {"type": "array", "items": {"type": "string", "pattern": "(?=a)"}}
    odd = {"to": emails, "s": {"type": "string", "minLength": None, "maxLength": 2.0}}
    constraint = Constraint(
        tools=[
            *tools_in(
                [tool("f", odd), STRICT | {"function": STRICT["function"] | {"name": "g"}}]
            ).values()
        ]
    )
    assert allows(constraint, call_text("f", to='["b"]', s="ab"))
    assert not allows(constraint, call_text("f", to="5"))
    assert not allows(constraint, call_text("g", code="007/", where="{}"))


def test_many_completions_do_not_use_up_a_tools_limit_of_branches():
    tools = tools_in([tool("f", {f"p{n}": {"type": "string"} for n in range(250)})])
    constraint = Constraint(tools=[*tools.values()])
    assert len({grammar_of(constraint, False, {}, [EOS]) for _ in range(100)}) == 1


def test_an_answer_that_is_continued():
    assert allows(Constraint(schema=SCHEMA, start='{"n": '), "5}")
    assert not allows(Constraint(schema=SCHEMA, start='{"n": '), '{"n": 5}')
    with pytest.raises(Qwen4ExpError, match="not the start of an answer"):
        allows(Constraint(schema=SCHEMA, start="Here:"), "")


def test_many_optional_properties():
    schema = {"properties": {f"p{n}": SMALL for n in range(600)}}
    assert allows(Constraint(schema=schema), '{"p5": 1, "p599": 2}')


def test_random_weights_have_grammars_too():
    matcher = GrammarCompiler(ByteTokenizer(), 256, [EOS]).matcher(Constraint(schema=SCHEMA), False)
    jsonschema.validate(json.loads(bytes(walk(matcher, random.Random(0), [])[:-1])), SCHEMA)


CHAIN = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(3000)} | {"3000": SMALL}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "nonsense"}, "nonsense"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "minimum"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"type": "string", "pattern": "(?=a)"}, r"\(\?=a\).*look-around"),
        ({"$ref": "#/$defs/0", "$defs": CHAIN}, "nested too deeply"),
        ({"description": "a" * 2**20}, "the limit is 1,048,576"),
    ],
    ids=range(7),
)
def test_schemas_that_cannot_be_compiled(schema, cause):
    with pytest.raises(Qwen4ExpError, match=f"cannot be compiled: .*{cause}"):
        matchers_for().matcher(Constraint(schema=schema), True)


def test_compiling_has_a_time_limit(monkeypatch):
    monkeypatch.setattr(matchers, "MOST_SECONDS", 0.001)
    with pytest.raises(Qwen4ExpError, match=r"more than 0\.001 seconds"):
        matchers_for().matcher(Constraint(schema={"const": "too slow"}), False)


@pytest.mark.parametrize(
    ("tokenizer", "eos", "cause"), [(ByteTokenizer(), 256, "eos"), (MissingTokenizer("x"), 1, "x")]
)
def test_a_model_that_cannot_have_grammars(tokenizer, eos, cause):
    with pytest.raises(Qwen4ExpError, match=f"not available, since .*{cause}"):
        GrammarCompiler(tokenizer, 256, [eos]).matcher(Constraint(schema={}), False)
