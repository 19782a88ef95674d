"""Finds the exponents for a search, carries its survey over to the rescaled model, and weighs what that wins."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from mpsearch.mend.rescaling.exponents import Ranges, find_parts
from mpsearch.mend.rescaling.proof import proven
from mpsearch.model.graph import Model
from mpsearch.model.layers import carry_over
from mpsearch.observe.reference import Peak, Reference
from mpsearch.records.formats import BF16, FORMATS, FP16, Mask
from mpsearch.records.measurement import TIE, Choice
from mpsearch.records.reasons import Reason
from mpsearch.records.signature import Shape
from mpsearch.records.study import Rescaling
from mpsearch.rewrite.exponents import Rescaled, replay
from mpsearch.search.localization.needs import find_ranges
from mpsearch.search.setup import Setup, prepare
from mpsearch.search.survey import Survey
from mpsearch.search.tradeoff import cheapest
from mpsearch.system.progress import Deadline, Progress

log = logging.getLogger(__name__)


def find_rescaling(survey: Survey, deadline: Deadline, progress: Progress) -> Rescaling | None:
    """Returns None if no exponent mends anything. `survey` is that of the original model."""
    setup = prepare(survey, deadline, progress, ranges_only=True)
    if setup.screen is None:
        log.warning("--rescale needs the tensors of a run on the CPU, which this model does not allow.")
        return None
    progress.stage("Rescaling")
    problem, scorer = setup.problem, setup.screen.scorer
    ranges = find_ranges(problem, scorer, survey.subject.extrapolation.peaks)
    parts = find_parts(problem.model, ranges)
    if not (exponents := proven(problem.model, parts, ranges.spans, setup.reference, scorer.custom_ops)):
        return None
    # BF16 could take the nodes whose values are out of range.
    blocked = _out_of_range(problem.model, ranges) & (BF16 not in problem.precisions)
    fastest = cheapest(problem.cost, problem.legal(~blocked), problem.forced)
    mended = tuple(problem.model.nodes[position].name for part in parts for position in part.reasons)
    return Rescaling(exponents=exponents, mended=mended, unscaled_price=problem.cost.total(fastest))


def _out_of_range(model: Model, ranges: Ranges) -> Mask:
    limit = FORMATS[FP16].largest / ranges.headroom
    large = (name for name in ranges.too_large if name in ranges.spans and ranges.spans[name].peak > limit)
    return model.mask(position for name in large for position in model.touching[name])


def rescaled_survey(survey: Survey, rescaling: Rescaling) -> Survey:
    """Rescaling is exact, so nothing has to run again."""
    subject, expected = survey.subject, survey.subject.extrapolation.peaks
    rescaled = replay(original := subject.inputs.model, rescaling.exponents)
    model, versions = rescaled.model, rescaled.versions

    def moved(reasons: Mapping[int, Reason]) -> dict[int, Reason]:
        return {model.by_name[original.nodes[position].name].position: item for position, item in reasons.items()}

    peaks = expected | {name: expected[old] * 2.0**e for name, (old, e) in versions.items() if old in expected}
    return Survey(
        replace(
            subject,
            inputs=replace(subject.inputs, model=model),
            reference=_scaled(subject.reference, rescaled),
            extrapolation=replace(subject.extrapolation, peaks=peaks),
        ),
        replace(survey.traced, shapes=_with_versions(survey.traced.shapes, rescaled)),
        moved(survey.guarded),
        moved(survey.near_decisions),
        [(carry_over(seed, original, model), origin) for seed, origin in survey.seeds],
        rescaling,
    )


def _with_versions(shapes: Mapping[str, Shape], rescaled: Rescaled) -> dict[str, Shape]:
    return {**shapes, **{name: shapes[old] for name, (old, _) in rescaled.versions.items() if old in shapes}}


def _scaled(reference: Reference, rescaled: Rescaled) -> Reference:
    peaks = {
        name: Peak(top.magnitude * 2.0**exponent, top.case, top.on_samples * 2.0**exponent)
        for name, (old, exponent) in rescaled.versions.items()
        if (top := reference.peaks.get(old))
    }
    return replace(reference, peaks=reference.peaks | peaks, shapes=_with_versions(reference.shapes, rescaled))


def uses_rescaling(setup: Setup, choice: Choice) -> bool:
    mended, by_name = setup.survey.rescaling.mended if setup.survey.rescaling else (), setup.problem.model.by_name
    return bool(choice.point.assignment.unquantized.where(FP16)[[by_name[name].position for name in mended]].any())


def beats_any_unscaled(setup: Setup, choice: Choice) -> bool:
    """Tells whether a search of the original model could at best tie with this choice for the rescaled one."""
    rescaling, point, goals = setup.survey.rescaling, choice.point, setup.problem.goals
    if rescaling is None or not point.qualifies(goals) or not uses_rescaling(setup, choice):
        return False
    price, least = setup.problem.prices.total(point.assignment.unquantized), rescaling.unscaled_price
    ties = price * (1 - TIE) <= least if goals.objective == "qps" else 1 - price >= (1 - least) * (1 - TIE)
    return ties or choice.target_status == "met"


def is_better(setup: Setup, choice: Choice, other: Choice | None) -> bool:
    """Compares the choice for `setup`'s rescaled model with the original's: by missed goals, and then by speed."""
    if other is None or len(choice.missed) != len(other.missed):
        return other is None or len(choice.missed) < len(other.missed)
    objective = setup.problem.goals.objective
    faster = choice.point.speed(objective) > other.point.speed(objective)
    return faster and uses_rescaling(setup, choice) and other.target_status != "met"
