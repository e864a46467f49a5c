"""Quantizer and QuantizedTensor as containers. The formats' own codes and scales are tested elsewhere."""

import copy
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from quantizer_support import Foreign, Signs, normal, quantize, signs

import bitwright as bw

BF16 = ml_dtypes.bfloat16
PARTS = ["data", "scale", "amax_row", "zero_point", "data_t", "scale_t", "amax_col", "zero_point_t"]
FORMATS = ["bf16", "uint8", "fp8_e4m3", "mxfp6_e3m2", "nvfp4 hadamard=true", "bfloat4_b"]


def contents(tensor):
    return {
        name: (part.shape, part.tobytes()) for name in PARTS if (part := getattr(tensor, name)) is not None
    }


def test_fields():
    quantizer = bw.Quantizer("nvfp4", block=(16, 16))
    x = normal(2, 9, 20).astype(BF16)
    tensor = quantizer.quantize(x)
    assert (tensor.shape, tensor.dtype, tensor.element_type) == ((2, 9, 20), BF16, "e2m1")
    assert tensor.quantizer is quantizer
    assert tensor.format == quantizer.format == "nvfp4 block=[16,16]"
    assert (tensor.data.shape, tensor.data_t.shape) == ((18, 10), (20, 9))
    assert tensor.amax_row[0] == tensor.amax_col[0] == np.abs(x).max()
    assert (tensor.dequantize().shape, tensor.dequantize().dtype) == (x.shape, BF16)
    assert set(contents(quantize(x, columnwise=False))) == {"data", "scale"}
    assert set(contents(quantize(x, rowwise=False))) == {"data_t", "scale_t"}


def test_the_parts_give_the_values():
    tensor = quantize(normal(5, 7), "fp8_e5m2")
    values = tensor.data.view(ml_dtypes.float8_e5m2).astype(np.float32) * tensor.scale
    np.testing.assert_array_equal(tensor.dequantize(), values)
    rebuilt = bw.QuantizedTensor(shape=(5, 7), data=tensor.data, scale=tensor.scale, format="fp8_e5m2")
    np.testing.assert_array_equal(rebuilt.dequantize(columnwise=True), values)


VIEWS = {
    "rows apart": lambda x: x[0, ::2],
    "columns apart": lambda x: x[..., ::3],
    "transposed": lambda x: x[1].T,
    "reversed": lambda x: x[::-1, ::-1, ::-1],
    "axes that do not merge": lambda x: x.transpose(1, 0, 2),
    "cut": lambda x: x[:, 1:-1, 1:],
    "broadcast": lambda x: np.broadcast_to(x[0, 0], (2, 5, 70)),
    "vector": lambda x: x[0, :, 0],
    "scalar": lambda x: x[0, 0, 0],
    "no rows": lambda x: x[:, :0],
    "no columns": lambda x: x[..., :0],
}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16])
def test_strides_change_nothing(format, view, dtype):
    x = VIEWS[view](normal(3, 18, 70).astype(dtype))
    tensor = quantize(x, format)
    assert contents(tensor) == contents(quantize(np.array(x, order="C"), format))
    assert tensor.dequantize().shape == tensor.dequantize(columnwise=True).shape == x.shape


def test_other_kinds_of_array():
    x = normal(6, 40)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for other in (
        Foreign(x),
        Foreign(np.asfortranarray(x)),
        x.tolist(),
        x.astype("f8"),
        x.astype(">f4"),
        unaligned,
    ):
        assert contents(quantize(other)) == contents(quantize(x))


def test_the_columnwise_copy_is_the_rowwise_one_of_the_transpose():
    x = normal(45, 70)
    tensor, transposed = quantize(x, "mxfp4"), quantize(x.T.copy(), "mxfp4")
    np.testing.assert_array_equal(tensor.data_t, transposed.data)
    np.testing.assert_array_equal(tensor.dequantize(columnwise=True), transposed.dequantize().T)


def test_dequantize_undoes_the_rotation():
    x = normal(21, 9)
    tensor = quantize(x, "f32", hadamard=True, rowwise=False)
    assert not np.allclose(tensor.data_t.view(np.float32)[:, :21], x.T, atol=0.1)
    np.testing.assert_allclose(tensor.dequantize(), x, atol=1e-6)


