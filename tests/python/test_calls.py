"""Layers in any format: against an emulation in NumPy, and against ONNX Runtime running the written file."""

import json

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.helper import make_node as node
from quantized import Quantized, weight, write_plan
from support import make_graph, make_model, normal, run_ort, run_ours, save, sqnr

import bitwright

pytestmark = pytest.mark.filterwarnings(
    "ignore:output .* is at only", "ignore:ONNX cannot spell", "ignore:the (model|plan) "
)

F32 = np.float32
E4M3, E5M2, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float4_e2m1fn


def cast(x, dtype):
    largest = F32(ml_dtypes.finfo(dtype).max)
    return np.clip(x, -largest, largest).astype(dtype).astype(F32)


def peak(x):
    return np.abs(x).max(axis=-1, keepdims=True)


def in_blocks(size, rounding):
    """`rounding` sees [groups, lines, blocks, values]; a group shares an outer scale."""

    def apply(x):
        length = x.shape[-1]
        padded = np.pad(x, [(0, 0), (0, 0), (0, -length % size)])
        return rounding(padded.reshape(*x.shape[:2], -1, size)).reshape(padded.shape)[..., :length]

    return apply


def whole(rounding):
    return lambda x: rounding(x.reshape(len(x), -1)).reshape(x.shape)


def integers(largest):
    def rounding(x):
        scale = np.maximum(peak(x) / F32(largest), np.finfo(F32).tiny)
        return np.rint(x * (1 / scale)) * scale

    return rounding


def scaled_floats(dtype):
    def rounding(x):
        multiplier = F32(ml_dtypes.finfo(dtype).max) / np.where(peak(x) == 0, F32(1), peak(x))
        return cast(x * multiplier, dtype) * (1 / multiplier)

    return rounding


def mx(dtype):
    def rounding(x):
        top = 1 if dtype is None else np.frexp(F32(ml_dtypes.finfo(dtype).max))[1]
        scale = np.ldexp(F32(1), np.frexp(peak(x))[1] - top)
        elements = (
            np.clip(np.rint(x / scale * 64), -127, 127) / 64 if dtype is None else cast(x / scale, dtype)
        )
        return elements * scale

    return in_blocks(32, rounding)


def nvfp4(x):
    top = np.abs(x).max(axis=(1, 2, 3), keepdims=True)
    with np.errstate(divide="ignore", over="ignore"):
        multiplier = np.minimum(2688 / top, np.finfo(F32).max)
        scale = cast(peak(x) * (multiplier * F32(1 / 6)), E4M3)
        inverse = np.minimum(1 / (scale * (1 / multiplier)), np.finfo(F32).max)
        return cast(x * inverse, E2M1) * scale * (top / 2688)


def block_float(bits):
    def rounding(x):
        power = np.ldexp(F32(1), np.frexp(peak(x))[1] - 1)
        aligned = np.trunc(x / power * 2**23)
        return (
            np.clip(np.rint(aligned / 2 ** (24 - bits)), 1 - 2**bits, 2**bits - 1) * power / 2 ** (bits - 1)
        )

    return in_blocks(16, rounding)


