"""Models for the tests of reports, ranks and checkpoints, and reading a report's figures."""

import json
import re
from pathlib import Path

import numpy as np
from onnx import helper
from support import make_model, normal, save

DIGITS = Path(__file__).parents[2] / "examples" / "digits"
MODEL, CALIB, EVAL = DIGITS / "model.onnx", DIGITS / "calib.npz", DIGITS / "eval.npz"
HOSTILE_NAMES = [
    "<script>alert(1)</script>",
    "</script><img src=x onerror=alert(2)>",
    "<!--<script>",
    "\"' & \\u003c {{figures}} \u2028 ü",
    "__proto__",
    "NOT-UTF8",
]


def chain(path, names, width=32, weights=None):
    """Linear layers in a row, with a Tanh between each two. Returns the path and the weights."""
    weights = weights or [normal(width, width, seed=i) / np.float32(width**0.5) for i in range(len(names))]
    nodes = []
    for i, name in enumerate(names):
        nodes.append(helper.make_node("MatMul", [f"t{i - 1}" if i else "x", f"w{i}"], [f"y{i}"], name))
        nodes.append(helper.make_node("Tanh", [f"y{i}"], [f"t{i}"]))
    like = (np.float32, ["batch", width])
    constants = {f"w{i}": each for i, each in enumerate(weights)}
    return save(make_model(nodes, {"x": like}, {f"t{len(names) - 1}": like}, constants), path), weights


def hostile_model(path):
    """Returns the names that a report should show."""
    chain(path, HOSTILE_NAMES)
    path.write_bytes(path.read_bytes().replace(b"NOT-UTF8", b"bad\xff\xfeend"))
    return [*HOSTILE_NAMES[:-1], "bad\ufffd\ufffdend"]


def read_figures(path):
    """What the page's script is given."""
    (text,) = re.findall(r'<script type="application/json" id="figures">([^<]*)</script>', path.read_text())
    return json.loads(text, object_hook=lambda each: float(each["number"]) if "number" in each else each)
