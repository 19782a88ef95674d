"""Looks for the edge: the cheapest assignment whose error is still allowed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mpsearch.analysis.noise import NoiseModel
from mpsearch.records.assignment import Mask
from mpsearch.records.front import Goals
from mpsearch.similarity.goals import same_scale

LEAST_GAIN = 0.005
"""A step that promises less than this share of the whole gain is not worth an experiment."""


@dataclass(frozen=True, eq=False)
class Attempt:
    fp16: Mask
    load: float
    """See `Goals.load`."""


def allowed_noise(goals: Goals, metric: str) -> float:
    """A first guess at the noise where the floor is reached. Other metrics' default floors match 1% of error."""
    return (max(1 - max(goals.floors.values()), 1e-6) if same_scale(metric, "l2") else 0.01) ** 2 / 2


def noise_budget(attempts: Sequence[Attempt], noise: NoiseModel, first_guess: float) -> float:
    """The predicted noise to aim at next: scaled from the attempt nearest the edge, within what is known."""
    known = [(noise.predict(attempt.fp16), attempt.load) for attempt in attempts]
    passed = max((amount for amount, load in known if load <= 1), default=0.0)
    failed = min((amount for amount, load in known if load > 1 and amount > passed), default=math.inf)
    near = [(abs(math.log(load)), amount / load**2) for amount, load in known if amount and 0.02 < load < 50]
    guess = 0.9 * min(near)[1] if near else first_guess
    if 1.1 * passed < guess < 0.9 * failed:
        return guess
    if failed == math.inf:
        return max(2 * passed, guess)
    return math.sqrt(failed * max(passed, failed / 16))
