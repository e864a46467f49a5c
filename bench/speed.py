#!/usr/bin/env python3
"""Times bitwright's built-in plans beside ONNX Runtime (ORT) and OpenVINO, with each one's accuracy.

Unless a row says otherwise, the batch is 1, with 128 tokens or 224x224 pixels. The contenders take turns in
short bursts, so that all meet the same noise. The peers' inputs and outputs are bound beforehand; our time is
that of a plain Session.run. peer.py and peer_openvino.py give the peers' settings. SQNR is against ORT's
float result, on samples that calibration did not see.

The peers' quantized files are made once and kept. Ours are made on every run, unless --reuse is given.
"""

from __future__ import annotations

import argparse
import json
import math
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import avx2_only
import models
import peer
import samples
import workloads
from report import cpu_field, cpu_name, note
from results import Comparison, Results, Side
from samples import Array, Feed
from workloads import Work, Workload, staged

import bitwright

BUILD = Path(bitwright.__file__).parents[2]
BURST_SECONDS = 0.15
PAUSE_SECONDS = 0.1  # worker threads spin for a while after a run, and would slow the next contender

# "ort" is ORT's fastest form of the row's plan whose sums are exact on this CPU. "ort-u8s8" is its fastest
# int8, whose sums can saturate on x86 without VNNI. "one-thread" is bitwright itself.
PEERS = ("ort", "ort-u8s8", "openvino", "one-thread")
Targets = dict[str, float | None]  # the speed that we aim for beside each peer


@dataclass(frozen=True)
class Row:
    title: str
    work: Work
    targets: Targets
    avx2_targets: Targets = field(default_factory=dict)
    plan: str = "int8"
    least_sqnr: float | None = None  # by default, 1 dB below the peer's


def model_row(title: str, name: str, beside_ort: float) -> Row:
    targets: Targets = {"ort": beside_ort, "ort-u8s8": None, "openvino": 1.05}
    return Row(title, Work(name), targets, {"ort-u8s8": 1.0, "openvino": None})


def tie_row(title: str, work: Work) -> Row:
    return Row(title, work, {"ort": 1.0, "ort-u8s8": None, "openvino": 1.0})


def linear_row(plan: str, target: float | None, avx2_target: float | None, least_sqnr: float | None) -> Row:
    title = f"{plan} linear, {'x'.join(map(str, workloads.LINEAR))}"
    return Row(title, Work("linear"), {"ort": target}, {"ort": avx2_target}, plan, least_sqnr)


TABLE = {
    "minilm": model_row("MiniLM-L6", "minilm", 1.5),
    "bert-base": model_row("BERT-base", "bert-base", 1.3),
    "vit-base": model_row("ViT-B/16", "vit-base", 1.3),
    "resnet50": model_row("ResNet-50", "resnet50", 1.15),
    "mobilenetv2": tie_row("MobileNetV2, random weights", Work("mobilenetv2")),
    "minilm-16": tie_row("MiniLM-L6, 16 tokens", Work("minilm", tokens=16)),
    "minilm-batch32": tie_row("MiniLM-L6, batch 32", Work("minilm", batch=32)),
    "int4-linear": linear_row("int4", 2.75, 2.25, least_sqnr=19),
    "int16-linear": linear_row("int16", 5, 3.5, least_sqnr=38),
    "threads": Row("BERT-base", Work("bert-base"), {"one-thread": 1.85}),
}
ROWS = TABLE | {
    "int8-linear": linear_row("int8", None, None, None),
    "float-linear": linear_row("float", None, None, None),
    "minilm-float": Row("MiniLM-L6 in float", Work("minilm"), {"ort": None}, {"ort": None}, "float"),
    "resnet50-float": Row("ResNet-50 in float", Work("resnet50"), {"ort": None}, {"ort": None}, "float"),
}


@dataclass
class Contender:
    name: str
    first_output: Callable[[Feed], Array]
    timed_run: Callable[[], object]
    threads: int


def peers_saturate() -> bool:
    """Whether their products of uint8 and int8 go through sums of 16 bits."""
    return platform.machine() == "x86_64" and (avx2_only.answers() > 0 or "vnni" not in cpu_field("flags"))


