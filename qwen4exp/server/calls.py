"""The way in: from what an HTTP call asks to the engine's requests."""

from typing import Any

from qwen4exp.engine.loop import Engine
from qwen4exp.engine.prompts import Prompt, checked_ids
from qwen4exp.engine.requests import Request, Sampling
from qwen4exp.errors import Qwen4ExpError
from qwen4exp.language import Language
from qwen4exp.server.protocol import ApiError, Ask, ChatAsk
from qwen4exp.tokenizer import ids_of

_COMPLETION_TOKENS = 16
"""OpenAI's default."""
_LEAST_CHAT_TOKENS = 1024


def chat_tokens(engine: Engine) -> int:
    """A chat's default: its share of the pool. It holds pages for them all from its start."""
    pool = engine.pool
    share = pool.pages // pool.slots * pool.layout.page_tokens
    return min(engine.max_len, max(share, _LEAST_CHAT_TOKENS))


def requests_for(ask: Ask, language: Language, engine: Engine) -> list[Request]:
    """`n` for each prompt. A long text takes a while, so this is not for the event loop."""
    config = engine.model.config
    try:
        stop_ids = language.stop_ids(ask.stop_token_ids, ask.ignore_eos, config)
    except Qwen4ExpError as error:
        raise ApiError(400, str(error), "stop_token_ids", "invalid_value") from None
    chosen = ask.model_dump(include={"temperature", "top_k", "top_p"}, exclude_none=True)
    settings = {"temperature": 1, "top_k": 0, **language.sampling_defaults, **chosen}
    settings["top_k"] = max(0, settings["top_k"])
    settings["stop_ids"] = stop_ids
    settings["logprobs"] = ask.listed_logprobs or 0
    is_chat, requests = isinstance(ask, ChatAsk), []
    param, most = ("messages", chat_tokens(engine)) if is_chat else ("prompt", _COMPLETION_TOKENS)
    for index, prompt in enumerate(prompts := ask.prompts):
        which = f"prompt {index}: " * (len(prompts) > 1)
        try:
            ids = checked_ids("the prompt", _ids(ask, prompt, language, engine), config)
            if len(ids) + (ask.token_limit or 1) > engine.max_len:
                fault = _too_long(len(ids), ask.token_limit, engine.max_len)
                raise ApiError(400, which + fault, param, "context_length_exceeded")
            for copy in range(ask.n):
                seed = None if ask.seed is None else (ask.seed + copy) % 2**64
                sampling = Sampling(max_tokens=ask.token_limit or most, seed=seed, **settings)
                requests.append(engine.request(Prompt(ids), sampling))
        except Qwen4ExpError as error:
            raise ApiError(400, f"{which}{error}", param, "invalid_value") from None
    return requests


def _ids(ask: Ask, prompt: Any, language: Language, engine: Engine) -> list[Any]:
    tokenizer, is_chat = language.tokenizer, isinstance(ask, ChatAsk)
    if isinstance(ask, ChatAsk):
        prompt = tokenizer.chat_text(prompt, ask.chat_template_kwargs)
    if isinstance(prompt, str):
        return ids_of(prompt, tokenizer, _far_too_many(engine.max_len), is_chat)
    if not isinstance(prompt, list):
        raise Qwen4ExpError(f"the prompt must be a text or a list of ids, not {prompt!r:.80}.")
    return prompt


def _far_too_many(most: int) -> int:
    """The rest of a text can change only the last few tokens of its start."""
    return most + 1024


def _too_long(prompt: int, new: int | None, most: int) -> str:
    asked, fix = " or more" * (prompt >= _far_too_many(most)), "Shorten it."
    if new and prompt < most:
        asked, fix = f" and max_tokens is {new!r:.20}", f"Lower max_tokens to {most - prompt}."
    return (
        f"the prompt is too long: it has {prompt:,} tokens{asked}, but the maximum context length "
        f"is {most:,} tokens, the completion's included. {fix}"
    )
