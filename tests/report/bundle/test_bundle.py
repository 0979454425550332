"""The bundles of `--delegation-bundle` and `--bundle`."""

import hashlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from executorch.devtools.bundled_program.serialize import (
    deserialize_from_flatbuffer_to_bundled_program,
)
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes import MemoryPlanningPass
from torch import nn

import plain_recipe
from pytest_delegation import DelegationSetupError, EthosU, Result, assert_fully_delegated, load
from pytest_delegation.build.arguments import prepared
from pytest_delegation.build.case import cases_of
from pytest_delegation.build.finished import open_program
from pytest_delegation.core.options import Options
from pytest_delegation.report.bundle.contents import why_no_board_test
from pytest_delegation.report.bundle.folders import Bundles
from pytest_delegation.run import run_case
from stateful import Listener
from support import ROOT, flatc_found, main, only_on
from tiny_models import Conv, image

U55 = "ethos-u55-128"
VECTORS = [f"vector{n}_{side}put{k}.bin" for n in (0, 1) for side in ("in", "out") for k in (0, 1)]
FILES = ["manifest.json", "model.bpte", "model.h", "model.pte", *VECTORS, "vectors.h"]
MODEL = """
from tiny_models import *
ModelUnderTest = TwoInTwoOut()
ModelInputs = (image(), image(channels=4))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The bundle that the command makes of a file for Arm's compiler."""
    root = tmp_path_factory.mktemp("bundle")
    (root / "net.py").write_text(MODEL)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        patch.setattr(sys, "path", list(sys.path))
        options = ["--layouts=channels_last", "--quantized-io", "--artifacts=kept", "--bundle=out"]
        assert main(["check", "net.py", "--target", U55, *options]) == 0
    return root / "out" / "net-ethos-u55-128-channels_last"


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


@pytest.mark.real
@pytest.mark.essential
def test_the_manifest_describes_the_file_that_was_judged(folder):
    (judged,) = folder.parents[1].glob("kept/*/model.pte")
    assert sorted(each.name for each in folder.iterdir()) == FILES
    assert (folder / "model.pte").read_bytes() == judged.read_bytes()
    manifest = manifest_of(folder)
    hashes = {name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in FILES[1:]}
    assert (manifest["files"], manifest["sha256"]) == (hashes, hashes["model.pte"])
    assert manifest["board"].items() >= {"name": U55, "memory_mode": "Shared_Sram"}.items()
    assert manifest["figures"]["milliseconds"] == manifest["figures"]["cycles"] / 500_000
    assert (manifest["kernels"], "ethos-u-vela" in manifest["versions"]) == ([], True)


@pytest.mark.real
def test_executorch_reads_the_vectors_in_the_order_of_the_devices_memory(folder):
    with flatc_found():
        read = deserialize_from_flatbuffer_to_bundled_program((folder / "model.bpte").read_bytes())
    assert bytes(read.program) == (folder / "model.pte").read_bytes()
    (suite,) = read.method_test_suites
    assert (suite.method_name, len(suite.test_cases)) == ("forward", 2)

    def from_nhwc(value):
        batch, channels, height, width = value.val.sizes
        stored = np.frombuffer(bytearray(value.val.data), np.int8)
        assert list(value.val.dim_order) == [0, 2, 3, 1]
        return torch.from_numpy(stored.reshape(batch, height, width, channels)).permute(0, 3, 1, 2)

    program = load(folder / "model.pte")
    for case in suite.test_cases:
        outputs = program(*map(from_nhwc, case.inputs))
        assert all(map(torch.equal, outputs, map(from_nhwc, case.expected_outputs)))
        assert len(outputs[0].unique()) > 20
    run = assert_fully_delegated(folder / "model.bpte", target=U55).program_run
    assert (run.vectors, run.max_steps) == (2, 0)


