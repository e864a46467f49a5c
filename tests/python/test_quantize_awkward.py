"""Valid models of kinds that break quantizers."""

from itertools import pairwise

import numpy as np
import pytest
from onnx import numpy_helper
from onnx.helper import make_node as node
from quantized import PLANS, quantize, weight, write_plan
from support import make_model, normal, run_ours, save

import bitwright

f32 = np.float32
X = {"x": normal(32, 96)}
pytestmark = [
    pytest.mark.parametrize("plan", PLANS),
    pytest.mark.filterwarnings("ignore:the plan quantizes no layer"),
]


def test_outputs_of_different_sizes_share_no_scale(tmp_path, plan):
    nodes = [
        node("MatMul", ["x", "w1"], ["a"]),
        node("Mul", ["a", "pixels"], ["xy"]),
        node("MatMul", ["x", "w2"], ["b"]),
        node("Sigmoid", ["b"], ["p"]),
        node("Concat", ["xy", "p"], ["all"], axis=1),
        node("Split", ["all", "sizes"], ["boxes", "scores"], axis=1),
    ]
    weights = {"w1": weight(96, 4), "w2": weight(96, 80), "pixels": f32(640), "sizes": np.array([4, 80])}
    quantize(tmp_path, make_model(nodes, X, ["boxes", "scores"], weights), X, plan)


def test_a_float16_model_keeps_its_types_and_shrinks(tmp_path, plan):
    feed = {"x": X["x"].astype(np.float16)}
    nodes = [
        node("Gemm", ["x", "w1", "b"], ["t"]),
        node("Relu", ["t"], ["u"]),
        node("MatMul", ["u", "w2"], ["v"]),
    ]
    weights = {"w1": weight(96, 256), "b": normal(256), "w2": weight(256, 96), "positions": normal(32, 96)}
    weights = {name: array.astype(np.float16) for name, array in weights.items()}
    model = make_model([*nodes, node("Add", ["v", "positions"], ["y"])], feed, ["y"], weights)
    assert quantize(tmp_path, model, feed, plan).ratio < 0.65


def test_gemm_attributes_are_honoured(tmp_path, plan):
    nodes = [
        node("Gemm", ["x", "w1", "b1"], ["t"], alpha=0.5, beta=2.0, transB=1),
        node("Gemm", ["t", "w2", "b2"], ["y"], alpha=-3.0, transA=1),
    ]
    weights = {"w1": weight(160, 96), "b1": normal(1, 160), "w2": weight(32, 96), "b2": f32(0.7)}
    assert quantize(tmp_path, make_model(nodes, X, ["y"], weights), X, plan).ratio < 0.4


def attention(blocked):
    nodes = [node("MatMul", ["x", f"w{part}"], [part]) for part in "qkv"]
    nodes += [
        node("Transpose", ["k"], ["kt"]),
        node("MatMul", ["q", "kt"], ["scores"]),
        node("Add", ["scores", "mask"], ["masked"]),
        node("Mul", ["masked", "scale"], ["scaled"]),
        node("Softmax", ["scaled"], ["p"]),
        node("MatMul", ["p", "v"], ["y"]),
    ]
    feed = X | {"mask": np.triu(np.full((32, 32), blocked, f32), 1)}
    weights = {f"w{part}": weight(96, 96, seed=i + 1) for i, part in enumerate("qkv")}
    return make_model(nodes, feed, ["y"], weights | {"scale": f32(0.1)}), feed


@pytest.mark.parametrize("blocked", [-np.inf, np.finfo(f32).min, -1e9])
def test_masks_stay_float_even_when_a_rule_reaches_them(tmp_path, plan, blocked):
    toml = f'[[rule]]\npattern = ["add", "matmul"]\nactivations = "uint8"\n[[rule]]\ninclude = "{plan}"'
    result = quantize(tmp_path, *attention(blocked), write_plan(tmp_path, toml))
    (kept,) = (layer for layer in result.report.layers if layer.activations == "f32")
    assert kept.pattern == "add"
    assert '"mask" holds' in kept.reason


def test_attention_products_stay_float(tmp_path, plan):
    assert [layer.pattern for layer in quantize(tmp_path, *attention(-np.inf), plan).report.layers] == [
        "linear"
    ] * 3


