"""What `optimize`, `verify` and `debug` all need first: a backend for a model, and the reference to hold it to."""

import logging
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from mpsearch.analysis.reference import NoCpuReferenceError, Run, open_cpu
from mpsearch.backends.choice import Selection
from mpsearch.backends.emulate import EmulateBackend
from mpsearch.backends.engines import EngineBackend
from mpsearch.backends.isolation import Child
from mpsearch.backends.protocol import Backend
from mpsearch.backends.runtime import RuntimeSettings
from mpsearch.data.samples import Samples
from mpsearch.model.graph import Model
from mpsearch.records.assignment import Assignment
from mpsearch.records.errors import CandidateError, InputError
from mpsearch.records.manifest import BuildSettings
from mpsearch.records.options import Options
from mpsearch.records.signature import InputSpec

log = logging.getLogger(__name__)


def build_settings(specs: Sequence[InputSpec], samples: Samples, options: Options) -> BuildSettings:
    return BuildSettings(
        shapes=samples.shapes,
        dynamic_inputs=tuple(spec.name for spec in specs if spec.dims != samples.shapes[spec.name].opt),
        integer_inputs=samples.integer_inputs,
        tf32=options.tf32,
        workspace=options.workspace,
        optimization_level=options.optimization_level,
        plugins=tuple(map(str, options.plugins)),
        include_transfers=options.include_transfers,
    )


@contextmanager
def temporary_backend(
    model: Model, selection: Selection, settings: RuntimeSettings, engines: Mapping[Assignment, Path] | None = None
) -> Iterator[Backend]:
    """A backend on the first device, whose engines are gone afterwards. It uses the files in `engines` as they are."""
    if not selection.children:
        yield EmulateBackend(model, settings.custom_ops)
        return
    child = Child(replace(selection.children[0], settings=settings))
    with tempfile.TemporaryDirectory() as folder, closing(EngineBackend(model, child, Path(folder))) as backend:
        for assignment, file in (engines or {}).items():
            backend.engine_file(assignment).parent.mkdir()
            shutil.copyfile(file, backend.engine_file(assignment))
        yield backend


@contextmanager
def reference_source(model: Model, selection: Selection, settings: RuntimeSettings) -> Iterator[tuple[Run, bool]]:
    """What gives true FP32 outputs, and whether that is the CPU. For plugins it is an engine without TF32."""
    try:
        on_cpu = open_cpu(model, settings.custom_ops)
    except NoCpuReferenceError as error:
        if not selection.children:
            raise
        refusal = error
    else:
        yield on_cpu, True
        return
    exact = replace(settings, build=settings.build.model_copy(update={"tf32": False}), timing_cache=None)
    with temporary_backend(model, selection, exact) as backend:
        try:
            engine = backend.build(model.all_fp32())
        except CandidateError as error:
            raise InputError(f"{refusal} The {selection.environment.backend} backend cannot either: {error}") from None
        log.warning("ONNX Runtime cannot run this model on the CPU, so the FP32 engine is the reference.")
        yield engine.run, False
