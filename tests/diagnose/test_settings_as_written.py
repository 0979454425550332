"""Each kind of setting that a failure prints, put into a test file just as its text says.

`test_rewrites_pasted.py`, `test_fix_as_code.py` and `test_accuracy_back.py` paste the fixes that
are code for the model or the quantizer.
"""

import ast
import re
import textwrap

import pytest

from pytest_delegation.diagnose.search import IN_THE_CHECK, IN_THE_MARKER

pytestmark = [pytest.mark.real, pytest.mark.plumbing]

# No name but these is imported, so that a fix has to bring its own.
TEST = """\
import pytest, torch
from torch import nn

def stem():
    return nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 4, 3, 2, 1))

class Signs(nn.Conv2d):
    def forward(self, x):
        return torch.where((y := super().forward(x)) > 0, y, x)

@pytest.mark.fully_delegated({marker})
def test_it(delegation):
    delegation.check({model}.eval(), torch.rand(1, 3, 32, 32){more})
"""


def written_into(call, code):
    """The code replaces each key of the same name. A marker's positional target is `target=`."""
    new = ast.parse(f"f({code})").body[0].value.keywords
    names = {keyword.arg for keyword in new}
    call.keywords = [keyword for keyword in call.keywords if keyword.arg not in names] + new
    if "target" in names:
        call.args = []


def with_setting(source, in_marker="", in_check="", imports=()):
    module = ast.parse(source)
    test = module.body[-1]
    written_into(test.decorator_list[0], in_marker)
    written_into(test.body[0].value, in_check)
    return "\n".join([*imports, ast.unparse(module)])


def places_of(fix):
    if fix["goes"] in (IN_THE_MARKER, IN_THE_CHECK):
        return {"in_marker" if fix["goes"] == IN_THE_MARKER else "in_check": fix["code"]}
    return dict(zip(("in_marker", "in_check"), fix["code"].splitlines(), strict=True))


@pytest.mark.parametrize(
    ("marker", "model", "more", "expected"),
    [
        ("", "Signs(3, 3, 1)", "", 'target="ethos-u85-256"'),
        ("", "stem()", ", quantize=False", "quantize=True"),
        (", max_sram=18_000", "stem()", "", "target=EthosU("),
        (", max_ram=14_000", "stem()", ", quantized_io=False", "\nquantized_io=True"),
    ],
    ids=["another NPU", "an argument", "a board", "both places"],
)
def test_a_setting_passes_where_its_text_puts_it(run, pytester, marker, model, more, expected):
    source = TEST.format(marker=f'"ethos-u55-128", layouts="given"{marker}', model=model, more=more)
    pytester.makepyfile(test_user=source)
    done = run(None, "--delegation-fixes=on")
    fix = next(each for each in done.cases[0]["fixes"] if each["status"] == "delegated")
    assert expected in fix["code"]
    assert all(text in done.output for text in (fix["goes"], *fix["definitions"]))
    if "target=" in fix["code"]:
        assert "A target without a keyword counts as target=" in fix["goes"]

    changed = with_setting(source, **places_of(fix), imports=fix["definitions"])
    pytester.makepyfile(test_user=changed)
    run(None).result.assert_outcomes(passed=1)


def test_the_warnings_of_a_strict_run_are_accepted_as_its_text_says(run, pytester):
    board = 'EthosU("ethos-u55-128", system_config="Doorbell_U55", config_ini=INI)'
    source = textwrap.dedent("""\
        from pytest_delegation import EthosU
        from support import ROOT
        INI = ROOT / "example_models/board.ini"
    """) + TEST.format(marker=f'{board}, layouts="given"', model="stem()", more="")
    pytester.makepyfile(test_user=source)
    done = run(None, "--delegation-strict")
    done.result.assert_outcomes(failed=1)
    code = re.search(r"ignore_warnings=\[.*\]", done.output)[0]
    assert code == 'ignore_warnings=["system-config-name"]'

    pytester.makepyfile(test_user=with_setting(source, in_marker=code))
    done = run(None, "--delegation-strict")
    done.result.assert_outcomes(passed=1)
    assert "misleads Vela" in done.output
