"""The error model: independent roundings add up in the squared error.

A site is a value that gets rounded once if any node that touches it has moved, or an 8-bit node.
Every experiment, on whatever set
of nodes, is one equation for the sum of its sites. Fitting starts from equal sites and multiplies, so what is
learned about a range and about an op type combines for nodes that were never tried alone.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from mpsearch.cost.prices import incidence
from mpsearch.model.graph import Model
from mpsearch.model.kinds import KEEPS_VALUES
from mpsearch.model.weights import LARGE
from mpsearch.records.formats import FORMATS, FP16, QUANTIZED, Floats, Mask, Precision
from mpsearch.records.measurement import Goals
from mpsearch.similarity.comparer import same_scale

_PRIOR = 4e-8
"""One FP16 rounding of a tensor gives a relative L2 error of about 2e-4, and each bit less doubles it."""
_OF_WEIGHT = 1e-4
"""A weight with 8 bits and a scale for each channel has an error of about 1%."""
_FLOOR = 1e-14
_SATURATED = 0.25
Observation = tuple[Mask, float]
"""The moved nodes of an experiment, and its noise."""


@dataclass(frozen=True, eq=False)
class NoiseModel:
    sites: Any
    """A matrix that marks the nodes of each site."""
    site_noise: Floats

    @classmethod
    def prior(cls, model: Model, precision: Precision) -> Self:
        if precision in QUANTIZED:
            scales = model.scales_of[precision]
            errors = [_OF_WEIGHT + sum(item.error**2 for item in slots.values()) for slots in scales.values()]
            return cls(incidence([[position] for position in scales], len(model.nodes)), np.array(errors))
        source: dict[str, str] = {}
        for node in model.nodes:
            if node.op_type in KEEPS_VALUES and node.reads and model.is_float(node.reads[0]):
                source[node.writes[0]] = source.get(node.reads[0], node.reads[0])
        members: dict[str, set[int]] = {}
        for name, positions in model.touching.items():
            values = model.constants.get(name)
            if values is None or values.size >= LARGE or not np.array_equal(values, FORMATS[precision].rounded(values)):
                members.setdefault(source.get(name, name), set()).update(positions)
        noise = np.full(len(members), _PRIOR * 4.0 ** (FORMATS[FP16].limits.nmant - FORMATS[precision].limits.nmant))
        return cls(incidence([sorted(nodes) for nodes in members.values()], len(model.nodes)), noise)

    def predict(self, moved: Mask) -> float:
        return float(self.site_noise[self.sites @ moved > 0].sum())

    def per_node(self) -> Floats:
        """Each site's noise, shared out among its nodes."""
        shared: Floats = self.sites.T @ (self.site_noise / np.diff(self.sites.indptr))
        return shared

    def fit(self, observations: Sequence[Observation], sweeps: int = 30) -> Self:
        """Moves on from the present values, by the update for errors that are proportional to what they measure."""
        rows = [(active, noise) for moved, noise in observations if (active := self.sites @ moved > 0).any()]
        if not rows:
            return self
        active = np.array([row for row, _ in rows], np.float64)
        seen = np.maximum([noise for _, noise in rows], _FLOOR)
        values = self.site_noise.copy()
        for _ in range(sweeps):
            predicted = active @ values
            # An error near 1 says only that the sum is at least that large.
            ratio = np.where(seen >= _SATURATED, np.maximum(seen / predicted, 1), seen / predicted)
            up, down = np.array([ratio / predicted, 1 / predicted]) @ active
            values = np.clip(values * np.divide(up, down, out=np.ones_like(up), where=down > 0), _FLOOR * 1e-3, 1)
        return replace(self, site_noise=values)


@dataclass(frozen=True, eq=False)
class Attempt:
    moved: Mask
    load: float
    """See `Goals.load`."""


def allowed_noise(goals: Goals, metric: str) -> float:
    """A first guess at the noise where the floor is reached. Other metrics' default floors match 1% of error."""
    return (max(goals.least_error, 1e-6) if same_scale(metric, "l2") else 0.01) ** 2 / 2


def noise_budget(attempts: Sequence[Attempt], noise: NoiseModel, first_guess: float) -> float:
    """The predicted noise to aim at next: scaled from the attempt nearest the floor, within what is known."""
    known = [(noise.predict(attempt.moved), attempt.load) for attempt in attempts]
    passed = max((amount for amount, load in known if load <= 1), default=0.0)
    failed = min((amount for amount, load in known if load > 1 and amount > passed), default=math.inf)
    near = [(abs(math.log(load)), amount / load**2) for amount, load in known if amount and 0.02 < load < 50]
    guess = 0.9 * min(near)[1] if near else first_guess
    if 1.1 * passed < guess < 0.9 * failed:
        return guess
    if failed == math.inf:
        return max(2 * passed, guess)
    return math.sqrt(failed * max(passed, failed / 16))


def noise_above(noise: float, base_noise: float) -> float:
    """Returns the part of a measured noise that a move added. Chance may put the difference below zero."""
    return max(noise - base_noise, 0.1 * noise)
