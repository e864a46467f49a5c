"""qgemm, against Transformer Engine's results and against NumPy."""

import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from quantizer_support import Foreign, normal, quantize

import bitwright as bw

VECTORS = Path(__file__).parents[1] / "data" / "formats"
BF16 = ml_dtypes.bfloat16
FORMATS = [
    "f32",
    "bf16",
    "int8",
    "uint8",
    "int4",
    "fp8_e4m3",
    "fp8_e5m2 per=row",
    "fp8_e4m3 block=128",
    "fp8_e4m3 block=[128,128] scale=pow2",
    "mxfp8_e4m3",
    "mxfp8_e5m2",
    "mxfp6_e2m3",
    "mxfp4",
    "mxint8",
    "nvfp4",
    "nvfp4 block=[16,16]",
    "bfloat8_b",
]


def exact(tensor, columnwise=False):
    values = tensor.dequantize("float32", columnwise=columnwise).astype(np.float64)
    return values.reshape(-1, values.shape[-1])


def assert_near(found, expected, share=1e-6):
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=0, atol=share * np.abs(expected).max(initial=0))


def vector_operand(case, vectors, name):
    values = vectors[name]
    if case.startswith("nvfp4"):
        options = {"block": vectors[f"{name}_tile"].tolist(), "hadamard": bool(vectors[f"{name}_rht"])}
        return quantize(values.astype(BF16) if vectors[f"{name}_bf16"] else values, "nvfp4", **options)
    scale = "pow2" if vectors["pow2"] else "f32"
    if case.startswith("fp8_block"):
        return quantize(values, "fp8_e4m3", block=vectors[f"{name}_tile"].tolist(), scale=scale)
    return quantize(values, "fp8_e5m2" if vectors[f"{name}_e5m2"] else "fp8_e4m3", scale=scale)


def load_case(case):
    vectors = dict(np.load(VECTORS / f"{case}.npz"))
    return vectors, *(vector_operand(case, vectors, name) for name in ("x", "w", "dy"))


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize("case", ["nvfp4_1x16", "nvfp4_recipe"])
def test_nvfp4_vectors_match_exactly(case, split):
    vectors, x, w, dy = load_case(case)
    for name, kind, a, b in [("y", "fprop", x, w), ("dx", "dgrad", dy, w), ("dw", "wgrad", dy, x)]:
        found = bw.qgemm(a, b, kind, out_dtype=np.float32, use_split_accumulator=split)
        np.testing.assert_array_equal(found, vectors[name])


@pytest.mark.parametrize("out_type", [np.float32, BF16])
def test_nvfp4_adds_out_and_then_rounds(out_type):
    vectors, x, w, _ = load_case("nvfp4_1x16")
    out = vectors["out0"].astype(out_type)
    assert bw.qgemm(x, w, out=out, accumulate=True, out_dtype=BF16) is out
    np.testing.assert_array_equal(out.astype(np.float32), vectors["y_accumulate_bf16"])


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize(
    "case", ["fp8_current", "fp8_current_pow2", "fp8_block_wide", "fp8_block_tall", "fp8_block_tall_f32scale"]
)
def test_fp8_vectors(case, split):
    vectors, x, w, dy = load_case(case)
    for name, kind, a, b in [("y", "fprop", x, w), ("dx", "dgrad", dy, w), ("dw", "wgrad", dy, x)]:
        if (case, name) != ("fp8_block_wide", "dw"):
            assert_near(bw.qgemm(a, b, kind, use_split_accumulator=split), vectors[name])
    if case.startswith("fp8_current"):
        assert_near(bw.qgemm(x, w, bias=vectors["bias"]), vectors["y_bias"])
        total = bw.qgemm(x, w, bias=vectors["bias"], out=vectors["out0"], accumulate=True)
        assert_near(total, vectors["y_bias_accumulate"])


