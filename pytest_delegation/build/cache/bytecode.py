"""What a Python function can read, in all its branches, whether they run or not.

This imports no torch, so that its tests run on every Python in `TESTED_PYTHONS`.
"""

import builtins
import dis
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import takewhile
from types import CodeType, FunctionType, ModuleType
from typing import Literal, NamedTuple

from ...core.errors import Uncacheable

# Every release changes the opcodes. One that is not known here could read a name unseen.
TESTED_PYTHONS = ((3, 11), (3, 12), (3, 13))

_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_LOADS_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
# A use of these names says why it cannot be followed.
_OBSTACLES = {
    "STORE_GLOBAL": "writes to the global {}",
    "DELETE_GLOBAL": "deletes the global {}",
    "LOAD_NAME": "defines a class",
    "LOAD_FROM_DICT_OR_GLOBALS": "defines a class",
    # A class pattern's attributes are named in a constant.
    "MATCH_CLASS": "matches a class pattern",
}
# pytest's rewritten `assert` uses these to word its message. No user's code can name them.
_OF_PYTESTS_ASSERT = ("@pytest_ar", "@py_builtins")
# The value of a name that does not exist, as in a branch for another version of a library.
_UNDEFINED = "undefined name"


class Use(NamedTuple):
    """One thing that a line of code does with a name."""

    kind: Literal["value", "attribute", "import", "obstacle"]
    # As the code spells it, such as `F.relu`. For an obstacle, what the code does.
    name: str
    line: int
    value: object = None
    # For a value that is taken from a module, its name there, such as `torch.nn.functional.relu`.
    name_in_module: str | None = None


def require_tested_python() -> None:
    if sys.implementation.name != "cpython" or sys.version_info[:2] not in TESTED_PYTHONS:
        python = f"{platform.python_implementation()} {platform.python_version()}"
        raise Uncacheable(f"The cache has not been tested with the bytecode of {python}")


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """The code itself, and that of its lambdas, comprehensions and inner functions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def without_lines(code: CodeType) -> tuple[object, ...]:
    return (
        (code.co_qualname, code.co_code, code.co_exceptiontable, code.co_flags),
        (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount),
        (code.co_names, code.co_varnames, code.co_cellvars, code.co_freevars),
        tuple(constant for constant in code.co_consts if not isinstance(constant, CodeType)),
    )


def closure_of(function: FunctionType) -> dict[str, object]:
    closure = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        # A cell is empty until its variable is assigned.
        with suppress(ValueError):
            closure[name] = cell.cell_contents
    return closure


# Like `getattr` with a default, for a module.
LookUp = Callable[[ModuleType, str, object], object]


def uses_of(function: FunctionType, look_up: LookUp = getattr) -> Iterator[Use]:
    """The globals and the closure that it reads, the attributes that it asks of any object, what
    it imports, and the obstacles: places at which it could read more than it names.
    """
    require_tested_python()
    closure, line = closure_of(function), function.__code__.co_firstlineno
    for code in codes_in(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for position, step in enumerate(steps):
            name, opname = step.argval, step.opname
            line = (step.positions and step.positions.lineno) or line
            following = (steps[n] for n in range(position + 1, len(steps)))
            if opname in _OBSTACLES:
                yield Use("obstacle", _OBSTACLES[opname].format(name), line)
            if opname in _LOADS_ATTRIBUTE:
                yield Use("attribute", name, line)
            elif opname == "IMPORT_NAME":
                yield from (Use("import", each, line) for each in _imported(name, following))
            elif _is_only_quoted(steps, position):
                continue
            elif opname in _LOADS_GLOBAL and name not in _OF_PYTESTS_ASSERT:
                value = function.__globals__.get(name, vars(builtins).get(name, _UNDEFINED))
                yield _past_modules(Use("value", name, line, value), following, look_up)
            elif opname in ("LOAD_DEREF", "LOAD_FROM_DICT_OR_DEREF") and name in closure:
                yield _past_modules(Use("value", name, line, closure[name]), following, look_up)


def _is_only_quoted(steps: list[dis.Instruction], position: int) -> bool:
    """Whether pytest loads this name for the message of an `assert`, which has used it before."""
    before = [step.argval for step in steps[max(position - 3, 0) : position]]
    return "@pytest_ar" in before and (
        "_saferepr" in before or "_should_repr_global_name" in before
    )


def _imported(module: str, following: Iterator[dis.Instruction]) -> list[str]:
    statement = takewhile(lambda step: step.opname.startswith(("IMPORT_FROM", "STORE_")), following)
    names = [f"{module}.{step.argval}" for step in statement if step.opname == "IMPORT_FROM"]
    return names or [module]


def _past_modules(use: Use, following: Iterator[dis.Instruction], look_up: LookUp) -> Use:
    """Of `module.name`, only that name's value is read."""
    for step in takewhile(lambda step: step.opname in _LOADS_ATTRIBUTE, following):
        if not issubclass(type(module := use.value), ModuleType):
            break
        name = f"{use.name}.{step.argval}"
        try:
            value = look_up(module, step.argval, _UNDEFINED)  # type: ignore[arg-type]
        except Exception:
            # A lazy module imports at this point, in a branch that may never run.
            return Use("obstacle", f"uses {name}, which cannot be imported", use.line)
        use = Use("value", name, use.line, value, f"{vars(module).get('__name__')}.{step.argval}")
    return use
