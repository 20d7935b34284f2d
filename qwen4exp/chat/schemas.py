"""What a tool's JSON Schema says of its parameters and their types."""

import itertools
import json
import math
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple
from urllib.parse import unquote

from qwen4exp.errors import Qwen4ExpError

Schema = dict[str, Any]

_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
ALL_TYPES = frozenset(_TYPES.values())
_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
_COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")
_MOST_BRANCHES = 20_000


def type_of(value: Any) -> str:
    return _TYPES[type(value)]


def listed_values(branch: Schema) -> list[Any] | None:
    """Return the values of a schema's `const` or `enum`, or None if it has neither."""
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    return values if isinstance(values, list) else None


def types_of(branch: Schema) -> frozenset[str]:
    """Return the types that a schema allows. An unknown type, such as "str", rules nothing out."""
    names = name if isinstance(name := branch.get("type"), list) else [name]
    types = frozenset(each for each in ALL_TYPES if each in names) or ALL_TYPES
    types |= {"integer"} if "number" in types else set()
    types |= {"null"} if branch.get("nullable") is True else set()
    if (values := listed_values(branch)) is None:
        return types
    listed = {*map(type_of, values)}
    return types & (listed | {"integer"} if "number" in listed else listed)


def bound(branch: Schema, key: str) -> float | None:
    value = branch.get(key)
    return value if isinstance(value, int | float) and abs(value) < math.inf else None


def fits(value: Any, branch: Schema) -> bool:
    """Whether a value fits a schema's type, listed values and bounds. Its items are not checked."""
    if type_of(value) not in types_of(branch) or value not in (listed_values(branch) or [value]):
        return False
    limits = ((holds, bound(branch, key)) for key, holds in _BOUNDS.items())
    is_number = type(value) in (int, float)
    return not is_number or all(limit is None or holds(value, limit) for holds, limit in limits)


class ParameterSchema(NamedTuple):
    """A parameter's schema, as it was given and as a union of plain schemas."""

    schema: Any
    branches: list[Schema]


class Signature(NamedTuple):
    declared: dict[str, ParameterSchema]
    required: list[str]
    others: ParameterSchema
    """The schema of `additionalProperties`."""


class Parameters:
    """The parameters of one tool, with references and unions resolved."""

    def __init__(self, root: Schema) -> None:
        self.root, self._visited = root, 0
        self.signatures = [*map(self._signature, self._branches(root, ()))]
        """The tool's signatures. There are several if its whole schema is a union."""

    def branches_for(self, name: str) -> list[Schema]:
        """Return the plain schemas of which a parameter's value must match one."""
        declared = (each.declared[name] for each in self.signatures if name in each.declared)
        others = (each.others for each in self.signatures)
        return _union(declared) or _union(others) or [{}]

    def _signature(self, branch: Schema) -> Signature:
        def value(schema: Any) -> ParameterSchema:
            return ParameterSchema(schema, self._branches(schema, ()))

        declared = {name: value(schema) for name, schema in _properties_of(branch).items()}
        return Signature(declared, _required_of(branch), value(branch.get("additionalProperties")))

    def _branches(self, schema: Any, open_refs: tuple[str, ...]) -> list[Schema]:
        """Expand a schema into a union of schemas with no `$ref`, `allOf`, `anyOf` or `oneOf`."""
        self._count(1)
        if not isinstance(schema, dict):
            return [] if schema is False else [{}]
        factors = [[{key: value for key, value in schema.items() if key not in _COMBINERS}]]
        if isinstance(ref := schema.get("$ref"), str):
            if ref in open_refs:
                return []
            factors.append(self._branches(self._target(ref), (*open_refs, ref)))
        factors += [self._branches(part, open_refs) for part in _listed(schema.get("allOf"))]
        for parts in filter(None, (_listed(schema.get(key)) for key in ("anyOf", "oneOf"))):
            factors.append([each for part in parts for each in self._branches(part, open_refs)])
        branches = factors[0]
        for factor in factors[1:]:
            self._count(len(branches) * len(factor))
            merged = itertools.starmap(_both, itertools.product(branches, factor))
            branches = [each for each in merged if each is not None]
        return branches

    def _target(self, ref: str) -> Any:
        """Resolve a reference. One outside this schema is never fetched, and so allows anything."""
        if not ref.startswith("#"):
            return True
        target: Any = self.root
        for step in unquote(ref).split("/")[1:]:
            if isinstance(target, list):
                target = {str(index): item for index, item in enumerate(target)}
            key = step.replace("~1", "/").replace("~0", "~")
            target = target.get(key) if isinstance(target, dict) else None
        return target

    def _count(self, more: int) -> None:
        self._visited += more
        if self._visited > _MOST_BRANCHES:
            raise Qwen4ExpError(f"its schema has over {_MOST_BRANCHES:,} branches. Simplify it.")


def _union(values: Iterable[ParameterSchema]) -> list[Schema]:
    return [branch for value in values for branch in value.branches]


def _properties_of(signature: Schema) -> dict[str, Any]:
    given = signature.get("properties")
    declared = given if isinstance(given, dict) else {}
    return declared | {name: True for name in _required_of(signature) if name not in declared}


def _required_of(signature: Schema) -> list[str]:
    return [name for name in _listed(signature.get("required")) if isinstance(name, str)]


def standalone(schema: Any, root: Schema) -> Schema:
    """Return a part of `root` as a schema of its own, whose references still resolve."""
    if '"$ref"' not in json.dumps(schema):
        return {"allOf": [schema]}
    return {"allOf": [_moved(schema)], "$defs": {"root": _moved(root)}}


def _moved(node: Any) -> Any:
    if isinstance(node, list):
        return [*map(_moved, node)]
    if not isinstance(node, dict):
        return node
    moved = {key: _moved(value) for key, value in node.items()}
    if isinstance(ref := node.get("$ref"), str) and ref.startswith("#"):
        moved["$ref"] = f"#/$defs/root{ref[1:]}"
    return moved


def _both(one: Schema, other: Schema) -> Schema | None:
    """Intersect two schemas' types and parameters. Return None if the intersection is empty."""
    if not (types := types_of(one) & types_of(other)):
        return None
    merged = one | other | {"type": sorted(types), "nullable": False}
    merged["required"] = _required_of(one) + _required_of(other)
    first, second = _properties_of(one), _properties_of(other)
    shared = {name: {"allOf": [first[name], second[name]]} for name in first if name in second}
    return merged | {"properties": first | second | shared}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
