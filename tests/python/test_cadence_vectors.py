"""Torchao's observers and Cadence's integer operators, against results of the upstream code."""

import numpy as np
import pytest
from cadence_support import VECTORS, File, Written, centred, decode, encode, to_codes
from onnx import helper
from onnx.helper import make_node as node
from quantized import weight, write_plan
from support import make_model, normal, run_ort, run_ours, save

OBSERVERS = dict(np.load(VECTORS / "observers.npz"))
OPS = dict(np.load(VECTORS / "integer_ops.npz"))
MULTIPLIERS = dict(np.load(VECTORS / "requant_multiplier.npz"))
CASES = OBSERVERS["cases"].tolist()
COLUMN = {"x": (np.float32, ["batch", 1])}


def batches_of(case):
    batches = OBSERVERS[f"{case}_batches"]
    repeats = OBSERVERS["large_repeats"] if case == "large" else np.ones(batches.shape, int)
    return [{"x": np.repeat(batch, counts)[:, None]} for batch, counts in zip(batches, repeats, strict=True)]


def expected_scaling(kind, case):
    return tuple(OBSERVERS[f"{kind}_{part}"][CASES.index(case)] for part in ["scale", "zero_point"])


def relu_plan(folder, activations, outputs):
    rule = f'pattern = "relu"\nactivations = {activations}\noutputs = {outputs}\nobserver = "minmax"'
    return write_plan(folder, f'[[rule]]\n{rule}\narithmetic = "cadence"')


def torchao(name, symmetric, least):
    options = f'scale_rule = "torchao", symmetric = {symmetric}, min_scale = {float(least)!r}'
    return f'{{format = "{name}", {options}}}'


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("plan", "codes"), [("default", "int8"), ("a16-linear", "int16")])
def test_the_histogram_observer(tmp_path, cli, case, plan, codes):
    model = make_model([node("MatMul", ["x", "w"], ["y"], "subject")], COLUMN, ["y"], {"w": normal(1, 1)})
    written = Written(tmp_path, model, f"cadence/{plan}", batches_of(case))
    assert written.file.input_scaling("subject") == expected_scaling(f"{codes}_histogram", case)
    assert written.file.input_scaling("subject")[1].dtype == codes

    (tmp_path / "calib").mkdir()
    for i, batch in reversed(list(enumerate(batches_of(case)))):
        np.savez(tmp_path / "calib" / f"{i}.npz", **batch)
    words = ["--plan", f"cadence/{plan}", "--calib", tmp_path / "calib"]
    cli("quantize", tmp_path / "model.onnx", "-o", tmp_path / "cli.onnx", *words)
    assert (tmp_path / "cli.onnx").read_bytes() == written.path.read_bytes()


@pytest.mark.parametrize("case", CASES)
def test_the_minmax_observer_on_activations(tmp_path, case):
    model = make_model([node("Relu", ["x"], ["y"], "subject")], {"x": (np.float32, [1, "length"])}, ["y"])
    rows = [{"x": batch[None]} for batch in OBSERVERS[f"{case}_batches"]]
    for codes in ["int8", "int16"]:
        for rule, symmetric in [("affine", "false"), ("symmetric", "true")]:
            format = torchao(codes, symmetric, 2**-23)
            written = Written(tmp_path, model, relu_plan(tmp_path, format, format), rows)
            assert written.file.input_scaling("subject") == expected_scaling(f"{codes}_minmax_{rule}", case)


@pytest.mark.parametrize("case", CASES)
def test_the_minmax_observer_on_weights(tmp_path, cli, case):
    values = OBSERVERS[f"{case}_batches"]
    feed = {"x": normal(1, values.shape[1], 1)}
    nodes = [
        node("Conv", ["x", "kernel"], ["y"], "symmetric"),
        node("Flatten", ["x"], ["row"]),
        node("Gemm", ["row", "matrix"], ["z"], "affine", transB=1),
    ]
    model = make_model(nodes, feed, ["y", "z"], {"kernel": values[..., None], "matrix": values})
    np.savez(tmp_path / "calib.npz", **feed)
    words = ["--plan", "cadence/default", "--calib", tmp_path / "calib.npz"]
    cli("quantize", save(model, tmp_path / "model.onnx"), "-o", tmp_path / "small.onnx", *words)
    file = File(tmp_path / "small.onnx")
    for rule in ["affine", "symmetric"]:
        scaling = file.input_scaling(rule, 1)
        assert scaling == expected_scaling(f"int8_minmax_{rule}", case)
        assert np.array_equal(
            file.codes(file.node(rule).input[1]).reshape(values.shape), encode(values, scaling)
        )


