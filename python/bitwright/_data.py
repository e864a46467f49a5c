"""The forms that calibration and evaluation data may take."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from . import _core
from ._arrays import Array, to_tensors
from ._session import StrPath


@runtime_checkable
class DataReader(Protocol):
    """ONNX Runtime's CalibrationDataReader."""

    def get_next(self) -> Mapping[str, object] | None: ...


Batch = Mapping[str, object] | Array
Data = StrPath | Batch | Iterable[Batch] | DataReader


@dataclass(frozen=True, kw_only=True)
class ImageOptions:
    """How image files become a model's input: resize, crop the centre, scale to 0..1, normalize."""

    resize: int = 0
    """The shorter side, in pixels; 0 uses the crop's size."""
    crop: int = 0
    """The side of the square; 0 takes height and width from the model."""
    mean: float | Sequence[float] = ()
    """One value, or one for each channel."""
    deviation: float | Sequence[float] = ()
    """One value, or one for each channel."""


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or hasattr(value, "__dlpack__")


def _holds_numbers(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_holds_numbers, value[:1]))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in "OSUTMm" and value.dtype.names is None
    return value is not None and not isinstance(value, str | bytes | os.PathLike | Mapping)


def _columns(batch: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    """Data loaders pass on columns such as file names, which no model of ours takes."""
    for name in batch:
        try:
            value = batch[name]
        except ValueError:  # what np.load returns refuses an array of Python objects only now
            continue
        if _holds_numbers(value):
            yield name, value


def _to_batch(batch: object) -> dict[str, _core.Tensor]:
    if _is_array(batch):
        batch = {"arr_0": batch}  # the library gives an array of this name to a model's only input
    elif isinstance(batch, Mapping):
        batch = dict(_columns(batch))
    return to_tensors(batch, {})


def to_data(data: Data, images: ImageOptions | None) -> _core.Data:
    if isinstance(data, str | os.PathLike):
        images = images or ImageOptions()
        mean, deviation = np.ravel(images.mean).tolist(), np.ravel(images.deviation).tolist()
        return _core.Data.from_path(data, images.resize, images.crop, mean, deviation)
    if isinstance(data, Mapping) or _is_array(data):
        return _core.Data.from_batches([_to_batch(data)])
    if isinstance(data, list | tuple):
        return _core.Data.from_batches([_to_batch(batch) for batch in data])
    source = iter(data.get_next, None) if isinstance(data, DataReader) else data
    batches = map(_to_batch, source)
    return _core.Data.from_function(lambda: next(batches, None))
