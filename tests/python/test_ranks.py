"""`quantize` under mpirun, with all ranks on this machine."""

import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from report_support import CALIB, EVAL, MODEL, chain, read_figures
from support import normal

MPIRUN = shutil.which("mpirun")
SETTINGS = {"pml": "ob1", "btl": "self,vader", "oob_tcp_if_include": "lo", "odls_base_sigkill_timeout": 0}
FLAGS = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
PATIENCE = 300


@pytest.fixture(scope="module")
def start(executable):
    """start(words of rank 0, words of rank 1, ...) gives the running mpirun."""
    if MPIRUN is None or b"MPI_Init_thread" not in executable.read_bytes():
        pytest.skip("needs a build with MPI")

    def call(*ranks, settings=None):
        command = [MPIRUN, *FLAGS]
        for setting in (SETTINGS | (settings or {})).items():
            command += ["--mca", *setting]
        for words in ranks:
            command += ["-n", 1, executable, "quantize", *words, "--threads", 1, ":"]
        return subprocess.Popen(
            list(map(str, command[:-1])),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    return call


def finish(job, status=0):
    """(standard output, standard error). A `status` of None stands for any failure."""
    try:
        out, errors = job.communicate(timeout=PATIENCE)
    finally:
        job.terminate()
    assert job.returncode != 0 if status is None else job.returncode == status, errors
    return out, errors


def own_errors(errors):
    return [line for line in errors.splitlines() if line.startswith("error: ")]


def process_of(job, rank):
    children = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
    mark = f"\0OMPI_COMM_WORLD_RANK={rank}\0".encode()
    return next(int(pid) for pid in children if mark in b"\0" + Path(f"/proc/{pid}/environ").read_bytes())


def wait_for(path, job):
    deadline = time.monotonic() + PATIENCE
    while not path.exists():
        assert job.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture
def small(tmp_path):
    """A folder with a model and samples, and the words that calibrate it into out/."""
    model, _ = chain(tmp_path / "model.onnx", "abc")
    np.savez(tmp_path / "calib.npz", x=normal(6, 32))
    (tmp_path / "out").mkdir()
    words = ["--plan", "int8-static", "-o", tmp_path / "out" / "q.onnx"]
    return tmp_path, [model, "--calib", tmp_path / "calib.npz", *words]


MIXED_PLAN = """version = 1
[[rule]]
pattern = "linear"
weights = "int8"
activations = { format = "uint8", per = "tensor" }
observer = "histogram"
[[rule]]
pattern = "conv"
weights = "int8"
activations = { format = "uint8", per = "tensor" }
observer = "percentile"
algorithms = ["smoothquant", "gptq", "bias_correction"]
"""


@pytest.mark.parametrize(
    "plan",
    [
        "mixed",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ["int8", "int8-static", "cadence/default"]),
    ],
)
def test_calibration_gives_one_file_on_any_number_of_ranks(cli, start, tmp_path, plan):
    if plan == "mixed":
        plan = tmp_path / "plan.toml"
        plan.write_text(MIXED_PLAN)
    out = tmp_path / "out.onnx"
    words = [MODEL, "-o", out, "--plan", plan, "--calib", CALIB, "--eval", EVAL, "--json"]
    alone = json.loads(cli("quantize", *words, "--threads", 1).stdout), out.read_bytes()
    for ranks in (2, 3):
        out.unlink()
        printed, _ = finish(start(*[words] * ranks))
        assert (json.loads(printed), out.read_bytes()) == alone


@pytest.fixture
def search(small):
    """The file that a search by size writes, and its words."""
    folder, words = small
    chain(folder / "model.onnx", "abcde", width=64)
    np.savez(folder / "calib.npz", x=normal(32, 64) + 1)
    return words[-1], [*words[:3], *words[-2:], "--budget", "sqnr=22", "--minimize", "size", "--json"]


def test_a_search_by_size_gives_one_file_on_any_number_of_ranks(cli, start, search):
    out, words = search
    alone = json.loads(cli("quantize", *words).stdout), out.read_bytes()
    for ranks in (2, 3):
        out.unlink()
        printed, _ = finish(start(*[words] * ranks))
        assert (json.loads(printed), out.read_bytes()) == alone


@pytest.mark.slow
def test_ranks_resume_the_search_of_one_process(cli, start, search):
    out, words = search
    checkpoint = out.parent / "job.checkpoint"
    words += ["--checkpoint", checkpoint]
    cli("quantize", *words)
    alone = out.read_bytes()
    out.unlink()
    os.truncate(checkpoint, checkpoint.stat().st_size // 2)
    finish(start(words, words, words))
    assert out.read_bytes() == alone


@pytest.mark.slow
def test_a_budget_that_cannot_be_met_gives_status_3(start, search):
    out, words = search
    words[words.index("sqnr=22")] = "sqnr=300"
    assert len(own_errors(finish(start(words, words), status=3)[1])) == 1
    assert not out.exists()


@pytest.mark.slow
@pytest.mark.usefixtures("start")
def test_a_search_across_two_network_namespaces(cli, executable, search):
    probe = ["unshare", "--map-root-user", "--net", "ip", "link", "add", "type", "veth"]
    if subprocess.run(["env", *probe], capture_output=True, check=False).returncode != 0:
        pytest.skip("needs network namespaces")
    out, words = search
    cli("quantize", *words)
    alone = out.read_bytes()
    out.unlink()
    command = [Path(__file__).parents[2] / "scripts" / "two-hosts.sh", executable, "quantize", *words]
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, timeout=PATIENCE, check=False
    )
    assert done.returncode == 0, done.stderr
    assert out.read_bytes() == alone


