"""uvicorn on a port, in a thread of its own, which leaves signals to the engine's."""

import asyncio
import ipaddress
import socket
import threading

import uvicorn
from fastapi import FastAPI

from qwen4exp.errors import Qwen4ExpError

# Longer than clients keep an idle connection, so that none is closed as a call sets out on it.
_KEEP_ALIVE_SECONDS = 75


class Listening:
    """The port is taken at once, so that a clash shows before the weights are read."""

    def __init__(self, host: str, port: int) -> None:
        try:
            family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
            bound = socket.create_server(address, family=family, backlog=2048)
        except (OSError, UnicodeError) as error:
            raise Qwen4ExpError(
                f"cannot listen on {host!r:.200}, port {port}: {error}. Choose another --host or "
                "--port."
            ) from None
        # asyncio turns Nagle's algorithm off only if the socket names its protocol.
        self._socket = socket.socket(family, bound.type, socket.IPPROTO_TCP, bound.detach())
        ip, port, *_ = self._socket.getsockname()
        self.url = f"http://[{ip}]:{port}" if ":" in ip else f"http://{ip}:{port}"
        self.is_loopback = ipaddress.ip_address(ip).is_loopback

    def start(self, app: FastAPI) -> None:
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_level="warning",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        self._server, self.loop = uvicorn.Server(config), asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="http", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._server.serve([self._socket]))

    @property
    def is_open(self) -> bool:
        return self._thread.is_alive()

    def stop_accepting(self) -> None:
        """It closes when the calls under way have been answered."""
        self._server.should_exit = True
