"""`quantize` under a memory limit. The reference is always the same job with no limit."""

import json
import re

import numpy as np
import pytest
from report_support import CALIB, MODEL, chain
from support import normal, save
from test_memory import MIB, every_kind_model, peak_of

import bitwright

TUNED = (
    '[[rule]]\ninclude = "int4"\nalgorithms = ["smoothquant", "weighted_scales", "gptq", "bias_correction"]'
)
slow = pytest.mark.slow


def plan_named(name, folder):
    if name != "tuned":
        return name
    (folder / "tuned.toml").write_text(TUNED)
    return folder / "tuned.toml"


def least_limit(cli, *words):
    """In MiB, as the refusal of a tiny one gives it."""
    refusal = cli("quantize", *words, "--memory-limit", "1M", status=1).stderr
    return int(re.search(r"the least that would do is (\d+)M", refusal)[1])


@pytest.fixture(scope="module")
def tall(tmp_path_factory):
    """96 MiB of weights, and samples."""
    folder = tmp_path_factory.mktemp("tall")
    np.savez(folder / "calib.npz", x=normal(6, 512))
    return [
        chain(folder / "model.onnx", [f"layer{i}" for i in range(96)], 512)[0],
        "--calib",
        folder / "calib.npz",
        "--threads",
        2,
    ]


@pytest.mark.parametrize(
    "plan",
    ["int8-static", *(pytest.param(each, marks=slow) for each in ["tuned", "cadence/default", "nvfp4"])],
)
@pytest.mark.measures_memory
def test_the_least_limit_is_kept_and_changes_no_byte(cli, executable, tall, tmp_path, plan):
    words = [*tall, "--plan", plan_named(plan, tmp_path), "-o", tmp_path / "small.onnx"]
    limit = least_limit(cli, *words)
    assert not (tmp_path / "small.onnx").exists()
    assert limit < 80
    assert peak_of(executable, "quantize", *words, "--memory-limit", f"{limit}M") <= limit * MIB
    limited = (tmp_path / "small.onnx").read_bytes()
    cli("quantize", *words)
    assert (tmp_path / "small.onnx").read_bytes() == limited


@pytest.mark.parametrize("plan", ["int8", "tuned"])
@pytest.mark.parametrize("model", ["digits", "every kind"])
@pytest.mark.measures_memory
def test_a_limit_changes_neither_the_file_nor_the_report(cli, tmp_path, model, plan):
    words = [MODEL, "--calib", CALIB]
    if model == "every kind":
        source, feed = every_kind_model()
        np.savez(tmp_path / "calib.npz", **feed)
        words = [save(source, tmp_path / "model.onnx"), "--calib", tmp_path / "calib.npz"]
    words += ["--plan", plan_named(plan, tmp_path), "-o", tmp_path / "small.onnx", "--json"]

    def outcome(*more):
        return json.loads(cli("quantize", *words, *more).stdout), (tmp_path / "small.onnx").read_bytes()

    assert outcome("--memory-limit", f"{least_limit(cli, *words)}M") == outcome()


def test_generators_are_read_once_under_a_limit(tmp_path):
    model, _ = chain(tmp_path / "model.onnx", "abc")

    def outcome(**options):
        calib, fresh = (({"x": normal(1, 32, seed=first + i)} for i in range(40)) for first in (0, 100))
        out = tmp_path / "small.onnx"
        return bitwright.quantize(
            model, out, plan="int8-static", calib=calib, eval=fresh, **options
        ), out.read_bytes()

    limited = outcome(memory_limit="64G")
    assert limited == outcome()
    assert (limited[0].calibration_samples, limited[0].evaluation_samples) == (40, 40)


@slow
def test_a_search_keeps_to_a_limit(cli, executable, tmp_path):
    np.savez(tmp_path / "calib.npz", x=normal(16, 1024))
    words = [
        chain(tmp_path / "model.onnx", "abcdefghijklmnopqrst", 1024)[0],
        "--calib",
        tmp_path / "calib.npz",
    ]
    words += ["--budget", "sqnr=20", "--minimize", "size", "-o", tmp_path / "small.onnx", "--threads", 2]
    assert least_limit(cli, *words) < 76
    assert peak_of(executable, "quantize", *words, "--memory-limit", "76M") <= 76 * MIB
    limited = (tmp_path / "small.onnx").read_bytes()
    cli("quantize", *words)
    assert (tmp_path / "small.onnx").read_bytes() == limited
