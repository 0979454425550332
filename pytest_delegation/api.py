"""`check`, `assert_fully_delegated` and `load`. Importing them loads neither torch nor pytest."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .backends import resolve_target
from .backends.target import Target
from .bundle.folders import Bundles
from .case import cases_of, require_estimates
from .costs.budgets import PROGRAM_BUDGETS, USE_LOWER, require_measured_budgets
from .errors import DelegationSetupError, require_known, unchecked_result, with_arguments_checked
from .isolation.blame import bugs_as_internal_errors
from .isolation.child import Child
from .isolation.output import muted
from .options import FUNCTION, MARKER, Options, checked_keys, options_in
from .report.failure import describe_failure, require_passed
from .result import Result
from .verdict import judge

if TYPE_CHECKING:
    from torch import nn
    from torch.export import ExportedProgram

    from .backends import Backend, EthosU
    from .loaded_program import LoadedProgram
    from .runtime.calls import Finished


@with_arguments_checked
def check(
    model: nn.Module | ExportedProgram,
    inputs: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    calibration: Any = None,
    evaluation: Any = None,
    metric: Callable[[Any], Any] | None = None,
    quantizer: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = None,
    quantize: bool = True,
    quantized_io: bool = False,
    transform_passes: Sequence[Any] | None = None,
    strict: bool = True,
    lower: Callable[..., Any] | None = None,
    dynamic_shapes: Any = None,
    program: Any = None,
    state: Mapping[Any, Any] | None = None,
    methods: Mapping[str, Any] | None = None,
    **options: Any,
) -> list[Result]:
    """Quantize, export, lower and run the model, and return a `Result` per target and layout.

    `options` are the keys of the marker, of which `target` is required, and `fixes`, `shrink`,
    `timeout`, `fvp` and `fvp_runner`. With `program`, that finished program is judged in the place
    of one that the check would lower, and is held against the model. `state={input: output}`
    names the outputs that are fed back, and `methods={name: inputs}` takes the place of `inputs`.

    A model that fails raises nothing, so look at each result's `status`: "delegated" is a pass.
    Its `fixes` are those that were tried, and with `shrink` its `shrunk` names the ops at fault.
    Misuse and missing tools raise `DelegationSetupError`.
    """
    from .run_case import run_without_pytest

    arguments = [name for name in inspect.signature(check).parameters if name != "options"]
    for key in options:
        require_known("argument", key, [*options_in(MARKER) | options_in(FUNCTION), *arguments])
    keys = checked_keys(options)
    if "target" not in keys:
        raise DelegationSetupError('check needs a target: write target="ethos-u55-128".')
    if not keys.get("enabled", True):
        raise DelegationSetupError("With enabled=False nothing would be checked. Drop it.")
    if keys.get("max_regression") is not None:
        raise DelegationSetupError(
            "max_regression needs a baseline, which only a pytest run has. Drop it."
        )
    running_test().note_read(program)
    # A finished program has no layout, so one case for each target is enough.
    chosen = Options(layouts=() if program is None else ("given",)).updated(keys)
    results = run_without_pytest(
        cases_of(chosen),
        chosen,
        model,
        inputs,
        kwargs=kwargs,
        calibration=calibration,
        evaluation=evaluation,
        metric=metric,
        quantizer=quantizer,
        quantize=quantize,
        quantized_io=quantized_io,
        transform_passes=transform_passes,
        strict=strict,
        lower=lower,
        dynamic_shapes=dynamic_shapes,
        program=program,
        state=state,
        methods=methods,
    )
    return list(results)


@with_arguments_checked
def assert_fully_delegated(
    program: Any,
    *,
    target: str | EthosU | Backend | None = None,
    allow: Mapping[str, int] | None = None,
    quantized_io: bool = False,
    numerics: str | None = None,
    **budgets: int | None,
) -> Result:
    """Judge every method of a program manager, an `ExportSession`, or a `.pte` or `.bpte` file.

    `budgets` are `max_ram`, `max_pte`, `max_sram`, `max_flash` and `max_delegates`. In a marked
    test, the marker gives the defaults of these, of `target`, `allow` and `numerics`.

    Raises `DelegationError` if an op that `allow` does not cover is outside the target's delegates,
    if a delegate was compiled for another board, or if a budget is exceeded. Unless `numerics` is
    "off", the program is also run on seeded inputs, and a `.bpte` on its own test vectors.
    """
    __tracebackhide__ = True
    test, board = running_test(), None
    test.note_read(program)
    try:
        board = _target(target, test)
        own = _program_options(allow, quantized_io, budgets)
        marked = test.options if test.target and test.target.id == board.id else Options()
        options = replace(own, allow=marked.allow) if allow is None else own
        if numerics is None and test.options.numerics == "off":
            numerics = "off"
        numerics = require_known("numerics", numerics or "host", ("host", "off"))
        options = replace(options, numerics=numerics)
        with nullcontext(test.child) if test.child else closing(Child(Options.timeout)) as child:
            result, finished = judge_program(
                program, board, options, quantized_io, child, marked.budgets
            )
            if test.against_baseline:
                result = test.against_baseline(result)
            if test.bundles and finished and result.passed:
                result = bundled(result, test.bundles, finished, board, child)
    except DelegationSetupError as error:
        name = board.id if board else None
        test.results.append(unchecked_result(error, target=name, layout=None, model=_name(program)))
        raise
    test.results.append(result)
    if result.lacks_entry or (result.error and result.error.inconclusive):
        raise DelegationSetupError(describe_failure(result))
    require_passed(result, strict=test.strict)
    return result


@with_arguments_checked
def load(program: Any) -> LoadedProgram:
    """A finished program that runs on the host, in any form that `assert_fully_delegated` takes.

    Call it for `forward`, or `.run(name, ...)` for any method. It needs no model or simulator.
    A damaged file, or an input of another shape or dtype, raises `DelegationSetupError`.
    """
    from .isolation.global_state import global_state_restored

    running_test().note_read(program)
    with bugs_as_internal_errors(), global_state_restored(), muted():
        # It is imported here, because importing ExecuTorch prints and changes global state.
        from .loaded_program import LoadedProgram

        return LoadedProgram(program)


def _target(given: object, test: RunningTest) -> Target:
    """In a marked test, the NPU's name and the case's id both stand for the marker's board."""
    if test.target and given in (None, test.target.name, test.target.id):
        return test.target
    if given is None:
        raise DelegationSetupError(
            'assert_fully_delegated needs a target: write target="ethos-u55-128".'
        )
    return resolve_target(given)


