"""Reading the files that the cadence/ plans write, and Cadence's integer operators in NumPy."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper
from support import save

import bitwright

VECTORS = Path(__file__).parents[1] / "data" / "cadence"
PLANS = [each.name for each in bitwright.plans() if each.name.startswith("cadence/")]


class Written:
    """A model, quantized."""

    def __init__(self, folder, model, plan, calib):
        self.path = folder / "small.onnx"
        source = model if isinstance(model, Path) else save(model, folder / "model.onnx")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the report has them too
            self.report = bitwright.quantize(source, self.path, plan=plan, calib=calib, threads=1)
        onnx.checker.check_model(self.path, full_check=True)
        self.file = File(self.path)


class File:
    def __init__(self, path):
        graph = onnx.load(path).graph
        self.nodes = list(graph.node)
        self.arrays = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
        self.producers = {output: each for each in graph.node for output in each.output}

    def node(self, name):
        return next(each for each in self.nodes if each.name == name)

    def scaling(self, value):
        """The scale and zero point of a value that comes from codes; None for any other."""
        source = self.producers.get(value)
        if source is None or source.op_type != "DequantizeLinear":
            return None
        return self.arrays[source.input[1]][()], self.arrays[source.input[2]][()]

    def codes(self, value):
        return self.arrays[self.producers[value].input[0]]

    def input_scaling(self, name, position=0):
        return self.scaling(self.node(name).input[position])

    def output_scaling(self, name):
        """None if the node's result is not rounded at once."""
        result = self.node(name).output[0]
        readers = [each for each in self.nodes if result in each.input]
        if not result.endswith("_exact") or [each.op_type for each in readers] != ["QuantizeLinear"]:
            return None
        return self.arrays[readers[0].input[1]][()], self.arrays[readers[0].input[2]][()]


def run_literally(path, feed):
    """In ONNX Runtime with no fusions, so that its signed products cannot saturate."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"]).run(None, feed)


def to_codes(values, factor, zero_point):
    """Cadence's one rounding: in float32, to even, and clamped to the zero point's type."""
    limits = np.iinfo(zero_point.dtype)
    rounded = np.rint(np.asarray(values).astype(np.float32) * np.float32(factor))
    return np.clip(rounded + int(zero_point), limits.min, limits.max).astype(zero_point.dtype)


def encode(values, scaling):
    return to_codes(values, np.float32(1) / scaling[0], scaling[1])


def centred(codes, scaling):
    return codes.astype(np.int64) - int(scaling[1])


def decode(codes, scaling):
    return centred(codes, scaling).astype(np.float32) * scaling[0]
