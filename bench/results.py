"""Speeds beside a peer's: their table, and the JSON that bench/plot.py draws."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from report import print_table


@dataclass
class Side:
    name: str
    best_ms: float
    median_ms: float
    sqnr: float | None = None  # dB, against the float model
    share_of_peak: float | None = None


@dataclass
class Comparison:
    work: str
    instruction_set: str
    ours: Side
    peer: Side
    target: float | None = None  # the least speed that we aim for
    least_sqnr: float | None = None  # below this, our speed does not count

    @property
    def speed(self) -> float:
        return self.peer.best_ms / self.ours.best_ms

    @property
    def verdict(self) -> str:
        if self.target is None:
            return ""
        if self.least_sqnr is not None and self.ours.sqnr is not None and self.ours.sqnr < self.least_sqnr:
            return "missed: SQNR"
        return "met" if self.speed >= self.target else "missed"


@dataclass
class Results:
    cpu: str
    notes: list[str]  # the method, a line each
    comparisons: list[Comparison]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @staticmethod
    def load(paths: Sequence[Path]) -> Results:
        """Joins several runs. Where a comparison was repeated, the last run's stands."""
        runs = [json.loads(path.read_text()) for path in paths]
        comparisons = {}
        for row in (row for run in runs for row in run["comparisons"]):
            sides = {"ours": Side(**row["ours"]), "peer": Side(**row["peer"])}
            comparisons[row["work"], row["instruction_set"], row["peer"]["name"]] = Comparison(**row | sides)
        cpus = dict.fromkeys(run["cpu"] for run in runs)
        notes = dict.fromkeys(line for run in runs for line in run["notes"])
        return Results(" and ".join(cpus), list(notes), list(comparisons.values()))

    def print(self) -> None:
        print(self.cpu, *self.notes, "", sep="\n")
        header = "Work,Kernels,Peer,Our ms,Peer ms,Our speed,Target,Our dB,Peer dB,Our peak,Peer peak"
        print_table([header.split(","), *map(_cells, self.comparisons)], text_columns=3)


def _milliseconds(value: float) -> str:
    return f"{value:.2f}" if value < 10 else f"{value:.1f}"


def _cells(row: Comparison) -> list[str]:
    sides = (row.ours, row.peer)
    return [
        row.work,
        row.instruction_set,
        row.peer.name,
        *(_milliseconds(side.best_ms) for side in sides),
        f"{row.speed:.2f}x ({row.peer.median_ms / row.ours.median_ms:.2f}x)",
        "" if row.target is None else f"{row.target:g}x {row.verdict}",
        *("" if side.sqnr is None else f"{side.sqnr:.1f}" for side in sides),
        *("" if side.share_of_peak is None else f"{side.share_of_peak:.0%}" for side in sides),
    ]
