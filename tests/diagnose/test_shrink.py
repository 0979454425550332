"""A failing program is cut down to the ops at fault."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import injected_fault
from installed import EXECUTORCH
from pytest_delegation.diagnose.shrink import fewest
from support import describe_failure, main, only_on, replay
from tiny_models import Conv, CrashesVela, image

HINT = "run again with --delegation-shrink"
depths = pytest.mark.parametrize("depth", [8, pytest.param(30, marks=pytest.mark.slow)])


class Deep(nn.Module):
    """Its 7th layer is the one given."""

    def __init__(self, depth, **odd):
        super().__init__()
        kinds = (lambda: nn.Conv2d(3, 3, 1), lambda: nn.Hardtanh(-9, 9))
        layers = [(f"layer{n}", kinds[n % 2]()) for n in range(depth)]
        layers[6] = odd.popitem()
        for name, layer in layers:
            self.add_module(name, layer)
        self.eval()

    def forward(self, x):
        for layer in self.children():
            x = layer(x)
        return x


class DeepWithCrash(Deep):
    def forward(self, x):
        for n, layer in enumerate(self.children()):
            x = layer(x)
            if n == 6:
                empty = x[:, :0].relu()
        return x, empty


class PoolsWithoutStride(Conv):
    def forward(self, x):
        return nn.functional.max_pool2d(self.conv(x), 2)


@given(st.integers(1, 80), st.data())
def test_exactly_the_needed_items_are_kept_in_few_tries(count, data):
    needed = data.draw(st.sets(st.integers(0, count - 1), min_size=1, max_size=3))
    tries = []

    def holds(items):
        tries.append(items)
        return needed <= set(items)

    assert fewest(tuple(range(count)), holds) == tuple(sorted(needed))
    assert len(tries) <= (14 if len(needed) == 1 else 60)


@pytest.mark.skipif(EXECUTORCH < (1, 6), reason="older releases refuse the empty slice")
@pytest.mark.slow
@depths
def test_a_crash_of_vela_shrinks(check, depth):
    result = check(DeepWithCrash(depth, odd=nn.Tanh()), image(), numerics="off", shrink=True)
    assert "SIGSEGV" in result.error.message
    assert len(result.shrunk.ops) <= 3 < depth <= result.shrunk.ops_before
    assert "empty = x[:, :0].relu()" in describe_failure(result)


@pytest.mark.skipif(EXECUTORCH < (1, 6), reason="older releases refuse the empty slice")
def test_an_error_that_names_no_op_points_to_the_flag(check):
    assert HINT in describe_failure(check(CrashesVela(), image()))


@only_on((1, 1))
def test_an_error_in_a_pass_names_its_line_and_needs_no_flag(check):
    text = describe_failure(check(PoolsWithoutStride(), image()))
    assert ("max_pool2d(self.conv(x), 2)" in text, HINT in text) == (True, False)


@pytest.mark.plumbing
@depths
def test_an_error_shrinks_to_a_repro_of_its_own(check, tmp_path, depth):
    result = check(Deep(depth, odd=nn.RReLU()), image(), shrink=True, artifacts=tmp_path / "case")
    assert result.status == "error"
    assert len(result.shrunk.ops) <= 3
    assert "odd" in {place.module for place in result.shrunk.places}
    assert HINT not in describe_failure(result)

    files = {file.name: file.read_bytes() for file in (tmp_path / "case").iterdir()}
    assert b"layer0" not in b"".join(files.values())
    replayed = replay(tmp_path / "case")
    assert replayed.returncode
    assert "Missing out variants" in replayed.stderr


@pytest.mark.plumbing
@depths
@pytest.mark.essential
def test_a_mismatch_shrinks(check, depth):
    injected_fault.inject()
    result = check(Deep(depth, miscompiled=nn.Conv2d(3, 3, 1)), image(), shrink=True)
    assert result.status == "mismatch"
    assert [(p.op, p.module) for p in result.shrunk.places] == [
        ("aten.conv2d.default", "miscompiled")
    ]


@pytest.mark.plumbing
def test_a_missed_budget_is_not_shrunk(check):
    assert check(Conv(), image(), max_cycles=1, shrink=True).shrunk is None


@pytest.mark.real
@pytest.mark.plumbing
def test_the_flag_and_the_command_shrink(run, pytester, capsys):
    code = """
        @once
        def test_it(delegation):
            delegation.check(Sorts(), image())

        def build():
            return Sorts(), image()
    """
    (case,) = run(code, "--delegation-shrink").cases
    assert (case["shrunk"]["ops"], case["shrunk"]["ops_before"]) == (["aten.sort.default"], 2)
    assert "tiny_models.py:" in case["shrunk"]["source"]
    options = ["--target=ethos-u55-128", "--layouts=given", "--shrink", "--fixes=off"]
    capsys.readouterr()
    assert main(["check", "test_user.py:build", *options]) == 1
    printed = capsys.readouterr().out
    assert "It fails in the same way with only 1 of its 2 ops:" in printed
    assert "Tried" not in printed
