#!/usr/bin/env python3
"""Times a quantized linear layer beside our own float32 product, for each training recipe's formats.

The quantized layer's time includes quantizing its activation, and decoding and packing its quantized weight.
The float32 product is a Session of one MatMul, whose weight was packed when it loaded. They take turns, and
each ratio is the median over the rounds. The rows for plans are that Session under the plan.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
import numpy.typing as npt
from product import product_model
from report import cpu_name, print_table

import bitwright

Matrix = npt.NDArray[np.float32]

# The activation's format, the weight's, and fprop's split accumulator.
RECIPES = {
    "fp8-current": ("fp8_e4m3", "fp8_e4m3", False),
    "fp8-delayed": ("fp8_e4m3", "fp8_e4m3", False),
    "fp8-blockwise": ("fp8_e4m3 block=128 scale=pow2", "fp8_e4m3 block=[128,128] scale=pow2", True),
    "mxfp8": ("mxfp8_e4m3 scale_rule=ceil", "mxfp8_e4m3 scale_rule=ceil", False),
    "nvfp4": ("nvfp4", "nvfp4 block=[16,16]", True),
}
PLANS = ["bf16", "fp8", "mxfp8", "mxfp4", "nvfp4"]


def session_layer(x: Matrix, w: Matrix, threads: int, plan: str | None = None) -> Callable[[], object]:
    model = product_model(len(x), w.T.copy())
    session = bitwright.Session(model.SerializeToString(), threads=threads, plan=plan)
    return lambda: session.run(None, {"x": x})


def quantized_layer(x: Matrix, w: Matrix, recipe: str) -> Callable[[], object]:
    input_format, weight_format, splits = RECIPES[recipe]
    delayed = bitwright.DelayedScaling() if recipe == "fp8-delayed" else None
    quantizer = bitwright.Quantizer(input_format, columnwise=False, delayed=delayed)
    qw = bitwright.Quantizer(weight_format, columnwise=False).quantize(w)
    return lambda: bitwright.qgemm(quantizer.quantize(x), qw, use_split_accumulator=splits)


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, nargs=3, default=[1024, 1536, 1536], metavar=("M", "K", "N"))
    parser.add_argument("--recipes", nargs="+", choices=list(RECIPES), default=list(RECIPES))
    parser.add_argument("--plans", nargs="*", default=PLANS)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    m, k, n = arguments.size
    random = np.random.default_rng(0)
    x, w = random.standard_normal((m, k), np.float32), random.standard_normal((n, k), np.float32)
    bitwright.set_threads(arguments.threads)
    reference = session_layer(x, w, arguments.threads)
    rows = [["Recipe", "float32, ms", "Quantized, ms", "Ratio"]]
    layers = {recipe: quantized_layer(x, w, recipe) for recipe in arguments.recipes}
    layers |= {f"plan {plan}": session_layer(x, w, arguments.threads, plan) for plan in arguments.plans}
    for name, layer in layers.items():
        rounds = [(seconds(reference), seconds(layer)) for _ in range(arguments.rounds + 1)][1:]
        medians = [f"{1e3 * statistics.median(times):.1f}" for times in zip(*rounds, strict=True)]
        rows.append([name, *medians, f"{statistics.median(ours / plain for plain, ours in rounds):.2f}"])
    print(f"{m}x{k}x{n} on {cpu_name()}, {bitwright.instruction_set()}, threads: {arguments.threads}\n")
    print_table(rows, text_columns=1)


if __name__ == "__main__":
    main()
