"""A full disk, a kill, an output that is an input, and weights that change: nothing is lost or mixed.

tests/cpp/staging_test.cc kills a writer at each step, and has the models that need external data.
"""

import itertools
import os
import resource
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from forking import in_child
from report_support import chain
from support import normal

import bitwright as bw

FEED = {"x": normal(32, 64)}
RUN = ["run", "model.onnx", "--input", "data/0.npz"]
QUANTIZE = ["quantize", "model.onnx", "--threads", "1"]
SEARCH = {"calib": FEED, "budget": {"sqnr": 24}, "minimize": "size", "threads": 1}


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chain(tmp_path / "model.onnx", "ab", width=64)
    onnx.save(onnx.load("model.onnx"), "model.onnx", save_as_external_data=True, location="weights")
    Path("data").mkdir()
    np.savez("data/0.npz", **FEED)
    Path("plan.toml").write_text('[[rule]]\ninclude = "more.toml"')
    Path("more.toml").write_text('[[rule]]\ninclude = "int8"')


def everything():
    return {str(path): path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def run_with_room(executable, command, room):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    return subprocess.run(
        [executable, *command], preexec_fn=limit_files, capture_output=True, text=True, check=False
    )


@pytest.mark.parametrize(
    "command",
    [
        [*QUANTIZE, "-o", "out"],
        [*QUANTIZE, "--save-plan", "saved.toml", "-o", "small.onnx", "--report", "out"],
        [*RUN, "-o", "out"],
        ["compare", "model.onnx", "model.onnx", "--input", "data", "--report", "out"],
    ],
    ids=["model", "report", "results", "comparison"],
)
def test_a_full_disk_changes_nothing(cli, executable, command):
    cli(*command)
    size = Path("out").stat().st_size
    for name in ("out", "small.onnx", "saved.toml"):
        Path(name).write_text("old")
    before = everything()
    for room in (size // 2, size * 9 // 10):
        done = run_with_room(executable, command, room)
        assert (done.returncode, done.stderr) == (1, "error: out: cannot write: File too large\n")
        assert everything() == before


def test_a_full_disk_at_the_very_end_of_an_archive(cli, executable):
    cli(*RUN, "-o", "out")
    before = everything()
    assert run_with_room(executable, [*RUN, "-o", "out"], len(before["out"]) - 1).returncode == 1
    assert everything() == before


def test_a_full_disk_under_a_saved_plan(executable):
    Path("plan.toml").write_text(f'[[rule]]\nname = "{"a" * 9000}"')
    chain(Path("model.onnx"), "ab", width=2)
    command = [*QUANTIZE, "--plan", "plan.toml", "-o", "small.onnx", "--save-plan", "out"]
    before = everything()
    assert "cannot write: File too large" in run_with_room(executable, command, 8000).stderr
    assert everything() == before


def test_a_full_disk_under_a_saved_benchmark(executable):
    Path("out").touch()
    before = everything()
    done = run_with_room(executable, ["bench", "model.onnx", "--threads", "1", "--save", "out"], 100)
    assert (done.returncode, done.stderr) == (1, "error: out: cannot write: File too large\n")
    assert everything() == before


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_search_resumes_after_its_checkpoint_filled_the_disk(is_killed):
    bw.quantize("model.onnx", "whole.onnx", checkpoint="whole.checkpoint", **SEARCH)
    room = Path("whole.checkpoint").stat().st_size * 3 // 4

    def search():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if is_killed else signal.SIG_IGN)
        with pytest.raises(bw.Error, match="job: cannot write the checkpoint: File too large"):
            bw.quantize("model.onnx", "small.onnx", checkpoint="job", **SEARCH)

    assert in_child(search) == (-signal.SIGXFSZ if is_killed else 0)
    assert Path("job").stat().st_size == room
    bw.quantize("model.onnx", "small.onnx", checkpoint="job", **SEARCH)
    assert Path("small.onnx").read_bytes() == Path("whole.onnx").read_bytes()


def test_kills_change_nothing_and_their_litter_does_not_pile_up():
    files = {"output": "small.onnx", "save_plan": "saved.toml", "report": "page.html"}
    for name in files.values():
        Path(name).write_text("old")
    before = everything()
    for stage in ("writing", "checking", "measuring for the report", "checking"):

        def kill(now, *_, stage=stage):
            if now == stage:
                os.kill(os.getpid(), signal.SIGKILL)

        assert in_child(lambda: bw.quantize("model.onnx", progress=kill, **files)) == -signal.SIGKILL
        assert {name: held for name, held in everything().items() if name[0] != "."} == before
    assert len(list(Path().glob(".*"))) == 1
    bw.quantize("model.onnx", "small.onnx")
    assert everything().keys() == before.keys()


def spellings(name):
    Path("symbolic").symlink_to(name)
    os.link(name, "hard")
    Path("here").symlink_to(".")
    return [name, f"./{name}", f"data/../{name}", f"here/{name}", Path(name).resolve(), "symbolic", "hard"]


@pytest.mark.parametrize("name", ["model.onnx", "weights", "data/0.npz", "plan.toml", "more.toml"])
def test_no_output_replaces_an_input(cli, name):
    paths = spellings(name)
    before = Path(name).read_bytes()
    for path in paths:
        for output in ("output", "save_plan", "report", "checkpoint"):
            for data in ("calib", "eval"):
                options = {"output": "small.onnx", output: path, data: "data"}
                with pytest.raises(bw.Error, match="name another file"):
                    bw.quantize("model.onnx", plan="plan.toml", **options)
        assert "name another file" in cli(*RUN, "--plan", "plan.toml", "-o", path, status=1).stderr
        if not name.endswith(".toml"):
            with pytest.raises(bw.Error, match="name another file"):
                bw.compare("model.onnx", "model.onnx", "data", report=path)
    assert "not replaced" in cli("bench", "model.onnx", "--save", name, status=1).stderr
    assert Path(name).read_bytes() == before
    assert not Path("small.onnx").exists()


def test_no_output_replaces_the_target():
    Path("target.toml").write_text('[[candidate]]\nlabel = "host"')
    with pytest.raises(bw.Error, match="this is the target; name another file for the saved plan"):
        bw.quantize("model.onnx", "small.onnx", target="target.toml", save_plan="target.toml", **SEARCH)


def test_no_two_outputs_are_one_file():
    Path("here").symlink_to(".")
    for first, second in itertools.combinations(["output", "save_plan", "report", "checkpoint"], 2):
        with pytest.raises(bw.Error, match="name another file"):
            bw.quantize("model.onnx", **{"output": "small.onnx", first: "out", second: "here/out"})
    assert not Path("out").exists()


def test_an_output_that_is_a_link_leaves_its_target_alone():
    """As in Hugging Face's cache, where several snapshots may link to one blob."""
    Path("blob").write_text("shared")
    Path("small.onnx").symlink_to("blob")
    bw.quantize("model.onnx", "small.onnx")
    assert Path("blob").read_text() == "shared"
    onnx.checker.check_model("small.onnx")


def test_a_model_and_its_weights_may_be_links_into_a_cache():
    expected = bw.Session("model.onnx").run(None, FEED)
    Path("blobs").mkdir()
    Path("snapshots/main").mkdir(parents=True)
    for i, name in enumerate(["model.onnx", "weights"]):
        Path(name).rename(f"blobs/{i}")
        Path(f"snapshots/main/{name}").symlink_to(f"../../blobs/{i}")
    np.testing.assert_array_equal(bw.Session("snapshots/main/model.onnx").run(None, FEED), expected)
    with pytest.raises(bw.Error, match="this is a model's external data"):
        bw.quantize("snapshots/main/model.onnx", "snapshots/main/weights")


def replace_weights(contents):
    Path("next").write_bytes(contents)
    Path("next").replace("weights")


@pytest.mark.parametrize(
    "write", [replace_weights, Path("weights").write_bytes], ids=["renamed", "truncated"]
)
def test_weights_that_change_during_loading_are_never_mixed(write):
    def result():
        return bw.Session("model.onnx", threads=1).run(None, FEED)[0].tobytes()

    versions = [Path("weights").read_bytes(), normal(2, 64, 64, seed=9).tobytes()]
    allowed = set()
    for contents in versions:
        write(contents)
        allowed.add(result())
    assert len(allowed) == 2

    def load_often():
        outcomes = set()
        for _ in range(100):
            try:
                outcomes.add(result())
            except bw.Error as error:
                outcomes.add("refused" if "weights" in str(error) else str(error))
        return outcomes

    with ThreadPoolExecutor(1) as pool:
        loader = pool.submit(load_often)
        for contents in itertools.takewhile(lambda _: not loader.done(), itertools.cycle(versions)):
            write(contents)
    assert loader.result() <= allowed | {"refused"}


@pytest.mark.parametrize("stage", ["calibrating", "writing"])
def test_weights_that_change_during_quantizing_are_an_error(stage):
    def progress(now, *_):
        if now == stage:
            replace_weights(normal(2, 64, 64, seed=9).tobytes())

    with pytest.raises(bw.Error, match=r"weights: the file was (replaced|changed)"):
        bw.quantize("model.onnx", "small.onnx", plan="int8-static", calib=FEED, progress=progress)
    assert not Path("small.onnx").exists()