class Files:
    """A row's quantized models, each made when it is first asked for."""

    def __init__(self, row: Row, workload: Workload, args: argparse.Namespace) -> None:
        self._row, self._workload, self._args = row, workload, args
        self._stem = f"{row.work.model}-{'real' if args.data else 'random'}"

    def ours(self, made: set[Path]) -> Path:
        """`made` holds the files that this run has made already."""
        workload, plan = self._workload, self._row.plan
        if plan == "float":
            return workload.model
        path = BUILD / "speed" / f"{self._stem}.{plan}.onnx"
        if path not in made and not (self._args.reuse and path.exists()):
            note(f"Making {path.name}")
            path.parent.mkdir(exist_ok=True)
            calibration = workload.calibration if workload.convolutional else None
            bitwright.quantize(workload.model, path, plan=plan, calib=calibration, threads=self._args.threads)
            made.add(path)
        return path

    def ort_form(self, name: str) -> str:
        if self._row.plan != "int8":
            return self._row.plan
        return "u8u8" if name == "ort" and peers_saturate() else "u8s8"

    def ort(self, form: str) -> Path:
        workload = self._workload
        if form == "float":
            return workload.model
        path: Path = self._args.models / "speed" / f"{self._stem}.ort-{peer.VERSION}-{form}.onnx"
        if not path.exists():
            note(f"Making {path.name}")
            with staged(path) as target:
                peer.write_quantized(
                    workload.model, target, form, workload.calibration, workload.convolutional
                )
        return path

    def openvino(self) -> Path:
        import peer_openvino

        workload = self._workload
        name = f"{self._stem}.openvino-{peer_openvino.VERSION}"
        folder: Path = self._args.models / "speed" / name
        if not folder.exists():
            note(f"Making {name}")
            with staged(folder) as target:
                target.mkdir()
                peer_openvino.write_quantized(
                    workload.model,
                    target / "model.xml",
                    workload.calibration,
                    transformer=not workload.convolutional,
                )
        return folder / "model.xml"


def open_ours(name: str, file: Path, feed: Feed, threads: int) -> Contender:
    session = bitwright.Session(file, threads=threads)
    return Contender(name, lambda x: session.run(None, x)[0], partial(session.run, None, feed), threads)


def open_ort(form: str, file: Path, feed: Feed, threads: int) -> Contender:
    session = peer.open_session(file, threads)
    name = f"ORT {form}" + (", can saturate" if form == "u8s8" and peers_saturate() else "")
    if avx2_only.is_loaded() and avx2_only.answers() == 0:
        name += ", not held to AVX2"
    return Contender(name, lambda x: session.run(None, x)[0], peer.bound_run(session, feed), threads)


def open_openvino(file: Path, feed: Feed, threads: int) -> Contender:
    import peer_openvino

    session = peer_openvino.Session(file, feed, threads)
    return Contender("OpenVINO", session.first_output, session.run_again, threads)


def choose_targets(row: Row, args: argparse.Namespace) -> Targets:
    """A CPU that stops at AVX2 has both kinds of target."""
    if avx2_only.is_loaded():
        targets = row.avx2_targets
    elif bitwright.instruction_set() == "avx2":
        targets = row.targets | {name: aim for name, aim in row.avx2_targets.items() if aim is not None}
    else:
        targets = row.targets
    unwanted = set(PEERS) - set(args.peers)
    if not peers_saturate() and "ort" in targets and "ort" in args.peers:
        unwanted.add("ort-u8s8")  # the same file
    return {name: target for name, target in targets.items() if name not in unwanted}


def prepare(
    row: Row, workload: Workload, made: set[Path], args: argparse.Namespace
) -> list[Callable[[], Contender]]:
    """Makes the files. Returns what opens each contender: ours, and then the peers."""
    files, feed = Files(row, workload, args), workload.feeds[0]
    openers = [partial(open_ours, "bitwright", files.ours(made), feed, args.threads)]
    for name in choose_targets(row, args):
        if name == "one-thread":
            openers.append(partial(open_ours, "Our one thread", files.ours(made), feed, 1))
        elif name == "openvino":
            openers.append(partial(open_openvino, files.openvino(), feed, args.threads))
        else:
            form = files.ort_form(name)
            openers.append(partial(open_ort, form, files.ort(form), feed, args.threads))
    return list(openers)


def burst(run: Callable[[], object]) -> Iterator[float]:
    """The seconds that each run takes, after one that wakes the threads and warms the caches."""
    time.sleep(PAUSE_SECONDS)
    start = time.perf_counter()
    run()
    if (first := time.perf_counter() - start) > BURST_SECONDS:  # too long to gain from that
        yield first
        return
    end = time.perf_counter() + BURST_SECONDS
    while (start := time.perf_counter()) < end:
        run()
        yield time.perf_counter() - start


def accuracy(contender: Contender, workload: Workload) -> float | None:
    """The timed sample goes last, as OpenVINO keeps it."""
    sqnr = samples.sqnr(reversed(workload.expected), map(contender.first_output, reversed(workload.feeds)))
    return None if sqnr == math.inf else sqnr


@dataclass(frozen=True)
class Timing:
    name: str
    threads: int
    seconds: list[float]
    sqnr: float | None


def race(workload: Workload, contenders: list[Contender], rounds: int) -> list[Timing]:
    timings = [Timing(each.name, each.threads, [], accuracy(each, workload)) for each in contenders]
    answers = avx2_only.answers()
    for _ in range(rounds):
        for contender, timing in zip(contenders, timings, strict=True):
            timing.seconds.extend(burst(contender.timed_run))
    if avx2_only.answers() != answers:
        note(f"Warning: {avx2_only.answers() - answers} CPUID instructions were emulated during the timing")
    return timings


