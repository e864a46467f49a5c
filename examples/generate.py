#!/usr/bin/env python3
"""Generates text greedily from a decoder with a KV cache.

    python bench/hub_models.py --only gpt2
    python examples/generate.py build/models/gpt2.onnx "The harbour was quiet"

The model's inputs and outputs are named as Hugging Face's exports name them. It may be a merged decoder,
and it may be quantized. The tokenizer comes from `pip install tokenizers`.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

import bitwright

PAST, PRESENT = "past_key_values.", "present."


def empty_cache(declared: bitwright.ValueInfo) -> NDArray[Any]:
    """One layer's keys or values, before any token."""
    _batch, heads, _tokens, size = declared.shape
    if not isinstance(heads, int) or not isinstance(size, int):
        raise ValueError(
            f"{declared.name} must have fixed numbers of heads and values, found {declared.shape}"
        )
    return np.zeros((1, heads, 0, size), np.float16 if declared.type == "tensor(float16)" else np.float32)


def generate(session: bitwright.Session, prompt: Sequence[int]) -> Iterator[int]:
    """The most likely next token, again and again. Only the first run sees more than one token.

    Each run's cache goes back in untouched, so it grows in place: see docs/decoding.md.
    """
    inputs = {value.name: value for value in session.get_inputs()}
    past_names = [name for name in inputs if name.startswith(PAST)]
    wanted = ["logits", *(name.replace(PAST, PRESENT) for name in past_names)]
    cache = [empty_cache(inputs[name]) for name in past_names]
    tokens, seen = list(prompt), 0
    while True:
        total = seen + len(tokens)
        feed = {
            "input_ids": np.array([tokens], np.int64),
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(seen, total, dtype=np.int64)[None],
            "logits_to_keep": np.array([len(tokens) - 1], np.int64),
            "use_cache_branch": np.array([seen > 0]),
            **dict(zip(past_names, cache, strict=True)),
        }
        logits, *cache = session.run(wanted, {name: array for name, array in feed.items() if name in inputs})
        tokens, seen = [int(logits[0, -1].argmax())], total
        yield tokens[0]


def main() -> None:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("prompt")
    parser.add_argument(
        "--tokenizer", default="openai-community/gpt2", help="a Hugging Face repository (GPT-2's)"
    )
    parser.add_argument("--stop", default="<|endoftext|>", help="the token that ends the text (GPT-2's)")
    parser.add_argument("--tokens", type=int, default=40, metavar="N", help="at most this many (40)")
    args = parser.parse_args()

    tokenizer = Tokenizer.from_pretrained(args.tokenizer)
    prompt, stop = tokenizer.encode(args.prompt).ids, tokenizer.token_to_id(args.stop)
    if not prompt:
        parser.error("the prompt is empty")
    tokens = islice(generate(bitwright.Session(args.model), prompt), args.tokens)
    print(tokenizer.decode([*prompt, *takewhile(lambda token: token != stop, tokens)]))


if __name__ == "__main__":
    main()
