"""Scores candidates by emulation, on a few hard cases first."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from mpsearch.backends.emulation.backend import Emulator
from mpsearch.backends.emulation.recent import RecentRuns
from mpsearch.cost.kernels import Kernels
from mpsearch.evidence.scoring import Result, emulation_threads, result_of
from mpsearch.evidence.setup import Subject
from mpsearch.mend.clamping import with_room
from mpsearch.model.graph import Model
from mpsearch.observe.reference import Case, Peak, Reference, Run, task_score
from mpsearch.records.assignment import Assignment
from mpsearch.records.formats import FLOATS, FORMATS, FP16, Precision
from mpsearch.records.measurement import LEAST_MARGIN, Scores, TaskScore
from mpsearch.records.signature import Outputs
from mpsearch.records.study import Findings
from mpsearch.search.localization.accumulators import sums_to_watch
from mpsearch.similarity.comparer import Comparer
from mpsearch.system.progress import Deadline
from mpsearch.system.threads import in_order, usual_size

_FIRST_SIZE = 2
_SMALL_TENSOR = 8_000
"""On tensors of fewer elements than this, runs side by side spend much of their time allocating."""


@dataclass
class _Runs:
    """What is known of one assignment, with one headroom and one TF32 setting."""

    rows: dict[str, Result] = field(default_factory=dict)
    kept: dict[str, Outputs] = field(default_factory=dict)
    """With a task, the outputs so far, until it has been scored on all."""
    task: TaskScore | None = None


class EmulatedScorer:
    """Emulates no assignment twice on one sample. Raises OutOfTimeError when it would run past the deadline."""

    def __init__(self, subject: Subject, kernels: Kernels, deadline: Deadline, on_demand: bool = False) -> None:
        """`on_demand` is the emulator's."""
        model, options = subject.inputs.model, subject.inputs.options
        reference, comparer = subject.reference, subject.comparer
        self.model, self.reference, self.comparer, self.deadline = model, reference, comparer, deadline
        self.kernels, self.headroom, self.custom_ops = kernels, options.headroom, options.custom_ops
        self.stressed = {p: tensors_at_risk(model, self.reference, p, self.headroom) for p in FLOATS[1:]}
        self.watched = sums_to_watch(model, reference, self.headroom)
        stressed = {key: set(names) for key, names in self.stressed.items()}
        stressed[FP16] -= with_room(model, self.reference, comparer, self.headroom)
        self.threads = emulation_threads(reference, comparer)
        concurrent = self.threads > 1 and usual_size(reference.shapes.values()) < _SMALL_TENSOR
        self.emulator = Emulator(
            model,
            replace(kernels, tf32=True),  # Each run says whether it has TF32.
            self.custom_ops,
            stressed,
            watched=self.watched,
            concurrent=concurrent,
            on_demand=on_demand,
        )
        self._rows: dict[Assignment, dict[tuple[float, bool], _Runs]] = {}
        self._recent = RecentRuns()

    def with_tf32(self, tf32: bool) -> Self:
        scorer = copy.copy(self)
        scorer.kernels = replace(self.kernels, tf32=tf32)
        return scorer

    def with_comparer(self, comparer: Comparer) -> Self:
        """Returns a scorer with the same emulator and inputs."""
        scorer = copy.copy(self)
        scorer.comparer, scorer._rows = comparer, {}
        return scorer

    @cached_property
    def sum_peaks(self) -> dict[int, Peak]:
        """The peak in FP32 of each watched running sum outside bodies, by position."""
        peaks: dict[int, Peak] = {}
        cases = [case for case in self.reference.cases.values() if case.kind != "empty row"]
        found = in_order(self.emulator.sum_peaks, (case.sample for case in cases), self.threads)
        for case, tops in zip(cases, found, strict=True):
            for position, top in tops.items():
                if position not in peaks or top > peaks[position].magnitude:
                    peaks[position] = Peak(top, case.id, top)
        return peaks

    @cached_property
    def large_sums(self) -> dict[int, Peak]:
        """Those of `sum_peaks` that come within the headroom of overflow."""
        limit = FORMATS[FP16].largest / self.headroom
        return {position: top for position, top in self.sum_peaks.items() if top.magnitude > limit}

    @property
    def evaluations(self) -> int:
        return len(self._rows)

    def on(
        self, assignment: Assignment, ids: Iterable[str], headroom: float = 1.0, tf32: bool = True, strict: bool = False
    ) -> Scores:
        """Returns the scores on these cases. Shares that are pooled count the other samples as perfect.

        Without `tf32`, the FP32 layers add no error of their own, whatever the kernels do.
        If it is `strict`, no failure rate excuses the worst samples.
        """
        known, samples = self._rows_of(assignment, list(ids), headroom, tf32), self.reference.samples
        rows = {key: row for key, row in known.items() if not isinstance(row, Scores)}
        if failure := next((row for row in known.values() if isinstance(row, Scores)), None):
            return failure
        if any(item.pooled for row in rows.values() for item in row.values()):
            first = self.reference.compare(self.comparer, samples[0], samples[0].outputs)
            rows = {case.id: first for case in samples} | rows
        task = None
        if self.comparer.task and all(case.id in known for case in samples):
            if (runs := self._runs(assignment, headroom, tf32)).task is None:
                runs.task, runs.kept = task_score(self.comparer, samples, runs.kept), {}
            task = runs.task
        return (self.comparer.tolerating(0) if strict else self.comparer).scores(rows, self.reference.stress, task)

    def runner(self, assignment: Assignment, for_any_input: bool = False) -> Run:
        """Runs it as an engine would. The search itself watches only the sums that its own cases could overflow."""
        emulator = self.emulator.watching_all() if for_any_input else self.emulator
        run = emulator.runner(assignment, tf32=self.kernels.tf32)
        return run if self.reference.feedback else self._recent.remembering(run, (assignment, self.kernels.tf32))

    def hardest_first(self, assignment: Assignment, ids: Iterable[str]) -> list[str]:
        rows = self._rows_of(assignment, list(ids), 1.0, True)
        return sorted(rows, key=lambda key: -(2 if isinstance(row := rows[key], Scores) else self.comparer.noise(row)))

    def _rows_of(self, assignment: Assignment, ids: list[str], headroom: float, tf32: bool) -> dict[str, Result]:
        """Runs a few samples at once where that is faster."""
        runs, cases = self._runs(assignment, headroom, tf32), [self.reference.cases[key] for key in ids]
        usual = (case for case in cases if not case.seconds and (headroom == 1 or case.kind != "empty row"))
        new = [case for case in dict.fromkeys(usual) if case.id not in runs.rows]
        if self.threads > 1 and len(new) > 1 and (run := self._runner(assignment, headroom, tf32)):
            compare_on = partial(result_of, run, self.reference, self.comparer, kept=runs.kept)
            for case, result in zip(new, in_order(compare_on, new, self.threads), strict=True):
                runs.rows[case.id] = result
                self.deadline.check()
        return {case.id: self._row(assignment, case, headroom, tf32) for case in cases}

    def _runs(self, assignment: Assignment, headroom: float, tf32: bool) -> _Runs:
        return self._rows.setdefault(assignment, {}).setdefault((headroom, tf32 and self.kernels.tf32), _Runs())

    def _runner(self, assignment: Assignment, headroom: float, tf32: bool) -> Run | None:
        """Returns None if nothing is rounded, so that the reference has the answer."""
        if not ((tf32 := tf32 and self.kernels.tf32) or assignment.precisions or self.model.fp16_io):
            return None
        self.deadline.check()
        if headroom == 1 and tf32 == self.kernels.tf32:
            return self.runner(assignment)
        return self.emulator.runner(assignment, headroom, tf32)

    def _row(self, assignment: Assignment, case: Case, headroom: float, tf32: bool) -> Result:
        if case.kind == "empty row":
            headroom = 1.0
        elif case.seconds and headroom < self.headroom:
            # A large corner is run once: what passes with headroom gives the same result without.
            stressed = self._row(assignment, case, self.headroom, tf32)
            if not isinstance(stressed, Scores) and self.comparer.goals.passes(self.comparer.scores({"": stressed})):
                return stressed
        if case.id not in (runs := self._runs(assignment, headroom, tf32)).rows:
            run = self._runner(assignment, headroom, tf32)
            runs.rows[case.id] = result_of(run, self.reference, self.comparer, case, runs.kept)
        return runs.rows[case.id]


