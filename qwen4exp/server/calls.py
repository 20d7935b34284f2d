"""The way in: from what an HTTP call asks to the engine's requests.

A long text or a new schema takes a while, so none of this is for the event loop.
"""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

from pydantic import BaseModel

from qwen4exp.chat.grammar import Format
from qwen4exp.chat.matchers import Matchers
from qwen4exp.chat.reply import Reading
from qwen4exp.chat.template import chat_prompt
from qwen4exp.chat.text import Detokenizer
from qwen4exp.chat.tools import CALL, Tool, tools_in
from qwen4exp.engine.loop import Engine
from qwen4exp.engine.prompts import Prompt, checked_ids
from qwen4exp.engine.requests import MOST_BIAS, RANGES, Request, Sampling, checked_biases
from qwen4exp.errors import Qwen4ExpError
from qwen4exp.language import Language
from qwen4exp.server.defaults import Defaults
from qwen4exp.server.errors import ApiError, blaming
from qwen4exp.server.protocol import (
    Ask,
    Chat,
    ChatAsk,
    ChatToTokenize,
    CompletionAsk,
    Text,
    TextToTokenize,
    Tokens,
)
from qwen4exp.tokenizer import ids_of


class Echo(NamedTuple):
    """A prompt as its completions repeat it."""

    text: str
    offsets: list[int]
    """Where each token's text starts. They are there only for log-probabilities."""


class Job(NamedTuple):
    """One completion that a call asks for."""

    request: Request
    reading: Reading
    echo: Echo | None


