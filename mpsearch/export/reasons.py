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
    choice: Choice, points: Sequence[Point], goals: Goals, findings: Findings | None, held: Mapping[int, str]
) -> dict[int, str]:
    """A reason for every position; the most specific one wins."""
    size = choice.point.assignment.size
    general = "accuracy: the goals are met without FP16 here"
    if choice.fp16_buys_nothing:
        general = "speed: FP16 buys nothing on this device"
    elif not choice.point.qualifies(goals):
        general = "fallback: this point does not qualify"
    elif findings and any(p.assignment == findings.answer and not p.qualifies(goals) for p in points):
        general = "engine: FP16 here was not shown to pass on the engine, whose error is above the emulated one"
    reasons = dict.fromkeys(range(size), general)
    if findings:
        if not choice.fp16_buys_nothing:
            unprofitable = np.flatnonzero(findings.in_range.fp16 & ~findings.fastest.fp16).tolist()
            reasons |= dict.fromkeys(unprofitable, "speed: by estimate, FP16 here saves less than its Casts cost")
        reasons |= {position: fault.reason for fault in findings.faults for position in fault.nodes}
    return reasons | dict(held)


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
            block = "" if reason.startswith(_NO_FAULT) else _numberless(layer.name.rpartition("/")[0])
            groups.setdefault((reason, block), []).append(layer)
    patterns = [Pattern(_common_name(members), tuple(members)) for members in groups.values()]
    return sorted(patterns, key=lambda pattern: (pattern.reason.startswith(_NO_FAULT), -len(pattern.layers)))


_NO_FAULT = ("accuracy", "speed", "fallback", "engine", "pinned")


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
