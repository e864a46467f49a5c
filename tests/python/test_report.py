"""The figures in the HTML report, and its file. test_report_browser.py looks at the page itself."""

import json
import re

import numpy as np
import onnx
import pytest
from ml_dtypes import bfloat16
from onnx import helper
from report_support import CALIB, EVAL, MODEL, chain, hostile_model, read_figures
from support import make_graph, make_model, normal, save, sqnr

import bitwright


def through_bf16(x):
    return x.astype(bfloat16).astype(np.float32)


@pytest.fixture(scope="module")
def rounded(tmp_path_factory):
    """Three layers with bf16 weights and activations: (folder, weights, samples)."""
    folder = tmp_path_factory.mktemp("report")
    model, weights = chain(folder / "model.onnx", ["a", "b", "c"])
    plan = folder / "plan.toml"
    plan.write_text('version = 1\n[[rule]]\npattern = "linear"\nweights = "bf16"\nactivations = "bf16"\n')
    x = normal(8, 32, seed=9)
    bitwright.quantize(model, folder / "out.onnx", plan=plan, eval={"x": x}, report=folder / "out.html")
    return folder, weights, x


def test_each_layers_own_and_total_errors_are_numpys(rounded):
    folder, weights, x = rounded
    exact, drifted = x, x
    for weight, layer in zip(weights, read_figures(folder / "out.html")["measured"]["layers"], strict=True):
        own, total = (through_bf16(each) @ through_bf16(weight) for each in (exact, drifted))
        assert layer["own"] == pytest.approx(sqnr(exact @ weight, own), abs=0.05)
        assert layer["total"] == pytest.approx(sqnr(exact @ weight, total), abs=0.05)
        exact, drifted = np.tanh(exact @ weight), np.tanh(total)


def test_sizes_are_those_of_the_files_and_times_add_up(rounded):
    folder, _, _ = rounded
    figures = read_figures(folder / "out.html")
    for key, name, element in [("reference", "model.onnx", 4), ("measured", "out.onnx", 2)]:
        model = figures[key]
        assert (model["name"], model["bytes"]) == (name, (folder / name).stat().st_size)
        assert [layer["bytes"] for layer in model["layers"]] == [32 * 32 * element] * 3
        assert 0 < sum(layer["seconds"] for layer in model["layers"]) <= model["seconds"] * 1.000001


def test_histograms_are_numpys(rounded):
    folder, weights, x = rounded
    first = next(each for each in read_figures(folder / "out.html")["distributions"] if each["layer"] == 0)
    for counted, values in [(first["weights"], weights[0]), (first["input"], x)]:
        edges = (counted["first"] + np.arange(len(counted["counts"]) + 1)) * counted["width"]
        assert counted["counts"] == np.histogram(values, edges)[0].tolist()
        assert (counted["low"], counted["high"]) == (values.min(), values.max())
    assert sum(first["result"]["counts"]) == sum(first["otherResult"]["counts"]) == x.size


def test_a_fixed_plans_point_is_what_that_plan_gives(rounded, tmp_path):
    folder, _, x = rounded
    plans = {plan["name"]: plan for plan in read_figures(folder / "out.html")["fixedPlans"]}
    assert list(plans) == ["bf16", "int16", "int8", "int4"]
    report = bitwright.quantize(folder / "model.onnx", tmp_path / "int4.onnx", plan="int4", eval={"x": x})
    assert plans["int4"]["bytes"] == report.output_bytes
    assert plans["int4"]["outputs"][0]["sqnr"] == pytest.approx(report.outputs[0].sqnr)


def test_the_layer_to_blame_comes_first_though_later_ones_carry_its_error(tmp_path):
    model, weights = chain(tmp_path / "model.onnx", "abcd")
    weights[1] = weights[1] + normal(32, 32, seed=7) / 50
    other, _ = chain(tmp_path / "other.onnx", "abcd", weights=weights)
    bitwright.compare(model, other, {"x": normal(4, 32)}, report=tmp_path / "out.html")
    figures = read_figures(tmp_path / "out.html")
    assert [layer["own"] < 100 for layer in figures["measured"]["layers"]] == [False, True, False, False]
    assert [layer["total"] < 30 for layer in figures["measured"]["layers"]] == [False, True, True, True]
    assert [each["layer"] for each in figures["distributions"]] == [1]


