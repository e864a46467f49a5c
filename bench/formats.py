#!/usr/bin/env python3
"""Each number format's file size and task score, on pretrained ResNet-50 and GPT-2.

Weights and activations are cast directly, with no calibration, and the written file is what runs. The data
folder holds imagenet-sample/ (see samples.py) and wikitext2/valid.txt.
"""

from __future__ import annotations

import argparse
import json
import math
import tempfile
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

# Each format, with the built-in plan that is made of it, if there is one.
FORMATS = {
    "f32": "float",
    "tf32": "",
    "f16": "",
    "bf16": "bf16",
    "int16": "int16",
    "int8": "int8",
    "int4": "int4",
    "fp8_e4m3": "fp8",
    "fp8_e5m2": "",
    "mxint8": "",
    "mxfp8_e4m3": "mxfp8",
    "mxfp8_e5m2": "",
    "mxfp6_e2m3": "",
    "mxfp6_e3m2": "",
    "mxfp4": "mxfp4",
    "nvfp4": "nvfp4",
    "bfloat8_b": "",
    "bfloat4_b": "",
    "bfloat2_b": "",
}

# The layers that the built-in plans take.
PLAN = """
[[rule]]
pattern = ["linear", "conv"]
weights = {format}
activations = {format}

[[rule]]
pattern = "embedding"
weights = {format}
spare_smallest = 0.015
"""


@dataclass
class Task:
    source: Path
    feeds: list[Feed]
    keep: Callable[[int, Array], Array]  # what scoring needs of the logits for one feed
    score: Callable[[Array], float]  # from all that was kept
    keeps_logits: bool = False


@dataclass
class Row:
    model: str
    format: str
    size_ratio: float
    score: float
    sqnr: float | None  # of the logits, against float


def photo_task(args: argparse.Namespace) -> Task:
    photos = samples.list_photos(args.data)
    count = min(args.photos, len(photos))
    photos = [photos[i * len(photos) // count] for i in range(count)]
    return Task(
        models.fetch("resnet50", args.models),
        [samples.photo_feed(models.MODELS["resnet50"], path) for path, _ in photos],
        lambda _, logits: logits - logits.mean(),  # their large offset means nothing, and would flatter SQNR
        lambda logits: 100 * float(np.mean(logits.argmax(1) == [label for _, label in photos])),
        keeps_logits=True,
    )


def text_task(args: argparse.Namespace) -> Task:
    """Windows are spread evenly over the text, and each is read with no context."""
    from tokenizers import Tokenizer

    text = (args.data / "wikitext2" / "valid.txt").read_text(encoding="utf-8")
    ids = np.array(Tokenizer.from_pretrained(hub_models.GPT2).encode(text).ids, np.int64)
    whole = ids[: len(ids) // WINDOW * WINDOW].reshape(-1, WINDOW)
    count = min(args.windows, len(whole))
    windows = [whole[i * len(whole) // count] for i in range(count)]
    common: Feed = {"attention_mask": np.ones((1, WINDOW), np.int64), "position_ids": np.arange(WINDOW)[None]}
    for name in hub_models.GPT2_CACHE:
        common[f"past_key_values.{name}"] = np.zeros((1, 12, 0, 64), np.float32)

    def losses(index: int, logits: Array) -> Array:
        shifted = logits[0, :-1] - logits[0, :-1].max(axis=1, keepdims=True)
        chosen = shifted[np.arange(WINDOW - 1), windows[index][1:]]
        return np.asarray(np.log(np.exp(shifted).sum(axis=1)) - chosen)

    return Task(
        hub_models.fetch("gpt2", args.models),
        [common | {"input_ids": window[None]} for window in windows],
        losses,
        lambda kept: math.exp(kept.mean(dtype=np.float64)),
    )


TASKS = {"resnet50": photo_task, "gpt2": text_task}


def write_model(task: Task, setting: str, scratch: Path, args: argparse.Namespace) -> Path:
    """`setting` is a format's name, or a table as a plan spells it."""
    if setting == "f32":
        return task.source
    rules = "".join(f'[[rule]]\nname = "{glob}"\n' for glob in args.keep_float)
    if built_in := FORMATS.get(setting):
        rules += f'[[rule]]\ninclude = "{built_in}"\n'
    else:
        rules += PLAN.format(format=setting if setting.startswith("{") else f'"{setting}"')
    plan = scratch / "plan.toml"
    plan.write_text(rules, encoding="utf-8")
    path = scratch / "quantized.onnx"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of low accuracy, which the table shows
        bitwright.quantize(task.source, path, plan=plan, threads=args.threads)
    return path


def score_model(name: str, scratch: Path, args: argparse.Namespace) -> Iterator[Row]:
    task = TASKS[name](args)
    expected = None
    for setting in dict.fromkeys(["f32", *args.formats]):
        path = write_model(task, setting, scratch, args)
        session = bitwright.Session(path, threads=args.threads)
        kept = np.concatenate(
            [task.keep(i, session.run(["logits"], feed)[0]) for i, feed in enumerate(task.feeds)]
        )
        del session
        sqnr = samples.sqnr([expected], [kept]) if task.keeps_logits and expected is not None else None
        expected = kept if expected is None else expected
        row = Row(name, setting, path.stat().st_size / task.source.stat().st_size, task.score(kept), sqnr)
        note(str(row))
        yield row


def print_rows(rows: list[Row]) -> None:
    headers = {"resnet50": ["ResNet-50 size", "Top-1", "Logits, dB"], "gpt2": ["GPT-2 size", "Perplexity"]}
    header = ["Format", "Plan"]
    lines: dict[str, list[str]] = {}
    for row in rows:
        line = lines.setdefault(row.format, [row.format, FORMATS.get(row.format, "")])
        line.append(f"{row.size_ratio:.3f}")
        if row.model == "resnet50":
            line += [f"{row.score:.1f}", "-" if row.sqnr is None else f"{row.sqnr:.1f}"]
        else:
            line.append(f"{row.score:.2f}" if row.score < 1000 else f"{row.score:.1e}")
        if row.format == "f32":
            header += headers[row.model]
    print_table([header, *lines.values()], text_columns=2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, metavar="DIR", help="the labelled data")
    parser.add_argument("--only", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument(
        "--formats", nargs="+", default=list(FORMATS), metavar="F", help="names, or tables as in a plan"
    )
    parser.add_argument("--keep-float", nargs="+", default=[], metavar="GLOB", help="layers to leave out")
    parser.add_argument("--photos", type=int, default=200, metavar="N")
    parser.add_argument("--windows", type=int, default=3, metavar="N", help=f"of {WINDOW} tokens")
    parser.add_argument("--threads", type=int, default=0, metavar="N", help="default: every core")
    parser.add_argument("--json", action="store_true")
    models.add_folder_option(parser)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        rows = [row for name in args.only for row in score_model(name, Path(scratch), args)]
    if args.json:
        print(json.dumps({"cpu": cpu_name(), "rows": list(map(asdict, rows))}, indent=2))
        return
    print(f"{cpu_name()}; {args.photos} photos, and {args.windows} windows of {WINDOW} tokens.\n")
    print_rows(rows)


if __name__ == "__main__":
    main()