def test_more_ranks_than_samples_and_only_the_first_writes(cli, start, small):
    folder, words = small
    np.savez(folder / "calib.npz", x=normal(1, 32))
    cli("quantize", *words[:-1], folder / "alone.onnx")
    elsewhere = [*words[:-1], folder / "absent" / "q.onnx", "--report", folder / "out" / "other.html"]
    printed, _ = finish(start([*words, "--report", folder / "out" / "q.html"], elsewhere, elsewhere))
    assert printed.count("with the plan") == 1
    assert sorted(path.name for path in (folder / "out").iterdir()) == ["q.html", "q.onnx"]
    assert (folder / "out" / "q.onnx").read_bytes() == (folder / "alone.onnx").read_bytes()
    assert read_figures(folder / "out" / "q.html")["calibrationSamples"] == 1


def test_a_bad_sample_ends_the_job_with_one_message(start, small):
    folder, words = small
    x = normal(6, 32)
    x[3, 5] = np.nan
    np.savez(folder / "calib.npz", x=x)
    (message,) = own_errors(finish(start(words, words), status=1)[1])
    assert "sample 3" in message
    assert "NaN" in message
    assert list((folder / "out").iterdir()) == []


def test_a_rank_that_cannot_read_its_data_is_named(start, small):
    folder, words = small
    printed, errors = finish(
        start([*words, "--json"], [*words[:2], folder / "absent.npz", *words[3:]]), status=1
    )
    (message,) = own_errors(errors)
    assert message.startswith("error: rank 1: ")
    assert "absent.npz" in json.loads(printed)["error"]
    assert list((folder / "out").iterdir()) == []


def test_ranks_with_another_model_or_other_data_are_refused(start, small):
    folder, words = small
    other, _ = chain(folder / "other.onnx", "abc", weights=[normal(32, 32)] * 3)
    np.savez(folder / "other.npz", x=normal(6, 32, seed=1))
    copy = shutil.copy(words[0], folder / "copy.onnx")
    ranks = [words, [copy, *words[1:]], [other, "--calib", folder / "other.npz", *words[3:]]]
    (message,) = own_errors(finish(start(*ranks), status=1)[1])
    assert "rank 2 differs from rank 0 in its calibration data, model" in message
    assert list((folder / "out").iterdir()) == []


@pytest.fixture
def long_job(start, small):
    """Two ranks, at the start of some seconds of calibration."""
    folder, words = small
    chain(folder / "model.onnx", [f"layer{i}" for i in range(200)])
    np.savez(folder / "calib.npz", x=normal(20000, 32))
    words += ["--checkpoint", folder / "job.checkpoint"]
    job = start(words, words, settings={"odls_base_sigkill_timeout": 1})
    wait_for(folder / "job.checkpoint", job)
    yield job, folder / "out"
    job.terminate()
    job.wait()


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "how"), [(1, signal.SIGKILL), (0, signal.SIGKILL), (1, signal.SIGTERM)])
def test_a_rank_that_dies_ends_the_job(long_job, rank, how):
    job, out = long_job
    os.kill(process_of(job, rank), how)
    _, errors = finish(job, status=None)
    assert f"rank {rank}" in errors
    assert list(out.iterdir()) == []


@pytest.mark.slow
def test_a_rank_that_waits_sleeps(long_job):
    """Rank 1 is stopped, so rank 0 does its share and then waits. A rank that spins is never asleep."""
    job, out = long_job
    first, second = process_of(job, 0), process_of(job, 1)
    os.kill(second, signal.SIGSTOP)
    states, deadline = [], time.monotonic() + PATIENCE
    while states[-100:].count("S") < 80 and time.monotonic() < deadline:
        states.append(Path(f"/proc/{first}/stat").read_text().split()[2])
        time.sleep(0.01)
    written_early = list(out.iterdir())
    os.kill(second, signal.SIGCONT)
    assert states[-100:].count("S") >= 80
    assert written_early == []
    finish(job)


@pytest.mark.parametrize("variable", ["PMI_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_ranks_that_cannot_talk_do_not_all_write(cli, small, variable):
    """As under another MPI's launcher, or in a build without MPI."""
    folder, words = small
    launched = {variable: "4"} | {f"OMPI_MCA_{key}": str(value) for key, value in SETTINGS.items()}
    assert "one of 4 ranks" in cli("quantize", *words, status=1, env=launched).stderr
    assert list((folder / "out").iterdir()) == []
    cli("quantize", *words, env=launched | {"BITWRIGHT_MPI": "off"})
