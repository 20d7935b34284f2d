"""The way in: from what an HTTP call asks to the engine's requests.

A long text or a new schema takes a while, so none of this is for the event loop.
"""

import functools
import itertools
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic import BaseModel

from qwen4exp.chat.grammar import Constraint, constraint_for
from qwen4exp.chat.matchers import Matchers
from qwen4exp.chat.reply import Reading
from qwen4exp.chat.template import chat_prompt, merged_variables
from qwen4exp.chat.text import Detokenizer
from qwen4exp.chat.tools import CALL, Tool, tools_in
from qwen4exp.engine.core import Engine
from qwen4exp.engine.prompts import Prompt, checked_ids
from qwen4exp.engine.requests import MOST_BIAS, RANGES, Request, Sampling, checked_biases
from qwen4exp.engine.startup import Language
from qwen4exp.errors import Qwen4ExpError
from qwen4exp.server.defaults import Defaults
from qwen4exp.server.errors import ApiError, blaming
from qwen4exp.server.protocol import (
    Ask,
    Body,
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
    constraint: Constraint | None


class Preparer:
    def __init__(self, engine: Engine, language: Language, defaults: Defaults) -> None:
        language = replace(language, eos_ids=language.eos_ids | defaults.eos_ids)
        self._engine, self._language, self._defaults = engine, language, defaults
        self.tokenizer, self._config = language.tokenizer, engine.model.config
        self._matchers = Matchers(self.tokenizer, self._config.vocab_size, language.eos_ids)
        # The rest of a text can change only the last few tokens of its start.
        self._far_too_many = engine.max_len + 1024

    def jobs(self, ask: Ask) -> list[Job]:
        """`n` for each prompt. If they have a constraint, pass them to `constrain` next."""
        constraint, reading = self._answer_for(ask)
        settings, jobs = self._settings(ask, constraint is not None), []
        param = _prompt_param(ask)
        limit = ask.token_limit and self._defaults.capped(ask.token_limit)
        for index, prompt in enumerate(prompts := ask.prompts):
            which = f"prompt {index}: " * (len(prompts) > 1)
            with blaming(param, which):
                ids, thinks = self._ids(ask, prompt, self._far_too_many)
            if fault := self._too_long(len(ids), limit):
                raise ApiError(400, which + fault, param, "context_length_exceeded")
            with blaming("min_tokens"):
                sampling = self._sampling(ask, len(ids), settings)
            own = replace(
                reading,
                starts_in_thought=thinks,
                stop_ids=sampling.stop_ids,
                min_tokens=sampling.min_tokens,
            )
            echo = self._echo(ask, prompt, ids)
            for copy in range(ask.n):
                seed = None if ask.seed is None else (ask.seed + copy) % 2**64
                with blaming(param, which):
                    request = self._engine.request(Prompt(ids), replace(sampling, seed=seed))
                jobs.append(Job(request, own, echo, constraint))
        return jobs

    def constrain(self, jobs: list[Job]) -> None:
        """This takes up to seconds for a new schema."""
        for request, reading, _, constraint in jobs:
            assert constraint is not None
            with blaming("tools" if constraint.schema is None else "response_format"):
                request.matcher = self._matchers.matcher(constraint, reading.starts_in_thought)

    def tokenize(self, body: TextToTokenize | ChatToTokenize) -> dict[str, Any]:
        if isinstance(body, Chat):
            _tools(body)
        with blaming(_prompt_param(body)):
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
                merged_variables(self._defaults.template_variables, body.template_variables),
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

    def _answer_for(self, ask: Ask) -> tuple[Constraint | None, Reading]:
        """What the answers are held to, and how they are read."""
        tools, choice, is_parallel, start = dict[str, Tool](), "none", True, ""
        if isinstance(ask, ChatAsk):
            tools, is_parallel = _tools(ask), ask.parallel_tool_calls
            start = ask.messages[-1].content if ask.continue_final_message else ""
            if isinstance(ask.tool_choice, str):
                choice = ask.tool_choice
            elif (name := ask.tool_choice.function.name) in tools:
                tools, choice, is_parallel = {name: tools[name]}, "required", False
            else:
                fault = f"tool_choice names {name!r:.80}, which is not in tools."
                raise ApiError(400, fault, "tool_choice", "invalid_value")
        reading = Reading(
            stops=self._defaults.stops if ask.stop is None else ask.stop,
            includes_stop=ask.include_stop_str_in_output,
            skips_special=ask.skip_special_tokens,
            tools={} if choice == "none" else tools,
            has_parallel_calls=is_parallel,
        )
        with blaming("tool_choice"):
            schema = ask.response_format.definition
            return constraint_for(schema, tools, choice, is_parallel, start), reading

    def _settings(self, ask: Ask, has_grammar: bool) -> dict[str, Any]:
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
            "stop_ids": stop_ids | self._matchers.eos_ids if has_grammar else stop_ids,
            "has_grammar": has_grammar,
            "logprobs": ask.listed_logprobs or 0,
            "prompt_logprobs": max((count for count in scored if count is not None), default=None),
        }

    def _sampling(self, ask: Ask, prompt: int, settings: dict[str, Any]) -> Sampling:
        defaults = self._defaults
        if (most := ask.token_limit) is None:
            most = defaults.max_tokens(prompt, isinstance(ask, Chat), self._engine)
        if (least := ask.min_tokens) is None:
            least = min(defaults.min_tokens(prompt), most)
        return Sampling(
            max_tokens=defaults.capped(most), min_tokens=defaults.capped(least), **settings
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
        limit = f"the maximum context length is {most:,} tokens, the completion's included"
        if prompt < most:
            asked = f"the prompt has {prompt:,} tokens and max_tokens is {new!r:.20}"
            return f"{asked}, but {limit}. Lower max_tokens to {most - prompt}."
        count = f"{prompt:,} tokens" + " or more" * (prompt >= self._far_too_many)
        return f"the prompt is too long: it has {count}, but {limit}. Shorten it."


def _prompt_param(body: Body) -> str:
    return "messages" if isinstance(body, Chat) else "prompt"


def _tools(chat: Chat) -> dict[str, Tool]:
    with blaming("tools"):
        return tools_in(chat.tools)


def _plain(value: Any) -> Any:
    """Without pydantic's classes. Its own `model_dump` refuses some text and some depths."""
    if isinstance(value, BaseModel):
        return {name: _plain(item) for name, item in value}
    return [*map(_plain, value)] if isinstance(value, list) else value
