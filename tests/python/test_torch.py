"""bitwright.torch, against an emulation of the recipes in NumPy and ml_dtypes."""

import copy
import gc
import io
import pickle
import weakref
from xml.etree import ElementTree

import ml_dtypes
import numpy as np
import pytest
from quantizer_support import Signs, signs

import bitwright as bw

torch = pytest.importorskip("torch")

import train_language_model  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from bitwright.torch import Linear, Recipe, convert  # noqa: E402

pytestmark = pytest.mark.slow
RECIPES = ["fp8-current", "fp8-delayed", "fp8-blockwise", "mxfp8", "nvfp4"]
E4M3, E5M2, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float4_e2m1fn
F32 = np.float32


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def largest(element):
    return F32(ml_dtypes.finfo(element).max)


def rounded(values, element):
    return np.clip(values, -largest(element), largest(element)).astype(element).astype(F32)


def block_maxima(matrix, height, width):
    """Each value's block's greatest magnitude."""
    rows, columns = matrix.shape
    padded = np.pad(np.abs(matrix), [(0, -rows % height), (0, -columns % width)])
    maxima = padded.reshape(len(padded) // height, height, -1, width).max((1, 3))
    return maxima.repeat(height, 0).repeat(width, 1)[:rows, :columns]


def scaled(matrix, element, multiplier):
    return rounded(matrix * multiplier, element).astype(np.float64) / multiplier


def rotated(matrix, nominal):
    flips = [1 if sign == "+" else -1 for sign in "+++-+------+-+--"]
    rotation = np.array([[flips[i] * (-1) ** (i & j).bit_count() / 4 for j in range(16)] for i in range(16)])
    padded = np.pad(matrix, [(0, 0), (0, -matrix.shape[1] % 16)])
    return (padded.reshape(-1, 16) @ rotation).reshape(padded.shape).astype(nominal).astype(F32)


def nvfp4(matrix, height):
    amax = np.abs(matrix).max()
    outer = F32(2688) / amax
    scales = rounded(block_maxima(matrix, height, 16) * (outer * F32(1 / 6)), E4M3)
    return rounded(matrix * (1 / (scales * (1 / outer))), E2M1) * scales.astype(np.float64) * amax / 2688


class Emulation:
    """One linear layer's recipe, with nearest rounding throughout."""

    def __init__(self, recipe, nominal=F32):
        self.recipe, self.nominal = recipe, nominal
        self.maxima = {"input": [], "weight": [], "gradient": []}

    def copy(self, role, matrix, columnwise):
        matrix = matrix.T if columnwise else matrix
        element = E5M2 if role == "gradient" else E4M3
        if self.recipe == "fp8-current":
            return scaled(matrix, element, largest(element) / np.abs(matrix).max())
        if self.recipe == "fp8-delayed":
            return scaled(
                matrix, element, largest(element) / max(self.maxima[role], default=largest(element))
            )
        if self.recipe == "fp8-blockwise":
            maxima = block_maxima(matrix, 128 if role == "weight" else 1, 128)
            return scaled(matrix, E4M3, np.ldexp(F32(0.5), np.frexp(F32(448) / maxima)[1]))
        if self.recipe == "mxfp8":
            exponents = np.ceil(np.log2((block_maxima(matrix, 1, 32) * F32(1 / 448)).astype(np.float64)))
            return scaled(matrix, E4M3, np.exp2(-exponents).astype(F32))
        if role == "weight":
            return nvfp4(matrix, 16)
        return nvfp4(rotated(matrix, self.nominal) if columnwise else matrix, 1)

    def step(self, x, w, bias, dy):
        x, w, dy = (tensor.detach().float().flatten(0, -2).numpy() for tensor in (x, w, dy))
        y = self.copy("input", x, False) @ self.copy("weight", w, False).T + bias.detach().float().numpy()
        dx = self.copy("gradient", dy, False) @ self.copy("weight", w, True).T
        dw = self.copy("gradient", dy, True) @ self.copy("input", x, True).T
        for maxima, matrix in zip(self.maxima.values(), (x, w, dy), strict=True):
            maxima.append(np.abs(matrix).max())
        return y, dx, dw, dy.sum(0, np.float64)


def nearest(name):
    return Recipe(name, gradient=bw.Quantizer("nvfp4", hadamard=True)) if name == "nvfp4" else Recipe(name)


def on_grid(*shape):
    """Values whose rotation is exact, whatever the order of its sums."""
    return (torch.randn(shape) * 4096).round() / 4096


def assert_near(found, expected, share=1e-6):
    found = found.detach().double().numpy().reshape(expected.shape)
    np.testing.assert_allclose(found, expected, rtol=0, atol=share * np.abs(expected).max())


def state_of(module):
    return {key: value.tolist() for key, value in module.state_dict().items()}


def step(layer, x, dy=None):
    """The output and all the gradients."""
    layer.zero_grad()
    x = x.detach().requires_grad_()
    y = layer(x)
    y.backward(y.detach().sin() if dy is None else dy)
    return y, x.grad, *(parameter.grad for parameter in layer.parameters())


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", RECIPES)
def test_recipes_equal_the_emulation(name):
    layer, emulation = Linear(150, 140, recipe=nearest(name)), Emulation(name)
    for size in (1, 4, 0.5):
        x, dy = on_grid(3, 45, 150) * size, on_grid(3, 45, 140) * size / 64
        expected = emulation.step(x, layer.weight, layer.bias, dy)
        for found, wanted in zip(step(layer, x, dy), expected, strict=True):
            assert_near(found, wanted)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16(name, autocast):
    layer = Linear(48, 40, recipe=nearest(name))
    x, dy = on_grid(32, 48), on_grid(32, 40).bfloat16()
    if not autocast:
        layer, x = layer.bfloat16(), x.bfloat16()
    narrow = [tensor.bfloat16() for tensor in (x, layer.weight, layer.bias)]
    expected = Emulation(name, ml_dtypes.bfloat16).step(*narrow, dy)
    with torch.autocast("cpu", enabled=autocast):
        results = step(layer, x, dy)
    assert [result.dtype for result in results] == [torch.bfloat16, *[x.dtype] * 3]
    for found, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(found.detach().float().numpy(), wanted, rtol=2**-8, atol=1e-5)


def test_nvfp4_gradients_are_stochastic_and_unbiased():
    layer, x, dy = Linear(32, 32, recipe="nvfp4"), torch.randn(32, 32), torch.randn(32, 32)
    samples = torch.stack([step(layer, x, dy)[1] for _ in range(400)])
    expected = dy.double() @ torch.from_numpy(nvfp4(layer.weight.detach().numpy(), 16))
    # A block whose scale was rounded down clips its peak, which leaves a small bias.
    assert (samples.mean(0) - expected).norm() < 0.15 * (samples[0] - expected).norm()


def test_layers_draw_different_numbers_and_leave_pytorchs_alone():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    before = torch.get_rng_state()
    state = convert(model, "nvfp4").state_dict()
    assert abs(state["0.gradient_draws"] - state["1.gradient_draws"]) >= 2**30
    assert_same(torch.get_rng_state(), before)


@pytest.mark.parametrize(("trains_input", "trains_weight"), [(True, True), (True, False), (False, True)])
def test_backward_keeps_only_the_columnwise_copies_that_it_needs(trains_input, trains_weight):
    layer = Linear(64, 96, recipe="mxfp8")
    layer.weight.requires_grad_(trains_weight)
    x = torch.randn(128, 64, requires_grad=trains_input) * 2
    sizes, alive = [], weakref.ref(x)

    def pack(tensor):
        sizes.append(tensor.nbytes)
        return tensor.clone()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        y = layer(x)
    del x
    assert alive() is None
    assert sizes == [128 * 64, 128 * 2] * trains_weight + [96 * 64, 96 * 2] * trains_input
    y.sum().backward()
    tensors = [found for found in gc.get_objects() if type(found) is bw.QuantizedTensor]
    held = [tensor for tensor in tensors if tensor.quantizer in vars(layer.recipe).values()]
    assert held
    assert all(tensor.data is None and tensor.data_t is None for tensor in held)


@pytest.mark.parametrize("name", RECIPES)
def test_evaluation_changes_no_state(name):
    layer, x = Linear(32, 16, recipe=name), torch.randn(8, 32)
    step(layer, x)
    expected, before = copy.deepcopy(layer)(x * 2), state_of(layer)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_same(layer(x * 2), expected)
    assert_same(layer.eval()(x * 2), expected)
    assert state_of(layer) == before


@pytest.mark.parametrize("name", RECIPES)
def test_gradients_add_up_over_calls_ties_and_passes(name):
    first, second = (Linear(32, 32, bias=False, recipe=nearest(name)) for _ in range(2))
    second.weight = first.weight
    layers = [first, first, second]
    emulations = [*[Emulation(name)] * 2, Emulation(name)]

    def backward_pass():
        # Every maximum is the same, so after one pass delayed scaling does not depend on the order of calls.
        total = expected = 0
        for layer, emulation in zip(layers, emulations, strict=True):
            x, dy = (on_grid(16, 32).clamp(-1.5, 1.5) for _ in range(2))
            total = total + (layer(x) * dy).sum()
            expected = expected + emulation.step(x, layer.weight, torch.zeros(32), dy)[2]
        total.backward()
        return expected

    backward_pass()
    first.zero_grad()
    expected = backward_pass() + backward_pass()
    assert_near(first.weight.grad, expected)


def test_a_graph_can_be_kept_and_the_output_changed_in_place():
    layer, x = Linear(32, 16, recipe="mxfp8"), torch.randn(2, 4, 32, requires_grad=True)
    loss = layer(x).relu_().sum()
    assert_same(*(torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2)))


