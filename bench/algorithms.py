#!/usr/bin/env python3
"""What the accuracy algorithms gain, on pretrained ViT-B, ResNet-50 and GPT-2.

The written file is what runs, on samples that calibration did not see. The data folder holds
imagenet-sample/ (see samples.py) and wikitext2/valid.txt.
"""

from __future__ import annotations

import argparse
import json
import math
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import hub_models
import models
import numpy as np
import samples
from report import cpu_name, note, print_table
from samples import Array, Feed

import bitwright

WINDOW = 1024  # tokens, all that GPT-2 can see
CALIBRATION_PHOTOS = 64  # set aside, however many of them are used

# Other names are those of built-in plans. A row's algorithms go to the last rule.
OWN_PLANS = {
    "int4-tied": """[[rule]]
pattern = ["linear", "embedding"]
role = "vocabulary"
weights = { format = "uint8", symmetric = true }
activations = "int16"
[[rule]]
include = "int4"
""",
    "all-4-bit": '[[rule]]\npattern = "linear"\nweights = "int4"\n',
}

# A plan, then a colon and its algorithms. Each plan stands first without any.
USUAL_ROWS = {
    "vit-base": ["int8", "int8:smoothquant,bias_correction"],
    "resnet50": ["int8", "int8:bias_correction", "int8:clip,bias_correction"],
    "gpt2": [
        "int8",
        "int4-tied",
        "int4-tied:smoothquant,awq,weighted_scales,gptq,bias_correction",
        "all-4-bit",
        "all-4-bit:awq,weighted_scales,gptq,bias_correction",
    ],
}


@dataclass
class Task:
    source: Path
    calibration: list[Feed]
    feeds: Callable[[], Iterator[Feed]]
    keep: Callable[[Feed, Array], Array]  # what scoring needs of the logits for one feed
    score: Callable[[Array], float]  # from all that was kept
    keeps_logits: bool = False


@dataclass
class Row:
    model: str
    plan: str
    algorithms: list[str]
    size_ratio: float
    seconds: float  # of CPU time, to quantize and check
    score: float
    sqnr: float | None = None  # of the logits, against float
    agreement: float | None = None  # with float's top class, in percent


def spread(count: int, total: int) -> list[int]:
    count = min(count, total)
    return [i * total // count for i in range(count)]


def photo_task(name: str, args: argparse.Namespace) -> Task:
    model = models.MODELS[name]
    calibration, others = samples.split_photos(args.data, CALIBRATION_PHOTOS)
    photos = [others[i] for i in spread(args.photos, len(others))]
    return Task(
        models.fetch(name, args.models),
        [
            samples.photo_feed(model, calibration[i])
            for i in spread(args.calibration_photos, len(calibration))
        ],
        lambda: (samples.photo_feed(model, path) for path, _ in photos),
        lambda _, logits: logits - logits.mean(),  # their large offset means nothing, and would flatter SQNR
        lambda logits: 100 * float(np.mean(logits.argmax(1) == [label for _, label in photos])),
        keeps_logits=True,
    )


def text_feed(ids: Array) -> Feed:
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(len(ids))}
    cache = {
        f"past_key_values.{name}": np.zeros((1, 12, 0, 64), np.float32) for name in hub_models.GPT2_CACHE
    }
    return {name: row[None] for name, row in feed.items()} | cache


def token_losses(feed: Feed, logits: Array) -> Array:
    shifted = logits[0, :-1] - logits[0, :-1].max(axis=1, keepdims=True)
    chosen = shifted[np.arange(len(shifted)), feed["input_ids"][0, 1:]]
    return np.asarray(np.log(np.exp(shifted, out=shifted).sum(axis=1)) - chosen)


