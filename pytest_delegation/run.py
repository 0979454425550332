"""The whole story of one case. The plugin, the functions and the command all come here.

A producer makes a `Build`, the checks measure it, and the verdict holds the findings against the
user's limits. A failure is then diagnosed, and a pass may be bundled.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from .build.arguments import prepared
from .build.case import Case, require_estimates, require_simulator
from .build.case_cache import CaseCache, for_reruns
from .build.early_news import tell_of_inputs
from .build.files import NO_FILES, StageFiles
from .build.finished import name_of
from .build.producers import Build, FileBuild, RecipeBuild, RecompiledBuild, SourceBuild, build_of
from .build.session import Session
from .checks.accuracy.check import check_accuracy, wants_more_blame
from .checks.accuracy.metric import check_metric
from .checks.verdict import judge, judge_case, require_measured_budgets
from .core import progress
from .core.errors import DelegationSetupError, SearchStopped, StageFailure
from .core.findings import Findings
from .core.result import Result, failure_identity
from .core.warning_codes import CaseWarning, WarningCode
from .diagnose import diagnose
from .diagnose.failure import FailedCase
from .execute.firmware.device import Device
from .execute.graphs.exported import modules_named_as_in
from .execute.program import ModelDigest, Program
from .model.model import Model
from .report.artifacts import write_artifacts
from .report.bundle.folders import Bundles, manifest_beside
from .report.failure import describe_failure
from .upstream.blame import bugs_as_internal_errors
from .upstream.global_state import global_state_restored
from .upstream.output import muted
from .upstream.shortcuts import fewer_collections, shortcuts, with_room_on_the_stack

_AFTER_TIMEOUT = WarningCode.AFTER_TIMEOUT.saying(
    "pytest-timeout stopped an earlier test in this process, which can leave PyTorch broken. "
    "Run this test alone to confirm the failure."
)

_SEARCHING = "  The search for a fix begins. Ctrl-C ends it, and keeps this failure."
_STOPPED = "The search for a fix was stopped ({}), so there may be one."

BaselineComparison = Callable[[Result], Result]


def run_case(
    model: Model,
    case: Case,
    session: Session,
    folder: Path | None = None,
    against_baseline: BaselineComparison | None = None,
    bundles: Bundles | None = None,
) -> Result:
    """Run a case, hold it against the baseline, and leave its artifacts in `folder`.

    If the case passes, `bundles` gets its files. Raises `SearchStopped` if Ctrl-C or a time-out
    strikes after the verdict.
    """
    with bugs_as_internal_errors(), global_state_restored(), modules_named_as_in(model.module):
        had_timeout = session.had_timeout
        wants_program = bundles is not None or model.device is not None
        files = StageFiles(are_wanted=folder is not None, wants_program=wants_program)
        if model.program:
            model = replace(model, program=_with_its_digest(model.program))
        build = build_of(model, case, session, files, is_trial=False)
        tell_of_inputs(model, case)
        trial = Trials(session)
        result, part, stop = trial.judged(build, model, case), None, None
        if not result.is_wrong_on_board:
            # No trial of a fix, and no artifact, is worth a run on the user's board.
            model = replace(model, device=None)
        # A finished program is not lowered, so no change of the model could be tried on it.
        if not result.passed and isinstance(build, SourceBuild):
            failed = FailedCase(result, model, case, session, trial, rerun=build.rerun)
            try:
                result, part, _ = diagnose(failed, partial(_announce, result, case, session))
            except Exception:
                raise
            except BaseException as cause:
                warning = WarningCode.SEARCH_STOPPED.saying(_STOPPED.format(type(cause).__name__))
                result, stop = result.with_warnings(warning), cause
        if not result.passed and had_timeout and not result.reused:
            result = result.with_warnings(_AFTER_TIMEOUT)
        if against_baseline:
            result = against_baseline(result)
        if folder:
            shown = result
            if part:
                # The folder gets nothing of the rest of the model, so it can go into a bug report.
                model, case, files = part.model, part.case, StageFiles(are_wanted=True)
                shown = replace(trial(model, case, files), shrunk=result.shrunk)
            write_artifacts(folder, files.by_name, model, case, shown)
            result = replace(result, artifacts=folder.name)
        if stop:
            raise SearchStopped(result, stop)
        return _with_bundle(result, bundles, build, model) if bundles and result.passed else result


def _announce(failure: Result, case: Case, session: Session) -> None:
    if (identity := repr((case.check_name, failure_identity(failure)))) not in session.told:
        session.told.add(identity)
        progress.tell_failure(failure, f"{describe_failure(failure)}\n\n{_SEARCHING}")


class Trials:
    """Checks changed models or cases for the diagnosis. A trial's own failure is not diagnosed."""

    def __init__(self, session: Session) -> None:
        self._session = session
        # The last builds whose costs matter. A search for less may only change their compiler.
        self._lowered: deque[tuple[RecipeBuild, Findings]] = deque(maxlen=3)

    def __call__(self, model: Model, case: Case, files: StageFiles = NO_FILES) -> Result:
        for earlier, findings in () if files.are_wanted else self._lowered:
            if RecompiledBuild.can_follow(earlier, model, case):
                again = _findings_again(RecompiledBuild(earlier, model, case), findings)
                return judge_case(again, model, case)
        return self.judged(build_of(model, case, self._session, files, is_trial=True), model, case)

    def judged(self, build: Build, model: Model, case: Case) -> Result:
        result = judge_case(findings := _findings(build), model, case)
        if model.device and result.passed:
            result = judge_case(_on_board(build, findings, model.device), model, case)
        has_costs = result.budgets or case.options.minimize
        if isinstance(build, RecipeBuild) and has_costs and not result.is_broken:
            self._lowered.append((build, findings))
        return result


