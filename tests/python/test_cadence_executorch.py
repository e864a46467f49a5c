"""The cadence/ plans beside ExecuTorch's own quantizers, on the same PyTorch models and batches.

Run by scripts/compare-executorch.sh. docs/cadence.md explains the differences that the last tests pin down.
"""

import warnings

import numpy as np
import pytest
from cadence_support import Written
from support import run_ours

pytestmark = pytest.mark.slow

QUANTIZERS = {
    "default": "Default",
    "nop": "Nop",
    "rms-norm-nop": "RmsNormNop",
    "layer-norm": "WithLayerNorm",
    "wake-word": "WakeWord",
    "fused-conv-relu": "FusedConvRelu",
    "w8a32": "W8A32Mixed",
    "softmax": "WithSoftmax",
    "a16-linear": "With16BitLinearActivations",
    "a16-conv": "With16BitConvActivations",
    "a16-matmul": "With16BitMatmulActivations",
}
KINDS = {
    "Conv": ["conv1d", "conv2d"],
    "Product": ["linear", "addmm", "matmul", "bmm", "Gemm", "MatMul"],
    "Relu": ["relu", "relu_"],
    "Concat": ["cat"],
    "LayerNormalization": ["layer_norm"],
    "Softmax": ["_softmax", "softmax"],
    "GRU": ["gru"],
    "Add": ["add"],
    "MaxPool": ["max_pool2d"],
}
KIND_OF = {op: kind for kind, ops in KINDS.items() for op in [kind, *ops]}
EXPORTED = {}  # by model; `make` gives the same weights every time


@pytest.fixture(scope="module")
def torch():
    pytest.importorskip("executorch.backends.cadence.aot.quantizer.quantizer", reason="see this file's top")
    return pytest.importorskip("torch")


def make(torch, name):
    """The module and its input's shape."""
    nn, F = torch.nn, torch.nn.functional

    def picture(m, x):
        x = F.relu(m.norm(m.a(x)))
        x = torch.sigmoid(x + m.b(x))
        x = torch.cat([m.c(x), F.relu(m.d(x), inplace=False)], 1)
        return m.out(x.mean((2, 3)))

    def tokens(m, x):
        h = m.norm(x)
        scores = torch.matmul(m.q(h), m.k(h).transpose(1, 2))
        return m.rms(F.relu(m.out(torch.matmul(torch._softmax(scores, -1, False), h))) + x)

    def sound(m, x):
        steps = m.relu(m.conv(x)).permute(2, 0, 1)
        return m.out(m.gru(steps, m.state)[0][-1])

    torch.manual_seed(0)
    forward, shape, parts = {
        "picture": (picture, (2, 3, 10, 10), lambda: {
            "a": nn.Conv2d(3, 8, 3), "norm": nn.BatchNorm2d(8), "b": nn.Conv2d(8, 8, 3, padding=1, groups=8),
            "c": nn.Conv2d(8, 4, 1, bias=False), "d": nn.Conv2d(8, 4, 1), "out": nn.Linear(8, 5)}),
        "tokens": (tokens, (2, 6, 16), lambda: {
            "norm": nn.LayerNorm(16), "q": nn.Linear(16, 16), "k": nn.Linear(16, 16, bias=False),
            "out": nn.Linear(16, 16), "rms": nn.RMSNorm(16)}),
        "sound": (sound, (1, 8, 3), lambda: {
            "conv": nn.Conv1d(8, 12, 3), "relu": nn.ReLU(inplace=True), "gru": nn.GRU(12, 8),
            "out": nn.Linear(8, 4)}),
        "pool": (lambda m, x: F.max_pool2d(x, 2), (1, 2, 8, 8), dict),
        "add relu": (lambda m, x: F.relu(x + x.sin()), (4, 16), dict),
        "long conv": (lambda m, x: m.conv(x), (1, 8, 9), lambda: {"conv": nn.Conv1d(8, 8, 3)}),
        "bmm": (lambda m, x: torch.bmm(x, x.sin()), (2, 4, 4), dict),
        "addmm": (lambda m, x: torch.addmm(m.a.bias, x, m.a.weight), (2, 4), lambda: {"a": nn.Linear(4, 4)}),
        "plain softmax": (lambda m, x: x.softmax(-1), (4, 16), dict),
    }[name]  # fmt: skip
    module = type("Model", (nn.Module,), {"forward": forward})()
    for key, part in parts().items():
        module.add_module(key, part)
    module.register_buffer("state", torch.zeros(1, 1, 8))
    module(torch.randn(shape))  # gives a batch norm some statistics
    return module.eval(), shape


