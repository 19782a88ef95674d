"""A shadow run: every tensor of a candidate beside its FP32 value."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mpsearch.model.graph import Model
from mpsearch.model.kinds import KEEPS_VALUES
from mpsearch.records.arrays import Array
from mpsearch.records.formats import FORMATS, Precision, is_float
from mpsearch.records.signature import Outputs

_JUMP = 4.0
_NOTABLE_ERROR = 2e-3
_NOTABLE_SHARE = 0.05


@dataclass(frozen=True)
class Evidence:
    jumps: dict[int, float]
    """By position: how many times larger a node's error is than that of its inputs. Largest first."""
    underflows: dict[str, float]
    """By tensor: the share of its non-zero values that are too small for the format."""


def underflow_limit(precision: Precision) -> float:
    """Returns the magnitude below which a format keeps under five bits."""
    return 16 * FORMATS[precision].smallest


def _underflowing_share(values: Array, limit: float) -> float:
    if not is_float(values.dtype):
        return 0.0
    nonzero = np.count_nonzero(values)
    return float((np.count_nonzero(np.abs(values) < limit) - (values.size - nonzero)) / (nonzero or 1))


def find_underflows(model: Model, reference: Mapping[str, Array], precision: Precision) -> dict[str, float]:
    """Probabilities are left out: their small values are meant to vanish beside the large ones."""
    probabilities: set[str] = set()
    for node in model.nodes:
        if node.op_type in ("Softmax", "Sigmoid") or (node.op_type in KEEPS_VALUES and probabilities & set(node.reads)):
            probabilities.update(node.writes)
    limit, names = underflow_limit(precision), [n for n in reference if n in model.touching and n not in probabilities]
    shares = {name: _underflowing_share(reference[name], limit) for name in names}
    return {name: share for name, share in shares.items() if share >= _NOTABLE_SHARE}


def weigh_evidence(model: Model, reference: Outputs, actual: Outputs, precision: Precision) -> Evidence:
    errors = {name: _error(reference[name], values) for name, values in actual.items() if name in reference}
    jumps = {}
    for node in model.nodes:
        after = max((errors.get(name, 0) for name in node.proto.output), default=0)
        before = max((errors.get(name, 0) for name in node.proto.input), default=0)
        if after > max(_NOTABLE_ERROR, _JUMP * before):
            jumps[node.position] = after / max(before, _NOTABLE_ERROR / _JUMP)
    return Evidence(
        dict(sorted(jumps.items(), key=lambda item: -item[1])), find_underflows(model, reference, precision)
    )


def _error(reference: Array, actual: Array) -> float:
    """Relative L2 over the values of ordinary size, so that an attention mask does not drown the scores."""
    if reference.shape != actual.shape:
        return 1.0
    if not is_float(reference.dtype):
        return float(np.mean(reference != actual)) if reference.size else 0.0
    ordinary = np.abs(reference) < 1e9
    want, got = (reference, actual) if ordinary.all() else (reference[ordinary], actual[ordinary])
    with np.errstate(all="ignore"):
        error = float(np.linalg.norm((got - want).ravel()) / (np.linalg.norm(want.ravel()) or 1))
    return min(error, 1.0) if np.isfinite(error) else 1.0
