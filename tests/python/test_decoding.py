"""Generating with a KV cache. ONNX Runtime judges, on copies of the same pasts."""

from itertools import pairwise

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper
from quantized import quantize
from support import make_graph, make_model, normal, sqnr
from transformer_support import Net

import bitwright

HEADS, KEY_HEADS, SIZE = 6, 2, 8


def node(op, *inputs, output, **attributes):
    return helper.make_node(op, list(inputs), [output], **attributes)


def repeat_as_pytorch(x, constants, swapped=False):
    """repeat_kv, as the older exporter writes it. With `swapped` it is the same in all but its last sizes."""
    constants |= {f"i{i}": np.array(i) for i in range(4)}
    constants |= {"zero": np.array([0]), "two": np.array([2]), "times": np.array([HEADS // KEY_HEADS])}
    constants |= {"minus": np.full(5, -1), "ones": np.ones(5, np.int64)}
    nodes = [node("Shape", x, output=f"{x}.shape"), node("Unsqueeze", x, "two", output=f"{x}.5")]
    sizes = [f"{x}.size{i}" for i in range(4)]
    for i in range(4):
        nodes += [node("Gather", f"{x}.shape", f"i{i}", output=f"{x}.{i}")]
        nodes += [node("Unsqueeze", f"{x}.{i}", "zero", output=sizes[i])]
    spread = [*sizes[:2], "times", *sizes[2:]]
    merged = [sizes[0], f"{x}.heads", *sizes[2:]]
    if swapped:  # the copies lie along the tokens
        merged = [*sizes[:2], f"{x}.heads", sizes[3]]
    return [
        *nodes,
        node("Concat", *spread, output=f"{x}.spread", axis=0),
        node("Equal", f"{x}.spread", "minus", output=f"{x}.kept"),
        node("Where", f"{x}.kept", "ones", f"{x}.spread", output=f"{x}.target"),
        node("Expand", f"{x}.5", f"{x}.target", output=f"{x}.copies"),
        node("Mul", sizes[2 if swapped else 1], "times", output=f"{x}.heads"),
        node("Concat", *merged, output=f"{x}.merged", axis=0),
        node("Reshape", f"{x}.copies", f"{x}.merged", output=f"{x}.repeated"),
    ]


def exported_nodes(constants, swapped=False):
    return [
        node("Concat", "past_k", "k", output="present_k", axis=-2),
        node("Concat", "past_v", "v", output="present_v", axis=2),
        *repeat_as_pytorch("present_k", constants, swapped),
        *repeat_as_pytorch("present_v", constants, swapped),
        node("Transpose", "present_k.repeated", output="kt", perm=[0, 1, 3, 2]),
        node("MatMul", "q", "kt", output="scores"),
        node("Softmax", "scores", output="weights", axis=-1),
        node("MatMul", "weights", "present_v.repeated", output="y"),
    ]


def heads(count, tokens="new"):
    return np.float32, ["batch", count, tokens, SIZE]


PASTS = {"past_k": heads(KEY_HEADS, "past"), "past_v": heads(KEY_HEADS, "past")}
INPUTS = {"q": heads(HEADS), "k": heads(KEY_HEADS), "v": heads(KEY_HEADS), **PASTS}
OUTPUTS = dict.fromkeys(["y", "present_k", "present_v"], (np.float32, None))


def exported():
    constants = {}
    return make_model(exported_nodes(constants), INPUTS, OUTPUTS, constants)


def merged():
    """Hugging Face's merged decoders hold each form of the model in a branch."""
    constants = {}
    branch = make_graph(exported_nodes(constants), {}, OUTPUTS, constants)
    other = make_graph([node("Identity", x, output=f"{x}2") for x in "qkv"], {}, ["q2", "k2", "v2"])
    choice = helper.make_node("If", ["any"], ["y3", "k3", "v3"], then_branch=branch, else_branch=other)
    nodes = [node("Size", "q", output="size"), node("Cast", "size", output="any", to=onnx.TensorProto.BOOL)]
    return make_model([*nodes, choice], INPUTS, dict.fromkeys(choice.output, (np.float32, None)))


def standard():
    attention = helper.make_node("Attention", [*"qkv", "", *PASTS], list(OUTPUTS))
    return make_model([attention], INPUTS, OUTPUTS, opset=23)


def group_query():
    nodes = []
    for x in "qkv":
        nodes += [node("Transpose", x, output=f"{x}.t", perm=[0, 2, 1, 3])]
        nodes += [node("Reshape", f"{x}.t", f"{x}.sizes", output=f"{x}.3")]
    inputs = ["q.3", "k.3", "v.3", *PASTS, "last", "total"]
    options = {"domain": "com.microsoft", "num_heads": HEADS, "kv_num_heads": KEY_HEADS}
    nodes.append(helper.make_node("GroupQueryAttention", inputs, list(OUTPUTS), **options))
    sizes = {f"{x}.sizes": np.array([0, 0, INPUTS[x][1][1] * SIZE]) for x in "qkv"}
    lengths = {"last": (np.int32, ["batch"]), "total": (np.int32, [])}
    return make_model(nodes, INPUTS | lengths, OUTPUTS, sizes, domains=["com.microsoft"])


class Decoder:
    def __init__(self, model, batch=2):
        self.ours = bitwright.Session(model.SerializeToString(), threads=1)
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        self.theirs = ort.InferenceSession(model.SerializeToString(), options)
        self.batch, self.calls = batch, 0

    def step(self, past, tokens=1):
        """Returns the present, after checking it and the attention."""
        self.calls += 1
        total = past[0].shape[2] + tokens
        feed = {
            x: normal(self.batch, INPUTS[x][1][1], tokens, SIZE, seed=3 * self.calls + i)
            for i, x in enumerate("qkv")
        }
        if len(self.ours.get_inputs()) > len(INPUTS):
            feed |= {"last": np.full(self.batch, total - 1, np.int32), "total": np.array(total, np.int32)}
        expected = self.theirs.run(None, feed | dict(zip(PASTS, map(np.array, past), strict=True)))
        y, *present = self.ours.run(None, feed | dict(zip(PASTS, past, strict=True)))
        assert sqnr(expected[0], y) > 110
        np.testing.assert_array_equal(present, expected[1:])
        return present

    def start(self, steps=2):
        cache = self.step([np.zeros((self.batch, KEY_HEADS, 0, SIZE), np.float32)] * 2, tokens=5)
        for _ in range(steps):
            cache = self.step(cache)
        return cache


@pytest.mark.parametrize("make", [exported, merged, standard, group_query])
def test_a_cache_grows_in_place_and_its_pasts_stay(make):
    decoder = Decoder(make())
    caches = [decoder.start(steps=0)]
    for _ in range(80):
        caches.append(decoder.step(caches[-1]))
    moves = [not np.shares_memory(a[0], b[0]) for a, b in pairwise(caches)]
    assert sum(moves) == 2  # into rooms for 73 and for 175 tokens
    for cache in caches:
        np.testing.assert_array_equal(cache, np.array(caches[-1])[:, :, :, : cache[0].shape[2]])


def test_one_past_can_have_several_futures():
    decoder = Decoder(exported())
    past = decoder.start()
    beams = [decoder.step(past), decoder.step(past, tokens=3), decoder.step(past)]
    held = [(cache, np.array(cache)) for cache in [past, *beams]]
    for _ in range(3):
        beams = [decoder.step(beam) for beam in beams]
    for cache, copy in held:
        np.testing.assert_array_equal(cache, copy)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x[:, :, :-2],
        lambda x: x[:, :, 1:],
        lambda x: x[::-1],
        lambda x: x[[1, 1]],
        lambda x: x.transpose(1, 0, 2, 3),
        lambda x: 2 * x,
    ],
)
def test_a_cache_can_be_cut_or_rearranged(change):
    decoder = Decoder(exported())
    cache = decoder.start()
    copy = np.array(cache)
    decoder.step(decoder.step(decoder.step([change(x) for x in cache])))
    np.testing.assert_array_equal(cache, copy)


def test_only_a_cache_that_shares_memory_refuses_edits():
    decoder = Decoder(exported())
    first = decoder.start(steps=0)
    first[0][:, :, 1] = 7
    second = decoder.step(first)
    first[0][...] = 0
    assert (second[0][:, :, 1] == 7).all()
    with pytest.raises(ValueError, match="read-only"):
        second[0][...] = 0
    with pytest.raises(ValueError, match="WRITEABLE"):
        second[0].flags.writeable = True
    assert decoder.step([x.copy() for x in second])[0].flags.writeable


def test_a_cache_outlives_its_session_and_serves_as_any_input():
    cache = Decoder(exported()).start()
    copy = np.array(cache)
    negate = make_model([node("Neg", "x", output="y")], {"x": heads(KEY_HEADS)}, ["y"])
    (y,) = bitwright.Session(negate.SerializeToString()).run(None, {"x": cache[0]})
    np.testing.assert_array_equal(y, -copy[0])
    Decoder(standard()).step(cache)
    np.testing.assert_array_equal(cache, copy)


def test_a_cache_of_the_wrong_shape_is_refused():
    decoder = Decoder(exported())
    past = dict(zip(PASTS, decoder.start(), strict=True))
    with pytest.raises(bitwright.Error, match=r"\[2, 2, 7, 8\] and \[1, 2, 1, 8\] cannot be joined"):
        decoder.ours.run(None, past | {x: normal(1, INPUTS[x][1][1], 1, SIZE) for x in "qkv"})


def test_other_sizes_are_not_taken_for_repeated_heads():
    constants = {}
    model = make_model(exported_nodes(constants, True), INPUTS | {"q": heads(KEY_HEADS)}, OUTPUTS, constants)
    feed = {name: normal(2, KEY_HEADS, 3, SIZE, seed=i) for i, name in enumerate(INPUTS)}
    expected = ort.InferenceSession(model.SerializeToString()).run(None, feed)[0]
    assert sqnr(expected, bitwright.Session(model.SerializeToString()).run(None, feed)[0]) > 110


@pytest.mark.parametrize("plan", ["int16", "int8", "int8-static", "int4", "fp8", "mxfp4", "nvfp4"])
def test_a_tied_output_layer_survives_huge_channels(tmp_path, plan):
    """As in GPT-2: a channel of 200 beside others of 1, against a column of the table that hardly varies."""
    table = normal(300, 64) / 8
    table[:, 5] = 0
    offset = np.zeros(64, np.float32)
    offset[5] = 200
    net = Net()
    ids = net.input("ids", 1, 20, value=np.arange(20)[None])
    logits = net.MatMul(net.Add(net.Gather(net.constant(table), ids), offset), net.constant(table.T.copy()))
    result = quantize(tmp_path, net.model(logits), {"ids": np.arange(20)[None]}, plan, least=30)
    assert result.count((300, 64)) == 1
