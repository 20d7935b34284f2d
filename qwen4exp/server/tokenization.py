"""Tokenize the prompt or the chat in a request body, and answer /tokenize and /detokenize."""

import functools
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from qwen4exp.chat.template import chat_prompt, merged_variables
from qwen4exp.chat.tools import Tool, tools_in
from qwen4exp.config import Config
from qwen4exp.engine.prompts import Prompt, checked_ids
from qwen4exp.errors import Qwen4ExpError
from qwen4exp.media.items import DecodedMedia
from qwen4exp.media.placeholders import prompt_with
from qwen4exp.server.defaults import Defaults
from qwen4exp.server.errors import as_bad_request
from qwen4exp.server.protocol import (
    ChatBody,
    DetokenizeRequest,
    RequestBody,
    TextBody,
    TokenizeChatRequest,
    TokenizeTextRequest,
)
from qwen4exp.tokenizer import Tokenizer, ids_of


class PromptTokenizer:
    """Turns a text or a chat into token ids, in the same way for /tokenize and for completions."""

    def __init__(
        self, tokenizer: Tokenizer, config: Config, defaults: Defaults, max_len: int
    ) -> None:
        self._tokenizer, self._config = tokenizer, config
        self._defaults, self._max_len = defaults, max_len

    def tokenize(
        self, body: TokenizeTextRequest | TokenizeChatRequest, media: Sequence[DecodedMedia]
    ) -> dict[str, Any]:
        if isinstance(body, ChatBody):
            checked_tools(body)
        with as_bad_request(prompt_param(body)):
            ids = self.prompt(body, getattr(body, "prompt", None), media, None)[0].token_ids
        strings = [*map(self._tokenizer.name_of, ids)] if body.return_token_strs else None
        longest = self._max_len
        return {"count": len(ids), "max_model_len": longest, "tokens": ids, "token_strs": strings}

    def detokenize(self, body: DetokenizeRequest) -> dict[str, Any]:
        with as_bad_request("tokens"):
            ids = checked_ids("tokens", body.tokens, self._config)
            if (text := self._tokenizer.decode(ids, skips_special=False)) is None:
                raise Qwen4ExpError("the model has no tokenizer. Add its tokenizer.json.")
        return {"prompt": text}

    def prompt(
        self, body: Any, prompt: Any, media: Sequence[DecodedMedia], enough: int | None
    ) -> tuple[Prompt, bool]:
        """Return a prompt, and whether a reply would start inside a think block."""
        thinks = False
        if isinstance(body, ChatBody):
            adds = body.add_generation_prompt
            prompt, thinks = chat_prompt(
                [_plain(message) for message in body.messages],
                self._tokenizer,
                merged_variables(self._defaults.template_variables, body.template_variables),
                tools=body.tools,
                media=media,
                add_generation_prompt=not body.continue_final_message if adds is None else adds,
                continue_final_message=body.continue_final_message,
                enough=enough,
            )
        elif isinstance(body, TextBody) and isinstance(prompt, str):
            encode = functools.partial(self._tokenizer.encode, adds_special=body.add_special_tokens)
            prompt = ids_of(prompt, encode, enough)
        elif not isinstance(prompt, list):
            raise Qwen4ExpError(f"the prompt must be a text or a list of ids, not {prompt!r:.80}.")
        ids = checked_ids("the prompt", prompt, self._config)
        return prompt_with(ids, media, self._tokenizer), thinks


def prompt_param(body: RequestBody) -> str:
    return "messages" if isinstance(body, ChatBody) else "prompt"


def checked_tools(chat: ChatBody) -> dict[str, Tool]:
    with as_bad_request("tools"):
        return tools_in(chat.tools)


def _plain(value: Any) -> Any:
    """Convert pydantic models to dicts. `model_dump` refuses some text and some depths."""
    if isinstance(value, BaseModel):
        return {name: _plain(item) for name, item in value}
    return [*map(_plain, value)] if isinstance(value, list) else value
