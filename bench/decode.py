#!/usr/bin/env python3
"""A small decoder in 4 bits beside llama.cpp's Q4_0: reading a prompt, generating, and perplexity.

Both read a prompt in one call and compute only its last token's logits, and both keep the tied output layer
in 8 bits. The two take turns, and llama.cpp's time is that of its fastest settings for each row. Ours is
taken around Session.run, from Python. docs/decoding.md says how to get llama.cpp's programs.
"""

from __future__ import annotations

import argparse
import json
import math
import re
import shlex
import shutil
import statistics
import subprocess
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import decoders
import models
import numpy as np
from report import cpu_name, note
from results import Comparison, Results, Side
from samples import Array

import bitwright

WINDOW = 512  # tokens; llama-perplexity scores the second half of each
LLAMA_SETTINGS = ["-fa 0", "-fa 1"]


@dataclass(frozen=True)
class Work:
    title: str
    depth: int  # tokens in the cache beforehand
    prompt: int
    generated: int
    target: float | None


WORKS = {
    "prompt": Work("prompt of 512", 0, 512, 0, 1.25),
    "generation": Work("128 new tokens", 0, 0, 128, 1.0),
    "long": Work("64 new tokens after 1024", 1024, 0, 64, None),
}


class Decoder:
    def __init__(self, path: Path, threads: int) -> None:
        self._session = bitwright.Session(path, threads=threads)
        pasts = [value for value in self._session.get_inputs() if value.name.startswith("past")]
        self._past_names = [value.name for value in pasts]
        shapes = [[size if isinstance(size, int) else 0 for size in value.shape[1:]] for value in pasts]
        self.empty_cache: list[Array] = [np.zeros((1, *shape), np.float32) for shape in shapes]

    def read(
        self, tokens: Sequence[int], cache: list[Array], kept: Sequence[int]
    ) -> tuple[Array, list[Array]]:
        """The logits at the positions `kept` among `tokens`, and the longer cache."""
        seen = cache[0].shape[2]
        feed = {
            "input_ids": np.array([tokens], np.int64),
            "attention_mask": np.ones((1, seen + len(tokens)), np.int64),
            "position_ids": np.arange(seen, seen + len(tokens))[None],
            "logits_to_keep": np.array(kept, np.int64),
        }
        logits, *present = self._session.run(None, feed | dict(zip(self._past_names, cache, strict=True)))
        return logits[0], present

    def seconds(self, work: Work) -> float:
        """On random tokens, as llama-bench does."""
        tokens = (
            np.random.default_rng(0).integers(1000, size=work.depth + work.prompt + work.generated).tolist()
        )
        cache = self.read(tokens[: work.depth], self.empty_cache, [0])[1] if work.depth else self.empty_cache
        start = time.perf_counter()
        if work.prompt:
            self.read(tokens[work.depth :], cache, [work.prompt - 1])
        for token in tokens[work.depth + work.prompt :]:
            cache = self.read([token], cache, [0])[1]
        return time.perf_counter() - start

    def perplexity(self, tokens: Sequence[int], windows: int) -> float:
        losses = []
        kept = range(WINDOW // 2, WINDOW - 1)
        for start in range(0, windows * WINDOW, WINDOW):
            window = tokens[start : start + WINDOW]
            logits = self.read(window, self.empty_cache, kept)[0]
            logits -= logits.max(axis=1, keepdims=True)
            right = logits[np.arange(len(kept)), window[WINDOW // 2 + 1 :]]
            losses.append(np.log(np.exp(logits).sum(axis=1)) - right)
        return math.exp(np.mean(losses, dtype=np.float64))


class Llama:
    def __init__(self, folder: Path | None, threads: int) -> None:
        self._folder, self._threads = folder, threads

    def run(self, program: str, *arguments: object) -> subprocess.CompletedProcess[str]:
        path = shutil.which(program, path=self._folder)
        if path is None:
            raise SystemExit(f"{program} is not in {self._folder or 'PATH'}; see docs/decoding.md")
        done = subprocess.run([path, *map(str, arguments)], capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise SystemExit(f"{program} failed:\n{done.stderr[-2000:]}")
        return done

    def seconds(self, model: Path, work: Work, settings: str) -> float:
        sizes = ["-d", work.depth, "-p", work.prompt, "-n", work.generated]
        options = ["-m", model, "-t", self._threads, "-r", 1, "-o", "json", *sizes, *shlex.split(settings)]
        (result,) = json.loads(self.run("llama-bench", *options).stdout)
        return float(result["avg_ns"]) / 1e9

    def perplexity(self, model: Path, text: Path, windows: int) -> tuple[float, str]:
        """With the instruction sets that its build uses."""
        sizes = ["-c", WINDOW, "-b", WINDOW, "--chunks", windows]
        done = self.run("llama-perplexity", "-m", model, "-t", self._threads, "-f", text, *sizes)
        log = done.stdout + done.stderr
        features = " ".join(re.findall(r"\b(AVX\w*|NEON|DOTPROD|MATMUL_INT8) = 1", log))
        return float(re.findall(r"Final estimate: PPL = ([\d.]+)", log)[0]), features or "no AVX or NEON"

    def tokens(self, model: Path, text: Path) -> list[int]:
        return list(
            json.loads(self.run("llama-tokenize", "-m", model, "-f", text, "--ids", "--no-escape").stdout)
        )


@dataclass
class Files:
    source: Path
    ours: Path
    theirs: Path


def prepare(llama: Llama, scratch: Path, args: argparse.Namespace) -> Files:
    stem = args.models / args.model.split("/")[-1]
    source = decoders.cached(Path(f"{stem}.onnx"), lambda path: decoders.export_onnx(args.model, path))

    def write_q4_0(path: Path) -> None:
        decoders.write_gguf(args.model, path.with_name("f32.gguf"))
        llama.run("llama-quantize", path.with_name("f32.gguf"), path, "Q4_0")

    def write_int4(path: Path) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of the logits' SQNR; perplexity is the measure here
            bitwright.quantize(source, path, plan="int4", threads=args.threads)

    ours = decoders.cached(args.quantized or scratch / "int4.onnx", write_int4)
    return Files(source, ours, decoders.cached(Path(f"{stem}.q4_0.gguf"), write_q4_0))


def compare_perplexity(llama: Llama, files: Files, scratch: Path, args: argparse.Namespace) -> str:
    """Our tokens are those that llama.cpp makes of the text."""
    text = scratch / "text.txt"
    whole = (args.data / "wikitext2" / "valid.txt").read_text(encoding="utf-8")
    text.write_text(whole[: 8 * WINDOW * (args.windows + 1)], encoding="utf-8")
    theirs, features = llama.perplexity(files.theirs, text, args.windows)
    tokens = llama.tokens(files.theirs, text)
    ours = Decoder(files.ours, args.threads).perplexity(tokens, args.windows)
    line = f"Perplexity on {args.windows} windows of {WINDOW} tokens: ours {ours:.2f}, llama.cpp {theirs:.2f}"
    if args.float:
        line += f", float {Decoder(files.source, args.threads).perplexity(tokens, args.windows):.2f}"
    return f"{line}. llama.cpp was built with {features}."


def side(name: str, seconds: list[float]) -> Side:
    return Side(name, 1000 * min(seconds), 1000 * statistics.median(seconds))


def race(llama: Llama, decoder: Decoder, model: Path, work: Work, args: argparse.Namespace) -> Comparison:
    ours: list[float] = []
    theirs: dict[str, list[float]] = defaultdict(list)
    decoder.seconds(Work("warming up", 0, work.prompt, min(work.generated, 2), None))
    for _ in range(args.rounds):
        ours.append(decoder.seconds(work))
        for settings in args.llama_settings:
            theirs[settings].append(llama.seconds(model, work, settings))
    note(f"{work.title}: ours {ours}, llama.cpp {dict(theirs)}")
    return Comparison(
        f"{args.model.split('/')[-1]} in 4 bits, {work.title}",
        bitwright.instruction_set(),
        side("bitwright", ours),
        side("llama.cpp Q4_0", min(theirs.values(), key=min)),
        work.target,
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--llama", type=Path, metavar="DIR", help="llama.cpp's programs (default: PATH)")
    parser.add_argument(
        "--llama-settings", nargs="+", default=LLAMA_SETTINGS, metavar="OPTIONS", help="each is tried"
    )
    parser.add_argument("--model", default=decoders.SMOLLM2, help="a repository of SmolLM2's family")
    parser.add_argument("--quantized", type=Path, metavar="FILE", help="keep our file here, and use it again")
    parser.add_argument("--only", nargs="*", choices=WORKS, default=list(WORKS), help="the rows to time")
    parser.add_argument("--data", type=Path, metavar="DIR", help="with wikitext2/valid.txt, for perplexity")
    parser.add_argument("--windows", type=int, default=16, metavar="N")
    parser.add_argument("--float", action="store_true", help="the float model's perplexity too")
    parser.add_argument("--rounds", type=int, default=3, metavar="N")
    parser.add_argument("--threads", type=int, default=2, metavar="N")
    parser.add_argument("--save", type=Path, metavar="FILE", help="the results, as JSON")
    models.add_folder_option(parser)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    llama = Llama(args.llama, args.threads)
    notes = [f"Decoding: {args.threads} threads, the best (and the median) of {args.rounds} turns."]
    with tempfile.TemporaryDirectory() as scratch:
        files = prepare(llama, Path(scratch), args)
        decoder = Decoder(files.ours, args.threads)
        rows = [race(llama, decoder, files.theirs, WORKS[name], args) for name in args.only]
        if args.data is not None:
            notes.append(compare_perplexity(llama, files, Path(scratch), args))
    results = Results(cpu_name(), notes, rows)
    results.print()
    if args.save is not None:
        results.save(args.save)


if __name__ == "__main__":
    main()
