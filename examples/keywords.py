#!/usr/bin/env python3
"""Trains a keyword model on spoken digits, and prints its accuracy and size under each of the cadence/ plans.

    python examples/keywords.py --data DIR

DIR holds the Free Spoken Digit Dataset (Zohar Jackson and contributors, CC BY-SA 4.0): files named
{digit}_{speaker}_{take}.wav, loose or in a .tar.gz. Takes 0 to 4 are the test set. Needs torch.
"""

from __future__ import annotations

import argparse
import io
import re
import tarfile
import tempfile
import warnings
import wave
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import nn

import bitwright

RATE = 8000  # samples a second; a recording is cut or padded to one second
WINDOW = 256
HOP = 160
BANDS = 40
WIDTH = 64
TEST_TAKES = 5
BATCH_SIZE = 50
CALIBRATION_SAMPLES = 256
RECORDING_NAME = re.compile(r"(\d)_[^_]+_(\d+)\.wav")


def recordings(data: Path) -> Iterator[tuple[str, bytes]]:
    """Each file's name and contents."""
    for path in [data] if data.is_file() else sorted(data.rglob("*")):
        if path.suffix == ".wav":
            yield path.name, path.read_bytes()
        elif path.name.endswith(".tar.gz"):
            with tarfile.open(path) as archive:
                for member in archive:
                    if contents := member.isfile() and archive.extractfile(member):
                        yield Path(member.name).name, contents.read()


def one_second(name: str, contents: bytes) -> torch.Tensor:
    with wave.open(io.BytesIO(contents)) as file:
        if (file.getframerate(), file.getnchannels(), file.getsampwidth()) != (RATE, 1, 2):
            raise SystemExit(f"{name}: expected mono, 16 bits and {RATE} Hz")
        sound = np.frombuffer(file.readframes(RATE), "<i2").astype(np.float32)
    sound /= max(float(np.abs(sound).max(initial=0)), 1)
    before = (RATE - len(sound)) // 2
    return torch.from_numpy(np.pad(sound, (before, RATE - len(sound) - before)))


def log_mel(sounds: torch.Tensor) -> torch.Tensor:
    """[recordings, bands, frames], roughly from -1 to 2."""
    window = torch.hann_window(WINDOW)
    power = torch.stft(sounds, WINDOW, HOP, window=window, center=False, return_complex=True).abs() ** 2
    mel = torch.log1p(torch.linspace(0, RATE / 2, WINDOW // 2 + 1) / 700)
    spacing = mel[-1] / (BANDS + 1)
    centres = torch.arange(1, BANDS + 1) * spacing
    triangles = (1 - (mel - centres[:, None]).abs() / spacing).clamp(min=0)
    return (torch.log(triangles @ power + 1e-3) + 3) / 4


def load(data: Path) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The features, the digits, and which recordings are the test set."""
    found = [
        (one_second(name, contents), int(match[1]), int(match[2]) < TEST_TAKES)
        for name, contents in sorted(dict(recordings(data)).items())
        if (match := RECORDING_NAME.fullmatch(name))
    ]
    if len({is_test for _, _, is_test in found}) < 2:
        raise SystemExit(
            f"{data}: expected recordings such as 7_theo_0.wav (test) and 7_theo_5.wav (training)"
        )
    sounds, digits, is_test = zip(*found, strict=True)
    return log_mel(torch.stack(sounds)), torch.tensor(digits), torch.tensor(is_test)


def convolution(inputs: int, outputs: int, kernel: int, stride: int = 1, padding: int = 0) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv1d(inputs, outputs, kernel, stride, padding, bias=False), nn.BatchNorm1d(outputs), nn.ReLU()
    )


class Keywords(nn.Module):  # type: ignore[misc]
    """Convolutions, a GRU, and attention over its steps, so that every plan finds something to do."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = convolution(BANDS, WIDTH, 5, stride=2)
        self.narrow = convolution(WIDTH, WIDTH // 2, 1)
        self.wide = convolution(WIDTH, WIDTH // 2, 5, padding=2)
        self.mix = convolution(WIDTH, WIDTH, 3)
        self.gru = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.query = nn.Linear(WIDTH, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.classifier = nn.Linear(WIDTH, 10)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        x = self.stem(features)
        x = x + torch.cat([self.narrow(x), self.wide(x)], dim=1)
        steps, _ = self.gru(self.mix(x).transpose(1, 2))
        attention = (self.query(steps[:, -1:]) @ steps.transpose(1, 2)).softmax(-1)
        return self.classifier(self.norm((attention @ steps).flatten(1)))


def train(features: torch.Tensor, digits: torch.Tensor, epochs: int) -> nn.Module:
    model = Keywords()
    dataset = torch.utils.data.TensorDataset(features, digits)
    batches = torch.utils.data.DataLoader(dataset, BATCH_SIZE, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.004, epochs * len(batches))
    for _ in range(epochs):
        for batch, labels in batches:
            shifted = batch.roll(int(torch.randint(-5, 6, ())), dims=2)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(shifted), labels, label_smoothing=0.1).backward()
            optimizer.step()
            schedule.step()
    return model.eval()


def export(model: nn.Module, sample: torch.Tensor, path: Path) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model,
            (sample,),
            path,
            input_names=["features"],
            output_names=["logits"],
            opset_version=17,
            dynamo=False,
        )


def accuracy(path: Path, features: torch.Tensor, digits: torch.Tensor) -> float:
    """In percent."""
    session = bitwright.Session(path, threads=1)
    answers = [session.run(None, {"features": each[None].numpy()})[0].argmax() for each in features]
    return float(100 * np.mean(np.array(answers) == digits.numpy()))


def print_plans(
    source: Path, calibration: torch.Tensor, features: torch.Tensor, digits: torch.Tensor
) -> None:
    warnings.simplefilter("ignore")  # the reports have them too
    notes: dict[str, str] = {}
    print(f"{'plan':<25}{'accuracy':>9}{'bytes':>10}{'SQNR':>10}")
    for plan in ["float", *(each.name for each in bitwright.plans() if each.name.startswith("cadence/"))]:
        path = source.with_name(plan.replace("/", "-") + ".onnx")
        report = bitwright.quantize(
            source,
            path,
            plan=plan,
            calib=[{"features": calibration.numpy()}],
            eval=[{"features": features.numpy()}],
            threads=1,
        )
        score = accuracy(path, features, digits)
        print(f"{plan:<25}{score:>8.2f}%{report.output_bytes:>10,}{report.outputs[0].sqnr:>7.1f} dB")
        for warning in report.warnings:
            notes.setdefault(warning, plan)
    print("", *(f"{plan}: {warning}" for warning, plan in notes.items()), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, metavar="DIR", help="the recordings")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="where to leave the ONNX files")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(1)  # the model is too small to gain from more
    features, digits, is_test = load(arguments.data)
    training = features[~is_test]
    print(f"Training on {len(training)} recordings, and testing on {int(is_test.sum())}", flush=True)
    model = train(training, digits[~is_test], arguments.epochs)
    calibration = training[torch.randperm(len(training))[:CALIBRATION_SAMPLES]]
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        export(model, training[:1], folder / "keywords.onnx")
        print_plans(folder / "keywords.onnx", calibration, features[is_test], digits[is_test])


if __name__ == "__main__":
    main()
