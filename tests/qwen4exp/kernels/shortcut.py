"""Launch a kernel through Triton and then past it, into a driver that only takes notes."""

import torch
import triton
from torch.utils._pytree import tree_leaves
from triton.compiler import CompiledKernel

from qwen4exp.ops.batch import Batch
from qwen4exp.ops.decode_state import DecodeState, fill_rows_triton
from qwen4exp.ops.linear import linear_triton
from tests.qwen4exp.kernels.dry_run import Hopper


def as_the_driver_sees_it(value):
    if isinstance(value, torch.Tensor):
        return value.data_ptr()
    return value.value if isinstance(value, triton.language.constexpr) else value


def main():
    launches = []

    def load(kernel):
        kernel.function, kernel._run = id(kernel), lambda *args: launches.append(args)

    triton.runtime.driver.set_active(Hopper())
    CompiledKernel._init_handles = load
    out, ids = torch.empty(1, 8), torch.zeros(4, dtype=torch.int32)
    torch.Tensor.new_empty = lambda x, *_, **__: out if x.is_floating_point() else positions
    x, weight, positions = torch.ones(1, 64), torch.ones(8, 64), ids.new_zeros(4, 3)
    decode_state, batch = DecodeState.empty(2, 1, ids.device), Batch(ids, ids, positions, ids[:1])
    for launch, args in (
        (linear_triton, (x, weight)),
        (fill_rows_triton, (decode_state, positions, batch)),
    ):
        launch(*args)
        launch(*args)
        own, short = launches[-2:]
        assert own[6] is not None, "the first goes through Triton"
        assert short[6:9] == (None, None, None), "and the second has no hooks"
        seen = [[*map(as_the_driver_sees_it, tree_leaves(a[:6] + a[9:]))] for a in (own, short)]
        assert seen[0] == seen[1], seen
    print("same")


if __name__ == "__main__":
    main()
