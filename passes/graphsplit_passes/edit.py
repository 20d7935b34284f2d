"""Replace a match by its fused op, if that changes nothing else in the graph.

The fused op computes the whole match at the place of the original op. `plan_edit` checks that this
is safe, and `substitute` makes the change.
"""

import operator
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from graphsplit.passes import Epilogue, Rewriting, usual_name
from graphsplit_passes.shapes import is_dense, shape_of, strides_of, tensors_in


class NearMissError(Exception):
    """A candidate cannot be fused. `blocker` is the node that prevents it."""

    def __init__(self, reason: str, blocker: fx.Node) -> None:
        super().__init__(reason)
        self.reason, self.blocker = reason, blocker


def second_user(what: str, user: fx.Node) -> NearMissError:
    by = "is returned or kept" if user.op == "output" else f"goes to `{usual_name(user)}`"
    return NearMissError(f"{what} has a second user: it also {by}.", user)


@dataclass(frozen=True)
class EpilogueMatch:
    """The model's nodes that compute exactly what an epilogue does."""

    call: fx.Node
    operands: Sequence[Any]
    results: Sequence[fx.Node]
    nodes: Collection[fx.Node]
    """All nodes between the call or the operands and the results, including the results."""


@dataclass(frozen=True)
class GraphEdit:
    """The nodes to move and to erase, each in the graph's order."""

    moved: Sequence[fx.Node]
    """The nodes that move to just before the call."""
    erased: Sequence[fx.Node]


def plan_edit(rewriting: Rewriting, match: EpilogueMatch, names: Sequence[str]) -> GraphEdit:
    """Return the edit for a match, or raise NearMissError. `names` are the operands' names."""
    operands = {
        node: name
        for node, name in zip(match.operands, names, strict=True)
        if isinstance(node, fx.Node)
    }
    moved = _nodes_to_move(rewriting, match.call, operands)
    erased = _nodes_to_erase(rewriting, match)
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
    return GraphEdit(moved, erased)


def _nodes_to_move(
    rewriting: Rewriting, call: fx.Node, operands: dict[fx.Node, str]
) -> list[fx.Node]:
    """Return the nodes after the call that the operands need, which must be moved up."""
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


def _nodes_to_erase(rewriting: Rewriting, match: EpilogueMatch) -> list[fx.Node]:
    """Return the nodes to erase.

    The call and all that depends on it must go. Other nodes may have users that stay.
    """
    erased, followers = set(match.results), [match.call]
    for node in followers:
        erased.add(node)
        for user in () if node in match.results else node.users:
            if user not in followers:
                if user not in match.nodes and not _is_dead(rewriting, user, match.nodes):
                    what = "the op's result" if node is match.call else f"`{usual_name(node)}`"
                    raise second_user(what, user)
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
    """Whether the node is pure and is used only by the nodes that go, as a size may be."""
    return rewriting.is_pure(node) and all(
        user in gone or _is_dead(rewriting, user, gone) for user in node.users
    )


def _check_unchanged(
    rewriting: Rewriting,
    match: EpilogueMatch,
    read: fx.Node,
    reader: fx.Node,
    since: fx.Node,
    name: str | None,
) -> None:
    """Raise NearMissError if anything writes to `read` between `since` and `reader`."""
    what = f"`{name}`" if name else f"a tensor that `{usual_name(reader)}` reads"
    for node in _nodes_between(*sorted([since, reader])):
        if node not in match.nodes and rewriting.writes_to(node, read):
            if node is match.call:
                raise NearMissError(f"{what} shares memory with what the op writes to.", reader)
            raise NearMissError(f"`{usual_name(node)}` writes to {what} in between.", node)


def _nodes_between(node: fx.Node, last: fx.Node) -> Iterator[fx.Node]:
    yield node
    while node is not last:
        yield (node := node.next)


def substitute(
    rewriting: Rewriting,
    epilogue: Epilogue,
    match: EpilogueMatch,
    edit: GraphEdit,
    operands: Sequence[Any],
    results: Any,
) -> None:
    """Replace a match by the fused op, or raise NearMissError and leave the graph unchanged.

    `operands` and `results` are the fused op's fake values, whose shapes may differ from the
    model's.
    """
    call = match.call
    wanted = rewriting.value([*match.results])
    for new, old, node in zip(tensors_in(results), wanted, match.results, strict=True):
        is_alike = shape_of(new) == shape_of(old) and strides_of(new) == strides_of(old)
        if not (is_alike or (is_dense(new) and is_dense(old))):
            reason = (
                f"its result has the strides {strides_of(old)}, the fused op's {strides_of(new)}."
            )
            raise NearMissError(reason, node)
    pairs = zip(rewriting.value([*match.operands]), operands, strict=True)
    operand_sizes = [_new_sizes(rewriting, match, *pair) for pair in pairs]
    pairs = zip(tensors_in(results), wanted, strict=True)
    result_sizes = [_new_sizes(rewriting, match, *pair) for pair in pairs]

    def add(target: Any, *args: Any) -> fx.Node:
        return rewriting.insert(target, args, {}, before=call)

    def reshaped(node: Any, sizes: list[Any] | None) -> Any:
        if sizes is None:
            return node
        return add(
            torch.reshape, node, [x if isinstance(x, int) else add("size", *x) for x in sizes]
        )

    rewriting.note_fusion(call)
    for node in edit.moved:
        call.prepend(node)
    given = [*map(reshaped, match.operands, operand_sizes)]
    arguments = epilogue.fused_arguments(call.args, call.kwargs, given)
    fused = rewriting.insert(epilogue.fused, *arguments, before=call)
    items = [fused]
    if not isinstance(results, Tensor):
        items = [add(operator.getitem, fused, index) for index in range(len(results))]
    for node, item, sizes in zip(match.results, items, result_sizes, strict=True):
        rewriting.replace(node, reshaped(item, sizes))
    for node in reversed(edit.erased):
        rewriting.graph.erase_node(node)


def _new_sizes(
    rewriting: Rewriting, match: EpilogueMatch, value: Any, like: Any
) -> list[Any] | None:
    """Return the sizes that reshape `value` to `like`, or None if it needs no reshape.

    Each size is a number, or a node and one of its dims, so that it is known before the call.
    """
    if not isinstance(value, Tensor) or shape_of(value) == shape_of(like):
        return None
    sizes = [size if isinstance(size, int) else -1 for size in shape_of(like)]
    if sizes.count(-1) < 2:
        return sizes
    known = {
        size: (node, dim)
        for node in (*match.call.all_input_nodes, *match.operands)
        if isinstance(tensor := rewriting.value(node), Tensor)
        for dim, size in enumerate(shape_of(tensor))
    }
    found = [size if isinstance(size, int) else known.get(size, -1) for size in shape_of(like)]
    if found.count(-1) > 1:
        reason = f"it needs a reshape to {[*shape_of(like)]}, sizes that the op is not given."
        raise NearMissError(reason, match.call)
    return found
