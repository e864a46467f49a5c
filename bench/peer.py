"""ONNX Runtime at its best, as the benchmarks' peer. Its quantized forms are these:

u8u8, u8s8   uint8 activations, by uint8 or int8 weights with a scale for each channel. Transformers get
             dynamic quantization of MatMul and Gemm, and convolutional networks static Q/DQ. On x86
             without VNNI, u8s8 is the faster but its sums can saturate.
int16        Q/DQ, with uint16 activations and int8 weights
int4         MatMulNBits with blocks of 32, computed in int8
"""

from __future__ import annotations

import json
import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime as ort
from samples import Feed

VERSION: str = ort.__version__
Shape = list[int]


def open_session(model: Path, threads: int) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # That fused kernel is slower than the operators that it replaces.
    return ort.InferenceSession(
        model, options, providers=["CPUExecutionProvider"], disabled_optimizers={"SkipLayerNormFusion"}
    )


def bound_run(session: Any, feed: Feed) -> Callable[[], object]:
    """A run whose inputs and outputs are bound and allocated beforehand."""
    binding = session.io_binding()
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    outputs = [ort.OrtValue.ortvalue_from_numpy(array) for array in session.run(None, feed)]
    for declared, value in zip(session.get_outputs(), outputs, strict=True):
        binding.bind_ortvalue_output(declared.name, value)
    return lambda: (session.run_with_iobinding(binding), outputs)  # the closure keeps the outputs alive


class _Reader:
    def __init__(self, feeds: Sequence[Feed]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)


def trace_products(model: Path, feed: Feed) -> Iterator[tuple[str, list[Shape], Shape]]:
    """The kind, the inputs' shapes and the result's shape of each MatMul, Gemm and Conv in one run."""
    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")  # packed weights show no shape
        options.enable_profiling = True
        options.profile_file_prefix = f"{folder}/trace"
        session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        session.run(None, feed)
        events = json.loads(Path(session.end_profiling()).read_text())
    for node in (event.get("args", {}) for event in events):
        if node.get("op_name") in ("MatMul", "Gemm", "Conv") and "output_type_shape" in node:
            inputs = [shape for typed in node["input_type_shape"] for shape in typed.values()]
            (output,) = node["output_type_shape"][0].values()
            yield node["op_name"], inputs, output


def _write_int4(model: Path, output: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(str(model), block_size=32, is_symmetric=True, accuracy_level=4)
    quantizer.process()
    quantizer.model.save_model_to_file(str(output))


def write_quantized(model: Path, output: Path, form: str, calibration: Sequence[Feed], static: bool) -> None:
    """Leaves other files beside `output`."""
    from onnxruntime import quantization

    logging.disable(logging.WARNING)
    if form == "int4":
        _write_int4(model, output)
        return
    types = quantization.QuantType
    settings = {
        "per_channel": True,
        "weight_type": types.QUInt8 if form == "u8u8" else types.QInt8,
        "extra_options": {"WeightSymmetric": True},  # its fast kernels need one zero point for all channels
    }
    if not static and form != "int16":
        quantization.quantize_dynamic(model, output, op_types_to_quantize=["MatMul", "Gemm"], **settings)
        return
    prepared = output.with_name("prepared.onnx")
    quantization.quant_pre_process(model, prepared, skip_symbolic_shape=True)
    quantization.quantize_static(
        prepared,
        output,
        _Reader(calibration),
        quant_format=quantization.QuantFormat.QDQ,
        activation_type=types.QUInt16 if form == "int16" else types.QUInt8,
        **settings,
    )
