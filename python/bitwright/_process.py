"""What holds for the whole process."""

from . import _core


def set_threads(threads: int) -> None:
    """Chooses how many threads serve `Quantizer`, `qgemm` and `attention`. A `Session` has its own.

    0, the default, uses every core that the process may run on. Results do not depend on it.
    """
    _core.set_threads(threads)


def get_threads() -> int:
    """How many threads serve `Quantizer`, `qgemm` and `attention`."""
    return _core.get_threads()


def instruction_set() -> str:
    """The kernels in use, such as "avx2": the CPU's best, unless BITWRIGHT_ISA lowers it."""
    return _core.instruction_set()
