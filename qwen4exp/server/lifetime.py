"""A server's life: listen, load, serve, and finish what is running."""

import asyncio
import atexit
import gc
import ipaddress
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI

from qwen4exp.chat.template import chat_prompt, merged_variables
from qwen4exp.checkpoint.sources import Source
from qwen4exp.engine.core import Engine
from qwen4exp.engine.lockstep import Follower
from qwen4exp.engine.prompts import Prompt
from qwen4exp.engine.requests import Sampling
from qwen4exp.engine.startup import Language, start
from qwen4exp.errors import Qwen4ExpError
from qwen4exp.server.app import Api, Terms
from qwen4exp.server.defaults import Defaults
from qwen4exp.server.errors import ApiError
from qwen4exp.server.input_processor import Preparer
from qwen4exp.server.service import Service
from qwen4exp.settings import Settings

_GRACE_SECONDS = 10
"""For clients that have stopped sending or reading, once the engine has nothing left to do."""
# Longer than clients keep an idle connection, so that none is closed as a call sets out on it.
_KEEP_ALIVE_SECONDS = 75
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


def serve(
    find: Callable[[], Source],
    defaults_for: Callable[[Source], Defaults],
    settings: Settings,
    terms: Terms,
    host: str,
    port: int,
) -> None:
    """In the main thread. `find` may be a long download."""
    if settings.shard.rank:
        return _follow(find(), settings)
    listening, api = Listening(host, port), Api(terms)
    listening.start(api.app)
    if not listening.is_loopback and terms.api_key is None:
        _log.warning("Anyone who can reach %s may use it. Set --api-key.", listening.url)
    print(f"Loading, for {listening.url}", file=sys.stderr)
    source = find()
    language, defaults = Language.of(source), defaults_for(source)
    if variables := merged_variables(defaults.template_variables, {}):  # A bad one shows now.
        chat_prompt([{"role": "user", "content": "Hi"}], language.tokenizer, variables)
    engine = start(source, settings)
    _rehearse(engine)
    preparer = Preparer(engine, language, defaults)
    gc.freeze()  # Or each full collection would stall every stream, to walk torch and the tapes.
    # Frozen objects would outlive the interpreter, and Triton's bindings report those as leaks.
    atexit.register(gc.unfreeze)
    signals = Signals(listening.stop_accepting, 2 * _GRACE_SECONDS)
    api.open(service := Service(engine, listening.loop), preparer)
    reply = min(defaults.max_tokens(0, True, engine), engine.max_len)
    print(
        f"Ready on {listening.url}: {engine.pool.slots:,} requests at once, of up to "
        f"{engine.max_len:,} tokens. By default, a reply has up to {reply:,}.",
        file=sys.stderr,
    )
    try:
        _work(service, listening, signals)
    except Exception as error:
        _turn_away(service, listening, ApiError(500, f"the engine has stopped: {error}"))
        raise
    if signals.count > 1:
        _turn_away(service, listening, ApiError(503, "the server was told to stop at once."))


def _rehearse(engine: Engine) -> None:
    """Without graphs, compiling waits for the first calls. So does loading the sort's kernels."""
    prompt = Prompt([0] * min(3, engine.max_len - 1))
    engine.complete([engine.request(prompt, Sampling(max_tokens=3, temperature=1, seed=0))])
    engine.drafted = engine.accepted = 0


def _work(service: Service, listening: Listening, signals: Signals) -> None:
    needed = time.monotonic()
    while listening.is_open and signals.count < 2:
        is_needed = not (signals.count and service.is_idle)
        service.turn()
        if is_needed:
            needed = time.monotonic()
        elif service.is_idle and time.monotonic() > needed + _GRACE_SECONDS:
            return


def _turn_away(service: Service, listening: Listening, error: ApiError) -> None:
    listening.stop_accepting()
    deadline = time.monotonic() + _GRACE_SECONDS
    while listening.is_open and time.monotonic() < deadline:
        service.refuse(error)


def _follow(source: Source, settings: Settings) -> None:
    engine = start(source, settings)
    assert isinstance(engine, Follower)
    for number in STOPPING:  # torchrun sends them to all ranks, but rank 0 decides when to stop.
        signal.signal(number, signal.SIG_IGN)
    engine.follow_to_the_end()
