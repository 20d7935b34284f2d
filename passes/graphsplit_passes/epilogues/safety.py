"""Show that computing a match at its op's place changes nothing else in the graph."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from graphsplit.passes import Rewriting, usual_name
from graphsplit_passes.epilogues import NearMissError


@dataclass(frozen=True)
class Match:
    call: fx.Node
    operands: Sequence[Any]
    results: Sequence[fx.Node]
    nodes: Collection[fx.Node]
    """All that lead from the call and the operands to the results, which are among them."""


@dataclass(frozen=True)
class Edit:
    """Each in the graph's order."""

    moved: Sequence[fx.Node]
    """To before the call."""
    erased: Sequence[fx.Node]


def plan_edit(rewriting: Rewriting, match: Match, names: Sequence[str]) -> Edit:
    """Raises NearMissError. `names` are those of the operands."""
    operands = {
        node: name
        for node, name in zip(match.operands, names, strict=True)
        if isinstance(node, fx.Node)
    }
    moved = _late_nodes(rewriting, match.call, operands)
    erased = _needless_nodes(rewriting, match)
    kept = {x for node in match.nodes for x in (node, *node.all_input_nodes)}.difference(erased)
    for node in sorted(match.nodes):
        if rewriting.is_split_point(node):
            raise NearMissError(f"`{usual_name(node)}` is a split point.", node)
        if any(rewriting.writes_to(node, other) for other in kept):
            raise NearMissError(
                f"`{usual_name(node)}` works in place on a tensor that is not the epilogue's own, "
                "which the fused op would leave as it was.",
                node,
            )
    for index, result in enumerate(match.results):
        if any(rewriting.shares_memory(result, other) for other in match.results[:index]):
            raise NearMissError("two of its results share memory.", result)
    for node in [*sorted(match.nodes), *moved]:
        for read in node.all_input_nodes:
            # The fused op reads its operands at the call, and sees no write to what it computes.
            is_computed = read is match.call or (read in match.nodes and node in match.nodes)
            name = operands.get(read) if node in match.nodes else None
            _check_unchanged(
                rewriting, match, read, node, read if is_computed else match.call, name
            )
    return Edit(moved, erased)


def _late_nodes(rewriting: Rewriting, call: fx.Node, operands: dict[fx.Node, str]) -> list[fx.Node]:
    late: dict[fx.Node, str] = {}
    pending = list(operands.items())
    while pending:
        node, name = pending.pop()
        if node is call:
            raise NearMissError(f"`{name}` depends on the op's result.", min(late, default=call))
        if node > call and node not in late:
            late[node] = name
            pending += [(earlier, name) for earlier in node.all_input_nodes]
    for node in sorted(late):
        if not rewriting.is_pure(node):
            raise NearMissError(
                f"`{late[node]}` is computed after the op, and `{usual_name(node)}` cannot be "
                "moved: it is a custom op, or it writes, waits or draws random numbers. Compute "
                f"`{late[node]}` first.",
                node,
            )
    return sorted(late)


def _needless_nodes(rewriting: Rewriting, match: Match) -> list[fx.Node]:
    """The call and all that follows from it must go. Other nodes may have users that stay."""
    erased, followers = set(match.results), [match.call]
    for node in followers:
        erased.add(node)
        for user in () if node in match.results else node.users:
            if user not in followers:
                if user not in match.nodes and not _is_dead(rewriting, user, match.nodes):
                    what = "the op's result" if node is match.call else f"`{usual_name(node)}`"
                    by = (
                        "is returned or kept"
                        if user.op == "output"
                        else f"goes to `{usual_name(user)}`"
                    )
                    raise NearMissError(f"{what} has a second user: it also {by}.", user)
                followers.append(user)
    for node in sorted(match.nodes, reverse=True):
        if all(user in erased or _is_dead(rewriting, user, erased) for user in node.users):
            pending = [node]
            while pending:
                if (dead := pending.pop()) not in erased:
                    erased.add(dead)
                    pending += dead.users
    return sorted(erased)


def _is_dead(rewriting: Rewriting, node: fx.Node, gone: Collection[fx.Node]) -> bool:
    """It has no effect, and serves none but the nodes that go, as a size does."""
    return rewriting.is_pure(node) and all(
        user in gone or _is_dead(rewriting, user, gone) for user in node.users
    )


def _check_unchanged(
    rewriting: Rewriting,
    match: Match,
    read: fx.Node,
    reader: fx.Node,
    since: fx.Node,
    name: str | None,
) -> None:
    what = f"`{name}`" if name else f"a tensor that `{usual_name(reader)}` reads"
    for node in _from_to(*sorted([since, reader])):
        if node not in match.nodes and rewriting.writes_to(node, read):
            if node is match.call:
                raise NearMissError(f"{what} shares memory with what the op writes to.", reader)
            raise NearMissError(f"`{usual_name(node)}` writes to {what} in between.", node)


def _from_to(node: fx.Node, last: fx.Node) -> Iterator[fx.Node]:
    yield node
    while node is not last:
        yield (node := node.next)