# Each takes [groups, lines, values].
EMULATED = {
    '"bf16"': lambda x: cast(x, ml_dtypes.bfloat16),
    '"f16"': lambda x: cast(x, np.float16),
    '{format = "int16", per = "row"}': whole(integers(32767)),
    '{format = "int8", per = "row"}': whole(integers(127)),
    '"int4"': in_blocks(32, integers(7)),
    '{format = "int4", element = "int3", block = 20}': in_blocks(20, integers(3)),
    '{format = "fp8_e4m3", per = "row"}': whole(scaled_floats(E4M3)),
    '{format = "fp8_e5m2", block = 8}': in_blocks(8, scaled_floats(E5M2)),
    '"mxfp8_e4m3"': mx(E4M3),
    '"mxfp8_e5m2"': mx(E5M2),
    '"mxfp6_e2m3"': mx(ml_dtypes.float6_e2m3fn),
    '"mxfp6_e3m2"': mx(ml_dtypes.float6_e3m2fn),
    '"mxfp4"': mx(E2M1),
    '"mxint8"': mx(None),
    '{format = "mxfp4", element = "e3m4"}': mx(ml_dtypes.float8_e3m4),
    '{format = "nvfp4", per = "row"}': in_blocks(16, nvfp4),
}
BLOCK_FLOATS = {'"bfloat8_b"': block_float(7), '"bfloat4_b"': block_float(3), '"bfloat2_b"': block_float(1)}
# For these the judge is ONNX Runtime alone, whose standard operators share no code with our encoders.
OTHERS = [
    '"tf32"',
    '{format = "bf16", element = "e5m6"}',
    '{format = "fp8_e4m3", scale = "none"}',
    '{format = "fp8_e4m3", element = "e4m3fnuz", per = "row", scale = "pow2", amax_epsilon = 0.5}',
    '{format = "mxfp4", scale_rule = "ceil"}',
    '{format = "mxint8", element = "int5", scale_rule = "ceil", block = 300}',
    '{format = "mxfp4", hadamard = true}',
    '{format = "nvfp4", per = "row", element = "int4", hadamard = true}',
    '{format = "uint8", per = "row"}',
    '{format = "int8", per = "row", symmetric = false, scale_rule = "torchao"}',
    '{format = "int8", per = "row", scale = "pow2", min_scale = 0.01}',
    '{format = "int4", scale_rule = "signed"}',
    '{format = "int4", element = "uint4"}',
    '{format = "int4", element = "uint2", symmetric = true}',
    '{format = "int4", element = "int13", symmetric = false}',
    '{format = "bf16", packer = "dev32"}',
    '{format = "bf16", packer = "dev16"}',
    *(f'{{format = "bfloat8_b", packer = "dev{path}"}}' for path in ("32", "32_precise", "16", "16_precise")),
    '{format = "bfloat4_b", packer = "dev32"}',
]
FOR_WEIGHTS_ONLY = [
    '"nvfp4"',
    '"fp8_e4m3"',
    '{format = "nvfp4", block = [16, 16]}',
    '{format = "fp8_e4m3", block = [32, 32], scale = "pow2"}',
    '{format = "mxfp4", rounding = "stochastic", seed = 3}',
]
PLANS = {"bf16": 16, "int16": 8, "int4": 5.25, "fp8": 8, "mxfp8": 8.25, "mxfp4": 4.25, "nvfp4": 4.5}


def by_rows(rounding, x):
    return rounding(x.reshape(-1, 1, x.shape[-1])).reshape(x.shape)


def by_images(rounding, x):
    pixels = np.moveaxis(x, 1, -1)
    return np.moveaxis(rounding(pixels.reshape(len(x), -1, x.shape[1])).reshape(pixels.shape), -1, 1)


def hard_values(rows, columns):
    """Rows of many sizes, with a row of zeros, exact ties, and values at and beside powers of two."""
    x = normal(rows, columns) * np.exp2(np.linspace(-12, 12, rows, dtype=F32))[:, None]
    x[1] = 0
    x[2] = np.arange(columns) / 8 - 4
    x[3] = np.exp2(np.arange(columns) % 20 - 10)
    x[4] = -np.nextafter(x[3], 0)
    x[5, ::7] *= 300
    return x


def write(folder, model, rule="", plan=None, **options):
    """`rule` is the inside of a plan's one rule."""
    path = folder / "small.onnx"
    plan = plan or write_plan(folder, f"[[rule]]\n{rule}")
    report = bitwright.quantize(save(model, folder / "model.onnx"), path, plan=plan, threads=1, **options)
    onnx.checker.check_model(path, full_check=True)
    return Quantized(path, report, 0)


def run_both(result, feed):
    return run_ours(result.path, feed, threads=1)[0], run_ort(result.path, feed)[0]


def linear_model(w, bias=None, rank=2):
    """`w` is [N, K]."""
    inputs = {"x": (F32, [*(f"size{i}" for i in range(rank - 1)), w.shape[1]])}
    if bias is None:
        return make_model([node("MatMul", ["x", "w"], ["y"])], inputs, ["y"], {"w": w.T})
    nodes = [node("MatMul", ["x", "w"], ["p"]), node("Add", ["p", "b"], ["y"])]
    return make_model(nodes, inputs, ["y"], {"w": w.T, "b": bias})


