"""The bundles of `--delegation-bundle` and `--bundle`."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from executorch.devtools.bundled_program.serialize import (
    deserialize_from_flatbuffer_to_bundled_program,
)

from pytest_delegation import DelegationSetupError, Result, assert_fully_delegated, load
from pytest_delegation.bundle.folders import Bundles
from support import flatc_found, main

U55 = "ethos-u55-128"
FILES = ["manifest.json", "model.bpte", "model.h", "model.pte"]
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


FIRMWARE = r"""
#include <stdio.h>
#include "model.h"
#include "model.h"

int main(void) {
    static MODEL_INPUT1_TYPE input[MODEL_INPUT1_COUNT];
    const int shape[MODEL_INPUT1_RANK] = MODEL_INPUT1_SHAPE, order[] = MODEL_INPUT1_DIM_ORDER;
    fprintf(stderr, "%d %d %d %d %d %d %d %.9g", (int)((uintptr_t)model_pte % 16),
            (int)sizeof input, shape[1], order[1], MODEL_NPU_SCRATCH_BYTES, MODEL_PLANNED_BYTES,
            -MODEL_OUTPUT1_ZERO_POINT, MODEL_OUTPUT1_SCALE);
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
    assert done.stdout == (folder / "model.pte").read_bytes()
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
    # The file that is to be checked is not deleted.
    assert (main([*command, str(own / "model.pte")]), (own / "model.pte").exists()) == (2, True)

    Path("net.py").write_text(f"{MODEL}ModelUnderTest.conv.weight.data *= -1")
    assert (main([*command, str(folder / "model.pte")]), own.exists()) == (1, False)


@pytest.mark.real
@pytest.mark.plumbing
def test_only_a_test_that_passes_has_a_bundle(run, pytester, folder, monkeypatch):
    code = f"""
        BROKEN = os.environ.get("BROKEN")
        assert BROKEN != "import"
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
    assert bundles_after("setup", "-k", "test_file") == (both[1:], [])
    assert bundles_after("teardown", "-k", "test_file") == (both[1:], [])
    assert bundles_after("body") == ([], [])
    assert bundles_after("", "-k", "test_file") == (both[:1], both[:1])
    assert bundles_after("import") == ([], [])


# The folders, with ready-made files.


def written(root, nodeid, layout="given", checks=1):
    bundles = Bundles(root, nodeid)
    for _ in range(checks):
        result = Result(target=U55, layout=layout, status="delegated")
        label = bundles.next_label(result)
        manifest = {"generator": "pytest-delegation", "nodeid": nodeid, "target": U55}
        manifest["files"] = ["model.pte", "../outside.txt"]
        bundles.add(label, {"model.pte": b"new", "manifest.json": json.dumps(manifest).encode()})
        bundles.write(Result(**vars(result) | {"bundle": label.folder}))
    return root / label.folder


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
    Bundles(tmp_path, nodeid).withdraw()
    assert list(tmp_path.iterdir()) == []


def test_odd_ids_get_harmless_folders_of_their_own(tmp_path):
    parameters = ["../../x", "..\\..\\x", "a */ b", "a *? b", "ü" * 300, "ü" * 301, "\ud800", "]["]
    ids = [f"../odd [1]/test_a.py::test_b[{each}-{U55}-given]" for each in parameters]
    folders = {written(tmp_path, nodeid) for nodeid in ids}
    assert (len(folders), {each.parent for each in folders}) == (len(ids), {tmp_path})
    for left, nodeid in enumerate(ids):
        assert len(list(tmp_path.iterdir())) == len(ids) - left
        Bundles(tmp_path, nodeid).withdraw()


def test_the_users_files_stay(tmp_path):
    folder = written(tmp_path, "a.py::b")
    for file in (folder / "notes.txt", tmp_path / "outside.txt"):
        file.write_text("mine")
    Bundles(tmp_path, "a.py::b").withdraw()
    assert sorted(each.name for each in tmp_path.rglob("*.*") if each.is_file()) == [
        "notes.txt",
        "outside.txt",
    ]
    (folder / "model.pte").write_text("mine")
    Bundles(tmp_path, "a.py::b").withdraw()
    with pytest.raises(DelegationSetupError, match="which pytest-delegation did not make"):
        written(tmp_path, "a.py::b")
    assert (folder / "model.pte").read_text() == "mine"