@pytest.mark.parametrize("case", "abcd")
def test_delayed_scaling_vectors(case):
    vectors = np.load(VECTORS / "fp8_delayed.npz")
    history, takes_max, margin, largest = vectors[f"{case}_config"].tolist()
    delayed = bw.DelayedScaling(
        history=history, amax_rule="max" if takes_max else "most_recent", margin=margin
    )
    quantizer = bw.Quantizer({448: "fp8_e4m3", 57344: "fp8_e5m2"}[largest], delayed=delayed)
    scale = np.float32(1)
    for amax, expected in zip(vectors["amax"], vectors[f"{case}_encode"], strict=True):
        assert quantizer.quantize(np.array([[0, -amax]], np.float32)).scale[0] == 1 / scale
        quantizer.update_scale()
        (scale,) = quantizer.state_dict()["encode_scale"]
        np.testing.assert_array_max_ulp(scale, expected, 1)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("m", "k", "n"), [(1, 1, 1), (7, 301, 67), (150, 33, 130)])
def test_three_products_of_ragged_shapes(format, m, k, n):
    x, w, dy = (quantize(normal(*shape), format) for shape in [(m, k), (n, k), (m, n)])
    assert_near(bw.qgemm(x, w), exact(x) @ exact(w).T)
    assert_near(bw.qgemm(dy, w, "dgrad"), exact(dy) @ exact(w, True))
    assert_near(bw.qgemm(dy, x, "wgrad"), exact(dy, True).T @ exact(x, True))


@pytest.mark.parametrize("left", ["nvfp4", "fp8_e5m2", "int8", "f16"])
@pytest.mark.parametrize("right", ["nvfp4", "mxfp4", "uint8"])
def test_formats_can_be_mixed(left, right):
    x, w = quantize(normal(9, 70), left), quantize(normal(20, 70), right)
    assert_near(bw.qgemm(x, w), exact(x) @ exact(w).T)


def test_the_rotation_cancels_over_ragged_rows():
    x, dy = normal(21, 40), normal(21, 24)
    qx, qdy = (quantize(values, "f32", hadamard=True) for values in (x, dy))
    assert qx.data_t.shape == (40, 32 * 4)
    assert_near(bw.qgemm(qdy, qx, "wgrad"), dy.T.astype(np.float64) @ x)


@pytest.mark.parametrize(("split", "terms"), [(True, 128), (False, 1024)])
def test_the_split_accumulator_restarts_every_128_terms(split, terms):
    # Each 1 is lost in a sum that holds 2^24, so the result counts the terms that were summed without it.
    x = np.ones((1, 1024), np.float32)
    x[0, 0] = 2**24
    found = bw.qgemm(quantize(x, "f32"), quantize(np.ones_like(x), "f32"), use_split_accumulator=split)
    assert found[0, 0] == 2**24 + 1024 - terms


def test_nvfp4_sums_slices_of_16_in_order():
    spread = np.exp2(normal(1, 640, seed=1).repeat(4)[:640] * 3)
    x, w = quantize(normal(13, 640) * spread, "nvfp4"), quantize(normal(70, 640), "nvfp4")

    def unscaled(tensor):
        codes = np.stack([tensor.data & 15, tensor.data >> 4], axis=-1).view(ml_dtypes.float4_e2m1fn)
        scales = tensor.scale.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
        return codes.astype(np.float32).reshape(-1, 40, 16) * scales[..., None]

    total = np.zeros((13, 70), np.float32)
    for part in np.einsum("msk,nsk->smn", unscaled(x), unscaled(w)):
        total += part
    np.testing.assert_array_equal(bw.qgemm(x, w), total * (x.amax_row * w.amax_row / np.float32(7225344)))


NVFP4_PRODUCTS = """
import sys, numpy as np, bitwright as bw
random = np.random.default_rng(0)
for m, k, n in [(1, 1, 1), (20, 1111, 45), (7, 48, 300)]:
    x, w = (random.standard_t(2, (rows, k)) for rows in (m, n))
    qx, qw = bw.Quantizer("nvfp4").quantize(x), bw.Quantizer("nvfp4", per="row").quantize(w)
    sys.stdout.buffer.write(bw.qgemm(qx, qw).tobytes() + bw.qgemm(qx, qx, "wgrad").tobytes())
"""


def test_nvfp4_gives_the_same_bits_on_bytes_and_on_floats():
    def products(isa):
        environment = os.environ | ({"BITWRIGHT_ISA": isa} if isa else {})
        return subprocess.check_output([sys.executable, "-c", NVFP4_PRODUCTS], env=environment)

    on_floats = products("portable")
    assert products(None) == on_floats
    if bw.instruction_set().startswith("avx512"):
        assert products("avx2") == on_floats


