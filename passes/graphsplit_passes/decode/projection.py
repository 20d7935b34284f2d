"""The pass that runs a projection of a few tokens as a kernel that streams its weights.

Its op, `graphsplit::project`, has room for what the later passes add: more weights, a norm before
them, and a formula after them.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

import graphsplit
from graphsplit.passes import Rewriting
from graphsplit_passes.decode.experts import expert_products, pairs_of_program
from graphsplit_passes.decode.launches import (
    DTYPES,
    MAX_TOKENS,
    Formula,
    Launch,
    Norm,
    parse,
    substitute,
    tensors_of,
)
from graphsplit_passes.decode.norm import (
    deferred_scale,
    for_kernel,
    input_tile,
    normalized,
    normalized_triton,
    prefetch_norm,
    row_statistics,
)
from graphsplit_passes.decode.pointwise import (
    code_of,
    evaluated,
    load_operands,
    run_steps,
    steps_of,
)
from graphsplit_passes.decode.tiling import tiles_of
from graphsplit_passes.kernels.gemm import (
    accumulate,
    k_offsets,
    prefetch_tiles,
    preload_tiles,
    reduce_acc,
    weight_tile,
    zero_acc,
)
from graphsplit_passes.kernels.launch import (
    Kernel,
    Tiles,
    ceil_div,
    device_function,
    has_kernels,
    tl,
)
from graphsplit_passes.kernels.tiles import at, cast_like, in_bounds, pdl_wait, write
from graphsplit_passes.shapes import is_dense, shape_of

_aten = torch.ops.aten
# The parameters of each spelling. Only `linear` takes its weight as [outputs, inputs].
_SPELLINGS: dict[Any, tuple[str, ...]] = {
    **dict.fromkeys([F.linear, _aten.linear, _aten.linear.default], ("input", "weight", "bias")),
    **dict.fromkeys([torch.matmul, operator.matmul, "matmul"], ("input", "other")),
    **dict.fromkeys([torch.mm, "mm"], ("input", "mat2")),
    **dict.fromkeys([torch.addmm, "addmm"], ("input", "mat1", "mat2")),
    torch.einsum: ("equation", "input", "other"),
}


def stream_projections(rewriting: Rewriting) -> None:
    for node in [*rewriting.graph.nodes]:
        if node.op == "placeholder" or not (found := _as_linear(node)):
            continue
        x, weight, bias, is_transposed = found
        shape, result = shape_of(rewriting.value(weight)), rewriting.value(node)
        is_matrix = len(shape) == 2 and all(isinstance(size, int) and size for size in shape)
        if not is_matrix or not rewriting.is_pure(node):
            continue
        tokens = math.prod(result.shape[:-1])
        if reason := _why_not(rewriting, node, x, weight, bias):
            if not isinstance(tokens, int) or tokens <= MAX_TOKENS:
                rewriting.note_near_miss(node, reason, node)
        elif rewriting.at_most(tokens, MAX_TOKENS):
            rewriting.note_fusion(node)
            weight = rewriting.insert("t", (weight,), {}, node) if is_transposed else weight
            formula: Formula = "product", weight
            if bias is not None:
                formula = "add", formula, ("operand", bias)
            substitute(rewriting, [node], Launch(x, [formula]).insert(rewriting, node))


def _as_linear(node: fx.Node) -> tuple[fx.Node, fx.Node, fx.Node | None, bool] | None:
    """Return a product's input, weight and bias, and whether the weight is [inputs, outputs]."""
    names = _SPELLINGS.get(node.target, ())
    if not names or len(node.args) > len(names) or not node.kwargs.keys() <= {*names}:
        return None
    given: dict[str, Any] = dict(zip(names, node.args, strict=False)) | node.kwargs
    x, weight, bias = given["input"], given.get(names[-1]), None
    is_transposed = "weight" not in names
    if "weight" in names:
        weight, bias = given["weight"], given.get("bias")
    elif "mat1" in names:
        x, bias = given["mat1"], given["input"]
    elif "equation" in names:
        inputs, _, result = str(given["equation"]).replace(" ", "").partition("->")
        rows, _, matrix = inputs.partition(",")
        is_transposed = matrix[:1] == rows[-1:]
        inner, outer = (matrix[:1], matrix[1:]) if is_transposed else (matrix[1:], matrix[:1])
        letters = (rows + outer).replace(".", "")
        is_plain = len(matrix) == 2 and inner == rows[-1:] and len({*letters}) == len(letters)
        if not is_plain or result != rows[:-1] + outer:
            return None
    if not (isinstance(x, fx.Node) and isinstance(weight, fx.Node)):
        return None
    return x, weight, bias, is_transposed


