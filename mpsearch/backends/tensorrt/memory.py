"""Device memory, a stream and events, through cuda-bindings or through pycuda."""

import ctypes
import itertools
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any, Protocol

import numpy as np

from mpsearch.backends.nvidia import cuda_version
from mpsearch.records.errors import CandidateError, SetupError
from mpsearch.records.formats import Array

Launch = Callable[[], object]
_TIMING_WITH_BINDINGS_13 = (12, 8)


class Gpu(Protocol):
    """One stream on the first visible GPU. What it allocates lives until `scope` closes."""

    stream: int

    def allocate(self, size: int, scope: ExitStack) -> int: ...

    def pinned(self, size: int, scope: ExitStack) -> Array:
        """Page-locked host bytes."""

    def upload(self, pointer: int, host: Array) -> None:
        """Enqueues the copy, as `download` does. Both sides must stay as they are until `synchronize`."""

    def download(self, host: Array, pointer: int) -> None: ...

    def synchronize(self) -> None: ...

    def time(self, launch: Launch, calls: int) -> list[float]:
        """The seconds between device events around each of `calls` back-to-back launches."""

    def capture(self, launch: Launch, scope: ExitStack) -> Launch | None:
        """`launch` as a CUDA graph, or None if it cannot be captured."""


def open_gpu(described: Mapping[str, str | None]) -> Gpu:
    """Uses cuda-bindings where it suits the driver, and else pycuda."""
    problem = SetupError("it needs a package for device memory", "Run `pip install cuda-bindings`.")
    with suppress(ImportError):
        from cuda import bindings
        from cuda.bindings import driver

        if int(bindings.__version__.split(".")[0]) < 13 or cuda_version(described) >= _TIMING_WITH_BINDINGS_13:
            return BindingsGpu(driver)
        problem = SetupError(
            f"cuda-bindings {bindings.__version__} cannot time on a driver for CUDA {described['cuda']}",
            "Run `pip install 'cuda-bindings<13'`.",
        )
    with suppress(ImportError):
        from pycuda import driver

        return PycudaGpu(driver)
    raise problem


class BindingsGpu:
    def __init__(self, driver: Any) -> None:
        self._driver = driver
        self._call("cuInit", 0)
        self._call("cuCtxSetCurrent", self._call("cuDevicePrimaryCtxRetain", self._call("cuDeviceGet", 0)))
        self._stream = self._call("cuStreamCreate", 0)
        self.stream = int(self._stream)

    def _call(self, function: str, *arguments: Any) -> Any:
        status, *results = getattr(self._driver, function)(*arguments)
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise CandidateError(f"{function} failed with {status.name}")
        return results[0] if results else None

    def allocate(self, size: int, scope: ExitStack) -> int:
        pointer = self._call("cuMemAlloc", max(size, 1))
        scope.callback(self._driver.cuMemFree, pointer)
        return int(pointer)

    def pinned(self, size: int, scope: ExitStack) -> Array:
        pointer = self._call("cuMemAllocHost", max(size, 1))
        scope.callback(self._driver.cuMemFreeHost, pointer)
        return np.ctypeslib.as_array((ctypes.c_uint8 * max(size, 1)).from_address(int(pointer)))[:size]

    def upload(self, pointer: int, host: Array) -> None:
        self._call("cuMemcpyHtoDAsync", pointer, host.ctypes.data, host.nbytes, self._stream)

    def download(self, host: Array, pointer: int) -> None:
        self._call("cuMemcpyDtoHAsync", host.ctypes.data, pointer, host.nbytes, self._stream)

    def synchronize(self) -> None:
        self._call("cuStreamSynchronize", self._stream)

    def time(self, launch: Launch, calls: int) -> list[float]:
        with ExitStack() as scope:
            events = []
            for _ in range(calls + 1):
                events.append(self._call("cuEventCreate", 0))
                scope.callback(self._driver.cuEventDestroy, events[-1])
            self._call("cuEventRecord", events[0], self._stream)
            for event in events[1:]:
                launch()
                self._call("cuEventRecord", event, self._stream)
            self.synchronize()
            return [self._call("cuEventElapsedTime", *pair) / 1000 for pair in itertools.pairwise(events)]

    def capture(self, launch: Launch, scope: ExitStack) -> Launch | None:
        mode = self._driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        self._call("cuStreamBeginCapture", self._stream, mode)
        try:
            try:
                launch()
            finally:
                graph = self._call("cuStreamEndCapture", self._stream)
                scope.callback(self._driver.cuGraphDestroy, graph)
            runnable = self._call("cuGraphInstantiate", graph, 0)
        except CandidateError:
            return None
        scope.callback(self._driver.cuGraphExecDestroy, runnable)
        return lambda: self._call("cuGraphLaunch", runnable, self._stream)


class PycudaGpu:
    def __init__(self, driver: Any) -> None:
        self._driver = driver
        driver.init()
        # TensorRT works in the primary context.
        driver.Device(0).retain_primary_context().push()
        self._stream = driver.Stream()
        self.stream = int(self._stream.handle)

    def allocate(self, size: int, scope: ExitStack) -> int:
        allocation = self._driver.mem_alloc(max(size, 1))
        scope.callback(allocation.free)
        return int(allocation)

    def pinned(self, size: int, scope: ExitStack) -> Array:
        host: Array = self._driver.pagelocked_empty(max(size, 1), np.uint8)
        # It is freed with its last reference, which the scope holds.
        scope.callback([host].clear)
        return host[:size]

    def upload(self, pointer: int, host: Array) -> None:
        self._driver.memcpy_htod_async(pointer, host, self._stream)

    def download(self, host: Array, pointer: int) -> None:
        self._driver.memcpy_dtoh_async(host, pointer, self._stream)

    def synchronize(self) -> None:
        self._stream.synchronize()

    def time(self, launch: Launch, calls: int) -> list[float]:
        events = [self._driver.Event() for _ in range(calls + 1)]
        events[0].record(self._stream)
        for event in events[1:]:
            launch()
            event.record(self._stream)
        self.synchronize()
        return [end.time_since(start) / 1000 for start, end in itertools.pairwise(events)]

    def capture(self, launch: Launch, scope: ExitStack) -> Launch | None:
        """pycuda's releases have no graph capture."""
        return None