def tensors_at_risk(model: Model, reference: Reference, precision: Precision, headroom: float) -> list[str]:
    """Returns the activations that come within the headroom of overflow, and then those whose range is unknown."""
    peaks, limit = reference.peaks, FORMATS[precision].largest
    near = [name for name, top in peaks.items() if top.magnitude * headroom > limit and name in model.touching]
    return [*near, *(name for name in model.touching if name not in peaks and name not in model.constants)]


def hardest_samples(scores: Scores) -> list[str]:
    """Returns the worst few of the user's samples for each output."""
    return [key for score in scores.outputs.values() for key, _ in score.worst_samples[:_FIRST_SIZE]]


def with_headroom(scorer: EmulatedScorer, assignment: Assignment, scores: Scores) -> Scores:
    """Adds the stress case in which values near overflow do overflow, and 8-bit tensors clip."""
    reference, touching, floats = scorer.reference, scorer.model.touching, assignment.unquantized
    narrow = {precision: floats.where(precision) for precision in floats.precisions}
    at_risk = [name for key, nodes in narrow.items() for name in scorer.stressed[key] if nodes[touching[name]].any()]
    summing = np.flatnonzero(assignment.where(FP16) & ~assignment.wide & scorer.watched).tolist()
    sums = [scorer.large_sums[position].case for position in summing if position in scorer.large_sums]
    unknown = any(scorer.model.nodes[position].owner is not None for position in summing)
    clips = assignment.quantized.any()
    if not (at_risk or sums or unknown or clips) or scorer.headroom == 1 or not scores.similarity > 0:
        return scores
    unknown |= not reference.peaks.keys() >= set(at_risk)
    hardest = hardest_samples(scores) if clips else []
    if at_risk:
        # A mask has the same peak on every sample, but its overflow matters only where padding hides all from a query.
        hardest += [case.id for case in reference.of_kind("padding")]
    ids = reference.cases if unknown else dict.fromkeys([*reference.peak_cases(at_risk), *sums, *hardest])
    enlarged = scorer.on(assignment, ids, scorer.headroom)
    return scores.with_stress(f"with values {scorer.headroom:g} times as large", enlarged)


