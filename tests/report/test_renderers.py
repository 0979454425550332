"""Each format, from made-up records."""

import json as json_library
import re
from dataclasses import asdict, replace

import pytest
from bs4 import BeautifulSoup

from pytest_delegation.report import html, json, markdown, terminal
from pytest_delegation.report.artifacts import folder_name
from pytest_delegation.report.baseline.file import CaseKey
from pytest_delegation.report.paragraphs.diagnosis import tried_fixes
from records import HOSTILE, CpuOp, Fix, against, as_page, as_text, costing, entry, fallback, run_of
from support import LAYOUT_NAMES, ROOT

EVERY_FORMAT = pytest.mark.parametrize("renderer", [terminal, json, markdown, html])


@pytest.mark.parametrize("renderer", [markdown, html])
def test_users_text_stays_text(renderer):
    hostile = fallback(HOSTILE, text=HOSTILE, model=HOSTILE, warnings=(HOSTILE,), allow={"a.b": 1})
    page = BeautifulSoup(as_page(renderer, run_of(hostile)), "html.parser")
    assert not page.find_all("script")
    (case,) = page.select("details, .case")
    assert HOSTILE in [block.get_text().strip() for block in case.select("pre")]
    assert f"Warning: {HOSTILE} [poor-sqnr]" in [block.get_text() for block in case.select("p")]
    row = page.tbody.tr.find_all(["th", "td"])
    assert row[0].code.get_text() == f"test_m.py::{HOSTILE}"
    assert row[-1].get_text() == "fallback"


def test_markdown_mentions_nobody_and_links_nothing():
    text = markdown.render(run_of(fallback(warnings=("Ask @someone, see #12 or www.a.test",))))
    (details,) = BeautifulSoup(text, "html.parser").select("details")
    assert [each.get_text() for each in details.select("p")[-1].select("code")] == [
        "@someone,",
        "#12",
        "www.a.test",
    ]


def test_markdown_has_a_fix_whole_or_not_at_all():
    def shown(lines):
        code = "x = 1\n" * lines + "y = 2"
        fix = Fix(kind="rewrite", summary="s", code=code, helps=True, status="delegated", layout="")
        text = markdown.render(run_of(fallback(text="long " * 9000, fixes=(fix,))))
        assert "Some of this failure is left out" in text
        return text.count("x = 1\n"), "y = 2\n```" in text

    assert [shown(500), shown(5000)] == [(500, True), (0, False)]


@pytest.mark.parametrize("renderer", [terminal, markdown, html])
def test_the_matrix_and_the_summary_have_one_word_for_a_status(renderer):
    text = as_text(renderer, run_of(fallback(), fallback(layout="permute")))
    assert "2 cases: 2 fallback" in text
    assert re.search(r"fallback\W+an operation fell back", text)
    assert renderer is terminal or "and 1 more case that fails in the same way" in text


def test_the_terminal_ends_its_lists():
    warned = [entry(f"test_{n}", warnings=("Mind this.",)) for n in range(12)]
    gone = tuple(CaseKey(f"test_gone_{n}", "t", "given") for n in range(50))
    lines = terminal.notices(run_of(*warned, unused_entries=gone))
    assert {"  in 7 more places", "  in 40 more places"} <= set(lines)
    assert len(lines) < 25


def test_folder_names_are_single_distinct_components():
    ids = [HOSTILE, "../../x", "a/b", "a_b", "ö" * 400, "ö" * 401]
    names = {folder_name(nodeid, 0) for nodeid in ids}
    assert len(names) == len(ids)
    assert all(re.fullmatch(r"\w[\w-]+", name) and len(name.encode()) < 255 for name in names)


