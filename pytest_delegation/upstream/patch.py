"""The one way in which the package replaces a name of upstream's or of Python's.

A target is written out as "module:Owner.name", so that `tests/test_upstream.py` finds it.
"""

import inspect
import pkgutil
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

# From the original, what takes its place.
Replacement = Callable[[Any], Any]


def patched(target: str, replacement: Replacement) -> AbstractContextManager[Any]:
    """Raises if upstream has moved the target, since a finding depends on the patch."""
    owner, name = _owner_and_name(target)
    return attribute_replaced(owner, name, replacement(getattr(owner, name)))


def patched_if_unchanged(
    target: str, parameters: list[str] | None, replacement: Replacement
) -> AbstractContextManager[Any]:
    """Does nothing if the target is gone, or has other `parameters` than these."""
    try:
        original = getattr(*_owner_and_name(target))
        is_known = parameters is None or list(inspect.signature(original).parameters) == parameters
    except (ImportError, AttributeError, TypeError, ValueError):
        return nullcontext()
    return patched(target, replacement) if is_known else nullcontext()


def attribute_replaced(owner: object, name: str, value: object) -> AbstractContextManager[Any]:
    return patch.object(owner, name, value, create=True)


def _owner_and_name(target: str) -> tuple[Any, str]:
    module, _, path = target.partition(":")
    owner, _, name = path.rpartition(".")
    return pkgutil.resolve_name(f"{module}:{owner}"), name
