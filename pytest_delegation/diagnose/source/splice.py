"""Put the code of rewrites and of graph passes into a graph, for a trial or in an export script."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from textwrap import indent, wrap
from typing import Any

import torch.nn.functional as F
from torch import nn
from torch.fx import Graph, GraphModule

from ...core.result import Proposal, Strategy
from ...core.wording import at_most
from ...execute.graphs.exported import as_module, called_op, size_ranges
from ...execute.graphs.method import own_name
from ...execute.graphs.sources import place_of
from ...model.example import at_extreme_sizes
from ...upstream.blame import call_out
from ...upstream.export_script import exports_through
from ...upstream.output import muted
from ..code import ScriptStep, comment, graph_passes_for, run_code
from ..failure import FailedCase
from ..graph_passes import pruned, rewrite
from ..ops import Op
from ..search import Candidate
from .edits import Edit
from .tracing import computes_the_same

# What the new nodes give as their file. Their line is the position of their edit, from 1.
REWRITTEN = "rewritten"
GOES_TO_BOTH = "Check what this gives, and export that in your script"
_MOST_PLACES = 3
_WIDTH = 88


def lower_with_edits(
    lower: Callable[..., Any],
    edits: Sequence[Edit],
    originals: Sequence[GraphModule],
    model: nn.Module,
) -> Callable[..., Any]:
    """The user's function, with the edits in each graph that it exports like one of `originals`.

    The function takes the whole model and wraps each method itself, so it cannot be given a graph.
    """
    names = model.state_dict().keys()

    def outline(module: GraphModule) -> list[str]:
        stored = (own_name(str(n.target), names) for n in module.graph.find_nodes(op="get_attr"))
        return [*sorted(stored), *(node.name for node in module.graph.nodes if called_op(node))]

    def export_and_splice(
        export: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        theirs = as_module(program := call_out(export, module, *args, **kwargs))
        for original in (each for each in originals if outline(each) == outline(theirs)):
            return call_out(export, spliced(theirs, edits, original.graph), *args, **kwargs)
        return program

    def lower_mended(*args: Any, **kwargs: Any) -> Any:
        with exports_through(export_and_splice):
            return call_out(lower, *args, **kwargs)

    return lower_mended


def mended(failed: FailedCase, original: GraphModule, edits: list[Edit]) -> GraphModule | None:
    """One method with the edits in it, or None if they change its floats."""
    laid_out = failed.method.in_layout(failed.case.layout)
    # A rewrite may have the example's sizes written into it.
    ranges = size_ranges(failed.program)
    resized = at_extreme_sizes(laid_out.example, laid_out.dynamic_dims, ranges)
    samples = (laid_out.compared_samples() | resized).values()
    try:
        with muted():
            module = spliced(failed.module(), edits, original.graph)
            return module if computes_the_same(original, module, samples) else None
    except Exception:
        # The code does not suit these tensors, as when an index has become a float.
        return None


def spliced(module: GraphModule, edits: Sequence[Edit], graph: Graph) -> GraphModule:
    """Put into `module` the edits of the ops in `graph`, whose nodes have the same names."""
    definitions = [each for edit in edits for each in edit.code.definitions]
    for (_, function), places in _by_function(edits, graph).items():
        compiled = run_code([*definitions, f"rewritten = {function}"], F=F)["rewritten"]
        added = call_out(rewrite, module, compiled, [*map(_name_of, places)])
        for number, nodes in zip(places.values(), added, strict=True):
            for node in nodes:
                node.meta["stack_trace"] = f'  File "{REWRITTEN}", line {number}, in forward\n'
    finished: GraphModule = pruned(module)
    return finished


def as_script_step(edits: Sequence[Edit], graph: Graph, root: Path) -> ScriptStep:
    """The code that does what `spliced` does."""
    groups, lines = _by_function(edits, graph), []
    for (summary, function), places in groups.items():
        wheres = list(dict.fromkeys(place_of(op.result, root).where for op in places))
        lines += comment(f"{summary}:")
        lines += [line for where in at_most(wheres, _MOST_PLACES) for line in comment(f"  {where}")]
        names = json.dumps([*map(_name_of, places)])
        if len(call := f"rewrite(module, {function}, {names})") > _WIDTH:
            rows = wrap(f"{names},", _WIDTH, subsequent_indent=" ", break_long_words=False)
            call = "\n    ".join(["rewrite(", "module,", f"{function},", *rows]) + "\n)"
        lines.append(call)
    body = indent("\n".join(lines), "    ")
    return ScriptStep(
        changes="graph",
        summary=", ".join(dict.fromkeys(summary for summary, _ in groups)),
        code=f"with same_outputs(module, inputs):\n{body}\nmodule = pruned(module)",
        definitions=tuple(each for edit in edits for each in edit.code.definitions),
    )


def with_graph_pass(
    failed: FailedCase, call: str, strategy: Strategy, summary: str, interface: str | None = None
) -> Candidate:
    """`call` is that of a function in `graph_passes.py`, with braces in the place of the module."""
    code, in_a_script = (
        f"model = {call.format(failed.export_code)}",
        f"module = {call.format('module')}",
    )
    definitions = graph_passes_for(code)
    module = run_code([*definitions, in_a_script], module=failed.module())["module"]
    proposal = Proposal(
        strategy=strategy, summary=summary, code=code, goes=GOES_TO_BOTH, definitions=definitions
    )
    step = ScriptStep(changes="graph", summary=summary, code=in_a_script, interface=interface)
    model = failed.model.with_method(replace(failed.method, module=module))
    return Candidate(proposal, model, failed.case, steps=(step,))


def _by_function(edits: Sequence[Edit], graph: Graph) -> dict[tuple[str, str], dict[Op, int]]:
    """By a rewrite's summary and function, its ops, each with the number of its edit."""
    groups: dict[tuple[str, str], dict[Op, int]] = {}
    for number, edit in enumerate(edits, start=1):
        for op in (each for each in edit.ops if each.result.graph is graph):
            function = f"lambda {', '.join(op.tensors)}: {edit.code.expression}"
            groups.setdefault((edit.code.summary, function), {})[op] = number
    return groups


def _name_of(op: Op) -> str:
    return ":".join(dict.fromkeys([op.calls[0].name, op.result.name]))
