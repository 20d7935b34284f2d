"""Define Triton kernels, and launch them with little host time."""

import functools
import importlib.util
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from graphsplit import GraphsplitError


def version_of(package: str) -> tuple[int, ...]:
    """Return a package's major and minor version, or () if it is not installed."""
    if importlib.util.find_spec(package) is None:
        return ()
    return tuple(map(int, importlib.import_module(package).__version__.split(".")[:2]))


HAS_TRITON = version_of("triton") >= (3, 6)


class _MissingTriton:
    """A stub that lets kernels be defined without Triton, so that their references still import."""

    def __getattr__(self, name: str) -> Any:
        return lambda *args, **kwargs: None


triton: Any = importlib.import_module("triton") if HAS_TRITON else _MissingTriton()
tl: Any = importlib.import_module("triton.language") if HAS_TRITON else _MissingTriton()
IS_INTERPRETED = HAS_TRITON and bool(triton.knobs.runtime.interpret)

ABSENT = (0,)
"""What stands for a missing tensor inside a tuple, where Triton 3.6 takes no None.

A kernel tells it from a tensor by its length.
"""

_Function = TypeVar("_Function", bound=Callable[..., Any])
_HOPPER_SHARED_BYTES = 227 * 1024


class KernelTooLargeError(GraphsplitError):
    """A kernel needs more registers or shared memory than the GPU has."""


def has_kernels(device: torch.device, capability: tuple[int, int] = (8, 0)) -> bool:
    """Whether compiled kernels run on this device. Triton's products need capability 8.0."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    can_compile = HAS_TRITON and not IS_INTERPRETED
    return is_nvidia and can_compile and torch.cuda.get_device_capability(device) >= capability


class Tiles(NamedTuple):
    """A launch config. A kernel gets each field for which it has a parameter, named in capitals.

    In a GEMM, `rows`, `cols` and `depth` are the tile's sizes along M, N and K.
    """

    rows: int = 1
    cols: int = 1
    depth: int = 1
    warps: int = 4
    stages: int = 1
    unroll: int = 1
    splits: int = 1
    """The number of K slices that warps share, where the output tile is too small (sliced-K)."""
    early: int = 0
    """The number of weight tiles loaded into registers while the previous kernel still runs."""
    prefetches: int = 0
    """The number of weight tiles prefetched into L2 during that time."""
    registers: int | None = None
    """The most registers of a thread, where fewer let more programs run at once."""

    def fitted(self, x: Tensor) -> "Tiles":
        """Return smaller tiles for 32-bit operands, or a GPU with less shared memory than Hopper.

        A launch with one stage keeps no operands in shared memory, so it needs no change.
        """
        if self.stages == 1 or (x.itemsize <= 2 and _has_hopper_shared_memory(x.device)):
            return self
        return Tiles(min(self.rows, 32), min(self.cols, 32), min(self.depth, 64), 4, 2)


def tiles_for(table: Mapping[Any, Tiles], count: float, x: Tensor) -> Tiles:
    """Look up the tiles for `count`. The table's keys are upper bounds, in rising order."""
    return next(tiles for most, tiles in table.items() if count <= most).fitted(x)


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


class TensorBundle:
    """A named tuple of tensors that several launches take as one argument, inspected only once."""

    def __init__(self, tensors: Any) -> None:
        self.tensors = tensors
        specialization, values = _specialization_and_values(tensors)
        self.specialization, self.values = tuple(specialization), tuple(values)


def _specialization_and_values(args: Iterable[Any]) -> tuple[list[Any], list[Any]]:
    """Return what Triton may specialize on, and the values that a compiled kernel is given."""
    specialization: list[Any] = []
    values: list[Any] = []
    for arg in args:
        if type(arg) is TensorBundle:
            specialization.append(arg.specialization)
            values.append(arg.values)
        elif isinstance(arg, Tensor):
            address, strides = arg.data_ptr(), arg.stride()
            specialization += arg.dtype, not address % 16, strides
            values.append((address, *strides))
        elif type(arg) is tuple:
            nested = _specialization_and_values(arg)
            specialization.append(tuple(nested[0]))
            values.append(tuple(nested[1]))
        else:
            specialization.append(arg)
            values.append(arg)
    return specialization, values


def as_triton_argument(arg: Any) -> Any:
    """Convert a tensor to the tuple that kernels take: its address, then its strides.

    All strides but the first are compile-time constants, which saves registers. So they must not
    vary with the batch. A tuple may hold tensors, tuples and constants, and is never empty.
    """
    if isinstance(arg, TensorBundle):
        return arg.tensors._make(map(as_triton_argument, arg.tensors))
    if type(arg) is tuple:
        kinds = Tensor, tuple
        return tuple(
            as_triton_argument(x) if isinstance(x, kinds) else tl.constexpr(x) for x in arg
        )
    if not isinstance(arg, Tensor):
        return arg
    strides = arg.stride()
    return arg, *strides[:1], *map(tl.constexpr, strides[1:])