def test_multipliers_and_shifts(tmp_path, cli):
    """A tensor of zeros gets the least scale, so the plan can choose each ReLU's ratio."""
    reals = MULTIPLIERS["real"]
    feed = {f"x{i}": np.zeros((1, 1), np.float32) for i in range(len(reals))}
    nodes = [node("Relu", [name], [f"{name}_y"], f"{name}_relu") for name in feed]
    rules = [
        f'[[rule]]\npattern = "relu"\nname = "x{i}_relu"\nobserver = "minmax"\narithmetic = "cadence"\n'
        f"activations = {torchao('int8', 'false', real)}\noutputs = {torchao('int8', 'false', 1)}\n"
        for i, real in enumerate(reals)
    ]
    plan = write_plan(tmp_path, "".join(rules))
    written = Written(tmp_path, make_model(nodes, feed, [each.output[0] for each in nodes]), plan, [feed])
    notes = [{each.key: each.value for each in written.file.node(relu.name).metadata_props} for relu in nodes]
    assert [int(each["bitwright.multiplier"]) for each in notes] == MULTIPLIERS["multiplier"].tolist()
    assert [int(each["bitwright.shift"]) for each in notes] == MULTIPLIERS["shift"].tolist()
    np.savez(tmp_path / "calib.npz", **feed)
    words = ["--plan", plan, "--calib", tmp_path / "calib.npz"]
    cli("quantize", tmp_path / "model.onnx", "-o", tmp_path / "cli.onnx", *words)
    assert (tmp_path / "cli.onnx").read_bytes() == written.path.read_bytes()


class Graph:
    """One operator between DequantizeLinear and QuantizeLinear, as a user would write it."""

    def __init__(self, marked):
        self.marked, self.nodes, self.constants, self.feed = marked, [], {}, {}

    def scaling(self, name, scale, zero_point, dtype):
        self.constants |= {f"{name}_s": np.float32(scale), f"{name}_z": np.array(zero_point, dtype)}
        return [f"{name}_s", f"{name}_z"]

    def operand(self, name, codes, scale, zero_point, constant=False):
        (self.constants if constant else self.feed)[name] = codes
        inputs = [name, *self.scaling(name, scale, zero_point, codes.dtype)]
        self.nodes.append(node("DequantizeLinear", inputs, [f"{name}_real"]))
        return f"{name}_real"

    def add(self, op, inputs, **attributes):
        self.nodes.append(node(op, inputs, [f"v{len(self.nodes)}"], **attributes))
        if self.marked:
            helper.set_metadata_props(self.nodes[-1], {"bitwright.arithmetic": "cadence"})
        return self.nodes[-1].output[0]

    def model(self, result, scale, zero_point, dtype):
        output = self.add("QuantizeLinear", [result, *self.scaling("y", scale, zero_point, dtype)])
        return make_model(self.nodes, self.feed, [output], self.constants)


def ratio(multiplier, shift):
    return np.float32(multiplier * 2.0 ** (shift - 31))


def linear(graph, name, form="Gemm"):
    zx, zw, multiplier, shift, zo = OPS[f"{name}_params"]
    sx, sw, so = 0.5, ratio(multiplier, shift) / 4, 0.125
    x = graph.operand("x", OPS[f"{name}_x"], sx, zx)
    w = graph.operand("w", OPS[f"{name}_w"] if form == "Gemm" else OPS[f"{name}_w"].T, sw, zw, True)
    bias = graph.operand("b", OPS[f"{name}_bias"], sx * sw, 0, True)
    if form == "Gemm":
        return graph.add("Gemm", [x, w, bias], transB=1), so, zo
    return graph.add("Add", [bias, graph.add("MatMul", [x, w])]), so, zo


