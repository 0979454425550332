"""Made-up records for the renderers, which read nothing else."""

from pytest_delegation.records.result import Accuracy, CpuOp, GraphNode, LayerLoss, OutputAccuracy
from pytest_delegation.report.run import Entry, Run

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
    }
    return Entry(**defaults | fields)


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


def accuracy(sqnr_db, *, proves_little=False, text="head", **fields):
    output = OutputAccuracy(output=0, part=None, sqnr_db=sqnr_db, proves_little=proves_little)
    layer = LayerLoss(op="aten.cat.default", module=text, module_class="Head", sqnr_db=1.0)
    defaults = {"data": "evaluation", "samples": 10, "agreement": 0.9, "worst_layers": (layer,)}
    return Accuracy(sqnr_db=sqnr_db, outputs=(output,), **defaults | fields)


def run_of(*entries, complete=True):
    return Run(entries, complete=complete, versions={})
