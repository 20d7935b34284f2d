"""Three loads on the engine alone, and through the server, from another process."""

import gc
import multiprocessing
import random
import statistics
import string
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

from benchmarks import clients
from benchmarks.clients import Times
from benchmarks.engines import random_model
from benchmarks.timing import Alone, Target
from qwen4exp.bench import steps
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
_END = "<|im_end|>"
# The loads need far less. The default would take the memory of the jobs beside this one.
_POOL_BYTES = 8 * 10**9


def measure(
    alone: Alone, preset: str = "slice", loads: Sequence[Load] = LOADS, **options: Any
) -> dict[str, dict[str, float]]:
    model, rows = random_model(PRESETS[preset], **options), {}
    longest = max(load.inputs + load.outputs for load in loads)
    options = {"max_model_len": longest, "pool_bytes": _POOL_BYTES, "progress_bar": False} | options
    engine = EngineCore(model, Settings.parse(**options))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as outside:
        server = _Server(engine, _made_up_tokenizer(model.config.vocab_size), outside)
        server.serve(Load(128, 4, 2, 2))  # Also starts the clients' process.
        with alone():
            for load in loads:
                for path, run in (("engine", server.bypass), ("HTTP", server.serve)):
                    rows[f"{load}, {path}"] = _figures(load, run(load))
        server.close()
    return rows


def _made_up_tokenizer(size: int) -> PretrainedTokenizer:
    """It is byte-level BPE, as Qwen's is. A third of its words are Chinese, and some are signs."""
    import tokenizers
    import transformers

    splitter = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words, draw = dict.fromkeys(sorted(splitter.alphabet())), random.Random(0)
    chinese = [*map(chr, range(0x4E00, 0x6000))]
    kinds = [(string.ascii_lowercase, 12), (chinese, 4), (string.punctuation + "\n ", 4)]
    while len(words) < size - 1:
        ((letters, longest),) = draw.choices(kinds, [64, 33, 3])
        word = " " * draw.randint(0, 1) + "".join(draw.choices(letters, k=draw.randint(1, longest)))
        words[splitter.pre_tokenize_str(word)[0][0]] = None
    made = tokenizers.Tokenizer(tokenizers.models.BPE({w: n for n, w in enumerate(words)}, []))
    made.pre_tokenizer, made.decoder = splitter, tokenizers.decoders.ByteLevel()
    made.add_tokens([_END])
    return PretrainedTokenizer(
        transformers.PreTrainedTokenizerFast(tokenizer_object=made, eos_token=_END)
    )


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
        prompts = (steps.prompt_of(self._engine, load.inputs, n) for n in range(load.requests))
        calls = [
            {"prompt": prompt.token_ids, "cache_salt": prompt.cache_salt, "seed": seed}
            | {"max_tokens": load.outputs, "stream": True}
            for seed, prompt in enumerate(prompts)
        ]
        port = int(self._http.url.rpartition(":")[2])
        future = self._outside.submit(clients.run, port, calls, load.concurrency)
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


def targets(rows: dict[str, Any]) -> Iterator[Target]:
    rates = {name: row["output tokens/s"] for name, row in rows.items()}
    for name in (name.removesuffix(", HTTP") for name in rates if name.endswith("HTTP")):
        share = rates[f"{name}, HTTP"] / rates[f"{name}, engine"]
        yield f"{name}: HTTP over the engine alone", share, "at least", 0.95
