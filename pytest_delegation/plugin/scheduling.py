"""xdist's default scheduling, but layouts that share a graph go to one worker.

On two workers, one of them would only wait for the other's lowering.
"""

from typing import Any

from xdist.scheduler import LoadScheduling

from .payload import AnnouncedCases

# Every other layout is a contiguous tensor or a slice of one, which quantizing makes alike. So is
# `given`, as a rule. Where this guesses wrong, the workers still share the cache.
_OTHER_GRAPHS = {
    "permute": "channels_last",
    "channels_last": "channels_last",
    "transpose": "transpose",
}


class LayoutsTogether(LoadScheduling):  # type: ignore[misc]
    def __init__(self, config: Any, log: Any, cases: AnnouncedCases) -> None:
        super().__init__(config, log)
        self._cases = cases
        # For each marked test, by its position in the collection: all that share its graph.
        self._groups: dict[int, list[int]] | None = None

    def _send_tests(self, node: Any, num: int) -> None:
        """Send about `num` of the pending tests, and never a part of a group."""
        if self._groups is None:
            self._groups = self._find_groups()
        sent: list[int] = []
        while self.pending and len(sent) < num:
            first = self.pending[0]
            group = [each for each in self._groups.get(first, ()) if each in self.pending]
            for each in group or [first]:
                self.pending.remove(each)
                sent.append(each)
            # A group takes seconds, so more of them would only leave other workers idle at the end.
            # But a worker starts a test only once it knows the next.
            if group and len(self.node2pending[node]) + len(sent) >= 2:
                break
        # xdist sends from the front.
        self.pending[:0] = sent
        super()._send_tests(node, len(sent))

    def _find_groups(self) -> dict[int, list[int]]:
        by_graph: dict[object, list[int]] = {}
        for position, nodeid in enumerate(self.collection):
            if (case := self._cases.payload_for(nodeid)) and case.layout:
                # What is left of the id has the test's own parameters, and the target.
                test = nodeid.rpartition(f"-{case.layout}]")[0] or nodeid
                by_graph.setdefault((test, _OTHER_GRAPHS.get(case.layout)), []).append(position)
        return {position: group for group in by_graph.values() for position in group}
