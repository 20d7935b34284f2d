"""The options of an `LLM`, and this process's rank and device, checked before any loading."""

import copy
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import torch

import graphsplit
from graphsplit.declarations.options import Options
from graphsplit.errors import suggest
from qwen4exp.config import Config, Shard
from qwen4exp.errors import Qwen4ExpError, integer, number, one_of
from qwen4exp.media_options import checked_item_limits, checked_processor_kwargs
from qwen4exp.model.state import StateLayout
from qwen4exp.ops.bodies import why_no_kernels
from qwen4exp.ops.fp8 import FP8

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
INDEXER_DTYPES = {"bf16": None, "fp8": FP8}
"""The dtypes of the indexer's cache. None stands for the model's own."""
MOST_DRAFTS = 4
_SIZE_STEP = 256
_LEAST_DEFAULT_STEP = 2048
_log = logging.getLogger("qwen4exp")


@dataclass(kw_only=True)
class Settings:
    mode: str = "compiled"
    dtype: torch.dtype = torch.bfloat16
    device: torch.device = field(
        default_factory=lambda: torch.device("cuda" if torch.cuda.is_available() else "cpu")
    )
    tensor_parallel_size: int | None = None
    enable_expert_parallel: bool = False
    enable_prefix_caching: bool = True
    draft_tokens: int = 0
    indexer_dtype: str = "bf16"
    hf_overrides: Mapping[str, Any] = field(default_factory=dict)
    language_model_only: bool = False
    limit_mm_per_prompt: Mapping[str, int] = field(default_factory=dict)
    mm_processor_kwargs: Mapping[str, Any] = field(default_factory=dict)
    max_model_len: int | None = None
    max_num_seqs: int = 64
    max_num_batched_tokens: int = _LEAST_DEFAULT_STEP
    gpu_memory_utilization: float | None = None
    pool_bytes: int | None = None
    recurrent_dtype: torch.dtype = torch.float32
    ple_on_host: bool = False
    kernels: bool | None = None
    progress_bar: bool = True
    wrap_options: dict[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        self.dtype = _dtype("dtype", self.dtype)
        self.recurrent_dtype = _dtype("recurrent_dtype", self.recurrent_dtype)
        self.device, rank, size, self.local_size, self.is_under_torchrun = _placement(
            self.device, self.tensor_parallel_size
        )
        one_of("enable_expert_parallel", self.enable_expert_parallel, (True, False))
        self.shard = Shard(rank, size, self.enable_expert_parallel)
        self.progress_bar = self.progress_bar and not rank
        self.max_num_seqs = integer("max_num_seqs", self.max_num_seqs)
        self.max_num_batched_tokens = integer("max_num_batched_tokens", self.max_num_batched_tokens)
        self.draft_tokens = integer("draft_tokens", self.draft_tokens, 0, MOST_DRAFTS)
        if self.max_num_batched_tokens < self.width:
            raise Qwen4ExpError(
                f"with {self.draft_tokens} draft_tokens, a request's step has {self.width} tokens. "
                "Raise max_num_batched_tokens to that, or more."
            )
        one_of("indexer_dtype", self.indexer_dtype, INDEXER_DTYPES)
        if not isinstance(self.hf_overrides, Mapping):
            raise Qwen4ExpError(f"hf_overrides must be a dict, not {self.hf_overrides!r:.80}.")
        one_of("language_model_only", self.language_model_only, (True, False))
        self.limit_mm_per_prompt = checked_item_limits(self.limit_mm_per_prompt)
        self.mm_processor_kwargs = checked_processor_kwargs(self.mm_processor_kwargs)
        if self.max_model_len is not None:
            self.max_model_len = integer("max_model_len", self.max_model_len, least=2)
        if self.pool_bytes is not None:
            self.pool_bytes = integer("pool_bytes", self.pool_bytes)
        if (share := self.gpu_memory_utilization) is not None:
            self.gpu_memory_utilization = number("gpu_memory_utilization", share, 0.01, 1)
        one_of("ple_on_host", self.ple_on_host, (True, False))
        one_of("enable_prefix_caching", self.enable_prefix_caching, (True, False))
        self._given_kernels = self.kernels
        self.wrap_options = {"graphs": "full"}
        self.set_step_tokens(self.max_num_batched_tokens)
        self.may_grow_step = False
        """Whether the user has left the size of a step to the engine."""

    def set_step_tokens(self, tokens: int) -> None:
        self.max_num_batched_tokens = tokens
        self.wrap_options = self.wrap_options | {"capture_sizes": _capture_sizes(tokens)}

    def as_rank(self, rank: int) -> "Settings":
        """Return the settings for a worker that rank 0 starts."""
        other = copy.copy(self)
        other.shard, other.progress_bar = replace(self.shard, rank=rank), False
        if self.device.type == "cuda":
            other.device = torch.device("cuda", self.device.index + rank)
        return other

    @property
    def common(self) -> str:
        """A description of the settings that must be equal on all ranks."""
        own = ("device", "tensor_parallel_size", "progress_bar", "ple_on_host", "wrap_options")
        values = {
            each.name: getattr(self, each.name) for each in fields(self) if each.name not in own
        }
        values["may_grow_step"] = self.may_grow_step
        values |= {"graphs": self.wrap_options["graphs"], "capture_sizes": self.capture_sizes}
        return ", ".join(f"{name}={value}" for name, value in values.items())

    @classmethod
    def parse(cls, **given: Any) -> "Settings":
        """Check the options. Those that are not fields of this class go to graphsplit."""
        names = [field.name for field in fields(cls) if field.init]
        own = {name: given.pop(name) for name in names if name in given}
        settings = cls(**{name: value for name, value in own.items() if value is not None})
        if "token_dims" in given:
            raise Qwen4ExpError("the engine sets token_dims itself. Leave that option out.")
        names += [field.name for field in fields(Options) if field.name != "token_dims"]
        for name in given:
            if name not in names:
                raise Qwen4ExpError(
                    f"there is no option {name!r}.{suggest(name, names)} The options are "
                    f"{', '.join(names)}. Those for sampling go to `generate`."
                )
        settings.wrap_options |= {name: value for name, value in given.items() if value is not None}
        graphsplit.wrap(lambda **_: None, settings.mode, **settings.wrap_options)  # It validates.
        settings.kernels = _kernels(settings, settings.kernels)
        chosen = own.get("max_num_batched_tokens"), given.get("capture_sizes")
        settings.may_grow_step = all(each is None for each in chosen)
        return settings

    def chosen_parts(self, config: Config) -> Config:
        """Return the config of what is to be loaded."""
        if self.language_model_only:
            return config.without_vision("language_model_only (--language-model-only) is set")
        if not any(self.limit_mm_per_prompt.values()):
            return config.without_vision("limit_mm_per_prompt (--limit-mm-per-prompt) allows none")
        return config

    def fit_to(self, config: Config) -> None:
        """Check and resolve the settings that depend on the model."""
        if self.max_model_len is not None:
            integer("max_model_len", self.max_model_len, 2, config.max_position_embeddings)
        if self.kernels and (config.fp8_experts or config.fp8_table):
            self.kernels = _kernels(self, self._given_kernels, FP8)

    def layout(self, config: Config) -> StateLayout:
        dtypes = self.dtype, self.recurrent_dtype, INDEXER_DTYPES[self.indexer_dtype]
        return StateLayout(config, *dtypes, self.draft_tokens, self.enable_prefix_caching)

    @property
    def width(self) -> int:
        """The most rows of a decode."""
        return 1 + self.draft_tokens

    def most_decode_rows(self, requests: int, width: int | None = None) -> int:
        """Return the most rows, with padding, of a step in which so many requests decode."""
        rows = min(requests * (width or self.width), self.max_num_batched_tokens)
        return min((size for size in self.capture_sizes if size >= rows > 1), default=rows)

    @property
    def capture_sizes(self) -> Sequence[int]:
        """The sizes that are recorded, which are none without graphs."""
        return self.wrap_options["capture_sizes"] if self.uses_graphs else ()

    @property
    def uses_graphs(self) -> bool:
        can_capture = self.device.type == "cuda" or self.wrap_options.get("simulate", False)
        return can_capture and self.mode != "eager" and self.wrap_options["graphs"] != "none"


def _dtype(name: str, given: Any) -> torch.dtype:
    return DTYPES[one_of(name, str(given).removeprefix("torch."), DTYPES)]


def _kernels(settings: Settings, given: bool | None, *weights: torch.dtype) -> bool:
    device = settings.device
    dtypes = {settings.dtype, settings.recurrent_dtype, INDEXER_DTYPES[settings.indexer_dtype]}
    problem = why_no_kernels(device, {*dtypes, *weights}, settings.uses_graphs)
    refusal = f"the kernels cannot run on {device}: {problem}."
    if given is None:
        if device.type == "cuda" and problem:
            _log.warning("Using the slower plain torch ops, since %s", refusal)
        return device.type == "cuda" and not problem
    if one_of("kernels", given, (True, False)) and problem:
        raise Qwen4ExpError(refusal)
    return given


def _capture_sizes(most: int) -> list[int]:
    """Return powers of two while launches bound a step, and even steps once padding costs time."""
    sizes = {2**power for power in range(1, _SIZE_STEP.bit_length())}
    sizes.update(range(_SIZE_STEP, _LEAST_DEFAULT_STEP, _SIZE_STEP))
    sizes.update(range(_LEAST_DEFAULT_STEP, most, 2 * _SIZE_STEP))
    return sorted({size for size in sizes if size < most} | {most})


class _Placement(NamedTuple):
    device: torch.device
    rank: int
    size: int
    local_size: int
    """The number of ranks on this machine."""
    is_under_torchrun: bool


def _placement(device: Any, size: Any) -> _Placement:
    """Resolve the options `device` and `tensor_parallel_size`, with torchrun's variables."""
    rank, world, local_rank, local_size = _torchrun() or (0, 1, None, 1)
    size = world if size is None else integer("tensor_parallel_size", size)
    if world == 1 or size == 1:
        return _Placement(_device(device, local_rank, size), 0, size, size, False)
    if size != world:
        raise Qwen4ExpError(
            f"tensor_parallel_size is {size}, but torchrun started {world} processes. "
            "Make them equal, or leave it out."
        )
    return _Placement(_device(device, local_rank, 1), rank, size, max(1, local_size), True)


def _torchrun() -> tuple[int, int, int, int] | None:
    if not os.environ.keys() >= {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}:
        return None
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
    given = [os.environ.get(name, "0") for name in names]
    if not all(map(str.isdecimal, given)):
        raise Qwen4ExpError(f"the variables {', '.join(names)} must be counts, not {given}.")
    rank, world, local_rank, local_size = map(int, given)
    return rank, world, local_rank, local_size


def _device(given: Any, local_rank: int | None, needed: int) -> torch.device:
    """Return the first of `needed` consecutive devices."""
    try:
        device = torch.device(given)
    except (RuntimeError, TypeError):
        raise Qwen4ExpError(f"device must be like 'cpu' or 'cuda:0', not {given!r}.") from None
    if one_of("the device's type", device.type, ("cpu", "cuda")) == "cpu":
        return torch.device("cpu")
    index = local_rank if device.index is None else device.index
    if (index or 0) >= (count := torch.cuda.device_count()):
        name = f"cuda:{index}" if index else device
        raise Qwen4ExpError(f"there is no device {name}: torch sees {count} GPUs. Use 'cpu'.")
    if index is None:
        index = torch.cuda.current_device() if needed == 1 else 0
    if index + needed > count:
        raise Qwen4ExpError(
            f"tensor_parallel_size is {needed}, but from cuda:{index} on, torch sees "
            f"{count - index} GPUs. Lower it, or use torchrun on several machines."
        )
    return torch.device("cuda", index)
