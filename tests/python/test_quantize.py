"""Every kind of layer under the built-in plans, and what the written files promise."""

import subprocess
import sys

import numpy as np
import pytest
from onnx.helper import make_node as node
from quantized import PLANS, quantize, weight, write_plan
from support import make_graph, make_model, normal, run_ort, run_ours, save, sqnr

import bitwright

f32 = np.float32


def mlp(shape=("n", 64)):
    nodes = [
        node("MatMul", ["x", "w1"], ["a"], name="/fc1/MatMul"),
        node("Add", ["a", "b1"], ["h"], name="/fc1/Add"),
        node("Relu", ["h"], ["r"]),
        node("MatMul", ["r", "w2"], ["y"], name="/fc2/MatMul"),
    ]
    weights = {"w1": weight(64, 96), "b1": normal(96), "w2": weight(96, 48)}
    return make_model(nodes, {"x": (f32, shape)}, ["y"], weights)


def residual_network():
    nodes = [
        node("Conv", ["x", "w0", "b"], ["c0"], pads=[1] * 4),
        node("Relu", ["c0"], ["r0"]),
        node("Conv", ["r0", "w1", "b"], ["c1"], pads=[1] * 4),
        node("Add", ["c1", "r0"], ["sum"]),
        node("Relu", ["sum"], ["r1"]),
        node("Conv", ["r1", "w2"], ["y"], strides=[2, 2]),
    ]
    weights = {
        "w0": weight(16, 8, 3, 3),
        "w1": weight(16, 16, 3, 3),
        "w2": weight(24, 16, 1, 1),
        "b": normal(16),
    }
    return make_model(nodes, {"x": (f32, ["n", 8, 9, 9])}, ["y"], weights)


LAYERS = {
    "linear": ("MatMul", (3, 7, 96), (96, 80), {}),
    "linear on a vector": ("MatMul", (96,), (96, 80), {}),
    "gemm": ("Gemm", (9, 96), (80, 96), {"transB": 1}),
    "stack of matrices": ("MatMul", (2, 3, 5, 48), (3, 48, 40), {}),
    "vector": ("MatMul", (40, 4096), (4096,), {}),
    "einsum": ("Einsum", (5, 64), (64, 4, 24), {"equation": "bd,dhk->bhk"}),
    "conv 1-D": ("Conv", (2, 32, 20), (48, 32, 5), {"dilations": [2], "auto_pad": "VALID"}),
    "conv 2-D": ("Conv", (2, 24, 8, 7), (32, 24, 3, 3), {"auto_pad": "SAME_UPPER", "strides": [2, 1]}),
    "conv 3-D": ("Conv", (1, 16, 4, 5, 5), (16, 16, 3, 3, 3), {"pads": [1, 0, 1, 1, 1, 0]}),
    "grouped conv": ("Conv", (2, 48, 6, 6), (64, 12, 3, 3), {"group": 4}),
    "depthwise conv": ("Conv", (2, 160, 9, 9), (160, 1, 7, 7), {"group": 160, "pads": [3] * 4}),
    "transposed conv": ("ConvTranspose", (1, 32, 5, 5), (32, 24, 3, 3), {"strides": [2, 2]}),
    "grouped transposed conv": ("ConvTranspose", (1, 48, 9), (48, 20, 8), {"group": 3}),
}


