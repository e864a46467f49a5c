"""OpenVINO at its best, as the benchmarks' peer.

NNCF quantizes the model to static int8, with its recipe for transformers (SmoothQuant) where that applies. It
is compiled for latency, with the shapes that will be timed.

Without VNNI its sums can saturate. NNCF's cure, 7-bit weights, costs more than it saves (1.4 dB on MiniLM and
0.1 on ResNet-50), so it is left at its default: the first layer alone.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from pathlib import Path

# Unless told not to, both packages report their use over the network, beginning with their import.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

import openvino as ov
from samples import Array, Feed

VERSION: str = ov.__version__.partition("-")[0]


def _read(model: Path, feed: Feed) -> ov.Model:
    network = ov.Core().read_model(model)
    network.reshape({name: list(array.shape) for name, array in feed.items()})
    return network


def write_quantized(model: Path, output: Path, calibration: Sequence[Feed], *, transformer: bool) -> None:
    """Writes an .xml file and a .bin beside it."""
    import nncf

    nncf.set_log_level(logging.ERROR)
    quantized = nncf.quantize(
        ov.Core().read_model(model),
        nncf.Dataset(calibration),
        subset_size=len(calibration),
        model_type=nncf.ModelType.TRANSFORMER if transformer else None,
    )
    ov.save_model(quantized, output, compress_to_fp16=False)


class Session:
    def __init__(self, model: Path, feed: Feed, threads: int) -> None:
        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
        self._request = ov.Core().compile_model(_read(model, feed), "CPU", settings).create_infer_request()

    def first_output(self, feed: Feed) -> Array:
        """Also binds `feed` for `run_again`."""
        result: Array = self._request.infer(feed)[0]
        return result

    def run_again(self) -> object:
        """Copies neither the inputs nor the outputs."""
        return self._request.infer(share_outputs=True)
