"""`mpsearch debug`: compares a backend with FP32 on the CPU, and saves the smallest subgraphs that fail."""

import itertools
import json
import logging
import shlex
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from mpsearch.analysis.reference import make_reference, open_cpu
from mpsearch.backends.choice import Selection, select_backend
from mpsearch.backends.emulate import EmulateBackend
from mpsearch.backends.engines import EngineBackend
from mpsearch.backends.isolation import Child
from mpsearch.backends.protocol import Backend
from mpsearch.backends.runtime import RuntimeSettings
from mpsearch.data.samples import load_samples
from mpsearch.data.sources import write_npz
from mpsearch.debug.faults import Found, find_faults
from mpsearch.debug.lab import Lab
from mpsearch.export.command import flags
from mpsearch.model.graph import Model
from mpsearch.model.inputs import input_specs
from mpsearch.model.layers import from_layers
from mpsearch.model.load import load_model
from mpsearch.model.pins import resolve_pins
from mpsearch.model.rewrite import write_mixed
from mpsearch.pipeline.apply import load_matching
from mpsearch.pipeline.bench import build_settings
from mpsearch.pipeline.observation import Observer
from mpsearch.pipeline.recorded import recorded_metric, with_recorded_build
from mpsearch.records.assignment import Assignment, Precision
from mpsearch.records.errors import InputError
from mpsearch.records.files import staged
from mpsearch.records.findings import FaultKind
from mpsearch.records.manifest import Manifest
from mpsearch.records.measurement import SimilaritySource
from mpsearch.records.options import Options
from mpsearch.records.progress import Progress
from mpsearch.similarity import Comparer
from mpsearch.similarity.goals import same_scale

Mode = Literal["model", "quick", "linear"]
_REPRODUCING_OPTIONS = (
    *("backend", "metric", "min_similarity", "threshold", "rtol", "atol", "fp32"),
    *("tf32", "workspace", "optimization_level", "plugins", "custom_ops"),
)
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DebugRequest:
    mode: Mode = "quick"
    find_all: bool = False
    manifest: Path | None = None
    precision: Precision = Precision.FP16
    saturate: bool = False
    ntol: float | None = None


@dataclass(frozen=True)
class SavedFault:
    kind: FaultKind
    nodes: list[str]
    diagnosis: str
    advice: str
    sample: int
    subgraph: list[str]
    folder: Path
    command: str


@dataclass(frozen=True)
class DebugResult:
    passed: bool
    outputs: dict[str, float]
    """The similarity of each output."""
    similarity_source: SimilaritySource
    problems: list[str]
    faults: list[SavedFault]


def debug(path: Path, options: Options, request: DebugRequest, progress: Progress) -> DebugResult:
    if request.ntol is not None or (options.model_fields_set & {"rtol", "atol"} and same_scale(options.metric, "l2")):
        if "metric" in options.model_fields_set or options.min_similarity is not None:
            raise InputError(
                "--rtol, --atol and --ntol replace --metric and --min-similarity. Use one kind or the other."
            )
        options = options.model_copy(update={"metric": "allclose", "min_similarity": 1 - (request.ntol or 0)})
    manifest = Manifest.load(request.manifest) if request.manifest else None
    model, assignment, options = _subject(path, options, request, manifest)
    specs = input_specs(model)
    samples = load_samples(specs, options, manifest.build.shapes if manifest else None)
    build = build_settings(specs, samples, options)
    if manifest:
        build = build.model_copy(update={"integer_inputs": build.integer_inputs | manifest.build.integer_inputs})
    selection = select_backend(options, build.plugins)
    on_cpu = open_cpu(model, options.custom_ops)
    seen = Observer(model, on_cpu, True, options.custom_ops).observe(
        make_reference(model, on_cpu, samples.search, progress),
        Comparer(model.outputs, options),
        build.shapes,
        kinds=manifest.result.output_kinds if manifest else None,
    )
    for warning in seen.warnings:
        log.warning(warning)
    # A corner of the shapes is debugged like any other sample.
    reference = replace(seen.reference, variants={})
    options = options.model_copy(update={"backend": selection.environment.backend})
    with ExitStack() as stack:
        backends = _backend_factory(selection, RuntimeSettings(build, options.custom_ops), stack)
        lab = Lab(model, reference, seen.comparer, on_cpu, backends, options, is_engine=bool(selection.children))
        progress.stage("Comparing outputs")
        scores = lab.score(assignment)
        problems = [*lab.comparer.goals.shortfalls(scores), *filter(None, [scores.failure])]
        found = []
        if problems and request.mode != "model":
            found = find_faults(lab, assignment, request.mode == "linear", request.find_all, progress)
    out = options.out or Path("studies", f"{path.stem}-debug")
    return DebugResult(
        passed=not problems,
        outputs={name: score.similarity for name, score in scores.outputs.items()},
        similarity_source="measured" if selection.children else "emulated",
        problems=problems,
        faults=[_save(lab, fault, out) for fault in found],
    )


