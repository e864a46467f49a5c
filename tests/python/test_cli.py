"""The command line, on the demo's model."""

import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tomllib
from onnx import helper
from support import make_model, normal, run_ort, save, sqnr

import bitwright

DIGITS = Path(__file__).parents[2] / "examples" / "digits"
MODEL, CALIB, EVAL = DIGITS / "model.onnx", DIGITS / "calib.npz", DIGITS / "eval.npz"
SUBCOMMANDS = ["quantize", "run", "compare", "bench", "inspect", "plans", "formats"]


def parse(done):
    """Python's parser would accept NaN and Infinity, which are not JSON."""
    return json.loads(done.stdout, parse_constant=pytest.fail)


@pytest.fixture(scope="module")
def quantized(cli, tmp_path_factory):
    path = tmp_path_factory.mktemp("digits") / "int8.onnx"
    return path, parse(cli("quantize", MODEL, "-o", path, "--calib", CALIB, "--eval", EVAL, "--json"))


def test_the_reported_figures_are_those_of_the_written_file(cli, quantized, tmp_path):
    path, report = quantized
    cli("run", path, "--input", EVAL, "-o", tmp_path / "out.npz")
    logits, data = np.load(tmp_path / "out.npz")["logits"], np.load(EVAL)
    (expected,) = run_ort(MODEL, {"image": data["image"]})
    assert report["outputs"][0]["sqnr"] == pytest.approx(sqnr(expected, logits), abs=0.01)
    assert np.mean(logits.argmax(1) == data["label"]) >= 0.99
    assert (report["source_bytes"], report["output_bytes"]) == (MODEL.stat().st_size, path.stat().st_size)
    assert (report["calibration_samples"], report["evaluation_samples"]) == (128, 360)


@pytest.mark.parametrize(
    ("options", "source"),
    [
        ([], "made-up inputs"),
        (["--calib", CALIB], "calibration samples"),
        (["--eval", CALIB], "evaluation samples"),
    ],
)
def test_the_summary_says_what_it_was_measured_on(cli, tmp_path, options, source):
    done = cli("quantize", MODEL, "-o", tmp_path / "out.onnx", *options)
    assert source in done.stdout
    assert "dB" in done.stdout
    assert "\r" not in done.stderr


def test_the_summary_says_when_the_samples_calibrated_nothing(cli, tmp_path):
    done = cli("quantize", MODEL, "-o", tmp_path / "out.onnx", "--plan", "bf16", "--calib", CALIB)
    assert "calibrated  nothing" in done.stdout


def test_inspect_says_when_all_is_supported(cli):
    assert cli("inspect", MODEL).stdout.endswith("All of it is supported.\n")


def test_compare(cli, quantized):
    path, report = quantized
    result = parse(cli("compare", MODEL, path, "--input", EVAL, "--json"))
    assert result["outputs"] == report["outputs"]
    assert result["layers"][0]["name"] in cli("compare", MODEL, path, "--input", CALIB).stdout


def test_equal_outputs_give_valid_json(cli):
    assert parse(cli("compare", MODEL, MODEL, "--input", CALIB, "--json"))["outputs"][0]["sqnr"] > 1e300


def test_a_path_that_is_not_utf8_gives_valid_json(cli, tmp_path):
    output = tmp_path / os.fsdecode(b"caf\xe9.npz")
    assert parse(cli("run", MODEL, "--input", CALIB, "-o", output, "--json"))["output"].endswith(
        "caf\ufffd.npz"
    )
    assert output.exists()


def test_run_with_a_plan_equals_the_written_file(cli, tmp_path):
    cli("quantize", MODEL, "-o", tmp_path / "int8.onnx")
    cli("run", tmp_path / "int8.onnx", "--input", CALIB, "-o", tmp_path / "a.npz", "--threads", 1)
    cli("run", MODEL, "--plan", "int8", "--input", CALIB, "-o", tmp_path / "b.npz", "--threads", 3)
    assert (tmp_path / "a.npz").read_bytes() == (tmp_path / "b.npz").read_bytes()


def test_bench(cli):
    result = parse(cli("bench", MODEL, "--profile", "--threads", 1, "--json"))
    assert (result["threads"], result["measured_on"]) == (1, "made-up inputs")
    assert 0 < result["best_ms"] <= result["median_ms"]
    assert result["memory"]["peak_bytes"] > MODEL.stat().st_size
    assert result["steps"][-1]["shape"] == [1, 10]
    assert sum(row["steps"] for row in result["operators"]) == len(result["steps"])
    assert sum(row["ms"] for row in result["operators"]) == pytest.approx(
        sum(s["ms"] for s in result["steps"])
    )


