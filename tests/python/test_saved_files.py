"""Data and plans as people save them give the clean file's result, through every command and Python."""

import io
import json
import os
import re
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node as node
from PIL import Image
from quantized import weight
from report_support import chain, read_figures
from support import make_model, normal, save

import bitwright as bw

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

X = np.random.default_rng(0).integers(-9, 9, (12, 16)).astype(np.float32)
LABELS = {"labels": np.arange(12), "files": np.array(["é.png"] * 12), "boxes": np.array([[], [1]], object)}
LATIN = os.fsdecode(b"donn\xe9es")  # which is not UTF-8


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chain(tmp_path / "model.onnx", "ab", width=16)


def outcome(data, cli=None):
    """The file that calibration gives, its accuracy and, for the command line, what `run` writes."""
    if cli is None:
        bw.quantize("model.onnx", "small.onnx", plan="int8-static", calib=data, threads=1)
        return Path("small.onnx").read_bytes(), bw.compare("model.onnx", "small.onnx", data, threads=1)
    cli("quantize", "model.onnx", "-o", "small.onnx", "--plan", "int8-static", "--calib", data)
    compared = cli("compare", "model.onnx", "small.onnx", "--input", data, "--json").stdout
    assert cli("run", "small.onnx", "--input", data, "-o", "out.npz").stderr == ""
    return Path("small.onnx").read_bytes(), compared, Path("out.npz").read_bytes()


def npz(*unnamed, path="data.npz", write=np.savez, **arrays):
    Path(path).parent.mkdir(exist_ok=True)
    write(path, *unnamed, **arrays)
    return path


def zipped(**members):
    with zipfile.ZipFile("data.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__MACOSX/._x.npy", "stray")
        archive.writestr("README", "stray")
        for name, array in members.items():
            np.save(contents := io.BytesIO(), array)
            archive.writestr(name, contents.getvalue())
    return "data.npz"


def samples_without_a_batch_axis():
    for i, sample in enumerate(X):
        npz(sample, path=f"data/{i:02}.npy", write=np.save)
    return "data"


def folder_with_strays():
    npz(x=X, path="data/batch.npz")
    np.save("data/labels.npy", np.zeros(16))  # which would fit the model
    np.save("data/val_labels.npy", np.arange(12))
    for name in ("__MACOSX", "old.npz", ".git"):
        Path("data", name).mkdir()
    for name in ("._batch.npz", "__MACOSX/a.npz", "Thumbs.db", "test_data_set_0.zip", "a.png", "b.png"):
        Path("data", name).write_text("stray")
    return "data/"


def links():
    Path("data").mkdir()
    Path(npz(x=X)).rename("blob")
    Path("data/0.npz").symlink_to("../blob")
    Path("link").symlink_to("data")
    return "link"


FORMS = {
    "float64": lambda: npz(x=X.astype(np.float64)),
    "float16": lambda: npz(x=X.astype(np.float16)),
    "integers": lambda: npz(x=X.astype(np.int64)),
    "fortran": lambda: npz(x=np.asfortranarray(X)),
    "big-endian": lambda: npz(x=X.astype(">f4")),
    "all at once": lambda: npz(np.asfortranarray(X.astype(">i2")), write=np.savez_compressed),
    "compressed": lambda: npz(x=X, write=np.savez_compressed),
    "unnamed": lambda: npz(X, LABELS["labels"]),
    "labels": lambda: npz(x=X, **LABELS),
    "zipped by hand": lambda: zipped(x=X),
    "no batch axis": samples_without_a_batch_axis,
    "strays": folder_with_strays,
    "links": links,
    "spaces and accents": lambda: npz(x=X, path="mes données/été 1.npz"),
    "not UTF-8": lambda: npz(x=X, path=f"{LATIN}/{LATIN}.npz"),
}


@pytest.mark.parametrize("form", FORMS)
def test_arrays(cli, form):
    clean, saved = npz(x=X, path="clean.npz"), FORMS[form]()
    assert outcome(saved, cli) == outcome(clean, cli)
    assert outcome(saved) == outcome(clean)


def test_arrays_in_memory():
    clean = outcome({"x": X})
    columns = {"path": Path("a"), "mask": None, "meta": [{}], "when": np.zeros(2, "datetime64[s]")}
    for data in (X.astype(">f8"), np.asfortranarray(X), list(X), {"x": X, **LABELS, **columns}):
        assert outcome(data) == clean
    with np.load(npz(x=X, **LABELS)) as archive:
        assert outcome(archive) == clean


