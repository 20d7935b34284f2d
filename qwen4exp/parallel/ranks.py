"""One rank's view of its group: collectives, messages, and stopping together."""

import logging
import os
import threading
import time
import traceback
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch
import torch.distributed as dist

import graphsplit
from qwen4exp.errors import Qwen4ExpError, RankError
from qwen4exp.memory import free_bytes
from qwen4exp.ops.collectives import TensorParallelGroup, all_gather, padded_all_reduce, use_group
from qwen4exp.parallel.channel import ControlChannel, Shutdown
from qwen4exp.parallel.workers import Workers
from qwen4exp.settings import Settings

RANK_TIMEOUT = timedelta(minutes=30)
"""How long to wait for a live rank. One may load or compile far longer than another."""
_CAUSE_SECONDS = 2
_EXIT_SECONDS = 10
_DRAIN_SECONDS, _ABORT_SECONDS, _STUCK_SECONDS = 3, 5, 15
_WARMUP_SIZES = 2**10, 2**17, 2**23
_log = logging.getLogger("qwen4exp")


class Ranks:
    """What the engine needs of its group of ranks. This base class serves a single process."""

    def free_bytes(self, device: torch.device) -> int:
        """Return how many bytes each rank can take of its device."""
        return free_bytes(device)

    def use_collectives(self, capture_sizes: Sequence[int] = ()) -> AbstractContextManager[None]:
        return nullcontext()

    def all_min(self, value: int) -> int:
        return value

    def all_reduce(self, x: torch.Tensor) -> None:
        """Sum over all ranks, in place."""

    def require_same(self, what: str, *details: object) -> None:
        """Raise unless all ranks are about to do `what`, with equal `details`."""

    def check(self) -> None:
        """Raise if a rank has ended. What was computed since cannot be trusted."""