def matmul(graph, constant=False):
    zx, zy, multiplier, shift, zo = OPS["matmul_params"]
    x = graph.operand("x", OPS["matmul_x"], ratio(multiplier, shift), zx)
    return graph.add("MatMul", [x, graph.operand("w", OPS["matmul_y"], 2, zy, constant)]), 2, zo


def conv(graph):
    zx, zw, zo, stride, padding, dilation, groups = OPS["conv_params"].tolist()
    product, so = OPS["conv_scales"]
    inputs = [
        graph.operand("x", OPS["conv_x"], 0.25, zx),
        graph.operand("w", OPS["conv_w"], product * 4, zw, True),
        graph.operand("b", OPS["conv_bias"], product, 0, True),
    ]
    window = {"strides": [stride] * 2, "pads": [padding] * 4, "dilations": [dilation] * 2}
    return graph.add("Conv", inputs, group=groups, **window), so, zo


def relu(graph):
    zx, zo, multiplier, shift = OPS["relu_params"]
    return graph.add("Relu", [graph.operand("x", OPS["relu_x"], ratio(multiplier, shift) / 8, zx)]), 0.125, zo


def add(graph):
    (zx, zy, zo), (sx, sy, so) = OPS["add_params"], OPS["add_scales"]
    inputs = [graph.operand("x", OPS["add_x"], sx, zx), graph.operand("w", OPS["add_y"], sy, zy)]
    return graph.add("Add", inputs), so, zo


def layer_norm(graph):
    (zx, zo), (sx, so) = OPS["layernorm_params"], OPS["layernorm_scales"]
    graph.constants |= {"gamma": OPS["layernorm_gamma"], "beta": OPS["layernorm_beta"]}
    x = graph.operand("x", OPS["layernorm_x"], sx, zx)
    return graph.add("LayerNormalization", [x, "gamma", "beta"]), so, zo


def softmax(graph):
    (zx, zo), (sx, so) = OPS["softmax16_params"], OPS["softmax16_scales"]
    return graph.add("Softmax", [graph.operand("x", OPS["softmax16_x"], sx, zx)]), so, zo


OPERATORS = {
    f"{name} as {form}": lambda graph, name=name, form=form: linear(graph, name, form)
    for name in ["linear8", "linear16", "linear_ties"]
    for form in ["Gemm", "MatMul"]
} | {
    "matmul": matmul,
    "matmul by a constant": lambda graph: matmul(graph, True),
    "conv": conv,
    "relu": relu,
    "add": add,
    "layernorm": layer_norm,
    "softmax16": softmax,
}


@pytest.mark.parametrize("marked", [True, False])
@pytest.mark.parametrize("case", OPERATORS)
def test_the_integer_operators(tmp_path, cli, case, marked):
    name = case.split()[0]
    expected, graph = OPS[f"{name}_out"], Graph(marked)
    model = graph.model(*OPERATORS[case](graph), expected.dtype)
    results = run_ours(model, graph.feed)
    np.savez(tmp_path / "in.npz", **graph.feed)
    for isa in ["avx2", "portable"] if marked else []:
        words = ["--input", tmp_path / "in.npz", "-o", tmp_path / "out.npz"]
        cli("run", save(model, tmp_path / "model.onnx"), *words, env={"BITWRIGHT_ISA": isa})
        results += np.load(tmp_path / "out.npz").values()
    for result in results:
        assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
        assert np.abs(result.astype(int) - expected).max() <= (name in ["layernorm", "softmax16"])


