"""Products, convolutions, pools and their fusions, against ONNX Runtime's unfused graph."""

import json
import os
import subprocess
import sys

import numpy as np
import onnxruntime as ort
import pytest
from onnx.helper import make_node as node
from support import make_model, normal, run_ours, save, sqnr

import bitwright


def run_plain_ort(model, feed):
    """With no fusions, Q/DQ graphs run in float, so no CPU's integer kernels can saturate."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return ort.InferenceSession(model.SerializeToString(), options).run(None, feed)


def check(nodes, feed, weights=None, least_db=110, outputs=("y",)):
    model = make_model(nodes, feed, list(outputs), weights)
    ours = run_ours(model, feed, threads=1)
    for expected, actual, threaded in zip(
        run_plain_ort(model, feed), ours, run_ours(model, feed, threads=3), strict=True
    ):
        assert actual.dtype == expected.dtype
        assert sqnr(expected, actual) >= least_db
        np.testing.assert_array_equal(actual, threaded)
    return model


@pytest.fixture
def steps(cli, tmp_path):
    """The operators of the steps that a model runs as."""

    def list_steps(model):
        done = cli("bench", save(model, tmp_path / "steps.onnx"), "--profile", "--json")
        return [step["op"] for step in json.loads(done.stdout)["steps"]]

    return list_steps


def random_window(random, axes):
    return {
        "kernel_shape": random.integers(1, 4, axes).tolist(),
        "strides": random.integers(1, 4, axes).tolist(),
        "dilations": random.integers(1, 3, axes).tolist(),
        "pads": random.integers(0, 3, 2 * axes).tolist(),
    }


def random_convolution(seed):
    random = np.random.default_rng(seed)
    axes = int(random.integers(1, 4))
    groups, inputs, outputs = [(1, 19, 70), (1, 3, 5), (3, 5, 17), (37, 1, 1), (4, 1, 2)][seed % 5]
    x = normal(2, groups * inputs, *random.integers(5, 24 // axes + 2, axes), seed=seed)
    return x, groups * outputs, random_window(random, axes) | {"group": groups}


def quantized_weight(name, values, axis, dtype=np.int8):
    """Nodes and initializers that define `name` by DequantizeLinear, with scales along `axis`."""
    others = tuple(i for i in range(values.ndim) if i != axis)
    scale = np.abs(values).max(others, keepdims=True) / 100
    zero = (np.arange(scale.size).reshape(scale.shape) % 20 + (120 if dtype == np.uint8 else 0)).astype(dtype)
    parts = {
        f"{name}_q": (np.rint(values / scale) + zero).astype(dtype),
        f"{name}_s": scale.ravel(),
        f"{name}_z": zero.ravel(),
    }
    return [node("DequantizeLinear", list(parts), [name], axis=axis)], parts


def rounded(source, target, scale, zero):
    parts = {f"{target}_s": np.float32(scale), f"{target}_z": zero}
    nodes = [
        node("QuantizeLinear", [source, *parts], [f"{target}_q"]),
        node("DequantizeLinear", [f"{target}_q", *parts], [target]),
    ]
    return nodes, parts


def joined(*pieces):
    return [n for nodes, _ in pieces for n in nodes], {k: v for _, parts in pieces for k, v in parts.items()}


@pytest.mark.parametrize("seed", range(25))
def test_convolutions(seed):
    x, outputs, attributes = random_convolution(seed)
    weights = {
        "w": normal(outputs, x.shape[1] // attributes["group"], *attributes["kernel_shape"]),
        "b": normal(outputs),
    }
    nodes = [node("Conv", ["x", "w", "b"], ["y"], **attributes)]
    check(nodes, {"x": x}, weights)
    check(nodes, {"x": x} | weights)


@pytest.mark.parametrize(
    ("inputs", "outputs", "size", "pads"),
    [(32, 32, (3, 3), [0, 0, 0, 0]), (37, 70, (13, 18), [1, 1, 1, 1]), (256, 33, (6, 7), [2, 0, 0, 1])],
)
def test_winograd_convolutions_keep_a_nan_to_its_own_windows(inputs, outputs, size, pads):
    x, weights = normal(2, inputs, *size), {"w": normal(outputs, inputs, 3, 3), "b": normal(outputs)}
    model = check([node("Conv", ["x", "w", "b"], ["y"], pads=pads)], {"x": x}, weights, least_db=120)
    x[1, 5, 2, 2] = np.nan
    np.testing.assert_array_equal(
        np.isnan(run_ours(model, {"x": x})[0]), np.isnan(run_plain_ort(model, {"x": x})[0])
    )


@pytest.mark.parametrize(("inputs", "outputs", "zero"), [(32, 70, 0), (256, 33, 255), (96, 32, 77)])
@pytest.mark.parametrize("extreme", [False, True])
def test_integer_winograd_convolutions_are_exact(inputs, outputs, zero, extreme):
    random = np.random.default_rng(0)
    x, w = (
        random.integers(0, 256, (2, inputs, 7, 9), np.uint8),
        random.integers(0, 256, (outputs, inputs, 3, 3), np.uint8),
    )
    if extreme:
        x[0], x[1], w[::2], w[1::2] = 0, 255, 0, 255
    nodes = [node("ConvInteger", ["x", "w", "z", "z"], ["y"], pads=[1, 0, 2, 1])]
    check(nodes, {"x": x}, {"w": w, "z": np.uint8(zero)}, least_db=np.inf)


def test_each_image_of_a_3x3_convolution_has_its_own_scale():
    x = normal(3, 32, 5, 5) * np.float32([1, 100, 0.01]).reshape(3, 1, 1, 1) + np.float32(0.02)
    nodes = [node("Conv", ["x", "w"], ["y"], pads=[1] * 4)]
    model = make_model(nodes, {"x": (np.float32, ["n", 32, 5, 5])}, ["y"], {"w": normal(40, 32, 3, 3)})
    (together,) = run_ours(model, {"x": x}, plan="int8")
    for image, exact, result in zip(x, run_plain_ort(model, {"x": x})[0], together, strict=True):
        assert sqnr(exact, result) > 35
        np.testing.assert_array_equal(run_ours(model, {"x": image[None]}, plan="int8")[0][0], result)


@pytest.mark.parametrize("seed", range(25))
def test_transposed_convolutions(seed):
    x, outputs, attributes = random_convolution(seed)
    attributes["output_padding"] = [stride - 1 for stride in attributes["strides"]]
    weights = {
        "w": normal(x.shape[1], outputs // attributes["group"], *attributes["kernel_shape"]),
        "b": normal(outputs),
    }
    check([node("ConvTranspose", ["x", "w", "b"], ["y"], **attributes)], {"x": x}, weights)


@pytest.mark.parametrize("seed", range(20))
def test_quantized_convolutions(seed):
    x, outputs, attributes = random_convolution(seed)
    w = normal(outputs, x.shape[1] // attributes["group"], *attributes["kernel_shape"])
    dtype, zero = [(np.int8, np.int8(-9)), (np.uint8, np.uint8(140))][seed % 2]
    nodes, weights = joined(rounded("x", "a", 1 / 32, zero), quantized_weight("w", w, 0, dtype))
    check([*nodes, node("Conv", ["a", "w"], ["y"], **attributes)], {"x": x}, weights)

    codes = {"w": weights["w_q"].view(np.uint8), "z": np.uint8(3), "w_z": np.uint8(77)}
    integer = [node("ConvInteger", ["x", "w", "z", "w_z"], ["y"], **attributes)]
    feed = {"x": np.random.default_rng(seed).integers(0, 256, x.shape, np.uint8)}
    check(integer, feed, codes, least_db=np.inf)
    check(integer, feed | {"w": codes.pop("w")}, codes, least_db=np.inf)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize("seed", range(8))
def test_pools(op, seed):
    x, _, attributes = random_convolution(seed)
    del attributes["group"], attributes["dilations"]
    attributes["pads"] = [
        pad % k for pad, k in zip(attributes["pads"], attributes["kernel_shape"] * 2, strict=True)
    ]
    extra = {"count_include_pad": seed // 2 % 2} if op == "AveragePool" else {}
    check([node(op, ["x"], ["y"], ceil_mode=seed % 2, **attributes, **extra)], {"x": x})


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((7,), (7,)),
        ((7,), (3, 7, 5)),
        ((2, 3, 7), (7,)),
        ((2, 1, 33, 300), (3, 300, 70)),
        ((2, 3, 5, 9), (9, 130)),
        ((4, 0), (0, 5)),
        ((0, 4), (4, 5)),
    ],
)
def test_matmul_shapes(a, b):
    nodes = [node("MatMul", ["a", "b"], ["y"])]
    check(nodes, {"a": normal(*a), "b": normal(*b, seed=1)})
    check(nodes, {"a": normal(*a)}, {"b": normal(*b, seed=1)})


@pytest.mark.parametrize(
    "residual", [(2, 5, 9), (9,), (5, 9), (2, 1, 9), (5, 1), (), (3, 2, 5, 9), (3, 1, 1, 1)]
)
def test_a_fused_residual_broadcasts_as_add_does(residual):
    nodes = [
        node("MatMul", ["x", "w"], ["p"]),
        node("Add", ["b", "p"], ["q"]),
        node("Add", ["r", "q"], ["s"]),
        node("Gelu", ["s"], ["y"]),
    ]
    check(
        nodes, {"x": normal(2, 5, 4), "r": np.asarray(normal(*residual))}, {"w": normal(4, 9), "b": normal(9)}
    )


def test_a_value_that_is_also_an_output_survives_fusion():
    nodes = [node("MatMul", ["x", "w"], ["p"]), node("Add", ["p", "b"], ["q"]), node("Relu", ["q"], ["y"])]
    check(nodes, {"x": normal(3, 4)}, {"w": normal(4, 9), "b": normal(9)}, outputs=("y", "p", "q"))


def test_a_quantized_residual_block_is_one_step_for_each_layer(steps):
    nodes, weights = joined(
        rounded("x", "a", 1 / 32, np.uint8(128)),
        quantized_weight("w1", normal(24, 24, 3, 3) / 15, 0),
        quantized_weight("w2", normal(24, 24, 1, 1) / 4, 0),
        ([node("Conv", ["a", "w1"], ["c1"], pads=[1] * 4), node("Relu", ["c1"], ["r1"])], {}),
        ([node("MaxPool", ["r1"], ["m"], kernel_shape=[3, 3], pads=[1] * 4)], {}),
        rounded("m", "b", 1 / 64, np.uint8(0)),
        ([node("Conv", ["b", "w2"], ["c2"])], {}),
        rounded("c2", "d", 1 / 16, np.int8(4)),
        ([node("Add", ["d", "a"], ["s"]), node("Relu", ["s"], ["y"])], {}),
    )
    # A sum that lies within a float's error of a tie may round to the next code.
    model = check(nodes, {"x": normal(2, 24, 9, 9)}, weights, least_db=60)
    assert steps(model) == ["QuantizeLinear", "Transpose", "Conv", "Conv", "Transpose"]


def test_a_network_stays_channels_last_between_its_convolutions(steps):
    nodes = [
        node("Conv", ["x", "w"], ["c"]),
        node("Sigmoid", ["c"], ["gate"]),
        node("Mul", ["c", "gate"], ["a"]),
        node("ReduceMean", ["a", "axes"], ["mean"]),
        node("Mul", ["a", "mean"], ["scaled"]),
        node("PRelu", ["scaled", "slope"], ["p"]),
        node("Concat", ["p", "x"], ["both"], axis=1),
        node("BatchNormalization", ["both", "g", "g", "g", "v"], ["n"]),
        node("Split", ["n"], ["left", "right"], axis=-3, num_outputs=2),
        node("Sub", ["left", "right"], ["d"]),
        node("Conv", ["d", "w"], ["e"]),
        node("Transpose", ["e"], ["y"], perm=[0, 2, 3, 1]),
    ]
    weights = {
        "w": normal(6, 6, 1, 1),
        "axes": np.array([-1, -2]),
        "slope": normal(6, 1, 1),
        "g": normal(12),
        "v": normal(12) ** 2,
    }
    ran = steps(check(nodes, {"x": normal(2, 6, 5, 7)}, weights))
    assert "Sigmoid" not in ran
    assert ran.count("Transpose") == 1


@pytest.mark.parametrize("block", [16, 10])
@pytest.mark.parametrize("quantized_input", [False, True])
def test_weights_with_scales_in_blocks(steps, block, quantized_input):
    random = np.random.default_rng(0)
    blocks = -(-72 // block)
    weights = {
        "q": random.integers(-100, 100, (72, 21), np.int8),
        "s": np.abs(normal(blocks, 21)),
        "z": random.integers(-20, 20, (blocks, 21), np.int8),
    }
    nodes, parts = (
        rounded("x", "a", 1 / 32, np.uint8(99)) if quantized_input else ([node("Neg", ["x"], ["a"])], {})
    )
    nodes += [
        node("DequantizeLinear", list(weights), ["w"], axis=0, block_size=block),
        node("MatMul", ["a", "w"], ["y"]),
    ]
    ran = steps(check(nodes, {"x": normal(5, 72)}, weights | parts))
    assert ran[-1] == "Linear"
    assert not (quantized_input and block == 16) or ran == ["Linear"]


def test_dynamic_quantization_as_onnx_runtime_writes_it(steps):
    nodes = [
        node("DynamicQuantizeLinear", ["x"], ["q", "s", "z"]),
        node("Mul", ["s", "w_s"], ["scales"]),
        node("MatMulInteger", ["q", "w", "z", "w_z"], ["sums"]),
        node("Cast", ["sums"], ["floats"], to=1),
        node("Mul", ["floats", "scales"], ["p"]),
        node("Add", ["p", "b"], ["y"]),
    ]
    random = np.random.default_rng(0)
    weights = {
        "w": random.integers(0, 256, (50, 21), np.uint8),
        "w_z": random.integers(0, 256, 21, np.uint8),
        "w_s": normal(21) ** 2,
        "b": normal(21),
    }
    assert steps(check(nodes, {"x": normal(2, 9, 50)}, weights)) == ["DynamicQuantizeLinear", "Linear"]


@pytest.mark.parametrize("a_type", [np.uint8, np.int8])
@pytest.mark.parametrize("b_type", [np.uint8, np.int8])
def test_integer_products_are_exact_at_full_scale(a_type, b_type):
    def extremes(dtype, *shape):
        return (
            np.random.default_rng(0).choice([np.iinfo(dtype).min, np.iinfo(dtype).max], shape).astype(dtype)
        )

    a, b, zeros = (
        extremes(a_type, 2, 7, 301),
        extremes(b_type, 301, 19),
        {"az": a_type(5), "bz": extremes(b_type, 19)},
    )
    expected = (a.astype(np.int64) - 5) @ (b.astype(np.int64) - zeros["bz"])
    nodes = [node("MatMulInteger", ["a", "b", "az", "bz"], ["y"])]
    for feed, weights in [({"a": a}, zeros | {"b": b}), ({"a": a, "b": b}, zeros)]:
        np.testing.assert_array_equal(run_ours(make_model(nodes, feed, ["y"], weights), feed)[0], expected)


@pytest.mark.parametrize("depth", [6500, 6501])
def test_weights_packed_in_bands_are_exact(depth):
    """Of several bands of columns, only one has zero points that cannot be folded into its codes."""
    random = np.random.default_rng(0)
    a, b = random.integers(0, 256, (5, depth), np.uint8), random.integers(20, 236, (depth, 1301), np.uint8)
    zero_points = random.integers(120, 136, 1301, np.uint8)
    zero_points[700] = 0
    nodes = [node("MatMulInteger", ["a", "b", "", "bz"], ["y"])]
    found = run_ours(make_model(nodes, {"a": a}, ["y"], {"b": b, "bz": zero_points}), {"a": a})[0]
    np.testing.assert_array_equal(found, a.astype(np.int64) @ (b.astype(np.int64) - zero_points))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_integer_sums_too_long_for_one_pass_are_exact(dtype):
    random = np.random.default_rng(0)
    a = random.integers(0, 256, (3, 70001), np.uint8)
    b = random.integers(0, 256, (70001, 5), np.uint8).view(dtype)
    expected = (a.astype(np.int64) - 5) @ b.astype(np.int64)
    nodes, zero = [node("MatMulInteger", ["a", "b", "az"], ["y"])], {"az": np.uint8(5)}
    for feed, weights in [({"a": a}, zero | {"b": b}), ({"a": a, "b": b}, zero)]:
        np.testing.assert_array_equal(run_ours(make_model(nodes, feed, ["y"], weights), feed)[0], expected)

    feed = {"x": a[..., None]}
    model = make_model([node("ConvInteger", ["x", "w"], ["y"])], feed, ["y"], {"w": b.T[..., None].copy()})
    with pytest.raises(bitwright.Error, match="sums of 70001 products are not supported"):
        run_ours(model, feed)


def attention_nodes(guarded):
    guard = [node("IsNaN", ["p"], ["bad"]), node("Where", ["bad", "zero", "p"], ["g"])] if guarded else []
    return [
        node("Transpose", ["q"], ["qt"], perm=[0, 2, 1, 3]),
        node("Transpose", ["k"], ["kt"], perm=[0, 2, 3, 1]),
        node("Transpose", ["v"], ["vt"], perm=[0, 2, 1, 3]),
        node("Mul", ["qt", "factor"], ["qs"]),
        node("MatMul", ["qs", "kt"], ["scores"]),
        node("Div", ["scores", "divisor"], ["scaled"]),
        node("Add", ["mask", "scaled"], ["masked"]),
        node("Softmax", ["masked"], ["p"]),
        *guard,
        node("MatMul", ["g" if guarded else "p", "vt"], ["o"]),
        node("Transpose", ["o"], ["y"], perm=[0, 2, 1, 3]),
    ]


ATTENTION_CONSTANTS = {"factor": np.float32(0.5), "divisor": np.float32(3), "zero": np.float32(0)}


@pytest.mark.parametrize(
    ("queries", "keys", "size", "key_heads", "mask"),
    [
        (1, 1, 1, 3, ()),
        (1, 300, 64, 3, (2, 1, 1, 300)),
        (70, 33, 5, 1, (70, 33)),
        (51, 17, 300, 3, (2, 3, 51, 1)),
    ],
)
def test_attention_is_one_step(steps, queries, keys, size, key_heads, mask):
    feed = {
        "q": normal(2, queries, 3, size),
        "k": normal(2, keys, key_heads, size, seed=1),
        "v": normal(2, keys, key_heads, 21, seed=2),
        "mask": np.asarray(normal(*mask, seed=3)),
    }
    assert steps(check(attention_nodes(guarded=False), feed, ATTENTION_CONSTANTS)) == ["Attention"]


@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize("hidden", [-1e4, -1e9, np.finfo(np.float32).min, -np.inf])
def test_a_fully_masked_row_gives_what_the_graph_gives(guarded, hidden):
    feed = {name: normal(1, 6, 2, 8, seed=i) for i, name in enumerate("qkv")}
    feed["mask"] = np.triu(np.full((6, 6), hidden, np.float32))
    model = make_model(attention_nodes(guarded), feed, ["y"], ATTENTION_CONSTANTS)
    # Adding -1e4 rounds a score to a multiple of 2^-10.
    np.testing.assert_allclose(
        run_ours(model, feed)[0], run_plain_ort(model, feed)[0], atol=2e-3 if hidden == -1e4 else 1e-6
    )


def test_shapes_that_do_not_fit_are_both_named():
    conv = make_model(
        [node("Conv", ["x", "w"], ["y"], name="stem")],
        {"x": (np.float32, list("nchw"))},
        ["y"],
        {"w": normal(4, 3, 1, 1)},
    )
    with pytest.raises(bitwright.Error, match=r"stem.*\[1, 5, 2, 2\].*\[4, 3, 1, 1\]"):
        run_ours(conv, {"x": normal(1, 5, 2, 2)})


@pytest.mark.parametrize("isa", ["portable", "avx2", "avx512", "neon", "neon-dotprod"])
def test_lower_instruction_sets(isa):
    """The whole file again, on each instruction set below this CPU's best."""
    best = bitwright.instruction_set()
    on_arm = ["portable", "neon", "neon-dotprod", "neon-i8mm"]
    on_x86 = ["portable", "avx2", "avx-vnni", "avx512", "avx512-vnni", "avx512-bf16"]
    levels = on_arm if best in on_arm else on_x86
    if "BITWRIGHT_ISA" in os.environ or isa not in levels[: levels.index(best)]:
        pytest.skip("this is not a level below the best")
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", __file__], env=os.environ | {"BITWRIGHT_ISA": isa}, check=True
    )
