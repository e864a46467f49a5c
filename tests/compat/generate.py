"""Fills a new folder of fixtures, which already has its TOML files. README.md has the command."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from PIL import Image
from support import make_model, sqnr
from test_compat import CHAINS, least_agreement

import bitwright as bw

BUILD = Path(bw.__file__).parents[2]
FAMILIES = [
    *("int8", "int8-static", "int16", "int4", "bf16", "fp8", "mxfp8", "mxfp4", "nvfp4"),
    *("cadence/default", "cadence/a16-linear", "cadence/w8a32", "tenstorrent/all-bf8-lofi"),
]
TOKENS, WIDTH, VOCABULARY = 16, 32, 48
random = np.random.default_rng(11)


class Builder:
    """A node's result is named after it."""

    def __init__(self):
        self.nodes, self.constants = [], {}

    def node(self, op, name, *inputs, **attributes):
        for i, value in enumerate(inputs):
            if not isinstance(value, str):
                self.constants[f"{name}.{i}"] = value
        names = [value if isinstance(value, str) else f"{name}.{i}" for i, value in enumerate(inputs)]
        self.nodes.append(onnx.helper.make_node(op, names, [name], name, **attributes))
        return name

    def linear(self, name, x, inputs, outputs):
        product = self.node("MatMul", f"{name}.product", x, normal(inputs, outputs) / np.float32(inputs**0.5))
        return self.node("Add", name, product, normal(outputs) / 4)

    def conv(self, name, x, inputs, outputs, side):
        weights = normal(outputs, inputs, side, side) / np.float32(side * inputs**0.5)
        return self.node("Conv", name, x, weights, normal(outputs) / 4, pads=[side // 2] * 4)


def normal(*shape):
    return random.standard_normal(shape).astype(np.float32)


def rotated_head(b, name, x):
    """[batch, 1, tokens, width], after rotate-half RoPE."""
    angles = np.tile(np.outer(np.arange(TOKENS), 100.0 ** -np.linspace(0, 1, WIDTH // 2)), 2).astype(
        np.float32
    )
    x = head(b, name, x)
    low = b.node("Slice", f"{name}.low", x, [0], [WIDTH // 2], [-1])
    high = b.node("Slice", f"{name}.high", x, [WIDTH // 2], [WIDTH], [-1])
    turned = b.node("Concat", f"{name}.turned", b.node("Neg", f"{name}.minus", high), low, axis=-1)
    cosine = b.node("Mul", f"{name}.cos", x, np.cos(angles))
    return b.node("Add", f"{name}.rotated", cosine, b.node("Mul", f"{name}.sin", turned, np.sin(angles)))


def head(b, name, x):
    split = b.node("Reshape", f"{name}.split", b.linear(name, x, WIDTH, WIDTH), [0, 0, 1, WIDTH])
    return b.node("Transpose", f"{name}.head", split, perm=[0, 2, 1, 3])


def transformer_block(b, x):
    normed = b.node("LayerNormalization", "block.norm", x, 1 + normal(WIDTH) / 8, normal(WIDTH) / 8)
    q, k, v = (
        rotated_head(b, "block.q", normed),
        rotated_head(b, "block.k", normed),
        head(b, "block.v", normed),
    )
    scores = b.node("MatMul", "block.scores", q, b.node("Transpose", "block.keys", k, perm=[0, 1, 3, 2]))
    scaled = b.node("Mul", "block.scaled", scores, np.float32(WIDTH**-0.5))
    mixed = b.node("MatMul", "block.attention", b.node("Softmax", "block.softmax", scaled), v)
    merged = b.node("Transpose", "block.merged", mixed, perm=[0, 2, 1, 3])
    rows = b.node("Reshape", "block.rows", merged, [0, 0, WIDTH])
    x = b.node("Add", "block.sum", x, b.linear("block.out", rows, WIDTH, WIDTH))
    gate, up = b.linear("block.gate", x, WIDTH, WIDTH), b.linear("block.up", x, WIDTH, WIDTH)
    silu = b.node("Mul", "block.silu", gate, b.node("Sigmoid", "block.sigmoid", gate))
    b.node("Add", "text", x, b.linear("block.down", b.node("Mul", "block.gated", silu, up), WIDTH, WIDTH))


def float_model():
    """Lone layers on the inputs, whose results are exact but for a sum's order, and two chains."""
    b = Builder()
    lone = [b.linear(f"linear{i}", "x", 64, 8) for i in range(6)] + [b.conv("conv", "image", 16, 8, 3)]
    lone.append(b.node("Gather", "embedding", normal(VOCABULARY, WIDTH), "ids"))
    transformer_block(b, "embedding")
    first = b.node("Relu", "net.relu", b.conv("net.first", "image", 16, 16, 1))
    b.node("Add", "picture", first, b.conv("net.second", first, 16, 16, 1))
    inputs = {
        "x": (np.float32, ["batch", 64]),
        "image": (np.float32, ["batch", 16, 4, 4]),
        "ids": (np.int64, ["batch", TOKENS]),
    }
    return make_model(b.nodes, inputs, [*lone, *CHAINS], b.constants)


def classifier():
    b = Builder()
    features = b.node("Relu", "relu", b.conv("conv", "image", 3, 8, 3))
    b.linear("logits", b.node("Flatten", "flat", features), 8 * 4 * 4, 10)
    return make_model(b.nodes, {"image": (np.float32, ["batch", 3, 4, 4])}, ["logits"], b.constants)


def samples(count):
    ids = random.integers(0, VOCABULARY, (count, TOKENS))
    return {"x": normal(count, 64), "image": normal(count, 16, 4, 4), "ids": ids}


def results(session, inputs):
    return dict(
        zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True)
    )


def results_in_ort(model, inputs):
    """Unoptimized, since its fused kernels saturate on signed bytes on some CPUs."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return results(ort.InferenceSession(model, options), inputs)


def save_results(folder, model, path):
    """Runs the model, and checks it against ONNX Runtime."""
    inputs, floats = dict(np.load(folder / "inputs.npz")), np.load(folder / "float.npz")
    ours, theirs = results(bw.Session(model), inputs), results_in_ort(model, inputs)
    agreements = {name: sqnr(theirs[name], ours[name]) for name in ours}
    print(f"{path.stem:28}", *(f"{value:6.1f}" for value in agreements.values()), "dB against ONNX Runtime")
    # There a device's own summation, and attention's narrow probabilities, take their nearest float form.
    plan = bw.inspect(model).saved_plan
    is_spelled_exactly = "device" not in plan and "narrow" not in plan
    for name, agreement in agreements.items():
        assert agreement >= (least_agreement(name, floats[name], ours[name]) if is_spelled_exactly else 25), (
            name
        )
    np.savez_compressed(path, **ours)


def save_models(folder):
    models = folder / "models"
    for plan in FAMILIES:
        calib = folder / "calib.npz" if plan == "int8-static" or plan.startswith("cadence/") else None
        bw.quantize(folder / "float.onnx", models / f"{plan.replace('/', '-')}.onnx", plan=plan, calib=calib)
    for plan in ("formats", "engine", "prepared"):
        bw.quantize(folder / "float.onnx", models / f"{plan}.onnx", plan=folder / "plans" / f"{plan}.toml")
    subprocess.check_call(
        [BUILD / "tests/compat/store_externally", models / "int8.onnx", models / "external.onnx"]
    )
    for model in sorted(models.glob("*.onnx")):
        save_results(folder, model, model.with_suffix(".npz"))


def save_plans(folder, scratch):
    source, calib, written = folder / "float.onnx", folder / "calib.npz", scratch / "written.onnx"
    searched = folder / "plans" / "searched.toml"
    bw.quantize(source, written, calib=calib, budget={"sqnr": 10}, minimize="size", save_plan=searched)
    assert "algorithms" in searched.read_text()
    for plan in sorted(folder.glob("plans/*.toml")):
        layers = bw.quantize(source, written, plan=plan, calib=calib).layers
        rows = (json.dumps([each.name, each.weights, each.activations, each.outputs]) for each in layers)
        plan.with_suffix(".json").write_text("[\n" + ",\n".join(rows) + "\n]\n")
        save_results(folder, written, plan.with_suffix(".npz"))


def main():
    folder = Path(sys.argv[1])
    if any(path.suffix in (".onnx", ".npz") for path in folder.rglob("*")):
        sys.exit(f"{folder} has been filled, and fixtures are never made again; name a new folder")
    (folder / "models").mkdir()
    (folder / "images").mkdir()
    onnx.save(float_model(), folder / "float.onnx")
    np.savez_compressed(folder / "calib.npz", **samples(48))
    np.savez_compressed(folder / "inputs.npz", **(inputs := samples(2)))
    np.savez_compressed(folder / "float.npz", **results_in_ort(folder / "float.onnx", inputs))
    save_models(folder)
    with tempfile.TemporaryDirectory() as scratch:
        save_plans(folder, Path(scratch))

    onnx.save(classifier(), folder / "classifier.onnx")
    for i in range(2):
        Image.fromarray(random.integers(0, 256, (6, 8, 3), np.uint8)).save(folder / "images" / f"{i}.png")
    bench = [BUILD / "bitwright", "bench", folder / "classifier.onnx", "--threads", "1"]
    subprocess.run([*bench, "--save", folder / "benchmark.json"], check=True, capture_output=True)


if __name__ == "__main__":
    main()
