"""When an engine fails what emulation passed, tries the corrected noise model first, and then bisects on engines."""

from collections.abc import Iterator

import numpy as np

from mpsearch.model.bisection import next_steps
from mpsearch.records.assignment import Assignment
from mpsearch.records.formats import Mask
from mpsearch.records.measurement import NOTABLE_GAIN
from mpsearch.search.forecast import Forecast
from mpsearch.search.problem import Problem
from mpsearch.search.proposals import State
from mpsearch.store.study import Candidate

_CORRECTED_TRIES = 3


def repair(state: State, forecast: Forecast) -> Iterator[Candidate]:
    yield from _with_wide_accumulators(state, forecast)
    yield from state.screened(_steps(state.problem, state.findings.answer, forecast), "engine-bisection")


def _with_wide_accumulators(state: State, forecast: Forecast) -> Iterator[Candidate]:
    """The engine's accumulators may be worse than the emulated ones, and a wide one costs less than an FP32 layer."""
    problem, answer = state.problem, state.findings.answer
    failed = (point for point in forecast.points if not point.qualifies(problem.goals) and point.measurement.timing)
    if not problem.move.quantizes and any(
        point.assignment == answer and not forecast.is_gross(point) for point in failed
    ):
        yield state.space.candidate(problem.permitted(answer.with_wide(problem.model.can_widen)), "engine-bisection")


def _steps(problem: Problem, answer: Assignment, forecast: Forecast) -> Iterator[Mask]:
    cost, moved = forecast.cost, problem.move.moved
    points = [point for point in forecast.points if point.measurement.similarity_source == "measured"]
    failed = [point for point in points if point.eligible and not point.qualifies(problem.goals)]
    if not (targets := [point for point in failed if point.origin == "bisection" or point.assignment == answer]):
        return
    target = min(targets, key=lambda point: cost.total(moved(point.assignment)))
    whole = moved(target.assignment)
    if (least := NOTABLE_GAIN * (cost.total(problem.forced) - cost.total(whole))) <= 0:
        return
    passed = [problem.forced, *(moved(point.assignment) for point in points if point.qualifies(problem.goals))]
    if sum(point.origin == "engine-bisection" for point in points) < _CORRECTED_TRIES and not forecast.is_gross(target):
        best = min(map(cost.total, passed))
        fitting = [rung for rung in forecast.ladder if rung.noise <= forecast.budget and rung.cost < best - least]
        yield from (forecast.trimmed(rung.moved) for rung in fitting[-1:])
    weight = np.maximum(cost.gain, 0) + least / len(whole)
    good = max(passed, key=lambda mask: weight[mask].sum())
    yield from next_steps(good, whole, [moved(point.assignment) for point in failed], problem.groups, weight, least)
    yield forecast.trimmed(good)
