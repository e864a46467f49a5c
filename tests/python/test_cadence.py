"""The cadence/ plans: what each pattern and plan claims, what the file holds, and what is reported."""

import json
import re

import numpy as np
import pytest
from cadence_support import PLANS, Written, encode, run_literally
from onnx import TensorProto
from onnx.helper import make_node as node
from quantized import weight, write_plan
from support import make_graph, make_model, normal, run_ort, run_ours, save, sqnr

import bitwright


def operator(op, *operands, then=None, also_output=False, opset=21, **attributes):
    """A node named "subject", and perhaps one named "next". A shape is an input, and an array a constant."""
    names = [f"x{i}" for i in range(len(operands))]
    named = list(zip(names, operands, strict=True))
    inputs = {name: (np.float32, each) for name, each in named if isinstance(each, list)}
    constants = {name: each for name, each in named if not isinstance(each, list)}
    nodes = [node(op, names, ["y"], "subject", **attributes)]
    if then:
        nodes.append(node(then, ["y"], ["z"], "next"))
    outputs = [nodes[-1].output[0], *(["y"] if also_output else [])]
    return make_model(nodes, inputs, outputs, constants, opset=opset)


def integers(op, *shapes, **attributes):
    model = operator(op, *shapes, **attributes)
    for value in [*model.graph.input, *model.graph.output]:
        value.type.tensor_type.elem_type = TensorProto.INT32
    return model


def gru(inputs=8, state=8, directions=1, bias=True, **attributes):
    weights = [normal(directions, 3 * state, inputs), normal(directions, 3 * state, state, seed=1) / 4]
    weights += [normal(directions, 6 * state, seed=2) / 2] * bias
    return operator(
        "GRU", [5, 1, inputs], *weights, hidden_size=state, **{"linear_before_reset": 1} | attributes
    )


