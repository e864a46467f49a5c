"""Memory limits, unloading and changing plans. The reference is always a fresh session with no limit."""

import json
import logging
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import wan
from conftest import SANITIZED
from onnx import TensorProto, helper
from support import make_graph, make_model, normal, run_ort, run_ours, save, sqnr

import bitwright as bw

MIB = 1 << 20
PLANS = [
    None,
    "bf16",
    "int8",
    "int16",
    "int4",
    "fp8",
    "mxfp4",
    "nvfp4",
    "cadence/w8a32",
    "tenstorrent/default",
    "tenstorrent/all-bf8-lofi",
]
node = helper.make_node


def stack_model(layers, width, seed=0):
    base = normal(width, width, seed=seed) / width**0.5
    nodes = []
    for i in range(layers):
        nodes += [node("MatMul", [f"x{i}", f"w{i}"], [f"p{i}"]), node("Tanh", [f"p{i}"], [f"x{i + 1}"])]
    weights = {f"w{i}": np.roll(base, i, axis=0) for i in range(layers)}
    rows = (np.float32, ["rows", width])
    return make_model(nodes, {"x0": rows}, {f"x{layers}": rows}, weights)


def every_kind_model(width=96, words=400):
    """An embedding, a convolution, an LSTM, plain constants, and weights inside a loop and a branch."""
    seeds = iter(range(100))
    weight = lambda *shape: normal(*shape, seed=next(seeds)) / width**0.5  # noqa: E731
    floats = (np.float32, None)
    body = make_graph(
        [node("Identity", ["go"], ["again"]), node("MatMul", ["h", "turn"], ["next"])],
        {"i": (np.int64, []), "go": (np.bool_, []), "h": floats},
        {"again": (np.bool_, []), "next": floats},
        {"turn": weight(width, width)},
    )
    branches = {
        f"{name}_branch": make_graph([], {}, {name: floats}, {name: weight(width, width)})
        for name in ("then", "else")
    }
    nodes = [
        node("Gather", ["table", "ids"], ["words"]),
        node("Transpose", ["words"], ["channels"], perm=[1, 2, 0]),
        node("Conv", ["channels", "filters"], ["convolved"], pads=[1, 1]),
        node("Transpose", ["convolved"], ["steps"], perm=[2, 0, 1]),
        node("LSTM", ["steps", "w", "r"], ["", "state"], hidden_size=width),
        node("Add", ["state", "offsets"], ["spread"]),
        node("Loop", ["turns", "", "spread"], ["looped"], body=body),
        node("If", ["choice"], ["chosen"], **branches),
        node("MatMul", ["looped", "chosen"], ["mixed"]),
        node("MatMul", ["left", "mixed"], ["y"]),
    ]
    constants = {
        "table": weight(words, width) * 8,
        "filters": weight(width, width, 3),
        "w": weight(1, 4 * width, width),
        "r": weight(1, 4 * width, width),
        "offsets": weight(width, width),
        "left": weight(width, width),
    }
    feed = {"ids": np.array([[3], [-1], [7], [3]]), "turns": np.array(2), "choice": np.array(True)}
    return make_model(nodes, feed, {"y": floats}, constants), feed


def least_in(message):
    return int(re.search(r"the least that would do is (\d+)M", str(message))[1]) * MIB


def least_limit(path, **options):
    with pytest.raises(bw.Error, match="the memory limit is too small") as refusal:
        bw.Session(path, memory_limit=1, **options)
    return least_in(refusal.value)


def ballast(size=(1024 if SANITIZED else 48) * MIB):
    """Takes the room that a limit left, so that even a small model's weights are evicted after each use.
    A sanitizer holds freed memory back, and may return much of it at once."""
    return np.ones(size, np.uint8)


def assert_same(found, expected):
    assert [array.tobytes() for array in found] == [array.tobytes() for array in expected]


def peak_of(*command):
    """In bytes, as the system counts it. A launcher stands between, as a child inherits its parent's."""
    launcher = (
        "import os, sys;"
        "_, status, used = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0);"
        "print(status, used.ru_maxrss * 1024)"
    )
    done = subprocess.run(
        [sys.executable, "-S", "-c", launcher, *map(str, command)], capture_output=True, text=True, check=True
    )
    status, peak = map(int, done.stdout.splitlines()[-1].split())
    assert status == 0, done.stderr
    return peak


@pytest.fixture(scope="module")
def every_kind(tmp_path_factory):
    model, feed = every_kind_model()
    return save(model, tmp_path_factory.mktemp("kinds") / "model.onnx"), feed


