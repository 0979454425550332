"""`check`, `assert_fully_delegated` and `load`. Importing them loads neither torch nor pytest."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .backends import resolve_target
from .backends.target import Target
from .build.case import Case, cases_of
from .build.session import Session
from .checks.verdict import USE_LOWER
from .core.errors import (
    DelegationSetupError,
    SearchStopped,
    require_known,
    unchecked_result,
    with_arguments_checked,
)
from .core.options import (
    FUNCTION,
    MARKER,
    PROGRAM_BUDGETS,
    Options,
    checked_keys,
    options_in,
)
from .core.result import Result
from .report.bundle.folders import Bundles
from .report.failure import describe_failure, require_passed
from .report.progress import Display, LoggingScreen
from .upstream.blame import bugs_as_internal_errors

if TYPE_CHECKING:
    from torch import nn
    from torch.export import ExportedProgram

    from .backends import Backend, EthosU
    from .checks.loaded_program import LoadedProgram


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
    device: Callable[[Path, list[bytes]], Sequence[bytes]] | None = None,
    **options: Any,
) -> list[Result]:
    """Quantize, export, lower and run the model, and return a `Result` per target and layout.

    `options` are the keys of the marker, of which `target` is required, and `fixes`, `shrink`,
    `timeout`, `fvp` and `fvp_runner`. With `program`, that finished program is judged in the place
    of one that the check would lower, and is held against the model. `state={input: output}`
    names the outputs that are fed back, and `methods={name: inputs}` takes the place of `inputs`.
    `device(program, inputs)` runs the `.pte` on your own board.

    A model that fails raises nothing, so look at each result's `status`: "delegated" is a pass.
    Its `fixes` are those that were tried, and with `shrink` its `shrunk` names the ops at fault.
    Misuse and missing tools raise `DelegationSetupError`.
    """
    return check_in_session(
        None,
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
        device=device,
        **options,
    )


def check_in_session(
    session: Session | None, model: Any, inputs: Any, folder: Path | None = None, /, **keywords: Any
) -> list[Result]:
    """`check`, with the cache and the child process of a session, and artifacts in `folder`."""
    from .run import run_cases

    names = [name for name in inspect.signature(check).parameters if name != "options"]
    for key in keywords:
        require_known("argument", key, [*options_in(MARKER) | options_in(FUNCTION), *names])
    arguments = {name: keywords.pop(name) for name in names if name in keywords}
    keys = checked_keys(keywords)
    if "target" not in keys:
        raise DelegationSetupError('check needs a target: write target="ethos-u55-128".')
    if not keys.get("enabled", True):
        raise DelegationSetupError("With enabled=False nothing would be checked. Drop it.")
    if keys.get("max_regression") is not None:
        raise DelegationSetupError(
            "max_regression needs a baseline, which only a pytest run has. Drop it."
        )
    running_test().note_read(program := arguments.get("program"))
    # A finished program has no layout, so one case for each target is enough.
    options = Options(layouts=() if program is None else ("given",)).updated(keys)
    cases = cases_of(options)
    with _own_or_new(session, options) as opened:
        cases = [replace(case, reader="program") for case in cases]
        try:
            return list(run_cases(cases, opened, model, inputs, lambda case: folder, **arguments))
        except SearchStopped as stopped:
            stopped.cause.add_note(describe_failure(stopped.result))
            raise stopped.cause from None


@contextmanager
def _own_or_new(session: Session | None, options: Options) -> Iterator[Session]:
    """A new session's child process and temporary files end with it."""
    if session:
        yield session
        return
    with closing(Display(LoggingScreen())) as display:
        # Inside a test, pytest would capture the log.
        listener = of_the_run.listener if (of_the_run := running_test().session) else display
        with closing(Session.standalone(options, listener)) as new:
            yield new


@with_arguments_checked
def assert_fully_delegated(
    program: Any,
    *,
    target: str | EthosU | Backend | None = None,
    allow: Mapping[str, int] | None = None,
    quantized_io: bool = False,
    numerics: str | None = None,
    ignore_warnings: Sequence[str] | None = None,
    **budgets: int | None,
) -> Result:
    """Judge every method of a program manager, an `ExportSession`, or a `.pte` or `.bpte` file.

    `budgets` are `max_ram`, `max_pte`, `max_sram`, `max_flash` and `max_delegates`. In a marked
    test, the marker gives the defaults of these, `target`, `allow`, `numerics` and
    `ignore_warnings`.

    Raises `DelegationError` if an op that `allow` does not cover is outside the target's delegates,
    if a delegate was compiled for another board, or if a budget is exceeded. Unless `numerics` is
    "off", the program is also run on seeded inputs, and a `.bpte` on its own test vectors.
    """
    __tracebackhide__ = True
    from .build.finished import name_of
    from .run import run_program

    test, board = running_test(), None
    test.note_read(program)
    try:
        board = _target(target, test)
        own = _program_options(allow, quantized_io, budgets)
        marked = test.options if test.target and test.target.id == board.id else Options()
        options = replace(own, allow=marked.allow) if allow is None else own
        if numerics is None:
            numerics = _inherited_numerics(test.options.numerics, board)
        accepted = test.options.ignore_warnings if ignore_warnings is None else ignore_warnings
        options = options.updated(checked_keys({"numerics": numerics, "ignore_warnings": accepted}))
        case = Case(target=board, layout="given", options=options)
        with _own_or_new(test.session, Options()) as session:
            result = run_program(
                program,
                case,
                session,
                quantized_io=quantized_io,
                optional_budgets=marked.budgets,
                against_baseline=test.against_baseline,
                bundles=test.bundles,
            )
    except DelegationSetupError as error:
        name = board.id if board else None
        test.results.append(
            unchecked_result(error, target=name, layout=None, model=name_of(program))
        )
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
    from .upstream.global_state import global_state_restored
    from .upstream.output import muted

    running_test().note_read(program)
    with bugs_as_internal_errors(), global_state_restored(), muted():
        # The import is here, because importing ExecuTorch prints and changes global state.
        from .checks.loaded_program import LoadedProgram

        return LoadedProgram(program)


def _inherited_numerics(of_test: str, target: Target) -> str:
    """The FVP takes minutes, so it runs a program without its model only if the call asks."""
    is_inherited = of_test == "off" or (of_test == "qemu" and of_test in target.firmware_runners)
    return of_test if is_inherited else "host"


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
        others = ("target", "allow", "quantized_io", "numerics", "ignore_warnings")
        require_known("argument", name, (*others, *PROGRAM_BUDGETS))
    if quantized_io not in (True, False, None):
        raise DelegationSetupError(f"quantized_io must be True or False, not {quantized_io!r}.")
    return Options().updated(checked_keys({"allow": allow, **budgets}))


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
    # The run's session, since a new child process can take seconds to start.
    session: Session | None = None
    # The target of the test's case, if the test is marked.
    target: Target | None = None
    options: Options = field(default_factory=Options)

    def note_read(self, program: object) -> None:
        if self.bundles:
            self.bundles.note_read(program)


# A test can run pytest itself, hence a stack. The stack is global for the test's threads.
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
