"""Measures how large each FP32 tensor gets, and how quiet its rows. A row is a line along the last axis."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import TensorProto

from mpsearch.mend.rescaling.bodies import FILLER, BodySession
from mpsearch.model.graph import Model
from mpsearch.observe.reference import Reference, open_cpu
from mpsearch.records.errors import CandidateError
from mpsearch.records.formats import Array

_FILLER_GAP = 1024
"""A filler lies at least this many times further out than every other value of its tensor."""
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Span:
    peak: float
    """The largest magnitude, without fillers."""
    quiet: float
    """The root mean square of the quietest row that is not all zero. Infinite if there is none."""
    typical: float
    """The mean over the rows of their root mean square, on the quietest sample."""
    has_fillers: bool
    """Whether it holds a mask's huge negative values."""
    loudest_sample: str = ""
    quietest_sample: str = ""


def statistics(values: Array) -> tuple[float, float, float, float]:
    """Returns figures that combine over samples by their maximum. `BodySession` gives the same ones.

    They are the lowest value negated, the peak of those above `FILLER`, and the inverses of `quiet` and `typical`.
    """
    if not values.size:
        return 0, 0, 0, 0
    lowest = least = float(values.min())
    if not lowest > FILLER:
        lowest, values = float(np.fmin.reduce(values, None)), np.where(values > FILLER, values, 0)
        least = float(values.min())
    rows = values.reshape(-1, values.shape[-1] if values.ndim else 1)
    levels = np.sqrt(np.einsum("ij,ij->i", rows, rows) / rows.shape[1])
    quiet, typical = float(levels.min(where=levels > 0, initial=np.inf)), float(levels.mean()) or math.inf
    return -lowest if lowest < 0 else 0, max(float(values.max()), -least), 1 / quiet, 1 / typical


def span_of(figures: Sequence[float], loudest_sample: str = "", quietest_sample: str = "") -> Span:
    depth, rest, *inverses = figures
    has_fillers = depth >= -FILLER and rest * _FILLER_GAP < depth
    quiet, typical = (1 / inverse if inverse else math.inf for inverse in inverses)
    return Span(rest if has_fillers else max(depth, rest), quiet, typical, has_fillers, loudest_sample, quietest_sample)


def measure_spans(
    model: Model, reference: Reference, extrapolated: Mapping[str, float], custom_ops: Sequence[Path]
) -> dict[str, Span]:
    """Returns the span of each constant, and of each activation that the samples and the stress cases reach."""
    rows: dict[str, dict[str, Sequence[float]]] = {}
    with np.errstate(all="ignore"):
        for key, found in _runs(model, reference, custom_ops):
            for name, figures in found.items():
                rows.setdefault(name, {})[key] = figures
        constants = (name for name in model.constants if model.dtypes[name] == TensorProto.FLOAT)
        spans = {name: span_of(statistics(model.constants[name])) for name in constants}
    for name, by_sample in rows.items():
        figures = [max(column) for column in zip(*by_sample.values(), strict=True)]
        loudest = max(by_sample, key=lambda key: max(by_sample[key][:2]))
        # Of a large corner, only the peaks are known.
        if name in reference.peaks and not span_of(figures).has_fillers:
            figures[1] = max(figures[1], reference.peaks[name].magnitude, extrapolated.get(name, 0))
        spans[name] = span_of(figures, loudest, max(by_sample, key=lambda key: by_sample[key][2]))
    return {name: span for name, span in spans.items() if math.isfinite(span.peak)}


def _runs(
    model: Model, reference: Reference, custom_ops: Sequence[Path]
) -> Iterator[tuple[str, Mapping[str, Sequence[float]]]]:
    cases, run = [case for case in reference.cases.values() if case.kind != "empty row"], open_cpu(model, custom_ops)
    for case in (case for case in cases if not case.seconds):
        tensors = {**case.sample, **run(case.sample)}
        yield case.id, {name: statistics(values) for name, values in tensors.items() if values.dtype == np.float32}
        del tensors
    if any(node.owner is not None for node in model.nodes):
        try:
            session = BodySession(model, custom_ops)
            yield from [(case.id, session.run(case.sample)) for case in cases]
        except CandidateError as error:
            log.warning("The tensors inside If, Loop and Scan are not rescaled, as they cannot be measured: %s", error)
