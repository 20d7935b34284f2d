"""The `qwen4exp` command."""

import argparse
import dataclasses
import functools
import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from graphsplit import GraphsplitError
from qwen4exp.bench import run as bench
from qwen4exp.bench.report import report
from qwen4exp.checkpoint import weights
from qwen4exp.checkpoint.sources import Checkpoint, ModelSource, RandomWeights
from qwen4exp.config import Config, Shard, read_json
from qwen4exp.engine.requests import SamplingParams
from qwen4exp.errors import Qwen4ExpError, integer
from qwen4exp.llm import LLM, MAX_TOKENS, Completion
from qwen4exp.media.items import MediaItem
from qwen4exp.media.local import MediaPrompt, resolved
from qwen4exp.model.model import Qwen4Exp
from qwen4exp.model.presets import PRESETS, config_from
from qwen4exp.parallel.shards import shard_config
from qwen4exp.server import vllm_flags
from qwen4exp.settings import DTYPES, INDEXER_DTYPES, Settings

_Command = Callable[[dict[str, Any]], None]

# vLLM's variable counts too, so that a command written for vLLM does not start without its key.
_KEY_VARIABLES = ("QWEN4EXP_API_KEY", "VLLM_API_KEY")
# A terminal would act on control characters, so all but tab and newline are escaped.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_RANKS = 1, 2, 4, 8
_UNITS = {"weights, GB": 1e9, "n-gram table, GB": 1e9, "a request, MB": 1e6, "a token, kB": 1e3}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="qwen4exp", description="Run Qwen4Exp on graphsplit.")
    commands = parser.add_subparsers(required=True, dest="command")
    # An abbreviation that works today could be ambiguous once there is another flag.
    style: dict[str, Any] = {"argument_default": argparse.SUPPRESS, "allow_abbrev": False}
    run = {
        "generate": _generate(commands.add_parser("generate", help="complete prompts", **style)),
        "serve": _serve(commands.add_parser("serve", help="answer OpenAI's clients", **style)),
        "memory": _memory(commands.add_parser("memory", help="what each GPU would hold", **style)),
        "bench": _bench(commands.add_parser("bench", help="time steps on random weights", **style)),
    }
    words = [*(sys.argv[1:] if argv is None else argv)]
    try:
        if words[:1] == ["serve"]:
            words[1:] = vllm_flags.translate(words[1:])
        given = vars(parser.parse_args(words))
        run[given.pop("command")](given)
    except GraphsplitError as error:
        print(f"qwen4exp: {_printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _generate(parser: argparse.ArgumentParser) -> _Command:
    engine, sampling = _add_engine_flags(parser), _add_sampling_flags(parser)
    prompts: dict[str, Any] = {"dest": "prompts", "action": "append"}
    parser.add_argument("--prompt", metavar="TEXT", help="may be repeated", **prompts)
    parser.add_argument("--ids", metavar="1,2,3", type=_ids, help="a prompt as ids", **prompts)
    for kind in ("image", "video"):
        parser.add_argument(
            f"--{kind}",
            dest="media",
            action="append",
            type=functools.partial(MediaItem, kind),
            metavar="FILE",
            help="is given with each --prompt; may be repeated",
        )
    parser.add_argument("--chat", action="store_true", help="make each --prompt a user's message")
    parser.add_argument("--json", action="store_true", help="print a JSON object for each prompt")

    def run(given: dict[str, Any]) -> None:
        if "prompts" not in given:
            parser.error("give at least one --prompt or --ids")
        texts, is_chat = given["prompts"], "chat" in given
        if (is_chat or "media" in given) and not all(isinstance(text, str) for text in texts):
            parser.error("--image, --video and --chat go with --prompt, and not with --ids")
        options, asked = _picked(given, engine), _picked(given, sampling)
        _check_early(asked)
        media = [*map(resolved, given.get("media", ()))]
        llm = (LLM.random if "random_weights" in given else LLM)(given["model"], **options)
        completions = _complete(llm, texts, media, is_chat, asked)
        if llm.rank:  # Under torchrun, every rank has the same results.
            return
        for prompt, completion in zip(texts, completions, strict=True):
            if "json" in given:
                print(json.dumps(dataclasses.asdict(completion)))
            elif isinstance(prompt, str):
                print(_printable(completion.text or ""))
            else:
                print(*completion.token_ids, sep=",")
        if llm.acceptance_rate is not None:
            print(f"Drafts accepted: {llm.acceptance_rate:.1%}", file=sys.stderr)

    return run


def _complete(
    llm: LLM, prompts: list[Any], media: list[MediaItem], is_chat: bool, asked: dict[str, Any]
) -> list[Completion]:
    if is_chat:
        parts = [{"type": kind, kind: source} for kind, source in media]
        contents = ([*parts, {"type": "text", "text": text}] for text in prompts)
        return llm.chat([[{"role": "user", "content": each}] for each in contents], **asked)
    images, videos = ([x.source for x in media if x.kind == kind] for kind in ("image", "video"))
    return llm.generate([MediaPrompt(x, images, videos) if media else x for x in prompts], **asked)


def _serve(parser: argparse.ArgumentParser) -> _Command:
    engine, add = _add_engine_flags(parser), parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="default: 127.0.0.1, which only this machine reaches")
    add("--port", type=int, default=8000, metavar="N", help="default: 8000; 0 takes a free one")
    add("--api-key", metavar="KEY", help=f"that calls need; default: ${_KEY_VARIABLES[0]}, or none")
    add(
        "--served-model-name",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="default: the model, as given",
    )
    add("--max-queued-requests", type=int, default=1024, metavar="N", help="default: 1024")
    add(
        "--allowed-media-domains",
        nargs="+",
        action="extend",
        metavar="HOST",
        help="that images and videos may be fetched from; default: none",
    )
    add("--allowed-local-media-path", metavar="FOLDER", help="for file:// URLs; default: none")
    add("--seed", type=int, metavar="N", help="for the calls that have none; default: random")
    add("--generation-config", default="auto", metavar="FOLDER", help="or auto, or vllm for none")
    for flag, meaning in (
        ("--override-generation-config", "changes to that, for the calls' defaults"),
        ("--default-chat-template-kwargs", "variables for the chat template"),
    ):
        add(flag, type=_object, default={}, metavar="JSON", help=meaning)
    parser.epilog = "The flags of `vllm serve` are accepted too."

    def run(given: dict[str, Any]) -> None:
        try:
            import llguidance  # noqa: F401 - Fail before the model loads if it is missing.

            from qwen4exp.server.app import ServerOptions
            from qwen4exp.server.defaults import Defaults
            from qwen4exp.server.lifetime import serve
            from qwen4exp.server.media_sources import MediaSources
        except ModuleNotFoundError as error:
            raise Qwen4ExpError(
                f"serving needs {error.name}. Run `pip install 'graphsplit[serve]'`."
            ) from None
        keys = (os.environ[name] for name in _KEY_VARIABLES if name in os.environ)
        key = given.get("api_key", next(keys, None))
        if key is not None and not re.fullmatch("[!-~]+", key):
            raise Qwen4ExpError(
                "the API key must be printable ASCII, with no spaces, and not empty."
            )
        queued = integer("--max-queued-requests", given["max_queued_requests"], least=0)
        sources = MediaSources(
            given.get("allowed_media_domains", ()), given.get("allowed_local_media_path")
        )
        names = given.get("served_model_name", [given["model"]])
        options = ServerOptions(names, key, queued, sources)
        settings, port = Settings.parse(**_picked(given, engine)), given["port"]

        def find() -> ModelSource:
            if "random_weights" in given:
                return RandomWeights.find(given["model"], settings)
            return Checkpoint.find(given["model"], settings)

        def defaults_for(source: ModelSource) -> Defaults:
            if (choice := given["generation_config"]) in ("auto", "vllm"):
                config = source.generation_config() if choice == "auto" else {}
            else:
                config = read_json(Path(choice, "generation_config.json"))
            variables = given["default_chat_template_kwargs"]
            return Defaults.of(config, given["override_generation_config"], variables)

        if "seed" in given:
            torch.manual_seed(integer("--seed", given["seed"], 0, 2**63))
        serve(
            find, defaults_for, settings, options, given["host"], integer("--port", port, 0, 65_535)
        )

    return run


