"""Ways of running that are faster than the plain one: bands of rows, codes from a norm, narrow attention."""

import ml_dtypes
import numpy as np
import pytest
from onnx.helper import make_node as node
from support import make_model, normal, run_ort, run_ours, save, sqnr
from transformer_support import Net, list_steps

import bitwright

F32 = np.float32


def block_model(shared_outputs=(), norm="LayerNormalization", bias_shape=(24,)):
    """A norm and a feed-forward block, whose residual is the norm's result, and then a norm and a layer."""
    affine = ["g", "b"] if norm == "LayerNormalization" else ["g"]
    nodes = [
        node(norm, ["x", *affine], ["n"]),
        node("MatMul", ["n", "w1"], ["h"]),
        node("Gelu", ["h"], ["a"]),
        node("MatMul", ["a", "w2"], ["o"]),
        node("Add", ["o", "n"], ["r"]),
        node("Add", ["r", "shift"], ["s"]),
        node(norm, ["s", *affine], ["m"]),
        node("MatMul", ["m", "w1"], ["y"]),
    ]
    weights = {"g": normal(24, seed=1), "b": normal(24, seed=2), "shift": normal(*bias_shape, seed=3)}
    weights |= {"w1": normal(24, 70, seed=4) / 5, "w2": normal(70, 24, seed=5) / 8}
    return make_model(nodes, {"x": (F32, ["batch", 37, 24])}, ["y", *shared_outputs], weights, opset=23)


@pytest.mark.parametrize("plan", ["float", "int8", "int4", "mxfp8"])
@pytest.mark.parametrize(
    "model",
    [block_model(), block_model(["a", "m"], "RMSNormalization"), block_model(bias_shape=(37, 24))],
    ids=["plain", "inner outputs", "a term for each position"],
)
def test_many_rows_give_the_bits_of_few(tmp_path, plan, model):
    path = save(model, tmp_path / "model.onnx")
    x = normal(90, 37, 24)
    one_by_one = bitwright.Session(path, plan=plan, threads=1)
    expected = [
        np.concatenate(parts)
        for parts in zip(*(one_by_one.run(None, {"x": s[None]}) for s in x), strict=True)
    ]
    for threads in (1, 2, 3):
        session = bitwright.Session(path, plan=plan, threads=threads)
        for batch in (90, 2, 64, 90, 43):
            for want, got in zip(expected, session.run(None, {"x": x[:batch]}), strict=True):
                np.testing.assert_array_equal(got, want[:batch])
    if plan == "float":
        assert sqnr(run_ort(model, {"x": x})[0], expected[0]) > 110


@pytest.mark.parametrize("norm", ["LayerNormalization", "RMSNormalization"])
def test_a_norm_writes_the_codes_that_the_layer_would_make(tmp_path, norm):
    x = normal(3, 37, 24)
    x[1, 5] = np.nan
    whole = save(block_model(["m"], norm), tmp_path / "whole.onnx")
    y, m = run_ours(whole, {"x": x}, plan="int8")
    last = make_model([node("MatMul", ["m", "w"], ["y"])], {"m": m}, ["y"], {"w": normal(24, 70, seed=4) / 5})
    np.testing.assert_array_equal(y, run_ours(save(last, tmp_path / "last.onnx"), {"m": m}, plan="int8")[0])
    assert np.isnan(y).any(axis=-1).sum() == 1
    without_floats = save(block_model([], norm), tmp_path / "codes.onnx")
    np.testing.assert_array_equal(y, run_ours(without_floats, {"x": x}, plan="int8")[0])


def attention_model(feed):
    nodes = [
        node("Transpose", ["k"], ["kt"], perm=[0, 1, 3, 2]),
        node("MatMul", ["q", "kt"], ["s"]),
        node("Add", ["s", "mask"], ["masked"]),
        node("Softmax", ["masked"], ["p"]),
        node("MatMul", ["p", "v"], ["y"]),
    ]
    return make_model(nodes, feed, ["y"])


def narrow_plan(folder, activations, pattern="attention"):
    path = folder / "plan.toml"
    rule = f'pattern = "{pattern}"\nactivations = {activations}\narithmetic = {{ narrow = true }}'
    path.write_text(f"version = 1\n[[rule]]\n{rule}\n")
    return path


def to_bf16(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float64)


