"""Predicts a candidate's speed and similarity, from the cost and noise models as the measurements correct them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from mpsearch.cost.prices import MoveCost
from mpsearch.model.kinds import Kind
from mpsearch.records.formats import Mask
from mpsearch.records.measurement import TIE, Point, find_origin, pareto_front
from mpsearch.search.choice import hypervolume
from mpsearch.search.localization.noise import Attempt, NoiseModel, noise_above, noise_budget
from mpsearch.search.problem import Problem
from mpsearch.search.tradeoff import Rung, cheapest, make_ladder

_GROSS = 100.0
"""Noise this many times the predicted one is a fault, and says nothing about rounding."""
_TIMING_NOISE = 0.02
"""The standard deviation of a timing, as a share of the base's time."""
_UNFORESEEN_GAIN = 0.1
"""The standard deviation of a gain that the cost model does not see, on the same scale."""


def corrected_cost(problem: Problem, points: Sequence[Point]) -> MoveCost:
    """Fits the cost model to the measured times, by ridge regression towards its own figures.

    The gain of heavy nodes, that of the others, Casts and fusions get a factor each. Two more terms, in proportion to
    multiply-adds and to activations, start at 0: they take up a gain where the model saw none to scale.
    """
    cost, work, base = problem.cost, problem.work, _base_point(problem, points)
    timed = [point for point in points if point.measurement.timing and point.measurement.timing.source == "measured"]
    if problem.goals.objective != "qps" or not base or not timed:
        return cost
    whole, heavy = cost.total(problem.model.mask()), np.array([n.kind is Kind.HEAVY for n in problem.model.nodes])
    unforeseen = [
        _UNFORESEEN_GAIN * whole * part / (part.sum() or 1) for part in (work.multiply_adds, work.activations)
    ]
    gains, prior = np.array([cost.gain * heavy, cost.gain * ~heavy, *unforeseen]), np.array([1.0, 1, 0, 0, 1, 1])
    masks = [problem.move.moved(point.assignment) for point in timed]
    terms = np.array([[*-(gains @ m), cost.added(m), -cost.saved(m)] for m in masks]) / whole
    surprise = np.array([base.qps / point.qps - 1 for point in timed]) - terms @ prior
    factors = prior + np.linalg.solve(terms.T @ terms + _TIMING_NOISE**2 * np.eye(len(prior)), terms.T @ surprise)
    scale = 1 / base.qps / whole
    return replace(
        cost.with_added_times(max(factors[-2], 0.1) * scale),
        before=cost.before * scale,
        after=(cost.before - factors[:-2] @ gains) * scale,
        saving=cost.saving * max(factors[-1], 0) * scale,
        overhead=cost.overhead * scale,
    )


def _base_point(problem: Problem, points: Sequence[Point]) -> Point | None:
    return next((point for point in points if point.assignment == problem.move.base), None)


