"""Why each FP32 layer is FP32, and the same grouped by repeated pattern."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mpsearch.records.assignment import Precision
from mpsearch.records.findings import Findings
from mpsearch.records.front import Choice, Goals, Point
from mpsearch.records.manifest import Layer


def explain_fp32(
    choice: Choice,
    points: Sequence[Point],
    goals: Goals,
    findings: Findings | None,
    held: Mapping[int, str],
    stopped_early: bool,
) -> dict[int, str]:
    """A reason for every position; the most specific one wins."""
    size = choice.point.assignment.size
    if choice.fp16_buys_nothing:
        reasons = dict.fromkeys(range(size), "speed: FP16 buys nothing on this device")
    elif not choice.point.qualifies(goals):
        reasons = dict.fromkeys(range(size), "fallback: this point does not qualify")
    else:
        reasons = dict(enumerate(_from_trials(points, goals, size, stopped_early)))
    if findings:
        if not choice.fp16_buys_nothing:
            unprofitable = np.flatnonzero(findings.in_range.fp16 & ~findings.fastest.fp16).tolist()
            reasons |= dict.fromkeys(unprofitable, "speed: by estimate, FP16 here saves less than its Casts cost")
        reasons |= {position: fault.reason for fault in findings.faults for position in fault.nodes}
    return reasons | dict(held)


def _from_trials(points: Sequence[Point], goals: Goals, size: int, stopped_early: bool) -> list[str]:
    """For each node, what the trials that have it in FP16 show. Each line below overrules those above."""
    reasons = np.full(size, "search: no trial has this layer in FP16", object)
    for point in points:
        if not goals.passes(point.measurement.scores):
            measured = point.measurement.similarity_source == "measured"
            reasons[point.assignment.fp16] = (
                "engine: no trial with this layer in FP16 passed on the engine"
                if measured
                else "accuracy: every trial with this layer in FP16 misses the floor or its margins"
            )
    for point in points:
        if goals.passes(point.measurement.scores):
            reasons[point.assignment.fp16] = "search: no trial that qualifies has this layer in FP16"
    if stopped_early:
        reasons[:] = "search: it stopped before FP16 was shown to pass here"
    for point in sorted(points, key=lambda point: point.speed(goals.objective)):
        if point.qualifies(goals):
            reasons[point.assignment.fp16] = f"choice: FP16 passes here in trial {point.trial}, which was not chosen"
    return list(reasons)


@dataclass(frozen=True)
class Pattern:
    """FP32 layers with one kind of reason, whose names differ only in their numbers."""

    name: str
    layers: tuple[Layer, ...]

    @property
    def op_types(self) -> str:
        return ", ".join(dict.fromkeys(layer.op_type for layer in self.layers))

    @property
    def reason(self) -> str:
        """That of the first layer; the others' differ in names and figures only."""
        return self.layers[0].reason or ""


def fp32_patterns(layers: Iterable[Layer]) -> list[Pattern]:
    """Faults first, then by size."""
    groups: dict[tuple[str, str], list[Layer]] = {}
    for layer in layers:
        if layer.precision is Precision.FP32:
            reason = re.sub(r"'.*'|\d[\d.e+-]*|, (above|within).*", "", layer.reason or "")
            block = "" if reason.startswith((*_NO_FAULT, "decision")) else _numberless(layer.name.rpartition("/")[0])
            groups.setdefault((reason, block), []).append(layer)
    patterns = [Pattern(_common_name(members), tuple(members)) for members in groups.values()]
    return sorted(patterns, key=lambda pattern: (pattern.reason.startswith(_NO_FAULT), -len(pattern.layers)))


_NO_FAULT = ("accuracy", "speed", "fallback", "engine", "search", "choice", "pinned")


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
