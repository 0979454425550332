"""`pytest-delegation check`: print each case as it ends, and then the reports."""

from argparse import Namespace
from contextlib import closing

from ..api.versions import installed_versions
from ..records.errors import DelegationSetupError
from ..records.result import Result
from ..report import target_table, terminal
from ..report.files import (
    REPORT_FORMATS,
    begin_reports,
    describe_written,
    require_apart,
    require_reports_writable,
    require_writable_folder,
    withdraw_reports,
    write_reports,
)
from ..report.run import Entry, Run
from .cases import results_of
from .model_source import ModelSource


def run_check(options: Namespace) -> bool:
    """True if every case passed."""
    source = ModelSource.parse(options.model)
    files = {name: path for name in REPORT_FORMATS if (path := getattr(options, name))}
    withdraw_reports(files)
    inputs = [source.file, options.calibration, options.evaluation, options.config_ini]
    require_apart(files, inputs, "--")
    require_reports_writable(files, "--")
    require_writable_folder(options.artifacts, "--artifacts")
    require_writable_folder(options.cache_dir, "--cache-dir")
    begin_reports(files)
    entries: list[Entry] = []
    complete = False
    try:
        with closing(results_of(options, source)) as results:
            for result in results:
                entries.append(_entry(options.model, result))
                print(_case_line(entries[-1]), flush=True)
        complete = True
    except DelegationSetupError as error:
        unchecked = Result(target=None, layout=None, status="not_checked")
        entries.append(_entry(options.model, unchecked, str(error)))
        raise
    finally:
        run = Run(tuple(entries), complete=complete, versions=installed_versions())
        unwritten = write_reports(run, files)
    print("", *target_table.render(entries), "", *terminal.failures_and_verdict(run), sep="\n")
    for line in describe_written(files, unwritten):
        print(line)
    if unwritten:
        raise DelegationSetupError(f"--{next(iter(unwritten))}: the report could not be written.")
    return run.verdict == "passed"


def _entry(model: str, result: Result, message: str | None = None) -> Entry:
    """MODEL, as it was typed, stands where a test's id would."""
    case = "-".join(filter(None, (result.target, result.layout)))
    return Entry(
        **vars(result),
        nodeid=f"{model}[{case}]" if case else model,
        test=model,
        index=0,
        outcome="passed" if result.status == "delegated" else "failed",
        message=message,
    )


def _case_line(entry: Entry) -> str:
    status = f"{entry.status}{'*' * entry.reused}"
    return f"{status:<14}{entry.target}  {entry.layout or ''}".rstrip()
