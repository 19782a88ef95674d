"""What a study stores beside its trials: enough to export any point without the samples or a GPU."""

import hashlib
import json

from mpsearch.records.base import Record
from mpsearch.records.findings import Profile
from mpsearch.records.front import Goals
from mpsearch.records.manifest import BuildSettings, DataIdentity, MetricSettings, ModelIdentity
from mpsearch.records.measurement import Environment

STUDY_FORMAT_VERSION = 1


class Identity(Record):
    """What makes measurements comparable, each part as text that a message can show. Goals and budgets are not."""

    parts: dict[str, str]

    @property
    def name(self) -> str:
        return hashlib.sha256(json.dumps(self.parts, sort_keys=True).encode()).hexdigest()[:12]

    def differences(self, now: "Identity") -> list[str]:
        return [
            f"{key}: {self.parts.get(key, 'default')} there, {now.parts.get(key, 'default')} here"
            for key in self.parts | now.parts
            if self.parts.get(key) != now.parts.get(key)
        ]


class Description(Record):
    """Written once, when the study is made."""

    format_version: int = STUDY_FORMAT_VERSION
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
    profile: Profile


class Request(Record):
    """What the latest run asked for."""

    goals: Goals
    output_floor: dict[str, float]
    model_path: str
    command: str
    """Reproduces the run. It holds no password."""