@pytest.mark.parametrize("format", [*EMULATED, *BLOCK_FLOATS, *OTHERS])
def test_rounding_gives_the_same_values_everywhere(tmp_path, format):
    x = hard_values(12, 75)
    feed = {"x": x, "zero": np.zeros_like(x)}
    model = make_model([node("Add", ["x", "zero"], ["y"])], feed, ["y"])
    ours, theirs = run_both(write(tmp_path, model, f'pattern = "add"\noutputs = {format}'), feed)
    np.testing.assert_array_equal(ours, theirs)
    assert not np.array_equal(ours, x)
    if emulation := (EMULATED | BLOCK_FLOATS).get(format):
        np.testing.assert_array_equal(ours, by_rows(emulation, x))


@pytest.mark.parametrize(
    "format", ['"bf16"', '"mxfp8_e4m3"', '"fp8_e4m3"', '"nvfp4"', '"int4"', '"bfloat8_b"']
)
def test_tiny_and_huge_activations_round_alike_and_nan_survives(tmp_path, format):
    x = normal(5, 40) * np.array([1e-44, 1e-39, 1e-36, 1e37, 1], F32)[:, None]
    feed = {"x": x, "zero": np.zeros_like(x)}
    model = make_model([node("Add", ["x", "zero"], ["y"])], feed, ["y"])
    result = write(tmp_path, model, f'pattern = "add"\noutputs = {format}')
    ours, theirs = run_both(result, feed)
    np.testing.assert_array_equal(ours, theirs)
    x[4, 3] = np.nan
    for y in run_both(result, feed):
        assert not np.isfinite(y[4, 3])
        np.testing.assert_array_equal(y[:4], ours[:4])


@pytest.mark.parametrize("format", [*EMULATED, *BLOCK_FLOATS, *OTHERS, *FOR_WEIGHTS_ONLY])
def test_weights_decode_to_the_same_values_everywhere(tmp_path, format):
    w = hard_values(37, 75) / 2**11
    ours, theirs = run_both(
        write(tmp_path, linear_model(w), f"weights = {format}"), {"x": np.eye(75, dtype=F32)}
    )
    np.testing.assert_array_equal(ours, theirs)
    assert not np.array_equal(ours, w.T)
    if format in EMULATED:
        np.testing.assert_array_equal(ours.T, by_rows(EMULATED[format], w))
    elif format in BLOCK_FLOATS:
        np.testing.assert_array_equal(ours, by_rows(BLOCK_FLOATS[format], w.T))
    elif format == '"nvfp4"':
        np.testing.assert_array_equal(ours.T, in_blocks(16, nvfp4)(w[None])[0])


PAIRS = [(each, each) for each in EMULATED] + [
    ('"int4"', '{format = "int8", per = "row"}'),
    ('"mxint8"', '{format = "int8", per = "row"}'),
    ('"int4"', '{format = "int16", per = "row"}'),
    ('{format = "int8", per = "row"}', '{format = "int16", per = "row"}'),
    ('{format = "int8", per = "row"}', '"mxfp4"'),
    ('"bf16"', '{format = "int8", per = "row"}'),
]


@pytest.mark.parametrize(("weights", "activations"), PAIRS)
def test_a_linear_layer_multiplies_the_rounded_operands(tmp_path, weights, activations):
    w, bias, x = weight(37, 75), normal(37), normal(2, 9, 75, seed=2)
    rule = f'weights = {weights}\nactivations = {activations}\nbias = "mxint8"'
    result = write(tmp_path, linear_model(w, bias, rank=3), rule)
    want = by_rows(EMULATED[activations], x).astype(np.float64) @ by_rows(EMULATED[weights], w).T
    for y in run_both(result, {"x": x}):
        assert sqnr(want + by_rows(mx(None), bias), y) > 115
    for y in run_both(result, {"x": x[:, :0]}):
        assert y.shape == (2, 0, 37)


CONVOLUTIONS = {
    "dense": ((32, 32, 3, 3), {"pads": [1, 1, 1, 1]}),
    "ragged": ((10, 35, 2, 3), {"strides": [2, 1], "dilations": [1, 2]}),
    "grouped": ((12, 20, 3), {"group": 2, "auto_pad": "SAME_UPPER"}),
    "depthwise": ((6, 1, 7, 7), {"group": 6, "pads": [3, 3, 3, 3]}),
}


