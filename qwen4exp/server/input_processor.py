"""Turn the body of an HTTP call into the engine's requests.

A long text or a new schema takes a while, so none of this may run in the event loop.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from qwen4exp.chat.content import text_of
from qwen4exp.chat.grammar import Constraint, constraint_for
from qwen4exp.chat.matchers import GrammarCompiler
from qwen4exp.chat.reply import ReplyOptions
from qwen4exp.chat.text import Detokenizer
from qwen4exp.chat.tools import CALL, Tool
from qwen4exp.engine.core import EngineCore
from qwen4exp.engine.requests import (
    MOST_BIAS,
    RANGES,
    EngineRequest,
    SamplingParams,
    TokenLogprob,
    checked_biases,
)
from qwen4exp.engine.startup import TokenizerInfo
from qwen4exp.media.items import DecodedMedia
from qwen4exp.server.defaults import Defaults
from qwen4exp.server.errors import ApiError, as_bad_request
from qwen4exp.server.protocol import (
    ChatBody,
    ChatCompletionRequest,
    CompletionRequest,
    GenerationRequest,
)
from qwen4exp.server.tokenization import PromptTokenizer, checked_tools, prompt_param


class Echo(NamedTuple):
    """A prompt as its completions repeat it."""

    text: str
    offsets: list[int]
    """Where each token's text starts. This is empty unless log-probabilities are wanted."""


class CompletionJob(NamedTuple):
    """One completion that a call asks for."""

    request: EngineRequest
    reply_options: ReplyOptions
    echo: Echo | None
    constraint: Constraint | None


