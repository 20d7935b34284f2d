"""The pass that replaces an op and the epilogue after it by the op that does both.

`candidates` proposes matches by the names of calls. `terms` then shows that a match computes
exactly what the epilogue does, and `edit` makes the change if it is safe.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, fx

from graphsplit.passes import Epilogue, Rewriting
from graphsplit_passes.candidates import Candidate, CandidateFinder, GraphWalker, model_walker
from graphsplit_passes.edit import EpilogueMatch, NearMissError, plan_edit, substitute
from graphsplit_passes.shapes import describe, numel_of, shape_of, tensors_in
from graphsplit_passes.terms import Term, TermBuilder

_MAX_ATTEMPTS = 64


def fuse(epilogue: Epilogue, rewriting: Rewriting) -> None:
    """At each call of the epilogue's op, fuse the first candidate that is both exact and safe."""
    if not (calls := rewriting.calls_of(epilogue.op)):
        return
    model = model_walker(rewriting)
    finder = CandidateFinder(epilogue.outline, model)
    for call in calls:
        attempts = (
            _FusionAttempt(epilogue, rewriting, model, call, candidate, operands, reshapes)
            for candidate in finder.candidates(call)
            for operands in itertools.product(*candidate.operands)
            for reshapes in (False, True)
        )
        misses: list[tuple[int, NearMissError]] = []
        for attempt in itertools.islice(
            filter(_FusionAttempt.is_plausible, attempts), _MAX_ATTEMPTS
        ):
            try:
                attempt.make()
                break
            except NearMissError as miss:
                if attempt.candidate.calls:  # Otherwise every call would nearly match a cast.
                    misses.append((attempt.progress, miss))
        else:
            if misses:
                _, closest = min(misses, key=lambda each: (-each[0], len(each[1].reason)))
                rewriting.note_near_miss(call, closest.reason, closest.blocker)


class _FusionAttempt:
    """One attempt to fuse a candidate, with one choice of operands."""

    def __init__(
        self,
        epilogue: Epilogue,
        rewriting: Rewriting,
        model: GraphWalker,
        call: fx.Node,
        candidate: Candidate,
        operands: Sequence[Any],
        reshapes: bool,
    ) -> None:
        """With `reshapes`, operands with as many elements as the op's result get its shape."""
        self._epilogue, self._rewriting, self._model, self._call = epilogue, rewriting, model, call
        self.candidate, self._operands, self._reshapes = candidate, operands, reshapes
        self._op_result = tensors_in(rewriting.value(call))[0]
        self._last = max(choices[0] for choices in candidate.results)
        self.progress = 0
        """The number of checks passed. A near miss reports the attempt that got furthest."""

    def is_plausible(self) -> bool:
        values = self._rewriting.value(list(self._operands))
        are_single = not any(isinstance(value, tuple | list) for value in values)
        return are_single and (not self._reshapes or any(map(self._needs_reshape, values)))

    def make(self) -> None:
        """Make the fusion, or raise NearMissError and leave the graph unchanged."""
        values, terms, wanted = self._run_epilogue()
        self.progress += 1
        match = self._match([*map(terms.term, wanted)])
        self.progress += 1
        if terms.implicit:
            raise NearMissError(terms.implicit[0], self._last)
        self.progress += 1
        edit = plan_edit(self._rewriting, match, self._epilogue.operands)
        self.progress += 1
        fused = self._fused_results(values, wanted, match)
        substitute(self._rewriting, self._epilogue, match, edit, values, fused)

    def _needs_reshape(self, value: Any) -> bool:
        op_result = self._op_result
        is_as_large = isinstance(value, Tensor) and numel_of(value) == numel_of(op_result)
        return self._reshapes and is_as_large and shape_of(value) != shape_of(op_result)

    def _term_builder(self) -> TermBuilder:
        terms, results = TermBuilder(), tensors_in(self._rewriting.value(self._call))
        for index, tensor in enumerate(results):
            terms.name(tensor, ("result", index), f"result[{index}]" if results[1:] else "result")
        for name, value in zip(self._epilogue.operands, self._values(), strict=True):
            if isinstance(value, Tensor):
                terms.name(value, name, name)
        return terms

    def _values(self) -> list[Any]:
        return self._rewriting.value(list(self._operands))

    def _run_epilogue(self) -> tuple[list[Any], TermBuilder, list[Tensor]]:
        """Run the epilogue on fake values, and return its operands, terms and results."""
        terms, op_result = self._term_builder(), self._rewriting.value(self._call)

        def run() -> tuple[list[Any], Any]:
            given = self._values()
            values = [
                x.reshape(self._op_result.shape) if self._needs_reshape(x) else x for x in given
            ]
            return values, self._epilogue.function(op_result, *values)

        try:
            values, wanted = self._rewriting.evaluate(run, (), {}, self._call, terms.note)
        except ValueError as error:
            reason = f"the epilogue does not apply to these operands ({error})."
            raise NearMissError(reason, self._last) from None
        return values, terms, tensors_in(wanted)

    def _match(self, wanted: Sequence[Term]) -> EpilogueMatch:
        """Find the model's nodes whose terms are the `wanted` ones."""
        rewriting, terms, values = self._rewriting, self._term_builder(), dict[fx.Node, Any]()

        def value(node: fx.Node) -> Any:
            return values[node] if node in values else rewriting.value(node)

        for node in sorted(self._leading_to(itertools.chain(*self.candidate.results))):
            args, kwargs = fx.map_arg((node.args, node.kwargs), value)
            try:
                values[node] = rewriting.rerun(node, args, kwargs, terms.note)
            except ValueError as error:
                raise NearMissError(f"it could not be examined ({error}).", node) from None
        results = []
        for term, choices in zip(wanted, self.candidate.results, strict=True):
            found = {x: terms.term(value(x)) for x in choices if isinstance(value(x), Tensor)}
            if term not in found.values():
                node, other = next(iter(found.items()), (self._last, term))
                theirs = "does so on other shapes" if other.text == term.text else term.text
                reason = f"it computes {other.text}, and the epilogue {theirs}."
                raise NearMissError(reason, node)
            results.append(next(node for node, other in found.items() if other == term))
        return EpilogueMatch(self._call, self._operands, results, self._leading_to(results))

    def _leading_to(self, ends: Iterable[fx.Node]) -> set[fx.Node]:
        """Return the candidate's nodes between the call or its operands and `ends`."""
        found, pending = set(), list(ends)
        while pending:
            node = pending.pop()
            if node in found or node is self._call or any(node is x for x in self._operands):
                continue
            if adapted := self._model.adapted(node):
                found.add(node)
                pending.append(adapted)
            elif node in self.candidate.calls:
                found.add(node)
                pending += self._model.tensors(node)
        return found

    def _fused_results(
        self, values: Sequence[Any], wanted: Sequence[Tensor], match: EpilogueMatch
    ) -> Any:
        """Run the fused op's fake function, and check its results against the epilogue's."""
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
        found, expected = (", ".join(map(describe, x)) for x in (tensors_in(results), wanted))
        if found != expected:
            raise NearMissError(f"the fused op returns {found}, and the epilogue {expected}.", call)
        return results