@pytest.mark.real
def test_the_raw_vectors_are_what_the_program_takes_and_gives(folder):
    def read(name):
        stored = np.frombuffer(bytearray((folder / name).read_bytes()), np.int8)
        shape = shapes["input" in name][int(name[-5])]["shape"]
        return torch.from_numpy(stored.reshape(1, *shape[2:], shape[1])).permute(0, 3, 1, 2)

    manifest, program = manifest_of(folder), load(folder / "model.pte")
    shapes = manifest["program_outputs"], manifest["program_inputs"]
    assert [vector["method"] for vector in manifest["vectors"]] == ["forward"] * 2
    for vector in manifest["vectors"]:
        outputs = program(*map(read, vector["inputs"]))
        assert [*map(torch.equal, outputs, map(read, vector["outputs"]))] == [True, True]


FIRMWARE = r"""
#include <stdio.h>
#include "model.h"
#include "model.h"
#include "vectors.h"

int main(void) {
    static MODEL_INPUT1_TYPE input[MODEL_INPUT1_COUNT];
    const int shape[MODEL_INPUT1_RANK] = MODEL_INPUT1_SHAPE, order[] = MODEL_INPUT1_DIM_ORDER;
    fprintf(stderr, "%d %d %d %d %d %d %d %.9g", (int)((uintptr_t)model_pte % 16),
            (int)sizeof input, shape[1], order[1], MODEL_NPU_SCRATCH_BYTES, MODEL_PLANNED_BYTES,
            -MODEL_OUTPUT1_ZERO_POINT, MODEL_OUTPUT1_SCALE);
    fwrite(model_vector1_output1, 1, sizeof model_vector1_output1, stdout);
    return fwrite(model_pte, 1, sizeof model_pte, stdout) != MODEL_PTE_BYTES;
}
"""


@pytest.mark.real
@pytest.mark.system
@pytest.mark.parametrize("compiler", ["gcc -xc -std=c99", "g++ -xc++ -std=c++17"])
def test_the_header_compiles(folder, compiler, tmp_path):
    flags = ["-Wall", "-Wextra", "-Werror", "-pedantic", f"-I{folder}", "-o", tmp_path / "firmware"]
    subprocess.run([*compiler.split(), *flags, "-"], input=FIRMWARE.encode(), check=True)
    done = subprocess.run([tmp_path / "firmware"], capture_output=True, check=True)
    files = (folder / "vector1_output1.bin", folder / "model.pte")
    assert done.stdout == b"".join(file.read_bytes() for file in files)
    manifest = manifest_of(folder)
    memory, output = manifest["memory"], manifest["program_outputs"][1]
    arenas = [memory["scratch_bytes"], memory["planned_bytes"]]
    expected = [0, 192, 4, 2, *arenas, -output["zero_point"], output["scale"]]
    assert list(map(float, done.stderr.split())) == pytest.approx(expected)


