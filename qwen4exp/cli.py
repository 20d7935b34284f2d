"""The `qwen4exp` command."""

import argparse
import dataclasses
import json
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

from rich.console import Console, Group

from graphsplit import GraphsplitError
from qwen4exp.bench import run as bench
from qwen4exp.bench.report import report
from qwen4exp.engine.requests import Sampling
from qwen4exp.llm import LLM
from qwen4exp.presets import PRESETS
from qwen4exp.settings import DTYPES, INDEXER_DTYPES

_Command = Callable[[dict[str, Any]], None]

# All control characters but tab and newline: a terminal would act on them.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="qwen4exp", description="Run Qwen4Exp on graphsplit.")
    commands = parser.add_subparsers(required=True, dest="command")
    # An abbreviation that works today could be ambiguous once there is another flag.
    style: dict[str, Any] = {"argument_default": argparse.SUPPRESS, "allow_abbrev": False}
    run = {
        "generate": _generate(commands.add_parser("generate", help="complete prompts", **style)),
        "bench": _bench(commands.add_parser("bench", help="time steps on random weights", **style)),
    }
    given = vars(parser.parse_args(argv))
    try:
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
    parser.add_argument("--json", action="store_true", help="print a JSON object for each prompt")

    def run(given: dict[str, Any]) -> None:
        if "prompts" not in given:
            parser.error("give at least one --prompt or --ids")
        options, asked = (
            {n: given[n] for n in names if n in given} for names in (engine, sampling)
        )
        _check_early(asked)
        llm = (LLM.random if "random_weights" in given else LLM)(given["model"], **options)
        completions = llm.generate(given["prompts"], **asked)
        for prompt, completion in zip(given["prompts"], completions, strict=True):
            if "json" in given:
                print(json.dumps(dataclasses.asdict(completion)))
            elif isinstance(prompt, str):
                print(_printable(completion.text or ""))
            else:
                print(*completion.token_ids, sep=",")
        if llm.acceptance_rate is not None:
            print(f"Drafts accepted: {llm.acceptance_rate:.1%}", file=sys.stderr)

    return run


def _bench(parser: argparse.ArgumentParser) -> _Command:
    add = parser.add_argument
    add("preset", nargs="?", choices=PRESETS, default="bench", help="default: bench")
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
    """Returns the names of the `LLM` options among them."""
    parser.add_argument("model", help="a checkpoint's folder or hub name")
    add = parser.add_argument_group("model and engine").add_argument
    add("--random-weights", action="store_true", help="the model is tiny, bench or a config's path")
    flags = [
        add("--mode", choices=["eager", "compiled", "breakable"], help="default: compiled"),
        add("--dtype", choices=DTYPES, help="default: bfloat16"),
        add("--device", help="default: cuda if there is a GPU, or else cpu"),
        add("--draft-tokens", type=int, metavar="K", help="draft 1 to 4 tokens a step, with MTP"),
        add("--indexer-dtype", choices=INDEXER_DTYPES, help="of its cache; default: bf16"),
        add("--max-model-len", type=int, metavar="N", help="tokens of a prompt and its completion"),
        add("--max-num-seqs", type=int, metavar="N", help="requests that run at once; default: 64"),
        add("--max-num-batched-tokens", type=int, metavar="N", help="in one step; default: 2048"),
        add("--pool-bytes", type=int, metavar="N", help="for state; default: from free memory"),
        add("--recurrent-dtype", choices=DTYPES, help="default: float32"),
        add("--ple-on-host", action="store_true", help="keep the n-gram table in pinned memory"),
        _add_kernels_flag(add),
        add("--simulate", action="store_true", help="record and replay graphs without a GPU"),
    ]
    return [flag.dest for flag in flags]


def _add_sampling_flags(parser: argparse.ArgumentParser) -> list[str]:
    add = parser.add_argument_group("sampling").add_argument
    flags = [
        add("--max-tokens", type=int, metavar="N", help="default: 32"),
        add("--temperature", type=float, metavar="T", help="default: 0, which is greedy"),
        add("--top-k", type=int, metavar="K", help="default: 0, which is all"),
        add("--top-p", type=float, metavar="P", help="default: 1"),
        add("--seed", type=int, metavar="N", help="for sampling"),
        add("--stop-token-ids", type=_ids, metavar="1,2", help="stop at these too"),
        add("--ignore-eos", action="store_true", help="go on past the model's own stop tokens"),
        add("--logprobs", type=int, metavar="N", help="with --json, list the N likeliest tokens"),
    ]
    return [flag.dest for flag in flags]


def _check_early(asked: dict[str, Any]) -> None:
    """Loading a model can take minutes."""
    known = {field.name for field in dataclasses.fields(Sampling)}
    Sampling(**{name: asked[name] for name in known & asked.keys()})


def _ids(text: str) -> list[int]:
    try:
        return [int(word) for word in text.strip("[] ").replace(",", " ").split()]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of ids like 1,2,3") from None


def _printable(text: str) -> str:
    text = _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
