"""DATA in every form. A model that returns its inputs shows what `bitwright run` fed it."""

import json
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from onnx import helper, numpy_helper
from support import make_model, normal, save


@pytest.fixture
def feed(cli, tmp_path):
    """feed(data, x=(dtype, shape), ...) gives the joined outputs and the number of batches, or the error."""

    def call(data, status=0, **inputs):
        model = save(make_model([], inputs, inputs, opset=25), tmp_path / "model.onnx")
        done = cli("run", model, "--input", data, "-o", tmp_path / "out.npz", "--json", status=status)
        if status != 0:
            return done.stderr
        return dict(np.load(tmp_path / "out.npz")), json.loads(done.stdout)["batches"]

    return call


@pytest.fixture
def npz(tmp_path):
    def write(*unnamed, **arrays):
        np.savez(tmp_path / "données 1.npz", *unnamed, **arrays)
        return tmp_path / "données 1.npz"

    return write


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def save_version_2(path, x):
    with path.open("wb") as file:
        np.lib.format.write_array(file, x, version=(2, 0))


WRITERS = {
    "plain.npz": lambda path, x: np.savez(path, x=x),
    "compressed.npz": lambda path, x: np.savez_compressed(path, x=x),
    "unnamed.npz": lambda path, x: np.savez(path, x),
    "labels.npz": lambda path, x: np.savez(path, x=x, text=["a"], ragged=np.array([[], [1]], object)),
    "fortran.npz": lambda path, x: np.savez(path, x=np.asfortranarray(x)),
    "plain.npy": np.save,
    "version-2.npy": save_version_2,
    "big-endian.npy": lambda path, x: np.save(path, x.astype(">f8")),
    "float16.npy": lambda path, x: np.save(path, x.astype(np.float16)),
    "integers.npy": lambda path, x: np.save(path, x.astype(np.int8)),
    "plain.SAFETENSORS": lambda path, x: safetensors.numpy.save_file({"a": x + 1, "x": x}, path, {"k": "v"}),
    "bfloat16.safetensors": lambda path, x: safetensors.numpy.save_file(
        {"x": x.astype(ml_dtypes.bfloat16)}, path
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_files_as_people_save_them(feed, tmp_path, name):
    x = np.arange(-12, 12, dtype=np.float32).reshape(4, 2, 3)
    WRITERS[name](tmp_path / name, x)
    outputs, batches = feed(tmp_path / name, x=(np.float32, [1, 2, 3]))
    assert_same(outputs["x"], x)
    assert batches == 4


@pytest.mark.parametrize(
    ("declared", "given", "joined", "batches"),
    [
        (["n", 3], (6, 3), (6, 3), 1),
        ([2, 3], (6, 3), (6, 3), 3),
        ([1, "length"], (4, 1, 5), (4, 1, 5), 4),
        ([3], (4, 3), (4, 3), 4),
        ([], (4,), (4,), 4),
        (["n", 2, 3], (2, 3), (1, 2, 3), 1),
        (["n", 3], (0, 3), (0, 3), 1),
    ],
)
def test_stacks_are_split_and_joined(feed, npz, declared, given, joined, batches):
    x = normal(*given)
    outputs, count = feed(npz(x=x), x=(np.float32, declared))
    assert_same(outputs["x"], x.reshape(joined))
    assert count == batches


def test_inputs_are_split_in_step_or_shared(feed, npz):
    a, b, scales = normal(4, 2), normal(4, 3), normal(3)
    inputs = {"a": (np.float32, [1, 2]), "b": (np.float32, ["batch", 3]), "scales": (np.float32, [3])}
    outputs, _ = feed(npz(a=a, b=b, scales=scales), **inputs)
    assert_same(outputs["b"], b)
    assert_same(outputs["scales"], np.tile(scales, (4, 1)))
    assert "different numbers of samples" in feed(npz(a=a, b=b[:3], scales=scales), status=1, **inputs)


@pytest.mark.parametrize(
    ("declared", "samples"),
    [(["batch", 6], 6), ([None, 6], 6), (["frames", 6], None), (["n", "n"], None), ([None, "batch"], None)],
)
def test_only_a_batch_axis_is_split_for_measuring(cli, npz, tmp_path, declared, samples):
    """A softmax over the first axis gives ones if, and only if, that axis was split."""
    io = {"x": (np.float32, declared)}, {"y": (np.float32, declared)}
    softmax = make_model([helper.make_node("Softmax", ["x"], ["y"], axis=0)], *io)
    ones = make_model([helper.make_node("Exp", ["x"], ["y"])], *io)
    models = save(softmax, tmp_path / "a.onnx"), save(ones, tmp_path / "b.onnx")
    result = json.loads(cli("compare", *models, "--input", npz(x=np.zeros((6, 6))), "--json").stdout)
    assert result["outputs"][0]["max_error"] == pytest.approx(0 if samples else 5 / 6)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (np.array([-(2**31), 7], np.int32), np.int64),
        (np.array([-3.0, 2.0**40]), np.int64),
        (np.array([2**63 - 1, 1], np.uint64), np.int64),
        (np.array([0, 1]), np.bool_),
        (np.array([True, False]), np.int64),
        (np.array([0.1, -70000]), np.float16),
        (np.array([0.1, np.nan]), np.float32),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_conversions(feed, npz, values, dtype):
    assert_same(feed(npz(x=values), x=(dtype, [2]))[0]["x"], values.astype(dtype))


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(0.5, np.int64), (np.nan, np.int64), (2**31, np.int32), (-1, np.uint64), (2, np.bool_)],
)
def test_a_conversion_never_changes_an_integer(feed, npz, value, dtype):
    error = feed(npz(x=[0, value]), x=(dtype, [1]), status=1)
    assert f'données 1.npz, sample 1: input "x": {np.dtype(dtype)} cannot hold' in error


