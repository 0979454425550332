"""One case through every stage, without the variants that explain a failure."""

import sys
from contextlib import closing
from pathlib import Path

from pytest_delegation.case import cases_of
from pytest_delegation.isolation.global_state import global_state_restored
from pytest_delegation.options import Options
from pytest_delegation.pipeline.files import NO_FILES
from pytest_delegation.pipeline.prepare import prepared
from pytest_delegation.run_case import run_and_record, run_case
from pytest_delegation.session import Session

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "example_models"))


def open_session(*, no_cache=True):
    return closing(Session(Options(no_cache=no_cache), ROOT, "benchmark", None))


def check_once(
    session, model, inputs, target="ethos-u55-128", layout="contiguous", files=NO_FILES, **arguments
):
    (case,) = cases_of(Options(target=(target,), layouts=(layout,)))
    with prepared([case], session, model, inputs, **arguments) as ready, global_state_restored():
        if ready.program:
            return run_and_record(ready, case, session)
        return run_case(ready, case, session, files, is_variant=True)
