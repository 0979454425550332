"""Made-up records, and their reports as a reader sees them.

Tests import the classes of records from here, so that only this file knows where they live.
"""

# ruff: noqa: F401

from dataclasses import replace

from bs4 import BeautifulSoup
from markdown_it import MarkdownIt

from pytest_delegation.backends import resolve_target
from pytest_delegation.core.faults import Status
from pytest_delegation.core.figures import Recorded, figures_of
from pytest_delegation.core.findings import (
    Accuracy,
    Budget,
    CpuOp,
    Estimates,
    Findings,
    GraphNode,
    LayerCost,
    LayerLoss,
    MeasuredLayers,
    Measurement,
    Memory,
    Numerics,
    OutputAccuracy,
    Place,
    ProgramTensor,
    Shortfall,
    StageError,
)
from pytest_delegation.core.options import Options
from pytest_delegation.core.result import Change, ExampleTensor, Fix, Result
from pytest_delegation.report import json, markdown, terminal
from pytest_delegation.report.baseline.compare import Lookup, hold_against
from pytest_delegation.report.run import Entry, Report

U55 = resolve_target("ethos-u55-128")
HOSTILE = "<script>alert(1)</script> | ``` `x` ../größe </details> **b**"


def entry(name="test_a", layout="given", **fields):
    defaults = {
        "nodeid": f"test_m.py::{name}[ethos-u55-128-{layout}]",
        "test": f"test_m.py::{name}",
        "index": 0,
        "outcome": "passed",
        "message": None,
        "target": "ethos-u55-128",
        "device": "NPU",
        "layout": layout,
        "status": "delegated",
        "model": "Net",
        "delegates": 1,
        "why_not_checked": {},
        "accuracy_limits": {"min_sqnr": 3.0},
        "warning_codes": ("poor-sqnr",) * len(fields.get("warnings", ())),
    }
    fields = defaults | fields
    # A later release may write a status that this one lacks.
    known = {str(status): status for status in Status}
    return Entry(**fields | {"status": known.get(fields["status"], fields["status"])})


def fallback(name="test_a", layout="given", text="x = self.pool(x)", **fields):
    return entry(
        name,
        layout,
        status="fallback",
        outcome="failed",
        cpu_ops=(CpuOp(op="aten.sort.default", module=text, source="m.py:1", source_line=text),),
        graph=(
            GraphNode(kind="delegate", label="delegate", detail="1 convolution", inputs=()),
            GraphNode(kind="cpu", label="aten.sort.default", detail=text, inputs=(0,)),
        ),
        **fields,
    )


def accuracy(sqnr_db, *, proves_little=False, values=10_000, text="head", **fields):
    output = OutputAccuracy(
        output=0, part=None, sqnr_db=sqnr_db, values=values, proves_little=proves_little
    )
    layer = LayerLoss(op="aten.cat.default", module=text, module_class="Head", sqnr_db=1.0)
    layer = replace(layer, output_sqnr_db=1.0)
    defaults = {"data": "evaluation", "samples": 10, "agreement": 0.9, "worst_layers": (layer,)}
    defaults["has_classes"] = True
    defaults["layers"] = (LayerLoss(op="input x", sqnr_db=40.0, output_sqnr_db=50.0), layer)
    return Accuracy(sqnr_db=sqnr_db, outputs=(output,), **defaults | fields)


def costing(name="test_a", layout="given", cycles=2000, ram=4000, text="stem", **fields):
    """With every figure. The layer `text` has all cycles but 100."""
    place = {"op": "conv2d", "module_class": "Conv2d", "source": "m.py:7", "source_line": text}
    defaults = {
        "estimates": Estimates(
            sram_bytes=1024, flash_bytes=512, dram_bytes=0, cycles=cycles, per_delegate=()
        ),
        "memory": Memory(ram_bytes=ram, pte_bytes=3000, planned_bytes=100),
        "accuracy": accuracy(40.0, text=text),
        "layers": (
            LayerCost(**place, module=text, cycles=cycles - 100, sram_bytes=900, weight_bytes=400),
            LayerCost(op="linear", module="head", cycles=100, sram_bytes=50, weight_bytes=80),
        ),
    }
    return entry(name, layout, **defaults | fields)


def against(before, after, *, updating=False, **options):
    """`after`, held against a baseline that recorded `before`, if that is not None."""
    recorded = before and Recorded(figures_of(before), {"executorch": "1.1.0", "torch": "2.10.0"})
    lookup = Lookup(
        entry=recorded,
        versions={"executorch": "1.6.0", "torch": "2.10.0+cpu"},
        command=f"pytest {after.test} --delegation-update-baseline",
        updating=updating,
    )
    result = hold_against(after, lookup, Options(**options))
    return replace(result, outcome="passed" if result.status == "delegated" else "failed")


def run_of(*entries, complete=True, versions=None, **fields):
    return Report(entries, complete=complete, versions=versions or {}, **fields)


def as_page(renderer, run):
    text = renderer.render(run)
    return MarkdownIt().enable("table").render(text) if renderer is markdown else text


def as_text(renderer, run):
    if renderer is terminal:
        return " ".join(" ".join(terminal.render(run, verbose=True)).split())
    if renderer is json:
        return json.render(run)
    return BeautifulSoup(as_page(renderer, run), "html.parser").get_text()