@pytest.mark.parametrize(("dtype", "stored"), [(ml_dtypes.bfloat16, np.float32), (ml_dtypes.int4, np.int8)])
def test_types_that_numpy_lacks_are_widened(feed, npz, dtype, stored):
    x = np.array([-8, 7, 0, -1, 3], stored)
    assert_same(feed(npz(x=x), x=(dtype, [5]))[0]["x"], x)


def test_folder_in_name_order_without_strays(feed, tmp_path):
    folder = tmp_path / "batches"
    (folder / "old").mkdir(parents=True)
    x = normal(6, 3)
    np.save(folder / "b.npy", x[1:4])
    safetensors.numpy.save_file({"x": x[4:]}, folder / "c.safetensors")
    np.savez(folder / "a.npz", x=x[:1])
    for stray in ("._a.npz", ".DS_Store", "notes.txt", "plot.png"):
        (folder / stray).write_text("stray")
    outputs, batches = feed(folder, x=(np.float32, ["n", 3]))
    assert_same(outputs["x"], x)
    assert batches == 3


def test_results_of_different_lengths_are_kept_apart(feed, tmp_path):
    (tmp_path / "data").mkdir()
    for i in range(2):
        np.savez(tmp_path / "data" / f"{i}.npz", é=normal(1, 3 + i))
    outputs, _ = feed(tmp_path / "data", é=(np.float32, [1, "length"]))
    assert list(outputs) == ["é/0", "é/1"]
    assert_same(outputs["é/1"], normal(1, 4))


def test_results_kept_apart_share_a_line_of_the_summary(cli, tmp_path):
    (tmp_path / "data").mkdir()
    for i in range(12):
        np.savez(tmp_path / "data" / f"{i:02}.npz", x=normal(1, 3 + i))
    inputs = {"x": (np.float32, [1, "length"])}
    model = save(make_model([], inputs, inputs), tmp_path / "model.onnx")
    done = cli("run", model, "--input", tmp_path / "data", "-o", tmp_path / "out.npz")
    assert done.stdout.splitlines()[1:] == ["  x/0 to x/11  float32[1, 3] and other shapes"]


