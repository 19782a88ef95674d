import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from mpsearch.data.calibration_cache import read_cache
from mpsearch.data.pool import Pool
from mpsearch.data.samples import split
from mpsearch.mend.calibration.methods import METHODS, choose_range
from mpsearch.mend.calibration.statistics import Statistics
from mpsearch.mend.calibration.weights import fitted_filter_scales, fitted_matrix_scales
from mpsearch.records.errors import InputError
from mpsearch.records.formats import FORMATS, FP8, INT8
from tests.graphs import normal


def seen_on(*arrays):
    seen = Statistics(None)
    for array in arrays:
        seen.add(array)
    return seen


def test_each_method_finds_its_range():
    arrays = [normal(50_000, seed=seed) for seed in range(8)]
    arrays[5][0] = 100
    found = {name: find(seen_on(*arrays)) for name, find in METHODS.items()}
    assert found["max"] == 100
    assert found["percentile"] == pytest.approx(np.quantile(np.abs(arrays), 0.9999), rel=0.05)
    assert 3 < found["entropy"] < 15


def test_the_default_is_the_method_with_the_least_error():
    even = np.linspace(-1, 1, 100_000, dtype=np.float32)
    assert choose_range(seen_on(even), INT8, "auto", 2)[1] == pytest.approx(1, rel=0.02)
    values = normal(2_000_000)
    values[0] = 100
    method, limit = choose_range(seen_on(values), INT8, "auto", 2)
    errors = [np.linalg.norm(FORMATS[INT8].dequantized(values, top / 127) - values) for top in (limit, 100)]
    assert method != "max" and errors[0] < 0.5 * errors[1]
    assert choose_range(seen_on(values), FP8, "auto", 2) == ("max", 200)


def test_fitted_fp8_scales_clip_nothing_and_lower_the_error_of_the_product():
    weight, directions, form = normal(128, 64), normal(3, 128, seed=1), FORMATS[FP8]
    fitted, plain = fitted_matrix_scales(weight, directions), np.abs(weight).max(axis=0) / form.largest
    rows = normal(100, 3, seed=2) @ directions
    ours, theirs = (np.linalg.norm(rows @ (form.dequantized(weight, scale) - weight)) for scale in (fitted, plain))
    assert (fitted >= plain).all() and ours < 0.6 * theirs


@pytest.mark.parametrize("precision", [INT8, FP8])
@pytest.mark.parametrize("groups", [1, 4, 32])
def test_fitted_filters_clip_nothing_and_shift_their_channels_less(groups, precision):
    weight, means, form = normal(64, 32 // groups, 3, 3), 1 + np.abs(normal(32, seed=1)), FORMATS[precision]
    fitted, plain = fitted_filter_scales(weight, means, precision), np.abs(weight).max(axis=(1, 2, 3)) / form.largest
    seen = np.repeat(means.reshape(groups, -1), 64 // groups, axis=0)
    ours, theirs = (
        np.linalg.norm(np.einsum("oihw,oi->o", form.dequantized(weight, scale.reshape(-1, 1, 1, 1)) - weight, seen))
        for scale in (fitted, plain)
    )
    assert (plain <= fitted).all() and (fitted < 1.06 * plain).all() and ours < 0.4 * theirs


def test_the_spread_is_that_between_a_loud_sample_and_a_usual_one():
    peaks = np.exp(0.2 * normal(2000, 1))
    assert seen_on(*peaks).spread() == pytest.approx(np.exp(0.4), rel=0.02)
    of_few = [seen_on(*few).spread() for few in np.split(peaks, 250)]
    assert np.mean(of_few) == pytest.approx(np.exp(0.4), rel=0.06)


def test_quiet_and_derived_samples_do_not_pass_for_a_spread_of_loud_ones():
    seen = seen_on(*np.ones((47, 1), "f"), np.full(1, 1e-3, "f"))
    assert seen.spread() == pytest.approx(1000 ** (1 / 48))
    seen = seen_on(*np.ones((8, 1), "f"))
    seen.add(np.full(1, 1e-3, "f"), derived=True)
    assert seen.spread() == 1


def test_the_spread_of_a_smoothed_tensor_is_that_of_the_channels_that_then_set_its_range():
    seen = Statistics(-1)
    for loud in (10, 20, 40, 80):
        seen.add(np.array([[loud, 1]], "f"))
    assert seen.spread() == pytest.approx(2 ** (2 * np.std(range(4)))) and seen.spread(np.array([0.01, 1])) == 1


def pool_of(seeds, size=8):
    return Pool((str(seed), {"x": normal(size, size, seed=seed)}) for seed in seeds)


@pytest.mark.parametrize(
    ("count", "pooled", "calibrates", "sizes"),
    [
        (3, False, False, (3, 0)),
        (500, False, False, (8, 0)),
        (12, True, False, (8, 0)),
        (500, True, False, (250, 0)),
        (16, False, True, (8, 8)),
        (64, False, True, (16, 16)),
        (500, False, True, (32, 218)),
        (500, True, True, (125, 125)),
    ],
)
def test_no_sample_both_calibrates_and_scores_and_half_stay_unseen(count, pooled, calibrates, sizes):
    seen, calibrating = split(pool_of([*range(count)] * 2), pooled, calibrates)
    scored = {item.id for item in seen}
    assert (len(scored), len(calibrating)) == sizes and scored.isdisjoint(calibrating)
    assert {item.id for item in split(pool_of(range(count)[::-1]), pooled, calibrates)[0]} == scored


def test_memory_does_not_grow_with_the_samples():
    def most_bytes(count):
        tracemalloc.start()
        pool, seen = pool_of(range(count), 256), Statistics(-1, sketches=True)
        scoring, calibrating = split(pool, False, True)
        for given in (*scoring, *calibrating):
            seen.add((pool[given] if isinstance(given, str) else given).sample["x"])
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert most_bytes(600) < 1.1 * most_bytes(128)


CACHE = "TRT-8601-EntropyCalibration2\ninput: 3c010204\n(Unnamed Layer* 3) [Shuffle]:0: 3f800000\nmask: 7f800000\n"


@pytest.mark.parametrize(
    "text", [*(CACHE.replace("\n", end) for end in ("\n", " \r\n", "\r")), f"\ufeff{CACHE}\n\n", CACHE.rstrip()]
)
def test_a_cache_reads_the_same_however_it_was_saved(text):
    Path("a.cache").write_bytes(text.encode())
    assert read_cache(Path("a.cache")) == {"input": pytest.approx(1 / 127), "(Unnamed Layer* 3) [Shuffle]:0": 1.0}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a TensorRT calibration cache"),
        (f"{CACHE}x: 0.5", "line 5: cannot read"),
        (f"{CACHE}x: bf800000", "negative"),
        (f"{CACHE}input: 3f800000", "two different scales"),
    ],
)
def test_a_bad_cache_is_refused(text, message):
    Path("a.cache").write_text(text)
    with pytest.raises(InputError, match=message):
        read_cache(Path("a.cache"))
