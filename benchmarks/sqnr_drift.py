"""How far SQNR moves when only the last bits of float arithmetic do, as from one CPU to another.

Such a change can round an activation the other way, and a deep network spreads that.
"""

import copy
import sys
from itertools import permutations

import torch

from one_case import check_once, open_session

# isort: split
from mlperf_tiny import initialised
from pytest_delegation.core.figures import figures_of
from pytest_delegation.core.options import Options
from pytest_delegation.report.baseline.compare import changes_between, worse_and_better
from scale import scaled
from workload import MODELS

SAMPLES = scaled((1, 4, 16), (4,))
TRIALS = scaled(6, 2)
LAST_BITS = 1e-6


def nudged(model):
    model = copy.deepcopy(model)
    for weight in model.parameters():
        weight.data *= 1 + LAST_BITS * torch.randn_like(weight)
    return model


def worse(before, after):
    changes = changes_between(before, after)
    return worse_and_better(changes, Options.max_regression, before, after)[0]


def measure(architecture, session):
    torch.manual_seed(1)
    model = initialised(architecture(), architecture.input_shape)
    for samples in SAMPLES:
        data = torch.randn(samples, *architecture.input_shape[1:])
        models = [nudged(model) for _ in range(TRIALS)]
        trials = [
            figures_of(check_once(session, each, data[:1], calibration=data)) for each in models
        ]
        spread = max(t.sqnr_db for t in trials) - min(t.sqnr_db for t in trials)
        alarms = [names for pair in permutations(trials, 2) if (names := worse(*pair))]
        print(
            f"{architecture.__name__:<12} {samples:>2} samples, {trials[0].sqnr_values:>5} values: "
            f"{spread:4.1f} dB apart; {len(alarms)} of {TRIALS * (TRIALS - 1)} pairs regress",
            *set(alarms),
            flush=True,
        )


if __name__ == "__main__":
    with open_session() as session:
        for architecture in MODELS:
            if architecture.__name__ in sys.argv[1:] or not sys.argv[1:]:
                measure(architecture, session)
