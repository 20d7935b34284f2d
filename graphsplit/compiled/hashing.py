"""Hash values the same way in every process, and build the keys of the compile caches from them.

Equal hashes must mean that torch would compile the same code, so a value that cannot be hashed
reliably raises `NotStorableError`. Functions and classes are hashed by their code as it is in
memory: their files may have been edited since the import, and a patch at run time is in no file.
"""

import builtins
import contextvars
import dataclasses
import enum
import functools
import hashlib
import inspect
import logging
import platform
import re
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import fx

from graphsplit import _torch
from graphsplit._torch.inductor import (
    compiler_settings,
    inductor_has_custom_passes,
)
from graphsplit._torch.releases import versions
from graphsplit.compiled.fingerprint import Reference
from graphsplit.declarations.options import Options
from graphsplit.fusion.discovery import Passes
from graphsplit.guards.flatten import CONSTANTS, IMMUTABLE_TYPE
from graphsplit.padding.attention import attention_over_real_keys
from graphsplit.utils.global_modes import Modes, settings_key
from graphsplit.utils.targets import Target, is_custom_op

_BY_REPR = CONSTANTS | {float, complex, slice, re.Pattern, types.NotImplementedType, torch.Tag}
_BY_REPR |= {types.GenericAlias, types.UnionType, torch.finfo, torch.iinfo}
_NATIVE = (
    *(types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.ClassMethodDescriptorType),
    types.MethodWrapperType,
)
_LIBRARIES = ("torch", "builtins", "operator", "_operator", "math")
_BUILTINS = [name for name in vars(builtins) if not name.startswith("_")]
# Python, pickle and Dynamo add these to a class, a function or an enum's member as they go.
_ADDED_LATER = ("__slotnames__", "__annotat", "___", "_inverted_", "_torchdynamo")


class NotStorableError(Exception):
    """A value cannot be cached on disk. The message is a phrase that says why."""


def digest(text: str | bytes) -> str:
    data = text if isinstance(text, bytes) else text.encode(errors="surrogatepass")
    return hashlib.sha256(data).hexdigest()[:32]


def is_library_code(function: Any) -> bool:
    """Whether `function` is torch's or Python's, so that the versions in every key cover it."""
    owner = getattr(function, "__objclass__", function)
    module = getattr(owner, "__module__", None) or type(getattr(owner, "__self__", 0)).__module__
    # `functools.wraps` gives a patch the module of what it replaces.
    home = function.__globals__.get("__name__", "") if inspect.isfunction(function) else module
    return home.partition(".")[0] in _LIBRARIES


def refuse_triton_launch(target: Any) -> None:
    """Raise if a node's target launches a Triton kernel, which it names by a local index."""
    if isinstance(target, _torch.HigherOrderOperator) and "triton" in target.__name__:
        raise NotStorableError("it launches a Triton kernel outside any custom op")


def shadowed_builtins(scope: dict[str, Any]) -> list[str]:
    """Return the builtins that a global hides. Dynamo does not guard against a new such global."""
    return sorted(name for name in _BUILTINS if name in scope)


