"""Roles come from structure. Each layer here is named after the role that it should get, or "none"."""

import json

import numpy as np
import pytest
from quantized import write_plan
from transformer_support import Net

import bitwright

WIDTH, SIZE, TOKENS = 32, 16, 5


class Blocks(Net):
    def layer(self, role, x, inputs=WIDTH, outputs=WIDTH):
        return self.linear(f"{role}.{len(self.nodes)}", x, inputs, outputs)

    def norm(self, x):
        return self.rms_norm(x, WIDTH)

    def self_attention(self, x, positions=None, **options):
        placed = self.Add(x, positions) if positions else x
        q, k, v = (self.heads(self.layer("self_attn_qkv", each), 2, SIZE) for each in (placed, placed, x))
        return self.layer("self_attn_out", self.attend(q, k, v, **options))

    def cross_attention(self, x, memory):
        q = self.heads(self.layer("cross_attn_q", x), 2, SIZE)
        k, v = (self.heads(self.layer("cross_attn_kv", memory), 2, SIZE) for _ in "kv")
        return self.layer("cross_attn_out", self.attend(q, k, v))

    def feed_forward(self, x, roles=("ffn_ff1", "ffn_ff2")):
        return self.layer(roles[1], self.Gelu(self.layer(roles[0], x)))

    def mlp(self, x):
        return self.feed_forward(x, ("none", "none"))

    def block(self, x):
        x = self.Add(x, self.self_attention(self.norm(x)))
        return self.Add(x, self.feed_forward(self.norm(x)))


def encoder_between_stem_and_head(net, x):
    x = net.block(net.block(net.mlp(x)))
    return [net.mlp(net.Gather(x, 0, axis=1))], ["self"] * 2


def post_norm_with_positions(net, x):
    x = net.norm(net.Add(x, net.self_attention(x, net.input("positions", 1, TOKENS, WIDTH))))
    return [net.norm(net.Add(net.feed_forward(x), x))], ["self"]


def packed_projections(net, x):
    parts = net.Split(net.layer("self_attn_qkv", x, outputs=3 * WIDTH), axis=-1, num_outputs=3, outputs=3)
    x = net.Add(x, net.layer("self_attn_out", net.attend(*(net.heads(each, 2, SIZE) for each in parts))))
    gate, up = net.Split(net.layer("ffn_ff1", x, outputs=2 * WIDTH), axis=-1, num_outputs=2, outputs=2)
    return [net.Add(x, net.layer("ffn_ff2", net.Mul(net.silu(gate), up)))], ["self"]


def cached_decoder_with_grouped_queries(net, x):
    angles = net.layer("none", net.input("positions", 1, 1, TOKENS, 4), 4, SIZE)
    cos, sin = net.Cos(angles), net.Sin(angles)
    h = net.norm(x)
    q, k, v = (net.heads(net.layer("self_attn_qkv", h, outputs=n * SIZE), n, SIZE) for n in (2, 1, 1))
    q, k = (net.rotate_half(net.rms_norm(each, SIZE), cos, sin, SIZE) for each in (q, k))
    cache = [net.Concat(net.input(f"past_{new}", 1, 1, 3, SIZE), new, axis=2) for new in (k, v)]
    x = net.Add(x, net.layer("self_attn_out", net.attend(q, *(net.Expand(c, [1, 2, 1, 1]) for c in cache))))
    q = net.heads(net.layer("cross_attn_q", net.norm(x)), 2, SIZE)
    y = net.attend(q, net.input("memory_keys", 1, 2, 4, SIZE), net.input("memory_values", 1, 2, 4, SIZE))
    x = net.Add(x, net.layer("cross_attn_out", y))
    h = net.norm(x)
    x = net.Add(x, net.layer("ffn_ff2", net.Mul(net.silu(net.layer("ffn_ff1", h)), net.layer("ffn_ff1", h))))
    return [net.layer("none", net.norm(x)), *cache], ["self", "cross"]


def encoder_and_decoder(net, x):
    memory = net.norm(net.block(x))
    y = net.input("y", 1, TOKENS, WIDTH)
    for _ in range(2):
        y = net.Add(y, net.self_attention(net.norm(y)))
        y = net.Add(y, net.cross_attention(net.norm(y), memory))
    return [y], ["self"] + ["self", "cross"] * 2


def parallel_branches(net, x):
    h = net.norm(x)
    x = net.Add(net.Add(net.self_attention(h), net.feed_forward(h)), x)
    h = net.norm(x)
    return [net.Add(net.Add(x, net.self_attention(h)), net.feed_forward(h))], ["self"] * 2


def modulated_by_time(net, x):
    time = net.layer("none", net.silu(net.mlp(net.input("time", 1, 1, WIDTH))), outputs=3 * WIDTH)
    shift, scale, gate = net.Split(time, axis=-1, num_outputs=3, outputs=3)

    def modulated(x):
        return net.Add(net.Mul(net.norm(x), net.Add(scale, 1.0)), shift)

    x = net.Add(x, net.Mul(net.self_attention(modulated(x)), gate))
    x = net.Add(x, net.cross_attention(modulated(x), modulated(net.mlp(net.input("text", 1, 3, WIDTH)))))
    return [net.layer("none", net.Add(x, net.Mul(net.feed_forward(modulated(x)), gate)))], ["self", "cross"]


