"""Tell before a check whether its test expects it to fail, in which case no fix is wanted."""

import ast
import inspect
import linecache
from collections.abc import Iterator
from functools import lru_cache
from types import FrameType

import pytest
from _pytest.skipping import evaluate_xfail_marks

from ..records.errors import DelegationError

_CATCHERS = ("raises", "suppress")
# Names that cover a `DelegationError`.
_CAUGHT = {kind.__name__ for kind in DelegationError.__mro__}


def expects_failure(item: pytest.Item) -> bool:
    return _is_xfail(item) or any(map(_catches, _calling_frames()))


def _is_xfail(item: pytest.Item) -> bool:
    xfail = None if item.config.getoption("runxfail") else evaluate_xfail_marks(item)
    if xfail is None:
        return False
    kinds = xfail.raises if isinstance(xfail.raises, type | tuple) else BaseException
    return issubclass(DelegationError, kinds)


def _calling_frames() -> Iterator[FrameType]:
    """From the caller of the check up to the test function or fixture."""
    frame = inspect.currentframe()
    while frame and not (module := frame.f_globals.get("__name__", "")).startswith("_pytest."):
        if not module.startswith(("pytest_delegation.", "pluggy.")):
            yield frame
        frame = frame.f_back


def _catches(frame: FrameType) -> bool:
    source = "".join(linecache.getlines(frame.f_code.co_filename))
    return any(frame.f_lineno in lines for lines in _guarded_lines(source))


@lru_cache(maxsize=16)
def _guarded_lines(source: str) -> list[range]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return []
    blocks = [n.body for n in nodes if isinstance(n, ast.Try) and any(map(_swallows, n.handlers))]
    blocks += [n.body for n in nodes if isinstance(n, ast.With) and any(map(_expects, n.items))]
    return [range(body[0].lineno, (body[-1].end_lineno or 0) + 1) for body in blocks]


def _swallows(handler: ast.ExceptHandler) -> bool:
    raises_again = any(isinstance(node, ast.Raise) for node in ast.walk(handler))
    return not raises_again and (handler.type is None or bool(_names(handler.type) & _CAUGHT))


def _expects(context: ast.withitem) -> bool:
    names = _names(context.context_expr)
    return bool(names & {*_CATCHERS} and names & _CAUGHT)


def _names(expression: ast.expr) -> set[str]:
    return {getattr(node, "id", getattr(node, "attr", "")) for node in ast.walk(expression)}
