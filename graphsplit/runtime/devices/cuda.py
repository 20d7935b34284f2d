"""CUDA graphs: their capture, their memory pools, and the side streams that run through them."""

import functools
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from graphsplit import _torch
from graphsplit.analysis import hazards
from graphsplit.analysis.patching import Patches
from graphsplit.runtime.devices.interface import Capture, Device, Pool, Replay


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
    """One GPU, with the stream that its graphs are captured on."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        # torch hands out its streams in turn. High-priority ones are the least likely to be shared.
        self._capture_stream = torch.cuda.Stream(device, priority=-1)
        self._workspace_pool = torch.cuda.graph_pool_handle()
        self._last_stream = torch.cuda.current_stream(device)
        self._side_streams: dict[int, torch.cuda.Stream] = {}
        """The side streams that models have used. Each has cuBLAS workspaces of its own."""
        self.open_capture: CudaCapture | None = None

    def _acquire_stream(self) -> bool:
        if _torch.is_stream_capturing():
            return False
        if _torch.current_stream_id(self.device.index) != self._last_stream.stream_id:
            stream = torch.cuda.current_stream(self.device)
            stream.wait_stream(self._last_stream)
            self._last_stream = stream
        return True

    @contextmanager
    def reporting_syncs(self) -> Iterator[None]:
        report = functools.partial(hazards.report, hazards.HOST_SYNC)
        with (
            _on_warning("called a synchronizing CUDA operation", report),
            _sync_debug_mode("warn"),
            Patches() as patches,
        ):
            patches.add(torch.cuda.set_stream, self._set_stream)
            yield

    def _set_stream(self, proceed: Callable[..., None], stream: Any) -> None:
        proceed(stream)
        self.note_launch()

    def note_launch(self) -> None:
        stream_id = _torch.current_stream_id(self.device.index)
        known = (0, self._last_stream.stream_id, self._capture_stream.stream_id)
        if stream_id not in known and stream_id not in self._side_streams:
            self._side_streams[stream_id] = torch.cuda.current_stream(self.device)

    def saved_state(self) -> Callable[[], None]:
        stream, index = torch.cuda.current_stream(self.device), torch.cuda.current_device()
        sync_mode = torch.cuda.get_sync_debug_mode()

        def recover() -> None:
            if self.open_capture is not None:
                with torch.cuda.stream(self._capture_stream):
                    self.open_capture.abandon()
            torch.cuda.set_stream(stream)
            torch.cuda.set_device(index)
            stream.wait_stream(self._capture_stream)
            if torch.cuda.get_sync_debug_mode() != sync_mode:
                torch.cuda.set_sync_debug_mode(sync_mode)

        return recover

    def is_capture_error(self, error: Exception) -> bool:
        return isinstance(error, RuntimeError)

    @contextmanager
    def on_capture_stream(self) -> Iterator[None]:
        """Run this block on the capture stream, in order with the work of the current stream."""
        current = torch.cuda.current_stream(self.device)
        self._capture_stream.wait_stream(current)
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(self._capture_stream):
                yield
        finally:
            current.wait_stream(self._capture_stream)

    def prepare_recording(self) -> None:
        """Free cached memory if the GPU is short of it, and set up cuBLAS for a capture."""
        # A capture cannot take memory from the allocator's cache, nor have it freed.
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        if torch.cuda.mem_get_info(self.device)[0] < 2 * cached:
            torch.cuda.empty_cache()
        self._prepare_blas()
        # A workspace that an eager run has made is in other memory, and torch can only free all.
        if self._side_streams and len(self._workspace_sizes()) > 1:
            _torch.free_blas_workspaces()
            self._prepare_blas()

    def _prepare_blas(self) -> None:
        """Have cuBLAS make each stream's workspaces in memory that is never given back.

        torch caches them by stream and frees them at will, while graphs keep their addresses.
        """
        index, pool = self.device.index, self._workspace_pool
        current = torch.cuda.current_stream(self.device)
        for stream in (self._capture_stream, *self._side_streams.values()):
            stream.wait_stream(current)  # A replay may still be using them.
            with torch.cuda.device(self.device), torch.cuda.stream(stream):
                matrix = torch.ones(16, 16, dtype=torch.float, device=self.device)
                product = torch.empty_like(matrix)
                with _torch.allocating_in_pool(index, pool, release=False):
                    torch.mm(matrix, matrix, out=product)
                    torch.addmm(matrix[0], matrix, matrix, out=product)
            current.wait_stream(stream)

    def _workspace_sizes(self) -> set[int]:
        """Return the distinct amounts of memory that the streams have in the workspace pool."""
        streams = self._capture_stream, *self._side_streams.values()
        segments = _segments_of(self._workspace_pool)
        return {
            sum(x["requested_size"] for x in segments if x["stream"] == stream.cuda_stream)
            for stream in streams
        }

    def _new_pool(self) -> Pool:
        return CudaPool(self)

    def _is_usable(self, pool: Pool) -> bool:
        return isinstance(pool, CudaPool) and not pool.is_broken


class CudaPool(Pool):
    """A private pool of torch's caching allocator."""

    def __init__(self, device: CudaDevice) -> None:
        self.device = device
        self.handle = torch.cuda.graph_pool_handle()
        self.is_broken = False
        """Whether a capture has failed in this pool, so that later recordings need a new one."""
        # torch frees a pool with its last graph. Its RNG state must not be an inference tensor.
        with torch.inference_mode(False):
            self._keep_alive_graph = CudaCapture(self)
            self._keep_alive_graph.begin()
            self._keep_alive_graph.end()

    def size(self) -> int:
        return sum(segment["total_size"] for segment in _segments_of(self.handle))

    def capture(self, keep: Callable[[Any], Any]) -> Capture:
        self.device.prepare_recording()
        return CudaCapture(self)

    @contextmanager
    def allocating(self) -> Iterator[None]:
        # The allocator reuses a block only on the stream that it was made on.
        index = self.device.device.index
        with self.device.on_capture_stream(), _torch.allocating_in_pool(index, self.handle):
            yield

    def _owner_of(self, tensor: Tensor) -> object:
        """Return the storage of a host tensor on a tape, such as a constant or a padded result."""
        return None if tensor.device == self.device.device else tensor.untyped_storage()


