"""Says why each layer is not in the first narrow format, and groups such layers by repeated pattern."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mpsearch.export.manifest import Manifest
from mpsearch.model.graph import Model
from mpsearch.records.findings import Findings
from mpsearch.records.formats import FP32, PRECISIONS, Precision, label
from mpsearch.records.front import Choice, Goals, Point
from mpsearch.records.manifest import Layer
from mpsearch.records.reasons import Cause, Reason

_NO_FAULT = {
    *(Cause.NO_GAIN, Cause.CASTS_COST_MORE, Cause.FALLBACK, Cause.UNTRIED, Cause.UNQUALIFIED, Cause.STOPPED),
    *(Cause.FAILED_ON_ENGINE, Cause.FAILED_EMULATION, Cause.NOT_CHOSEN, Cause.PINNED),
}


def explain_layers(
    model: Model,
    choice: Choice,
    points: Sequence[Point],
    goals: Goals,
    findings: Mapping[Precision, Findings | None],
    held: Mapping[int, Reason],
    stopped_early: bool,
) -> dict[int, Reason]:
    """Returns the most specific reason by position. `findings` has an entry for each move, in order."""
    (first, *later), assignment = findings, choice.point.assignment
    if choice.buys_nothing:
        reasons = dict.fromkeys(range(len(model.nodes)), Cause.NO_GAIN(format=label(*findings)))
    elif not choice.point.qualifies(goals):
        reasons = dict.fromkeys(range(len(model.nodes)), Cause.FALLBACK())
    else:
        reasons = dict(enumerate(_from_trials(points, goals, first, stopped_early)))
    reasons |= _from_findings(findings[first], choice)
    for precision in later:
        for position, reason in _from_findings(findings[precision], choice).items():
            if not assignment.codes[position]:
                reasons[position] = replace(reasons[position], text=f"{reasons[position]}; {reason}")
    kept = (
        node
        for node in model.nodes
        if node.fixed is FP32 or (node.flexible and PRECISIONS[assignment.codes[node.position]] is not first)
    )
    return {node.position: node.lock or held.get(node.position) or reasons[node.position] for node in kept}


def _from_findings(findings: Findings | None, choice: Choice) -> dict[int, Reason]:
    if findings is None:
        return {}
    unprofitable = findings.in_range.narrowed & ~findings.fastest.narrowed & (not choice.buys_nothing)
    reasons = dict.fromkeys(
        np.flatnonzero(unprofitable).tolist(), Cause.CASTS_COST_MORE(format=findings.precision.name)
    )
    return reasons | {position: fault.typed_reason for fault in findings.faults for position in fault.nodes}


def _from_trials(points: Sequence[Point], goals: Goals, precision: Precision, stopped_early: bool) -> list[Reason]:
    """Says for each node what the trials that have it in this format show. Each step overrules those before it."""
    name = precision.name
    reasons = np.full(len(points[0].assignment.codes), Cause.UNTRIED(format=name), object)
    for point in sorted(points, key=lambda point: goals.passes(point.measurement.scores)):
        failed = Cause.FAILED_ON_ENGINE if point.measurement.similarity_source == "measured" else Cause.FAILED_EMULATION
        cause = Cause.UNQUALIFIED if goals.passes(point.measurement.scores) else failed
        reasons[point.assignment.where(precision)] = cause(format=name)
    if stopped_early:
        reasons.fill(Cause.STOPPED(format=name))
    for point in sorted(points, key=lambda point: point.speed(goals.objective)):
        if point.qualifies(goals):
            reasons[point.assignment.where(precision)] = Cause.NOT_CHOSEN(format=name, trial=point.trial)
    return list(reasons)


@dataclass(frozen=True)
class Pattern:
    """Layers with one format and one kind of reason, whose names differ only in their numbers."""

    name: str
    layers: tuple[Layer, ...]

    @property
    def op_types(self) -> str:
        return ", ".join(dict.fromkeys(layer.op_type for layer in self.layers))

    @property
    def reason(self) -> str:
        """That of the first layer; the others' differ in names and figures only."""
        return self.layers[0].reason or ""


def find_patterns(model: Model, manifest: Manifest, reasons: Mapping[int, Reason]) -> list[Pattern]:
    """Returns the patterns of faults first, and then by size."""
    groups: dict[tuple[Cause, str, Precision], list[Layer]] = {}
    for layer in manifest.layers:
        if reason := reasons.get(model.by_name[layer.name].position):
            cause = Cause.OVERFLOW if reason.cause is Cause.NEAR_OVERFLOW else reason.cause
            block = _numberless(layer.name.rpartition("/")[0])
            if cause in (*_NO_FAULT, Cause.DECISION, Cause.UNSEEN_DECISION):
                block = ""
            elif cause in (Cause.BUILD, Cause.RECORDED):
                block = _numberless(reason.text)
            groups.setdefault((cause, block, layer.precision), []).append(layer)
    ordered = sorted(groups, key=lambda key: (key[0] in _NO_FAULT, -len(groups[key])))
    return [Pattern(_common_name(groups[key]), tuple(groups[key])) for key in ordered]


def _numberless(name: str) -> str:
    return re.sub(r"\d+", "*", name)


def _common_name(layers: Sequence[Layer]) -> str:
    if len(layers) == 1:
        return layers[0].name
    for names in (
        {_numberless(x.name) for x in layers},
        {_numberless(x.name.rpartition("/")[0]) + "/*" for x in layers},
    ):
        if len(names) == 1 and names != {"/*"}:
            return names.pop()
    return f"{layers[0].name} to {layers[-1].name}"
