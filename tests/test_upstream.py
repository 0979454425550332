"""The private names of upstream that the package uses. A failure here means that one has moved."""

import inspect
import itertools
import os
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

from pytest_delegation.backends.ethos_u.lowering import (
    delegates_reported,
    nodes_reported,
    vela_replaced,
)
from pytest_delegation.backends.ethos_u.vela_config import default_vela_section
from pytest_delegation.diagnose.rescue.trials import quantizer_changed
from pytest_delegation.inputs.layouts import dim_order_of
from pytest_delegation.pipeline import known_lowering, shortcuts, watch
from pytest_delegation.placement.reasons import rejections_noted
from pytest_delegation.plugin.capture.activity import module_calls_through
from pytest_delegation.plugin.options import unknown_ini_keys
from support import flatc_found

pytestmark = pytest.mark.real


def patched_things():
    return [
        arm_vela.vela,
        quantize_pt2e.prepare,
        quantize_pt2e._fuse_conv_bn_,
        quantize_pt2e._convert_to_reference_decomposed_fx,
        _program._gen_edge_manager_for_partitioners,
        torch.export.ExportedProgram.run_decompositions,
        EdgeProgramManager.to_executorch,
        known_lowering.decorated_by(_program.to_edge).cell_contents,
        known_lowering.decorated_by(_program.to_edge_transform_and_lower).cell_contents,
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
        torch._export.utils._materialize_cpp_cia_ops,
        torch.fx.graph_module._forward_from_src,
    ]


def test_every_patch_applies_and_is_undone(monkeypatch):
    monkeypatch.delenv("FLATC_EXECUTABLE", raising=False)
    before = patched_things()
    with ExitStack() as patches:
        patches.enter_context(vela_replaced(print))
        patches.enter_context(delegates_reported(print))
        patches.enter_context(nodes_reported(print))
        patches.enter_context(watch.QuantizationWatch().watching())
        patches.enter_context(known_lowering.Chain(None, print).following())
        patches.enter_context(quantizer_changed(print))
        patches.enter_context(watch.lowerings_reported(print))
        patches.enter_context(watch.serializations_reported(print))
        patches.enter_context(rejections_noted())
        patches.enter_context(module_calls_through(print))
        patches.enter_context(flatc_found())
        patches.enter_context(shortcuts.guards_not_optimized())
        patches.enter_context(shortcuts.forward_compiled_on_use())
        patches.enter_context(shortcuts.operators_listed_once())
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


def test_an_operator_that_comes_with_an_import_is_still_listed(monkeypatch):
    composite_ops = torch._export.utils._collect_all_valid_cia_ops
    library = torch.library.Library("late", "DEF")
    with shortcuts.operators_listed_once():
        before = composite_ops()
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2, "CompositeImplicitAutograd")
        monkeypatch.setitem(sys.modules, "late_operators", sys)
        # The first call finds the new namespace, and the second its operator.
        found = composite_ops() | composite_ops()
    assert {op.name() for op in found - before} == {"late::twice"}


SHORTCUT_TARGETS = [
    (PyExprCSEPass, "count"),
    (PyExprCSEPass, "replace"),
    (torch._dynamo.guards, "PyExprCSEPass"),
    (torch.fx.graph_module, "_forward_from_src"),
    (torch._export.utils, "_materialize_cpp_cia_ops"),
]


@contextmanager
def all_shortcuts():
    with (
        shortcuts.guards_not_optimized(),
        shortcuts.forward_compiled_on_use(),
        shortcuts.operators_listed_once(),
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
