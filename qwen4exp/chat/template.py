"""Render OpenAI's messages as a prompt, through the checkpoint's chat template."""

import functools
import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from qwen4exp.chat.content import for_template
from qwen4exp.chat.reasoning import THINK, ends_in_thought
from qwen4exp.errors import Qwen4ExpError
from qwen4exp.media.items import DecodedMedia
from qwen4exp.media.placeholders import expand_markers
from qwen4exp.tokenizer import Tokenizer, ids_of

Message = Mapping[str, Any]
"""Its content, if it has any, comes from `content_of`."""


def chat_prompt(
    messages: Sequence[Message],
    tokenizer: Tokenizer,
    variables: Mapping[str, Any],
    *,
    tools: Sequence[Mapping[str, Any]] = (),
    media: Sequence[DecodedMedia] = (),
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    enough: int | None = None,
) -> tuple[list[int], bool]:
    """Return the ids, and whether they end inside a think block. See `ids_of` for `enough`.

    `media` are the messages' own. The ids have one pad token for each image or pair of frames.

    A control token that a message spells out must stay text, or it could forge a turn. So a random
    word is put inside it while the template runs, and taken out once the real ones have been found.
    """
    nonce = secrets.token_hex(8)
    tags = {THINK, *(each for each in tokenizer.added if re.fullmatch("<.*>", each))}
    escape = _escaper(tags | tokenizer.special, nonce)
    escape_special = _escaper(tokenizer.special, nonce)
    turns = _merged([_turn(index, message) for index, message in enumerate(messages)])
    # A system prompt may show the model its own tags, and a reply may hold a malformed call.
    turns = [
        escape(turn) | {"content": escape_special(turn["content"])}
        if turn["role"] in ("system", "assistant")
        else escape(turn)
        for turn in turns
    ]
    text = tokenizer.chat_text(
        turns,
        escape(dict(variables)),
        tools=escape([*tools]) or None,
        add_generation_prompt=add_generation_prompt,
        continue_final_message=continue_final_message,
    )
    if any(tool["function"]["name"] not in text for tool in tools):
        raise Qwen4ExpError("the chat template does not list tools. Leave them out.")
    if media:
        text = expand_markers(text, media, "the chat template's text")
    encode = functools.partial(tokenizer.encode_chat, nonce=nonce)
    return ids_of(text, encode, enough), ends_in_thought(text, tokenizer)


def merged_variables(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Merge template variables. `reasoning_effort` implies `enable_thinking`, unless it is set."""
    merged: dict[str, Any] = {}
    for variables in (defaults, given):
        if (effort := variables.get("reasoning_effort")) is not None:
            merged["enable_thinking"] = effort != "none"
        merged |= variables
    if merged.get("reasoning_effort") == "none":  # It is OpenAI's word, and not the template's.
        del merged["reasoning_effort"]
    return merged


def _turn(index: int, message: Message) -> dict[str, Any]:
    turn = {name: value for name, value in message.items() if value is not None}
    turn["content"] = for_template(turn.get("content", ""))
    if turn["role"] == "developer":
        turn["role"] = "system"
    if turn["role"] == "user" and turn.get("images"):  # Ollama's form.
        raise Qwen4ExpError(
            f"message {index} has a field `images`. Make them parts of its content."
        )
    if turn["role"] == "system" and not isinstance(turn["content"], str):
        raise Qwen4ExpError(
            f"message {index} is a system message, which cannot have images or videos. Put them in "
            "a user's message."
        )
    if thought := turn.pop("reasoning", None):
        turn["reasoning_content"] = turn.get("reasoning_content") or thought
    if calls := turn.pop("tool_calls", None):
        turn["tool_calls"] = [_call(index, call) for call in calls]
    return turn


def _call(index: int, call: Mapping[str, Any]) -> dict[str, Any]:
    """Parse a call's arguments, since the template iterates over them as a mapping."""
    arguments = given = call["function"].get("arguments") or {}
    if isinstance(given, str):
        try:
            arguments = json.loads(given)
        except ValueError:
            arguments = None
    if not isinstance(arguments, dict):
        raise Qwen4ExpError(
            f"in message {index}, a call's arguments must be a JSON object, not {given!r:.80}."
        )
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _merged(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Merge the system messages, since the template takes only one, and only as the first."""
    if not (system := [turn for turn in turns if turn["role"] == "system"]):
        return turns
    content = "\n\n".join(turn["content"] for turn in system if turn["content"])
    return [system[0] | {"content": content}, *(each for each in turns if each["role"] != "system")]


def _escaper(tokens: frozenset[str] | set[str], nonce: str) -> Callable[[Any], Any]:
    """Return a function that puts the nonce inside these tokens, in JSON's strings and keys."""
    starts = (f"{re.escape(each[0])}(?={re.escape(each[1:])})" for each in sorted(tokens))
    pattern = re.compile("|".join(starts) or "(?!)")

    def escape(value: Any) -> Any:
        if isinstance(value, dict):
            return {escape(key): escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [*map(escape, value)]
        return pattern.sub(rf"\g<0>{nonce}", value) if isinstance(value, str) else value

    return escape
