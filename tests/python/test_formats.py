"""The number formats, against upstream's vectors, ml_dtypes and NumPy."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import bitwright
from bitwright import Quantizer

VECTORS = Path(__file__).parents[1] / "data" / "formats"
NAMES = [info.name for info in bitwright.formats()]
f32 = np.float32


def load(name):
    return dict(np.load(VECTORS / f"{name}.npz"))


def quantize(x, format, **options):
    return Quantizer(format, columnwise=False, **options).quantize(x)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, f32)


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    assert_array_equal(actual.view(f"u{actual.itemsize}"), expected.view(f"u{actual.itemsize}"))


def unpack(data, bits, columns):
    """The codes in rows of packed bytes."""
    stream = np.unpackbits(data.view(np.uint8), axis=1, bitorder="little")[:, : columns * bits]
    return stream.reshape(len(data), columns, bits) @ (1 << np.arange(bits))


def options_in(vectors, file, name):
    element = "e5m2" if vectors.get(f"{name}_e5m2") else "e4m3"
    options = {"block": vectors[f"{name}_tile"].tolist()} if f"{name}_tile" in vectors else {}
    if file.startswith("nvfp4"):
        return options | {"format": "nvfp4", "hadamard": bool(vectors[f"{name}_rht"])}
    if file.startswith("mxfp8"):
        return {"format": f"mxfp8_{element}", "scale_rule": "ceil"}
    return options | {"format": f"fp8_{element}", "scale": "pow2" if vectors["pow2"] else "f32"}


@pytest.mark.parametrize(
    "file",
    sorted(path.stem for glob in ["nvfp4*", "mxfp8*", "fp8_c*", "fp8_b*"] for path in VECTORS.glob(glob)),
)
def test_codes_and_scales_are_transformer_engines(file):
    vectors = load(file)
    names = [name for name in vectors if f"{name}_codes_t" in vectors]
    assert names
    for name in names:
        x = vectors[name].astype(ml_dtypes.bfloat16 if vectors.get(f"{name}_bf16") else f32)
        q = Quantizer(**options_in(vectors, file, name)).quantize(x)
        parts = {"codes": q.data, "scale": q.scale, "codes_t": q.data_t, "scale_t": q.scale_t}
        if file.startswith("nvfp4"):
            parts |= {"amax_row": q.amax_row, "amax_col": q.amax_col}
        for suffix, part in parts.items():
            assert_array_equal(part, vectors[f"{name}_{suffix}"], f"{name}_{suffix}", strict=True)


@pytest.mark.parametrize("name", ["mxfp8_e4m3", "mxfp8_e5m2"])
def test_the_default_mx_rule_is_ocps(name):
    vectors = load(name)
    q = quantize(vectors["x"], name)
    assert_array_equal(q.data, vectors["x_ocp_codes"])
    assert_array_equal(q.scale, vectors["x_ocp_scale"])


@pytest.mark.parametrize("element", ["e4m3", "e5m2"])
@pytest.mark.parametrize("grouping", [{"per": "row"}, {"block": 16}])
def test_fp8_scale_rules(element, grouping):
    vectors = load("fp8_scale_rule")
    rules = {"": {}, "_pow2": {"scale": "pow2"}, "_eps": {"amax_epsilon": float(vectors["eps"])}}
    for suffix, options in rules.items():
        q = quantize(vectors["amax"][:, None], f"fp8_{element}", **grouping, **options)
        assert_same_bits(q.scale.ravel(), vectors[f"{element}{suffix}_decode"])


def test_the_rotation_is_transformer_engines_and_pads_with_zeros():
    vectors = load("nvfp4_1x16_rht")
    rotate = Quantizer("f32", hadamard=True).quantize
    assert_array_equal(rotate(vectors["x"]).data_t.view(f32), vectors["x_rotated_t"])
    ragged = vectors["x"][:21]
    assert_array_equal(rotate(ragged).data_t, rotate(np.pad(ragged, [(0, 11), (0, 0)])).data_t)


def first_draws_bytes(seed, rows, columns):
    """Stochastic rounding's random bytes, which must not change between versions."""

    def mix(bits):
        bits = bits + np.uint64(0x9E3779B97F4A7C15)
        bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        return bits ^ bits >> np.uint64(31)

    keys = mix(mix(mix(np.array([seed], np.uint64))) + np.arange(rows, dtype=np.uint64)).astype(np.uint32)
    bits = keys[:, None] + np.arange(columns, dtype=np.uint32) * np.uint32(0x9E3779B9)
    bits = (bits ^ bits >> 16) * np.uint32(0x7FEB352D)
    return (bits ^ bits >> 15) * np.uint32(0x846CA68B) >> 24


