"""The HTML report as a reader meets it, in headless Chromium."""

import numpy as np
import pytest
from browser import CHROMIUM, Browser
from report_support import chain, hostile_model, read_figures
from support import normal

import bitwright

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium"),
    pytest.mark.filterwarnings("ignore:the verdict's samples are too few"),
]

NAMES = ["stem", "block.10", "block.9", "head"]
SAMPLES = {"x": normal(64, 32, seed=9)}


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    opened = Browser(tmp_path_factory.mktemp("profile"))
    yield opened
    opened.close()


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    """(the page, the search's report)"""
    folder = tmp_path_factory.mktemp("searched")
    model, _ = chain(folder / "model.onnx", NAMES)
    options = {"calib": SAMPLES, "budget": {"sqnr": 25}, "minimize": "size", "threads": 1}
    return folder / "out.html", bitwright.quantize(
        model, folder / "out.onnx", report=folder / "out.html", **options
    )


def column(browser, section, number):
    return browser.texts(f"#{section} tbody td:nth-child({number})")


def test_the_verdict_comes_first_and_every_section_is_drawn(browser, searched):
    page, report = searched
    browser.open(page)
    shown = browser.evaluate("[...document.querySelectorAll('section:not([hidden])')].map(e => e.id)")
    assert shown == ["verdict", "curve", "layers", "sensitivity", "histograms", "plan"]
    (headline,) = browser.texts("h1")
    assert headline.startswith("Budget met")
    assert f"SQNR {report.search.verdicts[0].value:.1f} dB, for a budget of 25 dB" in headline
    assert browser.texts("#plan pre") == [report.search.plan]
    assert browser.texts("#histograms svg[role=img]")
    assert not any(word in browser.texts("main")[0] for word in ("undefined", "NaN", "null", "[object"))


def test_the_curve_has_the_chosen_point_and_the_fixed_plans(browser, searched):
    page, report = searched
    browser.open(page)
    assert len(browser.texts("#curve [data-kind]")) == len(report.search.curve)
    assert len(browser.texts("#curve [data-kind=chosen]")) == 1
    fixed = [title.split(":")[0] for title in browser.texts("#curve [data-kind=fixed] title")]
    assert fixed == [point.name for point in report.search.curve if point.name and not point.chosen]
    chosen, budget = (
        browser.evaluate(f"Number(document.querySelector('#curve {selector}').getAttribute('{height}'))")
        for selector, height in [("[data-kind] .chosen", "cy"), ("line.budget", "y1")]
    )
    assert chosen < budget  # above it, on the screen


def test_the_table_of_layers_sorts_and_filters(browser, searched):
    page, _ = searched
    browser.open(page)
    assert column(browser, "layers", 2) == NAMES
    browser.click("#layers th button", "Layer")
    assert column(browser, "layers", 2) == ["block.9", "block.10", "head", "stem"]
    errors = dict(
        zip(NAMES, (layer["own"] for layer in read_figures(page)["measured"]["layers"]), strict=True)
    )
    for descends in (False, True):
        browser.click("#layers th button", "Own error")
        assert column(browser, "layers", 2) == sorted(NAMES, key=errors.get, reverse=descends)
    browser.type("#layers input", "block")
    assert sorted(column(browser, "layers", 2)) == ["block.10", "block.9"]


def test_sensitivity_marks_each_layers_chosen_format(browser, searched):
    page, report = searched
    browser.open(page)
    browser.click("#sensitivity .choices button", "SQNR at the outputs")
    chosen = [layer.formats[layer.chosen] for layer in report.search.layers]
    assert column(browser, "sensitivity", 3) == [
        effect.format.replace("+", "", 1).replace("+", ", ") for effect in chosen
    ]
    assert browser.texts("#sensitivity .picked") == [f"{effect.sqnr:.1f} dB" for effect in chosen]


@pytest.mark.parametrize(("width", "dark"), [(1200, False), (400, True)])
def test_nothing_sticks_out_of_the_window(browser, searched, width, dark):
    browser.open(searched[0], width, dark)
    assert browser.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.parametrize("job", ["plan", "search", "compare"])
def test_a_layer_named_script_is_text(browser, cli, tmp_path, job):
    model, out, page = (tmp_path / name for name in ("model.onnx", "<b>.onnx", "out.html"))
    names = hostile_model(model)
    data = tmp_path / "x.npz"
    np.savez(data, **SAMPLES)
    search = ["--calib", data, "--budget", "sqnr=20", "--minimize", "size"] if job == "search" else []
    cli("quantize", model, "-o", out, *search, "--report", page)
    if job == "compare":
        cli("compare", model, out, "--input", data, "--report", page)
    browser.open(page)
    assert column(browser, "layers", 2) == names
    assert browser.texts("main img, main script, main b") == []
