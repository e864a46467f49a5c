#!/usr/bin/env python3
"""Joins results that bench/speed.py saved. Prints their table, and draws the speeds as an SVG file."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from html import escape
from itertools import groupby
from pathlib import Path

from results import Comparison, Results

# In pixels.
WIDTH, LEFT, LONGEST_BAR, TOP = 720, 200, 340, 48
BAR, GAP = 15, 9
COLOURS = {"ORT": "#2f6fb3", "OpenVINO": "#d9822b"}
OTHER_COLOUR = "#5a9b68"


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style}>{escape(words)}</text>'


def bar(row: Comparison, y: int, unit: float) -> Iterator[str]:
    colour = COLOURS.get(row.peer.name.split()[0], OTHER_COLOUR)
    yield f'<rect x="{LEFT}" y="{y}" width="{row.speed * unit:.1f}" height="{BAR - 2}" fill="{colour}"/>'
    caveat = ", less accurate" if row.verdict == "missed: SQNR" else ""
    yield text(LEFT + max(row.speed, 1) * unit + 6, y + 11, f"{row.speed:.2f}x {row.peer.name}{caveat}")


def draw(results: Results) -> str:
    """The comparisons that have a target, with the instruction set of the first."""
    isa = results.comparisons[0].instruction_set
    rows = [row for row in results.comparisons if row.target is not None and row.instruction_set == isa]
    unit = LONGEST_BAR / max(1, *(row.speed for row in rows))
    parts = [
        text(12, 20, "bitwright's speed, as a multiple of each peer's", ' font-size="14" font-weight="bold"'),
        text(12, 37, f"{results.cpu}, {isa}", ' fill="#666"'),
    ]
    y = TOP
    for work, members in groupby(rows, lambda row: row.work):
        group = list(members)
        parts.append(text(LEFT - 8, y + len(group) * BAR / 2 + 3, work, ' text-anchor="end"'))
        for row in group:
            parts += bar(row, y, unit)
            y += BAR
        y += GAP
    parts.append(f'<path d="M{LEFT + unit:.1f} {TOP - 4}V{y - 4}" stroke="#222" stroke-dasharray="3 3"/>')
    parts.append(text(LEFT + unit, y + 9, "1x", ' text-anchor="middle"'))
    size = f'width="{WIDTH}" height="{y + 18}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#222">'
    )
    return "\n".join([head, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="JSON files; a later one's rows win")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE.svg")
    args = parser.parse_args()
    results = Results.load(args.results)
    results.print()
    if args.output:
        args.output.write_text(draw(results))


if __name__ == "__main__":
    main()
