"""The `emulate` backend runs an assignment on the CPU, with every operand rounded as its format rounds.

ONNX Runtime computes an FP16 graph in FP32 without rounding between nodes, which hides overflow. Here the graph
stays FP32, and gates do the rounding. Fusion and what happens inside a node, such as accumulation, are not emulated.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime

import mpsearch
from mpsearch.backends.emulation.gates import GatedModel
from mpsearch.backends.isolation.runtime import RuntimeSettings
from mpsearch.backends.onnxruntime.cpu import CpuSession, fed_weights
from mpsearch.cost.cards import Card
from mpsearch.cost.prices import Prices
from mpsearch.model.graph import Model
from mpsearch.records.assignment import Assignment
from mpsearch.records.formats import FORMATS, FP16, FP32, PRECISIONS, Array, Precision
from mpsearch.records.measurement import Environment, Timing
from mpsearch.records.signature import Outputs, Sample
from mpsearch.rewrite.lowering import Lowering
from mpsearch.system.progress import Deadline


class Emulator:
    """`stressed` tensors overflow early in that format when `run` has headroom. `exposed` ones are returned too."""

    def __init__(
        self,
        model: Model,
        custom_ops: Sequence[Path] = (),
        stressed: Mapping[Precision, Collection[str]] | None = None,
        exposed: Sequence[str] = (),
    ) -> None:
        self.model, self._custom_ops, self._stressed, self._exposed = model, custom_ops, stressed or {}, exposed
        self._lowering = Lowering(model)
        self._rounded: dict[tuple[str, Precision, bool], Array] = {}
        # Each further format slows every gate down, so a session has only those that its assignments use.
        self._sessions: dict[tuple[Precision, ...], tuple[GatedModel, CpuSession, dict[str, Array]]] = {
            (FP16,): self._open((FP16,))
        }

    def run(self, assignment: Assignment, sample: Sample, headroom: float = 1.0) -> Outputs:
        """Raises CandidateError if the run fails, as when a rounded index is out of bounds."""
        if (precisions := assignment.precisions or (FP16,)) not in self._sessions:
            self._sessions[precisions] = self._open(precisions)
        (gates, session, weights), plan = self._sessions[precisions], self._lowering.lower(assignment)
        feeds = {**weights, **sample, **gates.switches(plan, assignment.saturate, headroom)}
        for name, (weight, read) in gates.weight_reads.items():
            feeds[name] = self._weight(weight, PRECISIONS[plan.read[read]], assignment.saturate)
        outputs = session.run(feeds)
        for name in outputs.keys() & self.model.flexible_writer.keys():
            if (precision := plan.stored_as(name)) is not FP32:
                scale = headroom if name in self._stressed.get(precision, ()) else 1.0
                with np.errstate(over="ignore"):
                    outputs[name] = np.asarray(FORMATS[precision].rounded(outputs[name] * scale) / scale)
        return outputs

    def _open(self, precisions: tuple[Precision, ...]) -> tuple[GatedModel, CpuSession, dict[str, Array]]:
        proto, weights = fed_weights(self.model, self._exposed)
        gates = GatedModel(self.model, self._lowering, proto, precisions, self._stressed)
        return gates, CpuSession(self.model, proto, self._custom_ops), weights

    def _weight(self, name: str, precision: Precision, saturate: bool) -> Array:
        if precision is FP32:
            return self.model.constants[name]
        key = name, precision, saturate and name in self.model.out_of_range(precision)
        if key not in self._rounded:
            self._rounded[key] = FORMATS[precision].rounded(self.model.constants[name], key[2])
        return self._rounded[key]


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
