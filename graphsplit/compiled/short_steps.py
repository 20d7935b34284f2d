"""A second program for the short steps of a symbolic graph.

Some passes pay only for a few tokens, and a pass may add no guard. So they rewrite a second copy of
the one trace, and each call takes the program that suits its size. Both are right at every size.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy

from graphsplit.compiled.program import Program
from graphsplit.declarations.options import Options
from graphsplit.fusion.rewrite import SizeBound
from graphsplit.padding.plan import Counts

# A trace assumes that each symbolic size is at least this.
_LEAST = 2


def bound_for_short_steps(program: Program, options: Options) -> SizeBound | None:
    """Return the bound that the passes have asked for most, if a captured call can meet it."""
    symbols = {program.integers[index] for index in program.sizes}
    for bound, _ in program.notes.wanted_bounds.most_common():
        least = dict.fromkeys(symbols, _LEAST)
        counts = (_LEAST,) * options.axis_count
        if bound.size.free_symbols <= symbols and _holds(bound, least, counts, program, options):
            return bound
    return None


def is_worth_having(short: Program, general: Program) -> bool:
    """Whether the passes have done more to the short program, and left it as easy to capture."""
    refusals = [
        bool(x.tokens and x.tokens.plan and x.tokens.plan.refusal) for x in (short, general)
    ]
    return len(short.notes.fusions) > len(general.notes.fusions) and refusals[0] <= refusals[1]


def _holds(
    bound: SizeBound,
    sizes: Mapping[Any, int],
    counts: Counts | None,
    program: Program,
    options: Options,
) -> bool:
    """Whether the bound holds for a call, once that is padded."""
    plan = program.tokens and program.tokens.plan
    if plan and counts and (bucket := options.bucket_for(counts)):
        sizes = {**sizes, **plan.sizes_at(bucket)}
    return bool(bound.size.xreplace({x: sympy.Integer(n) for x, n in sizes.items()}) <= bound.limit)


def short_step_test(short: Program, options: Options) -> Callable[[Sequence[Any]], bool]:
    """Return a function that tells from a call's inputs whether the short program suits it."""
    bound = short.notes.bound
    assert bound is not None

    @functools.lru_cache(maxsize=4096)
    def holds(counts: Counts | None, *sizes: int) -> bool:
        return _holds(bound, short.symbol_values(sizes), counts, short, options)

    return lambda inputs: holds(short.token_counts(inputs), *[inputs[i] for i in short.sizes])
