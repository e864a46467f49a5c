"""The model of one matrix product, which several benchmarks time."""

from __future__ import annotations

import numpy as np
import numpy.typing as npt
import onnx


def product_model(rows: int, weights: npt.NDArray[np.float32]) -> onnx.ModelProto:
    """y = x @ weights, for an x of `rows` rows."""
    depth, columns = weights.shape
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("MatMul", ["x", "w"], ["y"])],
        "gemm",
        [onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [rows, depth])],
        [onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [rows, columns])],
        [onnx.numpy_helper.from_array(weights, "w")],
    )
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8)
