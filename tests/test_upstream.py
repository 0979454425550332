"""The private names of upstream that the package uses. A failure here means that one has moved."""

import inspect
import itertools
import os
import pickle
import pkgutil
import re
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from executorch.backends.arm import arm_vela
from executorch.backends.arm.ethosu import EthosUBackend
from executorch.exir.backend.utils import WhyNoPartition, WhyNoPartitionReporter
from executorch.exir.tensor import dim_order_from_stride
from torch._dynamo.guards import PyExprCSEPass
from torch._subclasses import FakeTensorMode
from torchao.quantization.pt2e import HistogramObserver

from pytest_delegation.backends.ethos_u.vela_config import default_vela_section
from pytest_delegation.execute.layouts import dim_order_of
from pytest_delegation.plugin.options import unknown_ini_keys
from pytest_delegation.upstream import (
    arm,
    export_script,
    module_calls,
    opened_files,
    redirected_writes,
    shortcuts,
)
from pytest_delegation.upstream.messages import cause_in
from support import flatc_found

pytestmark = pytest.mark.real


PATCHES = [
    arm.convolutions_in_int64,
    lambda: arm.delegates_reported(print),
    lambda: arm.nodes_reported(print),
    lambda: arm.preprocess_through(print),
    lambda: arm.vela_replaced(print),
    lambda: export_script.exports_through(print),
    lambda: export_script.lowerings_reported(print),
    export_script.modules_without_guards,
    lambda: export_script.partitions_reported(print),
    lambda: export_script.quantizer_changed(print),
    lambda: export_script.quantizing_through(print, print),
    export_script.rejections_noted,
    lambda: export_script.serializations_reported(print),
    lambda: module_calls.module_calls_through(print),
    opened_files.files_noted,
    redirected_writes.writes_redirected,
    lambda: shortcuts.fake_results_kept("a target"),
    shortcuts.forward_compiled_on_use,
    shortcuts.histograms_searched_in_numpy,
    shortcuts.guards_not_optimized,
    shortcuts.operators_listed_once,
]
# Every patch names its target as "module:Owner.name", so a new one cannot go untested.
TARGETS = sorted(
    {
        target
        for file in Path(arm.__file__).parent.glob("*.py")
        for target in re.findall(r'"([\w.]+:[\w.]+)"', file.read_text())
    }
    - {"module:Owner.name"}
)


@pytest.mark.essential
def test_every_patch_applies_and_is_undone():
    def originals():
        return {target: pkgutil.resolve_name(target) for target in TARGETS}

    before, changed = originals(), set()
    for apply in PATCHES:
        with apply():
            changed |= {target for target, now in originals().items() if now != before[target]}
        assert originals() == before
    assert sorted(changed) == TARGETS


def test_flatc_is_found_only_meanwhile(monkeypatch):
    monkeypatch.delenv("FLATC_EXECUTABLE", raising=False)
    with flatc_found():
        assert Path(os.environ["FLATC_EXECUTABLE"]).is_file()
    assert "FLATC_EXECUTABLE" not in os.environ


def test_a_used_quantizer_is_copied_without_its_nodes():
    node = torch.fx.Graph().placeholder("x")
    quantizer = SimpleNamespace(annotated=[node])
    copied = export_script.copy_of_quantizer(quantizer)
    assert (copied.annotated is not quantizer.annotated, copied.annotated[0] is node) == (
        True,
        True,
    )
    assert not hasattr(node, "__deepcopy__")


@pytest.mark.parametrize(
    ("fail", "cause"),
    [
        (lambda: torch.ones(2, 3).t().view(6), "view_strides"),
        (lambda: torch.nn.BatchNorm1d(3)(torch.ones(1, 3)), "training_mode"),
        (lambda: torch.empty(2**60, dtype=torch.int8), "out_of_memory"),
    ],
)
def test_torchs_messages_have_their_causes(fail, cause):
    """The tests of fixes and of known faults get the other rows from ExecuTorch and Vela."""
    with pytest.raises((RuntimeError, ValueError)) as raised:
        fail()
    assert cause_in(str(raised.value)) == cause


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
        # Pickling asks for the code that `recompile` returns.
        copied = pickle.loads(pickle.dumps(traced))
    assert (traced(1), copied(1), "x + 1" in traced.code) == (2, 2, True)


@pytest.mark.parametrize("seed", range(6))
def test_the_histogram_search_ends_as_upstreams_does(seed):
    torch.manual_seed(seed)
    observer = HistogramObserver()
    observer(torch.randn(10 ** (1 + seed % 5)) ** (1 + seed) + seed % 2)
    expected = observer._non_linear_param_search()
    with shortcuts.histograms_searched_in_numpy():
        assert observer._non_linear_param_search() == expected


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
    (torch.fx.GraphModule, "recompile"),
    (FakeTensorMode, "_validate_cache_key"),
    (HistogramObserver, "_non_linear_param_search"),
    (torch._export.utils, "_materialize_cpp_cia_ops"),
]


@contextmanager
def all_shortcuts():
    with (
        shortcuts.guards_not_optimized(),
        shortcuts.forward_compiled_on_use(),
        shortcuts.operators_listed_once(),
        shortcuts.fake_results_kept("a target"),
        shortcuts.histograms_searched_in_numpy(),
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
