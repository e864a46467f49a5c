"""Tenstorrent's matrix engine, through plans: the vendor's vectors, and what surrounds a product."""

import itertools
import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from support import make_model, normal, run_ours, save, sqnr

import bitwright

VECTORS = Path(__file__).parents[1] / "data" / "matrix-engine"
FORMATS = {"f32": "f32", "bf16": "bf16", "bfp8": "bfloat8_b", "bfp4": "bfloat4_b"}
DEVICES = {"bh": "blackhole", "wh": "wormhole"}
ACCUMULATORS = {"dst16": "bf16", "dst32": "f32"}
node = helper.make_node


@pytest.fixture
def plan(tmp_path):
    """Writes a plan of one rule. The keywords that are left go to its arithmetic."""
    numbers = itertools.count()

    def write(x="bf16", w="bf16", outputs="f32", pattern="linear", **arithmetic):
        settings = ", ".join(
            f"{k} = {json.dumps(v)}" for k, v in ({"device": "blackhole"} | arithmetic).items()
        )
        path = tmp_path / f"plan{next(numbers)}.toml"
        path.write_text(
            f'[[rule]]\npattern = "{pattern}"\nactivations = {{ format = "{x}", packer = "host" }}\n'
            + ("" if pattern == "attention" else f'weights = {{ format = "{w}", packer = "host" }}\n')
            + f'outputs = "{outputs}"\narithmetic = {{ {settings} }}\n'
        )
        return path

    return write


def linear(x, w, bias=None):
    if bias is None:
        return make_model([node("MatMul", ["x", "w"], ["y"])], {"x": x}, ["y"], {"w": w})
    nodes = [node("MatMul", ["x", "w"], ["p"]), node("Add", ["p", "b"], ["y"])]
    return make_model(nodes, {"x": x}, ["y"], {"w": w, "b": bias})


def product(x, w, plan, bias=None, threads=1):
    return run_ours(linear(x, w, bias), {"x": x}, plan=plan, threads=threads)[0]


@pytest.fixture
def products(cli, tmp_path):
    """The product from a Session, and from `bitwright run --plan`."""

    def run(x, w, plan, bias=None):
        model = save(linear(x, w, bias), tmp_path / "model.onnx")
        np.savez(tmp_path / "x.npz", x=x)
        cli("run", model, "--plan", plan, "--input", tmp_path / "x.npz", "-o", tmp_path / "y.npz")
        with np.load(tmp_path / "y.npz") as written:
            return product(x, w, plan, bias), written["y"]

    return run


def assert_same_bits(actual, expected, message=""):
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32), message)


def settings_in(name):
    _, device, x, w, fidelity, dst = name.split("_")
    return {
        "x": FORMATS[x],
        "w": FORMATS[w],
        "device": DEVICES[device],
        "fidelity": fidelity,
        "accumulator": ACCUMULATORS[dst],
    }