@pytest.mark.parametrize("name", ["fp8-delayed", "nvfp4"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_nothing(name, reentrant):
    class Recomputed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=reentrant)

    plain = convert(nn.Sequential(nn.Linear(32, 48), nn.Tanh(), nn.Linear(48, 8)), name)
    recomputed = Recomputed(*copy.deepcopy(plain))
    for size in (1, 3, 9):
        x = torch.randn(16, 32) * size
        assert_same(step(recomputed, x), step(plain, x))
    assert state_of(recomputed) == state_of(plain)


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("name", RECIPES)
def test_copies_go_on_alike(name):
    layer = Linear(32, 16, recipe=name)
    step(layer, torch.randn(8, 32) * 5)
    loaded = Linear(32, 16, recipe=name)
    loaded.load_state_dict(through_a_file(layer.state_dict()))
    copies = [loaded, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    for _ in range(2):
        x = torch.randn(8, 32)
        expected = step(layer, x)
        for other in copies:
            assert_same(step(other, x), expected)


def test_the_history_is_in_the_state_dict():
    layer, x = Linear(8, 8, recipe="fp8-delayed"), torch.randn(4, 8)
    layer(x)
    state = layer.bfloat16().state_dict()
    assert state["input_amax_history"].tolist() == [0] * 1023 + [x.abs().max()]
    assert state["input_encode_scale"].item() == F32(448) / x.abs().max().numpy()
    layer.load_state_dict(nn.Linear(8, 8).state_dict())
    with pytest.raises(RuntimeError, match=r"Unexpected.*input_amax_history"):
        Linear(8, 8, recipe="mxfp8").load_state_dict(state)
    with pytest.raises(RuntimeError, match=r"amax_history must be float32\[1024\]"):
        layer.load_state_dict(state | {"input_amax_history": torch.zeros(16)})
    del state["weight_encode_scale"]
    with pytest.raises(RuntimeError, match=r"Missing.*weight_encode_scale"):
        layer.load_state_dict(state)


@pytest.mark.parametrize("shape", [(24,), (0, 24), (2, 0, 24), (2, 3, 5, 24)])
@pytest.mark.parametrize("name", RECIPES)
def test_shapes(name, shape):
    results = step(Linear(24, 10, recipe=name), torch.randn(shape[::-1]).permute(*range(len(shape))[::-1]))
    assert [result.shape for result in results] == [(*shape[:-1], 10), shape, (10, 24), (10,)]
    assert all(result.isfinite().all() for result in results)


def test_convert():
    shared = nn.Linear(8, 8)
    blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), shared) for _ in range(3))
    model = nn.ModuleDict({"blocks": blocks, "last": nn.Sequential(nn.Linear(8, 8)), "head": nn.Linear(8, 8)})
    parameters, calls = list(map(id, model.parameters())), []
    shared.register_forward_hook(lambda *_: calls.append(1))
    assert convert(model.eval(), "mxfp8", exclude=["head", "last", "*.2.0"]) is model
    names = [name for name, layer in model.named_modules() if isinstance(layer, Linear)]
    assert names == ["blocks.0.0", "blocks.0.1", "blocks.1.0"]
    assert blocks[0][1] is blocks[2][1]
    assert list(map(id, model.parameters())) == parameters
    assert not blocks[0][1].training
    blocks[0](torch.randn(8))
    assert calls == [1]
    assert convert(model, "nvfp4", exclude="head").blocks[0][0].recipe.name == "nvfp4"
    assert isinstance(convert(shared, "mxfp8"), Linear)
    with pytest.warns(UserWarning, match="no linear layer is called 'haed'"):
        convert(model, "mxfp8", exclude="haed")


