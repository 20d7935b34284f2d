"""`LLM`: load a model, and generate from it."""

import os
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from qwen4exp.chat.content import content_of, media_in
from qwen4exp.chat.template import Message, chat_prompt, merged_variables
from qwen4exp.checkpoint.sources import Checkpoint, ModelSource, RandomWeights
from qwen4exp.engine.prompts import Prompt, checked_salt, plain
from qwen4exp.engine.requests import EngineRequest, SamplingParams, checked_biases
from qwen4exp.engine.startup import TokenizerInfo, start
from qwen4exp.errors import Qwen4ExpError, blaming, integer
from qwen4exp.media.items import DecodedMedia, MediaItem
from qwen4exp.media.local import MediaPrompt, decode_all, items_of, marked_text
from qwen4exp.media.placeholders import expand_markers, prompt_with
from qwen4exp.media.processor import MediaProcessor
from qwen4exp.media_options import checked_processor_kwargs
from qwen4exp.settings import Settings
from qwen4exp.tokenizer import ids_of

PromptLike = str | Sequence[int] | Tensor | Prompt | MediaPrompt
Messages = Sequence[Message]
MAX_TOKENS = 32


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]
    """The new tokens, with the stop token if there was one."""
    text: str | None
    """The text, without the stop token and special tokens, or None if there is no tokenizer."""
    finish_reason: str
    """Either "stop" or "length"."""
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]
    """The `logprobs` likeliest ids at each new token, best first."""
    cached_tokens: int = field(default=0, compare=False)
    """How many of the prompt's tokens came from the prefix cache, and so were not computed."""


@dataclass(frozen=True)
class _Chat:
    messages: Messages
    variables: Mapping[str, Any]


