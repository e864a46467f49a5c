"""Attention in graphs: each form runs as one step, and equals our own unfused operators."""

import json

import ml_dtypes
import numpy as np
import pytest
from onnx.helper import make_node
from support import make_model, normal, run_ort, run_ours, save, sqnr

import bitwright

BATCH, HEADS, LENGTH, SIZE = 2, 4, 45, 12
WIDTH = HEADS * SIZE
LOWEST = np.finfo(np.float32).min
CONSTANTS = {
    "heads": np.array([0, 0, -1, SIZE]),
    "merged": np.array([0, 0, -1]),
    "root": np.float32(SIZE**0.5),
    "zero": np.float32(0),
}


def split_heads(name, order=(0, 2, 1, 3)):
    return [
        make_node("Reshape", [name, "heads"], [f"{name}_4d"]),
        make_node("Transpose", [f"{name}_4d"], [f"{name}_heads"], perm=order),
    ]


PLAIN_HEADS = [*split_heads("q"), *split_heads("k", (0, 2, 3, 1)), *split_heads("v")]
PLAIN_FEED = {name: normal(BATCH, LENGTH, WIDTH, seed=i) for i, name in enumerate("qkv")}


def attention_nodes(masking=(), guard=False):
    """From q_heads, k_heads and v_heads to y. `masking` leads from "scaled" to "scores"."""
    guards = [make_node("IsNaN", ["p"], ["is_nan"]), make_node("Where", ["is_nan", "zero", "p"], ["safe"])]
    return [
        make_node("MatMul", ["q_heads", "k_heads"], ["product"]),
        make_node("Div", ["product", "root"], ["scaled"]),
        *masking,
        make_node("Softmax", ["scores" if masking else "scaled"], ["p"]),
        *(guards if guard else []),
        make_node("MatMul", ["safe" if guard else "p", "v_heads"], ["o"]),
        make_node("Transpose", ["o"], ["o_4d"], perm=[0, 2, 1, 3]),
        make_node("Reshape", ["o_4d", "merged"], ["y"]),
    ]


@pytest.fixture
def steps(cli, tmp_path):
    """The operators that run, apart from those that only rename."""

    def profile(model, feed):
        np.savez(tmp_path / "feed.npz", **feed)
        path = save(model, tmp_path / "model.onnx") if not isinstance(model, type(tmp_path)) else model
        done = cli("bench", path, "--input", tmp_path / "feed.npz", "--profile", "--json")
        ops = [step["op"] for step in json.loads(done.stdout)["steps"]]
        return [op for op in ops if op != "Reshape"]

    return profile


@pytest.fixture
def check(steps):
    """Asking for the probabilities as an output keeps the attention unfused."""

    def run(nodes, feed, constants=None, expected_steps=("Attention",)):
        constants = CONSTANTS | (constants or {})
        fused = make_model(nodes, feed, ["y"], constants)
        assert not expected_steps or steps(fused, feed) == list(expected_steps)
        (result,) = run_ours(fused, feed)
        for expected in (
            run_ours(make_model(nodes, feed, ["y", "p"], constants), feed),
            run_ort(fused, feed),
        ):
            np.testing.assert_array_equal(np.isnan(result), np.isnan(expected[0]))
            assert sqnr(np.nan_to_num(expected[0]), np.nan_to_num(result)) >= 120
        return result

    return run


def hidden_keys():
    """Causal, with one query that sees nothing."""
    hidden = ~np.tri(LENGTH, dtype=bool)
    hidden[7] = True
    return hidden


@pytest.mark.parametrize("guard", [False, True])
@pytest.mark.parametrize("penalty", [-1e9, LOWEST, -np.inf])
def test_added_masks_and_fully_masked_rows_give_what_the_graph_gives(check, penalty, guard):
    mask = np.where(hidden_keys(), penalty, 0).astype(np.float32)
    nodes = PLAIN_HEADS + attention_nodes([make_node("Add", ["mask", "scaled"], ["scores"])], guard)
    row = check(nodes, PLAIN_FEED | {"mask": mask}, expected_steps=["Attention"] * (not guard))[:, 7]
    if penalty == -np.inf:
        np.testing.assert_array_equal(row, np.full_like(row, 0 if guard else np.nan))
    else:
        np.testing.assert_allclose(row, PLAIN_FEED["v"].mean(1), atol=1e-6)


@pytest.mark.parametrize("fill", [-3, -1e4, LOWEST, -np.inf])
@pytest.mark.parametrize("selects_first", [False, True])
def test_scores_replaced_by_where(check, fill, selects_first):
    if selects_first:
        masking = [
            make_node("Where", ["flags", "scaled", "fill"], ["kept"]),
            make_node("Add", ["kept", "bias"], ["scores"]),
        ]
    else:
        masking = [
            make_node("Add", ["scaled", "bias"], ["biased"]),
            make_node("Where", ["flags", "fill", "biased"], ["scores"]),
        ]
    flags = hidden_keys() ^ selects_first
    flags[7, 3] ^= fill == -1e4  # a row of nothing else would show only how sums near 1e4 are rounded
    feed = PLAIN_FEED | {"flags": flags, "bias": normal(HEADS, 1, LENGTH)}
    check(
        PLAIN_HEADS + attention_nodes(masking),
        feed,
        {"fill": np.float32(fill)},
        ["Attention"] * bool(fill == -3),
    )


