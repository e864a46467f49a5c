"""What the tests of quantizers, their products and the PyTorch layer share."""

import numpy as np

import bitwright as bw


def normal(*shape, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32))


def quantize(x, format="mxfp8_e4m3", **options):
    return bw.Quantizer(format, **options).quantize(x)


class Foreign:
    """An array of another library's, which offers only DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class Signs(bw.Quantizer):
    """A user's quantizer: each value's sign, under the mean magnitude of its row."""

    def quantize(self, x):
        matrix = x.reshape(-1, x.shape[-1])
        tensor = bw.QuantizedTensor(shape=x.shape, dtype=x.dtype, quantizer=self)
        if self.rowwise:
            tensor.data, tensor.scale = matrix > 0, np.abs(matrix).mean(1, keepdims=True)
        if self.columnwise:
            tensor.data_t, tensor.scale_t = matrix.T > 0, np.abs(matrix.T).mean(1, keepdims=True)
        return tensor

    def dequantize(self, tensor):
        return np.where(tensor.data, tensor.scale, -tensor.scale)


def signs(matrix):
    """What a row of `Signs` stands for."""
    return np.sign(matrix) * np.abs(matrix).mean(1, keepdims=True)
