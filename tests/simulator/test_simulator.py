"""The simulator computes what a GPU would, and catches what a GPU might let pass."""

import ctypes
from ctypes import byref, c_char_p, c_float, c_size_t, c_void_p

import numpy as np
import pytest

from .trace import launching, library, take_errors, tracing

pytestmark = pytest.mark.simulator

THREADS = 256
KERNELS = {
    "sum": "sum_block<true>(p);",
    "sum_without_barrier": "sum_block<false>(p);",
    "increment": "p.data[threadIdx.x] += 1;",
    "queue": "p.data[int(atomicAdd(p.data, 1.0f)) + 1] = blockIdx.x * kThreads + threadIdx.x;",
    "overrun": "p.data[threadIdx.x + 1] = 0;",
    "underrun": "p.data[int(threadIdx.x) - 1] = 0;",
    "lane_exits": "if (threadIdx.x != 5) __shfl_xor(1.0f, 1, kWave);",
    "wave_exits": "if (threadIdx.x >= 64) __syncthreads();",
}
SOURCE = """
namespace kvfuse {
constexpr int kThreads = 256, kWave = __AMDGCN_WAVEFRONT_SIZE;
struct Params { float* data; };
template <bool kBarrier> __device__ void sum_block(Params p) {
  __shared__ float of_wave[kThreads / kWave];
  float& x = p.data[(blockIdx.y * gridDim.x + blockIdx.x) * kThreads + threadIdx.x];
  for (int distance = kWave / 2; distance; distance /= 2) x += __shfl_xor(x, distance, kWave);
  of_wave[threadIdx.x / kWave] = x;
  if (kBarrier) __syncthreads();
  x = 0;
  for (float part : of_wave) x += part;
}
}
"""
ENTRY = """namespace kvfuse {{
extern "C" __global__ void __launch_bounds__(kThreads) {}(Params p) {{ {} }}
}}
"""


def call(name, *arguments):
    if code := getattr(library(), name)(*arguments):
        take_errors()
        raise RuntimeError(library().hipGetErrorString(code).decode())


def create(name, *arguments):
    handle = c_void_p()
    call(name, byref(handle), *arguments)
    return handle


def upload(array):
    address = create("hipMalloc", c_size_t(array.nbytes))
    call("hipMemcpyHtoD", address, array.ctypes, c_size_t(array.nbytes))
    return address


def download(address, *shape):
    array = np.empty(shape, np.float32)
    call("hipMemcpyDtoH", array.ctypes, address, c_size_t(array.nbytes))
    return array


@pytest.fixture(scope="module")
def launch(gpu):
    index = int(gpu[-1])
    source = SOURCE + "".join(ENTRY.format(*kernel) for kernel in KERNELS.items())
    program = create("hiprtcCreateProgram", source.encode(), b"toy", 0, None, None)
    target = c_char_p(b"--offload-arch=" + (b"gfx1100", b"gfx942")[index])
    call("hiprtcCompileProgram", program, 1, byref(target))
    size = c_size_t()
    call("hiprtcGetCodeSize", program, byref(size))
    code = ctypes.create_string_buffer(size.value)
    call("hiprtcGetCode", program, code)
    call("hipSetDevice", index)
    module = create("hipModuleLoadData", code)

    def launch(name, data, grid=(1, 1), stream=None):
        call("hipSetDevice", index)
        kernel = create("hipModuleGetFunction", module, name.encode())
        arguments = byref(ctypes.pointer(c_void_p(data.value)))
        call("hipModuleLaunchKernel", kernel, *grid, 1, THREADS, 1, 1, 0, stream, arguments, None)

    return launch


def test_a_block_sum_is_right_only_with_its_barrier(launch):
    values = np.random.default_rng(0).integers(100, size=(6, THREADS)).astype(np.float32)
    with_barrier, without = upload(values), upload(values)
    launch("sum", with_barrier, (3, 2))
    launch("sum_without_barrier", without, (3, 2))
    assert (download(with_barrier, 6, THREADS) == values.sum(1, keepdims=True)).all()
    assert np.isnan(download(without, 6, THREADS)).any(1).all()


