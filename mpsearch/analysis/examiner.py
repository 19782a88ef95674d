"""Scores candidates against the reference: on any engine, and cheaply and with memory by emulation."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from mpsearch.analysis.reference import Reference, Run
from mpsearch.backends.emulator import Emulator
from mpsearch.backends.isolation import ChildLostError
from mpsearch.model.graph import Model
from mpsearch.records.assignment import FP16_MAX, Assignment
from mpsearch.records.errors import CandidateError
from mpsearch.records.measurement import Scores
from mpsearch.records.progress import Deadline
from mpsearch.similarity.comparer import LEAST_MARGIN, Comparer, Row

_SCREEN_SIZE, _MOST_SCREEN_SIZE = 2, 4


def compare_run(run: Run, reference: Reference, comparer: Comparer, index: int) -> tuple[Row, str | None]:
    """The comparison on one sample, and why the run failed if it did."""
    try:
        actual = run(reference.samples[index])
    except ChildLostError:
        raise
    except CandidateError as error:
        return comparer.broken_row(), f"{reference.name(index)} fails: {error}"
    return reference.compare(comparer, index, actual), None


def score_run(run: Run, reference: Reference, comparer: Comparer, skipped: Collection[str] = ()) -> Scores:
    """On every sample, or up to the first that fails. `skipped` holds labels of variants."""
    rows, failure, labels = {}, None, reference.labels
    for index in range(len(reference.samples)):
        if labels.get(index) not in skipped:
            rows[index], failure = compare_run(run, reference, comparer, index)
        if failure:
            break
    return comparer.scores(rows, failure, labels)


class Examiner:
    """Emulates no assignment twice on one sample. Raises OutOfTimeError when it would run past its deadline."""

    def __init__(
        self, model: Model, reference: Reference, comparer: Comparer, headroom: float, custom_ops: Sequence[Path] = ()
    ) -> None:
        self.model, self.reference, self.comparer, self.headroom = model, reference, comparer, headroom
        self.custom_ops, self.deadline = custom_ops, Deadline()
        self.hot = [
            n for n, top in reference.peaks.items() if top.magnitude * headroom > FP16_MAX and n in model.touching
        ]
        """Tensors that come within the headroom of overflow."""
        unseen = [name for name in model.touching if name not in reference.peaks and name not in model.constants]
        self._stressed = [*self.hot, *unseen]
        self.emulator = Emulator(model, custom_ops, frozenset(self._stressed))
        self.screen = list(range(min(_SCREEN_SIZE, reference.given)))
        """The hardest samples, hardest first."""
        self._rows: dict[Assignment, dict[tuple[int, float], tuple[Row, str | None]]] = {}

    @property
    def evaluations(self) -> int:
        return len(self._rows)

    def on(self, assignment: Assignment, indices: Iterable[int], headroom: float = 1.0) -> Scores:
        """The scores on these samples. Shares that are pooled count the other samples as perfect."""
        known = {index: self._row(assignment, index, headroom) for index in indices}
        rows = {index: row for index, (row, _) in known.items()}
        first = next((row for index, row in rows.items() if index < self.reference.given), None)
        if first is None and any(item.pooled for row in rows.values() for item in row.values()):
            first = self._row(self.model.all_fp32(), 0, 1.0)[0]
        if first and any(item.pooled for item in first.values()):
            perfect = {name: replace(item, similarity=1.0, noise=0.0) for name, item in first.items()}
            rows |= {index: perfect for index in range(self.reference.given) if index not in rows}
        failure = next((failure for _, failure in known.values() if failure), None)
        return self.comparer.scores(rows, failure, self.reference.labels)

    def full(self, assignment: Assignment) -> Scores:
        """On every sample, and with the headroom test. A sample that fails joins the screen."""
        scores = self.on(assignment, range(len(self.reference.samples)))
        failing = (index for index in self.reference.variants if self.hopeless(self.on(assignment, [index])))
        worst = self._hardest(assignment, [*range(self.reference.given), *failing])[0]
        screen_missed_it = not self.comparer.goals.passes(scores) and not self.hopeless(
            self.on(assignment, self.screen)
        )
        if screen_missed_it and worst not in self.screen:
            self.screen = [worst, *self.screen][:_MOST_SCREEN_SIZE]
        return self.with_headroom(assignment, scores)

    def examine(self, assignment: Assignment) -> Scores:
        """`full`, unless the screen already shows that the assignment fails."""
        scores = self.on(assignment, self.screen)
        return scores if self.hopeless(scores) else self.full(assignment)

    def hopeless(self, partial_scores: Scores) -> bool:
        """Whether it fails whatever the other samples give."""
        return bool(partial_scores.failure) or any(
            LEAST_MARGIN * (1 - partial_scores.outputs[name].lowest) > 1 - floor
            for name, floor in self.comparer.goals.floors.items()
        )

    def choose_screen(self, assignment: Assignment) -> None:
        self.screen = self._hardest(assignment, range(self.reference.given))[:_SCREEN_SIZE]

    def with_headroom(self, assignment: Assignment, scores: Scores) -> Scores:
        """Lowers `cautious` to what is left if the values within the headroom of overflow do overflow."""
        fp16 = assignment.fp16
        at_risk = [name for name in self._stressed if fp16[self.model.touching[name]].any()]
        if not at_risk or self.headroom == 1 or not scores.similarity:
            return scores
        samples = self.peak_samples(at_risk) if set(at_risk) <= set(self.hot) else range(len(self.reference.samples))
        stressed = self.on(assignment, samples, self.headroom).outputs
        outputs = {
            name: score.model_copy(update={"cautious": min(score.cautious, stressed[name].lowest)})
            for name, score in scores.outputs.items()
        }
        return scores.model_copy(update={"outputs": outputs})

    def peak_samples(self, tensors: Iterable[str]) -> list[int]:
        """The samples on which these tensors are largest."""
        peaks = self.reference.peaks
        return [index for index, _ in Counter(peaks[name].sample for name in tensors if name in peaks).most_common()]

    def _hardest(self, assignment: Assignment, indices: Iterable[int]) -> list[int]:
        return sorted(indices, key=lambda index: -self.comparer.noise(self._row(assignment, index, 1.0)[0]))

    def _row(self, assignment: Assignment, index: int, headroom: float) -> tuple[Row, str | None]:
        if (variant := self.reference.variants.get(index)) and variant.kind == "empty row":
            headroom = 1.0
        elif variant and variant.seconds and headroom < self.headroom:
            # A large corner is run once: what passes with headroom gives the same result without.
            stressed = self._row(assignment, index, self.headroom)
            if self.comparer.goals.passes(self.comparer.scores({0: stressed[0]}, stressed[1])):
                return stressed
        if (index, headroom) not in self._rows.get(assignment, ()):
            if assignment.fp16.any():
                self.deadline.check()
                run: Run = partial(self.emulator.run, assignment, headroom=headroom)
            else:
                run = lambda _: self.reference.outputs[index]  # noqa: E731 (FP32 is the reference)
            row = compare_run(run, self.reference, self.comparer, index)
            self._rows.setdefault(assignment, {})[index, headroom] = row
        return self._rows[assignment][index, headroom]
