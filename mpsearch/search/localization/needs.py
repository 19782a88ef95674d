"""Finds by experiment which values do harm by leaving FP16's range, so that a model that needs nothing gets nothing."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mpsearch.mend.rescaling.exponents import QUIET, Ranges
from mpsearch.mend.rescaling.spans import measure_spans
from mpsearch.model.magnitudes import peak
from mpsearch.model.scaling import operands
from mpsearch.records.formats import FORMATS, FP16
from mpsearch.records.reasons import Cause
from mpsearch.search.localization.accumulators import sum_bound
from mpsearch.search.localization.ranges import RangeSuspects
from mpsearch.search.problem import Problem
from mpsearch.search.screen import EmulatedScorer, Screen

_OF_RANGE = (Cause.EXTRAPOLATED_OVERFLOW, Cause.SUM_OVERFLOW)
_OF_FORMAT = (Cause.PINNED, Cause.BUILD)
"""A node that is held for one of these may pass a factor on. Any other guard would not cover an added Mul."""
_MOST_EXPERIMENTS = 32
_NOTABLY_QUIET = QUIET / 8
"""A row below this has lost two bits or more."""


def without_range_guards(problem: Problem) -> Problem:
    """Returns the problem as mends would leave it. Its wide accumulators keep a running sum from taking any blame."""
    held = {position: reason for position, reason in problem.held.items() if reason.cause not in _OF_RANGE}
    return replace(problem, held=held).widening(problem.model.can_widen)


def harmful(suspects: RangeSuspects) -> RangeSuspects:
    """A mend that serves one repeated block costs no more in its twins, so these are not told apart."""
    suspects.prove(_MOST_EXPERIMENTS, singly=False)
    return suspects


def find_ranges(problem: Problem, scorer: EmulatedScorer, extrapolated: Mapping[str, float]) -> Ranges:
    model, reference, limit = problem.model, scorer.reference, FORMATS[FP16].largest / scorer.headroom
    spans = measure_spans(model, reference, extrapolated, scorer.custom_ops)
    problem, screen = without_range_guards(problem), Screen(scorer)
    known = {name: spans[name] for name in model.touching if name in spans}
    inner = {name: span for name, span in known.items() if name not in reference.peaks and name not in model.constants}
    loud = RangeSuspects.of_range(problem, screen, {n: s.loudest_sample for n, s in inner.items() if s.peak > limit})
    too_large = harmful(loud).tensors
    levels = {name: span.typical if name in model.constants else span.quiet for name, span in known.items()}
    rows = {name: known[name].quietest_sample for name, level in levels.items() if level < _NOTABLY_QUIET}
    too_small = harmful(RangeSuspects(replace(problem, offered=loud.in_range()), screen, list(rows), rows)).tensors

    tiny = {name for name in too_large if name in model.constants and peak(model.constants[name]) <= limit}
    beside = {name for constant in tiny for at in model.touching[constant] for name in operands(model.nodes[at])}
    sums = {position: top.magnitude for position, top in scorer.sum_peaks.items()}
    bounds = {position: sum_bound(model, model.nodes[position], reference) for position in model.sums.keys() - sums}
    sums |= {position: bound for position, bound in bounds.items() if bound <= limit}
    wide = model.can_widen & (problem.accumulate == "fp32")
    guarded = (model.nodes[position] for position, reason in problem.held.items() if reason.cause not in _OF_FORMAT)
    return Ranges(
        spans=spans,
        too_large={*too_large, *extrapolated},
        too_small={*too_small, *tiny, *beside.intersection(rows)},
        sums={position: top for position, top in sums.items() if not wide[position]},
        can_widen=set(np.flatnonzero(model.can_widen & (problem.accumulate != "fp16")).tolist()),
        movable=problem.free | problem.forced,
        fixed={name for node in guarded for name in operands(node)},
        sizes={name: math.prod(shape) for name, shape in reference.shapes.items()},
        headroom=scorer.headroom,
    )
