"""A backend that measures: it writes the mixed model, and has a child process build, run and time it."""

import hashlib
import itertools
import logging
import shutil
import tempfile
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from mpsearch.backends.isolation import runtime
from mpsearch.backends.isolation.parent import Child, ChildKilledError, ChildSpec, once_more_if_killed
from mpsearch.backends.timing import Timer, confirm_sustained, time_interleaved
from mpsearch.cost.cards import Card
from mpsearch.cost.kernels import KERNELS, TF32_CAPABILITY, Kernels
from mpsearch.model.flow import reachable, reversed_links, value_sources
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
    def __init__(self, child: Child, folder: Path, throttles: bool, fp16_io: Sequence[str] = ()) -> None:
        """It takes and returns FP32 for the inputs and outputs in `fp16_io`, as the reference does."""
        self._fp16_io = fp16_io
        self._child, self.folder, self._throttles, self._number = child, folder, throttles, next(_numbers)
        self._generation: int | None = None
        """The generation of the child that has it loaded."""
        self._bound: tuple[int, Sample] | None = None
        """The generation and the sample that `latencies` would time."""
        self.placement: runtime.Placement = self._ask("placement")

    @property
    def layers(self) -> str | None:
        return self.placement.layers

    def run(self, sample: Sample) -> Outputs:
        self._bound = None
        outputs: Outputs = self._ask("run", self._typed(sample, np.float16))
        return self._typed(outputs, np.float32)

    def time(self, sample: Sample) -> Timing:
        return self.sustained(sample, time_interleaved([self.timer(sample)])[0])

    def sustained(self, sample: Sample, timing: Timing) -> Timing:
        """Returns the timing from short rounds, unless the device cannot keep it up."""
        return confirm_sustained(self.timer(sample), timing) if self._throttles else timing

    def timer(self, sample: Sample) -> Timer:
        def latencies(calls: int) -> runtime.Latencies:
            if not self._bound or self._bound[0] != self._child.generation or self._bound[1] is not sample:
                self._request("bind", self._typed(sample, np.float16))
                self._bound = self._child.generation, sample
            timed: runtime.Latencies = self._request("latencies", calls)
            return timed

        return lambda calls: once_more_if_killed(partial(latencies, calls))

    def close(self) -> None:
        if self._generation == self._child.generation:
            with suppress(ChildKilledError):
                self._child.request("unload", self._number)
        _drop_model(self.folder)

    def _typed(self, arrays: Sample, dtype: type[np.generic]) -> Sample:
        with np.errstate(over="ignore"):
            return arrays | {name: arrays[name].astype(dtype) for name in self._fp16_io if name in arrays}

    def _ask(self, method: str, *arguments: Any) -> Any:
        return once_more_if_killed(partial(self._request, method, *arguments))

    def _request(self, method: str, *arguments: Any) -> Any:
        if self._generation != self._child.generation:
            self._child.request("load", self._number, self.folder)
            self._generation = self._child.generation
        return self._child.request("runner", self._number, method, *arguments)


class EngineBackend:
    """Keeps each engine file in a folder of its own under `folder`, and uses it again instead of rebuilding."""

    def __init__(self, model: Model, child: Child, folder: Path, throttles: bool) -> None:
        """A device that `throttles` has a power limit, as any real GPU does."""
        self._model, self._child, self._folder, self._throttles = model, child, folder, throttles
        self._on_cpu: list[str] = []

    def build(self, assignment: Assignment, marks: Sequence[str] = ()) -> MeasuredEngine:
        suffix = "-" + hashlib.sha256(repr(marks).encode()).hexdigest()[:8] if marks else ""
        folder = self._folder / (assignment.key + suffix)
        try:
            if not (folder / runtime.ENGINE_FILE).exists():
                with writing(self._folder):
                    folder.mkdir(parents=True, exist_ok=True)
                    write_mixed(self._model, assignment, folder / runtime.MODEL_FILE, marks=marks, comparable=True)
                once_more_if_killed(partial(self._child.request, "runtime", "build", folder))
            engine = MeasuredEngine(self._child, folder, self._throttles, self._model.fp16_io)
        except BaseException:
            _drop_model(folder)
            raise
        self._report_fallbacks(engine.placement)
        if engine.layers:
            write_atomically(folder / runtime.LAYERS_FILE, engine.layers)
        return engine

    def for_model(self, model: Model) -> "EngineBackend":
        return EngineBackend(model, self._child, Path(tempfile.mkdtemp(dir=self._folder)), self._throttles)

    def discard(self, assignments: Collection[Assignment]) -> None:
        for assignment in assignments:
            shutil.rmtree(self._folder / assignment.key, ignore_errors=True)

    def close(self) -> None:
        self._child.close()

    @property
    def warnings(self) -> tuple[str, ...]:
        """What the engines built so far did not test."""
        return (_fallback_warning(self._on_cpu),) if self._on_cpu else ()

    @cached_property
    def _on_data_path(self) -> set[str]:
        """The nodes that read activations. Those that work on shapes belong on the CPU."""
        model, users = self._model, reversed_links(value_sources(self._model))
        inputs = (info.name for info in model.proto.graph.input if info.name not in model.constants)
        data = reachable(filter(model.is_float, reachable(inputs, users)), users)
        return {node.name for node in model.nodes if node.kind is not Kind.VIEW and not data.isdisjoint(node.reads)}

    def _report_fallbacks(self, placement: runtime.Placement) -> None:
        costly = [
            name
            for name, op_type in placement.on_cpu.items()
            if kind_of(op_type.removeprefix("Fused")) is Kind.HEAVY or name in self._on_data_path
        ]
        if new := [name for name in costly if name not in self._on_cpu]:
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
        self, model: Model, settings: runtime.RuntimeSettings, folder: Path, deadline: Deadline
    ) -> list[EngineBackend]:
        children = (Child(replace(spec, settings=settings), deadline) for spec in self.devices)
        return [EngineBackend(model, child, folder, not self.environment.software_adapter) for child in children]


def _fallback_warning(nodes: Sequence[str]) -> str:
    return (
        f"ONNX Runtime has no GPU kernel for {some(nodes)}, and runs them on the CPU. "
        "QPS includes the copies there and back, which can dominate it, and the CPU hides FP16 errors."
    )


def _drop_model(folder: Path) -> None:
    """The ONNX file can be written again at any time; only an engine file is worth its space."""
    for path in folder.glob(runtime.MODEL_FILE + "*"):
        path.unlink()
    if folder.exists() and not any(folder.iterdir()):
        folder.rmdir()
