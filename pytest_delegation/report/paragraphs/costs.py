"""The paragraphs on exceeded budgets: what a figure is made of, and what would shrink it."""

from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter

from ...core.faults import Status
from ...core.figures import BUDGET_FIGURES, FIGURES, MILLISECONDS_NOTE, all_figures, shown
from ...core.findings import Budget, GroupCost, Memory
from ...core.result import Fix, Result
from ...core.wording import Paragraph, Snippet, Table, Verbatim, indented
from .diagnosis import more_cycles, needed_by

_MOST_LAYERS = 3
_MOST_GROUPS = 5
_MOST_ROWS = 12
_LAYER_HEADINGS = {
    "cycles": "The layers that take the most cycles:",
    "sram_bytes": "The layers during which the most SRAM is in use:",
    "weight_bytes": "The layers with the most weights, in bytes:",
}
_SCRATCH = "the NPU's scratch arena"
_KERNELS_TEMP = "what a CPU kernel, such as topk, needs of the temp allocator beyond the NPU's part"
_SRAM_WEIGHTS = "the NPU's weights, which this memory mode keeps in SRAM"


def exceeded_budgets(result: Result) -> Iterator[Paragraph]:
    for budget in result.budgets:
        if budget.excess:
            parts = _parts(budget, result.memory) if result.memory else {}
            key = BUDGET_FIGURES[budget.name]
            figure = FIGURES[key]
            unit = figure.label.lower() if figure.unit == "count" else figure.unit
            needs = f"the method {budget.method} needs" if budget.method else "needs"
            yield [
                f"{budget.name}: limit {budget.limit:,}, {needs} {shown(key, budget.figure)} "
                f"{unit}, over by {shown(key, budget.excess)}",
                *indented([*_breakdown(parts), *_remedies(budget, result)]),
                *indented(_costliest_layers(budget, result)),
            ]
    exceeded = (_layer_figure(each, result.memory) for each in result.budgets if each.excess)
    yield from (cost_by_group(result, figure) for figure in dict.fromkeys(exceeded) if figure)


def cost_by_group(result: Result, figure: str) -> Paragraph:
    """The blocks and the kinds of op that have the most of this figure."""
    return [
        cost_table(title, groups, figure, _MOST_GROUPS)
        for title, groups in cost_groups(result).items()
    ]


def cost_groups(result: Result) -> dict[str, Sequence[GroupCost]]:
    groups = {"block": result.blocks, "kind of op": result.op_kinds}
    return {title: each for title, each in groups.items() if len(each) > 1}


def cost_table(
    title: str, groups: Sequence[GroupCost], figure: str = "cycles", most: int | None = None
) -> Table:
    total = sum(each.cycles for each in groups) or 1
    rows = [
        [
            f"{each.cycles:,}",
            f"{100 * each.cycles / total:.0f} %",
            f"{each.sram_bytes:,}",
            f"{each.weight_bytes:,}",
            each.waits_for or "",
            each.name,
        ]
        for each in sorted(groups, key=attrgetter(figure), reverse=True)[:most]
    ]
    head = ["cycles", "share", "peak SRAM", "weights", "waits for", f"By {title}:"]
    return Table(head, rows, words=(4, 5))


def trade_offs(result: Result) -> Iterator[Paragraph]:
    """The table of the settings that were tried for a figure, and the code of the best."""
    if not (fixes := [fix for fix in result.fixes if fix.strategy == "cost"]):
        return
    best = fixes[0]
    title = (
        "Tried, cheapest first:"
        if best.status == Status.DELEGATED
        else "Tried, and none is enough. The nearest first:"
    )
    yield [title, trade_off_table(result)]
    if best.helps:
        verdict = "passes" if best.status == Status.DELEGATED else "helps, but is not enough"
        yield [f"The marked one {verdict}. {best.goes}:", Snippet(best.code), *needed_by([best])]


def trade_off_table(result: Result) -> Table:
    fixes = [fix for fix in result.fixes if fix.strategy == "cost"][:_MOST_ROWS]
    own = all_figures(result)
    missed = (BUDGET_FIGURES[each.name] for each in result.budgets if each.excess)
    keys = [key for key in dict.fromkeys([*missed, "ram_bytes", "cycles"]) if key in own]
    # The time follows from the cycles, and they stand last, beside their change.
    keys.sort(key=lambda key: key == "cycles")

    def cells(figures: Mapping[str, float]) -> list[str]:
        values = [shown(key, figures[key]) if key in figures else "" for key in keys]
        return [*values, more_cycles(own.get("cycles"), figures.get("cycles"))]

    rows = [[*cells(fix.figures), fix.summary + _outcome(fix, result)] for fix in fixes]
    return Table(
        [*(FIGURES[key].label for key in keys), "", ""],
        [[*cells(own), "as it is"], *rows],
        words=(len(keys) + 1,),
        marked=1 if fixes[0].helps else None,
    )


def _outcome(fix: Fix, failure: Result) -> str:
    if fix.status == Status.DELEGATED:
        return ""
    if fix.status != Status.OVER_BUDGET:
        return f" (fails: {fix.remaining[0]})"
    for budget in (each for each in failure.budgets if not each.excess):
        if fix.figures.get(BUDGET_FIGURES[budget.name], 0) > budget.limit:
            return f" (over {budget.name})"
    return " (helps, but is not enough)" if fix.helps else " (no help)"


def _parts(budget: Budget, memory: Memory) -> dict[str, int | None]:
    npu = {
        "the NPU's cache in SRAM": memory.cache_bytes,
        "the NPU's state": memory.state_bytes,
        _SRAM_WEIGHTS: memory.sram_weight_bytes,
    }
    weights = memory.weight_bytes
    return {
        "max_ram": {
            "buffers that the .pte plans, for inputs, outputs and CPU ops": memory.planned_bytes,
            "inputs and outputs that the firmware must provide": memory.unplanned_io_bytes,
            _SCRATCH: memory.scratch_bytes,
            _KERNELS_TEMP: memory.temp_bytes - memory.scratch_bytes,
            **npu,
        },
        # With a cache, the arena is in DRAM.
        "max_sram": {_SCRATCH: 0 if memory.cache_bytes else memory.scratch_bytes, **npu},
        "max_pte": {
            "the NPU's weights": weights,
            "its commands, and the rest of the program": weights and memory.pte_bytes - weights,
        },
    }.get(budget.name, {})


def _breakdown(parts: dict[str, int | None]) -> list[str]:
    sizes = sorted(((size, name) for name, size in parts.items() if size), reverse=True)
    return [Verbatim(f"{size:>11,}  {name}") for size, name in sizes]


def _remedies(budget: Budget, result: Result) -> Iterator[str]:
    if budget.name == "max_ms" and (estimates := result.estimates):
        own = (each.cycles for each in result.methods if each.name == budget.method)
        yield f"That is {next(own, estimates.cycles):,} cycles at {estimates.clock_mhz:g} MHz."
        yield MILLISECONDS_NOTE
    if (memory := result.memory) is None:
        return
    is_quantized = result.accuracy or any("quantize" in kernel for kernel in result.kernels)
    is_tried = any(fix.strategy == "cost" for fix in result.fixes)
    if budget.name == "max_ram" and memory.float_io_bytes and is_quantized and not is_tried:
        yield (
            f"Float inputs and outputs take {memory.float_io_bytes:,} of the planned bytes. "
            "quantized_io=True makes them integers; in an export script, the passes "
            "QuantizeInputs and QuantizeOutputs do."
        )
    if budget.name in ("max_ram", "max_sram") and memory.sram_weight_bytes:
        yield 'With memory_mode="Shared_Sram", the weights stay out of SRAM.'


def _costliest_layers(budget: Budget, result: Result) -> Iterator[str]:
    if (figure := _layer_figure(budget, result.memory)) is None:
        return
    layers = sorted(result.layers, key=attrgetter(figure), reverse=True)[:_MOST_LAYERS]
    if costly := [layer for layer in layers if getattr(layer, figure)]:
        yield _LAYER_HEADINGS[figure]
    for layer in costly:
        waits = f" (waits for {layer.waits_for})" if figure == "cycles" and layer.waits_for else ""
        yield Verbatim(f"{getattr(layer, figure):>11,}  {layer.title}{waits}")
        if layer.source_line:
            yield Verbatim(f"{'':>11}      {layer.source_line}")


def _layer_figure(budget: Budget, memory: Memory | None) -> str | None:
    """The figure of a layer that has the largest share in the budget's."""
    parts = FIGURES[BUDGET_FIGURES[budget.name]].made_of
    is_mostly_weights = memory and (memory.sram_weight_bytes or 0) > memory.scratch_bytes
    return (
        "weight_bytes" if is_mostly_weights and "weight_bytes" in parts else next(iter(parts), None)
    )
