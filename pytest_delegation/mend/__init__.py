"""From a model that fails to an export script with which it passes.

Each round takes the best change that the search for fixes finds, and goes on from the model that
has it. The changes are then written as a script, which is checked in a fresh process.
"""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..build.case import Case
from ..build.files import NO_FILES
from ..build.producers import build_of
from ..build.session import Session
from ..core import progress
from ..core.errors import DelegationSetupError, StageFailure
from ..core.result import Result, Script
from ..diagnose import next_change
from ..diagnose.code import ScriptStep, graph_passes_for, run_code
from ..diagnose.failure import FailedCase
from ..diagnose.inputs import layout_step
from ..execute.graphs.exported import modules_named_as_in
from ..model.example import Inputs
from ..model.model import Model
from ..report.bundle.folders import Bundles
from ..report.script_file import require_replaceable, write_script
from ..run import Trials
from ..upstream.blame import bugs_as_internal_errors
from ..upstream.global_state import global_state_restored
from .fresh import FreshProcess
from .script import Mending, Round

_MOST_ROUNDS = 8


class Mended(NamedTuple):
    # What the check of the script gave. Its `script` says what was written.
    result: Result
    # What the last round began with, and in its `fixes` all that was tried for that.
    last_search: Result


def mend(
    model: Model,
    case: Case,
    session: Session,
    path: Path,
    folder_of: Callable[[Case], Path | None] = lambda case: None,
    bundles: Bundles | None = None,
) -> Mended:
    """Write the script to `path`. The artifacts and the bundle are those of the script's check."""
    _require_scriptable(model, case)
    require_replaceable(path)
    with bugs_as_internal_errors(), global_state_restored(), modules_named_as_in(model.module):
        options = replace(case.options, fixes=True, shrink=False)
        case = replace(case, layout=_layout_for(model, case), options=options)
        model, left_out = _with_our_recipe(case.suited(model), case, session)
        with closing(FreshProcess(model, case, session)) as fresh:
            mending, last_search = _search(model, case, session)
            mending = replace(mending, left_out=left_out, name=path.stem)
            folder = folder_of(replace(case, layout=mending.case.layout))
            with progress.stage("checking the script in a fresh process"):
                result = fresh.check(
                    mending.text(mending.result), mending.model, mending.case, folder, bundles
                )
    # Only the comments on the verdict could differ, and they do only if the two checks disagree.
    write_script(path, mending.text(result))
    script = Script(
        path=str(path),
        status=result.status,
        remaining=result.fault_summaries,
        changes=mending.changes,
        interface=mending.interface,
    )
    # The script was checked as a `lower` function, but its lowering is our recipe.
    return Mended(replace(result, script=script, has_own_lowering=False), last_search)


def _search(model: Model, case: Case, session: Session) -> tuple[Mending, Result]:
    trial, case = Trials(session), replace(case, reader="search")
    given, (model, by_position) = model.module, _without_keywords(model)
    first = (*by_position, layout_step(model.methods["forward"], case.layout))
    mending = Mending(
        model=model, case=case, result=trial(model, case), given=given, first_steps=first
    )
    tried, candidate = mending.result, None
    for number in range(1, _MOST_ROUNDS + 1):
        result = mending.result
        if result.passed and not case.options.minimize:
            break
        with progress.trial("looking for a change"):
            failed = FailedCase(result, mending.model, mending.case, session, trial)
            found, fixes = next_change(failed, candidate)
        tried = replace(result, fixes=fixes)
        if found is None:
            break
        candidate, after = found
        rounds = (
            *mending.rounds,
            Round(candidate.proposal.summary, candidate.steps or (), result, after),
        )
        mending = replace(
            mending, model=candidate.model, case=candidate.case, result=after, rounds=rounds
        )
        progress.tell(f"Change {number}: {candidate.proposal.summary}")
        # That search has combined all that it knows, so a second one would find nothing.
        if candidate.proposal.strategy == "cost":
            break
    return mending, tried


def _require_scriptable(model: Model, case: Case) -> None:
    has_keywords = any(method.example.arguments()[1] for method in model.methods.values())
    for is_so, what in (
        (model.has_named_methods, "a program with several methods"),
        (case.suited(model).has_dynamic_shapes, "dynamic shapes"),
        (not case.target.traits.script_template, f"the backend {case.target.id}"),
        (
            model.recipe.quantized_io and case.target.traits.delegates_conversions,
            f"integer inputs and outputs on {case.target.id}",
        ),
        (has_keywords and model.metric, "a metric that calls the model with keywords"),
    ):
        if is_so:
            raise DelegationSetupError(
                f"No export script can be written for {what}. Paste the fixes that the check shows."
            )


def _layout_for(model: Model, case: Case) -> str:
    """A script copies its inputs into one dense order. Channels-last stays, if the user has it."""
    own = model.described_in(next(iter(case.options.layouts), "given"))
    is_last = own == model.described_in("channels_last") != model.described_in("contiguous")
    return "channels_last" if is_last else case.target.traits.best_layout


def _with_our_recipe(model: Model, case: Case, session: Session) -> tuple[Model, tuple[str, ...]]:
    """A script cannot hold the user's functions. Also returns the names of those that it lacks."""
    recipe, quantizer = model.recipe, model.methods["forward"].quantizer
    own = {
        "lower": recipe.lower,
        "quantizer": quantizer,
        "transform_passes": recipe.transform_passes,
    }
    model = replace(model, program=None)
    if recipe.lower:
        model = model.in_eval_mode().with_recipe(strict=False)
        # Only a call shows the data that the function calibrates with.
        with suppress(StageFailure, DelegationSetupError):
            model = build_of(
                model, replace(case, layout="given"), session, NO_FILES, is_trial=True
            ).model
    model = model.with_recipe(lower=None, transform_passes=None, gradients=True)
    model = model.with_each_method(lambda method: replace(method, quantizer=None))
    return model, tuple(name for name, value in own.items() if value)


def _without_keywords(model: Model) -> tuple[Model, tuple[ScriptStep, ...]]:
    """A `.pte` takes all its inputs by position, and so does the script."""
    method = model.methods["forward"]
    if not (names := list(method.example.arguments()[1])):
        return model, ()
    code = f"module = ByPosition(module, {names!r})"
    module = run_code([*graph_passes_for(code), code], module=method.module)["module"]
    interface = f"The example, like each sample, is a tuple that ends with {', '.join(names)}."

    def by_position(inputs: Inputs) -> Inputs:
        args, kwargs = inputs.arguments()
        return Inputs.of((*args, *kwargs.values()))

    changed = replace(method.with_inputs(by_position), module=module, inputs_are_a_tuple=True)
    step = ScriptStep(changes="module", summary="", code=code, interface=interface)
    return model.with_method(changed), (step,)
