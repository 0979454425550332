"""Write the rounds of mending down as an export script that needs nothing of this package."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import nn
from torch.fx import GraphModule

from ..backends import installed_versions
from ..build.case import Case
from ..core.faults import Fault
from ..core.figures import FIGURES, all_figures, delta, shown
from ..core.findings import CpuOp, ProgramTensor
from ..core.result import Change, Result, ScriptChange
from ..core.wording import at_most, counted
from ..diagnose.code import (
    ScriptStep,
    comment,
    export_call,
    graph_passes_for,
    imports_first,
    names_in,
)
from ..execute.graphs.exported import is_quantize
from ..model.model import Model
from ..report.templating import template

_MOST_FAULTS = 3
# The code of rewrites takes these for granted.
_IMPORTS = ("import torch", "import torch.nn.functional as F")
_TOOLS = ("executorch", "ethos-u-vela")
_COSTS = ("cycles", "ram_bytes", "pte_bytes", "sqnr_db")
_INTEGERS = (
    "The program takes and returns integers, with real = (integer - zero point) * scale. The .pte "
    "has each scale and zero point as a method: input0_scale, input0_zp, output0_scale and so on."
)
_CHANNELS_LAST = "The firmware feeds each image in channels-last order: NHWC in memory."


@dataclass(frozen=True)
class Round:
    summary: str
    steps: tuple[ScriptStep, ...]
    before: Result
    after: Result

    @property
    def described(self) -> ScriptChange:
        faults = self.before.faults
        gone = [each for each in faults if not any(map(each.is_like, self.after.faults))]
        mends = "; ".join(
            at_most([*dict.fromkeys(map(_in_short, gone or faults[:1]))], _MOST_FAULTS)
        )
        return ScriptChange(
            summary=self.summary, mends=mends, costs=_costs(self.before, self.after)
        )


def _in_short(fault: Fault) -> str:
    """One call of the user's often leaves many ops on the CPU."""
    if isinstance(op := fault.place, CpuOp):
        return f"on the CPU: {op.decomposed_from or op.op} {op.where}".rstrip()
    return fault.summary


def _costs(before: Result, after: Result) -> str:
    old, new = all_figures(before), all_figures(after)
    parts = []
    for key in (key for key in _COSTS if key in new):
        text = f"{FIGURES[key].label} {shown(key, new[key])}"
        # The figures of a model with ops on the CPU leave those out.
        if key in old and not (before.unwanted_ops or before.error):
            change = Change(figure=key, before=old[key], after=new[key])
            is_same = shown(key, old[key]) == shown(key, new[key])
            text += f" ({'the same' if is_same else delta(change)})"
        parts.append(text)
    return ", ".join(parts)