def test_terminal_wraps_only_prose_and_shows_each_failure_once():
    target = "ethos-u85-2048-Ethos_U85_SYS_DRAM_High-Dedicated_Sram_384KB"
    entries = [
        fallback("long_" * 30, name, target=target, nodeid=f"t[{target}-{name}]")
        for name in LAYOUT_NAMES
    ]
    name, code, warning = "test_a[long " + "id " * 40 + "]", "y = " * 50 + "x", "Some prose. " * 20
    long = fallback(name, text=code, reused=True, warnings=(warning,))
    long = replace(long, cpu_ops=(replace(long.cpu_ops[0], module="pool"),))
    lines = terminal.render(run_of(*entries, long), verbose=True)
    too_long = {line.strip() for line in lines if len(line) > 80}
    assert too_long == {
        code,
        f"Net is not fully delegated to {target} (layout: given)",
        f"test_m.py::{name}",
        f"in test_m.py::{name} on ethos-u55-128: given",
        f"in t on {target}: all nine layouts",
    }
    assert sum(line.strip() == "x = self.pool(x)" for line in lines) == 1
    assert ["CPU"] * 9 in [line.split() for line in lines]


def test_markdown_of_5000_distinct_failures_fits_a_comment():
    passes = [entry(f"test_good_{n}") for n in range(1000)]
    failures = [fallback(f"test_{n}", text=f"{n} ö" * 50, warnings=(str(n),)) for n in range(5000)]
    text = markdown.render(run_of(*passes, *failures))
    assert len(text.encode()) < 65_536
    assert text.startswith("## Delegation: failed")
    assert "test_good" not in text
    assert "more are left out" in text
    assert text.count("<details>") == text.count("</details>") > 10


@EVERY_FORMAT
def test_warnings_and_unused_allowances(renderer):
    allow = {"aten.sort": 1, "aten.topk": 1}
    sorts = entry(allow=allow, cpu_ops=(CpuOp(op="aten.sort.default", allowed=True),))
    run = run_of(sorts, entry(layout="permute", allow=allow, warnings=("Proves little.",)))
    assert run.unused_allow == {"test_m.py::test_a": ["aten.topk"]}
    assert "Proves little." in as_text(renderer, run)
    assert re.search(r'needed aten.topk|"op": "aten.topk"', as_text(renderer, run))


@pytest.mark.parametrize("renderer", [terminal, markdown, html])
def test_an_allowed_op_without_a_kernel_is_named(renderer):
    cpu_ops = (CpuOp(op="aten.sort.default", allowed=True), CpuOp(op="aten.cumprod.default"))
    sorts = entry(cpu_ops=cpu_ops, missing_kernels=("aten::sort.values", "aten::cumprod.out"))
    assert "has no kernel for aten::sort.values" in as_text(renderer, run_of(sorts))
    assert "aten::cumprod.out" not in as_text(renderer, run_of(sorts))
    assert "firmware registers one" in " ".join(" ".join(terminal.notices(run_of(sorts))).split())


def test_allowance_is_not_called_unused_when_a_case_was_not_lowered():
    skipped = entry(layout="permute", status="not_checked", outcome="skipped", delegates=None)
    assert run_of(entry(allow={"aten.topk": 1}), skipped).unused_allow == {}


@EVERY_FORMAT
def test_empty_and_partial_runs_say_so(renderer):
    assert "No test marked fully_delegated ran" in as_text(renderer, run_of())
    assert "report is partial" in as_text(renderer, run_of(entry(), complete=False))


def test_only_a_complete_run_with_checks_has_passed():
    skipped = entry(status="not_checked", outcome="skipped")
    runs = [run_of(entry()), run_of(entry(), complete=False), run_of(skipped), run_of()]
    assert [run.verdict for run in runs] == ["passed", "partial", *["nothing checked"] * 2]


def test_a_layout_as_the_cause_hides_vain_fixes_but_not_the_limit():
    vain = Fix(
        kind="rewrite", summary="a", code="x", helps=False, status="fallback", layout="given"
    )
    result = replace(fallback(), fixes=(vain,), fixes_cut_short=True, layout_is_cause=True)
    assert list(tried_fixes(result)) == [
        ["Trying stopped at its limit. A larger fix_seconds gives it more time."]
    ]


def test_every_json_key_is_documented():
    report = json_library.loads(json.render(run_of(fallback())))
    against_baseline = asdict(against(costing(), costing(cycles=3000)).baseline)
    documentation = (ROOT / "docs/reference/formats.md").read_text()
    keys = [*report, *report["cases"][0], *report["cases"][0]["cpu_ops"][0], *against_baseline]
    assert [key for key in keys if f"`{key}`" not in documentation] == []
