"""Find the names that a code object uses, and how it uses each, in all of its branches."""

import dis
import functools
import itertools
import re
import sys
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType

_GLOBALS = {"LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"}
_ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR"}
_ATTRIBUTES |= {"IMPORT_FROM"}
_CELLS = {"LOAD_DEREF", "STORE_DEREF", "DELETE_DEREF"}
_NAMED = _GLOBALS | _ATTRIBUTES | _CELLS
MUTATORS = {"add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop"}
MUTATORS |= {"popitem", "popleft", "remove", "reverse", "set", "setdefault", "sort", "update"}
_LOOKUPS = {"getattr", "hasattr", "setattr", "delattr"}
_REFLECTION = {"vars", "__dict__", "attrgetter", "methodcaller", "asdict", "astuple"}
_REFLECTION |= {"__getattribute__", "globals", "eval"}
_EXCEPT_CLAUSE_OPS = _NAMED | {"BUILD_TUPLE", "LOAD_FAST"}
_PROGRAMMING_ERRORS = {"TypeError", "AttributeError", "ImportError", "KeyError", "StopIteration"}
ITEM = "[]"
CONSTRUCTORS = {"__init__", "__post_init__", "__new__"}
_MESSAGES = {"print", "debug", "info", "warn", "warning", "warning_once", "error"}
_LOGGING = _MESSAGES | {"log", "write", "record_function", "range_push"}
_FINDS_MODULES = {"modules", "import_module", "__import__"}
_FIELD = re.compile(r"\{\w*\.([\w.]+)")


@dataclass
class CodeNames:
    """The names in some code and in its nested functions. Each line is given as "path:line"."""

    codes: list[CodeType] = field(default_factory=list)
    """The code objects of the nested functions and comprehensions."""
    globals: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    """The attribute names, and the string constants, since `getattr` and dicts take those."""
    of_self: set[str] = field(default_factory=set)
    """The `attributes` that are taken from `self`."""
    of_others: set[str] = field(default_factory=set)
    """The `attributes` that may be taken from anything else, other than to be called."""
    imports: set[str] = field(default_factory=set)
    lines: dict[str, str] = field(default_factory=dict)
    """The first line that has each name."""
    stores: dict[str, str] = field(default_factory=dict)
    """The names and constant keys that are assigned to."""
    targets: dict[str, set[str | None]] = field(default_factory=dict)
    """The classes that set each name of `stores` on `self`.

    `ITEM` stands for a store to a dict's constant key, and None for any other store.
    """
    attached: dict[str, str] = field(default_factory=dict)
    """The attributes that are set on a local variable other than `self`, which may be a tensor."""
    mutations: dict[str, str] = field(default_factory=dict)
    """The names of the containers that are changed in place, at a key that is no constant."""
    variables: dict[str, str] = field(default_factory=dict)
    """A line that mutates each local variable, or else one that uses it."""
    compared: set[str] = field(default_factory=set)
    """The names of the values that are compared with `==`."""
    is_reflective: bool = False
    """Whether the code can read an attribute that it does not name."""


_known: "weakref.WeakKeyDictionary[CodeType, dict[str, CodeNames]]" = weakref.WeakKeyDictionary()


def names_in(code: CodeType) -> CodeNames:
    by_path = _known.setdefault(code, {})  # Equal code may come from two files.
    if code.co_filename not in by_path:
        names = CodeNames()
        for each in (code, *_nested(code)):
            names.codes += [each] * (each is not code)
            _read(each, names, outer=code.co_freevars)
        if not _FINDS_MODULES.isdisjoint(code.co_names):
            names.imports |= {name for name in names.attributes if name[:1].isalpha()}
        by_path[code.co_filename] = names
    return by_path[code.co_filename]


def is_logging_at(code: CodeType, offset: int) -> bool:
    """Whether the instruction at `offset` is part of the arguments of a call that logs."""
    instructions = instructions_of(code)
    inner = next(span_of(i) for i in reversed(instructions) if i.offset <= offset)
    calls = [span_of(i) for i in instructions if i.opname.startswith("CALL")]
    starts = {start for start, end in calls if start <= inner[0] and inner[1] <= end}
    callees = (each.argval for each in instructions if span_of(each)[0] in starts)
    return any(type(name) is str and name in _LOGGING for name in callees)


