"""Figures, their changes and cheaper layouts, in each format."""

from dataclasses import replace

import pytest
from bs4 import BeautifulSoup

from pytest_delegation.report import html, markdown, terminal
from pytest_delegation.report.baseline.file import CaseKey
from pytest_delegation.report.notes import cheaper_layouts
from records import (
    HOSTILE,
    Budget,
    CpuOp,
    ProgramTensor,
    Shortfall,
    accuracy,
    against,
    as_page,
    as_text,
    costing,
    run_of,
)
from support import LAYOUT_NAMES

FOR_PEOPLE = pytest.mark.parametrize("renderer", [terminal, markdown, html])


def words(renderer, *entries, **fields):
    return " ".join(as_text(renderer, run_of(*entries, **fields)).split())


@FOR_PEOPLE
def test_a_pass_shows_its_figures_and_their_changes(renderer):
    text = words(renderer, against(costing(cycles=19_424), costing(cycles=13_584, ram=4020)))
    for expected in ("13,584", "-30 %", "4,020", "+0.5 %", "3,000", "40.0 dB", "90 %"):
        assert expected in text


@FOR_PEOPLE
def test_changes_that_pass_are_named_even_where_the_table_has_no_column(renderer):
    better = against(costing(delegates=2), costing())
    recorded = against(costing(), costing("test_b", delegates=3), updating=True)
    text = words(renderer, better, recorded)
    assert "Better than the baseline: Delegates -1" in text.partition("baseline: Delegates +2")[2]


def test_layouts_get_a_row_of_their_own_only_where_they_moved():
    def case(layout):
        cycles = {"permute": 1900, "transpose": 3000}.get(layout, 2000)
        return against(costing(layout=layout), costing(layout=layout, cycles=cycles))

    text = markdown.render(run_of(*map(case, reversed(LAYOUT_NAMES))))
    rows = [line.split(" | ")[2:4] for line in text.partition("### Figures")[2].splitlines()[4:7]]
    assert rows == [["given +6", "2,000 (same)"], ["transpose", "3,000 (**+50 %**)"], []]


@FOR_PEOPLE
def test_the_table_marks_what_is_missed_and_counts_what_it_leaves_out(renderer):
    over = Budget(name="max_sram", limit=1000, figure=1024)
    low = Shortfall(name="min_sqnr", limit=50, figure=40)
    run = run_of(
        costing(),
        costing(layout="permute", cycles=2001),
        costing(layout="transpose", budgets=(over,)),
        costing(layout="repacked", shortfalls=(low,)),
    )
    text = " ".join(as_text(renderer, run).split()).partition("Sizes are in bytes")
    assert "misses max_sram" in text[0]
    assert "misses min_sqnr" in text[0]
    assert "Left out: 1 case in a further layout" in text[2]


def test_the_html_table_has_units_and_links_and_says_what_its_cycles_lack():
    run = run_of(costing("test_b"), costing(cpu_ops=(CpuOp(op="aten.sort.default"),)))
    table = BeautifulSoup(html.render(run), "html.parser").select_one("table.figures")
    assert "RAM, bytes" in table.thead.get_text()
    assert [link["href"] for link in table.select("a")] == ["#case-0", "#case-1"]
    assert table.get_text().count("without 1 CPU op") == 1


def test_the_terminals_table_fits_a_large_model():
    def large(cycles):
        scored = accuracy(-12.5, agreement=0.985, metric_float=1, metric_quantized=0.7654)
        return costing(layout="channels_last", cycles=cycles, ram=12_345_678, accuracy=scored)

    lines = terminal.render(run_of(against(large(999_999_999), large(123_456_789))))
    row = "test_a 1 of 1 123,456,789 (-88 %) 12,345,678 3,000 -12.5 dB 98.5 % (10 samples) 0.7654"
    assert row.split() in [line.split() for line in lines]


def test_the_terminal_does_not_break_the_command():
    case = against(costing(), costing("test_" + "long_" * 20, cycles=3000))
    assert f"      {case.baseline.command}" in terminal.render(run_of(case))


