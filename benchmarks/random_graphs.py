"""Lower the models of `random_programs.py`, and keep the TOSA graphs that Vela is given.

Lowering takes fifty times as long as compiling and running, so `commands.py` works from these.
A U65 gets the same graph as a U55.
"""

import argparse
import random
from pathlib import Path

import torch

from false_alarms import sixteen_bits
from one_case import open_session
from pytest_delegation.build.arguments import prepared
from pytest_delegation.build.case import cases_of
from pytest_delegation.build.files import NO_FILES
from pytest_delegation.build.producers import RecipeBuild
from pytest_delegation.core.errors import StageFailure
from pytest_delegation.core.options import Options
from pytest_delegation.upstream.global_state import global_state_restored
from pytest_delegation.upstream.shortcuts import shortcuts, with_room_on_the_stack
from random_programs import random_program

TARGETS = {"u55": "ethos-u55-128", "u85": "ethos-u85-256"}


@with_room_on_the_stack
def graphs_of(session, family, seed):
    """The model as text, and the graphs of its delegates."""
    model, shapes = random_program(seed, for_u85=family == "u85")
    draw = random.Random(-seed)
    layout = draw.choice(["contiguous", "contiguous", "channels_last"])
    quantizer = draw.choice([None, None, sixteen_bits])
    text = f"{shapes}, {layout}, {16 if quantizer else 8} bits\n{model}\n"
    (case,) = cases_of(Options(target=(TARGETS[family],), layouts=(layout,), numerics="off"))
    inputs = tuple(map(torch.randn, shapes))
    with (
        prepared([case], session, model, inputs, quantizer=quantizer) as ready,
        global_state_restored(),
        shortcuts(case.target.name),
    ):
        try:
            files = RecipeBuild(ready, case, session, NO_FILES).lowered.files
        except StageFailure as failure:
            return f"{text}{failure.error.stage}: {failure.error.message}\n", []
    return text, [graph for name, graph in files.items() if name.endswith(".tosa")]


def main(folder, families, models):
    """Go on until this many models of each family have a delegate."""
    folder.mkdir(parents=True, exist_ok=True)
    with open_session() as session:
        for family in families:
            seed = 0
            while len(list(folder.glob(f"{family}-*-0.tosa"))) < models:
                described = folder / f"{family}-{seed:04}.txt"
                if not described.exists():
                    text, graphs = graphs_of(session, family, seed)
                    for number, graph in enumerate(graphs):
                        (folder / f"{described.stem}-{number}.tosa").write_bytes(graph)
                    described.write_text(text)
                seed += 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where they go. A second run carries on there")
    parser.add_argument("--family", choices=TARGETS, action="append")
    parser.add_argument("--models", type=int, default=520)
    arguments = parser.parse_args()
    main(arguments.folder, arguments.family or list(TARGETS), arguments.models)
