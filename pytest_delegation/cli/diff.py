"""`pytest-delegation diff`: what has changed between two baselines or JSON reports."""

from argparse import Namespace
from pathlib import Path

from ..api.keys import parse_keys
from ..api.plan import build_policy
from ..gate.difference import difference
from ..records.errors import DelegationSetupError
from ..report.difference import render_markdown, render_text
from ..report.files import refused_if_unwritable, require_apart, require_replaceable, write_report
from ..stored.runs import read_runs

_STANDARD_OUTPUT = Path("-")


def run_diff(options: Namespace) -> bool:
    """True if nothing got worse."""
    policy = build_policy(parse_keys({"max_regression": options.max_regression}))
    files = {} if options.markdown in (None, _STANDARD_OUTPUT) else {"markdown": options.markdown}
    require_apart(files, [options.old, options.new], "--")
    old, new = read_runs(options.old, options.new)
    if old.entries.keys().isdisjoint(new.entries):
        raise DelegationSetupError(
            f"{options.old} and {options.new} have no case in common, so nothing was compared. "
            "Run the same tests on the same targets, from the same root folder."
        )
    found = difference(old, new, policy.max_regression)
    if files:
        _write(options.markdown, render_markdown(found))
    render = render_markdown if options.markdown == _STANDARD_OUTPUT else render_text
    print(render(found), end="")
    has_regressed = bool(found.having("worse"))
    if not has_regressed and not found.complete:
        raise DelegationSetupError(f"{options.new} is partial. Let its run finish.")
    return not has_regressed


def _write(path: Path, text: str) -> None:
    require_replaceable("diff", path, "--markdown")
    with refused_if_unwritable(path, "--markdown"):
        write_report("diff", path, text)
