"""Reads and checks all that a job is given, before any long work starts."""

from dataclasses import dataclass

from mpsearch.backends.isolation.runtime import RuntimeSettings
from mpsearch.backends.protocol import Platform
from mpsearch.backends.selection import select_platform
from mpsearch.data.samples import Samples, load_samples
from mpsearch.model.graph import Model
from mpsearch.model.inputs import input_specs
from mpsearch.records.manifest import BuildSettings
from mpsearch.records.options import Options
from mpsearch.similarity.comparer import Comparer


@dataclass(frozen=True)
class Inputs:
    model: Model
    samples: Samples
    comparer: Comparer
    platform: Platform
    settings: RuntimeSettings
    options: Options


def load_inputs(model: Model, options: Options, recorded: BuildSettings | None = None) -> Inputs:
    """`recorded` holds a manifest's shapes, which count where the options give none."""
    comparer, specs = Comparer(model.outputs, options), input_specs(model)
    samples = load_samples(specs, options, recorded.shapes if recorded else None)
    build = BuildSettings(
        shapes=samples.shapes,
        dynamic_inputs=tuple(spec.name for spec in specs if spec.dims != samples.shapes[spec.name].opt),
        integer_inputs=samples.integer_inputs | (recorded.integer_inputs if recorded else {}),
        plugins=tuple(map(str, options.plugins)),
        **options.model_dump(include={"tf32", "workspace", "optimization_level", "include_transfers"}),
    )
    platform = select_platform(options, build.plugins)
    return Inputs(model, samples, comparer, platform, RuntimeSettings(build, options.custom_ops), options)