def text_task(args: argparse.Namespace) -> Task:
    """Calibration reads the first third of the text, and scoring the rest, so other articles."""
    from tokenizers import Tokenizer

    text = (args.data / "wikitext2" / "valid.txt").read_text(encoding="utf-8")
    ids = np.array(Tokenizer.from_pretrained(hub_models.GPT2).encode(text).ids, np.int64)
    windows = ids[: len(ids) // WINDOW * WINDOW].reshape(-1, WINDOW)
    first, rest = np.split(windows, [len(windows) // 3])
    return Task(
        hub_models.fetch("gpt2", args.models),
        [text_feed(first[i]) for i in spread(args.calibration_windows, len(first))],
        lambda: (text_feed(rest[i]) for i in spread(args.windows, len(rest))),
        token_losses,
        lambda losses: math.exp(losses.mean(dtype=np.float64)),
    )


def run_all(task: Task, path: Path, args: argparse.Namespace) -> Array:
    session = bitwright.Session(path, threads=args.threads)
    return np.concatenate([task.keep(feed, session.run(["logits"], feed)[0]) for feed in task.feeds()])


def float_answers(name: str, task: Task, args: argparse.Namespace) -> Array:
    """They are kept beside the models, as they take longest."""
    path = args.models / f"{name}.answers-{args.photos if task.keeps_logits else args.windows}.npy"
    if not path.exists():
        np.save(path, run_all(task, task.source, args))
    return np.asarray(np.load(path))


def write_model(task: Task, plan: str, algorithms: list[str], path: Path, args: argparse.Namespace) -> None:
    rules = (
        OWN_PLANS.get(plan, f'[[rule]]\ninclude = "{plan}"\n') + f"algorithms = {json.dumps(algorithms)}\n"
    )
    plan_file = path.with_suffix(".toml")
    plan_file.write_text(rules, encoding="utf-8")
    check = task.calibration[0] if task.keeps_logits else text_feed(np.arange(8))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of low accuracy, which the table shows
        bitwright.quantize(
            task.source, path, plan=plan_file, calib=task.calibration, eval=check, threads=args.threads
        )


def score_model(name: str, path: Path, args: argparse.Namespace) -> Iterator[Row]:
    task = text_task(args) if name == "gpt2" else photo_task(name, args)
    expected = float_answers(name, task, args)
    yield Row(name, "float", [], 1, 0, task.score(expected))
    for spelled in args.rows or USUAL_ROWS[name]:
        plan, _, listed = spelled.partition(":")
        algorithms = listed.split(",") if listed else []
        start = time.process_time()
        write_model(task, plan, algorithms, path, args)
        seconds = time.process_time() - start
        kept = run_all(task, path, args)
        row = Row(
            name,
            plan,
            algorithms,
            path.stat().st_size / task.source.stat().st_size,
            seconds,
            task.score(kept),
        )
        if task.keeps_logits:
            row.sqnr = samples.sqnr([expected], [kept])
            row.agreement = 100 * float(np.mean(expected.argmax(1) == kept.argmax(1)))
        note(str(row))
        yield row


def print_rows(rows: list[Row]) -> None:
    lines = [
        ["Model", "Plan", "Algorithms", "Size", "CPU, s", "Top-1 or perplexity", "Logits, dB", "Agreement"]
    ]
    for row in rows:
        figures = ["-" if figure is None else f"{figure:.1f}" for figure in (row.sqnr, row.agreement)]
        costs = [f"{row.size_ratio:.3f}", f"{row.seconds:.0f}"]
        lines.append([row.model, row.plan, ", ".join(row.algorithms), *costs, f"{row.score:.2f}", *figures])
    print_table(lines, text_columns=3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, metavar="DIR", help="the labelled data")
    parser.add_argument("--only", nargs="+", choices=USUAL_ROWS, default=list(USUAL_ROWS))
    parser.add_argument("--rows", nargs="+", metavar="PLAN:A,B", help="a plan and its algorithms")
    parser.add_argument("--photos", type=int, default=436, metavar="N")
    parser.add_argument("--calibration-photos", type=int, default=32, metavar="N")
    parser.add_argument("--windows", type=int, default=4, metavar="N", help=f"of {WINDOW} tokens")
    parser.add_argument("--calibration-windows", type=int, default=8, metavar="N")
    parser.add_argument("--threads", type=int, default=0, metavar="N", help="default: every core")
    parser.add_argument("--json", action="store_true")
    models.add_folder_option(parser)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        rows = [row for name in args.only for row in score_model(name, Path(scratch) / "small.onnx", args)]
    if args.json:
        print(json.dumps({"cpu": cpu_name(), "rows": list(map(asdict, rows))}, indent=2))
        return
    print(f"{cpu_name()}; {args.photos} photos, and {args.windows} windows of {WINDOW} tokens.\n")
    print_rows(rows)


if __name__ == "__main__":
    main()