def test_new_names_avoid_those_in_use(tmp_path, plan):
    taken = ["w_scale", "w_codes", "x_zero_point", "x_rounded", "b_decoded", "codes", "Y"]
    nodes = [node("Gemm", ["x", "w", "b"], [taken[0]], name="same")]
    nodes += [node("Neg", [a], [b]) for a, b in pairwise(taken)]
    nodes += [node("Gemm", [taken[-1], "W", "b"], ["y"])]
    weights = {"w": weight(96, 96), "W": weight(96, 96, seed=2), "b": normal(96)}
    quantize(tmp_path, make_model(nodes, X, ["y"], weights), X, plan)


def test_an_old_opset_with_weights_listed_as_inputs(tmp_path, plan):
    feed = {"x": normal(1, 16, 6, 6)}
    weights = {
        "w": weight(48, 16, 3, 3),
        "g": normal(48),
        "b": normal(48),
        "m": normal(48),
        "v": np.ones(48, f32),
    }
    nodes = [
        node("Pad", ["x"], ["p"], pads=[0, 0, 1, 1, 0, 0, 1, 1]),
        node("Conv", ["p", "w"], ["c"]),
        node("BatchNormalization", ["c", "g", "b", "m", "v"], ["n"]),
        node("Clip", ["n"], ["r"], min=0.0, max=3.0),
        node("Softmax", ["r"], ["y"], axis=1),
    ]
    assert (
        quantize(tmp_path, make_model(nodes, feed | weights, ["y"], weights, opset=9), feed, plan).ratio < 0.4
    )


def test_samples_of_many_lengths_are_all_used(tmp_path, plan):
    batches = [{"x": normal(1, length, 96, seed=length) / 50} for length in (1, 0, 7, 30)] + [
        {"x": normal(1, 9, 96)}
    ]
    model = make_model(
        [node("MatMul", ["x", "w"], ["y"])], {"x": (f32, [1, "s", 96])}, ["y"], {"w": weight(96, 96)}
    )
    report = quantize(tmp_path, model, batches[-1], plan, calib=batches).report
    assert report.calibration_samples == (5 if plan == "int8-static" else 0)  # int8 scales at run time


def test_a_shared_weight_is_stored_once_and_a_shared_bias_is_scaled_for_each(tmp_path, plan):
    feed = {"x": normal(1, 16, 8, 8)}
    nodes = [
        node("Mul", ["x", "ten"], ["big"]),
        node("Conv", ["x", "w", "b"], ["y"]),
        node("Conv", ["big", "w", "b"], ["z"]),
    ]
    weights = {"w": weight(32, 16, 3, 3), "b": normal(32) * 5, "ten": f32(10)}
    assert (
        quantize(tmp_path, make_model(nodes, feed, ["y", "z"], weights), feed, plan).count((32, 16, 3, 3))
        == 1
    )


@pytest.mark.parametrize(("weight_size", "input_size"), [(1e-9, 1), (1, 1e-9), (1e-15, 1e-15), (0, 1)])
def test_a_bias_far_larger_than_the_products_does_not_overflow(tmp_path, plan, weight_size, input_size):
    feed = {"x": X["x"] * f32(input_size)}
    weights = {"w": weight(96, 96) * f32(weight_size), "b": normal(96) * 10}
    quantize(
        tmp_path,
        make_model([node("Gemm", ["x", "w", "b"], ["y"])], feed, ["y"], weights),
        feed,
        plan,
        least=90,
    )


def test_weights_in_constant_nodes_behind_a_transpose(tmp_path, plan):
    nodes = [
        node("Constant", [], ["wt"], value=numpy_helper.from_array(weight(96, 96))),
        node("Transpose", ["wt"], ["w"]),
    ]
    assert (
        quantize(tmp_path, make_model([*nodes, node("MatMul", ["x", "w"], ["y"])], X, ["y"]), X, plan).ratio
        < 0.4
    )


def test_a_weight_that_is_repeated_at_run_time(tmp_path, plan):
    feed = {"x": normal(3, 5, 96)}
    nodes = [
        node("Shape", ["x"], ["n"], end=1),
        node("Concat", ["n", "ones"], ["sizes"], axis=0),
        node("Expand", ["w", "sizes"], ["stack"]),
        node("MatMul", ["x", "stack"], ["y"]),
    ]
    weights = {"w": weight(96, 96), "ones": np.array([1, 1])}
    model = make_model(nodes, {"x": (f32, ["n", 5, 96])}, {"y": (f32, ["n", 5, 96])}, weights)
    assert quantize(tmp_path, model, feed, plan).ratio < 0.4


