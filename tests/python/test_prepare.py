"""A plan's [prepare] table changes the written graph and its weights, and not what they compute."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from quantized import write_plan
from support import run_ours, sqnr
from transformer_support import PREPARE, Net, list_steps

import bitwright

TOKENS = 5


def prepared(folder, net, outputs, toml):
    """The written file's weights and path, once it is known to compute what the source does."""
    source, path = net.save(folder, *outputs), folder / "prepared.onnx"
    bitwright.quantize(source, path, plan=write_plan(folder, toml), eval=[net.feed])
    onnx.checker.check_model(path, full_check=True)
    net.check(source, path)
    return [numpy_helper.to_array(each) for each in onnx.load(path).graph.initializer], path


def holds(weights, expected):
    return any(np.array_equal(each, expected) for each in weights)


def block(net, size=32, width=None, packed=False, free=()):
    """Returns the result, and the rotated keys. `width` channels of each head turn."""
    width = width or size
    x = net.input("x", 2, TOKENS, 48, free=free)
    tables = [net.input(name, TOKENS, width, free=[0] * (1 in free)) for name in ("cos", "sin")]
    if packed:
        q, k, v = net.Split(net.linear("qkv", x, 48, 4 * size), [2 * size, size, size], axis=-1, outputs=3)
    else:
        q, k, v = (net.linear(name, x, 48, n * size) for name, n in zip("qkv", (2, 1, 1), strict=True))

    def turn(heads):
        if width == size:
            return net.rotate_half(heads, *tables, size)
        turned = net.rotate_half(net.cut(heads, 0, width), *tables, width)
        return net.Concat(turned, net.cut(heads, width, size), axis=-1)

    q = turn(net.heads(net.rms_norm(q, 2 * size), 2, size))
    k = turn(net.LayerNormalization(net.heads(k, 1, size), net.random(size), net.random(size) / 2))
    y = net.attend(q, net.Expand(k, [1, 2, 1, 1]), net.heads(v, 1, size))
    x = net.Add(x, net.linear("out", y, 2 * size, 48))
    gate, up = net.linear("gate", x, 48, 64, bias=False), net.linear("up", x, 48, 64)
    return net.Add(x, net.linear("down", net.Mul(net.silu(gate), up), 64, 48)), k


def paired(size, width):
    return [*np.arange(width).reshape(2, -1).T.ravel(), *range(width, size)]


@pytest.mark.parametrize("rope", ["pairs", "matrix"])
@pytest.mark.parametrize(("size", "width", "packed"), [(32, 32, False), (64, 64, True), (48, 32, False)])
def test_rope_is_paired_by_permuting_weights(tmp_path, rope, size, width, packed):
    net = Net()
    y, _ = block(net, size, width, packed, free=(0, 1))
    weights, _ = prepared(tmp_path, net, [y], f'[prepare]\nrope = "{rope}"')
    order = [head * size + i for head in range(3) for i in paired(size, width)]
    if packed:
        assert holds(weights, net.weights["qkv.weight"][:, order + list(range(3 * size, 4 * size))])
    else:
        assert holds(weights, net.weights["q.weight"][:, order[: 2 * size]])
        assert holds(weights, net.weights["k.bias"][order[:size]])
        assert holds(weights, net.weights["v.weight"])
    assert holds(weights, np.kron(np.eye(16), [[0, 1], [-1, 0]])) == (rope == "matrix")


def test_rope_is_paired_in_a_projection_that_is_split_by_heads(tmp_path):
    net = Net()
    tables = [net.input(name, TOKENS, 8) for name in ("cos", "sin")]
    packed = net.Reshape(net.linear("qkv", net.input("x", 2, TOKENS, 16), 16, 48), [0, 0, 2, 3, 8])
    parts = net.Split(net.Transpose(packed, perm=[3, 0, 2, 1, 4]), num_outputs=3, outputs=3)
    v, q, k = (net.Squeeze(part, [0]) for part in parts)
    y = net.attend(net.rotate_half(q, *tables, 8), net.rotate_half(k, *tables, 8), v)
    weights, _ = prepared(tmp_path, net, [y], '[prepare]\nrope = "pairs"')
    order = [8 * head + i for head in range(6) for i in (paired(8, 8) if head % 3 else range(8))]
    assert holds(weights, net.weights["qkv.weight"][:, order])


