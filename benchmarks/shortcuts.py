"""What each patch that only saves time is worth, on a cold run of four models in nine layouts.

The machine's speed drifts by more than a shortcut gains. So every case is run with all shortcuts
and without each one, back to back in one process, and each variant has a cache of its own.

That cannot show what `fewer_collections` saves, as one variant would collect the garbage of
another. It gets a whole run without it and one with it, in which the collector itself is timed.
"""

import gc
import os
import random
import sys
import time
from collections import Counter
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path
from unittest.mock import patch

sys.path.append(str(Path(__file__).resolve().parents[1] / "example_models"))
os.environ.setdefault("WORKLOAD", "all")

from pytest_delegation.api.cases import run_case
from pytest_delegation.api.keys import parse_keys
from pytest_delegation.api.plan import build_plan
from pytest_delegation.api.prepare import prepared
from pytest_delegation.api.request import Request
from pytest_delegation.engine import pipeline, shortcuts
from pytest_delegation.engine.resources import Resources
from pytest_delegation.records.settings import Inquiry, Settings
from workload import LAYOUTS, MODELS, TARGET, build

SHORTCUTS = [
    "with_room_on_the_stack",
    "guards_not_optimized",
    "forward_compiled_on_use",
    "range_searches_kept",
]
PLAN = build_plan(parse_keys({"target": TARGET, "layouts": list(LAYOUTS)}))


def without(name):
    if name is None:
        return nullcontext()
    if name == "with_room_on_the_stack":
        return patch.object(pipeline, name, lambda function: function())
    return patch.object(shortcuts, name, lambda *arguments: nullcontext())


def cpu_seconds(make_model, case, resources):
    gc.collect()
    with prepared(Request(*build(make_model)), [case], resources) as model:
        start = time.process_time()
        run_case(model, case, PLAN.policy, resources, Inquiry())
        return time.process_time() - start


def new_resources():
    return closing(Resources(Settings(), Path.cwd(), "benchmark", None))


def share_outside_collector(left_out):
    times = []

    def note_time(phase, details):
        times.append(time.process_time())

    gc.collect()
    gc.callbacks.append(note_time)
    start = time.process_time()
    with new_resources() as resources, without(left_out):
        for make_model in MODELS:
            for case in PLAN.cases:
                with prepared(Request(*build(make_model)), [case], resources) as model:
                    run_case(model, case, PLAN.policy, resources, Inquiry())
    gc.callbacks.remove(note_time)
    collecting = sum(times[1::2]) - sum(times[::2])
    return 1 - collecting / (time.process_time() - start)


seconds = Counter()
shuffler = random.Random(0)
with new_resources() as resources:
    # The first lowering pays for the imports.
    cpu_seconds(MODELS[0], PLAN.cases[0], resources)
saved = 1 - share_outside_collector("fewer_collections") / share_outside_collector(None)
print(f"fewer_collections saves {saved:.1%}", flush=True)
with ExitStack() as stack:
    variants = {name: stack.enter_context(new_resources()) for name in (None, *SHORTCUTS)}
    for make_model in MODELS:
        for case in PLAN.cases:
            for name in shuffler.sample(list(variants), len(variants)):
                with without(name):
                    seconds[name] += cpu_seconds(make_model, case, variants[name])
        print(f"Done: {make_model.__name__}", flush=True)
print(f"With all shortcuts: {seconds[None]:.0f} s of CPU time. Each one saves:")
for name in SHORTCUTS:
    print(f"{name:<32}{1 - seconds[None] / seconds[name]:6.1%}")