def _program_options(allow: object, quantized_io: bool, budgets: Mapping[str, object]) -> Options:
    for name in budgets:
        if name == "max_regression":
            raise DelegationSetupError("Set max_regression in the marker, or in the ini file.")
        if name in options_in(MARKER) and name not in PROGRAM_BUDGETS:
            raise DelegationSetupError(
                f"{name} cannot be checked on a finished program. {USE_LOWER}."
            )
        others = ("target", "allow", "quantized_io", "numerics")
        require_known("argument", name, (*others, *PROGRAM_BUDGETS))
    if quantized_io not in (True, False, None):
        raise DelegationSetupError(f"quantized_io must be True or False, not {quantized_io!r}.")
    return Options().updated(checked_keys({"allow": allow, **budgets}))


def judge_program(
    program: Any,
    target: Target,
    options: Options,
    quantized_io: bool,
    child: Child,
    markers_budgets: Mapping[str, float] | None = None,
) -> tuple[Result, Finished | None]:
    """Judge a finished program. It is returned too, unless it could not be serialized.

    A marker's budget may lack its figure here, since another check of the test may cover it.
    """
    from .isolation.global_state import global_state_restored

    require_estimates(target, options.budgets)
    required = {**options.budgets, **target.budgets}
    try:
        with bugs_as_internal_errors(), global_state_restored(), muted():
            # It is imported here, because importing ExecuTorch prints and changes global state.
            from .pipeline.finished import read_alone

            findings, finished = read_alone(program, target, quantized_io, options, child)
    except DelegationSetupError:
        raise
    except Exception as error:
        # A tool or the machine has failed, which says nothing about the program.
        raise DelegationSetupError(
            f"{_name(program)} could not be checked. {type(error).__name__}: {error}"
        ) from error
    held_to = replace(options, budgets={**(markers_budgets or {}), **required})
    result = judge(findings, held_to, target=target.id, device=target.traits.device)
    require_measured_budgets(result, required)
    return replace(result, model=_name(program)), finished


def bundled(
    result: Result, bundles: Bundles, program: Finished, target: Target, child: Child
) -> Result:
    """Hand `bundles` the files of a finished program that has passed."""
    from .isolation.global_state import global_state_restored

    with bugs_as_internal_errors(), global_state_restored(), muted():
        from .bundle.contents import with_bundle

        return with_bundle(result, bundles, program, target, child)


def _name(program: Any) -> str:
    return Path(program).name if isinstance(program, str | os.PathLike) else type(program).__name__


@dataclass(frozen=True, kw_only=True)
class RunningTest:
    """The test in which `assert_fully_delegated` is called. The plugin says which that is."""

    # The results that the reports list for it.
    results: list[Result] = field(default_factory=list)
    # The results of wider-scoped fixtures, if there is a baseline. Whether a test has any depends
    # on which tests ran before it, so they must not shift the numbers of its own.
    shared_results: list[Result] = field(default_factory=list)
    strict: bool = False
    against_baseline: Callable[[Result], Result] | None = None
    bundles: Bundles | None = None
    # The session's, since a new one can take seconds to start.
    child: Child | None = None
    # That of its case, if it is marked.
    target: Target | None = None
    options: Options = field(default_factory=Options)

    def note_read(self, program: object) -> None:
        if self.bundles:
            self.bundles.note_read(program)


# It is a stack since a test can run pytest itself, and global so that a test's threads see it.
_stack: list[RunningTest] = []


@contextmanager
def running(test: RunningTest) -> Iterator[None]:
    _stack.append(test)
    try:
        yield
    finally:
        _stack.pop()


def running_test() -> RunningTest:
    """Outside any test, this gives a stand-in whose results nobody reads."""
    return _stack[-1] if _stack else RunningTest()
