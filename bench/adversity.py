#!/usr/bin/env python3
"""Times bitwright under bad conditions, each as a multiple of its time under good ones.

denormals: single operators and layers, on inputs or weights of about 1e-40.
crowds: a stack of int8 layers with too many threads, beside busy processes, and under a CPU quota.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
from report import cpu_name, print_table

import bitwright

TINY = np.float32(1e-40)
# The presets take only layers that have a role in a transformer.
TENSTORRENT_PLAN = """
[[rule]]
pattern = "linear"
weights = { format = "bf16", packer = "host" }
activations = { format = "bf16", packer = "host" }
outputs = "bf16"
arithmetic = { device = "blackhole", fidelity = "hifi2", accumulator = "f32", k_block = 256 }
"""
Floats = npt.NDArray[np.float32]
Run = Callable[[], object]


def normal(*shape: int) -> Floats:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def graph_run(nodes: list[onnx.NodeProto], x: Floats, constants: dict[str, Floats], **options: Any) -> Run:
    """The graph goes from "x" to "y". `options` are Session's."""
    ends = [[onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, x.shape)]]
    ends.append([onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)])
    tensors = [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = onnx.helper.make_graph(nodes, "graph", ends[0], ends[1], tensors)
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 21)])
    return partial(bitwright.Session(model.SerializeToString(), **options).run, None, {"x": x})


def node_run(op: str, x: Floats, *others: Floats, plan: str | None = None, **attributes: Any) -> Run:
    constants = {f"c{i}": array for i, array in enumerate(others)}
    node = onnx.helper.make_node(op, ["x", *constants], ["y"], **attributes)
    return graph_run([node], x, constants, plan=plan)


def denormal_cases(size: np.float32) -> Iterator[tuple[str, Run]]:
    rows, weights = normal(64, 512), normal(512, 512)
    image, filters = normal(1, 32, 32, 32), normal(32, 32, 3, 3)
    plans = {plan: plan for plan in ("float", "int8", "int16", "int4", "bf16", "mxfp8", "nvfp4")}
    with tempfile.TemporaryDirectory() as folder:
        plans["Tenstorrent"] = f"{folder}/plan.toml"
        Path(plans["Tenstorrent"]).write_text(TENSTORRENT_PLAN, encoding="utf-8")
        for name, plan in plans.items():
            yield f"{name} linear, inputs", node_run("MatMul", rows * size, weights, plan=plan)
            yield f"{name} linear, weights", node_run("MatMul", rows, weights * size, plan=plan)
    for plan in ("float", "int8"):
        yield f"{plan} Conv, inputs", node_run("Conv", image * size, filters, plan=plan)
        yield f"{plan} Conv, weights", node_run("Conv", image, filters * size, plan=plan)
    x = np.abs(normal(4, 32, 32, 32)) * size
    for op in (
        "Gelu",
        "Sigmoid",
        "Tanh",
        "Relu",
        "Softmax",
        "Sqrt",
        "Log",
        "ReduceMean",
        "GlobalAveragePool",
    ):
        yield op, node_run(op, x)
    for op in ("Add", "Mul", "Div", "LayerNormalization"):
        yield op, node_run(op, x, normal(32))
    yield "Pow", node_run("Pow", x, np.array(2, np.float32))
    yield "AveragePool", node_run("AveragePool", x, kernel_shape=[2, 2])
    heads = normal(1, 4, 128, 64) * size
    yield "attention()", partial(bitwright.attention, heads, heads, heads)
    for name in ("fp8_e4m3", "mxfp8_e4m3", "nvfp4"):
        quantize = partial(bitwright.Quantizer(name).quantize, weights * size)
        yield f"{name} Quantizer", quantize
        yield (
            f"{name} qgemm()",
            partial(bitwright.qgemm, quantize(), bitwright.Quantizer(name).quantize(rows)),
        )


def times_of(run: Run, seconds: float) -> list[float]:
    run()
    times = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        run()
        times.append(time.perf_counter() - start)
    return times


