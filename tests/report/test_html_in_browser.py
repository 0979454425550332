"""The HTML report in headless Chromium. Set SCREENSHOTS to a folder to keep pictures."""

import os
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from pasting import edited
from pytest_delegation.core.options import Options
from pytest_delegation.report import html
from ready_findings import numerics
from records import (
    HOSTILE,
    Budget,
    Fix,
    GraphNode,
    Shortfall,
    StageError,
    Status,
    accuracy,
    against,
    costing,
    entry,
    fallback,
    run_of,
)
from support import LAYOUT_NAMES

pytestmark = pytest.mark.system
HEIGHT = 740


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "Install Chromium, and put it on PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def show(browser, request, tmp_path):
    """Opens the report of a run. It must fetch nothing, and run no script."""
    file, events = tmp_path / "report.html", []
    page = browser.new_page()
    page.on("request", lambda sent: events.append(sent.url))
    page.on("dialog", lambda dialog: events.append(dialog.message))

    def show(run, width=1200, colours="light"):
        file.write_text(html.render(run), encoding="utf-8")
        page.emulate_media(color_scheme=colours)
        page.set_viewport_size({"width": width, "height": HEIGHT})
        page.goto(file.as_uri())
        return page

    yield show
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder) / f"{request.node.name}.png", full_page=True)
    page.close()
    assert events == [file.as_uri()]


@pytest.fixture(params=["light", "dark"])
def page(show, request):
    deep = tuple(
        GraphNode(
            kind="cpu" if n % 2 else "delegate",
            label="aten.hardtanh.default",
            detail="2 convolution, 1 add, " * 5,
            inputs=tuple(source for source in (n - 1, n - 4) if source >= 0),
        )
        for n in range(105)
    )
    run = run_of(entry("test_good", graph=deep), fallback(HOSTILE, text=HOSTILE))
    return show(run, colours=request.param)


def every_status():
    failed = {"outcome": "failed"}
    long_name = "test_" + "with_a_very_long_name_" * 4
    wrong = numerics(SimpleNamespace(options=Options()), steps_off=90)
    large = costing(cycles=98_765_432, ram=12_345_678, text="features." * 8, numerics=wrong)
    budgets = (Budget(name="max_cycles", limit=10_000_000, figure=98_765_432),)
    low = (Shortfall(name="min_sqnr", limit=3, figure=1),)
    error = StageError(stage="lower", message="Vela failed: " + "x" * 200)
    unchecked = {"status": "not_checked", "delegates": None}
    return run_of(
        *(against(costing(), costing(long_name, n, 3000, reused=True)) for n in LAYOUT_NAMES),
        against(costing(), costing("test_passes", cycles=1000, warnings=("Proves little.",))),
        against(None, costing("test_new")),
        against(
            costing(), replace(large, status=Status.MISMATCH, budgets=budgets, kernels=("k" * 70,))
        ),
        costing("test_over", status="over_budget", budgets=budgets, **failed),
        costing("test_lossy", status="degraded", accuracy=accuracy(1.0), shortfalls=low, **failed),
        fallback("test_cpu", model="M" * 60, nodeid="t.py::test_cpu", target="board_" * 12),
        entry("test_error", status="error", delegates=None, error=error, **failed),
        entry("test_broken", None, message="no data", **unchecked, **failed),
        entry("test_skipped", outcome="skipped", message="not today", **unchecked),
        replace(fallback("test_expected"), outcome="xfailed"),
    )


RUNS = {
    "passed": run_of(*(costing(layout=name, reused=name != "given") for name in LAYOUT_NAMES)),
    "partial": run_of(costing(), complete=False),
    "nothing checked": run_of(),
    "failed": every_status(),
}


def is_in_view(locator):
    box = locator.bounding_box()
    return box["y"] >= 0 and box["y"] + box["height"] <= HEIGHT


def focused(page):
    return page.evaluate("document.activeElement.id")


def tab_to(page, wanted):
    for _ in range(60):
        page.keyboard.press("Tab")
        if focused(page) == wanted:
            return
    pytest.fail(f"The keyboard does not reach {wanted}.")


