"""Divide the free memory between a step's workspace and the state pool."""

import torch

from qwen4exp.config import Config
from qwen4exp.engine.encoder import encoder_bytes
from qwen4exp.errors import Qwen4ExpError
from qwen4exp.model.state import StatePool
from qwen4exp.parallel.ranks import Ranks
from qwen4exp.settings import Settings

_SHARE_OF_FREE_MEMORY = 0.9
# A step's intermediates, in and out of graphs, as a count of float32 copies of its streams.
_WORKSPACE_COPIES = 48
# Most of that does not grow any further with the kernels, once a step has so many tokens.
_SETTLED_TOKENS, _FURTHER_COPIES = 2048, 12
# A step reads every expert, so a larger one prefills faster. It may take this share of the memory.
_LARGER_STEPS, _SHARE_FOR_STEP = (8192, 4096), 0.25
# What the ops gather takes as much room in a small step as in a large one.
_WORKSPACE_MIN_TOKENS = 1024
# A branch, the end of the prompt, and the two that follow a reply in turns.
_SNAPSHOTS_PER_REQUEST = 4


def settle_step_tokens(config: Config, settings: Settings, ranks: Ranks) -> None:
    """Choose `max_num_batched_tokens`, if the user has not. The weights must be in place."""
    if settings.may_grow_step and settings.kernels and settings.device.type == "cuda":
        allowed = ranks.all_min(_allowance(settings, ranks.free_bytes(settings.device)))
        settings.set_step_tokens(step_tokens(config, settings, allowed))


def make_pool(config: Config, settings: Settings, ranks: Ranks) -> tuple[StatePool, int]:
    """Return the pool, and the longest request that it serves. All ranks get the same sizes."""
    layout = settings.layout(config)
    wanted = settings.max_model_len or config.max_position_embeddings
    workspace = workspace_bytes(config, settings, settings.max_num_batched_tokens)
    workspace += encoder_bytes(config.vision, settings, wanted) if config.vision else 0
    free = ranks.free_bytes(settings.device)
    allowed = ranks.all_min(_allowance(settings, free)) - workspace
    size = settings.pool_bytes or allowed
    if size < (least := layout.bytes_for(1, 1)):
        room = (
            "Raise gpu_memory_utilization"
            if settings.gpu_memory_utilization
            else "Free some memory"
        )
        fix = (
            "Set a larger pool_bytes."
            if settings.pool_bytes
            else f"{free:,} are free, and a step's workspace takes {workspace:,}. {room}, "
            f"{'set language_model_only, ' * bool(config.vision)}"
            "lower max_num_batched_tokens, or set pool_bytes."
        )
        raise Qwen4ExpError(
            f"the state pool has {max(size, 0):,} bytes, but one request needs {least:,}. {fix}"
        )
    slots, pages = layout.divide(size, settings.max_num_seqs, wanted, settings.max_model_len or 1)
    if settings.enable_prefix_caching:
        size = min(size, allowed)
        if not _is_size_chosen(settings):
            size = min(size, layout.bytes_for((1 + _SNAPSHOTS_PER_REQUEST) * slots, 2 * pages))
        pages = max(pages, layout.pages_beside(slots, size))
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
    return StatePool(layout, slots, pages, settings.device), max_len


def step_tokens(config: Config, settings: Settings, allowed: int) -> int:
    """Return the largest step that leaves most of these bytes, and all that the user asks for."""
    layout = settings.layout(config)
    promised = settings.pool_bytes or layout.bytes_for(
        1, layout.pages_for(settings.max_model_len or 1)
    )
    room = _SHARE_FOR_STEP * (allowed - promised)
    fitting = (size for size in _LARGER_STEPS if workspace_bytes(config, settings, size) <= room)
    return next(fitting, settings.max_num_batched_tokens)


def workspace_bytes(config: Config, settings: Settings, tokens: int) -> int:
    tokens = max(tokens, _WORKSPACE_MIN_TOKENS)
    first = min(tokens, _SETTLED_TOKENS) if settings.kernels else tokens
    copies = _WORKSPACE_COPIES * first + _FURTHER_COPIES * (tokens - first)
    rows = min(settings.max_num_seqs * settings.width, tokens)
    logits = rows * config.vocab_size * settings.dtype.itemsize
    return copies * config.hc_count * config.hidden_size * 4 + logits


def _is_size_chosen(settings: Settings) -> bool:
    has_share = settings.gpu_memory_utilization and settings.device.type == "cuda"
    return bool(settings.pool_bytes or has_share)


def _allowance(settings: Settings, free: int) -> int:
    """Return the bytes that the pool and the workspace may take together."""
    share, device = settings.gpu_memory_utilization, settings.device
    if share is None or device.type != "cuda":
        return int(free * _SHARE_OF_FREE_MEMORY)
    total = torch.cuda.mem_get_info(device)[1]
    return min(free, int(total * share) - torch.cuda.memory_reserved(device))
