"""Tensors of any type that stay at one address on a session's device, as replay needs."""

import os

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

# AddressSanitizer has guard zones of its own, which catch reads too.
IS_SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")
_GUARD_BYTES, _GUARD = 0 if IS_SANITIZED else 4096, 0xA5


def poison(shape, dtype):
    """NaN, or for integers a value that no test stores."""
    return np.full(shape, -128 if np.dtype(dtype).kind == "i" else np.nan).astype(dtype)


def bits(array):
    return array.view(f"u{array.itemsize}")


def gpu_of(session):
    if "kvfuse" not in session.get_providers():
        return None
    memories = (info for info in session.get_input_memory_infos() if info.name != "Cpu")
    return next((("gpu", info.device_id, info.device_vendor_id) for info in memories), None)


class _Buffer:
    def __init__(self, like, gpu):
        self._bytes = np.full(like.nbytes + 2 * _GUARD_BYTES, _GUARD, np.uint8)
        self._array = self._bytes[_GUARD_BYTES:][: like.nbytes].view(like.dtype).reshape(like.shape)
        onnx_type = int(ir.DataType.from_numpy(like.dtype))
        self._host = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits(self._array), onnx_type)
        self.value = self._host
        if gpu and like.size:
            self.value = ort.OrtValue.ortvalue_from_shape_and_type(like.shape, onnx_type, *gpu)

    def write(self, array):
        self._array[...] = array
        if self.value is not self._host:
            ort.copy_tensors([self._host], [self.value])

    def read(self):
        if self.value is not self._host:
            ort.copy_tensors([self.value], [self._host])
        guards = self._bytes[:_GUARD_BYTES], self._bytes[_GUARD_BYTES + self._array.nbytes :]
        assert (np.concatenate(guards) == _GUARD).all(), "a guard zone was written"
        return self._array.copy()


class Buffers:
    """A session's inputs and outputs. Each name and shape keeps its buffer."""

    def __init__(self, session):
        self._session, self._gpu = session, gpu_of(session)
        self._binding = session.io_binding()
        self._pool, self._bound = {}, {}

    def _fill(self, name, array):
        if (name, array.shape) not in self._pool:
            self._pool[name, array.shape] = _Buffer(array, self._gpu)
        self._bound[name] = self._pool[name, array.shape]
        self._bound[name].write(array)
        return self._bound[name].value

    def feed(self, name, array):
        self._binding.bind_ortvalue_input(name, self._fill(name, array))

    def expect(self, name, shape, dtype):
        """Binds a poisoned output."""
        self._binding.bind_ortvalue_output(name, self._fill(name, poison(shape, dtype)))

    def share(self, output, with_input):
        self._bound[output] = self._bound[with_input]
        self._binding.bind_ortvalue_output(output, self._bound[output].value)

    def run(self):
        options = ort.RunOptions()
        options.log_severity_level = 4  # a failure is raised instead
        self._session.run_with_iobinding(self._binding, options)

    def __getitem__(self, name):
        return self._bound[name].read()
