"""Run an Ethos-U program on the host: delegates on the TOSA reference model, the rest in torch."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from ...core.errors import ToolError
from ...execute.child import Child
from ...execute.graphs.exported import CALL_DELEGATE, called_op, is_quantize
from ...execute.layouts import dim_order_of, from_memory, to_memory
from ...execute.lowered_graph import Device
from ...execute.runner import Array
from .tosa import outputs_of, run_tosa


class TosaModel:
    """The TOSA reference model. The run of the `.pte` asks again for outputs, so they are kept."""

    def __init__(self, child: Child) -> None:
        self._child = child
        self._outputs: dict[tuple[bytes, ...], list[Array]] = {}

    def run(self, graph: bytes, inputs: list[Array]) -> tuple[list[Array], list[list[Array]]]:
        """The outputs, and the activations."""
        outputs, inner = self._child.call("The TOSA reference model", run_tosa, graph, inputs)
        self._outputs[graph, *map(np.ndarray.tobytes, inputs)] = [each.copy() for each in outputs]
        return outputs, inner

    def outputs(self, graph: bytes, inputs: list[Array]) -> list[Array]:
        known = self._outputs.get((graph, *map(np.ndarray.tobytes, inputs)))
        return known or self._child.call("The TOSA reference model", outputs_of, graph, inputs)


class TosaDevice(Device):
    def __init__(
        self, graphs: dict[bytes, bytes], model: TosaModel, module: GraphModule, graph: Graph
    ) -> None:
        """`graphs` maps each delegate's payload to the TOSA graph that Vela made it from."""
        super().__init__(module, graph)
        self._graphs = graphs
        self._model = model

    def for_branch(self, branch: GraphModule) -> Self:
        return type(self)(self._graphs, self._model, branch, branch.graph)

    def run_node(self, node: Node) -> Any:
        if called_op(node) == CALL_DELEGATE:
            return self._run_delegate(node)
        value = super().run_node(node)
        if is_quantize(node) and not any(called_op(user) == CALL_DELEGATE for user in node.users):
            self.activations.append([value.numpy().copy()])
        return value

    def _run_delegate(self, call: Node) -> list[Tensor]:
        arguments: Any = call.args[1:]
        memories = [
            to_memory(self.env[node], dim_order_of(node.meta["val"].stride())).numpy()
            for node in arguments
        ]
        graph = self._graphs[self.env[call.args[0]].processed_bytes]  # type: ignore[index]
        results, inner = self._model.run(graph, memories)
        self.activations += inner
        for result, traced in zip(results, call.meta["val"], strict=True):
            if result.size != traced.numel():
                raise ToolError(
                    f"ExecuTorch has lowered a result of shape {tuple(traced.shape)} to one of "
                    f"shape {result.shape}.",
                    transient=False,
                )
        return [
            from_memory(
                torch.from_numpy(result).to(traced.dtype),
                traced.shape,
                dim_order_of(traced.stride()),
            )
            for result, traced in zip(results, call.meta["val"], strict=True)
        ]
