"""`assert_fully_delegated`, on what a plain export script makes."""

import copy
import random
import sys

import pytest
import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower

import plain_recipe
from pytest_delegation import DelegationError, DelegationSetupError, EthosU, assert_fully_delegated
from support import ROOT, flatc_found, ops
from tiny_models import Branches, Conv, Split, image

pytestmark = pytest.mark.real

U55 = "ethos-u55-128"
FORMS = pytest.mark.parametrize("form", ["edge", "executorch", "pte"])


@pytest.fixture(scope="module")
def forms_of(tmp_path_factory):
    def forms_of(make_edge):
        pte = tmp_path_factory.mktemp("own") / "model.pte"
        with flatc_found():
            edge = make_edge()
            executorch = copy.deepcopy(edge).to_executorch()
        pte.write_bytes(executorch.buffer)
        return {"edge": edge, "executorch": executorch, "pte": pte}

    return forms_of


@pytest.fixture(scope="module")
def split(forms_of):
    class Sorted(Split):
        def forward(self, x):
            return self.head(self.conv(x).sort().values)

    return forms_of(lambda: plain_recipe.lower(Sorted(), image(), U55))


@pytest.fixture(scope="module")
def integer(forms_of):
    return forms_of(lambda: plain_recipe.lower(Conv(), image(), U55, quantized_io=True))


def failure(program, **options):
    with pytest.raises(DelegationError) as caught:
        assert_fully_delegated(program, **{"target": U55} | options)
    return caught.value.result


@FORMS
@pytest.mark.essential
def test_cpu_op_and_allow(split, form):
    result = failure(split[form])
    assert (result.delegates, len(result.cpu_ops)) == (2, 1)
    assert result.cpu_ops[0].op.startswith("aten.")
    allow = {result.cpu_ops[0].op: 1}
    assert assert_fully_delegated(split[form], target=U55, allow=allow).status == "delegated"
    assert len(failure(split[form], allow=allow, quantized_io=True).cpu_ops) == 3


@FORMS
def test_integer_program(integer, form):
    assert assert_fully_delegated(integer[form], target=U55, quantized_io=True).delegates == 1


@FORMS
@pytest.mark.parametrize("target", ["xnnpack", "ethos-u55-256"])
def test_delegate_for_something_else_is_a_fallback(integer, form, target):
    result = failure(integer[form], target=target)
    assert (result.status, ops(result)) == ("fallback", ["delegate.EthosUBackend"])


BOARD = {
    "system_config": "Doorbell_U55",
    "memory_mode": "Shared_Sram",
    "config_ini": str(ROOT / "example_models/board.ini"),
    "extra_flags": ["--optimise", "Size"],
}


@pytest.fixture(scope="module")
def for_a_board(forms_of):
    return forms_of(lambda: plain_recipe.lower(Conv(), image(), U55, **copy.deepcopy(BOARD)))


@FORMS
@pytest.mark.parametrize(
    "board", [{}, BOARD, {"extra_flags": ["--optimise=Size", "--verbose-operators"]}]
)
def test_settings_that_agree_or_were_not_given(for_a_board, form, board):
    assert assert_fully_delegated(for_a_board[form], target=EthosU(U55, **board)).delegates == 1


@FORMS
@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ({"memory_mode": "Sram_Only"}, "--memory-mode=Shared_Sram, not with --memory-mode=Sram_O"),
        ({"system_config": "Ethos_U55_Deep_Embedded"}, "with --system-config=Doorbell_U55, not"),
        ({"config_ini": "Arm/vela.ini"}, "board.ini, not with Arm/vela.ini"),
        ({"extra_flags": ["--optimise=Performance"]}, "with --optimise=Size, not with"),
        ({"extra_flags": ["--arena-cache-size=9"]}, "without --arena-cache-size=9"),
    ],
)
def test_every_given_setting_is_compared(for_a_board, form, setting, reason):
    (op,) = failure(for_a_board[form], target=EthosU(U55, **BOARD | setting)).cpu_ops
    assert reason in op.reason


def test_an_ini_file_is_known_by_its_content(for_a_board, tmp_path):
    text = (ROOT / "example_models/board.ini").read_text()
    (tmp_path / "copy.ini").write_text(text, newline="\r\n")
    (tmp_path / "board.ini").write_text(text.replace("core_clock=", "core_clock=1"))
    assert_fully_delegated(for_a_board["pte"], target=EthosU(U55, config_ini=tmp_path / "copy.ini"))
    failure(for_a_board["pte"], target=EthosU(U55, config_ini=tmp_path / "board.ini"))


