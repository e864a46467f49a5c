#!/usr/bin/env python3
"""Measures the emulation of Tenstorrent's matrix engine.

speed:    one product's time against our float32 GEMM, with the contenders taking turns.
presets:  each preset's error against the float model, beside its estimated cycles and memory on a card.
"""

from __future__ import annotations

import argparse
import tempfile
import time
import warnings
from pathlib import Path

import hub_models
import models
import numpy as np
import onnx
import samples
import wan
from product import product_model
from report import cpu_name, note, print_table
from samples import Feed

import bitwright

GEMM = (512, 1536, 1536)
ARITHMETICS = {
    "exact LoFi, bf16 accumulator": 'fidelity = "lofi", accumulator = "bf16"',
    "exact LoFi, f32 accumulator": 'fidelity = "lofi", accumulator = "f32"',
    "exact HiFi2, f32 accumulator": 'fidelity = "hifi2", accumulator = "f32", k_block = 256',
    "exact HiFi4, f32 accumulator": 'fidelity = "hifi4", accumulator = "f32", k_block = 256',
    "approximate LoFi": 'fidelity = "lofi", accumulator = "bf16", approximate = true',
}
PRESETS = ["default", "all-weights-bf8", "all-lofi", "all-bf8-lofi", "ace-step"]
WORKLOADS = ["wan-block", "gpt2", "vit-base"]
TOKENS = 128


def speed(args: argparse.Namespace, scratch: Path) -> None:
    m, k, n = GEMM
    random = np.random.default_rng(0)
    model = product_model(m, random.standard_normal((k, n), np.float32)).SerializeToString()
    sessions = {"float32": bitwright.Session(model, threads=args.threads)}
    for name, settings in ARITHMETICS.items():
        plan = scratch / "plan.toml"
        arithmetic = f'arithmetic = {{ device = "blackhole", {settings} }}'
        plan.write_text(f'[[rule]]\nweights = "bfloat8_b"\nactivations = "bf16"\n{arithmetic}\n')
        sessions[name] = bitwright.Session(model, threads=args.threads, plan=plan)

    feed = {"x": random.standard_normal((m, k), np.float32)}
    best = dict.fromkeys(sessions, np.inf)
    for _ in range(args.rounds):
        for name, session in sessions.items():
            start = time.perf_counter()
            session.run(None, feed)
            best[name] = min(best[name], time.perf_counter() - start)
    print(
        f"{m}x{k}x{n} on {cpu_name()}, {bitwright.instruction_set()}, {sessions['float32'].threads} threads\n"
    )
    rows = [
        [name, f"{1e3 * seconds:.1f}", f"{seconds / best['float32']:.2f}x"] for name, seconds in best.items()
    ]
    print_table([["Arithmetic", "Best ms", "Of float32"], *rows], 1)


def gpt2_feeds(text: Path, count: int) -> list[Feed]:
    """Runs of tokens from the start of a text, with an empty cache."""
    from tokenizers import Tokenizer

    ids = Tokenizer.from_pretrained(hub_models.GPT2).encode(text.read_text()[: 20 * TOKENS * count]).ids
    common: Feed = {"attention_mask": np.ones((1, TOKENS), np.int64), "position_ids": np.arange(TOKENS)[None]}
    common |= {
        f"past_key_values.{name}": np.zeros((1, 12, 0, 64), np.float32) for name in hub_models.GPT2_CACHE
    }
    return [{"input_ids": np.array([ids[i * TOKENS : (i + 1) * TOKENS]])} | common for i in range(count)]


def workload(name: str, args: argparse.Namespace, scratch: Path) -> tuple[Path, list[Feed]]:
    if name == "wan-block":
        model, feed = wan.make_block(wan.Sizes(tokens=TOKENS))
        onnx.save(model, scratch / "wan.onnx")
        return scratch / "wan.onnx", [feed]
    if name == "gpt2":
        return hub_models.fetch(name, args.models), gpt2_feeds(
            args.data / "wikitext2" / "valid.txt", args.limit
        )
    photos, _ = samples.split_photos(args.data, args.limit)
    return models.fetch(name, args.models), [
        samples.photo_feed(models.MODELS[name], photo) for photo in photos
    ]


def first_outputs(session: bitwright.Session, feeds: list[Feed]) -> samples.Array:
    return np.concatenate([session.run(None, feed)[0] for feed in feeds])


def errors(expected: samples.Array, found: samples.Array, has_classes: bool) -> list[str]:
    x, y = (array.ravel().astype(np.float64) for array in (expected, found))
    top1 = f"{np.mean(expected.argmax(-1) == found.argmax(-1)):.1%}" if has_classes else ""
    return [f"{samples.sqnr([x], [y]):.1f}", f"{np.corrcoef(x, y)[0, 1]:.5f}", f"{x @ y / (x @ x):.4f}", top1]


def presets(args: argparse.Namespace, scratch: Path) -> None:
    rows = [["Model", "Preset", "SQNR dB", "PCC", "Gain", "Same top-1", "Estimated kcycles", "Estimated MB"]]
    for name in args.only:
        model, feeds = workload(name, args, scratch)
        expected = first_outputs(bitwright.Session(model, threads=args.threads), feeds)
        for preset in PRESETS:
            plan = f"tenstorrent/{preset}"
            found = first_outputs(bitwright.Session(model, threads=args.threads, plan=plan), feeds)
            report = bitwright.inspect(model, plan=plan).tenstorrent  # its made-up inputs have the same sizes
            assert report is not None
            cost = [f"{report.estimate.cycles / 1e3:.0f}", f"{report.estimate.allocated_bytes / 1e6:.0f}"]
            rows.append([name, preset, *errors(expected, found, name != "wan-block"), *cost])
            note(" ".join(rows[-1]))
    print_table(rows, 2)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmark", choices=["speed", "presets"])
    parser.add_argument("--threads", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=10, help="of speed")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS, help="models for presets")
    parser.add_argument("--data", type=Path, help="a folder with wikitext2/valid.txt and imagenet-sample/")
    parser.add_argument("--limit", type=int, default=4, help="samples for each pretrained model")
    models.add_folder_option(parser)
    args = parser.parse_args()
    if args.benchmark == "presets" and args.only != ["wan-block"] and args.data is None:
        parser.error("the pretrained models need --data")
    warnings.filterwarnings("ignore", "the approximate mode|.*fused gate")
    with tempfile.TemporaryDirectory() as scratch:
        (speed if args.benchmark == "speed" else presets)(args, Path(scratch))


if __name__ == "__main__":
    main()
