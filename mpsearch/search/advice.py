"""Says what a flag would win for a search that ran without it, and how an old list of precisions fares."""

import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from mpsearch.mend.clamping import masked_nodes
from mpsearch.model.ends import fp32_ends, with_fp16_io
from mpsearch.observe.feedback import likely_states
from mpsearch.records.errors import first_flags, some
from mpsearch.records.formats import FORMATS, FP16, Mask
from mpsearch.records.measurement import NOTABLE_GAIN, Choice, Goals, Point, Scores
from mpsearch.records.names import as_globs
from mpsearch.records.reasons import OF_CHOICES, Cause, Reason
from mpsearch.records.study import Findings
from mpsearch.rewrite.lowering import Lowering
from mpsearch.search.localization.noise import NoiseModel
from mpsearch.search.problem import Problem
from mpsearch.search.setup import Setup
from mpsearch.search.tradeoff import cheapest, make_ladder
from mpsearch.similarity.metrics import AUTO, UNPADDED
from mpsearch.system.progress import Deadline, OutOfTimeError

_OF_SPEED = (Cause.CASTS_COST_MORE, Cause.NO_GAIN, Cause.NOT_CHOSEN)
_LARGE_GAIN = 0.05
"""A flag that changes the caller's types, or that weakens the promise, is suggested only for this much."""


def on_fp16_io(setup: Setup, choice: Choice, reasons: Mapping[int, Reason]) -> Iterator[str]:
    """Prices the chosen point with a state's inputs and outputs in FP16, or else with all that fit."""
    problem, model, reference = setup.problem, setup.problem.model, setup.reference
    chosen, case = choice.point.assignment.unquantized, reference.loudest() or reference.samples[0]
    peak = partial(setup.survey.subject.extrapolation.peak, reference)
    if model.fp16_io or problem.move.target is not FP16 or choice.target_status == "met" or not setup.screen:
        return
    limit, ends = FORMATS[FP16].largest / setup.inputs.options.headroom, fp32_ends(model)
    states = setup.inputs.options.feed_back or likely_states(case.sample, case.outputs)
    sides = [
        [name for name in side if name in ends and name in model.touching and 0 < peak(name) <= limit]
        for side in ((states.values(), states) if states else (case.sample, model.outputs))
    ]
    slow = _with_causes(setup, reasons, *_OF_SPEED)
    prices, names = setup.seconds, [name for side in sides for name in side]
    before, casts = prices.total(chosen), prices.cast[[prices.lowering.tensor_index[name] for name in names]].sum()
    if casts + (prices.nodes[0] - prices.nodes[1])[slow].clip(0).sum() < _LARGE_GAIN * before:
        return
    move = replace(problem.move, wide=chosen.wide)
    cost = replace(prices, lowering=Lowering(with_fp16_io(model, names))).of_move(move)
    gain = before / cost.total(cheapest(cost, problem.legal(chosen.where(FP16) | slow), problem.forced)) - 1
    if names and gain >= _LARGE_GAIN:
        flags = [f"--fp16-io {shlex.quote(text)}" for side in sides for text in as_globs(side, ends)]
        yield f"{first_flags(flags)} would save Casts, and could win {gain:.0%} more QPS (estimated)."


def on_padding(setup: Setup, choice: Choice, findings: Findings | None, deadline: Deadline) -> Iterator[str]:
    """Emulates the fastest assignment, with its mask in FP16 too, and scores it with and without padded positions."""
    problem, comparer, screen = setup.problem, setup.inputs.comparer, setup.screen
    padded = [name for name, kind in comparer.kinds.items() if kind.positions and comparer.metrics[name] == AUTO]
    if not (padded and screen and findings) or problem.move.quantizes or comparer.task or choice.target_status == "met":
        return
    problem = problem.widening(findings.fastest.wide)
    allowed = problem.legal(problem.move.moved(findings.in_range) | masked_nodes(problem.model, setup.reference))
    fastest = problem.move.apply(cheapest(problem.cost, allowed, problem.forced))
    if (gain := _gain(problem, *map(problem.prices.total, (choice.point.assignment, fastest)))) < _LARGE_GAIN:
        return
    with suppress(OutOfTimeError):
        deadline.check()
        scorers = screen.scorer, screen.scorer.with_comparer(comparer.unpadded())
        whole, used = (partial(scorer.on, fastest, setup.reference.cases) for scorer in scorers)
        if (load := problem.goals.load(whole())) > 1 and load > 2 * problem.goals.load(used()):
            before, after = (min(scores().lowest.values()) for scores in (whole, used))
            yield (
                f"The fastest assignment comes down to {before:.4g} (emulated), but only to {after:.4g} without the "
                f"padded positions of {some(padded)}. If you never read those, --metric {UNPADDED} could win up to "
                f"{_gain_in_words(problem, gain)}."
            )