@pytest.mark.parametrize(("plan", "has_data"), [("int8", False), ("int8", True), ("int8-static", True)])
@pytest.mark.parametrize("kind", LAYERS)
def test_every_kind_of_layer_shrinks(tmp_path, kind, plan, has_data):
    op, x, w, attributes = LAYERS[kind]
    feed = {"x": normal(*x)}
    model = make_model([node(op, ["x", "w"], ["y"], **attributes)], feed, ["y"], {"w": weight(*w)})
    result = quantize(tmp_path, model, feed, plan, least=32, calib=[feed] if has_data else None)
    assert result.ratio < 0.5
    assert [layer.weights for layer in result.report.layers] == ["uint8"]


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize(
    ("op", "w", "x"),
    [("MatMul", (80, 96), (2, 96, 5)), ("MatMul", (2, 60, 64), (64, 5)), ("Gemm", (80, 96), (96, 5))],
)
def test_a_constant_on_the_left_shrinks(tmp_path, plan, op, w, x):
    feed = {"x": normal(*x)}
    result = quantize(
        tmp_path, make_model([node(op, ["w", "x"], ["y"])], feed, ["y"], {"w": weight(*w)}), feed, plan
    )
    assert result.ratio < 0.4
    assert "no integer kernel" in result.report.layers[0].reason


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize(("op", "gates"), [("GRU", 3), ("LSTM", 4), ("RNN", 1)])
def test_recurrent_layers_shrink(tmp_path, plan, op, gates):
    feed = {"x": normal(6, 2, 40)}
    weights = {"w": normal(2, gates * 48, 40) / 8, "r": normal(2, gates * 48, 48, seed=1) / 8}
    layer = node(op, ["x", "w", "r"], ["", "y"], hidden_size=48, direction="bidirectional")
    assert quantize(tmp_path, make_model([layer], feed, ["y"], weights), feed, plan).ratio < 0.4


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("head", ["transposed at run time", "stored twice"])
def test_a_tied_embedding_is_stored_once(tmp_path, plan, head):
    table = normal(500, 32)
    nodes = [node("Gather", ["table", "ids"], ["e"]), node("Gather", ["types", "kinds"], ["t"])]
    nodes += [node("Add", ["e", "t"], ["h"]), node("MatMul", ["h", "head"], ["y"])]
    weights = {"table": table, "types": normal(2, 32, seed=1)}
    if head == "stored twice":
        weights["head"] = table.T.copy()
    else:
        nodes.insert(0, node("Transpose", ["table"], ["head"]))
    feed = {"ids": np.array([[0, 499, -2, 17]]), "kinds": np.array([[0, 1, 1, 0]])}
    result = quantize(tmp_path, make_model(nodes, feed, ["y"], weights), feed, plan)
    assert result.count(table.shape) == 1
    assert [layer.weights for layer in result.report.layers] == ["uint8", "f32", "uint8"]
    assert "smallest" in result.report.layers[1].reason


@pytest.mark.parametrize("plan", PLANS)
def test_layers_inside_subgraphs_are_quantized(tmp_path, plan):
    def branch(result, last):
        nodes = [node("MatMul", ["state", "w"], [f"{result}_t"]), node(last, [f"{result}_t"], [result])]
        return make_graph(nodes, {}, {result: (f32, [4, 96])}, name=result)

    choose = node("If", ["flag"], ["next"], then_branch=branch("p", "Tanh"), else_branch=branch("q", "Sin"))
    body = make_graph(
        [choose, node("Identity", ["go"], ["go_on"])],
        {"i": (np.int64, []), "go": (bool, []), "state": (f32, [4, 96])},
        {"go_on": (bool, []), "next": (f32, [4, 96])},
    )
    feed = {"x": normal(4, 96), "flag": np.array(True)}
    weights = {"w": weight(96, 96), "turns": np.int64(3), "yes": np.array(True)}
    model = make_model(
        [node("Loop", ["turns", "yes", "x"], ["y"], body=body)], feed, {"y": (f32, [4, 96])}, weights
    )
    # Calibration never takes the other branch, which must work all the same.
    result = quantize(tmp_path, model, feed | {"flag": np.array(False)}, plan, calib=[feed])
    assert result.ratio < 0.5
    assert result.count((96, 96)) == 1


