"""The goals of a search, its finished trials, and the one that was chosen."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from mpsearch.records.assignment import Assignment
from mpsearch.records.base import Record
from mpsearch.records.measurement import Measurement, Scores
from mpsearch.records.options import ObjectiveName

Origin = Literal[
    "fp32",
    "all-fp16",
    "bisection",
    "manifest",
    "earlier-study",
    "engine-bisection",
    "planned",
    "sampler",
    "build-check",
]
TargetStatus = Literal["met", "missed", "unverified"]
TIE = 0.005
"""Estimates and shares this close, relatively, count as equal."""


class Goals(Record):
    objective: ObjectiveName
    target_qps: float | None
    min_similarity: float
    floors: dict[str, float]
    """The least similarity of each output that counts."""

    def load(self, scores: Scores) -> float:
        """The share of the allowed error that the worst output uses, margins included. Above 1 fails."""
        if scores.failure:
            return math.inf
        return max((1 - scores.outputs[name].cautious) / (1 - floor + 1e-12) for name, floor in self.floors.items())

    def passes(self, scores: Scores) -> bool:
        return self.load(scores) <= 1

    def shortfalls(self, scores: Scores) -> list[str]:
        """A sentence for each output that is below its floor, margins aside."""
        sentences = []
        for name, floor in self.floors.items():
            score = scores.outputs[name]
            where, value = "", score.similarity
            if value >= floor and score.worst_variant:
                where, value = f" {score.worst_variant[0]}", score.worst_variant[1]
            if value < floor:
                sentences.append(
                    f"similarity of '{name}'{where} is {value:.6g}, {floor - value:.3g} short of {floor:g}"
                )
        return sentences


@dataclass(frozen=True)
class Point:
    """A finished trial."""

    trial: int
    origin: Origin
    assignment: Assignment
    measurement: Measurement
    eligible: bool
    """False for a baseline that breaks a pin or a guard, and so cannot be chosen."""
    confirmed: bool = False
    """Its timing is the second one, taken side by side with FP32."""
    refused: bool = False
    """It has a node in FP16 that the build check found to be refused."""

    @property
    def similarity(self) -> float:
        return self.measurement.scores.similarity

    @property
    def qps(self) -> float:
        return self.measurement.timing.qps if self.measurement.timing else 0.0

    def speed(self, objective: ObjectiveName) -> float:
        return self.qps if objective == "qps" else self.measurement.shares.mean

    def speed_bounds(self, objective: ObjectiveName) -> tuple[float, float]:
        timing = self.measurement.timing
        if objective == "qps" and timing and timing.interval:
            return timing.interval
        return self.speed(objective) * (1 - TIE), self.speed(objective)

    def qualifies(self, goals: Goals) -> bool:
        return self.eligible and not self.refused and goals.passes(self.measurement.scores)

    def objection(self, goals: Goals) -> str | None:
        """Why it does not qualify, in a few words."""
        scores = self.measurement.scores
        objections = {
            "does not run": scores.failure,
            "broken": any(scores.outputs[name].similarity < floor for name, floor in goals.floors.items()),
            "not safe": not goals.passes(scores),
            "baseline only": not self.assignment.saturate,
            "breaks a guard or pin": not self.eligible,
            "does not build": self.refused,
        }
        return next((words for words, applies in objections.items() if applies), None)

    def dominates(self, other: "Point", objective: ObjectiveName) -> bool:
        mine, theirs = (self.speed(objective), self.similarity), (other.speed(objective), other.similarity)
        return mine != theirs and mine[0] >= theirs[0] and mine[1] >= theirs[1]


@dataclass(frozen=True)
class Choice:
    point: Point
    front: tuple[Point, ...]
    """Fastest first: the whole front, and the chosen point even if it is not on it."""
    target_status: TargetStatus | None
    missed: tuple[str, ...]
    """A sentence for each goal that the point misses."""
    buys_nothing: bool = False
    """FP32 is as fast as every point that was compared."""


def find_origin(points: Iterable[Point], origin: Origin) -> Point | None:
    return next((point for point in points if point.origin == origin), None)
