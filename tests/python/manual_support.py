"""Reading the manual's pages, and making the files that its examples name."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from support import save
from transformer_support import Net

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


@dataclass
class Block:
    language: str
    text: str
    line: int
    """Of the opening fence."""

    @property
    def needs(self):
        """What a first line of "# Needs ..." names, or None."""
        found = re.match(r"# Needs (.*)", self.text)
        return found and found[1]


def blocks(page):
    text = page.read_text()
    return [Block(*found.groups(), text.count("\n", 0, found.start()) + 1) for found in FENCE.finditer(text)]


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The targets of links and pictures, apart from those on the web."""
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    targets = re.findall(r"\]\(([^)\s]+)\)", text) + re.findall(r'<img src="([^"]+)"', text)
    return [target for target in targets if "://" not in target]


def save_transformer(folder):
    """transformer.onnx is a language model of one block. text/ has passages of several lengths."""
    net, width, words = Net(), 32, 40
    ids = net.input("input_ids", 1, 8, free=[1], value=np.zeros((1, 8), np.int64))
    x = net.Gather(net.constant(net.random(words, width), "embed.weight"), ids)
    normed = net.rms_norm(x, width)
    q, k, v = (net.heads(net.linear(f"layers.0.attn.{name}", normed, width, width), 2, 16) for name in "qkv")
    x = net.Add(x, net.linear("layers.0.attn.out", net.attend(q, k, v), width, width))
    hidden = net.Gelu(net.linear("layers.0.up", net.rms_norm(x, width), width, 2 * width))
    x = net.Add(x, net.linear("layers.0.down", hidden, 2 * width, width))
    net.linear("head", x, width, words)
    net.nodes[-1].output[0] = "logits"
    save(net.model("logits"), folder / "transformer.onnx")
    (folder / "text").mkdir()
    for i in range(16):
        np.savez(
            folder / f"text/{i:02}.npz", input_ids=np.random.default_rng(i).integers(0, words, (1, 8 + i))
        )


def save_classifier(folder):
    """classifier.onnx takes colour images of 224x224, such as those in photos/."""
    net = Net()
    x = net.Conv(net.input("image", 1, 3, 224, 224), net.random(8, 3, 8, 8), strides=[8, 8])
    x = net.Flatten(net.GlobalAveragePool(net.Relu(x)))
    save(net.model(net.linear("head", x, 8, 10)), folder / "classifier.onnx")
    (folder / "photos").mkdir()
    for i in range(2):
        pixels = np.random.default_rng(i).integers(0, 256, (30, 40, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"photos/{i}.jpg")


def make_reader_folder(folder, executable):
    """A clone after scripts/demo.sh, with the files that CONTRIBUTING.md lists standing for the reader's."""
    (folder / "examples").symlink_to(ROOT / "examples")
    (folder / "build/demo").mkdir(parents=True)
    (folder / "build/bitwright").symlink_to(executable)
    for name in ("model.onnx", "calib.npz", "eval.npz"):
        shutil.copy(ROOT / "examples/digits" / name, folder)
    save_transformer(folder)
    save_classifier(folder)
