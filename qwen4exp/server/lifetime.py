"""A server's life: listen, load, serve, and finish what is running."""

import atexit
import gc
import logging
import signal
import sys
import time
from collections.abc import Callable

from qwen4exp.chat.template import chat_prompt, merged_variables
from qwen4exp.engine.lockstep import Follower
from qwen4exp.engine.loop import Engine
from qwen4exp.engine.prompts import Prompt
from qwen4exp.engine.requests import Sampling
from qwen4exp.language import Language
from qwen4exp.server.app import Api, Terms
from qwen4exp.server.defaults import Defaults
from qwen4exp.server.errors import ApiError
from qwen4exp.server.listening import Listening
from qwen4exp.server.preparing import Preparer
from qwen4exp.server.service import Service
from qwen4exp.server.signals import STOPPING, Signals
from qwen4exp.settings import Settings
from qwen4exp.sources import Source
from qwen4exp.starting import start

_GRACE_SECONDS = 10
"""For clients that have stopped sending or reading, once the engine has nothing left to do."""
_log = logging.getLogger("qwen4exp")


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
