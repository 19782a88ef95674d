"""The manifest: the chosen assignment, and all that a production build needs. See docs/manifest.md."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationError

from mpsearch.records.assignment import Precision
from mpsearch.records.base import Record, explain
from mpsearch.records.errors import InputError
from mpsearch.records.files import file_digest, read_text, write_atomically
from mpsearch.records.front import TargetStatus
from mpsearch.records.measurement import Environment, QpsSource, SimilaritySource
from mpsearch.records.options import ObjectiveName
from mpsearch.records.outputs import OutputKind
from mpsearch.records.signature import ShapeRange

FORMAT_VERSION = 1


class ModelIdentity(Record):
    file: str = Field("", description="The file's name when it was searched; never checked.")
    sha256: str = Field(description="Of the model file, followed by its external data files in name order.")
    structure_sha256: str = Field(description="Of the nodes, wiring, attributes and shapes, without the weights.")


class Layer(Record):
    name: str
    op_type: str
    precision: Precision
    reason: str | None = Field(None, description="Why the layer is FP32.")
    generated_name: bool = Field(False, description="The original file has no node of exactly this name and place.")
    float_output: bool = Field(True, description="False if the layer reads floats and writes something else.")


class DataIdentity(Record):
    sha256: str
    count: int
    source: Literal["real", "random"]


class MetricSettings(Record):
    """What a similarity figure means, beside the metric's name."""

    threshold: float = 0.1
    rtol: float = 1e-2
    atol: float = 1e-3
    output_metric: dict[str, str] = {}
    ignore_output: tuple[str, ...] = ()


class Figures(Record):
    """One point's speed and accuracy. QPS is null if it did not build or run."""

    qps: float | None
    qps_interval: tuple[float, float] | None = Field(description="95% confidence; null for an estimate.")
    qps_source: QpsSource
    fp16_share: float = Field(description="The mean of the two shares that follow.")
    fp16_mac_share: float
    fp16_activation_share: float
    similarity: float
    similarity_source: SimilaritySource


class Outcome(Figures):
    backend: str
    objective: ObjectiveName
    trial: int
    metric: str
    metric_settings: MetricSettings = MetricSettings()
    output_kinds: dict[str, OutputKind] = Field({}, description="What the metric auto takes each output for.")
    min_similarity: float
    output_floor: dict[str, float] = {}
    headroom: float = 2.0
    target_qps: float | None
    target_status: TargetStatus | None
    samples_per_second: float | None = Field(None, description="QPS times the batch size; same source as QPS.")
    latency_p50_ms: float | None = None
    latency_p99_ms: float | None = None
    validation_similarity: float | None = Field(None, description="On --validate-data; same source as similarity.")
    built: bool | None = Field(None, description="Whether TensorRT built the mixed model; null if it was not tried.")
    builder: str | None = Field(None, description="The TensorRT that was tried, with its version.")
    variants: tuple[str, ...] = Field((), description="The derived samples that were tried: corners and padding.")
    warnings: tuple[str, ...] = Field((), description="What was not checked, as the verdict says it.")
    fp32: Figures | None = None
    all_fp16: Figures | None = None


class BuildSettings(Record):
    shapes: dict[str, ShapeRange]
    dynamic_inputs: tuple[str, ...] = Field((), description="The inputs whose shape the model leaves open.")
    integer_inputs: dict[str, ShapeRange] = Field(
        {}, description="The range of values of short integer inputs, used if TensorRT takes them for shape tensors."
    )
    tf32: bool = True
    workspace: int | None = Field(None, description="MiB; null is the builder's default.")
    optimization_level: int | None = None
    plugins: tuple[str, ...] = ()
    include_transfers: bool = False


class Manifest(Record):
    """The precision of every layer of one model, with the evidence for it."""

    format_version: Literal[1] = 1
    model: ModelIdentity
    result: Outcome
    data: DataIdentity
    build: BuildSettings
    environment: Environment
    saturated_constants: tuple[str, ...]
    underflowing_constants: tuple[str, ...] = ()
    layers: tuple[Layer, ...]

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a manifest of this or any earlier release. Raises InputError."""
        try:
            content = json.loads(read_text(Path(path)))
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON: {error}. Mend it, or export it again.") from None
        version = content.get("format_version") if isinstance(content, dict) else None
        if type(version) is not int:
            raise InputError(f"{path} is not an mpsearch manifest: it has no whole-number format_version.")
        if version > FORMAT_VERSION:
            raise InputError(
                f"{path} has format_version {version}, and this mpsearch reads up to {FORMAT_VERSION}. "
                "Upgrade mpsearch."
            )
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise InputError(f"{path}: {explain(error)}{_layer_at_fault(content, error)}.") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(Path(path), self.to_json())

    def to_json(self) -> str:
        """JSON for code review: a layer a line, in the model's order."""
        head = json.dumps(self.model_dump(mode="json", exclude={"layers"}), indent=2, ensure_ascii=False)
        head = re.sub(r"\[\n[-+\d.e,\s]+\]", lambda numbers: json.dumps(json.loads(numbers[0])), head)
        layers = (layer.model_dump(mode="json", exclude_defaults=True) for layer in self.layers)
        lines = ",\n".join(f"    {json.dumps(layer, ensure_ascii=False)}" for layer in layers)
        return f'{head.removesuffix("}").rstrip()},\n  "layers": [\n{lines}\n  ]\n}}\n'


def _layer_at_fault(content: dict[str, Any], error: ValidationError) -> str:
    match error.errors()[0]["loc"]:
        case ("layers", int(index), _) if "name" in content["layers"][index]:
            return f" (layer '{content['layers'][index]['name']}')"
    return ""


class Fingerprint(Record):
    """Stands beside an engine file, and says what it was built from, and where."""

    format_version: Literal[1] = 1
    engine_sha256: str
    model_sha256: str
    precisions_sha256: str
    build: BuildSettings
    environment: Environment

    @staticmethod
    def path_for(engine: Path) -> Path:
        return Path(f"{engine}.fingerprint.json")

    @classmethod
    def of(cls, engine: Path, model_sha256: str, manifest: Manifest, environment: Environment) -> Self:
        precisions = sorted([layer.name, layer.precision] for layer in manifest.layers)
        return cls(
            engine_sha256=file_digest(engine),
            model_sha256=model_sha256,
            precisions_sha256=hashlib.sha256(json.dumps(precisions).encode()).hexdigest(),
            build=manifest.build,
            environment=environment,
        )

    def write_beside(self, engine: Path) -> None:
        self.path_for(engine).write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")
