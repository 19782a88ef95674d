from pathlib import Path

import numpy as np
import pytest

from mpsearch.records.errors import InputError
from mpsearch.records.options import make_options
from mpsearch.similarity import DEFAULT_FLOORS, Comparer
from mpsearch.similarity.comparer import summarize
from mpsearch.similarity.metrics import Comparison


def score(pairs, **options):
    comparer = Comparer(["y"], make_options(options))
    rows = [comparer.row({"n": np.array(1)}, {"y": np.array(want)}, {"y": np.array(got)}) for want, got in pairs]
    return comparer.scores(dict(enumerate(rows))).outputs["y"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 0.8),
        ({"metric": "cosine"}, 0.5 + 0.5 * 21 / (5 * 18**0.5)),
        ({"metric": "euclidean"}, 0.5),
        ({"metric": "relative"}, 0.5),
        ({"metric": "relative", "threshold": 0.3}, 1),
        ({"metric": "allclose"}, 0.5),
        ({"metric": "allclose", "atol": 1}, 1),
        ({"metric": "top1"}, 0),
    ],
)
def test_metrics(options, expected):
    assert score([([3.0, 4.0], [3.0, 3.0])], **options).similarity == pytest.approx(expected)


@pytest.mark.parametrize("metric", DEFAULT_FLOORS)
def test_broken_outputs_score_zero_and_equal_ones_one(metric):
    good = ([1.0, 2.0], [1.0, 2.0])
    for got in ([1.0, np.inf], [np.nan, 2.0], [[1.0, 2.0]]):
        assert score([good, ([1.0, 2.0], got)], metric=metric).similarity == 0
    assert (
        score([good, ([0.0], [0.0]), ([-np.inf, 1.0], [-np.inf, 1.0]), ([], [])], metric=metric).similarity_bound == 1
    )


def test_floats_take_the_worst_sample_and_integers_are_pooled():
    assert score([([1.0], [1.0]), ([1.0], [0.9])]).similarity == pytest.approx(0.9)
    assert score([([1, 2, 3], [1, 2, 3]), ([1], [0])]).similarity == 0.75
    assert score([([0.0], [0.25])]).similarity == 0.75
    assert score([([1.0], [9.0])]).similarity == 0


def test_the_margin_grows_with_the_spread_between_samples():
    even, uneven = (score([([1.0], [1 - error]) for error in errors]) for errors in ([0.004] * 2, [0.0, 0.004]))
    assert (even.similarity_bound, uneven.similarity_bound) == pytest.approx((0.995, 0.99))


@pytest.mark.parametrize(
    ("want", "got", "expected"),
    [
        ([[0.9], [0.2], [0.6], [0.1]], [[0.8], [0.3], [0.4], [0.1]], 0.75),
        ([[3.0], [-2.0]], [[-3.0], [-1.0]], 0.5),
        ([[30.0], [40.0]], [[15.0], [20.0]], 0.5),
        ([[[[1.0]], [[2.0]]]], [[[[2.0]], [[1.0]]]], 0),
    ],
)
def test_top1_on_a_single_column(want, got, expected):
    assert score([(want, got)], metric="top1").similarity == expected


def test_floors_per_output():
    options = {"min_similarity": 0.9, "output_metric": "b=cosine", "output_floor": ["c=0.5"], "ignore_output": "d"}
    assert Comparer(list("abcd"), make_options(options)).goals.floors == {"a": 0.9, "b": 0.999975, "c": 0.5}
    with pytest.raises(InputError, match="no output 'd'"):
        Comparer(list("abc"), make_options(options))


def test_a_users_metric():
    Path("m.py").write_text(
        "def head(reference, candidate, inputs): return float((reference == candidate)[: inputs['n']].all())\n"
        "def percent(reference, candidate): return 100"
    )
    assert score([([1.0, 2.0], [1.0, 5.0])], metric="m.py:head").similarity == 1
    with pytest.raises(InputError, match="at most 1"):
        score([([1.0], [1.0])], metric="m.py:percent")


def test_errors_with_a_long_tail_get_a_wider_margin():
    def margin(*errors):
        score = summarize({index: Comparison(1 - error, error**2) for index, error in enumerate(errors)})
        return (1 - score.similarity_bound) / max(errors)

    assert margin(0.002, 0.002, 0.002, 0.002) == pytest.approx(1.25)
    assert margin(0.0023, 0.0037, 0.0023, 0.0017, 0.0033, 0.0015, 0.0021, 0.0039) == pytest.approx(2.84, abs=0.01)
    assert margin(0.0001, 0.002, 0.0) == pytest.approx(3)


def test_the_worse_of_two_stress_cases_with_one_label_counts():
    comparer = Comparer(["y"], make_options({}))
    rows = {index: {"y": Comparison(similarity, 0)} for index, similarity in enumerate([1, 0.6, 0.9])}
    score = comparer.scores(rows, stress={1: "shifted", 2: "shifted"}).outputs["y"]
    assert score.worst_stress == ("shifted", 0.6) and score.similarity_bound == pytest.approx(0.5)
