"""Loading and running a model."""

from __future__ import annotations

import os
import tempfile
import warnings
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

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


def describe(value: _core.ValueInfo) -> ValueInfo:
    element = _ONNX_TYPE_NAMES.get(value.dtype, value.dtype.replace("_", ""))
    return ValueInfo(value.name, f"tensor({element})", value.shape)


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
    """

    def __init__(self, model: StrPath | bytes, *, threads: int = 0, plan: StrPath | None = None) -> None:
        plan_name = "" if plan is None else os.fspath(plan)
        path = _store_serialized(model, self) if isinstance(model, bytes) else model
        self._session = _core.Session(path, threads, plan_name)
        self._input_dtypes = {value.name: value.dtype for value in self._session.get_inputs()}
        for message in self._session.warnings():
            warnings.warn(message, stacklevel=2)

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
