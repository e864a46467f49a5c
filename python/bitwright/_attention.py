"""Fused attention on arrays."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from . import _core
from ._arrays import Array, as_array, dtype_name, to_array

Layout = Literal["heads", "merged", "split"]


@dataclass(frozen=True, kw_only=True)
class AttentionSupport:
    """True if `ok`."""

    ok: bool
    reason: str

    def __bool__(self) -> bool:
        return self.ok


def _view(value: object, types_in_place: tuple[str, ...] = ("float32",)) -> _core.TensorView:
    """Other floats become float32. Anything else stays as it is, for the library to refuse."""
    array = as_array(value)
    name = dtype_name(array.dtype)
    if "float" in name and (name not in types_in_place or not array.dtype.isnative):
        with np.errstate(over="ignore"):  # a mask of the lowest float64 becomes minus infinity
            array, name = array.astype(np.float32), "float32"
    if array.itemsize > 8:
        raise _core.Error(f"attention: arrays of {name} are not supported")
    elements = array.view(f"u{array.itemsize}")
    return _core.TensorView(name, elements if elements.flags.aligned else elements.copy())


def _options(
    mask: _core.TensorView | None, scale: float | None, causal: bool, output: str
) -> _core.AttentionOptions:
    if output not in _core.AttentionLayout.__members__:
        raise _core.Error(f'attention: output must be "heads", "merged" or "split"; found {output!r}')
    scale = None if scale is None else float(scale)
    return _core.AttentionOptions(mask, scale, bool(causal), _core.AttentionLayout[output])


def _mask_view(mask: object) -> _core.TensorView | None:
    return None if mask is None else _view(mask, ("float32", "bfloat16"))


class _Attention:
    """softmax(scale * q @ k.T + mask) @ v in float32, in one kernel.

    Args:
        q, k, v: [batch, heads, length, head size], with any strides. k and v may have fewer heads, each of
            which serves a group of neighbouring heads of q.
        mask: broadcasts to [batch, heads, queries, keys]. Floats are added to the scores; a boolean is true
            where a query may see a key. A query that sees no key gives zeros.
        scale: 1 / sqrt(head size) by default.
        causal: the queries are the last of the keys, and each sees none after its own.
        output: "heads" gives [batch, heads, queries, size], "merged" [batch, queries, heads * size], and
            "split" the merged rows as [hi | hi | lo | 1 | 0...], a split linear layer's operand.
    """

    def __call__(
        self,
        q: object,
        k: object,
        v: object,
        mask: object = None,
        scale: float | None = None,
        causal: bool = False,
        *,
        output: Layout = "heads",
    ) -> Array:
        mask_view = _mask_view(mask)  # it keeps a converted mask alive
        options = _options(mask_view, scale, causal, output)
        return to_array(_core.attention(_view(q), _view(k), _view(v), options))

    def supported(
        self,
        q: object,
        k: object,
        v: object,
        mask: object = None,
        scale: float | None = None,
        causal: bool = False,
        *,
        output: Layout = "heads",
    ) -> AttentionSupport:
        """Whether the call would succeed, and if not, why."""
        try:
            options = _options(_mask_view(mask), scale, causal, output)
            ok, reason = _core.attention_support(_view(q), _view(k), _view(v), options)
        except _core.Error as error:
            ok, reason = False, str(error)
        return AttentionSupport(ok=ok, reason=reason)


attention = _Attention()
