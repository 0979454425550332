"""Run a lowered graph in torch, and keep the activations that it computes."""

import copy
from collections.abc import Callable
from typing import Any, Self

from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Interpreter, Node

from ..graphs.exported import called_op
from ..graphs.run import Program, Run
from ..inputs.layouts import dim_order_of, in_dim_order
from ..isolation.blame import call_out
from .calls import Array, Call, Runner, Serialized


class Device(Interpreter):
    """A subclass runs what is particular to its backend, and adds to `activations`."""

    def __init__(self, module: GraphModule, graph: Graph) -> None:
        super().__init__(module, graph=graph)
        self.extra_traceback = False
        self.activations: list[list[Array]] = []

    def for_branch(self, branch: GraphModule) -> Self:
        return type(self)(branch, branch.graph)

    def run_node(self, node: Node) -> Any:
        value = call_out(super().run_node, node)
        if isinstance(value, GraphModule):
            # Left to torch, a delegate inside a branch would run as its original PyTorch ops.
            return lambda *args: self.for_branch(value).run(*args)
        traced = node.meta.get("val")
        if "as_strided" in "".join(map(called_op, node.users)) and isinstance(traced, Tensor):
            # as_strided reads raw memory, so its argument needs the dim order it was traced with.
            return in_dim_order(value, dim_order_of(traced.stride()))
        return value


def runner_on(make_device: Callable[[GraphModule, Graph], Device], edge: ExportedProgram) -> Runner:
    # Serializing rewrites the program in place, into ops that torch cannot run.
    program = Program(copy.deepcopy(edge))

    def make_calls(serialized: Serialized, calls: list[list[Any]]) -> list[Call]:
        device = make_device(program.module, program.graph)
        run = Run(program, device)
        made = []
        for inputs in calls:
            device.activations = []
            made.append(Call(run.values_of(inputs, program.outputs), device.activations))
        return made

    return make_calls
