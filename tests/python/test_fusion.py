"""RoPE, merged projections and gates: each must be fused, and give what the graph before it gave."""

import numpy as np
import onnx
import pytest
from quantized import write_plan
from support import run_ort, run_ours, save, sqnr
from transformer_support import END, Net, list_steps

import bitwright

BATCH, TOKENS, HEADS = 2, 5, 3


@pytest.fixture
def steps(cli, tmp_path):
    return lambda path: list_steps(cli, path, tmp_path / "input.npz")


class Rotations(Net):
    """Each method turns x, [batch, heads, tokens, size], in its own spelling."""

    def tables(self, width, shape=(1, 1, TOKENS)):
        return [self.input(f"{name}{len(self.nodes)}", *shape, width) for name in ("cos", "sin")]

    def members(self, a, b, pairs):
        cos, sin = self.tables(pairs)
        return self.Sub(self.Mul(a, cos), self.Mul(sin, b)), self.Add(self.Mul(b, cos), self.Mul(a, sin))

    def stack(self, a, b, size):
        return self.Reshape(
            self.Concat(self.Unsqueeze(a, [-1]), self.Unsqueeze(b, [4]), axis=4), [0, 0, 0, size]
        )

    def unbind(self, x):
        parts = self.Split(self.Reshape(x, [0, 0, 0, -1, 2]), axis=-1, num_outputs=2, outputs=2)
        return [self.Squeeze(part, [-1]) for part in parts]

    def halves(self, x, size):
        return self.rotate_half(x, *self.tables(size), size)

    def halves_by_members(self, x, size):
        return self.Concat(
            *self.members(*self.Split(x, axis=3, num_outputs=2, outputs=2), size // 2), axis=-1
        )

    def neighbours(self, x, size):
        cos, sin = self.tables(size)
        turned = self.stack(self.Neg(self.cut(x, 1, END, 2)), self.cut(x, 0, END, 2), size)
        return self.Add(self.Mul(sin, turned), self.Mul(cos, x))

    def neighbours_by_members(self, x, size):
        pairs = self.Reshape(x, [0, 0, 0, size // 2, 2])
        return self.stack(*self.members(*(self.Gather(pairs, i, axis=-1) for i in (0, 1)), size // 2), size)

    def partial(self, x, size):
        return self.Concat(self.neighbours(self.cut(x, 0, 8), 8), self.cut(x, 8, size), axis=-1)

    def standard(self, x, size, width=None, interleaved=0):
        tables = self.tables((width or size) // 2, (BATCH, TOKENS))
        return self.RotaryEmbedding(x, *tables, interleaved=interleaved, rotary_embedding_dim=width or 0)

    def standard_partial(self, x, size):
        return self.standard(x, size, 8)

    def standard_interleaved_partial(self, x, size):
        return self.standard(x, size, 8, interleaved=1)

    def scattered_by_element(self, x, size, firsts=(0, 1)):
        y = np.zeros((BATCH, HEADS, TOKENS, size))
        for first, member in zip(firsts, self.members(*self.unbind(x), size // 2), strict=True):
            ranges = np.ix_(range(BATCH), range(HEADS), range(TOKENS), range(first, size, 2))
            parts = [self.Unsqueeze(self.Expand(r, [BATCH, HEADS, TOKENS, size // 2]), [-1]) for r in ranges]
            y = self.ScatterND(y, self.Concat(*parts, axis=-1), member)
        return y

    def scattered_by_channel(self, x, size, firsts=(0, 1)):
        y = np.zeros((size, HEADS, TOKENS, BATCH))
        for first, member in zip(firsts, self.members(*self.unbind(x), size // 2), strict=True):
            y = self.ScatterND(
                y, np.arange(first, size, 2)[:, None], self.Transpose(member, perm=[3, 1, 2, 0])
            )
        return self.Transpose(y, perm=[3, 1, 2, 0])


FORMS = [
    "halves",
    "halves_by_members",
    "neighbours",
    "neighbours_by_members",
    "partial",
    "standard",
    "standard_partial",
    "standard_interleaved_partial",
    "scattered_by_element",
    "scattered_by_channel",
]


def every_form(size, norm=None):
    """One packed input, of which each form reads its own columns."""
    net = Rotations()
    width = HEADS * size
    packed = net.input("x", BATCH, TOKENS, len(FORMS) * width)
    outputs = []
    for form, x in zip(
        FORMS, net.Split(packed, axis=2, num_outputs=len(FORMS), outputs=len(FORMS)), strict=True
    ):
        x = net.heads(net.rms_norm(x, width) if norm == "token" else x, HEADS, size)
        if norm == "head":
            x = net.LayerNormalization(x, net.random(size), net.random(size))
        outputs.append(getattr(net, form)(x, size))
    return net, outputs


@pytest.mark.parametrize(("size", "norm"), [(12, None), (64, "token"), (42, "head")])
def test_every_spelling_of_rope_is_one_step(tmp_path, steps, size, norm):
    net, outputs = every_form(size, norm)
    path = net.save(tmp_path, *outputs)
    net.check(path)
    ran = steps(path)
    assert ran.pop("Rotate") == len(FORMS)
    assert set(ran) <= {"Gather", "Unsqueeze", "Reshape"}  # the tables, and views


@pytest.mark.parametrize("isa", ["portable", "avx2", "avx512"])
def test_rope_has_the_bits_of_its_formula_on_every_instruction_set(tmp_path, cli, isa):
    net, outputs = every_form(42)
    path = net.save(tmp_path, *outputs)
    words = ["--input", tmp_path / "input.npz", "-o", tmp_path / "y.npz", "--threads", 2]
    cli("run", path, *words, env={"BITWRIGHT_ISA": isa})
    found = np.load(tmp_path / "y.npz")
    for form, name, expected in zip(FORMS, outputs, run_ort(path, net.feed), strict=True):
        if not form.startswith("standard"):  # for which ONNX Runtime has a kernel of its own
            np.testing.assert_array_equal(found[name], expected, form)


def test_rope_broadcasts_and_follows_free_shapes(tmp_path):
    net = Net()
    x = net.heads(net.rms_norm(net.input("x", 1, 4, 16, free=(0, 1)), 16), 2, 8)
    tables = [net.input(name, 1, 1, 4, 8, free=(0, 1, 2, 3)) for name in ("cos", "sin")]
    path = net.save(tmp_path, net.rotate_half(x, *tables, 8))
    session = bitwright.Session(path, threads=2)
    for x, cos, sin in [
        ((1, 4), (3, 1, 4, 8), (1, 2, 1, 8)),
        ((2, 1), (1, 1, 5, 1), (2, 1, 5, 8)),
        ((3, 700), (1, 1, 700, 8), (1, 1, 700, 8)),
        ((0, 4), (1, 1, 4, 8), (1, 1, 4, 8)),
    ]:
        feed = {"x": net.random(*x, 16), "cos": net.random(*cos), "sin": 2 * net.random(*sin)}
        a = feed["x"] / np.sqrt(np.mean(feed["x"] ** 2, -1, keepdims=True) + 1e-5) * net.weights["constant0"]
        a = a.reshape(*x, 2, 8).transpose(0, 2, 1, 3)
        expected = a * feed["cos"] + np.concatenate([-a[..., 4:], a[..., :4]], -1) * feed["sin"]
        assert sqnr(expected, session.run(None, feed)[0]) > 120
    with pytest.raises(bitwright.Error, match=r"shapes .* broadcast"):
        session.run(None, feed | {"x": net.random(1, 3, 16)})


def test_what_only_resembles_rope_is_left_alone(tmp_path, steps):
    net = Rotations()
    x = net.input("x", BATCH, HEADS, TOKENS, 12)
    cos, sin = net.tables(12)
    a, b = net.cut(x, 0, 6), net.cut(x, 6, 12)
    turns = [(net.Neg(a), b), (b, net.Neg(a)), (net.Neg(net.cut(x, 4, 12)), net.cut(x, 0, 4))]
    outputs = [net.Add(net.Mul(x, cos), net.Mul(net.Concat(*turn, axis=-1), sin)) for turn in turns]
    outputs += [net.scattered_by_element(x, 12, (1, 0)), net.scattered_by_channel(x, 12, (0, 0))]
    outputs += [net.Concat(*net.members(a, b, 6), axis=1), net.stack(*net.members(a, b, 6), 12)]
    path = net.save(tmp_path, *outputs)
    net.check(path)
    assert "Rotate" not in steps(path)


def rotated(net, x, count, size, tables):
    return net.rotate_half(net.heads(net.rms_norm(x, count * size), count, size), *tables, size)


def decoder_block(net):
    """Returns its result, and the results of its first layers."""
    x, memory = net.input("x", BATCH, TOKENS, 64), net.input("memory", BATCH, 3, 64)
    tables = [net.random(TOKENS, 16), net.random(TOKENS, 16) / 2]
    parts = q, k, v = [
        net.linear(name, x, 64, n, bias=name != "k") for name, n in zip("qkv", (48, 16, 16), strict=True)
    ]
    y = net.attend(rotated(net, q, 3, 16, tables), rotated(net, k, 1, 16, tables), net.heads(v, 1, 16))
    x = net.Add(x, net.Mul(net.linear("out", y, 48, 64), net.input("gate", BATCH, 1, 64)))
    for i in range(2):
        parts += [
            net.linear(f"cross_{name}{i}", source, 64, 64) for name, source in (("k", memory), ("v", memory))
        ]
        k, v = net.heads(net.rms_norm(parts[-2], 64), 2, 32), net.heads(parts[-1], 2, 32)
        x = net.attend(net.heads(x, 2, 32), k, v)
    parts += [net.linear(name, x, 64, 80) for name in ("up", "gate")]
    return net.linear("down", net.Mul(parts[-2], net.silu(parts[-1])), 80, 64), parts


def with_outputs(path, names):
    """Those values become outputs too, so that their layers cannot be merged."""
    model = onnx.load(path)
    model.graph.output.extend(onnx.helper.make_empty_tensor_value_info(name) for name in names)
    return save(model, path.with_name("unmerged.onnx"))


@pytest.mark.parametrize("plan", ["float", "int8", "int8-static", "int16", "int4", "bf16", "mxfp4", "nvfp4"])
def test_merged_layers_give_the_same_bits(tmp_path, steps, plan):
    net = Net()
    y, parts = decoder_block(net)
    source, path = net.save(tmp_path, y), tmp_path / "small.onnx"
    net.check(source)
    bitwright.quantize(source, path, plan=plan, calib=[net.feed])
    unmerged = with_outputs(path, parts)
    np.testing.assert_array_equal(run_ours(path, net.feed)[0], run_ours(unmerged, net.feed)[0])
    ran = steps(path)
    assert (ran["Linear"], ran["Rotate"], ran["Normalize"]) == (6, 2, 2)
    assert not {"Slice", "Split", "Transpose", "Mul", "Add", "Sigmoid", "RMSNormalization"} & set(ran)


def test_layers_of_different_formats_stay_apart(tmp_path, steps):
    net = Net()
    y, parts = decoder_block(net)
    rules = [("k", "int8", "f32"), ("cross_v0", "bf16", "bf16"), ("gate", "int4", "int8")]
    toml = "".join(f'[[rule]]\nname = "{n}"\nweights = "{w}"\nactivations = "{a}"\n' for n, w, a in rules)
    path = tmp_path / "small.onnx"
    bitwright.quantize(net.save(tmp_path, y), path, plan=write_plan(tmp_path, toml))
    np.testing.assert_array_equal(
        run_ours(path, net.feed)[0], run_ours(with_outputs(path, parts), net.feed)[0]
    )
    assert steps(path)["Linear"] == 9


def test_projections_before_a_cache_are_merged_and_only_the_values_copied_out(tmp_path, steps):
    net = Net()
    x = net.input("x", 1, TOKENS, 32, free=[1])
    tables = [net.input(name, TOKENS, 16, free=[0]) for name in ("cos", "sin")]
    q, k = (rotated(net, net.linear(name, x, 32, 32), 2, 16, tables) for name in "qk")
    v = net.heads(net.linear("v", x, 32, 32), 2, 16)
    k, v = (net.Concat(net.input(f"past_{new}", 1, 2, 3, 16, free=[2]), new, axis=2) for new in (k, v))
    path = net.save(tmp_path, net.attend(q, k, v), k, v)
    net.check(path)
    ran = steps(path)
    assert (ran["Linear"], ran["Slice"], ran["Split"]) == (1, 1, 0)


def test_scaled_queries_are_merged(tmp_path, steps):
    net = Net()
    x = net.input("x", BATCH, TOKENS, 32)
    q, k, v = (net.linear(name, x, 32, 32) for name in "qkv")
    path = net.save(tmp_path, net.attend(*(net.heads(each, 2, 16) for each in (net.Mul(q, 0.3), k, v))))
    net.check(path)
    assert (steps(path)["Linear"], steps(path)["Mul"]) == (1, 0)


def test_gated_layers_and_gates(tmp_path, steps):
    net = Net()
    x = net.input("x", BATCH, TOKENS, 24)
    outputs = []
    for width, curve in [(7, net.Gelu), (32, net.Relu), (300, net.silu)]:
        gate, up = (net.linear(f"{name}{width}", x, 24, width, bias=name == "up") for name in ("gate", "up"))
        outputs.append(net.Mul(curve(gate), up))
        both = net.linear(f"both{width}", x, 24, 2 * width)
        outputs.append(net.Mul(net.cut(both, 0, width), curve(net.cut(both, width, END))))
    for i, shape in enumerate([(24,), (BATCH, 1, 24), (TOKENS, 1), (), (3, 1, 1, 1)]):
        y = net.Mul(net.input(f"factor{i}", *shape), net.linear(f"out{i}", x, 24, 24))
        outputs.append(net.Add(y, x))
    path = net.save(tmp_path, *outputs)
    net.check(path)
    assert steps(path) == {"Linear": len(outputs)}


@pytest.mark.parametrize(("axes", "is_fixed"), [((0, 1), True), ((1, 0), False), ((0, 0), False)])
def test_a_reshape_gets_a_constant_target_only_if_it_keeps_the_free_sizes(tmp_path, axes, is_fixed):
    net = Net()
    x = net.input("x", 3, 3, 8, free=(0, 1))
    sizes = [net.Unsqueeze(net.Gather(net.Shape(x), axis), [0]) for axis in axes]
    y = net.Reshape(net.rms_norm(net.linear("q", x, 8, 12), 12), net.Concat(*sizes, [2, -1], axis=0))
    y = net.Reshape(y, net.Concat(net.cut(net.Shape(y), 0, -2), [-1], axis=0))
    y = net.Concat(net.cut(net.Neg(y), 0, 12), net.cut(y, 12, END), axis=-1)
    source, path = net.save(tmp_path, y), tmp_path / "simple.onnx"
    bitwright.quantize(source, path, plan="float", eval=[net.feed])
    net.check(source, path, {"x": net.random(2, 6, 8)})
    assert ("Shape" not in bitwright.inspect(path).operators) == is_fixed


@pytest.mark.parametrize("target", [[-1, 1], [1, -1], [0, 0]])
@pytest.mark.parametrize("form", ["gate", "rope"])
def test_a_reshape_that_regroups_free_rows_keeps_its_shape(tmp_path, form, target):
    net = Rotations()
    x = net.linear("both", net.input("x", BATCH, TOKENS, 8, free=(0, 1)), 8, 16)
    if form == "gate":
        gate, up = net.Split(net.Reshape(x, [*target, 2, 8]), axis=-1, num_outputs=2, outputs=2)
        y = net.Mul(net.Relu(gate), up)
    else:
        a, b = (net.Gather(net.Reshape(x, [*target, 8, 2]), i, axis=-1) for i in (0, 1))
        cos, sin = net.tables(8, ())
        turned = net.Sub(net.Mul(a, cos), net.Mul(b, sin)), net.Add(net.Mul(a, sin), net.Mul(b, cos))
        y = net.Concat(*(net.Unsqueeze(each, [-1]) for each in turned), axis=-1)
    path = net.save(tmp_path, y)
    (expected,), (found,) = run_ort(path, net.feed), run_ours(path, net.feed)
    assert found.shape == expected.shape
    assert sqnr(expected, found) > 110
