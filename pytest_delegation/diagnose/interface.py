"""The candidates that change what the model takes or returns, on its exported graph."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch.fx import GraphModule, Node

from ..core.faults import Status
from ..core.findings import op_family
from ..core.result import Fix, Proposal, Result
from ..core.wording import ranges
from ..execute.graphs.exported import is_quantized, short_name
from ..model.example import Inputs
from . import graph_passes
from .code import ScriptStep, graph_passes_for
from .failure import FailedCase
from .search import Candidate, Search
from .shrink import values_at
from .source.judging import is_progress
from .source.splice import with_graph_pass

# With more than this between the peaks of two operands, the smaller loses two bits or more.
_LOPSIDED = 4
# The Arm backend makes the second of the first.
_LOOKUPS = ("aten.embedding", "aten.index_select")


def interface_fixes(failed: FailedCase, search: Search) -> Iterator[Fix]:
    """These change what the firmware feeds or reads, so a metric or a state cannot follow them."""
    is_bound = failed.model.metric or failed.method.state or is_quantized(failed.program)
    if is_bound or search.has_a_pass or not failed.can_change_the_graph:
        return
    for source in (_split_outputs, _rows_as_inputs):
        yield from filter(None, map(search.try_candidate, source(failed)))


def _split_outputs(failed: FailedCase) -> Iterator[Candidate]:
    if failed.result.status != Status.DEGRADED:
        return
    module = failed.module()
    outputs: Any = module.graph.output_node().args[0]
    joins = {n: node for n, node in enumerate(outputs) if node and short_name(node) == "cat"}
    parts = [each for node in joins.values() for each in node.all_input_nodes]
    peaks = _peaks(failed, module, parts) if joins else {}
    operands = {n: [peaks[each] for each in node.all_input_nodes] for n, node in joins.items()}
    positions = [n for n, own in operands.items() if max(own) > _LOPSIDED * min(own)]
    if not positions:
        return
    interface = " ".join(
        f"The model's output {n} comes in {len(joins[n].args[0])} parts, which its cat joined "
        f"along dim {(*joins[n].args, 0)[1]}."
        for n in positions
    )
    summary = f"return the parts of output {ranges(positions)} apart, each with its own scale"
    code = f"split_outputs({{}}, {positions})"

    def helps(result: Result) -> bool:
        return not result.is_broken and result.is_more_accurate_than(failed.result)

    yield replace(with_graph_pass(failed, code, "outputs", summary, interface), helps=helps)


def _peaks(failed: FailedCase, module: GraphModule, nodes: list[Node]) -> dict[Node, float]:
    values = zip(nodes, values_at(module, failed.method.example, nodes).tensors, strict=True)
    return {node: float(x.double().abs().max()) if x.numel() else 0 for node, x in values}


def _rows_as_inputs(failed: FailedCase) -> Iterator[Candidate]:
    """An NPU that cannot look an embedding up can still take its rows."""
    on_cpu = {op_family(op.op) for op in failed.result.unwanted_ops}
    if on_cpu.isdisjoint(_LOOKUPS) or failed.model.recipe.lower:
        return
    module = graph_passes.pruned(failed.module())
    positions = [
        position
        for position, ids in enumerate(module.graph.find_nodes(op="placeholder"))
        if [short_name(each) for each in ids.users] == ["embedding"]
        and next(iter(ids.users)).all_input_nodes[0].op == "get_attr"
    ]
    if not positions:
        return
    tables = {position: graph_passes.take_rows(module, position) for position in positions}

    def looked_up(inputs: Inputs) -> Inputs:
        return replace(inputs, leaves=graph_passes.looked_up(inputs.leaves, tables))

    method = replace(failed.method.with_inputs(looked_up), module=graph_passes.pruned(module))
    summary = f"take the embedding's rows as input {ranges(positions)}, in the place of the ids"
    take = f"tables = {{n: take_rows(module, n) for n in {positions}}}\nmodule = pruned(module)"
    convert = "inputs = looked_up(inputs, tables)"
    interface = (
        f"The firmware looks up the ids of input {ranges(positions)} itself, and feeds the rows. "
        'After mend, the tables are in module.meta["tables"].'
    )
    steps = (
        ScriptStep(changes="graph", summary=summary, code=take, interface=interface),
        ScriptStep(changes="inputs", summary="", code=convert),
    )
    code = f"module = {failed.export_code}\n{take}\n{convert}"
    proposal = Proposal(
        strategy="lookup",
        summary=summary,
        code=code,
        goes="Give the check this module and these inputs, and convert your other data alike. "
        "The firmware has to look the rows up",
        definitions=graph_passes_for(code),
    )

    def helps(result: Result) -> bool:
        return is_progress(failed.result, result)

    yield Candidate(proposal, failed.model.with_method(method), failed.case, helps, steps)
