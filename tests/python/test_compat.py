"""Files and programs that users already have go on working. tests/compat/README.md gives the rules."""

import ast
import dataclasses
import importlib
import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import sqnr

import bitwright as bw

COMPAT = Path(__file__).parents[1] / "compat"
V1 = COMPAT / "v1"
CHAINS = ("text", "picture")  # the other outputs are each one layer's

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def fixtures(pattern):
    paths = sorted(COMPAT.glob(f"v*/{pattern}"))
    return pytest.mark.parametrize("path", paths, ids=[str(path.relative_to(COMPAT)) for path in paths])


def least_agreement(name, floats, saved):
    return min(sqnr(floats, saved) + 10, 100) if name in CHAINS else 100


def assert_same_results(found, saved, floats):
    assert set(found) == set(saved)
    for name in saved:
        assert sqnr(saved[name], found[name]) >= least_agreement(name, floats[name], saved[name]), name


def results_of(model, folder):
    session = bw.Session(model)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, dict(np.load(folder / "inputs.npz"))), strict=True))


@fixtures("models/*.onnx")
def test_a_saved_model_gives_its_results(path, cli, tmp_path):
    folder = path.parents[1]
    saved, floats = np.load(path.with_suffix(".npz")), np.load(folder / "float.npz")
    assert_same_results(results_of(path, folder), saved, floats)
    cli(
        "run",
        path,
        "--input",
        folder / "inputs.npz",
        "-o",
        tmp_path / "y.npz",
        env={"BITWRIGHT_ISA": "portable"},
    )
    assert_same_results(np.load(tmp_path / "y.npz"), saved, floats)


@fixtures("plans/*.toml")
def test_a_saved_plan_keeps_its_meaning(path, tmp_path):
    folder = path.parents[1]
    report = bw.quantize(folder / "float.onnx", tmp_path / "m.onnx", plan=path, calib=folder / "calib.npz")
    layers = [[layer.name, layer.weights, layer.activations, layer.outputs] for layer in report.layers]
    assert layers == json.loads(path.with_suffix(".json").read_text())
    found = results_of(tmp_path / "m.onnx", folder)
    saved, floats = np.load(path.with_suffix(".npz")), np.load(folder / "float.npz")
    if "algorithms" in path.read_text():
        for name in saved:
            assert sqnr(floats[name], found[name]) >= min(sqnr(floats[name], saved[name]) - 2, 100), name
    else:
        assert_same_results(found, saved, floats)


def test_a_model_of_a_newer_format_is_refused(cli, tmp_path):
    model = onnx.load(V1 / "models" / "int8.onnx")
    (version,) = (entry for entry in model.metadata_props if entry.key == "bitwright.format_version")
    version.value = "99"
    model.graph.node[0].op_type = "NotYetInvented"
    onnx.save(model, newer := tmp_path / "newer.onnx")
    for command in (["run", "--input", V1 / "inputs.npz", "-o", tmp_path / "y.npz"], ["inspect"]):
        assert re.search(r"newer\.onnx.*format_version.* 99.*newer", cli(*command, newer, status=1).stderr)


@pytest.mark.parametrize(
    ("keyword", "others"),
    [("plan", {}), ("target", {"plan": "tenstorrent/default"}), ("target", {"budget": {"sqnr": 20}})],
    ids=["plan", "device", "target"],
)
def test_a_toml_file_of_a_newer_format_is_refused(keyword, others, tmp_path):
    (newer := tmp_path / "newer.toml").write_text("version = 99\nnot_yet_invented = true\n")
    with pytest.raises(bw.Error, match=r"newer\.toml:1: .*version.* 99.*newer"):
        bw.quantize(
            V1 / "float.onnx", tmp_path / "m.onnx", calib=V1 / "calib.npz", **{keyword: newer}, **others
        )


def test_a_benchmark_of_a_newer_format_is_refused(cli, tmp_path):
    (newer := tmp_path / "newer.json").write_text('{"bitwright_benchmark": 99}')
    refusal = cli("bench", V1 / "classifier.onnx", "--baseline", newer, status=1).stderr
    assert re.search(r"newer\.json.*version.* 99.*newer", refusal)


