"""`pytest-delegation mend`: write an export script, and report its check as `check` would."""

from argparse import Namespace
from contextlib import closing
from dataclasses import replace

from ..backends import resolve_targets
from ..backends.target import HasCosts
from ..build.case import cases_of
from ..build.session import Session
from ..core import progress
from ..core.errors import DelegationSetupError
from ..core.figures import FIGURES
from ..core.options import MEND, MINIMIZED, Options, read_flags
from ..core.result import Result
from ..core.wording import Paragraph
from ..report import terminal
from ..report.files import require_writable_folder
from ..report.paragraphs.costs import cost_by_group, trade_off_table
from ..report.script_file import require_replaceable
from .arguments import ModelSource
from .check import Results, Watcher, bundles_of, folder_of, loaded_arguments, run_check


def run_mend(arguments: Namespace) -> bool:
    """True if the model passes with the script."""
    return run_check(arguments, _mended)


def _mended(
    arguments: Namespace, source: ModelSource, options: Options, watcher: Watcher
) -> Results:
    options = options.updated(read_flags(vars(arguments), MEND))
    _require_usable(arguments, source, options)
    case = replace(cases_of(options)[0], check_name=arguments.model)

    # The next modules import torch, so they wait until the errors above have had their turn.
    from ..build.arguments import prepared
    from ..mend import mend

    model, inputs, keywords = loaded_arguments(arguments, source)
    with (
        closing(Session.standalone(options, watcher.listener)) as session,
        prepared([case], session, model, inputs, **keywords) as ready,
        progress.watched(f"{ready.name}  {case.target.id}", watcher.listener),
    ):
        bundles = bundles_of(arguments, source, options)
        result, last_search = mend(ready, case, session, arguments.out, folder_of, bundles)
    if any(fix.strategy == "cost" for fix in last_search.fixes):
        _print_costs(result, last_search, options)
    elif not result.passed and result.faults == last_search.faults:
        result = replace(result, fixes=tuple(fix for fix in last_search.fixes if not fix.helps))
    yield result


def _print_costs(result: Result, search: Result, options: Options) -> None:
    paragraphs: list[Paragraph] = [["Tried, the best first:", trade_off_table(search)]]
    if options.minimize and result.passed:
        figure = FIGURES[MINIMIZED[options.minimize]].made_of[0]
        paragraphs.append(["Where the cost is now:", *cost_by_group(result, figure)])
    print(*terminal.paragraphs(each for each in paragraphs if each[1:]), "", sep="\n")


def _require_usable(arguments: Namespace, source: ModelSource, options: Options) -> None:
    targets, out = resolve_targets(options.target), arguments.out
    reports = {path.resolve() for path in options.report_files.values()}
    lacks_cycles = options.minimize == "cycles" and not isinstance(targets[0], HasCosts)
    for is_so, problem in (
        (source.kind == ".pte", "A .pte is lowered already. Give mend its model."),
        (len(targets) > 1, "A script is for one target. Run mend once for each."),
        (out.suffix != ".py", f"--out needs the name of a Python file, as in ship.py, not {out}."),
        (out.resolve() in reports, f"--out and a report are both {out}. Give each its own file."),
        (not options.fixes, "mend tries fixes, so it cannot do without them. Drop --fixes off."),
        (options.shrink, "mend shrinks a model where it has to. For --shrink, use check."),
        (lacks_cycles, f"--minimize cycles needs estimates, which {targets[0].id} does not give."),
    ):
        if is_so:
            raise DelegationSetupError(problem)
    require_replaceable(out)
    require_writable_folder(out.parent, "--out")
