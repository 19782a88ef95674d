"""cuda-bindings and pycuda over the simulated device."""

import ctypes
import inspect
import weakref
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver as real

from tests.simulated.device import DriverError


def bindings(device):
    """Returns `cuda.bindings.driver`. Each call must fit the real signature, and handles have the real types."""

    def initialize(flags):
        device.initialized = True

    def get_device(number):
        device.require(device.initialized, "a call before cuInit")
        return real.CUdevice(number)

    def set_current(context):
        device.require(isinstance(context, real.CUcontext), "not a context")
        device.has_context = True

    def handle(value, kind):
        device.require(isinstance(value, kind), f"not a {kind.__name__}")
        return int(value)

    def stream(value):
        return handle(value, real.CUstream)

    def graph(value, kind):
        device.require(handle(value, kind) in device.graphs, "a graph that was destroyed")
        return int(value)

    def destroy(table, key):
        del table[key]

    def launch(runnable, on):
        for work in device.graphs[graph(runnable, real.CUgraphExec)]:
            device.enqueue(stream(on), work)

    def elapsed(start, end):
        if device.cuda < 12080 and module.version >= 13:
            raise RuntimeError('Function "cuEventElapsedTime_v2" not found')
        return device.milliseconds(handle(start, real.CUevent), handle(end, real.CUevent))

    functions = {
        "cuInit": initialize,
        "cuDeviceGet": get_device,
        "cuDevicePrimaryCtxRetain": lambda number: real.CUcontext(handle(number, real.CUdevice) + 1),
        "cuCtxSetCurrent": set_current,
        "cuStreamCreate": lambda flags: real.CUstream(device.new_stream()),
        "cuStreamSynchronize": lambda on: device.synchronize(),
        "cuMemAlloc": lambda size: real.CUdeviceptr(device.allocate(size)),
        "cuMemAllocHost": device.pin,
        "cuMemFree": lambda pointer: device.free(device.memory, int(pointer)),
        "cuMemFreeHost": lambda pointer: device.free(device.pinned, pointer),
        "cuMemcpyHtoDAsync": lambda to, host, size, on: device.copy(stream(on), host, int(to), size, upload=True),
        "cuMemcpyDtoHAsync": lambda host, at, size, on: device.copy(stream(on), host, int(at), size, upload=False),
        "cuEventCreate": lambda flags: real.CUevent(device.new_event()),
        "cuEventDestroy": lambda event: destroy(device.events, handle(event, real.CUevent)),
        "cuEventRecord": lambda event, on: device.record(handle(event, real.CUevent), stream(on)),
        "cuEventElapsedTime": elapsed,
        "cuStreamBeginCapture": lambda on, mode: device.begin_capture(),
        "cuStreamEndCapture": lambda on: real.CUgraph(device.end_capture()),
        "cuGraphInstantiate": lambda g, _: real.CUgraphExec(device.new_graph(device.graphs[graph(g, real.CUgraph)])),
        "cuGraphDestroy": lambda value: destroy(device.graphs, graph(value, real.CUgraph)),
        "cuGraphExecDestroy": lambda value: destroy(device.graphs, graph(value, real.CUgraphExec)),
        "cuGraphLaunch": launch,
    }

    def as_binding(name, function):
        signature = inspect.signature(getattr(real, name))

        def call(*arguments):
            signature.bind(*arguments)
            device.calls.append(name)
            try:
                result = function(*arguments)
            except DriverError as error:
                return getattr(real.CUresult, str(error)), None
            return (real.CUresult.CUDA_SUCCESS,) if result is None else (real.CUresult.CUDA_SUCCESS, result)

        return call

    calls = {name: as_binding(name, function) for name, function in functions.items()}
    module = SimpleNamespace(CUresult=real.CUresult, CUstreamCaptureMode=real.CUstreamCaptureMode, version=13, **calls)
    return module


def pycuda(device):
    """Returns `pycuda.driver`, whose objects free what they hold with their last reference."""

    class Context:
        def push(self):
            device.has_context = True

    class Device:
        def __init__(self, number):
            device.require(device.initialized, "a call before init")

        def retain_primary_context(self):
            return Context()

    class Stream:
        handle = property(lambda self: self._handle)

        def __init__(self):
            self._handle = device.new_stream()

        def synchronize(self):
            device.synchronize()

    class Event:
        def __init__(self):
            self._handle = device.new_event()
            weakref.finalize(self, device.events.pop, self._handle)

        def record(self, stream):
            device.record(self._handle, stream.handle)

        def time_since(self, start):
            return device.milliseconds(start._handle, self._handle)

    class DeviceAllocation:
        def __init__(self, size):
            self._pointer = device.allocate(size)
            self._free = weakref.finalize(self, device.free, device.memory, self._pointer)

        def __int__(self):
            return self._pointer

        def free(self):
            self._free()

    def init():
        device.initialized = True

    def mem_alloc(size):
        return DeviceAllocation(size)

    def pagelocked_empty(shape, dtype):
        size = shape * np.dtype(dtype).itemsize
        block = (ctypes.c_uint8 * size).from_address(pointer := device.pin(size))
        weakref.finalize(block, device.free, device.pinned, pointer)
        return np.frombuffer(block, dtype)

    def memcpy_htod_async(dest, src, stream):
        device.copy(stream.handle, src.ctypes.data, dest, src.nbytes, upload=True)

    def memcpy_dtoh_async(dest, src, stream):
        device.copy(stream.handle, dest.ctypes.data, src, dest.nbytes, upload=False)

    parts = Context, Device, Stream, Event, DeviceAllocation, init, mem_alloc, pagelocked_empty
    return SimpleNamespace(**{part.__name__: part for part in (*parts, memcpy_htod_async, memcpy_dtoh_async)})
