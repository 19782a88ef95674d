"""What a search needs of the study that it runs in. The `workspace` package provides it."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from optuna.distributions import BaseDistribution

from mpsearch.records.assignment import Assignment
from mpsearch.records.formats import Precision
from mpsearch.records.measurement import Confirmations, Measurement, Origin, Point
from mpsearch.records.study import Checks, Findings
from mpsearch.system.progress import Deadline, Progress

Status = Literal["running", "measured", "failed", "lost", "dropped"]
"""`failed` did not build or run. `lost` died with its worker. `dropped` was given up, and counts for nothing."""


@dataclass(frozen=True)
class Candidate:
    assignment: Assignment
    origin: Origin
    eligible: bool
    parameters: Mapping[str, Any]
    distributions: Mapping[str, BaseDistribution]


@dataclass(frozen=True)
class Trial:
    number: int
    status: Status
    origin: Any
    """An `Origin`, or the name of a job that one worker does for all."""
    assignment: Assignment | None
    point: Point | None
    parameters: Mapping[str, Any]

    @property
    def counts(self) -> bool:
        """Whether it uses up budget, and bars its assignment from another trial."""
        return self.assignment is not None and self.status in ("running", "measured", "failed")


def barred(trials: Sequence[Trial]) -> set[Assignment | None]:
    """What gets no new trial: all that counts, and what died with two workers, unless it is the FP32 baseline."""
    deaths = Counter(trial.assignment for trial in trials if trial.status == "lost" and trial.origin != "fp32")
    return {trial.assignment for trial in trials if trial.counts or deaths[trial.assignment] > 1}


class Study(Protocol):
    def trials(self) -> list[Trial]: ...

    def points(self) -> list[Point]: ...

    def checks(self) -> Checks: ...

    def findings(self, precision: Precision) -> Findings | None: ...

    def confirmations(self) -> dict[int, Measurement]: ...

    def save(self, record: Findings | Confirmations | Checks) -> None: ...


class Recorder(Protocol):
    def claim(self, candidate: Candidate, budget: int) -> int | None:
        """Starts a trial and returns its number. Returns None if another worker was first, or the budget is spent."""

    def finish(self, point: Point) -> None: ...

    def drop(self, number: int, why: str) -> None: ...


class Peers(Protocol):
    def reap(self) -> None:
        """Ends the trials of workers that have died."""

    def once(self, job: str, done: Callable[[], bool], work: Callable[[], None]) -> None:
        """Does `work` unless it is `done`, or waits while another worker does it."""


@dataclass(frozen=True)
class Worker:
    """One process that takes part in a study."""

    study: Study
    recorder: Recorder
    peers: Peers
    deadline: Deadline
    progress: Progress
