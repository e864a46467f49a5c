#!/usr/bin/env python3
"""Quantizes a model of many gigabytes, with calibration, under a memory limit (docs/memory.md).

The model is a stack of a 7B transformer's feed-forward blocks, with random weights. It needs its size on the
disk, and a third more. The exit status is 1 if the peak passes the limit.
"""

from __future__ import annotations

import argparse
import json
import math
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from memory import EXECUTABLE, MIB, mebibytes, run_measured
from onnx import helper
from report import cpu_name, print_table

WIDTH, HIDDEN = 4096, 11008
SAMPLES, TOKENS = 8, 16


def write_model(path: Path, blocks: int) -> None:
    """Each weight is another stretch of one pool of random numbers, so no two are alike."""
    size = WIDTH * HIDDEN
    pool = np.random.default_rng(0).standard_normal(size + 2 * blocks, np.float32) / np.float32(HIDDEN**0.5)
    weights = [onnx.numpy_helper.from_array(np.ones(WIDTH, np.float32), "gain")]
    nodes = []
    with path.with_suffix(".data").open("wb") as data:
        for i in range(2 * blocks):
            dims = (HIDDEN, WIDTH) if i % 2 else (WIDTH, HIDDEN)
            weight = onnx.TensorProto(name=f"w{i}", data_type=onnx.TensorProto.FLOAT, dims=dims)
            weight.data_location = onnx.TensorProto.EXTERNAL
            place = {"location": path.with_suffix(".data").name, "offset": data.tell(), "length": 4 * size}
            for key, value in place.items():
                weight.external_data.add(key=key, value=str(value))
            data.write(pool[i : i + size].data)
            weights.append(weight)
    for i in range(blocks):
        nodes += [
            helper.make_node("LayerNormalization", [f"x{i}", "gain"], [f"n{i}"]),
            helper.make_node("MatMul", [f"n{i}", f"w{2 * i}"], [f"h{i}"]),
            helper.make_node("Gelu", [f"h{i}"], [f"g{i}"]),
            helper.make_node("MatMul", [f"g{i}", f"w{2 * i + 1}"], [f"d{i}"]),
            helper.make_node("Add", [f"x{i}", f"d{i}"], [f"x{i + 1}"]),
        ]
    shape = [1, TOKENS, WIDTH]
    ends = [helper.make_tensor_value_info(f"x{i}", onnx.TensorProto.FLOAT, shape) for i in (0, blocks)]
    graph = helper.make_graph(nodes, "blocks", ends[:1], ends[1:], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=8, help="the least size of the model (8)")
    parser.add_argument("--limit", type=int, default=900, metavar="MIB", help="(900)")
    parser.add_argument("--plans", nargs="+", default=["int8-static"], metavar="PLAN")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    rows = [["Plan", "Model", "Written", "Limit", "Peak", "Time", "SQNR"]]
    peaks = []
    with tempfile.TemporaryDirectory() as scratch:
        model, calib, output = (Path(scratch) / name for name in ("model.onnx", "calib.npz", "small.onnx"))
        write_model(model, math.ceil(args.gigabytes * 1e9 / (8 * WIDTH * HIDDEN)))
        np.savez(calib, x0=np.random.default_rng(1).standard_normal((SAMPLES, TOKENS, WIDTH), np.float32))
        for plan in args.plans:
            options = [
                "--plan",
                plan,
                "--memory-limit",
                f"{args.limit}M",
                "--threads",
                args.threads,
                "--json",
            ]
            printed, peak, seconds = run_measured(
                EXECUTABLE, "quantize", model, "-o", output, "--calib", calib, *options
            )
            report = json.loads(printed)
            sizes = [f"{report[key] / 1e9:.2f} GB" for key in ("source_bytes", "output_bytes")]
            figures = [mebibytes(peak), f"{seconds:.0f} s", f"{report['outputs'][0]['sqnr']:.1f} dB"]
            rows.append([Path(plan).name, *sizes, f"{args.limit} MiB", *figures])
            peaks.append(peak)
    print(f"{cpu_name()}, {args.threads} threads; {SAMPLES} samples of {TOKENS} tokens.\n")
    print_table(rows, text_columns=1)
    if max(peaks) > args.limit * MIB:
        sys.exit("the peak passed the limit")


if __name__ == "__main__":
    main()
