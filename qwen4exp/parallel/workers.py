"""The processes that rank 0 starts for the other ranks."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

import torch

_MODULE = "qwen4exp.engine.worker"


class Workers:
    def __init__(self) -> None:
        self.processes: dict[int, subprocess.Popen[bytes]] = {}
        self._folder: str | None = None

    def store_path(self) -> str:
        """Return a path that outlives the workers, since NCCL keeps reading the store's file."""
        self._folder = tempfile.mkdtemp(prefix="qwen4exp-")
        return os.path.join(self._folder, "store")

    def start(self, rank: int, size: int) -> Connection:
        """Start a worker with `subprocess`. `multiprocessing` would rerun the user's script."""
        threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // size))}
        path = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        ours, theirs = Pipe()
        with theirs:
            self.processes[rank] = subprocess.Popen(
                [sys.executable, "-P", "-m", _MODULE, str(rank), str(theirs.fileno())],
                env=threads | os.environ | path,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # So that Ctrl-C reaches rank 0 alone.
            )
        return ours

    def end(self, seconds: float) -> None:
        """Give the workers `seconds` to exit, and then kill them."""
        deadline = time.monotonic() + seconds
        for process in self.processes.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
            process.kill()
            process.wait()
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)

    def describe_exit(self, rank: int) -> str:
        with suppress(KeyError, ValueError, subprocess.TimeoutExpired):
            if (status := self.processes[rank].wait(1)) >= 0:
                return f"exited with status {status}"
            hint = ", as it is when memory runs out" * (-status == signal.SIGKILL)
            return f"was killed by {signal.Signals(-status).name}{hint}"
        return "died, or its connection was lost"
