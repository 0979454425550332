"""The name under which a check is found again, in a baseline or in another run's report."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ..options import LAYOUT_NAMES

# In place of a layout, for a finished program outside a marked test.
NO_LAYOUT = "none"
LAYOUT_KEYS = (*LAYOUT_NAMES, NO_LAYOUT)
# What pytest-xdist adds to an id under `--dist loadgroup`.
_XDIST_GROUP = re.compile(r"(::.*)@[^\]]*$")
_LATER_CHECK = re.compile(r" \(check \d+\)$")


class CaseKey(NamedTuple):
    # The test's id without target and layout, and with the number of a later check.
    test: str
    target: str
    layout: str

    @property
    def first_check(self) -> "CaseKey":
        return self._replace(test=_LATER_CHECK.sub("", self.test))

    @property
    def order(self) -> tuple[str, str, int]:
        return self.test, self.target, LAYOUT_KEYS.index(self.layout)


def key_of(nodeid: str, target: str, index: int = 0, root: Path | None = None) -> CaseKey:
    """`root` is pytest's root folder. It is cut from the paths that a test has as parameters."""
    test, layout = _XDIST_GROUP.sub(r"\1", nodeid), NO_LAYOUT
    if root:
        test = test.replace(f"{root}/", "")
    if case := re.search(rf"([\[-]){re.escape(target)}(?:-({'|'.join(LAYOUT_NAMES)}))?\]$", test):
        # The test may have parameters of its own before the case.
        test = test[: case.start()] + ("]" if case[1] == "-" else "")
        layout = case[2] or NO_LAYOUT
    return CaseKey(f"{test} (check {index + 1})" if index else test, target, layout)


def describe_keys(keys: Iterable[CaseKey]) -> list[str]:
    """One line per test and target, with the layouts."""
    layouts: dict[str, list[str]] = {}
    for key in keys:
        name = f"{key.test} on {key.target}" if key.target else key.test
        layouts.setdefault(name, []).extend([key.layout] if key.layout != NO_LAYOUT else [])
    return [f"{name}: {', '.join(names)}" if names else name for name, names in layouts.items()]
