"""Quantizing, comparing and describing models."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable

from . import _core
from ._data import Data, ImageOptions, to_data
from ._results import Comparison, FormatInfo, ModelSummary, PlanInfo, Report, copy_record
from ._session import StrPath

Progress = Callable[[str, int, int], object]


def quantize(
    model: StrPath,
    output: StrPath,
    *,
    plan: StrPath = "int8",
    calib: Data | None = None,
    eval: Data | None = None,
    target: StrPath = "",
    report: StrPath | None = None,
    checkpoint: StrPath | None = None,
    images: ImageOptions | None = None,
    threads: int = 0,
    progress: Progress | None = None,
) -> Report:
    """Applies a plan to `model` and writes `output`. A failure or Ctrl-C leaves existing files as they were.

    Args:
        plan: a built-in plan's name, or a plan file.
        calib: samples that set the activations' scales. It may be a path, a dict of arrays by input name,
            an iterable of such dicts (read once, one at a time), or ONNX Runtime's CalibrationDataReader.
        eval: samples on which to measure accuracy, in the same forms.
        target: the card to estimate for: "wormhole", "blackhole" or a device file. By default, the plan's.
        report: an HTML file to write, which needs no network to be read.
        checkpoint: a file that records the work as it is done. The same call resumes from it.
        images: how to prepare the files of an image folder.
        threads: 0 uses every core that the process may run on.
        progress: called with (stage, done, total), where total is 0 if it is not known.
            An exception from it cancels the job.
    """
    calib_data = None if calib is None else to_data(calib, images)
    eval_data = None if eval is None else to_data(eval, images)
    native = _core.quantize(
        model,
        output,
        os.fspath(plan),
        calib_data,
        eval_data,
        threads,
        progress,
        os.fspath(target),
        report,
        checkpoint,
    )
    result = copy_record(Report, native)
    for message in result.warnings:
        warnings.warn(message, stacklevel=2)
    return result


def compare(
    reference: StrPath,
    other: StrPath,
    data: Data,
    *,
    report: StrPath | None = None,
    images: ImageOptions | None = None,
    threads: int = 0,
    progress: Progress | None = None,
) -> Comparison:
    """Runs both models on `data`, with `reference` as the truth. The arguments are as for `quantize`."""
    native = _core.compare(reference, other, to_data(data, images), threads, progress, report)
    return copy_record(Comparison, native)


def inspect(model: StrPath, *, plan: StrPath | None = None, target: StrPath = "") -> ModelSummary:
    """Describes a model without running it and, given a plan, what that would do to each layer."""
    native = _core.inspect(model, "" if plan is None else os.fspath(plan), os.fspath(target))
    return copy_record(ModelSummary, native)


def plans() -> list[PlanInfo]:
    """The built-in plans."""
    return [copy_record(PlanInfo, plan) for plan in _core.plans()]


def formats() -> list[FormatInfo]:
    """The number formats that a plan can name."""
    return [copy_record(FormatInfo, number_format) for number_format in _core.formats()]