def _why_not(
    rewriting: Rewriting, node: fx.Node, x: fx.Node, weight: fx.Node, bias: fx.Node | None
) -> str | None:
    rows, matrix, added, result = rewriting.value([x, weight, bias, node])
    dtypes = {each.dtype for each in (rows, matrix, added, result) if each is not None}
    if not rewriting.is_weight(weight):
        return "its weight is no parameter, or is written to, so it cannot be read early."
    if len(dtypes) > 1 or result.dtype not in DTYPES:
        return "its tensors are not all bfloat16, all float16 or all float32, as under autocast."
    if added is not None and shape_of(added) != shape_of(result)[-1:]:
        return "its bias is not a vector."
    if not is_dense(result) or shape_of(rows)[-1] * shape_of(result)[-1] != matrix.numel():
        return "it broadcasts its input, or gives a result that is not contiguous."
    return None


def project_reference(
    x: Tensor,
    weights: Sequence[Tensor],
    operands: Sequence[Tensor],
    formulas: Sequence[Formula],
    choices: Tensor | None = None,
    norm: Norm | None = None,
) -> list[Tensor]:
    """Return each formula of the operands, and of the products of `norm(x)` with the weights.

    x: [..., inputs]; a weight: [outputs, inputs]. An operand has one row or all, and one column or
    all. With `choices`, [tokens, top-k], a weight is [experts, outputs, inputs], and x is
    [tokens, inputs] or [tokens, top-k, inputs].
    """
    rows = _rows_of(x.float() if norm is None else normalized(x, norm), choices)
    if choices is None:
        products = [F.linear(rows, weight.float()) for weight in weights]
    else:
        products = [expert_products(rows, weight, choices).flatten(0, 1) for weight in weights]
    tensors = {"product": products, "operand": [_rows_of(each.float()) for each in operands]}
    results = _empty_results(x, weights, formulas, choices)
    for result, formula in zip(results, formulas, strict=True):
        _rows_of(result).copy_(evaluated(formula, tensors))
    return results


def _rows_of(x: Tensor, choices: Tensor | None = None) -> Tensor:
    """Return `x` as [rows, columns], or with `choices` as [tokens, top-k, columns]."""
    if choices is None:
        return x if x.dim() == 2 else x.reshape(-1, x.shape[-1] if x.dim() else 1)
    return x if x.dim() == 3 else x[:, None].expand(*choices.shape, -1)


def _tokens_in(x: Tensor, choices: Tensor | None) -> int:
    return math.prod(x.shape[:-1]) if choices is None else choices.shape[0]


def _empty_results(
    x: Tensor, weights: Sequence[Tensor], formulas: Sequence[Formula], choices: Tensor | None
) -> list[Tensor]:
    rows = x.shape[:-1] if choices is None else choices.shape
    firsts = [weights[_layout_of(formula)[0][0]] for formula in formulas]
    return [weight.new_empty(*rows, weight.shape[-2]) for weight in firsts]


@functools.cache
def _layout_of(formula: Formula) -> tuple[list[int], list[Formula]]:
    """Return the indices of a formula's weights, and its steps, which count only those weights."""
    own = tensors_of([formula], "product")
    steps = steps_of(formula)
    return own, [
        ("product", own.index(step[1])) if step[0] == "product" else step for step in steps
    ]


