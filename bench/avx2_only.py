"""Holding every runtime in a process to AVX2, on a CPU that has more."""

from __future__ import annotations

import ctypes
import os
import subprocess
from pathlib import Path

from report import cpu_field


def is_needed() -> bool:
    return bool({"avx512f", "avx_vnni"} & set(cpu_field("flags").split()))


def environment(folder: Path) -> dict[str, str]:
    """For a new process. Builds avx2_only.c into `folder`."""
    source = Path(__file__).with_suffix(".c")
    library = folder.resolve() / "avx2_only.so"
    if not library.exists() or library.stat().st_mtime < source.stat().st_mtime:
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["cc", "-O1", "-shared", "-fPIC", source, "-o", library], check=True)
    return os.environ | {"LD_PRELOAD": str(library), "BITWRIGHT_ISA": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}


def is_loaded() -> bool:
    return hasattr(ctypes.CDLL(None), "avx2_only_answers")


def answers() -> int:
    """How many CPUID instructions have been answered for this process. With none, nothing is hidden."""
    return ctypes.c_long.in_dll(ctypes.CDLL(None), "avx2_only_answers").value if is_loaded() else 0
