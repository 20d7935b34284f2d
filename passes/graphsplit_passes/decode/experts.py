"""The pass that runs the experts of a transformers MoE through the projection's kernel.

A *pair* is a token and one of its choices. The kernel looks up each pair's expert on the device,
so it reads the chosen weights alone, with no sort and no sync.
"""

from torch import Tensor, fx

from graphsplit.passes import Rewriting
from graphsplit_passes.decode.launches import DTYPES, MAX_TOKENS, Launch, substitute
from graphsplit_passes.kernels.launch import device_function, tl
from graphsplit_passes.kernels.tiles import at, read, span
from graphsplit_passes.shapes import size_of

# The adapter for transformers defines this op, once it is imported.
_OP = "graphsplit::expert_linear"


def stream_experts(rewriting: Rewriting) -> None:
    for call in rewriting.calls_of(_OP):
        x, weight, choices = call.all_input_nodes
        rows = rewriting.value(x)
        is_plain = rows.dtype in DTYPES and not rewriting.is_split_point(call)
        if (
            is_plain
            and rewriting.is_weight(weight)
            and rewriting.at_most(rows.shape[0], MAX_TOKENS)
        ):
            rewriting.note_fusion(call)
            launch = Launch(_without_repeats(rewriting, x, call), [("product", weight)], choices)
            substitute(rewriting, [call], launch.insert(rewriting, call))


def _without_repeats(rewriting: Rewriting, x: fx.Node, call: fx.Node) -> fx.Node:
    """Return one row for each token, if its choices share it. The norm's pass can then find it."""
    if size_of(rewriting.value(x).stride(1)) != 0:
        return x
    return rewriting.insert("select", (x, 1, 0), {}, call)


def expert_products(x: Tensor, weight: Tensor, choices: Tensor) -> Tensor:
    """Map x, [tokens, top-k, in], by each pair's weight in [experts, out, in]."""
    return (weight[choices].to(x.dtype) @ x[..., None])[..., 0]


@device_function
def pairs_of_program(
    choices: tl.tuple, tokens: tl.tensor, TOP_K: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    """Return this program's expert, its [ROWS, 1] pairs, and which of those exist.

    There is a program for each pair. An expert's first pair serves its next `ROWS` too, so that its
    weights are read once, and the programs of those pairs get none.
    """
    own, offsets = tl.program_id(1), tl.arange(0, ROWS)[:, None]
    expert = tl.load(at(choices, own // TOP_K, own % TOP_K))
    if ROWS == 1:
        return expert, own + offsets, offsets == 0
    else:
        pairs = span(ROWS * TOP_K)
        chosen = read(at(choices, pairs // TOP_K, pairs % TOP_K), pairs < tokens * TOP_K, -1)
        is_same = (chosen == expert).to(tl.int32)
        rank = tl.sum(tl.where(pairs < own, is_same, 0))
        ranks = tl.cumsum(is_same, 0) - 1
        is_served = (is_same[None, :] != 0) & (ranks[None, :] == rank + offsets)
        is_row = (rank + offsets < tl.sum(is_same)) & (rank % ROWS == 0)
        return expert, tl.sum(tl.where(is_served, pairs[None, :], 0), 1)[:, None], is_row
