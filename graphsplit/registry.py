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

_compiled_code = WeakIdKeyDictionary()


def split_points(options: Options) -> dict[Hashable, Target]:
    return targets | {target.key: target for target in options.split_ops}


def note_compiled(code: CodeType) -> None:
    _compiled_code[code] = True


def forget_compiled() -> None:
    """Dynamo has no guard on this registry, so its graphs must go when they could be outdated."""
    for code in list(_compiled_code):
        _torch.forget_compiled(code)
    _compiled_code.clear()
