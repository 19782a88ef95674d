"""A simulated CUDA device. It runs no GPU, its clock is made up, and no test on it is a GPU test.

It is strict where a real one is silent. Work is done only when the stream is synchronized, so a result that is read
early is garbage. A pointer out of bounds, or memory that is freed while queued work or a graph needs it, is a misuse.
"""

import ctypes
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

ALIGNMENT = 256
GARBAGE = 0xEE


class MisuseError(Exception):
    """A call that the documented API forbids."""


class DriverError(Exception):
    """A failure that the driver reports, by the name of its CUresult."""


@dataclass
class Work:
    do: Callable[[], object]
    pointers: tuple[int, ...] = ()
    seconds: float = 0.0


@dataclass
class Device:
    name: str = "NVIDIA L4"
    capability: tuple[int, int] = (8, 9)
    cuda: int = 13000
    status: int = 0
    """What cuInit returns."""
    can_capture: bool = True
    size: int = 1 << 30
    throttling: float = 1.0
    """Work takes this much longer after half a second without a gap."""
    misuses: list[str] = field(default_factory=list)
    calls: list[str] = field(default_factory=list)

    def __post_init__(self):
        self.initialized = self.has_context = False
        self.memory, self.pinned, self.events, self.graphs, self.streams = {}, {}, {}, {}, set()
        self.queue, self.captured, self.capture_failed = [], None, False
        self.clock, self.numbers, self._unpinned = 0.0, itertools.count(1), []

    def require(self, condition, what):
        """The product may catch the error, so the tests look at `misuses` too."""
        if not condition:
            self.misuses.append(what)
            raise MisuseError(what)

    @property
    def leaks(self):
        return len(self.memory) + len(self.pinned) + len(self.events) + len(self.graphs)

    def new_stream(self):
        self.require(self.has_context, "a stream without a current context")
        self.streams.add(stream := next(self.numbers))
        return stream

    def allocate(self, size):
        self._before_allocation(size)
        if size + sum(map(len, self.memory.values())) > self.size:
            raise DriverError("CUDA_ERROR_OUT_OF_MEMORY")
        # No address is used twice, and none is a host's.
        self.memory[pointer := (1 << 60) + (next(self.numbers) << 32)] = np.full(size, GARBAGE, np.uint8)
        return pointer

    def pin(self, size):
        self._before_allocation(size)
        raw = np.full(size + ALIGNMENT, GARBAGE, np.uint8)
        block = raw[-raw.ctypes.data % ALIGNMENT :][:size]
        self.pinned[block.ctypes.data] = block
        return block.ctypes.data

    def free(self, pool, pointer):
        self.require(pointer in pool, "a free of what is not allocated")
        self.require(all(pointer not in work.pointers for work in self.queue), "a free of memory that work needs")
        # It is kept and spoilt, so that a stale view shows garbage and does not crash the tests.
        self._unpinned.append(pool.pop(pointer))
        self._unpinned[-1][:] = GARBAGE

    def bytes_at(self, pool, pointer, size):
        what = "device" if pool is self.memory else "page-locked"
        self.require(pointer in pool, f"a pointer that is not live {what} memory")
        self.require(size <= len(pool[pointer]), f"an access beyond the end of {what} memory")
        return pool[pointer][:size]

    def copy(self, stream, host, pointer, size, upload):
        def both():
            return self.bytes_at(self.pinned, host, size), self.bytes_at(self.memory, pointer, size)

        both()
        self.calls.append("upload" if upload else "download")
        self.enqueue(stream, Work(lambda: np.copyto(*both()[:: -1 if upload else 1]), (host, pointer), 1e-4))

    def enqueue(self, stream, work):
        self.require(stream in self.streams, "work on an unknown stream or the default one")
        (self.queue if self.captured is None else self.captured).append(work)

    def synchronize(self):
        self.require(self.captured is None, "a synchronization inside a capture")
        started, queue, self.queue = self.clock, self.queue, []
        for work in queue:
            self.clock += work.seconds * (self.throttling if self.clock - started > 0.5 else 1)
            work.do()

    def new_event(self):
        self.events[event := next(self.numbers)] = None
        return event

    def record(self, event, stream):
        self.require(event in self.events, "an unknown event")
        self.enqueue(stream, Work(lambda: self.events.update({event: self.clock})))

    def milliseconds(self, start, end):
        self.require(None not in (self.events.get(start), self.events.get(end)), "the time of an unfinished event")
        return (self.events[end] - self.events[start]) * 1000

    def begin_capture(self):
        self.require(self.captured is None, "a capture inside a capture")
        self.captured, self.capture_failed = [], False

    def end_capture(self):
        self.require(self.captured is not None, "the end of no capture")
        captured, self.captured = self.captured, None
        if self.capture_failed:
            raise DriverError("CUDA_ERROR_STREAM_CAPTURE_INVALIDATED")
        return self.new_graph(captured)

    def new_graph(self, works):
        self.graphs[graph := next(self.numbers)] = works
        return graph

    def _before_allocation(self, size):
        self.require(self.has_context, "an allocation without a current context")
        self.require(size > 0, "an allocation of no bytes")
        self.require(self.captured is None, "an allocation inside a capture")


class Libcuda:
    """The few functions of the driver's library that mpsearch calls through ctypes."""

    def __init__(self, device):
        def fill(reference, value):
            ctypes.cast(reference, ctypes.POINTER(ctypes.c_int))[0] = value
            return 0

        self.cuInit = lambda flags: device.status
        self.cuDeviceGet = lambda handle, number: fill(handle, number)
        self.cuDeviceGetName = lambda name, size, handle: setattr(name, "value", device.name.encode()[: size - 1])
        self.cuDriverGetVersion = lambda version: fill(version, device.cuda)
        self.cuDeviceGetAttribute = lambda value, which, handle: fill(value, device.capability[(75, 76).index(which)])
