"""The split points that hold for every model in this process."""

from collections.abc import Hashable
from types import CodeType

from torch.utils.weak import WeakIdKeyDictionary

from graphsplit import _torch
from graphsplit.options import Options
from graphsplit.targets import Target

targets: dict[Hashable, Target] = {}

# Asked for with `split_at`, but neither seen in a graph nor warned about yet.
unproven: set[Target] = set()

# Both by `family`.
uncapturable: set[Hashable] = set()
padding_safe: set[Hashable] = set()

# Part of the key of every recording that is made without Dynamo.
version = 0

_compiled_code = WeakIdKeyDictionary()


def split_points(options: Options) -> dict[Hashable, Target]:
    return targets | {target.key: target for target in options.split_ops}


def family(target: Target) -> Hashable:
    """What is declared of one overload holds for the whole op."""
    return target.name if target.function is None else target.function


def is_capturable(target: Target) -> bool:
    return family(target) not in uncapturable


def is_padding_safe(target: Target) -> bool:
    return family(target) in padding_safe


def note_compiled(code: CodeType) -> None:
    _compiled_code[code] = True


def forget_compiled() -> None:
    """Dynamo has no guard on this registry, so its graphs must go when they could be outdated."""
    global version
    version += 1
    for code in list(_compiled_code):
        _torch.forget_compiled(code)
    _compiled_code.clear()
