"""Write what a reply must look like as a grammar, in llguidance's dialect of Lark.

It covers the whole reply: any thought, and then JSON or tool calls. So the engine needs no notion
of thinking, and a draft may cross its end.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from qwen4exp.chat import schemas, tools
from qwen4exp.chat.reasoning import END_OF_THINK
from qwen4exp.chat.schemas import Schema
from qwen4exp.chat.tools import Tool
from qwen4exp.errors import Qwen4ExpError

# With no bound, a model can go on with white space until its limit.
_SPACE = r" |\n[ \t]{0,40}"
# Otherwise llguidance tokenizes literal text itself, and takes "<|im_end|>" in it for that token.
_OPTIONS = '%llguidance {"no_forcing": true}'
_ANY = "(?s:.*)"
# The parser would take any of these for the end of a string value.
_VALUE_ENDS = r"\n<\/parameter>|<parameter=|<\/function>\s*<\/tool_call>"


@dataclass(frozen=True, kw_only=True)
class Constraint:
    """What an answer must be: JSON that fits `schema`, or else calls of `tools`."""

    schema: Schema | None = None
    tools: Sequence[Tool] = ()
    allows_text: bool = False
    """Whether any text may come before the calls, or in their place."""
    has_parallel_calls: bool = True
    start: str = ""
    """The text that the answer continues."""


def constraint_for(
    schema: Schema | None, offered: Mapping[str, Tool], choice: str, is_parallel: bool, start: str
) -> Constraint | None:
    """Return the answer's constraint, if any. `choice` is "auto", "none" or "required"."""
    allowed = [] if choice == "none" else [*offered.values()]
    if choice == "required":
        if not allowed:
            raise Qwen4ExpError("tool_choice asks for a call, but there are no tools. Add them.")
        return Constraint(tools=allowed, has_parallel_calls=is_parallel)
    if schema is not None:
        return Constraint(schema=schema, tools=allowed, has_parallel_calls=is_parallel, start=start)
    if any(tool.is_strict for tool in allowed):
        return Constraint(tools=allowed, allows_text=True, has_parallel_calls=is_parallel)
    return None


def grammar_of(
    constraint: Constraint,
    starts_in_thought: bool,
    added: Mapping[str, int],
    eos_ids: Collection[int],
    is_loose: bool = False,
) -> str:
    """Write a reply's grammar. `added` has the tags that are tokens of their own.

    With `is_loose`, the arguments of a tool that is not strict are held only to their types.
    """
    rules, answers = _GrammarRules(added, eos_ids, is_loose), []
    if constraint.schema is not None:
        answers.append(rules.json(constraint.schema))
    if constraint.tools:
        function = rules.add(" | ".join(map(rules.function, constraint.tools)))
        rest = f'"\\n" {function} {rules.tag(tools.END_OF_CALL)}'
        more = f' ("\\n" {rules.tag(tools.CALL)} {rest})*' if constraint.has_parallel_calls else ""
        first = rules.up_to if constraint.allows_text else rules.tag
        answers.append(f"{first(tools.CALL)} {rest}{more}")
    if constraint.allows_text:
        answers.append(rules.without(tools.CALL))
    thought = ""
    if starts_in_thought:
        thought = rules.up_to(END_OF_THINK) + (" " if constraint.allows_text else ' "\\n\\n" ')
    return "\n".join([_OPTIONS, f"start: {thought}({' | '.join(answers)})", *rules.lines])


