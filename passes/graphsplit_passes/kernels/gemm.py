"""Device functions for GEMMs with few rows, and for loading their weights early under PDL."""

from graphsplit_passes.kernels.launch import device_function, is_compiled, supports_pdl, tl
from graphsplit_passes.kernels.tiles import at, in_bounds, read


@device_function
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    """Call `tl.dot` at full float32 precision. Triton's default, TF32, keeps only 10 bits."""
    return tl.dot(a, b, acc, input_precision="tf32x3" if a.dtype == tl.float32 else None)


@device_function
def k_offsets(DEPTH: tl.constexpr, SPLITS: tl.constexpr = 1) -> tl.tensor:
    """Return a tile's offsets along K, shaped to broadcast with [rows, 1] rows or columns."""
    if SPLITS == 1:
        return tl.arange(0, DEPTH)[None, :]
    else:
        EACH: tl.constexpr = DEPTH // SPLITS
        return tl.arange(0, SPLITS)[:, None, None] * EACH + tl.arange(0, EACH)[None, None, :]


@device_function
def zero_acc(
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr = 1
) -> tl.tensor:
    """Return the empty accumulator for `accumulate`."""
    if ROWS == 1:
        return tl.zeros((COLS, DEPTH), tl.float32)
    elif SPLITS == 1:
        return tl.zeros((ROWS, COLS), tl.float32)
    else:
        return tl.zeros((SPLITS, ROWS, COLS), tl.float32)


@device_function
def accumulate(acc: tl.tensor, x: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """Add one K tile of `x @ weight.T`. A single row is faster without tensor cores."""
    if len(x.shape) == 3:
        return dot(x.to(weight.dtype), tl.trans(weight, 0, 2, 1), acc)
    elif x.shape[0] == 1:
        return acc + x.to(tl.float32) * weight.to(tl.float32)
    else:
        return dot(x.to(weight.dtype), tl.trans(weight), acc)


@device_function
def reduce_acc(acc: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Reduce the accumulator to the [ROWS, COLS] result."""
    if ROWS == 1:
        return tl.sum(acc, 1)[None, :]
    elif len(acc.shape) == 3:
        return tl.sum(acc, 0)
    else:
        return acc


@device_function
def materialize(x: tl.tensor) -> tl.tensor:
    """Pin a float32 operand of `dot`. Otherwise Triton has every warp recompute all of it."""
    if is_compiled():
        return tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=f,f", [x], dtype=tl.float32, is_pure=False, pack=1
        )
    else:
        return x


@device_function
def weight_tile(
    weight: tl.tuple,
    cols: tl.tensor,
    is_col: tl.tensor,
    first: tl.tensor,
    inner: tl.tensor,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Load the weights of [COLS] outputs, at the K offsets `inner`, counted from `first`."""
    mask = is_col[:, None] & in_bounds(inner, INPUTS, DEPTH)
    return read(at(weight, cols[:, None], first + inner), mask)


@device_function
def preload_tiles(
    weight: tl.tuple,
    cols: tl.tensor,
    is_col: tl.tensor,
    first: tl.tensor,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLITS: tl.constexpr,
    EARLY: tl.constexpr,
) -> tl.tuple:
    """Load the first weight tiles. Call this before `pdl_wait`, so they arrive during the wait."""
    tiles: tl.tuple = ()
    for start in tl.static_range(0, min(EARLY * DEPTH, INPUTS), DEPTH):
        inner = start + k_offsets(DEPTH, SPLITS)
        tiles += (weight_tile(weight, cols, is_col, first, inner, INPUTS, DEPTH),)
    return tiles


@device_function
def prefetch(
    start: tl.tensor, stride: tl.tensor, count: tl.tensor, SIZE: tl.constexpr, STEP: tl.constexpr
) -> None:
    """Bulk-prefetch `count` rows into L2, each of `SIZE` elements that are `STEP` apart.

    A prefetch is only a hint, so it may come before `pdl_wait`. Each thread asks for one row.
    """
    WIDTH: tl.constexpr = start.dtype.element_ty.primitive_bitwidth // 8
    BYTES: tl.constexpr = SIZE * WIDTH // 16 * 16
    if supports_pdl() and BYTES > 0 and STEP == 1:
        tl.inline_asm_elementwise(
            """{
                .reg .pred asks; .reg .b32 thread; .reg .b64 row;
                mov.u32 thread, %tid.x;
                setp.lt.s32 asks, thread, $3;
                cvt.u64.u32 row, thread;
                mad.lo.u64 row, row, $2, $1;
                and.b64 row, row, -16;
                @asks cp.async.bulk.prefetch.L2.global [row], $4;
                mov.s32 $0, 0;
            }""",
            "=r,l,l,r,r",
            [
                start.to(tl.int64),
                tl.cast(stride, tl.int64) * WIDTH,
                tl.cast(count, tl.int32),
                tl.cast(BYTES, tl.int32),
            ],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )


@device_function
def prefetch_tiles(
    weight: tl.tuple,
    col: tl.tensor,
    first: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Prefetch the weights of `COLS` outputs from `col` on, and `INPUTS` inputs from `first` on."""
    prefetch(at(weight, col, first), weight[1], tl.minimum(COLS, OUTPUTS - col), INPUTS, weight[2])
