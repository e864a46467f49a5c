"""Quantizes ONNX models, and runs them on the CPU."""

from . import _core
from ._attention import attention
from ._core import Error, get_threads, instruction_set, set_threads
from ._data import ImageOptions
from ._jobs import compare, formats, inspect, plans, quantize
from ._quantized_tensor import QuantizedTensor
from ._quantizer import DelayedScaling, Quantizer, qgemm
from ._results import (
    Accuracy,
    Comparison,
    Cost,
    FormatInfo,
    LayerPlan,
    LayerRole,
    ModelSummary,
    NodePlan,
    PlanInfo,
    Report,
    TenstorrentReport,
    TtnnSettings,
)
from ._search import BudgetNotMet, FormatEffect, LayerSensitivity, PlanPoint, SearchReport, Verdict
from ._session import MemoryStats, Session, ValueInfo

__all__ = [
    "Accuracy",
    "BudgetNotMet",
    "Comparison",
    "Cost",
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
