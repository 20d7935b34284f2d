"""Try each proposal for a call, and make the first that is both exact and safe."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, fx

from graphsplit.passes import Epilogue, Rewriting
from graphsplit_passes.epilogues import NearMissError
from graphsplit_passes.epilogues.editing import substitute
from graphsplit_passes.epilogues.finding import Finder, Proposal, Side, model_side
from graphsplit_passes.epilogues.safety import Match, plan_edit
from graphsplit_passes.epilogues.terms import Reading, Term
from graphsplit_passes.epilogues.values import described, numel_of, shape_of, tensors_in

_MAX_ATTEMPTS = 64


def fuse(epilogue: Epilogue, rewriting: Rewriting) -> None:
    if not (calls := rewriting.calls_of(epilogue.op)):
        return
    model = model_side(rewriting)
    finder = Finder(epilogue.outline, model)
    for call in calls:
        attempts = (
            _Attempt(epilogue, rewriting, model, call, proposal, operands, reshapes)
            for proposal in finder.proposals(call)
            for operands in itertools.product(*proposal.operands)
            for reshapes in (False, True)
        )
        misses: list[tuple[int, NearMissError]] = []
        for attempt in itertools.islice(filter(_Attempt.is_plausible, attempts), _MAX_ATTEMPTS):
            try:
                attempt.make()
                break
            except NearMissError as miss:
                if attempt.proposal.calls:  # Or every call would nearly match a cast.
                    misses.append((attempt.progress, miss))
        else:
            if misses:
                _, closest = min(misses, key=lambda each: (-each[0], len(each[1].reason)))
                rewriting.note_near_miss(call, closest.reason, closest.culprit)


class _Attempt:
    def __init__(
        self,
        epilogue: Epilogue,
        rewriting: Rewriting,
        model: Side,
        call: fx.Node,
        proposal: Proposal,
        operands: Sequence[Any],
        reshapes: bool,
    ) -> None:
        """If it `reshapes`, operands with as many elements as the op's result get its shape."""
        self._epilogue, self._rewriting, self._model, self._call = epilogue, rewriting, model, call
        self.proposal, self._operands, self._reshapes = proposal, operands, reshapes
        self._raw = tensors_in(rewriting.value(call))[0]
        self._last = max(choices[0] for choices in proposal.results)
        self.progress = 0
        """How many checks it has passed. The reason to give is that of the closest attempt."""

    def is_plausible(self) -> bool:
        values = self._rewriting.value(list(self._operands))
        are_single = not any(isinstance(value, tuple | list) for value in values)
        return are_single and (not self._reshapes or any(map(self._needs_reshape, values)))

    def make(self) -> None:
        """Raises NearMissError, with the graph as it was."""
        values, reading, wanted = self._read_epilogue()
        self.progress += 1
        match = self._match([*map(reading.term, wanted)])
        self.progress += 1
        if reading.unspelled:
            raise NearMissError(reading.unspelled[0], self._last)
        self.progress += 1
        edit = plan_edit(self._rewriting, match, self._epilogue.operands)
        self.progress += 1
        fused = self._fused_results(values, wanted, match)
        substitute(self._rewriting, self._epilogue, match, edit, values, fused)

    def _needs_reshape(self, value: Any) -> bool:
        raw = self._raw
        is_as_large = isinstance(value, Tensor) and numel_of(value) == numel_of(raw)
        return self._reshapes and is_as_large and shape_of(value) != shape_of(raw)

    def _reading(self) -> Reading:
        reading, results = Reading(), tensors_in(self._rewriting.value(self._call))
        for index, tensor in enumerate(results):
            reading.name(tensor, ("result", index), f"result[{index}]" if results[1:] else "result")
        for name, value in zip(self._epilogue.operands, self._values(), strict=True):
            if isinstance(value, Tensor):
                reading.name(value, name, name)
        return reading

    def _values(self) -> list[Any]:
        return self._rewriting.value(list(self._operands))

    def _read_epilogue(self) -> tuple[list[Any], Reading, list[Tensor]]:
        """What the fused op would get for the operands, and what it should make of them."""
        reading, raw = self._reading(), self._rewriting.value(self._call)

        def run() -> tuple[list[Any], Any]:
            given = self._values()
            values = [x.reshape(self._raw.shape) if self._needs_reshape(x) else x for x in given]
            return values, self._epilogue.function(raw, *values)

        try:
            values, wanted = self._rewriting.evaluate(run, (), {}, self._call, reading.note)
        except ValueError as error:
            reason = f"the epilogue does not apply to these operands ({error})."
            raise NearMissError(reason, self._last) from None
        return values, reading, tensors_in(wanted)

    def _match(self, wanted: Sequence[Term]) -> Match:
        """Find the model's nodes that have those values."""
        rewriting, reading, values = self._rewriting, self._reading(), dict[fx.Node, Any]()

        def value(node: fx.Node) -> Any:
            return values[node] if node in values else rewriting.value(node)

        for node in sorted(self._leading_to(itertools.chain(*self.proposal.results))):
            args, kwargs = fx.map_arg((node.args, node.kwargs), value)
            try:
                values[node] = rewriting.rerun(node, args, kwargs, reading.note)
            except ValueError as error:
                raise NearMissError(f"it could not be examined ({error}).", node) from None
        results = []
        for term, choices in zip(wanted, self.proposal.results, strict=True):
            found = {x: reading.term(value(x)) for x in choices if isinstance(value(x), Tensor)}
            if term not in found.values():
                node, other = next(iter(found.items()), (self._last, term))
                theirs = "does so on other shapes" if other.text == term.text else term.text
                reason = f"it computes {other.text}, and the epilogue {theirs}."
                raise NearMissError(reason, node)
            results.append(next(node for node, other in found.items() if other == term))
        return Match(self._call, self._operands, results, self._leading_to(results))

    def _leading_to(self, ends: Iterable[fx.Node]) -> set[fx.Node]:
        found, pending = set(), list(ends)
        while pending:
            node = pending.pop()
            if node in found or node is self._call or any(node is x for x in self._operands):
                continue
            if adapted := self._model.adapted(node):
                found.add(node)
                pending.append(adapted)
            elif node in self.proposal.calls:
                found.add(node)
                pending += self._model.tensors(node)
        return found

    def _fused_results(self, values: Sequence[Any], wanted: Sequence[Tensor], match: Match) -> Any:
        rewriting, call, fused = self._rewriting, self._call, self._epilogue.fused
        if any(rewriting.value(node).requires_grad for node in match.results):
            raise NearMissError("gradients are enabled. Fusion is for inference only.", call)
        args, kwargs = rewriting.value((call.args, call.kwargs))
        given = self._epilogue.fused_arguments(args, kwargs, values)
        try:
            results = rewriting.evaluate(fused, *given, call)
        except ValueError as error:
            reason = f"the fused op's fake function refuses these arguments ({error})."
            raise NearMissError(reason, call) from None
        found, expected = (", ".join(map(described, x)) for x in (tensors_in(results), wanted))
        if found != expected:
            raise NearMissError(f"the fused op returns {found}, and the epilogue {expected}.", call)
        return results