def encode(values, symmetric):
    """The centred codes and the scale of each row, by the rule in docs/file-format.md."""
    rows = values.reshape(len(values), -1)
    low, high = np.minimum(rows.min(1, keepdims=True), 0), np.maximum(rows.max(1, keepdims=True), 0)
    step = np.maximum(-low, high) / f32(127) if symmetric else high / f32(255) - low / f32(255)
    scale = np.maximum(step, np.finfo(f32).tiny)
    zero = 128 if symmetric else np.rint(-low / scale)
    codes = np.clip(np.rint(rows * (1 / scale)) + zero, 0, 255) - zero
    return codes.astype(np.float64), scale.astype(np.float64)


@pytest.mark.parametrize("op", ["Gemm", "Conv"])
@pytest.mark.parametrize("activations", ["uint8", "int8", "f32"])
@pytest.mark.parametrize("weights", ["uint8", "int8"])
def test_both_runtimes_compute_the_documented_arithmetic(tmp_path, op, weights, activations):
    x, w, b = normal(5, 70) + 1, weight(33, 70) + f32(0.05), normal(33)
    x[1], x[2], x[3] = 0, -np.abs(x[2]), x[3] * 1e6
    w_codes, w_scale = encode(w, weights == "int8")
    x_codes, x_scale = (x, 1) if activations == "f32" else encode(x, activations == "int8")
    expected = (x_codes @ w_codes.T) * x_scale * w_scale.T + b

    layer = node("Gemm", ["x", "w", "b"], ["y"], transB=1)
    if op == "Conv":
        layer, x, w = node("Conv", ["x", "w", "b"], ["y"]), x.reshape(5, 7, 10), w.reshape(33, 7, 10)
    plan = write_plan(tmp_path, f'[[rule]]\nweights = "{weights}"\nactivations = "{activations}"')
    result = quantize(
        tmp_path, make_model([layer], {"x": x}, ["y"], {"w": w, "b": b}), {"x": x}, plan, calib=None
    )
    for run in (run_ours, run_ort):
        for want, got in zip(expected, run(result.path, {"x": x})[0].reshape(5, 33), strict=True):
            assert sqnr(want, got) > 110


@pytest.mark.parametrize("shape", [(0, 3, 64), (2, 0, 64)])
def test_empty_inputs_run(tmp_path, shape):
    result = quantize(tmp_path, mlp(("n", "s", 64)), {"x": normal(2, 3, 64)})
    for run in (run_ours, run_ort):
        assert run(result.path, {"x": normal(*shape)})[0].shape == (*shape[:2], 48)


def test_static_files_hold_standard_operators_and_round_each_tensor_once(tmp_path):
    result = quantize(tmp_path, residual_network(), {"x": normal(2, 8, 9, 9)}, "int8-static")
    assert [opset.domain for opset in result.model.opset_import] == [""]
    rounded = [each.input[0] for each in result.model.graph.node if each.op_type == "QuantizeLinear"]
    assert rounded == ["x", "r0", "c1", "r1"]


def test_int8_calibrates_convolutions_only_when_it_has_data(tmp_path):
    feed = {"x": normal(2, 8, 9, 9)}
    assert "QuantizeLinear" in quantize(tmp_path, residual_network(), feed).ops
    assert "QuantizeLinear" not in quantize(tmp_path, residual_network(), feed, calib=None).ops
    with pytest.raises(bitwright.Error, match=r"needs calibration data.*--calib"):
        quantize(tmp_path, residual_network(), feed, "int8-static", calib=None)


@pytest.mark.parametrize(("plan", "has_data"), [("int8", False), ("int8-static", True)])
@pytest.mark.parametrize(("model", "shape"), [(mlp, (64,)), (residual_network, (8, 9, 9))])
def test_bits_depend_on_neither_threads_nor_batch_mates(tmp_path, plan, has_data, model, shape):
    x = normal(37, *shape)
    path = quantize(tmp_path, model(), {"x": x}, plan, calib=[{"x": x}] if has_data else None).path
    (whole,) = run_ours(path, {"x": x}, threads=1)
    for threads in (2, 3):
        np.testing.assert_array_equal(run_ours(path, {"x": x}, threads=threads)[0], whole)
    np.testing.assert_array_equal(run_ours(path, {"x": x[5:6]})[0][0], whole[5])
    np.testing.assert_array_equal(run_ours(path, {"x": np.stack([x[0] * 100, x[5]])})[0][1], whole[5])