@pytest.mark.parametrize("format", FORMATS)
def test_update_in_place(format):
    quantizer = bw.Quantizer(format)
    tensor = quantizer.make_empty((2, 9, 40))
    assert not any(getattr(tensor, name).any() for name in contents(tensor))
    assert not tensor.dequantize().any()
    arrays = [getattr(tensor, name) for name in PARTS]
    for size in (1, 300):
        x = normal(2, 9, 40, seed=size) * size
        assert quantizer.update_quantized(x, tensor) is tensor
        assert contents(tensor) == contents(quantizer.quantize(x))
    assert all(getattr(tensor, name) is array for name, array in zip(PARTS, arrays, strict=True))


def test_bad_updates():
    quantizer = bw.Quantizer("mxfp4")
    tensor = quantizer.make_empty((4, 32))
    with pytest.raises(bw.Error, match=r"shape \[4, 32\] from an array of shape \[5, 32\]"):
        quantizer.update_quantized(normal(5, 32), tensor)
    with pytest.raises(bw.Error, match="of nvfp4 cannot update a tensor in mxfp4"):
        bw.Quantizer("nvfp4").update_quantized(normal(4, 32), tensor)
    tensor.data = np.asfortranarray(tensor.data)
    with pytest.raises(bw.Error, match="dense"):
        quantizer.update_quantized(normal(4, 32), tensor)
    tensor.prepare_for_saving()
    with pytest.raises(bw.Error, match="no data"):
        quantizer.update_quantized(normal(4, 32), tensor)


@pytest.mark.parametrize("format", ["bf16", "fp8_e4m3", "uint8 per=tensor", "nvfp4 block=[16,16]"])
@pytest.mark.parametrize("absent", ["rowwise", "columnwise"])
def test_an_exact_copy_is_made_on_demand(format, absent):
    x = normal(19, 35)
    tensor = quantize(x, format, **{absent: False})
    tensor.update_usage(rowwise=True, columnwise=True)
    assert contents(tensor) == contents(quantize(x, format))
    tensor.update_usage(rowwise=absent != "rowwise", columnwise=absent != "columnwise")
    assert contents(tensor) == contents(quantize(x, format, **{absent: False}))


@pytest.mark.parametrize("format", ["int8", "mxfp4", "nvfp4", "nvfp4 block=[16,16] hadamard=true"])
def test_an_inexact_copy_is_refused(format):
    tensor = quantize(normal(32, 32), format, columnwise=False)
    with pytest.raises(bw.Error, match="quantize with columnwise=True"):
        tensor.update_usage(rowwise=False, columnwise=True)
    assert tensor.data is not None


def test_saving_and_restoring():
    tensor = quantize(normal(4, 32), "nvfp4")
    before = contents(tensor)
    arrays = [tensor.data, tensor.data_t, tensor.scale, tensor.scale_t]
    saved = tensor.prepare_for_saving()
    assert list(map(id, saved)) == list(map(id, arrays))
    assert set(contents(tensor)) == {"amax_row", "amax_col"}
    with pytest.raises(bw.Error, match="found 3 entries"):
        tensor.restore_from_saved(saved[:3])
    assert tensor.restore_from_saved([*saved, "next"]) == ["next"]
    assert contents(tensor) == before


def test_tiles():
    quantizer = bw.Quantizer("bfloat8_b", columnwise=False)
    tensor = quantizer.quantize(normal(2, 33, 20))
    tiles = tensor.to_tiles()
    assert tiles.shape == (4, 1088)
    np.testing.assert_array_equal(tiles[2, 64:80], tensor.data[33, :16])
    for source in (tiles, tiles.tobytes(), tiles.view(np.uint32)):
        assert contents(quantizer.from_tiles(source, (2, 33, 20))) == contents(tensor)
    with pytest.raises(bw.Error):
        quantizer.from_tiles(tiles[:3], (2, 33, 20))


