"""Each limit of docs/limits.md is refused by name, within a cap on address space and CPU time."""

import io
import itertools
import json
import re
import struct
import subprocess
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from conftest import SANITIZED
from onnx import TensorProto, helper
from support import make_graph, make_model, save

node = helper.make_node
ANY = (np.float32, None)
# A sanitizer reserves terabytes of address space, and is many times slower.
CAPS = "" if SANITIZED else "ulimit -v 2000000 && ulimit -t 20 &&"


@pytest.fixture
def run(executable, tmp_path, monkeypatch):
    """Runs model.onnx on `data` under the caps, and returns its messages."""
    monkeypatch.chdir(tmp_path)
    write_model([node("Neg", ["x"], ["y"])])
    np.save("x.npy", np.ones(4, np.float32))

    def call(data="x.npy", *options, status=1):
        words = ["run", "model.onnx", "--input", data, "-o", "y.npz", "--threads", "1", *options]
        command = ["sh", "-c", f'{CAPS} exec "$@"', "sh", executable, *words]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode == status, done.stderr[-2000:]
        return done.stderr

    return call


def write_model(nodes, weights=None, x=ANY, **options):
    save(make_model(nodes, {"x": x}, {"y": ANY}, weights, **options), "model.onnx")


def over(what, limit):
    return f"{what} is over the limit of {limit}"


def field(number, payload):
    """A protobuf field of bytes. protobuf's own writer would refuse some of these messages, or take long."""
    length, rest = b"", len(payload)
    while rest >= 128:
        length, rest = length + bytes([rest % 128 + 128]), rest // 128
    return bytes([number * 8 + 2]) + length + bytes([rest]) + payload


def write_graph(graph):
    Path("model.onnx").write_bytes(field(7, graph) + field(8, b"\x10\x15"))


def function(name, nodes):
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("f", 1)]
    return helper.make_function("f", name, ["x"], ["y"], nodes, opsets)


def call(name, source="x", result="y"):
    return node(name, [source], [result], domain="f")


def write_calls(levels, body, last):
    """Function i is `body` of the name of function i + 1."""
    functions = [function(f"F{i}", body(f"F{i + 1}")) for i in range(levels)]
    write_model([call("F0")], domains=["f"], functions=[*functions, function(f"F{levels}", [last])])


def twice(name):
    return [call(name, "x", "h"), call(name, "h", "y")]


def test_nested_subgraphs(run):
    graph = b""
    for _ in range(2000):
        graph = field(1, field(5, b"\xa0\x01\x05" + field(6, graph)))
    write_graph(graph)
    assert over("the depth of nested subgraphs", 32) in run()


def test_subgraphs_that_nest_through_functions(run):
    def branching(name):
        deeper = make_graph([call(name, "x", "a")], {}, ["a"])
        plain = make_graph([node("Neg", ["x"], ["b"])], {}, ["b"])
        return [node("If", ["x"], ["y"], then_branch=deeper, else_branch=plain)]

    write_calls(40, branching, node("Neg", ["x"], ["y"]))
    assert over("the depth of nested subgraphs", 32) in run()


@pytest.mark.parametrize("depth", [100, 101, 5000])
def test_nested_calls(run, depth):
    write_calls(depth - 1, lambda name: [call(name)], node("Neg", ["x"], ["y"]))
    if depth > 100:
        assert over("the depth of nested function calls", 100) in run()
    else:
        run(status=0)
        assert np.load("y.npz")["y"].tolist() == [-1] * 4


def test_nodes_in_the_file(run):
    write_graph(field(1, b"") * 1_000_001)
    assert over("the number of nodes", 1_000_000) in run()


def test_nodes_after_inlining(run):
    write_calls(60, twice, node("Neg", ["x"], ["y"]))
    assert over("the number of nodes, with functions inlined,", 1_000_000) in run()


def test_bytes_after_inlining(run):
    write_calls(14, twice, node("Einsum", ["x"], ["y"], equation=" " * 2**20))
    assert over("the size in bytes of the inlined nodes", 2**29) in run()


@pytest.mark.slow
def test_nodes_after_expanding_operators(run):
    names = ["x", *(f"h{i}" for i in range(40_000)), "y"]
    nodes = [node("Attention", [a, a, a], [b], is_causal=1) for a, b in itertools.pairwise(names)]
    write_model(nodes, x=(np.float32, [1, 1, 1, 4]), opset=23)
    assert over("the number of nodes that expanding operators adds", 250_000) in run()


@pytest.mark.parametrize(
    ("nodes", "weights", "x"),
    [
        ([node("Neg", ["x"], ["y"])], {}, (np.float32, [1] * 65)),
        ([node("Reshape", ["x", "to"], ["y"])], {"to": [4] + [1] * 64}, ANY),
        ([node("Unsqueeze", ["x", "axes"], ["y"])], {"axes": np.arange(500_000)}, ANY),
        ([node("Transpose", ["x"], ["y"], perm=range(65))], {}, ANY),
    ],
    ids=["declared", "reshaped", "unsqueezed", "transposed"],
)
def test_rank_in_a_model(run, nodes, weights, x):
    write_model(nodes, weights, x)
    assert over("the rank", 64) in run()


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ([1] * 65, over("the rank", 64)),
        ([2**40, 2**40], f"the limit is {2**48} elements"),
        ([2**40], f"takes {2**42} bytes, but its data has 4"),
    ],
)
def test_declared_sizes_of_a_weight(run, dims, message):
    model = make_model([node("Add", ["x", "w"], ["y"])], {"x": ANY}, {"y": ANY})
    model.graph.initializer.append(TensorProto(name="w", dims=dims, data_type=1, raw_data=bytes(4)))
    save(model, "model.onnx")
    assert message in run()


