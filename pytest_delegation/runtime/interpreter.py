"""Run a lowered graph in torch, and keep the activations that it computes."""

import copy
from collections.abc import Callable
from typing import Any, Self

from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.utils._pytree import tree_leaves, tree_map_only

from ..graphs.exported import called_op, programs_of, short_name
from ..graphs.run import Program, Run
from ..graphs.turns import Turns
from ..inputs.layouts import dim_order_of, in_dim_order
from ..isolation.blame import call_out
from .calls import Array, Call, MethodCall, Runner, Serialized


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


def _copy_of(program: ExportedProgram) -> ExportedProgram:
    """A buffer that was written to with gradients on can be copied only without its history."""
    values = [*program.state_dict.values(), *program.constants.values()]
    values += tree_leaves([list(node.meta.values()) for node in program.graph.nodes])
    tracked = (each for each in values if isinstance(each, Tensor) and not each.is_leaf)
    return copy.deepcopy(program, {id(each): each.detach().clone() for each in tracked})


def runner_on(make_device: Callable[[GraphModule, Graph], Device], edge: Any) -> Runner:
    """`edge` is an `EdgeProgramManager`."""
    # Serializing rewrites a program in place, into ops that torch cannot run.
    programs = {name: Program(_copy_of(each)) for name, each in programs_of(edge).items()}

    def make_calls(serialized: Serialized, calls: list[MethodCall]) -> list[Call]:
        devices = {name: make_device(each.module, each.graph) for name, each in programs.items()}
        turns = Turns({name: Run(each, devices[name]) for name, each in programs.items()})
        made = []
        for method, inputs in calls:
            device, before = devices[method], turns.buffers
            device.activations = []
            outputs = turns.values_of(method, inputs, programs[method].outputs)
            made.append(Call(outputs, device.activations, before, turns.buffers))
        return made

    return make_calls
