#!/usr/bin/env python3
"""Times ResNet-18 at batch 1 under the cadence/ plans that quantize its convolutions, beside int8-static.

The plans take turns in short bursts, so that all meet the same noise. Needs torch and timm.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import warnings
from functools import partial
from pathlib import Path

import models
import numpy as np
from report import cpu_name, print_table
from speed import burst

import bitwright

PLANS = ["int8-static", "cadence/default", "cadence/wake-word", "cadence/fused-conv-relu", "cadence/a16-conv"]
SHAPE = (1, 3, models.IMAGE_SIDE, models.IMAGE_SIDE)


def fetch_resnet18(folder: Path) -> Path:
    path = folder / "resnet18.onnx"
    if not path.exists():
        import timm
        import torch

        model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
        folder.mkdir(parents=True, exist_ok=True)
        torch.onnx.export(model, (torch.zeros(SHAPE),), path, input_names=["image"], dynamo=False)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=6, help="bursts for each plan")
    models.add_folder_option(parser)
    args = parser.parse_args()

    warnings.simplefilter("ignore")
    source = fetch_resnet18(args.models)
    feeds = [{"image": image} for image in np.random.default_rng(0).standard_normal((2, *SHAPE), np.float32)]
    times: dict[str, list[float]] = {plan: [] for plan in PLANS}
    with tempfile.TemporaryDirectory() as scratch:
        runs = {}
        for i, plan in enumerate(PLANS):
            path = Path(scratch) / f"{i}.onnx"
            bitwright.quantize(source, path, plan=plan, calib=feeds, threads=args.threads)
            runs[plan] = partial(bitwright.Session(path, threads=args.threads).run, None, feeds[0])
        for _ in range(args.rounds):
            for plan in PLANS:
                times[plan] += burst(runs[plan])

    medians = {plan: statistics.median(seconds) for plan, seconds in times.items()}
    rows = [[plan, f"{1000 * each:.1f}", f"{each / medians[PLANS[0]]:.2f}"] for plan, each in medians.items()]
    print(f"{cpu_name()}, threads: {args.threads}\n")
    print_table([["Plan", "Median ms", f"Over {PLANS[0]}"], *rows], text_columns=1)


if __name__ == "__main__":
    main()
