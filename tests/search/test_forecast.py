"""The models that plan trials, each against made-up measurements whose truth is known."""

import math
from dataclasses import replace

import numpy as np
import pytest

from mpsearch.cost.prices import incidence
from mpsearch.records.assignment import Assignment
from mpsearch.records.formats import FP16
from mpsearch.records.measurement import Point, Scores, Timing
from mpsearch.records.options import Options
from mpsearch.search.forecast import Forecast, corrected_cost
from mpsearch.search.localization.noise import Attempt, NoiseModel, noise_budget
from tests.emulation import emulated_setup
from tests.graphs import normal, parse, save

CHAIN = """g (float[512,512] x) => (float[512,512] y) {
    a = MatMul(x, w) b = Tanh(a) c = MatMul(b, w) d = Tanh(c) e = MatMul(d, w) y = Tanh(e) }"""
MASKS = [
    np.array([bit == "1" for bit in bits]) for bits in ("000000", "111111", "110000", "101010", "010101", "001111")
]
UNSEEN = np.array([0, 0, 1, 1, 0, 0], bool)


@pytest.fixture
def setup():
    path = save(parse(CHAIN, w=normal(512, 512) / 23))
    return emulated_setup(path, Options(data=[{"x": normal(512, 512, seed=1)}], backend="emulate"))


def measured(setup, seconds, masks=MASKS, source="measured"):
    """Points with emulated scores, and the timings of a device that takes `seconds(mask)`."""
    points = []
    for number, mask in enumerate(masks):
        assignment, timing = Assignment.of(mask), Timing(qps=1 / seconds(mask), source=source)
        measurement = setup.measurement(assignment, setup.screen.full(assignment), timing)
        points.append(Point(number, "planned" if mask.any() else "fp32", assignment, measurement, True))
    return points


def forecast_of(setup, points, rejected=(), running=()):
    prior = NoiseModel.prior(setup.problem.model, FP16)
    return Forecast(setup.problem, prior, setup.problem.model.flexible, points, rejected, 5e-5, running)


def test_a_slower_device_only_scales_the_cost(setup):
    cost = setup.problem.cost
    corrected = corrected_cost(setup.problem, measured(setup, lambda mask: 3 * cost.total(mask)))
    assert corrected.total(UNSEEN) == pytest.approx(3 * cost.total(UNSEEN))


@pytest.mark.parametrize(("gain", "cast"), [(0.3, 1), (1, 6), (0, 1)])
def test_the_cost_learns_what_gains_and_casts_are_worth_on_the_device(setup, gain, cast):
    cost = setup.problem.cost
    truth = replace(cost, after=cost.before - gain * cost.gain, cast=cast * cost.cast)
    corrected = corrected_cost(setup.problem, measured(setup, truth.total))
    assert cost.total(UNSEEN) != pytest.approx(truth.total(UNSEEN), rel=0.05)
    assert corrected.total(UNSEEN) == pytest.approx(truth.total(UNSEEN), rel=0.02)


def test_estimates_correct_nothing(setup):
    assert corrected_cost(setup.problem, measured(setup, lambda mask: 1.0, source="estimated")) is setup.problem.cost


def test_the_forecast_meets_an_assignment_that_it_has_not_seen(setup):
    forecast = forecast_of(setup, measured(setup, setup.problem.cost.total))
    (truth,) = measured(setup, setup.problem.cost.total, [UNSEEN])
    assert forecast.speed(UNSEEN) == pytest.approx(truth.qps)
    assert 1 - forecast.similarity(UNSEEN) == pytest.approx(1 - truth.similarity, rel=0.25)


def test_a_candidate_promises_nothing_if_it_is_running_or_one_like_it_failed(setup):
    points, everything = measured(setup, setup.problem.cost.total, [MASKS[0], MASKS[2]]), MASKS[1]
    assert forecast_of(setup, points).promise(everything) > 0.5
    assert forecast_of(setup, points, running=[everything]).promise(everything) == 0
    assert forecast_of(setup, points, rejected=[(Attempt(MASKS[5], 3.0), 4.5e-4)]).promise(everything) == 0


def test_a_failure_far_beyond_rounding_is_gross(setup):
    points = measured(setup, setup.problem.cost.total)
    broken = setup.measurement(points[2].assignment, Scores.of_failure("crash"), None)
    forecast = forecast_of(setup, points)
    assert forecast.is_gross(replace(points[2], measurement=broken)) and not any(map(forecast.is_gross, points))


@pytest.mark.parametrize(
    ("loads", "budget"),
    [
        ({}, 7),  # the first guess
        ({1: 0.5}, 0.9 * 4),  # noise goes with the square of the load
        ({1: 0.5, 16: 1.25}, 0.9 * 16 / 1.25**2),  # from the attempt nearest the edge
        ({4: 0.99}, 8),  # doubles while nothing has failed
        ({4: 0.99, 16: 30}, 8),  # halves the bracket on a log scale
        ({4: math.inf}, 1),
    ],
)
def test_the_noise_budget(loads, budget):
    amounts = np.array([1.0, 4, 16])
    noise = NoiseModel(incidence([[0], [1], [2]], 3), amounts)
    attempts = [Attempt(amounts == amount, load) for amount, load in loads.items()]
    assert noise_budget(attempts, noise, first_guess=7) == pytest.approx(budget)