def test_folder_with_a_file_for_each_input(feed, tmp_path):
    (tmp_path / "data").mkdir()
    for seed, name in enumerate(["a", "b", "labels"]):
        np.save(tmp_path / "data" / name, normal(4, 2, seed=seed))
    outputs, _ = feed(tmp_path / "data", a=(np.float32, [1, 2]), b=(np.float32, [1, 2]))
    assert_same(outputs["b"], normal(4, 2, seed=1))


def test_onnx_test_sets_in_numeric_order(feed, tmp_path):
    a, b = normal(12, 2), normal(12, 2, seed=1)
    for i in range(12):
        folder = tmp_path / "data" / f"test_data_set_{i}"
        folder.mkdir(parents=True)
        tensors = [(b, "b"), (a, "a")] if i % 2 else [(a, ""), (b, "")]
        for position, (array, name) in enumerate(tensors):
            tensor = numpy_helper.from_array(array[i : i + 1], name)
            (folder / f"input_{position}.pb").write_bytes(tensor.SerializeToString())
    outputs, _ = feed(tmp_path / "data", a=(np.float32, [1, 2]), b=(np.float32, [1, 2]))
    assert_same(outputs["a"], a)
    assert_same(outputs["b"], b)


@pytest.mark.parametrize("name", ["plain.npz", "compressed.npz", "plain.npy", "plain.SAFETENSORS"])
@pytest.mark.parametrize("kept", [0.02, 0.5, 0.98])
def test_truncated_files(feed, tmp_path, name, kept):
    path = tmp_path / name
    WRITERS[name](path, normal(40, 3))
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    error = feed(path, x=(np.float32, [1, 3]), status=1)
    assert name in error
    assert "truncated" in error


def test_a_flipped_bit_in_an_archive(feed, npz):
    path = npz(x=normal(400, 3))
    contents = bytearray(path.read_bytes())
    contents[len(contents) // 2] ^= 1
    path.write_bytes(contents)
    assert "damaged" in feed(path, x=(np.float32, [1, 3]), status=1)
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() == "x.npy"


def test_other_bad_data(feed, npz, tmp_path):
    def error(data):
        return feed(data, x=(np.float32, [2, 3]), status=1)

    (tmp_path / "empty").mkdir()
    (tmp_path / "pointer.npz").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "absent.npz: there is no such file" in error(tmp_path / "absent.npz")
    assert "empty: the folder has no .npz" in error(tmp_path / "empty")
    assert "LFS" in error(tmp_path / "pointer.npz")
    assert "found no arrays" in error(npz())
    assert "has no samples" in error(npz(x=normal(0, 3)))
    assert "multiple of 2" in error(npz(x=normal(5, 3)))
    assert "pickled" in error(npz(x=np.array([[], [1]], object)))


@pytest.mark.parametrize(
    "inputs",
    [
        {"pixel_values": (["batch", "channels", "height", "width"], [1, 3, 224, 224])},
        {"x": ([None, None, None, 3], [1, 224, 224, 3])},
        {"input_features": (["batch", "feature_size", "frames"], [1, 80, 3000])},
        {"attention_mask": (["b", "t"], [1, 16000]), "input_values": (["b", "t"], [1, 16000])},
        {
            "input_ids": (["batch", "sequence"], [1, 128]),
            "attention_mask": (["batch", "past_sequence + 1"], [1, 128]),
            "past_key_values.0.key": (["batch", 2, "past_sequence", 8], [1, 2, 0, 8]),
        },
        {
            "input_ids": (["batch", 1], [1, 1]),
            "attention_mask": (["batch", "total"], [1, 1]),
            "past_key_values.0.decoder.key": (["batch", 2, "past", 8], [1, 2, 0, 8]),
            "past_key_values.0.encoder.key": (["batch", 2, "source", 8], [1, 2, 128, 8]),
        },
    ],
)
def test_shapes_of_made_up_inputs(cli, tmp_path, inputs):
    declared = {name: (np.float32, shape) for name, (shape, _) in inputs.items()}
    model = save(make_model([], declared, declared), tmp_path / "model.onnx")
    result = json.loads(cli("bench", model, "--json").stdout)
    assert {x["name"]: x["shape"] for x in result["inputs"]} == {name: s for name, (_, s) in inputs.items()}
