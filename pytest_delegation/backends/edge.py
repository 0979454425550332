"""The lowering call that all backends with a partitioner share."""

from typing import Any

from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from torch.export import ExportedProgram

from ..isolation.blame import call_out


def to_edge(program: ExportedProgram, partitioners: list[Any], passes: Any) -> Any:
    return call_out(
        to_edge_transform_and_lower,
        program,
        transform_passes=passes,
        partitioner=partitioners,
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )
