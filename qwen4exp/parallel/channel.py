"""The control channel from rank 0 to each other rank. It carries steps, and detects exits.

A collective cannot detect them: NCCL waits forever for a dead rank, inside a kernel. So a thread on
each rank reads the connections, which the system closes however a process ends.
"""

import os
import pickle
import queue
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

_open: "weakref.WeakSet[Connection]" = weakref.WeakSet()


def _close_in_a_fork() -> None:
    """Close a forked child's copies of the connections, which would hide this process's exit."""
    for connection in _open:
        connection.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_a_fork)


class Shutdown(NamedTuple):
    """The last message on a connection."""

    reason: str
    is_orderly: bool = False


class ControlChannel:
    def __init__(
        self,
        connections: Mapping[int, Connection],
        describe_exit: Callable[[int], str],
        on_shutdown: Callable[[Shutdown], None],
    ) -> None:
        """`connections` is keyed by the other end's rank. `on_shutdown` runs in another thread."""
        self._connections, self._describe_exit, self._on_shutdown = (
            connections,
            describe_exit,
            on_shutdown,
        )
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._sending = threading.RLock()

    def listen(self) -> None:
        _open.update(self._connections.values())
        for rank in self._connections:
            threading.Thread(target=self._read, args=(rank,), daemon=True).start()

    def send(self, message: Any) -> None:
        # `Connection.send` would move tensors to shared memory, which other machines lack.
        data = pickle.dumps(message)
        with self._sending:
            for connection in self._connections.values():
                with suppress(OSError):  # Its reader reports that.
                    connection.send_bytes(data)

    def receive(self) -> Any:
        return self._inbox.get()

    def _read(self, rank: int) -> None:
        message = None
        while not isinstance(message, Shutdown):
            try:
                message = pickle.loads(self._connections[rank].recv_bytes())
            except (EOFError, OSError):
                message = Shutdown(f"rank {rank} {self._describe_exit(rank)}")
            except Exception as error:
                message = Shutdown(f"a message of rank {rank} cannot be read ({error!r})")
            if isinstance(message, Shutdown):
                self._on_shutdown(message)
            self._inbox.put(message)