@pytest.fixture(scope="module")
def wan_block(tmp_path_factory):
    model, feed = wan.make_block(wan.Sizes(width=64, heads=2, hidden=128, tokens=8, text_tokens=4))
    return save(model, tmp_path_factory.mktemp("wan") / "model.onnx"), feed


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """48 layers of 1 MiB, and an input."""
    folder = tmp_path_factory.mktemp("stack")
    np.savez(folder / "x.npz", x0=normal(4, 512))
    return save(stack_model(48, 512), folder / "model.onnx"), folder / "x.npz"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("plan", PLANS)
def test_evicted_and_reloaded_weights_give_the_same_bits(every_kind, wan_block, plan):
    path, feed = wan_block if str(plan).startswith("tenstorrent") else every_kind
    expected = run_ours(path, feed, plan=plan, threads=1)
    if plan is None:
        np.testing.assert_allclose(expected[0], run_ort(path, feed)[0], atol=1e-5)
    free = bw.Session(path, plan=plan, threads=1)
    limited = bw.Session(path, plan=plan, threads=2, memory_limit=least_limit(path, plan=plan))
    held = ballast()
    for session in (free, limited):
        for _ in range(2):
            assert_same(session.run(None, feed), expected)
        assert (session.memory_stats().evictions > 0) == (session is limited)
        session.unload()
        assert not session.is_loaded
        session.load()
        assert session.is_loaded
        assert_same(session.run(None, feed), expected)
        session.unload()
        assert_same(session.run(None, feed), expected)
        assert session.is_loaded
        assert session.memory_stats().reloads > 0
    del held


@pytest.mark.parametrize("plan", [[], ["--plan", "int8"]])
@pytest.mark.measures_memory
def test_the_least_limit_works_and_is_kept(cli, executable, stack, tmp_path, plan):
    path, data = stack
    run = ["run", path, "--input", data, "--threads", 2, *plan, "-o"]
    least = least_in(cli(*run, tmp_path / "y.npz", "--memory-limit", "1M", status=1).stderr)
    assert not (tmp_path / "y.npz").exists()
    assert peak_of(executable, *run, tmp_path / "y.npz", "--memory-limit", least) <= least
    assert peak_of(executable, *run, tmp_path / "free.npz") > least
    assert_same(np.load(tmp_path / "y.npz").values(), np.load(tmp_path / "free.npz").values())


@pytest.mark.measures_memory
def test_a_refusal_allows_for_the_inputs(cli, executable, tmp_path):
    nodes = [node("Add", ["x", "w"], ["wide"]), node("ReduceMax", ["wide"], ["y"])]
    model = make_model(nodes, {"x": (np.float32, ["rows", 1])}, ["y"], {"w": normal(8192)})
    np.savez(tmp_path / "x.npz", x=normal(1024, 1))
    run = ["run", save(model, tmp_path / "m.onnx"), "--input", tmp_path / "x.npz", "-o", tmp_path / "y.npz"]
    least = least_in(cli(*run, "--memory-limit", "32M", status=1).stderr)
    assert least - 8 * MIB < peak_of(executable, *run, "--memory-limit", least) <= least

    session = bw.Session(tmp_path / "m.onnx", memory_limit=least_limit(tmp_path / "m.onnx"))
    with pytest.raises(bw.Error, match=r"activations take 12[89]M for these inputs"):
        session.run(None, {"x": normal(4096, 1)})
    assert session.run(None, {"x": np.zeros((2, 1), np.float32)})[0].item() == normal(8192).max()


def widened(x, y):
    """Nodes whose activations are 8,192 times as large as `x`, a column. They read the constant "w"."""
    return [node("Add", [x, "w"], [f"{y}.wide"]), node("ReduceMax", [f"{y}.wide", "last"], [y])]


def in_a_branch():
    floats = (np.float32, None)
    branches = {
        "then_branch": make_graph(widened("x", "a"), {}, {"a": floats}),
        "else_branch": make_graph([node("Neg", ["x"], ["b"])], {}, {"b": floats}),
    }
    return [node("If", ["c"], ["y"], **branches)], {"x": normal(1024, 1), "c": np.array(True)}


def in_a_loop():
    floats, flag = (np.float32, None), (np.bool_, [])
    body = make_graph(
        [node("Identity", ["go"], ["again"]), *widened("h", "next")],
        {"i": (np.int64, []), "go": flag, "h": floats},
        {"again": flag, "next": floats},
    )
    return [node("Loop", ["n", "", "x"], ["y"], body=body)], {"x": normal(1024, 1), "n": np.array(2)}


