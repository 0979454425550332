"""Merge a test's markers with the ini keys and the flags."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import pytest

from ..api.keys import parse_keys
from ..api.plan import Plan, build_plan
from ..engine.case import Case
from ..records.errors import DelegationSetupError
from .options import Options

MARKER = "fully_delegated"


def marked_keys(marks: Sequence[pytest.Mark]) -> dict[str, Any]:
    """Without the ini file's defaults."""
    layers = [parse_keys(_keys_of(mark)) for mark in marks]
    return {key: value for layer in reversed(layers) for key, value in layer.items()}


def read_markers(marks: Sequence[pytest.Mark], options: Options) -> Plan | None:
    """`marks` go from the nearest to the outermost. None means: do not check this test."""
    marked = marked_keys(marks)
    if not marks or not marked.get("enabled", True):
        return None
    keys = {**options.marker_defaults, **marked}
    if "target" not in keys:
        raise DelegationSetupError(
            f'{MARKER} needs a target: write target="ethos-u55-128", '
            "or set delegation_target in the ini file."
        )
    # The flag and the ini key speak for the whole run, so they must suit every target.
    if options.numerics_override or "numerics" not in marked:
        run_wide = keys.pop("numerics", "host")
        plan = build_plan(keys, default_numerics=options.numerics_override or run_wide)
    else:
        plan = build_plan(keys)
    return _narrowed(plan, options.only_layouts) if options.only_layouts else plan


def _narrowed(plan: Plan, layouts: Sequence[str]) -> Plan:
    """A target with none of these keeps its first layout, so that no model goes unchecked."""
    kept: list[Case] = []
    for _, group in groupby(plan.cases, key=lambda case: case.target):
        cases = list(group)
        kept += [case for case in cases if case.layout in layouts] or cases[:1]
    return replace(plan, cases=tuple(kept))


def _keys_of(mark: pytest.Mark) -> Mapping[str, Any]:
    if len(mark.args) + ("target" in mark.kwargs) > 1:
        raise DelegationSetupError(f'Give {MARKER} its targets once, as a list: target=["a", "b"].')
    return {"target": mark.args[0], **mark.kwargs} if mark.args else mark.kwargs
