"""One run of one marked test: its case, its random state and the results of its checks."""

from __future__ import annotations

import unittest
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from ..api.passing import require_passed
from ..api.plan import Plan
from ..api.request import Request
from ..api.running_test import RunningTest
from ..engine.case import Case
from ..engine.resources import Resources
from ..records.case_key import key_of
from ..records.errors import DelegationError, DelegationSetupError, unchecked_result
from ..records.policy import Policy
from ..records.result import Result
from ..report.failure import describe_failure
from .expected import expects_failure
from .marker import MARKER, marked_keys, read_markers
from .options import Options
from .programs_only import require_marker_covered

if TYPE_CHECKING:
    from ..isolation.random_state import RandomState
    from .capture.origins import FixtureWork

CASE_PARAMETER = "_delegation_case"


@dataclass(frozen=True)
class CaseParameter:
    """The value of `CASE_PARAMETER`: this item's case, and the ids of all cases of its test."""

    case: Case
    all_ids: frozenset[str]


def case_parameter(item: pytest.Item) -> CaseParameter | None:
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get(CASE_PARAMETER)


class MarkedTest:
    def __init__(self, item: pytest.Item, options: Options, resources: Resources) -> None:
        self.results: list[Result] = []
        self.uses_fixture = False
        self.parameter = case_parameter(item)
        self._item = item
        self._artifacts = options.artifacts
        self._strict = options.strict
        self._inquiry = replace(options.inquiry, is_expected=partial(expects_failure, item))
        self._resources = resources
        self._plan: Plan | None = None
        self._misuse: str | None = None
        self._seeded = False
        self._results_before_body = 0
        self._undecided: BaseException | None = None
        self._after_setup: RandomState | None = None
        try:
            # Read again from the item, because marks in `pytest.param` show only there.
            self._plan = read_markers(list(item.iter_markers(MARKER)), options)
        except DelegationSetupError as error:
            self._misuse = str(error)
        self.is_marked = bool(self._plan or self._misuse)
        self._against_baseline = None
        if options.baseline and self._plan:
            policy = self._plan.policy
            self._against_baseline = options.baseline.comparison(item, policy, self.results)

    @property
    def case(self) -> Case:
        return self.require_case()[0]

    def require_case(self) -> tuple[Case, Policy]:
        if self._plan is None:
            raise DelegationSetupError(self._misuse)
        if issubclass(getattr(self._item, "cls", None) or object, unittest.TestCase):
            raise DelegationSetupError(
                f"{MARKER} cannot check a unittest.TestCase method, because pytest cannot "
                "parametrize it. Use a test function, or a class that is no TestCase."
            )
        cases = {case.id: case for case in self._plan.cases}
        if self.parameter is None or self.parameter.all_ids != cases.keys():
            raise DelegationSetupError(
                f"A {MARKER} marker inside pytest.param, or added by a hook, comes too late to "
                "choose targets and layouts. Put those on the test function, its class or module."
            )
        return cases[self.parameter.case.id], self._plan.policy

    def as_running_test(self) -> RunningTest:
        test = RunningTest(
            results=self.results, strict=self._strict, against_baseline=self._against_baseline
        )
        if self._plan is None or self.parameter is None:
            return test
        return replace(test, target=self.parameter.case.target, policy=self._plan.policy)

    def _checked_programs(self) -> list[Result]:
        """What `assert_fully_delegated` found in the body, for the target of this case."""
        in_body = self.results[self._results_before_body :]
        return [r for r in in_body if r.layout is None and r.target == self.case.target.id]

    def seed(self) -> None:
        """Seed once, after wider-scoped fixtures and before the test's own."""
        from ..isolation.random_state import RandomState, seed_all

        if not self._seeded:
            self._seeded = True
            self._item.addfinalizer(RandomState().restore)
            seed_all()

    def finish_setup(self) -> None:
        from ..isolation.random_state import RandomState

        self.seed()
        self._after_setup = RandomState()

    @contextmanager
    def running_body(self, fixtures: Sequence[FixtureWork]) -> Iterator[None]:
        """Around the test function. Without the fixture, check the model that it called."""
        __tracebackhide__ = True
        # pytest-randomly seeds again between the fixtures and the body.
        if self._after_setup:
            self._after_setup.restore()
        self._results_before_body = len(self.results)
        if self.uses_fixture:
            yield
            return
        from .capture.model_capture import ModelCapture

        capture = ModelCapture(fixtures)
        with capture.recording():
            yield
        is_checked = self._checked_programs() and not capture.saw_one_model()
        # The body can still ask for the fixture by name.
        if not self.uses_fixture and not is_checked:
            with capture.request() as (request, warnings):
                self.run(request, warnings)

    def require_checked(self) -> None:
        if any(result.layout for result in self.results) or self._undecided is not None:
            return
        if not (programs := self._checked_programs()):
            raise DelegationSetupError(
                f"Nothing was checked in this {MARKER} test. Call delegation.check(model, inputs)."
            )
        require_marker_covered(marked_keys(list(self._item.iter_markers(MARKER))), programs)

    def take_undecided(self) -> BaseException | None:
        """What a check without a verdict has raised since the last call of this, if any has."""
        undecided, self._undecided = self._undecided, None
        return undecided

    def run(self, request: Request, warnings: Sequence[str] = ()) -> Result:
        """Run this test's case on a model. Raises `DelegationError` unless it passes."""
        __tracebackhide__ = True
        from ..api.cases import run_case
        from ..api.prepare import prepared

        case, policy = self.require_case()
        try:
            with prepared(request, [case], self._resources) as model:
                folder, compare = self._artifacts_folder(), self._against_baseline
                inquiry = replace(self._inquiry, scope=self._scope())
                result = run_case(model, case, policy, self._resources, inquiry, folder, compare)
        except DelegationSetupError as error:
            self.note_setup_error(error, request.model)
            raise
        except (Exception, SystemExit, pytest.fail.Exception) as error:
            # The user's data could not be read, or pytest-timeout struck.
            self._undecided = error
            raise
        result = replace(result, warnings=(*result.warnings, *warnings))
        self.results.append(result)
        if result.error and result.error.inconclusive:
            self._undecided = DelegationError(describe_failure(result), result)
            raise self._undecided
        require_passed(result, strict=self._strict)
        return result

    def note_setup_error(self, error: DelegationSetupError, model: object) -> None:
        self._undecided = error
        case, name = self.case, type(model).__name__
        self.results.append(
            unchecked_result(error, target=case.target.id, layout=case.layout, model=name)
        )

    def _scope(self) -> str:
        return key_of(self._item.nodeid, self.case.target.id, len(self.results)).test

    def _artifacts_folder(self) -> Path | None:
        from ..artifacts.folder import folder_name

        root = self._artifacts
        return root / folder_name(self._item.nodeid, len(self.results)) if root else None
