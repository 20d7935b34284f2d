"""What all kernels are built from: strided access, arithmetic, and overlapping launches.

A tensor parameter is a tuple of an address and strides, from which `at` works out
addresses in 64 bits.
"""

from qwen4exp.ops.kernel import constexpr_function, device_function, is_compiled, supports_pdl, tl

LOWEST_KEY = tl.constexpr(-(2**31) + 1)
"""Below all that `to_sort_key` gives."""


@constexpr_function
def padded(size: int, least: int = 1) -> int:
    """Tiles come in powers of two, and those of a matrix product are at least 16 wide."""
    return max(least, 1 << (size - 1).bit_length())


@device_function
def span(SIZE: tl.constexpr, LEAST: tl.constexpr = 1) -> tl.tensor:
    return tl.arange(0, padded(SIZE, LEAST))


@device_function
def in_bounds(offsets: tl.tensor, SIZE: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """`offsets < SIZE` for a tile of `STEP`, at no cost if no such tile crosses the end."""
    if SIZE % STEP == 0:
        return tl.full(offsets.shape, 1, tl.int1)
    else:
        return offsets < SIZE


@device_function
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


@device_function
def as_mask(mask: tl.tensor, address: tl.tensor) -> tl.tensor:
    """Every masked access goes through this, which does nothing in a compiled kernel.

    When Triton's interpreter broadcasts a comparison of scalars, the result holds integers, and
    from 3.9 on it refuses those as a mask. Comparing again after the broadcast gives booleans.
    """
    if is_compiled():
        return mask
    else:
        return tl.broadcast(mask, address)[0] != 0


@device_function
def read(address: tl.tensor, mask: tl.tensor, other: tl.tensor = 0.0) -> tl.tensor:
    """The result is `other` where the mask is off."""
    return tl.load(address, as_mask(mask, address), other)


@device_function
def write(address: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    tl.store(address, value, as_mask(mask, address))


@device_function
def read_float(address: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return read(address, mask).to(tl.float32)


@device_function
def read_spread(address: tl.tensor, mask: tl.tensor, like: tl.tensor) -> tl.tensor:
    """A row or column of float32s for a whole tile, which Triton might else rearrange to match."""
    return read_float(tl.broadcast_to(address, like.shape), tl.broadcast_to(mask, like.shape))


@device_function
def cast_like(value: tl.tensor, like: tl.tuple) -> tl.tensor:
    """To the dtype of a tensor. FP8 saturates."""
    return value.to(like[0].dtype.element_ty)


@device_function
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@device_function
def to_sort_key(x: tl.tensor) -> tl.tensor:
    """Integers that order as these float32s do. Unlike floats with a NaN, they have a largest."""
    bits = tl.where(x == 0, 0, x.to(tl.int32, bitcast=True))
    return tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), LOWEST_KEY + 1)


@device_function
def from_sort_key(keys: tl.tensor) -> tl.tensor:
    return (keys ^ ((keys >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@device_function
def pdl_wait() -> None:
    """Wait for the kernel before this one, and let the next one start.

    Every program of every kernel must call this before it returns, and before it touches anything
    but weights, which no kernel of a step writes.
    """
    if supports_pdl():
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@device_function
def fused_multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """Rounded once, to their common dtype. Bfloat16s go two to an instruction."""
    if is_compiled() and c.dtype == tl.bfloat16:
        return tl.inline_asm_elementwise(
            "fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.bfloat16, True, pack=2
        )
    else:
        return (a.to(tl.float32) * b + c).to(c.dtype)
