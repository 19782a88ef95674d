"""Predicts a candidate's speed and similarity, from the cost and noise models as the measurements correct them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from mpsearch.analysis.edge import Attempt, noise_budget
from mpsearch.analysis.noise import NoiseModel, Observation
from mpsearch.analysis.problem import Problem
from mpsearch.analysis.tradeoff import Rung, cheapest, make_ladder
from mpsearch.backends.cost import Cost
from mpsearch.model.kinds import Kind
from mpsearch.records.assignment import Mask
from mpsearch.records.front import TIE, Point, find_origin, hypervolume, pareto_front

GROSS = 100.0
"""Noise this many times the predicted one is a fault, and says nothing about rounding."""
_TIMING_NOISE, _UNFORESEEN_GAIN = 0.02, 0.1
"""Standard deviations, as shares of the FP32 time."""


def corrected_cost(problem: Problem, points: Sequence[Point]) -> Cost:
    """Fits the cost model to the measured times, by ridge regression towards its own figures.

    The gain of heavy nodes, that of the others, and Casts get a factor each. Two more terms, in proportion to
    multiply-adds and to activations, start at 0: they take up a gain where the model saw none to scale.
    """
    cost, work, fp32 = problem.cost, problem.work, find_origin(points, "fp32")
    timed = [point for point in points if point.measurement.timing and point.measurement.timing.source == "measured"]
    if problem.goals.objective != "qps" or not fp32 or not timed:
        return cost
    whole, heavy = cost.total(problem.model.mask()), np.array([n.kind is Kind.HEAVY for n in problem.model.nodes])
    unforeseen = [
        _UNFORESEEN_GAIN * whole * part / (part.sum() or 1) for part in (work.multiply_adds, work.activations)
    ]
    gains, prior = np.array([cost.gain * heavy, cost.gain * ~heavy, *unforeseen]), np.array([1.0, 1, 0, 0, 1])
    masks = [point.assignment.fp16 for point in timed]
    terms = np.array([[*-(gains @ fp16), cost.cast[cost.casts(fp16)].sum()] for fp16 in masks]) / whole
    surprise = np.array([fp32.qps / point.qps - 1 for point in timed]) - terms @ prior
    factors = prior + np.linalg.solve(terms.T @ terms + _TIMING_NOISE**2 * np.eye(len(prior)), terms.T @ surprise)
    scale = 1 / fp32.qps / whole
    return replace(
        cost,
        fp32=cost.fp32 * scale,
        fp16=(cost.fp32 - factors[:-1] @ gains) * scale,
        cast=cost.cast * max(factors[-1], 0.1) * scale,
        overhead=cost.overhead * scale,
    )


class Forecast:
    """For one state of the study. `rejected` are candidates that failed by emulation, and so had no trial."""

    def __init__(
        self,
        problem: Problem,
        emulated: NoiseModel,
        allowed: Mask,
        points: Sequence[Point],
        rejected: Sequence[tuple[Attempt, float]],
        first_guess: float,
    ) -> None:
        self.problem, self.allowed = problem, allowed
        self.cost = corrected_cost(problem, points)
        self.front = pareto_front(points, problem.goals)
        fp32 = find_origin(points, "fp32")
        self._base_noise = fp32.measurement.scores.noise if fp32 else 0.0
        usable = [
            point
            for point in points
            if point.eligible and not (point.assignment.fp16 & ~allowed).any() and not self.is_gross(point, emulated)
        ]
        seen: list[Observation] = [
            (point.assignment.fp16, max(noise - self._base_noise, 0.1 * noise))
            for point in usable
            for noise in [point.measurement.scores.noise]
        ]
        ratios = [noise / predicted for fp16, noise in seen if (predicted := emulated.predict(fp16)) and noise]
        scaled = replace(emulated, site_noise=emulated.site_noise * (np.median(ratios) if ratios else 1))
        self.noise = scaled.fit([*seen, *((attempt.fp16, noise) for attempt, noise in rejected)], sweeps=5)
        attempts = [Attempt(point.assignment.fp16, problem.goals.load(point.measurement.scores)) for point in usable]
        self.budget = noise_budget([*attempts, *(attempt for attempt, _ in rejected)], self.noise, first_guess)
        """The most noise that is expected to qualify."""
        curve = sorted((self._amplitude(point.assignment.fp16), 1 - point.similarity) for point in usable)
        self._amplitudes = np.array([0.0, *(amplitude for amplitude, _ in curve)])
        self._errors = np.maximum.accumulate([0.0, *(error for _, error in curve)])
        self._corner = (fp32.speed(problem.goals.objective) if fp32 else 0.0, min(problem.goals.floors.values()))
        self._pairs = [(point.speed(problem.goals.objective), point.similarity) for point in self.front]
        self._area = hypervolume(self._pairs, self._corner)

    def is_gross(self, point: Point, emulated: NoiseModel) -> bool:
        scores = point.measurement.scores
        expected = emulated.predict(point.assignment.fp16) + self._base_noise
        return bool(scores.failure) or (not self.problem.goals.passes(scores) and scores.noise > GROSS * expected)

    @cached_property
    def ladder(self) -> list[Rung]:
        problem = self.problem
        return make_ladder(self.cost, self.noise, self.allowed, problem.forced, problem.groups, 1.5 * self.budget)

    def trimmed(self, fp16: Mask) -> Mask:
        """Without the FP16 islands whose Casts cost more than they save."""
        return cheapest(self.cost, fp16, self.problem.forced)

    def speed(self, fp16: Mask) -> float:
        if self.problem.goals.objective == "qps":
            return 1 / max(self.cost.total(fp16), 1e-9)
        return self.problem.work.shares(fp16).mean

    def similarity(self, fp16: Mask) -> float:
        amplitude = self._amplitude(fp16)
        if amplitude <= self._amplitudes[-1]:
            return 1 - float(np.interp(amplitude, self._amplitudes, self._errors))
        slope = self._errors[-1] / self._amplitudes[-1] if self._amplitudes[-1] else 1.0
        return 1 - float(slope) * amplitude

    def crowds_the_fastest(self, fp16: Mask) -> bool:
        """Whether it would tie with the fastest point, and so be chosen over it, for next to no accuracy."""
        if not self.front:
            return False
        fastest = self.front[0]
        tied = 1 - TIE <= self.speed(fp16) / (fastest.speed(self.problem.goals.objective) or 1) <= 1
        return tied and 1 - self.similarity(fp16) > (1 - fastest.similarity) / 2

    def expect(self, running: Sequence[Mask]) -> None:
        """Counts candidates that other workers are measuring as if they were on the front."""
        self._pairs += [(self.speed(fp16), self.similarity(fp16)) for fp16 in running]
        self._area = hypervolume(self._pairs, self._corner)

    def promise(self, fp16: Mask, optimism: float = 0.0) -> float:
        """The share by which the front's hypervolume is expected to grow."""
        if self.noise.predict(fp16) > self.budget * (1 + optimism):
            return 0.0
        pair = self.speed(fp16) * (1 + optimism / 20), 1 - (1 - self.similarity(fp16)) * (1 - optimism)
        grown = hypervolume([*self._pairs, pair], self._corner)
        return 1 - self._area / grown if grown else 0.0

    def _amplitude(self, fp16: Mask) -> float:
        return math.sqrt(self.noise.predict(fp16) + self._base_noise)