@pytest.mark.parametrize("kind", CONVOLUTIONS)
@pytest.mark.parametrize(
    ("weights", "activations"),
    [PAIRS[0], PAIRS[6], PAIRS[10], PAIRS[15], *PAIRS[16:17], *PAIRS[18:21]],
)
def test_a_convolution_rounds_blocks_of_channels(tmp_path, kind, weights, activations):
    shape, attributes = CONVOLUTIONS[kind]
    w = weight(*shape)
    feed = {"x": normal(2, shape[1] * attributes.get("group", 1), *[8] * (len(shape) - 2))}
    feed["x"][1] *= 50

    def model(w):
        nodes = [node("Conv", ["x", "w", "b"], ["y"], **attributes)]
        return make_model(nodes, feed, ["y"], {"w": w, "b": normal(shape[0])})

    taps_first = np.moveaxis(w, 1, -1)
    rounded = by_rows(EMULATED[weights], taps_first.reshape(len(w), -1)).reshape(taps_first.shape)
    (want,) = run_ort(model(np.moveaxis(rounded, -1, 1)), {"x": by_images(EMULATED[activations], feed["x"])})
    for y in run_both(write(tmp_path, model(w), f"weights = {weights}\nactivations = {activations}"), feed):
        assert min(sqnr(want[0], y[0]), sqnr(want[1], y[1])) > 100


def convnet():
    nodes = [
        node("Conv", ["x", "w1"], ["a"], pads=[1, 1, 1, 1]),
        node("Relu", ["a"], ["r"]),
        node("Conv", ["r", "w2"], ["b"], pads=[1, 1, 1, 1]),
        node("Add", ["b", "r"], ["s"]),
        node("GlobalAveragePool", ["s"], ["g"]),
        node("Flatten", ["g"], ["f"]),
        node("Gemm", ["f", "w3"], ["y"], transB=1),
    ]
    weights = {"w1": weight(128, 3, 3, 3), "w2": weight(128, 128, 3, 3), "w3": weight(1000, 128)}
    return make_model(nodes, {"x": (F32, ["batch", 3, 6, 6])}, ["y"], weights)


@pytest.mark.parametrize("plan", PLANS)
def test_built_in_plans(tmp_path, plan):
    model, feed = convnet(), {"x": normal(3, 3, 6, 6) * np.array([1, 100, 0.01], F32).reshape(3, 1, 1, 1)}
    result = write(tmp_path, model, plan=plan)
    assert result.ratio == pytest.approx(PLANS[plan] / 32, abs=0.025)
    ours, theirs = run_both(result, feed)
    (want,) = run_ort(model, feed)
    assert sqnr(want, ours) > (12 if PLANS[plan] < 8 else 22)
    assert sqnr(want, theirs) == pytest.approx(sqnr(want, ours), abs=1)
    np.testing.assert_array_equal(ours, run_ours(model, feed, plan=plan, threads=3)[0])
    np.testing.assert_array_equal(ours[2:], run_ours(result.path, {"x": feed["x"][2:]})[0])


def test_rounding_leaves_the_channels_last(tmp_path, cli):
    rules = 'activations = "mxfp4"\noutputs = "nvfp4"\n[[rule]]\npattern = "add"\noutputs = "bf16"'
    profile = json.loads(cli("bench", write(tmp_path, convnet(), rules).path, "--profile", "--json").stdout)
    steps = [step["op"] for step in profile["steps"]]
    assert steps.count("Round") == 6
    assert "Transpose" not in steps[1 : steps.index("GlobalAveragePool")]


@pytest.mark.parametrize("weights", ['"int4"', '"bf16"'])
def test_packed_weights_go_with_calibrated_activations(tmp_path, weights):
    w, bias, feed = weight(16, 64), normal(16), {"x": normal(9, 64)}
    rule = f'weights = {weights}\nactivations = {{format = "int8", per = "tensor"}}'
    result = write(tmp_path, linear_model(w, bias), rule, calib=[feed])
    assert result.ops == {"QuantizeLinear": 1, "DequantizeLinear": 1, "Linear": 1}
    x = whole(integers(127))(feed["x"][None])[0]
    for y in run_both(result, feed):
        assert sqnr(x @ by_rows(EMULATED[weights], w).T + bias, y) > 110