@pytest.mark.parametrize("plan", ["int8", "int8-static", "cadence/default"])
def test_both_commands_report_what_they_print(cli, tmp_path, plan):
    out, page = tmp_path / "out.onnx", tmp_path / "out.html"
    data = tmp_path / "few.npz"
    np.savez(data, image=np.load(EVAL)["image"][:20])
    words = ["--plan", plan, "--calib", CALIB, "--eval", data, "--report", page, "--json", "--threads", 1]
    printed = json.loads(cli("quantize", MODEL, "-o", out, *words).stdout)
    figures = read_figures(page)
    assert figures["notes"] == []
    assert figures["outputs"][0]["sqnr"] == printed["outputs"][0]["sqnr"]
    keys = ["name", "weights", "activations"]
    assert [[each[key] for key in keys] for each in figures["layers"]] == [
        [each[key] for key in keys] for each in printed["layers"]
    ]
    stored = sum(len(each.raw_data) for each in onnx.load(out).graph.initializer)
    assert sum(layer["bytes"] for layer in figures["measured"]["layers"]) == pytest.approx(stored, rel=0.05)

    words = ["--input", data, "--report", page, "--json", "--threads", 1]
    printed = json.loads(cli("compare", MODEL, out, *words).stdout)
    figures = read_figures(page)
    shown = zip(figures["layers"], figures["measured"]["layers"], strict=True)
    totals = {layer["name"]: measured["total"] for layer, measured in shown}
    assert all(totals[layer["name"]] == layer["sqnr"] for layer in printed["layers"])
    assert {layer["weights"] for layer in figures["layers"] if layer["weightCount"]} & {"int8", "uint8"}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["few.npz", "out.html", "out.onnx"]


def test_a_layer_in_a_branch_has_only_its_total_error(tmp_path):
    like = (np.float32, [2, 32])
    inner = make_graph([helper.make_node("MatMul", ["x", "w"], ["y"], "inner")], {}, {"y": like})
    plain = make_graph([helper.make_node("Identity", ["x"], ["same"])], {}, {"same": like})
    node = helper.make_node("If", ["flag"], ["out"], then_branch=inner, else_branch=plain)
    feed = {"x": normal(2, 32), "flag": np.array(True)}
    model = save(make_model([node], feed, {"out": like}, {"w": normal(32, 32)}), tmp_path / "model.onnx")
    report = bitwright.quantize(model, tmp_path / "out.onnx", eval=feed, report=tmp_path / "out.html")
    (layer,) = read_figures(tmp_path / "out.html")["measured"]["layers"]
    assert layer["total"] == pytest.approx(report.outputs[0].sqnr)
    assert "own" not in layer


def test_names_cannot_leave_the_figures_and_nothing_is_fetched(cli, tmp_path):
    names = hostile_model(tmp_path / "model.onnx")
    page = tmp_path / "out.html"
    cli("quantize", tmp_path / "model.onnx", "-o", tmp_path / "<b>.onnx", "--report", page)
    assert [layer["name"] for layer in read_figures(page)["layers"]] == names
    text = page.read_text()
    assert text.count("<script") == text.count("</script>") == 2
    assert not re.search(r"<img|<b>|<!--|https?:|url\(|@import", text)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("absent/out.html", "No such file"),
        (".", "folder"),
        ("n" * 300, "too long"),
        ("out.onnx", "this is the model to write"),
        ("model.onnx", "this is the model to quantize"),
    ],
)
def test_a_bad_path_is_refused_before_any_work(tmp_path, name, cause):
    model, _ = chain(tmp_path / "model.onnx", "a")
    with pytest.raises(bitwright.Error, match=cause):
        bitwright.quantize(model, tmp_path / "out.onnx", report=tmp_path / name, progress=pytest.fail)
    if name != "out.onnx":
        with pytest.raises(bitwright.Error):
            bitwright.compare(
                model, model, {"x": normal(1, 32)}, report=tmp_path / name, progress=pytest.fail
            )
    assert list(tmp_path.iterdir()) == [model]


@pytest.mark.parametrize("calls", [1, 5, 30])
def test_a_job_cancelled_while_reporting_leaves_both_files(tmp_path, calls):
    model, _ = chain(tmp_path / "model.onnx", "ab")
    old = [tmp_path / "out.html", tmp_path / "out.onnx"]
    for path in old:
        path.write_text("old")
    stages = []

    def cancel(stage, *_):
        stages.append(stage)
        if stages.count("measuring for the report") == calls:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        bitwright.quantize(model, old[1], report=old[0], progress=cancel)
    assert sorted(tmp_path.iterdir()) == [model, *old]
    assert [path.read_text() for path in old] == ["old", "old"]
