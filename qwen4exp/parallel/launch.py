"""Bring the ranks together: start them from this process, or find those that torchrun started."""

import itertools
import logging
import os
import pickle
import secrets
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from qwen4exp.errors import Qwen4ExpError
from qwen4exp.parallel.ranks import RANK_TIMEOUT, DistributedRanks
from qwen4exp.parallel.workers import Workers
from qwen4exp.settings import Settings

_LOOPBACK = "127.0.0.1"
# A machine that vanishes closes no connection. With these, that is found within a minute.
_KEEPALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
_QUIET_SECONDS = 15
_log = logging.getLogger("qwen4exp")
_launches = itertools.count()


class WorkerInit(NamedTuple):
    """The first message that a worker gets."""

    source: Any
    settings: Settings
    store_path: str


def launch(source: Any, settings: Settings) -> DistributedRanks:
    """Start or join the other ranks. `source` is passed on to any workers."""
    return _join(settings) if settings.is_under_torchrun else _spawn(source, settings)


def init_worker(rank: int, descriptor: int) -> tuple[WorkerInit, DistributedRanks]:
    """Connect a worker to rank 0, and form the process group."""
    ranks = DistributedRanks(rank, {0: Connection(descriptor)}, Workers())
    with ranks.fail_together():
        init: WorkerInit = ranks.receive()
        init = init._replace(settings=init.settings.as_rank(rank))
        _make_current(init.settings.device)
        _form_local_group(ranks, init)
    return init, ranks


def _spawn(source: Any, settings: Settings) -> DistributedRanks:
    try:
        pickle.dumps(settings)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise Qwen4ExpError(
            f"an option cannot be sent to the other ranks: {error}. Use torchrun, where each rank "
            "runs your script."
        ) from None
    workers, size = Workers(), settings.shard.size
    connections = {rank: workers.start(rank, size) for rank in range(1, size)}
    ranks = DistributedRanks(0, connections, workers)
    with ranks.fail_together():
        ranks.send(init := WorkerInit(source, settings, workers.store_path()))
        _form_local_group(ranks, init)
    return ranks


def _form_local_group(ranks: DistributedRanks, init: WorkerInit) -> None:
    with _on_loopback():
        # Without a count of users, the store leaves its file to the folder's owner.
        store = dist.FileStore(init.store_path, -1)
        ranks.form_group(store, init.settings)


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Bind gloo and NCCL to the loopback interface. By default they listen on the network."""
    names = {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"} - os.environ.keys()
    os.environ.update(dict.fromkeys(names, "lo" if sys.platform == "linux" else "lo0"))
    try:
        yield
    finally:
        for name in names:
            del os.environ[name]


def _make_current(device: torch.device) -> None:
    """Set the current GPU, or a stray call would give this process a context on GPU 0 too."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


@contextmanager
def _warn_if_slow(notice: str) -> Iterator[None]:
    timer = threading.Timer(_QUIET_SECONDS, _log.warning, [notice])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _join(settings: Settings) -> DistributedRanks:
    rank, size = settings.shard.rank, settings.shard.size
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    is_one_machine = settings.local_size == size
    _make_current(settings.device)
    with _warn_if_slow(
        f"Rank {rank} is waiting for all {size} of torchrun's processes to make this model. "
        "For a model of its own, pass tensor_parallel_size=1."
    ):
        shared, *_ = next(dist.rendezvous("env://", timeout=RANK_TIMEOUT))
        store = dist.PrefixStore(f"qwen4exp/{restarts}/{next(_launches)}", shared)
        if rank:
            host = _LOOPBACK if is_one_machine else os.environ["MASTER_ADDR"]
            connections = {0: _connect(store, host, rank)}
        else:
            connections = _accept(store, _LOOPBACK if is_one_machine else "", size)
    ranks = DistributedRanks(rank, connections, Workers())
    with ranks.fail_together():
        ranks.form_group(store, settings)
    return ranks


def _accept(store: "dist.Store", host: str, size: int) -> dict[int, Connection]:
    connections: dict[int, Connection] = {}
    key = secrets.token_hex(32)
    with Listener((host, 0), backlog=size, authkey=key.encode()) as listener:
        store.set("address", f"{listener.address[1]} {key}")
        store.wait([f"rank {rank}" for rank in range(1, size)])  # Unlike `accept`, it times out.
        while len(connections) < size - 1:
            try:
                connection = _tuned(listener.accept())
            except (AuthenticationError, EOFError, ConnectionError):
                continue
            connections[int(connection.recv_bytes())] = connection
    return connections


def _connect(store: "dist.Store", host: str, rank: int) -> Connection:
    port, key = store.get("address").split()
    store.set(f"rank {rank}", "")
    connection = _tuned(Client((host, int(port)), authkey=key))
    connection.send_bytes(str(rank).encode())
    return connection


def _tuned(connection: Connection) -> Connection:
    with socket.socket(fileno=os.dup(connection.fileno())) as same:
        same.setblocking(True)
        same.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        same.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name in filter(vars(socket).__contains__, _KEEPALIVE):
            same.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])
    return connection
