"""Proposes what is known to be worth a trial before any forecast: lost trials, the baselines, and earlier answers."""

from collections.abc import Iterator, Sequence

from mpsearch.records.assignment import Assignment
from mpsearch.records.measurement import Origin
from mpsearch.search.proposals import State


def seeds(state: State, earlier: Sequence[tuple[Assignment, Origin]]) -> Iterator[tuple[Assignment, Origin]]:
    problem, findings, move = state.problem, state.findings, state.problem.move
    yield from (
        (trial.assignment, trial.origin) for trial in state.trials if trial.status == "lost" and trial.assignment
    )
    yield problem.model.all_fp32(), "fp32"
    yield problem.model.all_fp16(), "all-fp16"
    yield findings.answer, "bisection"
    yield from ((problem.permitted(seed), origin) for seed, origin in earlier if origin != "layer-precisions")
    # Where the cost model sees no gain, the device may still disagree.
    if move.moved(findings.answer).sum() * 2 < (in_range := move.moved(findings.in_range)).sum():
        widest = move.apply(in_range & ~problem.model.mask(node for fault in findings.faults for node in fault.nodes))
        if state.passes_screen(widest):
            yield widest, "bisection"
