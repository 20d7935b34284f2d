"""Turn the flags of `vllm serve` into ours, so that a published command starts as it is.

A flag with an equivalent maps to it. One that picks a backend of vLLM's, or an optimisation that we
lack, gets a notice. One that would change results, and that we cannot honour, is refused.
"""

import json
import logging
import re
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from qwen4exp.errors import Qwen4ExpError

_log = logging.getLogger("qwen4exp")

_Rule = Callable[[str, Any], list[str]]
"""Maps a vLLM flag's name and value to our own command-line words."""


class _Flag(NamedTuple):
    takes: str
    """What follows the flag: "nothing", a "value", "values" up to the next flag, or an "object"."""
    rule: _Rule


def _means(*words: str) -> _Rule:
    return lambda name, value: [*words]


def _renamed(ours: str, spell: Callable[[Any], str] = str) -> _Rule:
    return lambda name, value: [f"{ours}={spell(value)}"]


def _noted(notice: str, *words: str) -> _Rule:
    def rule(name: str, value: Any) -> list[str]:
        _log.warning("%s: %s.", _shown(name, value), notice)
        return [*words]

    return rule


def _refused(cause: str) -> _Rule:
    def rule(name: str, value: Any) -> list[str]:
        raise Qwen4ExpError(f"{_shown(name, value)} is not supported: {cause}.")

    return rule


def _by_value(rules: dict[str, _Rule], otherwise: _Rule) -> _Rule:
    """Pick a rule by the flag's value. Each key lists its values, with spaces between."""

    def rule(name: str, value: Any) -> list[str]:
        found = (each for values, each in rules.items() if str(value).lower() in values.split())
        return next(found, otherwise)(name, value)

    return rule


def _by_key(rules: dict[str, _Rule], otherwise: _Rule) -> _Rule:
    return lambda name, config: [
        word
        for key, value in config.items()
        for word in rules.get(key, otherwise)(f"{name}.{key}", value)
    ]


def _shown(name: str, value: Any) -> str:
    return name if value is None else f"{name} {value!r:.80}"


