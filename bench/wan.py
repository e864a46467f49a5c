"""One block of the Wan video transformer as an ONNX model, with random weights.

Its layers are named as diffusers names them. The default sizes are those of the 1.3B model.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
from onnx import helper, numpy_helper

EPSILON = 1e-6


@dataclass(frozen=True)
class Sizes:
    width: int = 1536
    heads: int = 12
    hidden: int = 8960
    tokens: int = 128
    text_tokens: int = 64


class Block:
    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.random = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def constant(self, value: npt.ArrayLike, name: str = "") -> str:
        array = np.asarray(value)
        name = name or f"constant{len(self.constants)}"
        self.constants.append(
            numpy_helper.from_array(array.astype(np.float32) if array.dtype.kind == "f" else array, name)
        )
        return name

    def parameter(self, name: str, *shape: int, mean: float = 0, deviation: float = 0.1) -> str:
        return self.constant(mean + deviation * self.random.standard_normal(shape, np.float32), name)

    def op(self, kind: str, *inputs: str, module: str = "", **attributes: Any) -> str:
        result = f"value{len(self.nodes)}"
        name = f"/{module.replace('.', '/')}/{kind}" if module else ""
        self.nodes.append(helper.make_node(kind, inputs, [result], name, **attributes))
        return result

    def linear(self, module: str, x: str, inputs: int, outputs: int) -> str:
        weight = self.parameter(f"{module}.weight", inputs, outputs, deviation=inputs**-0.5)
        return self.op(
            "Add", self.op("MatMul", x, weight, module=module), self.parameter(f"{module}.bias", outputs)
        )

    def modulated_norm(self, x: str, shift: str, scale: str) -> str:
        normed = self.op("LayerNormalization", x, self.constant(np.ones(self.sizes.width)), epsilon=EPSILON)
        return self.op("Add", self.op("Mul", normed, self.op("Add", scale, self.constant(1.0))), shift)

    def rotate(self, x: str) -> str:
        """Adjacent-pair RoPE of [1, heads, tokens, size]."""
        size = self.sizes.width // self.sizes.heads
        angles = np.arange(self.sizes.tokens)[:, None] * 10000 ** (-(np.arange(size) // 2 * 2) / size)
        swapped = self.op("Gather", x, self.constant(np.arange(size) ^ 1), axis=3)
        sines = np.sin(angles) * np.where(np.arange(size) % 2, 1, -1)
        return self.op(
            "Add",
            self.op("Mul", x, self.constant(np.cos(angles))),
            self.op("Mul", swapped, self.constant(sines)),
        )

    def heads(self, module: str, part: str, x: str) -> str:
        width = self.sizes.width
        x = self.linear(f"{module}.to_{part}", x, width, width)
        if part != "v":
            weight = self.parameter(f"{module}.norm_{part}.weight", width, mean=1)
            x = self.op("RMSNormalization", x, weight, epsilon=EPSILON)
        x = self.op("Reshape", x, self.constant([1, -1, self.sizes.heads, width // self.sizes.heads]))
        return self.op("Transpose", x, perm=[0, 2, 1, 3])

    def attention(self, module: str, x: str, text: str = "") -> str:
        width = self.sizes.width
        q, k, v = (
            self.heads(module, "q", x),
            self.heads(module, "k", text or x),
            self.heads(module, "v", text or x),
        )
        if not text:
            q, k = self.rotate(q), self.rotate(k)
        scores = self.op("MatMul", q, self.op("Transpose", k, perm=[0, 1, 3, 2]))
        scores = self.op("Mul", scores, self.constant((width / self.sizes.heads) ** -0.5))
        attended = self.op("MatMul", self.op("Softmax", scores, module=module), v)
        merged = self.op(
            "Reshape", self.op("Transpose", attended, perm=[0, 2, 1, 3]), self.constant([1, -1, width])
        )
        return self.linear(f"{module}.to_out", merged, width, width)

    def build(self) -> str:
        width, hidden = self.sizes.width, self.sizes.hidden
        table = self.op("Add", self.parameter("scale_shift_table", 1, 6, width), "time")
        shift1, scale1, gate1, shift2, scale2, gate2 = (
            self.op("Gather", table, self.constant([i]), axis=1) for i in range(6)
        )
        attended = self.attention("attn1", self.modulated_norm("x", shift1, scale1))
        x = self.op("Add", "x", self.op("Mul", attended, gate1))
        affine = self.parameter("norm2.weight", width, mean=1), self.parameter("norm2.bias", width)
        x = self.op(
            "Add",
            x,
            self.attention("attn2", self.op("LayerNormalization", x, *affine, epsilon=EPSILON), "text"),
        )
        h = self.linear("ffn.ff1", self.modulated_norm(x, shift2, scale2), width, hidden)
        h = self.linear("ffn.ff2", self.op("Gelu", h, approximate="tanh"), hidden, width)
        return self.op("Add", x, self.op("Mul", h, gate2))


def make_block(sizes: Sizes) -> tuple[onnx.ModelProto, dict[str, npt.NDArray[np.float32]]]:
    """The model, and inputs for it."""
    block = Block(sizes)
    block.build()
    block.nodes[-1].output[0] = "y"
    rows = {"x": sizes.tokens, "text": sizes.text_tokens, "time": 6}
    feed = {
        name: block.random.standard_normal((1, count, sizes.width), np.float32)
        for name, count in rows.items()
    }
    inputs = [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, x.shape) for name, x in feed.items()
    ]
    output = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, feed["x"].shape)
    graph = helper.make_graph(block.nodes, "wan_block", inputs, [output], block.constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11), feed