def test_integer_inputs(cli):
    nodes = [node("Gather", ["table", "ids"], ["e"]), node("MatMul", ["e", "w"], ["y"])]
    weights = {"table": normal(9, 16), "w": weight(16, 16)}
    save(make_model(nodes, {"ids": (np.int64, ["batch", 16])}, ["y"], weights), "model.onnx")
    ids = np.abs(X).astype(np.int64) % 9
    clean = npz(ids=ids, path="clean.npz")
    for dtype in (np.int32, np.float32):
        assert outcome(npz(ids=ids.astype(dtype)), cli) == outcome(clean, cli)
        assert outcome({"ids": ids.astype(dtype)}) == outcome(clean)
    for data in (npz(ids=ids + 0.5), {"ids": ids + 0.5}):
        with pytest.raises(bw.Error, match=r'input "ids": int64 cannot hold the value \d.5'):
            outcome(data)


def test_run_says_when_name_order_is_not_numeric_order(cli):
    for i in (1, 2, 10):
        npz(x=X[i], path=f"data/batch_{i}.npz")
    done = cli("run", "model.onnx", "--input", "data", "-o", "out.npz")
    assert "data/batch_10.npz before data/batch_2.npz; pad the numbers" in done.stderr
    (expected,) = bw.Session("model.onnx").run(None, {"x": X[[1, 10, 2]]})
    np.testing.assert_array_equal(np.load("out.npz")["t1"], expected)


@pytest.fixture
def photos():
    """A model of images, and the folder of plain PNG files that stands for a folder of all kinds."""
    convolution = node("Conv", ["x", "w"], ["y"])
    inputs = {"x": (np.float32, ["batch", 3, 8, 8])}
    save(make_model([convolution], inputs, ["y"], {"w": weight(8, 3, 3, 3)}), "model.onnx")
    kinds = [("a/0.PNG", "L"), ("a/1.png", "P"), ("a/2.png", "RGBA"), ("b é/3.JPG", "CMYK")]
    kinds += [("b é/4.JPEG", "RGB"), ("b é/5.jfif", "L"), ("b é/6.png", "L")]
    Path("clean").mkdir()
    for i, (name, mode) in enumerate(kinds):
        path = Path("photos", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(np.random.default_rng(i).integers(0, 256, (12, 10, 3), np.uint8))
        image.convert(mode).save(path, progressive=True)
        with Image.open(path) as saved:
            saved.convert("RGB").save(f"clean/{i}.png")
    Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 257).save(path)
    np.save("photos/labels.npy", np.arange(7))
    return "photos"


def test_images(cli, photos):
    assert outcome(photos, cli) == outcome("clean", cli)
    assert outcome(photos) == outcome("clean")


def test_files_that_look_like_data_are_not_skipped_in_silence(cli, photos):
    for name in ("a/7.webp", "a/8.BMP", "mean.npy"):
        Path(photos, name).write_text("unread")
    expected = [
        "skipped photos/a/7.webp and 1 more: only JPEG and PNG images are read",
        "skipped photos/mean.npy: the folder has more images than arrays",
    ]
    assert bw.quantize("model.onnx", "small.onnx", calib=photos).warnings == expected
    assert bw.compare("model.onnx", "small.onnx", photos).warnings == expected
    done = cli("run", "model.onnx", "--input", photos, "-o", "out.npz", "--json")
    assert json.loads(done.stdout)["warnings"] == expected
    Path("only").mkdir()
    Path("only/a.webp").touch()
    with pytest.raises(bw.Error, match=r"convert only/a\.webp to PNG"):
        bw.quantize("model.onnx", "small.onnx", calib="only")


PLAN = """version = 1
[prepare]
rope = "pairs"
[[rule]]
name = "a"
pattern = ["linear", "conv"]
weights = { format = "int4", element = "uint3", block = 8 }
activations = { format = "uint8", per = "tensor" }
observer = { method = "percentile", percentile = 99 }
when = "calibrated"
algorithms = ["clip", { name = "gptq" }]
[[rule]]
role = "ffn_ff1"
weights = { format = "bfloat8_b", packer = "host" }
arithmetic = { device = "blackhole", fidelity = "lofi" }
[[rule]]
include = "int8-static"
"""


def written_under(plan):
    bw.quantize("model.onnx", "small.onnx", plan=plan, calib={"x": X}, threads=1)
    return Path("small.onnx").read_bytes()


@pytest.mark.parametrize(
    "change",
    [str.upper, str.title, lambda text: "\ufeff" + text, lambda text: text.replace("\n", "\r\n")],
    ids=["upper case", "title case", "byte-order mark", "CRLF"],
)
def test_plans(cli, change):
    Path("clean.toml").write_text(PLAN)
    Path(f"{LATIN}.toml").write_bytes(change(PLAN).replace('"A"', '"a"').encode())
    clean = written_under("clean.toml")
    assert written_under(f"{LATIN}.toml") == clean
    cli("quantize", "model.onnx", "-o", "other.onnx", "--plan", f"{LATIN}.toml", "--calib", npz(x=X))
    assert Path("other.onnx").read_bytes() == clean