@device_function
def _weight_tile(
    weight: tl.tuple,
    expert: tl.tensor,
    cols: tl.tensor,
    is_col: tl.tensor,
    inner: tl.tensor,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    if expert is None:
        return weight_tile(weight, cols, is_col, 0, inner, INPUTS, DEPTH)
    else:
        start = at(weight, expert)
        return weight_tile((start, weight[2], weight[3]), cols, is_col, 0, inner, INPUTS, DEPTH)


@device_function
def _result_tile(
    x: tl.tuple,
    rows: tl.tensor,
    is_row: tl.tensor,
    expert: tl.tensor,
    norm: tl.tuple,
    first_col: tl.tensor,
    out: tl.tuple,
    weights: tl.tuple,
    steps: tl.tuple,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    UNROLL: tl.constexpr,
    SPLITS: tl.constexpr,
    EARLY: tl.constexpr,
    PREFETCHES: tl.constexpr,
) -> None:
    """Compute `COLS` columns of one result."""
    ROWS: tl.constexpr = rows.shape[0]
    cols = first_col + tl.arange(0, COLS)
    is_col = in_bounds(cols, OUTPUTS, COLS)
    early: tl.tuple = ()
    accs: tl.tuple = ()
    for i in tl.static_range(len(weights)):
        if expert is None:
            prefetch_tiles(weights[i], first_col, 0, OUTPUTS, min(PREFETCHES * DEPTH, INPUTS), COLS)
            early += (preload_tiles(weights[i], cols, is_col, 0, INPUTS, DEPTH, SPLITS, EARLY),)
        accs += (zero_acc(ROWS, COLS, DEPTH, SPLITS),)
    if expert is None:
        pdl_wait()
    LOADED: tl.constexpr = min(EARLY, (INPUTS + DEPTH - 1) // DEPTH) if expert is None else 0

    is_inside = is_row & is_col[None, :]
    operands = load_operands(steps, rows, cols[None, :], is_inside)
    statistics = row_statistics(x, norm, INPUTS, DEPTH)
    squares = tl.zeros((1, DEPTH), tl.float32)
    firsts: tl.tuple = ()
    for step in tl.static_range(LOADED):
        inner = step * DEPTH + k_offsets(DEPTH, SPLITS)
        first, squares = input_tile(x, is_row, inner, norm, statistics, squares, INPUTS, DEPTH)
        firsts += (first,)
    for step in tl.static_range(LOADED):
        sums: tl.tuple = ()
        for i in tl.static_range(len(weights)):
            sums += (accumulate(accs[i], firsts[step], early[i][step]),)
        accs = sums
    for start in tl.range(LOADED * DEPTH, INPUTS, DEPTH, loop_unroll_factor=UNROLL):
        inner = start + k_offsets(DEPTH, SPLITS)
        tiles: tl.tuple = ()
        for i in tl.static_range(len(weights)):
            tiles += (_weight_tile(weights[i], expert, cols, is_col, inner, INPUTS, DEPTH),)
        inputs, squares = input_tile(x, is_row, inner, norm, statistics, squares, INPUTS, DEPTH)
        more: tl.tuple = ()
        for i in tl.static_range(len(weights)):
            more += (accumulate(accs[i], inputs, tiles[i]),)
        accs = more

    scale = deferred_scale(squares, norm, INPUTS)
    products: tl.tuple = ()
    for i in tl.static_range(len(weights)):
        products += (reduce_acc(accs[i], ROWS) * scale,)
    result = run_steps(steps, products, operands)
    write(at(out, rows, cols[None, :]), cast_like(result, out), is_inside)


@Kernel
def _linear(
    x: tl.tuple,
    results: tl.tuple,
    choices: tl.tuple,
    norm: tl.tuple,
    tokens: tl.int32,
    INPUTS: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    UNROLL: tl.constexpr,
    SPLITS: tl.constexpr,
    EARLY: tl.constexpr,
    PREFETCHES: tl.constexpr,
) -> None:
    """Multiply a few tokens by weights: a GEMV for one, and a skinny GEMM for up to 16.

    Each program streams the weights of `COLS` outputs, and under PDL loads or prefetches the first
    of them early. With `SPLITS`, its warps share the reduction: see sliced-K in NVIDIA's CUTLASS
    guide, "Efficient GEMM in CUDA".

    A result is its tensor, its weights, its formula's steps, its width and its first program.
    """
    if norm is not None:
        prefetch_norm(norm, INPUTS)
    if choices is None:
        expert: tl.constexpr = None
        rows = tl.arange(0, ROWS)[:, None]
        is_row, starts = rows < tokens, at(x, rows)
    else:
        pdl_wait()
        expert, rows, is_row = pairs_of_program(choices, tokens, TOP_K, ROWS)
        if tl.max(is_row.to(tl.int32)) == 0:
            return
        starts = at(x, rows // TOP_K, rows % TOP_K)
    for i in tl.static_range(len(results)):
        first_col = (tl.program_id(0) - results[i][4]) * COLS
        if len(results) == 1 or (first_col >= 0) & (first_col < results[i][3]):
            _result_tile(
                (starts, x[len(x) - 1]), rows, is_row, expert, norm, first_col,
                results[i][0], results[i][1], results[i][2], results[i][3],
                INPUTS, COLS, DEPTH, UNROLL, SPLITS, EARLY, PREFETCHES,
            )  # fmt: skip


def project_triton(
    x: Tensor,
    weights: Sequence[Tensor],
    operands: Sequence[Tensor],
    formulas: Sequence[Formula],
    choices: Tensor | None = None,
    norm: Norm | None = None,
    tiles: Tiles | None = None,
    outs: list[Tensor] | None = None,
) -> list[Tensor]:
    """Launch for at most `MAX_TOKENS` tokens. `tiles` replace those that follow from the shape."""
    outs = outs or _empty_results(x, weights, formulas, choices)
    tokens, pairs = _tokens_in(x, choices), 1 if choices is None else choices.numel()
    layouts, widths = [*map(_layout_of, formulas)], [out.shape[-1] for out in outs]
    if tiles is None:
        products = max(len(own) for own, _ in layouts)
        tiles = tiles_of(tokens, sum(widths), weights[0], products, pairs)
    results, programs = [], 0
    for out, (own, steps) in zip(map(_rows_of, outs), layouts, strict=True):
        given = [
            (code_of(name), _rows_of(operands[rest[0]]).expand_as(out))
            if name == "operand"
            else (code_of(name), *rest)
            for name, *rest in steps
        ]
        results.append((out, tuple(weights[i] for i in own), tuple(given), out.shape[1], programs))
        programs += ceil_div(out.shape[1], tiles.cols)
    if norm is not None and tiles.rows > 1:
        x, norm = normalized_triton(_rows_of(x), norm, weights[0].dtype).view(x.shape), None
    rows, prologue = _rows_of(x, choices), norm and for_kernel(norm, may_defer=True)
    _linear.launch(
        (programs if tokens else 0, pairs),
        tiles,
        *(rows, tuple(results), choices, prologue, tokens),
        INPUTS=rows.shape[-1],
        TOP_K=1 if choices is None else choices.shape[1],
    )
    return outs


@graphsplit.allow_padding
@torch.library.custom_op("graphsplit::project", mutates_args=())
def project(
    x: Tensor,
    weights: list[Tensor],
    operands: list[Tensor],
    formulas: str,
    choices: Tensor | None,
    gain: Tensor | None = None,
    shift: Tensor | None = None,
    offset: float = 0.0,
    eps: float | None = None,
    centers: bool = False,
) -> list[Tensor]:
    """See `project_reference`. `formulas` is JSON, and there is a norm if there is an `eps`."""
    norm = None if eps is None else Norm(gain, shift, offset, eps, centers)
    arguments = x, weights, operands, parse(formulas), choices, norm
    if _tokens_in(x, choices) > MAX_TOKENS or not has_kernels(x.device):
        return project_reference(*arguments)
    with torch.cuda.device(x.device):
        return project_triton(*arguments)


@project.register_fake
def _(x: Tensor, weights: Any, operands: Any, formulas: str, choices: Any, *_: Any) -> list[Tensor]:
    return _empty_results(x, weights, parse(formulas), choices)