def report_denormals() -> None:
    rows = [["Work", "Usual ms", "With denormals"]]
    for (name, usual), (_, tiny) in zip(denormal_cases(np.float32(1)), denormal_cases(TINY), strict=True):
        pairs = [[min(times_of(run, 0.01)) for run in (usual, tiny)] for _ in range(3)]
        good, bad = map(min, zip(*pairs, strict=True))
        rows.append([name, f"{1e3 * good:.3f}", f"{bad / good:.1f}x"])
    print_table(rows, text_columns=1)


def stack_run(threads: int) -> Run:
    """Like a small transformer, it has some tens of jobs of 0.1 to 1 ms."""
    depth = 12
    names = ["x", *(f"h{i}" for i in range(1, depth)), "y"]
    nodes = []
    constants = {"gain": normal(384)}
    for i in range(depth):
        constants[f"w{i}"] = normal(384, 384) + i / 100
        nodes.append(onnx.helper.make_node("MatMul", [names[i], f"w{i}"], [f"p{i}"]))
        nodes.append(onnx.helper.make_node("LayerNormalization", [f"p{i}", "gain"], [names[i + 1]]))
    return graph_run(nodes, normal(128, 384), constants, plan="int8", threads=threads)


@contextlib.contextmanager
def busy_neighbours(count: int) -> Iterator[None]:
    processes = [subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


@contextlib.contextmanager
def quota(parent: Path, cores: float) -> Iterator[None]:
    """Moves this process from the cgroup `parent` into a new one below it, and back."""
    folder = parent / f"bitwright-bench-{os.getpid()}"
    folder.mkdir()
    try:
        microseconds = round(cores * 100_000)
        if (folder / "cpu.max").exists():
            (folder / "cpu.max").write_text(f"{microseconds} 100000")
        else:
            (folder / "cpu.cfs_quota_us").write_text(str(microseconds))
        (folder / "cgroup.procs").write_text(str(os.getpid()))
        yield
    finally:
        (parent / "cgroup.procs").write_text(str(os.getpid()))
        folder.rmdir()


def report_crowds(cgroup: Path | None, rounds: int) -> None:
    cores = len(os.sched_getaffinity(0))
    cases: list[tuple[str, int, Callable[[], contextlib.AbstractContextManager[None]]]] = []
    cases += [("Alone", threads, contextlib.nullcontext) for threads in (cores, 1, 4 * cores, 32 * cores)]
    for count in (1, cores):
        cases += [(f"Busy neighbours: {count}", n, partial(busy_neighbours, count)) for n in (cores, 1)]
    if cgroup:
        cases += [
            (f"Quota of {q:g} core", n, partial(quota, cgroup, q)) for q in (1, 0.5) for n in (cores, 0)
        ]
    means: list[list[float]] = [[] for _ in cases]
    for _ in range(rounds):
        for (_, threads, condition), found in zip(cases, means, strict=True):
            with condition():
                found.append(statistics.mean(times_of(stack_run(threads), 0.3)))
    medians = [statistics.median(found) for found in means]
    rows = [["Condition", "Threads", "Mean ms", "Time"]]
    for (name, threads, _), median in zip(cases, medians, strict=True):
        rows.append([name, str(threads or "default"), f"{1e3 * median:.2f}", f"{median / medians[0]:.2f}x"])
    print_table(rows, text_columns=1)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=["denormals", "crowds"])
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="for each of the crowds (3)")
    parser.add_argument(
        "--cgroup",
        type=Path,
        metavar="DIR",
        help="this process's CPU cgroup, in which to make one with a quota",
    )
    args = parser.parse_args()
    print(f"{cpu_name()}, {bitwright.instruction_set()} kernels\n")
    if args.only != "crowds":
        report_denormals()
        print()
    if args.only != "denormals":
        report_crowds(args.cgroup, args.rounds)


if __name__ == "__main__":
    main()
