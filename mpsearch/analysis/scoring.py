"""Scores candidates against the reference: on any engine, and cheaply and with memory by emulation."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial

from mpsearch.analysis.reference import Reference, Run
from mpsearch.backends.emulation.emulator import Emulator
from mpsearch.backends.isolation.parent import ChildLostError
from mpsearch.model.graph import Model
from mpsearch.records.assignment import Assignment
from mpsearch.records.errors import CandidateError
from mpsearch.records.formats import FORMATS, PRECISIONS, Precision
from mpsearch.records.measurement import Scores
from mpsearch.records.options import Options
from mpsearch.similarity.comparer import Comparer, Row
from mpsearch.system.progress import Deadline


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


class EmulatedScorer:
    """Emulates no assignment twice on one sample. Raises OutOfTimeError when it would run past the deadline."""

    def __init__(
        self, model: Model, reference: Reference, comparer: Comparer, options: Options, deadline: Deadline
    ) -> None:
        self.model, self.reference, self.comparer, self.deadline = model, reference, comparer, deadline
        self.headroom, self.custom_ops = options.headroom, options.custom_ops
        self.stressed = {p: tensors_at_risk(model, reference, p, self.headroom) for p in PRECISIONS[1:]}
        self.emulator = Emulator(model, self.custom_ops, {key: set(names) for key, names in self.stressed.items()})
        self._rows: dict[Assignment, dict[tuple[int, float], tuple[Row, str | None]]] = {}

    @property
    def evaluations(self) -> int:
        return len(self._rows)

    def on(self, assignment: Assignment, indices: Iterable[int], headroom: float = 1.0) -> Scores:
        """Returns the scores on these samples. Shares that are pooled count the other samples as perfect."""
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

    def hardest_first(self, assignment: Assignment, indices: Iterable[int]) -> list[int]:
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
            if assignment.precisions:
                self.deadline.check()
                run: Run = partial(self.emulator.run, assignment, headroom=headroom)
            else:
                run = lambda _: self.reference.outputs[index]  # noqa: E731 (FP32 is the reference)
            row = compare_run(run, self.reference, self.comparer, index)
            self._rows.setdefault(assignment, {})[index, headroom] = row
        return self._rows[assignment][index, headroom]


def tensors_at_risk(model: Model, reference: Reference, precision: Precision, headroom: float) -> list[str]:
    """Returns the activations that come within the headroom of overflow, and then those whose range is unknown."""
    peaks, limit = reference.peaks, FORMATS[precision].largest
    near = [name for name, top in peaks.items() if top.magnitude * headroom > limit and name in model.touching]
    return [*near, *(name for name in model.touching if name not in peaks and name not in model.constants)]
