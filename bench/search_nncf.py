#!/usr/bin/env python3
"""NNCF's accuracy control on MiniLM, as the search's peer. search.py runs it in a process of its own.

It gets the search's job: the same sentences, and the same least cosine with the float model's output. It uses
its recipe for transformers, and is otherwise left at its defaults. The last line of output is its result.
"""

from __future__ import annotations

import argparse
import json
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import models
import numpy as np
import peer_openvino  # noqa: F401  (it turns OpenVINO's telemetry off)
import samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--cosine", type=float, default=0.999)
    parser.add_argument("--threads", type=int, default=2)
    models.add_folder_option(parser)
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.threads])

    os.environ["NNCF_CI"] = "1"  # it then reports nothing over the network
    import nncf
    import openvino as ov

    feeds = samples.sentence_feeds(args.data, 128)
    path = models.fetch("minilm", args.models)
    start, start_cpu = time.perf_counter(), time.process_time()
    source = ov.Core().read_model(path)
    exact = ov.Core().compile_model(source, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    items = [(feed, exact(feed)[0].ravel().astype(np.float64)) for feed in feeds]

    def validate(
        compiled: Any, subset: Iterable[tuple[samples.Feed, samples.Array]]
    ) -> tuple[float, list[float]]:
        pairs = [(want, compiled(feed)[0].ravel().astype(np.float64)) for feed, want in subset]
        sums = np.array([[want @ got, want @ want, got @ got] for want, got in pairs])
        whole = sums.sum(axis=0)
        each = sums[:, 0] / np.sqrt(sums[:, 1] * sums[:, 2])
        return float(whole[0] / np.sqrt(whole[1] * whole[2])), each.tolist()

    dataset = nncf.Dataset(items, lambda item: item[0])
    quantized = nncf.quantize_with_accuracy_control(
        source,
        dataset,
        dataset,
        validate,
        max_drop=1 - args.cosine,
        subset_size=len(items),
        model_type=nncf.ModelType.TRANSFORMER,
    )
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - start_cpu
    cosine = validate(ov.Core().compile_model(quantized, "CPU"), items)[0]
    print(json.dumps({"seconds": seconds, "cpu_seconds": cpu_seconds, "cosine": cosine}))


if __name__ == "__main__":
    main()