def test_compare_lines_up_rounded_layers(tmp_path):
    result = write(tmp_path, convnet(), 'weights = "mxfp8_e4m3"\noutputs = "bf16"\nactivations = "bf16"')
    layers = bitwright.compare(tmp_path / "model.onnx", result.path, [{"x": normal(1, 3, 6, 6)}]).layers
    assert len(layers) == 3
    assert all(25 < layer.sqnr < 45 for layer in layers)


@pytest.mark.parametrize(("format", "bits"), [('"mxfp6_e2m3"', 6.25), ('"bf16"', 16), ('"int8"', 8)])
def test_a_tied_table_is_stored_once(tmp_path, format, bits):
    table, feed = normal(2000, 128), {"ids": np.array([[5, -1, 0], [1999, 7, 7]])}
    nodes = [node("Gather", ["table", "ids"], ["e"]), node("MatMul", ["e", "head"], ["y"])]
    model = make_model(nodes, feed, ["e", "y"], {"table": table, "head": table.T})
    result = write(tmp_path, model, f"weights = {format}")
    assert result.ratio == pytest.approx(bits / 64, abs=0.012)
    rounded = by_rows(EMULATED.get(format, whole(integers(127))), table)
    for rows, y in (run_ours(result.path, feed), run_ort(result.path, feed)):
        np.testing.assert_array_equal(rows, rounded[feed["ids"]])
        assert sqnr(rows @ rounded.T, y) > 110
    with pytest.raises(bitwright.Error, match="2000"):
        run_ours(result.path, {"ids": feed["ids"] + 1})


@pytest.mark.parametrize("format", ['"mxfp6_e2m3"', '"bfloat8_b"', '"bf16"'])
@pytest.mark.parametrize(
    ("pattern", "nodes", "inputs", "weights"),
    [
        (
            "conv_transpose",
            [node("ConvTranspose", ["x", "w", "b"], ["y"], group=2)],
            {"x": (2, 40, 5)},
            {"w": (40, 6, 3), "b": (12,)},
        ),
        (
            "gru",
            [node("GRU", ["x", "w", "r", "b"], ["y"], hidden_size=8)],
            {"x": (3, 2, 20)},
            {"w": (1, 24, 20), "r": (1, 24, 8), "b": (1, 48)},
        ),
        ("linear", [node("MatMul", ["x", "w"], ["y"])], {"x": (3, 4, 40)}, {"w": (3, 40, 6)}),
    ],
)
def test_other_layers_take_any_format(tmp_path, format, pattern, nodes, inputs, weights):
    feed = {"x": normal(*inputs["x"])}
    model = make_model(nodes, feed, ["y"], {name: weight(*shape) for name, shape in weights.items()})
    rule = f'pattern = "{pattern}"\nweights = {format}\nactivations = {format}\nbias = {format}'
    result = write(tmp_path, model, rule)
    assert result.ops["Decode"] == len(weights)
    assert result.ops["Round"] == (pattern != "linear") == (not result.report.layers[0].reason)
    ours, theirs = run_both(result, feed)
    assert sqnr(theirs, ours) > 100
    assert 20 < sqnr(run_ort(model, feed)[0], ours) < 70


def test_a_format_of_the_users_is_packed_and_reported_in_full(tmp_path):
    result = write(tmp_path, linear_model(weight(256, 512)), 'weights = {format = "mxfp4", element = "int3"}')
    assert result.report.layers[0].weights == "mxfp4 element=int3"
    assert result.ratio == pytest.approx(3.25 / 32, abs=0.01)


def test_a_product_of_activations_has_its_blocks_along_the_summed_axis(tmp_path):
    feed = {"a": normal(2, 5, 40), "b": normal(2, 40, 7, seed=1)}
    model = make_model([node("MatMul", ["a", "b"], ["y"])], feed, ["y"])
    rounding = in_blocks(16, nvfp4)
    want = by_rows(rounding, feed["a"]) @ by_rows(rounding, feed["b"].mT).mT
    for y in run_both(write(tmp_path, model, 'pattern = "matmul"\nactivations = "nvfp4"'), feed):
        assert sqnr(want, y) > 115


