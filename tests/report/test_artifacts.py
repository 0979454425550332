import pytest

from pytest_delegation.report.artifacts import _OUR_FILES
from records import HOSTILE
from support import replay
from tiny_models import Sorts, image, miscompiled, nicked


@pytest.mark.real
@pytest.mark.plumbing
@pytest.mark.essential
def test_files_of_a_pass_and_of_a_failure(run, pytester):
    code = f"""
        @once
        @pytest.mark.parametrize("text", [{HOSTILE!r}])
        @pytest.mark.parametrize("model", [Conv, Sorts])
        def test_a(delegation, model, text): delegation.check(model(), image())
    """
    run(code)
    cases = run(None, "--delegation-artifacts=kept").cases
    folders = [pytester.path / "kept" / case["artifacts"] for case in cases]
    assert sorted(folders) == sorted((pytester.path / "kept").iterdir())
    passed, failed = ({file.name for file in folder.iterdir()} for folder in folders)
    graphs = {f"graph_{name}.txt" for name in ("exported", "quantized", "lowered", "serialized")}
    assert passed == {"model.pte", "delegate_0.tosa", "vela.log", *graphs}
    assert failed - passed == {"failure.txt", "program.pt2", "inputs.pt", "repro.py"}
    assert "Network summary" in (folders[0] / "vela.log").read_text()
    assert all(map(_OUR_FILES.fullmatch, failed))


def test_a_rerun_removes_its_own_files_and_no_others(run, pytester):
    code = "@once\ndef test_a(delegation): delegation.check({}(), image())"
    (case,) = run(code.format("Sorts"), "--delegation-artifacts=kept").cases
    folder = pytester.path / "kept" / case["artifacts"]
    assert (folder / "failure.txt").exists()
    (folder / "runs").mkdir()
    for name in ("notes.txt", "repro_edited.py", "runs/model.pte", "delegate_7.tosa"):
        (folder / name).write_text(name)
    run(code.format("Conv"), "--delegation-artifacts=kept").result.assert_outcomes(passed=1)
    left = {str(file.relative_to(folder)) for file in folder.rglob("*.*")}
    assert left == {"notes.txt", "repro_edited.py", "runs/model.pte"}


@pytest.mark.parametrize(
    ("build", "layout", "message"),
    [
        (lambda: (Sorts(), image()), "crop_slice", "fallback: on the CPU: aten.sort.default"),
        pytest.param(
            miscompiled, "given", "mismatch: output 0 is off by", marks=pytest.mark.plumbing
        ),
        (nicked, "given", "no tensor holds the values of aten.conv2d.default in nicked"),
    ],
    ids=["fallback", "mismatch", "layer"],
)
def test_repro_needs_upstream_alone(check, tmp_path, build, layout, message):
    result = check(*build(), layout=layout, artifacts=tmp_path)
    done = replay(tmp_path, "inject")
    assert done.returncode == 1
    assert message in done.stderr
    assert f"input strides: [{result.inputs[0].strides}]" in done.stdout
