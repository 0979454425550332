"""Merge a test's markers with the ini keys and the flags, into its cases."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import pytest

from ..case import Case, cases_of
from ..errors import DelegationSetupError, require_known
from ..options import MARKER, checked_keys, options_in
from .options import RunOptions

MARKER_NAME = "fully_delegated"
MARKER_HELP = (
    f"{MARKER_NAME}({', '.join(f'{key}=' for key in options_in(MARKER))}): "
    "fail unless the model runs wholly and correctly on the target"
)


CASE_PARAMETER = "_delegation_case"


@dataclass(frozen=True)
class CaseParameter:
    """The value of `CASE_PARAMETER`: this item's case, and the ids of all cases of its test."""

    case: Case
    all_ids: frozenset[str]


def case_parameter(item: pytest.Item) -> CaseParameter | None:
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get(CASE_PARAMETER)


def marked_keys(marks: Sequence[pytest.Mark]) -> dict[str, Any]:
    """The keys that the markers give. `marks` go from the nearest, which wins, to the outermost."""
    layers = [_keys_of(mark) for mark in marks]
    return {key: value for layer in reversed(layers) for key, value in layer.items()}


def read_markers(marks: Sequence[pytest.Mark], run: RunOptions) -> list[Case]:
    """The test's cases. There are none if it is not to be checked."""
    keys = marked_keys(marks)
    options = run.with_marker(keys)
    if not marks or not options.enabled:
        return []
    if not options.target:
        raise DelegationSetupError(
            f'{MARKER_NAME} needs a target: write target="ethos-u55-128", '
            "or set delegation_target in the ini file."
        )
    # The flag and the ini key speak for the whole run, so they must suit every target.
    is_run_wide = "numerics" in run.flags or "numerics" not in keys
    cases = cases_of(options, fvp_where_possible=is_run_wide)
    return _narrowed(cases, options.only_layouts) if options.only_layouts else cases


def _narrowed(cases: list[Case], layouts: Sequence[str]) -> list[Case]:
    """A target with none of these keeps its first layout, so that no model goes unchecked."""
    kept: list[Case] = []
    for _, group in groupby(cases, key=lambda case: case.target):
        of_target = list(group)
        kept += [case for case in of_target if case.layout in layouts] or of_target[:1]
    return kept


def _keys_of(mark: pytest.Mark) -> dict[str, Any]:
    if len(mark.args) + ("target" in mark.kwargs) > 1:
        raise DelegationSetupError(
            f'Give {MARKER_NAME} its targets once, as a list: target=["a", "b"].'
        )
    keys = {"target": mark.args[0], **mark.kwargs} if mark.args else mark.kwargs
    for key in keys:
        require_known("marker key", key, options_in(MARKER))
    return checked_keys(keys)