class Forecast:
    """Holds for one move and one state of the study.

    `rejected` are candidates that failed by emulation, and so had no trial. `running` are being measured now, and count
    as if they were on the front.
    """

    def __init__(
        self,
        problem: Problem,
        emulated: NoiseModel,
        allowed: Mask,
        points: Sequence[Point],
        rejected: Sequence[tuple[Attempt, float]],
        first_guess: float,
        running: Sequence[Mask] = (),
    ) -> None:
        self.problem, self.allowed, self.front = problem, allowed, pareto_front(points, problem.goals)
        fp32, base = find_origin(points, "fp32"), _base_point(problem, points)
        self.points = [point for point in points if problem.move.reaches(point.assignment)]
        self.cost = corrected_cost(problem, self.points)
        self._emulated, self._base_noise = emulated, base.measurement.scores.noise if base else 0.0
        masks = ((problem.move.moved(point.assignment), point) for point in self.points if point.eligible)
        usable = [(m, p.measurement.scores) for m, p in masks if not (m & ~allowed).any() and not self.is_gross(p)]
        seen = [(moved, noise_above(scores.noise, self._base_noise)) for moved, scores in usable]
        ratios = [noise / predicted for moved, noise in seen if (predicted := emulated.predict(moved)) and noise]
        scaled = replace(emulated, site_noise=emulated.site_noise * (np.median(ratios) if ratios else 1))
        self.noise = scaled.fit([*seen, *((attempt.moved, noise) for attempt, noise in rejected)], sweeps=5)
        self.attempts = [Attempt(moved, problem.goals.load(scores)) for moved, scores in usable]
        self.attempts += [attempt for attempt, _ in rejected]
        self.budget = noise_budget(self.attempts, self.noise, first_guess)
        """The most noise that is expected to qualify."""
        curve = sorted((self._amplitude(moved), 1 - scores.similarity) for moved, scores in usable)
        self._amplitudes = np.array([0.0, *(amplitude for amplitude, _ in curve)])
        self._errors = np.maximum.accumulate([0.0, *(error for _, error in curve)])
        self._corner = (fp32.speed(problem.goals.objective) if fp32 else 0.0, min(problem.goals.floors.values()))
        self._pairs = [(point.speed(problem.goals.objective), point.similarity) for point in self.front]
        self._pairs += [(self.speed(moved), self.similarity(moved)) for moved in running]
        self._area = hypervolume(self._pairs, self._corner)

    def is_gross(self, point: Point) -> bool:
        """Tells whether the point failed by far more than its rounding explains."""
        scores = point.measurement.scores
        expected = self._emulated.predict(self.problem.move.moved(point.assignment)) + self._base_noise
        return bool(scores.failure) or (not self.problem.goals.passes(scores) and scores.noise > _GROSS * expected)

    @cached_property
    def ladder(self) -> list[Rung]:
        problem = self.problem
        return make_ladder(self.cost, self.noise, self.allowed, problem.forced, problem.groups, 1.5 * self.budget)

    def passing_rungs(self) -> list[Mask]:
        return [rung.moved for rung in self.ladder if rung.noise <= self.budget]

    def trimmed(self, moved: Mask) -> Mask:
        """Returns the mask without the islands whose Casts cost more than they save."""
        return cheapest(self.cost, moved, self.problem.forced)

    def speed(self, moved: Mask) -> float:
        if self.problem.goals.objective == "qps":
            return 1 / max(self.cost.total(moved), 1e-9)
        return self.problem.work.shares(moved | self.problem.move.base.narrowed).mean

    def similarity(self, moved: Mask) -> float:
        amplitude = self._amplitude(moved)
        if amplitude <= self._amplitudes[-1]:
            return 1 - float(np.interp(amplitude, self._amplitudes, self._errors))
        slope = self._errors[-1] / self._amplitudes[-1] if self._amplitudes[-1] else 1.0
        return 1 - float(slope) * amplitude

    def crowds_the_fastest(self, moved: Mask) -> bool:
        """Whether it would tie with the fastest point, and so be chosen over it, for next to no accuracy."""
        if not self.front:
            return False
        fastest = self.front[0]
        tied = 1 - TIE <= self.speed(moved) / (fastest.speed(self.problem.goals.objective) or 1) <= 1
        return tied and 1 - self.similarity(moved) > (1 - fastest.similarity) / 2

    def is_in_a_gap(self, moved: Mask, points: int) -> bool:
        """Tells whether its speed lies well apart from all of the front's, if that is to have so many `points`."""
        speeds = np.array([point.speed(self.problem.goals.objective) for point in self.front] or [0.0])
        return bool(np.abs(speeds - self.speed(moved)).min() >= np.ptp(speeds) / (2 * points - 2))

    def promise(self, moved: Mask, optimism: float = 0.0) -> float:
        """The share by which the front's hypervolume is expected to grow."""
        if self.noise.predict(moved) > self.budget * (1 + optimism):
            return 0.0
        pair = self.speed(moved) * (1 + optimism / 20), 1 - (1 - self.similarity(moved)) * (1 - optimism)
        grown = hypervolume([*self._pairs, pair], self._corner)
        return 1 - self._area / grown if grown else 0.0

    def _amplitude(self, moved: Mask) -> float:
        return math.sqrt(self.noise.predict(moved) + self._base_noise)