def test_a_cache_is_not_permuted(tmp_path):
    net = Net()
    outputs = block(net)
    with pytest.warns(UserWarning, match="and 1 more: RoPE is not turned into pairs"):
        weights, _ = prepared(tmp_path, net, outputs, PREPARE)
    assert holds(weights, net.weights["q.weight"])
    assert holds(weights, net.weights["k.weight"])


def test_a_projection_that_others_read_is_not_permuted(tmp_path):
    net = Net()
    y, _ = block(net)
    (q,) = (each.output[0] for each in net.nodes if "q.bias" in each.input)
    with pytest.warns(UserWarning, match="RoPE is not turned into pairs"):
        prepared(tmp_path, net, [y, net.Neg(q)], PREPARE)


def test_narrow_heads_and_gates_are_warned_of(tmp_path):
    net = Net()
    y, _ = block(net, size=16)
    y = net.Mul(net.Gelu(net.linear("a", y, 48, 40)), net.linear("b", y, 48, 40))
    with (
        pytest.warns(UserWarning, match="uses no matrix"),
        pytest.warns(UserWarning, match="not interleaved"),
    ):
        prepared(tmp_path, net, [y], PREPARE)


def test_gate_and_up_are_interleaved(tmp_path):
    net = Net()
    y, _ = block(net)
    value, gate = net.Split(net.linear("both", y, 48, 128), axis=-1, num_outputs=2, outputs=2)
    weights, _ = prepared(
        tmp_path, net, [net.Mul(value, net.Gelu(gate))], "[prepare]\ninterleave_gate = true"
    )
    gate, up, both = (net.weights[f"{name}.weight"] for name in ("gate", "up", "both"))
    assert holds(weights, np.hstack([gate[:, :32], up[:, :32], gate[:, 32:], up[:, 32:]]))
    assert holds(weights, np.hstack([both[:, 64:96], both[:, :32], both[:, 96:], both[:, 32:64]]))


def test_prepared_layers_keep_their_names_and_roles_and_are_fused(tmp_path, cli):
    net = Net()
    y, _ = block(net)
    _, path = prepared(tmp_path, net, [y], PREPARE)
    before = {
        (layer.name, layer.role, layer.fused) for layer in bitwright.inspect(tmp_path / "model.onnx").roles
    }
    after = {(layer.name, layer.role, layer.fused) for layer in bitwright.inspect(path).roles}
    assert after == before - {("up", "ffn_ff1", None)}
    ran = list_steps(cli, path, tmp_path / "input.npz")
    assert (ran["Rotate"], ran["Attention"], ran["Sigmoid"], ran["MatMul"]) == (2, 1, 0, 0)
    assert {layer.name for layer in bitwright.compare(tmp_path / "model.onnx", path, [net.feed]).layers} == {
        "v",
        "out",
        "down",
    }

    plan = write_plan(tmp_path, PREPARE + '[[rule]]\nname = ["up", "k", "*.rope"]\nweights = "bf16"')
    layers = bitwright.inspect(tmp_path / "model.onnx", plan=plan).layers
    assert {layer.name for layer in layers if layer.weights == "bf16"} == {"gate", "k", "q.rope", "k.rope"}


