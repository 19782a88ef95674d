"""What a study stores beside its trials: enough to export any point without the samples or a GPU."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from itertools import compress, product
from typing import Literal

from mpsearch.records.base import PackedAssignment, PackedFloats, Record
from mpsearch.records.formats import DEFAULT_PRECISIONS, FP16, Precision
from mpsearch.records.manifest import (
    BuildSettings,
    DataIdentity,
    MetricSettings,
    ModelIdentity,
    OutputKind,
    Scale,
    Scaling,
)
from mpsearch.records.measurement import Environment, Goals, Scores
from mpsearch.records.reasons import Cause, Reason

FaultKind = Literal["overflow", "underflow", "constant_range", "rounding", "fusion"]
STUDY_FORMAT_VERSION = 2
"""A study is of version 1 unless a reader of that version would export another model from it."""
TF32_OFF = "tf32 for the floor"
"""This part of an identity marks a study that turned TF32 off by itself."""
RESCALED = "rescaled"
"""This part marks a study of the rescaled model. It shares its folder and storage with that of the original."""
CLAMPED_WITH_ROOM = "clamped with room"
"""This part marks a study that clamps constants to less than FP16's largest value."""
_MARKS = {CLAMPED_WITH_ROOM: "yes", RESCALED: "yes", TF32_OFF: "off"}
METHOD, CURRENT_METHOD = "method", "3"
"""The part of an identity that rises when candidates are scored in a new way. The first release has none."""
_SECOND_METHOD = "2"
ESTIMATES, CURRENT_ESTIMATES = "estimates", "2"
"""The part of an emulated study's identity that rises with the cost model. The first cost model has none."""
LIBRARY_CODE = "library code"
IMPORTED_CODE = "code that the metrics import"
SOLVED_SHAPES = "solved shapes"
EXTRAS = "other arrays of the samples"


class Fault(Record):
    """Connected nodes that need FP32."""

    kind: FaultKind
    nodes: tuple[int, ...]
    """Positions in `Model.nodes`."""
    reason: str

    @property
    def typed_reason(self) -> Reason:
        return Reason(Cause[self.kind.upper()], self.reason)


class Widening(Record):
    """Nodes with one reason to keep an FP32 accumulator when they move, or not to move to 8 bits."""

    nodes: tuple[int, ...]
    cause: str
    """The name of a `Cause`."""
    reason: str


def by_reason(reasons: Mapping[int, Reason]) -> tuple[Widening, ...]:
    nodes: dict[Reason, list[int]] = {}
    for position, reason in reasons.items():
        nodes.setdefault(reason, []).append(position)
    return tuple(Widening(nodes=tuple(at), cause=item.cause.name, reason=item.text) for item, at in nodes.items())


def by_position(groups: Iterable[Widening]) -> dict[int, Reason]:
    return {node: Reason(Cause[item.cause], item.reason) for item in groups for node in item.nodes}


class Findings(Record):
    """What localization found for one move."""

    precision: Precision = FP16
    """The format that the move leads to."""
    faults: tuple[Fault, ...]
    widenings: tuple[Widening, ...] = ()
    withheld: tuple[Widening, ...] = ()
    in_range: PackedAssignment
    """The largest move that leaves every harmful value inside the range of the format."""
    fastest: PackedAssignment
    """The part of `in_range` that pays for its Casts."""
    answer: PackedAssignment
    """The fastest assignment known to qualify by emulation."""
    site_noise: PackedFloats
    """The squared error that each rounding site adds."""
    screen: tuple[int, ...]
    """The hard samples that candidates are tried on first."""
    evaluations: int
    """How many assignments were emulated on the way."""
    floors: dict[str, float]
    """The `Goals.limits` that `answer` was found for."""
    complete: bool
    """False if time ran out; the next run then starts again."""

    @property
    def has_rounding_faults(self) -> bool:
        return any(fault.kind == "rounding" for fault in self.faults)

    @property
    def wide(self) -> dict[int, Reason]:
        """The reason for each FP32 accumulator, by position."""
        return by_position(self.widenings)


class Profile(Record):
    """Per node: its work at the opt shapes, and the largest magnitude that it wrote (0 if not seen)."""

    multiply_adds: PackedFloats
    activations: PackedFloats
    peaks: PackedFloats


class Rescaling(Record):
    """How the model of a study was made from the user's."""

    exponents: tuple[Scaling, ...]
    mended: tuple[str, ...]
    """The nodes whose values they bring into range."""
    unscaled_price: float
    """By the objective's prices, the least that any assignment can cost without them."""


