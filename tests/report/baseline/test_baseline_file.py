"""The baseline's format, and the names of its entries."""

import json
import os
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_delegation import DelegationSetupError
from pytest_delegation.core.figures import LayerFigures, Recorded, figures_of
from pytest_delegation.core.findings import MethodFindings
from pytest_delegation.report.baseline.file import (
    LAYOUT_KEYS,
    CaseKey,
    key_of,
    read_baseline,
    write_baseline,
)
from records import HOSTILE, against, costing
from support import LAYOUT_NAMES, ROOT, describe_failure

U55 = "ethos-u55-128"
FORMAT_1 = ROOT / "tests/stored/baseline-format-1.json"


def recorded(cycles=2000, version="1.6.0", **fields):
    return Recorded(figures_of(costing(cycles=cycles, **fields)), {"executorch": version})


@pytest.fixture
def file(tmp_path):
    return tmp_path / "baseline.json"


@pytest.mark.parametrize(
    ("nodeid", "index", "test", "layout"),
    [
        (f"t.py::a[{U55}-given]", 0, "t.py::a", "given"),
        (f"t.py::C::a[x-3-{U55}-crop_slice]", 0, "t.py::C::a[x-3]", "crop_slice"),
        (f"t.py::a[{U55}-given]@group", 1, "t.py::a (check 2)", "given"),
        (f"t.py::a[{U55}-given-{U55}-permute]", 0, f"t.py::a[{U55}-given]", "permute"),
        ("t.py::a[ethos-u85-256-given]", 0, "t.py::a[ethos-u85-256-given]", "none"),
        ("me@host/t.py::a[b@c]", 0, "me@host/t.py::a[b@c]", "none"),
        ("me@host/t.py::a@group", 0, "me@host/t.py::a", "none"),
        (f"model.pte[{U55}]", 0, "model.pte", "none"),
    ],
)
def test_names(nodeid, index, test, layout):
    assert key_of(nodeid, U55, index) == CaseKey(test, U55, layout)


KEYS = st.builds(
    CaseKey,
    st.sampled_from(["a", "b", HOSTILE, "\udc80", '\n"\\']),
    st.sampled_from([U55, "xnnpack"]),
    st.sampled_from(LAYOUT_KEYS),
)
VALUES = st.builds(
    recorded,
    st.sampled_from([2000, 3000]),
    st.sampled_from(["1.1.0", "1.6.0"]),
    text=st.sampled_from(["stem", HOSTILE]),
)


@settings(max_examples=40)
@given(st.dictionaries(KEYS, VALUES))
def test_it_reads_back_whole_and_its_bytes_do_not_depend_on_order(tmp_path_factory, entries):
    one, other = (tmp_path_factory.mktemp("baseline") / "b.json" for _ in range(2))
    write_baseline(one, entries)
    write_baseline(other, dict(reversed(entries.items())))
    assert read_baseline(one) == entries
    assert one.read_bytes() == other.read_bytes()


def test_equal_layouts_stand_once_and_a_change_touches_only_its_lines(file):
    def lines(cycles):
        write_baseline(file, {CaseKey("a", U55, name): recorded(cycles) for name in LAYOUT_NAMES})
        return file.read_text().splitlines()

    before, after = lines(2000), lines(3000)
    assert [new.strip() for old, new in zip(before, after, strict=True) if old != new] == [
        '"cycles": 3000,',
        '"conv2d in stem": {"cycles": 2900, "sram_bytes": 900, "weight_bytes": 400},',
    ]


def test_format_1_reads_and_is_written_back_as_it_was(file):
    entries = read_baseline(FORMAT_1)
    entry = entries[CaseKey("test_models.py::test_doorbell", U55, "channels_last")]
    assert (len(entries), entry.figures.cycles, entry.figures.sqnr_db) == (11, 12_066, 50.4)
    assert entry.figures.layers["conv2d in body"] == LayerFigures(2631, 12_560, 688)
    assert entry.versions["executorch"] == "1.6.0"
    write_baseline(file, entries)
    assert file.read_text() == FORMAT_1.read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_as_windows_saves_it(file, encoding):
    file.write_text(FORMAT_1.read_text(), encoding=encoding, newline="\r\n")
    assert read_baseline(file) == read_baseline(FORMAT_1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 3', "has format 3, and this release reads only up to 2"),
        ('"format": 1', '"format": "one"', "damaged: there is no format 'one'"),
        ('"format": 1', '"schema": 1', "is a JSON report, not a baseline"),
        ('  "tests": {', '<<<<<<< HEAD\n  "tests": {', "merge conflict at line 11"),
        ('"cycles": 13906,', '"cycles": 13906', "Expecting ',' delimiter: line 20"),
        ('"cycles": 13906,', '"cycles": 1, "cycles": 2,', "the key 'cycles' twice"),
        ('"cycles": 13906', '"cycels": 13906', "cycels"),
        ('"cycles": 13906', '"cycles": "13906"', "['ethos-u55-128'][0].cycles"),
        ('"cycles": 13906', '"cycles": -1', "['ethos-u55-128'][0].cycles"),
        ('"sqnr_db": 50.4', '"sqnr_db": NaN', "NaN is no figure"),
        ('["transpose"]', '["given"]', "has 'given' twice"),
        ('["transpose"]', '["sideways"]', "has 'sideways' which is unknown"),
        ('"status": "delegated",', "", "required field missing"),
    ],
)
def test_damage_is_refused_with_its_place(file, old, new, message):
    file.write_text(FORMAT_1.read_text().replace(old, new, 1))
    with pytest.raises(DelegationSetupError, match=re.escape(message)):
        read_baseline(file)


@pytest.mark.parametrize("content", [b"", b"[]", b"{}", b"\x89PNG\xff", b'{"format": 1}'])
def test_other_files_are_refused(file, content):
    file.write_bytes(content)
    with pytest.raises(DelegationSetupError, match=re.escape(str(file))):
        read_baseline(file)


def test_no_key_can_hold_a_wrong_kind_of_value(file):
    def paths(value, path=()):
        yield from [path] if path else []
        if isinstance(value, dict | list):
            for key in value if isinstance(value, dict) else range(len(value)):
                yield from paths(value[key], (*path, key))

    write_baseline(file, {CaseKey("a", U55, "given"): recorded()})
    sound = file.read_text()
    for *parents, last in paths(json.loads(sound)):
        holder = document = json.loads(sound)
        for key in parents:
            holder = holder[key]
        holder[last] = True
        file.write_text(json.dumps(document))
        with pytest.raises(DelegationSetupError, match="damaged"):
            read_baseline(file)


def test_writing_keeps_a_link_and_the_permissions(file, tmp_path):
    file.touch(0o640)
    (link := tmp_path / "link.json").symlink_to(file)
    write_baseline(link, read_baseline(FORMAT_1))
    assert link.is_symlink()
    assert (file.stat().st_mode & 0o777, file.read_text()) == (0o640, FORMAT_1.read_text())
    assert sorted(os.listdir(tmp_path)) == ["baseline.json", "link.json"]  # noqa: PTH208


def test_one_method_can_regress_while_the_sum_stays():
    def program(encode, decode):
        cycles = {"decode": decode, "encode": encode}
        methods = tuple(
            MethodFindings(name=name, delegates=1, cycles=n) for name, n in cycles.items()
        )
        return costing(cycles=encode + decode, methods=methods)

    result = against(program(9000, 1000), program(8000, 2000))
    assert (result.status, result.baseline.worse) == ("regressed", ("cycles of decode",))
    assert "Cycles of decode  1,000 -> 2,000" in describe_failure(result)