def _memory(parser: argparse.ArgumentParser) -> _Command:
    parser.add_argument("model", help="a checkpoint's folder, a config's path or a preset")
    flags = [flag.dest for flag in _add_size_flags(parser.add_argument)]

    def run(given: dict[str, Any]) -> None:
        settings = Settings.parse(device="cpu", **_picked(given, flags))
        config = settings.chosen_parts(config_from(given["model"]))
        Console(highlight=False).print(*_memory_table(config, settings), sep="\n")

    return run


def _bench(parser: argparse.ArgumentParser) -> _Command:
    add = parser.add_argument
    add("preset", nargs="?", choices=PRESETS, default="slice", help="default: slice")
    add("--skip", choices=bench.SKIPPABLE, action="append", help="may be repeated")
    add("--profile", action="store_true", help="list the last mode's slowest GPU kernels")
    add("--json", action="store_true", help="print all figures as one JSON object instead")
    _add_kernels_flag(add)

    def run(given: dict[str, Any]) -> None:
        as_json, profiles = given.pop("json", False), given.pop("profile", False)
        figures: dict[str, Any] = {}
        try:
            for so_far in bench.run(**given):
                figures = so_far
        finally:
            if figures and as_json:
                print(json.dumps(figures))
            elif figures:
                Console(highlight=False).print(Group(*report(figures, profiles)))

    return run