@pytest.mark.parametrize("format", ["fp8_e5m2", "fp8_e4m3 per=row", "nvfp4", "mxfp8_e5m2", "mxfp4", "bf16"])
@pytest.mark.parametrize(
    ("x_size", "w_size"), [(1e-18, 1e-18), (1e-38, 1e30), (1e30, 1e-38), (1e36, 1e-36), (1e18, 1e18)]
)
def test_extreme_magnitudes(format, x_size, w_size):
    x = quantize(normal(5, 64) * np.float32(x_size), format)
    w = quantize(normal(6, 64) * np.float32(w_size), format)
    assert_near(bw.qgemm(x, w), exact(x) @ exact(w).T, 2e-6)


@pytest.mark.parametrize("format", ["fp8_e4m3", "nvfp4"])
def test_huge_scales_do_not_spoil_a_finite_product(format):
    x, w = np.zeros((2, 1, 32), np.float32)
    x[0, 0] = w[0, 16] = 1e30
    assert bw.qgemm(quantize(x, format), quantize(w, format))[0, 0] == 0


@pytest.mark.parametrize("format", FORMATS[:-1])
def test_zeros_give_zeros_and_nan_is_not_lost(format):
    x, w = np.zeros((3, 40), np.float32), quantize(normal(5, 40), format)
    assert not bw.qgemm(quantize(x, format), w).any()
    x[1, 7] = np.nan
    assert np.isnan(bw.qgemm(quantize(x, format), w)[1]).all()


@pytest.mark.parametrize("format", ["fp8_e4m3", "int8", "mxfp4", "nvfp4 hadamard=true"])
@pytest.mark.parametrize(("m", "k", "n"), [(0, 8, 4), (3, 0, 4), (3, 8, 0)])
@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_empty_operands(format, m, k, n, dtype):
    x, dy = quantize(normal(m, k).astype(dtype), format), quantize(normal(m, n).astype(dtype), format)
    w = quantize(normal(n, k), format.split()[0])
    bias = np.arange(n, dtype=np.float32)
    np.testing.assert_array_equal(bw.qgemm(x, w, bias=bias).astype(np.float32), np.tile(bias, (m, 1)))
    np.testing.assert_array_equal(bw.qgemm(dy, w, "dgrad").astype(np.float32), np.zeros((m, k)))
    np.testing.assert_array_equal(bw.qgemm(dy, x, "wgrad").astype(np.float32), np.zeros((n, k)))


def test_only_fprop_keeps_leading_axes():
    x, w, dy = quantize(normal(2, 3, 40)), quantize(normal(8, 40)), quantize(normal(2, 3, 8))
    assert_near(bw.qgemm(x, w), (exact(x) @ exact(w).T).reshape(2, 3, 8))
    assert bw.qgemm(dy, w, "dgrad").shape == (6, 40)
    assert bw.qgemm(dy, x, "wgrad").shape == (8, 40)
    assert bw.qgemm(quantize(normal(40)), w).shape == (8,)


@pytest.mark.parametrize("wrap", [np.asarray, Foreign])
@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("accumulate", [False, True])
def test_out_receives_the_result(wrap, step, accumulate):
    x, w, bias = quantize(normal(5, 40), "nvfp4"), quantize(normal(8, 40), "nvfp4"), normal(8)
    memory = normal(5, 8 * step)
    expected = memory.copy()
    expected[:, ::step] = bw.qgemm(x, w) + bias + (memory[:, ::step] if accumulate else 0)
    out = wrap(memory[:, ::step])
    assert bw.qgemm(x, w, bias=wrap(bias), out=out, accumulate=accumulate) is out
    np.testing.assert_array_equal(memory, expected)


