"""A search that is interrupted, and resumes from its checkpoint."""

import numpy as np
import pytest
from report_support import chain
from support import normal

import bitwright


class Interruption(Exception):
    pass


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The model, the options of a search, and the bytes that it writes."""
    folder = tmp_path_factory.mktemp("job")
    model, _ = chain(folder / "model.onnx", "abc", width=64)
    options = {"calib": {"x": normal(32, 64)}, "budget": {"sqnr": 24}, "minimize": "size", "threads": 1}
    bitwright.quantize(model, folder / "small.onnx", **options)
    return model, options, (folder / "small.onnx").read_bytes()


def test_a_search_resumes_from_any_point(job, tmp_path):
    model, options, expected = job
    out, checkpoint = tmp_path / "small.onnx", tmp_path / "job.checkpoint"
    bitwright.quantize(model, out, checkpoint=checkpoint, **options)
    assert out.read_bytes() == expected
    whole = checkpoint.read_bytes()
    for length in (len(whole) // 3, len(whole) - 5, len(whole)):
        out.unlink()
        checkpoint.write_bytes(whole[:length])
        bitwright.quantize(
            model, out, checkpoint=checkpoint, **options | {"threads": 2, "memory_limit": "64G"}
        )
        assert out.read_bytes() == expected
        assert checkpoint.read_bytes() == whole


def test_work_that_was_recorded_is_not_done_again(job, tmp_path):
    model, options, _ = job
    calls = []

    def search(name, most_calls=np.inf, **more):
        def closeness(reference, found):
            calls.append(1)
            if len(calls) > most_calls:
                raise Interruption
            return -float(np.mean(np.square(reference["t2"] - found["t2"])))

        calls.clear()
        bitwright.quantize(model, tmp_path / name, **options | {"budget": {closeness: -1e-3}}, **more)
        return len(calls)

    whole = search("whole.onnx")
    with pytest.raises(Interruption):
        search("resumed.onnx", whole * 3 // 4, checkpoint=tmp_path / "job.checkpoint")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["job.checkpoint", "whole.onnx"]
    assert search("resumed.onnx", checkpoint=tmp_path / "job.checkpoint") < whole * 2 // 3
    assert (tmp_path / "resumed.onnx").read_bytes() == (tmp_path / "whole.onnx").read_bytes()


def test_the_checkpoint_of_another_job_is_refused_and_kept(job, tmp_path):
    model, options, _ = job
    checkpoint = tmp_path / "job.checkpoint"
    bitwright.quantize(model, tmp_path / "first.onnx", checkpoint=checkpoint, **options)
    recorded = checkpoint.read_bytes()
    other, _ = chain(tmp_path / "other.onnx", "abc", width=64, weights=[normal(64, 64)] * 3)
    for source, change, part in [
        (other, {}, "model"),
        (model, {"calib": {"x": normal(32, 64, seed=1)}}, "calibration data"),
        (model, {"eval": {"x": normal(8, 64, seed=1)}}, "evaluation data"),
        (model, {"budget": {"sqnr": 25}}, "budget"),
        (model, {"target": "onnxruntime"}, "target"),
        (model, {"minimize": "latency"}, "cost to minimize"),
    ]:
        with pytest.raises(bitwright.Error, match=f"from another job, which differs in its {part}"):
            bitwright.quantize(source, tmp_path / "second.onnx", checkpoint=checkpoint, **options | change)
    assert checkpoint.read_bytes() == recorded
    assert not (tmp_path / "second.onnx").exists()


def test_a_file_that_is_no_checkpoint_is_refused_and_kept(job, tmp_path):
    model, options, _ = job
    (tmp_path / "notes.txt").write_text("keep this")
    with pytest.raises(bitwright.Error, match="this is not a checkpoint"):
        bitwright.quantize(model, tmp_path / "small.onnx", checkpoint=tmp_path / "notes.txt", **options)
    assert (tmp_path / "notes.txt").read_text() == "keep this"