@functools.lru_cache(maxsize=4096)
def catches_at(code: CodeType, offset: int) -> bool:
    """Whether an error at `offset` can reach an `except` clause that does not raise again.

    A clause that only catches errors such as TypeError does not count: no tensor's values cause
    those.
    """
    entries, seen = dis.Bytecode(code).exception_entries, set()  # type: ignore[attr-defined]
    while entry := next((x for x in entries if x.start <= offset < x.end and x not in seen), None):
        seen.add(entry)
        offset = entry.target
        handler = [each for each in instructions_of(code) if each.offset >= offset]
        ops = [each.opname for each in handler]
        if ops[0] != "PUSH_EXC_INFO":
            continue
        test = [*itertools.takewhile(lambda each: each.opname in _EXCEPT_CLAUSE_OPS, handler[1:])]
        caught = {each.argval for each in test if each.opname in _NAMED}
        is_clause = ops[len(test) + 1] == "CHECK_EXC_MATCH" and not caught <= _PROGRAMMING_ERRORS
        end = next((op for op in ops if op in ("POP_EXCEPT", "RAISE_VARARGS")), None)
        if (is_clause or ops[1] == "POP_TOP") and end == "POP_EXCEPT":
            return True
    return False


def is_named_load(instruction: dis.Instruction) -> bool:
    return instruction.opname in _NAMED and instruction.opname.startswith("LOAD")


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


def instructions_of(code: CodeType) -> list[dis.Instruction]:
    skipped = ("EXTENDED_ARG", "PRECALL", "PUSH_NULL")
    return [
        # From Python 3.13 on, one instruction may stand for two. It has the first one's span.
        each._replace(argval=each.argval[-1]) if "_LOAD_FAST" in each.opname else each
        for each in dis.get_instructions(code)
        if each.opname not in skipped
    ]


def _read(code: CodeType, names: CodeNames, outer: Sequence[str]) -> None:
    instructions = instructions_of(code)
    printed, aliases = {*_only_printed(instructions)}, _aliases_in(instructions)
    for index, each in enumerate(instructions):
        if index in printed:
            continue
        op, name = each.opname, each.argval
        line = f"{code.co_filename}:{span_of(each)[0][0] or code.co_firstlineno}"
        if op == "LOAD_CONST":
            for text in name if type(name) in (tuple, frozenset) else [name]:
                if type(text) is str and len(text) < 80:
                    found = {text}.union(*(x.split(".") for x in _FIELD.findall(text)))
                    names.attributes |= found
                    names.of_others |= found
                    names.lines.setdefault(text, line)
        elif op == "MATCH_CLASS":
            names.attributes.add("__match_args__")
        elif op.startswith("LOAD_FAST") and type(name) is str:
            is_mutated = any(
                x.argval in MUTATORS
                for x in instructions[index + 1 :][:1]
                if x.opname in _ATTRIBUTES
            )
            if is_mutated or name not in names.variables:
                names.variables[name] = line
            if is_mutated and name in aliases:
                names.mutations.setdefault(aliases[name], line)
        elif op == "IMPORT_NAME":
            level = instructions[index - 2].argval
            names.imports.add("." * (level if type(level) is int else 0) + name)
            if instructions[index - 1].argval is None:  # `import a.b` gives `a`.
                names.imports.add(name.partition(".")[0])
        elif op in ("STORE_SUBSCR", "DELETE_SUBSCR"):
            _read_item_store(instructions[:index], each, names, line, aliases)
        elif op in _NAMED and (op not in _CELLS or name in outer):
            (names.globals if op in _GLOBALS else names.attributes).add(name)
            names.lines.setdefault(name, line)
            if op in _ATTRIBUTES and _is_self(instructions[index - 1]) and not each.is_jump_target:
                names.of_self.add(name)
            elif op not in _GLOBALS and not _loads_a_method(each):
                names.of_others.add(name)
            if not op.startswith(("STORE", "DELETE")):
                _read_use(instructions, index, names, line)
            elif code.co_name not in CONSTRUCTORS or op not in _ATTRIBUTES:
                names.stores.setdefault(name, line)
                is_own = op in _ATTRIBUTES and instructions[index - 1].argval == "self"
                *_, owner, _ = "", *code.co_qualname.split(".")
                is_method = is_own and owner.isidentifier()
                names.targets.setdefault(name, set()).add(owner if is_method else None)
                if op == "STORE_ATTR" and not is_own and "FAST" in instructions[index - 1].opname:
                    names.attached.setdefault(name, line)


def _is_self(instruction: dis.Instruction) -> bool:
    is_variable = "FAST" in instruction.opname or instruction.opname == "LOAD_DEREF"
    return is_variable and instruction.argval == "self"


