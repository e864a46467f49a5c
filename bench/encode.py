#!/usr/bin/env python3
"""Times Quantizer.quantize on a float32 matrix, rowwise, beside the rate at which one thread reads it.

Rates are in GB/s of input. The contenders take turns, and each one's best time counts. Reading is the fastest
of several reductions by NumPy and PyTorch. torchao takes part if it can be imported; it runs eagerly, on the
same number of threads.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import os
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray
from report import cpu_name, note, print_table

import bitwright

FORMATS = ["mxfp8_e4m3", "mxfp4", "nvfp4"]
TORCHAO_ROUNDS = 2  # it takes many times longer than the rest
Job = Callable[[], object]


def readers(x: NDArray[np.float32]) -> list[Job]:
    jobs: list[Job] = [x.max, partial(np.bitwise_or.reduce, x.view(np.uint64), axis=None)]
    if importlib.util.find_spec("torch"):
        torch = importlib.import_module("torch")
        torch.set_num_threads(1)
        jobs.append(torch.from_numpy(x).sum)
    return jobs


def torchao_jobs(x: NDArray[np.float32], threads: int) -> dict[str, Job]:
    if not importlib.util.find_spec("torchao"):
        note("torchao is not installed, so it is left out")
        return {}
    torch = importlib.import_module("torch")
    mx = importlib.import_module("torchao.prototype.mx_formats.mx_tensor")
    nv = importlib.import_module("torchao.prototype.mx_formats.nvfp4_tensor")
    tensor = torch.from_numpy(x)

    def on_threads(job: Job) -> None:
        torch.set_num_threads(threads)
        job()
        torch.set_num_threads(1)

    jobs: dict[str, Job] = {
        "mxfp8_e4m3": lambda: mx.to_mx(tensor, torch.float8_e4m3fn, 32),
        "mxfp4": lambda: mx.to_mx(tensor, torch.float4_e2m1fn_x2, 32),
        "nvfp4": lambda: nv.nvfp4_quantize(tensor, 16, nv.per_tensor_amax_to_scale(tensor.abs().max())),
    }
    return {name: partial(on_threads, job) for name, job in jobs.items()}


def seconds(job: Job) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=FORMATS, help='such as "nvfp4 block=[16,16]"')
    parser.add_argument("--size", type=int, default=4096, metavar="N", help="rows and columns, even (4096)")
    parser.add_argument("--threads", type=int, default=1, metavar="N", help="for quantizing (1)")
    parser.add_argument("--rounds", type=int, default=30, metavar="N")
    args = parser.parse_args()

    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for PyTorch, as ours and NumPy's are
    bitwright.set_threads(args.threads)
    x = np.random.default_rng(0).standard_normal((args.size, args.size), np.float32)
    reads = readers(x)
    ours: dict[str, Job] = {
        name: partial(bitwright.Quantizer(name, columnwise=False).quantize, x) for name in args.formats
    }
    theirs = {name: job for name, job in torchao_jobs(x, args.threads).items() if name in ours}

    best: dict[Job, float] = {}
    for turn in range(args.rounds):
        for job in [*reads, *ours.values(), *(theirs.values() if turn < TORCHAO_ROUNDS else [])]:
            best[job] = max(best.get(job, 0), x.nbytes / seconds(job) / 1e9)

    read = max(best[job] for job in reads)
    print(f"{cpu_name()}, {args.threads} threads, {bitwright.instruction_set()} kernels")
    print(f"One thread reads {read:.1f} GB/s.")
    rows = [["Format", "GB/s", "Share of reading", "torchao's GB/s"]]
    for name, job in ours.items():
        peer = f"{best[theirs[name]]:.2f}" if name in theirs else ""
        rows.append([name, f"{best[job]:.1f}", f"{best[job] / read:.2f}", peer])
    print_table(rows, text_columns=1)


if __name__ == "__main__":
    main()
