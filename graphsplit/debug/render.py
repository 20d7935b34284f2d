"""Graphs and launches as Python-like text, with each value's type and each call's line."""

import dis
import io
import operator
import os
import re
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any

import torch
from torch import Tensor, fx

from graphsplit.debug.dump_file import StoredText
from graphsplit.utils.nesting import leaves, map_leaves
from graphsplit.utils.nodes import value_of
from graphsplit.utils.source import source_of_node
from graphsplit.utils.targets import aten_name, sole_overload
from graphsplit.utils.tensors import SYMBOLIC

_SHORT_TYPES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}
_OPERATORS = {operator.add: "+", operator.sub: "-", operator.mul: "*", operator.truediv: "/"}
_OPERATORS |= {operator.matmul: "@", operator.floordiv: "//", operator.pow: "**"}
_MAX_CONSTANT = 80


class ValueName(str):
    """A name that is printed without quotes, even inside a container."""

    def __repr__(self) -> str:
        return str(self)


def type_of(value: Any) -> str:
    """Return a short type such as "bf16[4, 8]", the value of a size, or else ""."""
    if isinstance(value, Tensor):
        name = str(value.dtype).removeprefix("torch.")
        name = re.sub(r"^[a-z]+(?=\d)", lambda kind: _SHORT_TYPES.get(kind[0], kind[0]), name)
        return f"{name}[{', '.join(map(str, value.shape))}]"
    if isinstance(value, tuple | list):
        return f"({', '.join(type_of(item) or 'None' for item in value)})"
    return str(value) if isinstance(value, (int, *SYMBOLIC)) else ""


def statement(name: str, value: Any, expression: str, source: str | None) -> str:
    """Return one line of the form `name: type = expression  # file:line`."""
    kind = type_of(value)
    target = f"{name}{f': {kind}' if kind else ''} = " if name else ""
    return f"{target}{expression}{f'  # {os.path.basename(source)}' if source else ''}"


def call(function: str, args: Any, kwargs: Mapping[str, Any]) -> str:
    """Return the text of a call, whose arguments have a `ValueName` for each tensor."""
    parts = [*map(_argument, args), *(f"{name}={_argument(x)}" for name, x in kwargs.items())]
    return f"{function}({', '.join(parts)})"


def checksum(label: str, text: str) -> ValueName:
    """Stand in for what could be a key or a prompt. 16 bits show a change, and reveal nothing."""
    return ValueName(f"<{label} {zlib.crc32(text.encode(errors='surrogatepass')) & 0xFFFF:04x}>")


def python_call(function: str, args: Any, kwargs: Any, module_names: Mapping[int, str]) -> str:
    """Return the text of a call of the user's Python, which may be given a prompt or its ids."""

    def shown(value: Any) -> Any:
        if type(value) in (str, bytes):
            return checksum("text", repr(value))
        if isinstance(value, torch.nn.Module) and id(value) in module_names:
            return ValueName(module_names[id(value)])
        if type(value) in (list, dict) and ValueName not in map(type, leaves(value)):
            return checksum(f"{len(value)} items", _argument(value))
        if type(value) is dict:
            return {key: shown(item) for key, item in value.items()}
        return type(value)(map(shown, value)) if type(value) in (tuple, list) else value

    return call(function, [*map(shown, args)], {name: shown(x) for name, x in kwargs.items()})


def graph_text(
    graph: fx.Graph, *, renumbered: bool = False, module_names: Mapping[int, str] | None = None
) -> StoredText:
    """Return the graph as text.

    With `renumbered`, each name counts from 0, so that the pieces of equal layers read alike.
    `module_names` has the paths of the modules that split points are given, by their ids.
    """
    names: dict[fx.Node, ValueName] = {}
    counts: Counter[str] = Counter()
    lines = []
    for node in graph.nodes:
        stem = re.sub(r"_\d+$", "", node.name)
        names[node] = ValueName(f"{stem}_{counts[stem]}" if renumbered else node.name)
        counts[stem] += 1
        args, kwargs = fx.map_arg((node.args, node.kwargs), names.__getitem__)
        if node.op == "output":
            lines.append(f"return {_argument(args[0])}")
        elif node.op in ("placeholder", "get_attr"):
            lines.append(f"{names[node]}: {type_of(value_of(node)) or 'object'}")
        else:
            name = names[node] if node.users or value_of(node) is not None else ""
            expression = _expression(node, args, kwargs, module_names or {})
            lines.append(statement(name, value_of(node), expression, source_of_node(node)))
    return StoredText("\n".join(lines) + "\n")


def bytecode_texts(code: CodeType) -> tuple[StoredText | None, StoredText]:
    """Return the code decompiled, or None if depyf cannot do that, and disassembled."""
    listing = io.StringIO()
    dis.dis(code, file=listing)
    try:
        import depyf

        return StoredText(depyf.decompile(code)), StoredText(listing.getvalue())
    except Exception:
        return None, StoredText(listing.getvalue())


def _expression(node: fx.Node, args: Any, kwargs: Any, module_names: Mapping[int, str]) -> str:
    target: Any = node.meta.get("function", node.target)
    if method := target if isinstance(target, str) else getattr(target, "calls_method", None):
        return call(f"{_argument(args[0])}.{method}", args[1:], kwargs)
    if target is operator.getitem:
        return f"{_argument(args[0])}[{_index(args[1])}]"
    if sign := next((sign for known, sign in _OPERATORS.items() if target is known), None):
        return f" {sign} ".join(map(_argument, args))
    if leaf_call := node.meta.get("leaf_call"):  # Its node has only the traced values.
        args, kwargs = leaf_call.arguments.filled([*args, *map(operator.call, leaf_call.modules)])
        return python_call(leaf_call.target.name, args, kwargs, module_names)
    return call(_function_name(target), args, kwargs)


def _function_name(function: Callable[..., Any]) -> str:
    if sole_overload(function) is not None:
        return str(function).removesuffix(".default")
    name = getattr(function, "__name__", type(function).__name__)
    module = getattr(function, "__module__", None) or "builtins"
    if aten_name(function) or module == "torch.nn.functional":
        is_functional = getattr(torch.nn.functional, name, None) is function
        return f"{'F' if is_functional else 'torch'}.{name}"
    return f"{module.lstrip('_')}.{name}".removeprefix("builtins.")


def _index(index: Any) -> str:
    if isinstance(index, tuple):
        return ", ".join(map(_index, index))
    if isinstance(index, slice):
        parts = [index.start, index.stop, *([] if index.step is None else [index.step])]
        return ":".join("" if part is None else _argument(part) for part in parts)
    return "..." if index is ... else _argument(index)


def _argument(value: Any) -> str:
    def leaf(item: Any) -> ValueName:
        if isinstance(item, ValueName):
            return item
        is_plain = item is None or type(item).__module__ in ("builtins", "torch")
        text = type_of(item) if isinstance(item, Tensor) else repr(item) if is_plain else ""
        text = text or f"<{type(item).__name__}>"
        return ValueName(text if len(text) <= _MAX_CONSTANT else text[:_MAX_CONSTANT] + "...")

    return repr(map_leaves(leaf, value))
