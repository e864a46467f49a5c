"""The Python package's own behaviour: its forms of data, its results, threads and Ctrl-C."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from onnx import helper
from PIL import Image
from support import make_model, normal, run_ort, save, sqnr

import bitwright

ROOT = Path(__file__).parents[2]
MODEL = ROOT / "examples" / "digits" / "model.onnx"
IMAGES = np.load(MODEL.with_name("calib.npz"))["image"][:12]


class Reader:
    def __init__(self):
        self.batches = iter({"image": image[np.newaxis]} for image in IMAGES)

    def get_next(self):
        return next(self.batches, None)


def refilling_one_buffer():
    buffer = np.empty_like(IMAGES[:1])
    for image in IMAGES:
        buffer[0] = image
        yield {"image": buffer}


def test_every_form_of_data_gives_the_same_file(tmp_path):
    np.savez(tmp_path / "calib.npz", image=IMAGES)
    forms = [
        tmp_path / "calib.npz",
        str(tmp_path / "calib.npz"),
        np.load(tmp_path / "calib.npz"),
        IMAGES,
        [{"image": IMAGES[:5]}, {"image": IMAGES[5:].astype(np.float64), "label": np.array(["a"] * 7)}],
        refilling_one_buffer(),
        Reader(),
    ]
    reports = [bitwright.quantize(MODEL, tmp_path / f"{i}.onnx", calib=data) for i, data in enumerate(forms)]
    assert reports[0].calibration_samples == len(IMAGES)
    assert all(report == reports[0] for report in reports)
    assert len({path.read_bytes() for path in tmp_path.glob("*.onnx")}) == 1


def test_a_generator_is_read_lazily(tmp_path):
    references, alive = [], []

    def batches():
        for image in IMAGES:
            alive.append(sum(reference() is not None for reference in references))
            array = image[np.newaxis].copy()
            references.append(weakref.ref(array))
            yield {"image": array}

    bitwright.quantize(MODEL, tmp_path / "out.onnx", calib=batches())
    assert len(alive) == len(IMAGES)
    assert max(alive) <= 2


def test_image_options(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (8, 8), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    images = bitwright.ImageOptions(mean=0.5, deviation=[2])
    values = (pixels.reshape(1, 1, 8, 8) / np.float32(255) - 0.5) / 2
    from_folder = bitwright.quantize(MODEL, tmp_path / "a.onnx", eval=tmp_path, images=images)
    assert from_folder == bitwright.quantize(MODEL, tmp_path / "b.onnx", eval=values)


def test_results_have_the_fields_of_the_json(cli, tmp_path):
    output = tmp_path / "out.onnx"
    report = bitwright.quantize(MODEL, output)
    printed = json.loads(cli("quantize", MODEL, "-o", output, "--json").stdout)
    assert dataclasses.asdict(report) | {"output": str(output)} == printed
    assert "made-up inputs" in str(report)
    calibrated = bitwright.quantize(MODEL, tmp_path / "calibrated.onnx", calib=IMAGES)
    assert bitwright.inspect(MODEL, plan="int8").layers == calibrated.layers
    assert bitwright.inspect(output).saved_plan
    assert list(map(dataclasses.asdict, bitwright.plans())) == json.loads(cli("plans", "--json").stdout)
    assert list(map(dataclasses.asdict, bitwright.formats())) == json.loads(cli("formats", "--json").stdout)

    measured = sqnr(
        run_ort(MODEL, {"image": IMAGES})[0], bitwright.Session(output).run(None, {"image": IMAGES})[0]
    )
    assert bitwright.compare(MODEL, output, IMAGES).outputs[0].sqnr == pytest.approx(measured, abs=0.01)


def test_exceptions_from_the_callers_code_cancel_the_job(tmp_path):
    def batches():
        yield {"image": IMAGES}
        raise ZeroDivisionError

    def cancel(stage, done, total):
        if stage == "checking":
            raise InterruptedError

    with pytest.raises(ZeroDivisionError):
        bitwright.quantize(MODEL, tmp_path / "out.onnx", calib=batches())
    with pytest.raises(InterruptedError):
        bitwright.quantize(MODEL, tmp_path / "out.onnx", progress=cancel)
    with pytest.raises(bitwright.Error, match="no batches"):
        bitwright.quantize(MODEL, tmp_path / "out.onnx", calib=iter([]))
    assert list(tmp_path.iterdir()) == []


def test_ctrl_c(tmp_path):
    """The job calls no Python code, so the signal can be sent only if the job releases the lock."""

    def interrupt_once_started():
        while not ended.wait(0.001):
            if any(tmp_path.iterdir()):
                return os.kill(os.getpid(), signal.SIGINT)
        return None

    many = np.zeros((200_000, 1, 8, 8), np.uint8)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    ended = threading.Event()
    threading.Thread(target=interrupt_once_started).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            bitwright.quantize(MODEL, tmp_path / "out.onnx", eval=many)
    finally:
        ended.set()
        signal.signal(signal.SIGINT, previous)
    assert list(tmp_path.iterdir()) == []


def test_session_describes_a_model_as_onnx_runtime_does(tmp_path):
    inputs = {
        "a": (np.float32, ["n", None, 3]),
        "b": (np.float64, []),
        "c": (np.bool_, [2]),
        "d": (np.float16, [1]),
    }
    nodes = [helper.make_node("Identity", [name], [name.upper()]) for name in inputs]
    path = save(
        make_model(nodes, inputs, {name.upper(): like for name, like in inputs.items()}), tmp_path / "m.onnx"
    )

    def describe(session):
        return [
            (value.name, value.type, value.shape) for value in session.get_inputs() + session.get_outputs()
        ]

    assert describe(bitwright.Session(path)) == describe(ort.InferenceSession(path))


def test_one_session_serves_several_threads():
    session = bitwright.Session(MODEL, threads=2)
    feeds = [{"image": normal(1 + i % 3, 1, 8, 8, seed=i)} for i in range(40)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feed: session.run(["logits"], feed), feeds))
    for feed, result in zip(feeds, results, strict=True):
        np.testing.assert_array_equal(result, session.run(None, feed))


def test_importing_needs_only_numpy():
    code = "import sys, bitwright; print({'onnx', 'ml_dtypes', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
