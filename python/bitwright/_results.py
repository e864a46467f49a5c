"""What the library returns: plain records, with the fields that `--json` prints.

Fields have no positions, so that a record can gain one.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

from . import _core

# Other types are spelled as NumPy spells them, less the underscore.
_ONNX_TYPE_NAMES = {
    "float32": "float",
    "float64": "double",
    "float4_e2m1fn": "float4e2m1",
    "float8_e8m0fnu": "float8e8m0",
}


@dataclass(frozen=True, kw_only=True)
class ValueInfo:
    """A model's input or output, as ONNX Runtime describes it."""

    name: str
    type: str
    """For example "tensor(float)"."""
    shape: list[int | str | None]
    """A free axis is its name, or None."""


@dataclass(frozen=True, kw_only=True)
class MemoryStats:
    """The process's memory, and what one session has done to stay within its limit."""

    resident_bytes: int
    """Of the whole process, mapped pages included."""
    peak_bytes: int
    """The most since the process began."""
    limit_bytes: int | None
    free_bytes: int | None
    """Under the limit."""
    evictions: int
    """How often a layer's weights were dropped."""
    reloads: int
    """How often they were made again."""


@dataclass(frozen=True, kw_only=True)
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


@dataclass(frozen=True, kw_only=True)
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


@dataclass(frozen=True, kw_only=True)
class NodePlan:
    """What a plan does with one node of the simplified graph."""

    name: str
    op: str
    pattern: str
    rule: str
    """As in LayerPlan."""
    reason: str
    """The conditions that failed, of the patterns that did not take it."""


@dataclass(frozen=True, kw_only=True)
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


@dataclass(frozen=True, kw_only=True)
class TenstorrentEstimate:
    """What a layer, or a whole model, is estimated to cost on a card. Nothing here was measured."""

    name: str
    cycles: int
    bytes_moved: int
    weight_bytes: int
    allocated_bytes: int
    free_bytes: int


@dataclass(frozen=True, kw_only=True)
class TenstorrentReport:
    """What a plan that uses Tenstorrent's matrix engine means for a card."""

    notes: list[str]
    settings: dict[str, TtnnSettings]
    """By PyTorch module name."""
    estimate: TenstorrentEstimate
    layer_estimates: list[TenstorrentEstimate]


@dataclass(frozen=True, kw_only=True)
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


@dataclass(frozen=True, kw_only=True)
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


@dataclass(frozen=True, kw_only=True)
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


@dataclass(frozen=True, kw_only=True)
class LayerSensitivity:
    name: str
    pattern: str
    formats: list[FormatEffect]
    chosen: int | None
    """Its place in `formats`. None if a fixed plan won, and gives the layer a format that is not there."""
    bytes: float
    seconds: float | None


@dataclass(frozen=True, kw_only=True)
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


@dataclass(frozen=True, kw_only=True)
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


@dataclass(frozen=True, kw_only=True)
class Comparison:
    samples: int
    outputs: list[Accuracy]
    layers: list[Accuracy]
    """At the result of each layer that both models have, in order."""
    warnings: list[str]


@dataclass(frozen=True, kw_only=True)
class LayerRole:
    """A linear layer or an attention of a transformer."""

    name: str
    role: str
    fused: bool | None
    """For an attention: whether it runs as one step."""
    reason: str
    """Why it does not."""


@dataclass(frozen=True, kw_only=True)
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


@dataclass(frozen=True, kw_only=True)
class PlanInfo:
    name: str
    description: str
    toml: str


@dataclass(frozen=True, kw_only=True)
class FormatInfo:
    name: str
    bits: float
    """For each value, block scales included."""
    description: str


_Record = TypeVar("_Record")


def describe(value: _core.ValueInfo) -> ValueInfo:
    element = _ONNX_TYPE_NAMES.get(value.dtype, value.dtype.replace("_", ""))
    return ValueInfo(name=value.name, type=f"tensor({element})", shape=value.shape)


def copy_record(kind: type[_Record], native: object) -> _Record:
    """Copies the native record that has the same name and fields."""
    return kind(**{name: _copy_field(getattr(native, name)) for name in kind.__annotations__})


def _copy_field(value: object) -> object:
    match value:
        case list():
            return [_copy_field(item) for item in value]
        case dict():
            return {key: _copy_field(item) for key, item in value.items()}
        case _core.ValueInfo():
            return describe(value)
        case None | str() | int() | float():
            return value
    return copy_record(globals()[type(value).__name__], value)
