"""The accuracy algorithms: against NumPy, against plain rounding, and in ONNX Runtime."""

import json

import numpy as np
import onnx
import pytest
from onnx.helper import make_node as node
from quantized import Quantized, weight, write_plan
from support import make_graph, make_model, normal, run_ort, run_ours, save, sqnr

import bitwright

pytestmark = pytest.mark.filterwarnings(
    "ignore:output .* is at only",
    "ignore:ONNX cannot spell",
    "ignore:.*matches no layer",
    "ignore:.*signed types",
)

F32 = np.float32
UINT8 = '{ format = "uint8", symmetric = true }'
ALL = ["smoothquant", "awq", "clip", "weighted_scales", "gptq", "bias_correction"]
FORMATS = [
    '"int4"',
    '{ format = "int4", scale_rule = "signed" }',
    '{ format = "int4", element = "uint3", block = 16 }',
    '{ format = "int4", hadamard = true }',
    '{ format = "int4", rounding = "stochastic" }',
    '{ format = "int4", block = [16, 16] }',
    '"int8"',
    '{ format = "int8", symmetric = false }',
    '{ format = "uint8", per = "tensor" }',
    '"int16"',
    '"fp8_e4m3"',
    '{ format = "fp8_e5m2", block = 32, scale = "pow2" }',
    '"mxfp4"',
    '"mxint8"',
    '"mxfp6_e2m3"',
    '"nvfp4"',
    '{ format = "nvfp4", block = [16, 16] }',
    '"bfloat8_b"',
    '"bfloat4_b"',
    '{ format = "bfloat4_b", packer = "dev32" }',
    '"bf16"',
]


def rule(weights, algorithms, activations='"f32"', more=""):
    listed = algorithms if isinstance(algorithms, str) else json.dumps(algorithms)
    return f"[[rule]]\nweights = {weights}\nactivations = {activations}\nalgorithms = {listed}\n{more}\n"


