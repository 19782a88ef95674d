"""The default metric beside a common offset, on channels that are small by chance, and at near ties."""

import re

import numpy as np
import pytest

from tests.graphs import normal, parse
from tests.observe.test_outputs import Judge, passing_through, put, scale

WEIGHTS = {
    "w": normal(64, 64, seed=1) / 8,
    "k": normal(4, 64, 1, seed=2) / 8,
    "single": normal(64, 1, seed=3) / 8,
    "far": np.float32(-100),
    "levels": np.float32([1000, 900, 800, 700]),
    "zero": np.array([0]),
    "one": np.array([1]),
    "two": np.array([2]),
    "last": np.array([-1]),
    "end": np.array([64]),
    "times": np.array([1, 1, 64]),
    "half": np.float32(0.5),
    "table": normal(64, 8, seed=4),
}


def judge_of(body, samples, result="float[a,b,c]", **options):
    weights = {name: value for name, value in WEIGHTS.items() if re.search(rf"\b{name}\b", body)}
    text = f"g (float[n,t,64] x) => ({result} y) {{ {body} }}"
    return Judge(parse(text, **weights), [{"x": x} for x in samples], **options)


def plus(noise):
    return lambda values: np.add(values, noise, out=values)


SERIES = [normal(1, 64, 64, seed=seed) + 1000 + 200 * normal(1, 64, 1, seed=9 + seed) for seed in range(4)]
PLAIN = [normal(1, 64, 64, seed=seed) for seed in range(4)]
CENTRED = "m = ReduceMean(x, two) c = Sub(x, m) p = MatMul(c, w)"


@pytest.mark.parametrize(
    ("body", "samples", "signal"),
    [
        ("p = MatMul(x, w) y = Add(p, far)", PLAIN, lambda y, x: y + 100),
        ("p = MatMul(x, single) y = Sub(far, p)", PLAIN, lambda y, x: y + 100),
        ("y = Conv(x, k, levels)", PLAIN, lambda y, x: y - WEIGHTS["levels"][:, None]),
        (f"{CENTRED} y = Add(p, m)", SERIES, lambda y, x: y - x.mean(2, keepdims=True)),
        (
            f"{CENTRED} r = Tile(m, times) s = Add(r, p) u = Relu(s) y = Transpose<perm = [0, 2, 1]>(u)",
            SERIES,
            lambda y, x: y - x.mean(2)[:, None],
        ),
        (
            "l = Slice(x, last, end, two) c = Sub(x, l) p = MatMul(c, single) y = Add(p, l)",
            SERIES,
            lambda y, x: y - x[..., -1:],
        ),
    ],
    ids=["bias", "one column", "convolution", "mean", "tiled and turned", "last value"],
)
def test_an_error_counts_against_what_lies_above_the_level_that_the_graph_adds(body, samples, signal):
    judge = judge_of(body, samples)
    noise = signal(judge.reference.samples[0].outputs["y"], samples[0]) / 4
    assert "above the level" in judge.words and judge(plus(noise)) == pytest.approx(0.75, abs=1e-3)
    assert judge_of(body, samples, metric="l2")(plus(noise)) > 0.997


@pytest.mark.parametrize(("ending", "axis"), [("Identity(p)", 2), ("Transpose<perm = [0, 2, 1]>(p)", 1)])
def test_logits_lose_the_offset_that_their_product_gives_them(ending, axis):
    text = f"g (float[n,t,64] x) => (float[a,b,c] y) {{ p = MatMul(x, w) y = {ending} }}"
    judge = Judge(parse(text, w=WEIGHTS["w"] + 2), [{"x": x} for x in PLAIN])
    logits = judge.reference.samples[0].outputs["y"]
    assert f"without the common offset along axis {axis}" in judge.words
    assert judge(plus((logits - logits.mean(axis, keepdims=True)) / 4)) == pytest.approx(0.75, abs=1e-3)


def test_a_common_shift_is_an_error_in_a_forecast_and_none_in_the_scores_of_many_classes():
    text = "g (float[n,t,64] x) => (float[a,b,c] y) { y = MatMul(x, w) }"
    samples = [{"x": x + 1} for x in PLAIN]
    forecast, scores = (Judge(parse(text, w=normal(64, size) / 8 - 1), samples) for size in (96, 1000))
    logits = scores.reference.samples[0].outputs["y"]
    assert forecast(plus(0.2)) < 0.9 and scores(plus(0.2)) == pytest.approx(1 - 0.2 / 64, abs=2e-4)
    assert scores(plus((logits - logits.mean(2, keepdims=True)) / 4)) == pytest.approx(1 - 1 / 8, abs=1e-3)


