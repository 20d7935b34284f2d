"""Describe what a model holds outside its graphs: its modules' attributes, and its split points.

A split point's body reads these on every call, so no graph shows a change to them.
"""

import enum
import functools
import inspect
import itertools
import numbers
import os
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from graphsplit import _torch
from graphsplit.debug.dump_file import StoredText
from graphsplit.debug.render import checksum, type_of
from graphsplit.errors import GraphsplitError
from graphsplit.guards.guard_set import modules_in
from graphsplit.guards.origins import is_library_name
from graphsplit.utils.source import is_user_file
from graphsplit.utils.targets import Target, custom_op

_SHOWN_WHOLE = (numbers.Number, type(None), torch.dtype, enum.Enum)
_MAX_DEPTH, _MAX_ITEMS, _MAX_FIELDS, _MOST_READ = 3, 8, 256, 4096
# A larger integer is a hash or an address, which differs in every process.
_LARGEST_SETTING = 2**40
_OF_EVERY_MODULE = vars(nn.Module()).keys() - {"training"}


def named_modules(roots: Mapping[str, Any]) -> dict[str, nn.Module]:
    """Return every module in or under the values of `roots`, by its path."""
    found: dict[str, nn.Module] = {}
    seen: set[nn.Module] = set()
    for name, value in roots.items():
        for index, root in enumerate(modules_in(value)):
            found.update(root.named_modules(seen, name if root is value else f"{name}.{index}"))
    return found


def module_names(roots: Mapping[str, Any]) -> dict[int, str]:
    return {id(module): path for path, module in named_modules(roots).items()}


def attributes_text(roots: Mapping[str, Any]) -> StoredText:
    """Return a line of the form `path = value` for each module, and for each of its attributes."""
    lines, seen = [], set[int]()
    for path, module in named_modules(roots).items():
        lines.append(f"{path} = {type(module).__name__}\n")
        for name, value in vars(module).items():
            if name not in _OF_EVERY_MODULE:
                lines += [f"{at} = {text}\n" for at, text in _fields(f"{path}.{name}", value, seen)]
    return StoredText("".join(lines))


def _fields(path: str, value: Any, seen: set[int], depth: int = 0) -> Iterator[tuple[str, str]]:
    """Yield the paths and values in one attribute. A config that modules share is given once."""
    fields = value if type(value) is dict else vars(value) if _is_plain_object(value) else None
    if fields is None or depth == _MAX_DEPTH or not _are_names(fields):
        yield path, _value_text(value if fields is None else fields)
    elif id(value) not in seen:
        seen.add(id(value))
        for name, item in [*fields.items()]:
            yield from _fields(f"{path}.{name}", item, seen, depth + 1)


def _are_names(fields: dict[Any, Any]) -> bool:
    """Whether the keys can be shown. Other keys are data, such as ids or prompts."""
    return len(fields) <= _MAX_FIELDS and all(type(x) is str and x.isidentifier() for x in fields)


def _is_plain_object(value: Any) -> bool:
    """Whether it is an object of the user's that only holds data, as a config does."""
    kind = type(value)
    if callable(value) or issubclass(kind, (Tensor, *_SHOWN_WHOLE)) or not kind.__dictoffset__:
        return False
    return kind.__name__ == "SimpleNamespace" or not is_library_name(kind.__module__)


def _value_text(value: Any, depth: int = 0) -> str:
    kind = type(value)
    if kind is int and abs(value) > _LARGEST_SETTING:
        return "<large integer>"
    if issubclass(kind, _SHOWN_WHOLE):
        return str(value)
    if issubclass(kind, Tensor):
        return type_of(value)
    if kind is str:  # A path differs between checkouts.
        return "<path>" if os.path.isabs(value) else checksum("text", value)
    if kind in (FunctionType, MethodType, BuiltinFunctionType):
        code = getattr(value, "__code__", None)
        name = getattr(value, "__name__", kind.__name__)
        return checksum(name, _code_text(code)) if code else f"<{name}>"
    if kind is functools.partial:
        value, kind = (value.func, value.args, value.keywords), list
    if kind not in (tuple, torch.Size, list, dict, set, frozenset) or depth == _MAX_DEPTH:
        return f"<{kind.__name__}>"
    parts = (
        itertools.chain(*[*value.items()][:_MOST_READ]) if kind is dict else [*value][:_MOST_READ]
    )
    items = [_value_text(item, depth + 1) for item in parts]
    text = ", ".join(sorted(items) if kind in (set, frozenset) else items)
    is_setting = issubclass(kind, tuple) and len(items) <= _MAX_ITEMS
    return f"({text})" if is_setting else checksum(f"{len(value)} items", text)


def _code_text(code: CodeType) -> str:
    """Return what the code does, without its place in its file."""
    parts = (_code_text(x) if type(x) is CodeType else _value_text(x) for x in code.co_consts)
    return repr((code.co_code, code.co_names, *parts))


def bodies(targets: Iterable[Target], device: torch.device) -> list[dict[str, Any]]:
    """Return the source of each of these split points that is the user's Python."""
    found = []
    for target in targets:
        function = target.function
        if function is None:
            with suppress(GraphsplitError):  # It is one of torch's own ops.
                function = _torch.python_kernel(custom_op(target.name), device)
        function = inspect.unwrap(function) if function else None
        if inspect.isfunction(function) and is_user_file(function.__code__.co_filename):
            found.append({"op": target.name, "text": StoredText(_body_text(function))})
    return found


def _body_text(function: FunctionType) -> str:
    """Return the function's source, and the values of the variables that it names outside it."""
    try:
        source = textwrap.dedent(inspect.getsource(function))
    except OSError:
        source = f"{_value_text(function)}\n"
    try:
        named = inspect.getclosurevars(function)
    except ValueError:  # A variable of its closure has no value yet.
        return source
    fields = (
        field
        for name, value in sorted({**named.globals, **named.nonlocals}.items())
        if not isinstance(value, ModuleType | type)
        for field in _fields(name, value, set())
    )
    return source + "".join(f"{path} = {text}\n" for path, text in fields)
