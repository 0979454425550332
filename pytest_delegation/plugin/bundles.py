"""Write a test's bundles once the whole test has passed, and leave none if it has not."""

from pathlib import Path

import pytest

from ..api import RunningTest
from ..baseline.keys import key_of
from ..bundle.folders import Bundles, withdraw
from ..errors import DelegationSetupError
from ..options import Options


def bundles_of(item: pytest.Item, options: Options) -> Bundles | None:
    if options.bundle is None:
        return None
    # Without a target, the key keeps the whole id, but for what differs between machines.
    return Bundles(options.bundle, key_of(item.nodeid, "", root=item.config.rootpath).test)


def finish_bundles(test: RunningTest, report: pytest.TestReport) -> None:
    """Call it with the report of each phase. A bundle that cannot be written fails the test."""
    if test.bundles is None:
        return
    if not report.passed:
        test.bundles.note_failure()
    if report.when != "teardown":
        return
    try:
        for results in (test.results, test.shared_results):
            results[:] = [test.bundles.write(result) for result in results]
    except DelegationSetupError as error:
        report.outcome, report.longrepr = "failed", str(error)


def withdraw_uncollected(root: Path, nodeid: str) -> None:
    """The tests of a file that cannot be imported never start, and have failed all the same."""
    beginnings = (f"{nodeid}::", f"{nodeid}/")
    withdraw(root, lambda found: str(found["nodeid"]).startswith(beginnings))
