"""Inputs for the benchmark models, and the measure of error that both benchmarks use.

A data folder holds tab-separated tables, each with a header row and no quoting:

    stsb/dev.tsv                  sentence1, sentence2, score
    sst2/validation.tsv           sentence, label
    imagenet-sample/labels.tsv    file, class_index; the photos lie beside it
"""

from __future__ import annotations

import csv
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
from models import IMAGE_SIDE, MODELS, Model
from PIL import Image

Array = npt.NDArray[Any]
Feed = dict[str, Array]

RESIZED_SIDE = 256


def read_table(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


@functools.cache
def tokenizer() -> Any:
    """All three text models use BERT's uncased vocabulary."""
    from tokenizers import Tokenizer

    return Tokenizer.from_pretrained("google-bert/bert-base-uncased")


def token_feed(model: Model, ids: npt.ArrayLike) -> Feed:
    row = np.array([ids], np.int64)
    arrays = {"input_ids": row, "attention_mask": np.ones_like(row), "token_type_ids": np.zeros_like(row)}
    return {name: arrays[name] for name in model.inputs}


def text_feed(model: Model, text: str, most_tokens: int = 256) -> Feed:
    *ids, separator = tokenizer().encode(text).ids
    return token_feed(model, [*ids[: most_tokens - 1], separator])


def sentence_feeds(data: Path, count: int, column: str = "sentence1") -> list[Feed]:
    """For MiniLM: sentences of STS-B, spread evenly over its kinds of text."""
    table = read_table(data / "stsb" / "dev.tsv")
    return [text_feed(MODELS["minilm"], table[i * len(table) // count][column]) for i in range(count)]


def list_photos(data: Path) -> list[tuple[Path, int]]:
    """Each photo with its class."""
    folder = data / "imagenet-sample"
    return [(folder / row["file"], int(row["class_index"])) for row in read_table(folder / "labels.tsv")]


def split_photos(data: Path, calibration_count: int) -> tuple[list[Path], list[tuple[Path, int]]]:
    """Photos for calibration, spread evenly over the classes, and the others with their classes."""
    photos = list_photos(data)
    calibration = [photos[i * len(photos) // calibration_count][0] for i in range(calibration_count)]
    return calibration, [photo for photo in photos if photo[0] not in calibration]


def photo_feed(model: Model, path: Path) -> Feed:
    with Image.open(path) as photo:
        width, height = (side * RESIZED_SIDE // min(photo.size) for side in photo.size)
        pixels = np.asarray(photo.convert("RGB").resize((width, height), Image.Resampling.BILINEAR))
    top, left = round((height - IMAGE_SIDE) / 2), round((width - IMAGE_SIDE) / 2)
    values = (pixels[top : top + IMAGE_SIDE, left : left + IMAGE_SIDE] / 255 - model.mean) / model.deviation
    return {model.inputs[0]: np.ascontiguousarray(values.transpose(2, 0, 1)[np.newaxis], np.float32)}


def sqnr(expected: Iterable[Array], actual: Iterable[Array]) -> float:
    """In dB, over all the samples together."""
    signal = noise = 0.0
    for want, got in zip(expected, actual, strict=True):
        signal += float(np.sum(np.square(want, dtype=np.float64)))
        noise += float(np.sum(np.square(want.astype(np.float64) - got)))
    return np.inf if noise == 0 else float(10 * np.log10(signal / noise))