def after_a_scan():
    floats = (np.float32, None)
    body = make_graph([node("Neg", ["row"], ["turned"])], {"row": floats}, {"turned": floats})
    scan = node("Scan", ["x"], ["rows"], body=body, num_scan_inputs=1)
    return [scan, *widened("rows", "y")], {"x": normal(1024, 1)}


def after_a_cache():
    feed = {name: normal(1, 1, 1024 if name == "q" else 3, 1, seed=i) for i, name in enumerate("qkvab")}
    attention = node("Attention", [*"qkv", "", "a", "b"], ["heads", "keys", "values"])
    return [attention, *widened("heads", "y")], feed


@pytest.mark.parametrize("make", [in_a_branch, in_a_loop, after_a_scan, after_a_cache])
@pytest.mark.measures_memory
def test_a_refusal_allows_for_subgraphs_and_caches(cli, executable, tmp_path, make):
    nodes, feed = make()
    outputs = dict.fromkeys(["y", *nodes[0].output[1:]], (np.float32, None))
    model = make_model(nodes, feed, outputs, {"w": normal(8192), "last": np.array([-1])}, opset=23)
    np.savez(tmp_path / "x.npz", **feed)
    run = ["run", save(model, tmp_path / "m.onnx"), "--input", tmp_path / "x.npz", "-o", tmp_path / "y.npz"]
    least = least_in(cli(*run, "--memory-limit", "32M", status=1).stderr)
    assert least - 8 * MIB < peak_of(executable, *run, "--memory-limit", least) <= least
    np.testing.assert_allclose(np.load(tmp_path / "y.npz")["y"], run_ort(model, feed)[0], rtol=1e-5)


@pytest.mark.measures_memory
def test_compare_keeps_to_the_least_limit(cli, executable, tmp_path):
    source = save(stack_model(24, 512), tmp_path / "model.onnx")
    bw.quantize(source, tmp_path / "small.onnx")
    np.savez(tmp_path / "x.npz", x0=normal(512, 512))  # the layers' results take 24 MiB
    compare = ["compare", source, tmp_path / "small.onnx", "--input", tmp_path / "x.npz", "--json"]
    least = least_in(cli(*compare, "--memory-limit", "1M", status=1).stderr)
    assert peak_of(executable, *compare, "--memory-limit", least) <= least < peak_of(executable, *compare) / 2
    assert cli(*compare, "--memory-limit", least).stdout == cli(*compare).stdout


@pytest.mark.parametrize("plan", [[], ["--plan", "int8"], ["--plan", "bf16"]])
@pytest.mark.measures_memory
def test_a_table_larger_than_the_limit_is_read_by_rows(cli, executable, tmp_path, plan):
    table = np.tile(normal(1024, 256), (48, 1)) * np.linspace(1, 2, 48 * 1024, dtype=np.float32)[:, None]
    ids = np.array([0, 49151, -2, 777, 777])
    model = make_model([node("Gather", ["table", "ids"], ["y"])], {"ids": ids}, ["y"], {"table": table})
    np.savez(tmp_path / "x.npz", ids=ids)
    run = ["run", save(model, tmp_path / "m.onnx"), "--input", tmp_path / "x.npz", *plan, "-o"]
    assert peak_of(executable, *run, tmp_path / "y.npz", "--memory-limit", "32M") <= 32 * MIB
    cli(*run, tmp_path / "free.npz")
    found = np.load(tmp_path / "y.npz")["y"]
    assert_same([found], [np.load(tmp_path / "free.npz")["y"]])
    assert sqnr(table[ids], found) > 35 if plan else np.array_equal(found, table[ids])


@pytest.mark.measures_memory
def test_a_run_reloads_only_what_does_not_fit(stack):
    path, data = stack
    feed = dict(np.load(data))
    session = bw.Session(path, threads=1, memory_limit=least_limit(path) + 16 * MIB)
    counts = []
    for _ in range(4):
        session.run(None, feed)
        counts.append(session.memory_stats().reloads)
    assert 0 < counts[3] - counts[2] <= 48 - 16  # dropping the least recently used would reload all 48

    ample = bw.Session(path, threads=1, memory_limit="1T")
    ample.run(None, feed)
    stats = ample.memory_stats()
    assert (stats.evictions, stats.reloads, stats.limit_bytes) == (0, 0, 1 << 40)
    assert stats.free_bytes + stats.resident_bytes == 1 << 40
    assert stats.peak_bytes >= stats.resident_bytes