class DistributedRanks(Ranks):
    def __init__(self, rank: int, connections: Mapping[int, Connection], workers: Workers) -> None:
        self.rank, self.workers, self._process = rank, workers, os.getpid()
        self._channel = ControlChannel(connections, workers.describe_exit, self._on_shutdown)
        self._local_size = 1
        self._group: Any = None
        self._device = torch.device("cpu")
        self._shutdowns: list[Shutdown] = []
        """The shutdowns seen so far. The first is the cause of all others."""
        self._has_ended, self._is_idle = threading.Event(), threading.Event()
        self._is_idle.set()
        self._channel.listen()

    def form_group(self, store: "dist.Store", settings: Settings) -> None:
        """Create a process group of our own, and leave torch's default group to the user."""
        self._device, self._local_size = settings.device, settings.local_size
        size = settings.shard.size
        self._barrier(size)
        kind: Any = dist.ProcessGroupNCCL if self._device.type == "cuda" else dist.ProcessGroupGloo
        self._group = kind(store, self.rank, size, RANK_TIMEOUT)
        # NCCL takes memory for each algorithm at its first use, so that precedes the pool.
        with self.use_collectives():
            for elements in _WARMUP_SIZES if self._device.type == "cuda" else ():
                padded_all_reduce(torch.zeros(elements, device=self._device))

    def _barrier(self, size: int) -> None:
        """Wait for all ranks. Unlike a group's constructor, this notices a failed start."""
        if self.rank:
            self.send(None)
        for _ in range(1 if self.rank else size - 1):
            self.receive()
        if not self.rank:
            self.send(None)

    def use_collectives(self, capture_sizes: Sequence[int] = ()) -> AbstractContextManager[None]:
        return use_group(TensorParallelGroup(self._group, capture_sizes))

    def free_bytes(self, device: torch.device) -> int:
        return self.all_min(free_bytes(device) // (self._local_size if device.type == "cpu" else 1))

    def all_min(self, value: int) -> int:
        return min(self._gathered(value))

    def all_reduce(self, x: torch.Tensor) -> None:
        with self.use_collectives():
            padded_all_reduce(x)

    def require_same(self, what: str, *details: object) -> None:
        if len({*self._gathered(zlib.crc32(repr((what, details)).encode()))}) > 1:
            raise Qwen4ExpError(
                f"rank {self.rank} is about to {what}, but another rank is not. Give all ranks the "
                "same versions, checkpoint and options."
            )

    def _gathered(self, value: int) -> list[int]:
        with self.use_collectives():
            own = torch.tensor([[value]], device=self._device)
            values = all_gather(own, own.new_empty(1, self._group.size()))[0].tolist()
        if not all(shutdown.is_orderly for shutdown in self._shutdowns):
            self.check()
        return values

    def send(self, message: Any) -> None:
        """Send from rank 0 to all others, or from another rank to rank 0."""
        self.check()
        self._channel.send(message)

    def receive(self) -> Any:
        self.check()
        message = self._channel.receive()
        if isinstance(message, Shutdown):
            self._shutdowns.append(message)
            self.check()
        return message

    def check(self) -> None:
        if self._shutdowns:
            reason = self._shutdowns[0].reason
            raise RankError(f"{reason}, so all ranks have stopped. Start the model again.")

    @contextmanager
    def fail_together(self) -> Iterator[None]:
        """Stop all ranks if this block raises, since this rank would be out of step with them."""
        self._is_idle.clear()
        try:
            yield
        except BaseException as error:
            # A collective can fail before the message with its cause arrives.
            if isinstance(error, RuntimeError):
                self._has_ended.wait(_CAUSE_SECONDS)
            earlier = self._shutdowns[:1]
            is_explained = isinstance(error, graphsplit.GraphsplitError)
            if self.rank and not earlier and not is_explained:  # It is about to be killed.
                _log.exception("Rank %d has failed.", self.rank)
            why = str(error) if is_explained else repr(error)
            traceback.clear_frames(error.__traceback__)  # They may hold graphs. See `_end`.
            self._end(*earlier or [Shutdown(f"rank {self.rank} failed ({why.rstrip('.')})")])
            if earlier:
                self.check()
            raise
        finally:
            self._is_idle.set()

    def close(self) -> None:
        if os.getpid() == self._process:  # A fork runs its parent's finalizers too.
            self._end(Shutdown(f"rank {self.rank} has finished", is_orderly=True))

    def _end(self, shutdown: Shutdown) -> None:
        self._shutdowns.append(shutdown)
        group, self._group = self._group, None
        is_nccl = group is not None and self._device.type == "cuda"
        # This comes first, since queued collectives need the other ranks.
        is_stuck = is_nccl and not _drains(self._device)
        self._channel.send(shutdown)
        if is_stuck:
            self._exit()
        if is_nccl:
            graphsplit.drop_recordings()  # NCCL would wait for the graphs that hold its kernels.
            if shutdown.is_orderly:
                group.abort()
            else:  # Its error may still hold one.
                _in_background(group.abort).join(_ABORT_SECONDS)
        self.workers.end(_EXIT_SECONDS if shutdown.is_orderly else 0)

    def _on_shutdown(self, shutdown: Shutdown) -> None:
        """Handle a shutdown in the reader's thread, since the main one may be in a collective."""
        if shutdown.is_orderly and self.rank:
            return  # The steps that came before it are still to be taken.
        self._shutdowns.append(shutdown)
        self._has_ended.set()
        if self._shutdowns[0] is not shutdown:
            return
        if not shutdown.is_orderly:
            _log.error("Rank %d is stopping: %s.", self.rank, shutdown.reason)
            if self.rank:
                os._exit(1)
            self._channel.send(shutdown)
        with suppress(RuntimeError):  # Python is exiting already.
            _in_background(self._exit_if_stuck)

    def _exit_if_stuck(self) -> None:
        """Exit the process if its main thread stays busy after a shutdown.

        Aborting NCCL from here could deadlock with the waiting thread, or with torch's watchdog.
        """
        while self._is_idle.wait(_STUCK_SECONDS):
            if self._group is None:
                return
            time.sleep(1)
        self._exit()

    def _exit(self) -> NoReturn:
        reason = self._shutdowns[0].reason
        _log.error("Rank %d cannot leave its work, so its process ends: %s.", self.rank, reason)
        self.workers.end(0)
        os._exit(1)


def _drains(device: torch.device) -> bool:
    stream, deadline = torch.cuda.current_stream(device), time.monotonic() + _DRAIN_SECONDS
    with suppress(RuntimeError):  # A CUDA error, which no later call would survive either.
        while time.monotonic() < deadline:
            if stream.query():
                return True
            time.sleep(0.01)
    return False


def _in_background(function: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    return thread
