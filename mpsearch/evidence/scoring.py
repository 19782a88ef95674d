"""Scores candidates against the reference, on any engine or by emulation."""

import copy
import itertools
import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from mpsearch.backends.emulation.backend import Emulator
from mpsearch.backends.isolation.parent import ChildLostError
from mpsearch.backends.protocol import Engine
from mpsearch.cost.kernels import Kernels
from mpsearch.mend.clamping import with_room
from mpsearch.model.graph import Model
from mpsearch.observe.reference import Peak, Reference, Run, with_variant
from mpsearch.records.assignment import Assignment
from mpsearch.records.errors import CandidateError
from mpsearch.records.formats import FLOATS, FORMATS, FP16, Precision
from mpsearch.records.measurement import Scores, TaskScore
from mpsearch.records.options import Options
from mpsearch.records.signature import Outputs, Sample, ShapeProfile, Variant, profile_for
from mpsearch.records.study import FinalRun, Findings, Validation
from mpsearch.search.localization.accumulators import sums_to_watch
from mpsearch.similarity.comparer import LEAST_MARGIN, Comparer, Row, summarize
from mpsearch.similarity.metrics import AUTOMATIC, DEFAULT_FLOORS, Comparison, compare
from mpsearch.system.progress import Deadline

_FIRST_SIZE = 2
_LARGEST_SIZE = 4
_SMALL_TENSOR = 8_000
"""On tensors of fewer elements than this, ONNX Runtime keeps only one core busy."""
_MOST_THREADS = 4
_DITHERS = (1.002, 1.004, 1.006, 1.008, 1.01, 1.012)
"""As a headroom, each changes the 8-bit scales just enough for all values to round anew."""
_Result = tuple[Row, str | None]


def _compare(
    run: Run | None, reference: Reference, comparer: Comparer, index: int, kept: dict[int, Outputs]
) -> _Result:
    """The comparison on one sample, and why the run failed if it did. Outputs that a task needs go into `kept`.

    With no `run`, the candidate is the reference itself.
    """
    try:
        actual = reference.outputs[index]
        row, actual = (
            reference.judge(comparer, index, run) if run else (reference.compare(comparer, index, actual), actual)
        )
    except ChildLostError:
        raise
    except CandidateError as error:
        return comparer.broken_row(), f"{reference.name(index)} fails: {error}"
    if comparer.task and index < reference.given:
        kept[index] = actual
    return row, None


def score_run(run: Run, reference: Reference, comparer: Comparer, skipped: Collection[str] = ()) -> Scores:
    """Scores on every sample, or up to the first that fails. `skipped` holds labels of variants."""
    rows, failure, labels, kept = {}, None, reference.labels, dict[int, Outputs]()
    for index in range(len(reference.samples)):
        if labels.get(index) not in skipped:
            rows[index], failure = _compare(run, reference, comparer, index, kept)
        if failure:
            break
    return comparer.scores(rows, failure, labels, reference.task_score(comparer, kept))


def why_unusable(fp32: Run, reference: Reference, comparer: Comparer, index: int) -> str | None:
    """Says why a variant tells nothing about precision here. A wrong result at a declared shape still counts."""
    try:
        row, _ = reference.judge(comparer, index, fp32)
    except CandidateError as error:
        return f"the FP32 engine fails on it: {str(error).removesuffix('.')}"
    if reference.variants[index].kind in ("corner", "steady") or comparer.goals.passes(comparer.scores({0: row})):
        return None
    return "even the FP32 engine differs from the reference on it"


def compare_each(
    model: Model, reference: Reference, comparer: Comparer, exact: Run, run: Run, variants: Iterable[Variant]
) -> Iterator[tuple[Variant, Row]]:
    """Compares `run` with `exact` on samples that are not kept. It skips those that FP32 does not take."""
    for variant in variants:
        try:
            grown = with_variant(model, reference, variant, exact, comparer)
        except CandidateError:
            continue
        yield variant, grown.compare(comparer, len(reference.samples), run(variant.sample))


