"""Changes to an exported graph, which mend a model without an edit of its source.

A fix and an export script show the text of these functions, with the helpers and imports that they
name. So they use nothing of this package.
"""

import contextlib
import copy
import itertools
import operator
from typing import Any

import numpy
import torch
from torch.utils import _pytree as pytree


def exported(model: Any, inputs: Any, strict: bool = True) -> Any:
    """The model as a graph of ATen ops, with a copy of its weights."""
    arguments = copy.deepcopy(inputs if isinstance(inputs, tuple) else (inputs,))
    # Without gradients, attention becomes one fused op that no backend takes.
    with torch.enable_grad():
        program = torch.export.export(model, arguments, strict=strict)
    return copy.deepcopy(program.module(check_guards=False))


@contextlib.contextmanager
def same_outputs(module: Any, inputs: Any) -> Any:
    """Raise if a change of the graph changes its floats, as it may once the model is another."""

    def outputs() -> Any:
        with torch.no_grad():
            return pytree.tree_leaves(copy.deepcopy(module)(*copy.deepcopy(inputs)))

    before = outputs()
    yield
    advice = "The rewrites do not suit this model. Write the script anew.\n{}".format
    for old, new in zip(before, outputs(), strict=True):
        if torch.is_tensor(old) and old.numel():
            limit = 1e-3 * float(old.double().nan_to_num(0, 0, 0).abs().max())
            torch.testing.assert_close(new, old, rtol=0, atol=limit, equal_nan=True, msg=advice)


def rewrite(module: Any, function: Any, names: list[str]) -> Any:
    """Put the function in the place of each named node, or of each range "first:last" of nodes.

    The function gets the tensors that the first node takes. Returns the new nodes for each name.
    """
    fragments: dict[str, Any] = {}
    added = []
    for name in names:
        old = nodes_named(module, name)
        given = (*old[0].args, *old[0].kwargs.values())
        tensors = [each for each in given if torch.fx.Node in map(type, pytree.tree_leaves(each))]
        values = torch.fx.map_arg(tensors, lambda node: node.meta["val"])
        if repr(values) not in fragments:
            fragments[repr(values)] = traced(function, values)
        nodes = [each for each in pytree.tree_leaves(tensors) if isinstance(each, torch.fx.Node)]
        added.append(put_in(module, fragments[repr(values)], nodes, old))
    module.recompile()
    return added


def nodes_named(module: Any, name: str) -> Any:
    nodes, ends = list(module.graph.nodes), name.split(":")
    known = [node.name for node in nodes]
    if not set(ends) <= set(known):
        raise ValueError(f"This model has no node {name}. Write the script anew.")
    found = nodes[known.index(ends[0]) : known.index(ends[-1]) + 1]
    return [node for node in found if node.op == "call_function"]