def _loads_a_method(instruction: dis.Instruction) -> bool:
    """From Python 3.12 on, the lowest bit of a `LOAD_ATTR` says so."""
    is_marked = sys.version_info >= (3, 12) and instruction.opname == "LOAD_ATTR"
    return instruction.opname == "LOAD_METHOD" or bool(is_marked and (instruction.arg or 0) & 1)


def _aliases_in(instructions: list[dis.Instruction]) -> dict[str, str]:
    """Map the variable of each statement like `log = context.log` to the last name in it."""
    found = {}
    for load, store in itertools.pairwise(instructions):
        if is_named_load(load) and store.opname.startswith("STORE_FAST"):
            found[_first_variable(store)] = load.argval
    return found


def _first_variable(instruction: dis.Instruction) -> str:
    """Return its first variable. From Python 3.13 on, one instruction may name two."""
    return instruction.argrepr.partition(",")[0]


def _only_printed(instructions: list[dis.Instruction]) -> Iterator[int]:
    """Yield the positions of the arguments of statements like `logger.debug("step %d", STEP)`."""
    for index, each in enumerate(instructions):
        if is_named_load(each) and each.argval in _MESSAGES:
            after = instructions[index + 1 :]
            count = next((i for i, x in enumerate(after) if x.opname.startswith("CALL")), 0)
            is_statement = count and after[count + 1].opname == "POP_TOP"
            has_text = after[0].opname == "LOAD_CONST" and type(after[0].argval) is str
            if is_statement and has_text and span_of(after[count])[0] <= span_of(each)[0]:
                yield from range(index + 1, index + 1 + count)


def _read_use(instructions: list[dis.Instruction], index: int, names: CodeNames, line: str) -> None:
    name, before = instructions[index].argval, instructions[index - 1]
    names.is_reflective |= name in _REFLECTION
    if name in _LOOKUPS:
        if (key := _second_argument(instructions, index)) is None:
            names.is_reflective = True
        elif name in ("setattr", "delattr"):
            names.stores.setdefault(key, line)
            names.targets.setdefault(key, set()).add(None)
    if any(each.opname == "COMPARE_OP" for each in instructions[index + 1 : index + 3]):
        names.compared.add(name)
    if name in MUTATORS and instructions[index].opname in _ATTRIBUTES and before.opname in _NAMED:
        names.mutations.setdefault(before.argval, line)


def _second_argument(instructions: list[dis.Instruction], index: int) -> str | None:
    """Return the second argument if it is a string constant and the first an attribute chain."""
    key = next((each for each in instructions[index + 2 :] if each.opname != "LOAD_ATTR"), None)
    if key is None or key.opname != "LOAD_CONST" or type(key.argval) is not str:
        return None
    (start, end), call = span_of(key), span_of(instructions[index])[0]
    spans = [span_of(each) for each in instructions if each is not key]
    is_part = any(call < first <= start and end <= last for first, last in spans)
    return None if is_part else key.argval


def _read_item_store(
    earlier: list[dis.Instruction],
    store: dis.Instruction,
    names: CodeNames,
    line: str,
    aliases: dict[str, str],
) -> None:
    """Note a store to `container[key]`. Both parts are found by their spans in the source."""
    start, end = span_of(store)
    inside = [each for each in earlier if start <= span_of(each)[0] and span_of(each)[1] < end]
    inside = [each for each in inside if each.opname != "RESUME"]
    container = next((each for each in reversed(inside) if span_of(each)[0] == start), None)
    key = inside[inside.index(container) + 1 :] if container else inside
    if len(key) == 1 and key[0].opname == "LOAD_CONST" and type(key[0].argval) is str:
        names.stores.setdefault(key[0].argval, line)
        is_attribute = any(
            each.argval in ("vars", "__dict__") for each in earlier if is_named_load(each)
        )
        names.targets.setdefault(key[0].argval, set()).add(None if is_attribute else ITEM)
    elif container and container.opname in _NAMED:
        names.mutations.setdefault(container.argval, line)
    elif container and type(container.argval) is str:
        variable = _first_variable(container)
        names.variables[variable] = line
        if variable in aliases:
            names.mutations.setdefault(aliases[variable], line)


def span_of(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    line, end_line, column, end_column = instruction.positions or (None,) * 4
    return (line or 0, column or 0), (end_line or 0, end_column or sys.maxsize)