def on_choices(setup: Setup, choice: Choice, reasons: Mapping[int, Reason]) -> Iterator[str]:
    """Prices the chosen point with the nodes in FP16 that are FP32 only for the sake of a choice."""
    problem, chosen = setup.problem, choice.point.assignment.unquantized
    held, slow = _with_causes(setup, reasons, *OF_CHOICES), _with_causes(setup, reasons, *_OF_SPEED)
    if held.any() and problem.move.target is FP16 and choice.target_status != "met":
        cost = problem.widening(chosen.wide).cost
        fastest = cheapest(cost, chosen.where(FP16) | held | slow, problem.forced)
        if (gain := _gain(problem, problem.prices.total(chosen), cost.total(fastest))) >= NOTABLE_GAIN:
            yield (
                f"{held.sum():,} layers are FP32 so that no input flips a choice. If rare inputs may, "
                f"--max-failure-rate could win up to {_gain_in_words(problem, gain)}."
            )


def _with_causes(setup: Setup, reasons: Mapping[int, Reason], *causes: Cause) -> Mask:
    return setup.problem.model.mask(position for position, reason in reasons.items() if reason.cause in causes)


def _gain(problem: Problem, before: float, after: float) -> float:
    """Takes two prices of the objective."""
    return before / after - 1 if problem.goals.objective == "qps" else before - after


def _gain_in_words(problem: Problem, gain: float) -> str:
    return f"{gain:.0%} " + ("more QPS (estimated)" if problem.goals.objective == "qps" else "of the work for FP16")


def on_floor(setup: Setup, problem: Problem, findings: Findings, deadline: Deadline) -> Iterator[str]:
    """For a winner with no 8-bit layer, emulates about half of what this move could gain, and all of it."""
    move, cost, name = problem.move, problem.cost, problem.move.target.name
    fastest, before = move.moved(findings.fastest), cost.total(problem.forced)
    if not problem.free.any():
        yield f"No layer can be {name}: that takes a convolution or a matrix product of 16 channels or more."
    elif before / cost.total(fastest) - 1 < NOTABLE_GAIN:
        yield f"By estimate, {name} saves hardly more than its Q/DQ pairs cost. It pays more at larger --shapes."
    elif setup.screen and findings.answer != findings.fastest:
        noise = replace(NoiseModel.prior(problem.model, move.target), site_noise=findings.site_noise)
        ladder = make_ladder(cost, noise, fastest, problem.forced, problem.groups, noise.predict(fastest))
        half = next(rung.moved for rung in ladder if 2 * rung.cost <= before + cost.total(fastest))
        with suppress(OutOfTimeError):
            for assignment in dict.fromkeys(map(move.apply, (half, fastest))):
                deadline.check()
                share = problem.work.shares(moved := move.moved(assignment)).multiply_adds
                yield (
                    f"{name} in {share:.0%} of the multiply-adds would win {before / cost.total(moved) - 1:.0%} more "
                    f"QPS (estimated), {_what_it_needs(setup.screen.full(assignment), problem.goals)} (emulated)."
                )


def _what_it_needs(scores: Scores, goals: Goals) -> str:
    if goals.misses_task(scores):
        return f"but the {goals.shortfalls(scores)[0]}"
    error = 1 - min((min(score.similarity_bound, score.lowest) for score in scores.outputs.values()), default=0)
    digits = 1 - math.floor(math.log10(max(error, 1e-9)))
    floor = 1 - math.ceil(error * 10**digits) / 10**digits
    return f"and passes with --min-similarity {floor:.{digits}f}" if floor > 0 else "but breaks the model"


def judgement_of_list(setup: Setup, choice: Choice, points: Sequence[Point]) -> Iterator[str]:
    """Says whether the assignment of `--layer-precisions` is right, and how the winner differs from it."""
    listed, model, goals = setup.survey.listed, setup.problem.model, setup.problem.goals
    if (point := next((point for point in points if point.assignment == listed), None)) is None:
        return
    objection, ours, theirs = point.objection(goals), choice.point.assignment.narrowed, point.assignment.narrowed
    words = {None: "is right", "broken": "is broken", "not safe": "is not safe"}.get(objection, objection)
    environment = setup.inputs.platform.environment
    text = (
        f"Your --layer-precisions list, as trial {point.trial}, {words}: {point.qps:,.1f} QPS "
        f"({environment.qps_source}) at similarity {point.similarity:.6g} ({environment.similarity_source})."
    )
    for nodes, what in ((theirs & ~ours, "also keeps in FP32"), (ours & ~theirs, "needs no FP32 in")):
        if nodes.any():
            text += f" The winner {what}: {some(model.nodes[position].name for position in np.flatnonzero(nodes))}."
    yield text