class InputProcessor:
    def __init__(
        self, engine: EngineCore, tokenizer_info: TokenizerInfo, defaults: Defaults
    ) -> None:
        tokenizer_info = replace(tokenizer_info, eos_ids=tokenizer_info.eos_ids | defaults.eos_ids)
        self._engine, self._tokenizer_info, self._defaults = engine, tokenizer_info, defaults
        self.tokenizer, self._config = tokenizer_info.tokenizer, engine.model.config
        self.prompts = PromptTokenizer(self.tokenizer, self._config, defaults, engine.max_len)
        self._grammars = GrammarCompiler(
            self.tokenizer, self._config.vocab_size, tokenizer_info.eos_ids
        )
        # The rest of a text can change only the last few tokens of its start.
        self._far_too_many = engine.max_len + 1024

    def jobs(
        self, body: GenerationRequest, media: Sequence[DecodedMedia] = ()
    ) -> list[CompletionJob]:
        """Return `n` jobs for each prompt. If they have a constraint, call `constrain` next."""
        constraint, reply_options = self._answer_for(body)
        settings, jobs = self._settings(body, constraint is not None), []
        param = prompt_param(body)
        limit = body.token_limit and self._defaults.capped(body.token_limit)
        for index, prompt in enumerate(prompts := body.prompts):
            which = f"prompt {index}: " * (len(prompts) > 1)
            with as_bad_request(param, which):
                tokenized, thinks = self.prompts.prompt(body, prompt, media, self._far_too_many)
            ids = tokenized.token_ids
            if fault := self._too_long(len(ids), limit):
                raise ApiError(400, which + fault, param, "context_length_exceeded")
            with as_bad_request("min_tokens"):
                sampling = self._sampling(body, len(ids), settings)
            own = replace(
                reply_options,
                starts_in_thought=thinks,
                stop_ids=sampling.stop_ids,
                min_tokens=sampling.min_tokens,
            )
            echo, scored = self._echo(body, prompt, ids), list[TokenLogprob]()
            salted = replace(tokenized, cache_salt=body.cache_salt)
            for copy in range(body.n):
                seed = None if body.seed is None else (body.seed + copy) % 2**64
                with as_bad_request(param, which):
                    request = self._engine.request(salted, replace(sampling, seed=seed))
                request.scored = scored
                jobs.append(CompletionJob(request, own, echo, constraint))
        return jobs

    def constrain(self, jobs: list[CompletionJob]) -> None:
        """Give each request its grammar matcher. A new schema can take seconds."""
        for request, reply_options, _, constraint in jobs:
            assert constraint is not None
            with as_bad_request("tools" if constraint.schema is None else "response_format"):
                request.matcher = self._grammars.matcher(
                    constraint, reply_options.starts_in_thought
                )

    def _answer_for(self, body: GenerationRequest) -> tuple[Constraint | None, ReplyOptions]:
        """Return the replies' constraint, if any, and the options for parsing them."""
        tools, choice, is_parallel, start = dict[str, Tool](), "none", True, ""
        if isinstance(body, ChatCompletionRequest):
            tools, is_parallel = checked_tools(body), body.parallel_tool_calls
            start = text_of(body.messages[-1].content) if body.continue_final_message else ""
            if isinstance(body.tool_choice, str):
                choice = body.tool_choice
            elif (name := body.tool_choice.function.name) in tools:
                tools, choice, is_parallel = {name: tools[name]}, "required", False
            else:
                fault = f"tool_choice names {name!r:.80}, which is not in tools."
                raise ApiError(400, fault, "tool_choice", "invalid_value")
        reply_options = ReplyOptions(
            stops=self._defaults.stops if body.stop is None else body.stop,
            includes_stop=body.include_stop_str_in_output,
            skips_special=body.skip_special_tokens,
            tools={} if choice == "none" else tools,
            has_parallel_calls=is_parallel,
        )
        with as_bad_request("tool_choice"):
            schema = body.response_format.definition
            return constraint_for(schema, tools, choice, is_parallel, start), reply_options

    def _settings(self, body: GenerationRequest, has_grammar: bool) -> dict[str, Any]:
        """Return the fields of `SamplingParams` that do not depend on the prompt."""
        chosen = body.model_dump(include={"top_k", *RANGES}, exclude_none=True)
        settings = {"temperature": 1, "top_k": 0, **self._defaults.sampling, **chosen}
        with as_bad_request("stop_token_ids"):
            stop_ids = self._tokenizer_info.stop_ids(
                body.stop_token_ids, body.ignore_eos, self._config
            )
        with as_bad_request("logit_bias"):
            biases = checked_biases({int(k): v for k, v in body.logit_bias.items()}, self._config)
        # The prompt still lists the tools, so that it starts like the chat's other prompts.
        if isinstance(body, ChatCompletionRequest) and body.tools and body.tool_choice == "none":
            added = self.tokenizer.added
            biases |= {added[CALL]: -MOST_BIAS} if CALL in added else {}
        scored = [body.prompt_logprobs]
        if isinstance(body, CompletionRequest) and body.echo:
            scored.append(body.logprobs)
        return settings | {
            "top_k": max(0, settings["top_k"]),
            "logit_bias": biases,
            "stop_ids": stop_ids | self._grammars.eos_ids if has_grammar else stop_ids,
            "has_grammar": has_grammar,
            "logprobs": body.listed_logprobs or 0,
            "prompt_logprobs": max((count for count in scored if count is not None), default=None),
        }

    def _sampling(
        self, body: GenerationRequest, prompt: int, settings: dict[str, Any]
    ) -> SamplingParams:
        defaults = self._defaults
        if (most := body.token_limit) is None:
            most = defaults.max_tokens(prompt, isinstance(body, ChatBody), self._engine.max_len)
        if (least := body.min_tokens) is None:
            least = min(defaults.min_tokens(prompt), most)
        return SamplingParams(
            max_tokens=defaults.capped(most), min_tokens=defaults.capped(least), **settings
        )

    def _echo(self, body: GenerationRequest, prompt: Any, ids: Sequence[int]) -> Echo | None:
        if not isinstance(body, CompletionRequest) or not body.echo:
            return None
        text = prompt if isinstance(prompt, str) else self.tokenizer.decode(ids, False) or ""
        pieces = map(Detokenizer(self.tokenizer, skips_special=False).add, ids[:-1])
        starts = itertools.accumulate(map(len, pieces), initial=0)
        return Echo(text, [] if body.logprobs is None else [min(at, len(text)) for at in starts])

    def _too_long(self, prompt: int, new: int | None) -> str | None:
        if prompt + (1 if new is None else new) <= (most := self._engine.max_len):
            return None
        limit = f"the maximum context length is {most:,} tokens, the completion's included"
        if prompt < most:
            asked = f"the prompt has {prompt:,} tokens and max_tokens is {new!r:.20}"
            return f"{asked}, but {limit}. Lower max_tokens to {most - prompt}."
        count = f"{prompt:,} tokens" + " or more" * (prompt >= self._far_too_many)
        return f"the prompt is too long: it has {count}, but {limit}. Shorten it."
