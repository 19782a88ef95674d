import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from mpsearch.analysis.calibration.methods import METHODS, choose_range
from mpsearch.analysis.calibration.statistics import Statistics
from mpsearch.analysis.calibration.weights import fitted_scales
from mpsearch.data.calibration_cache import read_cache
from mpsearch.data.holdout import hold_out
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
    fitted, plain = fitted_scales(weight, directions), np.abs(weight).max(axis=0) / form.largest
    rows = normal(100, 3, seed=2) @ directions
    ours, theirs = (np.linalg.norm(rows @ (form.dequantized(weight, scale) - weight)) for scale in (fitted, plain))
    assert (fitted >= plain).all() and ours < 0.6 * theirs


def stream_of(seeds, size=8):
    return lambda: ((str(seed), {"x": normal(size, size, seed=seed)}) for seed in seeds)


@pytest.mark.parametrize(("count", "scoring"), [(16, 8), (64, 16), (500, 32)])
def test_no_sample_both_calibrates_and_scores(count, scoring):
    holdout = hold_out(stream_of([*range(count)] * 2), for_task=False)
    scored, calibrated = (
        {x["x"].tobytes() for x in part} for part in (holdout.scoring, dict(holdout.calibration()).values())
    )
    assert (len(scored), len(calibrated), scored & calibrated) == (scoring, count - scoring, set())
    assert set(hold_out(stream_of(range(count)[::-1]), for_task=False).names) == set(holdout.names)


def test_memory_does_not_grow_with_the_samples():
    def most_bytes(count):
        tracemalloc.start()
        holdout, seen = hold_out(stream_of(range(count), 256), for_task=False), Statistics(-1, sketches=True)
        for _, sample in holdout.calibration():
            seen.add(sample["x"])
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