class LLM:
    """Qwen4Exp from a checkpoint's folder or hub name, in a mode of `graphsplit.wrap`.

    The options are `device`, `tensor_parallel_size`, `enable_expert_parallel`, `draft_tokens`,
    `enable_prefix_caching`, `indexer_dtype`, `hf_overrides`, `language_model_only`,
    `limit_mm_per_prompt`, `mm_processor_kwargs`, `max_model_len`, `max_num_seqs`,
    `max_num_batched_tokens`, `gpu_memory_utilization`, `pool_bytes`, `recurrent_dtype`,
    `ple_on_host`, `kernels` and `progress_bar`, and those of graphsplit.
    """

    def __init__(
        self,
        checkpoint: str | os.PathLike[str],
        mode: str = "compiled",
        dtype: torch.dtype | str = torch.bfloat16,
        **options: Any,
    ) -> None:
        settings = Settings.parse(mode=mode, dtype=dtype, **options)
        self._start(Checkpoint.find(checkpoint, settings), settings)

    @classmethod
    def random(cls, config: Any, seed: int = 0, **options: Any) -> "LLM":
        """Make a model with random weights, for a preset's name, a config or a config's path.

        It takes the constructor's other arguments. Text is read and written as UTF-8 bytes.
        """
        settings, llm = Settings.parse(**options), cls.__new__(cls)
        llm._start(RandomWeights.find(config, settings, seed), settings)
        return llm

    def _start(self, source: ModelSource, settings: Settings) -> None:
        self._tokenizer_info = TokenizerInfo.of(source)
        self._engine = start(source, settings)
        self._media = MediaProcessor(source.config, source.folder, settings)
        self._lock = threading.Lock()

    @property
    def max_model_len(self) -> int:
        """The most tokens that a prompt and its completion may have together."""
        return self._engine.max_len

    @property
    def rank(self) -> int:
        """This process's rank. It is 0 unless torchrun started the model's processes."""
        return self._engine.settings.shard.rank

    @property
    def acceptance_rate(self) -> float | None:
        """The share of all drafts so far that were accepted, or None until one is verified."""
        engine = self._engine
        return engine.accepted / engine.drafted if engine.drafted else None

    def generate(
        self,
        prompts: Iterable[PromptLike] | str | Prompt | MediaPrompt,
        max_tokens: int = MAX_TOKENS,
        *,
        temperature: float = 0,
        top_k: int = 0,
        top_p: float = 1,
        min_p: float = 0,
        presence_penalty: float = 0,
        frequency_penalty: float = 0,
        repetition_penalty: float = 1,
        logit_bias: Mapping[int, float] | None = None,
        min_tokens: int = 0,
        seed: int | None = None,
        stop_token_ids: Collection[int] | None = None,
        ignore_eos: bool = False,
        logprobs: int = 0,
        cache_salt: str | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Completion]:
        """Return a completion for each prompt, in order. A bad prompt raises before any is run."""
        if stop_token_ids is None or isinstance(stop_token_ids, Set):
            stop_token_ids = list(stop_token_ids or ())
        config = self._engine.model.config
        sampling = SamplingParams(
            max_tokens=integer("max_tokens", max_tokens),
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            repetition_penalty=repetition_penalty,
            logit_bias={} if logit_bias is None else checked_biases(logit_bias, config),
            min_tokens=min_tokens,
            seed=seed,
            stop_ids=self._tokenizer_info.stop_ids(stop_token_ids, ignore_eos, config),
            logprobs=logprobs,
        )
        sizing = checked_processor_kwargs(mm_processor_kwargs or {})
        requests = self._run(_listed(prompts), sampling, checked_salt(cache_salt), sizing)
        return [self._completion(index, request) for index, request in enumerate(requests)]

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        max_tokens: int = MAX_TOKENS,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **sampling: Any,
    ) -> list[Completion]:
        """Return a completion for a conversation, or for each of a list of them.

        The messages are like OpenAI's, and go through the chat template. A part of their content
        may also be `{"type": "image", "image": ...}`, or the same with "video", for anything that
        a `MediaPrompt` takes. `sampling` holds the other arguments of `generate`.
        """
        is_batch = isinstance(messages, Sequence) and messages and isinstance(messages[0], list)
        variables, chats = merged_variables({}, chat_template_kwargs or {}), list[Any]()
        for index, given in enumerate(messages if is_batch else [messages]):
            with blaming(f"prompt {index}"):
                chats.append(_Chat(_checked_messages(given), variables))
        return self.generate(chats, max_tokens, **sampling)

    def logits(self, prompt: PromptLike) -> Tensor:
        """Return the logits after each prompt token: float32 [tokens, vocabulary], on the CPU."""
        (request,) = self._run([prompt], SamplingParams(), keeps_logits=True)
        return torch.cat(request.logits or []).float()

    def _run(
        self,
        prompts: Sequence[Any],
        sampling: SamplingParams,
        cache_salt: str | None = None,
        processor_kwargs: Mapping[str, Any] | None = None,
        keeps_logits: bool = False,
    ) -> Sequence[EngineRequest]:
        requests, items = list[EngineRequest](), list[list[MediaItem]]()
        for index, given in enumerate(prompts):
            with blaming(f"prompt {index}"):
                items.append(_media_in(given))
        media = decode_all(items, self._media, processor_kwargs or {}, self.max_model_len)
        with self._lock:
            for index, given in enumerate(prompts):
                with blaming(f"prompt {index}"):
                    if (prompt := self._prompt(given, media[index])).cache_salt is None:
                        prompt = replace(prompt, cache_salt=cache_salt)
                    requests.append(self._engine.request(prompt, sampling, keeps_logits))
            return self._engine.complete(requests)

    def _prompt(self, given: Any, media: Sequence[DecodedMedia]) -> Prompt:
        tokenizer = self._tokenizer_info.tokenizer
        if isinstance(given, _Chat):
            ids, _ = chat_prompt(given.messages, tokenizer, given.variables, media=media)
            return prompt_with(ids, media, tokenizer)
        if isinstance(given, MediaPrompt):
            ids = ids_of(expand_markers(marked_text(given), media, "the text"), tokenizer.encode)
            return replace(prompt_with(ids, media, tokenizer), cache_salt=given.cache_salt)
        if isinstance(given := plain(given), int):
            raise Qwen4ExpError("it is a number. Put each prompt's ids in a list: [[1, 2, 3]].")
        if not isinstance(given, str):
            return given if isinstance(given, Prompt) else Prompt(given)
        return Prompt(ids_of(given, tokenizer.encode))

    def _completion(self, index: int, request: EngineRequest) -> Completion:
        ids, reason = request.generated, str(request.finish_reason)
        if request.fault:
            raise Qwen4ExpError(f"prompt {index}: {request.fault}")
        text = self._tokenizer_info.tokenizer.decode(ids[:-1] if reason == "stop" else ids)
        cached = request.cached_tokens or 0
        return Completion(ids, text, reason, request.logprobs, request.top_logprobs, cached)


def _media_in(prompt: Any) -> list[MediaItem]:
    if isinstance(prompt, _Chat):
        return media_in(message["content"] for message in prompt.messages)
    return items_of(prompt) if isinstance(prompt, MediaPrompt) else []


def _checked_messages(given: Any) -> Messages:
    is_list = isinstance(given, list | tuple) and given
    if not is_list or not all(isinstance(x, Mapping) and x.get("role") for x in given):
        example = [{"role": "user", "content": "Hi"}]
        raise Qwen4ExpError(f"messages must be a list like {example}, not {given!r:.80}.")
    return [{**message, "content": content_of(message.get("content"))} for message in given]


def _listed(prompts: Any) -> list[Any]:
    if isinstance(prompts, Mapping | Set):  # Its keys, or its items in any order, would be run.
        raise Qwen4ExpError(
            f"prompts must be a list, not a {type(prompts).__name__}. "
            "Of a tokenizer's output, pass the input_ids, without padding."
        )
    prompts = plain(prompts)
    return (
        [prompts] if isinstance(prompts, str) or not isinstance(prompts, Iterable) else [*prompts]
    )