@pytest.mark.parametrize("free", [False, True])
@pytest.mark.parametrize("form", ["none", "keys", "rows", "select", "add, select", "select, add"])
@pytest.mark.parametrize("low", [-1e9, float(np.finfo(np.float32).min)])
def test_padding_keeps_masks_and_hidden_rows(tmp_path, form, low, free):
    net = Net()

    def feed(queries, keys):
        hidden = net.random(2, 1, queries, keys) > 0.5
        hidden[0] = True
        arrays = {
            "q": net.random(2, 2, queries, 8),
            "k": net.random(2, 2, keys, 8),
            "v": net.random(2, 2, keys, 4),
        }
        return arrays | {"hidden": hidden, "key_mask": np.float32(low) * hidden[:, :, :1]}

    for name, array in feed(3, 130).items():
        net.input(name, value=array, free={"hidden": [2, 3], "key_mask": [3]}.get(name, [2]) * free)

    def masked(scores):
        for step in form.split(", "):
            if step == "select":
                scores = net.Where("hidden", low, scores)
            elif step != "none":
                mask = {"keys": "key_mask", "add": net.Mul(net.Cast("hidden", to=1), 3.0)}.get(step)
                scores = net.Add(scores, mask or net.Where("hidden", low, 0.0))
        return scores

    weights, path = prepared(
        tmp_path, net, [net.attend("q", "k", "v", masked)], "[prepare]\npad_sequences = 128"
    )
    assert [layer.fused for layer in bitwright.inspect(path).roles] == [True]
    assert form != "none" or any(-1e9 in each.astype(np.float64) for each in weights)

    model = onnx.load(path)
    (softmax,) = (each.output[0] for each in model.graph.node if each.op_type == "Softmax")
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info(softmax))
    assert run_ours(model, net.feed)[1].shape == (2, 2, 128, 256)
    if free:
        net.check(tmp_path / "model.onnx", path, feed(129, 128))


def test_preparation_composes_and_is_saved(tmp_path):
    net = Net()
    source = net.save(tmp_path, block(net)[0])
    write_plan(tmp_path, PREPARE + '[[rule]]\nrole = "ffn_ff1"\nweights = "int8"', "base.toml")
    plan = write_plan(tmp_path, '[prepare]\nrope = "pairs"\n[[rule]]\ninclude = "base.toml"')
    bitwright.quantize(source, tmp_path / "first.onnx", plan=plan)
    saved = bitwright.inspect(tmp_path / "first.onnx").saved_plan
    assert all(line in saved for line in ('rope = "pairs"', "interleave_gate = true", "pad_sequences = 128"))
    bitwright.quantize(source, tmp_path / "second.onnx", plan=write_plan(tmp_path, saved, "saved.toml"))
    assert (tmp_path / "first.onnx").read_bytes() == (tmp_path / "second.onnx").read_bytes()
    assert (
        sqnr(run_ours(tmp_path / "first.onnx", net.feed)[0], run_ours(source, net.feed, plan=plan)[0])
        == np.inf
    )


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ('[prepare]\nrop = "pairs"', r'plan.toml:1: .*"rop"; did you mean "rope"'),
        ('[prepare]\nrope = "pair"', 'did you mean "pairs"'),
        ("[prepare]\npad_sequences = 0", "pad_sequences"),
        ("[prepare]\ninterleave_gate = 32", "interleave_gate"),
        ("prepare = true", r"write \[prepare\]"),
    ],
)
def test_bad_settings_are_refused(tmp_path, toml, message):
    net = Net()
    path = net.save(tmp_path, net.Neg(net.input("x", 1)))
    with pytest.raises(bitwright.Error, match=message):
        bitwright.inspect(path, plan=write_plan(tmp_path, toml))


def test_fixed_queries_and_free_keys_stay_fused_when_padded(tmp_path):
    net = Net()
    k, v = (net.input(name, 1, 2, 9, 8, free=[2]) for name in "kv")
    _, path = prepared(tmp_path, net, [net.attend(net.input("q", 1, 2, 3, 8), k, v)], PREPARE)
    assert [layer.fused for layer in bitwright.inspect(path).roles] == [True]