def test_stochastic_rounding_is_transformer_engines():
    vectors = load("e2m1_stochastic")
    rows, columns = len(vectors["x"]), 4096
    # Each row repeats one input, so that some column draws its byte. A 6 in each block makes the scales 1.
    x = np.repeat(vectors["x"].clip(-7.9, 7.9)[:, None], columns, axis=1)
    x[:, ::32] = 6
    has_byte = first_draws_bytes(7, rows, columns) == vectors["random_byte"][:, None]
    has_byte[:, ::32] = False
    assert has_byte.any(axis=1).all()
    rounded = quantize(x, "mxfp4", rounding="stochastic", seed=7).dequantize()
    assert_array_equal(rounded[np.arange(rows), has_byte.argmax(axis=1)], vectors["value"])


@pytest.mark.parametrize("name", ["nvfp4", "fp8_e5m2", "int4", "bf16"])
def test_stochastic_rounding_is_unbiased(name):
    x = np.tile(normal(1, 32), (4096, 1))
    x[:, ::16] = 4  # so that nothing saturates
    nearest_error = np.abs(quantize(x, name).dequantize() - x).max()
    mean = quantize(x, name, rounding="stochastic").dequantize().mean(axis=0, dtype=np.float64)
    assert np.abs(mean - x[0]).max() < 0.1 * nearest_error


@pytest.mark.parametrize("file", ["pack_ordinary", "pack_wide", "pack_edge"])
def test_tiles_are_tenstorrents(file):
    vectors = load(file)
    halves = vectors["bf16_host"].view(ml_dtypes.bfloat16)
    cases = [key.removesuffix("_words") for key in vectors if key.endswith("_words")]
    assert len(cases) == 13
    for case in cases:
        quantizer = Quantizer(f"bfloat{case[3]}_b", columnwise=False, packer=case[5:])
        q = quantizer.quantize(halves if "dev16" in case else vectors["x"])
        assert_array_equal(q.to_tiles().view(np.uint32), vectors[f"{case}_words"], case)
        assert_same_bits(q.dequantize("float32"), vectors[f"{case}_dec"])
        read = quantizer.from_tiles(vectors[f"{case}_words"].tobytes(), halves.shape)
        assert_same_bits(read.dequantize("float32"), vectors[f"{case}_dec"])
    for packer in ["host", "dev32"]:
        assert_array_equal(
            quantize(vectors["x"], "bf16", packer=packer).data.view(np.uint16), vectors[f"bf16_{packer}"]
        )
    assert_same_bits(quantize(vectors["x"], "f32", packer="dev32").dequantize(), vectors["x"])


@pytest.mark.parametrize(("name", "dtype"), [("f32", f32), ("bf16", ml_dtypes.bfloat16)])
def test_each_matrix_of_a_batch_is_padded_to_tiles_of_four_faces(name, dtype):
    x = normal(3, 40, 17).astype(dtype)
    faces = np.pad(x, [(0, 0), (0, 24), (0, 15)]).reshape(6, 2, 16, 2, 16).transpose(0, 1, 3, 2, 4)
    tiles = quantize(x, name).to_tiles()
    assert tiles.tobytes() == faces.tobytes()
    assert_same_bits(Quantizer(name).from_tiles(tiles, x.shape).dequantize(dtype), x)
    with pytest.raises(bitwright.Error, match="takes 6 tiles"):
        Quantizer(name).from_tiles(tiles[:5], x.shape)