class Refusal(Record):
    """A model was refused with these nodes in a narrow format, and accepted with them in FP32."""

    nodes: tuple[int, ...]
    reason: str


class Validation(Record):
    similarity: float
    scores: Scores | None = None
    """None for a figure that only an earlier manifest recorded."""
    texts: int = 0
    """How many different texts the samples held."""

    def missed(self, goals: Goals) -> list[str]:
        """A sentence for each goal that the validation samples miss."""
        if self.scores is None:
            low = self.similarity < (floor := min(goals.floors.values()))
            found = [f"the similarity is {self.similarity:.6g}, short of {floor:g}"] if low else []
        elif self.scores.failure:
            found = [f"the model does not run: {self.scores.failure.removesuffix('.')}"]
        else:
            found = [f"the {text}" for text in goals.shortfalls(self.scores)]
        return [f"On --validate-data, {text}. Add such samples to --data." for text in found]


class RareErrors(Record):
    """How a trial did on shifted copies of the samples."""

    copies: int
    failed: int
    """How many of them are below one of `floors`."""
    floors: dict[str, float] = {}
    lowest: float
    by_output: dict[str, float] = {}
    """The lowest similarity of each output."""
    cautious: dict[str, float] = {}
    """The similarity of each output with the margin. A study from before that margin has none."""
    complete: bool = True
    """False if it was stopped, by a failure or by the clock."""

    def similarity(self, output: str) -> float:
        return self.by_output.get(output, self.lowest)

    def fails(self, goals: Goals) -> bool:
        return any(self.similarity(name) < floor for name, floor in goals.floors.items())

    def expected(self, output: str) -> float:
        return self.cautious.get(output, self.similarity(output))

    def lacks_margin(self, goals: Goals) -> bool:
        return any(self.expected(name) < floor for name, floor in goals.floors.items())


class Checks(Record):
    built: dict[str, str] = {}
    """The builder's name and version, by assignment key."""
    refusals: tuple[Refusal, ...] = ()
    validations: dict[int, Validation] = {}
    """The keys are trial numbers."""
    worst_cases: dict[int, float] = {}
    """By trial, the emulated similarity if convolutions accumulate in FP16."""
    rare_errors: dict[int, RareErrors] = {}
    """The keys are trial numbers."""
    on_calibration: dict[int, dict[str, float]] = {}
    """By trial and output, the similarity on the samples that set the 8-bit scales."""
    stopped_on_calibration: tuple[int, ...] = ()
    """The trials that ran on only some of those, because they failed on one."""

    def ran_on_calibration(self, trial: int) -> bool:
        return trial in self.on_calibration and trial not in self.stopped_on_calibration

    def with_calibration(self, trial: int, similarities: dict[str, float], stopped: bool) -> "Checks":
        others = tuple(number for number in self.stopped_on_calibration if number != trial)
        found = self.on_calibration | {trial: similarities}
        return self.model_copy(update={"on_calibration": found, "stopped_on_calibration": others + (trial,) * stopped})

    def with_validation(self, trial: int, validation: Validation) -> "Checks":
        return self.model_copy(update={"validations": self.validations | {trial: validation}})

    @property
    def refused(self) -> dict[int, Reason]:
        """The reason for each refused node, by position."""
        return {position: Reason(Cause.BUILD, item.reason) for item in self.refusals for position in item.nodes}


class BuildOutcome(Record):
    """What the build check says of the model that is exported."""

    built: bool | None = None
    """None if no build was tried, or none came to an end."""
    builder: str | None = None
    warnings: tuple[str, ...] = ()
    missed: tuple[str, ...] = ()


class FinalRun(Record):
    """What running the chosen point once more showed."""

    metrics: dict[str, dict[str, float]] = {}
    """The similarity on the search's samples, by output and metric."""
    validation: Validation | None = None
    worst_case: float | None = None
    notes: tuple[str, ...] = ()
    """Further sentences for the verdict, which no manifest keeps."""
    warnings: tuple[str, ...] = ()
    missed: tuple[str, ...] = ()

    def added_to(self, checks: Checks, trial: int) -> Checks:
        """Returns the checks with what this run of that trial found."""
        found = {"validations": self.validation, "worst_cases": self.worst_case}
        update = {key: getattr(checks, key) | {trial: value} for key, value in found.items() if value is not None}
        return checks.model_copy(update=update)


