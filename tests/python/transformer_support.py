"""Building transformer blocks node by node, in the ways that exporters spell them."""

import json
from collections import Counter

import numpy as np
from onnx import helper
from support import make_model, normal, run_ort, run_ours, save, sqnr

PREPARE = '[prepare]\nrope = "matrix"\ninterleave_gate = true\npad_sequences = 128\n'
END = np.iinfo(np.int64).max


def list_steps(cli, path, data):
    """How many steps of each operator run."""
    done = cli("bench", path, "--input", data, "--threads", 1, "--profile", "--json")
    return Counter(step["op"] for step in json.loads(done.stdout)["steps"])


class Net:
    """`net.Add(x, 1.0)` adds a node and returns its result. Inputs that are not names become constants."""

    def __init__(self):
        self.nodes, self.weights, self.feed, self.declared = [], {}, {}, {}

    def __getattr__(self, op):
        def add(*inputs, outputs=1, **attributes):
            names = [f"{op}{len(self.nodes)}_{i}" for i in range(outputs)]
            inputs = [each if isinstance(each, str) else self.constant(each) for each in inputs]
            self.nodes.append(helper.make_node(op, inputs, names, **attributes))
            return names[0] if outputs == 1 else names

        return add

    def constant(self, value, name=None):
        array = np.asarray(value)
        name = name or f"constant{len(self.weights)}"
        self.weights[name] = array.astype(np.float32) if array.dtype == np.float64 else array
        return name

    def random(self, *shape):
        return normal(*shape, seed=len(self.weights) + 100 * len(self.feed) + 10000 * len(self.nodes))

    def input(self, name, *shape, free=(), value=None):
        """`free` lists the axes whose sizes the model does not declare."""
        self.feed[name] = self.random(*shape) if value is None else value
        sizes = [f"{name}{axis}" if axis in free else size for axis, size in enumerate(self.feed[name].shape)]
        self.declared[name] = (self.feed[name].dtype, sizes)
        return name

    def linear(self, name, x, inputs, outputs, bias=True):
        y = self.MatMul(x, self.constant(self.random(inputs, outputs) / inputs**0.5, f"{name}.weight"))
        return self.Add(y, self.constant(self.random(outputs), f"{name}.bias")) if bias else y

    def rms_norm(self, x, width):
        return self.RMSNormalization(x, 1 + self.random(width) / 4, axis=-1)

    def silu(self, x):
        return self.Mul(x, self.Sigmoid(x))

    def cut(self, x, start, end, step=1):
        return self.Slice(x, [start], [end], [-1], [step])

    def heads(self, x, count, size):
        return self.Transpose(self.Reshape(x, [0, 0, count, size]), perm=[0, 2, 1, 3])

    def rotate_half(self, x, cos, sin, size):
        turned = self.Concat(self.Neg(self.cut(x, size // 2, END)), self.cut(x, 0, size // 2), axis=-1)
        return self.Add(self.Mul(x, cos), self.Mul(turned, sin))

    def attend(self, q, k, v, before_softmax=lambda scores: scores):
        """From [batch, heads, length, size] to [batch, length, heads * size]."""
        scores = self.Mul(self.MatMul(q, self.Transpose(k, perm=[0, 1, 3, 2])), 0.2)
        y = self.MatMul(self.Softmax(before_softmax(scores), axis=-1), v)
        return self.Reshape(self.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, -1])

    def model(self, *outputs):
        return make_model(self.nodes, self.declared, list(outputs), self.weights, opset=23)

    def save(self, folder, *outputs):
        """Writes model.onnx and input.npz, and returns the model's path."""
        np.savez(folder / "input.npz", **self.feed)
        return save(self.model(*outputs), folder / "model.onnx")

    def check(self, source, written=None, feed=None):
        """`written`, by default the source itself, must give what ONNX Runtime gives for the source."""
        feed = feed or self.feed
        expected = run_ort(source, feed)
        results = [run_ours(written or source, feed)] + ([run_ort(written, feed)] if written else [])
        for result in results:
            for want, found in zip(expected, result, strict=True):
                assert sqnr(want, found) > 110