def tokens(rows, channels, seed):
    """As in a trained network: related channels of unequal sizes, whose means are not zero."""
    mixing = normal(channels // 4, channels, seed=90) / F32(np.sqrt(channels / 4))
    related = normal(rows, channels // 4, seed=seed) @ mixing + F32(0.2) * normal(
        rows, channels, seed=seed + 50
    )
    return (related + normal(channels, seed=91)) * np.exp(normal(channels, seed=92))


def images(count, channels, seed, side=9):
    pixels = tokens(count * side * side, channels, seed).reshape(count, side, side, channels)
    return np.ascontiguousarray(
        (pixels + np.roll(pixels, 1, 1) + np.roll(pixels, 1, 2)).transpose(0, 3, 1, 2)
    )


def linear(w):
    return make_model([node("MatMul", ["x", "w"], ["y"])], {"x": (F32, ["n", len(w)])}, ["y"], {"w": w})


def write(folder, model, toml, calib, name="small.onnx", **options):
    source = save(model, folder / "model.onnx")
    feeds = calib if calib is None or isinstance(calib, list) else [{"x": calib}]
    report = bitwright.quantize(source, folder / name, plan=write_plan(folder, toml), calib=feeds, **options)
    return Quantized(folder / name, report, 0)


def score(folder, model, toml, calib, fresh):
    """The SQNR on fresh samples, on which ONNX Runtime must agree."""
    small = write(folder, model, toml, calib)
    onnx.checker.check_model(small.path, full_check=True)
    expected = run_ort(model, {"x": fresh})[0]
    small.sqnr = sqnr(expected, run_ours(small.path, {"x": fresh})[0])
    assert sqnr(expected, run_ort(small.path, {"x": fresh})[0]) == pytest.approx(small.sqnr, abs=0.5)
    return small


def layer_of(path, inputs):
    """(weights, bias) of a file that is one linear layer with float activations."""
    rows = run_ours(path, {"x": np.eye(inputs + 1, inputs, dtype=F32)})[0]
    return rows[:-1] - rows[-1], rows[-1]


def published_gptq(w, x, scales, damping):
    """Frantar et al.'s form, with the inverse Hessian. `w` and `scales` are [inputs, outputs]."""
    hessian = x.T.astype(np.float64) @ x / len(x)
    energies = np.diag(hessian)
    order = np.argsort(-energies)
    hessian = hessian + np.diag(damping * (energies + np.sort(energies)[(len(energies) - 1) // 2]))
    upper = np.linalg.cholesky(np.linalg.inv(hessian[np.ix_(order, order)])).T
    left, rounded = w[order].astype(np.float64), np.empty_like(w)
    for k, row in enumerate(order):
        rounded[row] = np.clip(np.rint(left[k] / scales[row]), -7, 7) * scales[row]
        left[k:] -= np.outer(upper[k, k:], (left[k] - rounded[row]) / upper[k, k])
    return rounded


def test_gptq_gives_the_codes_of_the_published_algorithm(tmp_path):
    w, x = weight(352, 210), tokens(700, 352, 1)
    small = write(tmp_path, linear(w), rule('"int4"', '[{ name = "gptq", damping = 0.02 }]'), x)
    scales = np.repeat(np.abs(w).reshape(-1, 32, 210).max(axis=1) / 7, 32, axis=0)
    differs = np.abs(layer_of(small.path, 352)[0] - published_gptq(w, x, scales, 0.02)) > scales / 100
    assert differs.any(axis=0).mean() < 0.03  # a near tie in float32 changes the rest of that output


@pytest.mark.parametrize("algorithm", ["clip", "weighted_scales"])
def test_searched_scales_are_near_the_best_of_a_fine_search(tmp_path, algorithm):
    w, x = weight(256, 24), tokens(300, 256, 1)
    importance = np.ones(256) if algorithm == "clip" else np.mean(np.square(x), axis=0)
    small = write(tmp_path, linear(w), rule('{ format = "int4", block = 0 }', [algorithm]), x)
    scales = np.abs(w).max(axis=0) / 7 * np.linspace(0.3, 1.2, 91)[:, None, None]
    errors = importance @ np.square(np.clip(np.rint(w / scales), -7, 7) * scales - w)
    found = importance @ np.square(layer_of(small.path, 256)[0] - w)
    assert errors.min(axis=0).sum() * 0.95 < found.sum() < errors.min(axis=0).sum() * 1.15
    assert found.sum() < 0.85 * errors[70].sum()  # the format's own rule


@pytest.mark.parametrize("weights", FORMATS)
def test_every_format_gains_from_every_weight_algorithm(tmp_path, weights):
    w = weight(72, 40)
    calib, fresh = tokens(400, 72, 1), tokens(300, 72, 2)
    model = linear(w)

    def result(*algorithms):
        path = write(tmp_path, model, rule(weights, list(algorithms)), calib).path
        return sqnr(w, layer_of(path, 72)[0]), sqnr(fresh @ w, run_ours(path, {"x": fresh})[0])

    plain_weights, plain = result()
    assert result("clip")[0] >= plain_weights
    rounded = layer_of(write(tmp_path, model, rule(weights, []), calib).path, 72)[0]
    corrected = sqnr(fresh @ w, fresh @ rounded + calib.mean(axis=0) @ (w - rounded))
    assert result("bias_correction")[1] == pytest.approx(corrected, abs=0.05)
    assert result("gptq")[1] > plain + 4
    assert score(tmp_path, model, rule(weights, ALL), calib, fresh).sqnr > plain + 5


CONVOLUTIONS = {
    "3x3": ((20, 16, 3, 3), {"pads": [1, 1, 1, 1]}),
    "strided": ((20, 16, 3, 2), {"strides": [2, 1], "dilations": [1, 2], "auto_pad": "VALID"}),
    "grouped": ((32, 8, 3, 3), {"group": 2, "pads": [0, 1, 2, 1]}),
    "depthwise": ((16, 1, 3, 3), {"group": 16, "pads": [1, 1, 1, 1]}),
}


@pytest.mark.parametrize("weights", ['"int4"', UINT8, '"bfloat4_b"'])
@pytest.mark.parametrize("kind", CONVOLUTIONS)
def test_convolutions(tmp_path, kind, weights):
    shape, attributes = CONVOLUTIONS[kind]
    nodes = [node("Conv", ["x", "w"], ["y"], **attributes)]
    model = make_model(nodes, {"x": (F32, ["n", 16, 9, 9])}, ["y"], {"w": weight(*shape)})
    calib, fresh = images(12, 16, 1), images(4, 16, 2)
    plain = score(tmp_path, model, rule(weights, []), calib, fresh).sqnr
    least = 0.2 if kind == "depthwise" else 2  # whose nine weights leave few to make up for an error
    assert score(tmp_path, model, rule(weights, ["gptq"]), calib, fresh).sqnr > plain + least
    assert score(tmp_path, model, rule(weights, ALL), calib, fresh).sqnr > plain + least

    corrected = write(tmp_path, model, rule(weights, ["bias_correction"]), calib)
    error = run_ours(corrected.path, {"x": calib})[0] - run_ort(model, {"x": calib})[0]
    assert np.abs(error.mean(axis=(0, 2, 3))).max() < 0.002 * error.std()


def test_bias_correction_adds_the_mean_error_and_keeps_the_codes(tmp_path):
    w, b, x = weight(48, 20), normal(20), tokens(300, 48, 1)
    nodes = [node("Gemm", ["x", "w", "b"], ["y"], transB=1)]
    model = make_model(nodes, {"x": (F32, ["n", 48])}, ["y"], {"w": w.T.copy(), "b": b})
    rounded, _ = layer_of(write(tmp_path, model, rule('"mxfp4"', []), x).path, 48)
    same, bias = layer_of(write(tmp_path, model, rule('"mxfp4"', ["bias_correction"]), x).path, 48)
    np.testing.assert_allclose(same, rounded, atol=1e-5)
    np.testing.assert_allclose(bias, b + x.mean(axis=0) @ (w - rounded), atol=1e-4)


def test_smoothquant_has_the_published_factors(tmp_path):
    w, x = weight(32, 24), normal(300, 32) * np.linspace(1, 9, 32, dtype=F32)
    small = write(tmp_path, linear(w), rule(UINT8, '[{ name = "smoothquant", alpha = 0.7 }]', '"uint8"'), x)
    ratios = small.weights["x_smoothing"] * np.abs(x).max(axis=0) ** 0.7 / np.abs(w).max(axis=1) ** 0.3
    np.testing.assert_allclose(ratios, ratios[0], rtol=1e-5)


LOUD = np.where(np.arange(32) % 11 == 3, 40, 1).astype(F32)
CONSTANTS = {
    "gain": LOUD,
    "shift": normal(32) * LOUD,
    "loud": weight(32, 32) * LOUD,
    "gate": weight(32, 32, seed=3),
    "w": weight(32, 32, seed=4) / LOUD[:, None],
    "v": weight(32, 32, seed=5) / LOUD[:, None],
    "sizes": np.array([-1, 1, 32]),
}
NORM = node("LayerNormalization", ["x", "gain", "shift"], ["h"])
LAST = node("MatMul", ["h", "w"], ["y"], "last")
LOUD_LAYER = [node("MatMul", ["x", "loud"], ["p"]), node("Add", ["p", "shift"], ["q"])]
PRODUCERS = {  # with the number of Muls that smoothing must add
    "norm": ([NORM, LAST], 0),
    "norm and two readers": (
        [NORM, node("MatMul", ["h", "w"], ["a"], "last1"), node("MatMul", ["h", "v"], ["b"], "last2"),
         node("Add", ["a", "b"], ["y"])], 0),
    "norm and a float reader": (
        [NORM, node("MatMul", ["h", "w"], ["a"], "last"), node("MatMul", ["h", "v"], ["b"]),
         node("Add", ["a", "b"], ["y"])], 1),
    "reshaped norm": (
        [node("LayerNormalization", ["x", "gain"], ["n"]), node("Reshape", ["n", "sizes"], ["h"]), LAST], 0),
    "scale and shift": ([node("Mul", ["gain", "x"], ["m"]), node("Add", ["m", "shift"], ["h"]), LAST], 0),
    "layer and relu": ([*LOUD_LAYER, node("Relu", ["q"], ["h"]), LAST], 0),
    "layer and gelu": ([*LOUD_LAYER, node("Gelu", ["q"], ["h"]), LAST], 1),
    "gated layer": (
        [*LOUD_LAYER, node("MatMul", ["x", "gate"], ["g"]), node("Sigmoid", ["g"], ["s"]),
         node("Mul", ["s", "q"], ["h"]), LAST], 0),
}  # fmt: skip


@pytest.mark.parametrize("activations", ['"uint8"', '{ format = "uint8", per = "tensor" }'])
@pytest.mark.parametrize("producer", PRODUCERS)
def test_smoothing_folds_where_that_is_exact(tmp_path, producer, activations):
    nodes, added = PRODUCERS[producer]
    model = make_model(nodes, {"x": (F32, ["n", 32])}, ["y"], CONSTANTS)
    calib, fresh = normal(2000, 32, seed=1), normal(100, 32, seed=2)
    plain = score(tmp_path, model, rule(UINT8, [], activations, 'name = "last*"'), calib, fresh)
    products = plain.ops["Mul"]
    small = score(tmp_path, model, rule(UINT8, ["smoothquant"], activations, 'name = "last*"'), calib, fresh)
    assert small.sqnr > max(plain.sqnr + 8, 33)
    assert small.ops["Mul"] == products + added
    # `compare` pairs results by name, so one that has been scaled must not keep its own.
    assert all(
        each.sqnr > 28 for each in bitwright.compare(tmp_path / "model.onnx", small.path, {"x": fresh}).layers
    )


@pytest.mark.parametrize("form", ["outer product", "term for each head"])
def test_smoothing_does_not_fold_along_another_axis(tmp_path, form):
    if form == "outer product":
        between = [node("Reshape", ["q", "column"], ["c"]), node("MatMul", ["x", "gate"], ["l"])]
        between += [node("Reshape", ["l", "sizes"], ["r"]), node("Mul", ["c", "r"], ["h"])]
    else:
        between = [node("Reshape", ["q", "heads"], ["c"]), node("Add", ["c", "term"], ["m"])]
        between += [node("Reshape", ["m", "sizes"], ["h"])]
    more = {"column": np.array([-1, 32, 1]), "heads": np.array([-1, 4, 8]), "term": normal(8)}
    model = make_model([*LOUD_LAYER, *between, LAST], {"x": (F32, ["n", 32])}, ["y"], CONSTANTS | more)
    calib, fresh = normal(200, 32, seed=1), normal(20, 32, seed=2)
    toml = rule(UINT8, '[{ name = "smoothquant", alpha = 0.5 }]', '"uint8"', 'name = "last"')
    assert score(tmp_path, model, toml, calib, fresh).sqnr > 30


def test_smoothing_folds_through_a_convolutional_network(tmp_path):
    nodes = [
        node("Conv", ["x", "first", "shift"], ["a"]),
        node("Relu", ["a"], ["b"]),
        node("MaxPool", ["b"], ["c"], kernel_shape=[2, 2]),
        node("Conv", ["c", "second"], ["y"], group=2),
    ]
    constants = {
        "first": weight(32, 8, 3, 3) * LOUD[:, None, None, None],
        "shift": CONSTANTS["shift"],
        "second": (weight(2, 6, 16, 3, 3, seed=2) / LOUD.reshape(2, 1, 16, 1, 1)).reshape(12, 16, 3, 3),
    }
    model = make_model(nodes, {"x": (F32, ["n", 8, 9, 9])}, ["y"], constants)
    calib, fresh = normal(40, 8, 9, 9, seed=1), normal(4, 8, 9, 9, seed=2)
    plain = score(tmp_path, model, '[[rule]]\ninclude = "int8"', calib, fresh).sqnr
    small = score(
        tmp_path, model, '[[rule]]\ninclude = "int8"\nalgorithms = ["smoothquant", "gptq"]', calib, fresh
    )
    assert small.sqnr > plain + 8
    assert small.ops["Mul"] == 0


def test_awq_protects_the_loud_channels_and_leaves_even_ones_alone(tmp_path):
    w, calib, fresh = weight(32, 64), normal(300, 32, seed=1), normal(300, 32, seed=2)
    model = linear(w)

    def published(alpha):
        factors = np.abs(calib * LOUD).mean(axis=0)[:, None] ** alpha
        scales = np.abs(w * factors).max(axis=0) / 7
        return sqnr(fresh * LOUD @ w, fresh * LOUD @ (np.rint(w * factors / scales) * scales / factors))

    found = score(tmp_path, model, rule('"int4"', ["awq"]), calib * LOUD, fresh * LOUD).sqnr
    assert found == pytest.approx(max(map(published, np.linspace(0, 1, 11))), abs=0.1)
    assert found > published(0) + 3
    assert write(tmp_path, model, rule('"int4"', ["awq"]), calib).ops["Mul"] == 0


def test_clip_gives_calibrated_activations_the_range_of_least_error(tmp_path):
    model, x = linear(weight(32, 16)), np.random.default_rng(1).laplace(size=(9000, 32)).astype(F32)

    def scale(algorithms, observer):
        toml = rule(UINT8, algorithms, '"uint8"', f'observer = "{observer}"')
        return write(tmp_path, model, toml, x).weights["x_scale"]

    assert scale(["clip"], "minmax") == scale([], "mse") < 0.9 * scale([], "minmax")
    assert scale('[{ name = "clip", activations = false }]', "minmax") == scale([], "minmax")


def test_clip_needs_no_data_takes_any_weight_and_keeps_a_tie(tmp_path):
    table = weight(96, 64)
    nodes = [node("Gather", ["table", "ids"], ["h"]), node("MatMul", ["h", "head"], ["y"])]
    model = make_model(
        nodes, {"ids": (np.int64, ["n"])}, ["h", "y"], {"table": table, "head": table.T.copy()}
    )
    feed = {"ids": np.arange(96)}
    plain = run_ours(write(tmp_path, model, rule('"int4"', []), None).path, feed)
    small = write(tmp_path, model, rule('"int4"', ["clip"]), None)
    found = run_ours(small.path, feed)
    assert sqnr(table, found[0]) > sqnr(table, plain[0]) + 0.4
    assert small.count((96, 32)) == 1
    np.testing.assert_array_equal(run_ours(model, feed, plan=tmp_path / "plan.toml")[1], found[1])


@pytest.mark.parametrize("plan", ["cadence/default", "int8-static", "nvfp4"])
def test_an_include_gives_its_algorithms_to_a_built_in_plan(tmp_path, plan):
    model, calib, fresh = linear(weight(64, 32)), tokens(400, 64, 1), tokens(100, 64, 2)
    paths = [
        write(
            tmp_path, model, f'[[rule]]\ninclude = "{plan}"\nalgorithms = {listed}', calib, f"{i}.onnx"
        ).path
        for i, listed in enumerate([[], ALL])
    ]
    plain, tuned = (sqnr(run_ort(model, {"x": fresh})[0], run_ours(path, {"x": fresh})[0]) for path in paths)
    assert tuned > plain + 0.5
    saved = {each.key: each.value for each in onnx.load(paths[1]).metadata_props}["bitwright.plan"]
    assert write(tmp_path, model, saved, calib).path.read_bytes() == paths[1].read_bytes()


def test_a_matrix_engine_gains_from_chosen_codes(tmp_path):
    w, calib, fresh = weight(64, 32), tokens(400, 64, 1), tokens(100, 64, 2)
    engine = (
        'pattern = "linear"\narithmetic = { device = "blackhole", fidelity = "hifi4", accumulator = "f32" }'
    )

    def result(algorithms):
        path = write(tmp_path, linear(w), rule('"bfloat4_b"', algorithms, '"bf16"', engine), calib).path
        return sqnr(fresh @ w, run_ours(path, {"x": fresh})[0])

    assert result(ALL) > result([]) + 5


def test_bytes_depend_neither_on_threads_nor_on_batching(tmp_path):
    nodes = [node("MatMul", ["x", "a"], ["h"]), node("Relu", ["h"], ["r"]), node("MatMul", ["r", "b"], ["y"])]
    model = make_model(nodes, {"x": (F32, [1, "n", 96])}, ["y"], {"a": weight(96, 400), "b": weight(400, 8)})
    x = tokens(700, 96, 1)[None]
    toml = rule('"int4"', ALL, '{ format = "uint8", per = "tensor" }')
    whole = write(tmp_path, model, toml, x, "whole.onnx", threads=1)
    pieces = [{"x": piece} for piece in np.split(x, [1, 130, 257], axis=1)]
    assert write(tmp_path, model, toml, pieces, threads=3).path.read_bytes() == whole.path.read_bytes()


@pytest.mark.parametrize("kind", ["linear", "grouped"])
def test_bias_correction_ignores_the_order_of_the_samples(tmp_path, kind):
    model, x = linear(weight(16, 8)), tokens(40, 16, 1)
    if kind != "linear":
        shape, attributes = CONVOLUTIONS[kind]
        nodes = [node("Conv", ["x", "w"], ["y"], **attributes)]
        model = make_model(nodes, {"x": (F32, ["n", 16, 9, 9])}, ["y"], {"w": weight(*shape)})
        x = images(40, 16, 1)
    x[::7] *= 1e6
    toml = rule('"int4"', ["bias_correction"])
    forward = write(tmp_path, model, toml, x, "forward.onnx").path.read_bytes()
    backward = [{"x": piece} for piece in np.split(x[::-1], [1, 18])]
    assert write(tmp_path, model, toml, backward).path.read_bytes() == forward


def test_layers_in_branches_and_those_that_no_sample_reaches(tmp_path):
    def branch(name):
        nodes = [
            node("MatMul", ["x", f"w_{name}"], [f"h_{name}"]),
            node("Relu", [f"h_{name}"], [f"r_{name}"]),
        ]
        nodes.append(node("MatMul", [f"r_{name}", f"v_{name}"], [f"y_{name}"], name))
        return make_graph(nodes, {}, {f"y_{name}": (F32, ["n", 32])}, name=name)

    nodes = [node("If", ["c"], ["y"], then_branch=branch("taken"), else_branch=branch("unused"))]
    names = ["w_taken", "v_taken", "w_unused", "v_unused"]
    constants = {name: weight(32, 32, seed=seed) for seed, name in enumerate(names)}
    model = make_model(nodes, {"x": (F32, ["n", 32]), "c": (bool, [])}, {"y": (F32, ["n", 32])}, constants)
    feed = {"x": tokens(300, 32, 1), "c": np.array(True)}
    plain = write(tmp_path, model, rule('"int4"', []), [feed]).report.outputs[0].sqnr
    with pytest.warns(UserWarning, match='layer "unused": the samples gave its input no values'):
        small = write(tmp_path, model, rule('"int4"', ALL), [feed])
    assert sqnr(run_ort(model, feed)[0], run_ort(small.path, feed)[0]) > plain + 6
    feed["c"] = np.array(False)
    assert sqnr(run_ort(model, feed)[0], run_ours(small.path, feed)[0]) > 12


@pytest.mark.parametrize("weights", ['"int4"', UINT8, '"nvfp4"', '"bfloat8_b"'])
@pytest.mark.parametrize("calib", ["one row", "zeros", "dead channels"])
def test_poor_samples_do_little_harm(tmp_path, calib, weights):
    w, fresh = weight(64, 32), normal(200, 64, seed=2)
    w[:32, :16] = 0
    w[:, 20] = 0
    x = {"one row": normal(1, 64), "zeros": np.zeros((9, 64), F32), "dead channels": normal(300, 64)}[calib]
    x[:, ::3] *= calib != "dead channels"
    plain = score(tmp_path, linear(w), rule(weights, []), x, fresh).sqnr
    assert score(tmp_path, linear(w), rule(weights, ALL), x, fresh).sqnr > plain - 6


def test_weights_that_hold_nan_stay_float(tmp_path):
    w = weight(32, 8)
    w[3, 3] = np.nan
    with pytest.warns(UserWarning):
        small = write(tmp_path, linear(w), rule('"int4"', ALL, '"uint8"'), tokens(50, 32, 1))
    assert "NaN" in small.report.layers[0].reason


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        (rule('"int4"', ["qptq"]), r'plan.toml:4: unknown algorithm "qptq"; did you mean "gptq"'),
        (rule('"int4"', ["awq", "awq"]), "listed twice"),
        (rule('"int4"', '[{ name = "awq", alhpa = 0.5 }]'), 'did you mean "alpha"'),
        (rule('"int4"', '[{ name = "awq", alpha = 2 }]'), '"alpha" must be'),
        (rule('"int4"', "[{ alpha = 0.5 }]"), 'needs the key "name"'),
        (rule('"int4"', "[3]"), "must be a string"),
        (rule('"f32"', ["gptq"]), "this rule rounds nothing"),
        (rule('"int4"', ["gptq"]), "needs calibration data"),
    ],
)
def test_bad_plans(tmp_path, toml, message):
    with pytest.raises(bitwright.Error, match=message):
        write(tmp_path, linear(weight(32, 8)), toml, None)