def device_function(function: _Function) -> _Function:
    """Mark a function that kernels call."""
    return triton.jit(function)


def constexpr_function(function: _Function) -> _Function:
    """Mark a function of constants that kernels call at compile time."""
    return triton.constexpr_function(function)


class _DirectLauncher:
    """Launches a compiled kernel without Triton's dispatch, which takes several times as long."""

    def __init__(self, compiled: Any, device: int, constants: tuple[Any, ...]) -> None:
        self.compiled, self._device, self._constants = compiled, device, constants
        self._stream_of = triton.runtime.driver.active.get_current_stream

    def launch(self, grid: tuple[int, ...], values: list[Any]) -> None:
        kernel, stream = self.compiled, self._stream_of(self._device)
        x, y, z = (*grid, 1, 1)[:3]
        # The three Nones are the launch metadata and the two hooks that profilers use.
        kernel.run(
            x, y, z, stream, kernel.function, kernel.packed_metadata, None, None, None,
            *values, *self._constants,
        )  # fmt: skip


class Kernel:
    """A decorator that makes a function a Triton kernel with a low launch overhead.

    The function's parameters come in this order:

    1. tensors, or tuples of tensors and constants, annotated `tl.tuple`
    2. counts, annotated `tl.int32`, whose values never make Triton recompile
    3. constants, annotated `tl.constexpr`
    4. constants that are named after a field of `Tiles`, which `launch` fills in
    """

    def __init__(self, function: Callable[..., None]) -> None:
        def annotated(kind: Any) -> list[str]:
            return [name for name, each in parameters.items() if each.annotation is kind]

        parameters = inspect.signature(function).parameters
        self.name = function.__name__
        self.jitted = triton.jit(function, do_not_specialize=annotated(tl.int32))
        self._tensor_count = len(annotated(tl.tuple))
        constants = annotated(tl.constexpr)
        self._constant_names = [name for name in constants if name.lower() not in Tiles._fields]
        self._tile_fields = [name.lower() for name in constants if name.lower() in Tiles._fields]
        self._launchers: dict[tuple[Any, ...], _DirectLauncher | None] = {}

    def launch(self, grid: tuple[int, ...], tiles: Tiles, *args: Any, **constants: Any) -> None:
        """Launch with the tensors and counts as `args`, and the constants by keyword.

        The constants must be in the order of the kernel's parameters, since the cache key holds
        only their values. The first tensor must be on the current device.
        """
        if 0 in grid:
            return
        first, tensor_count = args[0][0] if type(args[0]) is tuple else args[0], self._tensor_count
        device = first.get_device()
        specialization, values = _specialization_and_values(args[:tensor_count])
        key = device, tiles, *specialization, *constants.values()
        if launcher := self._launchers.get(key):
            values += args[tensor_count:]
            return launcher.launch(grid, values)
        if [*constants] != self._constant_names:
            raise TypeError(f"{self.name} takes {self._constant_names}, not {[*constants]}.")
        fixed = *constants.values(), *(getattr(tiles, name) for name in self._tile_fields)
        compiled = self._launch_through_triton(grid, tiles, first.device, *args, *fixed)
        self._launchers[key] = compiled and _DirectLauncher(compiled, device, fixed)

    def _launch_through_triton(
        self, grid: tuple[int, ...], tiles: Tiles, device: torch.device, *args: Any
    ) -> Any:
        """Launch, and return the compiled kernel. The interpreter returns None."""
        try:
            return self.jitted[grid](
                *map(as_triton_argument, args),
                num_warps=tiles.warps,
                num_stages=tiles.stages,
                maxnreg=tiles.registers,
                launch_pdl=_uses_pdl(device),
            )
        except triton.OutOfResources as error:
            raise KernelTooLargeError(
                f"the kernel {self.name} needs more {error.name} than the GPU has "
                f"({error.required:,}, of {error.limit:,})."
            ) from None


@constexpr_function
def is_compiled() -> bool:
    return not IS_INTERPRETED


@constexpr_function
def supports_pdl() -> bool:
    """Whether the GPU has programmatic dependent launch (Hopper on). See `tiles.pdl_wait`."""
    return not IS_INTERPRETED and tl.target_info.cuda_capability_geq(9)


@functools.cache
def _uses_pdl(device: torch.device) -> bool:
    """Cache `supports_pdl` for `device`, which must be the current one."""
    return bool(supports_pdl())


@functools.cache
def _has_hopper_shared_memory(device: torch.device) -> bool:
    if device.type != "cuda":
        return True
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.shared_memory_per_block_optin >= _HOPPER_SHARED_BYTES
