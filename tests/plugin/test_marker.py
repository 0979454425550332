"""How markers, ini keys and flags become cases."""

import pytest

from support import HEADER, LAYOUT_NAMES


def collected(run, code, *options):
    lines = run(code, "--collect-only", "-q", *options).result.outlines
    return [line.split("::", 1)[1] for line in lines if "::" in line]


def test_one_case_per_target_and_layout(run):
    code = """
        @marked(["ethos-u85-2048", "xnnpack"])
        def test_a(): pass
        def test_plain(): pass
    """
    assert collected(run, code) == [
        *(f"test_a[ethos-u85-2048-{name}]" for name in LAYOUT_NAMES),
        *(f"test_a[xnnpack-{name}]" for name in LAYOUT_NAMES if name != "transpose"),
        "test_plain",
    ]


def test_the_layouts_flag_adds_no_case_and_leaves_no_target_unchecked(run):
    code = """
        @marked(["ethos-u55-128", "xnnpack"])
        def test_all(): pass
        @marked("ethos-u55-128", layouts=["permute", "contiguous"])
        def test_own(): pass
    """
    assert collected(run, code, "--delegation-layouts=transpose") == [
        "test_all[ethos-u55-128-transpose]",
        "test_all[xnnpack-given]",
        "test_own[ethos-u55-128-permute]",
    ]
    assert collected(run, None, "--delegation-layouts=contiguous, given", "-kethos") == [
        "test_all[ethos-u55-128-given]",
        "test_all[ethos-u55-128-contiguous]",
        "test_own[ethos-u55-128-contiguous]",
    ]


def test_every_report_says_that_a_run_was_narrowed(run, pytester):
    code = """
        @marked("ethos-u55-128", allow={"aten.sort": 1})
        def test_a(delegation): delegation.check(Conv(), image())
    """
    files = ("--delegation-markdown=report.md", "--delegation-html=report.html")
    done = run(code, "--delegation-layouts=permute", *files)
    done.result.assert_outcomes(passed=1)
    # A layout that did not run may need the allowed op.
    assert (done.report["narrowed_to"], done.report["unused_allow"]) == (["permute"], [])
    written = [(pytester.path / name).read_text() for name in ("report.md", "report.html")]
    for text in (done.output, *written):
        assert "narrowed by --delegation-layouts=permute" in text
    whole = run(None)
    assert (whole.report["narrowed_to"], "narrowed" in str(whole.report["summary"])) == ([], False)


@pytest.mark.parametrize(("names", "message"), [("contigous", "contiguous"), ("", "is empty")])
def test_a_bad_layouts_flag_stops_the_run(run, names, message):
    done = run("def test_a(): pass", f"--delegation-layouts={names}")
    assert done.result.ret == pytest.ExitCode.USAGE_ERROR
    done.result.stderr.fnmatch_lines([f"*--delegation-layouts*{message}*"])


def test_nearest_marker_wins_key_by_key_and_ini_comes_last(run, pytester):
    pytester.makeini("[pytest]\ndelegation_target=ethos-u65-256\ndelegation_layouts=given, permute")
    code = """
        pytestmark = marked
        def test_ini(): pass
        @marked("ethos-u55-32", layouts="transpose")
        class TestClass:
            @pytest.mark.parametrize("n", [1])
            def test_class(self, n): pass
            @marked(layouts=["repacked"])
            def test_own(self): pass
            @marked(enabled=False)
            def test_exempt(self): pass
    """
    assert collected(run, code) == [
        "test_ini[ethos-u65-256-given]",
        "test_ini[ethos-u65-256-permute]",
        "TestClass::test_class[1-ethos-u55-32-transpose]",
        "TestClass::test_own[ethos-u55-32-repacked]",
        "TestClass::test_exempt",
    ]