def _add_kernels_flag(add: Callable[..., argparse.Action]) -> argparse.Action:
    return add("--no-kernels", dest="kernels", action="store_false", help="run plain torch ops")


def _add_engine_flags(parser: argparse.ArgumentParser) -> list[str]:
    """Add the flags of the model and the engine, and return the names of their `LLM` options."""
    parser.add_argument("model", help="a checkpoint's folder or hub name")
    add = parser.add_argument_group("model and engine").add_argument
    add("--random-weights", action="store_true", help="the model is a preset or a config's path")
    flags = [
        add("--mode", choices=["eager", "compiled", "breakable"], help="default: compiled"),
        add("--device", help="default: cuda if there is a GPU, or else cpu"),
        add(
            "--tensor-parallel-size", type=int, metavar="N", help="GPUs; default: 1, or torchrun's"
        ),
        *_add_size_flags(add),
        add("--max-model-len", type=int, metavar="N", help="tokens of a prompt and its completion"),
        add("--max-num-seqs", type=int, metavar="N", help="requests that run at once; default: 64"),
        add(
            "--max-num-batched-tokens",
            type=int,
            metavar="N",
            help="in one step; default: 2048 to 8192, by the GPU's memory",
        ),
        add("--gpu-memory-utilization", type=float, metavar="SHARE", help="of each GPU, in all"),
        add("--pool-bytes", type=int, metavar="N", help="for state; default: from free memory"),
        add(
            "--enable-prefix-caching",
            action=argparse.BooleanOptionalAction,
            help="reuse the state of earlier prompts and replies; default: on",
        ),
        add("--ple-on-host", action="store_true", help="keep the n-gram table in pinned memory"),
        _add_kernels_flag(add),
        add("--graphs", choices=["full", "piecewise", "none"], help="default: full"),
        add("--capture-sizes", type=_ids, metavar="1,2,4", help="the token counts that get graphs"),
        add("--hf-overrides", type=_object, metavar="JSON", help="changes to config.json"),
        add("--limit-mm-per-prompt", type=_object, metavar="JSON", help='such as {"image": 4}'),
        add("--mm-processor-kwargs", type=_object, metavar="JSON", help="max_pixels, fps and more"),
        add("--simulate", action="store_true", help="record and replay graphs without a GPU"),
    ]
    return [flag.dest for flag in flags]


