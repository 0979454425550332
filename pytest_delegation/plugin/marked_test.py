"""One run of one marked test: its case, its random state and the results of its checks."""

from __future__ import annotations

import math
import unittest
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest
from _pytest.skipping import evaluate_xfail_marks

from ..api import RunningTest, running_test
from ..build.case import Case
from ..build.session import Session
from ..checks.verdict import USE_LOWER
from ..core.errors import DelegationError, DelegationSetupError, SearchStopped, unchecked_result
from ..core.faults import Status
from ..core.options import ACCURACY_LIMITS, BUDGETS, Options
from ..core.progress import watched
from ..core.result import Result, Script
from ..core.warning_codes import CaseWarning
from ..report.baseline.file import key_of
from ..report.bundle.folders import Bundles
from ..report.failure import describe_failure, require_passed
from ..report.script_file import script_name
from .baseline import Baseline
from .options import MARKER_NAME, RunOptions, case_parameter, marked_keys, read_markers
from .payload import payload_of
from .progress import PROGRESS

if TYPE_CHECKING:
    from ..model.model import Model
    from ..upstream.global_state import RandomState
    from .capture import FixtureWork


class MarkedTest:
    def __init__(
        self, item: pytest.Item, run: RunOptions, baseline: Baseline | None, session: Session
    ) -> None:
        self.results: list[Result] = []
        self.uses_fixture = False
        self.parameter = case_parameter(item)
        self._item = item
        self._session = session
        self._cases: list[Case] = []
        self._misuse: str | None = None
        self._seeded = False
        self._results_before_body = 0
        self._undecided: BaseException | None = None
        self._after_setup: RandomState | None = None
        try:
            # Read again from the item, because marks in `pytest.param` show only there.
            self._cases = read_markers(list(item.iter_markers(MARKER_NAME)), run)
        except DelegationSetupError as error:
            self._misuse = str(error)
        self.is_marked = bool(self._cases or self._misuse)
        self._options = self._cases[0].options if self._cases else run.unmarked
        self._bundles = bundles_of(item, run.unmarked)
        self._against_baseline = None
        if baseline and self._cases:
            self._against_baseline = baseline.comparison(item, self._options, self.results)

    def require_case(self) -> Case:
        if not self._cases:
            raise DelegationSetupError(self._misuse)
        if issubclass(getattr(self._item, "cls", None) or object, unittest.TestCase):
            raise DelegationSetupError(
                f"{MARKER_NAME} cannot check a unittest.TestCase method, because pytest cannot "
                "parametrize it. Use a test function, or a class that is no TestCase."
            )
        cases = {case.id: case for case in self._cases}
        if self.parameter is None or self.parameter.all_ids != cases.keys():
            raise DelegationSetupError(
                f"A {MARKER_NAME} marker inside pytest.param, or added by a hook, comes too late "
                "to choose targets and layouts. Put those on the test function, its class or "
                "module."
            )
        return cases[self.parameter.case.id]

    def as_running_test(self) -> RunningTest:
        test = RunningTest(
            results=self.results,
            strict=self._options.strict,
            against_baseline=self._against_baseline,
            bundles=self._bundles,
        )
        if not self._cases or self.parameter is None:
            return test
        return replace(test, target=self.parameter.case.target, options=self._options)

    def _checked_programs(self) -> list[Result]:
        """What `assert_fully_delegated` found in the body, for the target of this case."""
        in_body = self.results[self._results_before_body :]
        return [
            r for r in in_body if r.layout is None and r.target == self.require_case().target.id
        ]

    def seed(self) -> None:
        """Seed once, after wider-scoped fixtures and before the test's own."""
        from ..upstream.global_state import RandomState, seed_all

        if not self._seeded:
            self._seeded = True
            self._item.addfinalizer(RandomState().restore)
            seed_all()

    def finish_setup(self) -> None:
        from ..upstream.global_state import RandomState

        self.seed()
        self._after_setup = RandomState()

    @contextmanager
    def running_body(self, fixtures: Sequence[FixtureWork]) -> Iterator[None]:
        """Wrap the test function. Without the fixture, check the model that it called."""
        __tracebackhide__ = True
        # pytest-randomly seeds again between the fixtures and the body.
        if self._after_setup:
            self._after_setup.restore()
        self._results_before_body = len(self.results)
        if self.uses_fixture:
            yield
            return
        from .capture import ModelCapture

        capture = ModelCapture(fixtures)
        with capture.recording():
            yield
        is_checked = self._checked_programs() and not capture.saw_one_model()
        # The body can still ask for the fixture by name.
        if not self.uses_fixture and not is_checked:
            with capture.found() as (model, inputs, warnings):
                args, kwargs = inputs.arguments()
                self.run(model, args, warnings, kwargs=kwargs)

    def require_checked(self) -> None:
        if any(result.layout for result in self.results) or self._undecided is not None:
            return
        if not (programs := self._checked_programs()):
            raise DelegationSetupError(
                f"Nothing was checked in this {MARKER_NAME} test. "
                "Call delegation.check(model, inputs)."
            )
        require_marker_covered(marked_keys(list(self._item.iter_markers(MARKER_NAME))), programs)

    def take_undecided(self) -> BaseException | None:
        """What a check without a verdict has raised since the last call of this, if any has."""
        undecided, self._undecided = self._undecided, None
        return undecided

    def run(
        self, model: Any, inputs: Any, warnings: Sequence[CaseWarning] = (), **arguments: Any
    ) -> Result:
        """Run this test's case on a model. Raises `DelegationError` unless it passes."""
        __tracebackhide__ = True
        from ..build.arguments import prepared
        from ..run import run_case

        case, session = self._next_case(), self._session
        running_test().note_read(arguments.get("program"))
        try:
            with (
                watched(self._item.nodeid, session.listener, self._keep),
                prepared([case], session, model, inputs, **arguments) as ready,
            ):
                folder = self._artifacts_folder()
                result = run_case(
                    ready, case, session, folder, self._against_baseline, self._bundles
                )
                result = self._with_script(result, ready, case)
        except SearchStopped as stopped:
            # The test fails by its diagnosis, which pytest would drop after Ctrl-C.
            result = stopped.result
            if isinstance(stopped.cause, KeyboardInterrupt):
                self._item.session.shouldstop = "Ctrl-C stopped the search for a fix"
        except DelegationSetupError as error:
            self.note_setup_error(error, model)
            raise
        except (Exception, SystemExit, pytest.fail.Exception) as error:
            # The user's data could not be read, or pytest-timeout struck.
            self._undecided = error
            raise
        result = result.with_warnings(*warnings)
        self.results.append(result)
        if result.error and result.error.inconclusive:
            self._undecided = DelegationError(describe_failure(result), result)
            raise self._undecided
        require_passed(result, strict=self._options.strict)
        return result

    def _with_script(self, failure: Result, model: Model, case: Case) -> Result:
        """All layouts of a test share one script, which puts the inputs into a layout itself."""
        folder = case.options.mend
        is_conclusive = not (failure.error and failure.error.inconclusive)
        is_wanted = failure.own_status != Status.DELEGATED and not _is_xfail(self._item)
        # A script is checked on the host, which has passed the program that a board gets wrong.
        if folder is None or not (is_wanted and is_conclusive) or failure.is_wrong_on_board:
            return failure
        from ..mend import mend

        path = folder / script_name(case.check_name, case.target.id, len(self.results))
        if str(path) not in self._session.answers:
            try:
                script = mend(replace(model, device=None), case, self._session, path).result.script
            except DelegationSetupError as error:
                script = Script(problem=str(error))
            except (KeyboardInterrupt, pytest.fail.Exception) as cause:
                raise SearchStopped(failure, cause) from None
            self._session.answers[str(path)] = script
        return replace(failure, script=self._session.answers[str(path)])

    def _keep(self, failure: Result) -> None:
        payload = payload_of(self._item, self.require_case(), [*self.results, failure])
        self._item.config.stash[PROGRESS].keep(self._item.nodeid, payload)

    def note_setup_error(self, error: DelegationSetupError, model: object) -> None:
        self._undecided = error
        case, name = self.require_case(), type(model).__name__
        self.results.append(
            unchecked_result(error, target=case.target.id, layout=case.layout, model=name)
        )

    def _next_case(self) -> Case:
        case = self.require_case()
        name = key_of(self._item.nodeid, case.target.id, len(self.results)).test
        # Nobody reads the fixes of a failure that is expected.
        fixes = case.options.fixes and not _is_xfail(self._item)
        return replace(case, check_name=name, options=replace(case.options, fixes=fixes))

    def _artifacts_folder(self) -> Path | None:
        from ..report.artifacts import folder_name

        root = self._options.artifacts
        return root / folder_name(self._item.nodeid, len(self.results)) if root else None


