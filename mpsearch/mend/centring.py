"""Measures the mean key of each attention, which can be taken off in the projection's bias at no cost."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from mpsearch.mend.keys import KeyReader, channel_shapes, projections
from mpsearch.model.graph import Model, Node
from mpsearch.observe.reference import Run
from mpsearch.records.errors import CandidateError
from mpsearch.records.formats import Floats
from mpsearch.records.manifest import Centring
from mpsearch.records.signature import Outputs, Sample, Shape
from mpsearch.similarity.parts import LEAST_OFFSET

Offsets = dict[Centring, frozenset[str]]
"""Each offset, with the names of the nodes whose values hold it."""


class KeyMeans:
    """It is shown the FP32 tensors of each sample, and then says which keys have a large common offset."""

    def __init__(self, model: Model) -> None:
        self._model, self._projections = model, projections(model)
        self._moments: dict[tuple[Node, Shape], list[Floats]] = {}

    def observe(self, tensors: Outputs) -> None:
        for node in self._projections:
            if (values := tensors.get(node.writes[0])) is not None and values.size and values.ndim > 1:
                for shape in channel_shapes(self._model, node, values.shape):
                    axes = tuple(axis for axis in range(-values.ndim, 0) if -axis > len(shape) or shape[axis] == 1)
                    moments = np.array([values.mean(axes, float), np.square(values, dtype=float).mean(axes)])
                    self._moments.setdefault((node, shape), []).append(moments.reshape(2, *shape))

    def offsets(self, run: Run, samples: Sequence[Sample]) -> Offsets:
        """The largest sample is run again, if there is an offset to look at."""
        largest = max(samples, key=lambda sample: sum(array.size for array in sample.values()))
        found: dict[Node, tuple[Centring, frozenset[str]]] = {}
        reader = None
        for (node, shape), seen in self._moments.items():
            mean, square = np.mean(seen, 0)
            # In a packed projection, queries and values thin out the offset of the keys.
            if node in found or not np.isfinite(square).all() or _offset_ratio(mean, square) < LEAST_OFFSET**0.25:
                continue
            reader = reader or KeyReader(self._model, {**largest, **run(largest)})
            with suppress(CandidateError):
                keys = reader.keys_of(node, shape)
                if (ratio := _offset_ratio(mean[keys.channels], square[keys.channels])) >= LEAST_OFFSET:
                    values = tuple(float(f"{value:.6g}") for value in (mean * keys.channels).flat)
                    item = Centring(layer=node.name, ratio=float(f"{ratio:.3g}"), shape=shape, mean=values)
                    found[node] = item, frozenset(changed.name for changed in keys.nodes)
        return dict(found.values())


def _offset_ratio(mean: Floats, square: Floats) -> float:
    """Returns by which factor centring shrinks the root mean square."""
    return float(np.sqrt(square.sum() / max((square - mean**2).sum(), 1e-12 * square.sum(), 1e-30)))
