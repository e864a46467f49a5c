"""Quantizing arrays, and multiplying them."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import _core
from ._arrays import (
    Array,
    as_floats,
    as_writable,
    dtype_name,
    float_dtype,
    is_dense,
    to_array,
    to_tensor,
    to_view,
)
from ._quantized_tensor import PARTS, QuantizedTensor, format_of, from_native, is_built_in, to_native

_GEMM_TYPES = dict(_core.GemmType.__members__)
# Whether each type of GEMM reads its operands' columnwise copies.
_READS_COLUMNWISE = {"fprop": (False, False), "dgrad": (False, True), "wgrad": (True, True)}


class MissingMethodError(_core.Error, NotImplementedError):
    """A quantizer of the user's lacks a method that is needed."""


@dataclass(frozen=True, kw_only=True)
class DelayedScaling:
    """A tensor's scale comes from the maxima of earlier steps, not from its own.

    Attributes:
        history: how many steps are remembered.
        amax_rule: "max" of them, or "most_recent".
        margin: powers of two that are left free above the maximum.
    """

    history: int = 1024
    amax_rule: str = "max"
    margin: int = 0


def _native_delayed(delayed: DelayedScaling | None) -> _core.DelayedScaling | None:
    if delayed is None:
        return None
    if not isinstance(delayed, DelayedScaling):
        raise TypeError(f"delayed must be a DelayedScaling or None; found {delayed!r}")
    if delayed.amax_rule not in _core.AmaxRule.__members__:
        raise _core.Error(f'amax_rule must be "max" or "most_recent"; found {delayed.amax_rule!r}')
    return _core.DelayedScaling(delayed.history, _core.AmaxRule[delayed.amax_rule], delayed.margin)


def _native_option(key: str, value: object) -> object:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple) and all(isinstance(entry, int | np.integer) for entry in value):
        return [operator.index(entry) for entry in value]
    raise _core.Error(f"{key} must be a number, a string or a boolean; found {value!r}")