def test_inspect(cli):
    result = parse(cli("inspect", MODEL, "--plan", "int8", "--json"))
    assert result["inputs"] == [{"name": "image", "dtype": "float32", "shape": ["batch", 1, 8, 8]}]
    assert result["operators"]["Conv"] == 6
    text = cli("inspect", MODEL, "--plan", "int8").stdout
    assert all(layer["name"] in text for layer in result["layers"])


def test_plans_and_formats(cli):
    assert {"float", "int8", "int8-static"} <= {plan["name"] for plan in parse(cli("plans", "--json"))}
    assert cli("plans", "int8").stdout == (DIGITS.parents[1] / "plans" / "int8.toml").read_text()
    assert tomllib.loads(parse(cli("plans", "int8", "--json"))["toml"])["version"] == 1
    assert '"int8"' in cli("plans", "itn8", status=1).stderr
    assert {entry["name"]: entry["bits"] for entry in parse(cli("formats", "--json"))}["int8"] == 8


def test_help_and_version(cli):
    assert cli("--version").stdout == f"bitwright {bitwright.__version__}\n"
    for name in SUBCOMMANDS:
        assert name in cli("--help").stdout
        assert f"  bitwright {name}" in cli(name, "--help").stdout


@pytest.mark.parametrize(
    "words",
    [
        [],
        ["quantise", MODEL],
        ["quantize", MODEL],
        ["bench", MODEL, "--threads", "-1"],
        ["bench", MODEL, "--input", ""],
        ["inspect", MODEL, "--nonsense"],
    ],
)
def test_wrong_usage(cli, words):
    done = cli(*words, status=2)
    assert done.stderr
    assert not done.stdout


def test_run_does_not_replace_its_input(cli, tmp_path):
    data = tmp_path / "data.npz"
    data.write_bytes(CALIB.read_bytes())
    assert (
        "also an input" in parse(cli("run", MODEL, "--input", data, "-o", data, "--json", status=1))["error"]
    )
    assert data.read_bytes() == CALIB.read_bytes()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_partial_file(executable, tmp_path, number):
    np.savez_compressed(tmp_path / "many.npz", image=np.zeros((200_000, 1, 8, 8), np.uint8))
    (tmp_path / "out.onnx").write_text("old")
    screen, terminal = pty.openpty()
    command = [executable, "quantize", MODEL, "-o", tmp_path / "out.onnx", "--eval", tmp_path / "many.npz"]
    with subprocess.Popen(
        command, stderr=terminal, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)
    ) as process:
        os.close(terminal)
        shown = b""
        while b"/200000" not in shown:
            shown += os.read(screen, 1024)
        process.send_signal(number)
    os.close(screen)
    assert process.returncode == -number
    assert sorted(path.name for path in tmp_path.iterdir()) == ["many.npz", "out.onnx"]
    assert (tmp_path / "out.onnx").read_text() == "old"


def peak_kibibytes(executable, *words):
    """A child's peak includes the memory of the process that started it, so a small one goes between."""
    report = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True)\n"
    )
    report += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    return int(subprocess.check_output([sys.executable, "-S", "-c", report, executable, *words]))


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
@pytest.mark.measures_memory
def test_memory_does_not_grow_with_the_samples(executable, tmp_path, write):
    shape = ["batch", 8, 128, 128]
    nodes = [helper.make_node("Conv", ["x", "w"], ["y"])]
    model = save(
        make_model(nodes, {"x": (np.float32, shape)}, ["y"], {"w": normal(128, 8, 1, 1)}), tmp_path / "m.onnx"
    )
    command = [
        "quantize",
        model,
        "-o",
        tmp_path / "q.onnx",
        "--plan",
        "int8-static",
        "--calib",
        tmp_path / "c.npz",
    ]
    peaks = []
    for count in (8, 80):
        write(tmp_path / "c.npz", x=np.resize(normal(100), (count, *shape[1:])))
        peaks.append(peak_kibibytes(executable, *command))
    assert peaks[1] < 1.1 * peaks[0]


def test_the_cpp_example(executable, tmp_path):
    command = [executable.with_name("classify"), MODEL, CALIB, EVAL, tmp_path / "small.onnx"]
    assert f"class 0: {np.sum(np.load(EVAL)['label'] == 0)}\n" in subprocess.check_output(command, text=True)
