"""The whole story of one case. The plugin, `check` and the command all come here."""

import uuid
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from .accuracy.measure import with_accuracy
from .accuracy.metric import with_metric
from .artifacts.folder import folder_name, write_artifacts
from .bundle.folders import Bundles, manifest_beside
from .case import Case
from .diagnose.failure import FailedCase
from .diagnose.steps import diagnose
from .errors import DelegationSetupError, StageFailure
from .findings import Findings, TransientError
from .isolation.blame import bugs_as_internal_errors
from .isolation.global_state import global_state_restored
from .isolation.output import muted
from .model import ModelUnderTest
from .options import Options
from .pipeline.compare import compare, expected_outputs
from .pipeline.export import export_methods
from .pipeline.files import NO_FILES, StageFiles
from .pipeline.lower import lower
from .pipeline.model_digest import model_digest
from .pipeline.own_function import MustLower, call_own_function
from .pipeline.prepare import prepared
from .pipeline.quantize import quantize
from .pipeline.run import for_closed_loop, run
from .pipeline.serialize import serialize
from .pipeline.shortcuts import fewer_collections, shortcuts, with_room_on_the_stack
from .result import Result
from .runtime.calls import Finished, ModelDigest
from .session import Session
from .verdict import judge_case

_AFTER_TIMEOUT = (
    "pytest-timeout stopped an earlier test in this process, which can leave PyTorch broken. "
    "Run this test alone to confirm the failure."
)


@with_room_on_the_stack
def run_case(
    model: ModelUnderTest,
    case: Case,
    session: Session,
    files: StageFiles = NO_FILES,
    *,
    is_variant: bool = False,
) -> Result:
    """Take the model through every stage, and judge it. A failed stage is a finding too.

    A variant is a changed model or case that `diagnose` tries. Its own failure is not diagnosed.
    """
    find = partial(_findings, model.for_case(case), case, session, files, is_variant=is_variant)
    try:
        findings = find(may_skip_lowering=True)
    except MustLower:
        findings = find(may_skip_lowering=False)

    result = judge_case(findings, model, case)
    if result.passed or is_variant:
        return result
    run_variant = partial(run_case, session=session, is_variant=True)
    failed = FailedCase(result, model, case, session, run_variant)
    # After a crash or a time-out, a second lowering that passes would prove nothing.
    return diagnose(failed, files, find_causes=not isinstance(findings.error, TransientError))


def _findings(
    model: ModelUnderTest,
    case: Case,
    session: Session,
    files: StageFiles,
    *,
    is_variant: bool,
    may_skip_lowering: bool,
) -> Findings:
    quantized = script = closed_loop = None
    cache = session.cache_for(model, case, wants_files=files.wants_program)
    with cache, fewer_collections(), ExitStack() as on_a_miss:
        try:
            findings = cache.before_export()
            if findings is None:
                # These import much of torch, which a run from the cache does without.
                on_a_miss.enter_context(shortcuts())
                if model.recipe.lower:
                    # The user's own function goes first, since it decides how to export.
                    key = cache.lowering_key(may_skip=may_skip_lowering)
                    with cache.noting_files():
                        model = call_own_function(
                            model, case, session, files, key, may_write=not is_variant
                        )
                    cache.go_on_with(model)
                # From here on, each stage hands on a dict by method. Most models have only one.
                exported = export_methods(model, case, session, files)
                findings = cache.after_export(exported)
            if findings is None:
                quantized = quantize(exported, model, case, session, files)
                script = expected_outputs(quantized, model, case, session)
                findings = cache.after_quantizing(quantized, script)
                if findings is None:
                    lowered = lower(quantized, model, case, session, files)
                    program = serialize(lowered, quantized, model, case, session, files)
                    outputs = run(program, lowered, quantized, script, case, session, files)
                    findings = compare(outputs, quantized, script, model, case, session, files)
                    closed_loop = for_closed_loop(program, outputs, quantized, session)
        except StageFailure as failure:
            findings = failure.findings
        if quantized and script and not script.failure:
            findings = with_accuracy(findings, quantized, model, case, session.root, closed_loop)
        cache.store(findings)
    if quantized and model.metric is not None:
        # No key covers the user's metric, so it is called on every run.
        findings = with_metric(findings, quantized, model, session.root)
    return cache.explained(findings)


