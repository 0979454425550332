"""Run an exported program's graph without changing the program or its inputs."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.utils._pytree import tree_leaves

from ...upstream.blame import call_out
from ..layouts import exact_copy
from ..runner import Buffers, Runner, Trace
from .exported import (
    called_op,
    is_quantized,
    size_ranges,
    updated_buffers,
    user_inputs,
    user_outputs,
)
from .method import own_name


class RunnableGraph:
    """A copy of an exported program. Each later stage changes the graph or weights that it gets."""

    def __init__(self, program: ExportedProgram) -> None:
        signature = program.graph_signature
        copies: dict[Node, Node] = {}
        self.module = program.graph_module
        self.fx = Graph()
        self.fx.output(self.fx.graph_copy(program.graph, copies))
        self.inputs = [copies[node] for node in user_inputs(program)]
        self.outputs: list[Any] = [copies.get(n, n) for n in user_outputs(program)]
        self.is_quantized = is_quantized(program)
        self.size_ranges = size_ranges(program)
        self.out_spec = program.call_spec.out_spec

        values = {**program.state_dict, **program.constants}
        placeholders = self.fx.find_nodes(op="placeholder")
        stored = {
            node: str(spec.target)
            for node, spec in zip(placeholders, signature.input_specs, strict=True)
            if spec.kind != InputKind.USER_INPUT
        }
        self.stored = {node: _copied(values[name]) for node, name in stored.items()}
        parameters = set(signature.parameters)
        self.writable = [node for node, name in stored.items() if name not in parameters]
        updated = updated_buffers(program)
        # The buffers that one call leaves changed for the next.
        self.state = [node for node, name in stored.items() if name in updated]
        # A functional graph returns a buffer's next value, where any other writes to the buffer.
        nodes = {node.name: copy for node, copy in copies.items()}
        self.by_name = {name: node for node, name in stored.items()}
        self.next_state = {
            nodes[result]: self.by_name[name]
            for result, name in signature.buffers_to_mutate.items()
        }

    def values_of(self, leaves: Sequence[Any], nodes: Sequence[Any]) -> list[Any]:
        """What the nodes compute in a first call."""
        return Execution(self).values_of(leaves, nodes)

    def constant_arguments(self, node: Node) -> list[Any]:
        """The node's arguments, with each stored tensor in the place of its node."""
        return [
            self.stored.get(each, each) if isinstance(each, Node) else each for each in node.args
        ]


class ConvertedGraph(RunnableGraph):
    """A copy of a converted module. It saves an export, and its nodes keep their names."""

    def __init__(self, module: GraphModule, like: RunnableGraph) -> None:
        """`like` is the program that the module was made from."""
        self.module = module
        self.fx = Graph()
        self.fx.output(self.fx.graph_copy(module.graph, {}))
        self.inputs = self.fx.find_nodes(op="placeholder")
        self.outputs = tree_leaves(self.fx.output_node().args)
        self.is_quantized, self.size_ranges, self.out_spec = True, like.size_ranges, like.out_spec
        read = {n: attrgetter(n.target)(module) for n in self.fx.find_nodes(op="get_attr")}
        self.stored = {node: value for node, value in read.items() if isinstance(value, Tensor)}
        self.writable = list(self.stored) if like.state else []
        self.state, self.next_state, self.by_name = [], {}, {}


class Execution:
    """Calls of a program, one after another, from its initial state."""

    def __init__(self, graph: RunnableGraph, interpreter: Interpreter | None = None) -> None:
        self.env: dict[Node, Any] = {}
        self.graph = graph
        self._interpreter = interpreter or Interpreter(graph.module, graph=graph.fx)
        self.stored = graph.stored | {n: _copied(graph.stored[n]) for n in graph.writable}

    def steps(self, leaves: Sequence[Any]) -> Iterator[Node]:
        """Make one call. Each node is yielded once computed, and its `env` may be changed."""
        graph = self.graph
        self.env = self.stored | dict(zip(graph.inputs, map(_copied, leaves), strict=True))
        self._interpreter.env = self.env
        for node in graph.fx.nodes:
            if node.op == "output":
                break
            if node not in self.env:
                with torch.no_grad():
                    self.env[node] = call_out(self._interpreter.run_node, node)
            yield node
            if node in graph.next_state:
                self.stored[graph.next_state[node]] = self.env[node]
            for finished in self._interpreter.user_to_last_uses.get(node, ()):
                del self.env[finished]

    def values_of(self, leaves: Sequence[Any], nodes: Sequence[Any]) -> list[Any]:
        """Make one call, and return what the nodes compute in it. Constants stay as they are."""
        wanted = {node for node in nodes if isinstance(node, Node)}
        values = {node: self.env[node] for node in self.steps(leaves) if node in wanted}
        # A value may be a buffer, which the next call writes to.
        return [_copied(values[node]) if isinstance(node, Node) else node for node in nodes]


