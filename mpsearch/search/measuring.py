"""Measures one candidate: by emulation and estimate, or on an engine."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

from mpsearch.analysis.examiner import Examiner, score_run
from mpsearch.analysis.problem import Problem
from mpsearch.analysis.reference import Reference
from mpsearch.backends.cost import Cost
from mpsearch.backends.emulate import EmulatedEngine, estimate
from mpsearch.backends.engines import EngineBackend
from mpsearch.backends.protocol import Engine
from mpsearch.backends.timing import time_interleaved
from mpsearch.records.assignment import Assignment, Precision
from mpsearch.records.errors import CandidateError
from mpsearch.records.measurement import Measurement, Scores, SimilaritySource, Timing
from mpsearch.records.signature import Sample, Variant
from mpsearch.similarity import Comparer


def _measurement(
    problem: Problem, assignment: Assignment, scores: Scores, source: SimilaritySource, timing: Timing | None
) -> Measurement:
    model, fp16 = problem.model, assignment.fp16
    fp32_layers = int((model.flexible & ~fp16).sum()) + sum(node.fixed is Precision.FP32 for node in model.nodes)
    shares = problem.work.shares(fp16)
    return Measurement(scores=scores, similarity_source=source, timing=timing, shares=shares, fp32_layers=fp32_layers)


@dataclass(frozen=True)
class EmulatedMeter:
    problem: Problem
    examiner: Examiner
    roofline: Cost
    warnings: tuple[str, ...] = ()

    def measure(self, assignment: Assignment) -> Measurement:
        scores = self.examiner.full(assignment)
        return _measurement(self.problem, assignment, scores, "emulated", estimate(self.roofline, assignment))

    def build(self, assignment: Assignment) -> Engine:
        return EmulatedEngine(self.examiner.emulator, assignment, self.roofline)


@dataclass(frozen=True)
class EngineMeter:
    """Measures on one device. Only the headroom test, which no engine can run, is emulated."""

    problem: Problem
    backend: EngineBackend
    reference: Reference
    comparer: Comparer
    timing_sample: Sample
    examiner: Examiner | None
    unusable: dict[str, str] = field(default_factory=dict)
    """See `Scores.unusable`. Measuring FP32 adds to it."""

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.backend.warnings

    def build(self, assignment: Assignment) -> Engine:
        return self.backend.build(assignment)

    def measure(self, assignment: Assignment) -> Measurement:
        """A candidate that does not build or run gets similarity 0, its reason, and no timing."""
        try:
            return self.side_by_side([assignment])[0]
        except CandidateError as error:
            return self.failed(assignment, error)

    def failed(self, assignment: Assignment, error: CandidateError) -> Measurement:
        scores = self.comparer.scores({0: self.comparer.broken_row()}, str(error))
        return _measurement(self.problem, assignment, scores, "measured", None)

    def side_by_side(self, assignments: Sequence[Assignment]) -> list[Measurement]:
        """Each on every sample, and timed in turns. Raises CandidateError if any does not build or run."""
        with ExitStack() as stack:
            engines = [stack.enter_context(closing(self.backend.build(assignment))) for assignment in assignments]
            scores = list(map(self._score, assignments, engines))
            timings = time_interleaved([engine.timer(self.timing_sample) for engine in engines])
        if self.examiner:
            scores = list(map(self.examiner.with_headroom, assignments, scores))
        return [
            _measurement(self.problem, assignment, score, "measured", timing)
            for assignment, score, timing in zip(assignments, scores, timings, strict=True)
        ]

    def _score(self, assignment: Assignment, engine: Engine) -> Scores:
        if assignment.fp16.any():
            return score_run(engine.run, self.reference, self.comparer, self.unusable)
        for index, variant in self.reference.variants.items():
            if variant.label not in self.unusable and (problem := self._problem_with(engine, index, variant)):
                self.unusable[variant.label] = problem
        scores = score_run(engine.run, self.reference, self.comparer, self.unusable)
        return scores.model_copy(update={"unusable": dict(self.unusable)})

    def _problem_with(self, fp32: Engine, index: int, variant: Variant) -> str | None:
        """Why a variant says nothing about FP16 on this engine. A wrong result at a declared shape still counts."""
        try:
            row = self.reference.compare(self.comparer, index, fp32.run(variant.sample))
        except CandidateError as error:
            return f"the FP32 engine fails on it: {str(error).removesuffix('.')}"
        if variant.kind != "corner" and not self.problem.goals.passes(self.comparer.scores({0: row})):
            return "even the FP32 engine differs from the reference on it"
        return None


Meter = EmulatedMeter | EngineMeter