@pytest.mark.real
@pytest.mark.plumbing
def test_the_command_with_a_program(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("net.py").write_text(MODEL)
    own = Path("out/net-ethos-u55-128-given")
    command = ["check", "net.py", "--target", U55, "--bundle=out", "--program"]

    assert main([*command, str(folder / "model.pte")]) == 0
    assert f"bundle: {own}\n" in capsys.readouterr().out
    assert manifest_of(own)["against_model"]["matches"]
    assert (main([*command, str(own / "model.pte")]), (own / "model.pte").exists()) == (0, True)

    Path("net.py").write_text(f"{MODEL}ModelUnderTest.conv.weight.data *= -1")
    # The file that is checked is not deleted, though it fails.
    assert (main([*command, str(own / "model.pte")]), (own / "model.pte").exists()) == (1, True)
    assert (main([*command, str(folder / "model.pte")]), own.exists()) == (1, False)


@pytest.mark.real
@pytest.mark.plumbing
def test_the_digest_tells_exactly_whether_the_file_is_of_this_model(check, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    code = "from tiny_models import *\ndef build():\n torch.manual_seed(1)\n return Conv(), image()"
    Path("net.py").write_text(code)
    assert (
        main(["check", "net.py:build", "--target", U55, "--layouts=permute", "--bundle=out"]) == 0
    )
    (file,) = tmp_path.glob("out/*/model.pte")
    torch.manual_seed(1)
    model, x = Conv(), image()

    def verdict(model, program=file):
        found = check(model, x, program=program).against_model
        return found.matches, found.known_by

    assert verdict(model) == verdict(nn.Sequential(model).eval()) == (True, "digest")
    assert verdict(nn.Sequential(model, nn.Hardtanh(-99, 99)).eval()) == (False, "digest")
    model.conv.weight.data[0, 0, 0, 0] += 1e-6
    assert verdict(model) == (False, "digest")
    assert verdict(model, shutil.copy(file, tmp_path)) == (True, None)
    # Another machine may compute the same model with other last digits.
    manifest = manifest_of(file.parent)
    manifest["model_digest"]["platform"] = "another"
    (file.parent / "manifest.json").write_text(json.dumps(manifest))
    assert verdict(model) == (True, None)


@pytest.mark.real
@pytest.mark.plumbing
def test_two_files_of_one_name_keep_their_bundles(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("kws", "vww", "kws", "vww"):
        Path(name).mkdir(exist_ok=True)
        shutil.copy(folder / "model.pte", name)
        assert main(["check", f"{name}/model.pte", "--target", U55, "--bundle=out"]) == 0
    sources = [manifest_of(each)["source"] for each in sorted(Path("out").iterdir())]
    assert sources == ["../kws/model.pte", "../vww/model.pte"]
    assert main(["check", "vww/model.pte", "--target", U55, "--bundle=out", "--max-pte=1"]) == 1
    assert [each.name for each in Path("out").iterdir()] == [f"model.pte-{U55}"]


@pytest.mark.real
@pytest.mark.plumbing
def test_only_a_test_that_passes_has_a_bundle(run, pytester, folder, monkeypatch):
    code = f"""
        BROKEN = os.environ.get("BROKEN")
        assert BROKEN != "import"
        pytestmark = pytest.mark.skipif(BROKEN == "skipped", reason="not today")
        def judge(**budgets):
            assert_fully_delegated({str(folder / "model.pte")!r}, target="{U55}", **budgets)
        @pytest.fixture
        def board():
            assert BROKEN != "setup"
            yield
            assert BROKEN != "teardown"
        @once
        def test_model(delegation):
            delegation.check(Conv(), image())
            assert BROKEN != "body"
        def test_file(board): judge(max_pte=1 if BROKEN == "body" else None)
        """

    def bundles_after(broken, *options):
        monkeypatch.setenv("BROKEN", broken)
        done = run(code, "--delegation-bundle=out", *options)
        found = sorted(each.parent.name for each in pytester.path.glob("out/*/model.pte"))
        return found, sorted(case["bundle"] for case in done.cases if case["bundle"])

    both = ["test_user.test_file-ethos-u55-128", "test_user.test_model-ethos-u55-128-given"]
    assert bundles_after("") == (both, both)
    for broken, *options in (
        ["skipped"],
        ["import"],
        ["setup", "--setup-only"],
        ["", "--setup-plan"],
    ):
        assert bundles_after(broken, *options) == (both, [])
    assert bundles_after("setup", "-k", "test_file") == (both[1:], [])
    assert bundles_after("teardown", "-k", "test_file") == (both[1:], [])
    assert bundles_after("body") == ([], [])
    assert bundles_after("", "-k", "test_file") == (both[:1], both[:1])
    own = f"out/{both[0]}/model.pte"
    code = code.replace(repr(str(folder / "model.pte")), repr(own))
    assert bundles_after("", "-k", "test_file") == (both[:1], both[:1])
    assert bundles_after("body", "-k", "test_file") == (both[:1], [])


class Counts(nn.Linear):
    def forward(self, x):
        return super().forward(x), 3


@pytest.fixture
def bundle_of(make_session, tmp_path):
    def bundle_of(model, inputs, target=U55, allow=None, **arguments):
        cases, session = (
            cases_of(Options(target=(target,), layouts=("given",), allow=allow)),
            make_session(),
        )
        bundles = Bundles(tmp_path, "net")
        with prepared(cases, session, model.eval(), inputs, **arguments) as ready:
            result = bundles.finish_case(run_case(ready, cases[0], session, bundles=bundles))
        assert (result.passed, result.warnings if not allow else ()) == (True, ())
        return tmp_path / result.bundle, result

    return bundle_of


def macros_of(folder):
    return dict(re.findall(r"^#define (\w+) (.+)$", (folder / "model.h").read_text(), re.MULTILINE))


@pytest.mark.real
@pytest.mark.plumbing
def test_the_tolerances_show_one_wrong_step_of_a_small_output(bundle_of):
    model = nn.Linear(4, 3, bias=False)
    model.weight.data /= 200
    folder, _ = bundle_of(model, x := torch.randn(1, 4))
    test, output = manifest_of(folder)["board_test"], load(folder / "model.pte")(x)
    (plan,) = open_program(folder / "model.pte").file.program.execution_plan
    step = [each.val.double_val for each in plan.values if hasattr(each.val, "double_val")][-1]
    # The runner's default of 0.01 would pass an NPU that wrote nothing.
    assert step < output.abs().max() < 0.01
    assert (test["method"], test["atol"]) == ("forward", pytest.approx(step / 2, rel=0.01))
    assert 0 < test["rtol"] * output.abs().max() < step / 100


@pytest.mark.real
@pytest.mark.plumbing
def test_no_bpte_for_a_program_that_returns_a_number(bundle_of):
    folder, _ = bundle_of(Counts(4, 3), torch.randn(1, 4))
    manifest = manifest_of(folder)
    assert (manifest["board_test"], manifest["test_vectors"]) == (None, 0)
    assert "returns something else than tensors" in manifest["no_board_test"]
    assert not (folder / "model.bpte").exists()


@pytest.mark.real
@only_on((1, 6))
def test_what_arms_runner_cannot_run():
    from executorch.backends.arm.ethosu.compile_spec import VelaExternalBlockPlacements

    def why_not(config=None, **board):
        with flatc_found():
            manager = plain_recipe.lower(Conv(), image(), U55, **board).to_executorch(config)
        return why_no_board_test(open_program(manager))

    unplanned = MemoryPlanningPass(alloc_graph_output=False)
    assert "no planned memory" in why_not(ExecutorchBackendConfig(memory_planning_pass=unplanned))
    outside = VelaExternalBlockPlacements(weight_data="flash")
    assert ".ptd file" in why_not(external_block_placements=outside)


@pytest.mark.real
@only_on((1, 6))
def test_the_bundle_of_reset_and_step(bundle_of):
    allow = {f"quantized_decomposed.{each}quantize_per_tensor": 2 for each in ("", "de")}
    methods = {"reset": (), "step": torch.randn(1, 10)}
    folder, _ = bundle_of(Listener(), None, methods=methods, allow={**allow, "aten.full_like": 1})
    manifest, macros = manifest_of(folder), macros_of(folder)
    assert "the first method, reset" in manifest["no_board_test"]
    assert (manifest["main_method"], macros["MODEL_MAIN_METHOD"]) == ("step", '"step"')
    assert (macros["MODEL_INPUT0_COUNT"], manifest["program_inputs"][0]["shape"]) == ("10", [1, 10])
    needs = [
        int(macros[f"MODEL_METHOD_{name}_PLANNED_BUFFER0_BYTES"]) for name in ("RESET", "STEP")
    ]
    assert int(macros["MODEL_PLANNED_BUFFER0_BYTES"]) == max(needs) > min(needs)


STREAMING_FIRMWARE = r"""
#include <stdio.h>
#define MODEL_FAST_SCRATCH_ATTRIBUTES
#include "model.h"

int main(void) {
    printf("%d %d %d %d %d %d %d", MODEL_STATE_COUNT, MODEL_STATE0_INPUT, MODEL_STATE0_OUTPUT,
           (int)sizeof model_state0_initial, (int8_t)model_state0_initial[3],
           (int)ethosu_fast_scratch_size, ethosu_fast_scratch && model_pte[4]);
    return 0;
}
"""


@pytest.mark.real
@pytest.mark.system
def test_the_header_has_the_state_and_the_fast_scratch(bundle_of, tmp_path):
    class Remembers(nn.Sequential):
        def forward(self, frame, heard):
            return super().forward(heard), frame

    model = Remembers(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 3))
    board = EthosU("ethos-u85-256", memory_mode="Dedicated_Sram_384KB")
    frame = torch.tensor([[-1.0, 0.5, 1.0, 3.0]])
    options = {"state": {1: 1}, "quantized_io": True, "calibration": [frame] * 4}
    folder, result = bundle_of(model, (frame, torch.zeros(1, 4)), board, **options)
    zero_point, cache = result.program_inputs[1].zero_point, result.memory.cache_bytes
    assert zero_point != 0 < cache
    for compiler in ("gcc -xc -std=c99", "g++ -xc++ -std=c++17"):
        flags = ["-Wall", "-Wextra", "-Werror", "-pedantic", f"-I{folder}", "-o", tmp_path / "run"]
        subprocess.run(
            [*compiler.split(), *flags, "-"], input=STREAMING_FIRMWARE.encode(), check=True
        )
        done = subprocess.run([tmp_path / "run"], capture_output=True, check=True)
        assert list(map(int, done.stdout.split())) == [1, 1, 1, 4, zero_point, cache, 1]


# The folders, with ready-made files.


def finished(root, nodeid, checks=1, content=b"new"):
    """The folder of the test's last check. Without checks, the test has failed."""
    bundles, results = Bundles(root, nodeid, has_run=True, has_passed=bool(checks)), []
    for _ in range(checks):
        result = Result(target=U55, layout="given", status="delegated")
        files = {"model.pte": content, "model.h": b"/* header */\n"}
        results.append(bundles.add(result, files, {"target": U55, "layout": "given"}))
    return [root / each.bundle for each in bundles.finish(results)][-1:]


def written(root, nodeid, **options):
    (folder,) = finished(root, nodeid, **options)
    return folder


def fail(root, nodeid):
    finished(root, nodeid, checks=0)


def contents(folder):
    return {str(each): each.read_bytes() for each in folder.rglob("*") if each.is_file()}


@pytest.mark.parametrize(
    ("nodeid", "name"),
    [
        (f"tests/test_a.py::TestB::test_c[{U55}-given]", "tests.test_a.TestB.test_c"),
        (f"test_a.py::test_c[0.5-small-{U55}-given]", "test_a.test_c-0.5-small"),
        ("models.py:build", "models.build"),
    ],
)
def test_plain_names(tmp_path, nodeid, name):
    assert written(tmp_path, nodeid).name == f"{name}-{U55}-given"
    assert written(tmp_path, nodeid, checks=2).name == f"{name}-check-2-{U55}-given"
    assert [written(tmp_path, nodeid)] == list(tmp_path.iterdir())
    fail(tmp_path, nodeid)
    assert list(tmp_path.iterdir()) == []


def test_odd_ids_get_harmless_folders_of_their_own(tmp_path):
    parameters = ["../../x", "..\\..\\x", "a */ b", "a *? b", "ü" * 300, "ü" * 301, "\ud800", "]["]
    ids = [f"../odd [1]/test_a.py::test_b[{each}-{U55}-given]" for each in parameters]
    # These read the same once they are dotted.
    ids += ["a/b.py::c", "a.py::b::c", "a.b.py::c", "t.py::c[x]", "t.py::c-x"]
    folders = {written(tmp_path, nodeid) for nodeid in ids}
    assert (len(folders), {each.parent for each in folders}) == (len(ids), {tmp_path})
    for left, nodeid in enumerate(ids):
        assert written(tmp_path, nodeid) in folders
        assert len(list(tmp_path.iterdir())) == len(ids) - left
        fail(tmp_path, nodeid)


def test_the_users_files_stay(tmp_path):
    folder = written(tmp_path, "a.py::b")
    for file in (folder / "notes.txt", tmp_path / "outside.txt"):
        file.write_text("mine")
    fail(tmp_path, "a.py::b")
    assert sorted(each.name for each in tmp_path.rglob("*.*") if each.is_file()) == [
        "notes.txt",
        "outside.txt",
    ]
    (folder / "model.pte").write_text("mine")
    fail(tmp_path, "a.py::b")
    with pytest.raises(DelegationSetupError, match="which pytest-delegation did not make"):
        written(tmp_path, "a.py::b")
    assert (folder / "model.pte").read_text() == "mine"


def test_the_users_copies_of_a_bundle_stay(tmp_path):
    folder = written(tmp_path, "a.py::b")
    copies = [f"{folder}.bak", f"{folder}-12345678", f"{folder} copy", tmp_path / "release-1.0"]
    before = [contents(Path(shutil.copytree(folder, each))) for each in copies]
    written(tmp_path, "a.py::b", content=b"newer")
    fail(tmp_path, "a.py::b")
    assert ([contents(Path(each)) for each in copies], folder.exists()) == (before, False)


@pytest.mark.parametrize("name", ["model.h", "model.pte", "manifest.json"])
def test_an_edited_bundle_is_neither_replaced_nor_deleted(tmp_path, name):
    file = written(tmp_path, "a.py::b") / name
    file.write_bytes(file.read_bytes().replace(b"{", b'{"signed by": "QA",', 1) + b" ")
    before = contents(tmp_path)
    with pytest.raises(DelegationSetupError, match=f"{name}, which has been edited"):
        written(tmp_path, "a.py::b", content=b"newer")
    fail(tmp_path, "a.py::b")
    assert contents(tmp_path) == before


def test_line_ends_from_git_are_no_edit(tmp_path):
    folder = written(tmp_path, "a.py::b")
    for file in (folder / "model.h", folder / "manifest.json"):
        file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert (written(tmp_path, "a.py::b", content=b"newer") / "model.pte").read_bytes() == b"newer"


def test_a_bundle_of_the_first_release_is_still_ours(tmp_path):
    (stored,) = (ROOT / "tests/stored/bundle-format-1").iterdir()
    folder = Path(shutil.copytree(stored, tmp_path / stored.name))
    nodeid = manifest_of(folder)["nodeid"]
    assert written(tmp_path, nodeid) == folder
    assert sorted(each.name for each in folder.iterdir()) == [
        "manifest.json",
        "model.h",
        "model.pte",
    ]
    shutil.copytree(stored, folder, dirs_exist_ok=True)
    fail(tmp_path, nodeid)
    assert not folder.exists()


@pytest.mark.real
@pytest.mark.plumbing
def test_a_bundle_comes_from_the_cache(tmp_path, monkeypatch):
    (tmp_path / "net.py").write_text(MODEL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def files(*options):
        command = ["check", "net.py", "--target", U55, "--layouts=given", "--cache-dir=cache"]
        assert main([*command, *options]) == 0
        found = {file.name: file.read_bytes() for file in tmp_path.glob("out/*/*")}
        shutil.rmtree("out", ignore_errors=True)
        return found

    # Findings without their program are not enough.
    assert files() == {}
    assert sorted(lowered := files("--bundle=out")) == FILES
    monkeypatch.setattr(torch.export, "export", None)
    assert files("--bundle=out") == lowered
