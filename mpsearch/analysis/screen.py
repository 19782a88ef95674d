"""The screen is a few hard samples. Most bad candidates fail on them, which saves running the others."""

from mpsearch.analysis.headroom import with_headroom
from mpsearch.analysis.scoring import EmulatedScorer
from mpsearch.records.assignment import Assignment
from mpsearch.records.findings import Findings
from mpsearch.records.measurement import Scores
from mpsearch.similarity.comparer import LEAST_MARGIN

_FIRST_SIZE = 2
_LARGEST_SIZE = 4


class Screen:
    def __init__(self, scorer: EmulatedScorer) -> None:
        self.scorer, self._reference, self._goals = scorer, scorer.reference, scorer.comparer.goals
        self._samples = list(range(min(_FIRST_SIZE, scorer.reference.given)))

    @property
    def samples(self) -> tuple[int, ...]:
        """The hardest comes first."""
        return tuple(self._samples)

    def choose(self, assignment: Assignment) -> None:
        self._samples = self.scorer.hardest_first(assignment, range(self._reference.given))[:_FIRST_SIZE]

    def resume(self, findings: Findings) -> None:
        self._samples = list(findings.screen)

    def rejection(self, assignment: Assignment) -> Scores | None:
        """Returns the scores on the screen if they show that the assignment fails, whatever other samples give."""
        return scores if self._is_hopeless(scores := self.scorer.on(assignment, self._samples)) else None

    def full(self, assignment: Assignment) -> Scores:
        """Scores on every sample, with the headroom test. A failing sample that the screen lacks joins it."""
        scorer, reference = self.scorer, self._reference
        scores = scorer.on(assignment, range(len(reference.samples)))
        failing = (index for index in reference.variants if self._is_hopeless(scorer.on(assignment, [index])))
        worst = scorer.hardest_first(assignment, [*range(reference.given), *failing])[0]
        if not self._goals.passes(scores) and not self.rejection(assignment) and worst not in self._samples:
            self._samples = [worst, *self._samples][:_LARGEST_SIZE]
        return with_headroom(scorer, assignment, scores)

    def _is_hopeless(self, scores: Scores) -> bool:
        return bool(scores.failure) or any(
            LEAST_MARGIN * (1 - scores.outputs[name].lowest) > 1 - floor for name, floor in self._goals.floors.items()
        )