@pytest.mark.parametrize("marked", [True, False])
@pytest.mark.parametrize("op", ["Gemm", "MatMul", "Relu", "Conv", "Add"])
def test_near_ties_round_as_on_the_device(op, marked):
    """With these scales many results are a hair from a tie, so another order of operations shows."""
    sx, sw, so = np.float32(0.3), np.float32(0.7), np.float32({"Relu": 0.2, "Add": 0.12}.get(op, 0.42))
    x, one, zero = np.arange(-128, 128, dtype=np.int8)[:, None], np.ones((1, 1), np.int8), np.int8(-3)
    graph, real = Graph(marked), x.astype(np.float32)
    if op == "Relu":
        result = graph.add(op, [graph.operand("x", x, sx, 0)])
        expected = to_codes(np.maximum(x, 0), float(sx) / float(so), zero)
        plain = np.maximum(real * sx, 0)
    elif op == "Add":
        result = graph.add(op, [graph.operand("x", x, sx, 0), graph.operand("w", 0 * x, sw, 0)])
        plain = real * sx
        expected = encode(plain, (so, zero))
    elif op == "Conv":
        result = graph.add(
            op, [graph.operand("x", x[None].mT, sx, 0), graph.operand("w", one[None], sw, 0, True)]
        )
        expected = encode(real * (sx * sw), (so, zero))
        plain = real * sx * sw
    else:
        result = graph.add(op, [graph.operand("x", x, sx, 0), graph.operand("w", one, sw, 0, op == "Gemm")])
        expected = to_codes(x, float(sx) * float(sw) / float(so), zero)
        plain = real * sx * sw
    assert not np.array_equal(to_codes(plain / so, 1, zero), expected)
    assert np.array_equal(
        run_ours(graph.model(result, so, zero, np.int8), graph.feed)[0].ravel(), expected.ravel()
    )


