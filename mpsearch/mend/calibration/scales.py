"""Turns the statistics of tensors into the scale of every pair that a model could have."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from mpsearch.mend.calibration.methods import choose_range, squared_error
from mpsearch.mend.calibration.smoothing import smooth
from mpsearch.mend.calibration.statistics import Statistics
from mpsearch.mend.calibration.weights import fitted_filter_scales, fitted_matrix_scales
from mpsearch.model.graph import Model, Node
from mpsearch.model.own_pairs import WeightScale
from mpsearch.model.placement import calibrated_reads, channel_axis, input_channel_axis, scale_families, smoothing_axis
from mpsearch.records.formats import FORMATS, FP8, INT8, Precision
from mpsearch.records.manifest import Scale, ScaleMethod
from mpsearch.records.options import CalibrationMethod
from mpsearch.records.signature import Outputs

_USABLE = 1e-20, 1e20
"""A tensor whose range is outside these bounds gets no scale."""


@dataclass(frozen=True)
class GivenRanges:
    """Ranges that need no calibration, by the name of their tensor."""

    source: ScaleMethod
    ranges: Mapping[str, float]
    weights: Mapping[str, WeightScale] = field(default_factory=dict)


class Calibrator:
    """Shown the FP32 tensors of each sample, it then gives the scales."""

    def __init__(self, model: Model, precisions: Sequence[Precision]) -> None:
        self._model, self._reads = model, {p: list(calibrated_reads(model, p)) for p in precisions}
        nodes = (node for reads in self._reads.values() for node, _ in reads)
        by_channel = (node for node in nodes if node.op_type == "Conv" or smoothing_axis(model, node) is not None)
        axes = {node.reads[0]: input_channel_axis(node) for node in by_channel}
        names = dict.fromkeys(node.reads[slot] for reads in self._reads.values() for node, slot in reads)
        self.seen = {name: Statistics(axes.get(name), sketches=FP8 in precisions) for name in names}

    def observe(self, tensors: Outputs, derived: bool = False) -> None:
        for name in self.seen.keys() & tensors.keys():
            self.seen[name].add(tensors[name], derived)

    def scales(self, method: CalibrationMethod, headroom: float, given: GivenRanges | None = None) -> list[Scale]:
        found: list[Scale] = []
        for precision, reads in self._reads.items():
            ranges = self._ranges(precision, method, headroom, given)
            lacking = {node for node, slot in reads if node.reads[slot] not in ranges}
            readers: dict[str, list[tuple[Node, int]]] = defaultdict(list)
            for node, slot in (read for read in reads if read[0] not in lacking):
                readers[node.reads[slot]].append((node, slot))
            for name, its_reads in readers.items():
                found += self._of_tensor(name, its_reads, precision, *ranges[name], smooths=not given)
            if given:
                found += self._of_weights(dict.fromkeys(n for n, _ in reads if n not in lacking), precision, given)
        if method == "auto" and not given:
            found += [fitted for item in found if not item.slot and (fitted := self._fitted_weight(item))]
        return sorted(found, key=lambda item: (self._model.by_name[item.layer].position, item.precision, item.slot))

    def _ranges(
        self, precision: Precision, method: CalibrationMethod, headroom: float, given: GivenRanges | None
    ) -> dict[str, tuple[ScaleMethod, float]]:
        """Tensors that must share a scale get the widest of their ranges."""
        families, widest = scale_families(self._model), dict[str, tuple[ScaleMethod, float]]()
        stated: dict[str, float] = {}
        for name, limit in given.ranges.items() if given else ():
            stated[families.get(name, name)] = max(limit, stated.get(families.get(name, name), 0))
        names = {node.reads[slot] for node, slot in self._reads[precision]}
        usable = [name for name, seen in self.seen.items() if name in names and seen.finite and seen.peak]
        for name in usable:
            family, seen = families.get(name, name), self.seen[name]
            if name in self._model.derived_from_constants:
                chosen: tuple[ScaleMethod, float] = "max", seen.peak
            elif given:
                chosen = given.source, given.ranges.get(name) or stated.get(family, 0)
            else:
                chosen = choose_range(seen, precision, method, headroom)
            widest[family] = max(chosen, widest.get(family, chosen), key=lambda item: item[1])
        shared = {name: widest[families.get(name, name)] for name in usable}
        return {name: item for name, item in shared.items() if _USABLE[0] < item[1] < _USABLE[1]}

    def _of_tensor(
        self,
        name: str,
        reads: Sequence[tuple[Node, int]],
        precision: Precision,
        method: ScaleMethod,
        limit: float,
        smooths: bool,
    ) -> Iterator[Scale]:
        model, seen, largest = self._model, self.seen[name], FORMATS[precision].largest
        error, smoothing = squared_error(seen, precision, limit), None
        readers = (node for node, slot in reads if not slot and input_channel_axis(node) == seen.channel_axis)
        axes = {node: axis for node in readers if (axis := smoothing_axis(model, node)) is not None}
        if smooths and precision is INT8:
            weights = [np.moveaxis(model.constants[node.reads[1]], axis, 0) for node, axis in axes.items()]
            smoothing = smooth(seen, weights, error)

        def relative(square: float) -> float:
            return float(f"{math.sqrt(square / seen.mean_square):.3g}")

        for node, slot in reads:
            plain = Scale(
                layer=node.name,
                slot=slot,
                tensor=name,
                precision=precision,
                scale=_as_fp32(limit / largest),
                method=method,
                error=relative(error),
                spread=float(f"{seen.spread():.3g}"),
            )
            if smoothing and node in axes and not slot:
                changes = {
                    "scale": _as_fp32(smoothing.limit / largest),
                    "error": relative(smoothing.squared_error),
                    "spread": float(f"{seen.spread(smoothing.factors):.3g}"),
                    "smoothing": tuple(smoothing.factors.tolist()),
                    "unsmoothed": plain.scale,
                }
                yield plain.model_copy(update=changes)
            else:
                yield plain

    def _fitted_weight(self, first: Scale) -> Scale | None:
        """Fits the weight that a layer's first input meets, where that pays. In INT8 it gains a matrix nothing."""
        model, node, seen = self._model, self._model.by_name[first.layer], self.seen[first.tensor]
        if first.smoothing or channel_axis(model, node, 1) is None or input_channel_axis(node) != seen.channel_axis:
            return None
        weight, axis = model.constants[node.reads[1]], smoothing_axis(model, node)
        if node.op_type == "Conv":
            fitted = fitted_filter_scales(weight, seen.channel_means / seen.peak, first.precision)
        elif first.precision is FP8 and seen.sketch is not None and axis is not None:
            fitted = fitted_matrix_scales(np.moveaxis(weight, axis, 0), seen.sketch / seen.peak)
        else:
            return None
        steps = tuple(map(_as_fp32, fitted))
        return Scale(
            layer=node.name, slot=1, tensor=node.reads[1], precision=first.precision, scale=steps, method="fit"
        )

    def _of_weights(self, nodes: Mapping[Node, None], precision: Precision, given: GivenRanges) -> Iterator[Scale]:
        for node in nodes:
            own = given.weights.get(node.reads[1]) if len(node.reads) > 1 and node.op_type != "Add" else None
            if own and own.precision is precision and own.axis in (None, channel_axis(self._model, node, 1)):
                steps = tuple(map(_as_fp32, np.clip(own.scale, *_USABLE).ravel()))
                scale = steps[0] if own.axis is None else steps
                yield Scale(
                    layer=node.name, slot=1, tensor=node.reads[1], precision=precision, scale=scale, method="model"
                )


def _as_fp32(value: float) -> float:
    """Returns the shortest decimal that is the same in FP32."""
    return float(str(np.float32(value)))