def attention_without_projections(net, x):
    heads = net.heads(net.norm(net.block(x)), 2, SIZE)
    return [net.attend(heads, heads, heads)], ["self"] * 2


def attention_by_einsum(net, x):
    q, k, v = (net.Reshape(net.layer("self_attn_qkv", x), [0, 0, 2, SIZE]) for _ in "qkv")
    weights = net.Softmax(net.Einsum(q, k, equation="bihd,bjhd->bhij"), axis=-1)
    y = net.Einsum(weights, v, equation="...hij,...jhd->...ihd")
    return [net.layer("self_attn_out", net.Reshape(y, [0, 0, -1]))], ["self"]


def no_transformer(net, x):
    return [net.MatMul(net.Softmax(net.mlp(net.mlp(x)), axis=-1), net.random(WIDTH, 3))], []


def check_roles(net, path, attentions):
    names = [name.removesuffix(".weight") for name in net.weights if name.endswith(".weight")]
    expected = [name.split(".")[0] for name in names if not name.startswith("none")]
    found = bitwright.inspect(path).roles
    assert sorted(layer.role for layer in found if layer.fused is None) == sorted(expected)
    assert [layer.role for layer in found if layer.fused is not None] == [
        f"{a}_attention" for a in attentions
    ]
    return found


@pytest.mark.parametrize(
    "build",
    [
        encoder_between_stem_and_head,
        post_norm_with_positions,
        packed_projections,
        cached_decoder_with_grouped_queries,
        encoder_and_decoder,
        parallel_branches,
        modulated_by_time,
        attention_without_projections,
        attention_by_einsum,
        no_transformer,
    ],
)
def test_roles_of_float_and_quantized_files(tmp_path, build):
    net = Blocks()
    outputs, attentions = build(net, net.input("x", 1, TOKENS, WIDTH))
    path = net.save(tmp_path, *outputs)
    net.check(path)
    for layer in check_roles(net, path, attentions):
        assert layer.fused or layer.name.startswith(layer.role + ".")
    rounded = write_plan(tmp_path, '[[rule]]\nweights = "bf16"\nactivations = "bf16"\noutputs = "bf16"\n')
    for plan in ("int8", "int8-static", rounded):
        bitwright.quantize(path, tmp_path / "small.onnx", plan=plan, calib=[net.feed])
        check_roles(net, tmp_path / "small.onnx", attentions)


def test_an_unknown_attention_has_roles_and_is_said_to_run_unfused(tmp_path, cli):
    net = Blocks()
    x = net.input("x", 1, TOKENS, WIDTH)
    path = net.save(tmp_path, net.self_attention(x, before_softmax=net.Erf), net.self_attention(net.Neg(x)))
    net.check(path)
    unknown, known = (layer for layer in check_roles(net, path, ["self"] * 2) if layer.fused is not None)
    assert (unknown.fused, known.fused, known.reason) == (False, True, "")
    assert "Erf" in unknown.reason
    assert f"unfused: {unknown.reason}" in cli("inspect", path).stdout
    assert vars(unknown) in json.loads(cli("inspect", path, "--json").stdout)["roles"]


def test_rules_match_by_role(tmp_path):
    net = Blocks()
    outputs, _ = encoder_and_decoder(net, net.input("x", 1, TOKENS, WIDTH))
    plan = write_plan(tmp_path, '[[rule]]\nrole = ["cross_attn_kv", "ffn_ff2"]\nweights = "int8"\n')
    layers = bitwright.inspect(net.save(tmp_path, *outputs), plan=plan).layers
    chosen = [layer.name.split(".")[0] for layer in layers if layer.weights == "int8"]
    assert chosen == ["ffn_ff2"] + ["cross_attn_kv"] * 4


@pytest.mark.parametrize(
    ("equation", "a", "b"),
    [
        ("bij,bjk->bki", (2, 3, 4), (2, 4, 5)),
        ("ibj,kjb->ikb", (3, 2, 4), (5, 4, 1)),
        ("...id,...jd->...ij", (2, 1, 3, 4), (2, 6, 5, 4)),
        ("ij,jk->ik", (3, 1), (4, 5)),
        ("bij,bik->bj", (2, 3, 4), (2, 3, 5)),
        ("bij,bjk->bjk", (2, 3, 4), (2, 4, 5)),
    ],
)
def test_einsum_keeps_its_meaning(tmp_path, equation, a, b):
    net = Net()
    path = net.save(tmp_path, net.Einsum(net.input("a", *a), net.input("b", *b), equation=equation))
    (found,) = bitwright.Session(path).run(None, net.feed)
    np.testing.assert_allclose(found, np.einsum(equation, *net.feed.values()), atol=1e-5)