def codes_ties_and_neighbours(dtype):
    """Every finite value of the type, the ties between them, and the floats on either side of both."""
    bits = ml_dtypes.finfo(dtype).bits
    with np.errstate(invalid="ignore"):
        values = np.arange(1 << bits, dtype=f"u{np.dtype(dtype).itemsize}").view(dtype).astype(np.float64)
    values = np.unique(np.abs(values[np.isfinite(values)]))
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2]).astype(f32)
    points = np.concatenate([points, np.nextafter(points, f32(0)), np.nextafter(points, f32(np.inf))])
    return np.concatenate([points, -points])


ELEMENTS = {
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e3m4": ml_dtypes.float8_e3m4,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
}


@pytest.mark.parametrize(("element", "dtype"), ELEMENTS.items())
def test_every_code_and_tie_agrees_with_ml_dtypes(element, dtype):
    info = ml_dtypes.finfo(dtype)
    points = codes_ties_and_neighbours(dtype)
    x = np.full((len(points), 64), info.max, f32)  # which makes every scale 1
    x[:, 1::2] = points[:, None]
    q = quantize(x, "mxfp4", element=element)
    assert (q.scale == 127).all()
    assert_array_equal(unpack(q.data, info.bits, 64), x.astype(dtype).view(np.uint8))
    assert_same_bits(q.dequantize(), x.astype(dtype).astype(f32))


@pytest.mark.parametrize(
    ("element", "dtype"), [item for item in ELEMENTS.items() if "float8" in str(item[1])]
)
def test_every_byte_decodes_as_in_ml_dtypes(element, dtype):
    q = quantize(np.zeros((1, 256), f32), "fp8_e4m3", element=element)
    q.data[...] = np.arange(256)
    assert_array_equal(q.dequantize(), q.data.view(dtype).astype(f32))


def test_every_e8m0_scale_agrees_with_ml_dtypes():
    q = quantize(np.ones((256, 1), f32), "mxint8")
    q.scale[:, 0] = np.arange(256)
    assert_array_equal(q.dequantize(), q.scale.view(ml_dtypes.float8_e8m0fnu).astype(f32))


@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_sixteen_bit_floats_agree_with_ml_dtypes_and_overflow(name, dtype):
    beyond = [65519.996, 65520, 3.4e38, -3.4e38, np.inf, -np.inf, np.nan]
    x = np.concatenate([codes_ties_and_neighbours(dtype), f32(beyond)])[None]
    with np.errstate(over="ignore"):
        expected = x.astype(dtype)
    q = quantize(x, name)
    assert_same_bits(q.data.view(dtype), expected)
    assert_same_bits(q.dequantize(), expected.astype(f32))


def test_tf32_rounds_as_float16_does_over_float32s_range():
    x = codes_ties_and_neighbours(np.float16)
    x = x[None, np.abs(x) >= 2.0**-14]
    for factor in [f32(1), f32(2.0**100), f32(2.0**-100)]:
        assert_same_bits(quantize(x * factor, "tf32").dequantize(), x.astype(np.float16).astype(f32) * factor)


def test_deliberate_differences_from_ml_dtypes():
    assert quantize(f32([[1e6, -np.inf]]), "fp8_e4m3", scale="none").dequantize().tolist() == [[448, -448]]
    assert quantize(f32([[1e6, -np.inf]]), "fp8_e5m2", scale="none").dequantize().tolist() == [
        [57344, -57344]
    ]
    assert quantize(f32([[511, 1]]), "mxfp8_e4m3").dequantize().tolist() == [[448, 1]]
    assert unpack(quantize(f32([[6, -0.0, -0.1]]), "nvfp4").data, 4, 3).tolist() == [[7, 0, 8]]


