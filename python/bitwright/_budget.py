"""A search's budgets, and its refusal. docs/search.md describes them."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from typing import SupportsFloat

from . import _core
from ._arrays import Array, to_array
from ._results import Verdict

Score = Callable[[dict[str, Array], dict[str, Array]], SupportsFloat]
Budget = Mapping[str, float] | Mapping[Score, float] | Mapping[str | Score, float]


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
