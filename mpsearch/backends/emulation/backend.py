"""The `emulate` backend takes outputs from the emulator, and estimates QPS with the cost model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnxruntime

import mpsearch
from mpsearch.backends.emulation.emulator import Emulator
from mpsearch.backends.isolation.runtime import RuntimeSettings
from mpsearch.cost.cards import Card
from mpsearch.cost.prices import Prices
from mpsearch.model.graph import Model
from mpsearch.records.assignment import Assignment
from mpsearch.records.measurement import Environment, Timing
from mpsearch.records.signature import Outputs, Sample
from mpsearch.system.progress import Deadline


def estimate(seconds: Prices, assignment: Assignment) -> Timing:
    return Timing(qps=1 / seconds.total(assignment), source="estimated")


@dataclass(frozen=True)
class EmulatedEngine:
    emulator: Emulator
    assignment: Assignment

    def run(self, sample: Sample) -> Outputs:
        return self.emulator.run(self.assignment, sample)

    def time(self, sample: Sample) -> None:
        """Nothing runs that could be timed. An estimate comes from `estimate`, and never passes for a measurement."""

    def close(self) -> None:
        pass


class EmulatedBackend:
    """Keeps an emulator for each set of marks, of which a job uses one or two."""

    def __init__(self, model: Model, custom_ops: Sequence[Path] = ()) -> None:
        self._model, self._custom_ops = model, custom_ops
        self._emulators: dict[tuple[str, ...], Emulator] = {}

    def build(self, assignment: Assignment, marks: Sequence[str] = ()) -> EmulatedEngine:
        if (key := tuple(marks)) not in self._emulators:
            self._emulators[key] = Emulator(self._model, self._custom_ops, exposed=marks)
        return EmulatedEngine(self._emulators[key], assignment)

    def for_model(self, model: Model) -> "EmulatedBackend":
        return EmulatedBackend(model, self._custom_ops)

    def close(self) -> None:
        self._emulators.clear()


class EmulatedPlatform:
    def __init__(self, card: Card) -> None:
        self.environment = Environment(
            mpsearch=mpsearch.__version__, backend="emulate", backend_version=onnxruntime.__version__, gpu=card.name
        )

    def backends(
        self, model: Model, settings: RuntimeSettings, folder: Path, deadline: Deadline
    ) -> list[EmulatedBackend]:
        return [EmulatedBackend(model, settings.custom_ops)]