def test_layers_in_a_branch(tmp_path):
    def branch(name):
        return make_graph([node("MatMul", ["x", "w"], [name])], {}, {name: (F32, [4, 64])})

    w, feed = weight(64, 64), {"x": normal(4, 64), "flag": np.array(True)}
    nodes = [node("If", ["flag"], ["y"], then_branch=branch("a"), else_branch=branch("b"))]
    result = write(tmp_path, make_model(nodes, feed, ["y"], {"w": w}), plan="mxfp4")
    for y in run_both(result, feed):
        assert sqnr(by_rows(mx(E2M1), feed["x"]) @ by_rows(mx(E2M1), w.T).T, y) > 115


def test_a_written_file_can_be_quantized_further(tmp_path):
    first = write(tmp_path, convnet(), 'pattern = "conv"\nweights = "mxfp4"\nactivations = "nvfp4"')
    result = write(tmp_path, first.model, plan="bf16")
    assert (result.ops["Conv"], result.ops["Linear"]) == (2, 1)
    assert sqnr(*run_both(result, {"x": normal(1, 3, 6, 6)})) > 30


@pytest.mark.parametrize(("format", "value"), [('"mxfp4"', np.nan), ('"bf16"', -np.inf), ('"f16"', 1e5)])
def test_weights_that_the_format_cannot_hold_stay_float(tmp_path, format, value):
    w = weight(8, 32)
    w[2, 3] = value
    (layer,) = write(tmp_path, linear_model(w), f"weights = {format}").report.layers
    assert layer.weights == "f32"
    assert "NaN, infinity or a mask" in layer.reason


def test_the_split_layer_gains_30_db_on_bf16(tmp_path):
    w, bias, feed = weight(40, 200), normal(40), {"x": normal(2, 9, 200)}
    model = linear_model(w, bias, rank=3)
    want = feed["x"].astype(np.float64) @ w.T + bias
    plain = sqnr(want, run_ours(model, feed, plan="bf16")[0])
    ours, theirs = run_both(write(tmp_path, model, "arithmetic = {split = true}"), feed)

    def halves(x):
        high = cast(x, ml_dtypes.bfloat16)
        return high.astype(np.float64), cast(x - high, ml_dtypes.bfloat16)

    (x_high, x_low), (w_high, w_low) = halves(feed["x"]), halves(w.T)
    for y in (ours, theirs):
        assert plain + 30 < sqnr(want, y) < 115
        assert sqnr(x_high @ w_high + x_high @ w_low + x_low @ w_high + bias, y) > 125


def test_a_devices_layer_has_the_nearest_float_form_elsewhere(tmp_path):
    w, bias, feed = weight(37, 75), normal(37), {"x": normal(9, 75)}
    rule = """weights = "bfloat4_b"
        bias = "bfloat4_b"
        activations = "bfloat8_b"
        arithmetic = {device = "blackhole", fidelity = "hifi4", accumulator = "f32"}"""
    result = write(tmp_path, linear_model(w, bias), rule)
    assert any("nearest float form" in warning for warning in result.report.warnings)
    want = by_rows(block_float(7), feed["x"]) @ by_rows(block_float(3), w.T) + by_rows(block_float(3), bias)
    ours, theirs = run_both(result, feed)
    assert sqnr(want, theirs) > 115
    assert sqnr(want, ours) > 55


def attention_model(feed, steps):
    """Heads are split by Transposes. `steps` take the scores from s0 to the weights p."""
    nodes = [
        node("Transpose", ["q"], ["qt"], perm=[0, 2, 1, 3]),
        node("Transpose", ["k"], ["kt"], perm=[0, 2, 3, 1]),
        node("MatMul", ["qt", "kt"], ["s0"]),
        *steps,
        node("MatMul", ["p", "v"], ["y"]),
    ]
    return make_model(nodes, feed, ["y"], {"root": F32(6.3), "fill": F32(-np.inf), "zero": F32(0)})


