"""Measures one candidate: by emulation and estimate, or on an engine."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

from mpsearch.analysis.examiner import Examiner, score_run
from mpsearch.analysis.problem import Problem
from mpsearch.analysis.reference import Reference
from mpsearch.backends.cost import Cost
from mpsearch.backends.emulate import estimate
from mpsearch.backends.engines import EngineBackend
from mpsearch.backends.timing import time_interleaved
from mpsearch.records.assignment import Assignment, Precision
from mpsearch.records.errors import CandidateError
from mpsearch.records.measurement import Measurement, Scores, SimilaritySource, Timing
from mpsearch.records.signature import Sample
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

    def measure(self, assignment: Assignment) -> Measurement:
        scores = self.examiner.full(assignment)
        return _measurement(self.problem, assignment, scores, "emulated", estimate(self.roofline, assignment))


@dataclass(frozen=True)
class EngineMeter:
    """Measures on one device. Only the headroom test, which no engine can run, is emulated."""

    problem: Problem
    backend: EngineBackend
    reference: Reference
    comparer: Comparer
    timing_sample: Sample
    examiner: Examiner | None

    def measure(self, assignment: Assignment) -> Measurement:
        """A candidate that does not build or run gets similarity 0, its reason, and no timing."""
        try:
            return self.side_by_side([assignment])[0]
        except CandidateError as error:
            scores = self.comparer.scores({0: self.comparer.broken_row()}, str(error))
            return _measurement(self.problem, assignment, scores, "measured", None)

    def side_by_side(self, assignments: Sequence[Assignment]) -> list[Measurement]:
        """Each on every sample, and timed in turns. Raises CandidateError if any does not build or run."""
        with ExitStack() as stack:
            engines = [stack.enter_context(closing(self.backend.build(assignment))) for assignment in assignments]
            scores = [score_run(engine.run, self.reference, self.comparer) for engine in engines]
            timings = time_interleaved([engine.timer(self.timing_sample) for engine in engines])
        if self.examiner:
            scores = list(map(self.examiner.with_headroom, assignments, scores))
        return [
            _measurement(self.problem, assignment, score, "measured", timing)
            for assignment, score, timing in zip(assignments, scores, timings, strict=True)
        ]


Meter = EmulatedMeter | EngineMeter