@dataclass
class _Runs:
    """What is known of one assignment, with one headroom and one TF32 setting."""

    rows: dict[int, _Result] = field(default_factory=dict)
    kept: dict[int, Outputs] = field(default_factory=dict)
    """With a task, the outputs so far, until it has been scored on all."""
    task: TaskScore | None = None


class EmulatedScorer:
    """Emulates no assignment twice on one sample. Raises OutOfTimeError when it would run past the deadline."""

    def __init__(
        self,
        model: Model,
        references: Sequence[Reference],
        comparer: Comparer,
        kernels: Kernels,
        options: Options,
        deadline: Deadline,
        on_demand: bool = False,
    ) -> None:
        """It scores on the first of `references`. Its emulator is fit to run the samples of the others too.

        `on_demand` is the emulator's.
        """
        self.model, self.reference, self.comparer, self.deadline = model, references[0], comparer, deadline
        self.kernels, self.headroom, self.custom_ops = kernels, options.headroom, options.custom_ops
        self.stressed = {p: tensors_at_risk(model, self.reference, p, self.headroom) for p in FLOATS[1:]}
        self.watched = sums_to_watch(model, references, self.headroom)
        stressed = {key: set(names) for key, names in self.stressed.items()}
        stressed[FP16] -= with_room(model, self.reference, comparer, self.headroom)
        sizes = [math.prod(shape) for shape in self.reference.shapes.values()]
        self._threads = min(os.cpu_count() or 1, _MOST_THREADS) if sum(sizes) < _SMALL_TENSOR * len(sizes) else 1
        # Each run says whether it has TF32.
        self.emulator = Emulator(
            model,
            replace(kernels, tf32=True),
            self.custom_ops,
            stressed,
            (),
            self.watched,
            self._threads > 1,
            on_demand,
        )
        self._rows: dict[Assignment, dict[tuple[float, bool], _Runs]] = {}

    def with_tf32(self, tf32: bool) -> Self:
        scorer = copy.copy(self)
        scorer.kernels = replace(self.kernels, tf32=tf32)
        return scorer

    def with_variants(self, reference: Reference) -> Self:
        """Returns a scorer for a reference that has this one's samples and peaks, and more variants after them."""
        scorer = copy.copy(self)
        scorer.reference = reference
        return scorer

    def afresh(self) -> Self:
        """Returns a scorer with the same emulator, whose runs do not count towards this one's budgets."""
        scorer = copy.copy(self)
        scorer._rows = {}
        return scorer

    def judged_by(self, comparer: Comparer) -> Self:
        scorer = self.afresh()
        scorer.comparer = comparer
        return scorer

    @cached_property
    def sum_peaks(self) -> dict[int, Peak]:
        """The peak in FP32 of each watched running sum outside bodies, by position."""
        peaks: dict[int, Peak] = {}
        for index, sample in enumerate(self.reference.samples):
            if (variant := self.reference.variants.get(index)) is None or variant.kind != "empty row":
                for position, top in self.emulator.sum_peaks(sample).items():
                    if position not in peaks or top > peaks[position].magnitude:
                        peaks[position] = Peak(top, index, top)
        return peaks

    @cached_property
    def large_sums(self) -> dict[int, Peak]:
        """Those of `sum_peaks` that come within the headroom of overflow."""
        limit = FORMATS[FP16].largest / self.headroom
        return {position: top for position, top in self.sum_peaks.items() if top.magnitude > limit}

    @property
    def dithered(self) -> list[tuple[int, float]]:
        """Each fragile sample with each dither. One run that does not tip such a sample over may be luck."""
        fragile = (index for index, variant in self.reference.variants.items() if variant.kind == "fragile")
        return list(itertools.product(fragile, _DITHERS))

    @property
    def evaluations(self) -> int:
        return len(self._rows)

    def on(self, assignment: Assignment, indices: Iterable[int], headroom: float = 1.0, tf32: bool = True) -> Scores:
        """Returns the scores on these samples. Shares that are pooled count the other samples as perfect.

        Without `tf32`, the FP32 layers add no error of their own, whatever the kernels do.
        """
        known = self._rows_of(assignment, list(indices), headroom, tf32)
        rows = {index: row for index, (row, _) in known.items()}
        first = next((row for index, row in rows.items() if index < self.reference.given), None)
        if first is None and any(item.pooled for row in rows.values() for item in row.values()):
            first = self._row(self.model.all_fp32(), 0, 1.0, tf32=False)[0]
        if first and any(item.pooled for item in first.values()):
            perfect = {name: replace(item, similarity=1.0, noise=0.0) for name, item in first.items()}
            rows |= {index: perfect for index in range(self.reference.given) if index not in rows}
        failure = next((failure for _, failure in known.values() if failure), None)
        task = None
        if self.comparer.task and known.keys() >= set(range(self.reference.given)):
            if (runs := self._runs(assignment, headroom, tf32)).task is None:
                runs.task, runs.kept = self.reference.task_score(self.comparer, runs.kept), {}
            task = runs.task
        return self.comparer.scores(rows, failure, self.reference.labels, task)

    def hardest_first(self, assignment: Assignment, indices: Iterable[int]) -> list[int]:
        rows = self._rows_of(assignment, list(indices), 1.0, True)
        return sorted(rows, key=lambda index: -self.comparer.noise(rows[index][0]))

    def _rows_of(self, assignment: Assignment, indices: list[int], headroom: float, tf32: bool) -> dict[int, _Result]:
        """Runs a few samples at once where that is faster. A user's metric is only ever called in this thread."""
        runs = self._runs(assignment, headroom, tf32)
        new = [index for index in indices if index < self.reference.given and index not in runs.rows]
        at_once = self._threads > 1 and len(new) > 1 and not self.comparer.has_user_metric
        if at_once and (run := self._runner(assignment, headroom, tf32)):
            compare_on = partial(_compare, run, self.reference, self.comparer, kept=runs.kept)
            with ThreadPoolExecutor(self._threads) as pool:
                for start in range(0, len(new), self._threads):
                    self.deadline.check()
                    indices_now = new[start : start + self._threads]
                    runs.rows.update(zip(indices_now, pool.map(compare_on, indices_now), strict=True))
        return {index: self._row(assignment, index, headroom, tf32) for index in indices}

    def _runs(self, assignment: Assignment, headroom: float, tf32: bool) -> _Runs:
        return self._rows.setdefault(assignment, {}).setdefault((headroom, tf32 and self.kernels.tf32), _Runs())

    def _runner(self, assignment: Assignment, headroom: float, tf32: bool) -> Run | None:
        """Returns None if nothing is rounded, so that the reference has the answer."""
        if not ((tf32 := tf32 and self.kernels.tf32) or assignment.precisions or self.model.fp16_io):
            return None
        self.deadline.check()
        return self.emulator.runner(assignment, headroom, tf32)

    def _row(self, assignment: Assignment, index: int, headroom: float, tf32: bool = True) -> _Result:
        if (variant := self.reference.variants.get(index)) and variant.kind == "empty row":
            headroom = 1.0
        elif variant and variant.seconds and headroom < self.headroom:
            # A large corner is run once: what passes with headroom gives the same result without.
            stressed = self._row(assignment, index, self.headroom, tf32)
            if self.comparer.goals.passes(self.comparer.scores({0: stressed[0]}, stressed[1])):
                return stressed
        if index not in (runs := self._runs(assignment, headroom, tf32)).rows:
            run = self._runner(assignment, headroom, tf32)
            runs.rows[index] = _compare(run, self.reference, self.comparer, index, runs.kept)
        return runs.rows[index]


