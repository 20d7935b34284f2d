"""A tokenizer with the real one's tags, tools, and whole replies read token by token."""

import functools
from pathlib import Path

import tokenizers

from qwen4exp.chat.reply import ReplyOptions, ReplyParser, ReplyParts
from qwen4exp.chat.tools import tools_in
from qwen4exp.tokenizer import PretrainedTokenizer
from tests.qwen4exp.server.support import byte_level_tokenizer

TAGS = [f"<{end}{name}>" for name in ("think", "tool_call", "tool_response") for end in ("", "/")]
KINDS = ["added", "special", "spelt"]
"""How a tokenizer may have the tags. The real one has the first kind."""


def thinking_tokenizer(kind="added"):
    made = byte_level_tokenizer()
    made.chat_template = Path(__file__).with_name("template.jinja").read_text()
    if kind != "spelt":
        is_special = kind == "special"
        tags = [tokenizers.AddedToken(tag, normalized=False, special=is_special) for tag in TAGS]
        made.add_tokens(tags, special_tokens=is_special)
    return made


@functools.cache
def tokenizer_with(kind="added"):
    return PretrainedTokenizer(thinking_tokenizer(kind))


def tool(name, properties, strict=False, **more):
    parameters = {"type": "object", "properties": properties, **more}
    return {
        "type": "function",
        "function": {"name": name, "parameters": parameters, "strict": strict},
    }


def call_text(name, **values):
    parameters = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def read(reply_ids, kind="added", tools=(), **reading):
    """A text is encoded first."""
    tokenizer, whole = tokenizer_with(kind), ReplyParts()
    reply = ReplyParser(tokenizer, ReplyOptions(tools=tools_in(tools), **reading))
    for token in tokenizer.encode(reply_ids) if isinstance(reply_ids, str) else reply_ids:
        if not reply.has_stopped:
            whole.extend(reply.add(token))
    whole.extend(reply.finish())
    return whole
