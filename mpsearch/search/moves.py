"""The moves of a search. It makes one to each narrow format of `--precisions`, in the order of the table of formats.

The first is offered to every node. A later one starts from the fastest point so far that has no 8-bit layer, and its
row in `LATER_MOVES` says which nodes it is offered to. A move to 8 bits goes by the shapes instead.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from mpsearch.cost.quantization import poor_shapes
from mpsearch.cost.work import Work
from mpsearch.model.graph import Model
from mpsearch.model.groups import connected_parts
from mpsearch.records.assignment import Assignment, Move
from mpsearch.records.formats import BF16, FLOATS, PRECISIONS, QUANTIZED, Mask, Precision
from mpsearch.records.measurement import Point, pareto_front
from mpsearch.records.study import Findings
from mpsearch.search.problem import Problem, always_wide

Offer = Callable[[Model, Assignment, Findings], Mask]
"""Takes the model, the base of the move, and the findings of the move before."""


def where_range_fails(model: Model, base: Assignment, findings: Findings) -> Mask:
    """Returns each FP32 island that holds a fault of range. Localization then finds where the rounding passes."""
    faulty = model.mask(node for fault in findings.faults if fault.kind != "rounding" for node in fault.nodes)
    islands = connected_parts(model, model.flexible & ~base.narrowed)
    return model.mask(node for island in islands if faulty[island].any() for node in island)


LATER_MOVES: dict[Precision, Offer] = {BF16: where_range_fails}


def where_shapes_allow(model: Model, work: Work, target: Precision) -> Mask:
    poor = poor_shapes(model, work, target) if target in QUANTIZED else ()
    return model.flexible & ~model.mask(position for position, _ in poor)


def next_problem(problem: Problem, target: Precision, findings: Findings, points: Sequence[Point]) -> Problem:
    """Returns the problem of the move that follows that of `problem`."""
    model, made = problem.model, set(FLOATS[: PRECISIONS.index(target)])
    front = pareto_front((point for point in points if made.issuperset(point.assignment.precisions)), problem.goals)
    base = front[0].assignment if front else findings.answer.unquantized
    move = Move.of(base, target, always_wide(model, target, problem.accumulate))
    if move.quantizes:
        return replace(problem, move=move, offered=where_shapes_allow(model, problem.work, target))
    return replace(problem, move=move, offered=LATER_MOVES[target](model, base, findings))