def test_blocks_waves_and_lanes_run_once_each_and_out_of_order(launch):
    queue = upload(np.zeros(1 + 8 * THREADS, np.float32))
    launch("queue", queue, (8, 1))
    arrivals = download(queue, 1 + 8 * THREADS)[1:].astype(int)
    assert sorted(arrivals) == list(range(8 * THREADS))
    blocks = arrivals[::THREADS] // THREADS
    assert (np.diff(blocks) < 0).any()
    assert len(set(arrivals[::THREADS] % THREADS // 64)) > 2
    assert len(set(arrivals[::64] % 32)) > 8


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        ("overrun", "past an allocation of 1024 bytes"),
        ("underrun", "before an allocation"),
        ("lane_exits", "lane_exits: a shuffle that some lanes miss"),
        ("wave_exits", "wave_exits: a divergent barrier"),
    ],
)
def test_a_faulty_kernel_fails_the_synchronisation(launch, kernel, message):
    launch(kernel, upload(np.zeros(THREADS, np.float32)))
    with pytest.raises(RuntimeError, match=message):
        call("hipStreamSynchronize", None)


def test_a_kernel_that_was_meant_to_run_is_missed(launch, gpu):
    data = upload(np.zeros(THREADS, np.float32))
    with launching(gpu, increment=1, sum=0):
        launch("increment", data)
    with pytest.raises(AssertionError), launching(gpu, sum=1):
        launch("increment", data)
    assert (download(data, THREADS) == 2).all()


def test_new_memory_is_aligned_poisoned_and_bounded():
    address = create("hipMalloc", c_size_t(40))
    assert address.value % 256 == 0
    assert np.isnan(download(address, 10)).all()
    with pytest.raises(RuntimeError, match="outside device memory"):
        download(address, 11)


def test_work_is_not_done_before_the_host_waits(launch):
    address = create("hipHostMalloc", c_size_t(4 * THREADS), 0)
    mapped = np.ctypeslib.as_array((c_float * THREADS).from_address(address.value))
    mapped[:] = 0
    launch("increment", address)
    assert (mapped == 0).all()
    call("hipStreamSynchronize", None)
    assert (mapped == 1).all()


def test_captured_launches_run_only_when_replayed(launch):
    data, graph = upload(np.zeros(THREADS, np.float32)), c_void_p()
    stream = create("hipStreamCreateWithFlags", 1)
    call("hipStreamBeginCapture", stream, 1)
    launch("increment", data, stream=stream)
    with pytest.raises(RuntimeError, match="a copy during a capture"):
        download(data, 1)
    with pytest.raises(RuntimeError, match="a synchronisation during a capture"):
        call("hipStreamSynchronize", stream)
    call("hipStreamEndCapture", stream, byref(graph))
    executable = create("hipGraphInstantiateWithFlags", graph, c_size_t(0))
    call("hipGraphDestroy", graph)
    with tracing() as trace:
        call("hipGraphLaunch", executable, stream)
        call("hipGraphLaunch", executable, stream)
        assert (download(data, THREADS) == 2).all()
    replay = [("graph_launch", ""), ("replayed", "increment")]
    assert trace == [*replay, *replay, ("device_to_host", "1024")]


def test_the_matrix_product_is_column_major():
    random = np.random.default_rng(0)
    weight, x = (random.integers(9, size=(rows, 7)).astype(np.float16) for rows in (5, 3))
    result = create("hipMalloc", c_size_t(3 * 5 * 4))
    one, zero = byref(c_float(1)), byref(c_float(0))
    operands = [one, upload(weight), 2, 7, upload(x), 2, 7, zero, result, 0, 5]
    call("hipblasGemmEx_v2", create("hipblasCreate"), 112, 111, 5, 3, 7, *operands, 2, 160)
    assert (download(result, 3, 5) == x @ weight.T).all()