class Screen:
    def __init__(self, scorer: EmulatedScorer) -> None:
        self.scorer, self._reference, self._goals = scorer, scorer.reference, scorer.comparer.goals
        self._size = _FIRST_SIZE + scorer.comparer.tolerated
        self._usual = [case.id for case in scorer.reference.of_kind("sample", "counterexample")]
        self.cases = self._usual[: self._size]
        """The ids of the cases that every candidate is tried on first. The hardest comes first."""

    def choose(self, assignment: Assignment) -> None:
        self.cases = self.scorer.hardest_first(assignment, self._usual)[: self._size]

    def resume(self, findings: Findings) -> None:
        self.cases = [key for key in findings.screen if key in self._reference.cases] or self.cases

    def rejection(self, assignment: Assignment) -> Scores | None:
        """Returns the scores on the screen if they show that the assignment fails, whatever other cases give."""
        return scores if self._is_hopeless(scores := self.scorer.on(assignment, self.cases)) else None

    def full(self, assignment: Assignment) -> Scores:
        """Scores on every case, with the headroom test, unless one of the samples has left it no similarity at all."""
        has_task = bool(self.scorer.comparer.task)
        return self._score_until(assignment, (), lambda scores: not (scores.similarity or has_task))

    def score(self, assignment: Assignment) -> Scores:
        """Stops at the first case that shows the assignment to fail."""
        likeliest = [key for key in self._reference.stress if not self._reference.cases[key].seconds]
        return self.rejection(assignment) or self._score_until(assignment, likeliest, self._is_hopeless)

    def _score_until(self, assignment: Assignment, first: Iterable[str], is_over: Callable[[Scores], bool]) -> Scores:
        """Runs the screen, the `first` cases and the rest. A failing case that the screen lacks joins it."""
        scorer, reference, count = self.scorer, self._reference, len(self.cases)
        order = list(dict.fromkeys([*self.cases, *first, *reference.cases]))
        while count < len(order) and not is_over(scorer.on(assignment, order[:count])):
            count += max(scorer.threads, count // 4)
        tried, stress = set(order[:count]), reference.stress
        scores = scorer.on(assignment, ids := [key for key in reference.cases if key in tried])
        if not self._goals.passes(scores) and not self.rejection(assignment):
            likely = (key for key in ids if key not in stress or self._is_hopeless(scorer.on(assignment, [key])))
            if (worst := scorer.hardest_first(assignment, likely)[0]) not in self.cases:
                # Probes run on the first cases, and learn nothing from one that only has to be finite.
                self.cases = sorted([worst, *self.cases][: self._size + _FIRST_SIZE], key=self._shows_no_error)
        return with_headroom(scorer, assignment, scores) if count >= len(order) else scores

    def _shows_no_error(self, key: str) -> bool:
        return self._reference.cases[key].finite_only

    def _is_hopeless(self, scores: Scores) -> bool:
        lowest = scores.lowest
        return bool(scores.failure) or any(
            not lowest[name] if self._goals.is_by_task(name) else LEAST_MARGIN * (1 - lowest[name]) > 1 - floor
            for name, floor in self._goals.floors.items()
        )