def test_boards_with_one_npu_have_distinct_ids(run):
    code = """
        npu = "ethos-u55-128"
        @marked([npu, EthosU(npu, memory_mode="Sram_Only"), EthosU(npu, config_ini="a/é b.ini"),
                 EthosU(npu, config_ini="b/é b.ini")], layouts="given")
        def test_a(): pass
    """
    suffixes = ["", "-Sram_Only", "-_b", "-_b-2"]
    assert collected(run, code) == [f"test_a[ethos-u55-128{each}-given]" for each in suffixes]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "needs a target"),
        ('"ethos-u55-100"', "Did you mean 'ethos-u55-128'"),
        ('"Ethos-U55-256"', "Did you mean 'ethos-u55-256'"),
        ('"xnnpack", "ethos-u55-32"', "as a list"),
        ("[]", "target is empty"),
        ('"xnnpack", layout=["given"]', "Did you mean 'layouts'"),
        ('"xnnpack", layouts=["permuted"]', "Did you mean 'permute'"),
        ('"xnnpack", layouts=[]', "layouts is empty"),
        ('"xnnpack", numerics="hots"', "Did you mean 'host'"),
        ('"xnnpack", numerics="fvp"', "no FVP for xnnpack"),
        ('"xnnpack", max_sram=1', "max_sram cannot be measured on xnnpack"),
        ('"xnnpack", max_delegates="1"', "max_delegates must be a number"),
        ('"xnnpack", tolerance=float("nan")', "tolerance must be a number"),
        ('"xnnpack", allow=["aten.sort"]', "allow maps each op"),
        ('"xnnpack", allow={"sort": 1}', "with a namespace"),
        ('"xnnpack", enabled="no"', "enabled must be True or False"),
        ('EthosU("ethos-u55")', "Unknown Ethos-U target"),
        ('EthosU("ethos-u55-32", extra_flags="--a")', "extra_flags must be a list"),
        ('EthosU("ethos-u55-32", extra_flags=["--memory-mode=X"])', "memory_mode argument"),
    ],
)
def test_bad_marker_is_a_collection_error(run, arguments, message):
    done = run(f"@marked({arguments})\ndef test_a(): pass")
    done.result.assert_outcomes(errors=1)
    assert message in done.output
    assert done.report["complete"] is False


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("delegation_targte = xnnpack", "Did you mean 'delegation_target'"),
        ("Delegation_Tolerance = 3", "Did you mean 'delegation_tolerance'"),
        ("DELEGATION-STRICT = true", "Did you mean 'delegation_strict'"),
        ("delegaton_strict = true", "Did you mean 'delegation_strict'"),
        ("addopts = -o Delegation_Strict=true", "Did you mean 'delegation_strict'"),
        ("delegation_layouts = permuted", "Did you mean 'permute'"),
        ("delegation_tolerance = tight", "delegation_tolerance"),
        ("delegation_timeout = 0", "delegation_timeout must be above 0"),
        ("delegation_fvp_runner = runner.elf", "target=path"),
        ("delegation_fvp_runner = ethos-u55=runner.elf", "Unknown target"),
    ],
)
def test_bad_ini_stops_the_run(run, pytester, line, message):
    pytester.makeini(f"[pytest]\n{line}")
    done = run("def test_a(): pass")
    assert done.result.ret == pytest.ExitCode.USAGE_ERROR
    assert message in done.output


def test_an_empty_ini_value_means_the_default(run, pytester):
    keys = "target layouts numerics tolerance min_sqnr strict timeout fvp fvp_runner"
    pytester.makeini("\n".join(["[pytest]", *(f"delegation_{key} =" for key in keys.split())]))
    done = run("@once\ndef test_a(delegation): delegation.check(Conv(), image())")
    done.result.assert_outcomes(passed=1)
    assert done.cases[0]["numerics"]["limit_steps"] == 2


def test_doctests_are_not_marked_by_their_module(run):
    code = """
        pytestmark = once
        def double(x):
            '''
            >>> double(2)
            4
            '''
            return 2 * x
        def test_a(delegation): delegation.check(Conv(), image())
    """
    done = run(code, "--doctest-modules")
    done.result.assert_outcomes(passed=2)
    assert len(done.cases) == 1


def test_flag_beats_marker_beats_ini(run, pytester):
    pytester.makepyprojecttoml(
        '[tool.pytest.ini_options]\ndelegation_numerics = "off"\ndelegation_tolerance = 7'
    )
    code = """
        @once
        def test_ini(delegation): delegation.check(Conv(), image())
        @once
        @marked(numerics="host")
        def test_marker(delegation): delegation.check(Conv(), image())
    """
    done = run(code)
    assert done.case("test_ini")["numerics"] is None
    assert done.case("test_marker")["numerics"]["limit_steps"] == 7
    assert run(None, "--delegation-numerics=off").case("test_marker")["numerics"] is None


def test_collection_and_unmarked_tests_import_no_torch(run, pytester):
    pytester.makepyfile("""
        import sys, pytest
        from pytest_delegation import EthosU, DelegationError, assert_fully_delegated

        @pytest.mark.fully_delegated(["xnnpack", EthosU("ethos-u55-128")], max_delegates=1)
        def test_marked(delegation): pass

        def test_plain(request):
            assert not {"torch", "executorch", "numpy"} & set(sys.modules)
            assert not [name for name in request.fixturenames if "delegation" in name]
    """)
    done = run(None, "-k", "test_plain", "--delegation-report", separately=True)
    done.result.assert_outcomes(passed=1, deselected=17)
    assert "No test marked fully_delegated ran" in done.output


def test_the_plugin_can_be_switched_off_by_its_name(run, pytester):
    pytester.makepyfile(test_user=HEADER + "@once\ndef test_a(): pass")
    assert "test_user.py::test_a" in pytester.runpytest("-pno:delegation", "--co", "-q").outlines
