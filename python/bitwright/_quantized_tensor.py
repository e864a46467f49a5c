"""An array in a number format."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _core
from ._arrays import Array, as_array, dtype_name, float_dtype, numpy_dtype, to_array, to_tensor

if TYPE_CHECKING:
    from ._quantizer import Quantizer

ROWWISE_PARTS = ("data", "scale", "amax_row", "zero_point")
COLUMNWISE_PARTS = ("data_t", "scale_t", "amax_col", "zero_point_t")
PARTS = ROWWISE_PARTS + COLUMNWISE_PARTS
_SAVED_PARTS = ("data", "data_t", "scale", "scale_t")


@dataclass(eq=False, repr=False, kw_only=True)
class QuantizedTensor:
    """An array in a number format.

    Its leading axes are flattened, to give a matrix T[R, C]. The rowwise copy encodes T with blocks along C,
    and the columnwise copy encodes the transpose with blocks along R. Either may be absent. In a built-in
    format, the parts are NumPy arrays; a quantizer of your own may put anything in them.

    Attributes:
        data, data_t: packed codes, as uint8 [R, bytes of a row] and [C, bytes of a column].
        scale, scale_t: the blocks' scales or, without blocks, the tensor's or the rows'.
        amax_row, amax_col: each copy's greatest magnitude, where a scale spans the tensor or a row.
        zero_point, zero_point_t: for asymmetric integers.
        shape, dtype: the original's.
        element_type: such as "e2m1".
        format: such as "nvfp4 block=[16,16]". If None, the quantizer's.
    """

    shape: tuple[int, ...]
    data: Any = None
    scale: Any = None
    data_t: Any = None
    scale_t: Any = None
    amax_row: Any = None
    amax_col: Any = None
    zero_point: Any = None
    zero_point_t: Any = None
    dtype: np.dtype[Any] = field(default_factory=lambda: numpy_dtype("float32"))
    element_type: str | None = None
    format: str | None = None
    quantizer: Quantizer | None = None

    def __post_init__(self) -> None:
        self.shape = tuple(self.shape)
        if not isinstance(self.dtype, np.dtype):
            self.dtype = float_dtype(self.dtype, "dtype")

    def __repr__(self) -> str:
        kind = format_of(self) or type(self.quantizer).__name__
        parts = ", ".join(name for name in PARTS if getattr(self, name) is not None)
        return f"<QuantizedTensor of {self.dtype}{list(self.shape)} in {kind}: {parts or 'empty'}>"

    def dequantize(self, out_dtype: object = None, *, columnwise: bool | None = None) -> Array:
        """The values that one copy stands for, in the original's shape, with any rotation undone.

        By default they are the rowwise copy's if there is one, and have the nominal type.
        """
        dtype = self.dtype if out_dtype is None else float_dtype(out_dtype, "out_dtype")
        if columnwise is None:
            columnwise = self.data is None
        if is_built_in(self):
            return to_array(to_native(self).dequantize(dtype_name(dtype), bool(columnwise)))
        return self._dequantize_by_quantizer(columnwise).reshape(self.shape).astype(dtype, copy=False)

    def _dequantize_by_quantizer(self, columnwise: bool) -> Array:
        if self.quantizer is None:
            raise _core.Error("the quantized tensor has neither a format nor a quantizer")
        alone = copy.copy(self)
        alone.update_usage(rowwise=not columnwise, columnwise=columnwise)
        if not columnwise or self.format is not None:
            return as_array(self.quantizer.dequantize(alone))
        # The quantizer sees it as the rowwise copy of the transpose.
        for row_part, column_part in zip(ROWWISE_PARTS, COLUMNWISE_PARTS, strict=True):
            setattr(alone, row_part, getattr(alone, column_part))
            setattr(alone, column_part, None)
        alone.shape = (math.prod(self.shape[-1:]), math.prod(self.shape[:-1]))
        return as_array(self.quantizer.dequantize(alone)).reshape(alone.shape).T

    def update_usage(self, rowwise: bool, columnwise: bool) -> None:
        """Drops the copies that are not wanted, and makes a missing one from the other.

        That is exact only under scales by tensor or by square tile, and an error otherwise.
        """
        if not rowwise and not columnwise:
            raise _core.Error("a quantized tensor needs a copy: pass rowwise=True or columnwise=True")
        for name, is_wanted, parts in (
            ("rowwise", rowwise, ROWWISE_PARTS),
            ("columnwise", columnwise, COLUMNWISE_PARTS),
        ):
            if is_wanted and getattr(self, parts[0]) is None:
                self._make_copy(name, parts)
        for part in (() if rowwise else ROWWISE_PARTS) + (() if columnwise else COLUMNWISE_PARTS):
            setattr(self, part, None)

    def _make_copy(self, name: str, parts: Sequence[str]) -> None:
        if format_of(self) is None:
            maker = type(self.quantizer).__name__
            raise _core.Error(
                f"the {name} copy is missing; {maker}.quantize must fill {parts[0]} when {name}=True"
            )
        native = to_native(self)
        native.update_usage(True, True)
        made = from_native(native, None)
        for part in parts:
            setattr(self, part, getattr(made, part))

    def prepare_for_saving(self) -> list[Any]:
        """Hands over [data, data_t, scale, scale_t], and empties those fields."""
        saved = [getattr(self, part) for part in _SAVED_PARTS]
        self.data = self.data_t = self.scale = self.scale_t = None
        return saved

    def restore_from_saved(self, saved: Sequence[Any]) -> list[Any]:
        """Takes the first four entries back, and returns the rest."""
        if len(saved) < len(_SAVED_PARTS):
            raise _core.Error(f"expected data, data_t, scale and scale_t; found {len(saved)} entries")
        self.data, self.data_t, self.scale, self.scale_t, *rest = saved
        return rest

    def to_tiles(self) -> Array:
        """The rowwise copy as a Tenstorrent card stores it: uint8 [tiles, bytes of a tile]."""
        return to_array(to_native(self).to_tiles())


def format_of(tensor: QuantizedTensor) -> str | None:
    return tensor.format or (None if tensor.quantizer is None else tensor.quantizer.format)


def is_built_in(tensor: QuantizedTensor) -> bool:
    """Whether the library alone can decode it."""
    quantizer = tensor.quantizer
    return format_of(tensor) is not None and (quantizer is None or not quantizer._overrides("dequantize"))


def to_native(tensor: QuantizedTensor) -> _core.QuantizedTensor:
    """Shares the parts' memory."""
    parts = [None if (part := getattr(tensor, name)) is None else to_tensor(part) for name in PARTS]
    return _core.QuantizedTensor(parts, tensor.shape, dtype_name(tensor.dtype), format_of(tensor) or "")


def from_native(native: _core.QuantizedTensor, quantizer: Quantizer | None) -> QuantizedTensor:
    parts = {
        name: to_array(part) for name, part in zip(PARTS, native.parts(), strict=True) if part is not None
    }
    return QuantizedTensor(
        shape=tuple(native.shape),
        dtype=numpy_dtype(native.dtype),
        element_type=native.element_type,
        format=native.format,
        quantizer=quantizer,
        **parts,
    )