class CudaCapture(Capture):
    """A capture into `torch.cuda.CUDAGraph`s that share one pool."""

    def __init__(self, pool: CudaPool) -> None:
        # The pool holds one of these, and must not wait for the garbage collector.
        self._pool, self._device = weakref.ref(pool), pool.device
        self._open_pool: CudaPool | None = None
        """The pool, while a graph is open. After Ctrl-C, nothing else may hold it."""
        self._streams = SideStreams(pool.device.device)

    def begin(self) -> None:
        self._graph, self._open_pool = torch.cuda.CUDAGraph(), self._pool()
        self._device.open_capture = self
        assert self._open_pool is not None
        with ExitStack() as stack:
            stack.enter_context(self._device.on_capture_stream())
            self._graph.capture_begin(self._open_pool.handle, capture_error_mode="thread_local")
            self._on_capture_stream = stack.pop_all()
        self._streams.fork()

    def launched(self, function: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> None:
        self._streams.note_current()

    def end(self) -> Replay | None:
        if not self._close():
            return None
        self._graph.replay()
        return self._graph.replay

    def abort(self) -> None:
        with suppress(RuntimeError):
            self._close()

    def abandon(self) -> None:
        """End a capture that was interrupted at any point. Call this on the capture stream."""
        if _torch.is_stream_capturing():
            with suppress(RuntimeError, AttributeError):
                self._streams.join()
            with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
                self._end_capture()
        self._mark_closed()

    def _close(self) -> bool:
        """End the capture, and return whether the graph holds any work."""
        empty: list[bool] = []
        with (
            self._on_capture_stream,
            _on_warning("The CUDA Graph is empty", lambda: empty.append(True)),
        ):
            try:
                self._streams.join()
            finally:
                self._end_capture()
        return not empty

    def _end_capture(self) -> None:
        pool = self._open_pool
        assert pool is not None
        try:
            self._graph.capture_end()
        except RuntimeError:
            # CUDA gave up on the capture, and torch then skips its own cleaning up.
            pool.is_broken = True
            with suppress(RuntimeError):
                _torch.stop_allocating_in_pool(self._device.device.index, pool.handle)
            # Only a capture that ends well takes the random generator out of capture mode.
            _capture_empty_graph()
            self._mark_closed()
            raise
        # This is in no `finally`, since an interrupt may have kept the capture from ending.
        self._mark_closed()

    def _mark_closed(self) -> None:
        self._device.open_capture = self._open_pool = None


def _segments_of(pool: Any) -> list[dict[str, Any]]:
    return [x for x in torch.cuda.memory_snapshot() if (*x["segment_pool_id"],) == pool]


def _capture_empty_graph() -> None:
    with torch.inference_mode(False), _on_warning("The CUDA Graph is empty", lambda: None):
        blank = torch.cuda.CUDAGraph()
        blank.capture_begin(capture_error_mode="thread_local")
        blank.capture_end()


class SideStreams:
    """The model's side streams, carried from one CUDA graph of a recording to the next.

    A graph can end only when all its streams are joined. So they are joined at each break, and
    forked again after it. That orders more work than the model asked for, and never less.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._side_streams: dict[int, torch.cuda.Stream] = {}
        self._current_at_join: torch.cuda.Stream | None = None
        self._graphs_ended = 0
        self._events: dict[torch.cuda.Event, int] = {}
        """The graph that each event was last recorded in. A weak reference would crash."""

    def fork(self) -> None:
        """Fork the side streams. Call this on the capture stream, once its capture has begun."""
        self._main = torch.cuda.current_stream(self._device)
        for side in self._side_streams.values():
            side.wait_stream(self._main)
        if self._current_at_join is not None:
            torch.cuda.set_stream(self._current_at_join)
        self._patches = Patches().__enter__()
        self._patches.add(torch.cuda.Event.record, self._record)
        self._patches.add(torch.cuda.Event.wait, self._wait)
        self._patches.add(torch.cuda.set_stream, self._set_stream)

    def join(self) -> None:
        """Make the capture stream wait for the side streams, so that the graph can end."""
        self._patches.__exit__()
        self._graphs_ended += 1
        self._current_at_join = torch.cuda.current_stream(self._device)
        torch.cuda.set_stream(self._main)
        for side in self._side_streams.values():
            self._main.wait_stream(side)

    def note_current(self) -> None:
        """Track the current stream, and report a hazard if it is outside the capture.

        This finds the streams that are used through `torch.Stream`, whose methods cannot be
        patched.
        """
        if not self._is_known(_torch.current_stream_id(self._device.index)):
            if not _torch.is_stream_capturing():
                hazards.report(
                    "it runs on a stream that has not waited for the model's own.",
                    "call `wait_stream` on it first.",
                )
            side = torch.cuda.current_stream(self._device)
            self._side_streams[side.stream_id] = side

    def _is_known(self, stream_id: int) -> bool:
        return stream_id == self._main.stream_id or stream_id in self._side_streams

    def _adopt(self, stream: Any) -> None:
        """Fork a stream that the model uses for the first time."""
        if stream is not None and not self._is_known(stream.stream_id):
            self._side_streams[stream.stream_id] = stream
            stream.wait_stream(self._main)

    def _set_stream(self, proceed: Callable[..., None], stream: Any) -> None:
        self._adopt(stream)
        proceed(stream)

    def _record(self, proceed: Callable[..., None], event: Any, stream: Any = None) -> None:
        self._adopt(stream)
        self._events[event] = self._graphs_ended
        proceed(event, stream)

    def _wait(self, proceed: Callable[..., None], event: Any, stream: Any = None) -> None:
        self._adopt(stream)
        # What an earlier graph did is complete, and its events mean nothing in this one.
        if self._events.get(event, self._graphs_ended) == self._graphs_ended:
            proceed(event, stream)
