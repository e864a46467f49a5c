"""Denormal numbers, and callers whose floating-point mode is not the standard one."""

import contextlib
import ctypes
import ctypes.util
import platform
import struct

import numpy as np
import pytest
from onnx import helper
from support import make_model, node_model, normal, run_ours, save

import bitwright as bw

TINY = np.float32(1e-40)
libm = ctypes.CDLL(ctypes.util.find_library("m"))
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="knows the layout of x86's fenv_t")


def controls():
    """The x87's control word, and MXCSR without its flags."""
    environment = ctypes.create_string_buffer(32)
    libm.fegetenv(environment)
    x87, mxcsr = struct.unpack("H26xI", environment.raw)
    return x87, mxcsr & ~0x3F


@contextlib.contextmanager
def odd_mode():
    """Rounds upwards and flushes denormals. Checks that the mode is still so at the end."""
    old = ctypes.create_string_buffer(32)
    libm.fegetenv(old)
    x87, mxcsr = controls()
    odd = x87 | 0x800, mxcsr | 0xC040
    libm.fesetenv(struct.pack("H", odd[0]) + old.raw[2:28] + struct.pack("I", odd[1]))
    try:
        yield
        assert controls() == odd
    finally:
        libm.fesetenv(old)


def layer_model(weights):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["h"]), helper.make_node("Softmax", ["h"], ["y"])]
    return make_model(nodes, {"x": (np.float32, ["rows", len(weights)])}, ["h", "y"], {"w": weights})


@pytest.mark.parametrize("threads", [1, 2])
def test_products_flush_denormals_on_every_thread(threads):
    x, large = np.full((2000, 64), TINY), np.full((64, 64), 1e20, np.float32)
    assert not run_ours(layer_model(large), {"x": x}, threads=threads)[0].any()
    assert not run_ours(layer_model(x[:64]), {"x": x * 0 + large[0]}, threads=threads)[0].any()
    assert not run_ours(*node_model("Mul", x, large[0]), threads=threads)[0].any()
    assert TINY * large[0, 0] > 0  # the caller still has them


@pytest.mark.parametrize(
    ("op", "formula"),
    [("Div", np.divide), ("Greater", np.greater), ("Add", np.add), ("Max", np.maximum), ("Log", np.log)],
)
def test_other_operators_keep_them(op, formula):
    operands = [np.full(100_000, 3 * TINY), np.full(100_000, TINY)][: formula.nin]
    (result,) = run_ours(*node_model(op, *operands), threads=2)
    np.testing.assert_allclose(result, formula(*operands), rtol=1e-6)


@pytest.mark.parametrize("plan", ["float", "int8", "bf16"])
@pytest.mark.parametrize("options", [{}, {"memory_limit": "100G"}], ids=["loaded", "streamed"])
def test_bands_of_rows_flush_as_single_steps_do(tmp_path, plan, options):
    nodes = [
        helper.make_node("Mul", ["x", "large"], ["raised"]),
        helper.make_node("Add", ["x", "x"], ["doubled"]),
        helper.make_node("RMSNormalization", ["doubled", "large"], ["normalized"]),
        helper.make_node("MatMul", ["normalized", "w"], ["y"]),
    ]
    weights = {"large": np.full(64, 1e20, np.float32), "w": normal(64, 512)}
    model = make_model(
        nodes, {"x": (np.float32, ["rows", 64])}, ["raised", "doubled", "y"], weights, opset=23
    )
    session = bw.Session(save(model, tmp_path / "model.onnx"), plan=plan, threads=2, **options)
    for rows in (3, 2100):
        raised, doubled, y = session.run(None, {"x": np.full((rows, 64), TINY)})
        assert (raised.any(), y.any()) == (False, False)
        assert (doubled == 2 * TINY).all()


@pytest.mark.parametrize("plan", ["float", "bf16", "int8", "int16", "int4", "fp8", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("tiny_operand", [0, 1])
def test_tiny_operands_fade_to_zero(tmp_path, plan, tiny_operand):
    """A flushed scale must not give infinity or NaN. Values from 1e-31 up keep their accuracy."""
    sizes = np.logspace(-45, -28, 64)
    operands = [normal(64, 128), normal(64, 128, seed=1)]
    operands[tiny_operand] = np.float32(operands[tiny_operand] * sizes[:, None])
    x, w = operands
    y = run_ours(save(layer_model(w.T.copy()), tmp_path / "model.onnx"), {"x": x}, plan=plan)[0]
    exact = np.float64(x) @ np.float64(w).T
    errors = np.linalg.norm(y - exact, axis=1 - tiny_operand) / np.linalg.norm(exact, axis=1 - tiny_operand)
    assert (errors <= np.where(sizes < 1e-31, 1.1, 0.25)).all()


def everything(folder, x, tiny, model):
    """The results of each kind of entry point."""
    results = []
    for plan in ("float", "int8", "mxfp4"):
        results += bw.Session(model, plan=plan, threads=2).run(None, {"x": x})
    bw.quantize(model, folder / "small.onnx", plan="int8-static", calib={"x": x})
    results.append(np.frombuffer((folder / "small.onnx").read_bytes(), np.uint8))
    for name in ("mxfp8_e4m3", "nvfp4", "fp8_e4m3"):
        for values in (x, tiny):
            quantized = bw.Quantizer(name).quantize(values)
            results += [quantized.data, quantized.dequantize(), bw.qgemm(quantized, quantized)]
    heads = x.reshape(1, 4, -1, x.shape[1])
    return [*results, bw.attention(heads, heads, heads)]


@on_x86
def test_results_ignore_the_callers_mode_and_leave_it(tmp_path):
    x = normal(256, 64)
    arguments = tmp_path, x, x * TINY * 10, save(layer_model(normal(64, 96, seed=1)), tmp_path / "model.onnx")
    standard = controls()
    expected = everything(*arguments)
    assert controls() == standard
    with odd_mode():
        actual = everything(*arguments)
    assert [i for i, array in enumerate(actual) if array.tobytes() != expected[i].tobytes()] == []


@on_x86
def test_an_error_leaves_the_mode():
    model, feed = node_model("Gather", normal(4), np.array([9]))
    with odd_mode(), pytest.raises(bw.Error, match="9"):
        run_ours(model, feed)