def to_int8(x):
    scale = np.abs(x).max(-1, keepdims=True) / F32(127)
    return np.rint(x * (1 / scale)) * scale.astype(np.float64)


def to_uint8(x):
    low, high = np.minimum(x.min(-1, keepdims=True), 0), np.maximum(x.max(-1, keepdims=True), 0)
    scale = high / F32(255) - low / F32(255)
    zero = np.rint(-low / scale)
    return (np.clip(np.rint(x * (1 / scale)) + zero, 0, 255) - zero) * scale.astype(np.float64)


# A probability of 14 bits is at 80 dB or so. One of bf16's 8 bits is at 55, and `to_bf16` follows it.
@pytest.mark.parametrize(
    ("activations", "rounded"),
    [('"bf16"', to_bf16), ('{ format = "int8", per = "row" }', to_int8), ('"uint8"', to_uint8)],
)
@pytest.mark.parametrize(
    ("queries", "keys", "size", "value_size"), [(1, 9, 8, 8), (29, 63, 33, 71), (40, 1100, 64, 16)]
)
def test_narrow_attention(tmp_path, activations, rounded, queries, keys, size, value_size):
    feed = {"q": normal(2, 3, queries, size) / F32(size**0.5), "k": normal(2, 3, keys, size, seed=1)}
    feed |= {"v": normal(2, 3, keys, value_size, seed=2)}
    feed["mask"] = np.where(np.tri(queries, keys, keys - queries), 0, -np.inf).astype(F32)
    q, k, v = (rounded(feed[name]) for name in "qkv")
    scores = q @ k.swapaxes(-1, -2) + feed["mask"]
    p = np.exp(scores - scores.max(-1, keepdims=True))
    plain = p @ v / p.sum(-1, keepdims=True)

    path = tmp_path / "small.onnx"
    bitwright.quantize(
        save(attention_model(feed), tmp_path / "model.onnx"), path, plan=narrow_plan(tmp_path, activations)
    )
    (y,) = run_ours(path, feed, threads=1)
    np.testing.assert_array_equal(y, run_ours(path, feed, threads=3)[0])
    assert sqnr(plain, run_ort(path, feed)[0]) > 105
    assert sqnr(plain, y) > (52 if rounded is to_bf16 else 65)
    if rounded is to_bf16 and keys <= 64:  # one block of keys, whatever the cache's size
        assert sqnr(to_bf16(p) @ v / p.sum(-1, keepdims=True), y) > 75


@pytest.mark.parametrize("activations", ['"bf16"', '"uint8"'])
def test_one_narrow_attention_after_another(tmp_path, activations):
    net = Net()
    x = net.input("x", 2, 9, 16, free=[0, 1])
    for layer in range(3):
        x = net.Add(x, net.attend(*(net.heads(net.linear(f"{n}{layer}", x, 16, 16), 2, 8) for n in "qkv")))
    path = net.save(tmp_path, x)
    (y,) = run_ours(path, net.feed, plan=narrow_plan(tmp_path, activations))
    assert 40 < sqnr(run_ort(path, net.feed)[0], y) < 80


@pytest.mark.parametrize(
    ("activations", "pattern", "message"),
    [('"mxfp4"', "attention", "needs activations of"), ('"bf16"', "linear", "only attention can be narrow")],
)
def test_what_cannot_be_narrow_is_refused(tmp_path, activations, pattern, message):
    with pytest.raises(bitwright.Error, match=rf"plan\.toml:5: .*{message}"):
        run_ours(
            save(block_model(), tmp_path / "model.onnx"), {}, plan=narrow_plan(tmp_path, activations, pattern)
        )


@pytest.mark.parametrize("target", [[2, 3, 10, 8], [3, 2, 10, 8], [2, 6, 5, 8], [2, 3, 20, 4]])
def test_attention_writes_through_a_reshape_before_its_transpose(tmp_path, cli, target):
    net = Net()
    x = net.input("x", 1, 10, 20)
    q, k, v = (net.heads(net.linear(name, x, 20, 48), 6, 8) for name in "qkv")
    heads = net.MatMul(net.Softmax(net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2])), axis=-1), v)
    path = net.save(tmp_path, net.Transpose(net.Reshape(heads, target), perm=[0, 2, 1, 3]))
    net.check(path)
    steps = list_steps(cli, path, tmp_path / "input.npz")
    assert (steps["Linear"], steps["Attention"], steps["Transpose"]) == (1, 1, 0)
