"""Finds a small subgraph that fails on its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from mpsearch.debug.comparator import CaseResult, Comparator
from mpsearch.debug.subgraph import Case
from mpsearch.observe.reference import inner_tensors
from mpsearch.records.assignment import Assignment
from mpsearch.records.signature import Outputs, Sample

_MOST_PRUNED = 24


@dataclass(frozen=True)
class Located:
    positions: list[int]
    """The positions of the subgraph's outer nodes in the whole model."""
    case: Case
    outcome: CaseResult


def first_failing(count: int, fails: Callable[[int], bool]) -> int | None:
    """A size from 1 to `count` that fails while one less passes.

    Failing need not be monotonic, so sizes double from the small end, and only the last step is bisected.
    """
    low, high = 0, 1
    while not fails(high):
        if high >= count:
            return None
        low, high = high, min(2 * high, count)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if fails(middle) else (middle, high)
    return high


@dataclass(frozen=True)
class Locator:
    """Searches with one assignment on one sample."""

    comparator: Comparator
    assignment: Assignment
    sample: Sample

    @cached_property
    def tensors(self) -> Outputs:
        """The FP32 values on the sample."""
        return self.comparator.tensors(self.sample)

    def locate(self, linear: bool) -> Located | None:
        # Marking every tensor can hide a fault, or the run can fail as a whole.
        return (None if linear else self.quick()) or self.linear()

    def quick(self) -> Located | None:
        """Compares every tensor in one pass, and walks back from the first bad one."""
        model = self.comparator.model
        relevant = set(self._relevant())
        names = [name for name in inner_tensors(model) if model.writer[name].position in relevant]
        bad = self.comparator.shadow(self.assignment, self.sample, {name: self.tensors[name] for name in names}).bad
        return self._walk_back(list(bad)[:1]) if bad else None

    def linear(self) -> Located | None:
        """Grows the graph from the inputs until it fails, then trims it from the inputs."""
        order = sorted(self._relevant())
        outcomes: dict[int, CaseResult] = {}

        def fails(size: int) -> bool:
            outcomes[size] = self._try(order[:size], self._frontier(order[:size])).outcome
            return outcomes[size].fails

        if (size := first_failing(len(order), fails)) is None:
            return None
        last = [name for name in self.comparator.model.nodes[order[size - 1]].proto.output if name in self.tensors]
        return self._walk_back(list(outcomes[size].bad)[:1] or last) or self._try(
            order[:size], self._frontier(order[:size])
        )

    def _relevant(self) -> list[int]:
        return self.comparator.cutter.ancestors(self.comparator.comparer.metrics)

    def _frontier(self, prefix: Sequence[int]) -> list[str]:
        """What the rest of the model, or its user, reads from these nodes."""
        model, outer = self.comparator.model, self.comparator.cutter.outer
        written = (name for position in prefix for name in model.nodes[position].proto.output if name in self.tensors)
        return [
            name
            for name in written
            if name in self.comparator.comparer.metrics
            or any(outer[n.position] > prefix[-1] for n in model.readers.get(name, ()))
        ]

    def _try(self, positions: Sequence[int], outputs: Sequence[str]) -> Located:
        case = self.comparator.cutter.cut(positions, outputs, self.tensors)
        return Located(
            sorted(positions), case, self.comparator.attempt(case, self.assignment) if outputs else CaseResult({}, {})
        )

    def _walk_back(self, outputs: Sequence[str]) -> Located | None:
        cutter = self.comparator.cutter
        cone = cutter.ancestors(outputs)
        size = first_failing(len(cone), lambda size: self._try(cone[:size], outputs).outcome.fails) if cone else None
        if size is None:
            return None
        best = self._try(cone[:size], outputs)
        for position in reversed(cone[1 : size - 1] if size <= _MOST_PRUNED else []):
            if position in best.positions:
                smaller = self._try(cutter.ancestors(outputs, set(best.positions) - {position}), outputs)
                best = smaller if smaller.outcome.fails else best
        return best
