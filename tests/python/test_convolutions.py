"""The fast paths of convolutional networks, against plain definitions."""

import itertools
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from onnx.helper import make_node as node
from support import make_model, normal, run_ours, save, sqnr
from test_layers import check, joined, quantized_weight, rounded

import bitwright


@pytest.fixture
def steps(cli, tmp_path):
    def list_steps(model):
        done = cli("bench", save(model, tmp_path / "steps.onnx"), "--profile", "--json", "--threads", "1")
        return [step["op"] for step in json.loads(done.stdout)["steps"]]

    return list_steps


def plain_convolution(x, w, group=1, pads=None, strides=None, dilations=None):
    """In double precision, which holds these integer sums exactly."""
    axes = x.ndim - 2
    pads, strides, dilations = pads or [0] * 2 * axes, strides or [1] * axes, dilations or [1] * axes
    x = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *zip(pads[:axes], pads[axes:], strict=True)])
    x = x.reshape(len(x), group, -1, *x.shape[2:])
    w = w.astype(np.float64).reshape(group, -1, *w.shape[1:])
    y = 0
    for taps in itertools.product(*map(range, w.shape[3:])):
        under = zip(taps, w.shape[3:], x.shape[3:], strides, dilations, strict=True)
        part = x[(..., *(slice(t * d, n - (k - 1 - t) * d, s) for t, k, n, s, d in under))]
        y = y + w[(..., *taps)] @ part.reshape(*part.shape[:3], -1)
    return y.reshape(len(x), -1, *part.shape[3:])


def check_integers(x, w, zero, weight_zero, **attributes):
    nodes = [node("ConvInteger", ["x", "w", "z", "wz"], ["y"], **attributes)]
    model = make_model(nodes, {"x": x}, ["y"], {"w": w, "z": np.uint8(zero), "wz": np.uint8(weight_zero)})
    expected = plain_convolution(x.astype(int) - zero, w.astype(int) - weight_zero, **attributes)
    for threads in (1, 3):
        np.testing.assert_array_equal(run_ours(model, {"x": x}, threads=threads)[0], expected)


