#!/usr/bin/env python3
"""Times a search by size on one process and on two MPI ranks, each with one thread (docs/clusters.md).

The samples are sentences from stsb/ in the data folder. The exit status is 1 if the two files differ.
"""

from __future__ import annotations

import argparse
import filecmp
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import models
import numpy as np
import samples
from memory import EXECUTABLE
from report import cpu_name, print_table

TWO_RANKS = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"]
TWO_HOSTS = [str(Path(__file__).parents[1] / "scripts" / "two-hosts.sh")]


def write_samples(folder: Path, args: argparse.Namespace) -> None:
    """Each is several sentences in a row."""
    sentences = [row["sentence1"] for row in samples.read_table(args.data / "stsb" / "dev.tsv")]
    folder.mkdir()
    for i in range(args.samples):
        text = " ".join(sentences[i :: args.samples])
        feed = samples.text_feed(models.MODELS[args.model], text, args.tokens)
        np.savez(folder / f"{i:04}.npz", allow_pickle=False, **feed)


def seconds_for(command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--model", choices=["minilm", "bert-base"], default="bert-base")
    parser.add_argument("--samples", type=int, default=128, metavar="N")
    parser.add_argument("--tokens", type=int, default=64, metavar="N", help="the most in a sample")
    parser.add_argument("--budget", default="cosine=0.99")
    parser.add_argument(
        "--two-hosts", action="store_true", help="in two network namespaces, and count the bytes"
    )
    models.add_folder_option(parser)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        calib, first, second = (Path(scratch) / name for name in ("calib", "one.onnx", "two.onnx"))
        write_samples(calib, args)
        search = [
            str(EXECUTABLE),
            "quantize",
            str(models.fetch(args.model, args.models)),
            "--calib",
            str(calib),
        ]
        search += ["--budget", args.budget, "--minimize", "size", "--threads", "1"]
        one = seconds_for([*search, "-o", str(first)])
        two = seconds_for([*(TWO_HOSTS if args.two_hosts else TWO_RANKS), *search, "-o", str(second)])
        is_same = filecmp.cmp(first, second, shallow=False)
    print(f"{cpu_name()}; {args.samples} samples of at most {args.tokens} tokens, {args.budget}.\n")
    figures = [args.model, "yes" if is_same else "NO", f"{one:.1f} s", f"{two:.1f} s", f"{one / two:.2f}x"]
    print_table([["Model", "Same file", "One process", "Two ranks", "Speed"], figures], text_columns=2)
    if not is_same:
        sys.exit("the files differ")


if __name__ == "__main__":
    main()