def test_stochastic_rounding_moves_on_and_can_be_replayed():
    x = normal(16, 64)
    quantizer = bw.Quantizer("nvfp4", rounding="stochastic", seed=5)
    first = contents(quantizer.quantize(x))
    state, clones = quantizer.state_dict(), [copy.deepcopy(quantizer), pickle.loads(pickle.dumps(quantizer))]
    second = contents(quantizer.quantize(x))
    assert first != second
    quantizer.load_state_dict(state)
    assert all(contents(other.quantize(x)) == second for other in [quantizer, *clones])
    assert contents(quantize(x, "nvfp4", rounding="stochastic", seed=5)) == first
    assert contents(quantize(x, "nvfp4", rounding="stochastic", seed=6)) != first


def test_stochastic_copies_under_one_scale_are_transposes():
    tensor = quantize(normal(20, 30), "fp8_e4m3", rounding="stochastic")
    np.testing.assert_array_equal(tensor.data_t, tensor.data.T)


def test_delayed_scaling():
    quantizer = bw.Quantizer("fp8_e4m3", delayed=bw.DelayedScaling(history=3))
    assert quantizer.quantize([1000.0, 3.0]).dequantize().tolist() == [448, 3]
    quantizer.calibrate([-1792.0])
    quantizer.quantize([1.0])
    quantizer = pickle.loads(pickle.dumps(quantizer))
    for _ in range(2):
        quantizer.update_scale()
        assert quantizer.state_dict()["amax_history"].tolist() == [0, 0, 1792]
    quantizer.frozen = True
    assert quantizer.quantize([1e6, 3.0]).dequantize().tolist() == [1792, 3]
    quantizer.update_scale()
    assert quantizer.state_dict()["amax_history"].tolist() == [0, 0, 1792]
    quantizer.frozen = False
    assert np.isnan(quantizer.quantize([np.nan, 1.0]).dequantize()[0])
    quantizer.quantize([1.0])
    quantizer.update_scale()
    assert np.isnan(quantizer.state_dict()["amax_history"][2])
    assert quantizer.state_dict()["encode_scale"] == 0.25


def test_calibrating_leaves_current_scaling_alone():
    quantizer = bw.Quantizer("fp8_e4m3")
    quantizer.calibrate([1e6])
    assert quantizer.quantize([7.0]).scale == 1 / 64


def test_a_tensor_pickles():
    tensor = quantize(normal(20, 32), "nvfp4", hadamard=True)
    restored = pickle.loads(pickle.dumps(tensor))
    np.testing.assert_array_equal(bw.qgemm(restored, restored, "wgrad"), bw.qgemm(tensor, tensor, "wgrad"))


