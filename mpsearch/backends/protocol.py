"""What every backend does: build an assignment, run it, time it."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Protocol

from mpsearch.backends.isolation.runtime import ENGINE_FILE, RuntimeSettings
from mpsearch.cost.cards import Card
from mpsearch.cost.kernels import Kernels
from mpsearch.model.graph import Model
from mpsearch.records.assignment import Assignment
from mpsearch.records.measurement import Environment, Timing
from mpsearch.records.signature import Outputs, Sample
from mpsearch.system.progress import Deadline


class Engine(Protocol):
    """One built candidate. `run` and `time` raise CandidateError."""

    def run(self, sample: Sample) -> Outputs: ...

    def time(self, sample: Sample) -> Timing | None:
        """Measures its speed. Returns None if it runs on no device."""

    @property
    def layers(self) -> str | None:
        """What TensorRT's inspector says of it, as JSON. Other backends have None."""

    def close(self) -> None: ...


class Backend(Protocol):
    """Builds the candidates of one model on one device."""

    def build(self, assignment: Assignment, marks: Sequence[str] = ()) -> Engine:
        """`marks` are inner tensors that `run` returns too. Raises CandidateError."""

    def for_model(self, model: Model) -> "Backend":
        """Returns a backend for another model on the same device. It lasts until this one is closed."""

    def close(self) -> None: ...


class Platform(Protocol):
    """Where a job's candidates run: on GPUs that were found to work, or in the emulator."""

    @property
    def environment(self) -> Environment: ...

    @property
    def card(self) -> Card:
        """The card that the cost model starts from."""

    @property
    def kernels(self) -> Kernels: ...

    def backends(self, model: Model, settings: RuntimeSettings, folder: Path, deadline: Deadline) -> Sequence[Backend]:
        """Returns a backend for each device, which the caller closes. Engine files go into `folder`."""


@contextmanager
def temporary_backend(
    model: Model, platform: Platform, settings: RuntimeSettings, engines: Mapping[Assignment, Path] | None = None
) -> Iterator[Backend]:
    """Yields a backend on the first device, whose engines are gone afterwards. It uses `engines` as they are."""
    with tempfile.TemporaryDirectory() as folder:
        for assignment, file in (engines or {}).items():
            Path(folder, assignment.key).mkdir()
            shutil.copyfile(file, Path(folder, assignment.key, ENGINE_FILE))
        with closing(platform.backends(model, settings, Path(folder), Deadline())[0]) as backend:
            yield backend
