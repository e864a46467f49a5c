#!/usr/bin/env python3
"""Measures what a memory limit costs, and the time and memory to a first result (docs/memory.md).

stream  `run --plan int8 --memory-limit 128M` on 1 GiB of float weights, in layers of two sizes
fits    BERT-base in int8, with a limit that it fits in and with none
turns   two Wan models that take turns under a limit with room for about one
start   from opening a quantized BERT-base to its first result, beside ONNX Runtime

Each peak is that of a fresh process. The exit status is 1 if results differ or a target is missed.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import models
import numpy as np
import onnx
import peer
import report
import wan
from onnx import helper

import bitwright as bw

MIB = 1 << 20
EXECUTABLE = Path(bw.__file__).parents[2] / "bitwright"

# A child inherits its parent's peak, so a small process stands between.
LAUNCHER = """
import os, sys
_, status, used = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(used.ru_maxrss * 1024)
sys.exit(status != 0)
"""

# Imports are not timed, but their memory counts.
FIRST_RESULT = """
import sys, time
import numpy as np
runtime, model, data, threads = sys.argv[1:]
feed = dict(np.load(data))
if runtime == "bitwright":
    import bitwright
    start = time.perf_counter()
    session = bitwright.Session(model, threads=int(threads))
else:
    import onnxruntime as ort
    start = time.perf_counter()
    options = ort.SessionOptions()
    options.intra_op_num_threads = int(threads)
    if runtime == "optimized":
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
session.run(None, feed)
print(time.perf_counter() - start)
"""

TAKE_TURNS = """
import hashlib, json, sys, time
import numpy as np
import bitwright
data, plan, limit, threads, *paths = sys.argv[1:]
feed = dict(np.load(data))
sessions = [bitwright.Session(p, plan=plan, memory_limit=limit or None, threads=int(threads)) for p in paths]
digests, seconds = [], []
for turn in range(4):
    for step in range(2):
        start = time.perf_counter()
        (y,) = sessions[turn % 2].run(None, feed)
        seconds.append(time.perf_counter() - start)
        digests.append(hashlib.sha256(y).hexdigest())
print(json.dumps({"digests": digests, "first": seconds[-2], "next": seconds[-1]}))
"""


def run_measured(*command: object) -> tuple[str, int, float]:
    """The command's output, its peak resident memory in bytes, and the seconds that it took."""
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-S", "-c", LAUNCHER, *map(str, command)],
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode != 0:
        sys.exit(done.stderr)
    output, _, peak = done.stdout.rstrip().rpartition("\n")
    return output, int(peak), time.perf_counter() - start


def mebibytes(size: float) -> str:
    return f"{size / MIB:.1f} MiB"


def cached(path: Path, write: Callable[..., object], *arguments: object) -> Path:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            write(Path(scratch) / path.name, *arguments)
            (Path(scratch) / path.name).rename(path)
    return path


def write_stack(path: Path, width: int) -> None:
    """1 GiB of square layers."""
    layers = 1024 * MIB // (4 * width * width)
    weights = np.random.default_rng(0).standard_normal((width, width), np.float32) / np.float32(width**0.5)
    ends = [helper.make_tensor_value_info(f"x{i}", onnx.TensorProto.FLOAT, [16, width]) for i in (0, layers)]
    graph = helper.make_graph([], "stack", ends[:1], ends[1:])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    for i in range(layers):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.roll(weights, i, axis=0), f"w{i}"))
        model.graph.node.append(helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"p{i}"]))
        model.graph.node.append(helper.make_node("Tanh", [f"p{i}"], [f"x{i + 1}"]))
    onnx.save(model, path)


def measure_stream(args: argparse.Namespace, scratch: Path) -> bool:
    rows = [["Layers", "Same bits", "Peak", "Time", "Peak with no limit", "Time with no limit"]]
    is_met = True
    for width in args.widths:
        model = cached(args.work / f"stack-{width}.onnx", write_stack, width)
        np.savez(scratch / "x.npz", x0=np.random.default_rng(1).standard_normal((16, width), np.float32))
        run = [
            EXECUTABLE,
            "run",
            model,
            "--plan",
            "int8",
            "--input",
            scratch / "x.npz",
            "--threads",
            args.threads,
        ]
        _, peak, seconds = run_measured(*run, "-o", scratch / "limited.npz", "--memory-limit", "128M")
        _, free_peak, free_seconds = run_measured(*run, "-o", scratch / "free.npz")
        limited, free = (
            [y.tobytes() for y in np.load(scratch / n).values()] for n in ("limited.npz", "free.npz")
        )
        is_met &= limited == free and peak <= 1.1 * 128 * MIB
        figures = [mebibytes(peak), f"{seconds:.1f} s", mebibytes(free_peak), f"{free_seconds:.1f} s"]
        rows.append([f"{width}x{width}", "yes" if limited == free else "NO", *figures])
    report.print_table(rows, 2)
    return is_met


def quantized_bert(args: argparse.Namespace) -> Path:
    source = models.fetch("bert-base", args.models)
    return cached(
        args.work / "bert-base-int8.onnx", lambda path: bw.quantize(source, path, threads=args.threads)
    )


def bert_feed() -> dict[str, Any]:
    ids = np.random.default_rng(0).integers(1000, 30000, (1, 128))
    return dict(zip(models.BERT_INPUTS, (ids, np.ones_like(ids), np.zeros_like(ids)), strict=True))


