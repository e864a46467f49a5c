"""bitwright.attention, against float64."""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from support import normal, sqnr

import bitwright

LOWEST = np.finfo(np.float32).min


def reference(q, k, v, mask=None, scale=None, causal=False):
    q, k, v = (np.asarray(x, np.float64) for x in (q, k, v))
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = q @ k.swapaxes(-1, -2) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask.astype(np.float64)
    if causal:
        queries, keys = scores.shape[-2:]
        scores = np.where(np.tri(queries, keys, keys - queries, dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ v


def operands(batch=2, heads=4, queries=37, keys=53, size=24, value_size=None, key_heads=None):
    return (
        normal(batch, heads, queries, size, seed=1),
        normal(batch, key_heads or heads, keys, size, seed=2),
        normal(batch, key_heads or heads, keys, value_size or size, seed=3),
    )


def random_case(random):
    """Mostly small and odd; now and then past a block of queries or of keys."""

    def length(usual, rare):
        return int(random.integers(1, rare if random.random() < 0.3 else usual))

    batch, key_heads, group = (int(n) for n in random.integers(1, 3, 3))
    queries, keys = length(5 if random.random() < 0.3 else 30, 260), length(70, 700)
    arrays = operands(batch, key_heads * group, queries, keys, length(40, 140), length(40, 140), key_heads)
    orders = [random.permutation(4) if random.random() < 0.3 else np.arange(4) for _ in arrays]
    arrays = [x.transpose(o).copy().transpose(np.argsort(o)) for x, o in zip(arrays, orders, strict=True)]
    shape = [n if random.random() < 0.7 else 1 for n in (batch, key_heads * group, queries, keys)]
    shape = shape[random.integers(4) :]
    hidden = (random.random(shape) < 0.2) | (np.arange(shape[-1]) > random.integers(2 * keys))
    addend = np.where(hidden, -np.inf, random.standard_normal(shape)).astype(np.float32)
    mask = [None, addend, addend.astype(ml_dtypes.bfloat16), ~hidden][random.integers(4)]
    if mask is not None and random.random() < 0.3:
        mask = np.asfortranarray(mask)
    return (*arrays, mask, None if random.random() < 0.7 else 0.1, random.random() < 0.4)


def check_random_cases():
    random = np.random.default_rng(0)
    for trial in range(60):
        case = random_case(random)
        assert sqnr(reference(*case), bitwright.attention(*case)) >= 105, trial


def test_random_shapes_strides_and_masks():
    check_random_cases()


@pytest.mark.parametrize("isa", ["avx2", "portable"])
def test_lower_instruction_sets(isa):
    code = "import test_attention; test_attention.check_random_cases()"
    environment = os.environ | {"BITWRIGHT_ISA": isa, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


def test_a_packed_projection_and_reversed_rows_are_read_in_place():
    q, k, v = normal(2, 70, 3, 4, 16).transpose(2, 0, 3, 1, 4)
    assert sqnr(reference(q, k, v), bitwright.attention(q, k, v)) >= 105
    q, k, v = (x[:, ::-1, ::-1] for x in (q, k, v))
    assert sqnr(reference(q, k, v, causal=True), bitwright.attention(q, k, v, causal=True)) >= 105


@pytest.mark.parametrize("size", [24, 64, 150])
def test_one_token_against_a_cache_sees_all_of_it(size):
    q, k, v = operands(queries=600, keys=600, heads=6, key_heads=2, batch=1, size=size)
    last = bitwright.attention(q[:, :, -1:], k, v, causal=True)
    assert sqnr(reference(q[:, :, -1:], k, v), last) >= 105


@pytest.mark.parametrize("penalty", [-1e4, -1e9, LOWEST, -np.inf])
def test_every_usual_penalty_equals_leaving_the_keys_out(penalty):
    q, k, v = operands(keys=600)
    for kept in (slice(0, 41), slice(530, 600)):
        mask = np.full(600, penalty, np.float32)
        mask[kept] = 0
        assert sqnr(reference(q, k[:, :, kept], v[:, :, kept]), bitwright.attention(q, k, v, mask)) >= 105


def test_a_query_that_sees_no_key_gives_zeros():
    q, k, v = operands()
    allowed = np.ones((37, 53), bool)
    allowed[5] = False
    for mask in (allowed, np.where(allowed, 0, -np.inf)):
        result = bitwright.attention(q, k, v, mask)
        assert not result[:, :, 5].any()
        assert sqnr(reference(q, k, v, allowed), result) >= 105
    np.testing.assert_array_equal(bitwright.attention(q, k[:, :, :0], v[:, :, :0]), np.zeros_like(q))


def test_nan_reaches_the_queries_that_see_it():
    q, k, v = operands(keys=300)
    q[0, 1, 3, 0] = k[1, 2, 280, 5] = np.nan
    expected = np.zeros(q.shape, bool)
    expected[0, 1, 3] = expected[1, 2] = True
    np.testing.assert_array_equal(np.isnan(bitwright.attention(q, k, v)), expected)


def test_large_scores_do_not_overflow():
    q, k, v = operands(keys=700)
    k *= np.linspace(1, 30, 700, dtype=np.float32)[:, None]
    assert sqnr(reference(q, k, v), bitwright.attention(q, k, v)) >= 95  # the scores' own rounding


def test_bits_do_not_depend_on_threads_batch_mates_or_hidden_padding():
    q, k, v = operands(queries=150, keys=300)
    before = bitwright.get_threads()
    try:
        results = []
        for threads in (1, 3):
            bitwright.set_threads(threads)
            results.append(bitwright.attention(q, k, v, np.arange(300) < 270))
    finally:
        bitwright.set_threads(before)
    np.testing.assert_array_equal(*results)
    np.testing.assert_array_equal(results[0][1:], bitwright.attention(q[1:], k[1:, :, :270], v[1:, :, :270]))


def test_merged_heads_and_the_split_operand():
    q, k, v = operands(value_size=10)
    merged = bitwright.attention(q, k, v).transpose(0, 2, 1, 3).reshape(2, 37, 40)
    np.testing.assert_array_equal(bitwright.attention(q, k, v, output="merged"), merged)
    high = merged.astype(ml_dtypes.bfloat16).astype(np.float32)
    low = (merged - high).astype(ml_dtypes.bfloat16).astype(np.float32)
    tail = np.broadcast_to(np.eye(1, 8, dtype=np.float32), (2, 37, 8))
    expected = np.concatenate([high, high, low, tail], -1)
    np.testing.assert_array_equal(bitwright.attention(q, k, v, output="split"), expected)


def test_results_do_not_share_memory():
    q, k, v = operands()
    results = [bitwright.attention(q, k, v * n) for n in (1, 2, 4, 8, 16)]
    for n, result in enumerate(results):
        np.testing.assert_array_equal(result, results[0] * 2**n)


def test_other_floats_become_float32_and_empty_operands_work():
    q, k, v = operands()
    half = [x.astype(np.float16) for x in (q, k, v)]
    assert sqnr(reference(*half), bitwright.attention(*half)) >= 105
    np.testing.assert_array_equal(bitwright.attention(q.astype(">f8"), k, v), bitwright.attention(q, k, v))
    assert bitwright.attention(q[:, :, :0], k, v).shape == (2, 4, 0, 24)
    assert bitwright.attention(q[:0], k[:0], v[:0]).shape == (0, 4, 37, 24)


Q, K, V = operands()


@pytest.mark.parametrize(
    ("changes", "fragments"),
    [
        ({"q": Q[0]}, ["[batch, heads, length, head size]", "[4, 37, 24]"]),
        ({"k": K[..., :20]}, ["head size", "[2, 4, 37, 24]", "[2, 4, 53, 20]"]),
        ({"v": V[:, :, :50]}, ["k and v", "[2, 4, 50, 24]"]),
        ({"k": K[:, :3], "v": V[:, :3]}, ["multiple", "[2, 3, 53, 24]"]),
        ({"q": Q[:1]}, ["batches", "[1, 4, 37, 24]"]),
        ({"q": Q.astype(np.int32)}, ["float32", "int32"]),
        ({"mask": np.zeros((37, 52), np.float32)}, ["[37, 52]", "[2, 4, 37, 53]"]),
        ({"mask": np.ones(53, np.int64)}, ["boolean", "int64"]),
        ({"scale": np.nan}, ["scale"]),
        ({"output": "flat"}, ["merged", "flat"]),
    ],
)
def test_bad_input_is_refused_with_the_reason_that_supported_gives(changes, fragments):
    arguments = {"q": Q, "k": K, "v": V} | changes
    support = bitwright.attention.supported(**arguments)
    assert not support
    assert all(fragment in support.reason for fragment in fragments), support.reason
    with pytest.raises(bitwright.Error) as error:
        bitwright.attention(**arguments)
    assert support.reason in str(error.value)
    assert bitwright.attention.supported(Q, K, V)
