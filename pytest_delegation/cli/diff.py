"""`pytest-delegation diff`: what has changed between two baselines or JSON reports."""

from argparse import Namespace
from pathlib import Path

from ..core.errors import DelegationSetupError
from ..core.options import Options, checked_keys
from ..report.baseline.diff import difference, read_runs, render_markdown, render_text
from ..report.files import refused_if_unwritable, require_apart, require_replaceable, write_report

_STANDARD_OUTPUT = Path("-")


def run_diff(arguments: Namespace) -> bool:
    """True if nothing got worse."""
    limit = Options().updated(checked_keys({"max_regression": arguments.max_regression}))
    files = (
        {} if arguments.markdown in (None, _STANDARD_OUTPUT) else {"markdown": arguments.markdown}
    )
    require_apart(files, [arguments.old, arguments.new], "--")
    old, new = read_runs(arguments.old, arguments.new)
    if old.entries.keys().isdisjoint(new.entries):
        raise DelegationSetupError(
            f"{arguments.old} and {arguments.new} have no case in common, so nothing was compared. "
            "Run the same tests on the same targets, from the same root folder."
        )
    found = difference(old, new, limit.max_regression)
    if files:
        _write(arguments.markdown, render_markdown(found))
    render = render_markdown if arguments.markdown == _STANDARD_OUTPUT else render_text
    print(render(found), end="")
    has_regressed = bool(found.having("worse"))
    if not has_regressed and not found.complete:
        raise DelegationSetupError(f"{arguments.new} is partial. Let its run finish.")
    return not has_regressed


def _write(path: Path, text: str) -> None:
    require_replaceable("diff", path, "--markdown")
    with refused_if_unwritable(path, "--markdown"):
        write_report("diff", path, text)
