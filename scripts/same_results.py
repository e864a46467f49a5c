#!/usr/bin/env python3
"""Fails unless two .npz files of float32 results agree: same_results.py PLAN EXPECTED ACTUAL.

Floats are rounded differently from CPU to CPU. In a quantized model that moves a few values to the next code.
"""

import math
import sys
import zipfile
from array import array

LEAST_SQNR = {"float": 100, "int16": 70}  # dB
LEAST_SQNR_OF_BYTES = 50


def read_floats(path: str) -> list[float]:
    values = array("f")
    with zipfile.ZipFile(path) as archive:
        for name in sorted(archive.namelist()):
            values.frombytes(archive.read(name).partition(b"\n")[2])  # the header ends with a new line
    return list(values)


def main() -> None:
    plan, *paths = sys.argv[1:]
    expected, actual = map(read_floats, paths)
    noise = sum((want - got) ** 2 for want, got in zip(expected, actual, strict=True))
    signal = sum(want**2 for want in expected)
    sqnr = 10 * math.log10(signal / noise) if noise != 0 else math.inf
    print(f"{plan}: {len(expected)} results agree to {sqnr:.0f} dB")
    sys.exit(0 if signal > 0 and sqnr >= LEAST_SQNR.get(plan, LEAST_SQNR_OF_BYTES) else 1)


if __name__ == "__main__":
    main()
