"""Loading and running a model."""

from __future__ import annotations

import logging
import os
import tempfile
import warnings
import weakref
from collections.abc import Mapping, Sequence

from . import _core
from ._arrays import Array, to_array, to_tensors
from ._results import MemoryStats, ValueInfo, copy_record, describe

StrPath = str | os.PathLike[str]


def memory_limit_bytes(limit: int | str | None) -> int:
    """The library's form of a `memory_limit` argument, in which 0 is no limit."""
    if limit is None:
        return 0
    if isinstance(limit, bool):
        raise TypeError('memory_limit must be a number of bytes, or text such as "128M"')
    return _core.parse_memory_size(str(limit))


def name_or_path(value: StrPath | None) -> str:
    """The library's form of a plan or a target, in which "" is none."""
    return "" if value is None else os.fspath(value)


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
        self._session = _core.Session(
            path, threads, name_or_path(plan), memory_limit_bytes(memory_limit), load
        )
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
        self._session.set_plan(name_or_path(plan))
        self._report_plan()

    @property
    def plan_summary(self) -> str:
        """The formats and fidelities that the plan has put to use, as logged under "bitwright"."""
        return self._session.plan_summary()

    def memory_stats(self) -> MemoryStats:
        return copy_record(MemoryStats, self._session.memory_stats())
