"""What a search takes and returns. docs/search.md describes it."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, SupportsFloat

from . import _core
from ._arrays import Array, to_array

Score = Callable[[dict[str, Array], dict[str, Array]], SupportsFloat]
Budget = Mapping[str, float] | Mapping[Score, float] | Mapping[str | Score, float]


@dataclass(frozen=True)
class Verdict:
    """One budget on one output, as the written file met it on samples that the search set aside."""

    metric: str
    output: str
    """Empty for a function."""
    budget: float
    value: float
    low: float
    """With `high`, the ends of a 95% confidence interval."""
    high: float
    met: bool
    """By `value`."""
    certain: bool
    """By the whole interval."""

    def __str__(self) -> str:
        place = f" on {self.output}" if self.output else ""
        interval = f"95% interval {self.low:.6g} to {self.high:.6g}"
        return f"{self.metric}{place}: {self.value:.6g} ({interval}), for a budget of {self.budget}"


@dataclass(frozen=True)
class PlanPoint:
    """A whole plan that the search ran, on its selection samples."""

    name: str
    """A fixed plan's; empty for one that the search made."""
    cost: float
    values: list[float]
    """One for each verdict."""
    samples: int
    meets: bool
    """Every budget, with the margin that fresh data needs."""
    chosen: bool


@dataclass(frozen=True)
class FormatEffect:
    """One layer in one format, with every other layer in float."""

    format: str
    """The candidate's name, and any algorithms after a "+"."""
    cost: float
    layer_sqnr: float
    """In dB, at the layer's own result."""
    sqnr: float
    """In dB, at the worst of the judged outputs."""
    share: float
    """Of the tightest budget, which 1 would use up."""
    measured: bool
    """If not, `sqnr` and `share` are scaled from another format's."""


@dataclass(frozen=True)
class LayerSensitivity:
    name: str
    pattern: str
    formats: list[FormatEffect]
    chosen: int | None
    """Its place in `formats`. None if a fixed plan won, and gives the layer a format that is not there."""
    bytes: float
    seconds: float | None


@dataclass(frozen=True)
class SearchReport:
    """What a search found. A cost is in `cost_unit`."""

    target: str
    minimize: str
    cost_unit: str
    cost: float
    """Predicted, for the chosen plan."""
    float_cost: float
    timed_shapes: dict[str, list[int]]
    """Of the inputs that a latency is for; empty by size."""
    verdicts: list[Verdict]
    selection_samples: int
    attempts: int
    """How many files were judged. After a miss a safer plan is written, and the intervals are widened."""
    curve: list[PlanPoint]
    layers: list[LayerSensitivity]
    plan: str
    """The TOML that `save_plan` gets."""


class BudgetNotMet(_core.Error):
    """No plan that quantizes anything meets the budget. Nothing was written."""

    best: list[Verdict]
    """Of the most accurate plan."""
    layers: list[str]
    """Those in the way, the worst first."""

    def __init__(self, message: str, best: list[Verdict], layers: list[str]) -> None:
        super().__init__(message, best, layers)
        self.best = best
        self.layers = layers

    def __str__(self) -> str:
        return str(self.args[0])


_RECORDS: dict[str, Any] = {
    kind.__name__: kind for kind in (Verdict, PlanPoint, FormatEffect, LayerSensitivity, SearchReport)
}


def copy_findings(native: object) -> Any:
    """Copies a native record of this file, or a list of them."""
    if isinstance(native, list):
        return [copy_findings(item) for item in native]
    kind = _RECORDS.get(type(native).__name__)
    if kind is None:
        return native
    return kind(**{field.name: copy_findings(getattr(native, field.name)) for field in fields(kind)})


def _to_budget(key: object, value: object) -> _core.Budget:
    name = key if isinstance(key, str) else getattr(key, "__name__", type(key).__name__)
    if not isinstance(value, numbers.Real):
        raise TypeError(f"the budget for {name} must be a number, found {value!r}")
    if isinstance(key, str):
        return _core.Budget(name, float(value), None)
    if not callable(key):
        raise TypeError(f"a budget's key must be a metric's name or a function, found {key!r}")

    def arrays(outputs: Mapping[str, _core.Tensor]) -> dict[str, Array]:
        return {output: to_array(tensor).copy() for output, tensor in outputs.items()}

    def score(reference: Mapping[str, _core.Tensor], quantized: Mapping[str, _core.Tensor]) -> float:
        result = key(arrays(reference), arrays(quantized))
        try:
            return float(result)
        except (TypeError, ValueError):
            raise TypeError(
                f"the budget's function {name} must return one number, found {result!r}"
            ) from None

    return _core.Budget(name, float(value), score)


def to_budgets(budget: Budget | None) -> list[_core.Budget]:
    if budget is None:
        return []
    if not isinstance(budget, Mapping):
        raise TypeError(f'budget must be a dict such as {{"cosine": 0.999}}, found {budget!r}')
    if not budget:
        raise _core.Error('the budget is empty; give one such as {"cosine": 0.999}')
    return [_to_budget(key, value) for key, value in budget.items()]