def test_built_in_names_in_another_letter_case(cli):
    assert written_under("INT8-Static") == written_under("int8-static")
    assert cli("plans", "Cadence/Default").stdout == cli("plans", "cadence/default").stdout
    Path("plan.toml").write_text('[[rule]]\nweights = "bf16"\narithmetic = "wormhole"')
    given, clean = (
        bw.inspect("model.onnx", plan="plan.toml", target=target).tenstorrent.estimate.cycles
        for target in ("Wormhole", "wormhole")
    )
    assert given == clean


def test_targets_in_another_letter_case():
    def search(target):
        options = {"calib": {"x": X}, "budget": {"sqnr": 20}, "minimize": "size", "threads": 1}
        report = bw.quantize("model.onnx", "small.onnx", target=target, **options)
        return [layer.weights for layer in report.layers]

    target = '[[candidate]]\nlabel = "host"\n[[candidate]]\nlabel = "npu"\nweights = "f16"\n'
    Path("clean.toml").write_text(target)
    Path("saved.toml").write_bytes(target.upper().replace("\n", "\r\n").encode("utf-8-sig"))
    assert search("saved.toml") == search("clean.toml")
    assert search("CPU") == search("cpu")


def test_layer_names_and_paths_keep_their_letter_case():
    chain(Path("model.onnx"), ["Head", "head"], width=16)
    Path("More.toml").write_text('[[rule]]\nweights = "int8"')
    Path("plan.toml").write_text('[[Rule]]\nName = "Head"\n[[Rule]]\nInclude = "More.toml"')
    layers = bw.inspect("model.onnx", plan="plan.toml").layers
    assert {layer.name: layer.weights for layer in layers} == {"Head": "f32", "head": "int8"}


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (PLAN.encode("utf-16"), ": this file is in UTF-16"),
        (PLAN.encode("utf-16-le"), ": this file is in UTF-16"),
        (b'[[rule]]\nweights = "int8"\nWeights = "int4"', ':3: "Weights" is also spelled in another'),
        (b'[[Rule]]\n\nWeights = "INT9"', ':3: unknown format "int9"'),
        (b'\n[[Rule]]\nWieghts = "int8"', ':3: unknown key "wieghts"; did you mean "weights"'),
    ],
)
def test_plans_that_cannot_be_read_say_why(contents, message):
    Path("plan.toml").write_bytes(contents)
    with pytest.raises(bw.Error, match=re.escape("plan.toml" + message)):
        bw.inspect("model.onnx", plan="plan.toml")


@pytest.mark.parametrize("option", ["plan", "target"])
def test_a_newer_version_is_refused_before_its_new_keys(option):
    Path("newer.toml").write_text("version = 2\n[novelty]")
    with pytest.raises(bw.Error, match=r"newer\.toml:1: its version is 2, .* install a newer one"):
        bw.inspect("model.onnx", **{"plan": "int8", option: "newer.toml"})


def test_names_and_paths_that_are_not_utf8(cli):
    like = (np.float32, ["batch NAME0", 16])
    layer = node("MatMul", ["NAME1", "w"], ["NAME2"], "NAME3")
    built = make_model([layer], {"NAME1": like}, {"NAME2": like}, {"w": weight(16, 16)})
    model, small, page = (Path(LATIN + suffix) for suffix in (".onnx", ".small", ".html"))
    model.write_bytes(built.SerializeToString().replace(b"NAME", b"cl\xe9s"))
    name = os.fsdecode(b"cl\xe9s")

    report = bw.quantize(model, small, calib=X, report=page, budget={"sqnr": 20}, minimize="size")
    assert [layer.name for layer in report.layers] == [name + "3"]
    assert read_figures(page)["layers"][0]["name"] == "cl\ufffds3"
    assert onnx.load(os.fspath(small.rename("small.onnx"))).graph.node
    assert bw.compare(model, model, X).outputs[0].name == name + "2"
    assert bw.inspect(model).inputs[0].shape == [f"batch {name}0", 16]
    (y,) = bw.Session(model).run([name + "2"], {name + "1": X})

    done = cli("run", model, "--input", npz(X), "-o", "out.npz", "--json")
    assert json.loads(done.stdout.encode())["arrays"][0]["name"] == "cl\ufffds2"
    np.testing.assert_array_equal(*np.load("out.npz").values(), y)
    for command in (["inspect", "--plan", "int8"], ["quantize", "-o", small]):
        assert json.loads(cli(*command, model, "--json").stdout.encode())["layers"][0]["name"] == "cl\ufffds3"


def test_a_limit_that_is_too_small_is_not_blamed_on_the_data(cli):
    done = cli("run", "model.onnx", "--input", npz(x=X), "-o", "out.npz", "--memory-limit", "1M", status=1)
    assert done.stderr.startswith("error: model.onnx: the memory limit is too small")
