"""What quantize, compare and inspect return: plain records, with the fields that `--json` prints."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any, TypeVar

from . import _core
from ._search import SearchReport, copy_findings
from ._session import ValueInfo, describe


@dataclass(frozen=True)
class Accuracy:
    """How near one tensor is to its reference, over all samples."""

    name: str
    sqnr: float
    """In dB; infinite where the two are equal."""
    cosine: float
    pcc: float
    gain: float
    """The multiple of the reference that fits best; PCC and cosine are blind to it."""
    max_error: float
    top1: float | None
    """Agreement of the largest entry, for outputs of shape [samples, classes]."""


@dataclass(frozen=True)
class LayerPlan:
    """What a plan does with one layer."""

    name: str
    pattern: str
    rule: str
    """The claiming rule's plan and line, such as "int8:12"; empty if none matched."""
    weights: str
    activations: str
    outputs: str
    weight_count: int
    reason: str
    """Why the weights stay float, if they do."""


@dataclass(frozen=True)
class NodePlan:
    """What a plan does with one node of the simplified graph."""

    name: str
    op: str
    pattern: str
    rule: str
    """As in LayerPlan."""
    reason: str
    """The conditions that failed, of the patterns that did not take it."""


@dataclass(frozen=True)
class TtnnSettings:
    """One layer's settings, in ttnn's own terms. docs/tenstorrent.md describes the fields."""

    role: str
    weight_dtype: str | None
    bias_dtype: str | None
    activation_dtype: str
    output_dtype: str
    math_fidelity: str
    fp32_dest_acc_en: bool
    packer_l1_acc: bool
    k_block_tiles: int | None
    k_chunk_size: int | None
    emulation: str


@dataclass(frozen=True)
class Cost:
    """What a layer, or a whole model, is estimated to cost on a card. Nothing here was measured."""

    name: str
    cycles: int
    bytes_moved: int
    weight_bytes: int
    allocated_bytes: int
    free_bytes: int


@dataclass(frozen=True)
class TenstorrentReport:
    """What a plan that uses Tenstorrent's matrix engine means for a card."""

    notes: list[str]
    settings: dict[str, TtnnSettings]
    """By PyTorch module name."""
    estimate: Cost
    layer_estimates: list[Cost]


@dataclass(frozen=True)
class Report:
    """The result of `quantize`. Accuracy comes from loading the written file and running it."""

    plan: str
    source_bytes: int
    output_bytes: int
    calibration_samples: int
    evaluation_samples: int
    measured_on: str
    """One of "evaluation samples", "held-out samples", "calibration samples" and "made-up inputs"."""
    outputs: list[Accuracy]
    layers: list[LayerPlan]
    search: SearchReport | None
    """If there was a budget."""
    tenstorrent: TenstorrentReport | None
    warnings: list[str]

    def __str__(self) -> str:
        ratio = self.output_bytes / self.source_bytes
        lines = [f"{self.plan}: {self.source_bytes:,} -> {self.output_bytes:,} bytes ({ratio:.2f})"]
        lines += map(str, self.search.verdicts if self.search else [])
        lines += [
            f"{output.name}: {output.sqnr:.1f} dB, cosine {output.cosine:.6f}, PCC {output.pcc:.6f}, "
            f"gain {output.gain:.4f}, on {self.measured_on}"
            for output in self.outputs
        ]
        lines += [f"{layer.name} stays float: {layer.reason}" for layer in self.layers if layer.reason]
        if self.tenstorrent:
            lines += self.warnings + self.tenstorrent.notes
        return "\n".join(lines)


@dataclass(frozen=True)
class Comparison:
    samples: int
    outputs: list[Accuracy]
    layers: list[Accuracy]
    """At the result of each layer that both models have, in order."""
    warnings: list[str]


@dataclass(frozen=True)
class LayerRole:
    """A linear layer or an attention of a transformer."""

    name: str
    role: str
    fused: bool | None
    """For an attention: whether it runs as one step."""
    reason: str
    """Why it does not."""


@dataclass(frozen=True)
class ModelSummary:
    producer: str
    opset: int
    file_bytes: int
    weight_count: int
    inputs: list[ValueInfo]
    outputs: list[ValueInfo]
    operators: dict[str, int]
    unsupported: list[str]
    """One message for each thing that cannot be run."""
    saved_plan: str
    """The TOML of the plan that wrote the file, if one did."""
    roles: list[LayerRole]
    layers: list[LayerPlan]
    """What the plan given to `inspect` would do."""
    nodes: list[NodePlan]
    """The same, for every node."""
    kept_whole: list[str]
    """The operators that the plan keeps from decomposition."""
    tenstorrent: TenstorrentReport | None
    warnings: list[str]


@dataclass(frozen=True)
class PlanInfo:
    name: str
    description: str
    toml: str


@dataclass(frozen=True)
class FormatInfo:
    name: str
    bits: float
    """For each value, block scales included."""
    description: str


Record = TypeVar(
    "Record",
    Accuracy,
    LayerPlan,
    LayerRole,
    NodePlan,
    Report,
    Comparison,
    ModelSummary,
    PlanInfo,
    FormatInfo,
    TtnnSettings,
    Cost,
    TenstorrentReport,
)


def copy_record(kind: type[Record], native: object) -> Record:
    """Copies the native record that has the same fields."""
    return kind(**{field.name: _copy_field(getattr(native, field.name)) for field in fields(kind)})


def _copy_field(value: object) -> Any:
    match value:
        case list():
            return [_copy_field(item) for item in value]
        case dict():
            return {key: _copy_field(item) for key, item in value.items()}
        case _core.TtnnSettings():
            return copy_record(TtnnSettings, value)
        case _core.Cost():
            return copy_record(Cost, value)
        case _core.TenstorrentReport():
            return copy_record(TenstorrentReport, value)
        case _core.SearchReport():
            return copy_findings(value)
        case _core.Accuracy():
            return copy_record(Accuracy, value)
        case _core.LayerPlan():
            return copy_record(LayerPlan, value)
        case _core.LayerRole():
            return copy_record(LayerRole, value)
        case _core.NodePlan():
            return copy_record(NodePlan, value)
        case _core.ValueInfo():
            return describe(value)
    return value
