"""The `delegation` fixture among pytest's own features."""

import pytest

pytestmark = pytest.mark.plumbing


def test_result_and_error(run):
    done = run("""
        import dataclasses
        @once
        def test_a(delegation):
            result = delegation.check(Conv(), image().numpy())
            assert (delegation.target, delegation.layout) == ("ethos-u55-128", "given")
            assert (result.status, result.model, result.delegates) == ("delegated", "Conv", 1)
            with pytest.raises(dataclasses.FrozenInstanceError):
                result.status = "error"
            with pytest.raises(AssertionError) as caught:
                delegation.check(Sorts(), (image(),))
            assert caught.value.result.cpu_ops[0].op == "aten.sort.default"
    """)
    done.result.assert_outcomes(passed=1)
    assert [(c["index"], c["status"]) for c in done.cases] == [(0, "delegated"), (1, "fallback")]


@pytest.mark.real
@pytest.mark.essential
def test_failure_shows_the_diagnosis_alone_and_works_with_lf(run):
    code = """
        @once
        @pytest.mark.parametrize("model", [Conv, Sorts])
        class TestModels:
            def test_a(self, delegation, model): delegation.check(model(), image())
    """
    done = run(code, "-q", "--log-level=DEBUG")
    done.result.assert_outcomes(passed=1, failed=1)
    assert "Sorts is not fully delegated to ethos-u55-128 (layout: given)" in done.output
    assert "Captured" not in done.output
    assert len(done.result.outlines) < 24
    assert [case["model"] for case in run(None, "--lf").cases] == ["Sorts"]
    assert [case["model"] for case in run(None, "-k", "Conv and given").cases] == ["Conv"]


@pytest.mark.parametrize("xfail", ["", "@pytest.mark.xfail"])
@pytest.mark.parametrize(
    ("test", "message"),
    [
        ("@once\ndef test_a(delegation): pass", "Nothing was checked"),
        ("@once\ndef test_a(): pass", "Nothing was checked"),
        ("def test_a(delegation): pass", "needs the marker"),
        ("@once\ndef test_a(delegation): delegation.check(Conv, image())", "nn.Module instance"),
        (
            "@once\ndef test_a(delegation):\n"
            "    with pytest.raises(DelegationSetupError): delegation.check(Conv(), ())",
            "hid a setup error",
        ),
        (
            "@once\nclass TestOld(__import__('unittest').TestCase):\n"
            "    def test_a(self): Conv()(image())",
            "cannot check a unittest.TestCase method",
        ),
        (
            "@pytest.mark.parametrize('n', [pytest.param(1, marks=once)])\n"
            "def test_a(n): Conv()(image())",
            "inside pytest.param",
        ),
    ],
)
def test_misuse_fails_even_under_xfail(run, test, message, xfail):
    done = run(f"{xfail}\n{test}")
    assert done.result.ret == pytest.ExitCode.TESTS_FAILED
    assert message in done.output
    assert all(case["outcome"] == "failed" for case in done.cases)


def test_marker_in_a_param_sets_limits_but_not_cases(run):
    done = run("""
        pytestmark = once
        @pytest.mark.parametrize("n", [
            pytest.param(0, id="allowed", marks=marked(allow={"aten.sort": 1})),
            pytest.param(0, id="moved", marks=marked(layouts=["given", "permute"])),
        ])
        def test_a(delegation, n): delegation.check(Sorts(), image())
    """)
    assert done.case("allowed")["outcome"] == "passed"
    assert "inside pytest.param" in done.case("moved")["message"]


def test_every_case_sees_the_same_random_values_and_leaves_the_state_alone(run):
    done = run("""
        import random, numpy as np
        def draw(): return random.random(), np.random.rand(), torch.rand(1).item()
        def seed(): random.seed(5); np.random.seed(5); torch.manual_seed(5)
        seen = set()
        @pytest.fixture(scope="module")
        def wide(): draw(); seed()
        @pytest.fixture
        def own(): return draw()

        @marked("ethos-u55-128")
        def test_a(own, wide):
            seen.add((own, draw()))
            pytest.skip("only the values matter")
        def test_after():
            ((in_fixture, in_body),) = seen
            assert in_fixture != in_body
            found = draw(); seed()
            assert found == draw()
    """)
    done.result.assert_outcomes(passed=1, skipped=9)
