#!/usr/bin/env python3
"""Reads assembly, and lists the instructions of the longest inner loops that hold a given one.

For kernels that cannot be timed here. A loop that touches the stack has run out of registers:

    g++ -std=c++20 -O2 -Isrc -Iinclude -S -o - src/kernels/gemm/kernel_avx_vnni.cc |
        scripts/inner_loops.py vpdp
"""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator


def inner_loops(lines: Iterable[str]) -> Iterator[list[str]]:
    """Runs of instructions from a label to a jump back to it."""
    label = None
    body: list[str] = []
    for line in lines:
        if found := re.match(r"(\.L\w+):", line):
            label, body = found[1], []
        elif re.match(r"\s+[a-z{]", line):
            body.append(line.replace("{vex}", "").strip())
            if body[-1].split()[-1] == label:
                yield body
                label, body = None, []


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    loops = [loop for loop in inner_loops(sys.stdin) if any(sys.argv[1] in line for line in loop)]
    for loop in sorted(loops, key=len, reverse=True)[:3]:
        counts = Counter(line.split()[0] for line in loop)
        stack = sum(bool(re.search(r"\(%r[sb]p\)|\[sp\b", line)) for line in loop)
        listed = ", ".join(f"{count} {name}" for name, count in counts.most_common())
        print(f"{len(loop)} instructions, {stack} on the stack: {listed}")


if __name__ == "__main__":
    main()
