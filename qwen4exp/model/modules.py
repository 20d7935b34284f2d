"""Small modules that hold the model's weights, and apply its projections."""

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
    """A depthwise conv's weight, [width, 1, taps], stored tap-major for vectorized loads."""

    def __init__(self, width: int, taps: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(parameter(taps, 1, width).permute(2, 1, 0))


class Linear(Weight):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(outputs, inputs)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight)


class MergedLinear(Weight):
    """Several projections of one input, merged into one matrix.

    `parts` maps each projection's checkpoint name, relative to this module's parent, to its number
    of rows. Rows under None, and the rows that pad the matrix, are never loaded and never used.
    """

    def __init__(self, inputs: int, parts: Mapping[str | None, int]) -> None:
        rows = sum(parts.values())
        super().__init__(rows + -rows % _ALIGNMENT, inputs)
        self.names, self.widths = tuple(parts), tuple(parts.values())

    def forward(self, x: Tensor) -> Sequence[Tensor]:
        return self.split(linear(x, self.weight))

    def split(self, out: Tensor) -> Sequence[Tensor]:
        """Return one view of the output for each projection."""
        return out.split([*self.widths, out.shape[1] - sum(self.widths)], 1)[:-1]


def parameter(*shape: int, is_fp8: bool = False) -> nn.Parameter:
    """Return a parameter on the meta device. `weights.allocate` gives it memory later."""
    return nn.Parameter(torch.empty(shape, dtype=FP8 if is_fp8 else None, device="meta"))


def scales(*shape: int) -> Tensor:
    """Return the float32 scales of an FP8 parameter. Their name must be its name plus `_scale`."""
    return nn.Buffer(torch.empty(shape, dtype=torch.float32, device="cpu"))


def constant(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, device="cpu")