def test_pytorchs_encoder_uses_the_converted_layers_in_evaluation():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True), 1)
    with pytest.warns(UserWarning, match=r"stay as they are: layers\.0\.self_attn\.out_proj"):
        convert(encoder, "nvfp4")
    x, padding = torch.randn(2, 5, 32), torch.zeros(2, 5, dtype=torch.bool)
    expected = encoder(x, src_key_padding_mask=padding)
    with torch.no_grad():
        torch.testing.assert_close(encoder.eval()(x, src_key_padding_mask=padding), expected)


def test_a_users_quantizers():
    layer = Linear(20, 12, bias=False, recipe=Recipe(input=Signs(), weight=Signs(), gradient=Signs()))
    x, dy = torch.randn(9, 20), torch.randn(9, 12)
    y, dx, dw = step(layer, x, dy)
    x, w, dy = x.numpy(), layer.weight.detach().numpy(), dy.numpy()
    assert_near(y, signs(x) @ signs(w).T)
    assert_near(dx, signs(dy) @ signs(w.T).T)
    assert_near(dw, signs(dy.T) @ signs(x.T).T)


def test_a_users_qgemm_may_work_in_pytorch():
    calls = []

    class Exact(bw.Quantizer):
        def quantize(self, x):
            return bw.QuantizedTensor(shape=x.shape, data=torch.tensor(x), scale=1.0)

        def qgemm(self, a, b, gemm_type, bias, use_split_accumulator, **_):
            calls.append((gemm_type, use_split_accumulator))
            if gemm_type == "fprop":
                return a.data @ b.data.T + torch.tensor(bias)
            return a.data @ b.data if gemm_type == "dgrad" else a.data.T @ b.data

    plain, x = nn.Linear(20, 12), torch.randn(9, 20)
    layer = convert(copy.deepcopy(plain), Recipe(input=Exact(), weight=Exact(), gradient=Exact()))
    torch.testing.assert_close(step(layer, x), step(plain, x))
    assert calls == [("fprop", False), ("dgrad", True), ("wgrad", True)]