@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        ("ConstantOfShape", ["size"]),
        ("Expand", ["one", "size"]),
        ("Tile", ["one", "size"]),
        ("Range", ["one", "end", "one"]),
    ],
)
@pytest.mark.parametrize(
    ("size", "message"),
    [(2**45, "over the limit of this machine's memory"), (2**60, f"the limit is {2**48} elements")],
)
def test_constants_that_ask_for_too_much(run, op, inputs, size, message):
    write_model([node(op, inputs, ["y"])], {"size": [size], "one": np.float32([1]), "end": np.float32(size)})
    assert message in run()


def test_windows(run):
    write_model([node("MaxPool", ["x"], ["y"], kernel_shape=[2**20 + 1])])
    assert f"kernel_shape must be from 1 to {2**20}" in run()


def npy(shape, version=1, padding=0):
    header = f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}".encode() + b" " * padding
    length = struct.pack("<H" if version == 1 else "<I", len(header))
    return b"\x93NUMPY" + bytes([version, 0]) + length + header + bytes(16)


def safetensors(header, length=None):
    return struct.pack("<Q", length or len(header)) + header.encode() + bytes(16)


def entry(shape):
    return json.dumps({"x": {"dtype": "F32", "shape": shape, "data_offsets": [0, 16]}})


def bomb():
    """An archive whose member claims 4 GB."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", npy((10**9,)))
        archive.getinfo("x.npy").file_size = 4 * 10**9 + 128
    return file.getvalue()


def crowded_archive():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("x.npy", npy((4,)))
        archive.filelist *= 65_536
    return file.getvalue()


DATA = [
    ("a.npy", lambda: npy((1,) * 65), over("the rank", 64)),
    ("a.npy", lambda: npy((2**40, 2**40)), f"the limit is {2**48} elements"),
    ("a.npy", lambda: npy((2**40,)), f"takes {2**42} bytes, found 16"),
    ("a.npy", lambda: npy((4,), 2, 70_000), over("the length of the .npy header", 65_535)),
    ("a.npz", bomb, over("the ratio of its unpacked size to its packed size", 100)),
    ("a.npz", crowded_archive, over("the number of members", 65_535)),
    ("a.safetensors", lambda: safetensors(entry([4] + [1] * 64)), over("the rank", 64)),
    ("a.safetensors", lambda: safetensors(entry([2**40])), "bytes 0 to 16 do not fit"),
    ("a.safetensors", lambda: safetensors("[" * 10**6), over("the depth of nesting", 32)),
]


@pytest.mark.parametrize(("name", "contents", "message"), DATA)
def test_data_files(run, name, contents, message):
    Path(name).write_bytes(contents())
    assert message in run(name)


def test_a_long_safetensors_header(run):
    with Path("a.safetensors").open("wb") as file:
        file.write(safetensors("{}", 10**9))
        file.truncate(2 * 10**9)
    assert over("the length of the safetensors header", 10**8) in run("a.safetensors")


def test_samples_that_hold_nothing(run):
    write_model([node("Neg", ["x"], ["y"])], x=(np.float32, [1, "n"]))
    Path("a.npy").write_bytes(npy((2**40, 0)))
    assert over("the number of samples that hold no values", 65_536) in run("a.npy")


def png(width, height):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(64))) + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("width", "height", "side", "message"),
    [
        (70_000, 1, 8, over("the longer side", 65_535)),
        (60_000, 60_000, 8, over("the number of pixels", 2**28)),
        (4, 4, 2**20, over("the longer side", 65_535)),
    ],
)
def test_images(run, width, height, side, message):
    write_model([node("Neg", ["x"], ["y"])], x=(np.float32, [1, 3, side, side]))
    Path("a.png").write_bytes(png(width, height))
    assert message in run("a.png")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lambda: "a = " + "[" * 10**5, over("the depth of nesting", 32)),
        (lambda: "a" + ".a" * 10**6 + " = 1", over("the depth of nesting", 32)),
        (lambda: "b = '''#''''\n[a" + '."]"' * 10**6 + "]", over("the depth of nesting", 32)),
        (lambda: "\n" * (2**24 + 1), over("the size in bytes", 2**24)),
    ],
    ids=["brackets", "dotted key", "quoted parts", "size"],
)
def test_plan_text(run, text, message):
    Path("plan.toml").write_text(text())
    assert message in run("x.npy", "--plan", "plan.toml")


def test_brackets_and_dots_in_strings_and_comments_do_not_nest(run):
    noise = "[{." * 40
    Path("plan.toml").write_text(f'# {noise}\n[[rule]]\nname = [\'{noise}\', "\\"{noise}"]\n')
    assert "matches" in run("x.npy", "--plan", "plan.toml", status=0)


@pytest.mark.parametrize(
    ("files", "each", "message"),
    [(40, 1, over("the depth of includes", 32)), (30, 2, over("the number of includes", 1000))],
)
def test_plan_includes(run, files, each, message):
    for i in range(files):
        Path(f"{i}.toml").write_text(f'[[rule]]\ninclude = "{i + 1}.toml"\n' * each)
    Path(f"{files}.toml").write_text("")
    assert message in run("x.npy", "--plan", "0.toml")


def test_the_page_states_every_limit():
    root = Path(__file__).parents[2]
    page = (root / "docs/limits.md").read_text()
    values = re.findall(r"kMost\w+ = (.*?);", (root / "src/base/input_limits.h").read_text())
    spelled = [value.replace("Index{1} << ", "2^").replace("'", ",") for value in values]
    assert len(spelled) > 10
    assert [value for value in spelled if not re.search(rf"\| {re.escape(value)}\b", page)] == []
