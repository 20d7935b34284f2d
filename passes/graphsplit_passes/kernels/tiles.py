"""Device functions that all kernels use: strided access, small arithmetic helpers and PDL.

A tensor parameter is a tuple of an address and strides, from which `at` computes addresses in 64
bits.
"""

from graphsplit_passes.kernels.launch import (
    constexpr_function,
    device_function,
    is_compiled,
    supports_pdl,
    tl,
)

LOWEST_KEY = tl.constexpr(-(2**31) + 1)
"""A key below every result of `to_sort_key`."""


@constexpr_function
def padded(size: int, least: int = 1) -> int:
    """Round up to a power of two, as tiles require. Those of `tl.dot` need `least` to be 16."""
    return max(least, 1 << (size - 1).bit_length())


@device_function
def span(SIZE: tl.constexpr, LEAST: tl.constexpr = 1) -> tl.tensor:
    """Return `tl.arange` up to `SIZE`, padded to a power of two."""
    return tl.arange(0, padded(SIZE, LEAST))


@device_function
def in_bounds(offsets: tl.tensor, SIZE: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """Return `offsets < SIZE`, as a constant mask if tiles of `STEP` divide `SIZE`."""
    if SIZE // STEP * STEP == SIZE:  # In the interpreter, `%` fails on some constants.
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
    """Return the address of `x[i, j, ...]`."""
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
    """Prepare the mask of a load, store or atomic. This does nothing in a compiled kernel.

    When Triton's interpreter broadcasts a comparison of scalars, the result holds integers, and
    from 3.9 on it refuses those as a mask. Comparing again after the broadcast gives booleans.
    """
    if is_compiled():
        return mask
    else:
        return tl.broadcast(mask, address)[0] != 0


@device_function
def read(address: tl.tensor, mask: tl.tensor, other: tl.tensor = 0.0) -> tl.tensor:
    """Load with a mask. The result is `other` where the mask is off."""
    return tl.load(address, as_mask(mask, address), other)


@device_function
def write(address: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    tl.store(address, value, as_mask(mask, address))


@device_function
def read_float(address: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return read(address, mask).to(tl.float32)


@device_function
def read_spread(address: tl.tensor, mask: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Load a row or column as float32, broadcast over a tile, to avoid a layout conversion."""
    return read_float(tl.broadcast_to(address, like.shape), tl.broadcast_to(mask, like.shape))


@device_function
def cast_like(value: tl.tensor, like: tl.tuple) -> tl.tensor:
    """Cast to a tensor's dtype. A cast to FP8 saturates."""
    return value.to(like[0].dtype.element_ty)


@device_function
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Take a float32. This has half the instructions of `tl.sigmoid`, which keeps denormals."""
    if is_compiled():
        return tl.inline_asm_elementwise(
            "{ ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0; }",
            "=f,f", [x * -1.4426950408889634], tl.float32, is_pure=True, pack=1,
        )  # fmt: skip
    else:
        return tl.sigmoid(x)


@device_function
def silu(x: tl.tensor) -> tl.tensor:
    return x * sigmoid(x)


@device_function
def to_sort_key(x: tl.tensor) -> tl.tensor:
    """Map float32s to int32s in the same order. Unlike floats with a NaN, these have a maximum."""
    bits = tl.where(x == 0, 0, x.to(tl.int32, bitcast=True))
    return tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), LOWEST_KEY + 1)


@device_function
def from_sort_key(keys: tl.tensor) -> tl.tensor:
    return (keys ^ ((keys >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@device_function
def pdl_wait() -> None:
    """Wait for the previous kernel, and let the next one start: programmatic dependent launch.

    Every program of every kernel must call this before it returns, and before it touches anything
    that the previous kernel may write. No kernel of a step writes weights. See NVIDIA's CUDA
    Programming Guide, "Programmatic Dependent Launch and Synchronization".

    The wait must come first. That is why a kernel may read early what the one before last wrote.
    """
    if supports_pdl():
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@device_function
def fused_multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """Return `a * b + c`, rounded once to their dtype. Bfloat16 uses packed pairs."""
    if is_compiled() and c.dtype == tl.bfloat16:
        return tl.inline_asm_elementwise(
            "fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.bfloat16, True, pack=2
        )
    else:
        return (a.to(tl.float32) * b + c).to(c.dtype)
