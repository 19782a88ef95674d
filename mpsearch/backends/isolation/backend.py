"""A backend that measures: it writes the mixed model, and has a child process build, run and time it."""

import hashlib
import itertools
import logging
import shutil
import tempfile
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from mpsearch.backends.isolation.parent import Child, ChildKilledError, ChildSpec, once_more_if_killed
from mpsearch.backends.isolation.runtime import (
    ENGINE_FILE,
    LAYERS_FILE,
    MODEL_FILE,
    Latencies,
    Placement,
    RuntimeSettings,
)
from mpsearch.backends.timing import Timer, time_interleaved
from mpsearch.cost.cards import KERNELS, TF32_CAPABILITY, Card, Kernels
from mpsearch.model.graph import Model
from mpsearch.model.kinds import Kind, kind_of
from mpsearch.records.assignment import Assignment
from mpsearch.records.errors import some
from mpsearch.records.measurement import Environment, Timing
from mpsearch.records.signature import Outputs, Sample
from mpsearch.rewrite.mixed import write_mixed
from mpsearch.system.files import write_atomically, writing
from mpsearch.system.progress import Deadline

log = logging.getLogger(__name__)
_numbers = itertools.count()


class MeasuredEngine:
    def __init__(self, child: Child, folder: Path) -> None:
        self._child, self.folder, self._number = child, folder, next(_numbers)
        self._generation: int | None = None
        """The generation of the child that has it loaded."""
        self.placement: Placement = self._ask("placement")

    def run(self, sample: Sample) -> Outputs:
        outputs: Outputs = self._ask("run", sample)
        return outputs

    def time(self, sample: Sample) -> Timing:
        return time_interleaved([self.timer(sample)])[0]

    def timer(self, sample: Sample) -> Timer:
        def latencies(calls: int) -> Latencies:
            if self._generation != self._child.generation:
                # The first call after loading may compile kernels.
                self._request("latencies", sample, 1)
            timed: Latencies = self._request("latencies", sample, calls)
            return timed

        return lambda calls: once_more_if_killed(partial(latencies, calls))

    def close(self) -> None:
        if self._generation == self._child.generation:
            with suppress(ChildKilledError):
                self._child.request("unload", self._number)
        _drop_model(self.folder)

    def _ask(self, method: str, *arguments: Any) -> Any:
        return once_more_if_killed(partial(self._request, method, *arguments))

    def _request(self, method: str, *arguments: Any) -> Any:
        if self._generation != self._child.generation:
            self._child.request("load", self._number, self.folder)
            self._generation = self._child.generation
        return self._child.request("runner", self._number, method, *arguments)


class EngineBackend:
    """Keeps each engine file in a folder of its own under `folder`, and uses it again instead of rebuilding."""

    def __init__(self, model: Model, child: Child, folder: Path) -> None:
        self._model, self._child, self._folder = model, child, folder
        self._on_cpu: list[str] = []

    def build(self, assignment: Assignment, marks: Sequence[str] = ()) -> MeasuredEngine:
        suffix = "-" + hashlib.sha256(repr(marks).encode()).hexdigest()[:8] if marks else ""
        folder = self._folder / (assignment.key + suffix)
        try:
            if not (folder / ENGINE_FILE).exists():
                with writing(self._folder):
                    folder.mkdir(parents=True, exist_ok=True)
                    write_mixed(self._model, assignment, folder / MODEL_FILE, marks=marks)
                once_more_if_killed(partial(self._child.request, "runtime", "build", folder))
            engine = MeasuredEngine(self._child, folder)
        except BaseException:
            _drop_model(folder)
            raise
        self._report_fallbacks(engine.placement)
        if engine.placement.layers:
            write_atomically(folder / LAYERS_FILE, engine.placement.layers)
        return engine

    def for_model(self, model: Model) -> "EngineBackend":
        return EngineBackend(model, self._child, Path(tempfile.mkdtemp(dir=self._folder)))

    def discard(self, assignments: Collection[Assignment]) -> None:
        for assignment in assignments:
            shutil.rmtree(self._folder / assignment.key, ignore_errors=True)

    def close(self) -> None:
        self._child.close()

    @property
    def warnings(self) -> tuple[str, ...]:
        """What the engines built so far did not test."""
        return (_fallback_warning(self._on_cpu),) if self._on_cpu else ()

    def _report_fallbacks(self, placement: Placement) -> None:
        heavy = [name for name, op in placement.on_cpu.items() if kind_of(op.removeprefix("Fused")) is Kind.HEAVY]
        if new := [name for name in heavy if name not in self._on_cpu]:
            self._on_cpu += new
            log.warning(_fallback_warning(new))


@dataclass(frozen=True)
class EnginePlatform:
    environment: Environment
    devices: tuple[ChildSpec, ...]
    card: Card

    @property
    def kernels(self) -> Kernels:
        kernels = KERNELS[self.environment.backend]
        return replace(
            kernels, tf32=kernels.tf32 and float(self.environment.compute_capability or 0) >= TF32_CAPABILITY
        )

    def backends(
        self, model: Model, settings: RuntimeSettings, folder: Path, deadline: Deadline
    ) -> list[EngineBackend]:
        return [
            EngineBackend(model, Child(replace(spec, settings=settings), deadline), folder) for spec in self.devices
        ]


def _fallback_warning(nodes: Sequence[str]) -> str:
    return (
        f"ONNX Runtime has no GPU kernel for {some(nodes)}, and runs them on the CPU. "
        "QPS includes that, and the CPU hides FP16 errors."
    )


def _drop_model(folder: Path) -> None:
    """The ONNX file can be written again at any time; only an engine file is worth its space."""
    for path in folder.glob(MODEL_FILE + "*"):
        path.unlink()
    if folder.exists() and not any(folder.iterdir()):
        folder.rmdir()