def conv1d(inputs=4, outputs=8, kernel=3, bias=True, group=1, **attributes):
    weights = [normal(outputs, inputs // group, kernel), *[normal(outputs)] * bias]
    return operator("Conv", [1, inputs, 9], *weights, group=group, **attributes)


def conv2d(**options):
    return operator("Conv", [1, 4, 6, 6], normal(8, 4, 3, 3), **options)


def nodes_of(folder, model, plan):
    summary = bitwright.inspect(save(model, folder / "model.onnx"), plan=plan)
    return {each.name: each for each in summary.nodes}


W, B = normal(8, 8), normal(8)
MATCHES = {
    "addmm": ("default", "linear", operator("Gemm", [2, 8], W, B)),
    "linear": ("default", "linear", operator("Gemm", [2, 8], W, transB=1)),
    "linear on tokens": ("a16-linear", "linear", operator("MatMul", [2, 3, 8], W)),
    "linear with two inputs": ("default", "linear", operator("Gemm", [2, 2], normal(2, 8))),
    "matmul": ("a16-matmul", "matmul", operator("MatMul", [2, 8], [8, 3])),
    "matmul of a constant": ("default", "matmul", operator("MatMul", W, [8, 3])),
    "bmm": ("default", "matmul", operator("MatMul", [2, 3, 8], [2, 8, 3])),
    "bmm by a constant": ("default", "matmul", operator("MatMul", [2, 3, 8], normal(2, 8, 3))),
    "conv1d": ("default", "conv1d", conv1d(group=2, strides=[2], pads=[1, 1], dilations=[2])),
    "conv2d": ("a16-conv", "conv2d", conv2d()),
    "conv1d relu": ("fused-conv-relu", "conv1d_relu", conv1d(then="Relu")),
    "conv2d relu": ("fused-conv-relu", "conv2d_relu", conv2d(then="Relu")),
    "relu": ("default", "relu", operator("Relu", [2, 8])),
    "add": ("wake-word", "add", operator("Add", [2, 8], [2, 1])),
    "add of a constant": ("wake-word", "add", operator("Add", [2, 8], B, then="Softmax")),
    "cat": ("wake-word", "concat", operator("Concat", [2, 8], W, [1, 8], axis=0)),
    "layer norm": ("layer-norm", "layer_norm", operator("LayerNormalization", [2, 8], B, B, axis=1)),
    "softmax": ("softmax", "softmax", operator("Softmax", [2, 8], axis=0)),
    "rms norm": ("rms-norm-nop", "rms_norm", operator("RMSNormalization", [2, 8], B, opset=23)),
    "w8a32 linear": ("w8a32", "linear", operator("Gemm", [1, 8], W, B, transB=1)),
    "w8a32 linear on a batch": ("w8a32", "linear", operator("Gemm", ["batch", 8], W, B)),
    "w8a32 conv": ("w8a32", "conv1d", conv1d()),
    "w8a32 gru": ("w8a32", "gru", gru()),
}


@pytest.mark.parametrize("case", MATCHES)
def test_each_pattern_matches(tmp_path, case):
    plan, pattern, model = MATCHES[case]
    subject = nodes_of(tmp_path, model, f"cadence/{plan}")["subject"]
    assert subject.pattern == pattern
    feed = {
        each.name: normal(*(axis.dim_value or 3 for axis in each.type.tensor_type.shape.dim), seed=i)
        for i, each in enumerate(model.graph.input)
    }
    written = Written(tmp_path, model, f"cadence/{plan}", [feed])
    ratio = sqnr(run_ort(model, feed)[0], run_ours(written.path, feed)[0])
    assert ratio > 100 if pattern == "rms_norm" else 25 < ratio < 90
    assert sqnr(run_ort(model, feed)[0], run_literally(written.path, feed)[0]) > 25
    assert {each.domain for each in written.file.nodes} == {""}


NEAR_MISSES = {
    "addmm of activations": ("default", "constant float operand", operator("Gemm", [2, 8], [8, 8], B)),
    "addmm with a constant on the left": ("default", "on the right", operator("Gemm", W, [8, 8], B)),
    "linear with a constant on the left": ("a16-linear", "on the right", operator("MatMul", W, [8, 3])),
    "linear as an einsum": ("default", "Einsum", operator("Einsum", [2, 8], W, equation="ij,jk->ik")),
    "matmul by a matrix": ("a16-matmul", "not a linear layer's", operator("MatMul", [2, 8], W)),
    "bmm of integers": ("default", "float32", integers("MatMul", [2, 3, 8], [2, 8, 3])),
    "conv1d with variable weights": ("default", "constant weights", operator("Conv", [1, 4, 9], [8, 4, 3])),
    "conv2d with a variable bias": (
        "default",
        "bias",
        operator("Conv", [1, 4, 6, 6], normal(8, 4, 3, 3), [8]),
    ),
    "conv3d": ("default", "two spatial axes", operator("Conv", [1, 2, 4, 4, 4], normal(2, 2, 1, 1, 1))),
    "relu of integers": ("default", "float32", integers("Relu", [2, 8])),
    "leaky relu": ("default", "no rule has a pattern", operator("LeakyRelu", [2, 8])),
    "add of a number": ("wake-word", "must be tensors", operator("Add", [2, 8], np.float32(1))),
    "cat of integers": ("wake-word", "float32", integers("Concat", [2], [2], axis=0)),
    "layer norm over two axes": (
        "layer-norm",
        "last axis",
        operator("LayerNormalization", [2, 8, 8], W, axis=1),
    ),
    "log softmax": ("softmax", "no rule has a pattern", operator("LogSoftmax", [2, 8])),
    "layer norm for rms norm": (
        "rms-norm-nop",
        "no rule has a pattern",
        operator("LayerNormalization", [2, 8], B),
    ),
    "w8a32 linear with no bias": ("w8a32", "bias", operator("Gemm", [1, 8], W)),
    "w8a32 linear of 6": ("w8a32", "multiple of 4 inputs, found 6", operator("Gemm", [1, 6], W[:6], B)),
    "w8a32 linear of two rows": ("w8a32", "one row, found 2", operator("Gemm", [2, 8], W, B)),
    "w8a32 conv with no bias": ("w8a32", "bias", conv1d(bias=False)),
    "w8a32 conv of 5": ("w8a32", "kernel of 3, found 5", conv1d(kernel=5)),
    "w8a32 conv from 6": ("w8a32", "4 input channels, found 6", conv1d(inputs=6)),
    "w8a32 conv to 6": ("w8a32", "4 output channels, found 6", conv1d(outputs=6)),
    "w8a32 conv with a stride": ("w8a32", "strides of 1", conv1d(strides=[2])),
    "w8a32 conv with pads": ("w8a32", "pads of 0", conv1d(pads=[1, 1])),
    "w8a32 conv with auto_pad": ("w8a32", "no padding", conv1d(auto_pad="SAME_UPPER")),
    "w8a32 conv with a dilation": ("w8a32", "dilations of 1", conv1d(dilations=[2])),
    "w8a32 conv in groups": ("w8a32", "one group, found 2", conv1d(inputs=8, group=2)),
    "w8a32 conv2d": ("w8a32", "one spatial axis", conv2d()),
    "w8a32 gru from 6": ("w8a32", "4 inputs, found 6", gru(inputs=6)),
    "w8a32 gru of 6": ("w8a32", "4 state values, found 6", gru(state=6)),
    "w8a32 gru with no bias": ("w8a32", "bias", gru(bias=False)),
    "w8a32 gru that resets first": ("w8a32", "linear_before_reset", gru(linear_before_reset=0)),
    "w8a32 gru both ways": ("w8a32", "forward only", gru(directions=2, direction="bidirectional")),
}


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_a_near_miss_stays_float_with_its_condition(tmp_path, case):
    plan, condition, model = NEAR_MISSES[case]
    subject = nodes_of(tmp_path, model, f"cadence/{plan}")["subject"]
    assert subject.rule == ""
    assert condition in subject.reason
    if plan == "w8a32" and case != "w8a32 conv2d":
        (layer,) = Written(tmp_path, model, "cadence/w8a32", None).report.layers
        assert layer.weights == "f32"
        assert condition in layer.reason


@pytest.mark.parametrize(("make", "alone"), [(conv1d, "conv1d"), (conv2d, "conv2d")])
def test_a_match_has_no_outside_users_and_no_claimed_node(tmp_path, make, alone):
    nodes = nodes_of(tmp_path, make(then="Relu", also_output=True), "cadence/fused-conv-relu")
    assert (nodes["subject"].pattern, nodes["next"].pattern) == (alone, "relu")
    assert "another user" in nodes["subject"].reason

    plan = write_plan(tmp_path, '[[rule]]\nname = "next"\n[[rule]]\ninclude = "cadence/fused-conv-relu"')
    nodes = nodes_of(tmp_path, make(then="Relu"), plan)
    assert (nodes["subject"].pattern, nodes["next"].rule) == (alone, f"{plan}:1")
    assert "an earlier rule took" in nodes["subject"].reason


FEED = {"image": normal(1, 4, 6, 6), "sound": normal(1, 8, 10, seed=1)}


def every_pattern():
    """Each node is named after its result."""
    steps = [
        ("Conv", ["image", "k1", "b1"], "conv2d_first", {"pads": [1] * 4}),
        ("Relu", ["conv2d_first"], "relu2d", {}),
        ("Conv", ["relu2d", "k2"], "conv2d", {}),
        ("Reshape", ["conv2d", "shape"], "reshape", {}),
        ("Conv", ["sound", "k3", "b2"], "conv1d_first", {}),
        ("Relu", ["conv1d_first"], "relu1d", {}),
        ("Conv", ["relu1d", "k4"], "conv1d", {"pads": [1, 1]}),
        ("Concat", ["reshape", "conv1d"], "cat", {"axis": 2}),
        ("Transpose", ["cat"], "tokens", {"perm": [0, 2, 1]}),
        ("LayerNormalization", ["tokens", "gamma"], "layer_norm", {}),
        ("MatMul", ["layer_norm", "w1"], "linear", {}),
        ("Add", ["linear", "b3"], "linear_bias", {}),
        ("MatMul", ["linear_bias", "cat"], "bmm", {}),
        ("Softmax", ["bmm"], "softmax", {}),
        ("MatMul", ["softmax", "tokens"], "matmul", {}),
        ("Add", ["matmul", "tokens"], "add", {}),
        ("Relu", ["add"], "relu", {}),
        ("RMSNormalization", ["relu", "gamma"], "rms_norm", {}),
        ("Transpose", ["rms_norm"], "steps", {"perm": [1, 0, 2]}),
        ("GRU", ["steps", "w2", "w3", "b4"], "gru", {"hidden_size": 8, "linear_before_reset": 1}),
        ("Flatten", ["gru"], "state", {"axis": 0}),
        ("Gemm", ["state", "w4", "b5"], "addmm", {}),
    ]
    shapes = {"k1": (8, 4, 3, 3), "k2": (8, 8, 3, 3), "k3": (8, 8, 3), "k4": (8, 8, 3), "w4": (192, 32)}
    shapes |= {
        "w1": (8, 8),
        "w2": (1, 24, 8),
        "w3": (1, 24, 8),
        "b1": (8,),
        "b2": (8,),
        "b3": (8,),
        "b4": (1, 48),
        "b5": (32,),
    }
    weights = {name: normal(*shape, seed=i + 2) / 8 for i, (name, shape) in enumerate(shapes.items())}
    weights |= {"gamma": np.ones(8, np.float32), "shape": np.array([1, 8, 16])}
    nodes = [node(op, inputs, [name], name, **attributes) for op, inputs, name, attributes in steps]
    return make_model(nodes, FEED, ["addmm"], weights, opset=23)


CONVS = {"conv1d_first": "conv1d", "conv1d": "conv1d", "conv2d_first": "conv2d", "conv2d": "conv2d"}
LINEARS = dict.fromkeys(["linear", "linear_bias", "addmm"], "linear")
PRODUCTS = dict.fromkeys(["bmm", "matmul"], "matmul")
DEFAULT = CONVS | LINEARS | PRODUCTS | dict.fromkeys(["relu1d", "relu2d", "relu"], "relu")
WAKE_WORD = DEFAULT | {"add": "add", "cat": "concat"}
FUSED = {
    "conv1d_first": "conv1d_relu",
    "relu1d": "conv1d_relu",
    "conv2d_first": "conv2d_relu",
    "relu2d": "conv2d_relu",
}
CLAIMS = {
    "default": (DEFAULT, "Conv Gemm MatMul Relu"),
    "nop": ({}, ""),
    "rms-norm-nop": ({"rms_norm": "rms_norm"}, "RMSNormalization"),
    "layer-norm": (DEFAULT | {"layer_norm": "layer_norm"}, "Conv Gemm LayerNormalization MatMul Relu"),
    "wake-word": (WAKE_WORD, "Add Concat Conv Gemm MatMul Relu"),
    "fused-conv-relu": (WAKE_WORD | FUSED, "Add Concat Conv Gemm MatMul Relu"),
    "w8a32": ({"conv1d_first": "conv1d", "gru": "gru", "addmm": "linear"}, "Conv GRU Gemm MatMul"),
    "softmax": (DEFAULT | {"softmax": "softmax"}, "Conv Gemm MatMul Relu Softmax"),
    "a16-linear": (LINEARS, "Gemm MatMul"),
    "a16-conv": (CONVS, "Conv"),
    "a16-matmul": (PRODUCTS, "MatMul"),
}


@pytest.mark.parametrize("plan", CLAIMS)
def test_what_each_plan_claims(tmp_path, cli, plan):
    assert sorted(f"cadence/{name}" for name in CLAIMS) == PLANS
    claims, kept_whole = CLAIMS[plan]
    model = every_pattern()
    written = Written(tmp_path, model, f"cadence/{plan}", [FEED])
    summary = json.loads(
        cli("inspect", tmp_path / "model.onnx", "--plan", f"cadence/{plan}", "--json").stdout
    )
    assert {each["name"]: each["pattern"] for each in summary["nodes"] if each["rule"]} == claims
    assert all(each["rule"] or each["reason"] for each in summary["nodes"])
    assert summary["kept_whole"] == kept_whole.split()

    for source in model.graph.node:
        assert written.file.node(source.name).op_type == source.op_type
        assert source.output[0] in written.file.producers
        scaling = written.file.input_scaling(source.name) if source.name in claims else None
        if scaling is not None:
            assert scaling[1].dtype == ("int16" if "a16" in plan or source.name == "softmax" else "int8")
    (expected,) = run_ort(model, FEED)
    assert sqnr(expected, run_ours(written.path, FEED)[0]) > 20
    assert sqnr(expected, run_literally(written.path, FEED)[0]) > 20
    assert run_ort(written.path, FEED)[0].shape == expected.shape  # its products may saturate


@pytest.mark.parametrize(
    ("op", "operands", "attributes"),
    [
        ("MaxPool", [], {"kernel_shape": [2]}),
        ("Reshape", [[4, 8]], {}),
        ("Transpose", [], {}),
        ("Squeeze", [], {}),
        ("Unsqueeze", [[0]], {}),
        ("Slice", [[1], [3], [1]], {}),
        ("Flatten", [], {}),
        ("Gather", [[0, 0]], {}),
        ("Expand", [[2, 4, 8]], {}),
        ("Tile", [[2, 1, 1]], {}),
        ("MatMul", [W], {}),
    ],
)
def test_onnx_runtime_loads_whatever_reads_signed_codes(tmp_path, op, operands, attributes):
    feed, constants = {"x": normal(1, 4, 8)}, {f"c{i}": each for i, each in enumerate(operands)}
    nodes = [
        node("Relu", ["x"], ["r"]),
        node(op, ["r", *constants], ["m"], "subject", **attributes),
        node("Add", ["m", "b"], ["y"]) if op == "MatMul" else node("Sin", ["m"], ["y"]),
    ]
    model = make_model(nodes, feed, ["y"], constants | {"b": B})
    plan = write_plan(tmp_path, '[[rule]]\nname = "subject"\n[[rule]]\ninclude = "cadence/default"')
    written = Written(tmp_path, model, plan, [feed])
    assert sqnr(run_ours(written.path, feed)[0], run_ort(written.path, feed)[0]) > 35


def test_inspect_prints_rules_conditions_and_what_is_kept_whole(tmp_path, cli):
    write_plan(tmp_path, '[[rule]]\ninclude = "cadence/w8a32"', "inner.toml")
    plan = write_plan(
        tmp_path, '[[rule]]\ninclude = "inner.toml"\n[[rule]]\ninclude = "cadence/rms-norm-nop"'
    )
    printed = cli("inspect", save(every_pattern(), tmp_path / "model.onnx"), "--plan", plan).stdout
    assert re.search(r"gru +GRU +gru +cadence/w8a32:\d", printed)
    assert re.search(r"linear_bias +Add +none +linear: W8A32 needs an input of one row, found 24", printed)
    assert "Kept whole: Conv, GRU, Gemm, MatMul, RMSNormalization" in printed


def test_a_users_rules_go_before_and_after(tmp_path):
    toml = """
        [[rule]]
        name = ["add", "relu", "conv1d"]
        [[rule]]
        include = "cadence/a16-linear"
        [[rule]]
        include = "cadence/wake-word"
        [[rule]]
        pattern = "gru"
        weights = "int8"
    """
    written = Written(tmp_path, every_pattern(), write_plan(tmp_path, toml), [FEED])
    formats = {each.name: (each.weights, each.activations) for each in written.report.layers}
    assert (formats["addmm"], formats["bmm"], formats["gru"]) == (
        ("int8", "int16"),
        ("f32", "int8"),
        ("int8", "f32"),
    )
    assert [written.file.output_scaling(name) for name in ["add", "relu", "conv1d"]] == [None] * 3
    # Unequal settings on one tensor: it is dequantized, and quantized again.
    assert written.file.output_scaling("linear_bias")[1].dtype == np.int16
    assert written.file.input_scaling("bmm")[1].dtype == np.int8
    assert sqnr(run_ort(every_pattern(), FEED)[0], run_ours(written.path, FEED)[0]) > 20


def test_a_float_rule_keeps_what_only_cadences_patterns_take(tmp_path):
    plan = write_plan(tmp_path, '[[rule]]\nname = "subject"\n[[rule]]\ninclude = "cadence/wake-word"')
    assert nodes_of(tmp_path, operator("Add", [2, 8], B), plan)["subject"].rule == f"{plan}:1"


def test_the_configurations_and_the_derived_bias(tmp_path):
    model = every_pattern()
    source = {each.name: np.frombuffer(each.raw_data, np.float32) for each in model.graph.initializer}
    for plan, name, weights, bias, symmetric in [
        ("default", "conv1d_first", "k3", "b2", True),
        ("a16-conv", "conv1d_first", "k3", "b2", False),
        ("default", "addmm", "w4", "b5", False),
    ]:
        file = Written(tmp_path, model, f"cadence/{plan}", [FEED]).file
        w, (sx, _), (sw, zw) = source[weights], file.input_scaling(name), file.input_scaling(name, 1)
        assert sw == (np.abs(w).max() / np.float32(127.5) if symmetric else np.ptp(w) / np.float32(255))
        assert zw == (0 if symmetric else -128 - np.rint(w.min() / sw))
        assert np.array_equal(file.codes(file.node(name).input[1]).ravel(), encode(w, (sw, zw)))
        assert file.input_scaling(name, 2) == (sx * sw, 0)
        assert np.array_equal(
            file.codes(file.node(name).input[2]), encode(source[bias], (sx * sw, np.int32(0)))
        )


def test_w8a32_needs_no_data_and_its_gru_has_one_scale_for_both_biases(tmp_path):
    model, feed = gru(), {"x0": normal(5, 1, 8)}
    written = Written(tmp_path, model, "cadence/w8a32", None)
    for position, source in enumerate(model.graph.initializer, 1):
        values = np.frombuffer(source.raw_data, np.float32)
        scaling = written.file.input_scaling("subject", position)
        assert scaling == (np.abs(values).max() / np.float32(127.5), 0)
        source.raw_data = (encode(values, scaling) * scaling[0]).tobytes()
    assert written.file.input_scaling("subject") is None
    assert sqnr(run_ort(model, feed)[0], run_ours(written.path, feed)[0]) > 110


def test_a_concatenation_shares_one_observer_that_sees_its_tensors_in_order(tmp_path):
    """It is fed both members and then the result, so one tensor that is fed the same gets the same scale."""
    batches = [{"a": normal(200, seed=i), "b": normal(300, seed=i + 5) * (i + 2)} for i in range(3)]
    nodes = [
        node("Relu", ["a"], ["r"], "relu"),
        node("Neg", ["b"], ["n"]),
        node("Concat", ["n", "r"], ["y"], "cat", axis=0),
    ]
    file = Written(tmp_path, make_model(nodes, batches[0], ["y"]), "cadence/wake-word", batches).file
    shared = file.output_scaling("cat")
    assert file.output_scaling("relu") == file.input_scaling("cat") == shared != file.input_scaling("relu")
    members = [(np.maximum(each["a"], 0), -each["b"]) for each in batches]
    in_order = [{"x0": x} for r, n in members for x in [r, n, np.concatenate([n, r])]]
    alone = Written(tmp_path, operator("Relu", ["length"]), "cadence/default", in_order)
    assert alone.file.input_scaling("subject") == shared


@pytest.mark.parametrize("plan", ["default", "a16-linear"])
def test_a_static_plan_asks_for_data(tmp_path, cli, plan):
    path = save(every_pattern(), tmp_path / "model.onnx")
    assert (
        "--calib"
        in cli("quantize", path, "-o", tmp_path / "out.onnx", "--plan", f"cadence/{plan}", status=1).stderr
    )
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize(
    ("values", "expected"),
    [([0, 0], (2**-12, -128)), ([5.1, 5.1], (np.float32(5.1) / 255, -128)), ([-255], (1, 127)), ([], (1, 0))],
)
def test_constant_zero_and_empty_tensors_get_torchaos_scales(tmp_path, values, expected):
    feed = {"x0": np.array([values], np.float32)}
    written = Written(tmp_path, operator("Relu", [1, "length"]), "cadence/default", [feed])
    assert written.file.input_scaling("subject") == expected
    assert np.allclose(run_ours(written.path, feed)[0], np.maximum(feed["x0"], 0))


def test_a_bias_beyond_int32_is_reported_and_not_clipped(tmp_path):
    model, feed = operator("Gemm", [2, 8], W * 1e-4, B * 1e3), {"x0": normal(2, 8)}
    written = Written(tmp_path, model, "cadence/default", [feed])
    assert re.match(
        r'layer "subject" stays float: its bias of \S+ would overflow int32', written.report.warnings[0]
    )
    assert "overflow int32" in written.report.layers[0].reason
    assert sqnr(run_ort(model, feed)[0], run_ours(written.path, feed)[0]) > 100


@pytest.mark.parametrize("plan", ["default", "a16-linear"])
def test_a_bias_just_inside_int32_does_not_wrap_our_sums(tmp_path, plan):
    feed = {"x0": np.full((2, 512), 255 if plan == "default" else 65535, np.float32)}
    bias = np.full(8, 2**31 - 2**20, np.float32)
    model = operator("Gemm", [2, 512], np.full((512, 8), 255, np.float32), bias)
    written = Written(tmp_path, model, f"cadence/{plan}", [feed])
    assert "overflows its int32 sums" in written.report.warnings[0]
    assert sqnr(run_ort(model, feed)[0], run_ours(written.path, feed)[0]) > 60


@pytest.mark.parametrize(
    ("plan", "model", "message"),
    [
        (
            "a16-linear",
            operator("MatMul", [2, 2048], normal(2048, 4) / 8 + 1),
            "could overflow its int32 sums",
        ),
        (
            "a16-matmul",
            operator("MatMul", [8, 4096], [4096, 8]),
            "overflows its int32 sums on the calibration",
        ),
        ("a16-conv", conv1d(inputs=256), "loses bits of its float32 sums on the calibration"),
        ("default", conv1d(inputs=2048), "could lose bits of its float32 sums"),
        (
            "layer-norm",
            operator("LayerNormalization", [2, 8], B, epsilon=0.5),
            "epsilon is now 1e-05 and not 0.5",
        ),
        ("wake-word", operator("Add", [2, 2], np.array([0, -np.inf], np.float32)), "holds a mask"),
        ("default", conv1d(), None),
        ("a16-linear", operator("MatMul", [2, 8], W), None),
    ],
)
def test_layers_that_the_device_gets_wrong_are_named(tmp_path, plan, model, message):
    feed = {
        each.name: 10 * normal(*(axis.dim_value for axis in each.type.tensor_type.shape.dim))
        for each in model.graph.input
    }
    report = Written(tmp_path, model, f"cadence/{plan}", [feed]).report
    named = [each for each in report.warnings if each.startswith('layer "subject": ')]
    assert len(named) == bool(message)
    assert all(message in each for each in named), named


def test_layer_norm_takes_the_devices_epsilon(tmp_path):
    feed = {"x0": normal(2, 8)}
    written = Written(
        tmp_path, operator("LayerNormalization", [2, 8], B, epsilon=0.5), "cadence/layer-norm", [feed]
    )
    assert [each.f for each in written.file.node("subject").attribute if each.name == "epsilon"] == [
        np.float32(1e-5)
    ]


def test_a_fused_relu_that_the_device_would_lose_is_named(tmp_path):
    feed = {"x": normal(1, 4, 9)}
    nodes = [
        node("Conv", ["x", "w"], ["c"], "conv"),
        node("Relu", ["c"], ["r"]),
        node("Concat", ["r", "x"], ["y"], axis=1),
    ]
    written = Written(
        tmp_path, make_model(nodes, feed, ["y"], {"w": weight(4, 4, 1)}), "cadence/fused-conv-relu", [feed]
    )
    assert re.match(r'layer "conv": .* lose the ReLU', written.report.warnings[0])
    assert run_ours(written.path, feed)[0][:, :4].min() == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('pattern = "lstm"', 'no operator for the pattern "lstm"'),
        ('pattern = "linear"\nweights = "int8"', "weights and bias are symmetric int8"),
        (
            'pattern = "relu"\nactivations = "uint8"\noutputs = "uint8"\nobserver = "mse"',
            "both int8 or both int16",
        ),
        ('pattern = "relu"\nactivations = "int8"\nobserver = "mse"', "both int8 or both int16"),
        (
            'weights = "int8"\nactivations = "int8"\noutputs = "int8"\nobserver = "mse"',
            'weights are int8 with per = "tensor"',
        ),
    ],
)
def test_a_rule_that_cadence_cannot_honour_is_refused(tmp_path, settings, message):
    with pytest.raises(bitwright.Error, match=rf"plan\.toml:2: .*{message}"):
        nodes_of(tmp_path, conv1d(), write_plan(tmp_path, f'[[rule]]\narithmetic = "cadence"\n{settings}'))


