"""The engine: requests come and go between steps, and each step is one call of the model."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch

from qwen4exp.config import Config
from qwen4exp.engine.prompts import Prompt, checked_prompt
from qwen4exp.engine.requests import Request, Sampling
from qwen4exp.engine.runner import Runner
from qwen4exp.engine.sampling import Choice, Choices
from qwen4exp.engine.scheduler import Chunk, Scheduler
from qwen4exp.engine.transfers import upload
from qwen4exp.errors import Qwen4ExpError
from qwen4exp.memory import free_bytes
from qwen4exp.model import Qwen4Exp
from qwen4exp.ops.launching import use_kernels
from qwen4exp.settings import Settings
from qwen4exp.state import Layout, Pool

_SHARE_OF_FREE_MEMORY = 0.9
# A step's intermediates, in and out of graphs, as a count of float32 copies of its streams.
_WORKSPACE_COPIES = 48
# What the ops gather takes as much room in a small step as in a large one.
_WORKSPACE_MIN_TOKENS = 1024
_LOGIT_ROWS_AT_ONCE = 256


class Engine:
    def __init__(self, model: Qwen4Exp, settings: Settings) -> None:
        self.model, self.settings = model, settings
        self.pool, self.max_len = _make_pool(model.config, settings)
        self.scheduler = Scheduler(self.pool, settings.max_num_batched_tokens)
        self._runner = Runner(model, self.pool, settings, self.max_len)
        self._choices: Choices | None = None
        with self._own_modes():
            self._runner.warm_up()
        self.drain()

    def add(self, prompt: Prompt, sampling: Sampling, keeps_logits: bool = False) -> Request:
        """Queue a request. A bad one raises here, before it can meet any other."""
        prompt = checked_prompt(prompt, self.model.config, self.max_len - bool(sampling.max_tokens))
        limit = min(len(prompt.token_ids) + sampling.max_tokens, self.max_len)
        request = Request(prompt, sampling, limit, [] if keeps_logits else None)
        self.scheduler.waiting.append(request)
        return request

    def cancel(self, request: Request) -> None:
        self._finish(request, request.finish_reason or "cancelled")

    def step(self) -> None:
        """Queue a call of the model, then take the tokens of the call before it.

        So the host prepares a step while the device runs the last one. A request that meets a stop
        token has then been given one more row, which is harmless: the device works in order.

        If this raises, the running requests' state is lost: cancel them.
        """
        chunks = self.scheduler.next_batch()
        chunks.sort(key=lambda chunk: (chunk.length > 1, not chunk.is_on_device))
        last, self._choices = self._choices, None
        if chunks:
            with self._own_modes():
                self._choices = self._compute(chunks, last)
        if last is not None:
            for request, choice in zip(last.requests, last.wait(), strict=True):
                if request.finish_reason is None:
                    self._extend(request, choice)

    def drain(self) -> None:
        """Wait for all that is queued, so that the next step may use another CUDA stream."""
        if self.settings.device.type == "cuda":
            # On an event, so that torch's sync debug mode flags only the waits that are faults.
            torch.cuda.current_stream(self.settings.device).record_event().synchronize()

    @contextmanager
    def _own_modes(self) -> Iterator[None]:
        """A caller's autocast would change dtypes that the pool and the graphs have fixed."""
        device = self.settings.device
        with (
            torch.inference_mode(),
            torch.autocast(device.type, enabled=False),
            torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
            use_kernels(bool(self.settings.kernels)),
        ):
            yield

    def _compute(self, chunks: Sequence[Chunk], last: Choices | None) -> Choices | None:
        hidden = self._runner.run(chunks, last)
        last_rows: dict[Request, int] = {}
        for chunk, end in zip(chunks, itertools.accumulate(c.length for c in chunks), strict=True):
            request = chunk.request
            request.computed = chunk.end
            if request.logits is not None:
                parts = hidden[end - chunk.length : end].split(_LOGIT_ROWS_AT_ONCE)
                request.logits += [self.model.logits(part).cpu() for part in parts]
            if request.computed == request.limit:
                self._finish(request, "length")
            elif request.computed == request.length:
                last_rows[request] = end - 1
                request.chosen += 1
                if request.length == request.limit:
                    self.scheduler.remove(request)
        if not last_rows:
            return None
        if len(last_rows) < len(hidden):
            hidden = hidden[upload([*last_rows.values()], hidden.device)]
        return Choices(self.model.logits(hidden), [*last_rows])

    def _extend(self, request: Request, choice: Choice) -> None:
        if not math.isfinite(choice.logprob):
            return self._finish(request, "not finite")
        request.tokens.append(choice.token)
        request.logprobs.append(choice.logprob)
        request.top_logprobs.append(choice.top_logprobs)
        if choice.token in request.sampling.stop_ids:
            self._finish(request, "stop")
        elif len(request.tokens) == request.limit:
            self._finish(request, "length")

    def _finish(self, request: Request, reason: str) -> None:
        request.finish_reason = reason
        self.scheduler.remove(request)


def _make_pool(config: Config, settings: Settings) -> tuple[Pool, int]:
    """Also returns the length of the longest request that it serves."""
    layout = Layout(config, settings.dtype, settings.recurrent_dtype)
    wanted = settings.max_model_len or config.max_position_embeddings
    tokens = max(settings.max_num_batched_tokens, _WORKSPACE_MIN_TOKENS)
    workspace = _WORKSPACE_COPIES * tokens * config.hc_count * config.hidden_size * 4
    free = free_bytes(settings.device)
    size = settings.pool_bytes or int(free * _SHARE_OF_FREE_MEMORY) - workspace
    if size < (least := layout.bytes_for(1, 1)):
        fix = (
            "Set a larger pool_bytes."
            if settings.pool_bytes
            else f"{free:,} are free, and a step's workspace takes {workspace:,}. Free some "
            "memory, lower max_num_batched_tokens, or set pool_bytes."
        )
        raise Qwen4ExpError(
            f"the state pool has {max(size, 0):,} bytes, but one request needs {least:,}. {fix}"
        )
    slots, pages = layout.divide(size, settings.max_num_seqs, wanted, settings.max_model_len or 1)
    if (needed := layout.bytes_for(slots, pages)) > free:
        raise Qwen4ExpError(
            f"the state pool would take {needed:,} bytes, but {free:,} are free. Lower pool_bytes."
        )
    max_len = min(wanted, pages * layout.page_tokens)
    if settings.max_model_len and max_len < wanted:
        raise Qwen4ExpError(
            f"max_model_len is {wanted:,}, but the state pool holds {max_len:,} tokens. Lower it, "
            f"or set pool_bytes to {layout.bytes_for(1, layout.pages_for(wanted)):,} or more."
        )
    return Pool(layout, slots, pages, settings.device), max_len
