"""The error model: independent roundings add up in the squared error.

A site is a value that gets rounded once if any node that touches it is FP16. Every experiment, on whatever set
of nodes, is one equation for the sum of its sites. Fitting starts from equal sites and multiplies, so what is
learned about a range and about an op type combines for nodes that were never tried alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from mpsearch.backends.cost import incidence
from mpsearch.model.graph import Model
from mpsearch.model.kinds import KEEPS_VALUES
from mpsearch.model.rounding import rounded
from mpsearch.model.weights import LARGE
from mpsearch.records.assignment import Floats, Mask

_PRIOR = 4e-8
"""One FP16 rounding of a tensor gives a relative L2 error of about 2e-4."""
_FLOOR, _SATURATED = 1e-14, 0.25
Observation = tuple[Mask, float]
"""The FP16 nodes of an experiment, and its noise."""


@dataclass(frozen=True, eq=False)
class NoiseModel:
    sites: Any
    """Sites by nodes."""
    site_noise: Floats

    @classmethod
    def prior(cls, model: Model) -> Self:
        source: dict[str, str] = {}
        for node in model.nodes:
            if node.op_type in KEEPS_VALUES and node.reads and model.is_float(node.reads[0]):
                source[node.writes[0]] = source.get(node.reads[0], node.reads[0])
        members: dict[str, set[int]] = {}
        for name, positions in model.touching.items():
            values = model.constants.get(name)
            if values is None or values.size >= LARGE or not np.array_equal(values, rounded(values)):
                members.setdefault(source.get(name, name), set()).update(positions)
        return cls(
            incidence([sorted(nodes) for nodes in members.values()], len(model.nodes)), np.full(len(members), _PRIOR)
        )

    def predict(self, fp16: Mask) -> float:
        return float(self.site_noise[self.sites @ fp16 > 0].sum())

    def per_node(self) -> Floats:
        """Each site's noise, shared out among its nodes."""
        shared: Floats = self.sites.T @ (self.site_noise / np.diff(self.sites.indptr))
        return shared

    def fit(self, observations: Sequence[Observation], sweeps: int = 30) -> Self:
        """Moves on from the present values, by the update for errors that are proportional to what they measure."""
        rows = [(active, noise) for fp16, noise in observations if (active := self.sites @ fp16 > 0).any()]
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