def test_fixtures_are_never_made_again():
    before = {path: path.stat().st_mtime_ns for path in V1.rglob("*")}
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, COMPAT / "generate.py", V1],
        env=os.environ | paths,
        capture_output=True,
        text=True,
        check=False,
    )
    assert "never made again" in done.stderr
    assert before == {path: path.stat().st_mtime_ns for path in V1.rglob("*")}


def test_the_cpp_program(executable, tmp_path):
    subprocess.run([executable.parent / "tests" / "compat" / "surface_v1", V1, tmp_path], check=True)


def test_the_python_program(tmp_path):
    subprocess.run([sys.executable, V1 / "programs" / "surface.py", V1, tmp_path], check=True)


@pytest.mark.slow
def test_the_pytorch_program():
    subprocess.run([sys.executable, V1 / "programs" / "surface_torch.py"], check=True)


def json_fields(value, is_keyed_by_name=False):
    if isinstance(value, list):
        return set().union(*map(json_fields, value))
    if not isinstance(value, dict):
        return set()
    inner = (
        json_fields(item, key in ("operators", "settings", "timed_shapes")) for key, item in value.items()
    )
    return set(() if is_keyed_by_name else value).union(*inner)


def shell_programs():
    return "".join(path.read_text() for path in COMPAT.glob("v*/programs/*.sh")).replace("\\\n", "")


def test_the_shell_program_works_and_reads_every_json_field(executable, tmp_path):
    path = {"PATH": f"{executable.parent}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run([V1 / "programs" / "surface.sh", V1, tmp_path], env=os.environ | path, check=True)
    printed = json_fields([json.loads(file.read_text()) for file in tmp_path.glob("*.json")])
    read = " ".join(re.findall(r"^\w+\.json[\w ]*:(.*)", shell_programs(), re.MULTILINE))
    assert printed == set(read.split())


def test_the_shell_programs_use_every_flag(cli):
    subcommands = re.findall(r"^  (\w+)  ", cli("--help").stdout, re.MULTILINE)
    assert "quantize" in subcommands
    for name in subcommands:
        options = " ".join(re.findall(r"^  (-\S+)", cli(name, "--help").stdout, re.MULTILINE))
        used = " ".join(re.findall(rf"bitwright {name} (.*)", shell_programs())).split()
        assert set(re.split("[ ,]", options)) - set(used) == {"-h", "--help"}, name


def python_uses():
    """Each name and attribute, and each "function(keyword)". `has(x, Class, ...)` counts as the class."""
    uses = set()
    for path in COMPAT.glob("v*/programs/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Name | ast.Attribute):
                uses.add(last_name(node))
            elif isinstance(node, ast.Call):
                callee = last_name(node.args[1] if last_name(node.func) == "has" else node.func)
                uses.update(f"{callee}({keyword.arg})" for keyword in node.keywords)
    return uses


def last_name(node):
    return getattr(node, "attr", getattr(node, "id", None))


def public_names(name, value):
    """In the forms of `python_uses`."""
    yield name
    is_class = isinstance(value, type)
    if is_class and issubclass(value, Exception):  # users catch them, and do not make them
        yield from (f"{name}({field})" for field in inspect.get_annotations(value))
        return
    if callable(value) and (
        dataclasses.is_dataclass(value)
        or not is_class
        or name in ("Session", "Quantizer", "Linear", "Recipe")
    ):
        for parameter in inspect.signature(value).parameters.values():
            if (
                parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
                and parameter.name != "self"
            ):
                yield f"{name}({parameter.name})"
    kind = value if is_class else type(value)
    if kind.__module__.startswith("bitwright"):
        fields = getattr(kind, "__dataclass_fields__", {})
        for member in vars(kind):
            if not member.startswith("_") and member not in fields:
                yield from public_names(member, getattr(value, member))


@pytest.mark.parametrize(
    "module", ["bitwright", "bitwright.backend", pytest.param("bitwright.torch", marks=pytest.mark.slow)]
)
def test_the_python_programs_use_every_public_name(module):
    module = importlib.import_module(module)
    public = {each for name in module.__all__ for each in public_names(name, getattr(module, name))}
    assert public - python_uses() == set()


def test_the_package_shows_only_its_public_names():
    assert {name for name in dir(bw) if not name.startswith("_")} - {"backend", "torch"} == set(bw.__all__)
    for name in bw.__all__:
        if dataclasses.is_dataclass(record := getattr(bw, name)):
            assert all(field.kw_only for field in dataclasses.fields(record)), name
