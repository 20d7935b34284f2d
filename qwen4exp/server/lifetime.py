"""A server's life: listen, load, serve, and finish what is running."""

import gc
import logging
import signal
import sys
import time
from collections.abc import Callable
from types import FrameType

from qwen4exp.engine.lockstep import Follower
from qwen4exp.server.app import Api, Terms
from qwen4exp.server.calls import Language
from qwen4exp.server.listening import Listening
from qwen4exp.server.protocol import ApiError
from qwen4exp.server.service import Service
from qwen4exp.settings import Settings
from qwen4exp.sources import Source
from qwen4exp.starting import start

_SIGNALS = signal.SIGTERM, signal.SIGINT
_GRACE_SECONDS = 10
"""For clients that have stopped sending or reading, once the engine has nothing left to do."""
_log = logging.getLogger("qwen4exp")


def serve(
    find: Callable[[], Source], settings: Settings, terms: Terms, host: str, port: int
) -> None:
    """In the main thread. `find` may be a long download."""
    if settings.shard.rank:
        return _follow(find(), settings)
    listening, source = Listening(host, port), find()
    api = Api(terms, Language(source.tokenizer(), source.eos_ids, source.sampling_defaults()))
    listening.start(api.app)
    if not listening.is_loopback and terms.api_key is None:
        _log.warning("Anyone who can reach %s may use it. Set --api-key.", listening.url)
    print(f"Loading, for {listening.url}", file=sys.stderr, flush=True)
    service, signals = Service(start(source, settings), listening.loop), []

    def on_signal(number: int, frame: FrameType | None) -> None:
        signals.append(number)
        listening.stop_accepting()

    for number in _SIGNALS:
        signal.signal(number, on_signal)
    gc.freeze()  # Or each full collection would stall every stream, to walk torch and the tapes.
    api.service, engine = service, service.engine
    sizes = f"{engine.pool.slots:,} requests at once, of up to {engine.max_len:,} tokens"
    print(f"Ready on {listening.url}: {sizes}", file=sys.stderr, flush=True)
    try:
        _work(service, listening, signals)
    except Exception as error:
        _turn_away(service, listening, ApiError(500, f"the engine has stopped: {error}"))
        raise
    if len(signals) > 1:
        _turn_away(service, listening, ApiError(503, "the server was told to stop at once."))


def _work(service: Service, listening: Listening, signals: list[int]) -> None:
    while listening.is_open and not signals:
        service.turn()
    print("Finishing the running requests. A second signal ends them.", file=sys.stderr)
    busy = time.monotonic()
    while listening.is_open and len(signals) < 2 and time.monotonic() < busy + _GRACE_SECONDS:
        service.turn()
        if not service.is_idle:
            busy = time.monotonic()


def _turn_away(service: Service, listening: Listening, error: ApiError) -> None:
    listening.stop_accepting()
    deadline = time.monotonic() + _GRACE_SECONDS
    while listening.is_open and time.monotonic() < deadline:
        service.refuse(error)


def _follow(source: Source, settings: Settings) -> None:
    engine = start(source, settings)
    assert isinstance(engine, Follower)
    for number in _SIGNALS:  # torchrun sends them to all ranks, but rank 0 decides when to stop.
        signal.signal(number, signal.SIG_IGN)
    engine.follow_to_the_end()