def traced(function: Any, values: Any) -> Any:
    """The graph of the function, for tensors like these."""
    shapes, dim = torch.export.ShapesCollection(), torch.export.Dim

    def like(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [like(each) for each in value]
        if not torch.is_tensor(value):
            return value.node.hint if isinstance(value, torch.SymInt) else value
        example = torch.zeros(like(value.shape), dtype=value.dtype)
        shapes[example] = [dim.STATIC if isinstance(n, int) else dim.AUTO for n in value.shape]
        return example

    class Fragment(torch.nn.Module):
        def forward(self, *tensors: Any) -> Any:
            return pytree.tree_leaves(function(*tensors))

    examples = tuple(like(values))
    program = torch.export.export(Fragment(), examples, dynamic_shapes=shapes, strict=False)
    return program.module(check_guards=False)


def put_in(module: Any, fragment: Any, arguments: Any, old: Any) -> Any:
    graph, last, new = module.graph, old[-1], []
    takes = fragment.graph.find_nodes(op="placeholder")
    copies = dict(zip([n for n in takes if n.meta["val"] is not None], arguments, strict=True))
    # The new nodes belong to the same layer and source line as the old.
    origin = {
        k: last.meta[k] for k in ("nn_module_stack", "stack_trace", "custom") if k in last.meta
    }
    with graph.inserting_before(last):
        for node in fragment.graph.nodes:
            if node.op == "get_attr":
                copies[node] = constant(module, operator.attrgetter(node.target)(fragment))
                copies[node].meta["val"] = node.meta["val"]
            elif node.op == "call_function":
                copies[node] = graph.node_copy(node, copies.__getitem__)
                copies[node].meta.update(origin)
                new.append(copies[node])
    results = [copies[node] for node in pytree.tree_leaves(fragment.graph.output_node().args)]
    if torch.is_tensor(last.meta["val"]):
        last.replace_all_uses_with(results[0])
    for pick in list(last.users):
        if pick.users:
            pick.replace_all_uses_with(results[pick.args[1]])
        graph.erase_node(pick)
    for node in reversed(old):
        graph.erase_node(node)
    return new


def constant(module: Any, tensor: Any) -> Any:
    """A node for the tensor, which the module then holds."""
    name = next(f"fixed_{n}" for n in itertools.count() if not hasattr(module, f"fixed_{n}"))
    module.register_buffer(name, tensor)
    return module.graph.get_attr(name)


def pruned(module: Any) -> Any:
    """The module without the nodes and the weights that it no longer uses."""
    guard = torch.ops.aten._assert_tensor_metadata.default
    for node in module.graph.find_nodes(op="call_function", target=guard):
        module.graph.erase_node(node)
    module.graph.eliminate_dead_code()
    return torch.fx.GraphModule(module, module.graph).eval()


def fold_constants(module: Any) -> Any:
    """Compute once whatever depends on no input, and store it as a constant."""
    graph, fixed = module.graph, fixed_nodes(module)
    run = torch.fx.Interpreter(module)
    with torch.no_grad():
        for node in fixed:
            run.env[node] = run.run_node(node)
    for node in reversed([each for each in fixed if each.op == "call_function"]):
        if node.users:
            with graph.inserting_before(node):
                value = run.env[node].detach().clone(memory_format=torch.contiguous_format)
                node.replace_all_uses_with(constant(module, value))
        graph.erase_node(node)
    return pruned(module)


def fixed_nodes(module: Any) -> Any:
    """The nodes that have the same value in every call, in the order of the graph."""
    nodes = list(module.graph.nodes)
    writes = {node: storage_of(node) for node in nodes if op_schema(node, "is_mutable")}
    varying = {node for node in nodes if not is_foldable(node)}
    varying |= {storage for storage in writes.values() if storage.op == "get_attr"}
    while True:
        count = len(varying)
        read: Any = set()
        for node in nodes:
            if varying.intersection(node.all_input_nodes):
                varying.add(node)
            if node in varying:
                read.update(map(storage_of, node.all_input_nodes))
            # A tensor varies if a varying op has read it before a write, or does the writing.
            if writes.get(node) in read:
                varying.add(writes[node])
        if len(varying) == count:
            return [node for node in nodes if node not in varying]


def is_foldable(node: Any) -> bool:
    """A quantize op has to stay, and so has a random one, or one that gives a Python number."""
    if node.op != "call_function" or node.target is operator.getitem:
        return node.op not in ("placeholder", "output", "call_module")
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    is_plain = str(node.target).startswith(("aten.", "wrap_with_"))
    values = pytree.tree_leaves(node.meta.get("val"))
    return is_plain and not is_random and all(v is None or torch.is_tensor(v) for v in values)


def op_schema(node: Any, part: str) -> Any:
    return getattr(getattr(node.target, "_schema", None), part, ())


def storage_of(node: Any) -> Any:
    """The node whose memory this one is a view of, or writes to."""
    while node.target is operator.getitem or any(r.alias_info for r in op_schema(node, "returns")):
        node = node.all_input_nodes[0]
    return node


def split_outputs(module: Any, positions: list[int]) -> Any:
    """Return the operands of the `cat` at each of these outputs, so that each has its own scale."""
    output, codegen = module.graph.output_node(), module.graph._codegen
    outputs = enumerate(output.args[0])
    parts = tuple(p for n, node in outputs for p in (node.args[0] if n in positions else [node]))
    output.args = (parts,)
    codegen.pytree_info = codegen.pytree_info._replace(out_spec=pytree.tree_structure(parts))
    return pruned(module)


def take_rows(module: Any, position: int) -> Any:
    """Have an input be the rows of the embedding that its ids select. Returns the table."""
    ids = module.graph.find_nodes(op="placeholder")[position]
    (lookup,) = [node for node in ids.users if node.target is torch.ops.aten.embedding.default]
    table = operator.attrgetter(lookup.args[0].target)(module).detach()
    lookup.replace_all_uses_with(ids)
    module.graph.erase_node(lookup)
    return table


def laid_out(inputs: Any, channels_last: bool = False, but: Any = ()) -> Any:
    """Dense copies. The strides of the inputs decide which ops the backend takes."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d} if channels_last else {}
    leaves, structure = pytree.tree_flatten(inputs)
    for n, x in enumerate(leaves):
        if torch.is_tensor(x) and n not in but:
            dense = x.new_empty(x.shape).copy_(x.detach())
            leaves[n] = dense.to(memory_format=formats.get(x.ndim, torch.preserve_format))
    return structure.unflatten(leaves)


def looked_up(inputs: Any, tables: dict[int, Any]) -> Any:
    """The inputs with rows in the place of ids. The firmware has to do the same."""
    leaves, structure = pytree.tree_flatten(inputs)
    return structure.unflatten([tables[n][x] if n in tables else x for n, x in enumerate(leaves)])


def on_leaves(function: Any, inputs: Any) -> Any:
    leaves, structure = pytree.tree_flatten(inputs)
    return structure.unflatten(function(*leaves))


class ByPosition(torch.nn.Module):
    """Passes its last inputs on to the model by these names."""

    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names
        self.training = model.training

    def forward(self, *inputs: Any) -> Any:
        first = len(inputs) - len(self.names)
        return self.model(
            *inputs[:first], **{k: inputs[first + n] for n, k in enumerate(self.names)}
        )


# The rest is for the `lower` function of an export script.


def as_tuple(inputs: Any) -> Any:
    inputs = pytree.tree_map_only(numpy.ndarray, torch.tensor, inputs)
    return inputs if isinstance(inputs, tuple) else (inputs,)


def shaped_like(inputs: Any, example: Any) -> Any:
    wanted, structure = pytree.tree_flatten(example)
    leaves = pytree.tree_leaves(inputs)
    for n, (x, like) in enumerate(zip(leaves, wanted, strict=True)):
        if torch.is_tensor(like):
            if like.shape not in (x.shape, (1, *x.shape)):
                raise ValueError(f"A sample has the shape {x.shape}, and not {like.shape}.")
            leaves[n] = x.reshape(like.shape).to(like.dtype)
    return structure.unflatten(leaves)


def calibrated(module: Any, samples: Any) -> Any:
    """Run the samples. A buffer that they update then gets its first value back."""
    read = {node.target for node in module.graph.find_nodes(op="get_attr")}
    buffers = [(each, each.clone()) for name, each in module.named_buffers() if name in read]
    with torch.no_grad():
        for sample in samples:
            module(*copy.deepcopy(sample))
        for buffer, first in buffers:
            buffer.copy_(first)
    return module


def float_positions(program: Any) -> Any:
    """Those of the inputs and those of the outputs that are floats."""
    signature = program.graph_signature
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    return [
        [
            n
            for n, x in enumerate(map(values.get, names))
            if torch.is_tensor(x) and x.is_floating_point()
        ]
        for names in (signature.user_inputs, signature.user_outputs)
    ]
