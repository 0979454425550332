"""Write a test's bundles once the whole test has passed, and leave none if it ran and has not."""

from dataclasses import replace

import pytest

from ..api import RunningTest
from ..baseline.keys import key_of
from ..bundle.folders import Bundles
from ..errors import DelegationSetupError
from ..options import Options


def bundles_of(item: pytest.Item, options: Options) -> Bundles | None:
    # `--setup-only` and `--setup-plan` run no test.
    if options.bundle is None or item.config.getoption("setuponly", False):
        return None
    # Without a target, the key keeps the whole id, but for what differs between machines.
    return Bundles(options.bundle, key_of(item.nodeid, "", root=item.config.rootpath).test)


def finish_bundles(test: RunningTest, report: pytest.TestReport) -> None:
    """Call it with the report of each phase. A bundle that cannot be written fails the test."""
    if (bundles := test.bundles) is None:
        return
    bundles.has_passed &= report.passed
    # An expected failure counts as skipped too.
    is_skipped = report.skipped and not hasattr(report, "wasxfail")
    if (report.when == "setup" and report.failed) or (report.when == "call" and not is_skipped):
        bundles.has_run = True
    if report.when != "teardown":
        return
    results, count = [*test.results, *test.shared_results], len(test.results)
    try:
        results = bundles.finish(results)
    except DelegationSetupError as error:
        results = [replace(result, bundle=None) for result in results]
        report.outcome, report.longrepr = "failed", str(error)
    test.results[:], test.shared_results[:] = results[:count], results[count:]
