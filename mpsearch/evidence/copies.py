"""Shifted copies of the samples, which show errors that are too rare for the samples themselves.

A model with a near-hard choice inside, such as attention with very large scores, goes wrong where two values almost
tie. A shift keeps a signal or an image as real as it was, and text nearly so, and draws such ties anew.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice, takewhile, zip_longest

import numpy as np

from mpsearch.evidence.scoring import EmulatedScorer, compare_each
from mpsearch.model.graph import Model
from mpsearch.observe.feedback import likely_states
from mpsearch.observe.reference import Reference, Run, open_outputs, with_variant
from mpsearch.records.measurement import Goals, load_of
from mpsearch.records.signature import Variant, annotated, extras_of
from mpsearch.records.study import RareErrors
from mpsearch.similarity.comparer import Comparer, Row, with_margin
from mpsearch.system.progress import Deadline, OutOfTimeError, Progress

LEAST_COPIES = 16
NOTABLE_LOAD = 0.25
"""A sample that uses less of the allowed error under TF32 is likely to pass in FP16 too."""
_ENOUGH_INPUTS = 128
"""This many show an error of one input in 40 with a chance of 95%."""
_USUAL_SECONDS = 2
_SECONDS_WITH_ATTENTION = 15
_SECONDS_IN_DOUBT = 100
_SHARP_SCORE = 8.0
"""From here on, rounding a score to FP16 can move its weight by 0.4% or more."""
_MOST_KEPT = 4
_AMPLIFIED = 3.0
"""A hard copy has over this many times the median error."""
_LOAD_IN_DOUBT = 0.5
_MOST_MARGIN = 2.0
"""Under sharp attention, the worst error of 3,000 inputs is up to about twice the worst of 128 copies."""


def shifted_copies(reference: Reference, rng: np.random.Generator) -> Iterator[Variant]:
    """Yields a copy of each of the user's samples in turn, until they have no new shift left."""
    samples = () if reference.loops else reference.samples[: min(reference.given, _ENOUGH_INPUTS)]
    # A state is the model's own work, and its axes may be in any order.
    states = {name for pair in zip(samples, reference.outputs, strict=False) for name in likely_states(*pair).values()}
    for copies in zip_longest(*(reference.padding.shifted(sample, rng, states) for sample in samples)):
        for index, (sample, found) in enumerate(zip(samples, copies, strict=True)):
            if found:
                label = f"with the values of sample {index} shifted by {found[0]}"
                yield Variant(label, "shifted", annotated(found[1], extras_of(sample)))


