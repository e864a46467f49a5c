"""Writes the fuzzers' first inputs, their dictionaries and the fixed models: python seeds.py FOLDER

Most ONNX seeds are the small models that our tests run, ONNX's own node cases among them.
"""

import hashlib
import io
import itertools
import json
import re
import struct
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.external_data_helper import set_external_data

import bitwright

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "tests/python"))
from support import make_model, normal  # noqa: E402

MOST_BYTES = 24_000
MODEL_TESTS = """attention_graphs cadence conformance control_flow decoding fusion import_attention
    import_graphs import_microsoft import_opsets operator_errors operators plans prepare roles simplify
    tenstorrent_plans"""
node = helper.make_node


def keep(folder, data):
    folder.mkdir(parents=True, exist_ok=True)
    if len(data) <= MOST_BYTES:
        (folder / hashlib.sha1(data).hexdigest()).write_bytes(data)


def self_contained(model, feed):
    """The fuzzer makes up its inputs, so lists of sizes and axes become constants, and other shapes fixed."""
    for position, value in reversed(list(enumerate(model.graph.input))):
        if value.name not in feed:
            continue
        tensor = numpy_helper.from_array(np.asarray(feed[value.name]), value.name)
        if position > 0 and (tensor.data_type != tensor.FLOAT or np.prod(tensor.dims) <= 8):
            model.graph.initializer.append(tensor)
            del model.graph.input[position]
        else:
            value.CopyFrom(helper.make_tensor_value_info(value.name, tensor.data_type, tensor.dims))
    return model


def harvest_tests(folder):
    opened, run = bitwright.Session.__init__, bitwright.Session.run
    files = {}

    def noting_init(session, model, *arguments, **options):
        files.pop(id(session), None)
        opened(session, model, *arguments, **options)
        data = model if isinstance(model, bytes) else Path(model).read_bytes()
        if len(data) <= MOST_BYTES:
            files[id(session)] = data

    def noting_run(session, names, feed, *arguments, **options):
        results = run(session, names, feed, *arguments, **options)
        data = files.pop(id(session), None)
        if data and sum(np.asarray(array).nbytes for array in feed.values()) <= MOST_BYTES:
            keep(folder / "onnx", self_contained(onnx.load_from_string(data), feed).SerializeToString())
            keep(folder / "onnx", data)
        return results

    with tempfile.TemporaryDirectory() as temporary, pytest.MonkeyPatch.context() as patch:
        patch.setattr(bitwright.Session, "__init__", noting_init)
        patch.setattr(bitwright.Session, "run", noting_run)
        modules = [str(ROOT / f"tests/python/test_{name}.py") for name in MODEL_TESTS.split()]
        pytest.main(["--quiet", "--tb=no", f"--basetemp={temporary}", "-k", "not as_many_cases", *modules])
        for path in [*Path(temporary).rglob("*.toml"), *ROOT.glob("plans/**/*.toml")]:
            if path.is_file():
                keep(folder / "plan", re.sub(rb"#.*\n", b"", path.read_bytes()))


def attention_model():
    def linear(name, source):
        return [
            node("MatMul", [source, f"{name}.weight"], [f"{name}.product"], f"/{name}/MatMul"),
            node("Add", [f"{name}.product", "bias"], [name], f"/{name}/Add"),
        ]

    def heads(name, order):
        return [
            node("Reshape", [name, "heads"], [f"{name}.split"]),
            node("Transpose", [f"{name}.split"], [f"{name}.heads"], perm=order),
        ]

    nodes = [
        node("Gather", ["table", "ids"], ["embedded"]),
        node("LayerNormalization", ["embedded", "bias", "bias"], ["x"]),
        *linear("q", "x"), *linear("k", "x"), *linear("v", "x"),
        *heads("q", [0, 2, 1, 3]), *heads("k", [0, 2, 3, 1]), *heads("v", [0, 2, 1, 3]),
        node("MatMul", ["q.heads", "k.heads"], ["scores"]),
        node("Softmax", ["scores"], ["shares"]),
        node("MatMul", ["shares", "v.heads"], ["mixed"]),
        node("Transpose", ["mixed"], ["tokens"], perm=[0, 2, 1, 3]),
        node("Reshape", ["tokens", "merged"], ["attended"]),
        *linear("up", "attended"),
        node("Gelu", ["up"], ["active"]),
        *linear("down", "active"),
        node("Add", ["down", "x"], ["y"]),
    ]  # fmt: skip
    names = ["table", *(f"{name}.weight" for name in ["q", "k", "v", "up", "down"])]
    weights = {name: normal(16, 16, seed=seed) / 4 for seed, name in enumerate(names)}
    weights |= {"bias": normal(16), "heads": [0, 0, 2, 8], "merged": [0, 0, 16]}
    return make_model(nodes, {"ids": (np.int64, [1, 4])}, ["y"], weights)


