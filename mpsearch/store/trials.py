"""A trial as a study holds it, and a candidate for one."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from optuna.distributions import BaseDistribution

from mpsearch.records.assignment import Assignment
from mpsearch.records.measurement import Origin, Point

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