class Quantizer:
    """Encodes float32, bfloat16 and float16 arrays in a number format.

    For a quantizer of your own, subclass this and define `quantize`, and `qgemm` or `dequantize`. With a
    built-in format, a subclass inherits all three.

    Args:
        format: a name that `bitwright.formats()` lists, or a spelling such as "nvfp4 block=[16,16]".
        rowwise, columnwise: which copies `quantize` and `make_empty` make. They can be changed later.
        delayed: take the scale from earlier steps, which `update_scale` ends.
        options: the keys of a plan's format table. Here `hadamard` rotates the columnwise copy only.

    Attributes:
        frozen: delayed scaling records nothing, as in evaluation.
    """

    # These serve a subclass that does not call __init__.
    rowwise = True
    columnwise = True
    frozen = False
    _delayed: DelayedScaling | None = None
    _native: _core.Quantizer | None = None

    def __init__(
        self,
        format: str | None = None,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
        delayed: DelayedScaling | None = None,
        **options: object,
    ) -> None:
        if not rowwise and not columnwise:
            raise _core.Error("a quantizer must make a copy: pass rowwise=True or columnwise=True")
        self.rowwise = rowwise
        self.columnwise = columnwise
        self._delayed = delayed
        if format is None:
            if options or delayed or type(self) is Quantizer:
                raise _core.Error('pass the name of a format, such as "mxfp4"')
            return
        native_options = {key: _native_option(key, value) for key, value in options.items()}
        self._native = _core.Quantizer(format, native_options, _native_delayed(delayed))

    @property
    def format(self) -> str | None:
        """The name, with the options that differ from its own. None without a built-in format."""
        return None if self._native is None else self._native.format()

    def __repr__(self) -> str:
        settings = [repr(self.format), f"rowwise={self.rowwise}", f"columnwise={self.columnwise}"]
        if self._delayed is not None:
            settings.append(f"delayed={self._delayed}")
        return f"{type(self).__name__}({', '.join(settings)})"

    def __getstate__(self) -> dict[str, Any]:
        if self._native is None:
            return vars(self).copy()
        return vars(self) | {"_native": (self._native.format(), Quantizer.state_dict(self))}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        if "_native" in attributes:
            format, state = attributes["_native"]
            self._native = _core.Quantizer(format, {}, _native_delayed(self._delayed))
            Quantizer.load_state_dict(self, state)

    def _overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Quantizer, method)

    def _built_in(self, method: str) -> _core.Quantizer:
        if self._native is None:
            raise MissingMethodError(
                f"{type(self).__name__} has no built-in format, and does not define {method}"
            )
        return self._native.with_flags(bool(self.rowwise), bool(self.columnwise), bool(self.frozen))

    def quantize(self, x: object) -> QuantizedTensor:
        """`x` is a NumPy or DLPack array of any shape and strides."""
        return from_native(self._built_in("quantize").quantize(to_view(x)), self)

    def update_quantized(self, x: object, target: QuantizedTensor) -> QuantizedTensor:
        """Overwrites the copies that `target` has, in place, and returns it.

        It must have x's shape and this format.
        """
        native = self._built_in("update_quantized")
        parts = {
            name: as_writable(part, name) for name in PARTS if (part := getattr(target, name)) is not None
        }
        if self._overrides("quantize"):
            _overwrite(parts, target, self.quantize(x))
        elif all(map(is_dense, parts.values())):
            native.update_quantized(to_view(x), to_native(target))
        else:
            raise _core.Error("only dense parts can be updated in place; make the tensor with make_empty")
        return target

    def make_empty(self, shape: Sequence[int], dtype: object = "float32") -> QuantizedTensor:
        """Zeros, for `update_quantized` to fill."""
        native = self._built_in("make_empty")
        return from_native(native.make_empty(tuple(shape), dtype_name(float_dtype(dtype, "dtype"))), self)

    def calibrate(self, x: object) -> None:
        """Records what `quantize` would, and encodes nothing. Only delayed scaling has anything to record."""
        self._built_in("calibrate").calibrate(to_view(x))

    def dequantize(self, tensor: QuantizedTensor) -> Array:
        """Floats, from `data` and `scale`.

        A subclass without a format is given its columnwise copies as the rowwise copies of the transpose.
        """
        if format_of(tensor) is None:
            raise MissingMethodError(
                f"{type(self).__name__} has no built-in format, and does not define dequantize; "
                "a product needs that or its own qgemm"
            )
        return to_array(to_native(tensor).dequantize("float32", tensor.data is None))

    def qgemm(
        self,
        a: QuantizedTensor,
        b: QuantizedTensor,
        gemm_type: str = "fprop",
        bias: object = None,
        out: object = None,
        accumulate: bool = False,
        out_dtype: object = None,
        use_split_accumulator: bool = True,
    ) -> Any:
        """What `bitwright.qgemm` calls, with keywords for all but the operands.

        If either operand has no built-in format, both are dequantized, and multiplied in float32.
        """
        return _built_in_qgemm(a, b, gemm_type, bias, out, accumulate, out_dtype, use_split_accumulator)

    def from_tiles(self, tiles: object, shape: Sequence[int]) -> QuantizedTensor:
        """The inverse of `QuantizedTensor.to_tiles`. `tiles` is an array, or bytes."""
        if isinstance(tiles, bytes | bytearray | memoryview):
            tiles = np.frombuffer(tiles, np.uint8)
        return from_native(self._built_in("from_tiles").from_tiles(to_tensor(tiles), tuple(shape)), self)

    def update_scale(self) -> None:
        """Ends a step of delayed scaling.

        The maximum recorded since the last call joins the history, and sets the scale. With none recorded,
        nothing changes.
        """
        if self._native is not None:
            self._native.update_scale()

    def state_dict(self) -> dict[str, Array]:
        """What later results depend on.

        That is "draws" for stochastic rounding, and "encode_scale", "amax_history" and "step_amax" for
        delayed scaling.
        """
        if self._native is None:
            return {}
        return {name: to_array(value) for name, value in self._native.state_dict().items()}

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        if self._native is not None or state:
            tensors = {name: to_tensor(value) for name, value in state.items()}
            self._built_in("load_state_dict").load_state_dict(tensors)


