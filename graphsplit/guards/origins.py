"""Classify a source file by who owns it, which decides how much of what it reads is guarded."""

import enum
import functools
import os
import re
import sys
import sysconfig
from types import ModuleType

from graphsplit.utils.source import OUR_FOLDER, TORCH_FOLDER, is_user_file


class Origin(enum.Enum):
    USER = enum.auto()
    """The model's own code, or that of a package such as transformers."""
    TORCH_NN = enum.auto()
    """`torch.nn`, which reads hook tables and functions that users patch, so its globals count."""
    LIBRARY = enum.auto()
    """Library code. The attributes that it reads from its arguments count, but not its globals."""
    INTERNAL = enum.auto()
    """The internals of torch, Python and graphsplit. Only the code that they call counts."""
    IGNORED = enum.auto()
    """Logging, imports and compilers. Nothing that they call counts."""


_STANDARD = sysconfig.get_path("stdlib") + os.sep
_STANDARD_IGNORED = re.compile(
    r"logging/|_?(py_)?warnings\.py|importlib/|traceback\.py|<frozen imp"
)
_STANDARD_CONTAINERS = re.compile(r"collections/|(weakref|queue|enum|configparser|functools)\.py")
_TORCH_IGNORED = re.compile(r"_dynamo/convert_frame|_inductor/runtime/|_subclasses/|_logging/")
_TORCH_INTERNAL = re.compile(r"_|utils/_|overrides\.py|fx/|cuda/|backends/")
_OURS_IGNORED = re.compile(r"lazy/traces\.py$|/guards/(?!tracer)\w+\.py$")
_PACKAGES_IGNORED = re.compile(r"-packages/(triton|sympy|loguru|structlog|coverage|_pytest)/")
_PACKAGES_LIBRARY = re.compile(r"-packages/numpy/")


@functools.lru_cache(maxsize=4096)
def origin_of(path: str) -> Origin:
    plain = path.replace(os.sep, "/")
    if path.startswith(OUR_FOLDER):
        return Origin.IGNORED if _OURS_IGNORED.search(plain) else Origin.INTERNAL
    if path.startswith(TORCH_FOLDER):
        name = plain[len(TORCH_FOLDER) :]
        if _TORCH_IGNORED.match(name):
            return Origin.IGNORED
        if name.startswith("nn/"):
            return Origin.TORCH_NN
        return Origin.INTERNAL if _TORCH_INTERNAL.match(name) else Origin.LIBRARY
    if is_standard(path):
        name = plain.removeprefix(_STANDARD.replace(os.sep, "/"))
        if _STANDARD_IGNORED.match(name):
            return Origin.IGNORED
        return Origin.LIBRARY if _STANDARD_CONTAINERS.match(name) else Origin.INTERNAL
    if _PACKAGES_IGNORED.search(plain):
        return Origin.IGNORED
    if _PACKAGES_LIBRARY.search(plain):
        return Origin.LIBRARY
    return Origin.USER if is_user_file(path) else Origin.INTERNAL


def is_standard(path: str) -> bool:
    return path.startswith("<frozen ") or (path.startswith(_STANDARD) and "-packages" not in path)


def is_users_module(module: ModuleType) -> bool:
    """Whether it is the user's. So is one with no file, as in a notebook, unless it is built in."""
    names = vars(module)
    if isinstance(path := names.get("__file__"), str):
        return origin_of(path) is Origin.USER and not is_library_name(str(names.get("__name__")))
    return type(module) is ModuleType and not is_library_name(str(names.get("__name__")))


def is_library_name(module: str) -> bool:
    package = module.partition(".")[0]
    return package in sys.stdlib_module_names or package in ("torch", "graphsplit", "numpy")
