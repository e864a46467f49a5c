"""Inputs that crashed, hung or overflowed, from fuzzing and from reading for the same faults."""

import itertools
import json
import struct

import numpy as np
import pytest
from onnx import TensorProto, helper
from support import make_graph, make_model, normal, run_ours, save

import bitwright

node = helper.make_node
ANY = (np.float32, None)
MOST = 2**63 - 1
LEAST = -(2**63)


def model_of(nodes, x, weights=None, **options):
    return make_model(nodes, {"x": x}, {"y": ANY}, weights, **options)


def refusal(nodes, x, weights=None, **options):
    with pytest.raises(bitwright.Error) as raised:
        run_ours(model_of(nodes, x, weights, **options), {"x": x})
    return str(raised.value)


def chain(op, first, last, length, *others):
    names = [first, *(f"{last}{i}" for i in range(length - 1)), last]
    return [node(op, [a, *others], [b]) for a, b in itertools.pairwise(names)]


EMPTY_GRAPH = make_graph([], {}, ["x"])
IMAGE = normal(1, 1, 4)
REFUSED = {
    "an operator with a subgraph and no inputs": (
        [node("Transpose", [], ["y"], body=EMPTY_GRAPH)],
        IMAGE,
        {},
        "input 0 is missing",
    ),
    "a branch with no condition": (
        [node("If", [], ["y"], then_branch=EMPTY_GRAPH, else_branch=EMPTY_GRAPH)],
        IMAGE,
        {},
        "input 0 is missing",
    ),
    "a call with no inputs": ([node("Round", [], ["y"], domain="bitwright")], IMAGE, {}, "a first input"),
    "a count of scan inputs that overflows": (
        [node("Scan", ["x"], ["y"], body=EMPTY_GRAPH, num_scan_inputs=LEAST)],
        IMAGE,
        {},
        "num_scan_inputs",
    ),
    "padding that overflows in a convolution": (
        [node("Pad", ["x", "pads"], ["p"]), node("Conv", ["p", "w"], ["y"], pads=[1, 1])],
        IMAGE,
        {"pads": [0, 0, MOST, 0, 0, 0], "w": normal(1, 1, 1)},
        "too large",
    ),
    "output padding that overflows": (
        [node("ConvTranspose", ["x", "w"], ["y"], output_padding=[LEAST], pads=[9, 9])],
        IMAGE,
        {"w": normal(1, 1, 1)},
        "output_padding must be",
    ),
    "an empty kernel of great length": (
        [node("Conv", ["x", "w"], ["y"], dilations=[2**20])],
        IMAGE,
        {"w": np.zeros((0, 1, 2**47), np.float32)},
        "the length of the kernel",
    ),
    "a block size that overflows": (
        [
            node("DequantizeLinear", ["q", "s"], ["w"], block_size=MOST, axis=0),
            node("MatMul", ["x", "w"], ["y"]),
        ],
        IMAGE,
        {"q": np.ones((4, 2), np.int8), "s": normal(1, 2)},
        "block_size is over the limit",
    ),
}


@pytest.mark.parametrize(("nodes", "x", "weights", "message"), REFUSED.values(), ids=REFUSED)
def test_a_malformed_node_is_refused(nodes, x, weights, message):
    assert message in refusal(nodes, x, weights)


def test_an_old_softmax_with_an_axis_that_overflows():
    assert "out of range" in refusal([node("Softmax", ["x"], ["y"], axis=MOST)], IMAGE, opset=11)


@pytest.mark.parametrize("outputs", [[], [""]])
@pytest.mark.parametrize("op", ["Mul", "Gemm", "Shape", "QuantizeLinear"])
def test_a_node_with_no_result_does_nothing(op, outputs):
    nodes = [node(op, ["x", "x"], outputs), node("Neg", ["x"], ["y"])]
    np.testing.assert_array_equal(run_ours(model_of(nodes, IMAGE), {"x": IMAGE})[0], -IMAGE)


def test_a_function_whose_metadata_poses_as_ours():
    inner = node("Softmax", ["x"], ["y"])
    inner.metadata_props.add(key="bitwright.opset", value="none")
    function = helper.make_function("f", "F", ["x"], ["y"], [inner], [])
    model = model_of([node("F", ["x"], ["y"], domain="f")], IMAGE, domains=["f"], functions=[function])
    np.testing.assert_allclose(run_ours(model, {"x": IMAGE})[0], np.exp(IMAGE) / np.exp(IMAGE).sum(), 1e-5)


def test_any_byte_but_zero_is_true(cli, tmp_path):
    nodes = [node("Xor", ["x", "w"], ["differ"]), node("Cast", ["differ"], ["y"], to=TensorProto.FLOAT)]
    model = model_of(nodes, (bool, [4]))
    model.graph.initializer.add(
        name="w", dims=[4], data_type=TensorProto.BOOL, raw_data=bytes([2, 0, 255, 0])
    )
    np.save(tmp_path / "x.npy", np.uint8([4, 4, 0, 0]).view(bool))
    cli("run", save(model, tmp_path / "m.onnx"), "--input", tmp_path / "x.npy", "-o", tmp_path / "y.npz")
    assert np.load(tmp_path / "y.npz")["y"].tolist() == [0, 1, 1, 0]


