"""What every backend does: build an assignment, run it, time it."""

from collections.abc import Sequence
from typing import Protocol

from mpsearch.records.assignment import Assignment
from mpsearch.records.measurement import Timing
from mpsearch.records.signature import Outputs, Sample


class Engine(Protocol):
    """One built candidate. `run` and `time` raise CandidateError."""

    def run(self, sample: Sample) -> Outputs: ...

    def time(self, sample: Sample) -> Timing: ...

    def close(self) -> None: ...


class Backend(Protocol):
    def build(self, assignment: Assignment, marks: Sequence[str] = ()) -> Engine:
        """`marks` are inner tensors that `run` returns too. Raises CandidateError."""

    def close(self) -> None: ...
