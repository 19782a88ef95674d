"""What is known about one candidate, with the source of each figure."""

from typing import Literal

from pydantic import Field, RootModel

from mpsearch.records.base import Record

QpsSource = Literal["measured", "estimated"]
SimilaritySource = Literal["measured", "emulated"]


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