def measure_fits(args: argparse.Namespace, _: Path) -> bool:
    model, feed = quantized_bert(args), bert_feed()
    # Where its pages happen to lie moves a session's speed by a few percent, so there are three of each.
    sessions = [bw.Session(model, threads=args.threads, memory_limit=limit) for limit in (None, "2G") * 3]
    seconds: list[list[float]] = [[], []]
    for turn in range(len(sessions) * args.rounds * 4):
        time.sleep(0.005)  # the last session's threads stop spinning
        start = time.perf_counter()
        sessions[turn % len(sessions)].run(None, feed)
        seconds[turn % 2].append(time.perf_counter() - start)
    free, limited = (1e3 * statistics.median(times) for times in seconds)
    rows = [["No limit", "A limit that it fits in", "Ratio"]]
    report.print_table([*rows, [f"{free:.2f} ms", f"{limited:.2f} ms", f"{limited / free:.3f}"]], 0)
    return limited <= 1.03 * free


def write_wan(path: Path, shift: int) -> None:
    """One block of the 1.3B model. Each `shift` gives other weights."""
    model, _ = wan.make_block(wan.Sizes())
    for tensor in model.graph.initializer:
        if tensor.name.endswith(".weight"):
            tensor.raw_data = np.roll(onnx.numpy_helper.to_array(tensor), shift).tobytes()
    onnx.save(model, path)


def measure_turns(args: argparse.Namespace, scratch: Path) -> bool:
    paths = [cached(args.work / f"wan-{i}.onnx", write_wan, i) for i in (0, 1)]
    random = np.random.default_rng(2)
    shapes = {
        x.name: [int(size or 1) for size in x.shape] for x in bw.Session(paths[0], load=False).get_inputs()
    }
    feed: dict[str, Any] = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    np.savez(scratch / "x.npz", **feed)
    rows = [["Plan", "Same bits", "Limit", "Peak", "Peak with no limit", "First run of a turn", "Next run"]]
    is_met = True
    for plan, limit in (("int8", 128 * MIB), ("bf16", 256 * MIB)):
        start = [sys.executable, "-c", TAKE_TURNS, scratch / "x.npz", plan]
        output, peak, _ = run_measured(*start, limit, args.threads, *paths)
        free_output, free_peak, _ = run_measured(*start, "", args.threads, *paths)
        limited = json.loads(output)
        is_same = limited["digests"] == json.loads(free_output)["digests"]
        is_met &= is_same and peak <= 1.1 * limit
        times = [f"{1e3 * limited[run]:.0f} ms" for run in ("first", "next")]
        rows.append([plan, "yes" if is_same else "NO", *map(mebibytes, (limit, peak, free_peak)), *times])
    report.print_table(rows, 2)
    return is_met


def write_for_peer(path: Path, source: Path) -> None:
    """Its embeddings are quantized too, as ours are, which makes its smallest file."""
    from onnxruntime import quantization

    quantization.quantize_dynamic(
        source,
        path,
        op_types_to_quantize=["MatMul", "Gemm", "Gather"],
        weight_type=quantization.QuantType.QInt8,
    )


def write_optimized(path: Path, source: Path) -> None:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def measure_start(args: argparse.Namespace, scratch: Path) -> bool:
    source = models.fetch("bert-base", args.models)
    theirs = cached(args.work / f"bert-base-ort-{peer.VERSION}.onnx", write_for_peer, source)
    optimized = cached(theirs.with_suffix(".optimized.onnx"), write_optimized, theirs)
    contenders = {
        "bitwright": ("bitwright", quantized_bert(args)),
        f"ONNX Runtime {peer.VERSION}": ("onnxruntime", theirs),
        "the same, optimized beforehand": ("optimized", optimized),
    }
    np.savez(scratch / "x.npz", **bert_feed())
    found: dict[str, list[tuple[float, int]]] = {name: [] for name in contenders}
    for _ in range(args.rounds):
        for name, (runtime, model) in contenders.items():
            command = [sys.executable, "-c", FIRST_RESULT, runtime, model, scratch / "x.npz", args.threads]
            output, peak, _ = run_measured(*command)
            found[name].append((float(output), peak))
    medians = {name: [statistics.median(x) for x in zip(*runs, strict=True)] for name, runs in found.items()}
    our_seconds, our_peak = medians["bitwright"]
    rows = [["Runtime", "First result", "Against ours", "Peak"]]
    for name, (seconds, memory) in medians.items():
        rows.append([name, f"{1e3 * seconds:.0f} ms", f"{seconds / our_seconds:.2f}x", mebibytes(memory)])
    report.print_table(rows, 1)
    return all(
        seconds >= 2 * our_seconds and memory >= our_peak for seconds, memory in [*medians.values()][1:]
    )


MEASURES = {"stream": measure_stream, "fits": measure_fits, "turns": measure_turns, "start": measure_start}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=list(MEASURES))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--widths", type=int, nargs="+", default=[1024, 4096], help="of the streamed layers")
    parser.add_argument(
        "--work", type=Path, metavar="DIR", help="where made models are kept (memory/ in --models)"
    )
    models.add_folder_option(parser)
    args = parser.parse_args()
    args.work = args.work or args.models / "memory"
    print(f"{report.cpu_name()}, {args.threads} threads, {bw.instruction_set()}")
    missed = []
    for name in args.only:
        print(f"\n{name}\n", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            if not MEASURES[name](args, Path(scratch)):
                missed.append(name)
    if missed:
        sys.exit(f"missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