def run_program(
    program: Any,
    case: Case,
    session: Session,
    *,
    quantized_io: bool,
    optional_budgets: Mapping[str, float] | None = None,
    warnings: Sequence[CaseWarning] = (),
    against_baseline: BaselineComparison | None = None,
    bundles: Bundles | None = None,
) -> Result:
    """The case of a finished program that comes without a model.

    An optional budget may lack its figure, since another check of the test may cover it.
    """
    target, name = case.target, name_of(program)
    require_estimates(target, case.options.budgets)
    require_simulator(target, case.options.numerics)
    case.simulator(session)
    required = {**case.options.budgets, **target.budgets}
    build = FileBuild(program, None, case, session, NO_FILES, quantized_io)
    watching = progress.watched(f"{name}  {target.id}", session.listener)
    with watching, bugs_as_internal_errors(), global_state_restored():
        # A tool or the machine that fails here says nothing about the program.
        with _refused_as(f"{name} could not be checked."), bugs_as_internal_errors():
            findings = _findings(build)
        options = replace(case.options, budgets={**(optional_budgets or {}), **required})
        result = judge(findings, options, target)
        require_measured_budgets(result, required)
        result = replace(result, model=name).with_warnings(*warnings)
        if against_baseline:
            result = against_baseline(result)
        return _with_bundle(result, bundles, build, None) if bundles and result.passed else result


def run_cases(
    cases: Sequence[Case],
    session: Session,
    model: Any,
    inputs: Any,
    folder_of: Callable[[Case], Path | None],
    bundles_of_case: Callable[[], Bundles | None] = lambda: None,
    keep_failure: Callable[[Result], None] = progress.ignore,
    **arguments: Any,
) -> Generator[Result, None, None]:
    """All cases of one model, without pytest. `arguments` are those of `check`."""
    with ExitStack() as open_files:
        # Reading a Dataset or a generator runs the user's code.
        with _refused_as("Reading the inputs or data raised"):
            ready = open_files.enter_context(prepared(cases, session, model, inputs, **arguments))
        for case in cases:
            bundles = bundles_of_case()
            name = f"{ready.name}  {case.target.id}  {case.layout}"
            with progress.watched(name, session.listener, keep_failure):
                result = run_case(ready, case, session, folder_of(case), bundles=bundles)
            yield bundles.finish_case(result) if bundles else result


@with_room_on_the_stack
def _findings(build: Build) -> Findings:
    if build.given is None:
        return _measured(build)
    cache = CaseCache(build.given, build.case, build.session, build.files)
    with cache, fewer_collections(), ExitStack() as on_a_miss:
        findings = cache.before_export()
        if findings is None or wants_more_blame(build, findings):
            cache.look_again()
            # The shortcuts import much of torch, which a run from the cache does without.
            on_a_miss.enter_context(shortcuts(build.case.target.name))
            with cache.noting_files():
                # A check meets the same failure again, and reports it.
                with suppress(StageFailure):
                    findings = findings or cache.while_building(build)
                findings = check_accuracy(build, findings or _measured(build))
        cache.store(findings, build)
    return cache.explained(check_metric(build, findings))


@with_room_on_the_stack
def _findings_again(build: RecompiledBuild, earlier: Findings) -> Findings:
    """The cache holds only what a whole lowering has given."""
    from .checks.measure import measure_again

    with fewer_collections(), shortcuts(build.case.target.name):
        return measure_again(build, earlier)


def _measured(build: Build) -> Findings:
    # The checks import ExecuTorch, which prints, and which a run from the cache never needs.
    with muted():
        from .checks.measure import measure
    return measure(build)


def _on_board(build: Build, findings: Findings, device: Device) -> Findings:
    """No key of the cache can cover a board, so it runs the program every time."""
    with muted():
        from .checks.firmware import with_run_in
    return with_run_in(device, build, findings)


def _with_its_digest(program: Program) -> Program:
    """A file that lies in its bundle has the digest of its model beside it."""
    manifest = manifest_beside(program.path, program.pte) if program.path else {}
    match manifest.get("model_digest"):
        case {"sha256": str(sha256), "platform": str(platform)}:
            return replace(program, made_from=ModelDigest(sha256, platform))
    return program


def _with_bundle(result: Result, bundles: Bundles, build: Build, model: Model | None) -> Result:
    with muted():
        from .report.bundle.contents import with_bundle

        # The digest vouches for the file, so it needs more than a comparison of outputs.
        against, digest = result.against_model, build.program.made_from
        if model and (result.numerics or (against and against.known_by == "digest")):
            digest = _model_digest(model, build)
        example = {n: method.example.leaves for n, method in model.methods.items()} if model else {}
        target = build.case.target
        return with_bundle(result, bundles, build.program, target, build.child, example, digest)


def _model_digest(model: Model, build: Build) -> ModelDigest | None:
    """It takes an export, which an unchanged rerun does without."""
    from .checks.same_model.evidence import model_digest

    return for_reruns(build.rerun, build.session, ModelDigest, lambda: model_digest(model))


@contextmanager
def _refused_as(lead: str) -> Iterator[None]:
    try:
        yield
    except DelegationSetupError:
        raise
    except Exception as error:
        raise DelegationSetupError(f"{lead} {type(error).__name__}: {error}") from error
