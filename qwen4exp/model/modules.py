"""The modules that hold the model's weights, and project by them."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from qwen4exp.ops.fp8 import FP8
from qwen4exp.ops.linear import linear

# cuBLAS and Triton both need this to read and write whole vectors.
_ALIGNMENT = 16


class Weight(nn.Module):
    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = parameter(*shape)


class Conv(nn.Module):
    """Depthwise, [width, 1, taps]. It lies tap by tap, so that kernels read whole vectors."""

    def __init__(self, width: int, taps: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(parameter(taps, 1, width).permute(2, 1, 0))


class Linear(Weight):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(outputs, inputs)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight)


class MergedLinear(Weight):
    """Projections of one input, as one matrix.

    `parts` has the rows of each, by the name that a checkpoint gives it within this module's owner.
    Those under None, and those that pad the matrix, are never stored and never used.
    """

    def __init__(self, inputs: int, parts: Mapping[str | None, int]) -> None:
        rows = sum(parts.values())
        super().__init__(rows + -rows % _ALIGNMENT, inputs)
        self.names, self.widths = tuple(parts), tuple(parts.values())

    def forward(self, x: Tensor) -> Sequence[Tensor]:
        """A view for each part."""
        out = linear(x, self.weight)
        return out.split([*self.widths, out.shape[1] - sum(self.widths)], 1)[:-1]


def parameter(*shape: int, is_fp8: bool = False) -> nn.Parameter:
    """On the meta device, like all parameters until `weights.allocate` gives them memory."""
    return nn.Parameter(torch.empty(shape, dtype=FP8 if is_fp8 else None, device="meta"))


def scales(*shape: int) -> Tensor:
    """Those of an FP8 parameter, whose name they take, with `_scale`. They stay float32."""
    return nn.Buffer(torch.empty(shape, dtype=torch.float32, device="cpu"))


def constant(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, device="cpu")