def test_zero_channels_and_a_tensor_that_is_zero_while_calibrating(tmp_path, plan):
    w = weight(96, 96)
    w[:, ::3] = 0
    nodes = [
        node("MatMul", ["x", "w"], ["t"]),
        node("Mul", ["t", "gate"], ["u"]),
        node("Gemm", ["u", "w2", "b"], ["y"]),
    ]
    feed = X | {"gate": np.array(1, f32)}
    model = make_model(nodes, feed, ["y"], {"w": w, "w2": weight(96, 96, seed=2), "b": normal(96)})
    assert quantize(tmp_path, model, feed, plan, calib=[X | {"gate": np.array(0, f32)}]).ratio < 0.4


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_weights_that_are_not_finite_stay_float(tmp_path, plan, bad):
    w = weight(96, 8)
    w[3, 2] = bad
    source = save(
        make_model([node("MatMul", ["x", "w"], ["y"])], X, ["y"], {"w": w}), tmp_path / "model.onnx"
    )
    (layer,) = bitwright.quantize(source, tmp_path / "small.onnx", plan=plan, calib=[X]).layers
    assert (layer.weights, layer.activations) == ("f32", "f32")
    assert "NaN" in layer.reason
    np.testing.assert_array_equal(run_ours(tmp_path / "small.onnx", X), run_ours(source, X))


def test_a_result_inside_a_layer_may_be_an_output(tmp_path, plan):
    nodes = [
        node("MatMul", ["x", "w"], ["t"]),
        node("Add", ["t", "b"], ["u"]),
        node("MatMul", ["u", "w"], ["y"]),
    ]
    model = make_model(nodes, X, ["t", "u", "y"], {"w": weight(96, 96), "b": normal(96)})
    result = quantize(tmp_path, model, X, plan)
    assert len(np.unique(run_ours(result.path, X)[1])) > 256


@pytest.mark.parametrize("shape", [(32, 1), (1, 1, 32), (32, 32), ()])
def test_a_term_that_is_not_one_for_each_channel_is_no_bias(tmp_path, plan, shape):
    nodes = [node("MatMul", ["x", "w"], ["t"]), node("Add", ["t", "b"], ["y"])]
    quantize(tmp_path, make_model(nodes, X, ["y"], {"w": weight(96, 32), "b": normal(*shape)}), X, plan)


def test_sums_too_long_for_int32_are_done_in_float(tmp_path, plan):
    feed = {"x": np.ones((1, 70000), f32)}
    model = make_model([node("MatMul", ["x", "w"], ["y"])], feed, ["y"], {"w": np.ones((70000, 2), f32)})
    result = quantize(tmp_path, model, feed, plan)
    assert "overflow" in result.report.layers[0].reason
    assert result.ratio < 0.3


def test_what_stays_float_is_listed(tmp_path, plan):
    feed = {"x": normal(200, 96).astype(np.float64)}
    weights = {"w": weight(96, 96).astype(np.float64), "positions": feed["x"]}
    model = make_model(
        [node("MatMul", ["x", "w"], ["t"]), node("Add", ["t", "positions"], ["y"])], feed, ["y"], weights
    )
    report = quantize(tmp_path, model, feed, plan).report
    assert "float64" in report.layers[0].reason
    assert (report.layers[1].name, report.layers[1].weight_count) == ("positions", 200 * 96)
    assert report.warnings == ["the plan quantizes no layer of this model"]


def test_positions_times_frequencies_are_not_rounded(tmp_path, plan):
    feed = X | {"positions": np.arange(32, dtype=f32)[:, None] * 997}
    nodes = [
        node("MatMul", ["positions", "frequencies"], ["angles"]),
        node("Sin", ["angles"], ["waves"]),
        node("MatMul", ["x", "w"], ["t"]),
        node("Mul", ["t", "waves"], ["y"]),
    ]
    weights = {"frequencies": np.logspace(0, -4, 96, dtype=f32)[None], "w": weight(96, 96)}
    quantize(tmp_path, make_model(nodes, feed, ["y"], weights), feed, plan)