@FOR_PEOPLE
def test_a_clearly_cheaper_layout_is_named(renderer):
    nhwc = (ProgramTensor(shape=(1, 3, 4, 4), dtype="float32", dim_order=(0, 2, 3, 1)),)
    cheap = [
        costing(layout=n, cycles=1000, program_inputs=nhwc) for n in ("permute", "channels_last")
    ]
    assert (
        "channels_last takes 50 % fewer cycles than given (1,000 against 2,000). "
        "The firmware then has the input in another order."
    ) in words(renderer, costing(), *cheap)


@pytest.mark.parametrize(
    ("given", "other"),
    [
        ({}, {"cycles": 1801}),
        ({}, {"cycles": 1000, "status": "mismatch"}),
        ({}, {"cycles": 1000, "cpu_ops": (CpuOp(op="aten.mean.dim", allowed=True),)}),
        ({"status": "fallback"}, {"cycles": 1000}),
    ],
)
def test_a_layout_that_is_not_soundly_cheaper_is_not_named(given, other):
    assert not cheaper_layouts(run_of(costing(**given), costing(layout="permute", **other))).notes


@FOR_PEOPLE
def test_news_of_the_baseline_keep_users_text_as_text(renderer):
    case = against(costing(text=HOSTILE), costing(HOSTILE, cycles=3000, text=HOSTILE))
    gone = (CaseKey(f"gone {HOSTILE}", "xnnpack", "given"),)
    run = run_of(case, unused_entries=gone, baseline_update="Baseline update: 1 added")
    text = " ".join(as_text(renderer, run).split())
    assert f"gone {HOSTILE} on xnnpack: given" in text
    assert "Baseline update: 1 added" in text
    assert renderer is terminal or not BeautifulSoup(as_page(renderer, run), "html.parser").script


def test_markdown_with_every_section_full_fits_a_comment():
    def cases(n):
        name = f"test_{n}"
        yield against(costing(), costing(name, cycles=3000, warnings=(name,), allow={"a.b": 1}))
        yield against(costing(cycles=2000 + 20 * n), costing(name, "permute", cycles=1000))

    gone = tuple(CaseKey(f"gone_{n}", "xnnpack", "given") for n in range(500))
    text = markdown.render(run_of(*(c for n in range(500) for c in cases(n)), unused_entries=gone))
    assert text.count("more are left out") == 5
    assert text.count("\n### ") == 7
    assert len(text.encode()) < 65_536


def test_html_charts_each_layer():
    case = costing(cycles=500)
    exact = replace(case.accuracy.layers[0], op="aten.view.default", output_sqnr_db=200.0)
    case = replace(case, accuracy=replace(case.accuracy, layers=(*case.accuracy.layers, exact)))
    page = BeautifulSoup(html.render(run_of(case)), "html.parser")

    def bars(kind):
        rows = page.select(f".chart.{kind} tr")
        return [(*row.get_text().split(), row.select_one(".bar")["style"]) for row in rows]

    assert bars("cycles") == [
        ("stem", "conv2d", "400", "width:100.0%"),
        ("head", "linear", "100", "width:25.0%"),
    ]
    assert bars("accuracy") == [
        ("input", "x", "50.0", "dB", "width:100.0%"),
        ("stem", "cat", "1.0", "dB", "width:2.0%"),
        ("view", "exact", "width:100%"),
    ]


def test_html_explains_every_layout_and_term():
    run = run_of(*(costing(layout=layout) for layout in LAYOUT_NAMES))
    page = BeautifulSoup(html.render(run), "html.parser")
    explained = {tag.get_text() for tag in page.select("dt, dd b, .legend b")}
    layouts = {name.replace("_", " ") for name in LAYOUT_NAMES}
    assert explained >= {"Layout", "Steps", "SQNR", "*", "blank", "delegated", *layouts}
    assert explained >= {"Vela", "Runner", "Dim order"}