def test_two_masks_of_which_one_broadcasts_along_the_keys(check):
    masking = [make_node("Add", ["scaled", "a"], ["half"]), make_node("Add", ["half", "b"], ["scores"])]
    feed = PLAIN_FEED | {"a": normal(LENGTH, 1), "b": normal(BATCH, 1, 1, 1)}
    check(PLAIN_HEADS + attention_nodes(masking), feed, expected_steps=["Add", "Attention"])


def test_a_packed_projection_is_read_through_split_slice_and_gather(check):
    feed = {"qkv": normal(BATCH, LENGTH, 3 * WIDTH)}
    split = [make_node("Split", ["qkv"], list("qkv"), axis=-1, num_outputs=3)]
    by_split = check(split + PLAIN_HEADS + attention_nodes(), feed)

    bounds = {"b0": [0], "b1": [WIDTH], "b2": [-WIDTH], "b3": [2**40], "axis": [2]}
    slices = [make_node("Slice", ["qkv", f"b{i}", f"b{i + 1}", "axis"], [n]) for i, n in enumerate("qkv")]
    np.testing.assert_array_equal(check(slices + PLAIN_HEADS + attention_nodes(), feed, bounds), by_split)

    gathers = [
        make_node("Reshape", ["qkv", "five"], ["five_axes"]),
        make_node("Transpose", ["five_axes"], ["stack"], perm=[2, 0, 3, 1, 4]),
        make_node("Gather", ["stack", "i0"], ["q_heads"]),
        make_node("Gather", ["stack", "i1"], ["keys"]),
        make_node("Transpose", ["keys"], ["k_heads"], perm=[0, 1, 3, 2]),
        make_node("Gather", ["stack", "i2"], ["v_heads"]),
    ]
    constants = {"five": [0, 0, 3, HEADS, SIZE], "i0": 0, "i1": 1, "i2": -1}
    np.testing.assert_array_equal(check(gathers + attention_nodes(), feed, constants), by_split)


