"""Models for the tests of the search and its targets, and the metrics in NumPy."""

import numpy as np
from onnx import helper
from support import make_model, normal, run_ours, save, sqnr

import bitwright as bw

WIDTH = 64
FORMATS = {"f32": "", "f16": 'weights = "f16"\n', "int8": 'weights = "int8"\n', "int4": 'weights = "int4"\n'}


def branch_nodes(gains, width, names=None):
    """x + g tanh(x W) for each gain, from "x" to "y"."""
    nodes, constants = [], {}
    values = ["x", *(f"x{i}" for i in range(1, len(gains))), "y"]
    for i, gain in enumerate(gains):
        weight = f"{names[i] if names else f'block.{i}'}.weight"
        constants |= {
            weight: normal(width, width, seed=100 + i) / np.float32(width**0.5),
            f"g{i}": np.float32(gain),
        }
        nodes += [
            helper.make_node("MatMul", [values[i], weight], [f"h{i}"]),
            helper.make_node("Tanh", [f"h{i}"], [f"t{i}"]),
            helper.make_node("Mul", [f"t{i}", f"g{i}"], [f"b{i}"]),
            helper.make_node("Add", [values[i], f"b{i}"], [values[i + 1]]),
        ]
    return nodes, constants


def branches(path, gains=(1, 0.3, 0.03), width=WIDTH, axes=("batch",), names=None):
    nodes, constants = branch_nodes(gains, width, names)
    like = (np.float32, [*axes, width])
    return save(make_model(nodes, {"x": like}, {"y": like}, constants), path)


def rows(count, seed=1, width=WIDTH):
    return {"x": normal(count, width, seed=seed)}


def search(model, out, budget, calib=None, **options):
    options = {"minimize": "size", "threads": 1} | options
    return bw.quantize(model, out, calib=rows(64) if calib is None else calib, budget=budget, **options)


def both_outputs(model, out, feed):
    return (run_ours(path, feed, threads=1)[0].astype(np.float64) for path in (model, out))


def log_softmax(x):
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


METRICS = {
    "sqnr": sqnr,
    "cosine": lambda x, y: np.vdot(x, y) / np.linalg.norm(x) / np.linalg.norm(y),
    "pcc": lambda x, y: np.corrcoef(x.ravel(), y.ravel())[0, 1],
    "top1": lambda x, y: np.mean(x.argmax(-1) == y.argmax(-1)),
    "kl": lambda x, y: np.mean(np.sum(np.exp(log_softmax(x)) * (log_softmax(x) - log_softmax(y)), -1)),
}