def tensors_at_risk(model: Model, reference: Reference, precision: Precision, headroom: float) -> list[str]:
    """Returns the activations that come within the headroom of overflow, and then those whose range is unknown."""
    peaks, limit = reference.peaks, FORMATS[precision].largest
    near = [name for name, top in peaks.items() if top.magnitude * headroom > limit and name in model.touching]
    return [*near, *(name for name in model.touching if name not in peaks and name not in model.constants)]


def hardest_samples(scores: Scores) -> list[int]:
    """Returns the worst few of the user's samples for each output."""
    return [index for score in scores.outputs.values() for index, _ in score.worst_samples[:_FIRST_SIZE]]


def with_headroom(scorer: EmulatedScorer, assignment: Assignment, scores: Scores) -> Scores:
    """Lowers `cautious` to what is left if values near overflow do overflow, and 8-bit tensors clip or tip."""
    reference, touching, floats = scorer.reference, scorer.model.touching, assignment.unquantized
    narrow = {precision: floats.where(precision) for precision in floats.precisions}
    at_risk = [name for key, nodes in narrow.items() for name in scorer.stressed[key] if nodes[touching[name]].any()]
    summing = np.flatnonzero(assignment.where(FP16) & ~assignment.wide & scorer.watched).tolist()
    sums = [scorer.large_sums[position].sample for position in summing if position in scorer.large_sums]
    unknown = any(scorer.model.nodes[position].owner is not None for position in summing)
    clips = assignment.quantized.any()
    for index, dither in scorer.dithered if clips else ():
        scores = scores.at_most(scorer.on(assignment, [index], dither).lowest)
    if not (at_risk or sums or unknown or clips) or scorer.headroom == 1 or not scores.similarity:
        return scores
    unknown |= not reference.peaks.keys() >= set(at_risk)
    hardest = hardest_samples(scores) if clips else []
    if at_risk:
        # A mask has the same peak on every sample, but its overflow matters only where padding hides all from a query.
        hardest += [index for index, variant in reference.variants.items() if variant.kind == "padding"]
    samples = range(len(reference.samples)) if unknown else {*reference.peak_samples(at_risk), *sums, *hardest}
    return scores.at_most(scorer.on(assignment, samples, scorer.headroom).lowest)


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

    def score(self, assignment: Assignment) -> Scores:
        """Runs every sample only if the screen does not already reject the assignment."""
        return self.rejection(assignment) or self.full(assignment)

    def _is_hopeless(self, scores: Scores) -> bool:
        lowest = scores.lowest
        return bool(scores.failure) or any(
            not lowest[name] if self._goals.is_by_task(name) else LEAST_MARGIN * (1 - lowest[name]) > 1 - floor
            for name, floor in self._goals.floors.items()
        )


