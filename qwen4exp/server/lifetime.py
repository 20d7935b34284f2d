"""Start and stop the server: listen, load, serve, and finish the running requests on a signal."""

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
from qwen4exp.checkpoint.sources import ModelSource
from qwen4exp.engine.core import EngineCore
from qwen4exp.engine.lockstep import Follower
from qwen4exp.engine.prompts import Placeholder, Prompt
from qwen4exp.engine.requests import SamplingParams
from qwen4exp.engine.startup import TokenizerInfo, start
from qwen4exp.errors import Qwen4ExpError
from qwen4exp.media.processor import MediaProcessor
from qwen4exp.server.app import Api, ServerOptions
from qwen4exp.server.defaults import Defaults
from qwen4exp.server.errors import ApiError
from qwen4exp.server.input_processor import InputProcessor
from qwen4exp.server.service import EngineService
from qwen4exp.settings import Settings

_GRACE_SECONDS = 10
"""How long to wait for stalled clients, once the engine has nothing left to do."""
# This outlasts clients' idle connections, so that none is closed just as a call starts on it.
_KEEP_ALIVE_SECONDS = 75
_STOP_SIGNALS = signal.SIGTERM, signal.SIGINT
_log = logging.getLogger("qwen4exp")


class StopSignals:
    """Counts SIGTERM and Ctrl-C, even while the main thread waits for a stuck GPU or rank."""

    def __init__(self, on_first: Callable[[], None], seconds_after_second: float) -> None:
        """`on_first` runs in another thread. The process exits a set time after a second signal."""
        self.count = 0
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        signal.set_wakeup_fd(self._writer.fileno())
        for number in _STOP_SIGNALS:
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
        while self._reader.recv(1)[0] not in _STOP_SIGNALS:
            pass
        self.count += 1


class HttpServer:
    """Runs uvicorn in a thread of its own, which leaves signals to the engine's thread.

    It binds the port at once, so that a clash shows before the weights are read.
    """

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
        """Stop taking calls. The server closes once the open ones are answered."""
        self._server.should_exit = True


def serve(
    find: Callable[[], ModelSource],
    defaults_for: Callable[[ModelSource], Defaults],
    settings: Settings,
    options: ServerOptions,
    host: str,
    port: int,
) -> None:
    """Serve until stopped. Call this in the main thread. `find` may be a long download."""
    if settings.shard.rank:
        return _follow(find(), settings)
    http, api = HttpServer(host, port), Api(options)
    http.start(api.app)
    if not http.is_loopback and options.api_key is None:
        _log.warning("Anyone who can reach %s may use it. Set --api-key.", http.url)
    print(f"Loading, for {http.url}", file=sys.stderr)
    source = find()
    tokenizer_info, defaults = TokenizerInfo.of(source), defaults_for(source)
    if variables := merged_variables(defaults.template_variables, {}):  # A bad one shows now.
        chat_prompt([{"role": "user", "content": "Hi"}], tokenizer_info.tokenizer, variables)
    engine = start(source, settings)
    _warm_up(engine)
    input_processor = InputProcessor(engine, tokenizer_info, defaults)
    media_processor = MediaProcessor(source.config, source.folder, settings)
    media_processor.load_early()
    gc.freeze()  # Or each full collection would stall every stream, to walk torch and the tapes.
    # Frozen objects would outlive the interpreter, and Triton's bindings report those as leaks.
    atexit.register(gc.unfreeze)
    signals = StopSignals(http.stop_accepting, 2 * _GRACE_SECONDS)
    api.open(service := EngineService(engine, http.loop), input_processor, media_processor)
    reply = min(defaults.max_tokens(0, True, engine.max_len), engine.max_len)
    print(
        f"Ready on {http.url}: {engine.pool.slots:,} requests at once, of up to "
        f"{engine.max_len:,} tokens. By default, a reply has up to {reply:,}.",
        file=sys.stderr,
    )
    try:
        _work(service, http, signals)
    except Exception as error:
        _fail_requests(service, http, ApiError(500, f"the engine has stopped: {error}"))
        raise
    if signals.count > 1:
        _fail_requests(service, http, ApiError(503, "the server was told to stop at once."))


def _warm_up(engine: EngineCore) -> None:
    """Run one request, which without graphs compiles the model."""
    ids = [0] * min(3, engine.max_len - 1)
    images = [Placeholder(0, engine.encoder.blank(len(ids)))] if engine.encoder else []
    prompt = Prompt(ids, placeholders=images)
    engine.complete([engine.request(prompt, SamplingParams(max_tokens=3, temperature=1, seed=0))])
    engine.drafted = engine.accepted = 0
    if engine.encoder:
        engine.encoder.encoded_tokens = 0


def _work(service: EngineService, http: HttpServer, signals: StopSignals) -> None:
    needed = time.monotonic()
    while http.is_open and signals.count < 2:
        is_needed = not (signals.count and service.is_idle)
        service.run_once()
        if is_needed:
            needed = time.monotonic()
        elif service.is_idle and time.monotonic() > needed + _GRACE_SECONDS:
            return


def _fail_requests(service: EngineService, http: HttpServer, error: ApiError) -> None:
    http.stop_accepting()
    deadline = time.monotonic() + _GRACE_SECONDS
    while http.is_open and time.monotonic() < deadline:
        service.refuse(error)


def _follow(source: ModelSource, settings: Settings) -> None:
    engine = start(source, settings)
    assert isinstance(engine, Follower)
    for (
        number
    ) in _STOP_SIGNALS:  # torchrun sends them to all ranks, but rank 0 decides when to stop.
        signal.signal(number, signal.SIG_IGN)
    engine.follow_to_the_end()
