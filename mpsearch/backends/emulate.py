"""The `emulate` backend: similarity from the emulator, and QPS estimated by the cost model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnxruntime

import mpsearch
from mpsearch.backends.cards import Card
from mpsearch.backends.cost import Cost
from mpsearch.backends.emulator import Emulator
from mpsearch.model.graph import Model
from mpsearch.records.assignment import Assignment
from mpsearch.records.measurement import Environment, Timing
from mpsearch.records.signature import Outputs, Sample


def emulated_environment(card: Card) -> Environment:
    return Environment(
        mpsearch=mpsearch.__version__, backend="emulate", backend_version=onnxruntime.__version__, gpu=card.name
    )


def estimate(cost: Cost, assignment: Assignment) -> Timing:
    return Timing(qps=1 / cost.total(assignment.fp16), source="estimated")


@dataclass(frozen=True)
class EmulatedEngine:
    emulator: Emulator
    assignment: Assignment
    cost: Cost | None

    def run(self, sample: Sample) -> Outputs:
        return self.emulator.run(self.assignment, sample)

    def time(self, sample: Sample) -> Timing:
        """The estimate is for the shapes that the cost model was made for."""
        assert self.cost is not None, "this backend was made without a cost model"
        return estimate(self.cost, self.assignment)

    def close(self) -> None:
        pass


class EmulateBackend:
    """Keeps an emulator for each set of marks, of which a job uses one or two."""

    def __init__(
        self, model: Model, custom_ops: Sequence[Path] = (), cost: Cost | None = None, emulator: Emulator | None = None
    ) -> None:
        self._model, self._custom_ops, self._cost = model, custom_ops, cost
        self._emulators: dict[tuple[str, ...], Emulator] = {(): emulator} if emulator else {}

    def build(self, assignment: Assignment, marks: Sequence[str] = ()) -> EmulatedEngine:
        if (key := tuple(marks)) not in self._emulators:
            self._emulators[key] = Emulator(self._model, self._custom_ops, exposed=marks)
        return EmulatedEngine(self._emulators[key], assignment, self._cost)

    def close(self) -> None:
        self._emulators.clear()
