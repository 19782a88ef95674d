import numpy as np
import pytest

from mpsearch.records.assignment import Assignment
from mpsearch.records.measurement import Goals, Measurement, OutputScore, Point, Scores, Shares, Timing
from mpsearch.search.choice import choose, hypervolume


def pick(rows, target=None, measured=False, confirmed=True):
    """Rows are (QPS, similarity) or (QPS, similarity, similarity_bound); the first is FP32."""
    points = []
    for trial, (qps, *scores) in enumerate(rows):
        interval = (qps - 10, qps + 10) if measured else None
        measurement = Measurement(
            scores=Scores(outputs={"y": OutputScore(similarity=scores[0], similarity_bound=scores[-1])}, noise=0),
            similarity_source="emulated",
            timing=Timing(qps=qps, source="measured" if measured else "estimated", interval=interval),
            shares=Shares(multiply_adds=0, activations=0),
            fp32_layers=0,
        )
        points.append(Point(trial, "planned", Assignment.of(np.zeros(1, bool)), measurement, True, confirmed))
    goals = Goals(objective="qps", target_qps=target, min_similarity=0.99, floors={"y": 0.99})
    return choose(points, points[0], goals)


ROWS = [(500, 1), (1000, 0.5), (990, 0.995, 0.98), (900, 0.992), (897, 0.993), (800, 0.999), (700, 0.998)]


@pytest.mark.parametrize(
    ("arguments", "trial", "status", "missed"),
    [
        ({}, 4, None, False),
        ({"target": 600}, 4, "unverified", False),
        ({"target": 899}, 3, "unverified", False),
        ({"target": 950}, 3, "unverified", True),
        ({"target": 790, "measured": True}, 5, "met", False),
        ({"target": 795, "measured": True}, 4, "met", False),
        ({"target": 400, "measured": True}, 0, "met", False),
        ({"target": 895, "measured": True}, 4, "missed", True),
        ({"target": 790, "measured": True, "confirmed": False}, 4, "unverified", False),
    ],
)
def test_the_choice(arguments, trial, status, missed):
    choice = pick(ROWS, **arguments)
    assert (choice.point.trial, choice.target_status, bool(choice.missed)) == (trial, status, missed)
    assert [point.trial for point in choice.front] == [3, 4, 5, 0]


def test_fp32_wins_if_buys_nothing():
    choice = pick([(500, 0.9998), (505, 0.9999)], measured=True)
    assert (choice.point.trial, choice.buys_nothing, choice.missed) == (0, True, ())


def test_fp32_is_exported_if_nothing_qualifies():
    choice = pick([(500, 0.9), (900, 0.8)])
    assert choice.point.trial == 0 and "0.09 short of 0.99" in choice.missed[0]


def test_hypervolume():
    assert hypervolume([(3, 1), (2, 2), (1, 1), (-1, 9)], (0, 0)) == 5