@dataclass(frozen=True, kw_only=True)
class Mending:
    """The model and the case after all rounds so far, and what their check gave."""

    model: Model
    case: Case
    result: Result
    # The user's own module.
    given: nn.Module
    # What the script does before the first round.
    first_steps: tuple[ScriptStep, ...]
    rounds: tuple[Round, ...] = ()
    # The user's arguments of the check that the script does without.
    left_out: tuple[str, ...] = ()
    # The script's name as a module.
    name: str = "ship"

    @property
    def steps(self) -> list[ScriptStep]:
        return [*self.first_steps, *(step for each in self.rounds for step in each.steps)]

    @property
    def changes(self) -> tuple[ScriptChange, ...]:
        return tuple(each.described for each in self.rounds)

    @property
    def interface(self) -> tuple[str, ...]:
        is_last = self.model.described_in(self.case.layout) != self.model.described_in("contiguous")
        return (
            *(step.interface for step in self.steps if step.interface),
            *[_CHANNELS_LAST] * is_last,
            *[_INTEGERS] * self.model.recipe.quantized_io,
        )

    def text(self, result: Result) -> str:
        """`result` is what a check has said of the script."""
        functions = self._functions()
        own = (each for step in self.steps for each in step.definitions)
        needed = [*_IMPORTS, *_imports_in(functions), *own, *graph_passes_for(functions)]
        blocks = sorted(dict.fromkeys(needed), key=imports_first)
        imports = [each for each in blocks if not imports_first(each)[0]]
        helpers = [each for each in blocks if each not in imports]
        used = names_in("\n".join([functions, *helpers]))
        header = "\n".join(line for text in self._header(result) for line in comment(text))
        parts = [
            "\n\n".join([header, "\n".join(each for each in imports if _binds(each) & {*used})]),
            functions[functions.index("def mend(") :].rstrip(),
            "# The rest serves the two functions above.",
            *helpers,
        ]
        return "\n\n\n".join(parts) + "\n"

    def _functions(self) -> str:
        """`mend` and `lower`, below the imports that they need."""
        target, steps = self.case.target, self.steps
        assert target.traits.script_template is not None
        is_converted = _is_converted(self.model.module)
        quantizer_import, making = target.traits.quantizer_code or ("", "")
        return template(target.traits.script_template).render(
            mending="\n".join(self._mending()),
            converting="\n".join(step.code for step in steps if step.changes == "inputs"),
            layout=[step.code for step in steps if step.changes == "layout"][-1],
            ends_up_quantized=self.model.recipe.quantize or is_converted,
            quantizer_import=quantizer_import,
            quantizer="\n".join([making, *self._quantizer_changes()]),
            has_tables="tables" in names_in("\n".join(step.code for step in steps)),
            # The `eval` of an exported module raises.
            has_a_mode=not any(isinstance(each, GraphModule) for each in self.given.modules()),
            quantize=self.model.recipe.quantize and not is_converted,
            recipe=self.model.recipe,
            fold_quantize=target.traits.fold_quantize,
            **target.script_variables(),
        )

    def _mending(self) -> Iterator[str]:
        yield from (step.code for step in self.first_steps)
        export = f"module = {export_call('module', strict=self.model.recipe.strict)}"
        for number, each in enumerate(self.rounds, start=1):
            own = [step for step in each.steps if step.changes != "quantizer"]
            yield from ["", f"# Change {number}"] if own else []
            first_on_a_graph = next((step for step in own if step.changes == "graph"), None)
            for step in own:
                yield from [export, step.code] if step is first_on_a_graph else [step.code]

    def _quantizer_changes(self) -> Iterator[str]:
        for number, each in enumerate(self.rounds, start=1):
            for step in (step for step in each.steps if step.changes == "quantizer"):
                yield from [f"# Change {number}", step.code]

    def _header(self, result: Result) -> Iterator[str]:
        name = self.name if self.name.isidentifier() else "ship"
        yield f"Exports {self.model.name} for {self.case.target.name}. pytest-delegation wrote it."
        if not result.passed:
            yield from ["", "THE MODEL DOES NOT PASS WITH IT YET. What remains:"]
            yield from at_most([f"  {each}" for each in result.fault_summaries], 10)
        if self.interface:
            yield from ["", "THE INPUTS OR OUTPUTS ARE NOT THE MODEL'S OWN:"]
            yield from (f"  {each}" for each in self.interface)
        yield from ["", "The .pte takes and returns:"] if result.program_inputs else []
        yield from _tensors("input", result.program_inputs)
        yield from _tensors("output", result.program_outputs)
        yield from [
            "",
            f"  module, inputs = {name}.mend(model, example)",
            f"  program = {name}.lower(module, inputs, calibration=samples)",
            '  Path("model.pte").write_bytes(program.buffer)',
            "",
        ]
        for number, change in enumerate(self.changes, start=1):
            yield f"Change {number}: {change.summary}"
            yield from [f"  For: {change.mends}"] if change.mends else []
            yield from [f"  With it: {change.costs}"] if change.costs else []
        yield from [""] if self.changes else []
        for argument in self.left_out:
            yield f"The check had its own {argument}, which this script does without."
        yield self._how_it_was_checked()

    def _how_it_was_checked(self) -> str:
        data = self.model.methods["forward"].calibration
        calibration = (
            "the example alone" if data is None else counted(sum(1 for _ in data), "sample")
        )
        versions = ", ".join(
            f"{name} {v}" for name, v in installed_versions().items() if name in _TOOLS
        )
        return (
            f"It was checked on the host, not on a device, with {versions}. Calibration: "
            f"{calibration}. It holds no weights, so it suits the model after retraining too."
        )


def _is_converted(module: nn.Module) -> bool:
    graphs = (each.graph for each in module.modules() if isinstance(each, GraphModule))
    return any(is_quantize(node) for graph in graphs for node in graph.nodes)


def _tensors(side: str, tensors: Sequence[ProgramTensor | None]) -> Iterator[str]:
    for number, tensor in enumerate(tensors):
        if tensor:
            yield f"  {side} {number}: {tensor.dtype} {tensor.shape}, dim order {tensor.dim_order}"


def _imports_in(code: str) -> list[str]:
    statements = ast.parse(code).body
    return [
        ast.unparse(each) for each in statements if isinstance(each, ast.Import | ast.ImportFrom)
    ]


def _binds(imports: str) -> set[str]:
    aliases = (each for each in ast.walk(ast.parse(imports)) if isinstance(each, ast.alias))
    return {each.asname or each.name.partition(".")[0] for each in aliases}