@pytest.mark.parametrize(
    ("options", "bits", "block"),
    [
        ({"format": "int16"}, 16, 128),
        ({"format": "int8"}, 8, 128),
        ({"format": "int4"}, 4, 32),
        ({"format": "int4", "element": "int3", "block": 64}, 3, 64),
        ({"format": "int4", "element": "int11"}, 11, 32),
    ],
)
def test_symmetric_integers_round_to_even(options, bits, block):
    top = 2 ** (bits - 1) - 1
    halves = np.arange(-2 * top, 2 * top + 1, dtype=f32) / 2
    ties = np.where(
        np.arange(128) % 2, np.resize(halves, (len(halves) // 32 + 1, 64)).repeat(2, axis=1), f32(top)
    )
    x = np.concatenate([ties, normal(5, 128)])
    blocks = x.reshape(len(x), -1, block)
    scale = np.abs(blocks).max(axis=2, keepdims=True) / f32(top)
    codes = np.rint(blocks * (1 / scale))
    q = quantize(x, **options)
    assert_array_equal(q.scale.ravel(), scale.ravel())
    assert_array_equal(unpack(q.data, bits, 128), codes.reshape(x.shape).astype(int) % 2**bits)
    assert_array_equal(q.dequantize(), (codes * scale).reshape(x.shape))


def test_mxint8_counts_in_sixty_fourths():
    x = normal(9, 32)
    exponent = np.floor(np.log2(np.abs(x).max(axis=1, keepdims=True)))
    q = quantize(x, "mxint8")
    assert_array_equal(q.scale, exponent + 127)
    assert_array_equal(q.data.view(np.int8), np.rint(x * 2 ** (6 - exponent)).clip(-127, 127))
    assert_array_equal(q.dequantize(), q.data.view(np.int8) * 2 ** (exponent - 6))


def test_the_signed_rule_gives_the_peak_the_lowest_code():
    x = normal(50, 32)
    scale = np.take_along_axis(x, np.abs(x).argmax(axis=1)[:, None], axis=1) / -8
    assert_array_equal(
        quantize(x, "int4", scale_rule="signed").dequantize(), np.rint(x * (1 / scale)).clip(-8, 7) * scale
    )


@pytest.mark.parametrize(("name", "lowest"), [("int8", -128), ("int16", -32768)])
@pytest.mark.parametrize("symmetric", [False, True])
def test_torchaos_integer_rules(name, lowest, symmetric):
    x = (normal(40, 50) + 0.7) * np.logspace(-4, 3, 40, dtype=f32)[:, None]
    low, high = x.min(axis=1, keepdims=True).clip(max=0), x.max(axis=1, keepdims=True).clip(min=0)
    steps = f32(-2 * lowest - 1)
    scale = (np.maximum(-low, high) / (steps / 2) if symmetric else (high - low) / steps).clip(
        min=f32(2**-12)
    )
    zero = 0 if symmetric else lowest - np.rint(low / scale)
    codes = (np.rint(x * (1 / scale)) + zero).clip(lowest, -lowest - 1)
    q = quantize(x, name, scale_rule="torchao", symmetric=symmetric, min_scale=2**-12)
    assert_array_equal(q.data.view(name), codes)
    assert_array_equal(q.dequantize(), (codes - zero) * scale)


@pytest.mark.parametrize("info", bitwright.formats(), ids=NAMES)
def test_a_format_takes_the_bits_that_it_lists(info):
    q = quantize(normal(2, 65536), info.name)
    size = q.data.nbytes + (0 if q.scale is None else q.scale.nbytes)
    assert 8 * size / (2 * 65536) == pytest.approx(info.bits, abs=1e-3)


VARIANTS = ["nvfp4 block=[16,16]", "nvfp4 per=row", "fp8_e4m3 block=128 scale=pow2", "mxfp4 scale_rule=ceil"]


@pytest.mark.parametrize("name", NAMES + VARIANTS)
def test_zeros_and_extreme_maxima(name):
    x = normal(3, 160).clip(-3, 3)
    x[1], x[2, :128] = 0, 0
    assert not quantize(np.zeros_like(x), name).dequantize().any()
    usual_error = np.abs(quantize(x, name).dequantize() - x).max()
    for exponent in [0] if name == "f16" else [-149, -135, -110, 0, 125]:
        q = quantize(np.ldexp(x, exponent), name)
        y = q.dequantize()
        assert q.scale is None or np.isfinite(q.scale).all()
        assert np.isfinite(y).all()
        assert not y[x == 0].any()
        if exponent >= -110:
            assert np.abs(np.ldexp(y, -exponent) - x).max() <= 1.01 * usual_error


def test_nvfp4_keeps_its_size_where_the_outer_multiplier_is_capped():
    x = f32([[1e-37, -5e-38]])
    np.testing.assert_allclose(quantize(x, "nvfp4").dequantize(), x, rtol=0.07)


@pytest.mark.parametrize("name", NAMES + VARIANTS)
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf])
def test_a_value_that_is_not_finite_is_never_lost(name, bad):
    for column in [0, 15, 16, 70, 4099]:
        x = normal(2, 4100)
        x[1, column] = bad
        q = Quantizer(name).quantize(x)
        for y in [q.dequantize(), q.dequantize(columnwise=True)]:
            assert not np.isfinite(y[1, column])
            assert np.isinf(bad) or name == "bfloat2_b" or np.isnan(y[1, column])