def check_floats(x, w, **attributes):
    model = make_model([node("Conv", ["x", "w"], ["y"], **attributes)], {"x": x}, ["y"], {"w": w})
    (y,) = run_ours(model, {"x": x}, threads=1)
    assert sqnr(plain_convolution(x, w, **attributes), y) > 118
    np.testing.assert_array_equal(y, run_ours(model, {"x": x}, threads=3)[0])
    x = x.copy()
    x.flat[x.size // 2] = np.nan
    expected = np.isnan(plain_convolution(x, w, **attributes))
    np.testing.assert_array_equal(np.isnan(run_ours(model, {"x": x})[0]), expected)


def check_both(random, image, weights, **attributes):
    codes = np.clip(random.normal(128, 40, weights), 0, 255).astype(np.uint8)
    check_integers(
        random.integers(0, 256, image, np.uint8), codes, int(random.integers(256)), 128, **attributes
    )
    check_floats(normal(*image), normal(*weights), **attributes)


# Groups, and the inputs and outputs of each.
NARROW_GROUPS = [
    (3, 1, 1),
    (24, 1, 1),
    (64, 1, 1),
    (150, 1, 1),
    (21, 1, 2),
    (5, 1, 24),
    (9, 2, 2),
    (18, 4, 4),
]
NARROW_GROUPS += [
    (5, 8, 8),
    (7, 3, 3),
    (4, 6, 6),
    (12, 4, 2),
    (1, 1, 40),
    (1, 3, 32),
    (1, 7, 16),
    (3, 24, 16),
]


@pytest.mark.parametrize("seed", range(3 * len(NARROW_GROUPS)))
def test_narrow_groups_and_first_layers(seed):
    random = np.random.default_rng(seed)
    groups, inputs, outputs = NARROW_GROUPS[seed // 3]
    axes = seed % 3 + 1
    kernel, dilations = random.integers(1, [32, 8, 4][axes - 1], axes), random.choice([1, 1, 2, 5], axes)
    sizes = (kernel - 1) * dilations + random.integers(1, [300, 40, 9][axes - 1], axes)
    check_both(
        random,
        (2, groups * inputs, *sizes),
        (groups * outputs, inputs, *kernel),
        group=groups,
        pads=random.integers(0, 5, 2 * axes).tolist(),
        strides=random.integers(1, 4, axes).tolist(),
        dilations=dilations.tolist(),
    )


@pytest.mark.parametrize("taps", [256, 257, 700])
def test_depthwise_sums_beyond_what_a_float_holds_are_exact(taps):
    x = np.random.default_rng(0).integers(254, 256, (1, 17, taps + 20), np.uint8)
    check_integers(x, np.full((17, 1, taps), 255, np.uint8), 0, 0, group=17)


@pytest.mark.parametrize(
    ("groups", "inputs", "outputs", "height", "width"),
    [
        (1, 64, 64, 28, 28),
        (1, 33, 150, 19, 23),
        (1, 24, 40, 16, 41),
        (1, 12, 70, 32, 16),
        (1, 200, 130, 12, 12),
        (1, 96, 96, 2, 60),
        (1, 128, 64, 6, 6),
        (5, 16, 16, 20, 20),
        (7, 24, 24, 16, 15),
        (2, 56, 72, 12, 16),
        (9, 8, 8, 24, 24),
    ],
)
def test_3x3_convolutions(groups, inputs, outputs, height, width):
    random = np.random.default_rng(inputs)
    image, weights = (2, groups * inputs, height, width), (groups * outputs, inputs, 3, 3)
    check_both(random, image, weights, group=groups, pads=[1, 1, 1, 1])
    check_both(random, image, weights, group=groups, pads=[2, 0, 0, 3])


@pytest.mark.parametrize("weight", [227, 228, 255, 114, 115, -114, -115, -227, -228])
@pytest.mark.parametrize("inputs", [32, 128])
def test_3x3_sums_are_exact_on_both_sides_of_the_limits_of_large_tiles(weight, inputs):
    """144 * 227 fits in int16, and 255 * 9 * 128 * 114 in 26 bits. The next weights do not."""
    signs = np.sign([4, 0, -5, 0, 1, 0] * 3)[:16]
    x = np.full((3, inputs, 16, 16), 255, np.uint8)
    x[1], x[2] = 255 * (np.outer(signs, signs) > 0), 255 * (np.outer(signs, signs) < 0)
    zero = 0 if weight > 0 else 255
    check_integers(x, np.full((64, inputs, 3, 3), zero + weight, np.uint8), 3, zero)


@pytest.mark.parametrize(
    ("groups", "kernel", "stride"), [(48, 3, 1), (48, 5, 2), (12, 3, 1), (1, 3, 1), (1, 3, 2)]
)
def test_each_image_keeps_its_own_scale_and_padding(groups, kernel, stride):
    x = (normal(3, 48, 17, 18) + np.float32([0, 3, -2]).reshape(3, 1, 1, 1)) ** 3
    attributes = {"group": groups, "pads": [2] * 4, "strides": [stride] * 2}
    w = normal(48, 48 // groups, kernel, kernel)
    nodes = [node("Conv", ["x", "w"], ["y"], **attributes)]
    model = make_model(nodes, {"x": (np.float32, ["n", 48, 17, 18])}, ["y"], {"w": w})
    (together,) = run_ours(model, {"x": x}, plan="int8")
    for image, exact, result in zip(x, plain_convolution(x, w, **attributes), together, strict=True):
        assert sqnr(exact, result) > 25
        np.testing.assert_array_equal(result, run_ours(model, {"x": image[None]}, plan="int8")[0][0])


@pytest.mark.parametrize("channels", [4, 13, 16, 40, 100])
@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"])
def test_pools_after_convolutions(op, channels):
    random = np.random.default_rng(channels)
    window = {
        "kernel_shape": random.integers(2, 6, 2).tolist(),
        "strides": random.integers(1, 3, 2).tolist(),
        "pads": random.integers(0, 2, 4).tolist(),
        "ceil_mode": channels % 2,
    } | ({"count_include_pad": channels // 8 % 2} if op == "AveragePool" else {})
    pool = node(op, ["a"], ["y"], **({} if op.startswith("Global") else window))
    feed, same = {"x": normal(2, channels, 23, 19) + 1}, {"w": np.ones((channels, 1, 1, 1), np.float32)}
    check([node("Conv", ["x", "w"], ["a"], group=channels), pool], feed, same)
    nodes, weights = rounded("c", "a", 1 / 32, np.uint8(100))
    check([node("Conv", ["x", "w"], ["c"], group=channels), *nodes, pool], feed, same | weights)


@pytest.mark.parametrize("seed", range(16))
def test_a_max_pool_joins_its_convolution_and_keeps_its_bits(seed, steps):
    random = np.random.default_rng(seed)
    inputs, outputs, groups, taps = [(3, 32, 1, 5), (64, 64, 1, 3), (24, 24, 24, 3), (16, 20, 1, 1)][seed % 4]
    conv = {"group": groups, "pads": [taps // 2] * 4, "strides": [1 + seed // 12] * 2}
    window = {
        "kernel_shape": random.integers(2, 5, 2).tolist(),
        "strides": random.integers(1, 4, 2).tolist(),
        "dilations": random.choice([1, 1, 3], 2).tolist(),
        "pads": random.integers(0, 2, 4).tolist(),
        "ceil_mode": int(random.integers(2)),
    }
    nodes, weights = joined(
        quantized_weight("w", normal(outputs, inputs // groups, taps, taps) / taps / 4, 0),
        rounded("x", "a", 1 / 32, np.uint8(128)),
        ([node("Conv", ["a", "w"], ["c"], **conv), node("Relu", ["c"], ["r"])], {}),
        rounded("r", "q", 1 / 64, np.uint8(3)) if seed % 3 else ([node("Identity", ["r"], ["q"])], {}),
        ([node("MaxPool", ["q"], ["y"], **window)], {}),
    )
    feed = {"x": normal(1 + seed % 3, inputs, int(random.integers(20, 90)), 24)}
    model = make_model(nodes, feed, ["y"], weights)
    apart, _ = run_ours(make_model(nodes, feed, ["y", "q"], weights), feed)
    for threads in (1, 2, 5):
        np.testing.assert_array_equal(run_ours(model, feed, threads=threads)[0], apart)
    if seed == 0:
        assert "MaxPool" not in steps(model)
        check(nodes, feed, weights, least_db=50)


def test_each_image_keeps_its_own_scale_under_a_fused_pool():
    x = normal(3, 8, 40, 18) * np.float32([1, 30, 0.1]).reshape(3, 1, 1, 1) + 1
    nodes = [
        node("Conv", ["x", "w"], ["c"], pads=[1] * 4),
        node("MaxPool", ["c"], ["y"], kernel_shape=[2, 2], strides=[2, 2]),
    ]
    weights = {"w": normal(32, 8, 3, 3)}
    (whole,) = run_ours(make_model(nodes[:1], {"x": x}, ["c"], weights), {"x": x}, plan="int8")
    (pooled,) = run_ours(make_model(nodes, {"x": x}, ["y"], weights), {"x": x}, plan="int8")
    np.testing.assert_array_equal(pooled, whole.reshape(3, 32, 20, 2, 9, 2).max((3, 5)))


def test_nan_wins_a_max_pool():
    x = normal(1, 20, 6, 6)
    x[0, 17, 2, 3] = np.nan
    nodes = [
        node("Conv", ["x", "w"], ["a"], group=20),
        node("MaxPool", ["a"], ["y"], kernel_shape=[2, 2], strides=[2, 2]),
    ]
    model = make_model(nodes, {"x": x}, ["y"], {"w": np.ones((20, 1, 1, 1), np.float32)})
    np.testing.assert_array_equal(run_ours(model, {"x": x})[0], x.reshape(1, 20, 3, 2, 3, 2).max((3, 5)))


@pytest.mark.parametrize("op", ["Add", "Mul"])
@pytest.mark.parametrize(
    "other", [(2, 9, 31, 24), (2, 1, 1, 24), (24,), (2, 1, 1, 1), (31, 1), (3, 1, 1, 1, 1)]
)
def test_sums_and_products_of_codes_have_the_bits_of_their_operators(op, other, steps):
    feed = {"x": normal(2, 9, 31, 24), "g": normal(*other, seed=1)}
    for first, second in [("a", "b"), ("a", "g"), ("x", "b")]:
        nodes, weights = joined(
            rounded("x", "a", 0.03, np.uint8(120)),
            rounded("g", "b", 0.02, np.uint8(140)),
            ([node(op, [first, second], ["s"]), node("Relu", ["s"], ["r"])], {}),
            rounded("r", "y", 0.01, np.uint8(7)),
        )
        model = check(nodes, feed, weights, least_db=np.inf)
    if other == (24,):
        assert steps(model) == ["QuantizeLinear", "CodeBlend", "DequantizeLinear"]


def test_activations_between_codes_are_one_table(steps):
    nodes, weights = joined(
        rounded("x", "a", 1 / 32, np.uint8(128)),
        ([node("Add", ["a", "three"], ["raised"]), node("Clip", ["raised", "", "six"], ["gate"])], {}),
        rounded("gate", "g", 1 / 40, np.uint8(0)),
        ([node("Mul", ["a", "g"], ["p"]), node("LeakyRelu", ["p"], ["l"], alpha=0.5)], {}),
        rounded("l", "y", 0.11, np.uint8(30)),
    )
    x = (np.arange(1000, dtype=np.float32) * 37 % 256 - 128) / 32
    model = check(nodes, {"x": x}, weights | {"three": np.float32(3), "six": np.float32(6)}, least_db=np.inf)
    assert steps(model) == ["QuantizeLinear", "CodeTable", "DequantizeLinear"]


def test_squeeze_and_excite_scales_and_quantizes_in_one_step(steps):
    nodes, weights = joined(
        quantized_weight("w", normal(40, 40, 1, 1) / 6, 0),
        rounded("x", "a", 1 / 32, np.uint8(128)),
        ([node("Conv", ["a", "w"], ["c"]), node("GlobalAveragePool", ["c"], ["mean"])], {}),
        ([node("Sigmoid", ["mean"], ["gate"]), node("Mul", ["gate", "c"], ["s"])], {}),
        rounded("s", "b", 1 / 64, np.uint8(128)),
        ([node("Conv", ["b", "w"], ["y"])], {}),
    )
    ran = steps(check(nodes, {"x": normal(2, 40, 9, 11)}, weights, least_db=60))
    assert ran[2:-1] == ["Conv", "GlobalAveragePool", "Sigmoid", "CodeBlend", "Conv"]


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resizing_padding_slicing_and_a_models_own_transposes_stay_channels_last(steps, mode):
    nodes = [
        node("Conv", ["x", "w"], ["c"]),
        node("Resize", ["c", "", "scales"], ["r"], mode=mode),
        node("Pad", ["r", "pads"], ["p"], mode="reflect"),
        node("Slice", ["p", "starts", "ends", "axes"], ["s"]),
        node("Transpose", ["s"], ["last"], perm=[0, 2, 3, 1]),
        node("MatMul", ["last", "m"], ["mixed"]),
        node("Transpose", ["mixed"], ["first"], perm=[0, 3, 1, 2]),
        node("Add", ["first", "s"], ["sum"]),
        node("Conv", ["sum", "w"], ["y"], group=2),
    ]
    weights = {
        "w": normal(8, 3, 1, 1),
        "m": normal(6, 6),
        "scales": np.float32([1, 1, 2, 3]),
        "pads": np.array([0, 0, 1, 2, 0, 0, 3, 0]),
        "starts": np.array([1, 2]),
        "ends": np.array([-2, 8]),
        "axes": np.array([-1, 1]),
    }
    assert steps(check(nodes, {"x": normal(2, 3, 5, 7)}, weights)).count("Transpose") == 2


def test_nearest_resizing_moves_codes(steps):
    nodes, weights = joined(
        ([node("Conv", ["x", "w"], ["c"]), node("Resize", ["c", "", "scales"], ["r"])], {}),
        rounded("r", "y", 1 / 16, np.uint8(128)),
    )
    weights |= {"w": normal(8, 3, 1, 1), "scales": np.float32([1, 1, 2, 2])}
    assert "QuantizeLinear" not in steps(check(nodes, {"x": normal(1, 3, 5, 7)}, weights, least_db=60))


@pytest.mark.parametrize("planes", [2, 3, 4, 5])
def test_planes_of_bytes_become_pixels(planes):
    x = np.random.default_rng(planes).integers(0, 256, (3, planes, 101, 67), np.uint8)
    model = make_model([node("Transpose", ["x"], ["y"], perm=[0, 2, 3, 1])], {"x": x}, ["y"])
    np.testing.assert_array_equal(run_ours(model, {"x": x}, threads=2)[0], x.transpose(0, 2, 3, 1))


@pytest.mark.parametrize("isa", [pytest.param("portable", marks=pytest.mark.slow), "avx2"])
def test_lower_instruction_sets(isa):
    """The results again. Each instruction set has its own vectors, and makes its own choice of algorithm."""
    best = bitwright.instruction_set()
    if "BITWRIGHT_ISA" in os.environ or isa == best or (isa == "avx2" and not best.startswith("avx")):
        pytest.skip("this is not a level below the best")
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "not step and not channels_last"]
    subprocess.run(command, env=os.environ | {"BITWRIGHT_ISA": isa}, check=True)
