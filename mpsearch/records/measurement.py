"""What is measured of candidates, with the source of each figure, and the goals that they are held to."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from pydantic import Field, RootModel

from mpsearch.records.assignment import Assignment
from mpsearch.records.base import Record
from mpsearch.records.options import ObjectiveName

QpsSource = Literal["measured", "estimated"]
SimilaritySource = Literal["measured", "emulated"]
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


class Timing(Record):
    """Inference calls per second at the opt shapes. Only a measurement has an interval and percentiles."""

    qps: float
    source: QpsSource
    interval: tuple[float, float] | None = None
    latency_p50_ms: float | None = None
    latency_p99_ms: float | None = None
    cuda_graph: bool = False


class OutputScore(Record):
    similarity: float
    cautious: float
    """The similarity expected at worst on unseen data: after the error margin, the variants and the headroom test."""
    worst_samples: tuple[tuple[int, float], ...] = ()
    """The index and similarity of the few worst samples."""
    worst_variant: tuple[str, float] | None = None
    """The label and similarity of the worst derived sample: a corner of the shapes, or more padding."""

    @property
    def lowest(self) -> float:
        """The similarity on the samples and their variants together."""
        return min(self.similarity, self.worst_variant[1]) if self.worst_variant else self.similarity


class Scores(Record):
    """How close a candidate's outputs are to the reference."""

    outputs: dict[str, OutputScore]
    noise: float
    """A smooth squared error on the worst sample, which adds up over independent roundings."""
    failure: str | None = None
    unusable: dict[str, str] = {}
    """For an FP32 engine: the variants that it cannot take, by label, each with the cause. No trial runs them."""

    @property
    def similarity(self) -> float:
        return min(score.similarity for score in self.outputs.values())


class Shares(Record):
    """How much of the work is done in a narrow format."""

    multiply_adds: float
    activations: float

    @property
    def mean(self) -> float:
        return (self.multiply_adds + self.activations) / 2


class Measurement(Record):
    scores: Scores
    similarity_source: SimilaritySource
    timing: Timing | None
    """None if the candidate did not build or run."""
    shares: Shares
    fp32_layers: int


class Confirmations(RootModel[dict[int, Measurement]]):
    """The second measurement of each finalist, by trial."""


class Environment(Record):
    """What a backend runs on."""

    mpsearch: str
    backend: str
    backend_version: str
    gpu: str | None = Field(None, description="The device; with `emulate`, the card that the estimate is for.")
    compute_capability: str | None = None
    cuda: str | None = None
    driver: str | None = None
    software_adapter: bool = Field(False, description="The device is a CPU that imitates a GPU.")

    @property
    def similarity_source(self) -> SimilaritySource:
        return "emulated" if self.backend == "emulate" else "measured"

    @property
    def qps_source(self) -> QpsSource:
        return "estimated" if self.backend == "emulate" else "measured"

    def differences(self, now: "Environment") -> list[str]:
        """What changed between this recorded environment and `now`."""
        return [
            f"{key}: recorded {then or 'none'}, now {getattr(now, key) or 'none'}"
            for key, then in self
            if then != getattr(now, key)
        ]

    def speed_label(self) -> str:
        if self.qps_source == "estimated":
            return f"estimated for {self.gpu}"
        return f"measured on {self.gpu}" + (", a software adapter" if self.software_adapter else "")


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