def test_many_rows_run_in_bands_under_a_limit(tmp_path):
    nodes = [
        node("MatMul", ["x", "a"], ["p"]),
        node("LayerNormalization", ["p", "gain"], ["n"]),
        node("MatMul", ["n", "b"], ["q"]),
        node("Mul", ["by_row", "q"], ["y"]),
    ]
    weights = {
        "a": normal(64, 64),
        "b": normal(64, 64, seed=1),
        "gain": normal(64),
        "by_row": normal(1100, 64),
    }
    feed = {"x": normal(1100, 64, seed=2)}
    path = save(make_model(nodes, feed, ["y"], weights), tmp_path / "model.onnx")
    session = bw.Session(path, threads=2, memory_limit="1T")
    for _ in range(2):
        assert_same(session.run(None, feed), run_ours(path, feed, threads=1))


@pytest.mark.measures_memory
def test_loading_leaves_no_holes_in_the_heap(executable, tmp_path):
    """Each layer's codes are as large as the bands of floats that they are made from."""
    np.savez(tmp_path / "x.npz", x0=normal(1, 1024))
    peaks = []
    for layers in (4, 20):
        path = save(stack_model(layers, 1024), tmp_path / "m.onnx")
        run = ["run", path, "--plan", "int8", "--threads", 1, "--input", tmp_path / "x.npz"]
        peaks.append(peak_of(executable, *run, "-o", tmp_path / "y.npz"))
    assert peaks[1] - peaks[0] < 1.3 * 16 * MIB


@pytest.mark.measures_memory
def test_unloading_frees_the_memory(stack):
    session = bw.Session(stack[0], threads=1)
    before = session.memory_stats()
    session.unload()
    session.unload()
    after = session.memory_stats()
    assert before.resident_bytes - after.resident_bytes > 44 * MIB
    assert (after.evictions, after.limit_bytes, after.free_bytes) == (48, None, None)


@pytest.mark.measures_memory
def test_two_sessions_share_one_limit(stack, tmp_path):
    paths = [stack[0], save(stack_model(24, 512, seed=1), tmp_path / "other.onnx")]
    feed = dict(np.load(stack[1]))
    expected = [run_ours(path, feed, threads=1) for path in paths]
    limit = least_limit(paths[0]) + 24 * MIB
    sessions = [bw.Session(path, threads=1, memory_limit=limit) for path in paths]
    for turn in (0, 1, 1, 0, 1):
        assert_same(sessions[turn].run(None, feed), expected[turn])
        assert sessions[turn].memory_stats().resident_bytes <= limit
    reloads = sessions[1].memory_stats().reloads
    assert reloads > 0
    sessions[1].run(None, feed)  # it fits, once the idle one has made way
    assert sessions[1].memory_stats().reloads == reloads


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_two_wan_models_take_turns_with_their_own_plans(wan_block):
    path, feed = wan_block
    plans = ["tenstorrent/all-weights-bf8", "tenstorrent/all-lofi"]
    expected = [run_ours(path, feed, plan=plan, threads=1) for plan in plans]
    limit = least_limit(path, plan=plans[0]) + 4 * MIB
    sessions = [bw.Session(path, plan=plan, threads=1, memory_limit=limit) for plan in plans]
    held = ballast()
    for turn in (0, 1, 0, 1):
        assert_same(sessions[turn].run(None, feed), expected[turn])
    assert all(session.memory_stats().reloads > 0 for session in sessions)
    del held


@pytest.mark.parametrize("is_limited", [False, True])
def test_threads_run_while_another_unloads_and_changes_the_plan(every_kind, is_limited):
    path, feed = every_kind
    allowed = {run_ours(path, feed, plan=plan)[0].tobytes() for plan in (None, "int8")}
    session = bw.Session(path, threads=1, memory_limit=least_limit(path) + 8 * MIB if is_limited else None)
    held = ballast(16 * MIB)
    done = threading.Event()

    def run_until_done():
        results = {session.run(None, feed)[0].tobytes()}
        while not done.is_set():
            results.add(session.run(None, feed)[0].tobytes())
        return results

    with ThreadPoolExecutor(3) as pool:
        runners = [pool.submit(run_until_done) for _ in range(3)]
        try:
            for plan in ["int8", None] * 3:
                session.unload()
                session.set_plan(plan)
        finally:
            done.set()
    assert all(runner.result() <= allowed for runner in runners)
    del held


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("is_loaded", [True, False])
def test_set_plan_starts_from_the_source(wan_block, is_loaded, caplog):
    path, feed = wan_block
    session = bw.Session(path.read_bytes(), threads=1, load=is_loaded)
    for plan in ("int4", "int4", "int8", None, "tenstorrent/all-lofi"):
        if not is_loaded:
            session.unload()
        with caplog.at_level(logging.INFO, "bitwright"):
            session.set_plan(plan)
        assert session.is_loaded == is_loaded
        assert_same(session.run(None, feed), run_ours(path, feed, plan=plan, threads=1))
    assert re.search(r'plan "int4": .*\d layers? with int4', caplog.messages[0])
    assert "lofi on " in caplog.messages[-1]
    assert session.plan_summary == caplog.messages[-1]