def test_repeated_heads_and_keys_transposed_in_three_axes(check):
    def repeat(name, result):
        return [
            *split_heads(name),
            make_node("Unsqueeze", [f"{name}_heads", "two"], [f"{name}_5d"]),
            make_node("Expand", [f"{name}_5d", "times"], [f"{name}_many"]),
            make_node("Reshape", [f"{name}_many", "all_heads"], [result]),
        ]

    keys = [
        make_node("Reshape", ["keys", "stack"], ["stacked"]),
        make_node("Transpose", ["stacked"], ["turned"], perm=[0, 2, 1]),
        make_node("Reshape", ["turned", "turned_heads"], ["k_heads"]),
    ]
    constants = {
        "two": [2],
        "times": [2, 1, 1],
        "all_heads": [BATCH, HEADS, LENGTH, SIZE],
        "stack": [-1, LENGTH, SIZE],
        "turned_heads": [BATCH, HEADS, SIZE, LENGTH],
    }
    feed = {"q": PLAIN_FEED["q"]} | {n: normal(BATCH, LENGTH, WIDTH // 2, seed=ord(n)) for n in "ab"}
    check(
        split_heads("q") + repeat("a", "keys") + repeat("b", "v_heads") + keys + attention_nodes(),
        feed,
        constants,
    )


def test_rearranging_that_strides_cannot_express_is_copied(check):
    shuffles = [
        node
        for name in "qkv"
        for node in (
            make_node("Transpose", [f"{name}_in"], [f"{name}_turned"], perm=[0, 2, 1]),
            make_node("Reshape", [f"{name}_turned", "sizes"], [name]),
        )
    ]
    feed = {f"{name}_in": array for name, array in PLAIN_FEED.items()}
    check(shuffles + PLAIN_HEADS + attention_nodes(), feed, {"sizes": [BATCH, LENGTH, WIDTH]})


def test_free_lengths_are_followed_from_run_to_run():
    declared = dict.fromkeys("qkv", (np.float32, ["batch", "length", WIDTH]))
    model = make_model(PLAIN_HEADS + attention_nodes(), declared, ["y"], CONSTANTS)
    session = bitwright.Session(model.SerializeToString())
    for batch, length in [(1, 300), (3, 1), (2, 17), (1, 300)]:
        feed = {name: normal(batch, length, WIDTH, seed=i) for i, name in enumerate("qkv")}
        assert sqnr(run_ort(model, feed)[0], session.run(None, feed)[0]) >= 120


@pytest.mark.parametrize("past", [0, 30])
def test_the_standard_operator_builds_no_causal_or_float_mask_and_repeats_no_head(steps, past):
    feed = {"q": normal(1, 6, 70, 8), "k": normal(1, 2, 70, 8, seed=1), "v": normal(1, 2, 70, 8, seed=2)}
    feed["mask"] = normal(70, 70 + past, seed=3) > -1
    if past:
        feed |= {"past_k": normal(1, 2, past, 8, seed=4), "past_v": normal(1, 2, past, 8, seed=5)}
    outputs = ["y", "all_k", "all_v"] if past else ["y"]
    model = make_model([make_node("Attention", list(feed), outputs, is_causal=1)], feed, outputs, opset=23)
    assert steps(model, feed) == ["Append", "Append"] * bool(past) + ["Attention"]
    k, v = (np.concatenate([feed[f"past_{n}"], feed[n]], 2) if past else feed[n] for n in "kv")
    expected = bitwright.attention(feed["q"], k, v, feed["mask"], causal=True)
    np.testing.assert_array_equal(run_ours(model, feed)[0], expected)


def test_shapes_that_do_not_agree_are_given():
    declared = {name: (np.float32, [1, name, WIDTH]) for name in "qkv"}
    model = make_model(PLAIN_HEADS + attention_nodes(), declared, ["y"], CONSTANTS)
    feed = {"q": normal(1, 3, WIDTH), "k": normal(1, 5, WIDTH), "v": normal(1, 6, WIDTH)}
    with pytest.raises(bitwright.Error, match=r"\[1, 4, 12, 5\].*\[1, 4, 6, 12\]"):
        run_ours(model, feed)


def test_attention_writes_the_codes_of_the_next_layer(steps):
    nodes = [*PLAIN_HEADS, *attention_nodes(), make_node("QuantizeLinear", ["y", "step", "point"], ["codes"])]
    constants = CONSTANTS | {"step": np.float32(1 / 128), "point": np.uint8(120)}
    model = make_model(nodes, PLAIN_FEED, ["codes"], constants)
    assert steps(model, PLAIN_FEED) == ["Attention"]
    (floats,) = run_ours(make_model(nodes[:-1], PLAIN_FEED, ["y"], CONSTANTS), PLAIN_FEED)
    np.testing.assert_array_equal(
        run_ours(model, PLAIN_FEED)[0], np.clip(np.rint(floats * 128) + 120, 0, 255)
    )


def to_bf16(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


@pytest.fixture
def split_plan(tmp_path):
    path = tmp_path / "split.toml"
    path.write_text('[[rule]]\npattern = "linear"\narithmetic = { split = true }\n')
    return path


def linear_nodes(source):
    return [make_node("MatMul", [source, "w"], ["xw"]), make_node("Add", ["xw", "b"], ["z"])]


@pytest.mark.parametrize("depth", [50, 256])
def test_the_split_linear_layer_gains_30_db_on_bf16(split_plan, depth):
    x, w, b = normal(3, 20, depth), normal(depth, 70, seed=1), normal(70, seed=2)
    model = make_model(linear_nodes("x"), {"x": x}, ["z"], {"w": w, "b": b})
    (result,) = run_ours(model, {"x": x}, plan=split_plan)
    exact = x.astype(np.float64) @ w + b
    assert sqnr(exact, result) >= sqnr(exact, to_bf16(x).astype(np.float64) @ to_bf16(w) + b) + 30
    x_low, w_low = to_bf16(x - to_bf16(x)).astype(np.float64), to_bf16(w - to_bf16(w)).astype(np.float64)
    assert sqnr((to_bf16(x) + x_low) @ (to_bf16(w) + w_low) - x_low @ w_low + b, result) >= 120
    (only_bias,) = run_ours(model, {"x": np.zeros_like(x)}, plan=split_plan)
    np.testing.assert_array_equal(only_bias, np.broadcast_to(b, only_bias.shape))


def test_attention_writes_the_split_operand(steps, split_plan, tmp_path):
    weights = {"w": normal(WIDTH, 20), "b": normal(20)}
    nodes = PLAIN_HEADS + attention_nodes() + linear_nodes("y")
    source = save(make_model(nodes, PLAIN_FEED, ["z"], CONSTANTS | weights), tmp_path / "source.onnx")
    bitwright.quantize(source, tmp_path / "split.onnx", plan=split_plan)
    assert steps(tmp_path / "split.onnx", PLAIN_FEED) == ["Attention", "Linear"]
    apart, _ = run_ours(
        make_model(nodes, PLAIN_FEED, ["z", "y"], CONSTANTS | weights), PLAIN_FEED, plan=split_plan
    )
    np.testing.assert_array_equal(run_ours(tmp_path / "split.onnx", PLAIN_FEED)[0], apart)
    assert sqnr(run_ort(tmp_path / "split.onnx", PLAIN_FEED)[0], apart) >= 100
