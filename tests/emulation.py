"""What `optimize` prepares for a search by emulation, for code that scores assignments of its own."""

from mpsearch.model.load import load_model
from mpsearch.search.setup import load_inputs, observe
from mpsearch.system.progress import Deadline, Progress


def emulated_setup(path, options):
    return observe(load_inputs(load_model(path), options), Deadline(), Progress())
