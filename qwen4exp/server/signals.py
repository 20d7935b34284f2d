"""SIGTERM and Ctrl-C, heard even while the main thread waits for a GPU or a rank that is stuck."""

import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable

STOPPING = signal.SIGTERM, signal.SIGINT
_log = logging.getLogger("qwen4exp")


class Signals:
    def __init__(self, on_first: Callable[[], None], seconds_after_second: float) -> None:
        """`on_first` runs in another thread. So long after the second, the process exits."""
        self.count = 0
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        signal.set_wakeup_fd(self._writer.fileno())
        for number in STOPPING:
            signal.signal(number, lambda *_: None)
        arguments = on_first, seconds_after_second
        threading.Thread(target=self._listen, args=arguments, daemon=True).start()

    def _listen(self, on_first: Callable[[], None], seconds: float) -> None:
        self._wait()
        on_first()
        print("Finishing the running requests. A second signal ends them.", file=sys.stderr)
        self._wait()
        time.sleep(seconds)
        _log.error("The engine does not stop, so the process is ended.")
        os._exit(1)

    def _wait(self) -> None:
        while self._reader.recv(1)[0] not in STOPPING:
            pass
        self.count += 1
