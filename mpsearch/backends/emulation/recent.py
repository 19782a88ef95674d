"""Keeps the outputs of an emulator's latest runs, so that the check and the report need not run the winner again."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable

from mpsearch.records.signature import Outputs, Sample

_MOST_BYTES = 1 << 26
_MOST_RUNS = 256


class RecentRuns:
    def __init__(self) -> None:
        self._runs: OrderedDict[tuple[Hashable, int], tuple[Sample, Outputs, int]] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def remembering(self, run: Callable[[Sample], Outputs], settings: Hashable) -> Callable[[Sample], Outputs]:
        """`settings` stand for all that `run` depends on. A sample is known by its identity, and must not change."""

        def remembered(sample: Sample) -> Outputs:
            if (known := self._runs.get(key := (settings, id(sample)))) is None:
                self._keep(key, sample, outputs := run(sample))
            else:
                outputs = known[1]
            return {name: values.copy() for name, values in outputs.items()}

        return remembered

    def _keep(self, key: tuple[Hashable, int], sample: Sample, outputs: Outputs) -> None:
        size = sum(values.nbytes for values in (*sample.values(), *outputs.values()))
        with self._lock:
            if key not in self._runs:
                self._runs[key], self._bytes = (sample, outputs, size), self._bytes + size
            while self._bytes > _MOST_BYTES or len(self._runs) > _MOST_RUNS:
                self._bytes -= self._runs.popitem(last=False)[1][2]
