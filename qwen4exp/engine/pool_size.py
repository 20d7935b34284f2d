"""Choose the size of the state pool."""

import torch

from qwen4exp.config import Config
from qwen4exp.errors import Qwen4ExpError
from qwen4exp.model.state import StatePool
from qwen4exp.parallel.ranks import Ranks
from qwen4exp.settings import Settings

_SHARE_OF_FREE_MEMORY = 0.9
# A step's intermediates, in and out of graphs, as a count of float32 copies of its streams.
_WORKSPACE_COPIES = 48
# What the ops gather takes as much room in a small step as in a large one.
_WORKSPACE_MIN_TOKENS = 1024
# A branch, the end of the prompt, and the two that follow a reply in turns.
_SNAPSHOTS_PER_REQUEST = 4


def make_pool(config: Config, settings: Settings, ranks: Ranks) -> tuple[StatePool, int]:
    """Return the pool, and the longest request that it serves. All ranks get the same sizes."""
    layout = settings.layout(config)
    wanted = settings.max_model_len or config.max_position_embeddings
    workspace = workspace_bytes(config, settings)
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


def workspace_bytes(config: Config, settings: Settings) -> int:
    tokens = max(settings.max_num_batched_tokens, _WORKSPACE_MIN_TOKENS)
    return _WORKSPACE_COPIES * tokens * config.hc_count * config.hidden_size * 4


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
