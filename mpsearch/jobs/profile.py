"""`mpsearch doctor --profile`: measures this GPU, and writes a device profile for `--gpu`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mpsearch.backends.isolation.runtime import RUNTIMES
from mpsearch.backends.profiling import fit_profile, measure
from mpsearch.backends.selection import select_platform
from mpsearch.cost.cards import Card, find_card
from mpsearch.jobs.doctor import Diagnosis
from mpsearch.records.errors import BackendUnavailableError, InputError
from mpsearch.records.options import make_options, names_a_profile
from mpsearch.system.files import scratch, write_atomically
from mpsearch.system.progress import Progress


@dataclass(frozen=True)
class Profiled:
    card: Card
    timings: int
    median_error: float
    """The factor by which the profile misses the timings that it was fitted to."""
    worst_error: float


def check_destination(path: Path) -> None:
    """Refuses, before anything is timed, a name that `--gpu` would not read and a file that is something else."""
    if not names_a_profile(str(path)):
        raise InputError(f"--profile: end the name {path} in .json, by which --gpu tells a file from a card.")
    with scratch(path.parent):
        if path.exists():
            try:
                find_card(str(path))
            except InputError:
                raise InputError(f"--profile: {path} exists and is no device profile. Choose another name.") from None


def write_profile(path: Path, found: Diagnosis, progress: Progress) -> Profiled:
    """Measures with the first backend that works. A software adapter never stands in for an NVIDIA GPU."""
    backend = next((name for name in RUNTIMES if found.backends[name].works), None)
    if backend is None or found.gpu_is_unusable:
        raise BackendUnavailableError(
            "--profile needs a GPU that a backend can use. `mpsearch doctor` says what to do."
        )
    platform = select_platform(make_options({"backend": backend}))
    card, errors = fit_profile(measure(platform, progress), platform)
    write_atomically(path, card.model_dump_json(indent=2) + "\n")
    return Profiled(card, len(errors), float(np.median(errors)), float(errors.max()))
