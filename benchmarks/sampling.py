"""What top-p, penalties and grammars add to a decode step."""

import functools
import random
import string
from collections.abc import Iterator
from typing import Any

from benchmarks.cases import Alone
from benchmarks.engines import decoding_engine, random_model
from qwen4exp.bench import steps
from qwen4exp.bench.timers import median_ms
from qwen4exp.chat.grammar import Constraint
from qwen4exp.chat.matchers import GrammarCompiler
from qwen4exp.chat.tools import tools_in
from qwen4exp.engine.core import EngineCore
from qwen4exp.model.presets import PRESETS
from qwen4exp.tokenizer import PretrainedTokenizer

CHUNK, PROMPT, STEPS = 1024, 128, 24
BATCHES = (1, 16, 64)
_TAGS = ["<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]
_PENALTIES = {"presence_penalty": 1.5, "frequency_penalty": 0.1, "repetition_penalty": 1.1}
_FIELDS = {
    "name": {"type": "string", "maxLength": 40},
    "count": {"type": "integer", "minimum": 0, "maximum": 999},
    "kind": {"enum": ["new", "used"]},
}
_RECORD = {"type": "object", "properties": _FIELDS, "required": [*_FIELDS]}
_RECORDS = {"type": "array", "items": _RECORD | {"additionalProperties": False}, "minItems": 200}
_FILE = {"properties": {"text": {"type": "string"}}, "required": ["text"]}
_WRITE = tools_in([{"function": {"name": "write", "parameters": _FILE}}])["write"]
# Random weights would never leave a free string, so those of the records have a limit.
GRAMMARS = {
    "thought": (Constraint(schema=_RECORDS), True),
    "JSON": (Constraint(schema=_RECORDS), False),
    "tool's text": (Constraint(tools=[_WRITE]), False),
}


def measure(alone: Alone, preset: str = "bench", **options: Any) -> dict[str, Any]:
    model = random_model(PRESETS[preset], **options)
    tokenizer = made_up_tokenizer(model.config.vocab_size)
    matchers = GrammarCompiler(tokenizer, model.config.vocab_size, tokenizer.eos_ids)
    cases: dict[str, dict[str, Any]] = {
        "plain": {},
        "greedy": {"temperature": 0},
        "top-p alone": {"top_k": 0},
        "penalties": _PENALTIES | {"logit_bias": {5: 1.0}, "min_tokens": 8, "min_p": 0.01},
    }
    for name, grammar in GRAMMARS.items():
        new_matcher = functools.partial(matchers.matcher, *grammar)
        cases[name] = {"has_grammar": True, "new_matcher": new_matcher}
    rows, options = {}, {"mode": "breakable", "capture_sizes": [*BATCHES[1:], CHUNK]} | options
    engine = decoding_engine(model, max(BATCHES), PROMPT, CHUNK, **options)
    with alone():
        for batch in BATCHES:
            timed = functools.partial(_step_ms, engine, batch)
            timed(cases["plain"])  # The card's clock settles.
            rows[f"batch {batch}"] = {f"{name}, ms": timed(case) for name, case in cases.items()}
    return {"rows": rows}


def _step_ms(engine: EngineCore, batch: int, settings: dict[str, Any]) -> float:
    with steps.decoding(engine, batch, PROMPT, **settings):
        return median_ms(engine.step, engine.settings.device, calls=STEPS)


def made_up_tokenizer(size: int) -> PretrainedTokenizer:
    """Qwen's kind, with the model's tags. A third of its words are Chinese, and some are signs."""
    import tokenizers
    import transformers

    splitter = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words, draw = dict.fromkeys(sorted(splitter.alphabet())), random.Random(0)
    chinese = [*map(chr, range(0x4E00, 0x6000))]
    kinds = [(string.ascii_lowercase, 12), (chinese, 4), (string.punctuation + "\n ", 4)]
    while len(words) < size - len(_TAGS):
        ((letters, longest),) = draw.choices(kinds, [64, 33, 3])
        word = " " * draw.randint(0, 1) + "".join(draw.choices(letters, k=draw.randint(1, longest)))
        words[splitter.pre_tokenize_str(word)[0][0]] = None
    made = tokenizers.Tokenizer(tokenizers.models.BPE({w: n for n, w in enumerate(words)}, []))
    made.pre_tokenizer, made.decoder = splitter, tokenizers.decoders.ByteLevel()
    made.add_tokens(_TAGS)
    return PretrainedTokenizer(
        transformers.PreTrainedTokenizerFast(tokenizer_object=made, eos_token=_TAGS[0])
    )


def targets(results: dict[str, Any]) -> Iterator[tuple[str, float, str, float]]:
    widest = results["rows"]["batch 64"]
    ratio = widest["top-p alone, ms"] / widest["greedy, ms"]
    yield "batch 64: top-p with no top-k over greedy", ratio, "at most", 1.03
    for label, row in results["rows"].items():
        for name, bound in {"penalties": 1.03, **dict.fromkeys(GRAMMARS, 1.1)}.items():
            yield (
                f"{label}: {name} over plain",
                row[f"{name}, ms"] / row["plain, ms"],
                "at most",
                bound,
            )
