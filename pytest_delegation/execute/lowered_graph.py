"""Run a lowered graph in torch, and keep the activations that it computes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.utils._pytree import tree_leaves, tree_map_only

from ..upstream.blame import call_out
from ..upstream.export_script import copy_of_edge
from .graphs.exported import called_op, programs_of, short_name
from .graphs.runnable import GraphRunner, RunnableGraph
from .layouts import dim_order_of, in_dim_order
from .runner import Array


class Device(Interpreter):
    """A subclass runs what is particular to its backend, and adds to `activations`."""

    def __init__(self, module: GraphModule, graph: Graph) -> None:
        super().__init__(module, graph=graph)
        self.extra_traceback = False
        self.activations: list[list[Array]] = []

    def for_branch(self, branch: GraphModule) -> Self:
        return type(self)(branch, branch.graph)

    def run_node(self, node: Node) -> Any:
        is_max_pool = short_name(node).startswith("max_pool")
        value = call_out(self._max_pool if is_max_pool else super().run_node, node)
        if isinstance(value, GraphModule):
            # Left to torch, a delegate inside a branch would run as its original PyTorch ops.
            return lambda *args: self.for_branch(value).run(*args)
        traced = node.meta.get("val")
        if "as_strided" in "".join(map(called_op, node.users)) and isinstance(traced, Tensor):
            # as_strided reads raw memory, so its argument needs the dim order it was traced with.
            return in_dim_order(value, dim_order_of(traced.stride()))
        return value

    def _max_pool(self, node: Node) -> Any:
        """In channels-last, torch counts an int8 image's pixels in int8, and refuses most."""
        args, kwargs = tree_map_only(
            Tensor, Tensor.contiguous, self.fetch_args_kwargs_from_env(node)
        )
        pooled = call_out(self.call_function, node.target, args, kwargs)
        order = dim_order_of(tree_leaves(node.meta["val"])[0].stride())
        return tree_map_only(Tensor, lambda each: in_dim_order(each, order), pooled)


class LoweredGraphRunner(GraphRunner):
    """Runs an `EdgeProgramManager`, with a `Device` that `make_device` makes for each method."""

    def __init__(self, edge: Any, make_device: Callable[[GraphModule, Graph], Device]) -> None:
        programs = programs_of(copy_of_edge(edge))
        super().__init__(
            {name: RunnableGraph(program) for name, program in programs.items()},
            interpreter_for=lambda each: make_device(each.module, each.fx),
        )

    def run(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        device = self.interpreters[method]
        assert isinstance(device, Device)
        device.activations = []
        outputs = super().run(method, inputs)
        self.trace = replace(self.trace, activations=device.activations)
        return outputs