DELAYED = bw.Quantizer("fp8_e4m3", delayed=bw.DelayedScaling(history=4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bw.Quantizer("mxpf4"), "mxfp4"),
        (lambda: bw.Quantizer(), "name of a format"),
        (lambda: bw.Quantizer("mxfp4", scale_rul="ceil"), "scale_rule"),
        (lambda: bw.Quantizer("mxfp4", block=None), "block must be"),
        (lambda: bw.Quantizer("mxfp4", rowwise=False, columnwise=False), "rowwise=True or columnwise=True"),
        (lambda: bw.Quantizer("nvfp4", delayed=bw.DelayedScaling()), "delayed scaling needs"),
        (lambda: bw.Quantizer("fp8_e4m3", delayed=bw.DelayedScaling(history=0)), "history must be"),
        (lambda: bw.Quantizer("fp8_e4m3", delayed=bw.DelayedScaling(amax_rule="mean")), "most_recent"),
        (lambda: quantize(np.arange(4)), "found one of int64"),
        (lambda: bw.Quantizer("mxfp4").make_empty((-1, 4)), "-1"),
        (lambda: bw.Quantizer("mxfp4").make_empty((4, -1)), "-1"),
        (lambda: quantize(normal(4, 4)).dequantize(np.int8), "found int8"),
        (lambda: quantize(normal(4, 4)).to_tiles(), "mxfp8_e4m3"),
        (lambda: DELAYED.load_state_dict({}), "lacks"),
        (
            lambda: DELAYED.load_state_dict(DELAYED.state_dict() | {"amax_history": normal(5)}),
            r"float32\[4\]",
        ),
        (lambda: bw.set_threads(-1), "threads must be"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(bw.Error, match=message):
        call()


def test_a_quantizer_with_its_own_dequantize_can_be_multiplied():
    x, w, dy = normal(2, 3, 40), normal(8, 40), normal(6, 8)
    qx, qw, qdy = map(Signs().quantize, (x, w, dy))
    rows = x.reshape(6, 40)
    np.testing.assert_array_equal(qx.dequantize(columnwise=True), signs(rows.T).T.reshape(x.shape))
    np.testing.assert_allclose(bw.qgemm(qx, qw), (signs(rows) @ signs(w).T).reshape(2, 3, 8), atol=1e-5)
    np.testing.assert_allclose(bw.qgemm(qdy, qw, "dgrad"), signs(dy) @ signs(w.T).T, atol=1e-5)
    rotated = quantize(dy, "f32", hadamard=True)
    np.testing.assert_allclose(bw.qgemm(rotated, qx, "wgrad"), dy.T @ signs(rows.T).T, atol=1e-5)
    qw.update_usage(rowwise=True, columnwise=False)
    with pytest.raises(bw.Error, match=r"Signs\.quantize must fill data_t"):
        bw.qgemm(qdy, qw, "dgrad")


def test_the_first_operands_quantizer_multiplies():
    class Spy(bw.Quantizer):
        def qgemm(self, a, b, **parameters):
            return a, b, parameters

    own, plain = Spy("mxfp4").quantize(normal(4, 32)), quantize(normal(4, 32))
    defaults = {"bias": None, "out": None, "accumulate": False, "use_split_accumulator": True}
    given = {"gemm_type": "wgrad", "out_dtype": BF16}
    assert bw.qgemm(own, plain, **given) == (own, plain, defaults | given)
    assert bw.qgemm(plain, own).shape == (4, 4)
    plain.quantizer = None
    assert bw.qgemm(plain, own)[:2] == (plain, own)
    assert bw.qgemm(plain, plain).shape == (4, 4)


def test_a_subclass_of_a_format_keeps_its_own_methods_in_play():
    class Shifted(bw.Quantizer):
        def quantize(self, x):
            return super().quantize(x - 100)

        def dequantize(self, tensor):
            return super().dequantize(tensor) + 100

    quantizer = Shifted("fp8_e4m3")
    x = normal(5, 8) + 100
    tensor = quantizer.update_quantized(x, quantizer.make_empty(x.shape))
    np.testing.assert_allclose(tensor.dequantize(), x, atol=0.2)
    np.testing.assert_allclose(bw.qgemm(tensor, tensor, "wgrad"), x.T @ x, rtol=2e-3)


def test_a_missing_method_names_the_class():
    class Bare(bw.Quantizer):
        def __init__(self):
            pass

    bare, x = Bare(), normal(4, 4)
    tensor = bw.QuantizedTensor(shape=x.shape, data=x, quantizer=bare)
    for method, call in [
        ("quantize", lambda: bare.quantize(x)),
        ("update_quantized", lambda: bare.update_quantized(x, tensor)),
        ("make_empty", lambda: bare.make_empty(x.shape)),
        ("calibrate", lambda: bare.calibrate(x)),
        ("dequantize", tensor.dequantize),
        ("qgemm", lambda: bw.qgemm(tensor, tensor)),
    ]:
        with pytest.raises(NotImplementedError, match=f"Bare .* {method}") as raised:
            call()
        assert isinstance(raised.value, bw.Error)


def test_concurrent_callers():
    quantizer = bw.Quantizer("nvfp4")

    def product(seed):
        tensor = quantizer.quantize(normal(150, 256, seed=seed))
        return bw.qgemm(tensor, tensor).tobytes()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(product, range(8))) == list(map(product, range(8)))


FORK = """
import os, sys, numpy as np, bitwright as bw
assert "torch" not in sys.modules
bw.set_threads(2)
x = np.random.default_rng(0).standard_normal((256, 512), np.float32)
def product():
    tensor = bw.Quantizer("mxfp4").quantize(x)
    return bw.qgemm(tensor, tensor).tobytes()
expected = product()
if os.fork() == 0:
    sys.exit(product() != expected)
assert os.wait()[1] == 0
"""


def test_threads_survive_a_fork():
    environment = os.environ | {"PYTHONWARNINGS": "ignore"}
    subprocess.run([sys.executable, "-c", FORK], env=environment, check=True, timeout=60)