@pytest.mark.parametrize(("dtype", "length"), [(np.int8, 258), (np.int8, 3000), (np.int16, 3000)])
def test_long_products_of_activations_are_exact(dtype, length):
    """The sums pass 2^24 on their way, and cancel to something small."""
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    half = rng.integers(limits.max - 20, limits.max, (2, 3, length // 2))
    x = np.concatenate([half, half[..., ::-1] + (np.arange(length // 2) == 0)], -1).astype(dtype)
    column = rng.integers(limits.max - 20, limits.max, (length // 2, 5))
    y = np.concatenate([column, -column[::-1]]).astype(dtype)
    graph = Graph(True)
    result = graph.add("MatMul", [graph.operand("x", x, 0.1, limits.min), graph.operand("w", y, 1, 0)])
    found = run_ours(graph.model(result, 0.1, 0, dtype), graph.feed)[0]
    assert np.array_equal(found, (x.astype(np.int64) - limits.min) @ y.astype(np.int64))


def convolve(x, w, groups):
    """3x3 with a padding of 1, on integers."""
    patches = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3)
    )
    pairs = zip(np.split(patches, groups, 1), np.split(w, groups), strict=True)
    return np.concatenate([np.einsum("nchwij,ocij->nohw", part, kernel) for part, kernel in pairs], 1)


class Device:
    """Runs a written file's layers on codes, as Cadence's kernels are specified to."""

    def __init__(self, file):
        self.file = file

    def operand(self, name, values, position=0):
        scaling = self.file.input_scaling(name, position)
        return centred(encode(values, scaling), scaling), scaling[0]

    def stored(self, name, position):
        value = self.file.node(name).input[position]
        return centred(self.file.codes(value), self.file.scaling(value)), self.file.scaling(value)[0]

    def by_ratio(self, name, integers, *scales):
        output = self.file.output_scaling(name)
        return decode(
            to_codes(integers, np.prod(scales, dtype=np.float64) / float(output[0]), output[1]), output
        )

    def rounded(self, name, values):
        return decode(encode(values, self.file.output_scaling(name)), self.file.output_scaling(name))

    def conv(self, name, values, groups=1):
        (x, sx), (w, sw), (bias, _) = self.operand(name, values), self.stored(name, 1), self.stored(name, 2)
        return (convolve(x, w, groups) + bias[:, None, None]).astype(np.float32) * (sx * sw)

    def relu(self, name, values):
        x, sx = self.operand(name, values)
        return self.by_ratio(name, np.maximum(x, 0), sx)

    def linear(self, name, values):
        (x, sx), (w, sw), (bias, _) = self.operand(name, values), self.stored(name, 1), self.stored(name, 2)
        return self.by_ratio(name, x @ w.T + bias, sx, sw)


@pytest.mark.parametrize("plan", ["default", "wake-word", "fused-conv-relu"])
def test_a_residual_network_gives_the_devices_bits(tmp_path, plan):
    feed = {"x": normal(4, 32, 16, 16)}
    nodes = [
        node("Conv", ["x", "w1", "b1"], ["c1"], "conv1", pads=[1] * 4),
        node("Relu", ["c1"], ["r1"], "relu1"),
        node("MaxPool", ["r1"], ["p"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", ["p", "w2", "b2"], ["c2"], "conv2", pads=[1] * 4, group=32),
        node("Add", ["c2", "p"], ["s"], "add"),
        node("Relu", ["s"], ["r2"], "relu2"),
        node("Flatten", ["r2"], ["f"]),
        node("Gemm", ["f", "w3", "b3"], ["y"], "linear", transB=1),
    ]
    weights = {"w1": weight(32, 32, 3, 3), "w2": weight(32, 1, 3, 3), "w3": weight(200, 2048)}
    weights |= {"b1": normal(32), "b2": normal(32, seed=2), "b3": normal(200)}
    written = Written(tmp_path, make_model(nodes, feed, ["r2", "y"], weights), f"cadence/{plan}", [feed])
    device = Device(written.file)
    if plan == "fused-conv-relu":
        r1 = device.rounded("relu1", device.conv("conv1", feed["x"]))
    else:
        r1 = device.relu("relu1", device.rounded("conv1", device.conv("conv1", feed["x"])))
    p = r1.reshape(4, 32, 8, 2, 8, 2).max((3, 5))
    c2 = device.rounded("conv2", device.conv("conv2", p, groups=32))
    scaling = written.file.input_scaling("add", 1)
    r2 = device.relu(
        "relu2",
        c2 + p if plan == "default" else device.rounded("add", c2 + decode(encode(p, scaling), scaling)),
    )
    for threads in [1, 3]:
        found = run_ours(written.path, feed, threads=threads)
        assert np.array_equal(found[0], r2)
        assert np.array_equal(found[1], device.linear("linear", r2.reshape(4, -1)))


@pytest.mark.parametrize("groups", [1, 2, 16])
def test_sixteen_bit_convolutions_are_exact(tmp_path, groups):
    feed = {"x": normal(2, 16, 9, 9) * 10 + 5}
    weights = {"w": weight(16, 16 // groups, 3, 3) + 0.1, "b": normal(16)}
    nodes = [node("Conv", ["x", "w", "b"], ["y"], "conv", pads=[1] * 4, group=groups)]
    written = Written(tmp_path, make_model(nodes, feed, ["y"], weights), "cadence/a16-conv", [feed])
    device = Device(written.file)
    assert np.array_equal(
        run_ours(written.path, feed)[0], device.rounded("conv", device.conv("conv", feed["x"], groups))
    )


def test_sixteen_bit_linear_layers_are_exact_beyond_int32(tmp_path):
    feed = {"x": np.abs(normal(8, 4096)) * 10}
    weights = {"w": np.abs(weight(24, 4096)) - np.float32(0.002), "b": normal(24)}
    nodes = [node("Gemm", ["x", "w", "b"], ["y"], "linear", transB=1)]
    written = Written(tmp_path, make_model(nodes, feed, ["y"], weights), "cadence/a16-linear", [feed])
    (warning,) = written.report.warnings
    assert warning.startswith('layer "linear": ')
    assert "overflows its int32 sums on the calibration samples" in warning
    assert np.array_equal(run_ours(written.path, feed)[0], Device(written.file).linear("linear", feed["x"]))


@pytest.mark.parametrize("shape", [(64,), (50, 64), (5, 40, 64)])
def test_a_matmul_and_its_bias_are_one_integer_layer(tmp_path, shape):
    feed, weights = {"x": normal(*shape)}, {"w": weight(64, 300), "b": normal(300)}
    nodes = [node("MatMul", ["x", "w"], ["p"], "product"), node("Add", ["p", "b"], ["y"], "bias")]
    written = Written(tmp_path, make_model(nodes, feed, ["y"], weights), "cadence/default", [feed])
    arrays, device = written.file.arrays, Device(written.file)
    scaling = arrays["x_scale"], arrays["x_zero_point"]
    (w, sw), (bias, _) = device.stored("product", 1), device.stored("bias", 1)
    sums = centred(encode(feed["x"], scaling), scaling) @ w + bias.ravel()
    assert np.array_equal(run_ours(written.path, feed)[0], device.by_ratio("bias", sums, scaling[0], sw))
    assert run_ort(written.path, feed)[0].shape == sums.shape