class StableHasher:
    """Hashes values by their contents. It memoizes by id, so they must not change meanwhile."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[str, Any]] = {}
        self._codes: set[types.CodeType] = set()

    def hash(self, value: Any) -> str:
        """Return the hash, or raise NotStorableError for an object whose state could matter."""
        if type(value) in _BY_REPR:
            return repr(value)
        if id(value) not in self._known:
            self._known[id(value)] = "itself", value
            try:
                self._known[id(value)] = digest(self._describe(value)), value
            except NotStorableError:
                del self._known[id(value)]
                raise
        return self._known[id(value)][0]

    def covers(self, value: Any) -> bool:
        """Whether an edit to this code or class would change one of the hashes so far."""
        if isinstance(value, types.CodeType):
            return value in self._codes
        return isinstance(value, type) and id(value) in self._known

    def shallow_hash(self, value: Any) -> str:
        """Hash a value that a function or a class holds. Other classes go by name, objects by type.

        Containers are hashed item by item, because Dynamo reads them there with no guard.
        """
        if isinstance(value, enum.Enum):
            return f"{_qualified(type(value))}.{value.name}"
        if type(value) in _BY_REPR or isinstance(value, (types.FunctionType, *_NATIVE)):
            return self.hash(value)
        if (text := _container(value, self.shallow_hash)) is not None:
            return text
        if (parts := _functions_in(value)) is not None:
            return f"{type(value).__name__}{self.shallow_hash(parts)}"
        if isinstance(value, types.ModuleType):
            return f"module {value.__name__}"
        return _qualified(value if isinstance(value, type) else type(value))

    def _describe(self, value: Any) -> str:
        kind = type(value)
        if isinstance(value, enum.Enum):
            return f"{self.hash(kind)}.{value.name} = {self.hash(_attributes(value))}"
        if (text := _container(value, self.hash)) is not None:
            return text
        if isinstance(value, type):
            return self._class(value)
        if kind is types.FunctionType:
            return self._function(value)
        if kind is types.CodeType:
            return self._code(value)
        if isinstance(value, _NATIVE):
            owner = getattr(value, "__objclass__", None) or getattr(value, "__self__", None)
            return f"{_qualified(value)} of {self.shallow_hash(owner)}"
        if isinstance(value, _torch.OpOverload | _torch.OpOverloadPacket):
            return self._op(value)
        if kind is Reference:
            return self._graph_target(value.value)
        if _functions_in(value) is not None:
            return self.shallow_hash(value)
        if dataclasses.is_dataclass(value):
            parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
            return f"{_qualified(kind)}{self.hash(parts)}"
        if isinstance(value, types.ModuleType | _torch.HigherOrderOperator):
            return f"{_qualified(kind)} {value.__name__}"
        if isinstance(value, logging.Logger | contextvars.ContextVar):
            return f"{_qualified(kind)} {value.name}"
        if isinstance(value, sympy.Basic | fx.Graph) or kind.__module__ == "typing":
            return f"{_qualified(kind)} {value}"
        if kind is object:
            return "object"
        raise NotStorableError(f"it depends on the identity of a {_qualified(kind)}")

    def _class(self, kind: type) -> str:
        if kind.__flags__ & IMMUTABLE_TYPE:
            return _qualified(kind)
        members = [(name, self.shallow_hash(member)) for name, member in _attributes(kind)]
        if isinstance(kind, enum.EnumMeta):
            members += self._enum_members(kind)
        return f"{_qualified(kind)}{members}{self.hash((*kind.__bases__, type(kind)))}"

    def _enum_members(self, kind: Any) -> list[tuple[str, str]]:
        """Hash each member's attributes, which Dynamo can read directly and with no guard."""
        for base in kind.__mro__:
            for name, member in vars(base).items() if base.__module__ != "enum" else ():
                is_computed = getattr(member, "fget", None) or name == "__getattr__"
                if is_computed or isinstance(member, functools.cached_property):
                    raise NotStorableError(f"it uses {_qualified(kind)}, an enum with a property")
        return [(name, self.hash(_attributes(x))) for name, x in kind.__members__.items()]

    def _function(self, function: types.FunctionType) -> str:
        if _torch.is_assumed_constant(function):
            raise NotStorableError(f"the result of {_qualified(function)} is assumed constant")
        held = [function.__name__, function.__defaults__, function.__kwdefaults__]
        held += _attributes(function)
        for cell in function.__closure__ or ():
            try:
                held.append(cell.cell_contents)
            except ValueError:
                held.append(None)
        code, shadowed = function.__code__, shadowed_builtins(function.__globals__)
        return f"{_qualified(function)} {self.hash(code)} {self.shallow_hash(held)} {shadowed}"

    def _code(self, code: types.CodeType) -> str:
        """Describe the code with its file and lines, since stored graphs hold source lines."""
        self._codes.add(code)
        place = code.co_filename, code.co_firstlineno, code.co_linetable
        names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
        counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
        body = code.co_code, code.co_exceptiontable, self.hash(code.co_consts)
        return repr((place, names, counts, body))

    def _op(self, op: Any) -> str:
        if isinstance(op, _torch.OpOverloadPacket):
            if _torch.packet_name(op).startswith("aten::"):
                return str(op)
            return self.hash([getattr(op, name) for name in op.overloads()])
        if not is_custom_op(op):
            return str(op)
        if not _torch.is_opaque(op):
            raise NotStorableError(f"a kernel of {op.name()} is compiled in")
        tags = sorted(map(str, op.tags))
        return f"{_torch.schema_of(op)} {tags} {self.shallow_hash(_torch.fake_function(op))}"

    def _graph_target(self, value: Any) -> str:
        """Hash a node's target. A user's function is refused: nothing guards what it calls."""
        refuse_triton_launch(value)
        is_op = isinstance(value, _torch.OpOverload | _torch.OpOverloadPacket)
        is_ours = value is attention_over_real_keys
        if callable(value) and not (is_op or is_ours or is_library_code(value)):
            raise NotStorableError(f"its graph calls {_qualified(value)}")
        return self.hash(value)