@pytest.mark.parametrize("name", ["mxfp4", "mxint8", "int4"])
def test_a_nan_spoils_only_its_own_block(name):
    x = normal(2, 96)
    expected = quantize(x, name).dequantize()
    x[1, 40] = expected[1, 32:64] = np.nan
    assert_array_equal(quantize(x, name).dequantize(), expected)


@pytest.mark.parametrize("name", NAMES)
def test_ragged_and_empty_shapes_are_as_if_padded_with_zeros(name):
    x = normal(3, 37)
    padded = quantize(np.pad(x, [(0, 0), (0, 27)]), name).dequantize()
    assert_array_equal(quantize(x, name).dequantize(), padded[:, :37])
    for shape in [(0, 5), (5, 0)]:
        assert Quantizer(name).quantize(np.zeros(shape, f32)).dequantize().shape == shape


@pytest.mark.parametrize(
    ("spelling", "message"),
    [
        ("mxfp5", 'unknown format "mxfp5"; did you mean "mxfp4"'),
        ("mxfp4 scale_rul=ceil", 'unknown key "scale_rul"; did you mean "scale_rule"'),
        ("mxfp4 scale_rule=ciel", 'did you mean "ceil"'),
        ("mxfp4 element=e9m2", 'unknown element "e9m2"'),
        ("int4 element=int1", 'unknown element "int1"'),
        ("mxfp4 element=e8m7", "too wide a range"),
        ("mxfp4 block=[4,16]", '"block" must be'),
        ("mxfp4 block=0", 'needs a "block"'),
        ("mxfp4 per=tensor", "only block scales"),
        ("mxfp4 scale=none", "cannot hold NaN"),
        ("mxint8 symmetric=false", "a zero point needs"),
        ("nvfp4 block=[16,16] per=row", "tiles span rows"),
        ("nvfp4 seed=3", "rounds to nearest"),
        ("nvfp4 scale_rule=ceil", "is for MX formats"),
        ("nvfp4 packer=host", "is for Tenstorrent's"),
        ("fp8_e4m3 scale_rule=torchao", "is for integers"),
        ("fp8_e4m3 min_scale=1", "amax_epsilon"),
        ("uint8 scale_rule=signed", "needs symmetric"),
        ("bf16 block=32", "bf16 has no scales"),
        ("bfloat8_b block=32", "fixed by the device"),
        ("bfloat2_b packer=dev32", "dev32_precise"),
    ],
)
def test_settings_that_make_no_sense_are_refused(spelling, message):
    with pytest.raises(bitwright.Error, match=message):
        Quantizer(spelling)
