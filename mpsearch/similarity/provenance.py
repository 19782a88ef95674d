"""What the FP32 model shows of how a sample's outputs came about, beyond their values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mpsearch.records.formats import Array
from mpsearch.similarity.detections import Detections
from mpsearch.similarity.rows import Ranked


class Alternative(NamedTuple):
    """Other values of an output's elements, which a runner-up at a near tie would give."""

    places: Array
    """Indices into the flattened output."""
    values: Array


@dataclass(frozen=True)
class Provenance:
    rankings: Mapping[str, Ranked] = field(default_factory=dict)
    """What each TopK saw, by node name."""
    levels: Mapping[str, Array] = field(default_factory=dict)
    """What each output would be if its learned part were zero. It broadcasts to the output's shape."""
    alternatives: Mapping[str, Sequence[Alternative]] = field(default_factory=dict)
    detections: Sequence[Detections] = ()


def nearest_alternative(reference: Array, actual: Array, alternatives: Sequence[Alternative], exact: bool) -> Array:
    """Returns the reference with the choice that the candidate made at each near tie. Labels must be `exact`."""
    nearest = reference.copy() if alternatives else reference
    for places, values in alternatives:
        found = actual.flat[places]
        if exact:
            is_nearer = values == found
        else:
            is_nearer = np.abs(values - found.astype(float)) < np.abs(nearest.flat[places] - found.astype(float))
        nearest.flat[places[is_nearer]] = values[is_nearer]
    return nearest
