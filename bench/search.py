#!/usr/bin/env python3
"""Measures the search: what it finds, whether its budgets hold on fresh data, and what it takes.

Every accuracy here is computed with NumPy, from the written file's outputs on samples that the search never
had. The data folder holds stsb/ and imagenet-sample/ (see samples.py), and wikitext2/valid.txt.
"""

from __future__ import annotations

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import hub_models
import models
import numpy as np
import onnx
import samples
from onnx import helper, numpy_helper
from report import cpu_name, note, print_table
from samples import Array, Feed

import bitwright as bw

CANDIDATES = {
    "f32": "",
    "f16": 'weights = "f16"\n',
    "int8": 'weights = "int8"\n',
    "int4": 'weights = "int4"\n',
}
# Each budget lies between the figures of two fixed plans.
PRETRAINED = {
    "minilm": {"latency": ("cosine", 0.999), "size": ("cosine", 0.99)},
    "resnet50": {"latency": ("sqnr", 35.0), "size": ("sqnr", 25.0)},
    "vit-base": {"latency": ("sqnr", 35.0), "size": ("sqnr", 18.0)},
    "gpt2": {"latency": ("kl", 0.015), "size": ("kl", 0.05)},
}
# As the cpu target offers them.
LINEAR_FORMATS = {
    "int8": 'weights = { format = "uint8", symmetric = true }\nactivations = "uint8"\n',
    "int4": 'weights = { format = "int4", element = "uint4" }\nactivations = "uint8"\n',
}
GPT2_WINDOW = 64


def residual_model(path: Path, gains: Sequence[float], widths: Sequence[int], seed: int = 0) -> Path:
    """x + g tanh(x W) for each gain. A width other than the first adds a second layer, back from it."""
    rng = np.random.default_rng(seed)
    size = widths[0]
    nodes, constants, x = [], {}, "x"
    for i, (gain, width) in enumerate(zip(gains, itertools.cycle(widths))):
        constants[f"up{i}.weight"] = rng.standard_normal((size, width)) / np.sqrt(size)
        constants[f"g{i}"] = np.array(gain)
        nodes += [
            helper.make_node("MatMul", [x, f"up{i}.weight"], [f"h{i}"]),
            helper.make_node("Tanh", [f"h{i}"], [f"t{i}"]),
        ]
        if width != size:
            constants[f"down{i}.weight"] = rng.standard_normal((width, size)) / np.sqrt(width)
            nodes.append(helper.make_node("MatMul", [f"t{i}", f"down{i}.weight"], [f"d{i}"]))
        nodes += [
            helper.make_node("Mul", [nodes[-1].output[0], f"g{i}"], [f"b{i}"]),
            helper.make_node("Add", [x, f"b{i}"], [x := f"x{i}"]),
        ]
    ends = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", size])] for name in ("x", x)
    ]
    weights = [numpy_helper.from_array(array.astype(np.float32), name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "residual", ends[0], ends[1], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), path)
    return path


def ten_branches(folder: Path) -> Path:
    return residual_model(folder / "branches.onnx", [1 if i in (2, 7) else 0.02 for i in range(10)], [256])


def rows(count: int, size: int, seed: int) -> Feed:
    return {"x": np.random.default_rng(seed).standard_normal((count, size)).astype(np.float32)}


def fresh_score(metric: str, source: Path, written: Path, feeds: Sequence[Feed], threads: int) -> float:
    sessions = [bw.Session(path, threads=threads) for path in (source, written)]
    sums = np.zeros(6)
    for feed in feeds:
        x, y = (session.run(None, feed)[0].astype(np.float64) for session in sessions)
        nats = 0.0
        if metric == "kl":
            p, q = (z - z.max(-1, keepdims=True) for z in (x, y))
            p, q = (z - np.log(np.exp(z).sum(-1, keepdims=True)) for z in (p, q))
            nats = float(np.sum(np.exp(p) * (p - q)))
        products = [np.vdot(x, x), np.vdot(x, y), np.vdot(y, y), np.vdot(x - y, x - y)]
        sums += np.array([*products, nats, x.size / x.shape[-1]])
    xx, xy, yy, ee, nats, count = sums
    if metric == "sqnr":
        return float(10 * np.log10(xx / ee)) if ee > 0 else np.inf
    return float(nats / count if metric == "kl" else xy / np.sqrt(xx * yy))


