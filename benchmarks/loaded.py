"""What `load` makes of DS-CNN: how fast it runs, and what happens when its file is damaged."""

import argparse
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

from one_case import open_session

# isort: split
from pytest_delegation import DelegationSetupError, load
from pytest_delegation.build.arguments import prepared
from pytest_delegation.build.case import cases_of
from pytest_delegation.core.errors import InternalError
from pytest_delegation.core.options import Options
from pytest_delegation.run import run_case
from scale import scaled
from shipped import ModelInputs, ModelUnderTest

LAYOUTS = {"ethos-u55-128": "contiguous", "cortex-m55": "channels_last", "xnnpack": "contiguous"}


def exported(session, target, folder):
    (case,) = cases_of(Options(target=(target,), layouts=(LAYOUTS[target],), fixes=False))
    with prepared([case], session, ModelUnderTest, ModelInputs) as ready:
        run_case(ready, case, session, folder)
    return folder / "model.pte"


def seconds_per_call(function):
    calls = scaled(200, 1)
    function(*ModelInputs)
    start = time.perf_counter()
    with torch.no_grad():
        for _ in range(calls):
            function(*ModelInputs)
    return (time.perf_counter() - start) / calls


def damage(file, trials):
    """Flip bits near the start of the file, where its structure is. The process has to survive."""
    sound, draw, outcomes = file.read_bytes(), random.Random(0), Counter()
    for _ in range(trials):
        data = bytearray(sound)
        for _ in range(2):
            data[int(len(data) * draw.random() ** 4)] ^= 1 << draw.randrange(8)
        file.write_bytes(data)
        try:
            load(file)(*ModelInputs)
            outcomes["ran"] += 1
        except InternalError as error:
            outcomes["a bug of ours"] += 1
            print(error)
        except DelegationSetupError:
            outcomes["a clear error"] += 1
    return dict(outcomes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=300)
    trials = parser.parse_args().trials
    with open_session() as session, tempfile.TemporaryDirectory() as folder:
        for target in scaled(LAYOUTS, ["ethos-u55-128"]):
            file = exported(session, target, Path(folder))
            own, plain = seconds_per_call(load(file)), seconds_per_call(ModelUnderTest)
            print(f"{target}: 1,000 calls in {1000 * own:.1f} s, {own / plain:.1f} times PyTorch's")
            # The host's runtime needs a new process for each file, which takes seconds.
            print(damage(file, trials // 10 if target == "xnnpack" else trials), flush=True)