def convolutions_model():
    nodes = [
        node("Conv", ["x", "first", "bias"], ["a"], pads=[1] * 4),
        node("Relu", ["a"], ["b"]),
        node("Conv", ["b", "depthwise"], ["c"], pads=[1] * 4, group=16),
        node("Add", ["b", "c"], ["d"]),
        node("MaxPool", ["d"], ["e"], kernel_shape=[2, 2], strides=[2, 2]),
        node("GlobalAveragePool", ["e"], ["f"]),
        node("Flatten", ["f"], ["g"]),
        node("Gemm", ["g", "last"], ["y"], transB=1),
    ]
    weights = {"first": (16, 3, 3, 3), "bias": (16,), "depthwise": (16, 1, 3, 3), "last": (4, 16)}
    weights = {name: normal(*shape) for name, shape in weights.items()}
    return make_model(nodes, {"x": (np.float32, [1, 3, 4, 4])}, ["y"], weights)


def write_models(folder, seeds):
    """The plan target applies its plans to two of them, and the data targets feed the other three."""
    token_nodes = [
        node("Gather", ["table", "ids"], ["rows"]),
        node("Where", ["mask", "ids", "ids"], ["kept"]),
    ]
    token_inputs = {"ids": (np.int64, [2, "tokens"]), "mask": (bool, ["batch", "tokens"])}
    models = {
        "attention": attention_model(),
        "convolutions": convolutions_model(),
        "rows": make_model([node("Softmax", ["x"], ["y"])], {"x": (np.float32, ["batch", "n"])}, ["y"]),
        "tokens": make_model(token_nodes, token_inputs, ["rows", "kept"], {"table": normal(8, 2)}),
        "flags": make_model([node("Not", ["x"], ["y"])], {"x": (bool, [1, 4])}, ["y"]),
    }
    for name, model in models.items():
        onnx.save(model, folder / f"{name}.onnx")
        keep(seeds, model.SerializeToString())
    for name, plan in itertools.product(["attention", "convolutions"], bitwright.plans()):
        feed = {"ids": np.arange(4)[None]} if name == "attention" else {"x": normal(1, 3, 4, 4)}
        bitwright.quantize(folder / f"{name}.onnx", folder / "small.onnx", plan=plan.name, calib=[feed])
        small = onnx.load(folder / "small.onnx")
        del small.functions[:]  # we never read their bodies, where most mutations would fall
        keep(seeds, small.SerializeToString())
    external = models["tokens"]
    set_external_data(external.graph.initializer[0], "weights.bin", 64, 64)
    keep(seeds, external.SerializeToString())


def saved(save, *arrays, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


def safetensors_parts(arrays):
    header, offset = {"__metadata__": {"format": "pt"}}, 1
    for name, array in arrays.items():
        dtype = "BOOL" if array.dtype == bool else f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [offset, offset + array.nbytes]}
        offset += array.nbytes
    return json.dumps(header).encode(), b"\0" + b"".join(array.tobytes() for array in arrays.values())


def write_arrays(folder):
    dtypes = ["<f4", ">f8", "<f2", "<i8", ">i4", "u1", "?", "<c8"]
    for dtype, shape, order in itertools.product(dtypes, [(), (4,), (2, 4), (4, 1, 4), (0, 4)], "CF"):
        x = np.asarray(np.indices(shape).sum(0) % 2, dtype, order)
        arrays = {"x": x, "ids": x, "mask": x.astype(bool)}
        keep(folder / "npy", saved(np.save, x) + bytes(32))
        keep(folder / "npz", saved(np.savez_compressed if order == "F" else np.savez, **arrays))
        keep(folder / "npz", b"".join(saved(np.save, array) for array in arrays.values()))
        header, data = safetensors_parts(arrays)
        keep(folder / "safetensors", header + data)
        keep(folder / "safetensors", struct.pack("<Q", len(header)) + header + data)


def write_dictionary(path, *sources):
    """The words that these sources have in quotes, such as keys and the names of types."""
    text = "".join(file.read_text() for pattern in sources for file in ROOT.glob(pattern))
    path.write_text("\n".join(sorted(set(re.findall(r'"[\w.]{1,32}"', text)))) + "\n")


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    write_models(folder, folder / "seeds/onnx")
    write_arrays(folder / "seeds")
    write_dictionary(folder / "onnx.dict", "src/ops/**/*.cc", "src/rewrite/import/*.cc", "src/formats/*.cc")
    write_dictionary(
        folder / "plan.dict", "src/quantize/plan/*.cc", "src/quantize/layers/*.cc", "src/formats/*.cc"
    )
    for target, source in [("npy", "npy"), ("npz", "np?"), ("safetensors", "safetensors")]:
        write_dictionary(folder / f"{target}.dict", f"src/io/**/{source}.cc")
    harvest_tests(folder / "seeds")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