@FORMS
def test_only_its_run_needs_vela(integer, form, monkeypatch):
    monkeypatch.setitem(sys.modules, "ethosu.vela", None)
    options = {"target": U55, "numerics": "off"}
    assert assert_fully_delegated(integer[form], max_pte=10**6, **options).delegates == 1
    with pytest.raises(DelegationSetupError, match=r"max_ram cannot be checked.*not here"):
        assert_fully_delegated(integer[form], max_ram=10**6, **options)
    with pytest.raises(DelegationSetupError, match=r"was not run.*pip install ethos-u-vela"):
        assert_fully_delegated(integer[form], target=U55)


def test_a_delegate_that_takes_floats_has_no_quantized_io(forms_of):
    program = torch.export.export(Conv(), (image(),))
    forms = forms_of(
        lambda: to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    )
    for form in forms.values():
        assert assert_fully_delegated(form, target="xnnpack").status == "delegated"
        error = failure(form, target="xnnpack", quantized_io=True).error
        assert "takes or returns floats: input 0, output 0." in error.message


def test_every_method_and_branch_is_judged(forms_of):
    spec, x = EthosUCompileSpec(U55), image()
    programs = {
        "forward": torch.export.export(plain_recipe.quantize(Conv(), x, spec), (x,)),
        "other": torch.export.export(Branches(), (x,)),
    }
    partitioners = {"forward": [EthosUPartitioner(spec)], "other": []}
    forms = forms_of(lambda: to_edge_transform_and_lower(programs, partitioner=partitioners))
    for program in forms.values():
        result = failure(program)
        assert result.methods_without_delegate == ("other",)
        assert ops(result).count("higher_order.cond") == 1
        assert any(op.startswith("aten.cos") for op in ops(result))


@pytest.mark.parametrize("length", [0, 7, 40, 600, -200, -1])
def test_truncated_file(integer, tmp_path, length):
    (tmp_path / "cut.pte").write_bytes(integer["pte"].read_bytes()[:length])
    with pytest.raises(DelegationSetupError, match=r"cut.pte is (a truncated|not an ExecuTorch)"):
        assert_fully_delegated(str(tmp_path / "cut.pte"), target=U55)


@pytest.mark.parametrize(
    ("program", "message"),
    [(__file__, "not an ExecuTorch .pte"), ("absent.pte", "Cannot read"), (Conv(), "not Conv")],
)
def test_foreign_things(program, message):
    with pytest.raises(DelegationSetupError, match=message):
        assert_fully_delegated(program, target=U55)


class Remembers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("state", torch.zeros(2, 4))

    def forward(self, x):
        self.state.copy_(x)
        return x + x


def test_a_program_that_updates_a_buffer(forms_of):
    program = torch.export.export(Remembers(), (torch.randn(2, 4),))
    forms = forms_of(
        lambda: to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    )
    for form in forms.values():
        result = assert_fully_delegated(form, target="xnnpack", allow={"aten.copy": 1})
        assert (result.delegates, "aten::copy_" in result.kernels) == (1, True)


def test_a_program_that_cannot_be_serialized_does_not_pass(integer, monkeypatch):
    def refuse(edge):
        raise RuntimeError("Missing out variants")

    monkeypatch.setattr(type(integer["edge"]), "to_executorch", refuse)
    result = failure(integer["edge"])
    assert (result.error.stage, result.delegates) == ("serialize", 1)
    assert "pass what your own to_executorch() returns" in result.error.message


def test_a_bug_of_ours_is_no_damaged_file(integer, monkeypatch):
    monkeypatch.setattr("pytest_delegation.checks.costs.planned_bytes", lambda program: [][0])
    with pytest.raises(DelegationSetupError, match="This is a bug in pytest-delegation") as caught:
        assert_fully_delegated(integer["pte"], target=U55)
    assert "damaged" not in str(caught.value)


@pytest.mark.plumbing
def test_a_damaged_file_is_no_bug_of_ours(split, tmp_path):
    sound, generator = split["pte"].read_bytes(), random.Random(0)
    messages = []
    for _ in range(60):
        damaged = bytearray(sound)
        damaged[generator.randrange(8, 2500)] ^= 1 << generator.randrange(8)
        (tmp_path / "model.pte").write_bytes(damaged)
        with pytest.raises((DelegationError, DelegationSetupError)) as caught:
            assert_fully_delegated(tmp_path / "model.pte", target=U55)
        messages.append(str(caught.value))
    assert not [text for text in messages if "bug in pytest-delegation" in text]
    assert any("truncated or damaged" in text for text in messages)