def test_pytorch_tensors_pass_by_dlpack():
    x = torch.randn(40, 6, dtype=torch.bfloat16, requires_grad=True)
    tensor = bw.Quantizer("bf16").quantize(x.T)
    out = torch.zeros(6, 6, dtype=torch.bfloat16).T
    assert bw.qgemm(tensor, tensor, out=out, out_dtype=torch.bfloat16) is out
    torch.testing.assert_close(out, (x.T.double() @ x.double()).bfloat16())


def test_bad_input():
    layer = Linear(8, 4, recipe="mxfp8")
    for call, message in [
        (lambda: Recipe("fp8"), "the recipes are fp8-current"),
        (lambda: Recipe(input=Signs()), "a Quantizer as weight"),
        (lambda: Recipe("mxfp8", use_split_accumulator=True), "three flags"),
        (lambda: layer(torch.randn(3, 7)), "last axis is 8"),
        (lambda: layer(torch.randn(3, 8).double()), "found torch.float64 and torch.float32"),
        (lambda: layer(torch.randn(3, 8, device="meta")), "runs on the CPU"),
    ]:
        with pytest.raises(bw.Error, match=message):
            call()


def test_the_example_resumes_bit_for_bit(tmp_path, capsys):
    text = tmp_path / "text.txt"
    text.write_text(" ".join(f"{i} times {j} is {i * j}." for i in range(20) for j in range(20)))

    def train(folder, *words):
        sizes = "--width 32 --layers 1 --context 16 --batch 4 --steps 30 --evaluations 2"
        train_language_model.main([str(text), "-o", str(tmp_path / folder), *sizes.split(), *words])

    threads = torch.get_num_threads()
    try:
        train("whole")
        train("parts", "--stop-at", "7")
        assert len(torch.load(tmp_path / "parts" / "nvfp4.pt")["losses"]) == 7
        capsys.readouterr()
        train("parts", "--resume", "--stop-at", "20")
        train("parts", "--resume")
        assert capsys.readouterr().out.count("nvfp4, step 15") == 1
    finally:
        torch.set_num_threads(threads)
        bw.set_threads(0)
    finals = {}
    for recipe in train_language_model.RECIPES:
        whole, parts = (torch.load(tmp_path / folder / f"{recipe}.pt") for folder in ("whole", "parts"))
        assert whole["losses"] == parts["losses"]
        assert whole["validation"] == parts["validation"]
        assert_same(parts["model"], whole["model"])
        assert whole["losses"][-1] < 0.75 * whole["losses"][0]
        finals[recipe] = whole["losses"][-1]
    assert finals.pop("fp32") not in finals.values()
    assert len(ElementTree.parse(tmp_path / "whole" / "losses.svg").findall("{*}polyline")) == 12
