"""The HTML report in headless Chromium. Set SCREENSHOTS to a folder to keep pictures."""

import os
import shutil
from pathlib import Path

import pytest

from pytest_delegation.records.result import GraphNode
from pytest_delegation.report import html
from records import HOSTILE, entry, fallback, run_of

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "Install Chromium, and put it on PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(params=["light", "dark"])
def page(browser, request, tmp_path):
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
    (tmp_path / "report.html").write_text(html.render(run), encoding="utf-8")
    page = browser.new_page(color_scheme=request.param, viewport={"width": 1200, "height": 800})
    events = []
    page.on("request", lambda sent: events.append(sent.url))
    page.on("dialog", lambda dialog: events.append(dialog.message))
    page.goto((tmp_path / "report.html").as_uri())
    yield page
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder) / f"{request.node.name}.png", full_page=True)
    page.close()
    assert events == [(tmp_path / "report.html").as_uri()]


def colour(page, selector, name):
    value = page.locator(selector).first.evaluate(f"e => getComputedStyle(e).{name}")
    return tuple(int(part) for part in value.removeprefix("rgb(").removesuffix(")").split(","))


def contrast(*colours):
    def luminance(colour):
        linear = [((part / 255 + 0.055) / 1.055) ** 2.4 for part in colour]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    dark, light = sorted(map(luminance, colours))
    return (light + 0.05) / (dark + 0.05)


def test_filter_and_cases_by_keyboard(page):
    good_row, good_picture = page.locator("tr.fine"), page.locator("details.fine svg")
    page.keyboard.press("Tab")
    page.keyboard.press("Space")
    assert not good_row.is_visible()
    assert page.locator("tr.failing").is_visible()
    page.keyboard.press("Space")
    assert good_row.is_visible()
    assert not good_picture.is_visible()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    good_picture.wait_for(state="visible")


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
    assert min(contrast(*pair) for pair in pairs) >= 4.5


def test_deep_graph_stays_readable_and_text_stays_text(page):
    page.locator("details.fine summary").click()
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.locator("details.fine .picture").bounding_box()["height"] < 800
    assert page.evaluate("""[...document.querySelectorAll("svg g")].every(box =>
        box.getBBox().width <= box.querySelector("rect").getBBox().width + 1)""")
    assert HOSTILE in page.locator("pre").inner_text()
    assert page.locator("script").count() == 0
