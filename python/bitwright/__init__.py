"""Quantizes ONNX models, and runs them on the CPU."""

from . import _core
from ._core import Error, instruction_set
from ._data import ImageOptions
from ._jobs import compare, formats, inspect, plans, quantize
from ._results import (
    Accuracy,
    Comparison,
    Cost,
    FormatInfo,
    LayerPlan,
    LayerRole,
    ModelSummary,
    PlanInfo,
    Report,
    TenstorrentReport,
    TtnnSettings,
)
from ._session import Session, ValueInfo

__all__ = [
    "Accuracy",
    "Comparison",
    "Cost",
    "Error",
    "FormatInfo",
    "ImageOptions",
    "LayerPlan",
    "LayerRole",
    "ModelSummary",
    "PlanInfo",
    "Report",
    "Session",
    "TenstorrentReport",
    "TtnnSettings",
    "ValueInfo",
    "compare",
    "formats",
    "inspect",
    "instruction_set",
    "plans",
    "quantize",
]
__version__ = _core.version()
