"""What a Python function can read, in all its branches, whether they run or not."""

import builtins
import dis
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from types import CodeType, FunctionType, ModuleType

from .fingerprint import Opaque
from .trusted import is_for_quantizing, is_trusted, is_upstreams

_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
# The eager run has gradients off, and export may have them on.
_GRADIENT_STATE = ("requires_grad", "grad_fn", "is_leaf")


@dataclass
class Reads:
    # Its globals and closure. For `module.name`, that name's value.
    values: list[object] = field(default_factory=list)
    # The attributes that it asks of any object.
    attributes: set[str] = field(default_factory=set)


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """With that of its lambdas, comprehensions and inner functions."""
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


def reads_of(function: FunctionType) -> Reads:
    """Raises `Opaque` if the code could read more than it names."""
    closure = closure_of(function)
    reads = Reads([value for value in closure.values() if not isinstance(value, ModuleType)])
    for code in codes_in(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for position, step in enumerate(steps):
            name, following = step.argval, steps[position + 1 :]
            if _is_unsafe(step, following):
                raise Opaque
            if step.opname in _LOADS_ATTRIBUTE:
                reads.attributes.add(name)
            elif step.opname == "LOAD_GLOBAL":
                scope = function.__globals__ if name in function.__globals__ else vars(builtins)
                reads.values.append(_past_modules(scope[name], following))
            elif step.opname == "LOAD_DEREF" and isinstance(closure.get(name), ModuleType):
                reads.values.append(_past_modules(closure[name], following))
    return reads


def _is_unsafe(step: dis.Instruction, following: list[dis.Instruction]) -> bool:
    if step.opname in _LOADS_ATTRIBUTE:
        # Such as `__dict__` and `__class__`.
        is_special = step.argval.endswith("__") and step.argval != "__init__"
        return is_special or step.argval in _GRADIENT_STATE
    if step.opname == "PUSH_EXC_INFO":
        # What raises under export need not raise in an eager run. A `with` block catches nothing.
        return following[0].opname != "WITH_EXCEPT_START"
    if step.opname == "IMPORT_NAME":
        # A quantizer function often imports its tools itself, to keep collection quick.
        statement = takewhile(lambda s: s.opname.startswith(("IMPORT_FROM", "STORE_")), following)
        names = [f"{step.argval}.{s.argval}" for s in statement if s.opname == "IMPORT_FROM"]
        return not (names and all(map(is_for_quantizing, names)))
    return step.opname in ("STORE_GLOBAL", "LOAD_NAME")


def _past_modules(value: object, following: list[dis.Instruction]) -> object:
    for step in takewhile(lambda step: step.opname in _LOADS_ATTRIBUTE, following):
        if not isinstance(value, ModuleType):
            break
        name, value = f"{value.__name__}.{step.argval}", getattr(value, step.argval)
        # A function says where it is defined. A flag, such as that of `is_exporting`, does not.
        is_flag = not (callable(value) or isinstance(value, ModuleType))
        if is_flag and is_upstreams(name) and not is_trusted(name):
            raise Opaque
    return value
