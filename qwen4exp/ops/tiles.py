"""What all kernels are built from: strided access, products, and overlapping launches.

A tensor parameter is a tuple of an address and strides, from which `at` works out
addresses in 64 bits.
"""

from qwen4exp.ops.launching import at_compile_time, inline, overlaps_launches, tl

LOWEST = tl.constexpr(-(2**31) + 1)
"""Below all that `ordered` gives."""


@at_compile_time
def padded(size: int, least: int = 1) -> int:
    """Tiles come in powers of two, and those of a matrix product are at least 16 wide."""
    return max(least, 1 << (size - 1).bit_length())


@inline
def span(SIZE: tl.constexpr, LEAST: tl.constexpr = 1) -> tl.tensor:
    return tl.arange(0, padded(SIZE, LEAST))


@inline
def below(offsets: tl.tensor, SIZE: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """`offsets < SIZE` for a tile of `STEP`, at no cost if no such tile crosses the end."""
    if SIZE % STEP == 0:
        return tl.full(offsets.shape, 1, tl.int1)
    else:
        return offsets < SIZE


@inline
def at(
    x: tl.tuple,
    i: tl.tensor,
    j: tl.tensor = None,
    k: tl.tensor = None,
    m: tl.tensor = None,
    n: tl.tensor = None,
) -> tl.tensor:
    address = x[0] + tl.cast(i, tl.int64) * x[1]
    if j is not None:
        address += tl.cast(j, tl.int64) * x[2]
    if k is not None:
        address += tl.cast(k, tl.int64) * x[3]
    if m is not None:
        address += tl.cast(m, tl.int64) * x[4]
    if n is not None:
        address += tl.cast(n, tl.int64) * x[5]
    return address


@inline
def read(address: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Zero where the mask is off."""
    return tl.load(address, mask, 0.0)


@inline
def read_float(address: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return read(address, mask).to(tl.float32)


@inline
def rounded(value: tl.tensor, like: tl.tuple) -> tl.tensor:
    """To the dtype of a tensor. FP8 saturates."""
    return value.to(like[0].dtype.element_ty)


@inline
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@inline
def ordered(x: tl.tensor) -> tl.tensor:
    """Integers that order as these float32s do. Unlike floats with a NaN, they have a largest."""
    bits = tl.where(x == 0, 0, x.to(tl.int32, bitcast=True))
    return tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), LOWEST + 1)


@inline
def from_ordered(keys: tl.tensor) -> tl.tensor:
    return (keys ^ ((keys >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@inline
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """Float32 operands keep their precision, which Triton's default would cut to 10 bits."""
    return tl.dot(a, b, total, input_precision="tf32x3" if a.dtype == tl.float32 else None)


@inline
def no_products(ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    """What `add_products` starts from."""
    if ROWS == 1:
        return tl.zeros((COLS, DEPTH), tl.float32)
    else:
        return tl.zeros((ROWS, COLS), tl.float32)


@inline
def add_products(total: tl.tensor, x: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """Of [ROWS, DEPTH] and [COLS, DEPTH]. One row is faster without tensor cores."""
    if x.shape[0] == 1:
        return total + x.to(tl.float32) * weight.to(tl.float32)
    else:
        return dot(x.to(weight.dtype), tl.trans(weight), total)


@inline
def summed(total: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """The [ROWS, COLS] result of `add_products`."""
    if ROWS == 1:
        return tl.sum(total, 1)[None, :]
    else:
        return total


@inline
def take_turn() -> None:
    """Wait for the kernel before this one, and let the next one start.

    Every program of every kernel must call this before it reads or writes anything, or returns.
    """
    if overlaps_launches():
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@inline
def prefetch(starts: tl.tensor, mask: tl.tensor, SIZE: tl.constexpr) -> None:
    """Fetch `SIZE` elements from each of the [rows, 1] addresses into L2.

    It is only a hint, so it may come before `take_turn`: weights then arrive during the wait.
    """
    if overlaps_launches():
        STEP: tl.constexpr = 1024 // starts.dtype.element_ty.primitive_bitwidth
        offsets = span((SIZE + STEP - 1) // STEP)[None, :] * STEP
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.s32 $0, 0; }",
            "=r,l,r",
            [(starts + offsets).to(tl.int64), (mask & (offsets < SIZE)).to(tl.int32)],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )
