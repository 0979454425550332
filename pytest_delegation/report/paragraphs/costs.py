"""The paragraphs on exceeded budgets: what a figure is made of, and what would shrink it."""

from collections.abc import Iterator
from operator import attrgetter

from ...core.figures import BUDGET_FIGURES, FIGURES, MILLISECONDS_NOTE, shown
from ...core.findings import Budget, Memory
from ...core.result import Result
from ...core.wording import Verbatim, indented

_MOST_LAYERS = 3
_LAYER_HEADINGS = {
    "cycles": "The layers that take the most cycles:",
    "sram_bytes": "The layers during which the most SRAM is in use:",
    "weight_bytes": "The layers with the most weights, in bytes:",
}
_SCRATCH = "the NPU's scratch arena"
_KERNELS_TEMP = "what a CPU kernel, such as topk, needs of the temp allocator beyond the NPU's part"
_SRAM_WEIGHTS = "the NPU's weights, which this memory mode keeps in SRAM"


def exceeded_budgets(result: Result) -> Iterator[list[str]]:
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
    if budget.name == "max_ram" and memory.float_io_bytes and is_quantized:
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
        yield Verbatim(f"{getattr(layer, figure):>11,}  {layer.title}")
        if layer.source_line:
            yield Verbatim(f"{'':>11}      {layer.source_line}")


def _layer_figure(budget: Budget, memory: Memory | None) -> str | None:
    """The figure of a layer that has the largest share in the budget's."""
    parts = FIGURES[BUDGET_FIGURES[budget.name]].made_of
    is_mostly_weights = memory and (memory.sram_weight_bytes or 0) > memory.scratch_bytes
    return (
        "weight_bytes" if is_mostly_weights and "weight_bytes" in parts else next(iter(parts), None)
    )
