"""Says which Q/DQ pair of some 8-bit nodes does the most harm on one sample, and whether it clips or rounds."""

from dataclasses import dataclass

import numpy as np

from mpsearch.model.graph import Model
from mpsearch.model.magnitudes import peak
from mpsearch.records.assignment import Assignment
from mpsearch.records.formats import FORMATS
from mpsearch.records.signature import Outputs
from mpsearch.rewrite.pairs import Pair, pairs_of
from mpsearch.similarity.metrics import relative_l2


@dataclass(frozen=True)
class Harm:
    pair: Pair
    error: float
    """The relative L2 error of the operand behind the pair."""
    clips: bool
    """Whether most of that comes from values beyond the pair's range."""
    overshoot: float
    """The operand's peak, in units of the pair's range."""

    def __str__(self) -> str:
        pair = self.pair
        start = f"The {pair.precision.name} pair on {'the weight ' * pair.is_weight}'{pair.tensor}'"
        cause = f"clips values of up to {self.overshoot:.3g} times its range" if self.clips else "is too coarse"
        return f"{start} {cause}, which changes that tensor by {self.error:.1%}"


def worst_pair(model: Model, assignment: Assignment, tensors: Outputs) -> Harm:
    return max((_harm(pair, tensors) for pair in pairs_of(model, assignment)), key=lambda harm: harm.error)


def _harm(pair: Pair, tensors: Outputs) -> Harm:
    form = FORMATS[pair.precision]
    if pair.is_weight:
        return Harm(pair, relative_l2(pair.smoothed_weight(), pair.weight()), False, 1)
    factors, limit = pair.factors.astype(float) if pair.smoothing else 1.0, float(pair.scale) * form.largest
    values = (exact := tensors[pair.tensor].astype(float)) * factors
    rounded = form.dequantized(values, pair.scale) / factors
    squares, error = np.square(rounded - exact), relative_l2(exact, rounded)
    return Harm(pair, error, 2 * squares[np.abs(values) > limit].sum() > squares.sum(), peak(values) / limit)
