"""`pytest-delegation check`: run the cases, and print and write the reports."""

from __future__ import annotations

import fnmatch
import inspect
import sys
from argparse import Namespace
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..backends import TARGET_NAMES, EthosU, installed_versions, resolve_targets
from ..build.case import Case, cases_of
from ..build.session import Session
from ..core.errors import DelegationSetupError, SearchStopped
from ..core.faults import Status
from ..core.options import COMMAND, PROGRAM_BUDGETS, REPORT_FORMATS, Options, read_flags
from ..core.progress import Listener, ignore
from ..core.result import Result
from ..core.warning_codes import WarningCode
from ..report import terminal
from ..report.bundle.folders import Bundles
from ..report.figures import target_table
from ..report.files import (
    begin_reports,
    describe_written,
    require_apart,
    require_reports_writable,
    require_writable_folder,
    withdraw_reports,
    write_partial_reports,
    write_reports,
)
from ..report.paragraphs.script import export_script
from ..report.progress import Display, StreamScreen
from ..report.run import Entry, Report
from .arguments import ModelSource, per_method, read_state, require_readable

_BOARD_OPTIONS = tuple(each.name for each in fields(EthosU) if each.kw_only)
_PTE_OPTIONS = ("command", "model", "target", "allow", "quantized_io", *PROGRAM_BUDGETS)
_PTE_OPTIONS += ("ignore_warnings", "verbose")
_PTE_OPTIONS += ("numerics", "timeout", "progress", "bundle", *_BOARD_OPTIONS, *REPORT_FORMATS)
_DATA = ("calibration", "evaluation")
_PTE_WARNING = WarningCode.NUMBERS_NOT_COMPARED.saying(
    "Its numbers were not compared with a model's. For that, give the model as MODEL and this "
    "file as --program."
)


class Watcher(NamedTuple):
    listener: Listener
    # Gets a failure before its search begins.
    keep: Callable[[Result], None]


Results = Generator[Result, None, None]
# Runs the cases of a command.
Cases = Callable[[Namespace, ModelSource, Options, Watcher], Results]


def run_check(arguments: Namespace, results_of: Cases | None = None) -> bool:
    """True if every case passed."""
    source = ModelSource.parse(arguments.model)
    files = {name: Path(path) for name in REPORT_FORMATS if (path := getattr(arguments, name))}
    withdraw_reports(files)
    options = Options().updated(read_flags(vars(arguments), COMMAND))
    if not options.target:
        raise DelegationSetupError(
            f"{arguments.command} needs a target: add --target ethos-u55-128."
        )
    data = (text for role in _DATA for text in getattr(arguments, role) or ())
    inputs = [source.file, arguments.config_ini, arguments.program]
    inputs += [Path(text.partition("=")[2] if arguments.methods else text) for text in data]
    require_apart(files, inputs, "--")
    require_reports_writable(files, "--")
    require_writable_folder(options.artifacts, "--artifacts")
    require_writable_folder(options.bundle, "--bundle")
    require_writable_folder(options.cache_dir, "--cache-dir")
    begin_reports(files)
    entries: list[Entry] = []
    complete = False
    display = Display(StreamScreen(sys.stderr))

    def so_far(*failures: Result) -> Report:
        pending = (_entry(arguments.model, each) for each in failures)
        return Report((*entries, *pending), complete=complete, versions=installed_versions())

    watcher = Watcher(
        display if options.progress else ignore,
        lambda failure: write_partial_reports(so_far(failure), files),
    )
    try:
        options = replace(options, target=_targets(arguments, options))
        source.require_usable()
        results_of = results_of or (_of_pte if source.kind == ".pte" else _of_model)
        with closing(results_of(arguments, source, options, watcher)) as results:
            for result in results:
                entries.append(_entry(arguments.model, result))
                if arguments.verbose:
                    print(_case_line(entries[-1]), flush=True)
        complete = True
    except SearchStopped as stopped:
        entries.append(_entry(arguments.model, stopped.result))
        _print_summary(so_far(), options, arguments)
        raise stopped.cause from None
    except KeyboardInterrupt:
        if entries:
            _print_summary(so_far(), options, arguments)
        raise
    except DelegationSetupError as error:
        unchecked = Result(target=None, layout=None, status=Status.NOT_CHECKED)
        entries.append(_entry(arguments.model, unchecked, str(error)))
        raise
    finally:
        display.close()
        unwritten = write_reports(run := so_far(), files)
    _print_summary(run, options, arguments)
    # Without a folder for the cache, no rerun is quick.
    slow = terminal.not_cached(run) if options.cache_dir else ()
    for line in (*slow, *describe_written(files, unwritten)):
        print(line)
    for entry in entries:
        if entry.script and entry.passed:
            print(*terminal.paragraphs([export_script(entry)]), sep="\n")
        if options.bundle and entry.bundle:
            print(f"bundle: {options.bundle / entry.bundle}")
    if unwritten:
        raise DelegationSetupError(f"--{next(iter(unwritten))}: the report could not be written.")
    return run.verdict == "passed"


def _print_summary(run: Report, options: Options, arguments: Namespace) -> None:
    ranked = sorted((each.size, each.id) for each in resolve_targets(options.target) if each.size)
    # A run that has stopped early cannot tell which NPU is the smallest that passes.
    table = target_table(run.entries, [target for _, target in ranked if run.complete])
    rest = terminal.failures_and_verdict(run, verbose=bool(arguments.verbose))
    if arguments.verbose:
        # Each case has had a line of its own above.
        print()
    print(*table, "", *rest, sep="\n")


