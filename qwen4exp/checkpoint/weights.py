"""Give a model's parameters memory, and fill them with seeded random values."""

import zlib
from collections.abc import Callable

import torch
from torch import Tensor, nn

from qwen4exp.errors import Qwen4ExpError
from qwen4exp.memory import empty_on_host, free_bytes, slices
from qwen4exp.model.model import Qwen4Exp
from qwen4exp.model.modules import MergedLinear
from qwen4exp.ops.fp8 import FP8, cast
from qwen4exp.parallel.shards import ShardMap, box_in

TABLE = "ngram_embedding.weight"
SCALE = "_scale"
"""The suffix that turns an FP8 parameter's name into that of its scales."""
_FP8_DEVIATION = 64


def allocate(
    model: Qwen4Exp,
    device: torch.device,
    dtype: torch.dtype,
    ple_on_host: bool = False,
    free: Callable[[torch.device], int] = free_bytes,
) -> None:
    """Give every parameter memory, and leave the values unset."""
    wanted = as_allocated(model, dtype)
    on_host = {name for name in wanted if name.endswith(TABLE) and ple_on_host}
    for place, names in ((device, wanted.keys() - on_host), (torch.device("cpu"), on_host)):
        _check_room(place, sum(wanted[name].nbytes for name in names), free(place))
    for name, like in wanted.items():
        if name in on_host and device.type == "cuda":
            memory = empty_on_host(like.shape, like.dtype, device)
        else:
            memory = torch.empty_like(like, device=device)
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, nn.Parameter(memory, requires_grad=False))
    for module in model.modules():
        if isinstance(module, MergedLinear):
            module.weight.zero_()  # A checkpoint does not fill all of it.
    model.to(device)


def as_allocated(model: Qwen4Exp, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return the parameters as meta tensors of `dtype`. FP8 ones keep theirs, as do all buffers."""
    return {
        name: torch.empty_like(parameter, dtype=FP8 if parameter.dtype == FP8 else dtype)
        for name, parameter in model.named_parameters()
    }


def _check_room(device: torch.device, size: int, free: int) -> None:
    if size > free:
        hint = ", or keep the PLE table off the GPU with ple_on_host" * (device.type == "cuda")
        raise Qwen4ExpError(
            f"the weights need {size / 1e9:.1f} GB on {device}, but {free / 1e9:.1f} GB are free. "
            f"Use a device with more memory, or several with tensor_parallel_size{hint}."
        )


def randomize(model: Qwen4Exp, seed: int) -> None:
    """Draw the weights. They depend on the seed, the name and the device; a dtype only rounds.

    Each rank draws the whole tensor, a slice at a time, and keeps its own part.
    """
    shard_map = ShardMap(model)
    for name, whole in shard_map.whole.named_parameters():
        device, (mean, deviation) = model.get_parameter(name).device, _distribution(name, whole)
        if whole.dtype == FP8:
            model.get_buffer(name + SCALE).fill_(deviation / _FP8_DEVIATION)
            deviation = _FP8_DEVIATION
        generator = torch.Generator(device)
        generator.manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        for rows in slices(len(whole), whole[0].numel()):
            drawn = torch.empty_like(whole[rows], dtype=torch.float32, device=device)
            drawn.as_strided([drawn.numel()], [1]).normal_(mean, deviation, generator=generator)
            for source, target in shard_map.held_slices(name, box_in(whole, rows)):
                target.copy_(cast(drawn[source], target.dtype))


def _distribution(name: str, parameter: Tensor) -> tuple[float, float]:
    """Return a mean and a deviation that keep activations near unit size.

    No weight is zero, since that would hide bugs in its op.
    """
    if name.endswith(("embed_tokens.weight", TABLE)):
        return 0, 1
    if name.endswith("A_log"):
        return -2, 2  # Heads that forget within a token, up to ones that remember hundreds.
    if parameter.dim() == 1:
        is_layer_norm = name.startswith("visual.") and name.endswith("weight")
        return int(is_layer_norm or name.endswith("linear_attn.norm.weight")), 0.3
    if ".patch_embed." in name:
        return 0, parameter[0].numel() ** -0.5
    return 0, parameter.shape[-1] ** -0.5
