"""One case through every stage, without the variants that explain a failure."""

import sys
from contextlib import closing
from pathlib import Path

from pytest_delegation.build.arguments import prepared
from pytest_delegation.build.case import cases_of
from pytest_delegation.build.files import NO_FILES
from pytest_delegation.build.session import Session
from pytest_delegation.core.options import Options
from pytest_delegation.run import Trials
from pytest_delegation.upstream.global_state import global_state_restored

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "example_models"))


def open_session(*, no_cache=True):
    return closing(Session(Options(no_cache=no_cache), ROOT, "benchmark", None))


def check_once(
    session, model, inputs, target="ethos-u55-128", layout="contiguous", files=NO_FILES, **arguments
):
    numerics = arguments.pop("numerics", "host")
    (case,) = cases_of(Options(target=(target,), layouts=(layout,), numerics=numerics))
    with prepared([case], session, model, inputs, **arguments) as ready, global_state_restored():
        return Trials(session)(ready, case, files)
