"""Finds faults one after another, mending each to see what it hid."""

from dataclasses import dataclass, replace

from mpsearch.debug.comparator import Comparator
from mpsearch.debug.diagnosis import Diagnosis, diagnose
from mpsearch.debug.locate import Located, Locator
from mpsearch.records.arrays import Mask
from mpsearch.records.assignment import Assignment
from mpsearch.system.progress import Progress

_MOST_ROUNDS = 200


@dataclass(frozen=True)
class Found:
    located: Located
    diagnosis: Diagnosis
    assignment: Assignment
    """Under which it was found."""
    sample: int


def find_faults(
    comparator: Comparator, assignment: Assignment, linear: bool, find_all: bool, progress: Progress
) -> list[Found]:
    """The faults that make the outputs fail. A bad tensor that the outputs do not mind is passed over."""
    faults: list[Found] = []
    scores = comparator.score(assignment)
    progress.stage("Locating")
    for _ in range(_MOST_ROUNDS):
        floors = comparator.comparer.goals.floors
        worst = min(scores.outputs, key=lambda name: scores.outputs[name].similarity - floors[name])
        sample = scores.outputs[worst].worst_samples[0][0]
        locator = Locator(comparator, assignment, sample, comparator.tensors(sample))
        # Marking every tensor can hide a fault, or the run can fail as a whole.
        located = (None if linear else locator.quick()) or locator.linear()
        if located is None:
            break
        found = Found(located, diagnose(comparator, located, assignment, locator.tensors), assignment, sample)
        nodes = found.diagnosis.nodes & assignment.narrowed
        alone = assignment.only(nodes | comparator.model.mask(located.positions))
        assignment = assignment.only(~nodes)
        scores = comparator.score(assignment)
        last = not nodes.any() or not (scores.failure or comparator.comparer.goals.shortfalls(scores))
        if twin := next(
            (fault for fault in faults if _adjacent(comparator, fault.diagnosis.nodes, found.diagnosis.nodes)), None
        ):
            merged = replace(twin.diagnosis, nodes=twin.diagnosis.nodes | nodes)
            faults = [replace(fault, diagnosis=merged) if fault is twin else fault for fault in faults]
        elif faults and not find_all:
            break
        elif last or not comparator.passes(alone):
            faults.append(found)
        progress.advance()
        if last:
            break
    return faults


def _adjacent(comparator: Comparator, first: Mask, second: Mask) -> bool:
    """Whether the two are one fault: a tensor joins them directly."""
    model = comparator.model
    written = ((node, model.writer[name]) for node in model.nodes for name in node.reads if name in model.writer)
    return any(
        (first[a.position] and second[b.position]) or (second[a.position] and first[b.position]) for a, b in written
    ) or bool((first & second).any())
