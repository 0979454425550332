"""The private names of upstream that the package uses. A failure here means that one has moved."""

import inspect
import itertools
import os
import re
import sys
from contextlib import ExitStack, contextmanager

import pytest
import torch
from executorch.backends.arm import arm_vela
from executorch.backends.arm.ethosu import EthosUBackend
from executorch.backends.arm.tosa import backend as tosa_backend
from executorch.exir import EdgeProgramManager
from executorch.exir.backend.utils import WhyNoPartition, WhyNoPartitionReporter
from executorch.exir.program import _program
from executorch.exir.tensor import dim_order_from_stride
from torch._dynamo.guards import PyExprCSEPass
from torch.export import _trace
from torchao.quantization.pt2e import quantize_pt2e
from torchao.quantization.pt2e.observer import HistogramObserver

from pytest_delegation.backends.ethos_u.patches import (
    delegates_reported,
    nodes_reported,
    vela_replaced,
)
from pytest_delegation.backends.ethos_u.vela_config import default_vela_section
from pytest_delegation.engine import shortcuts
from pytest_delegation.engine.own_function import watch
from pytest_delegation.graphs.flatc import flatc_found
from pytest_delegation.graphs.rejections import rejections_noted
from pytest_delegation.inputs.dim_order import dim_order_of
from pytest_delegation.plugin.capture.module_calls import module_calls_through
from pytest_delegation.plugin.options import unknown_ini_keys

pytestmark = pytest.mark.real


def patched_things():
    return [
        arm_vela.vela,
        quantize_pt2e.prepare,
        quantize_pt2e._convert_to_reference_decomposed_fx,
        _program._gen_edge_manager_for_partitioners,
        torch.export.ExportedProgram.run_decompositions,
        EdgeProgramManager.to_executorch,
        torch.fx.Node.replace_all_uses_with,
        tosa_backend.process_call_function,
        EthosUBackend._compile_tosa_flatbuffer,
        WhyNoPartitionReporter.report_reject,
        WhyNoPartition.__call__,
        torch.nn.Module.__call__,
        _trace._export,
        os.environ.get("FLATC_EXECUTABLE"),
        PyExprCSEPass.count,
        PyExprCSEPass.replace,
        torch.fx.graph_module._forward_from_src,
        HistogramObserver._non_linear_param_search,
    ]


def test_every_patch_applies_and_is_undone(monkeypatch):
    monkeypatch.delenv("FLATC_EXECUTABLE", raising=False)
    before = patched_things()
    with ExitStack() as patches:
        patches.enter_context(vela_replaced(print))
        patches.enter_context(delegates_reported(print))
        patches.enter_context(nodes_reported(print))
        patches.enter_context(watch.QuantizationWatch().watching())
        patches.enter_context(watch.lowerings_reported(print))
        patches.enter_context(watch.serializations_reported(print))
        patches.enter_context(rejections_noted())
        patches.enter_context(module_calls_through(print))
        patches.enter_context(flatc_found())
        patches.enter_context(shortcuts.guards_not_optimized())
        patches.enter_context(shortcuts.forward_compiled_on_use())
        patches.enter_context(shortcuts.range_searches_kept({}))
        assert all(old != new for old, new in zip(before, patched_things(), strict=True))
    assert patched_things() == before


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        (EthosUBackend._compile_tosa_flatbuffer, ["tosa_flatbuffer", "compile_spec"]),
        (WhyNoPartitionReporter.report_reject, ["self", "node", "reason"]),
        (WhyNoPartition.__call__, ["self", "node", "reason"]),
        (PyExprCSEPass.count, ["self", "exprs"]),
        (PyExprCSEPass.replace, ["self", "expr"]),
    ],
)
def test_signatures(function, parameters):
    assert list(inspect.signature(function).parameters) == parameters


def test_the_backend_calls_vela_through_its_module():
    assert "vela.main(" in inspect.getsource(arm_vela.vela_compile)


def test_dim_order_is_executorchs():
    for order in itertools.permutations(range(4)):
        strides = torch.empty(2, 1, 3, 4).permute(order).stride()
        assert dim_order_of(strides) == dim_order_from_stride(strides)


def test_default_vela_sections():
    assert default_vela_section("ethos-u55-128", "Memory_Mode") == "Shared_Sram"
    assert "U85" in default_vela_section("ethos-u85-128", "System_Config")


def test_unknown_ini_keys(pytester):
    pytester.makeini("[pytest]\ndelegation_target = xnnpack\nmisspelt = 1")
    assert unknown_ini_keys(pytester.parseconfig()) == ["misspelt"]


def test_a_deferred_forward_still_runs():
    with shortcuts.forward_compiled_on_use():
        traced = torch.fx.symbolic_trace(lambda x: x + 1)
    assert traced(1) == 2


def test_the_range_search_reads_only_what_its_key_holds():
    methods = {"_non_linear_param_search", "_compute_quantization_error", "_get_norm"}
    source = "".join(inspect.getsource(getattr(HistogramObserver, name)) for name in methods)
    read = set(re.findall(r"self\.(\w+)", source)) - methods
    assert read == {"histogram", "min_val", "max_val", "bins", "dst_nbins"}


def test_a_kept_range_is_the_searched_one():
    def parameters(data, dtype):
        observer = HistogramObserver(dtype=dtype)
        observer(data)
        return [value.item() for value in observer.calculate_qparams()]

    x, known = torch.randn(4000) ** 3, {}
    cases = [(x, torch.int8), (x.flip(0), torch.int8), (x * 2, torch.int8), (x, torch.int16)]
    with shortcuts.range_searches_kept(known):
        kept = [parameters(*case) for case in cases]
    assert kept == [parameters(*case) for case in cases]
    assert len(known) == 3


SHORTCUT_TARGETS = [
    (PyExprCSEPass, "count"),
    (PyExprCSEPass, "replace"),
    (torch._dynamo.guards, "PyExprCSEPass"),
    (torch.fx.graph_module, "_forward_from_src"),
    (HistogramObserver, "_non_linear_param_search"),
]


@contextmanager
def all_shortcuts():
    with (
        shortcuts.guards_not_optimized(),
        shortcuts.forward_compiled_on_use(),
        shortcuts.range_searches_kept({}),
    ):
        yield


@pytest.mark.parametrize(("owner", "name"), SHORTCUT_TARGETS)
def test_a_shortcut_steps_aside_when_its_target_is_gone_or_changed(monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    with all_shortcuts():
        assert not hasattr(owner, name)

    def changed(new_parameter):
        pass

    monkeypatch.setattr(owner, name, changed, raising=False)
    with all_shortcuts():
        assert getattr(owner, name) is changed


def test_a_shortcut_steps_aside_when_its_module_is_gone(monkeypatch):
    count = PyExprCSEPass.count
    monkeypatch.setitem(sys.modules, "torch._dynamo.guards", None)
    with shortcuts.guards_not_optimized():
        assert PyExprCSEPass.count is count