def holds(metric: str, value: float, budget: float) -> bool:
    return value <= budget if metric == "kl" else value >= budget


def branches(args: argparse.Namespace, folder: Path) -> None:
    source, out = ten_branches(folder), folder / "out.onnx"
    report = bw.quantize(
        source, out, calib=rows(256, 256, 1), budget={"sqnr": 35}, minimize="size", threads=args.threads
    )
    fresh = fresh_score("sqnr", source, out, [rows(4096, 256, 2)], args.threads)
    print(
        f"Ten branches at 35 dB: {report.output_bytes / report.source_bytes:.3f} of the size, {fresh:.2f} dB"
    )


def every_plan(source: Path, folder: Path, fresh: Feed) -> Iterator[tuple[int, float]]:
    """The size and the SQNR of each."""
    names = [layer.name for layer in bw.inspect(source, plan="float").layers]
    expected = bw.Session(source, threads=1).run(None, fresh)
    plan, out = folder / "plan.toml", folder / "each.onnx"
    for choice in itertools.product(CANDIDATES, repeat=len(names)):
        groups = {
            label: [n for n, c in zip(names, choice, strict=True) if c == label] for label in CANDIDATES
        }
        plan.write_text(
            "".join(
                f'[[rule]]\npattern = "linear"\nname = {json.dumps(group)}\n{CANDIDATES[label]}'
                for label, group in groups.items()
                if group and label != "f32"
            )
        )
        size = bw.quantize(source, out, plan=plan, threads=1).output_bytes
        yield size, samples.sqnr(expected, bw.Session(out, threads=1).run(None, fresh))


def brute_force(args: argparse.Namespace, folder: Path) -> None:
    target = folder / "target.toml"
    target.write_text(
        "".join(f'[[candidate]]\nlabel = "{k}"\npattern = "linear"\n{v}' for k, v in CANDIDATES.items())
    )
    shapes = [([1, 0.3, 0.1, 0.03], [128]), ([0.5, 1, 0.05], [128, 384, 128]), ([0.2, 0.2, 1, 0.6], [192])]
    table = [["Model", "Budgets", "Met", "Worst cost", "Mean cost"]]
    for seed, (gains, widths) in enumerate(shapes):
        source, out = residual_model(folder / "small.onnx", gains, widths, seed), folder / "out.onnx"
        fresh = rows(512, widths[0], 100)
        plans = list(every_plan(source, folder, fresh))
        ratios, met = [], 0
        for budget in range(24, 64, 5):
            calib = rows(512, widths[0], budget)
            size = bw.quantize(
                source, out, calib=calib, budget={"sqnr": budget}, target=target, threads=1
            ).output_bytes
            ratios.append(size / min(cost for cost, sqnr in plans if sqnr >= budget))
            met += fresh_score("sqnr", source, out, [fresh], 1) >= budget
        note(" ".join(f"{ratio:.3f}" for ratio in ratios))
        figures = [str(len(ratios)), str(met), f"{max(ratios):.3f}", f"{statistics.mean(ratios):.3f}"]
        table.append([f"{len(plans)} plans", *figures])
    print("The search's size over that of the best of all plans:\n")
    print_table(table, 1)


def task_feeds(name: str, data: Path) -> tuple[list[Feed], list[Feed]]:
    """For the search, and fresh ones."""
    if name == "minilm":
        return samples.sentence_feeds(data, 128), samples.sentence_feeds(data, 251, "sentence2")
    if name != "gpt2":
        photos = [samples.photo_feed(models.MODELS[name], path) for path, _ in samples.list_photos(data)[::5]]
        return [photo for i, photo in enumerate(photos) if i % 3][:64], photos[::3]
    from tokenizers import Tokenizer

    text = (data / "wikitext2" / "valid.txt").read_text(encoding="utf-8")
    ids = np.array(Tokenizer.from_pretrained(hub_models.GPT2).encode(text).ids, np.int64)
    common: Feed = {
        "attention_mask": np.ones((1, GPT2_WINDOW), np.int64),
        "position_ids": np.arange(GPT2_WINDOW)[None],
    } | {f"past_key_values.{part}": np.zeros((1, 12, 0, 64), np.float32) for part in hub_models.GPT2_CACHE}
    starts = np.linspace(0, len(ids) - GPT2_WINDOW, 96).astype(int)
    windows = [common | {"input_ids": ids[None, start : start + GPT2_WINDOW]} for start in starts]
    return [window for i, window in enumerate(windows) if i % 3], windows[::3]