def test_a_long_chain_of_operators_on_a_weight():
    x, w = normal(100), normal(100, seed=1)
    nodes = [*chain("Neg", "w", "far", 20_001), node("Add", ["x", "far"], ["y"])]
    np.testing.assert_array_equal(run_ours(model_of(nodes, x, {"w": w}), {"x": x})[0], x - w)


def test_a_weight_that_is_shared_at_every_step_of_a_chain():
    x, w = normal(100), normal(100, seed=1)
    nodes = [node("Add", ["x", "w60"], ["y"])]
    for i in range(60):
        nodes += [node("Neg", [f"w{i}"], [f"a{i}"]), node("Abs", [f"w{i}"], [f"b{i}"])]
        nodes += [node("Max", [f"a{i}", f"b{i}"], [f"w{i + 1}"])]
    np.testing.assert_array_equal(run_ours(model_of(nodes, x, {"w0": w}), {"x": x})[0], x + abs(w))


def test_a_long_chain_of_factors_after_a_convolution():
    nodes = [node("Conv", ["x", "w"], ["c"]), *chain("Mul", "c", "y", 1001, "minus")]
    model = model_of(nodes, IMAGE, {"w": np.float32([[[2]]]), "minus": np.float32(-1)})
    np.testing.assert_array_equal(run_ours(model, {"x": IMAGE})[0], -2 * IMAGE)


def test_nested_loops_whose_values_change_rank():
    nodes = [node("Identity", ["x"], ["r0"])]
    for i in range(28):
        grown = node("Unsqueeze", [f"v{i}", "axes"], [f"w{i}"])
        total = node("Add", [f"w{i}", f"r{i}"], [f"s{i}"])
        inputs = {f"n{i}": (np.int64, []), f"c{i}": (bool, []), f"v{i}": ANY}
        body = make_graph([*nodes, grown, total], inputs, [f"c{i}", f"s{i}"])
        nodes = [node("Loop", ["once", "", "x"], [f"r{i + 1}"], body=body)]
    x = np.float32([1, 2])
    model = model_of([*nodes, node("Identity", ["r28"], ["y"])], x, {"once": 1, "axes": [0]})
    assert run_ours(model, {"x": x})[0].tolist() == [[29, 58]]


@pytest.mark.parametrize("shape", [[4.5], [1e300], [-4], [True]])
def test_safetensors_sizes_must_be_whole_numbers(cli, tmp_path, shape):
    header = json.dumps({"x": {"dtype": "F32", "shape": shape, "data_offsets": [0, 16]}}).encode()
    (tmp_path / "x.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(16))
    model = save(model_of([node("Neg", ["x"], ["y"])], ANY), tmp_path / "m.onnx")
    done = cli("run", model, "--input", tmp_path / "x.safetensors", "-o", tmp_path / "y.npz", status=1)
    assert "must be whole numbers" in done.stderr


def test_a_transpose_of_rows_that_are_not_aligned():
    x = normal(6, 6, 4)
    model = model_of([node("Einsum", ["x"], ["y"], equation="iij->j")], x)
    np.testing.assert_allclose(run_ours(model, {"x": x})[0], np.einsum("iij->j", x), atol=1e-5)
    x = normal(7, 9)
    np.testing.assert_array_equal(run_ours(model_of([node("Transpose", ["x"], ["y"])], x), {"x": x})[0], x.T)


@pytest.mark.parametrize("toml", ["[é]", "clé = 1", "version = 1 ¿", "[[rule]]\nname = Ж"])
def test_a_plan_with_an_accented_letter_outside_quotes(tmp_path, toml):
    (tmp_path / "plan.toml").write_text(toml, encoding="utf-8")
    model = save(model_of([node("Neg", ["x"], ["y"])], IMAGE), tmp_path / "m.onnx")
    with pytest.raises(bitwright.Error, match=r"plan\.toml:\d: not valid TOML"):
        bitwright.quantize(model, tmp_path / "out.onnx", plan=tmp_path / "plan.toml")


@pytest.mark.parametrize(("shape", "distinct"), [((2**46, 0), 0), ((2**46, 2, 0), 1)])
def test_unique_slices_of_an_empty_tensor_with_a_long_axis(shape, distinct):
    x = np.zeros(shape, np.float32)
    (y,) = run_ours(model_of([node("Unique", ["x"], ["y"], axis=1)], x), {"x": x})
    assert y.shape == (shape[0], distinct, *shape[2:])


@pytest.mark.parametrize("isa", ["portable", bitwright.instruction_set()])
def test_attention_whose_scores_lie_far_apart(cli, tmp_path, isa):
    x = 30 * normal(1, 2, 40, 16)
    keys = normal(1, 2, 40, 16, seed=1)
    model = model_of([node("Attention", ["x", "k", "k"], ["y"], scale=1.0)], x, {"k": keys}, opset=23)
    np.save(tmp_path / "x.npy", x)
    words = ["--input", tmp_path / "x.npy", "-o", tmp_path / "y.npz"]
    cli("run", save(model, tmp_path / "m.onnx"), *words, env={"BITWRIGHT_ISA": isa})
    scores = x.astype(np.float64) @ keys.swapaxes(2, 3)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    expected = weights / weights.sum(-1, keepdims=True) @ keys
    # Scores reach 500, where float32 is good to 3e-5, and each is a sum of 16 products.
    np.testing.assert_allclose(np.load(tmp_path / "y.npz")["y"], expected, atol=1e-3)
