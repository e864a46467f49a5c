"""One session in a server: many threads, forks, and many runs of many shapes."""

import contextlib
import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from forking import in_child
from onnx.helper import make_node as node
from quantized import weight
from support import make_model, normal, run_ort, save, sqnr

import bitwright as bw

WIDTH = 96
FEEDS = [{"x": normal(1 + i % 3, 1 + 7 * i, WIDTH, seed=i)} for i in range(8)]
LIMITS = pytest.mark.parametrize("limit", [None, "64G"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """An attention, a linear layer and a convolution, on any number of sequences of any length."""
    nodes = [
        *[node("MatMul", ["x", f"w{name}"], [name]) for name in "qkv"],
        node("Attention", [*"qkv"], ["a"], q_num_heads=3, kv_num_heads=3),
        node("Add", ["a", "x"], ["r"]),
        node("Transpose", ["r"], ["t"], perm=[0, 2, 1]),
        node("Conv", ["t", "filters"], ["c"], pads=[1, 1]),
        node("Relu", ["c"], ["y"]),
    ]
    weights = {f"w{name}": weight(WIDTH, WIDTH, seed=i) for i, name in enumerate("qkv")}
    weights["filters"] = weight(16, WIDTH, 3)
    built = make_model(nodes, {"x": (np.float32, ["batch", "length", WIDTH])}, ["y"], weights, opset=23)
    return save(built, tmp_path_factory.mktemp("serving") / "model.onnx")


def results(session):
    return [session.run(None, feed)[0].tobytes() for feed in FEEDS]


@pytest.fixture(scope="module")
def expected(model):
    """By plan, from a session that one thread uses."""
    assert sqnr(run_ort(model, FEEDS[3])[0], bw.Session(model).run(None, FEEDS[3])[0]) > 100
    return {plan: results(bw.Session(model, threads=1, plan=plan)) for plan in (None, "int8")}


@contextlib.contextmanager
def meanwhile(*actions):
    """Calls each action again and again on a thread of its own."""
    done = threading.Event()

    def repeat(action):
        action()
        while not done.is_set():
            action()

    with ThreadPoolExecutor(len(actions)) as pool:
        futures = [pool.submit(repeat, action) for action in actions]
        try:
            yield
        finally:
            done.set()
    for future in futures:
        future.result()


@LIMITS
def test_threads_run_varied_shapes_while_the_session_changes(model, expected, limit):
    session = bw.Session(model, threads=2, memory_limit=limit)

    def run():
        for found, *allowed in zip(results(session), *expected.values(), strict=True):
            assert found in allowed

    with meanwhile(run, run, run, lambda: (session.is_loaded, session.plan_summary, session.memory_stats())):
        for plan in ["int8", None] * 4:
            session.set_plan(plan)
            assert results(session) == expected[plan]
            session.unload()


@LIMITS
def test_a_session_survives_a_fork_while_other_threads_use_it(model, expected, limit):
    session = bw.Session(model, threads=2, memory_limit=limit)

    def run():
        assert results(session) == expected[None]

    def use_every_way():
        run()
        session.unload()
        run()
        session.set_plan("int8")
        assert results(session) == expected["int8"]

    with meanwhile(run, lambda: (session.unload(), run())):
        assert [in_child(use_every_way) for _ in range(4)] == [0] * 4


def test_the_shared_threads_survive_a_fork_in_the_middle_of_a_product():
    def product(x=normal(256, 512)):  # noqa: B008
        tensor = bw.Quantizer("mxfp4").quantize(x)
        return bw.qgemm(tensor, tensor).tobytes()

    def check(first=product()):  # noqa: B008
        assert product() == first

    with meanwhile(check):
        assert [in_child(check) for _ in range(4)] == [0] * 4


class HeapFigures(ctypes.Structure):
    """glibc's mallinfo2."""

    _fields_ = [(f"figure{i}", ctypes.c_size_t) for i in range(10)]


def heap_in_use():
    function = ctypes.CDLL(None).mallinfo2
    function.restype = HeapFigures
    figures = function()
    return figures.figure4 + figures.figure7  # mapped blocks, and the others


@pytest.mark.measures_memory
@LIMITS
def test_a_session_does_not_grow_over_10000_runs_of_varied_shapes(model, limit):
    session = bw.Session(model, threads=1, plan="int8", memory_limit=limit)
    values = normal(4, 24, WIDTH)
    shapes = np.random.default_rng(0).integers(1, [5, 25], (11_000, 2))

    def heap_after(some):
        for batch, length in [*some, (4, 24)]:
            session.run(None, {"x": values[:batch, :length]})
        return heap_in_use()

    # The smallest block that each run could leak would come to 320,000 bytes.
    settled = heap_after(shapes[:1000])
    assert heap_after(shapes[1000:]) - settled < 160_000