def _copied(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    is_plain = type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return exact_copy(value) if is_plain else value.detach().clone()


# Run the methods of one program in turn, on the buffers that they share.


class GraphRunner(Runner):
    """Runs the graphs of a model's methods, on the buffers that they share."""

    def __init__(
        self,
        graphs: Mapping[str, RunnableGraph],
        buffer_names: Collection[str] = (),
        *,
        outputs_of: Callable[[RunnableGraph], Sequence[Any]] = attrgetter("outputs"),
        interpreter_for: Callable[[RunnableGraph], Interpreter] | None = None,
    ) -> None:
        """`buffer_names` are the model's. Without them, each buffer goes by its name in a graph.

        `outputs_of` chooses the nodes whose values a call returns.
        """
        self.graphs = graphs
        self.interpreters = {n: interpreter_for(g) for n, g in graphs.items() if interpreter_for}
        self._outputs = {name: outputs_of(graph) for name, graph in graphs.items()}
        self._nodes = {name: _buffers_of(graph, buffer_names) for name, graph in graphs.items()}
        self.reset()

    def reset(self) -> None:
        self._executions = {
            name: Execution(graph, self.interpreters.get(name))
            for name, graph in self.graphs.items()
        }
        # The buffers that any method updates. A call makes a new dict, and changes no tensor.
        self.buffers: Buffers = {
            name: graph.stored[self._nodes[method][name]]
            for method, graph in self.graphs.items()
            for name in self.updated_by(method)
        }

    def run(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        execution, nodes, before = self._executions[method], self._nodes[method], self.buffers
        execution.stored |= {nodes[name]: before[name].clone() for name in self.used_by(method)}
        outputs = execution.values_of(inputs, self._outputs[method])
        updated = {name: execution.stored[nodes[name]] for name in self.updated_by(method)}
        self.buffers = {**before, **updated}
        self.trace = Trace(buffers_before=before, buffers_after=self.buffers)
        return outputs

    def used_by(self, method: str) -> list[str]:
        own, updated = self._nodes[method], self.updated_by(method)
        return [n for n in self.buffers if n in updated or (n in own and own[n].users)]

    def updated_by(self, method: str) -> list[str]:
        state = self.graphs[method].state
        return [name for name, node in self._nodes[method].items() if node in state]


def _buffers_of(graph: RunnableGraph, names: Collection[str]) -> dict[str, Node]:
    return {own_name(name, names): node for name, node in graph.by_name.items()}


class StatelessGraph(RunnableGraph):
    """A method without state: its buffers are further inputs, and their next values outputs.

    So one call of it can be compared and measured alone, like a call of any other model.
    """

    def __init__(
        self, graph: RunnableGraph, used: Buffers, updated: Sequence[str], names: Collection[str]
    ) -> None:
        copies: dict[Any, Node] = {}
        vars(self).update(vars(graph), fx=Graph(), state=[], next_state={}, by_name={})
        self.fx.graph_copy(graph.fx, copies)
        own = {name: copies[node] for name, node in _buffers_of(graph, names).items()}
        for name in used.keys() - own.keys():
            # Converting has made a constant of it, which is a finding of its own.
            own[name] = self.fx.placeholder(f"buffer_{len(own)}")
            own[name].meta["val"] = used[name]
        returned = {copies[buffer]: copies[node] for node, buffer in graph.next_state.items()}
        self.inputs = [*(copies[node] for node in graph.inputs), *(own[name] for name in used)]
        self.outputs = [
            *(copies[node] if isinstance(node, Node) else node for node in graph.outputs),
            *(returned.get(own[name]) or self._last_value(own[name]) for name in updated),
        ]
        self.fx.output(self.outputs)
        self.stored = {
            copies[n]: v for n, v in graph.stored.items() if copies[n] not in self.inputs
        }
        self.writable = [copies[node] for node in graph.writable if copies[node] in self.stored]

    def _last_value(self, buffer: Node) -> Node:
        """What the call leaves in a buffer that it writes in place."""
        *_, last = (node for node in self.fx.nodes if node is buffer or node in buffer.users)
        if called_op(last) == "aten.copy_.default" and last.args[0] is buffer and not last.users:
            source: Node = last.all_input_nodes[-1]
            like = buffer.meta["val"]
            if (source.meta["val"].shape, source.meta["val"].dtype) == (like.shape, like.dtype):
                # This node says how the value is quantized.
                return source
        copy = self.fx.call_function(torch.ops.aten.clone.default, (buffer,))
        copy.meta["val"] = buffer.meta["val"]
        return copy
