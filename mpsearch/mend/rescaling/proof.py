"""Keeps only the parts of a rescaling whose FP32 model gives the very outputs of the original, and records them."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from mpsearch.backends.onnxruntime.cpu import PlainSession
from mpsearch.mend.rescaling.exponents import Part
from mpsearch.mend.rescaling.spans import Span
from mpsearch.model.bisection import descend
from mpsearch.model.graph import Model
from mpsearch.model.scaling import operands
from mpsearch.observe.reference import Reference
from mpsearch.records.errors import CandidateError, InputError, some
from mpsearch.records.formats import Array, Mask, is_float
from mpsearch.records.manifest import Scaling
from mpsearch.records.reasons import Cause, Reason
from mpsearch.rewrite.exponents import replay

_MOST_TRIES = 16
_NEGLIGIBLE = 1e-30
"""Only the last bits of FP32's own subnormal numbers may differ."""
log = logging.getLogger(__name__)


def proven(
    model: Model, parts: Sequence[Part], spans: Mapping[str, Span], reference: Reference, custom_ops: Sequence[Path]
) -> tuple[Scaling, ...]:
    def scalings(chosen: Mask) -> tuple[Scaling, ...]:
        return to_scalings(model, [parts[index] for index in np.flatnonzero(chosen).tolist()], spans)

    def passes(chosen: Mask) -> bool:
        try:
            return equals_reference(replay(model, scalings(chosen)).model, reference, custom_ops)
        except (CandidateError, InputError) as error:
            log.debug("The rescaled model does not run: %s", error)
            return False

    kept = everything = np.ones(len(parts), bool)
    if parts and not passes(everything):
        gains = np.array([len(part.reasons) for part in parts], float)
        kept = descend(passes, ~everything, everything, np.arange(len(parts)), gains, _MOST_TRIES)
        dropped = (model.nodes[next(iter(parts[index].reasons))].name for index in np.flatnonzero(~kept).tolist())
        log.warning("Not rescaled around %s, because the FP32 outputs would change.", some(dropped))
    return scalings(kept)


def equals_reference(model: Model, reference: Reference, custom_ops: Sequence[Path]) -> bool:
    session = PlainSession(model, custom_ops)
    for case in reference.cases.values():
        actual = session.run(case.sample)
        if not all(name in actual and _equal(values, actual[name]) for name, values in case.outputs.items()):
            return False
    return True


def _equal(first: Array, second: Array) -> bool:
    if first.shape != second.shape or not is_float(first.dtype):
        return np.array_equal(first, second)
    return np.allclose(first, second, rtol=0, atol=_NEGLIGIBLE, equal_nan=True)


def to_scalings(model: Model, parts: Sequence[Part], spans: Mapping[str, Span]) -> tuple[Scaling, ...]:
    """Lists each node that has an exponent. One that mends nothing itself names the first that its part mends."""
    exponents: dict[int, dict[int, int]] = {}
    reasons: dict[int, Reason] = {}
    for part in parts:
        along = Cause.SCALED_ALONG(layer=model.nodes[next(iter(part.reasons))].name)
        for position, own in part.exponents.items():
            exponents.setdefault(position, {}).update(own)
            reasons.setdefault(position, along)
        reasons |= part.reasons
    scalings = []
    for node in (model.nodes[position] for position in sorted(exponents)):
        row = tuple(exponents[node.position].get(slot, 0) for slot in range(len(operands(node))))
        top = float(f"{spans[node.writes[0]].peak:.4g}") if node.writes[0] in spans else None
        reads, writes = row[: len(node.reads)], row[len(node.reads) :]
        scalings.append(
            Scaling(layer=node.name, reads=reads, writes=writes, peak=top, reason=reasons[node.position].text)
        )
    return tuple(scalings)
