"""The bounds, by their known values and by simulation."""

from types import SimpleNamespace

import numpy as np
import pytest

from mpsearch.evidence.bounds import drop_bound, inputs_needed, rate_bound, risk_of
from mpsearch.evidence.check import Claim, check
from mpsearch.evidence.readings import keys_among
from mpsearch.evidence.setup import load_inputs, observe_recorded
from mpsearch.records.options import Options
from mpsearch.system.progress import Deadline, Progress
from tests.graphs import load, parse


def test_the_known_figures():
    assert [round(rate_bound(0, count, risk_of(0)), 2) for count in (8, 32, 63, 321)] == [0.33, 0.1, 0.05, 0.01]
    assert [inputs_needed(0.05, risk_of(look)) for look in range(3)] == [63, 104, 117]
    assert sum(map(risk_of, range(60))) == pytest.approx(0.05)
    assert rate_bound(5, 100, 0.05) == pytest.approx(0.10225, abs=1e-5) and rate_bound(3, 3, 0.04) == 1


@pytest.mark.parametrize("rate", [0.001, 0.005, 0.02, 0.2])
def test_the_bound_on_a_drop_holds_where_few_answers_change(rate):
    changed = np.random.default_rng(0).random((2000, 300)) < rate
    bounds = [drop_bound(row.mean(), row.std(ddof=1) / 300**0.5, 300, 300, 0.04) for row in changed]
    assert np.mean(np.array(bounds) < rate) <= 0.04


def subject_of(seed, goal):
    """The first value of each input says for which candidates it is too hard."""
    model = load(parse("g (float[n, 2] x) => (float[n, 2] y) { y = Add(x, x) }"))
    data = [{"x": rows} for rows in np.random.default_rng(seed).random((48, 8, 2), np.float32) + 1]
    return observe_recorded(load_inputs(model, Options(data=data, max_failure_rate=goal)), {}, Progress())


def last_look(subject, rates):
    """Takes the product's own looks at ever better candidates, each of which fails on that share of all inputs."""
    steered, spent = keys_among(subject.inputs.samples.seen, subject.reference.batch), 0
    for rate in rates:

        def run(sample, rate=rate):
            return {"y": sample["x"] * np.where((sample["x"][:, :1] > 2 - rate), 3, 2).astype("f")}

        look = check(subject, run, Claim(steered, look=spent), Deadline(), Progress())
        if not look.refutations:
            return SimpleNamespace(rate=rate, spent=spent, bound=look.evidence.failure_rate or 1)
        steered, spent = steered | look.read, spent + bool(look.read)
    raise AssertionError("the last candidate is right")


@pytest.mark.parametrize(
    ("goal", "rates"), [(None, [0.03 * 0.75**n for n in range(12)]), (0.08, [0.14 - 0.01 * n for n in range(12)])]
)
def test_the_bounds_hold_through_several_looks(goal, rates):
    found = [last_look(subject_of(seed, goal), [*rates, 0]) for seed in range(100)]
    assert np.mean([item.spent for item in found]) > 1 and np.mean([item.bound < 0.15 for item in found]) > 0.2
    assert np.mean([item.bound < item.rate for item in found]) <= 0.05


@pytest.mark.parametrize("reuses", [False, True])
def test_the_confidence_holds_only_if_each_look_has_new_inputs(reuses):
    """Each mend cures the counterexample alone, so the true rate stays just above what is claimed."""
    rng, rate, false = np.random.default_rng(0), 0.052, 0
    for _ in range(4000):
        failing, start = np.flatnonzero(rng.random(100) < rate).tolist(), 0
        for look in range(4):
            if not failing:
                false += rate_bound(0, 100 - start, risk_of(0 if reuses else look)) < rate
                break
            start = (failing.pop(0) + 1) * (not reuses)
    assert false / 4000 > 0.2 if reuses else false / 4000 <= 0.05
