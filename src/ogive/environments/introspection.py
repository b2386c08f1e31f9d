"""Reads from code which attributes and variables hold parameters, and which hold mutable state."""

import ast
import dis
import inspect
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

MUTATING_METHODS = {
    *("append", "appendleft", "extend", "insert", "add", "update", "setdefault", "fill", "put"),
    *("pop", "popleft", "popitem", "remove", "discard", "clear", "sort", "reverse", "rotate"),
}
PURE_CALLABLES = {
    *("np", "numpy", "jnp", "array", "asarray", "astype", "float32", "float64", "to_numpy"),
    *("bool", "int", "float", "str", "list", "tuple", "dict", "Path", "copy", "deepcopy", "get"),
    *("len", "abs", "min", "max", "sum", "round", "sorted", "reset_index", "values", "deque"),
    *("isinstance", "hasattr", "callable"),
}


def get_methods(cls: type) -> list[FunctionType]:
    """Return the Python functions of `cls` and of its base classes."""
    members = (member for base in cls.__mro__ for member in vars(base).values())
    return [inspect.unwrap(member) for member in members if inspect.isfunction(member)]


@lru_cache(1024)
def find_state_names(cls: type) -> frozenset[str]:
    """Return the names that a method other than a constructor or a setter writes to."""
    skipped = ("__init__", "__post_init__", "__setstate__", "set_")
    methods = (method for method in get_methods(cls) if not method.__name__.startswith(skipped))
    return frozenset(name for method in methods for name in find_written_names(method.__code__))


@lru_cache(1024)
def find_parameter_names(cls: type) -> frozenset[str]:
    """Return the attributes that `__init__` computes from its arguments and constants alone."""
    codes = (method.__code__ for method in get_methods(cls) if method.__name__ == "__init__")
    assignments = {assignment for code in codes for assignment in _find_assignments(code)}
    pure = (name for name, _ in assignments if (name, False) not in assignments)
    return frozenset(pure) - find_state_names(cls)


def find_written_names(code: CodeType) -> set[str]:
    """Return the attributes and outer variables that `code` assigns, or mutates in place."""
    instructions = list(_walk_instructions(code))
    subscript_starts = {
        _get_start(op) for op in instructions if op.opname in ("STORE_SUBSCR", "STORE_SLICE")
    }
    return {
        op.argval
        for op, next_op in pairwise(instructions)
        if op.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")
        or (
            op.opname in ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF")
            and (
                _get_start(op) in subscript_starts
                or (next_op.opname == "LOAD_ATTR" and next_op.argval in MUTATING_METHODS)
            )
        )
    }


def get_outer_variables(function: FunctionType) -> dict[str, Any]:
    """Return the globals and closure variables that `function` reads and never writes."""
    code, namespace = function.__code__, function.__globals__
    names = {op.argval for op in _walk_instructions(code) if op.opname == "LOAD_GLOBAL"}
    variables = {name: namespace[name] for name in names & namespace.keys()}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the cell is empty
            variables[name] = cell.cell_contents
    return {name: variables[name] for name in sorted(variables.keys() - find_written_names(code))}


def get_literals(function: FunctionType) -> list[Any]:
    """Return the numbers and strings in the body of `function`."""
    loads = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT", "RETURN_CONST")
    values = [op.argval for op in _walk_instructions(function.__code__) if op.opname in loads]
    items = [item for value in values if type(value) is tuple for item in value]
    # A tuple of strings holds the keywords of a call.
    values += [item for item in items if not isinstance(item, str)]
    return [value for value in values if isinstance(value, int | float | str)]


def summarize_body(function: FunctionType) -> list[str]:
    """Return the literals, names and arithmetic of a lambda, without version-specific bytecode."""
    instructions = list(_walk_instructions(function.__code__))
    operators = {op.argrepr for op in instructions if op.opname == "BINARY_OP"} - {"[]"}
    operators |= {op.opname for op in instructions if op.opname == "UNARY_NEGATIVE"}
    return sorted({*map(repr, get_literals(function)), *function.__code__.co_names, *operators})


@lru_cache(4096)
def get_normalized_source(function: FunctionType) -> str | None:
    """Return the source without comments, docstring or formatting, or None if there is none."""
    with suppress(OSError, SyntaxError, IndexError):
        node = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        if isinstance(node, ast.FunctionDef):
            return "\n".join(map(ast.unparse, node.body[ast.get_docstring(node) is not None :]))
    return None


def _find_assignments(code: CodeType) -> Iterator[tuple[str, bool]]:
    """Yield each assigned attribute, and whether the arguments alone determine its value."""
    argument_count = code.co_argcount + code.co_kwonlyargcount
    argument_count += (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
    derived = set(code.co_varnames[:argument_count])
    loaded, loaded_locals, impure_attributes = set[str](), set[str](), set[str]()
    has_call = has_branch = is_impure = False
    for op, next_op in pairwise(dis.get_instructions(code)):
        names = op.argval if isinstance(op.argval, tuple) else (op.argval,)
        if op.opname in ("LOAD_GLOBAL", "LOAD_ATTR"):
            loaded.add(op.argval)
            is_impure |= op.argval in impure_attributes
        elif op.opname.startswith("LOAD_FAST"):
            loaded_locals.update(names)
            is_impure |= not derived.issuperset(names)
        has_branch |= "JUMP" in op.opname
        has_call |= op.opname.startswith("CALL")
        is_pure = not (is_impure or (has_call and loaded - PURE_CALLABLES))
        if op.opname == "STORE_ATTR":
            # As in `self.rate = validate(rate)`.
            is_pure |= op.argval.lstrip("_") in loaded_locals and not (is_impure or has_branch)
            yield op.argval, is_pure
            impure_attributes |= set() if is_pure else {op.argval}
        elif op.opname.startswith("STORE_FAST"):
            derived = derived | {names[0]} if is_pure else derived - {names[0]}
        ends_line = _get_start(op)[0] != _get_start(next_op)[0]
        if ends_line and op.opname.startswith(("STORE_", "POP_TOP", "RAISE_VARARGS")):
            loaded, loaded_locals = set(), set()
            has_call = has_branch = is_impure = False


def _walk_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_instructions(constant)


def _get_start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    positions = instruction.positions or dis.Positions()
    return positions.lineno, positions.col_offset