def test_a_sample_whose_zero_point_is_0_does_not_depend_on_batch_mates(tmp_path):
    x = normal(2, 64)
    x[0, :2] = -8, 7.9998
    x[1] += 1
    toml = '[[rule]]\npattern = "linear"\nweights = "int8"\n'
    plan = write_plan(tmp_path, toml + 'activations = { format = "int16", symmetric = false }')
    path = quantize(tmp_path, mlp(), {"x": x}, plan, calib=None).path
    np.testing.assert_array_equal(run_ours(path, {"x": x[:1]})[0][0], run_ours(path, {"x": x})[0][0])


def test_the_same_samples_give_the_same_bytes_in_any_order(tmp_path):
    x = normal(12, 8, 9, 9)
    files = {
        quantize(tmp_path, residual_network(), {"x": x}, calib=batches, threads=threads).path.read_bytes()
        for batches, threads in [([{"x": x}], 1), ([{"x": row[None]} for row in x[::-1]], 3)]
    }
    assert len(files) == 1


@pytest.mark.parametrize("toml", ['include = "int8"', 'weights = "int8"'])
def test_a_session_with_a_plan_equals_the_written_file(tmp_path, toml):
    feed, plan = {"x": normal(5, 64)}, write_plan(tmp_path, f"[[rule]]\n{toml}")
    written = quantize(tmp_path, mlp(), feed, plan, calib=None).path
    np.testing.assert_array_equal(run_ours(mlp(), feed, plan=plan)[0], run_ours(written, feed)[0])
    with pytest.raises(bitwright.Error, match="needs calibration data"):
        run_ours(mlp(), feed, plan="int8-static")


def test_the_report_measures_the_written_file(tmp_path):
    feed = {"x": normal(40, 64, seed=3)}
    result = quantize(tmp_path, mlp(), feed, "int8-static", calib=[{"x": normal(200, 64)}], eval=[feed])
    report, (want,), (got,) = result.report, run_ours(mlp(), feed), run_ours(result.path, feed)
    assert (report.calibration_samples, report.evaluation_samples) == (200, 40)
    assert report.measured_on == "evaluation samples"
    assert report.output_bytes == result.path.stat().st_size
    (output,) = report.outputs
    a, b = want.ravel().astype(np.float64), got.ravel().astype(np.float64)
    assert output.sqnr == pytest.approx(sqnr(a, b))
    assert 1 - output.cosine == pytest.approx(1 - a @ b / np.sqrt((a @ a) * (b @ b)))
    assert 1 - output.pcc == pytest.approx(1 - np.corrcoef(a, b)[0, 1])
    assert output.max_error == pytest.approx(np.abs(a - b).max())
    assert output.top1 == np.mean(want.argmax(1) == got.argmax(1))


def test_the_report_says_what_it_was_measured_on(tmp_path):
    feed = {"x": normal(1, 64)}
    assert quantize(tmp_path, mlp(), feed, calib=None).report.measured_on == "made-up inputs"
    report = quantize(tmp_path, mlp(), feed, "int8-static", calib=(feed for _ in range(50))).report
    assert (report.measured_on, report.calibration_samples, report.evaluation_samples) == (
        "calibration samples",
        50,
        32,
    )


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_bad_sample_is_named_and_the_old_file_stays(tmp_path, plan, bad):
    (tmp_path / "calib").mkdir()
    for i in range(3):
        x = normal(2, 64)
        x[1, 7] = bad if i == 1 else 0
        np.savez(tmp_path / "calib" / f"{i}.npz", x=x)
    (tmp_path / "small.onnx").write_text("old")
    with pytest.raises(bitwright.Error, match=r"1\.npz.*NaN"):
        quantize(tmp_path, mlp(), {}, plan, calib=tmp_path / "calib")
    assert (tmp_path / "small.onnx").read_text() == "old"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["calib", "model.onnx", "small.onnx"]


