"""Why a partitioner left a node on the CPU. Upstream only logs it, and in pieces."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest.mock import patch

from torch.fx import Node

_META_KEY = "pytest_delegation_rejection"


def rejection_of(node: Node) -> str:
    """The reason on one line, or "" if none was noted."""
    return " ".join(node.meta.get(_META_KEY, "").split())


@contextmanager
def rejections_noted() -> Iterator[None]:
    """Keep a partitioner's first reason against a node for `rejection_of`."""
    from executorch.exir.backend.utils import WhyNoPartition, WhyNoPartitionReporter

    def noting(report: Callable[..., None]) -> Callable[..., None]:
        def note(reporter: object, node: Node, reason: str) -> None:
            node.meta.setdefault(_META_KEY, str(reason))
            report(reporter, node, reason)

        return note

    reporter = WhyNoPartitionReporter
    with (
        patch.object(reporter, "report_reject", noting(reporter.report_reject)),
        patch.object(WhyNoPartition, "__call__", noting(WhyNoPartition.__call__)),
    ):
        yield
