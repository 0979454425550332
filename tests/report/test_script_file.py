"""Only a script of ours that nobody has edited is replaced."""

import pytest

from pytest_delegation import DelegationSetupError
from pytest_delegation.diagnose.code import comment
from pytest_delegation.report.script_file import script_name, write_script
from records import HOSTILE


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_our_own_script_is_replaced(tmp_path, line_end):
    write_script(file := tmp_path / "ship.py", "x = 'größe'\n")
    file.write_bytes(file.read_bytes().replace(b"\n", line_end))
    write_script(file, "x = 2\n")
    assert file.read_text().startswith("x = 2\n")
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize(
    ("edit", "error"),
    [
        (lambda text: text.replace("1", "3", 1), "was edited"),
        (lambda text: f"{text}y = 2\n", "was edited"),
        (lambda text: "x = 1\n", "no script that mend wrote"),
        (lambda text: "", "no script that mend wrote"),
    ],
)
def test_any_other_file_stays(tmp_path, edit, error):
    write_script(file := tmp_path / "ship.py", "x = 1\n")
    file.write_text(text := edit(file.read_text()))
    with pytest.raises(DelegationSetupError, match=error):
        write_script(file, "x = 2\n")
    assert file.read_text() == text


def test_a_tests_id_stays_text_in_a_file_name():
    names = [
        script_name(f"t.py::test_a[{each}]", "ethos-u55-128", 0) for each in (HOSTILE, "/", "")
    ]
    assert len(set(names)) == 3
    assert all(name.removesuffix(".py").isidentifier() for name in names)


def test_users_text_stays_a_comment():
    lines = comment("a\nimport os\r\x0c\x00\u2028 " + "b " * 99)
    assert all(line.startswith("# ") and line.isprintable() for line in lines)