def bf16(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


def error(expected, actual):
    return 10 ** (-sqnr(expected, actual) / 20)


@pytest.mark.parametrize("file", ["matmul_ordinary", "matmul_wide", "matmul_edge"])
def test_products_equal_the_simulator(plan, products, file):
    arrays = np.load(VECTORS / f"{file}.npz")
    names = [name for name in arrays if name.startswith("y_")]
    assert len(names) >= 16
    for name in names:
        for result in products(arrays["x"], arrays["w"], plan(**settings_in(name))):
            assert_same_bits(result, arrays[name], name)


def test_k_blocks_and_the_bias_equal_the_simulator(plan, products):
    arrays = np.load(VECTORS / "linear.npz")
    x, w, k_block = arrays["x"], arrays["w"], 32 * int(arrays["k_block_tiles"])
    names = [name for name in arrays if name.startswith("y_")]
    assert len(names) == 6
    for name in names:
        settings = settings_in(name) | {"k_block": k_block}
        for result in products(x, w, plan(**settings)):
            assert_same_bits(result, arrays["partial" + name[1:]], name)
        for result in products(x, w, plan(outputs="bf16", **settings), arrays["bias"]):
            assert_same_bits(result, arrays[name], name)


@pytest.mark.parametrize("isa", ["portable", "avx2", ""])
def test_the_command_line_gives_the_same_bits_from_a_plan_and_from_its_file(cli, plan, tmp_path, isa):
    arrays = np.load(VECTORS / "matmul_edge.npz")
    name = "y_wh_bf16_bf16_hifi4_dst32"
    model, rules = save(linear(arrays["x"], arrays["w"]), tmp_path / "model.onnx"), plan(**settings_in(name))
    np.savez(tmp_path / "x.npz", x=arrays["x"])
    cli("quantize", model, "--plan", rules, "-o", tmp_path / "written.onnx")
    for words in [(model, "--plan", rules), (tmp_path / "written.onnx",)]:
        cli(
            "run",
            *words,
            "--input",
            tmp_path / "x.npz",
            "-o",
            tmp_path / "y.npz",
            env={"BITWRIGHT_ISA": isa} if isa else {},
        )
        assert_same_bits(np.load(tmp_path / "y.npz")["y"], arrays[name])


@pytest.mark.parametrize("number_format", ["f32", "bf16"])
def test_nan_and_infinity_are_numbers_like_any_other(plan, number_format):
    """Infinity reads as 2^128, and the usual NaN as 1.5 * 2^128."""
    special = np.float32([[np.inf], [-np.inf], [np.nan]])
    others = np.float32([[2.0**-100, 0, 4]])
    expected = np.float32([[2**28, 0, np.inf], [-(2**28), 0, -np.inf], [1.5 * 2**28, 0, np.inf]])
    rules = plan(number_format, number_format)
    assert_same_bits(product(special, others, rules), expected)
    assert_same_bits(product(others.T.copy(), special.T.copy(), rules), expected.T.copy())


def test_packers_hand_the_engine_the_vendors_bits(plan):
    """These blocks hold NaN, infinity and denormals."""
    arrays = np.load(VECTORS.parent / "formats" / "pack_edge.npz")
    x, decoded = arrays["x"], arrays["bfp8_host_dec"]
    for scale in np.float32([2.0**-30, 2.0**40]):
        left, right = (np.eye(size, dtype=np.float32) * scale for size in x.shape)
        assert_same_bits(product(x, right, plan("bfloat8_b")), product(decoded, right, plan("f32")))
        assert_same_bits(product(left, x, plan(w="bfloat8_b")), product(left, decoded, plan(w="f32")))


def test_a_layer_that_the_engine_cannot_take_is_named(plan):
    with pytest.warns(UserWarning, match="matrix engine") as caught:
        product(normal(2, 32), normal(32), plan())
    assert '"y" is not on the matrix engine' in str(caught[0].message)
    assert "puts no layer" in str(caught[1].message)


# Relative errors at 64x1024x64, computed with the vendor's simulator.
PUBLISHED_ERRORS = {
    ("f32", "f32"): [0.0311, 0.0072, 0.0013, 0.0012, 0.0248, 0.0201, 0.0206],
    ("bf16", "bf16"): [0.0265, 0.0046, 0.0024, 0.0024, 0.0215, 0.0236, 0.0242],
    ("bf16", "bfloat8_b"): [0.0225, 0.0083, 0.0073, 0.0073, 0.0205, 0.0220, 0.0226],
    ("bfloat8_b", "bfloat8_b"): [0.0218, 0.0102, 0.0102, 0.0102, 0.0207, 0.0245, 0.0245],
    ("bf16", "bfloat4_b"): [0.116, 0.116, 0.117, 0.117, 0.119, 0.119, 0.119],
}
COLUMNS = [
    ("f32", "lofi"),
    ("f32", "hifi2"),
    ("f32", "hifi3"),
    ("f32", "hifi4"),
    ("bf16", "lofi"),
    ("bf16", "hifi2"),
    ("bf16", "hifi4"),
]


@pytest.mark.parametrize("formats", PUBLISHED_ERRORS)
def test_errors_are_those_of_the_simulator(plan, formats):
    x, w = normal(64, 1024), normal(1024, 64, seed=1)
    exact = x.astype(np.float64) @ w
    found = [error(exact, product(x, w, plan(*formats, accumulator=a, fidelity=f))) for a, f in COLUMNS]
    assert found == pytest.approx(PUBLISHED_ERRORS[formats], rel=0.1)


@pytest.mark.parametrize("approximate", [False, True])
@pytest.mark.filterwarnings("ignore:the approximate mode")
def test_ragged_shapes_are_padded_with_zeros_whatever_the_threads(plan, approximate):
    x, w, bias = normal(150, 301), normal(301, 277, seed=1), normal(277, seed=2)
    rules = plan("bfloat8_b", "bfloat4_b", "bfloat8_b", k_block=96, approximate=approximate)
    padded = product(
        np.pad(x, [(0, 10), (0, 19)]), np.pad(w, [(0, 19), (0, 11)]), rules, np.pad(bias, (0, 11))
    )
    assert_same_bits(product(x, w, rules, bias, threads=3), padded[:150, :277].copy())
    assert sqnr(x @ w + bias, padded[:150, :277]) > 17


def test_the_ways_of_joining_k_blocks(plan):
    x, w = normal(8, 192), normal(192, 40, seed=1)
    whole = product(x, w, plan())
    blocks = [product(x[:, k : k + 64].copy(), w[k : k + 64], plan()) for k in (0, 64, 128)]
    added_in_l1 = bf16(bf16(blocks[0] + blocks[1]) + blocks[2])
    assert_same_bits(product(x, w, plan(k_block=64)), added_in_l1)
    assert_same_bits(
        product(x, w, plan(k_block=64, kernel="minimal_matmul", packer_l1_acc=False)), added_in_l1
    )
    # A bf16 sum loses nothing by being spilled as bf16, or by being reloaded for the last of two blocks.
    assert_same_bits(product(x, w, plan(k_block=64, packer_l1_acc=False)), whole)
    assert_same_bits(product(x, w, plan(k_block=96, kernel="matmul")), whole)

    wide = {"accumulator": "f32", "packer_l1_acc": False}
    assert_same_bits(product(x, w, plan(k_block=32, **wide)), product(x, w, plan(**wide)))
    assert (
        1e-4
        < error(product(x, w, plan(**wide)), product(x, w, plan(k_block=32, reload="tf32", **wide)))
        < 3e-3
    )
    once, spilled = (
        product(x, w, plan(outputs="bfloat4_b", k_block=k, packer_l1_acc=False)) for k in (192, 32)
    )
    assert error(whole, spilled) > 1.5 * error(whole, once)


def test_a_block_float_result_is_truncated_by_the_devices_packer(plan):
    x, w = np.float32([[1]]), np.float32([[4, 2.875, -1.875]])
    np.testing.assert_array_equal(product(x, w, plan(outputs="bfloat4_b")), [[4, 2, -1]])


def test_the_split_layer_is_one_product_of_stacked_halves(plan):
    x, w, bias = normal(32, 250), normal(250, 70, seed=1), normal(70, seed=2)
    settings = {"fidelity": "hifi4", "accumulator": "f32", "k_block": 160}
    split = product(x, w, plan("f32", "f32", split=True, **settings), bias)
    exact = x.astype(np.float64) @ w + bias
    assert error(exact, split) == pytest.approx(3.2e-4, rel=0.15)

    x, w = np.pad(x, [(0, 0), (0, 6)]), np.pad(w, [(0, 6), (0, 0)])
    left = np.hstack([bf16(x), bf16(x), bf16(x - bf16(x)), np.ones((32, 1), np.float32)])
    right = np.vstack([bf16(w), bf16(w - bf16(w)), bf16(w), bias])
    assert_same_bits(split, product(left, right, plan("f32", "f32", **settings)))


@pytest.mark.parametrize("fidelity", ["lofi", "hifi2", "hifi3", "hifi4"])
def test_the_approximate_mode_is_near_the_engine_and_says_so(plan, fidelity):
    x, w = normal(64, 600), normal(600, 64, seed=1)
    exact = product(x, w, plan("f32", "f32", fidelity=fidelity, accumulator="f32"))
    with pytest.warns(UserWarning, match="approximate mode"):
        near = product(x, w, plan("f32", "f32", fidelity=fidelity, accumulator="f32", approximate=True))
    assert 1e-4 < error(exact, near) < 5e-4


def test_every_report_labels_the_approximate_mode(cli, plan, tmp_path):
    x = normal(4, 32)
    model, written, data = (
        save(linear(x, normal(32, 8)), tmp_path / "m.onnx"),
        tmp_path / "q.onnx",
        tmp_path / "x.npz",
    )
    np.savez(data, x=x)
    rules = plan(approximate=True)
    for words in [
        ("quantize", model, "--plan", rules, "-o", written),
        ("inspect", model, "--plan", rules),
        ("inspect", written),
        ("compare", model, written, "--input", data),
        ("run", written, "--input", data, "-o", tmp_path / "y.npz"),
    ]:
        done = cli(*words, "--json")
        assert "approximate mode" in done.stderr
        assert any("approximate mode" in warning for warning in json.loads(done.stdout)["warnings"])


def test_fusing_changes_no_bit(plan):
    """Two layers share an input, and only one has a bias. A constant, a gate and a residual follow."""
    x = normal(5, 40)
    weights = {
        "w": normal(40, 40, seed=1),
        "v": normal(40, 40, seed=2),
        "b": normal(40, seed=3),
        "c": normal(40, seed=4),
    }
    nodes = [
        node("MatMul", ["x", "w"], ["p"]),
        node("Add", ["p", "b"], ["biased"]),
        node("MatMul", ["x", "v"], ["q"]),
        node("Add", ["biased", "c"], ["moved"]),
        node("Relu", ["moved"], ["y"]),
        node("Mul", ["q", "c"], ["gated"]),
        node("Add", ["gated", "x"], ["z"]),
    ]
    for rules in [plan(accumulator="f32"), plan(outputs="bfloat8_b")]:
        y, z = run_ours(make_model(nodes, {"x": x}, ["y", "z"], weights), {"x": x}, plan=rules)
        assert_same_bits(y, np.maximum(product(x, weights["w"], rules, weights["b"]) + weights["c"], 0))
        assert_same_bits(z, product(x, weights["v"], rules) * weights["c"] + x)


@pytest.mark.parametrize("groups", [1, 2, 8])
def test_a_convolution_is_the_product_of_its_windows(plan, groups):
    x, w, bias = normal(1, 8, 9, 9), normal(8, 8 // groups, 3, 3, seed=1), normal(8, seed=2)
    model = make_model(
        [node("Conv", ["x", "w", "b"], ["y"], group=groups)], {"x": x}, ["y"], {"w": w, "b": bias}
    )
    (y,) = run_ours(model, {"x": x}, plan=plan(pattern="conv", outputs="bf16"))
    windows = np.lib.stride_tricks.sliding_window_view(x[0], (3, 3), (1, 2))  # [channel, 7, 7, 3, 3]
    for channels in np.split(np.arange(8), groups):
        rows = windows[channels].transpose(1, 2, 3, 4, 0).reshape(49, -1)
        columns = w[channels].transpose(2, 3, 1, 0).reshape(-1, len(channels))
        expected = product(rows.copy(), columns.copy(), plan(outputs="bf16"), bias[channels])
        assert_same_bits(y[0, channels].reshape(-1, 49).T.copy(), expected)


def attention(feed):
    nodes = [
        node("Transpose", ["k"], ["kt"], perm=[0, 2, 1]),
        node("MatMul", ["q", "kt"], ["s"]),
        node("Mul", ["s", "scale"], ["scaled"]),
        node("Add", ["scaled", "mask"], ["masked"]),
        node("Softmax", ["masked"], ["p"]),
        node("MatMul", ["p", "v"], ["y"]),
    ]
    return make_model(nodes, feed, ["y"], {"scale": np.float32(0.125)})


def attention_inputs(hidden):
    mask = np.where(np.tri(70, 100, 10, dtype=bool), 0, hidden).astype(np.float32)
    mask[3, :64] = hidden  # all of its keys, or its first chunks
    mask[69, :64] = hidden
    return {
        "q": normal(2, 70, 40),
        "k": normal(2, 100, 40, seed=1),
        "v": normal(2, 100, 24, seed=2),
        "mask": mask,
    }


@pytest.mark.parametrize("number_format", ["bf16", "bfloat8_b"])
def test_attention_is_the_rings_merge_of_the_engines_products(plan, number_format):
    feed = attention_inputs(-1e4)
    feed["mask"][3] = 0
    settings = {"fidelity": "lofi", "accumulator": "f32"}
    (y,) = run_ours(
        attention(feed), feed, plan=plan(number_format, pattern="attention", k_chunk=32, **settings)
    )

    def rounded(x):
        return product(
            x, np.eye(x.shape[1], dtype=np.float32), plan(number_format, fidelity="hifi4", accumulator="f32")
        )

    q, k, v = (rounded(feed[name][0]) for name in "qkv")
    scores = product(q, k.T.copy(), plan(**settings)) * np.float32(0.125) + feed["mask"]
    merged, total = 0, -np.inf
    for first in range(0, 100, 32):
        chunk = scores[:, first : first + 32]
        greatest = chunk.max(1, keepdims=True)
        p = ((np.exp(chunk - greatest).view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)
        sums = p.sum(1, keepdims=True, dtype=np.float64)
        result, log_sum = product(p, v[first : first + 32], plan(**settings)) / sums, greatest + np.log(sums)
        both = np.logaddexp(total, log_sum)
        merged, total = merged * np.exp(total - both) + result * np.exp(log_sum - both), both
    assert sqnr(merged, y[0]) > 80  # a probability may round the other way


@pytest.mark.parametrize("hidden", [-1e9, np.finfo(np.float32).min, -np.inf])
def test_attention_keeps_the_meaning_of_masks(plan, hidden):
    feed = attention_inputs(hidden)
    (expected,) = run_ours(attention(feed), feed)
    for chunks in [{}, {"k_chunk": 32}]:
        rules = plan(pattern="attention", outputs="bf16", fidelity="hifi4", accumulator="f32", **chunks)
        (y,) = run_ours(attention(feed), feed, plan=rules, threads=1)
        assert_same_bits(run_ours(attention(feed), feed, plan=rules, threads=3)[0], y)
        np.testing.assert_allclose(y, expected, atol=0.02)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"w": "bfloat2_b"}, "no bfloat2_b product"),
        ({"x": "bfloat2_b"}, "no bfloat2_b product"),
        ({"outputs": "fp8_e4m3"}, "cannot be fp8_e4m3"),
        ({"k_block": 100}, "100 values is not whole tiles"),
        ({"pattern": "attention", "k_chunk": 48}, "not whole tiles"),
        ({"fidelity": "hifi5"}, 'did you mean "hifi'),
        ({"device": "grayskull"}, "unknown device"),
        ({"device": "cpu", "fidelity": "lofi"}, 'needs device = "wormhole"'),
        ({"reload": "tf32"}, 'needs accumulator = "f32"'),
    ],
)
def test_what_the_device_lacks_is_refused(plan, settings, message):
    with pytest.raises(bitwright.Error, match=r"plan0.toml:\d: .*" + message):
        product(normal(2, 32), normal(32, 4), plan(**settings))