def their_layers(torch, module, plan, batches):
    """The converted module, and for each operator its kind and its operands' and result's scalings."""
    from executorch.backends.cadence.aot.quantizer import quantizer
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    exported = torch.export.export(module, (batches[0],), strict=True).module()
    prepared = prepare_pt2e(exported, getattr(quantizer, f"Cadence{QUANTIZERS[plan]}Quantizer")())
    for batch in batches:
        prepared(batch)
    claimed = {each.name for each in prepared.graph.nodes if "quantization_annotation" in each.meta}
    converted = convert_pt2e(prepared)
    layers = []
    for each in converted.graph.nodes:
        if each.name not in claimed or each.op != "call_function":
            continue
        op = each.target.__name__.split(".")[0]
        operands = [each.args[1], each.args[2], each.args[0]] if op == "addmm" else each.all_input_nodes
        rounded = [one for one in operands if "dequantize_per" in str(one.target)]
        rounded += [one for one in each.users if ".quantize_per" in str(one.target)][: op != "gru"]
        scalings = [(one.args[1], one.args[2], str(one.args[5]).removeprefix("torch.")) for one in rounded]
        layers.append((KIND_OF[op], scalings))
    return converted, layers


def our_layers(written):
    """The same, from the file. A MatMul and its bias are one layer, and a GRU has two biases."""
    file, layers = written.file, []
    for each in file.nodes:
        is_marked = any(note.key == "bitwright.arithmetic" for note in each.metadata_props)
        has_codes = any(
            file.scaling(value) and file.producers[value].input[0] in file.arrays for value in each.input
        )
        source = file.producers.get(each.input[0]) if each.op_type == "Relu" else None
        is_fused_relu = source is not None and source.op_type == "Conv" and file.output_scaling(each.name)
        if each.op_type not in KIND_OF or not (is_marked or has_codes or is_fused_relu):
            continue
        found = [file.scaling(value) for value in each.input]
        found += [found[3]] if each.op_type == "GRU" else [file.output_scaling(each.name)]
        scalings = [(float(scale), int(zero), zero.dtype.name) for scale, zero in filter(None, found)]
        if each.op_type == "Add" and not is_marked:
            layers[-1][1].extend(scalings)
        else:
            layers.append((KIND_OF[each.op_type], scalings))
    return layers


def compare(torch, folder, name, plan):
    module, shape = make(torch, name)
    batches = [torch.randn(shape) * (1 + i / 4) for i in range(4)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if name not in EXPORTED:
            path = EXPORTED[name] = folder / "model.onnx"
            torch.onnx.export(module, (batches[0],), path, input_names=["x"], opset_version=23, verbose=False)
        converted, theirs = their_layers(torch, module, plan, batches)
    written = Written(folder, EXPORTED[name], f"cadence/{plan}", [{"x": batch.numpy()} for batch in batches])
    results = converted(batches[1]).detach().numpy(), run_ours(written.path, {"x": batches[1].numpy()})[0]
    return theirs, our_layers(written), results


@pytest.mark.parametrize("plan", QUANTIZERS)
@pytest.mark.parametrize("name", ["picture", "tokens", "sound"])
def test_the_same_layers_get_the_same_scales_and_zero_points(torch, tmp_path, name, plan):
    theirs, ours, (expected, found) = compare(torch, tmp_path, name, plan)
    assert [kind for kind, _ in ours] == [kind for kind, _ in theirs]
    if (name, plan) == ("sound", "w8a32"):
        assert [(kind, len(scalings)) for kind, scalings in theirs] == [
            ("Conv", 2),
            ("GRU", 4),
            ("Product", 2),
        ]
    for (kind, mine), (_, other) in zip(ours, theirs, strict=True):
        assert [each[1:] for each in mine] == [each[1:] for each in other], kind
        # The two float models sum in different orders, so their extremes differ in the last bits.
        assert [each[0] for each in mine] == pytest.approx([each[0] for each in other], rel=2e-6), kind
    assert np.abs(found - expected).max() <= 0.02 * np.abs(expected).max()


@pytest.mark.parametrize(("name", "plan"), [("bmm", "default"), ("addmm", "default")])
def test_bmm_and_addmm_agree(torch, tmp_path, name, plan):
    (theirs,), (ours,), _ = compare(torch, tmp_path, name, plan)
    assert [each[1:] for each in ours[1]] == [each[1:] for each in theirs[1]]
    assert [each[0] for each in ours[1]] == pytest.approx([each[0] for each in theirs[1]], rel=2e-6)


@pytest.mark.parametrize(
    ("name", "plan", "their_claims", "our_claims"),
    [
        # Each claim is an operator and how many of its tensors are rounded.
        ("pool", "default", [("MaxPool", 2)], []),
        ("add relu", "fused-conv-relu", [("Add", 2), ("Relu", 1)], [("Add", 3), ("Relu", 2)]),
        ("long conv", "w8a32", [], [("Conv", 2)]),
        ("bmm", "a16-matmul", [], [("Product", 3)]),
        ("addmm", "a16-linear", [], [("Product", 4)]),
        ("plain softmax", "softmax", [], [("Softmax", 2)]),
    ],
)
def test_the_documented_differences(torch, tmp_path, name, plan, their_claims, our_claims):
    theirs, ours, _ = compare(torch, tmp_path, name, plan)
    assert [(kind, len(scalings)) for kind, scalings in theirs] == their_claims
    assert [(kind, len(scalings)) for kind, scalings in ours] == our_claims
