"""Decides what the constants above FP16's range are clamped to.

An attention mask of -65504 has no room left: adding a score of -16 makes it infinite. That does no harm until a whole
row is masked, and Softmax divides 0 by 0. A mask that is a little less extreme mends this, and needs no FP32.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from mpsearch.backends.emulation.backend import Emulator
from mpsearch.cost.kernels import Kernels
from mpsearch.model.flow import reachable, reversed_links, value_sources
from mpsearch.model.graph import Model
from mpsearch.model.kinds import KEEPS_VALUES, Kind
from mpsearch.model.magnitudes import peak
from mpsearch.observe.reference import Case, Reference
from mpsearch.records.assignment import Assignment
from mpsearch.records.errors import CandidateError
from mpsearch.records.formats import FORMATS, FP16, Mask
from mpsearch.records.options import Options
from mpsearch.similarity.comparer import Comparer

_WITH_ROOM = 49152.0
"""FP16 still moves in steps of 32 here, so the mask swallows the scores as 65504 does, and as FP32's own mask does."""
_SELECTS = KEEPS_VALUES | {"Concat", "Gather", "Slice", "Tile", "Trilu", "Where"}


def clamp_with_room(model: Model, reference: Reference, comparer: Comparer, options: Options) -> float | None:
    """Returns a value below FP16's largest only if that keeps a padded sample finite which otherwise is not."""
    padded = reference.of_kind("padding", "empty row")
    # Only the nodes that the mask passes through are tried, so that no other fault can hide this one.
    assignment = Assignment.of(masked_nodes(model, reference))
    if not padded or not assignment.precisions:
        return None

    def not_finite(clamp_to: float | None, cases: Sequence[Case]) -> list[Case]:
        clamped = replace(model, clamp_to=clamp_to)
        at_risk = set(_masked_tensors(model, reference)) - with_room(clamped, reference, comparer, options.headroom)
        emulator, failing = Emulator(clamped, Kernels(), options.custom_ops, {FP16: at_risk}, on_demand=True), []
        for case in cases:
            stresses = comparer.skips_padding and case.kind == "padding"
            actual = emulator.run(assignment, case.sample, options.headroom if stresses else 1.0)
            if not all(item.similarity for item in comparer.finite_row(case.outputs, actual).values()):
                failing.append(case)
        return failing

    with suppress(CandidateError):
        if (failing := not_finite(None, padded)) and not not_finite(_WITH_ROOM, failing):
            return _WITH_ROOM
    return None


def masked_nodes(model: Model, reference: Reference) -> Mask:
    """Marks the nodes that a mask passes through."""
    return model.mask(at for name in _masked_tensors(model, reference) for at in model.touching.get(name, ()))


def _masked_tensors(model: Model, reference: Reference) -> list[str]:
    """Returns the activations that are about as large as a constant above FP16's range."""
    least = min((peak(model.constants[name]) for name in _too_large(model)), default=math.inf)
    return [name for name, top in reference.peaks.items() if 2 * top.magnitude > least]


def mask_makers(model: Model, reference: Reference) -> Mask:
    """Marks the nodes that make a mask which needs its room, up to where it meets the scores.

    Made in FP32, it would be infinite for its FP16 readers, and they would be blamed for that.
    """
    if not model.clamp_to:
        return model.mask()
    products = (name for node in model.nodes if node.kind is Kind.HEAVY for name in node.writes)
    scored = reachable(products, reversed_links(value_sources(model)))
    made = (name for name in _masked_tensors(model, reference) if name in model.writer and name not in scored)
    return model.mask(model.writer[name].position for name in made)


def with_room(model: Model, reference: Reference, comparer: Comparer, headroom: float) -> set[str]:
    """Returns the tensors that need no headroom test: they hold the clamped mask, and scores that fit beside it.

    That test makes the mask infinite, and so finds the queries that see no token, as in causal attention with padding
    on the left. FP16 gets their results wrong once the scores grow, so it is skipped only if those are not read.
    """
    if not (model.clamp_to and comparer.skips_padding):
        return set()
    limit = FORMATS[FP16].largest
    beside = {name: peak(model.constants[name][abs(model.constants[name]) <= limit]) for name in _too_large(model)}

    def top(name: str) -> float:
        if name in model.constants:
            return peak(model.constants[name])
        return reference.peaks[name].magnitude if name in reference.peaks else math.inf

    for node in model.nodes:
        if masks := [beside[name] for name in node.reads if name in beside]:
            others = [top(name) for name in node.reads if name not in beside and model.is_float(name)]
            if node.op_type in _SELECTS or (node.op_type == "Mul" and others == [1]):
                beside |= dict.fromkeys(node.writes, max(masks + others))
            elif node.op_type == "Add" and others:
                beside |= dict.fromkeys(node.writes, sum(masks + others))
    return {name for name, scores in beside.items() if scores * headroom < limit - model.clamp_to}


def _too_large(model: Model) -> list[str]:
    return [name for name in model.out_of_range(FP16) if peak(model.constants[name]) > FORMATS[FP16].largest]