class _GrammarRules:
    def __init__(self, added: Mapping[str, int], eos_ids: Collection[int], is_loose: bool) -> None:
        self._added, self._eos_ids, self._is_loose = added, eos_ids, is_loose
        self._names: dict[tuple[str, str], str] = {}
        self.lines: list[str] = []

    def add(self, body: str, kind: str = "rule", options: str = "") -> str:
        """Add a rule, and return its name. A terminal's `kind` is in capitals."""
        if (key := (body, options)) not in self._names:
            self._names[key] = f"{kind}_{len(self.lines)}"
            self.lines.append(f"{self._names[key]}{options}: {body}")
        return self._names[key]

    def tag(self, tag: str) -> str:
        return f"<[{self._added[tag]}]>" if tag in self._added else _literal(tag)

    def without(self, tag: str) -> str:
        """Return a rule for any text that does not contain the tag."""
        if tag in self._added:  # This form masks in microseconds, not milliseconds.
            return f"<[^{','.join(map(str, sorted({self._added[tag], *self._eos_ids})))}]>*"
        return self.add(f"/{_ANY}/ & ~/{_ANY}{_escaped(tag)}{_ANY}/", "TEXT")

    def up_to(self, tag: str) -> str:
        """Return a rule for any text that is followed by the tag."""
        if tag in self._added:
            return f"{self.without(tag)} {self.tag(tag)}"
        return self.add(f"/{_ANY}/ {_literal(tag)}", options="[lazy]")

    def json(self, schema: Schema, is_lenient: bool = False) -> str:
        options = {"whitespace_pattern": _SPACE, "lenient": is_lenient}
        if isinstance(own := schema.get("x-guidance"), dict):
            options |= own
        return self.add(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def function(self, tool: Tool) -> str:
        signatures = " | ".join(self._signature(tool, each) for each in tool.parameters.signatures)
        head, end = f"{tools.FUNCTION}{tool.name}>\n", f"{tools.END_OF_FUNCTION}\n"
        return self.add(f"{_literal(head)} ({signatures}) {_literal(end)}")

    def _signature(self, tool: Tool, signature: schemas.Signature) -> str:
        """Return a rule for one signature's parameters, in the schema's order."""
        parts = ['""']
        for name, allowed in signature.declared.items():
            if allowed.schema is not False:
                argument = self._argument(_literal(name), tool, allowed)
                parts.append(argument if name in signature.required else f"{argument}?")
        if signature.others.schema:
            taken = "".join(f" & ~{_literal(name)}" for name in signature.declared)
            name = self.add(rf"/[^<>\n]{{1,256}}/{taken}", "NAME")
            parts.append(f"{self._argument(name, tool, signature.others)}*")
        return " ".join(parts)

    def _argument(self, name: str, tool: Tool, allowed: schemas.ParameterSchema) -> str:
        (schema, branches), values = allowed, []
        types = frozenset[str]().union(*map(schemas.types_of, branches))
        strings = [branch for branch in branches if "string" in schemas.types_of(branch)]
        if texts := [text for branch in strings for text in _strings(branch, tool.is_strict)]:
            ends = f"~/{_ANY}({_VALUE_ENDS}){_ANY}/"
            ending = _literal(f"\n{tools.END_OF_PARAMETER}\n")
            values.append(self.add(f'(("\\n" ({" | ".join(texts)})) & {ends}) {ending}', "TEXT"))
        # Any text is a string, JSON included.
        if types - {"string"} and f"/{_ANY}/" not in texts:
            is_typed_only = self._is_loose and not tool.is_strict
            part = {} if is_typed_only else schemas.standalone(schema, tool.parameters.root)
            value = self.json(part | {"type": sorted(types - {"string"})}, not tool.is_strict)
            values.append(f'"\\n" {value} "\\n{tools.END_OF_PARAMETER}\\n"')
        return self.add(f'{_literal(tools.PARAMETER)} {name} ">" ({" | ".join(values)})')


def _strings(branch: Schema, is_strict: bool) -> list[str]:
    """Return terminals for the strings that a schema allows, with no quotes or escapes."""
    if (values := schemas.listed_values(branch)) is not None:
        return [_literal(value) for value in values if isinstance(value, str)]
    limits = []
    least, most = (schemas.bound(branch, key) for key in ("minLength", "maxLength"))
    if least or most is not None:
        limits.append(f"/(?s:.{{{int(least or 0)},{'' if most is None else int(most)}}})/")
    if is_strict and isinstance(pattern := branch.get("pattern"), str):
        # A pattern matches anywhere, unless it is anchored.
        inner = re.sub(r"(?<!\\)\$\Z", "", pattern.removeprefix("^"))
        before = "" if pattern.startswith("^") else _ANY
        after = _ANY if pattern.removeprefix("^") == inner else ""
        limits.append(_regex(f"{before}(?:{inner}){after}"))
    return [f"({' & '.join(limits)})" if limits else f"/{_ANY}/"]


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _escaped(tag: str) -> str:
    return tag.replace("/", r"\/")


def _regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/"