@pytest.mark.parametrize("plan", PLANS)
def test_quantizing_twice_changes_no_result(tmp_path, plan):
    feed = {"x": normal(8, 64)}
    first = quantize(tmp_path, mlp(), feed, plan)
    model, expected = first.model, run_ours(first.path, feed)
    with pytest.warns(UserWarning, match="already quantized"):
        second = quantize(tmp_path, model, feed, plan)
    assert second.ratio < 1.05
    np.testing.assert_array_equal(run_ours(second.path, feed), expected)


@pytest.mark.parametrize("plan", PLANS)
def test_compare_lines_layers_up(tmp_path, plan):
    feed = {"x": normal(30, 64)}
    result = quantize(tmp_path, mlp(), feed, plan)
    comparison = bitwright.compare(tmp_path / "model.onnx", result.path, [feed])
    assert comparison.samples == 30
    assert comparison.outputs[0].sqnr == pytest.approx(result.sqnr, abs=0.01)
    assert [layer.name for layer in comparison.layers] == ["fc1", "fc2"]

    def hidden(model):
        model.graph.output.add().name = "h"
        return run_ort(model, feed)[1]

    assert comparison.layers[0].sqnr == pytest.approx(sqnr(hidden(mlp()), hidden(result.model)), abs=0.1)


def test_inspect_lists_what_cannot_run(tmp_path):
    nodes = [node("Swirl", ["x", "w"], ["t"], domain="acme"), node("Twirl", ["t"], ["y"], domain="acme")]
    model = make_model(nodes, {"x": normal(2)}, {"y": normal(2)}, {"w": normal(6, 7)}, domains=["acme"])
    summary = bitwright.inspect(save(model, tmp_path / "model.onnx"), plan="int8")
    assert summary.operators == {"acme.Swirl": 1, "acme.Twirl": 1}
    assert summary.weight_count == 42
    assert len(summary.unsupported) == 2


PEAK_MEMORY = """
import sys, numpy as np, bitwright
rng = np.random.default_rng(0)
batches = ({"x": rng.standard_normal((256, 8, 9, 9), np.float32)} for _ in range(int(sys.argv[1])))
bitwright.quantize(sys.argv[2], sys.argv[3], calib=batches)
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.slow
def test_calibration_memory_does_not_grow_with_the_samples(tmp_path):
    paths = [save(residual_network(), tmp_path / "model.onnx"), tmp_path / "small.onnx"]
    few, many = (
        int(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, n, *paths])) for n in ("20", "200")
    )
    assert many < 1.1 * few


def test_of_many_poor_outputs_only_the_worst_is_named(tmp_path):
    nodes = [node("MatMul", ["x", f"w{i}"], [f"y{i}"]) for i in range(5)]
    weights = {f"w{i}": normal(64, 64, seed=i) for i in range(5)}
    feed = {"x": normal(8, 64)}
    model = save(make_model(nodes, feed, [f"y{i}" for i in range(5)], weights), tmp_path / "model.onnx")
    (tmp_path / "plan.toml").write_text('[[rule]]\npattern = "linear"\nweights = "bfloat2_b"\n')
    with pytest.warns(UserWarning, match="and 4 more are under 10 dB"):
        report = bitwright.quantize(model, tmp_path / "out.onnx", plan=tmp_path / "plan.toml", eval=feed)
    (warning,) = report.warnings
    assert f'"{min(report.outputs, key=lambda output: output.sqnr).name}"' in warning
