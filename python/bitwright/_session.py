"""Loading and running a model."""

from __future__ import annotations

import logging
import os
import tempfile
import warnings
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

from . import _core
from ._arrays import Array, to_array, to_tensors

StrPath = str | os.PathLike[str]

# Other types are spelled as NumPy spells them, less the underscore.
_ONNX_TYPE_NAMES = {
    "float32": "float",
    "float64": "double",
    "float4_e2m1fn": "float4e2m1",
    "float8_e8m0fnu": "float8e8m0",
}


@dataclass(frozen=True)
class ValueInfo:
    """A model's input or output, as ONNX Runtime describes it."""

    name: str
    type: str
    """For example "tensor(float)"."""
    shape: list[int | str | None]
    """A free axis is its name, or None."""


@dataclass(frozen=True)
class MemoryStats:
    """The process's memory, and what one session has done to stay within its limit."""

    resident_bytes: int
    """Of the whole process, mapped pages included."""
    peak_bytes: int
    """The most since the process began."""
    limit_bytes: int | None
    free_bytes: int | None
    """Under the limit."""
    evictions: int
    """How often a layer's weights were dropped."""
    reloads: int
    """How often they were made again."""


def memory_limit_bytes(limit: int | str | None) -> int:
    """The library's form of a `memory_limit` argument, in which 0 is no limit."""
    if limit is None:
        return 0
    if isinstance(limit, bool):
        raise TypeError('memory_limit must be a number of bytes, or text such as "128M"')
    return _core.parse_memory_size(str(limit))


def describe(value: _core.ValueInfo) -> ValueInfo:
    element = _ONNX_TYPE_NAMES.get(value.dtype, value.dtype.replace("_", ""))
    return ValueInfo(value.name, f"tensor({element})", value.shape)


def _plan_name(plan: StrPath | None) -> str:
    return "" if plan is None else os.fspath(plan)


def _store_serialized(model: bytes, owner: object) -> str:
    """Returns the path of a nameless file that holds `model` for as long as `owner` lives."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    weakref.finalize(owner, file.close)
    file.write(model)
    file.flush()
    return f"/proc/self/fd/{file.fileno()}"


class Session:
    """A model, loaded and ready to run. Several threads may run one session at once.

    Args:
        model: the path of an ONNX file, or a serialized model.
        threads: 0 uses every core that the process may run on. Results do not depend on it.
        plan: a built-in plan's name or a plan file, applied to a float model as it loads.
            It must need no data.
        memory_limit: a bound on the whole process's resident memory, in bytes or as text such as "2G".
            Weights that do not fit are made again in each run. Results do not depend on it.
        load: if false, the session starts as after `unload`.
    """

    def __init__(
        self,
        model: StrPath | bytes,
        *,
        threads: int = 0,
        plan: StrPath | None = None,
        memory_limit: int | str | None = None,
        load: bool = True,
    ) -> None:
        path = _store_serialized(model, self) if isinstance(model, bytes) else model
        self._session = _core.Session(path, threads, _plan_name(plan), memory_limit_bytes(memory_limit), load)
        self._input_dtypes = {value.name: value.dtype for value in self._session.get_inputs()}
        self._report_plan()

    def _report_plan(self) -> None:
        if summary := self.plan_summary:
            logging.getLogger("bitwright").info("%s", summary)
        for message in self._session.warnings():
            warnings.warn(message, stacklevel=3)

    @property
    def threads(self) -> int:
        return self._session.threads()

    def get_inputs(self) -> list[ValueInfo]:
        return [describe(value) for value in self._session.get_inputs()]

    def get_outputs(self) -> list[ValueInfo]:
        return [describe(value) for value in self._session.get_outputs()]

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, object]) -> list[Array]:
        """Returns the named outputs, or all of them in the model's order if `output_names` is None.

        Inputs are NumPy arrays, anything with DLPack, or nested lists. Arrays must have the model's types.
        """
        outputs = self._session.run(output_names or [], to_tensors(input_feed, self._input_dtypes))
        return [to_array(output) for output in outputs]

    def unload(self) -> None:
        """Frees the weights and activations, once the runs in progress have ended. The plan stays."""
        self._session.unload()

    def load(self) -> None:
        """Makes the weights again from the model's file, with the same bits. A run does this if it has to."""
        self._session.load()

    @property
    def is_loaded(self) -> bool:
        return self._session.is_loaded()

    def set_plan(self, plan: StrPath | None) -> None:
        """Replaces the plan, as if the session had been opened with this one.

        A session that is not loaded stays so. After an error it is as it was.
        """
        self._session.set_plan(_plan_name(plan))
        self._report_plan()

    @property
    def plan_summary(self) -> str:
        """The formats and fidelities that the plan has put to use, as logged under "bitwright"."""
        return self._session.plan_summary()

    def memory_stats(self) -> MemoryStats:
        stats = self._session.memory_stats()
        return MemoryStats(*(getattr(stats, field.name) for field in fields(MemoryStats)))