class Preparer:
    def __init__(self, engine: Engine, language: Language, defaults: Defaults) -> None:
        self._engine, self._language, self._defaults = engine, language, defaults
        self.tokenizer, self._config = language.tokenizer, engine.model.config
        self._matchers = Matchers(self.tokenizer, self._config.vocab_size, language.eos_ids)
        # The rest of a text can change only the last few tokens of its start.
        self._far_too_many = engine.max_len + 1024

    def jobs(self, ask: Ask) -> list[Job]:
        """`n` for each prompt."""
        tools = self._tools(ask)
        form = _format(ask, tools)
        settings, jobs = self._settings(ask), []
        reading = self._reading(ask, tools, settings["stop_ids"])
        param = "messages" if isinstance(ask, ChatAsk) else "prompt"
        for index, prompt in enumerate(prompts := ask.prompts):
            which = f"prompt {index}: " * (len(prompts) > 1)
            with blaming(param, which):
                ids, thinks = self._ids(ask, prompt, self._far_too_many)
            if fault := self._too_long(len(ids), ask.token_limit):
                raise ApiError(400, which + fault, param, "context_length_exceeded")
            with blaming("min_tokens"):
                sampling = self._sampling(ask, len(ids), settings)
            own = dataclasses.replace(
                reading, starts_in_thought=thinks, min_tokens=sampling.min_tokens
            )
            echo = self._echo(ask, prompt, ids)
            for copy in range(ask.n):
                seed = None if ask.seed is None else (ask.seed + copy) % 2**64
                with blaming(param, which):
                    request = self._engine.request(
                        Prompt(ids), dataclasses.replace(sampling, seed=seed)
                    )
                jobs.append(Job(request, own, echo))
        if form is not None:
            with blaming("tools" if form.schema is None else "response_format"):
                for request, own, _ in jobs:
                    request.matcher = self._matchers.matcher(form, own.starts_in_thought)
        return jobs

    def tokenize(self, body: TextToTokenize | ChatToTokenize) -> dict[str, Any]:
        if isinstance(body, Chat):
            self._tools(body)
        with blaming("messages" if isinstance(body, Chat) else "prompt"):
            ids, _ = self._ids(body, getattr(body, "prompt", None), None)
        strings = [*map(self.tokenizer.name_of, ids)] if body.return_token_strs else None
        longest = self._engine.max_len
        return {"count": len(ids), "max_model_len": longest, "tokens": ids, "token_strs": strings}

    def detokenize(self, body: Tokens) -> dict[str, Any]:
        with blaming("tokens"):
            ids = checked_ids("tokens", body.tokens, self._config)
            if (text := self.tokenizer.decode(ids, skips_special=False)) is None:
                raise Qwen4ExpError("the model has no tokenizer. Add its tokenizer.json.")
        return {"prompt": text}

    def _ids(self, body: Any, prompt: Any, enough: int | None) -> tuple[list[int], bool]:
        """Also returns whether a reply would start inside a think block."""
        thinks = False
        if isinstance(body, Chat):
            adds = body.add_generation_prompt
            prompt, thinks = chat_prompt(
                [_plain(message) for message in body.messages],
                self.tokenizer,
                {**self._defaults.template_variables, **body.template_variables},
                tools=body.tools,
                add_generation_prompt=not body.continue_final_message if adds is None else adds,
                continue_final_message=body.continue_final_message,
                enough=enough,
            )
        elif isinstance(body, Text) and isinstance(prompt, str):
            encode = functools.partial(self.tokenizer.encode, adds_special=body.add_special_tokens)
            prompt = ids_of(prompt, encode, enough)
        elif not isinstance(prompt, list):
            raise Qwen4ExpError(f"the prompt must be a text or a list of ids, not {prompt!r:.80}.")
        return checked_ids("the prompt", prompt, self._config), thinks

    def _tools(self, body: Any) -> dict[str, Tool]:
        with blaming("tools"):
            return tools_in(body.tools) if isinstance(body, Chat) else {}

    def _settings(self, ask: Ask) -> dict[str, Any]:
        """Those of `Sampling` that do not depend on the prompt."""
        chosen = ask.model_dump(include={"top_k", *RANGES}, exclude_none=True)
        settings = {"temperature": 1, "top_k": 0, **self._defaults.sampling, **chosen}
        with blaming("stop_token_ids"):
            stop_ids = self._language.stop_ids(ask.stop_token_ids, ask.ignore_eos, self._config)
        with blaming("logit_bias"):
            biases = checked_biases({int(k): v for k, v in ask.logit_bias.items()}, self._config)
        # The prompt still lists the tools, so that it starts like the chat's other prompts.
        if isinstance(ask, ChatAsk) and ask.tools and ask.tool_choice == "none":
            added = self.tokenizer.added
            biases |= {added[CALL]: -MOST_BIAS} if CALL in added else {}
        scored = [ask.prompt_logprobs]
        if isinstance(ask, CompletionAsk) and ask.echo:
            scored.append(ask.logprobs)
        return settings | {
            "top_k": max(0, settings["top_k"]),
            "logit_bias": biases,
            "stop_ids": stop_ids | self._matchers.eos_ids if ask.has_grammar else stop_ids,
            "has_grammar": ask.has_grammar,
            "logprobs": ask.listed_logprobs or 0,
            "prompt_logprobs": max((count for count in scored if count is not None), default=None),
        }

    def _sampling(self, ask: Ask, prompt: int, settings: dict[str, Any]) -> Sampling:
        defaults, least = self._defaults, ask.min_tokens
        most = defaults.max_tokens(ask.token_limit, prompt, isinstance(ask, Chat), self._engine)
        least = min(defaults.min_tokens(prompt), most) if least is None else least
        return Sampling(max_tokens=most, min_tokens=least, **settings)

    def _reading(self, ask: Ask, tools: dict[str, Tool], stop_ids: frozenset[int]) -> Reading:
        may_call = isinstance(ask, ChatAsk) and ask.tool_choice != "none"
        return Reading(
            stops=self._defaults.stops if ask.stop is None else ask.stop,
            stop_ids=stop_ids,
            includes_stop=ask.include_stop_str_in_output,
            skips_special=ask.skip_special_tokens,
            tools=tools if may_call else {},
            has_parallel_calls=not isinstance(ask, ChatAsk) or ask.parallel_tool_calls,
        )

    def _echo(self, ask: Ask, prompt: Any, ids: list[int]) -> Echo | None:
        if not isinstance(ask, CompletionAsk) or not ask.echo:
            return None
        text = prompt if isinstance(prompt, str) else self.tokenizer.decode(ids, False) or ""
        pieces = map(Detokenizer(self.tokenizer, skips_special=False).add, ids[:-1])
        starts = itertools.accumulate(map(len, pieces), initial=0)
        return Echo(text, [] if ask.logprobs is None else [min(at, len(text)) for at in starts])

    def _too_long(self, prompt: int, new: int | None) -> str | None:
        if prompt + (1 if new is None else new) <= (most := self._engine.max_len):
            return None
        asked, fix = " or more" * (prompt >= self._far_too_many), "Shorten it."
        if new and prompt < most:
            asked, fix = f" and max_tokens is {new!r:.20}", f"Lower max_tokens to {most - prompt}."
        return (
            f"the prompt is too long: it has {prompt:,} tokens{asked}, but the maximum context "
            f"length is {most:,} tokens, the completion's included. {fix}"
        )


def _plain(value: Any) -> Any:
    """Without pydantic's classes. Its own `model_dump` refuses some text and some depths."""
    if isinstance(value, BaseModel):
        return {name: _plain(item) for name, item in value}
    return [*map(_plain, value)] if isinstance(value, list) else value


def _format(ask: Ask, tools: dict[str, Tool]) -> Format | None:
    """What the answer is held to, if anything."""
    schema = ask.response_format.definition
    if not isinstance(ask, ChatAsk) or not ask.constrains_calls:
        return None if schema is None else Format(schema=schema)
    choice, is_parallel = ask.tool_choice, ask.parallel_tool_calls
    with blaming("tool_choice"):
        if not tools:
            raise Qwen4ExpError("tool_choice asks for a call, but there are no tools. Add them.")
        if not isinstance(choice, str):
            if (name := choice.function.name) not in tools:
                raise Qwen4ExpError(f"tool_choice names {name!r:.80}, which is not in tools.")
            return Format(tools=[tools[name]], has_parallel_calls=False)
    is_free = choice == "auto"
    return Format(
        schema=schema if is_free else None,
        tools=[*tools.values()],
        allows_text=is_free and schema is None,
        has_parallel_calls=is_parallel,
    )
