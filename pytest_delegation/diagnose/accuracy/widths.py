"""Choose the tensors that get 16 bits, and name their ops as a quantizer takes them."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from textwrap import fill

from torch.fx import Node

from ...checks.accuracy.sensitivity import Sensitivity
from ...checks.accuracy.unrounded import Unrounded
from ...core.findings import LayerCost
from ...core.wording import counted, module_name
from ...execute.graphs.exported import is_dequantize, is_quantize, module_of, registered_path
from ...execute.graphs.quantization import Layer, Originals, rounded_layers, sharing_a_scale
from ...execute.graphs.sources import place_of
from ...model.example import Inputs
from .plans import QuantizerStep
from .trials import MeasuredPlan

_EIGHT_BIT_STEPS = 255
_MOST_OUTPUTS = 3
_MOST_NAMED = 4


@dataclass(frozen=True)
class Tensors:
    """Tensors with one scale. They keep 16 bits only if all that write and read them have them."""

    ops: frozenset[Node]
    # The noise that their rounding adds, as a share of the output's energy.
    noise: float


def narrow_layers(trial: MeasuredPlan) -> dict[Node, Layer]:
    layers = rounded_layers(trial.graph).items()
    return {node: each for node, each in layers if each.quantization.steps <= _EIGHT_BIT_STEPS}


def worth_widening(
    trial: MeasuredPlan,
    samples: Sequence[Inputs],
    least_db: float,
    costs: Sequence[LayerCost],
    root: Path,
) -> list[Tensors]:
    """All 8-bit tensors, from the most noise for a cycle to the least."""
    noise: dict[Node, float] = defaultdict(float)
    worst, *others = sorted(trial.meters, key=lambda output: output.sqnr_db)[:_MOST_OUTPUTS]
    for output in (worst, *(each for each in others if each.sqnr_db < least_db)):
        meter = trial.meters[output]
        runs = [Unrounded(trial.graph, x.leaves, meter.output, Originals()) for x in samples]
        for source, sqnr in Sensitivity(runs, meter.select).of_each().items():
            noise[source.node] += 10 ** (-sqnr / 10)
    left = [
        Tensors(_ops_around(group), max(noise[layer.node] for layer in group))
        for group in sharing_a_scale(narrow_layers(trial))
    ]
    cycles = {cost.layer_key: cost.cycles for cost in costs}
    keys = {op: place_of(op, root).layer_key for each in left for op in each.ops}
    # Even an op that costs nothing has its input and output converted.
    least = sum(cycles.values()) / (10 * len(keys) or 1) or 1
    ranked: list[Tensors] = []
    paid: set[object] = set()

    def noise_per_cycle(tensors: Tensors) -> float:
        new = {keys[op] for op in tensors.ops} - paid
        return tensors.noise / (least + sum(cycles.get(key, 0) for key in new))

    while left:
        ranked.append(best := max(left, key=noise_per_cycle))
        left.remove(best)
        paid |= {keys[op] for op in best.ops}
    return ranked


def _ops_around(group: Iterable[Layer]) -> frozenset[Node]:
    """The ops that write or read these layers, each with the ops that it is fused with."""
    waiting = [layer.last_op for layer in group]
    waiting += [op for layer in group for reader in layer.node.users for op in reader.users]
    ops = set()
    while waiting:
        op = waiting.pop()
        is_op = op.op == "call_function" and not is_quantize(op) and not is_dequantize(op)
        if op not in ops and (is_op or op.op == "placeholder"):
            ops.add(op)
            waiting += [*op.all_input_nodes, *op.users] if is_op else []
    return frozenset(ops)


def widen_all(config: tuple[str, str]) -> QuantizerStep:
    """`config` is an import, and code for the config with 16 bits."""
    needed, code = config
    return QuantizerStep(
        "16 bits everywhere", f"quantizer.set_global({code})", (needed,), widens=True
    )


class Widening:
    """Writes the steps that give some ops 16 bits. `config` is as for `widen_all`."""

    def __init__(
        self, trial: MeasuredPlan, config: tuple[str, str], *, can_name_nodes: bool
    ) -> None:
        self._config = config
        self._can_name_nodes = can_name_nodes
        around = _ops_around(rounded_layers(trial.graph).values())
        self._ops = [op for op in trial.graph.fx.nodes if op in around]
        # By module, the ops inside it.
        self._inside: dict[str, set[Node]] = {}
        for op in self._ops:
            for path in _paths(op):
                self._inside.setdefault(path, set()).add(op)

    def only(self, chosen: Iterable[Tensors]) -> QuantizerStep:
        ops = {op for tensors in chosen for op in tensors.ops}
        for op in [op for op in ops if _paths(op) and self._takes_its_module(op)]:
            ops |= self._inside[_paths(op)[-1]]
        if ops.issuperset(self._ops):
            return widen_all(self._config)
        modules: dict[str, None] = {}
        nodes = []
        for op in (op for op in self._ops if op in ops and op.op != "placeholder"):
            if path := next((each for each in _paths(op) if self._inside[each] <= ops), None):
                modules[path] = None
            elif self._can_name_nodes:
                nodes.append(op.name)
        needed, code = self._config
        lines = [f"wide = {code}"]
        lines += [*_for_each("set_module_name", list(modules)), *_for_each("set_node_name", nodes)]
        names = [*(module_name(registered_path(path)) for path in modules), *nodes]
        if len(names) > _MOST_NAMED:
            names = [f"{len(ops)} of {counted(len(self._ops), 'op')}"]
        if any(op.op == "placeholder" for op in ops):
            lines.append("quantizer.set_io(wide)")
            names.insert(0, "the inputs and outputs")
        return QuantizerStep(
            f"16 bits for {', '.join(names)}", "\n".join(lines), (needed,), widens=True
        )

    def _takes_its_module(self, op: Node) -> bool:
        """A module's name outlasts more edits than a node's, so a layer of torch goes whole."""
        if not self._can_name_nodes:
            return True
        call, (_, kind) = list(op.meta["nn_module_stack"].items())[-1]
        inside = self._inside[_paths(op)[-1]]
        is_called_once = all(call in each.meta["nn_module_stack"] for each in inside)
        return is_called_once and str(kind).startswith("torch.nn.modules.")


def _paths(op: Node) -> list[str]:
    """The modules around an op, from the outermost on, without the model itself."""
    stack = op.meta.get("nn_module_stack") or {}
    return [path for path, _ in stack.values() if path] if module_of(op)[0] else []


def _for_each(method: str, names: Sequence[str]) -> list[str]:
    if not names:
        return []
    listed = json.dumps(names, ensure_ascii=False)
    if len(listed) > 70 and " " not in "".join(names):
        rows = fill(listed[1:-1], 80, break_long_words=False, break_on_hyphens=False).splitlines()
        listed = "\n".join(["[", *(f"    {row}" for row in rows), "]"])
    return [f"for name in {listed}:", f"    quantizer.{method}(name, wide)"]