def test_layers_in_a_subgraph_are_calibrated_if_they_run(tmp_path, cli):
    feed = {"x": normal(4, 8), "go": np.array(True)}
    result = {"y": (np.float32, [4, 8])}
    taken = [node("Gemm", ["r", "w", "b"], ["p"]), node("Concat", ["p", "r"], ["c"], axis=0)]
    taken += [node("Slice", ["c", "start", "end"], ["y"])]
    branches = {
        "then_branch": make_graph(taken, {}, result),
        "else_branch": make_graph([node("Relu", ["x"], ["y"])], {}, result),
    }
    nodes = [node("Relu", ["x"], ["r"]), node("If", ["go"], ["z"], **branches)]
    constants = {"w": W, "b": B, "start": [2], "end": [6]}
    model = make_model(nodes, feed, {"z": result["y"]}, constants)
    written = Written(tmp_path, model, "cadence/wake-word", [feed])
    assert 30 < sqnr(run_ort(model, feed)[0], run_ours(written.path, feed)[0]) < 60
    assert sqnr(run_literally(written.path, feed)[0], run_ours(written.path, feed)[0]) > 50
    assert run_ort(written.path, feed)[0].shape == (4, 8)
    assert any("never" in each and "scale of 1" in each for each in written.report.warnings)
    np.savez(tmp_path / "in.npz", **feed)
    cli("compare", tmp_path / "model.onnx", written.path, "--input", tmp_path / "in.npz")
