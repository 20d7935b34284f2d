"""Bring the ranks together: start them from this process, or find those that torchrun started."""

import itertools
import os
import pickle
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener, Pipe
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from qwen4exp.errors import Qwen4ExpError
from qwen4exp.parallel.ranks import PATIENCE, Ranks
from qwen4exp.settings import Settings

_LOOPBACK = "127.0.0.1"
# A machine that vanishes closes no connection. With these, that is found within a minute.
_KEEPALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
_launches = itertools.count()


class Job(NamedTuple):
    """What a worker is sent first."""

    source: Any
    settings: Settings
    store_path: str


def launch(source: Any, settings: Settings) -> Ranks:
    """`source` is passed on to any workers."""
    return _join(settings) if settings.is_under_torchrun else _spawn(source, settings)


def take_job(rank: int, descriptor: int) -> tuple[Job, Ranks]:
    """In a worker."""
    ranks = Ranks(rank, {0: Connection(descriptor)}, {})
    with ranks.together():
        job: Job = ranks.receive()
        job.settings.become(rank)
        _form_local_group(ranks, job)
    return job, ranks


def _spawn(source: Any, settings: Settings) -> Ranks:
    try:
        pickle.dumps(settings)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise Qwen4ExpError(
            f"an option cannot be sent to the other ranks: {error}. Use torchrun, where each rank "
            "runs your script."
        ) from None
    connections, workers = {}, {}
    for rank in range(1, settings.shard.size):
        connections[rank], theirs = Pipe()
        with theirs:
            workers[rank] = _start_worker(rank, theirs.fileno(), settings.shard.size)
    ranks = Ranks(0, connections, workers)
    with ranks.together(), tempfile.TemporaryDirectory(prefix="qwen4exp-") as folder:
        ranks.send(job := Job(source, settings, os.path.join(folder, "store")))
        _form_local_group(ranks, job)
    return ranks


def _start_worker(rank: int, descriptor: int, size: int) -> "subprocess.Popen[bytes]":
    """multiprocessing would run the user's script again."""
    threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // size))}
    path = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "qwen4exp.worker", str(rank), str(descriptor)],
        env=threads | os.environ | path,
        stdin=subprocess.DEVNULL,
        pass_fds=[descriptor],
        start_new_session=True,  # So that Ctrl-C reaches rank 0 alone.
    )


def _form_local_group(ranks: Ranks, job: Job) -> None:
    with _on_loopback():
        # Without a count of users, the store leaves its file to the folder's owner.
        store = dist.FileStore(job.store_path, -1)
        ranks.form_group(store, job.settings.shard.size, job.settings.device)


@contextmanager
def _on_loopback() -> Iterator[None]:
    """By default, both backends would listen on the network."""
    names = {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"} - os.environ.keys()
    os.environ.update(dict.fromkeys(names, "lo" if sys.platform == "linux" else "lo0"))
    try:
        yield
    finally:
        for name in names:
            del os.environ[name]


def _join(settings: Settings) -> Ranks:
    shared, rank, size = next(dist.rendezvous("env://", timeout=PATIENCE))
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = dist.PrefixStore(f"qwen4exp/{restarts}/{next(_launches)}", shared)
    is_one_machine = os.environ.get("LOCAL_WORLD_SIZE") == str(size)
    if rank:
        host = _LOOPBACK if is_one_machine else os.environ["MASTER_ADDR"]
        connections = {0: _connect(store, host, rank)}
    else:
        connections = _accept(store, _LOOPBACK if is_one_machine else "", size)
    ranks = Ranks(rank, connections, {})
    with ranks.together():
        ranks.form_group(store, size, settings.device)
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
