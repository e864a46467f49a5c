"""Draws the losses of train_language_model.py as SVG, which needs no plotting library."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

Curve = list[tuple[int, float]]

COLOURS = ["#000000", "#0072b2", "#56b4e9", "#009e73", "#e69f00", "#d55e00"]
WIDTH, HEIGHT, MARGIN = 340, 240, 50  # of a panel, in pixels


def ticks(low: float, high: float) -> list[float]:
    """A few round numbers that span the range."""
    span = high - low or 1.0
    power = 10.0 ** math.floor(math.log10(span / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if span / (power * factor) <= 6)
    first = math.floor(low / step)
    return [i * step for i in range(first, max(math.ceil(high / step), first + 1) + 1)]


def panel(title: str, curves: Mapping[str, Curve], left: int) -> Iterator[str]:
    """Points that are not finite are left out."""
    lines = [[point for point in curve if math.isfinite(point[1])] for curve in curves.values()]
    points = [point for line in lines for point in line] or [(1, 0.0)]
    steps = ticks(0, max(step for step, _ in points))
    values = ticks(min(value for _, value in points), max(value for _, value in points))

    def x(step: float) -> float:
        return round(left + WIDTH * step / steps[-1], 1)

    def y(value: float) -> float:
        return round(MARGIN + HEIGHT * (values[-1] - value) / (values[-1] - values[0]), 1)

    yield f'<text x="{left}" y="{MARGIN - 16}" font-weight="bold">{title}</text>'
    yield f'<text x="{left + WIDTH / 2}" y="{MARGIN + HEIGHT + 36}" text-anchor="middle">step</text>'
    for step in steps:
        yield f'<text x="{x(step)}" y="{MARGIN + HEIGHT + 18}" text-anchor="middle">{step:g}</text>'
    for value in values:
        yield f'<path d="M{left} {y(value)}h{WIDTH}" stroke="#ddd"/>'
        yield f'<text x="{left - 6}" y="{y(value) + 4:g}" text-anchor="end">{value:g}</text>'
    for line, colour in zip(lines, COLOURS, strict=False):
        path = " ".join(f"{x(step)},{y(value)}" for step, value in line)
        yield f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>'


def plot_losses(curves: Mapping[str, Curve]) -> str:
    """The curves, and beside them how far each lies above the first."""
    first, reference = next(iter(curves.items()))
    gaps = {
        name: [
            (step, 100 * (loss / base - 1)) for (step, loss), (_, base) in zip(curve, reference, strict=False)
        ]
        for name, curve in curves.items()
    }
    legend = 2 * (WIDTH + MARGIN) + 30
    size = f'width="{legend + 100}" height="{HEIGHT + 2 * MARGIN}"'
    elements = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">',
        f'<rect {size} fill="white"/>',
        *panel("Validation loss, nats per byte", curves, MARGIN),
        *panel(f"Above {first}, %", gaps, 2 * MARGIN + WIDTH + 10),
    ]
    for i, (name, colour) in enumerate(zip(curves, COLOURS, strict=False)):
        elements.append(f'<text x="{legend}" y="{MARGIN + 20 * i + 4}" fill="{colour}">{name}</text>')
    return "\n".join([*elements, "</svg>\n"])