def test_masked_logits_are_no_part_of_the_offset():
    logits = [np.where(np.arange(50) % 5 == 0, -1e9, normal(20, 50, seed=seed) - 100) for seed in range(4)]
    kept = logits[0] > -1e3
    centred = np.where(kept, logits[0] - logits[0].mean(1, where=kept, keepdims=True), 0)
    assert passing_through(logits)(plus(np.float32(centred / 4))) == pytest.approx(0.75, abs=0.01)


@pytest.mark.parametrize(
    "body",
    [
        "y = MatMul(x, w)",
        "p = MatMul(x, w) y = Add(p, half)",
        "p = MatMul(x, w) q = Mul(p, half) y = Add(x, q)",
        "p = MatMul(x, w) y = Softmax(p)",
        "p = MatMul(x, w) m = ReduceMax(p, two) y = Transpose<perm = [0, 2, 1]>(m)",
        "t = Transpose<perm = [0, 2, 1]>(x) y = Conv(t, k)",
    ],
)
@pytest.mark.parametrize("seed", range(5))
def test_inputs_that_are_much_alike_make_no_parts_and_no_offset(body, seed):
    usual = normal(64, seed=20 + seed)
    judge = judge_of(body, [usual + normal(1, 31, 64, seed=number) / 100 for number in range(8)])
    assert judge.words == "numbers" and judge(scale(np.s_[:], 1.02)) == pytest.approx(0.98)


@pytest.mark.parametrize(
    "column", [lambda noise: 0.01 * (1 + noise / 100), lambda noise: 1e-4 * (3 + noise)], ids=["spread", "gap"]
)
def test_a_small_column_of_alike_rows_is_a_part_on_clear_evidence(column):
    arrays = [normal(8, seed=9) + 3 + normal(31, 8, seed=seed) / 100 for seed in range(8)]
    for seed, array in enumerate(arrays):
        array[:, 7] = column(normal(31, seed=50 + seed))
    assert passing_through(arrays)(scale(np.s_[:, 7], 1.25)) == pytest.approx(0.75)


def peaks(*heights):
    """One row for each list of scores, which starts at position 10."""
    scores = np.zeros((1, len(heights), 64), "f")
    for row, given in zip(scores[0], heights, strict=True):
        row[10 : 10 + len(given)] = given
    return scores


TIES = peaks([5, 4.999, 4.998, 4], [5, 4.9])
BEST = "i = ArgMax<axis = 2>(x)"


@pytest.mark.parametrize("offset", [0, -100])
def test_a_position_may_move_at_a_near_tie_and_nowhere_else(offset):
    judge = judge_of(f"{BEST} f = Cast<to = 1>(i) y = Mul(f, half)", [TIES + np.float32(offset)])
    assert judge(put((0, 0), 5.5)) == judge(put((0, 0), 6)) == 1
    assert judge(put((0, 1), 5.5)) == pytest.approx(1 - 0.5 / 50**0.5)
    assert judge(put((0, 0), 6.5)) == pytest.approx(1 - 0.5 / 61**0.5) and judge(put((0, 0), 0)) < 0.3


def test_a_label_may_change_at_a_near_tie_unless_the_floor_is_stricter():
    masked = np.where(np.arange(64) > 20, np.float32(-1e9), TIES)
    judge, strict = (judge_of(f"{BEST} y = Identity(i)", [masked], "int64[a,b,c]", min_similarity=x) for x in (0.99, 1))
    assert judge(put((0, 0), 11)) == 1 and judge(put((0, 1), 11)) == judge(put((0, 0), 13)) == 0.5
    assert strict(put((0, 0), 11)) == 0.5


def test_a_choice_that_picks_a_vector_is_not_excused():
    judge = judge_of("i = ArgMax<axis = 2, keepdims = 0>(x) y = Gather(table, i)", [TIES])
    assert judge(put((0, 0), WEIGHTS["table"][11])) < 0.5
