"""The report, in a real browser."""

import kernels
import numpy as np
import pytest
from support import ROOT, draw_normal, make_single_node_case, require_providers, run_cli, save_case_directory

import studykit
from studykit.providers.onnxruntime.browser import find_browser

pytestmark = pytest.mark.slow

EXAMPLE_DIRECTORY = ROOT / "data" / "webnn-example"
MIN_CAUSE_WIDTH = 200  # pixels, about 30 characters


@pytest.fixture(scope="module")
def browser():
    require_providers("wasm")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_browser())


@pytest.fixture(scope="module")
def catalogue_report(tmp_path_factory):
    return studykit.report(studykit.load(ROOT / "data" / "results"), tmp_path_factory.mktemp("page") / "report.html")


def open_page(browser, path, width=1280, anchor=""):
    """Open the report `path` at `anchor` in a viewport of `width`, and return the page."""
    context = browser.new_context(
        viewport={"width": width, "height": 800}, permissions=["clipboard-read", "clipboard-write"]
    )
    page = context.new_page()
    page.on("pageerror", lambda error: pytest.fail(str(error)))
    page.set_default_timeout(15_000)
    page.goto(path.as_uri() + anchor)
    return page


def copy_item_text(page, item):
    """Click the copy button of `item` and return the clipboard's text."""
    item.locator("> .tools button").click()
    item.get_by_text("Copied").wait_for()
    return page.evaluate("navigator.clipboard.readText()")


@pytest.mark.parametrize("width", [1280, 400])
def test_catalogue_report_filters_copies_and_links(browser, catalogue_report, width):
    assert catalogue_report.stat().st_size < 5_000_000
    page = open_page(browser, catalogue_report, width)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    for expected_text in "not a GPU", "not hardware", "crash":
        assert expected_text in page.inner_text("#providers")
    assert width < 1280 or page.locator(".worst li").first.bounding_box()["y"] < 800

    page.locator("td a[data-op='MatMul'][data-provider='webgpu']").click()
    (crash,) = page.locator(".finding[data-harm=crash]:visible").all()
    assert crash.locator("dd").first.bounding_box()["width"] > MIN_CAUSE_WIDTH
    text = copy_item_text(page, crash)
    assert "SIGSEGV" in text
    assert f"`studykit save results {crash.get_attribute('id')}`" in text
    assert "not a GPU" in text

    page.get_by_role("button", name="Clear").click()
    page.get_by_label("Search").fill("sigmoid cpu")
    assert "Sigmoid" in page.locator(".finding[data-harm='small results']:visible").first.inner_text()
    assert not page.locator(".finding[data-harm=crash]:visible").count()

    page.get_by_label("Search").fill("")
    page.locator("#limit-Exp-float32 > summary").click()
    row = page.locator("#limit-Exp-float32 .rows .item").first
    row.locator("summary").click()
    assert "- derived bound: atol" in copy_item_text(page, row)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    link = row.get_by_role("link", name="Link").get_attribute("href")
    open_page(browser, catalogue_report, width, link).locator(f"[id='{link[1:]}'] svg").wait_for()


def test_closed_sections_print(browser, small_results, tmp_path):
    page = open_page(browser, studykit.report(small_results, tmp_path / "r.html"), 700)
    evidence = page.get_by_text("derived bound").first
    cause = page.locator(".finding dd").last
    assert not evidence.is_visible()
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert evidence.is_visible()
    assert cause.is_visible()
    assert cause.bounding_box()["width"] > MIN_CAUSE_WIDTH


def prepare_commands(directory):
    """Write test inputs into `directory`, and return (CLI arguments, expected text) by command kind."""
    case = make_single_node_case("Softmax", draw_normal(3, 5))
    save_case_directory(directory / "case", case)
    np.savez(directory / "in.npz", **case.inputs, spare=np.ones(2))
    faulty_provider = f"python:function={kernels.__file__}:run_with_wrong_softmax_axis"
    return {
        "wpt": (["wpt", EXAMPLE_DIRECTORY], "3 of 4 subtests pass by WPT's rule"),
        "triage": (["wpt", EXAMPLE_DIRECTORY, "--report", EXAMPLE_DIRECTORY / "report.md"], "The device was not run"),
        "layers": (["check", "case", "--layers", "--provider", faulty_provider], "First flagged node: Softmax_0"),
        "qdq": (["qdq", "--ops", "Add", "--draws", 1], "pass by onnxruntime's rule"),
        "own": (["check", "case/model.onnx", "--inputs", "in.npz"], "no input named"),
        "history": (["history", "--ops", "LeakyRelu"], "0 depend on order"),
        "unjudged": (["run", "--ops", "Exp", "--providers", "recorded"], "Judged 0 of"),
    }


@pytest.mark.parametrize("kind", ["wpt", "triage", "layers", "qdq", "own", "history", "unjudged"])
def test_each_commands_report_leads_with_its_summary(browser, tmp_path, kind):
    arguments, expected_text = prepare_commands(tmp_path)[kind]
    stdout = run_cli(*arguments, "--out", "out", cwd=tmp_path).stdout
    assert expected_text in stdout
    assert run_cli("report", "out", "--out", "r.html", cwd=tmp_path).returncode == 0
    for width in 1280, 400:
        page = open_page(browser, tmp_path / "r.html", width)
        assert page.inner_text(".lead") == stdout.splitlines()[0]
        assert expected_text in page.inner_text("body")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        page.screenshot(path=tmp_path / f"{kind}-{width}.png", full_page=True)
    assert ("Nothing was judged" in page.inner_text("#providers")) == (kind == "unjudged")
