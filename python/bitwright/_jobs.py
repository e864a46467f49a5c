"""Quantizing, comparing and describing models."""

from __future__ import annotations

import warnings
from collections.abc import Callable

from . import _core
from ._budget import Budget, BudgetNotMet, to_budgets
from ._data import Data, ImageOptions, to_data
from ._results import Comparison, FormatInfo, ModelSummary, PlanInfo, Report, Verdict, copy_record
from ._session import StrPath, memory_limit_bytes, name_or_path

Progress = Callable[[str, int, int], object]


def quantize(
    model: StrPath,
    output: StrPath,
    *,
    plan: StrPath | None = None,
    calib: Data | None = None,
    eval: Data | None = None,
    budget: Budget | None = None,
    minimize: str | None = None,
    target: StrPath | None = None,
    save_plan: StrPath | None = None,
    report: StrPath | None = None,
    checkpoint: StrPath | None = None,
    images: ImageOptions | None = None,
    threads: int = 0,
    memory_limit: int | str | None = None,
    progress: Progress | None = None,
) -> Report:
    """Applies a plan to `model`, or searches for one, and writes `output`.

    A failure or Ctrl-C leaves existing files as they were.

    Args:
        plan: a built-in plan's name, or a plan file. With no budget, the default is "int8".
        calib: samples that set the activations' scales. It may be a path, a dict of arrays by input name,
            an iterable of such dicts (read once, one at a time), or ONNX Runtime's CalibrationDataReader.
        eval: samples on which to measure accuracy, in the same forms.
        budget: search for the cheapest plan within these, such as {"cosine": 0.999}, or raise BudgetNotMet.
            A key is "sqnr", "cosine", "pcc", "top1", "kl", or a function that scores one batch's outputs
            (the float model's, the quantized one's), higher being better.
        minimize: a plan's cost, "latency" or "size". By default, the target's usual one.
        target: what a search is for: "cpu" (the default), "onnxruntime", "tenstorrent", "cadence" or a file.
            With a plan, the card to estimate for: "wormhole", "blackhole" or a device file.
        save_plan: a TOML file that gets the plan that was used.
        report: an HTML file to write, which needs no network to be read.
        checkpoint: a file that records the work as it is done. The same call resumes from it.
        images: how to prepare the files of an image folder.
        threads: 0 uses every core that the process may run on.
        memory_limit: a bound on the whole process's resident memory, in bytes or as text such as "2G".
        progress: called with (stage, done, total), where total is 0 if it is not known.
            An exception from it cancels the job.
    """
    try:
        native = _core.quantize(
            model,
            output,
            name_or_path(plan),
            None if calib is None else to_data(calib, images),
            None if eval is None else to_data(eval, images),
            to_budgets(budget),
            minimize or "",
            name_or_path(target),
            save_plan,
            report,
            checkpoint,
            threads,
            memory_limit_bytes(memory_limit),
            progress,
        )
    except _core.BudgetNotMet as refusal:
        message, best, layers = refusal.args
        raise BudgetNotMet(message, [copy_record(Verdict, each) for each in best], layers) from None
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
    memory_limit: int | str | None = None,
    progress: Progress | None = None,
) -> Comparison:
    """Runs both models on `data`, with `reference` as the truth. The arguments are as for `quantize`."""
    limit = memory_limit_bytes(memory_limit)
    native = _core.compare(reference, other, to_data(data, images), report, threads, limit, progress)
    return copy_record(Comparison, native)


def inspect(model: StrPath, *, plan: StrPath | None = None, target: StrPath | None = None) -> ModelSummary:
    """Describes a model without running it and, given a plan, what that would do to each layer."""
    native = _core.inspect(model, name_or_path(plan), name_or_path(target))
    return copy_record(ModelSummary, native)


def plans() -> list[PlanInfo]:
    """The built-in plans."""
    return [copy_record(PlanInfo, plan) for plan in _core.plans()]


def formats() -> list[FormatInfo]:
    """The number formats that a plan can name."""
    return [copy_record(FormatInfo, number_format) for number_format in _core.formats()]
