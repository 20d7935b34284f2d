"""Three loads in each mode: on the engine alone, and through the server, from another process."""

import gc
import itertools
import multiprocessing
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

from benchmarks import clients
from benchmarks.cases import Alone
from benchmarks.clients import Times
from benchmarks.engines import MODES, decoding_engine, random_model
from benchmarks.sampling import made_up_tokenizer
from qwen4exp.bench import steps
from qwen4exp.bench.timers import kernel_profile
from qwen4exp.engine.core import EngineCore
from qwen4exp.engine.requests import EngineRequest, SamplingParams
from qwen4exp.media.processor import MediaProcessor
from qwen4exp.model.presets import PRESETS
from qwen4exp.settings import Settings
from qwen4exp.tokenizer import PretrainedTokenizer


class Load(NamedTuple):
    inputs: int
    outputs: int
    concurrency: int
    requests: int

    def __str__(self) -> str:
        return f"{self.inputs:,}/{self.outputs:,} at {self.concurrency}"


LOADS = Load(8192, 1024, 16, 16), Load(8192, 32, 4, 12), Load(128, 512, 16, 16)
_TIMED_STEPS, _IDLE_BATCHES = 200, (1, 16)
_STEP_SIZES, _RUNNING = (2048, 4096, 8192), 16


def measure(
    alone: Alone, preset: str, loads: Sequence[Load] = LOADS, **options: Any
) -> dict[str, Any]:
    rows, idle = {}, {}
    with alone():
        for mode, server in _servers(preset, **options):
            for batch in _IDLE_BATCHES:
                idle[f"decode of {batch}, {mode}"] = server.decode(batch)
            for load in loads:
                for path, run in (("engine", server.bypass), ("HTTP", server.serve)):
                    rows[name := f"{load}, {mode}, {path}"] = _figures(load, run(load))
                    print(name, rows[name], file=sys.stderr, flush=True)
    return {"rows": rows, "idle": idle}


def step_sizes(alone: Alone, preset: str = "slice", **options: Any) -> dict[str, Any]:
    """A prompt of 8,192 tokens joins requests that are decoding, with steps of each size."""
    model, rows = random_model(PRESETS[preset], **options), {}
    with alone():
        for size in _STEP_SIZES:
            sizes = {"mode": "breakable", "capture_sizes": [_RUNNING, 2 * _RUNNING, 128, size]}
            engine = decoding_engine(model, _RUNNING + 1, 8192, size, **sizes, **options)
            with steps.decoding(engine, _RUNNING, 128):
                rounds = [_steps_with_a_prompt(engine) for _ in range(5)]
            rows[f"{size:,}"] = {
                "first token, ms": statistics.median(map(sum, rounds)),
                "longest wait between tokens, ms": statistics.median(map(max, rounds)),
            }
    return {"rows": rows}


def _steps_with_a_prompt(engine: EngineCore) -> list[float]:
    """The milliseconds of each step, from the prompt's arrival to its first token."""
    prompt = steps.prompt_of(engine, 8192, 0)
    engine.step()
    times, request = [time.perf_counter()], engine.add(prompt, SamplingParams(max_tokens=1))
    while request.finish_reason is None:
        engine.step()
        times.append(time.perf_counter())
    return [1e3 * (end - start) for start, end in itertools.pairwise(times)]


def _servers(
    preset: str, modes: Sequence[str] = MODES, **options: Any
) -> Iterator[tuple[str, "_Server"]]:
    """One after the other, on the same weights."""
    model = random_model(PRESETS[preset], **options)
    longest = max(load.inputs + load.outputs for load in LOADS)
    options["max_model_len"] = min(longest, model.config.max_position_embeddings)
    options["progress_bar"] = False
    tokenizer = made_up_tokenizer(model.config.vocab_size)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as outside:
        for mode in modes:
            server = _Server(
                EngineCore(model, Settings.parse(mode=mode, **options)), tokenizer, outside
            )
            server.serve(Load(128, 4, 2, 2))  # Also starts the clients' process.
            yield mode, server
            server.close()
            steps.release_memory(model.embed_tokens.weight.device)


