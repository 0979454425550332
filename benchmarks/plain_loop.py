"""The baseline: the loop that a user would write around the upstream recipe."""

from plain_recipe import lower
from pytest_delegation.execute.layouts import apply_layout
from workload import LAYOUTS, MODELS, TARGET, build, file_of

for make_model in MODELS:
    model, example = build(make_model)
    for layout in LAYOUTS:
        program = lower(model, apply_layout(layout, example), TARGET).to_executorch()
        if layout == "contiguous":
            file_of(make_model).write_bytes(program.buffer)
