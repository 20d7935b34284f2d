"""The tools that a chat offers, and the calls that a reply makes of them.

    <tool_call>
    <function=NAME>
    <parameter=KEY>
    VALUE
    </parameter>
    </function>
    </tool_call>

A string VALUE stands as it is and any other is JSON, so only the schema tells "7" from 7.
transformers' response parser does not serve here: it raises on a malformed call or drops its text,
and it does not type a value through `$ref` or `enum`.
"""

import json
import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from qwen4exp.chat.schemas import (
    ALL_TYPES,
    Parameters,
    Schema,
    fits,
    listed_values,
    type_of,
    types_of,
)
from qwen4exp.chat.text import StringScanner
from qwen4exp.errors import Qwen4ExpError

CALL, END_OF_CALL = "<tool_call>", "</tool_call>"
FUNCTION, END_OF_FUNCTION = "<function=", "</function>"
PARAMETER, END_OF_PARAMETER = "<parameter=", "</parameter>"

_NAME = re.compile(r'[^<>"\\\x00-\x1f]{1,256}')
_ENDING = re.compile(rf"{END_OF_FUNCTION}\s*{END_OF_CALL}")
_HEAD = re.compile(rf"\s*{FUNCTION}([^<>]+)>\s*")
_ARGUMENT = re.compile(rf"([^<>\n]+)>\n?(.*?)\n?{END_OF_PARAMETER}\s*", re.DOTALL)
# Some templates write earlier calls with Python's words, and models copy that.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Parameters
    is_strict: bool


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """The arguments, as the text of a JSON object."""
    id: str = field(default_factory=lambda: f"call_{uuid.uuid4().hex[:24]}", compare=False)


def tools_in(definitions: Sequence[Mapping[str, Any]]) -> dict[str, Tool]:
    """Parse OpenAI's tool definitions, and return the tools by name."""
    tools: dict[str, Tool] = {}
    for index, definition in enumerate(definitions):
        try:
            tool = _tool(definition)
            if tools.setdefault(tool.name, tool) is not tool:
                raise Qwen4ExpError(f"an earlier one is also named {tool.name!r}. Rename one.")
        except Qwen4ExpError as error:
            raise Qwen4ExpError(f"tool {index}: {error}") from None
    return tools


def _tool(definition: Mapping[str, Any]) -> Tool:
    function = definition.get("function")
    if definition.get("type", "function") != "function" or not isinstance(function, dict):
        raise Qwen4ExpError('it must be like {"type": "function", "function": {"name": ...}}.')
    name, schema = function.get("name"), function.get("parameters") or {}
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise Qwen4ExpError(
            f'its name must have 1 to 256 characters, none of them < > " or \\, not {name!r:.80}.'
        )
    if not isinstance(schema, dict):
        raise Qwen4ExpError(f"its parameters must be a JSON Schema, not {schema!r:.80}.")
    return Tool(name, Parameters(schema), function.get("strict") is True)


class ToolCallParser:
    """Takes the calls out of an answer, with the white space around them.

    A call is held back until its end, because only then is it known to be well formed. Anything
    else stays text, letter for letter.
    """

    def __init__(self, tools: Mapping[str, Tool], is_parallel: bool) -> None:
        self._tools, self._is_parallel = tools, is_parallel
        self._scanner, self._space = StringScanner(CALL), ""
        self._body: str | None = None
        """The text since the opening tag of a possible call."""
        self.count = 0

    @property
    def is_done(self) -> bool:
        return self.count > 0 and not self._is_parallel

    def split(self, new: str, is_last: bool) -> tuple[str, list[ToolCall]]:
        """Return the new text, and the calls that have just ended."""
        text, calls = "", []
        while not self.is_done:
            if self._body is None:
                before, opening, new = self._scanner.partition(new)
                text += self._spaced(before + (self._scanner.finish() if is_last else ""))
                if not opening:
                    break
                self._body = ""
            body = self._body = self._body + new
            has_end_tag = END_OF_CALL in body[-len(new) - len(END_OF_CALL) :]
            ending = _ENDING.search(body) if has_end_tag else None
            if ending and (call := self._call(body[: ending.start()])):
                calls.append(call)
                new, self._body, self._space = body[ending.end() :], None, ""
                self.count += 1
            elif ending or is_last or not FUNCTION.startswith(body[:99].lstrip()[: len(FUNCTION)]):
                # A call that is well formed may start inside this one.
                text += self._spaced(CALL)
                new, self._body = body, None
            else:
                break
        if is_last and not self.count:
            text += self._space
        return text, calls

    def _spaced(self, text: str) -> str:
        """Hold back trailing white space until more text comes, since a call may come first."""
        if not (solid := text.rstrip()):
            self._space += text
            return ""
        text, self._space = self._space + solid, text[len(solid) :]
        return text

    def _call(self, body: str) -> ToolCall | None:
        first, *parts = body.split(PARAMETER)
        if not (head := _HEAD.fullmatch(first)) or not (tool := self._tools.get(head[1])):
            return None
        arguments: dict[str, Any] = {}
        try:
            for part in parts:
                if not (found := _ARGUMENT.fullmatch(part)) or found[1] in arguments:
                    return None
                arguments[found[1]] = _typed(found[2], tool.parameters.branches_for(found[1]))
        except ValueError:
            return None
        return ToolCall(tool.name, json.dumps(arguments, ensure_ascii=False))


def _typed(text: str, branches: Sequence[Schema]) -> Any:
    """Parse an argument. If both a string and the text's JSON value fit, the JSON wins."""
    if any(text in (listed_values(branch) or ()) for branch in branches):
        return text
    types = frozenset[str]().union(*map(types_of, branches)) or ALL_TYPES
    try:
        value = json.loads(text if "string" in types else _PYTHON_WORDS.get(text.strip(), text))
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        value = text
    if isinstance(value, float) and value.is_integer() and "number" not in types:
        value = int(value)
    if "string" in types:
        is_json = not isinstance(value, str) and any(fits(value, branch) for branch in branches)
        return value if is_json else text
    if type_of(value) not in types:
        raise ValueError(f"{text!r:.80} has none of the types {sorted(types)}.")
    return value
