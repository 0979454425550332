"""Run an Ethos-U program on the host: delegates on the TOSA reference model, the rest in torch."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Interpreter, Node

from ...graphs.exported import called_op, is_quantize
from ...graphs.lowered import CALL_DELEGATE
from ...inputs.dim_order import dim_order_of, from_memory, to_memory
from ...isolation.blame import call_out
from ...isolation.child import Child
from ...numerics.calls import Array, Call
from ...numerics.programs import Program, Run
from ..protocol import Serialized
from .tosa_model import run_tosa


class TosaRunner:
    def __init__(self, program: ExportedProgram, graphs: dict[bytes, bytes], child: Child) -> None:
        """`graphs` maps each delegate's payload to the TOSA graph that Vela made it from."""
        # Serializing rewrites the program in place, into ops that torch cannot run.
        self._program = Program(copy.deepcopy(program))
        self._graphs = graphs
        self._child = child

    def __call__(self, serialized: Serialized, calls: list[list[Any]]) -> list[Call]:
        program = self._program
        device = _Device(program.module, program.graph, self._graphs, self._child)
        run = Run(program, device)
        made = []
        for inputs in calls:
            device.activations = []
            made.append(Call(run.values_of(inputs, program.outputs), device.activations))
        return made


class _Device(Interpreter):
    def __init__(
        self, module: GraphModule, graph: Graph, graphs: dict[bytes, bytes], child: Child
    ) -> None:
        super().__init__(module, graph=graph)
        self.extra_traceback = False
        self.activations: list[list[Array]] = []
        self._graphs = graphs
        self._child = child

    def run_node(self, node: Node) -> Any:
        if called_op(node) == CALL_DELEGATE:
            return self._run_delegate(node)
        value = call_out(super().run_node, node)
        if is_quantize(node) and not any(called_op(user) == CALL_DELEGATE for user in node.users):
            self.activations.append([value.numpy().copy()])
        if isinstance(value, GraphModule):
            # Left to torch, a delegate inside a branch would run as its original PyTorch ops.
            return lambda *args: _Device(value, value.graph, self._graphs, self._child).run(*args)
        traced = node.meta.get("val")
        if "as_strided" in "".join(map(called_op, node.users)) and isinstance(traced, Tensor):
            # as_strided reads raw memory, so its argument needs the dim order it was traced with.
            order = dim_order_of(traced.stride())
            return from_memory(to_memory(value, order), value.shape, order)
        return value

    def _run_delegate(self, call: Node) -> list[Tensor]:
        arguments: Any = call.args[1:]
        memories = [
            to_memory(self.env[node], dim_order_of(node.meta["val"].stride())).numpy()
            for node in arguments
        ]
        graph = self._graphs[self.env[call.args[0]].processed_bytes]  # type: ignore[index]
        results, inner = self._child.call("The TOSA reference model", run_tosa, graph, memories)
        self.activations += inner
        return [
            from_memory(
                torch.from_numpy(result).to(traced.dtype),
                traced.shape,
                dim_order_of(traced.stride()),
            )
            for result, traced in zip(results, call.meta["val"], strict=True)
        ]
