"""Recognize the caches that code fills itself: `functools.lru_cache`, and dicts or sets (*memos*).

A new entry in such a cache changes no result, so only the entries that it has after a warm-up run
are guarded.
"""

import dis
import functools
import gc
import itertools
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple

from torch import Tensor

from graphsplit.guards.bytecode import instructions_of, is_named_load, names_in, span_of
from graphsplit.guards.flatten import holders_of

_MAX_ENTRIES = 1024
_SUBSCRIPTS = {"BINARY_SUBSCR": "load", "STORE_SUBSCR": "insert"}
_METHODS = {"add": "insert", "setdefault": "insert", "get": "get"}
_PASSES_A_VALUE_ON = ("COPY", "STORE_FAST", "LOAD_FAST", "TO_BOOL", "NOT_TAKEN", "NOP")


class MemoUses(NamedTuple):
    """How code uses names. A memo is one that some code inserts into, and that has no other use."""

    inserts: set[str]
    others: set[str]


@functools.lru_cache(maxsize=4096)
def memo_uses_in(code: CodeType) -> MemoUses:
    """Classify each name. A lookup that can miss must then insert, or later entries matter."""
    uses = MemoUses(set(), set())
    for each in (code, *names_in(code).codes):
        steps = instructions_of(each)
        loads = [(i, x.argval, *_use(steps, i)) for i, x in enumerate(steps) if is_named_load(x)]
        uses.inserts.update(name for _, name, use, _ in loads if use == "insert")
        for _, name, use, end in loads:
            if use == "other":
                uses.others.add(name)
            elif use != "insert" and (miss := _after_a_miss(each, steps, use, end)) is not None:
                inserts = {i for i, other, how, _ in loads if other == name and how == "insert"}
                if miss < 0 or not _always_reaches(steps, miss, inserts):
                    uses.others.add(name)
    return uses


def _use(steps: list[dis.Instruction], index: int) -> tuple[str, int]:
    """Return what is done with the value that is loaded at `index`, and where that use ends."""
    following, (start, end) = steps[index + 1], span_of(steps[index])
    if following.opname == "CONTAINS_OP":
        return "not in" if following.arg else "in", index + 1
    if following.opname.endswith("_NONE"):
        return "test", index + 1
    is_method = following.opname in ("LOAD_METHOD", "LOAD_ATTR")
    if is_method and following.argval not in _METHODS:
        return "other", index
    for at in range(index + 1 + is_method, len(steps)):
        first, last = span_of(step := steps[at])
        if first <= start and end < last:
            if is_method:
                return _METHODS[following.argval] if step.opname == "CALL" else "other", at
            name = "BINARY_SUBSCR" if step.argrepr == "[]" else step.opname
            return _SUBSCRIPTS.get(name, "other") if first == start else "other", at
    return "other", index


def _after_a_miss(code: CodeType, steps: list[dis.Instruction], use: str, end: int) -> int | None:
    """Return where the code goes on after a failed lookup: -1 if unknown, None if nowhere."""
    if use == "test" or (use == "load" and "KeyError" not in code.co_names):
        return None
    if use == "load":
        entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        return next((_at(steps, x.target) for x in entries if _covers(x, steps[end])), None)
    passing = itertools.takewhile(
        lambda step: step.opname.startswith(_PASSES_A_VALUE_ON), steps[end + 1 :]
    )
    jump = steps[at := end + 1 + len([*passing])]
    if not jump.opname.startswith("POP_JUMP"):
        return -1
    is_taken = jump.opname.endswith(("IF_FALSE", "IF_NONE")) != (use == "not in")
    return _at(steps, jump.argval) if is_taken else at + 1


def _covers(entry: Any, step: dis.Instruction) -> bool:
    return entry.start <= step.offset < entry.end


def _at(steps: list[dis.Instruction], offset: int) -> int:
    return next(index for index, step in enumerate(steps) if step.offset >= offset)


def _always_reaches(steps: list[dis.Instruction], start: int, goals: set[int]) -> bool:
    """Whether every path from `start` comes to one of the `goals`, or raises."""
    pending, seen = [start], set(goals)
    while pending:
        if (index := pending.pop()) in seen:
            continue
        seen.add(index)
        name = steps[index].opname
        if name.startswith("RETURN"):
            return False
        if steps[index].opcode in dis.hasjrel:
            pending.append(_at(steps, steps[index].argval))
        if not name.startswith(("RAISE", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")):
            pending.append(index + 1)
    return True


def entries_of(cache: Any) -> dict[Any, Any]:
    """Return the dict inside a function under `functools.lru_cache`."""
    dicts = [x for x in gc.get_referents(cache) if type(x) is dict and x is not vars(cache)]
    return next(x for x in reversed(dicts) if len(x) == cache.cache_info().currsize)


class LruLinks(Mapping[Any, bool]):
    """The nodes of a bounded `lru_cache`. An eviction reuses one, and only clearing drops it."""

    def __init__(self, cache: Any) -> None:
        self._entries = entries_of(cache)

    def __getitem__(self, link: Any) -> bool:
        if link not in self._entries.values():
            raise KeyError(link)
        return True

    def __iter__(self) -> Iterator[Any]:
        return iter([*self._entries.values()])

    def __len__(self) -> int:
        return len(self._entries)


def guarded_parts(cache: Any) -> Iterator[tuple[Any, frozenset[Any] | None]]:
    """Yield the objects that show a `cache_clear` or a mutated result, with the keys to guard."""
    _, _, limit, count = cache.cache_info()
    if not count:
        return
    entries, held = entries_of(cache), gc.get_referents(cache) if limit else []
    if count != limit:
        yield entries, frozenset(itertools.islice(reversed(entries), _MAX_ENTRIES))
    elif not any(isinstance(x, Tensor) for x in held):  # Evicting a tensor drops its recording.
        yield cache, frozenset(itertools.islice(entries.values(), 1))
    for value in held[:_MAX_ENTRIES]:
        is_own = value is entries or value is vars(cache) or value is cache.__wrapped__
        if not (is_own or isinstance(value, Tensor | tuple)) and holders_of(value):
            yield value, None


def mutable_results_of(cache: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Yield the args, the kwargs and the result of each entry whose result has parts."""
    for key in [*entries_of(cache)][:_MAX_ENTRIES] if not cache.cache_parameters()["typed"] else ():
        given = key if type(key) is tuple else (key,)
        args = (*itertools.takewhile(lambda x: type(x) is not object, given),)
        kwargs = dict(zip(given[len(args) + 1 :: 2], given[len(args) + 2 :: 2], strict=True))
        result = cache(*args, **kwargs)
        if not isinstance(result, Tensor | tuple) and holders_of(result):
            yield args, kwargs, result
