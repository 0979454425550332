"""Watch the fixtures of tests that have only the marker, since a fixture may run the real model."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from .options import CASE_PARAMETER

if TYPE_CHECKING:
    from .capture import FixtureWork


class FixtureWatch:
    def __init__(self) -> None:
        self._names: set[str] = set()
        # What each fixture has run, for as long as it is set up.
        self._work: dict[pytest.FixtureDef[Any], FixtureWork] = {}
        self._is_recording = False

    def work_for(self, item: pytest.Item) -> list[FixtureWork]:
        used = getattr(item, "fixturenames", ())
        return [work for work in self._work.values() if work.fixture in used]

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        # Fixtures are noted by name, since an unmarked test may be the first to set one up.
        for item in session.items:
            names = getattr(item, "fixturenames", ())
            is_a_case = hasattr(item, "callspec") and CASE_PARAMETER in item.callspec.params
            if is_a_case and "delegation" not in names:
                self._names.update(names)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any]
    ) -> Generator[None, object, object]:
        __tracebackhide__ = True
        if fixturedef.argname not in self._names or self._is_recording:
            return (yield)
        from .capture import FixtureWork

        work = self._work[fixturedef] = FixtureWork(fixturedef.argname)
        self._is_recording = True
        try:
            # Wider scopes hold the heavy work, such as training, which must not be slowed.
            with work.recording(closely=fixturedef.scope == "function"):
                return (yield)
        finally:
            self._is_recording = False

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        self._work.pop(fixturedef, None)