def _check_methods_option(arguments: Namespace, model: Any, inputs: Any) -> None:
    names = list(inputs) if isinstance(inputs, Mapping) else []
    if arguments.methods and not names:
        raise DelegationSetupError(
            f"With --methods, the inputs of {arguments.model} must be a dict by the methods' "
            'names, as in return model, {"encode": x, "reset": ()}.'
        )
    are_methods = names and all(inspect.ismethod(getattr(model, str(n), None)) for n in names)
    if are_methods and not arguments.methods:
        # This is no error, since `forward` may really take a dict with these keys.
        print(
            f"The dict from {arguments.model} is taken as the input of forward. "
            "To check the methods that its keys name, add --methods.",
            file=sys.stderr,
        )


def bundles_of(arguments: Namespace, source: ModelSource, options: Options) -> Bundles | None:
    """The bundles of one case."""
    if options.bundle is None:
        return None
    bundles = Bundles(options.bundle, Path(arguments.model).name, source.file)
    for file in (source.file, arguments.program):
        bundles.note_read(file)
    return bundles


def _entry(model: str, result: Result, message: str | None = None) -> Entry:
    """MODEL, as it was typed, stands where a test's id would."""
    case = "-".join(filter(None, (result.target, result.layout)))
    return Entry(
        **vars(result),
        nodeid=f"{model}[{case}]" if case else model,
        test=model,
        index=0,
        outcome="passed" if result.passed else "failed",
        message=message,
    )


def _case_line(entry: Entry) -> str:
    return f"{entry.starred(entry.status):<14}{entry.target}  {entry.layout or ''}".rstrip()


def _of_pte(
    arguments: Namespace, source: ModelSource, options: Options, watcher: Watcher
) -> Results:
    for name, value in vars(arguments).items():
        if value is not None and name not in _PTE_OPTIONS:
            raise DelegationSetupError(
                f"--{name.replace('_', '-')} does not apply to a .pte, which is lowered already. "
                "Drop it, or check the model as a .pt2 or a file.py:function."
            )
    from ..run import run_program

    with closing(Session.standalone(options, watcher.listener)) as session:
        for target in resolve_targets(options.target):
            bundles = bundles_of(arguments, source, options)
            result = run_program(
                source.file,
                Case(target=target, layout="given", options=options),
                session,
                quantized_io=bool(arguments.quantized_io),
                warnings=[_PTE_WARNING],
                bundles=bundles,
            )
            yield bundles.finish_case(result) if bundles else result


def _of_model(
    arguments: Namespace, source: ModelSource, options: Options, watcher: Watcher
) -> Results:
    if arguments.program:
        require_readable(arguments.program)
        # A finished program has no layout, so one case for each target is enough.
        options = replace(options, layouts=options.layouts or ("given",))
    cases = [replace(case, check_name=arguments.model) for case in cases_of(options)]

    # The next module imports torch, so it waits until the errors above have had their turn.
    from ..run import run_cases

    model, inputs, keywords = loaded_arguments(arguments, source)
    with closing(Session.standalone(options, watcher.listener)) as session:
        bundles = partial(bundles_of, arguments, source, options)
        yield from run_cases(
            cases, session, model, inputs, folder_of, bundles, watcher.keep, **keywords
        )


def folder_of(case: Case) -> Path | None:
    from ..report.artifacts import folder_name

    root = case.options.artifacts
    return root / folder_name(f"{case.check_name}[{case.id}]", 0) if root else None


def loaded_arguments(arguments: Namespace, source: ModelSource) -> tuple[Any, Any, dict[str, Any]]:
    """The model, its inputs, and the other arguments of `check`."""
    from .loading import load_data, load_model

    data = {
        role: per_method(
            role, getattr(arguments, role), arguments.methods, lambda f: load_data(Path(f))
        )
        for role in _DATA
    }
    state = per_method("state", arguments.state, arguments.methods, read_state)
    model, inputs = load_model(source)
    _check_methods_option(arguments, model, inputs)
    keywords = {
        "quantize": not arguments.no_quantize,
        "quantized_io": bool(arguments.quantized_io),
        "strict": not arguments.no_strict,
        "program": arguments.program,
        "state": state,
        "methods": inputs if arguments.methods else None,
    }
    return model, None if arguments.methods else inputs, keywords | data


def _targets(arguments: Namespace, options: Options) -> tuple[object, ...]:
    """The targets as the marker takes them: with the board's settings, and loaded from files."""
    targets = options.target
    if board := _given(arguments, _BOARD_OPTIONS):
        # A pattern may stand for Ethos-Us and for other targets.
        names = [name for each in targets for name in fnmatch.filter(TARGET_NAMES, each) or [each]]
        targets = tuple(EthosU(n, **board) if n.startswith("ethos-u") else n for n in names)
        if list(targets) == names:
            flag = next(iter(board)).replace("_", "-")
            raise DelegationSetupError(f"--{flag} needs an Ethos-U among the targets.")
    return tuple(map(_loaded, targets))


def _given(arguments: Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: v for name, v in vars(arguments).items() if name in names and v is not None}


def _loaded(target: object) -> object:
    if not isinstance(target, str) or ".py:" not in target:
        return target
    from .loading import load_target

    file, _, name = target.rpartition(":")
    return load_target(Path(file), name)