def median_seconds(paths: Sequence[Path], feed: Feed, threads: int) -> list[float]:
    """The files take turns, for about a second each."""
    sessions = [bw.Session(path, threads=threads) for path in paths]
    times: list[list[float]] = [[] for _ in paths]
    for _ in range(5):
        for session, own in zip(sessions, times, strict=True):
            session.run(None, feed)
            end = time.perf_counter() + 0.2
            while (start := time.perf_counter()) < end:
                session.run(None, feed)
                own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in times]


def timed_feed(feeds: Sequence[Feed], found: bw.SearchReport) -> Feed:
    return next(f for f in feeds if all(list(f[name].shape) == s for name, s in found.timed_shapes.items()))


def pretrained_row(name: str, args: argparse.Namespace, folder: Path) -> list[str]:
    metric, budget = PRETRAINED[name][args.minimize]
    source = hub_models.fetch(name, args.models) if name == "gpt2" else models.fetch(name, args.models)
    calib, fresh = task_feeds(name, args.data)
    out, rival = folder / "out.onnx", folder / "fixed.onnx"
    start = time.perf_counter()
    report = bw.quantize(
        source, out, calib=calib, budget={metric: budget}, minimize=args.minimize, threads=args.threads
    )
    seconds, found = time.perf_counter() - start, report.search
    assert found is not None
    note("\n".join([*map(str, found.curve), str(report), found.plan]))
    # Without the margin that the search asks of itself, which is the more generous to the fixed plans.
    fixed = next(point.name for point in found.curve if point.name and holds(metric, point.values[0], budget))
    bw.quantize(source, rival, plan=fixed, calib=calib[:2], threads=args.threads)
    if args.minimize == "size":
        unit, costs = 1e-6, [float(path.stat().st_size) for path in (out, rival)]
    else:
        unit, costs = 1e3, median_seconds([out, rival], timed_feed(calib, found), args.threads)
    score = fresh_score(metric, source, out, fresh, args.threads)
    predicted, ours, theirs = (f"{cost * unit:.3g}" for cost in (found.cost, *costs))
    saved = f"{1 - costs[0] / costs[1]:.0%}"
    return [
        name,
        f"{metric}={budget}",
        f"{score:.5g}",
        predicted,
        ours,
        fixed,
        theirs,
        saved,
        f"{seconds:.1f}",
    ]


def pretrained(args: argparse.Namespace, folder: Path) -> None:
    unit = "MB" if args.minimize == "size" else "ms"
    heading = [
        "Model",
        "Budget",
        "Fresh",
        f"Predicted, {unit}",
        "Measured",
        "Fixed plan",
        "Its cost",
        "Saved",
    ]
    print_table([[*heading, "Search, s"], *(pretrained_row(name, args, folder) for name in args.only)], 2)


def sensitivity(args: argparse.Namespace, folder: Path) -> None:
    """The search's estimates on MiniLM, against whole runs with one layer quantized, on fresh data."""
    source, plan = models.fetch("minilm", args.models), folder / "plan.toml"
    calib, fresh = task_feeds("minilm", args.data)
    found = bw.quantize(
        source, folder / "out.onnx", calib=calib, budget={"cosine": 0.999}, threads=args.threads
    )
    assert found.search is not None

    def outputs(applied: Path | None = None) -> list[Array]:
        session = bw.Session(source, threads=args.threads, plan=applied)
        return [session.run(None, feed)[0] for feed in fresh[::8]]

    expected = outputs()
    pairs: dict[bool, list[tuple[float, float]]] = {True: [], False: []}
    for layer in found.search.layers:
        for effect in layer.formats:
            if layer.pattern == "linear" and effect.format in LINEAR_FORMATS:
                rule = f'pattern = "linear"\nname = "{layer.name}"\n{LINEAR_FORMATS[effect.format]}'
                plan.write_text(f"[[rule]]\n{rule}")
                pairs[effect.measured].append((effect.sqnr, samples.sqnr(expected, outputs(plan))))
    table = [["Estimate", "Pairs", "Median error, dB", "90th percentile", "Largest", "Rank correlation"]]
    for is_measured, each in pairs.items():
        estimates, truths = np.array(each).T
        errors = np.percentile(np.abs(estimates - truths), [50, 90, 100])
        ranks = np.corrcoef(estimates.argsort().argsort(), truths.argsort().argsort())[0, 1]
        kind = "run to the outputs" if is_measured else "scaled from another format"
        table.append([kind, str(len(each)), *(f"{error:.2f}" for error in errors), f"{ranks:.3f}"])
    print_table(table, 1)