@pytest.mark.parametrize("dtype", [BF16, np.float16])
def test_narrow_results_round_in_the_order_of_each_recipe(dtype):
    def rounded(values):
        return values.astype(dtype).astype(np.float32)

    bias, old = normal(24), rounded(normal(9, 24))
    for format, expect in [
        ("nvfp4", lambda y: y + bias + old),
        ("fp8_e4m3 block=128", lambda y: rounded(y + bias) + old),
        ("fp8_e4m3", lambda y: rounded(rounded(y) + bias) + old),
    ]:
        x, w = quantize(normal(9, 40).astype(dtype), format), quantize(normal(24, 40), format)
        y = bw.qgemm(x, w, out_dtype="float32")
        assert bw.qgemm(x, w).tobytes() == y.astype(dtype).tobytes()
        found = bw.qgemm(x, w, bias=bias, out=old.astype(dtype), accumulate=True)
        assert found.tobytes() == expect(y).astype(dtype).tobytes()


@pytest.mark.parametrize("format", ["fp8_e4m3", "nvfp4 block=[16,16]", "fp8_e4m3 block=[128,128]"])
def test_a_missing_copy_is_made_where_that_is_exact(format):
    dy, w = quantize(normal(9, 150)), normal(150, 35)
    expected = bw.qgemm(dy, quantize(w, format), "dgrad")
    np.testing.assert_array_equal(bw.qgemm(dy, quantize(w, format, columnwise=False), "dgrad"), expected)


def test_threads_change_nothing():
    x, w = quantize(normal(200, 300), "nvfp4"), quantize(normal(260, 300), "nvfp4")
    results = set()
    try:
        for threads in (1, 3):
            bw.set_threads(threads)
            assert bw.get_threads() == threads
            results.add(bw.qgemm(x, w).tobytes())
    finally:
        bw.set_threads(0)
    assert len(results) == 1


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"accumulate": True}, "pass out"),
        ({"gemm_type": "forward"}, '"fprop", "dgrad" or "wgrad"'),
        (
            {"gemm_type": "dgrad"},
            r"32 values of the first operand \[4, 32\] but 6 .* dy\[M, N\] and w\[N, K\]",
        ),
        ({"gemm_type": "wgrad"}, r"dy\[M, N\] and x\[M, K\]"),
        ({"bias": normal(5)}, r"pass one of shape \[6\]"),
        ({"bias": np.arange(6)}, "bias must be float32, bfloat16 or float16; found int64"),
        ({"out": normal(6, 4)}, r"pass one of shape \[4, 6\]"),
        ({"out": np.zeros((4, 6))}, "found float64"),
        ({"out": np.zeros((4, 6), np.float16), "out_dtype": np.float32}, "cannot hold"),
        ({"out": read_only(normal(4, 6))}, "read-only"),
        ({"out": [[0.0] * 6] * 4}, "NumPy or DLPack"),
        ({"out_dtype": np.int8}, "out_dtype must be float32, bfloat16 or float16; found int8"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(bw.Error, match=message):
        bw.qgemm(quantize(normal(4, 32)), quantize(normal(6, 32)), **arguments)


def test_bad_operands():
    square = normal(32, 32)
    plain, rotated = quantize(square, "nvfp4"), quantize(square, "nvfp4", hadamard=True)
    with pytest.raises(bw.Error, match=r"second operand: the columnwise copy is missing.*columnwise=True"):
        bw.qgemm(plain, quantize(square, columnwise=False), "dgrad")
    with pytest.raises(bw.Error, match=r"first operand: the rowwise copy is missing.*rowwise=True"):
        bw.qgemm(quantize(square, "fp8_e4m3", rowwise=False, hadamard=True), plain)
    with pytest.raises(bw.Error, match=r"first operand is rotated.*same hadamard"):
        bw.qgemm(rotated, plain, "wgrad")
    with pytest.raises(bw.Error, match=r"second operand is rotated.*hadamard=False"):
        bw.qgemm(rotated, rotated, "dgrad")
    with pytest.raises(bw.Error, match="only fprop adds a bias"):
        bw.qgemm(plain, plain, "wgrad", bias=normal(32))
    with pytest.raises(TypeError, match="found ndarray"):
        bw.qgemm(square, plain)
    plain.scale = plain.scale[:, :1]
    with pytest.raises(bw.Error, match=r"block scales .* must be uint8\[32, 2\]"):
        bw.qgemm(plain, rotated)
    plain.prepare_for_saving()
    with pytest.raises(bw.Error, match="restore_from_saved"):
        bw.qgemm(plain, rotated)
