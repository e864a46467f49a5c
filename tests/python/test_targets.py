"""What each target of a search offers, and what it says that a plan costs."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node as node
from report_support import CALIB, EVAL, MODEL
from search_support import METRICS, WIDTH, both_outputs, branches, rows
from support import make_model, normal, run_ort, save, sqnr

import bitwright as bw

pytestmark = pytest.mark.filterwarnings("ignore")

DEVICE = """unit = "microjoules"

[[candidate]]
label = "host"
pattern = "linear"
cost = { per_product = 4, per_layer = 100 }

[[candidate]]
label = "npu"
pattern = "linear"
name = "block.[12]"
weights = "int8"
cost = { per_product = 1, per_output = 2, per_conversion = 3 }
"""


@pytest.fixture
def model(tmp_path):
    return branches(tmp_path / "model.onnx")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.onnx"


def encoder(path):
    """A table, an attention of two heads and a linear layer."""
    nodes = [node("Gather", ["table", "ids"], ["x"], "table")]
    for name in "qkv":
        nodes += [
            node("MatMul", ["x", f"{name}.weight"], [f"{name}0"]),
            node("Reshape", [f"{name}0", "heads"], [f"{name}1"]),
            node("Transpose", [f"{name}1"], [name], perm=[0, 2, 3, 1] if name == "k" else [0, 2, 1, 3]),
        ]
    nodes += [
        node("MatMul", ["q", "k"], ["s"]),
        node("Softmax", ["s"], ["p"]),
        node("MatMul", ["p", "v"], ["a"]),
        node("MatMul", ["a", "o.weight"], ["y"]),
    ]
    weights = {f"{name}.weight": normal(32, 32, seed=i) / 12 for i, name in enumerate("qkv")}
    weights |= {"o.weight": normal(16, 16), "table": normal(2000, 32), "heads": np.array([0, 0, 2, 16])}
    return save(make_model(nodes, {"ids": (np.int64, ["batch", 12])}, ["y"], weights), path)


def test_cpu_prices_every_fixed_plan_and_shrinks_tables(tmp_path, out):
    model = encoder(tmp_path / "encoder.onnx")
    calib, fresh = ({"ids": np.random.default_rng(n).integers(0, 2000, (n, 12))} for n in (32, 64))
    report = bw.quantize(model, out, calib=calib, budget={"sqnr": 10}, threads=1)
    found = report.search
    assert (found.cost_unit, found.timed_shapes) == ("seconds", {"ids": [1, 12]})
    assert {point.name for point in found.curve} >= {"float", "bf16", "int16", "int8", "int8-static", "int4"}
    offered = {layer.pattern: [effect.format for effect in layer.formats[:3]] for layer in found.layers}
    assert offered["attention"] == offered["embedding"] == ["float", "bf16", "int8"]
    assert sqnr(*both_outputs(model, out, fresh)) >= 10
    if not any(point.name == "float" and point.chosen for point in found.curve):
        assert out.stat().st_size < 0.7 * model.stat().st_size


@pytest.mark.parametrize("minimize", ["latency", "size"])
def test_onnxruntime_gets_only_unsigned_bytes_and_meets_the_budget_itself(out, minimize):
    options = {"budget": {"sqnr": 25}, "target": "onnxruntime", "minimize": minimize, "threads": 1}
    report = bw.quantize(MODEL, out, calib={"image": np.load(CALIB)["image"][:32]}, **options)
    assert {(layer.weights, layer.activations) for layer in report.layers if layer.weight_count} <= {
        ("f32", "f32"),
        ("uint8", "uint8"),
    }
    assert onnx.TensorProto.INT8 not in {each.data_type for each in onnx.load(out).graph.initializer}
    fresh = {"image": np.load(EVAL)["image"]}
    assert sqnr(run_ort(MODEL, fresh)[0], run_ort(out, fresh)[0]) >= 25


@pytest.mark.parametrize("card", ["tenstorrent", "wormhole"])
def test_a_cards_cost_is_that_of_its_estimate(model, out, card):
    report = bw.quantize(model, out, calib=rows(16), budget={"pcc": 0.9995}, target=card, threads=1)
    assert METRICS["pcc"](*both_outputs(model, out, rows(64, 3))) >= 0.9995
    assert (report.search.cost_unit, report.search.cost) == ("cycles", report.tenstorrent.estimate.cycles)
    assert report.search.cost < report.search.float_cost
    labels = [effect.format.split("+")[0].split("/") for effect in report.search.layers[0].formats]
    assert [set(part) for part in zip(*labels, strict=True)] == [
        {"bf16", "bfloat8_b", "bfloat4_b"},
        {"lofi", "hifi2", "hifi3", "hifi4"},
        {"bf16", "f32"},
    ]


@pytest.mark.parametrize("minimize", ["latency", "size"])
def test_cadence_widens_only_what_the_budget_needs(model, out, minimize):
    options = {"calib": rows(64), "target": "cadence", "minimize": minimize, "threads": 1}
    loose = bw.quantize(model, out, budget={"sqnr": 25}, **options)
    assert {layer.weights for layer in loose.layers if layer.weight_count} == {"int8"}
    tight = bw.quantize(model, out, budget={"sqnr": 45}, **options)
    assert [layer.weights for layer in tight.layers if layer.weight_count][::2] == ["f32", "int8"]
    assert tight.layers[0].reason == "the search found nothing cheaper within the budget"
    assert sqnr(*both_outputs(model, out, rows(256, 3))) >= 45


def test_a_files_costs_are_its_formula(tmp_path, model, out):
    (tmp_path / "device.toml").write_text(DEVICE)
    report = bw.quantize(model, out, calib=rows(32), budget={"sqnr": 30}, target=tmp_path / "device.toml")
    assert [layer.weights for layer in report.layers] == ["f32", "int8", "int8"]
    host, npu = 4 * WIDTH**2 + 100, WIDTH**2 + 2 * WIDTH
    assert (report.search.cost_unit, report.search.float_cost) == ("microjoules", 3 * host)
    assert report.search.cost == host + 2 * npu


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("per_output", "per_outptu", r'device.toml:13: unknown key "per_outptu"; did you mean "per_output"'),
        ('"int8"', '"int9"', r"device.toml:12: .*int9"),
        ("per_layer = 100", "per_layer = -1", r"device.toml:6: .* a number from 0 up"),
        ('label = "npu"\n', "", r'device.toml:8: a candidate needs a "label"'),
        ("cost = { per_product = 4, per_layer = 100 }", "", r'device.toml:3: this candidate needs a "cost"'),
        ("[[candidate]]", "[[candidate]", r"device.toml:3: not valid TOML"),
        ("block.[12]", "absent", "a format for no layer"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, model, out, right, wrong, message):
    (tmp_path / "device.toml").write_text(DEVICE.replace(right, wrong, 1))
    with pytest.raises(bw.Error, match=message):
        bw.quantize(model, out, calib=rows(32), budget={"sqnr": 30}, target=tmp_path / "device.toml")


def test_an_unknown_target_lists_the_known_ones(model, out):
    with pytest.raises(bw.Error, match=r"onnxruntme.*onnxruntime"):
        bw.quantize(model, out, calib=rows(32), budget={"sqnr": 30}, target="onnxruntme")