def _overwrite(parts: Mapping[str, Array], target: QuantizedTensor, fresh: QuantizedTensor) -> None:
    is_alike = (fresh.shape, format_of(fresh)) == (target.shape, format_of(target))
    if not is_alike or not {"data", "data_t"} & set(parts) or any(getattr(fresh, n) is None for n in parts):
        raise _core.Error(f"cannot update {target} from {fresh}; call quantize instead")
    for name, part in parts.items():
        part[...] = getattr(fresh, name)


def _check_product(a: object, b: object, gemm_type: str, out: object, accumulate: bool) -> None:
    for operand in (a, b):
        if not isinstance(operand, QuantizedTensor):
            raise TypeError(f"qgemm takes what Quantizer.quantize returns; found {type(operand).__name__}")
    if gemm_type not in _GEMM_TYPES:
        raise _core.Error(f'gemm_type must be "fprop", "dgrad" or "wgrad"; found {gemm_type!r}')
    if accumulate and out is None:
        raise _core.Error("accumulate needs an array to add to; pass out")


def _in_float32(tensor: QuantizedTensor, columnwise: bool) -> QuantizedTensor:
    values = tensor.dequantize("float32", columnwise=columnwise)
    floats = Quantizer("f32", rowwise=not columnwise, columnwise=columnwise).quantize(values)
    if dtype_name(tensor.dtype) != "float64":
        floats.dtype = tensor.dtype
    return floats


def _built_in_qgemm(
    a: QuantizedTensor,
    b: QuantizedTensor,
    gemm_type: str,
    bias: object,
    out: object,
    accumulate: bool,
    out_dtype: object,
    use_split_accumulator: bool,
) -> Any:
    _check_product(a, b, gemm_type, out, accumulate)
    if not (is_built_in(a) and is_built_in(b)):
        a, b = map(_in_float32, (a, b), _READS_COLUMNWISE[gemm_type])
    target = dense = None
    if out is not None:
        target = as_writable(out, "out")
        dense = target if is_dense(target) else target.astype(target.dtype.newbyteorder("="), order="C")
    result = _core.qgemm(
        to_native(a),
        to_native(b),
        _GEMM_TYPES[gemm_type],
        None if bias is None else to_tensor(as_floats(bias)),
        None if dense is None else to_tensor(dense),
        bool(accumulate),
        None if out_dtype is None else dtype_name(float_dtype(out_dtype, "out_dtype")),
        bool(use_split_accumulator),
    )
    if target is None:
        return to_array(result)
    if dense is not target:
        target[...] = dense
    return out


def qgemm(
    a: QuantizedTensor,
    b: QuantizedTensor,
    gemm_type: str = "fprop",
    bias: object = None,
    out: object = None,
    accumulate: bool = False,
    out_dtype: object = None,
    use_split_accumulator: bool = True,
) -> Any:
    """Multiplies two quantized tensors, by the `qgemm` of a's quantizer, or of b's if a has none.

    Args:
        gemm_type: with x[M, K], w[N, K] and dy[M, N]: "fprop" takes (x, w) and gives y[M, N] with x's
            leading axes; "dgrad" takes (dy, w) and gives dx[M, K]; "wgrad" takes (dy, x) and gives dw[N, K].
        bias: [N], for fprop.
        out: receives the result, and is returned.
        accumulate: adds to what `out` holds.
        out_dtype: the result is rounded to this type. By default it is that of `out`, or a's nominal one.
        use_split_accumulator: sums restart every 128 terms, and are added to a total. Both are float32.
    """
    _check_product(a, b, gemm_type, out, accumulate)
    quantizer = b.quantizer if a.quantizer is None else a.quantizer
    return (_built_in_qgemm if quantizer is None else quantizer.qgemm)(
        a,
        b,
        gemm_type=gemm_type,
        bias=bias,
        out=out,
        accumulate=accumulate,
        out_dtype=out_dtype,
        use_split_accumulator=use_split_accumulator,
    )