class Identity(Record):
    """What makes measurements comparable, each part as text that a message can show. Goals and budgets are not."""

    parts: dict[str, str]

    @property
    def name(self) -> str:
        return hashlib.sha256(json.dumps(self.parts, sort_keys=True).encode()).hexdigest()[:12]

    @property
    def is_current(self) -> bool:
        return self.parts.get(METHOD) == CURRENT_METHOD

    @property
    def is_first(self) -> bool:
        """Whether the first release made the study, which had no derived samples and no build check."""
        return METHOD not in self.parts

    def predecessors(self) -> list["Identity"]:
        """The identities that earlier releases gave the same run, the latest first."""
        second = Identity(parts=self._without(IMPORTED_CODE).parts | {METHOD: _SECOND_METHOD})
        kept = second._without(METHOD, ESTIMATES, LIBRARY_CODE, SOLVED_SHAPES, EXTRAS, *_MARKS).parts
        first = Identity(parts=kept | ({"metric": "l2"} if kept.get("metric") == "auto" else {}))
        return [] if self.is_first else [second, first] if self.is_current else [first]

    def marked(self, *marks: str) -> "Identity":
        """Returns the identity with just these marks, such as `RESCALED`. Studies that differ in no more are kin."""
        return Identity(parts=self._without(*_MARKS).parts | {mark: _MARKS[mark] for mark in marks})

    def kin(self) -> list["Identity"]:
        """Returns the identities of this run, the latest first: of each method and cost model, with any marks."""
        methods = [self, *self.predecessors()]
        every = [list(compress(_MARKS, kept)) for kept in product((True, False), repeat=len(_MARKS))]
        marked = (
            version.marked(*marks)
            for item in methods[:-1]
            for version in ((item, item._without(ESTIMATES)) if ESTIMATES in item.parts else (item,))
            for marks in every
        )
        return [*marked, methods[-1]]

    def _without(self, *keys: str) -> "Identity":
        return Identity(parts={key: value for key, value in self.parts.items() if key not in keys})

    def differences(self, now: "Identity") -> list[str]:
        now = next((item for item in now.predecessors() if item.parts.get(METHOD) == self.parts.get(METHOD)), now)
        return [
            f"{key}: {self.parts.get(key, 'default')} there, {now.parts.get(key, 'default')} here"
            for key in self.parts | now.parts
            if self.parts.get(key) != now.parts.get(key) and key not in (*_MARKS, ESTIMATES)
        ]


class Description(Record):
    """Written once, when the study is made."""

    format_version: int = 1
    identity: Identity
    model: ModelIdentity
    data: DataIdentity
    build: BuildSettings
    environment: Environment
    metric: str
    metric_settings: MetricSettings
    headroom: float
    batch_size: int
    held: dict[int, str]
    """Why pinned and guarded nodes are FP32, by position."""
    held_causes: dict[int, str] = {}
    """The name of each one's `Cause`. Earlier releases stored none."""
    precisions: tuple[Precision, ...] = DEFAULT_PRECISIONS
    rescaling: Rescaling | None = None
    scales: tuple[Scale, ...] = ()
    tf32: bool = False
    """Whether products in FP32 layers use TF32."""
    qps_without_tf32: float | None = None
    """The estimate for FP32, if the study is emulated with TF32 that the user did not ask for."""
    profile: Profile
    output_kinds: dict[str, OutputKind] = {}
    variants: tuple[str, ...] = ()
    """The labels of the derived samples."""
    warnings: tuple[str, ...] = ()
    """What the samples and their variants do not cover."""
    drop_when_broken: float | None = None
    """By how much the task's figure falls for outputs that say nothing; None if that is unknown."""
    missing_texts: int = 0
    """How many more texts it takes to show the rare errors of a model with sharp attention."""

    @property
    def exponents(self) -> tuple[Scaling, ...]:
        return self.rescaling.exponents if self.rescaling else ()

    @property
    def held_reasons(self) -> dict[int, Reason]:
        causes = {position: Cause.__members__.get(name) for position, name in self.held_causes.items()}
        return {position: Reason(causes.get(position) or Cause.RECORDED, text) for position, text in self.held.items()}


class Request(Record):
    """What the latest run asked for."""

    goals: Goals
    output_floor: dict[str, float]
    model_path: str
    command: str
    """Reproduces the run. It holds no password."""
    sample_names: tuple[str, ...] = ()
    """Where each of the search's samples came from."""


class Published(Record):
    """What was last written beside the study, so that a copy of the folder knows its own files."""

    files: dict[str, list[str]]
    """The hashes of each."""
    assignment: str
    """The key of the exported assignment."""
