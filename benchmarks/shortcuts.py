"""What each shortcut and each lookup in the cache is worth, on four models in nine layouts.

The machine's speed drifts by more than one of them gains. So every case is run with all of them and
without each one, back to back in one process, and each variant has a cache of its own. The lookups
are timed three times: on an empty cache, with nothing changed, and after the model's source has
moved, which only the later keys survive.

That cannot show what `fewer_collections` saves, as one variant would collect the garbage of
another, and `operators_listed_once` saves no more than its noise. Each of these two gets a whole
run without it and one with it, in which the work that it avoids is timed itself.
"""

import argparse
import gc
import random
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

import torch

from one_case import check_once, open_session  # isort: split

from pytest_delegation import run
from pytest_delegation.build import producers, quantize
from pytest_delegation.build.cache import dependencies
from pytest_delegation.build.case_cache import CaseCache
from pytest_delegation.core.errors import Uncacheable
from pytest_delegation.upstream import shortcuts
from workload import LAYOUTS, MODELS, build

PATCHES = [
    "guards_not_optimized",
    "forward_compiled_on_use",
    "with_room_on_the_stack",
]
# By a lookup's name, the method that makes its key.
LOOKUPS = {
    "the lookup before export": "_key_before_export",
    "the lookup after export": "_key_after_export",
    "the lookup without gaps": "_key_without_gaps",
    "the lookup after quantizing": "_describe_quantized",
}


def without(name):
    patches = ExitStack()
    if name in LOOKUPS:
        patches.enter_context(
            patch.object(CaseCache, LOOKUPS[name], lambda *arguments: Uncacheable("Left out"))
        )
    elif name == "with_room_on_the_stack":
        function = run._findings
        patches.callback(setattr, function, "__code__", function.__code__)
        function.__code__ = function.__code__.replace(co_stacksize=100)
    elif name:
        for module in (shortcuts, quantize, producers, run):
            patches.enter_context(patch.object(module, name, nullcontext, create=True))
    return patches


def source_moved():
    source_of = dependencies._source_of
    return patch.object(
        dependencies, "_source_of", lambda *arguments: ["moved", source_of(*arguments)]
    )


def cpu_seconds(make_model, layout, session):
    model, inputs = build(make_model)
    gc.collect()
    start = time.process_time()
    check_once(session, model, inputs, layout=layout)
    return time.process_time() - start


def print_savings(names, runs):
    shuffler = random.Random(0)
    with ExitStack() as stack:
        sessions = {
            name: stack.enter_context(open_session(no_cache=False)) for name in (None, *names)
        }
        for title, state in runs.items():
            seconds = Counter()
            for make_model in MODELS:
                for layout in LAYOUTS:
                    for name in shuffler.sample(list(sessions), len(sessions)):
                        with without(name), state():
                            seconds[name] += cpu_seconds(make_model, layout, sessions[name])
            print(f"{title}: {seconds[None]:.1f} s of CPU time. Each one saves:")
            for name in names:
                print(f"    {name:<32}{1 - seconds[None] / seconds[name]:6.1%}", flush=True)


@contextmanager
def collections_noted(note_time):
    gc.collect()
    gc.callbacks.append(note_time)
    yield
    gc.callbacks.remove(note_time)


def listings_noted(note_time):
    load_operators = torch._export.utils._materialize_cpp_cia_ops

    def timed():
        note_time()
        load_operators()
        note_time()

    return patch.object(torch._export.utils, "_materialize_cpp_cia_ops", timed)


TIMED_DIRECTLY = {"fewer_collections": collections_noted, "operators_listed_once": listings_noted}


def share_outside(noted, left_out):
    """The share of a cold run that is not spent in the work whose starts and ends are `noted`."""
    times = []
    with (
        open_session(no_cache=False) as session,
        without(left_out),
        noted(lambda *details: times.append(time.process_time())),
    ):
        start = time.process_time()
        for make_model in MODELS:
            for layout in LAYOUTS:
                check_once(session, *build(make_model), layout=layout)
    inside = sum(times[1::2]) - sum(times[::2])
    return 1 - inside / (time.process_time() - start)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["patches", "lookups"], help="default: both")
    part = parser.parse_args().part
    with open_session() as first:
        # The first lowering pays for the imports.
        cpu_seconds(MODELS[0], LAYOUTS[0], first)
    if part != "lookups":
        for name, noted in TIMED_DIRECTLY.items():
            saved = 1 - share_outside(noted, name) / share_outside(noted, None)
            print(f"{name} saves {saved:.1%}", flush=True)
        print_savings(PATCHES, {"Empty cache": nullcontext})
    if part != "patches":
        runs = {
            "Empty cache": nullcontext,
            "Nothing changed": nullcontext,
            "Source moved": source_moved,
        }
        print_savings(LOOKUPS, runs)