@pytest.mark.parametrize("format", ['"bf16"', '"mxfp4"', '{format = "int8", per = "row"}'])
@pytest.mark.parametrize(
    "steps",
    [
        [node("Softmax", ["s0"], ["p"])],
        [
            node("Div", ["s0", "root"], ["s1"]),
            node("Add", ["s1", "mask"], ["s2"]),
            node("Add", ["mask", "s2"], ["s3"]),
            node("Softmax", ["s3"], ["p"]),
        ],
        [
            node("Mul", ["s0", "factor"], ["s1"]),
            node("Where", ["keep", "s1", "fill"], ["s2"]),
            node("Softmax", ["s2"], ["s3"]),
            node("IsNaN", ["s3"], ["nan"]),
            node("Where", ["nan", "zero", "s3"], ["p"]),
        ],
    ],
    ids=["plain", "masks", "selection"],
)
def test_attention_rounds_q_k_and_v_along_the_head(tmp_path, format, steps):
    feed = {"q": normal(2, 5, 3, 40), "k": normal(2, 7, 3, 40, seed=1), "v": normal(2, 3, 7, 24, seed=2)}
    rounded = {name: by_rows(EMULATED[format], array) for name, array in feed.items()}
    feed |= {"mask": normal(5, 7), "keep": np.tri(5, 7, -1, bool), "factor": np.array(0.2, F32)}
    model = attention_model(feed, steps)
    result = write(tmp_path, model, f'pattern = "attention"\nactivations = {format}')
    assert (result.ops["Attention"], result.ops["Softmax"]) == (1, 0)
    (want,) = run_ort(model, feed | rounded)
    for y in run_both(result, feed):
        assert sqnr(want, y) > 105


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ('activations = {format = "fp8_e4m3", per = "tensor"}', ':2: .*use per = "row"'),
        (
            'weights = "bf16"\noutputs = {format = "mxfp4", rounding = "stochastic"}',
            ":3: .*place in the batch",
        ),
        ('activations = {format = "mxfp4", block = [32, 32]}', ":2: .*tiles span several tokens"),
        ('bias = "bf16"', ':2: .*set "weights"'),
        ('activations = "uint8"\nobserver = "mse"\noutputs = "bf16"', ":4: beside calibrated"),
        ('activations = "bf16"\nobserver = "mse"', ":3: nothing here is calibrated"),
        ('weights = "bf16"\narithmetic = {split = true}', ":2: .*must be f32"),
        ('pattern = "conv"\narithmetic = {split = true}', ":3: only linear layers"),
        ('pattern = "add"\narithmetic = "wormhole"', ":3: a device sums only"),
        ('weights = "bfloat2_b"\narithmetic = "wormhole"', ":3: .*bfloat2_b"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused_with_their_line(tmp_path, rule, message):
    with pytest.raises(bitwright.Error, match=r"plan\.toml" + message):
        write(tmp_path, linear_model(weight(8, 8)), rule)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight_shape": [8, 66]}, r"codes of a 8x66 matrix in nvfp4 must be uint8\[8, 33\]"),
        ({"weight_shape": [8, -64]}, "negative|-64"),
        ({"weight_shape": [2**40, 2**40]}, "large|memory|elements"),
        ({"weight_shape": [8]}, "cannot have weights of shape"),
        ({"weights": "mxfp4"}, "block scales .* must be"),
        ({"weights": "nvfp4 block=0"}, "block"),
        ({"activations": "nvfp4"}, 'attribute "activations": .*calibrated'),
        ({"activations": "fp9"}, 'unknown format "fp9"'),
        ({"outputs": "bf16"}, "needs a Tenstorrent arithmetic"),
        ({"arithmetic": "split=true"}, "can be split"),
        ({"arithmetic": "device=wormhole"}, "nvfp4"),
        ({"alpha": 2.0}, "alpha"),
        ({5: ""}, "outer scales .* but are omitted"),
        ({2: "x"}, "must be a constant"),
        ({4: "short"}, r"bias must be float32\[8\]"),
    ],
)
def test_a_damaged_call_is_refused(tmp_path, change, message):
    model = write(tmp_path, linear_model(weight(8, 64)), plan="nvfp4").model
    model.graph.initializer.append(numpy_helper.from_array(normal(7), "short"))
    (call,) = model.graph.node
    ((key, value),) = change.items()
    if isinstance(key, int):
        call.input[key] = value
    else:
        kept = [each for each in call.attribute if each.name != key]
        del call.attribute[:]
        call.attribute.extend([*kept, helper.make_attribute(key, value)])
    with pytest.raises(bitwright.Error, match=message):
        run_ours(model, {"x": normal(2, 64)})