class _Server:
    """The parts of `qwen4exp serve`, around an engine that is timed without them too."""

    def __init__(
        self, engine: EngineCore, tokenizer: PretrainedTokenizer, outside: ProcessPoolExecutor
    ) -> None:
        # The other sections run without the server's packages.
        from qwen4exp.engine.startup import TokenizerInfo
        from qwen4exp.server.app import Api, ServerOptions
        from qwen4exp.server.defaults import Defaults
        from qwen4exp.server.input_processor import InputProcessor
        from qwen4exp.server.lifetime import HttpServer
        from qwen4exp.server.service import EngineService

        self._engine, self._outside = engine, outside
        api = Api(ServerOptions(["bench"], None, 256))
        self._http = HttpServer("127.0.0.1", 0)
        self._http.start(api.app)
        self._service = EngineService(engine, self._http.loop)
        tokenizer_info = TokenizerInfo(tokenizer, frozenset())
        inputs = InputProcessor(engine, tokenizer_info, Defaults(steps.SAMPLED))
        api.open(self._service, inputs, MediaProcessor(engine.model.config, None, engine.settings))
        gc.freeze()

    def close(self) -> None:
        self._http.stop_accepting()
        while self._http.is_open:
            self._service.run_once()
        gc.unfreeze()

    def bypass(self, load: Load) -> list[Times]:
        engine, done = self._engine, list[Times]()
        prompts = [steps.prompt_of(engine, load.inputs, seed) for seed in range(load.requests)]
        running: dict[EngineRequest, list[float]] = {}
        while len(done) < load.requests:
            while len(running) < load.concurrency and (seed := len(done) + len(running)) < len(
                prompts
            ):
                sampling = SamplingParams(max_tokens=load.outputs, seed=seed, **steps.SAMPLED)
                running[engine.add(prompts[seed], sampling)] = [time.perf_counter()]
            for request in engine.step():
                running[request].append(now := time.perf_counter())
                if request.fault:
                    raise RuntimeError(request.fault)
                if request.finish_reason:
                    sent, first, *_ = running.pop(request)
                    done.append(Times(sent, first, now))
        return done

    def serve(self, load: Load) -> list[Times]:
        return self._finish(self._start(load))

    def decode(self, batch: int) -> dict[str, float]:
        """While so many clients read their streams. The profiler slows the host, so the same steps
        are taken twice: once for the clock, and once for the time of their kernels and copies."""
        count, run_once = _TIMED_STEPS, self._service.run_once
        with self._decoding(batch, count):
            start = time.perf_counter()
            for _ in range(count):
                run_once()
            ms = (time.perf_counter() - start) * 1e3 / count
        with self._decoding(batch, count):
            profile = kernel_profile(run_once, count // 4)
        busy = sum(spent for name, (_, spent) in profile.items() if name != "(idle)")
        return {"ms": ms, "GPU busy, ms": busy, "GPU idle, %": 100 * (1 - busy / ms)}

    @contextmanager
    def _decoding(self, batch: int, count: int) -> Iterator[None]:
        future, running = (
            self._start(Load(128, count + 16, batch, batch)),
            self._engine.scheduler.running,
        )
        while not future.done() and sum(len(each.generated) > 2 for each in running) < batch:
            self._service.run_once()
        yield
        self._finish(future)

    def _start(self, load: Load) -> Future[list[Times]]:
        prompts = (steps.prompt_of(self._engine, load.inputs, n) for n in range(load.requests))
        calls = [
            {"prompt": prompt.token_ids, "cache_salt": prompt.cache_salt, "seed": seed}
            | {"max_tokens": load.outputs, "stream": True}
            for seed, prompt in enumerate(prompts)
        ]
        port = int(self._http.url.rpartition(":")[2])
        return self._outside.submit(clients.run, port, calls, load.concurrency)

    def _finish(self, future: Future[list[Times]]) -> list[Times]:
        while not future.done():
            self._service.run_once()
        return future.result()


def _figures(load: Load, times: Sequence[Times]) -> dict[str, float]:
    seconds = max(each.last_token for each in times) - min(each.sent for each in times)
    decoding = statistics.fmean(each.last_token - each.first_token for each in times)
    return {
        "output tokens/s": load.requests * load.outputs / seconds,
        "first token, ms": 1e3 * statistics.fmean(each.first_token - each.sent for each in times),
        "per output token, ms": 1e3 * decoding / (load.outputs - 1),
    }


def targets(results: dict[str, Any]) -> Iterator[tuple[str, float, str, float]]:
    rates = {name: row["output tokens/s"] for name, row in results["rows"].items()}
    for name in (name.removesuffix(", HTTP") for name in rates if name.endswith("HTTP")):
        share = rates[f"{name}, HTTP"] / rates[f"{name}, engine"]
        yield f"{name}: HTTP over the engine alone", share, "at least", 0.95
    for name, row in results["idle"].items():
        yield f"{name}: the GPU's idle share, over 5%", row["GPU idle, %"] / 5, "at most", 1
