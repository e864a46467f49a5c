#!/usr/bin/env python3
"""Trains a small transformer on the bytes of a text file, in float32 and in each low-precision recipe.

Every run starts from the same weights and sees the same batches. The end of the text is held out. The output
folder gets a checkpoint for each run, and losses.svg. With --resume, a run goes on from its checkpoint, bit
for bit as if it had never stopped.
"""

from __future__ import annotations

import argparse
import math
import time
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import torch
from loss_plot import Curve, plot_losses
from torch import nn
from torch.nn import functional

import bitwright
import bitwright.torch

RECIPES = ["fp32", "fp8-current", "fp8-delayed", "fp8-blockwise", "mxfp8", "nvfp4"]
VOCABULARY = 256
HEAD_SIZE = 32
HELD_OUT_SHARE = 0.05


@dataclass(frozen=True)
class Settings:
    """A checkpoint can be resumed only under the settings that wrote it."""

    width: int = 128
    layers: int = 2
    context: int = 64
    batch: int = 16
    steps: int = 800
    learning_rate: float = 4e-3
    evaluations: int = 8
    seed: int = 0


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.ffn_norm = nn.LayerNorm(width)
        self.ffn = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.ffn(self.ffn_norm(x))


class LanguageModel(nn.Module):  # type: ignore[misc]
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, settings.width)
        nn.init.normal_(self.tokens.weight, std=0.1)
        self.positions = nn.Parameter(0.1 * torch.randn(settings.context, settings.width))
        self.blocks = nn.Sequential(*(Block(settings.width) for _ in range(settings.layers)))
        self.norm = nn.LayerNorm(settings.width)
        self.head = nn.Linear(settings.width, VOCABULARY)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """The mean loss in predicting each byte of each window from those before it."""
        logits = self.head(self.norm(self.blocks(self.tokens(windows[:, :-1]) + self.positions)))
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


class Corpus:
    def __init__(self, path: Path, settings: Settings) -> None:
        text = torch.tensor(list(path.read_bytes()), dtype=torch.int64)
        window = settings.context + 1
        held_out = int(len(text) * HELD_OUT_SHARE)
        if held_out < window:
            raise SystemExit(f"{path} is too short: it needs {math.ceil(window / HELD_OUT_SHARE)} bytes")
        self.settings = settings
        self.training = text[:-held_out].unfold(0, window, 1)
        self.validation = text[-held_out:].unfold(0, window, settings.context)

    def batch(self, step: int) -> torch.Tensor:
        """It depends on the seed and the step alone, so a checkpoint needs no generator's state."""
        generator = torch.Generator().manual_seed(self.settings.seed * 1_000_003 + step)
        return self.training[torch.randint(len(self.training), (self.settings.batch,), generator=generator)]


class Run:
    """One recipe's training."""

    def __init__(self, recipe: str, settings: Settings) -> None:
        torch.manual_seed(settings.seed)
        self.model = LanguageModel(settings)
        if recipe != "fp32":
            bitwright.torch.convert(self.model, recipe, exclude=["head"])
        self.optimizer = torch.optim.AdamW(self.model.parameters(), betas=(0.9, 0.95), fused=True)
        self.settings = settings
        self.losses: list[float] = []
        self.validation: Curve = []

    def learning_rate(self, step: int) -> float:
        """A short warm-up, and then a straight line down to zero."""
        progress = (step + 0.5) / self.settings.steps
        return self.settings.learning_rate * min(progress / 0.05, (1 - progress) / 0.95)

    def step(self, corpus: Corpus) -> None:
        step = len(self.losses)
        self.optimizer.param_groups[0]["lr"] = self.learning_rate(step)
        self.optimizer.zero_grad()
        loss = self.model(corpus.batch(step))
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.losses.append(loss.item())

    def evaluate(self, corpus: Corpus) -> float:
        """The held-out loss, with the layers quantized as they are in training."""
        with torch.no_grad():
            batches = corpus.validation.split(self.settings.batch)
            total: float = sum(self.model(batch).item() * len(batch) for batch in batches)
        return total / len(corpus.validation)

    def save(self, path: Path) -> None:
        checkpoint = {
            "settings": asdict(self.settings),
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "losses": self.losses,
            "validation": self.validation,
        }
        partial = path.with_suffix(".partial")
        torch.save(checkpoint, partial)
        partial.replace(path)

    def load(self, path: Path) -> None:
        checkpoint = torch.load(path)
        if checkpoint["settings"] != asdict(self.settings):
            raise SystemExit(f"{path} was written under other settings: {checkpoint['settings']}")
        self.model.load_state_dict(checkpoint["model"])
        self.optimizer.load_state_dict(checkpoint["optimizer"])
        self.losses, self.validation = checkpoint["losses"], checkpoint["validation"]


def train(recipe: str, corpus: Corpus, arguments: argparse.Namespace) -> Curve:
    settings = corpus.settings
    run = Run(recipe, settings)
    path = arguments.output / f"{recipe}.pt"
    if arguments.resume and path.exists():
        run.load(path)
    last = min(arguments.stop_at or settings.steps, settings.steps)
    interval = math.ceil(settings.steps / settings.evaluations)
    start = time.process_time()
    for done in range(len(run.losses) + 1, last + 1):
        run.step(corpus)
        is_evaluated = done % interval == 0 or done == settings.steps
        if is_evaluated:
            run.validation.append((done, run.evaluate(corpus)))
            print(
                f"{recipe}, step {done}: training {run.losses[-1]:.4f}, "
                f"validation {run.validation[-1][1]:.4f}, {time.process_time() - start:.0f} s of CPU",
                flush=True,
            )
        if is_evaluated or done == last:
            run.save(path)
    return run.validation


def parse_arguments(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("-o", "--output", type=Path, default=Path("language-model"))
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("--resume", action="store_true", help="go on from the output folder's checkpoints")
    parser.add_argument("--stop-at", type=int, metavar="STEP", help="save a checkpoint there, and stop")
    parser.add_argument("--threads", type=int, default=1)
    for field in fields(Settings):
        flag = "--" + field.name.replace("_", "-")
        parser.add_argument(
            flag, type=type(field.default), default=field.default, help="default: %(default)s"
        )
    arguments = parser.parse_args(words)
    if not arguments.text.is_file():
        parser.error(f"there is no file {arguments.text}")
    if arguments.width % HEAD_SIZE != 0:
        parser.error(f"--width must be a multiple of {HEAD_SIZE}")
    for name in ("width", "layers", "context", "batch", "steps", "evaluations", "threads"):
        if getattr(arguments, name) < 1:
            parser.error(f"--{name} must be at least 1")
    return arguments


def main(words: list[str] | None = None) -> None:
    arguments = parse_arguments(words)
    torch.set_num_threads(arguments.threads)
    bitwright.set_threads(arguments.threads)
    settings = Settings(**{field.name: getattr(arguments, field.name) for field in fields(Settings)})
    corpus = Corpus(arguments.text, settings)
    arguments.output.mkdir(parents=True, exist_ok=True)
    curves = {recipe: curve for recipe in arguments.recipes if (curve := train(recipe, corpus, arguments))}
    if not curves:
        return
    (arguments.output / "losses.svg").write_text(plot_losses(curves))
    first = next(iter(curves))
    print(f"\n{'recipe':14} validation loss  above {first}")
    for recipe, curve in curves.items():
        print(f"{recipe:14} {curve[-1][1]:15.4f}  {curve[-1][1] / curves[first][-1][1] - 1:+.2%}")


if __name__ == "__main__":
    main()