@with_room_on_the_stack
def _run_program(given: ModelUnderTest, case: Case, session: Session, files: StageFiles) -> Result:
    """A case that comes with its finished program. Nothing is lowered, so it gets no fixes."""
    assert given.program is not None
    files.keep({"model.pte": given.program.pte})
    given = given.with_each(partial(replace, program=_with_its_digest(given.program)))
    # A file has no layout. So all cases of a test come to the same findings, and share them.
    model = given.on(case.target).in_layout(case.target.traits.best_layout)
    with session.cache_for(model, case) as cache, fewer_collections():
        findings = cache.before_export()
        if findings is None:
            # It imports ExecuTorch, which a run that finds everything in the cache never needs.
            with muted():
                from .run_program import findings_of_program

            with shortcuts(), cache.noting_files():
                findings = findings_of_program(model, case, session)
            cache.store(findings)
    return judge_case(cache.explained(findings), given, case)


def _with_its_digest(program: Finished) -> Finished:
    """A file that lies in its bundle has the digest of its model beside it."""
    manifest = manifest_beside(program.path, program.pte) if program.path else {}
    match manifest.get("model_digest"):
        case {"sha256": str(sha256), "platform": str(platform)}:
            return replace(program, made_from=ModelDigest(sha256, platform))
    return program


def run_and_record(
    model: ModelUnderTest,
    case: Case,
    session: Session,
    folder: Path | None = None,
    against_baseline: Callable[[Result], Result] | None = None,
    bundles: Bundles | None = None,
) -> Result:
    """Run a case, hold it against the baseline, and leave its artifacts in `folder`.

    If it passes, `bundles` gets its files.
    """
    with bugs_as_internal_errors(), global_state_restored():
        files = StageFiles(are_wanted=folder is not None, wants_program=bundles is not None)
        result = (_run_program if model.program else run_case)(model, case, session, files)
        if not result.passed and session.had_timeout and not result.reused:
            result = result.with_warnings(_AFTER_TIMEOUT)
        if against_baseline:
            result = against_baseline(result)
        if folder:
            _leave_artifacts(folder, result, files, model, case, session)
            result = replace(result, artifacts=folder.name)
        if bundles and result.passed:
            result = _with_bundle(result, bundles, files, model, case, session)
        return result


def _leave_artifacts(
    folder: Path,
    result: Result,
    files: StageFiles,
    model: ModelUnderTest,
    case: Case,
    session: Session,
) -> None:
    shown = result
    if files.shrunk_to:
        # The folder gets nothing of the rest of the model, so that it can go into a bug report.
        (model, case), files = files.shrunk_to, StageFiles(are_wanted=True)
        shown = run_case(model, case, session, files, is_variant=True)
    write_artifacts(folder, files.by_name, model, case, replace(shown, shrunk=result.shrunk))


def _with_bundle(
    result: Result,
    bundles: Bundles,
    files: StageFiles,
    model: ModelUnderTest,
    case: Case,
    session: Session,
) -> Result:
    with muted():
        from .bundle.contents import with_bundle

        program = model.program
        if program is None:
            assert files.program is not None
            program = files.program.opened()
        # The digest vouches for the file, so it needs more than a comparison of outputs.
        if result.numerics or (result.against_model and result.against_model.known_by == "digest"):
            program = replace(program, made_from=model_digest(model))
        example = {name: each.example.leaves for name, each in model.by_method.items()}
        return with_bundle(result, bundles, program, case.target, session.child, example)


def run_without_pytest(
    cases: Sequence[Case],
    options: Options,
    model: Any,
    inputs: Any,
    bundles_of_case: Callable[[], Bundles | None] = lambda: None,
    **arguments: Any,
) -> Generator[Result, None, None]:
    """A whole run. Its child process and temporary files end with it."""
    folder = options.cache_dir
    session = Session(options, Path.cwd(), uuid.uuid4().hex, (lambda: folder) if folder else None)
    with closing(session), ExitStack() as open_files:
        try:
            ready = open_files.enter_context(prepared(cases, session, model, inputs, **arguments))
        except DelegationSetupError:
            raise
        except Exception as error:
            # Reading a Dataset or a generator runs the user's code.
            raise DelegationSetupError(
                f"Reading the inputs or data raised {type(error).__name__}: {error}"
            ) from error
        for case in cases:
            name = folder_name(f"{case.check_name}[{case.id}]", 0)
            artifacts = options.artifacts / name if options.artifacts else None
            if bundles := bundles_of_case():
                result = run_and_record(ready, case, session, artifacts, bundles=bundles)
                yield bundles.finish_case(result)
            else:
                yield run_and_record(ready, case, session, artifacts)