def test_what_the_caller_takes_later_does_not_stop_set_plan(every_kind):
    path, feed = every_kind
    session = bw.Session(path, threads=1, memory_limit=least_limit(path, plan="int8"))
    held = ballast()
    session.set_plan("int8")
    assert_same(session.run(None, feed), run_ours(path, feed, plan="int8", threads=1))
    del held


def test_a_failed_set_plan_changes_nothing(every_kind):
    path, feed = every_kind
    session = bw.Session(path, plan="int8", threads=1)
    expected, summary = session.run(None, feed), session.plan_summary
    for plan, cause in [("int9", "int9"), ("int8-static", "needs calibration data")]:
        with pytest.raises(bw.Error, match=cause):
            session.set_plan(plan)
    assert session.is_loaded
    assert session.plan_summary == summary
    session.unload()
    assert_same(session.run(None, feed), expected)


def replace(path):
    path.with_name("new").write_bytes(path.read_bytes()[:-64] + bytes(64))
    path.with_name("new").replace(path)


def rewrite(path):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(bytes(16))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def shorten(path):
    os.truncate(path, 100)


@pytest.mark.parametrize("file", ["embedded.onnx", "model.onnx", "weights"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [(replace, "replaced"), (rewrite, "changed"), (shorten, "shortened"), (os.remove, "cannot open")],
)
def test_a_changed_source_is_an_error(tmp_path, file, damage, cause):
    path = tmp_path / ("model.onnx" if file == "weights" else file)
    onnx.save(stack_model(3, 256), path, save_as_external_data=file != "embedded.onnx", location="weights")
    feed = {"x0": normal(2, 256)}
    loaded, unloaded = bw.Session(path, threads=1), bw.Session(path, threads=1, plan="int8")
    streamed = bw.Session(path, threads=1, memory_limit=least_limit(path))
    held = ballast()
    expected = streamed.run(None, feed)
    unloaded.unload()
    damage(tmp_path / file)
    for action in (unloaded.load, lambda: streamed.run(None, feed), lambda: loaded.set_plan("int8")):
        with pytest.raises(bw.Error, match=f"{file}: .*{cause}"):
            action()
    assert not unloaded.is_loaded
    assert_same(loaded.run(None, feed), expected)  # it needs the file no more
    del held


@pytest.mark.parametrize("dtype", [TensorProto.FLOAT, TensorProto.FLOAT16])
def test_weights_in_lists_of_numbers_are_read_again(dtype):
    weights = normal(128, 128).astype(helper.tensor_dtype_to_np_dtype(dtype))
    feed = {"x": np.eye(128, dtype=weights.dtype)}
    model = make_model([node("MatMul", ["x", "w"], ["y"])], feed, {"y": feed["x"]})
    model.graph.initializer.append(helper.make_tensor("w", dtype, weights.shape, weights.ravel()))
    assert_same(run_ours(model, feed, load=False), [weights])


def test_bench_reports_memory_and_the_plan(cli, tmp_path):
    path = save(stack_model(2, 256), tmp_path / "model.onnx")
    done = cli("bench", path, "--plan", "int8", "--threads", 1, "--memory-limit", "0.25GiB", "--json")
    memory = json.loads(done.stdout)["memory"]
    assert memory["resident_bytes"] + memory["free_bytes"] == memory["limit_bytes"] == 256 * MIB
    assert memory["resident_bytes"] <= memory["peak_bytes"] < 64 * MIB
    assert memory["evictions"] == memory["reloads"] == 0
    assert 'plan "int8": 2 layers with ' in done.stderr


@pytest.mark.parametrize("size", ["", "0", "-1G", "12Q", "M", "1e9", "nan", "inf", "1GG", "99999999T"])
def test_a_bad_size_is_refused(cli, every_kind, size):
    with pytest.raises(bw.Error, match="is not a size of memory"):
        bw.Session(every_kind[0], memory_limit=size)
    assert "--memory-limit" in cli("bench", every_kind[0], "--memory-limit", size, status=2).stderr
