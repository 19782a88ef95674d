"""Finds faults one after another, mending each to see what it hid, and says which nodes are at fault and why."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mpsearch.debug.comparator import CaseResult, Comparator
from mpsearch.debug.locate import Located, Locator
from mpsearch.debug.pairs import Harm, worst_pair
from mpsearch.model.bisection import descend
from mpsearch.model.groups import label_components
from mpsearch.model.magnitudes import peak
from mpsearch.observe.reference import inner_tensors
from mpsearch.records.assignment import Assignment
from mpsearch.records.formats import FORMATS, FP16, Mask, Precision, is_float, label
from mpsearch.records.signature import Outputs
from mpsearch.records.study import FaultKind
from mpsearch.search.localization.sensitivity import find_underflows, underflow_limit
from mpsearch.system.progress import Progress

_MOST_STEPS = 64
_MOST_ROUNDS = 200
_RESCALE = "`mpsearch optimize` does that where it can."


@dataclass(frozen=True)
class Diagnosis:
    kind: FaultKind
    nodes: Mask
    """The nodes whose FP32 mends it; if precision is not the cause, those at which it happens."""
    text: str
    advice: str


def diagnose(comparator: Comparator, located: Located, assignment: Assignment, tensors: Outputs) -> Diagnosis:
    model, outcome = comparator.model, located.outcome
    inside = model.mask(node.position for position in located.positions for node in comparator.cutter.members[position])
    name, score = next(iter(outcome.bad.items()), ("", 0.0))
    effect = f"'{name}' has a similarity of {score:.4g}" if name else f"the subgraph does not run: {outcome.failure}"
    if comparator.is_engine and (marks := _marks_that_mend(comparator, located, assignment)):
        around = model.mask(node.position for mark in marks for node in (model.writer[mark], *model.readers[mark]))
        text = f"Marking {_quoted(marks)} as an output breaks a fusion there, and the fault vanishes. Fused, {effect}."
        advice = (
            "Keep that tensor as an output or one of these nodes in FP32, and report the case to the engine's maker."
        )
        return Diagnosis("fusion", around & inside, text, advice)

    def passes(nodes: Mask) -> bool:
        return not comparator.attempt(located.case, assignment.only(nodes)).fails

    narrow = inside & assignment.narrowed
    if not narrow.any() or not passes(model.mask()):
        advice = "Try --no-tf32. If that does not help, report the case to the engine's maker."
        return Diagnosis(
            "rounding",
            inside,
            f"This is no {label(*assignment.precisions or [FP16])} problem: even in FP32, {effect}.",
            advice,
        )
    size = len(model.nodes)
    culprits = narrow & ~descend(passes, model.mask(), narrow, np.arange(size), np.ones(size), _MOST_STEPS)
    if (paired := culprits & assignment.quantized).any():
        if not comparator.attempt(located.case, assignment.unquantized).fails:
            return _of_pairs(paired, worst_pair(model, assignment.only(paired), tensors), effect)
        return diagnose(comparator, located, assignment.unquantized, tensors)
    assignment = assignment.only(~assignment.quantized)
    if (sums := culprits & model.can_widen & ~assignment.wide).any():
        widened = assignment.with_wide(assignment.wide | sums)
        if not comparator.attempt(located.case, widened).fails:
            return _of_accumulators(sums, outcome, effect)
    touched = [name for name, nodes in model.touching.items() if culprits[nodes].any()]
    precision = (assignment.only(culprits).precisions or assignment.precisions)[0]
    return _of_range(comparator, culprits, touched, assignment, precision, tensors, effect) or _of_rounding(
        comparator, located, culprits, touched, precision, tensors, effect
    )


def _of_pairs(nodes: Mask, harm: Harm, effect: str) -> Diagnosis:
    text, advice = f"{harm}: {effect}.", "Keep these nodes in a float format, as `mpsearch optimize` does"
    if harm.clips:
        return Diagnosis("overflow", nodes, text, f"{advice}, or calibrate on more samples like this one.")
    return Diagnosis("rounding", nodes, text, f"{advice}, or lower the floor.")


def _of_accumulators(sums: Mask, outcome: CaseResult, effect: str) -> Diagnosis:
    advice = "Give these nodes an FP32 accumulator, as `mpsearch optimize` does. Their operands can stay FP16."
    if any(is_float(values.dtype) and not np.isfinite(values).all() for values in outcome.actual.values()):
        return Diagnosis("overflow", sums, f"The running sum overflows inside the kernel: {effect}.", advice)
    return Diagnosis("rounding", sums, f"The running sum is rounded to FP16 at every step: {effect}.", advice)


def _quoted(names: Sequence[str]) -> str:
    return " and ".join(f"'{name}'" for name in names)


def _marks_that_mend(comparator: Comparator, located: Located, assignment: Assignment) -> list[str]:
    """The fewest inner tensors whose marking makes the case pass; empty if marking all of them does not."""
    names = np.array([name for name in inner_tensors(located.case.model) if name not in located.case.expected], object)

    def passes(unmarked: Mask) -> bool:
        return not comparator.attempt(located.case, assignment, names[~unmarked].tolist()).fails

    none = np.zeros(len(names), bool)
    if not len(names) or not passes(none):
        return []
    needed: list[str] = names[
        ~descend(passes, none, ~none, np.arange(len(names)), np.ones(len(names)), _MOST_STEPS)
    ].tolist()
    return needed


def _of_range(
    comparator: Comparator,
    culprits: Mask,
    touched: Sequence[str],
    assignment: Assignment,
    precision: Precision,
    tensors: Outputs,
    effect: str,
) -> Diagnosis | None:
    model, form, outside = comparator.model, FORMATS[precision], comparator.model.out_of_range(precision)
    effect = f"In {precision.name}, {effect}"
    hot = {name: top for name in model.touching if name in tensors and (top := peak(tensors[name])) > form.largest}
    # The nodes that read an overflowing value need FP32 too, and so on down the chain.
    labels = label_components(len(model.nodes), (model.touching[name] for name in hot))
    chain = np.isin(labels, labels[culprits]) & assignment.narrowed
    overflowing = [name for name in touched if name in hot]
    wide = [name for name in touched if name in outside and peak(model.constants[name]) > form.largest]
    # If clamping the constant is enough, the large activations are only copies of it.
    if wide and (
        not overflowing
        or (not assignment.saturate and comparator.passes(replace(assignment.only(chain), saturate=True)))
    ):
        text = f"The constant '{wide[0]}' {outside[wide[0]]}. {effect}."
        advice = (
            f"Clamping it to the {precision.name} range is enough, and `mpsearch optimize` does that."
            if overflowing
            else f"Keep its reader in FP32, or fold the scale into neighbouring weights. {_RESCALE}"
        )
        return Diagnosis("constant_range", chain, text, advice)
    if overflowing:
        name = overflowing[0]
        excess = f"{hot[name] / form.largest:.3g} times the {precision.name} maximum of {form.largest:g}"
        text = f"'{name}' reaches {hot[name]:.3g}, {excess}. {effect}."
        writer = model.writer.get(name)
        squares = writer and (writer.op_type == "Pow" or (writer.op_type == "Mul" and len(set(writer.reads)) == 1))
        scale = 2 ** math.ceil(math.log2(2 * hot[name] / form.largest) / (2 if squares else 1))
        source = writer.reads[0] if writer else name
        advice = f"Keep these nodes in FP32, or scale '{source}' down by {scale:g} and undo that later. {_RESCALE}"
        return Diagnosis("overflow", chain, text, advice)
    tiny = find_underflows(model, {name: tensors[name] for name in touched if name in tensors}, precision)
    causes = [f"the constant '{name}' {outside[name]}" for name in touched if name in outside]
    causes += [
        f"{share:.0%} of the non-zero values of '{name}' are below {underflow_limit(precision):.0e}, "
        f"where {precision.name} has few bits"
        for name, share in tiny.items()
    ]
    if causes:
        least = f"an epsilon needs {float(form.limits.smallest_normal):.0e} or more to be exact enough"
        advice = f"Keep these nodes in FP32, or scale the values up; {least}. {_RESCALE}"
        return Diagnosis("underflow", culprits, f"Values vanish: {'; '.join(causes[:3])}. {effect}.", advice)
    return None


def _of_rounding(
    comparator: Comparator,
    located: Located,
    culprits: Mask,
    touched: Sequence[str],
    precision: Precision,
    tensors: Outputs,
    effect: str,
) -> Diagnosis:
    seen = {name: peak(tensors[name]) for name in touched if name in tensors}
    actual = located.outcome.actual
    if any(is_float(actual[name].dtype) and not np.isfinite(actual[name]).all() for name in located.outcome.bad) and (
        any(comparator.model.nodes[position].owner is not None for position in np.flatnonzero(culprits))
        or comparator.is_engine
    ):
        text = f"No visible tensor leaves the {precision.name} range, but one in a kernel or a body does: {effect}."
        return Diagnosis("overflow", culprits, text, "Keep these nodes in FP32.")
    where = "Rounding"
    if seen:
        name = max(seen, key=lambda name: seen[name])
        step = max(
            2.0 ** (math.frexp(seen[name])[1] - 1 - FORMATS[precision].limits.nmant), FORMATS[precision].smallest
        )
        where = f"'{name}' reaches {seen[name]:.4g}, where {precision.name} moves in steps of {step:.2g}. That rounding"
    advice = (
        "Keep these nodes in FP32. Large offsets can often be taken out first, as by reducing an angle modulo 2 pi."
    )
    return Diagnosis("rounding", culprits, f"Nothing overflows. {where} is amplified: {effect}.", advice)


@dataclass(frozen=True)
class Found:
    located: Located
    diagnosis: Diagnosis
    assignment: Assignment
    """The assignment under which it was found."""
    case: str


def find_faults(
    comparator: Comparator, assignment: Assignment, linear: bool, find_all: bool, progress: Progress
) -> list[Found]:
    """The faults that make the outputs fail. A bad tensor that the outputs do not mind is passed over."""
    faults: list[Found] = []
    scores = comparator.score(assignment)
    progress.stage("Locating")
    for _ in range(_MOST_ROUNDS):
        floors, cases = comparator.comparer.goals.floors, comparator.reference.cases
        worst = min(floors, key=lambda name: 0 if scores.failure else scores.outputs[name].similarity - floors[name])
        key = scores.failed_on if scores.failure else scores.outputs[worst].worst_samples[0][0]
        case = cases[key or next(iter(cases))]
        locator = Locator(comparator, assignment, case.sample)
        if (located := locator.locate(linear)) is None and (row := comparator.worst_row(assignment, case, worst)):
            located = (locator := Locator(comparator, assignment, row)).locate(linear)
        if located is None:
            break
        found = Found(located, diagnose(comparator, located, assignment, locator.tensors), assignment, case.id)
        nodes = found.diagnosis.nodes & assignment.narrowed
        alone = assignment.only(nodes | comparator.model.mask(located.positions))
        assignment = assignment.only(~nodes)
        scores = comparator.score(assignment)
        last = not nodes.any() or not comparator.comparer.goals.shortfalls(scores)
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
