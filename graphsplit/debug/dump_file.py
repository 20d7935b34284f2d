"""This process's file in a dump folder."""

import datetime
import functools
import hashlib
import importlib.metadata
import itertools
import json
import linecache
import os
import sys
import threading
import uuid
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch

from graphsplit._torch.releases import versions
from graphsplit.errors import log_once, summary_of

# `viewer.schema` repeats the format's name and version, since the viewer imports nothing from here.
VERSION = 1
_MAX_SOURCE_LINES = 50_000
_P = ParamSpec("_P")
_R = TypeVar("_R")
_lock = threading.RLock()
_files: dict[str, "DumpFile"] = {}


class StoredText(str):
    """A field that is stored apart from its line, and only once."""


def never_raising(function: Callable[_P, _R]) -> Callable[_P, _R | None]:
    """Wrap `function` so that it logs an error and returns None, in place of raising."""

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            log_once(
                f"the dump is incomplete ({summary_of(error)}). The model goes on as before. "
                "Check that the dump's folder can be written to, and has room."
            )
            return None

    return wrapper


def file_in(folder: str) -> "DumpFile":
    """Return this process's file. Start a new one after a fork, or if the folder was cleared."""
    with _lock:
        if folder not in _files or not _files[folder].is_usable:
            _files[folder] = DumpFile(folder)
        return _files[folder]


class DumpFile:
    """A JSON Lines file, which holds each long text and each source file only once."""

    def __init__(self, folder: str) -> None:
        now, self._pid = datetime.datetime.now(datetime.UTC), os.getpid()
        # Ranks on different hosts can share a folder, a time and a process id.
        name = f"run-{now:%Y%m%d-%H%M%S}-{self._pid}-{uuid.uuid4().hex[:8]}.jsonl"
        self._path = os.path.join(folder, name)
        self._texts: set[str] = set()
        self._sources: set[str] = set()
        self._is_broken = False
        self.ids = itertools.count()
        os.makedirs(folder, exist_ok=True)
        header = {
            "kind": "header",
            "format": "graphsplit-dump",
            "version": VERSION,
            "started": now.isoformat(timespec="milliseconds"),
            "pid": self._pid,
            "rank": _rank(),
            "command": os.path.basename(sys.argv[0]) if sys.argv else "",
            "versions": {
                "graphsplit": _own_version(),
                **{k: v for k, v in versions().items() if v},
            },
        }
        with open(self._path, "x", encoding="ascii") as file:
            file.write(json.dumps(header) + "\n")

    @property
    def is_usable(self) -> bool:
        return self._pid == os.getpid() and not self._is_broken and os.path.exists(self._path)

    def write(self, line: dict[str, Any]) -> None:
        """Append a line, after any texts and source files that it is the first to refer to."""
        with _lock:
            if not self.is_usable:
                return
            lines: list[dict[str, Any]] = []
            for path in dict.fromkeys(_paths_in(line)).keys() - self._sources:
                self._sources.add(path)
                if 0 < len(code := linecache.getlines(path)) <= _MAX_SOURCE_LINES:
                    file_line = {"kind": "file", "path": path, "text": StoredText("".join(code))}
                    lines.append(self._with_text_ids(file_line, lines))
            lines.append(self._with_text_ids(line, lines))
            # If this write fails, give the file up: later lines would refer to the lost ones.
            self._is_broken = True
            with open(self._path, "a", encoding="ascii") as file:
                file.writelines(json.dumps(each, separators=(",", ":")) + "\n" for each in lines)
            self._is_broken = False

    def _with_text_ids(self, value: Any, lines: list[dict[str, Any]]) -> Any:
        """Replace each `StoredText` by its id, and add a line to `lines` for each new one."""
        if isinstance(value, StoredText):
            name = hashlib.sha256(value.encode(errors="surrogatepass")).hexdigest()[:16]
            if name not in self._texts:
                self._texts.add(name)
                lines.append({"kind": "text", "id": name, "text": str(value)})
            return name
        if isinstance(value, dict):
            return {key: self._with_text_ids(item, lines) for key, item in value.items()}
        return [self._with_text_ids(x, lines) for x in value] if isinstance(value, list) else value


def _paths_in(value: Any) -> Iterator[str]:
    """Yield the path of each source file that a line refers to."""
    if isinstance(value, dict):
        for source in filter(None, [value.get("source"), *value.get("lines", ())]):
            yield source.rpartition(":")[0]
        value = [*value.values()]
    for item in value if isinstance(value, list) else ():
        if isinstance(item, dict | list):
            yield from _paths_in(item)


def _rank() -> int | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    return int(rank) if (rank := os.environ.get("RANK", "")).isdecimal() else None


def _own_version() -> str:
    try:
        return importlib.metadata.version("graphsplit")
    except importlib.metadata.PackageNotFoundError:
        return "unknown"