def nncf(args: argparse.Namespace, _folder: Path) -> None:
    """MiniLM's job of `pretrained`, given to NNCF."""
    peer = [sys.executable, str(Path(__file__).with_name("search_nncf.py"))]
    peer += [f"--data={args.data}", f"--models={args.models}", f"--threads={args.threads}"]
    done = subprocess.run(peer, stdout=subprocess.PIPE, text=True, check=True)
    print("NNCF:", done.stdout.splitlines()[-1])


def twenty(args: argparse.Namespace, folder: Path) -> None:
    """Rows differ in scale, so that a few samples say much less about the rest than they seem to."""

    def uneven(count: int, seed: int) -> Feed:
        scales = np.exp(np.random.default_rng(seed + 1000).normal(0, 0.7, (count, 1)))
        return {"x": (rows(count, 128, seed)["x"] * scales).astype(np.float32)}

    gains = np.geomspace(1, 0.05, 12).tolist()
    source, out = residual_model(folder / "twenty.onnx", gains, [128]), folder / "out.onnx"
    fresh = [uneven(8192, 99)]
    for metric, budget in [("sqnr", 28.0), ("kl", 0.002)]:
        scores = []
        for seed in range(20):
            bw.quantize(
                source, out, calib=uneven(128, seed), budget={metric: budget}, minimize="size", threads=1
            )
            scores.append(fresh_score(metric, source, out, fresh, 1))
        count = sum(holds(metric, score, budget) for score in scores)
        print(
            f"{metric}={budget}: held in {count} of 20 searches; from {min(scores):.4g} to {max(scores):.4g}"
        )


def memory(args: argparse.Namespace, folder: Path) -> None:
    source = residual_model(folder / "wide.onnx", [1, 0.1, 0.02, 0.02], [256])
    model = onnx.load(source)
    for value in (model.graph.input[0], model.graph.output[0]):
        value.CopyFrom(helper.make_tensor_value_info(value.name, onnx.TensorProto.FLOAT, ["batch", 128, 256]))
    onnx.save(model, source)
    executable = Path(bw.__file__).parents[2] / "bitwright"
    for count in (100, 1000):
        np.save(folder / "x.npy", rows(count * 128, 256, 0)["x"].reshape(count, 128, 256))
        command = ["/usr/bin/time", "-f", "%M", executable, "quantize", source, "-o", folder / "out.onnx"]
        command += [
            "--calib",
            folder / "x.npy",
            "--budget",
            "sqnr=35",
            "--minimize",
            "size",
            "--threads",
            "1",
        ]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
        peak = int(done.stderr.split()[-1]) / 1024
        print(f"{count} samples ({count / 8:.0f} MiB): at most {peak:.0f} MiB resident")


PARTS: dict[str, Callable[[argparse.Namespace, Path], None]] = {
    "branches": branches,
    "brute-force": brute_force,
    "twenty": twenty,
    "memory": memory,
    "sensitivity": sensitivity,
    "pretrained": pretrained,
    "nncf": nncf,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--data", type=Path, metavar="DIR", help="needed for the last three parts")
    parser.add_argument(
        "--only", nargs="+", choices=PRETRAINED, default=list(PRETRAINED), help="for pretrained"
    )
    parser.add_argument("--minimize", choices=["latency", "size"], default="latency", help="for pretrained")
    parser.add_argument("--threads", type=int, default=2)
    models.add_folder_option(parser)
    args = parser.parse_args()
    if args.data is None and {"sensitivity", "pretrained", "nncf"} & set(args.parts):
        parser.error("sensitivity, pretrained and nncf need --data")
    warnings.simplefilter("ignore")
    print(f"{cpu_name()}, {bw.instruction_set()}, {args.threads} threads\n")
    for part in args.parts:
        with tempfile.TemporaryDirectory() as folder:
            PARTS[part](args, Path(folder))


if __name__ == "__main__":
    main()
