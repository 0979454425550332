"""An `ExportedProgram` in place of a module."""

import linecache
import runpy
from dataclasses import replace

import pytest
import torch

from pytest_delegation import DelegationSetupError
from tiny_models import Conv, Sorts, TwoInTwoOut, image

pytestmark = pytest.mark.plumbing


def test_findings_are_those_of_its_module(check):
    model, x = Sorts(), image()
    program = torch.export.export(model, (x,))
    of_program, of_module = (
        check(*given, layout="permute") for given in [(program, None), (model, x)]
    )
    assert (of_program.model, of_program.status) == ("Sorts", "fallback")
    assert replace(of_program, reused=False, not_cached=None) == replace(of_module, reused=False)


def test_example_inputs_are_the_default_and_can_be_replaced(check):
    x, y = image().to(memory_format=torch.channels_last), image(channels=4)
    program = torch.export.export(TwoInTwoOut(), (x,), {"y": y})
    own, given = check(program, None), check(program, image(), kwargs={"y": y})
    assert (own.status, given.status) == ("delegated", "delegated")
    assert [tensor.strides for tensor in own.inputs] == [x.stride(), y.stride()]
    assert given.inputs[0].is_canonical


def test_program_without_example_inputs(check):
    program = torch.export.export(Conv(), (image(),))
    program.example_inputs = None
    with pytest.raises(DelegationSetupError, match="holds no example inputs"):
        check(program, None)


def test_saved_program_quotes_the_line_that_was_exported(check, tmp_path):
    source = tmp_path / "net.py"
    source.write_text(
        "from tiny_models import Conv\n"
        "class Net(Conv):\n"
        "    def forward(self, x):\n"
        "        return self.conv(x).cumprod(1)\n"
    )
    program = torch.export.export(runpy.run_path(str(source))["Net"](), (image(),))
    torch.export.save(program, tmp_path / "net.pt2")
    source.write_text("# edited since\n" * 9)
    linecache.clearcache()
    (op,) = check(torch.export.load(tmp_path / "net.pt2"), None).cpu_ops
    assert (op.source, op.source_line) == (f"{source}:4", "return self.conv(x).cumprod(1)")