# The values with which a key asks for nothing.
_OFF = (None, "off", -math.inf)


def require_marker_covered(keys: Mapping[str, Any], results: Sequence[Result]) -> None:
    """Refuse to pass on finished programs alone if the marker asks for more than they show."""
    for result in results:
        if result.error and result.error.inconclusive:
            raise DelegationSetupError(f"The test hid a setup error: {result.error.message}")
    measured = set.intersection(*({budget.name for budget in r.budgets} for r in results))
    for key in ("numerics", "tolerance", *ACCURACY_LIMITS, *BUDGETS):
        if keys.get(key) not in _OFF and key not in measured:
            raise DelegationSetupError(
                f"The marker's {key} was not checked, because the finished program does not show "
                f"it. {USE_LOWER}, or drop {key} for this test."
            )


def _is_xfail(item: pytest.Item) -> bool:
    xfail = None if item.config.getoption("runxfail") else evaluate_xfail_marks(item)
    if xfail is None:
        return False
    kinds = xfail.raises if isinstance(xfail.raises, type | tuple) else BaseException
    return issubclass(DelegationError, kinds)


# Write a test's bundles once the whole test has passed, and leave none if it ran and has not.


def bundles_of(item: pytest.Item, options: Options) -> Bundles | None:
    # `--setup-only` and `--setup-plan` run no test.
    if options.bundle is None or item.config.getoption("setuponly", False):
        return None
    # Without a target, the key keeps the whole id, but for what differs between machines.
    return Bundles(options.bundle, key_of(item.nodeid, "", root=item.config.rootpath).test)


def finish_bundles(test: RunningTest, report: pytest.TestReport) -> None:
    """Call it with the report of each phase. A bundle that cannot be written fails the test."""
    if (bundles := test.bundles) is None:
        return
    bundles.has_passed &= report.passed
    # An expected failure counts as skipped too.
    is_skipped = report.skipped and not hasattr(report, "wasxfail")
    if (report.when == "setup" and report.failed) or (report.when == "call" and not is_skipped):
        bundles.has_run = True
    if report.when != "teardown":
        return
    results, count = [*test.results, *test.shared_results], len(test.results)
    try:
        results = bundles.finish(results)
    except DelegationSetupError as error:
        results = [replace(result, bundle=None) for result in results]
        report.outcome, report.longrepr = "failed", str(error)
    test.results[:], test.shared_results[:] = results[:count], results[count:]