def _count(value: str) -> str:
    """Expand a suffix as vLLM does: 32k is 32,000, and 32K is 32,768."""
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", value)):
        return value
    return str(round(float(found[1]) * {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[found[2]]))


def _sizes(values: Any) -> str:
    return ",".join(map(str, values if isinstance(values, list) else [values]))


def _speculative(name: str, config: dict[str, Any]) -> list[str]:
    if not str(config.get("method", config.get("model", "mtp"))).endswith("mtp"):
        return _noted("ignored, since only the model's own MTP layer can draft")(name, config)
    keys = {"method": _NOTHING, "num_speculative_tokens": _renamed("--draft-tokens")}
    return _by_key(keys, _LACKING)(name, {"num_speculative_tokens": 1} | config)


def _media_io(name: str, config: dict[str, Any]) -> list[str]:
    """Qwen's commands hand all frames to the processor, which here always samples from them all."""
    if config in ({}, {"video": {"num_frames": -1}}):
        return []
    return _refused("set fps or max_frames in --mm-processor-kwargs")(name, config)


_NOTHING = _means()
_BACKEND = _noted("ignored, since it picks among vLLM's own kernels or processes")
_LACKING = _noted("ignored, since there is no such feature here. Results are the same")
_ONE_COPY = _by_value({"1": _NOTHING}, _noted("ignored. Use --tensor-parallel-size"))
_SIZES = _renamed("--capture-sizes", _sizes)
_DTYPES = {"half float16": "float16", "bfloat16": "bfloat16", "float float32": "float32"}
_COMPILER = {"none 0": _means("--mode=breakable"), "vllm_compile 3": _means("--mode=compiled")}
_GRAPHS = {
    "none 0": _means("--graphs=none"),
    "piecewise 1": _means("--graphs=piecewise"),
    "full_and_piecewise": _means("--graphs=full"),
    "full full_decode_only 2": _noted("prefills get piecewise graphs here", "--graphs=full"),
}
_COMPILATION = {
    **dict.fromkeys(["mode", "level"], _by_value(_COMPILER, _BACKEND)),
    "cudagraph_mode": _by_value(_GRAPHS, _BACKEND),
    "cudagraph_capture_sizes": _SIZES,
}
_INDEXER = {"auto bf16 bfloat16": _NOTHING, "fp8 fp8_e4m3": _means("--indexer-dtype=fp8")}
_ATTENTION = {"indexer_kv_dtype": _by_value(_INDEXER, _refused("use bf16 or fp8"))}


def _dtype(ours: str, auto: _Rule) -> _Rule:
    rules = {names: _means(f"{ours}={dtype}") for names, dtype in _DTYPES.items()}
    return _by_value(rules | {"auto": auto}, _refused("use bfloat16, float16 or float32"))


def _only(values: str, cause: str) -> _Rule:
    return _by_value({values: _NOTHING}, _refused(cause))


# A key lists flags, with spaces between. Those that are the same here are not in the table.
_TABLE: dict[str, _Flag] = {
    # These have an equivalent.
    "--model": _Flag("value", lambda name, value: [value]),
    "--served-model-name": _Flag("values", lambda name, values: [f"{name}={x}" for x in values]),
    "-tp": _Flag("value", _renamed("--tensor-parallel-size")),
    "-ep": _Flag("nothing", _means("--enable-expert-parallel")),
    "--dtype": _Flag("value", _dtype("--dtype", _means("--dtype=bfloat16"))),
    "--mamba-ssm-cache-dtype": _Flag("value", _dtype("--recurrent-dtype", _NOTHING)),
    "--max-model-len": _Flag(
        "value", _by_value({"auto -1": _NOTHING}, _renamed("--max-model-len", _count))
    ),
    "--max-num-batched-tokens": _Flag("value", _renamed("--max-num-batched-tokens", _count)),
    "--enforce-eager": _Flag("nothing", _means("--mode=eager")),
    "--cudagraph-capture-sizes": _Flag("values", _SIZES),
    "--compilation-config -cc": _Flag("object", _by_key(_COMPILATION, _BACKEND)),
    "--attention-config -ac": _Flag("object", _by_key(_ATTENTION, _BACKEND)),
    "--speculative-config -sc": _Flag("object", _speculative),
    **{
        name: _Flag("object", _renamed(name, json.dumps))
        for name in (
            "--hf-overrides",
            "--limit-mm-per-prompt",
            "--mm-processor-kwargs",
            "--default-chat-template-kwargs",
            "--override-generation-config",
        )
    },
    # These ask for what is always so.
    "--enable-auto-tool-choice --enable-chunked-prefill --async-scheduling "
    "--enable-prompt-tokens-details --no-enable-expert-parallel --no-enforce-eager "
    "--no-trust-remote-code --disable-log-requests --no-enable-log-requests --disable-log-stats "
    "--disable-uvicorn-access-log": _Flag("nothing", _NOTHING),
    "--reasoning-parser": _Flag("value", _only("qwen3 deepseek_r1", "use qwen3, or leave it out")),
    "--tool-call-parser": _Flag(
        "value", _only("qwen3_coder qwen3_xml", "use qwen3_coder, or leave it out")
    ),
    # These change no result.
    "--trust-remote-code": _Flag(
        "nothing", _noted("ignored, since a checkpoint's code never runs")
    ),
    "--no-enable-chunked-prefill --no-async-scheduling --enable-eplb --enable-log-requests "
    "--no-enable-prompt-tokens-details --enable-sleep-mode": _Flag("nothing", _LACKING),
    "--prefix-caching-hash-algo": _Flag(
        "value", _by_value({"sha256": _NOTHING}, _noted("ignored, since keys are always SHA-256"))
    ),
    "--block-size --swap-space --cpu-offload-gb --mamba-cache-mode --max-cudagraph-capture-size "
    "--mm-encoder-tp-mode --mm-processor-cache-type --mm-processor-cache-gb "
    "--api-server-count --uvicorn-log-level "
    "--safetensors-load-strategy --performance-mode --optimization-level -O": _Flag(
        "value", _LACKING
    ),
    "--enable-flashinfer-autotune --no-enable-flashinfer-autotune --disable-custom-all-reduce "
    "--disable-cascade-attn": _Flag("nothing", _BACKEND),
    "--attention-backend --moe-backend --all2all-backend --gdn-prefill-backend --mamba-backend "
    "--distributed-executor-backend --guided-decoding-backend": _Flag("value", _BACKEND),
    "--kernel-config": _Flag("object", _BACKEND),
    "--data-parallel-size -dp --pipeline-parallel-size -pp": _Flag("value", _ONE_COPY),
    # These would change results.
    "--kv-cache-dtype --mamba-cache-dtype": _Flag(
        "value", _only("auto", "that cache has the model's dtype. Leave the flag out")
    ),
    "--quantization -q": _Flag(
        "value", _refused("an FP8 checkpoint loads as it is, with no flag. Leave it out")
    ),
    "--load-format": _Flag(
        "value", _only("auto safetensors", "use safetensors files, or --random-weights")
    ),
    "--chat-template": _Flag("value", _refused("save it as the checkpoint's chat_template.jinja")),
    "--tokenizer --revision --tokenizer-revision": _Flag(
        "value", _refused("put the files that you want in one folder, and serve that")
    ),
    "--media-io-kwargs": _Flag("object", _media_io),
    "--tokenizer-mode": _Flag("value", _only("auto hf", "leave it out")),
    "--enable-lora": _Flag("nothing", _refused("merge the adapter into the checkpoint")),
    "--lora-modules": _Flag("values", _refused("merge the adapter into the checkpoint")),
    "--ssl-keyfile --ssl-certfile --ssl-ca-certs --allowed-origins": _Flag(
        "value", _refused("put a proxy in front of the server")
    ),
}
_FLAGS = {
    name: (names.split()[0], flag) for names, flag in _TABLE.items() for name in names.split()
}


def translate(words: Sequence[str]) -> list[str]:
    """Return the words for our parser. Translated ones come first, so our flags overrule them."""
    left, ours, translated = deque(words), [], []
    objects: dict[str, dict[str, Any]] = {}
    while left:
        word = left.popleft()
        spelt, is_joined, value = re.sub(r"^-O(\d)$", r"-O=\1", word).partition("=")
        name, _, path = spelt.partition(".")
        name = name.replace("_", "-") if name.startswith("--") else name
        if name not in _FLAGS or (path and _FLAGS[name][1].takes != "object"):
            is_flag = name.startswith("--") and not path
            ours.append(f"{name}{is_joined}{value}" if is_flag else word)
            continue
        full_name, (takes, rule) = _FLAGS[name]
        given: Any = None
        if is_joined and takes == "nothing":
            raise Qwen4ExpError(f"{name} takes no value. Leave out {'=' + value!r:.80}.")
        if takes != "nothing":
            given = value if is_joined else _next_value(name, left)
        if takes == "values":
            given = [given]
            while left and not left[0].startswith("-"):
                given.append(left.popleft())
        if takes == "object":
            _set(objects.setdefault(full_name, {}), name, path, given)
        else:
            translated += rule(name, given)
    for name, config in objects.items():
        translated += _FLAGS[name][1].rule(name, config)
    return translated + ours


def _next_value(name: str, left: deque[str]) -> str:
    if not left or left[0].startswith("--"):
        raise Qwen4ExpError(f"{name} needs a value.")
    return left.popleft()


def _set(config: dict[str, Any], name: str, path: str, text: str) -> None:
    """Update `config` from `--flag '{"a": {"b": 1}}'`, or from `--flag.a.b 1`."""
    value: Any = {"True": True, "False": False}.get(text, text)
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
    if not path:
        if not isinstance(value, dict):
            raise Qwen4ExpError(f"{name} must be a JSON object in single quotes, not {text!r:.80}.")
        return config.update(value)
    *outer, key = path.replace("-", "_").split(".")
    for each in outer:
        if not isinstance(config.get(each), dict):
            config[each] = {}
        config = config[each]
    config[key] = value
