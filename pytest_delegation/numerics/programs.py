"""Run an exported program's graph without changing the program or its inputs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from ..inputs.layouts import exact_copy


def graph_arguments(program: ExportedProgram, leaves: Sequence[Any]) -> list[Any]:
    """One value per placeholder. Inputs and buffers are copies, since graphs write to them."""
    supply = iter(leaves)
    state = {**program.state_dict, **program.constants}
    arguments = []
    for spec in program.graph_signature.input_specs:
        value = next(supply) if spec.kind == InputKind.USER_INPUT else state[str(spec.target)]
        is_writable = isinstance(value, Tensor) and spec.kind != InputKind.PARAMETER
        arguments.append(exact_copy(value) if is_writable else value)
    return arguments


def values_of(program: ExportedProgram, leaves: Sequence[Any], nodes: Sequence[Any]) -> list[Any]:
    """What the given nodes compute. Anything that is no node is returned as it is."""
    wanted = {node: None for node in nodes if isinstance(node, torch.fx.Node)}

    class Recorder(torch.fx.Interpreter):
        def run_node(self, node: torch.fx.Node) -> Any:
            value = super().run_node(node)
            if node in wanted:
                wanted[node] = value
            return value

    with torch.no_grad():
        Recorder(program.graph_module).run(*graph_arguments(program, leaves))
    return [wanted[node] if isinstance(node, torch.fx.Node) else node for node in nodes]
