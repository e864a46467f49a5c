"""Outside the checkout, each kind of package does the main job. The wheel and pip each compile everything."""

import itertools
import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support import run_ort, sqnr

import bitwright

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
DIGITS = ROOT / "examples" / "digits"
NOTICES = set(re.findall(r"\S+\.txt", (ROOT / "NOTICE").read_text()))


def call(*words, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    return subprocess.check_output(words, cwd=cwd, env=environment, text=True)


def assert_classifies(logits):
    expected = run_ort(DIGITS / "model.onnx", {"image": np.load(DIGITS / "eval.npz")["image"]})[0]
    assert sqnr(expected, logits) > 35


def check_executable(executable, folder):
    assert call(executable, "--version", cwd=folder) == f"bitwright {bitwright.__version__}\n"
    call(
        executable,
        "quantize",
        DIGITS / "model.onnx",
        "-o",
        "a.onnx",
        "--calib",
        DIGITS / "calib.npz",
        cwd=folder,
    )
    call(executable, "run", "a.onnx", "--input", DIGITS / "eval.npz", "-o", "a.npz", cwd=folder)
    assert (folder / "a.onnx").stat().st_size < 0.3 * (DIGITS / "model.onnx").stat().st_size
    assert_classifies(np.load(folder / "a.npz")["logits"])


def check_pip_install(requirement, folder):
    venv.create(folder / "venv", with_pip=True)
    programs = folder / "venv" / "bin"
    call(programs / "pip", "install", requirement, cwd=folder)
    assert (programs / "bitwright").read_bytes().startswith(b"\x7fELF")
    check_executable(programs / "bitwright", folder)
    code = f"""
import importlib.metadata, bitwright as bw, numpy as np
assert importlib.metadata.version("bitwright") == bw.__version__ and bw.__file__.startswith("{folder}")
bw.quantize("{DIGITS}/model.onnx", "b.onnx", calib="{DIGITS}/calib.npz")
np.save("b.npy", bw.Session("b.onnx").run(None, {{"image": np.load("{DIGITS}/eval.npz")["image"]}})[0])
"""
    call(programs / "python", "-c", code, cwd=folder)
    assert_classifies(np.load(folder / "b.npy"))


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    call(ROOT / "scripts" / "build-wheel.sh", folder, cwd=folder, PYTHON=sys.executable)
    (path,) = folder.iterdir()
    return path


def test_the_wheel_is_small_and_whole(wheel):
    assert "manylinux" in wheel.name
    assert wheel.stat().st_size < 10_000_000
    names = {Path(name).name for name in zipfile.ZipFile(wheel).namelist()}
    assert {"py.typed", "_core.pyi", "LICENSE", "NOTICE"} <= names
    assert {name for name in names if name.endswith(".txt")} == NOTICES
    assert {name.split("-")[0] for name in names if name.startswith("lib")} == {"libjpeg", "libpng16"}


def test_the_wheel_does_the_main_job(wheel, tmp_path):
    check_pip_install(wheel, tmp_path)


@pytest.mark.parametrize(
    "order", list(itertools.permutations(["bitwright", "onnx", "onnxruntime", "torch"])), ids="-".join
)
def test_the_wheel_works_beside_its_peers(wheel, order, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path)
    code = f"""
import {", ".join(order)}
assert bitwright.__file__.startswith("{tmp_path}")
bitwright.quantize("{DIGITS}/model.onnx", "small.onnx", calib="{DIGITS}/calib.npz")
onnx.checker.check_model("small.onnx", full_check=True)
x = torch.rand(2, 1, 8, 8)
(ours,) = bitwright.Session("small.onnx").run(None, {{"image": x}})
(theirs,) = onnxruntime.InferenceSession("small.onnx").run(None, {{"image": x.numpy()}})
assert torch.cosine_similarity(torch.from_numpy(ours), torch.from_numpy(theirs)).min() > 0.999
try:
    bitwright.Session("absent.onnx")
except bitwright.Error:
    print("done")
"""
    assert call(sys.executable, "-c", code, cwd=tmp_path, PYTHONPATH=str(tmp_path)) == "done\n"


def test_pip_installs_from_git(tmp_path):
    """It installs the last commit, not the working tree."""
    check_pip_install(f"git+{ROOT.as_uri()}", tmp_path)


def test_cmake_finds_a_package_that_was_moved(executable, tmp_path):
    call("cmake", "--install", executable.parent, "--prefix", tmp_path / "first", cwd=tmp_path)
    prefix = (tmp_path / "first").rename(tmp_path / "moved")
    check_executable(prefix / "bin" / "bitwright", tmp_path)
    assert {path.name for path in prefix.rglob("*.txt")} == NOTICES - {"nanobind.txt", "robin-map.txt"}

    project = shutil.copytree(ROOT / "tests" / "compat", tmp_path / "project")
    shutil.copy(ROOT / "examples" / "classify.cc", project)
    with (project / "CMakeLists.txt").open("a") as file:
        file.write(
            "add_executable(classify classify.cc)\ntarget_link_libraries(classify bitwright::bitwright)\n"
        )
    call("cmake", "-S", project, "-B", "build", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=tmp_path)
    call("cmake", "--build", "build", cwd=tmp_path)
    call("build/surface_v1", project / "v1", tmp_path, cwd=tmp_path)
    data = (DIGITS / name for name in ("model.onnx", "calib.npz", "eval.npz"))
    assert float(call("build/classify", *data, "c.onnx", cwd=tmp_path).split()[0]) > 35
