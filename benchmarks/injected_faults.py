"""Put small faults into the TOSA graphs of the example models, and count those that are found.

Each model is lowered once. Each fault then changes one constant of the graph, and the real
comparison runs on the result. Where a fault lies is known from a mark on the graph's nodes, which
the comparison itself never sees.

A fault changes a scale by 2 to 10 %, or zeroes or negates a weight, a bias or a channel's scale.
"""

import random
from collections import Counter
from unittest.mock import patch

import numpy as np
import torch
from executorch.backends.arm.tosa import backend
from tosa.DType import DType
from tosa.Op import Op
from tosa.TosaGraph import TosaGraph

from one_case import ROOT, open_session  # isort: split

from mlperf_tiny import initialised
from pytest_delegation.backends.ethos_u import lowering
from pytest_delegation.backends.ethos_u.tosa import _listed
from pytest_delegation.build.arguments import prepared
from pytest_delegation.build.case import cases_of
from pytest_delegation.build.files import NO_FILES
from pytest_delegation.build.producers import RecipeBuild
from pytest_delegation.checks.measure import measure
from pytest_delegation.checks.numerics.outputs import check_numerics
from pytest_delegation.checks.verdict import judge_case, with_numerics
from pytest_delegation.core.options import Options
from pytest_delegation.execute.graphs.sources import place_of
from pytest_delegation.upstream.global_state import global_state_restored
from scale import scaled
from workload import MODELS

FAULTS_PER_MODEL = scaled(50, 3)
SMALL_STEPS = 2


def scale_all(multipliers, draw):
    multipliers[:] = multipliers * draw.choice([0.9, 0.95, 0.98])


def scale_one(multipliers, draw):
    multipliers[draw.randrange(multipliers.size)] *= 0.9


def zero_one(values, draw):
    values[draw.randrange(values.size)] = 0


def zero_a_stretch(weights, draw):
    start = draw.randrange(weights.size)
    weights[start : start + 16] = 0


def negate_one(weights, draw):
    weights[draw.randrange(weights.size)] *= -1


# A fault, with the operator's input that it changes and the type of that.
IN_RESCALE = [(scale_all, 1, np.int32), (scale_one, 1, np.int32), (zero_one, 1, np.int32)]
IN_CONVOLUTION = [(zero_a_stretch, 1, np.int8), (negate_one, 1, np.int8), (zero_one, 2, np.int32)]


def with_a_fault(graph, draw):
    """The changed graph, the fault's name, and the tensor that the changed operator writes."""
    data = bytearray(graph)
    block = TosaGraph.GetRootAs(data).Regions(0).Blocks(0)
    tensors = {tensor.Name(): tensor for tensor in _listed(block, "Tensors")}
    operators = _listed(block, "Operators")
    readers = Counter(name for operator in operators for name in _listed(operator, "Inputs"))
    choices = []
    for operator in operators:
        written = tensors.get(operator.Outputs(0))
        faults = IN_CONVOLUTION if operator.Op() in (Op.CONV2D, Op.DEPTHWISE_CONV2D) else []
        if operator.Op() == Op.RESCALE and written.Type() == DType.INT8:
            faults = IN_RESCALE
        # A constant that several layers share would put the fault in all of them.
        choices += [(operator, *f) for f in faults if readers[operator.Inputs(f[1])] == 1]
    operator, fault, position, dtype = draw.choice(choices)
    fault(tensors[operator.Inputs(position)].DataAsNumpy().view(dtype), draw)
    return bytes(data), fault.__name__, operator.Outputs(0).decode()


def steps_moved(sound, faulty):
    """In the first activation that differs."""
    for before, after in zip(sound.activations, faulty.activations, strict=True):
        if steps := np.abs(before[0].astype(int) - after[0]).max():
            return steps
    return 0


def lowered(architecture, session):
    """A build and its findings, the TOSA graphs, and the place of each TOSA tensor."""
    places, emit = {}, backend.process_call_function

    def note_and_emit(node, *rest):
        places[node.name] = node.meta.get("custom", {}).get("place")
        return emit(node, *rest)

    torch.manual_seed(0)
    shape = architecture.input_shape
    model = initialised(architecture(), shape)
    (case,) = cases_of(Options(target=("ethos-u55-128",), layouts=("contiguous",)))
    with (
        prepared([case], session, model, torch.randn(shape)) as ready,
        global_state_restored(),
        patch.object(backend, "process_call_function", note_and_emit),
        patch.object(lowering, "TosaDevice", wraps=lowering.TosaDevice) as device,
    ):
        build = RecipeBuild(ready, case, session, NO_FILES)
        for node in build.quantized["forward"].program.graph.nodes:
            node.meta["custom"] = {**node.meta.get("custom", {}), "place": place_of(node, ROOT)}
        findings = measure(build)
    assert judge_case(findings, ready, case).status == "delegated"
    return build, findings, device.call_args.args[0], places


def inject_faults(architecture, session, counts):
    build, findings, graphs, places = lowered(architecture, session)
    ((payload, graph),) = graphs.items()
    (_, sound), *_ = build.results
    draw = random.Random(0)
    for _ in range(FAULTS_PER_MODEL):
        graphs[payload], fault, tensor = with_a_fault(graph, draw)
        del build.outcomes["results"]
        (_, faulty), *_ = build.results
        steps = steps_moved(sound, faulty)
        numerics = with_numerics(check_numerics(build, findings), None).numerics
        found, place = numerics.first_divergence, places[tensor]
        is_placed = found is not None and (found.op, found.module) == (place.op, place.module)
        tally = counts[steps > SMALL_STEPS]
        tally.update(faults=1, caught=int(not numerics.matches), placed=int(is_placed))
        tally.update(by_outputs=int(not all(c.matches for c in numerics.comparisons)))
        if not is_placed and (steps > SMALL_STEPS or not numerics.matches):
            outcome = f"placed at {found.title}" if found else "no layer named"
            print(f"{architecture.__name__}, {fault}, {steps} steps at {place.title}: {outcome}")


if __name__ == "__main__":
    counts = {True: Counter(), False: Counter()}
    with open_session() as session:
        for architecture in MODELS:
            inject_faults(architecture, session, counts)
    for is_large, tally in counts.items():
        print(
            f"{tally['faults']} faults move an activation by {'over' if is_large else 'at most'} "
            f"{SMALL_STEPS} steps: {tally['caught']} caught, {tally['placed']} placed on the right "
            f"layer. The limit on the outputs alone catches {tally['by_outputs']}."
        )