def _add_size_flags(add: Callable[..., argparse.Action]) -> list[argparse.Action]:
    return [
        add("--enable-expert-parallel", action="store_true", help="give each rank whole experts"),
        add("--language-model-only", action="store_true", help="leave out the vision tower"),
        add("--dtype", choices=DTYPES, help="default: bfloat16"),
        add("--draft-tokens", type=int, metavar="K", help="draft 1 to 4 tokens a step, with MTP"),
        add("--indexer-dtype", choices=INDEXER_DTYPES, help="of its cache; default: bf16"),
        add("--recurrent-dtype", choices=DTYPES, help="default: float32"),
    ]


def _add_sampling_flags(parser: argparse.ArgumentParser) -> list[str]:
    add = parser.add_argument_group("sampling").add_argument
    flags = [
        add("--max-tokens", type=int, metavar="N", help="default: 32"),
        add("--temperature", type=float, metavar="T", help="default: 0, which is greedy"),
        add("--top-k", type=int, metavar="K", help="default: 0, which is all"),
        add("--top-p", type=float, metavar="P", help="default: 1"),
        add("--min-p", type=float, metavar="P", help="default: 0"),
        add("--presence-penalty", type=float, metavar="X", help="default: 0"),
        add("--frequency-penalty", type=float, metavar="X", help="default: 0"),
        add("--repetition-penalty", type=float, metavar="X", help="default: 1"),
        add("--min-tokens", type=int, metavar="N", help="before a stop token; default: 0"),
        add("--seed", type=int, metavar="N", help="for sampling"),
        add("--stop-token-ids", type=_ids, metavar="1,2", help="stop at these too"),
        add("--ignore-eos", action="store_true", help="go on past the model's own stop tokens"),
        add("--logprobs", type=int, metavar="N", help="with --json, list the N likeliest tokens"),
    ]
    return [flag.dest for flag in flags]


def _picked(given: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: given[name] for name in names if name in given}


def _check_early(asked: dict[str, Any]) -> None:
    """Check the sampling flags first, since loading a model can take minutes."""
    known = {field.name for field in dataclasses.fields(SamplingParams)}
    asked = {"max_tokens": MAX_TOKENS, **asked}
    SamplingParams(**{name: asked[name] for name in known & asked.keys()})


def _object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f"{text!r:.80} is not a JSON object")


def _ids(text: str) -> list[int]:
    try:
        return [int(word) for word in text.strip("[] ").replace(",", " ").split()]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of integers like 1,2,3") from None


def _printable(text: str) -> str:
    text = _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


class _RankMemory(NamedTuple):
    """What one rank holds. All fields but `experts` are bytes."""

    experts: int
    """The number of experts in each layer."""
    weights: int
    table: int
    """PLE's table, which `weights` leaves out, since it can stay on the host."""
    request: int
    token: int


def _memory_table(config: Config, settings: Settings) -> list[RenderableType]:
    """Return the table of `qwen4exp memory`, and why each missing number of ranks is refused."""
    table, refusals = Table("ranks", "experts", *_UNITS, title="On each rank"), []
    for ranks in _RANKS:
        try:
            experts, *held = _rank_memory(config, replace(settings.shard, size=ranks), settings)
        except Qwen4ExpError as error:
            refusals.append(Text(str(error)))
            continue
        cells = (f"{size / unit:.1f}" for size, unit in zip(held, _UNITS.values(), strict=True))
        table.add_row(str(ranks), f"{experts} of {config.num_experts}", *cells)
    return [table, *refusals]


def _rank_memory(whole: Config, shard: Shard, settings: Settings) -> _RankMemory:
    """Measure one rank's share on the meta device."""
    config = shard_config(whole, shard)
    model, layout = Qwen4Exp(config, settings.draft_tokens > 0), settings.layout(config)
    held = weights.as_allocated(model, settings.dtype) | dict(model.named_buffers())
    table = sum(tensor.nbytes for name, tensor in held.items() if name.endswith(weights.TABLE))
    return _RankMemory(
        len(model.get_parameter("layers.0.mlp.experts.down_proj")),
        sum(tensor.nbytes for tensor in held.values()) - table,
        table,
        layout.slot_bytes,
        layout.page_bytes // layout.page_tokens,
    )