def _qualified(value: Any) -> str:
    name = getattr(value, "__qualname__", None) or type(value).__qualname__
    return f"{getattr(value, '__module__', None) or ''}.{name}".removeprefix("builtins.")


def _attributes(holder: Any) -> list[tuple[str, Any]]:
    return sorted(item for item in vars(holder).items() if not item[0].startswith(_ADDED_LATER))


def _container(value: Any, describe: Callable[[Any], str]) -> str | None:
    if isinstance(value, tuple | list):
        items = [*map(describe, value)]
    elif isinstance(value, set | frozenset):
        items = sorted(map(describe, value))
    elif isinstance(value, dict | types.MappingProxyType):
        items = [*map(describe, value.items())]
    else:
        return None
    return f"{_qualified(type(value))}[{', '.join(items)}]"


def _functions_in(value: Any) -> tuple[Any, ...] | None:
    """Return the parts of one of Python's function wrappers, or None for any other value."""
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, property):
        return value.fget, value.fset, value.fdel
    if isinstance(value, functools.partial | functools.partialmethod):
        return value.func, *value.args, *sorted(value.keywords.items())
    if isinstance(value, functools.cached_property):
        return (value.func,)
    return (value.__wrapped__,) if type(value).__name__ == "_lru_cache_wrapper" else None


def hardware() -> list[Any]:
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    gpus = [
        (torch.cuda.get_device_name(i), torch.cuda.get_device_capability(i)) for i in range(count)
    ]
    return [platform.machine(), torch.backends.cpu.get_cpu_capability(), *gpus]


def compiler_key(hasher: StableHasher) -> str:
    """Hash the software, hardware and settings that decide what torch makes of a given graph."""
    if inductor_has_custom_passes():
        raise NotStorableError("Inductor is configured with a custom pass")
    build = torch.version.git_version, torch.version.cuda, _source_hash("graphsplit")
    _torch.settle_attention_order()
    state = settings_key(), Modes.current()
    settings = hasher.shallow_hash([compiler_settings(), _patched_functions()])
    return hasher.hash([versions(), build, hardware(), state, settings])


def options_key(hasher: StableHasher, options: Options, passes: Passes) -> str:
    """Hash the options that affect compiled code, and the passes."""
    named = options.affecting_code | {"split_ops": sorted(map(target_key, options.split_ops))}
    return hasher.hash([named, [(name, _pass_key(hasher, run)) for name, run in passes.items()]])


def target_key(target: Target) -> str:
    if target.function is None:
        return str(target.key)
    return f"{target.name} {StableHasher().shallow_hash(target.function)}"


def _pass_key(hasher: StableHasher, run: Any) -> list[Any]:
    function = getattr(run, "func", run)
    package = (getattr(function, "__module__", None) or "").partition(".")[0]
    try:
        return [
            _source_hash(package),
            hasher.shallow_hash(run),
            hasher.hash(getattr(run, "depends_on", 0)),
        ]
    except NotStorableError:  # A piece's fingerprint already shows what the passes did to it.
        return [_source_hash(package)]


def _patched_functions() -> list[Any]:
    """Return the functions patched into torch, which torch's own can call out of Dynamo's sight."""
    return [
        (name, function)
        for holder in (torch, torch.nn.functional, torch.Tensor)
        for name, function in sorted(vars(holder).items())
        if inspect.isfunction(function) and not is_library_code(function)
    ]


@functools.cache
def _source_hash(package: str) -> str:
    """Hash a package's files. Its version number would stay the same while it is being edited."""
    module = sys.modules.get(package)
    paths = [path for root in getattr(module, "__path__", ()) for path in Path(root).rglob("*.py")]
    if not paths and getattr(module, "__file__", None):
        paths = [Path(str(getattr(module, "__file__", "")))]
    return digest(b"\0".join(path.read_bytes() for path in sorted(paths) if path.is_file()))
