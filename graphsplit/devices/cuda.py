"""CUDA graphs."""

import os
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from graphsplit import _torch, hazards
from graphsplit.devices.interface import Device, Pool, Replay

# Autotuning waits for the device, but only on a kernel's first call.
_AUTOTUNERS = (os.path.join("_inductor", "runtime"), os.path.join("triton", "runtime"))


@contextmanager
def _on_warning(text: str, handle: Callable[[], Any]) -> Iterator[None]:
    """Call `handle` in place of showing the warnings that contain `text`."""
    with warnings.catch_warnings():
        warnings.filterwarnings("always", f".*{text}")
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        show = warnings.showwarning

        def intercept(message: Any, *args: Any, **kwargs: Any) -> None:
            if text in str(message):
                handle()
            else:
                show(message, *args, **kwargs)

        warnings.showwarning = intercept
        yield


@contextmanager
def _sync_debug_mode(mode: str) -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class CudaDevice(Device):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        # torch hands out its streams in turn. High-priority ones are the least likely to be shared.
        self._capture_stream = torch.cuda.Stream(device, priority=-1)
        self._workspace_pool = torch.cuda.graph_pool_handle()
        self._last_stream = torch.cuda.current_stream(device)

    def is_free(self) -> bool:
        return super().is_free() and not torch.cuda.is_current_stream_capturing()

    def acquire(self) -> bool:
        if torch.cuda.is_current_stream_capturing() or not super().acquire():
            return False
        stream = torch.cuda.current_stream(self.device)
        if stream != self._last_stream:
            stream.wait_stream(self._last_stream)
            self._last_stream = stream
        return True

    @contextmanager
    def reporting_syncs(self) -> Iterator[None]:
        def report() -> None:
            files = [frame.filename for frame in traceback.extract_stack()]
            if not any(folder in file for file in files for folder in _AUTOTUNERS):
                hazards.report(hazards.HOST_SYNC)

        with _on_warning("called a synchronizing CUDA operation", report), _sync_debug_mode("warn"):
            yield

    @contextmanager
    def on_capture_stream(self) -> Iterator[None]:
        current = torch.cuda.current_stream(self.device)
        self._capture_stream.wait_stream(current)
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(self._capture_stream):
                yield
        finally:
            current.wait_stream(self._capture_stream)

    def prepare_blas(self) -> None:
        """Have cuBLAS make its workspaces in memory that is never given back.

        torch caches them by stream and frees them at will, while graphs keep their addresses.
        """
        with self.on_capture_stream():
            matrix = torch.ones(16, 16, device=self.device)
            product = torch.empty_like(matrix)
            with _torch.allocating_in_pool(self.device.index, self._workspace_pool, release=False):
                torch.mm(matrix, matrix, out=product)
                torch.addmm(matrix[0], matrix, matrix, out=product)

    def _new_pool(self) -> Pool:
        return CudaPool(self)

    def _is_usable(self, pool: Pool) -> bool:
        return isinstance(pool, CudaPool) and not pool.spoiled


class CudaPool(Pool):
    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        self._handle = torch.cuda.graph_pool_handle()
        self.spoiled = False
        # torch frees a pool with its last graph. Its RNG state must not be an inference tensor.
        with torch.inference_mode(False):
            self._keeper, _, _ = self._graph_of(lambda: ())

    def prepare(self) -> None:
        self._device.prepare_blas()

    @contextmanager
    def allocating(self) -> Iterator[None]:
        # The allocator reuses a block only on the stream that it was made on.
        index = self._device.device.index
        with self._device.on_capture_stream(), _torch.allocating_in_pool(index, self._handle):
            yield

    def _owner_of(self, tensor: Tensor) -> object:
        return None

    def _capture(
        self, body: Callable[..., Sequence[Any]], args: Sequence[Any]
    ) -> tuple[Replay | None, Sequence[Any]]:
        graph, results, is_empty = self._graph_of(lambda: body(*args))
        if is_empty:
            return None, results
        graph.replay()
        return graph.replay, results

    def _graph_of(self, work: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any, bool]:
        graph, empty = torch.cuda.CUDAGraph(), []
        with (
            self._device.on_capture_stream(),
            _on_warning("The CUDA Graph is empty", lambda: empty.append(True)),
        ):
            graph.capture_begin(self._handle, capture_error_mode="thread_local")
            try:
                results = work()
            except BaseException:
                with suppress(RuntimeError):
                    self._end(graph)
                raise
            self._end(graph)
        return graph, results, bool(empty)

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # CUDA gave up on the capture, and torch then skips its own cleaning up.
            self.spoiled = True
            with suppress(RuntimeError):
                _torch.stop_allocating_in_pool(self._device.device.index, self._handle)
            # Only a capture that ends well takes the random generator out of capture mode.
            blank = torch.cuda.CUDAGraph()
            blank.capture_begin(capture_error_mode="thread_local")
            blank.capture_end()
            raise
