"""A shadow run: every tensor of a candidate beside its FP32 value."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mpsearch.model.graph import Model
from mpsearch.model.kinds import KEEPS_VALUES
from mpsearch.records.assignment import FP16_MIN, Array
from mpsearch.records.signature import Outputs

_UNDERFLOW = 16 * FP16_MIN
"""Below this, FP16 keeps under five bits."""
_JUMP, _NOTABLE_ERROR, _NOTABLE_SHARE = 4.0, 2e-3, 0.05


@dataclass(frozen=True)
class Evidence:
    jumps: dict[int, float]
    """By position: how many times larger a node's error is than that of its inputs. Largest first."""
    underflows: dict[str, float]
    """By tensor: the share of its non-zero values that are too small for FP16."""


def underflowing_share(values: Array) -> float:
    if values.dtype.kind != "f":
        return 0.0
    nonzero = np.count_nonzero(values)
    return float((np.count_nonzero(np.abs(values) < _UNDERFLOW) - (values.size - nonzero)) / (nonzero or 1))


def find_underflows(model: Model, reference: Mapping[str, Array]) -> dict[str, float]:
    """Probabilities are left out: their small values are meant to vanish beside the large ones."""
    probabilities: set[str] = set()
    for node in model.nodes:
        if node.op_type in ("Softmax", "Sigmoid") or (node.op_type in KEEPS_VALUES and probabilities & set(node.reads)):
            probabilities.update(node.writes)
    shares = {n: underflowing_share(v) for n, v in reference.items() if n in model.touching and n not in probabilities}
    return {name: share for name, share in shares.items() if share >= _NOTABLE_SHARE}


def weigh_evidence(model: Model, reference: Outputs, actual: Outputs) -> Evidence:
    errors = {name: _error(reference[name], values) for name, values in actual.items() if name in reference}
    jumps = {}
    for node in model.nodes:
        after = max((errors.get(name, 0) for name in node.proto.output), default=0)
        before = max((errors.get(name, 0) for name in node.proto.input), default=0)
        if after > max(_NOTABLE_ERROR, _JUMP * before):
            jumps[node.position] = after / max(before, _NOTABLE_ERROR / _JUMP)
    return Evidence(dict(sorted(jumps.items(), key=lambda item: -item[1])), find_underflows(model, reference))


def _error(reference: Array, actual: Array) -> float:
    """Relative L2 over the values of ordinary size, so that an attention mask does not drown the scores."""
    if reference.shape != actual.shape:
        return 1.0
    if reference.dtype.kind != "f":
        return float(np.mean(reference != actual)) if reference.size else 0.0
    ordinary = np.abs(reference) < 1e9
    want, got = (reference, actual) if ordinary.all() else (reference[ordinary], actual[ordinary])
    with np.errstate(all="ignore"):
        error = float(np.linalg.norm((got - want).ravel()) / (np.linalg.norm(want.ravel()) or 1))
    return min(error, 1.0) if np.isfinite(error) else 1.0
