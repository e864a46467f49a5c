#!/usr/bin/env python3
"""Checks the search's cost models against the real thing, on uniform and on randomly mixed plans.

  latency       predicted times against those of the written files in bitwright
  size          predicted bytes against the written files'
  onnxruntime   predicted shares of the float model's time against ONNX Runtime's

Each plan is written with `bitwright quantize`. Text models get 128 tokens, and the others one image.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import statistics
import subprocess
import time
from pathlib import Path
from typing import Any

import models
import numpy as np
from report import cpu_name, print_table

BUILD = Path(__file__).resolve().parents[1] / "build"
TOKENS = 128
ROUNDS = 3
RUNS = 5
CHECKS = {"latency": ("cpu", "latency"), "size": ("cpu", "size"), "onnxruntime": ("onnxruntime", "latency")}


def run_json(program: str, *words: object) -> Any:
    command = [str(BUILD / program), *map(str, words)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def write_sample(model: Path, path: Path) -> None:
    """A free first axis gets 1, that of a cache 0, and any other that of the tokens."""
    random = np.random.default_rng(0)
    arrays: dict[str, Any] = {}
    for declared in run_json("bitwright", "inspect", model, "--json")["inputs"]:
        name = declared["name"]
        free = 0 if name.startswith("past") else TOKENS
        shape = [
            size if isinstance(size, int) else free if i else 1 for i, size in enumerate(declared["shape"])
        ]
        if declared["dtype"].startswith("float"):
            arrays[name] = random.standard_normal(shape, np.float32)
        elif name == "input_ids":
            arrays[name] = random.integers(1000, 20000, shape)
        elif name == "position_ids":
            arrays[name] = np.arange(TOKENS).reshape(shape)
        else:
            arrays[name] = np.full(shape, int("mask" in name))
    np.savez(path, **arrays)


def write_plan(model: Path, plan: str, sample: Path, threads: int) -> Path:
    """The quantized model, which is kept beside the sample for the next time."""
    path = sample.with_name(f"{model.stem}-{hashlib.sha256(plan.encode()).hexdigest()[:8]}.onnx")
    if not path.exists():
        path.with_suffix(".toml").write_text(plan)
        options = ["--plan", path.with_suffix(".toml"), "--calib", sample, "--threads", threads, "--json"]
        run_json("bitwright", "quantize", model, "-o", path, *options)
    return path


def onnxruntime_percents(files: list[Path], sample: Path, threads: int) -> list[float]:
    """Of the first file's time. The files take turns."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    feed = dict(np.load(sample))
    times: list[list[float]] = [[] for _ in files]
    for _ in range(ROUNDS):
        for file, seconds in zip(files, times, strict=True):
            session = onnxruntime.InferenceSession(file, options)
            for run in range(2 * RUNS):
                start = time.perf_counter()
                session.run(None, feed)
                seconds += [time.perf_counter() - start] if run >= RUNS else []
            del session  # its idle threads would spin beside the next
    return [100 * statistics.median(seconds) / statistics.median(times[0]) for seconds in times]


def plan_bytes(file: Path) -> int:
    """Of the plan's text in a file's metadata, which a search adds to a choice's cost itself."""
    import onnx

    notes = onnx.load(file, load_external_data=False).metadata_props
    return next(len(note.value) for note in notes if note.key == "bitwright.plan")


def check_model(model: Path, args: argparse.Namespace) -> list[list[str]]:
    sample = args.files / f"{model.stem}.npz"
    if not sample.exists():
        write_sample(model, sample)
    job = (model, *CHECKS[args.check])
    plans = run_json("bitwright_costs", "plans", *job)
    names = [name for name in plans if not args.plans or name in args.plans]
    if args.check == "onnxruntime" and "float" not in names:
        names.insert(0, "float")
    files = [write_plan(model, plans[name], sample, args.threads) for name in names]
    if args.prepare:
        return []
    timed = files if args.check == "latency" else []
    result = run_json("bitwright_costs", "price", *job, sample, args.threads, *timed)
    predicted = [result["predicted"][name] for name in names]
    if args.check == "latency":
        predicted, measured = [1e3 * each for each in predicted], [1e3 * each for each in result["measured"]]
    elif args.check == "size":
        measured = [file.stat().st_size - plan_bytes(file) for file in files]
    else:
        measured = onnxruntime_percents(files, sample, args.threads)
    digits, places = (0, 3) if args.check == "size" else (1, 1)
    return [
        [
            model.stem,
            name,
            f"{ours:.{digits}f}",
            f"{real:.{digits}f}",
            f"{100 * (ours / real - 1):+.{places}f}%",
            f"{result['pricing_seconds']:.1f}",
        ]
        for name, ours, real in zip(names, predicted, measured, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("check", choices=CHECKS)
    parser.add_argument(
        "--only",
        nargs="+",
        default=["minilm", "resnet50", "vit-base"],
        metavar="MODEL",
        help="names from bench/models.py, or ONNX files",
    )
    parser.add_argument("--plans", nargs="+", metavar="NAME", help="only these, such as mixed-int8")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument(
        "--files", type=Path, default=BUILD / "targets", metavar="DIR", help="for written files"
    )
    parser.add_argument("--prepare", action="store_true", help="only write the files")
    models.add_folder_option(parser)
    args = parser.parse_args()

    args.files.mkdir(parents=True, exist_ok=True)
    unit = {"latency": "ms", "size": "bytes", "onnxruntime": "% of float"}[args.check]
    rows = [["Model", "Plan", f"Predicted, {unit}", "Measured", "Error", "Pricing, s"]]
    for name in args.only:
        rows += check_model(Path(name) if name.endswith(".onnx") else models.fetch(name, args.models), args)
    if not args.prepare:
        print(f"{cpu_name()}, threads: {args.threads}\n")
        print_table(rows, text_columns=2)


if __name__ == "__main__":
    main()
