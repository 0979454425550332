"""What each shortcut and each lookup in the cache is worth.

The shortcuts are timed on four CNNs and on a transformer, in one layout, and must leave each `.pte`
the same to the byte. The lookups are timed on the CNNs in nine layouts.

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
from functools import partial
from itertools import product
from unittest.mock import patch

import torch
from torch import nn

from one_case import check_once, open_session  # isort: split

from pytest_delegation import run
from pytest_delegation.build import producers, quantize
from pytest_delegation.build.cache import eager_run
from pytest_delegation.build.case_cache import CaseCache
from pytest_delegation.core.errors import Uncacheable
from pytest_delegation.execute.program import Program
from pytest_delegation.upstream import shortcuts
from scale import scaled
from workload import LAYOUTS, MODELS, build

PATCHES = [
    "guards_not_optimized",
    "forward_compiled_on_use",
    "fake_results_kept",
    "histograms_searched_in_numpy",
    "with_room_on_the_stack",
]


class Transformer(nn.Sequential):
    input_shape = (1, 16, 64)

    def __init__(self):
        layers = (nn.TransformerEncoderLayer(64, 4, 128, batch_first=True) for _ in range(3))
        super().__init__(*layers)


WORKLOADS = scaled({"CNNs": MODELS, "Transformer": [Transformer]}, {"CNNs": MODELS})
# In the long process of the test suite, a collection takes seconds.
collect = scaled(gc.collect, lambda: None)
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
            patches.enter_context(patch.object(module, name, lambda *_: nullcontext(), create=True))
    return patches


def source_moved():
    sources = eager_run._sources
    return patch.object(eager_run, "_sources", lambda *arguments: f"moved {sources(*arguments)}")


def cpu_seconds(make_model, layout, session):
    model, inputs = build(make_model)
    collect()
    start = time.process_time()
    check_once(session, model, inputs, layout=layout)
    return time.process_time() - start


@contextmanager
def as_a_first_run(programs):
    """Forget the fake results of earlier cases, and collect each `.pte`."""
    torch._subclasses.FakeTensorMode.cache_clear()
    shortcuts._fake_results.clear()
    with patch.object(Program, "of_manager", wraps=Program.of_manager) as made:
        yield
    programs.update(call.args[1].buffer for call in made.call_args_list)


def print_savings(names, runs, cases, *, no_cache):
    shuffler = random.Random(0)
    with ExitStack() as stack:
        sessions = {
            name: stack.enter_context(open_session(no_cache=no_cache)) for name in (None, *names)
        }
        for title, state in runs.items():
            seconds = Counter()
            for make_model, layout in cases:
                for name in shuffler.sample(list(sessions), len(sessions)):
                    with without(name), state():
                        seconds[name] += cpu_seconds(make_model, layout, sessions[name])
            print(f"{title}: {seconds[None]:.1f} s of CPU time. Each one saves:")
            for name in names:
                print(f"    {name:<32}{1 - seconds[None] / seconds[name]:6.1%}", flush=True)


@contextmanager
def collections_noted(note_time):
    collect()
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


def share_outside(noted, left_out, models):
    """The share of a cold run that is not spent in the work whose starts and ends are `noted`."""
    times = []
    with (
        open_session(no_cache=False) as session,
        without(left_out),
        noted(lambda *details: times.append(time.process_time())),
    ):
        start = time.process_time()
        for make_model in models:
            check_once(session, *build(make_model))
    inside = sum(times[1::2]) - sum(times[::2])
    return 1 - inside / (time.process_time() - start)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["patches", "lookups"], help="default: both")
    part = parser.parse_args().part
    with open_session() as first:
        # The first lowering pays for the imports.
        cpu_seconds(MODELS[0], LAYOUTS[0], first)
    for title, models in WORKLOADS.items() if part != "lookups" else ():
        programs, cases = set(), [(each, "contiguous") for each in models] * scaled(2, 1)
        print_savings(PATCHES, {title: partial(as_a_first_run, programs)}, cases, no_cache=True)
        assert len(programs) == len(models), "A shortcut has changed a .pte."
        for name, noted in TIMED_DIRECTLY.items():
            saved = 1 - share_outside(noted, name, models) / share_outside(noted, None, models)
            print(f"    {name:<32}{saved:6.1%}", flush=True)
    if part != "patches":
        runs = {
            "Empty cache": nullcontext,
            "Nothing changed": nullcontext,
            "Source moved": source_moved,
        }
        print_savings(LOOKUPS, runs, list(product(MODELS, LAYOUTS)), no_cache=False)
