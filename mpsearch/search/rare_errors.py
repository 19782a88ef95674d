"""Runs a winner on shifted copies that the search has not seen. One that misses the floor there is not safe."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import chain, islice

import numpy as np

from mpsearch.evidence.copies import (
    LEAST_COPIES,
    copies_to_try,
    highest_load,
    is_below,
    judged,
    shifted_copies,
    sum_up,
)
from mpsearch.evidence.scoring import compare_each
from mpsearch.observe.reference import open_outputs
from mpsearch.records.errors import CandidateError
from mpsearch.records.measurement import Point
from mpsearch.records.signature import Variant
from mpsearch.records.study import RareErrors
from mpsearch.search.meters import Meter
from mpsearch.search.setup import Setup
from mpsearch.similarity.comparer import LEAST_MARGIN
from mpsearch.store.trials import Worker
from mpsearch.system.progress import OutOfTimeError

_WIDE_MARGIN = 2.0
"""A margin of this many times the worst error means that the error differs much between samples."""


class RareErrorCheck:
    """Every point gets the same copies, and first those that an earlier point failed on.

    The worst copy of an 8-bit point that lacks the margin joins `lessons`.
    """

    def __init__(self, setup: Setup, worker: Worker, meter: Meter, lessons: list[Variant]) -> None:
        self._setup, self._worker, self._meter, self._goals = setup, worker, meter, setup.problem.goals
        self._lessons = lessons
        self._failing: list[Variant] = []
        self._tried: set[int] = set()

    def run(self, point: Point, known: Mapping[int, RareErrors]) -> RareErrors | None:
        """Returns None if there is nothing new to learn of this point. `known` holds earlier results by trial."""
        setup, goals = self._setup, self._goals
        rounds = point.assignment.precisions or setup.kernels.tf32
        if not (rounds and setup.survey.on_cpu and any(goals.floors.values()) and point.qualifies(goals)):
            return None
        if point.trial in self._tried or (point.trial in known and known[point.trial].complete):
            return None
        self._tried.add(point.trial)
        others_fail = any(item.fails(goals) for item in known.values())
        in_doubt = self._is_in_doubt(point) or any(item.lacks_margin(goals) for item in known.values())
        problem = setup.problem
        count = max(copies_to_try(problem.model, setup.reference, problem.run_seconds, in_doubt), LEAST_COPIES)
        rows, complete = list[Mapping[str, float]](), True
        worst, highest = None, 0.0
        try:
            for copy, row in self._rows(point, count):
                rows.append(row)
                if (load := highest_load(row, goals)) > highest:
                    worst, highest = copy, load
                # The first point that fails runs on all copies, so that the user learns the rate.
                hurried = len(rows) >= LEAST_COPIES and self._worker.deadline.has_timed_out()
                if hurried or (others_fail and is_below(row, goals)):
                    raise OutOfTimeError
        except OutOfTimeError:
            complete = False
        except CandidateError:
            rows.append(dict.fromkeys(goals.floors, 0.0))
        found = sum_up(rows, goals, complete)
        if found and worst and found.lacks_margin(goals) and point.assignment.quantized.any():
            self._learn(worst, highest, found)
        return found

    def _learn(self, worst: Variant, load: float, found: RareErrors) -> None:
        """The lesson asks for as much margin as the copies do. It gets the least one as any derived sample does."""
        expected = highest_load(found.cautious, self._goals)
        lesson = replace(worst, weight=max(expected / load / LEAST_MARGIN, 1))
        # One that fails may be at a tipping point, where a single run that passes shows little.
        self._lessons.append(replace(lesson, kind="fragile") if load > 1 else lesson)

    def _is_in_doubt(self, point: Point) -> bool:
        """Whether the search has seen a sign that the model amplifies rounding."""
        problem, variants = self._setup.problem, self._setup.reference.variants.values()
        findings = self._worker.study.findings(problem.move.target)
        rounding_faults = bool(findings and findings.has_rounding_faults and not problem.move.quantizes)
        if rounding_faults or any(variant.kind in ("shifted", "fragile") for variant in variants):
            return True
        # The margin of an 8-bit point is wide for clipping, which says nothing of rare errors.
        scores = () if point.assignment.quantized.any() else point.measurement.scores.outputs.values()
        return any(1 - item.cautious > _WIDE_MARGIN * (1 - item.similarity) > 0 for item in scores)

    def _rows(self, point: Point, count: int) -> Iterator[tuple[Variant, Mapping[str, float]]]:
        """Yields each copy that FP32 takes, with the similarities on it."""
        setup, worker, options = self._setup, self._worker, self._setup.inputs.options
        model, reference, labels = setup.problem.model, setup.reference, {item.label for item in self._failing}
        drawn = islice(shifted_copies(reference, np.random.default_rng(options.seed)), count)
        copies = chain(list(self._failing), (item for item in drawn if item.label not in labels))
        if (first := next(copies, None)) is None:
            return
        worker.deadline.check()
        worker.progress.stage(f"Trial {point.trial} on shifted samples", count)
        exact, copies = open_outputs(model, options.custom_ops), chain([first], copies)
        with closing(self._meter.build(point.assignment)) as engine:
            for copy, row in compare_each(model, reference, setup.comparer, exact, engine.run, copies):
                found = judged(row, self._goals)
                if is_below(found, self._goals) and copy.label not in labels:
                    self._failing.append(copy)
                if found:
                    yield copy, found
                worker.progress.advance()
                worker.deadline.check()
