"""Looks for errors that are too rare for a few samples to show, by running shifted copies of the samples.

A model with a near-hard choice inside, such as attention with very large scores, goes wrong where two values almost
tie. Any rounding before that choice can flip it, so a few more FP32 layers seldom help. The user is told the rate.
"""

from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import chain, islice, zip_longest

import numpy as np

from mpsearch.analysis.problem import Problem
from mpsearch.analysis.reference import open_cpu
from mpsearch.analysis.scoring import compare_each
from mpsearch.backends.protocol import Engine
from mpsearch.data.padding import Padding
from mpsearch.model.inputs import input_specs
from mpsearch.records.measurement import Point
from mpsearch.records.signature import Variant, annotated, extras_of
from mpsearch.records.study import RareErrors
from mpsearch.search.meters import Meter
from mpsearch.search.setup import Setup
from mpsearch.search.study import Worker
from mpsearch.system.progress import OutOfTimeError

_MOST_COPIES = 128
"""This many show an error of one input in 40 with a chance of 95%."""
_LEAST_COPIES = 16
_USUAL_SECONDS = 2
_SECONDS_IN_DOUBT = 100
_WIDE_MARGIN = 2.0
"""A margin of this many times the worst error means that the error differs much between samples."""


def look_for_rare_errors(setup: Setup, worker: Worker, meter: Meter, point: Point) -> RareErrors | None:
    """Stops at the deadline. Returns None if no copy was judged.

    Raises CandidateError if the point fails to run on a copy that FP32 takes.
    """
    problem, floors = setup.problem, setup.problem.goals.floors
    can_copy = setup.survey.on_cpu and not setup.reference.loops
    if not (can_copy and any(floors.values()) and point.assignment.precisions and point.qualifies(problem.goals)):
        return None
    findings = worker.study.findings(problem.move.target)
    amplifies = bool(findings and findings.has_rounding_faults and not problem.move.quantizes)
    count = _copies_to_try(problem, point, amplifies)
    if (first := next(copies := islice(_shifted_copies(setup), count), None)) is None:
        return None
    worker.progress.stage("Shifted samples", count)
    rows = []
    with suppress(OutOfTimeError), closing(meter.build(point.assignment)) as engine:
        for row in _similarities(setup, engine, chain([first], copies)):
            rows.append(row)
            worker.progress.advance()
            worker.deadline.check()
    if not (rows := [row for row in rows if row]):
        return None
    failed = sum(any(similarity < floors[name] for name, similarity in row.items()) for row in rows)
    return RareErrors(copies=len(rows), failed=failed, lowest=min(min(row.values()) for row in rows))


def _copies_to_try(problem: Problem, point: Point, has_rounding_faults: bool) -> int:
    """Returns how many copies are worth their time. A model that may amplify rounding gets many more."""
    scores, count = point.measurement.scores, min(problem.runs_in(_USUAL_SECONDS) // 2, _MOST_COPIES)
    if point.assignment.quantized.any() and not has_rounding_faults:
        return max(count, _LEAST_COPIES)  # Its margin is wide for clipping, which says nothing of rare errors.
    uneven = any(1 - item.cautious > _WIDE_MARGIN * (1 - item.similarity) > 0 for item in scores.outputs.values())
    if has_rounding_faults or uneven:
        return int(np.clip(problem.runs_in(_SECONDS_IN_DOUBT) // 2, _LEAST_COPIES, _MOST_COPIES))
    return count if count >= _LEAST_COPIES else 0


def _shifted_copies(setup: Setup) -> Iterator[Variant]:
    """Yields a copy of each of the user's samples in turn, until they have no new shift left."""
    given, rng = setup.reference.samples[: setup.reference.given], np.random.default_rng(setup.inputs.options.seed)
    padding, samples = Padding(input_specs(setup.problem.model), given), given[:_MOST_COPIES]
    for copies in zip_longest(*(padding.shifted(sample, rng) for sample in samples)):
        for sample, copy in zip(samples, copies, strict=True):
            if copy:
                yield Variant("that is shifted", "shifted", annotated(copy, extras_of(sample)))


def _similarities(setup: Setup, engine: Engine, copies: Iterable[Variant]) -> Iterator[dict[str, float]]:
    """Yields each copy's similarity by output, which is empty if FP32 does not take that copy."""
    model, reference, comparer = setup.problem.model, setup.reference, setup.comparer
    exact = open_cpu(model, setup.inputs.options.custom_ops)
    for row in compare_each(model, reference, comparer, exact, engine.run, copies):
        # A share that is pooled over all samples says nothing of a single one.
        yield {name: item.similarity for name, item in row.items() if not item.pooled}