@pytest.mark.parametrize("width", [360, 1190])
@pytest.mark.parametrize("verdict", RUNS)
def test_nothing_runs_off_the_page(show, verdict, width):
    page = show(RUNS[verdict], width)
    assert page.locator("h1").inner_text() == f"Delegation: {verdict}"
    page.evaluate("document.querySelectorAll('.case').forEach(each => each.classList.add('open'))")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    too_wide = """[...document.querySelectorAll("td, th, a, p, pre, svg")]
        .filter(each => each.getBoundingClientRect().right > innerWidth)
        .map(each => each.outerHTML)"""
    assert page.evaluate(too_wide) == []
    assert page.locator(".matrix a:visible").count() == len(RUNS[verdict].entries)
    assert page.locator(".failures").count() == (verdict == "failed")


def test_a_phone_shows_results_with_their_layouts_at_once(show):
    cell = show(RUNS["passed"], 360).locator(".matrix td:has(a)").first
    assert is_in_view(cell)
    assert cell.evaluate("cell => getComputedStyle(cell, '::before').content") == '"given"'


def test_every_status_is_marked_and_failures_come_first(show):
    page = show(RUNS["failed"])
    assert {entry.status for entry in RUNS["failed"].entries} == set(Status)
    flags = page.locator(".matrix tbody tr").evaluate_all(
        "rows => rows.map(row => row.innerText.startsWith('Failed'))"
    )
    assert flags == [row.failed for row in RUNS["failed"].rows]
    links = page.locator("h1 + .failures a")
    assert links.count() == sum(flags)
    for link in links.all():
        link.click()
        assert link.inner_text() in page.locator(".case:target .title").inner_text()


@pytest.mark.parametrize("width", [360, 1200])
@pytest.mark.parametrize("number", [3, 9], ids=["failed", "passed"])
def test_the_keyboards_way_to_a_case_and_back(show, width, number):
    page = show(RUNS["failed"], width)
    case = page.locator(f"#case-{number}")
    assert not case.locator(".facts").is_visible()
    tab_to(page, f"cell-{number}")
    page.keyboard.press("Enter")
    case.locator(".facts").wait_for(state="visible")
    assert is_in_view(case.locator(".heading"))
    page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    page.wait_for_url(f"**#cell-{number}")
    assert focused(page) == f"cell-{number}"
    assert is_in_view(page.locator(f"#cell-{number}"))
    page.keyboard.press("Tab")
    assert focused(page) == f"cell-{number + 1}"


def test_a_reload_keeps_the_case_open(browser, tmp_path):
    (file := tmp_path / "report.html").write_text(html.render(RUNS["failed"]), encoding="utf-8")
    page = browser.new_page()
    page.goto(file.as_uri())
    facts = page.locator("#case-9 .facts")
    assert not facts.is_visible()
    page.locator("#case-9 .heading a").click()
    page.reload()
    assert facts.is_visible()
    page.close()


def test_a_phone_keeps_the_columns_of_trials_and_shows_a_whole_command(show):
    def trial(ram, cycles):
        figures = {"ram_bytes": ram, "cycles": cycles}
        proposal = {"strategy": "cost", "summary": "a long summary " * 5, "code": "x", "goes": "y"}
        return Fix(**proposal, helps=True, status=Status.DELEGATED, layout="", figures=figures)

    over = {"budgets": (Budget(name="max_ram", limit=1, figure=4000),), "outcome": "failed"}
    tried = costing(status=Status.OVER_BUDGET, fixes=(trial(1, 98_765_432), trial(20, 3)), **over)
    worse = against(costing(), costing("test_" + "long_" * 30, cycles=3000))
    page = show(run_of(tried, worse), 360)
    edges = page.locator(".diagnosis .trials tr").evaluate_all(
        """rows => rows.map(row => [...row.querySelectorAll(".number")]
            .map(cell => cell.getBoundingClientRect().right))"""
    )
    assert len(edges) == 4
    assert all(row == edges[0] == sorted(set(row)) for row in edges)
    clipped = "all => all.filter(each => each.scrollWidth > each.clientWidth).length"
    assert worse.baseline.command in page.locator("pre.code").all_inner_texts()
    assert page.locator("pre, .trials td").evaluate_all(clipped) == 0


