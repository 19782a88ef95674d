"""Each module is one strategy that proposes candidates. All see the same state of the study."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from mpsearch.records.assignment import Assignment
from mpsearch.records.formats import Mask
from mpsearch.records.measurement import Origin
from mpsearch.records.study import Findings
from mpsearch.search.forecast import Forecast
from mpsearch.search.localization.noise import Attempt
from mpsearch.search.meters import Meter
from mpsearch.search.problem import Problem
from mpsearch.search.space import Space
from mpsearch.store.study import Candidate, Trial, barred

_MOST_REJECTIONS = 6
"""After this many planned candidates fail the screen in a row, the forecast is too far off to plan with."""
Rejections = dict[Assignment, tuple[Attempt, float]]
"""The candidates that failed the screen, each with its noise."""


@dataclass
class State:
    """The study at the moment when one candidate is asked for."""

    problem: Problem
    findings: Findings
    space: Space
    meter: Meter
    trials: Sequence[Trial]
    rejected: Rejections
    masked: Mask
    """The nodes that an attention mask passes through, and that localization's answer has moved."""
    _rejections: int = 0

    @cached_property
    def taken(self) -> set[Assignment | None]:
        return barred(self.trials)

    def is_new(self, assignment: Assignment) -> bool:
        return assignment not in self.taken and assignment not in self.rejected

    def passes_screen(self, assignment: Assignment) -> bool:
        if scores := self.meter.rejection(assignment):
            attempt = Attempt(self.problem.move.moved(assignment), self.problem.goals.load(scores))
            self.rejected[assignment] = attempt, scores.noise
        return scores is None

    def screened(self, masks: Iterable[Mask], origin: Origin) -> Iterator[Candidate]:
        """Yields those that are new and pass the screen."""
        for assignment in map(self.problem.move.apply, masks):
            if self.is_new(assignment) and self._rejections < _MOST_REJECTIONS:
                if self.passes_screen(assignment):
                    yield self.space.candidate(assignment, origin)
                self._rejections += 1


Strategy = Callable[[State, Forecast], Iterator[Candidate]]
"""Yields candidates, the best first. The planner takes the first that no trial has."""
