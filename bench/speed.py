#!/usr/bin/env python3
"""Times one matrix product and whole models beside ONNX Runtime, at batch 1 with 128 tokens or 224x224.

The contenders take turns in short bursts, so that both meet the same noise. ONNX Runtime's inputs and outputs
are bound beforehand; our time is that of a plain Session.run. peer.py defines "ONNX Runtime's int8".
SQNR is against ONNX Runtime's float result, on samples that calibration did not see.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

import models
import numpy as np
import onnx
import peer
import samples
from product import product_model
from report import cpu_name, note, print_table
from samples import Feed

import bitwright

GEMM = (128, 768, 3072)
TOKENS = 128
CALIBRATION_SAMPLES = 32
BURST_SECONDS = 0.15
PAUSE_SECONDS = 0.1  # worker threads spin for a while after a run, and would slow the next contender


@dataclass
class Workload:
    name: str
    model: Path
    feeds: list[Feed]  # the first one is timed
    calibration: list[Feed] = field(default_factory=list)
    operations: int | None = None


@dataclass
class Result:
    best_ms: float
    median_ms: float
    sqnr: float
    share_of_peak: float | None


@dataclass
class Row:
    workload: str
    plan: str
    ours: Result
    onnxruntime: Result


def gemm_workload(scratch: Path) -> Workload:
    m, k, n = GEMM
    random = np.random.default_rng(0)
    path = scratch / "gemm.onnx"
    onnx.save(product_model(m, random.standard_normal((k, n), np.float32)), path)
    feeds = [{"x": random.standard_normal((m, k), np.float32)}]
    return Workload(f"GEMM {m}x{k}x{n}", path, feeds, operations=2 * m * k * n)


def random_feeds(model: models.Model, count: int) -> list[Feed]:
    random = np.random.default_rng(0)
    if model.takes_images:
        shape = (1, 3, models.IMAGE_SIDE, models.IMAGE_SIDE)
        return [{model.inputs[0]: random.standard_normal(shape, np.float32)} for _ in range(count)]
    return [samples.token_feed(model, random.integers(1000, 30000, TOKENS)) for _ in range(count)]


def real_feeds(model: models.Model, count: int, data: Path) -> list[Feed]:
    if model.takes_images:
        photos, _ = samples.split_photos(data, count)
        order = np.random.default_rng(0).permutation(count)
        return [samples.photo_feed(model, photos[i]) for i in order]
    sentences = [row["sentence"] for row in samples.read_table(data / "sst2" / "validation.tsv")]
    return [samples.text_feed(model, " ".join(sentences[i::count]), TOKENS) for i in range(count)]


def model_workload(name: str, args: argparse.Namespace) -> Workload:
    model = models.MODELS[name]
    count = args.limit + (CALIBRATION_SAMPLES if model.convolutional else 0)
    feeds = real_feeds(model, count, args.data) if args.data else random_feeds(model, count)
    return Workload(name, models.fetch(name, args.models), feeds[: args.limit], feeds[args.limit :])


def burst(run: Callable[[], object]) -> Iterator[float]:
    """The seconds that each run takes, after one that wakes the threads and warms the caches."""
    time.sleep(PAUSE_SECONDS)
    run()
    end = time.perf_counter() + BURST_SECONDS
    while (start := time.perf_counter()) < end:
        run()
        yield time.perf_counter() - start


def measure(workload: Workload, plan: str, peak_gops: float, scratch: Path, args: argparse.Namespace) -> Row:
    our_file = their_file = workload.model
    reference = peer.open_session(workload.model, args.threads)
    if plan == "int8":
        our_file = scratch / "int8.onnx"
        bitwright.quantize(workload.model, our_file, calib=workload.calibration or None, threads=args.threads)
        their_file = peer.int8_model(workload.model, workload.calibration, args.models)
    ours = bitwright.Session(our_file, threads=args.threads)
    theirs = reference if their_file == workload.model else peer.open_session(their_file, args.threads)

    expected = [reference.run(None, feed)[0] for feed in workload.feeds]
    sqnrs = [
        samples.sqnr(expected, (s.run(None, feed)[0] for feed in workload.feeds)) for s in (ours, theirs)
    ]

    runs: list[Callable[[], object]] = [
        partial(ours.run, None, workload.feeds[0]),
        peer.bound_run(theirs, workload.feeds[0]),
    ]
    times: list[list[float]] = [[], []]
    for _ in range(args.rounds):
        for run, seconds in zip(runs, times, strict=True):
            seconds.extend(burst(run))

    def result(seconds: list[float], sqnr: float) -> Result:
        share = workload.operations / min(seconds) / 1e9 / peak_gops if workload.operations else None
        return Result(
            1e3 * min(seconds), 1e3 * statistics.median(seconds), min(sqnr, sys.float_info.max), share
        )

    return Row(workload.name, plan, *map(result, times, sqnrs))


def measure_peaks(threads: int) -> dict[str, float]:
    """Gop/s for each plan, where a multiply-add counts as two."""
    program = Path(bitwright.__file__).parents[2] / "bitwright_peaks"
    if not program.exists():
        sys.exit(f"{program} is missing. scripts/bench.sh builds it, with -DBITWRIGHT_BENCH=ON.")
    peaks = json.loads(subprocess.check_output([program, str(threads)]))
    return {"float": peaks["fp32_gops"], "int8": peaks["int8_gops"]}


def cells(row: Row) -> list[str]:
    sides = (row.ours, row.onnxruntime)
    speed = row.onnxruntime.best_ms / row.ours.best_ms, row.onnxruntime.median_ms / row.ours.median_ms
    return [
        row.workload,
        row.plan,
        *(f"{side.best_ms:.2f} ({side.median_ms:.2f})" for side in sides),
        f"{speed[0]:.2f}x ({speed[1]:.2f}x)",
        *("-" if side.sqnr == sys.float_info.max else f"{side.sqnr:.1f}" for side in sides),
        *("" if side.share_of_peak is None else f"{side.share_of_peak:.0%}" for side in sides),
    ]


def print_results(rows: list[Row], peaks: dict[str, float], args: argparse.Namespace) -> None:
    print(f"{cpu_name()}, {args.threads} threads, {bitwright.instruction_set()} kernels")
    print(f"Peaks: fp32 {peaks['float']:.0f} Gop/s, int8 {peaks['int8']:.0f} Gop/s")
    print(f"ORT is ONNX Runtime {peer.VERSION}, with {peer.int8_types()} as its int8")
    print(f"Models' inputs are {'real' if args.data else 'random'}. Times are the best, and (the median).\n")
    header = [
        "Workload",
        "Plan",
        "Our ms",
        "ORT ms",
        "Our speed",
        "Our dB",
        "ORT dB",
        "Our % peak",
        "ORT % peak",
    ]
    print_table([header, *map(cells, rows)], text_columns=2)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=["gemm", *models.MODELS],
        default=["gemm", "minilm", "resnet50"],
        help="workloads (gemm minilm resnet50)",
    )
    parser.add_argument("--plans", nargs="+", choices=["float", "int8"], default=["float", "int8"])
    parser.add_argument("--threads", type=int, default=2, metavar="N", help="for both sides (2)")
    parser.add_argument("--rounds", type=int, default=10, metavar="N", help="bursts for each side (10)")
    parser.add_argument("--limit", type=int, default=16, metavar="N", help="samples for the SQNR (16)")
    parser.add_argument("--data", type=Path, metavar="DIR", help="real photos and sentences; see samples.py")
    parser.add_argument("--json", action="store_true")
    models.add_folder_option(parser)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    peaks = measure_peaks(args.threads)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        for name in args.only:
            workload = gemm_workload(scratch) if name == "gemm" else model_workload(name, args)
            for plan in args.plans:
                note(f"{workload.name}, {plan}")
                rows.append(measure(workload, plan, peaks[plan], scratch, args))
    if not args.json:
        print_results(rows, peaks, args)
        return
    results = {
        "cpu": cpu_name(),
        "threads": args.threads,
        "instruction_set": bitwright.instruction_set(),
        "peak_gops": peaks,
        "onnxruntime": {"version": peer.VERSION, "int8": peer.int8_types()},
        "inputs": "real" if args.data else "random",
        "rows": [asdict(row) for row in rows],
    }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
