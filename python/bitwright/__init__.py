"""Quantizes ONNX models, and runs them on the CPU."""

from . import _core
from ._attention import AttentionSupport, attention
from ._budget import BudgetNotMet
from ._core import Error
from ._data import ImageOptions
from ._jobs import compare, formats, inspect, plans, quantize
from ._process import get_threads, instruction_set, set_threads
from ._quantized_tensor import QuantizedTensor
from ._quantizer import DelayedScaling, Quantizer, qgemm
from ._results import (
    Accuracy,
    Comparison,
    FormatEffect,
    FormatInfo,
    LayerPlan,
    LayerRole,
    LayerSensitivity,
    MemoryStats,
    ModelSummary,
    NodePlan,
    PlanInfo,
    PlanPoint,
    Report,
    SearchReport,
    TenstorrentEstimate,
    TenstorrentReport,
    TtnnSettings,
    ValueInfo,
    Verdict,
)
from ._session import Session

__all__ = [
    "Accuracy",
    "AttentionSupport",
    "BudgetNotMet",
    "Comparison",
    "DelayedScaling",
    "Error",
    "FormatEffect",
    "FormatInfo",
    "ImageOptions",
    "LayerPlan",
    "LayerRole",
    "LayerSensitivity",
    "MemoryStats",
    "ModelSummary",
    "NodePlan",
    "PlanInfo",
    "PlanPoint",
    "QuantizedTensor",
    "Quantizer",
    "Report",
    "SearchReport",
    "Session",
    "TenstorrentEstimate",
    "TenstorrentReport",
    "TtnnSettings",
    "ValueInfo",
    "Verdict",
    "attention",
    "compare",
    "formats",
    "get_threads",
    "inspect",
    "instruction_set",
    "plans",
    "qgemm",
    "quantize",
    "set_threads",
]
__version__ = _core.version()

# Pickles and tracebacks then give a class's public name, and the private modules stay free to change.
for _name in __all__:
    if isinstance(_public := globals()[_name], type):
        _public.__module__ = __name__
