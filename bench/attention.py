#!/usr/bin/env python3
"""Times fp32 attention with an additive [1, 1, S, S] mask beside the fastest of ONNX Runtime's three forms.

Those are its MultiHeadAttention, the standard Attention operator, and MatMul, Softmax and MatMul. Each gets
its operands in its own layout, bound beforehand. Ours is a plain call of bitwright.attention. SQNR is against
float64, on the first head.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import peer
import samples
from onnx.helper import make_node
from report import cpu_name, note, print_table
from samples import Feed
from speed import burst

import bitwright

SHAPES = ["8,512,32", "12,512,64", "12,2048,128", "8,499,32", "12,517,64", "12,2003,128"]
MEMORY_PROBE = """
import re, sys, numpy, bitwright
def kilobytes(field): return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
q = numpy.ones((1, 2, int(sys.argv[1]), 64), numpy.float32)
bitwright.set_threads(int(sys.argv[2]))
bitwright.attention(q[:, :, :64], q[:, :, :64], q[:, :, :64])
before = kilobytes("VmRSS")
result = bitwright.attention(q, q, q, causal=True)
print((kilobytes("VmHWM") - before) / 1024 - result.nbytes / 2**20)
"""


def peer_run(nodes: list[onnx.NodeProto], feed: Feed, threads: int) -> Callable[[], object]:
    def declare(name: str, shape: tuple[int, ...] | None) -> onnx.ValueInfoProto:
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

    inputs = [declare(name, array.shape) for name, array in feed.items()]
    graph = onnx.helper.make_graph(nodes, "attention", inputs, [declare("y", None)])
    opsets = [onnx.helper.make_opsetid("", 23), onnx.helper.make_opsetid("com.microsoft", 1)]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "attention.onnx"
        onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=11), path)
        return peer.bound_run(peer.open_session(path, threads), feed)


def peer_runs(feed: Feed, threads: int) -> dict[str, Callable[[], object]]:
    _, heads, length, size = feed["q"].shape
    merged = {name: feed[name].transpose(0, 2, 1, 3).reshape(1, length, -1).copy() for name in "qkv"}
    unfused = [
        make_node("Constant", [], ["scale"], value_float=size**-0.5),
        make_node("Transpose", ["k"], ["kt"], perm=[0, 1, 3, 2]),
        make_node("MatMul", ["q", "kt"], ["product"]),
        make_node("Mul", ["product", "scale"], ["scaled"]),
        make_node("Add", ["scaled", "mask"], ["scores"]),
        make_node("Softmax", ["scores"], ["p"]),
        make_node("MatMul", ["p", "v"], ["y"]),
    ]
    contributed = make_node(
        "MultiHeadAttention", [*"qkv", "", "", "mask"], ["y"], domain="com.microsoft", num_heads=heads
    )
    return {
        "MultiHeadAttention": peer_run([contributed], feed | merged, threads),
        "Attention": peer_run([make_node("Attention", [*"qkv", "mask"], ["y"])], feed, threads),
        "unfused": peer_run(unfused, feed, threads),
    }


def best_times(runs: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Milliseconds."""
    best = dict.fromkeys(runs, float("inf"))
    for _ in range(rounds):
        for name, run in runs.items():
            best[name] = min(best[name], 1e3 * min(burst(run)))
    return best


def make_feed(heads: int, length: int, size: int) -> Feed:
    random = np.random.default_rng(0)
    feed = {name: random.standard_normal((1, heads, length, size), np.float32) for name in "qkv"}
    return feed | {"mask": random.standard_normal((1, 1, length, length), np.float32)}


def first_head_in_float64(feed: Feed) -> np.ndarray:
    q, k, v, mask = (array[0, 0].astype(np.float64) for array in feed.values())
    weights = np.exp(q @ k.T / np.sqrt(q.shape[-1]) + mask)
    result: np.ndarray = weights / weights.sum(-1, keepdims=True) @ v
    return result


def measure(shape: str, args: argparse.Namespace) -> list[str]:
    note(shape)
    heads, length, size = map(int, shape.split(","))
    feed = make_feed(heads, length, size)
    ours = partial(bitwright.attention, feed["q"], feed["k"], feed["v"], feed["mask"])
    times = best_times({"ours": ours, **peer_runs(feed, args.threads)}, args.rounds)
    our_time = times.pop("ours")
    form, their_time = min(times.items(), key=lambda item: item[1])
    return [
        f"[{shape}]",
        form,
        f"{our_time:.2f}",
        f"{their_time:.2f}",
        f"{their_time / our_time:.2f}x",
        f"{4e-6 * heads * length**2 * size / our_time:.0f}",
        f"{samples.sqnr([first_head_in_float64(feed)], [ours()[0, 0]]):.1f}",
    ]


def print_causal_and_memory(args: argparse.Namespace) -> None:
    feed = make_feed(12, 2048, 64)
    run = partial(bitwright.attention, feed["q"], feed["k"], feed["v"])
    times = best_times({"causal": partial(run, causal=True), "unmasked": run}, args.rounds)
    print(f"\nCausal takes {times['causal'] / times['unmasked']:.2f} of the unmasked time at [12,2048,64].")
    for length in (1024, 16384):
        used = subprocess.check_output([sys.executable, "-c", MEMORY_PROBE, str(length), str(args.threads)])
        print(f"Memory beside the operands at [2,{length},64]: {float(used):.1f} MiB.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--shapes", nargs="+", metavar="HEADS,LENGTH,SIZE", help="time only these")
    parser.add_argument("--threads", type=int, default=2, metavar="N", help="for both sides (2)")
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="bursts for each contender (5)")
    args = parser.parse_args()
    bitwright.set_threads(args.threads)
    rows = [measure(shape, args) for shape in args.shapes or SHAPES]
    print(
        f"{cpu_name()}, {args.threads} threads, {bitwright.instruction_set()} kernels, ORT {peer.VERSION}\n"
    )
    header = [
        "Heads, length, size",
        "ORT's fastest form",
        "Our ms",
        "ORT ms",
        "Our speed",
        "Our Gop/s",
        "Our dB",
    ]
    print_table([header, *rows], text_columns=2)
    if not args.shapes:
        print_causal_and_memory(args)


if __name__ == "__main__":
    main()
