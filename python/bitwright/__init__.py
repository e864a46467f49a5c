"""Quantizes ONNX models, and runs them on the CPU."""

from . import _core
from ._core import Error, instruction_set
from ._data import ImageOptions
from ._jobs import compare, formats, inspect, plans, quantize
from ._results import Accuracy, Comparison, FormatInfo, LayerPlan, LayerRole, ModelSummary, PlanInfo, Report
from ._session import Session, ValueInfo

__all__ = [
    "Accuracy",
    "Comparison",
    "Error",
    "FormatInfo",
    "ImageOptions",
    "LayerPlan",
    "LayerRole",
    "ModelSummary",
    "PlanInfo",
    "Report",
    "Session",
    "ValueInfo",
    "compare",
    "formats",
    "inspect",
    "instruction_set",
    "plans",
    "quantize",
]
__version__ = _core.version()
