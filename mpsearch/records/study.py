"""What a study stores beside its trials: enough to export any point without the samples or a GPU."""

import hashlib
import json

from mpsearch.records.base import Record
from mpsearch.records.findings import Profile
from mpsearch.records.formats import DEFAULT_PRECISIONS, Precision
from mpsearch.records.front import Goals
from mpsearch.records.manifest import BuildSettings, DataIdentity, MetricSettings, ModelIdentity
from mpsearch.records.measurement import Environment
from mpsearch.records.outputs import OutputKind
from mpsearch.records.reasons import Cause, Reason

STUDY_FORMAT_VERSION = 2
"""Only a study with other formats than FP32 and FP16 is of version 2."""
METHOD, CURRENT_METHOD = "method", "2"
"""The part of an identity that rises when candidates are scored in a new way. The first release has none."""
LIBRARY_CODE = "library code"


class Identity(Record):
    """What makes measurements comparable, each part as text that a message can show. Goals and budgets are not."""

    parts: dict[str, str]

    @property
    def name(self) -> str:
        return hashlib.sha256(json.dumps(self.parts, sort_keys=True).encode()).hexdigest()[:12]

    @property
    def is_current(self) -> bool:
        return self.parts.get(METHOD) == CURRENT_METHOD

    def predecessor(self) -> "Identity":
        """The identity that the first release gave the same run."""
        kept = {key: value for key, value in self.parts.items() if key not in (METHOD, LIBRARY_CODE)}
        return Identity(parts=kept | ({"metric": "l2"} if kept.get("metric") == "auto" else {}))

    def differences(self, now: "Identity") -> list[str]:
        now = now if self.is_current else now.predecessor()
        return [
            f"{key}: {self.parts.get(key, 'default')} there, {now.parts.get(key, 'default')} here"
            for key in self.parts | now.parts
            if self.parts.get(key) != now.parts.get(key)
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
    profile: Profile
    output_kinds: dict[str, OutputKind] = {}
    variants: tuple[str, ...] = ()
    """The labels of the derived samples."""
    warnings: tuple[str, ...] = ()
    """What the samples and their variants do not cover."""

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


class Published(Record):
    """What was last written beside the study, so that a copy of the folder knows its own files."""

    files: dict[str, list[str]]
    """The hashes of each."""
    assignment: str
    """The key of the exported assignment."""