def usable_for_validation(
    samples: Sequence[Sample], backend: str, profiles: Sequence[ShapeProfile]
) -> tuple[list[Sample], tuple[str, ...]]:
    """The samples that the backend can run, and a warning for the verdict if that is not all of them."""
    usable = [sample for sample in samples if backend != "tensorrt" or profile_for(sample, profiles) is not None]
    if len(usable) == len(samples):
        return usable, ()
    outside = "lie outside --min-shapes and --max-shapes, and were not checked"
    return usable, (f"{len(samples) - len(usable)} of {len(samples)} validation samples {outside}.",)


def final_run(
    build: Callable[[], Engine],
    reference: Reference | None,
    unseen: Reference | None,
    comparer: Comparer,
    options: Options,
) -> FinalRun:
    """Runs the chosen point on the search's samples in `reference`, and on the validation samples in `unseen`."""
    try:
        with closing(build()) as engine:
            metrics = _all_metrics(engine, reference, comparer, options) if reference else {}
            scores = score_run(engine.run, unseen, comparer) if unseen else None
    except CandidateError as error:
        return FinalRun(missed=(f"The chosen model failed when it was run again: {error}",))
    if not (unseen and scores):
        return FinalRun(metrics=metrics)
    return FinalRun(
        metrics=metrics, validation=Validation(similarity=scores.similarity, scores=scores, texts=unseen.texts)
    )


def _all_metrics(
    engine: Engine, reference: Reference, comparer: Comparer, options: Options
) -> dict[str, dict[str, float]]:
    found: dict[str, dict[str, dict[int, Comparison]]] = {
        name: {metric: {} for metric in DEFAULT_FLOORS if metric not in AUTOMATIC} for name in comparer.metrics
    }
    for index in range(reference.given):
        _, actual = reference.judge(comparer, index, engine.run)
        for name, by_metric in found.items():
            for metric, comparisons in by_metric.items():
                comparisons[index] = compare(metric, reference.outputs[index][name], actual[name], options)
    return {
        name: {metric: summarize(rows).similarity for metric, rows in table.items()} for name, table in found.items()
    }
