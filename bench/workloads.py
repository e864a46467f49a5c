"""What bench/speed.py times: a float model, its inputs, and its float results, made once and kept."""

from __future__ import annotations

import contextlib
import json
import math
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import models
import numpy as np
import peer
import samples
from samples import Array, Feed

LINEAR = (128, 768, 3072)
MOBILENET = models.Model(
    "", ("pixel_values",), "logits", convolutional=True, mean=(0.485, 0.456, 0.406), deviation=(0.226,)
)


@dataclass(frozen=True)
class Work:
    model: str  # "linear", "mobilenetv2", or one of models.MODELS
    tokens: int = 128
    batch: int = 1

    @property
    def description(self) -> models.Model | None:
        return MOBILENET if self.model == "mobilenetv2" else models.MODELS.get(self.model)


@dataclass(frozen=True)
class Workload:
    model: Path
    convolutional: bool
    calibration: list[Feed]
    feeds: list[Feed]  # none of them calibrates; the first is timed
    expected: list[Array]  # ONNX Runtime's first output for each, in float
    operations: int  # of one run's matrix products and convolutions, where a multiply-add counts as two


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Where to write `path`, so that it appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        yield Path(scratch) / path.name
        (Path(scratch) / path.name).rename(path)


def _write_linear(path: Path) -> None:
    import onnx
    from product import product_model

    rows, depth, columns = LINEAR
    weights = np.random.default_rng(1).standard_normal((depth, columns), np.float32)
    onnx.save(product_model(rows, weights), path)


def _write_mobilenet(path: Path, photos: list[Feed]) -> None:
    """The weights are random. Batch normalization learns its statistics, so activations have usual sizes."""
    import torch
    import torchvision

    torch.manual_seed(0)
    network = torchvision.models.mobilenet_v2()
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            torch.nn.init.ones_(module.bias)  # centred on ReLU's bend, a random network is chaotic
    batch = torch.from_numpy(np.concatenate([feed["pixel_values"] for feed in photos]))
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        network.train()(batch)
        torch.onnx.export(
            network.eval(),
            (batch[:1],),
            path,
            input_names=["pixel_values"],
            output_names=["logits"],
            dynamic_axes={"pixel_values": {0: "batch"}, "logits": {0: "batch"}},
            opset_version=17,
            dynamo=False,
        )


def _model_file(name: str, calibration: list[Feed], folder: Path) -> Path:
    if name in models.MODELS:
        return models.fetch(name, folder)
    path = folder / f"{name}.onnx"
    if not path.exists():
        with staged(path) as target:
            _write_linear(target) if name == "linear" else _write_mobilenet(target, calibration)
    return path


def _feeds(model: models.Model | None, tokens: int, count: int, part: int, data: Path | None) -> list[Feed]:
    """Parts 0 and 1 have no sample in common."""
    random = np.random.default_rng(2 + part)
    if model is None:
        return [{"x": random.standard_normal(LINEAR[:2], np.float32)} for _ in range(count)]
    if model.takes_images and data:
        photos = samples.list_photos(data)[part::2]
        return [samples.photo_feed(model, photos[i][0]) for i in random.permutation(len(photos))[:count]]
    if model.takes_images:
        shape = (1, 3, models.IMAGE_SIDE, models.IMAGE_SIDE)
        return [{model.inputs[0]: random.standard_normal(shape, np.float32)} for _ in range(count)]
    if data:
        sentences = [row["sentence"] for row in samples.read_table(data / "sst2" / "validation.tsv")][part::2]
        return [samples.text_feed(model, " ".join(sentences[i::count]), tokens) for i in range(count)]
    return [samples.token_feed(model, random.integers(1000, 30000, tokens)) for _ in range(count)]


def _count_operations(model: Path, feed: Feed) -> int:
    total = 0
    for kind, (left, right, *_), result in peer.trace_products(model, feed):
        if kind == "Conv":
            depth = math.prod(right[1:])
        else:
            depth = left[-1] if kind == "MatMul" else math.prod(right) // result[-1]
        total += 2 * math.prod(result) * depth
    return total


def _write_samples(work: Work, path: Path, folder: Path, data: Path | None) -> None:
    model = work.description
    # An image gives only a thousand outputs to compare, and a text gives a vector for each token.
    images = model is not None and model.takes_images
    calibration = _feeds(model, Work.tokens, 16 if model and model.convolutional else 8, 0, data)
    feeds = _feeds(model, work.tokens, max(8 if images else 4, work.batch), 1, data)
    if work.batch > 1:
        feeds = [{name: np.concatenate([feed[name] for feed in feeds[: work.batch]]) for name in feeds[0]}]
    file = _model_file(work.model, calibration, folder)
    reference = peer.open_session(file, threads=1)
    arrays = {
        "expected": np.stack([reference.run(None, feed)[0] for feed in feeds]),
        "about": np.array(json.dumps({"inputs": list(feeds[0]), "work": _count_operations(file, feeds[0])})),
    }
    for group, members in (("calibration", calibration), ("feeds", feeds)):
        arrays |= {f"{group}.{name}": np.stack([feed[name] for feed in members]) for name in feeds[0]}
    with staged(path) as target:
        np.savez(target, allow_pickle=False, **arrays)


def load(work: Work, folder: Path, data: Path | None) -> Workload:
    """Inputs are real if there is a `data` folder (see samples.py), and otherwise random."""
    path = folder / "speed" / f"{work.model}-{work.batch}x{work.tokens}-{'real' if data else 'random'}.npz"
    if not path.exists():
        _write_samples(work, path, folder, data)
    arrays = dict(np.load(path))
    about = json.loads(str(arrays["about"]))

    def unstack(group: str) -> list[Feed]:
        columns = [arrays[f"{group}.{name}"] for name in about["inputs"]]
        return [dict(zip(about["inputs"], sample, strict=True)) for sample in zip(*columns, strict=True)]

    calibration = unstack("calibration")
    return Workload(
        _model_file(work.model, calibration, folder),
        work.description is not None and work.description.convolutional,
        calibration,
        unstack("feeds"),
        list(arrays["expected"]),
        about["work"],
    )