def compare(
    row: Row, operations: int, timings: list[Timing], peak_gops: float, args: argparse.Namespace
) -> Iterator[Comparison]:
    def side(timing: Timing) -> Side:
        best, peak = min(timing.seconds), 1e9 * peak_gops * timing.threads / args.threads
        median = statistics.median(timing.seconds)
        return Side(timing.name, 1e3 * best, 1e3 * median, timing.sqnr, operations / best / peak)

    ours, *others = map(side, timings)
    for other, target in zip(others, choose_targets(row, args).values(), strict=True):
        least_sqnr = row.least_sqnr or (None if other.sqnr is None else other.sqnr - 1)
        yield Comparison(row.title, bitwright.instruction_set(), ours, other, target, least_sqnr)


def measure_peaks(threads: int) -> dict[str, float]:
    """Gop/s for each plan."""
    program = BUILD / "bitwright_peaks"
    if not program.exists():
        sys.exit(f"{program} is missing. scripts/bench.sh builds it, with -DBITWRIGHT_BENCH=ON.")
    peaks = json.loads(subprocess.check_output([program, str(threads), "0.8"]))
    kinds = {"float": "fp32", "int16": "int16", "int8": "int8", "int4": "int8"}
    return {plan: peaks[f"{kind}_gops"] for plan, kind in kinds.items()}


def describe_method(peaks: dict[str, float], args: argparse.Namespace) -> list[str]:
    rates = ", ".join(f"{plan} {peaks[plan]:.0f}" for plan in ("float", "int16", "int8"))
    versions = [f"ONNX Runtime {peer.VERSION}"]
    if "peer_openvino" in sys.modules:
        versions.append(f"OpenVINO {sys.modules['peer_openvino'].VERSION}")
    return [
        f"Threads: {args.threads}. Inputs: {'real' if args.data else 'random'}. Times are the best; "
        "a speed in brackets is from the medians.",
        ", ".join(versions),
        f"Peaks with {bitwright.instruction_set()}, in Gop/s: {rates}",
    ]


def measure_here(args: argparse.Namespace) -> Results:
    """The peaks are the best of one measurement for each row, since a shared machine has slow spells."""
    made: set[Path] = set()
    peaks: dict[str, float] = {}
    races: list[tuple[Row, int, list[Timing]]] = []
    for row in (ROWS[name] for name in args.only if choose_targets(ROWS[name], args)):
        workload = workloads.load(row.work, args.models, args.data)
        openers = prepare(row, workload, made, args)
        if args.prepare:
            continue
        note(f"Timing {row.title} with {bitwright.instruction_set()}")
        peaks = {plan: max(rate, peaks.get(plan, 0)) for plan, rate in measure_peaks(args.threads).items()}
        timings = race(workload, [open_it() for open_it in openers], args.rounds)
        races.append((row, workload.operations, timings))
    comparisons = [
        comparison
        for row, operations, timings in races
        for comparison in compare(row, operations, timings, peaks[row.plan], args)
    ]
    return Results(cpu_name(), describe_method(peaks, args) if races else [], comparisons)


def measure(args: argparse.Namespace) -> Results:
    """A runtime chooses its instruction set as it loads, so AVX2 needs a process of its own."""
    if avx2_only.is_loaded() or not avx2_only.is_needed():
        return measure_here(args)
    with tempfile.TemporaryDirectory() as folder:
        parts = [Path(folder) / f"{isa}.json" for isa in ("best", "avx2") if isa in args.isa]
        if "best" in args.isa:
            measure_here(args).save(parts[0])
        if "avx2" in args.isa:
            command = [sys.executable, *sys.argv, "--save", str(parts[-1])] + ["--reuse"] * (len(parts) - 1)
            subprocess.run(command, env=avx2_only.environment(BUILD), stdout=subprocess.DEVNULL, check=True)
        return Results.load(parts)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", nargs="+", choices=ROWS, default=list(TABLE), help="rows (those that have a target)")
    add("--peers", nargs="+", choices=PEERS, default=PEERS, help="(all)")
    add("--isa", nargs="+", choices=["best", "avx2"], default=["best", "avx2"], help="for all sides (both)")
    add("--threads", type=int, default=2, metavar="N", help="for all sides (2)")
    add("--rounds", type=int, default=10, metavar="N", help="bursts for each side (10)")
    add("--data", type=Path, metavar="DIR", help="real photos and sentences; see samples.py")
    add("--prepare", action="store_true", help="only make the files")
    add("--reuse", action="store_true", help="keep our files of an earlier run")
    add("--save", type=Path, metavar="FILE", help="write the results as JSON, for plot.py")
    models.add_folder_option(parser)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    results = measure(args)
    if args.save:
        results.save(args.save)
    if not args.prepare:
        results.print()


if __name__ == "__main__":
    main()