def copies_to_try(model: Model, reference: Reference, run_seconds: float, in_doubt: bool) -> int:
    """Returns how many copies are worth their time. A model that may amplify rounding gets many more."""

    def within(seconds: float) -> int:
        return min(int(seconds / run_seconds) // 2, _ENOUGH_INPUTS)

    if in_doubt or has_sharp_attention(model, reference):
        return max(within(_SECONDS_IN_DOUBT if in_doubt else _SECONDS_WITH_ATTENTION), LEAST_COPIES)
    return count if (count := within(_USUAL_SECONDS)) >= LEAST_COPIES else 0


def has_sharp_attention(model: Model, reference: Reference) -> bool:
    """Scores that cannot be seen, behind a mask or inside an operator or a body, are taken to be large."""
    inner = (node for node in model.nodes if node.op_type == "Softmax" and node.writes[0] not in model.outputs)
    peaks = (reference.peaks.get(node.reads[0]) for node in inner)
    is_fused = any(node.op_type.endswith("Attention") for node in model.nodes)
    return is_fused or any(peak is None or peak.magnitude >= _SHARP_SCORE for peak in peaks)


def missing_texts(model: Model, reference: Reference, calibration_samples: int) -> int:
    """Returns how many more texts it takes to show rare errors. Copies do not count, since they keep their words."""
    if not (texts := reference.texts) or not has_sharp_attention(model, reference):
        return 0
    return max(_ENOUGH_INPUTS - texts - calibration_samples * texts // reference.given, 0)


def judged(row: Row, goals: Goals) -> Mapping[str, float]:
    """Returns the similarities that one copy can miss a floor by. A share pooled over all samples is none."""
    return {name: item.similarity for name, item in row.items() if goals.floors[name] and not item.pooled}


def is_below(similarities: Mapping[str, float], goals: Goals) -> bool:
    return any(similarity < goals.floors[name] for name, similarity in similarities.items())


def highest_load(similarities: Mapping[str, float], goals: Goals) -> float:
    return max(load_of(similarity, goals.floors[name]) for name, similarity in similarities.items())


def sum_up(rows: Sequence[Mapping[str, float]], goals: Goals, complete: bool = True) -> RareErrors | None:
    """`rows` holds what was judged of each copy. Returns None if there is none."""
    if not rows:
        return None
    by_output = {name: np.array([row.get(name, 1.0) for row in rows]) for name in goals.floors}
    lowest = {name: float(values.min()) for name, values in by_output.items()}
    return RareErrors(
        copies=len(rows),
        failed=sum(is_below(row, goals) for row in rows),
        floors=goals.floors,
        lowest=min(lowest.values()),
        by_output=lowest,
        cautious={name: max(0.0, 1 - with_margin(1 - values, _MOST_MARGIN)) for name, values in by_output.items()},
        complete=complete,
    )


def run_on_copies(
    model: Model, reference: Reference, comparer: Comparer, exact: Run, run: Run, deadline: Deadline
) -> RareErrors | None:
    """Runs as many copies as the deadline allows. Raises CandidateError if `run` fails on one that FP32 takes."""
    copies = islice(shifted_copies(reference, np.random.default_rng(0)), _ENOUGH_INPUTS)
    rows = compare_each(model, reference, comparer, exact, run, takewhile(lambda _: deadline.remaining(), copies))
    return sum_up([found for _, row in rows if (found := judged(row, comparer.goals))], comparer.goals)


def with_hard_copies(scorer: EmulatedScorer, run_seconds: float, progress: Progress) -> Reference:
    """Returns the reference with the few copies on which the model amplifies rounding the most, if any matter.

    They are found with TF32, which rounds as finely as FP16 and cannot overflow. It stops at the deadline.
    """
    model, reference, goals = scorer.model, scorer.reference, scorer.comparer.goals
    # The stream is the same for every seed and worker, and is not one that the winner's check draws.
    copies = shifted_copies(reference, np.random.default_rng(0).spawn(1)[0])
    if not any(goals.floors.values()) or (first := next(copies, None)) is None:
        return reference
    probe, loads, kept = scorer.with_tf32(True), list[float](), list[tuple[float, Variant]]()
    with suppress(OutOfTimeError):
        load = goals.load(probe.on(model.all_fp32(), range(reference.given)))
        # Samples that fail by themselves lead the search to the fault, and with errors that jump less.
        if load > 1 or not (count := copies_to_try(model, reference, run_seconds, load > _LOAD_IN_DOUBT)):
            return reference
        progress.stage("Looking for hard samples", count)
        exact, run = open_outputs(model, scorer.custom_ops), scorer.emulator.runner(model.all_fp32())
        variants = islice(chain([first], copies), count)
        for variant, row in compare_each(model, reference, scorer.comparer, exact, run, variants):
            if found := judged(row, goals):
                loads.append(highest_load(found, goals))
                kept = sorted([*kept, (loads[-1], variant)], key=lambda item: -item[0])[:_MOST_KEPT]
            progress.advance()
            scorer.deadline.check()
    for load, variant in kept:
        if load > max(NOTABLE_LOAD, _AMPLIFIED * np.median(loads)):
            reference = with_variant(model, reference, variant, exact, scorer.comparer)
    return reference
