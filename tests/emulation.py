"""What `optimize` prepares for a search by emulation, for code that scores assignments of its own."""

from mpsearch.data.pool import Pool
from mpsearch.evidence.setup import load_inputs
from mpsearch.model.load import load_model
from mpsearch.observe.reference import make_reference, open_cpu
from mpsearch.search.setup import prepare
from mpsearch.search.survey import survey_model
from mpsearch.system.progress import Deadline, Progress


def emulated_setup(path, options):
    return prepare(survey_model(load_inputs(load_model(path), options), Progress()), Deadline(), Progress())


def reference_of(model, samples):
    pool = Pool((f"sample {number}", sample) for number, sample in enumerate(samples))
    return make_reference(model, open_cpu(model, ()), [pool[key] for key in pool.entries], Progress())