def colour(page, selector, name):
    value = page.locator(selector).first.evaluate(f"e => getComputedStyle(e).{name}")
    return tuple(int(part) for part in value.removeprefix("rgb(").removesuffix(")").split(","))


def contrast(*colours):
    def luminance(colour):
        linear = [((part / 255 + 0.055) / 1.055) ** 2.4 for part in colour]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    dark, light = sorted(map(luminance, colours))
    return (light + 0.05) / (dark + 0.05)


def test_filter_by_keyboard(page):
    good_row = page.locator("tr.fine")
    tab_to(page, "failures-only")
    page.keyboard.press("Space")
    assert not good_row.is_visible()
    assert page.locator("tr.failing").is_visible()
    page.keyboard.press("Space")
    assert good_row.is_visible()


def test_colours_are_distinct_and_legible(page):
    npu, cpu = (colour(page, f"svg .{kind} rect", "fill") for kind in ("delegate", "cpu"))
    assert npu != cpu
    pairs = [
        (colour(page, f"svg {text}", "fill"), fill)
        for text in ("text", ".sub")
        for fill in (npu, cpu)
    ]
    for selector in ("body", ".mark.bad", ".mark.good"):
        pairs.append((colour(page, selector, "color"), colour(page, selector, "backgroundColor")))
    for selector in (".failures a", ".flag", ".back", ".quiet"):
        pairs.append(
            (colour(page, selector, "color"), colour(page, ".failures", "backgroundColor"))
        )
    assert min(contrast(*pair) for pair in pairs) >= 4.5


def test_deep_graph_stays_readable_and_text_stays_text(page):
    page.locator(".case.fine .heading a").click()
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.locator(".case.fine .picture").bounding_box()["height"] < 800
    assert page.evaluate("""[...document.querySelectorAll("svg g")].every(box =>
        box.getBBox().width <= box.querySelector("rect").getBBox().width + 1)""")
    assert page.locator(".case.fine h3", has_text="Lowered graph").is_visible()
    first = page.locator(".case.fine svg g").first.locator(".sub").all_text_contents()
    assert " ".join(first) == ("2 convolution, 1 add, " * 5).strip()
    assert page.locator("pre").inner_text() == HOSTILE
    assert page.locator("script").count() == 0


MODEL = """\
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Mish())

    def forward(self, x):
        return self.body(x).sin().square()

torch.manual_seed(0)
model = Model().eval()
"""


@pytest.mark.real
def test_a_fix_that_is_copied_from_the_page_passes(browser, run, pytester):
    test = """
        from a_model import model

        @once
        def test_it(delegation):
            delegation.check(model, image())
    """
    (pytester.path / "a_model.py").write_text(MODEL)
    failed = run(test, "--delegation-fixes=on", "--delegation-html=r.html")
    failed.result.assert_outcomes(failed=1)

    phone = {"width": 360, "height": HEIGHT}
    context = browser.new_context(permissions=["clipboard-read"], viewport=phone)
    page = context.new_page()
    page.goto((pytester.path / "r.html").as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    fix, copies = page.locator(".diagnosis div", has_text="Tried together, and it passes"), []
    for block in fix.locator("pre.code").all():
        block.click()
        page.keyboard.press("ControlOrMeta+C")
        copies.append(page.evaluate("navigator.clipboard.readText()"))
    page.locator(".case .back").first.focus()
    for by_mouse in copies:
        for key in ("Tab", "ControlOrMeta+A", "ControlOrMeta+C"):
            page.keyboard.press(key)
        assert page.evaluate("navigator.clipboard.readText()") == by_mouse
    subclass, line, *definitions = copies
    lines = [(fix.locator("pre.replaced").inner_text(), line)]
    context.close()

    (pytester.path / "a_model.py").write_text(edited(MODEL, lines, definitions, [subclass]))
    run(None).result.assert_outcomes(passed=1)