def _subject(
    path: Path, options: Options, request: DebugRequest, manifest: Manifest | None
) -> tuple[Model, Assignment, Options]:
    """The model, the assignment to debug, and the options with a manifest's metric, floor and builder settings."""
    if request.manifest and request.precision is Precision.FP32:
        raise InputError("--manifest and --precision fp32 each name what to debug. Drop one.")
    if manifest:
        model = load_matching(manifest, path, allow_new_weights=False)[0]
        fp16 = from_layers(model, manifest.layers).fp16
        options = with_recorded_build(options, manifest.build)
        options = options if "metric" in options.model_fields_set else recorded_metric(manifest, options)
    else:
        model = load_model(path)
        fp16 = model.flexible & (request.precision is Precision.FP16)
    pinned, _ = resolve_pins(model, options.fp32, ())
    return model, Assignment.of(fp16 & ~pinned, request.saturate or request.manifest is not None), options


def _backend_factory(selection: Selection, settings: RuntimeSettings, stack: ExitStack) -> Callable[[Model], Backend]:
    """Backends for the model and its subgraphs, which share one child process."""
    if not selection.children:
        return lambda model: EmulateBackend(model, settings.custom_ops)
    root = stack.enter_context(tempfile.TemporaryDirectory())
    child = stack.enter_context(closing(Child(replace(selection.children[0], settings=settings))))
    return lambda model: EngineBackend(model, child, Path(tempfile.mkdtemp(dir=root)))


def _save(lab: Lab, found: Found, out: Path) -> SavedFault:
    """Into the first free `fault-N`, so that nothing is overwritten."""
    folder = next(path for number in itertools.count(1) if not (path := out / f"fault-{number}").exists())
    case, diagnosis = found.located.case, found.diagnosis
    assignment = case.assignment(lab.model, found.assignment)
    pins = tuple(node.name for node in case.model.nodes if node.flexible and not assignment.fp16[node.position])
    words = ["mpsearch", "debug", str(folder / "model.onnx"), "--data", str(folder / "inputs.npz"), "--mode", "model"]
    words += flags(lab.inner.model_copy(update={"fp32": pins}), _REPRODUCING_OPTIONS)
    saved = SavedFault(
        kind=diagnosis.kind,
        nodes=[lab.model.nodes[position].name for position in np.flatnonzero(diagnosis.nodes)],
        diagnosis=diagnosis.text,
        advice=diagnosis.advice,
        sample=found.sample,
        subgraph=[node.name for node in case.model.nodes],
        folder=folder,
        command=shlex.join([*words, *["--saturate"] * assignment.saturate]),
    )
    with staged(folder) as staging:
        write_mixed(case.model, case.model.all_fp32(), staging / "model.onnx")
        write_mixed(case.model, assignment, staging / "mixed.onnx")
        actual = {name: values for name, values in found.located.outcome.actual.items() if name in case.expected}
        for name, arrays in (("inputs", case.inputs), ("expected", case.expected), ("actual", actual)):
            write_npz(staging / f"{name}.npz", arrays)
        (staging / "fault.json").write_text(json.dumps(asdict(saved), indent=2, default=str) + "\n", encoding="utf-8")
    return saved
