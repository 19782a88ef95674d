"""What `optimize` prepares for a search by emulation, for code that scores assignments of its own."""

from mpsearch.backends.choice import select_backend
from mpsearch.backends.runtime import RuntimeSettings
from mpsearch.data.samples import load_samples
from mpsearch.model.inputs import input_specs
from mpsearch.model.load import load_model
from mpsearch.pipeline.bench import build_settings
from mpsearch.pipeline.preparation import prepare
from mpsearch.records.progress import Progress
from mpsearch.similarity import Comparer


def emulated_setup(path, options):
    model = load_model(path)
    specs = input_specs(model)
    samples, comparer = load_samples(specs, options), Comparer(model.outputs, options)
    settings = RuntimeSettings(build_settings(specs, samples, options))
    return prepare(model, samples, [], comparer, select_backend(options), settings, options, Progress())
