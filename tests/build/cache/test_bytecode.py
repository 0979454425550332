"""What the cache reads from bytecode. CI runs this file on every Python that the cache accepts.

So it needs nothing but pytest.
"""

import dis
import math
import os
import sys
from types import ModuleType, SimpleNamespace

import pytest

from pytest_delegation.build.cache import bytecode
from pytest_delegation.core.errors import Uncacheable

LIMIT = 3


def uses(function, kind):
    return {use.name: use for use in bytecode.uses_of(function) if use.kind == kind}


def test_every_opcode_with_a_name_has_been_thought_of():
    """Those that are not read here only write, which the key's second look after a call shows."""
    read = {"LOAD_GLOBAL", "IMPORT_NAME", "IMPORT_FROM", *bytecode._LOADS_ATTRIBUTE}
    # These two come only after `LOAD_NAME`, in the body of a class.
    write = {"STORE_ATTR", "DELETE_ATTR", "STORE_NAME", "DELETE_NAME"}
    real = {dis.opname[code] for code in dis.hasname if code < 256}
    assert real <= read | write | bytecode._OBSTACLES.keys()


def test_globals_are_found_in_every_branch_and_inner_function():
    def function(x):
        if x is None:
            return [lambda: LIMIT for _ in x]
        return {key: abs(math.pi) for key in (n for n in x if uses)}

    found = {name: use.value for name, use in uses(function, "value").items()}
    assert found == {"LIMIT": 3, "abs": abs, "math.pi": math.pi, "uses": uses}


def test_a_use_has_its_line_and_its_name_in_the_module():
    from os import path as paths

    def function():
        first = 1
        return paths.sep * first

    use = uses(function, "value")["paths.sep"]
    assert (use.line, use.name_in_module) == (function.__code__.co_firstlineno + 2, "posixpath.sep")


def test_a_name_after_hundreds_of_others_is_found():
    scope = {"os": os}
    exec(f"def many(x): return {', '.join(f'x.a{n}' for n in range(300))}, os.environ", scope)
    assert uses(scope["many"], "value")["os.environ"].value is os.environ


def test_attributes_are_found_however_they_are_loaded():
    class Child(SimpleNamespace):
        def method(self):
            self.counted += 1
            return self.read, self.called(), super().__init__()

    assert set(uses(Child.method, "attribute")) == {"counted", "read", "called", "__init__"}
    assert not uses(Child.method, "obstacle")


def test_imports_are_found():
    def function():
        import os.path as paths
        from math import e, pi

        return paths, e, pi

    assert set(uses(function, "import")) == {"os.path.path", "math.e", "math.pi"}


def catches():
    try:
        return LIMIT
    except ValueError:
        return 0


def catches_a_group():
    try:
        print(LIMIT)
    except* ValueError:
        pass


def writes():
    global LIMIT
    LIMIT = 4


def deletes():
    global LIMIT
    del LIMIT


def defines_a_class():
    class Inner:
        limit = LIMIT

    return Inner


def matches(x):
    match x:
        case SimpleNamespace(hidden=1):
            return 1


@pytest.mark.parametrize("function", [writes, deletes, defines_a_class, matches])
def test_obstacle(function):
    first = next(iter(uses(function, "obstacle").values()))
    assert 0 < first.line - function.__code__.co_firstlineno <= 3


@pytest.mark.parametrize("function", [catches, catches_a_group])
def test_a_handler_is_a_branch_like_any_other(function):
    assert not uses(function, "obstacle")
    assert {"LIMIT", "ValueError"} & uses(function, "value").keys()


def test_with_and_a_rewritten_assert_are_no_obstacles():
    def function(x, lock):
        with lock:
            assert x.ndim == LIMIT or math.isnan(x), f"{x.ndim} dims"
        return [each for each in x]  # noqa: C416

    assert "@pytest_ar" in function.__code__.co_names
    assert not uses(function, "obstacle")
    assert set(uses(function, "value")) == {"LIMIT", "math.isnan", "AssertionError"}


def test_a_name_that_does_not_exist_is_no_error():
    class Lazy(ModuleType):
        def __getattr__(self, name):
            raise ImportError(name)

    lazy = Lazy("lazy")
    assert set(uses(lambda: (undefined, math.undefined), "value")) == {  # noqa: F821
        "undefined",
        "math.undefined",
    }
    assert list(uses(lambda: lazy.part, "obstacle")) == ["uses lazy.part, which cannot be imported"]


@pytest.mark.parametrize(
    ("name", "value"),
    [("version_info", (3, 14, 0)), ("implementation", SimpleNamespace(name="pypy"))],
)
def test_another_python_is_not_read(monkeypatch, name, value):
    python = SimpleNamespace(version_info=sys.version_info, implementation=sys.implementation)
    monkeypatch.setattr(bytecode, "sys", SimpleNamespace(**vars(python) | {name: value}))
    with pytest.raises(Uncacheable, match="has not been tested"):
        uses(catches, "value")
