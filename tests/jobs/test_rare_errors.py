import re
from types import SimpleNamespace

import numpy as np
import pytest
from mpsearch.search.rare_errors import RareErrorCheck

import mpsearch
from mpsearch.data.padding import Padding
from mpsearch.evidence.copies import copies_to_try, shifted_copies
from mpsearch.model.load import load_model
from mpsearch.observe.reference import make_reference, open_cpu
from mpsearch.records.measurement import Goals
from mpsearch.records.signature import InputSpec
from mpsearch.records.study import RareErrors
from mpsearch.report.verdict import rare_error_warnings
from mpsearch.system.progress import Deadline, Progress
from tests.graphs import normal, parse, save


def pooled_audio(sharpness):
    """Pools 64 frames by attention. With sharp scores, rounding decides between two frames that almost tie."""
    text = """g (float[1, 4096] x) => (float[1, 64] y) {
        frames = Reshape(x, shape)
        columns = Transpose(frames)
        scores = MatMul(query, columns)
        weights = Softmax(scores)
        y = MatMul(weights, frames)
    }"""
    query = (sharpness / 8 * normal(1, 64, seed=99)).astype(np.float32)
    return save(parse(text, shape=np.array([64, 64]), query=query))


def clips(seeds):
    return [{"x": normal(1, 4096, seed=seed)} for seed in seeds]


def search(sharpness, samples=4, **options):
    data = clips(range(samples))
    return mpsearch.optimize(
        pooled_audio(sharpness), data=data, backend="emulate", objective="fp16-share", out="out", **options
    )


def rare(result):
    return [text for text in result.manifest.result.warnings if "shifted copies" in text]


def rejected_trial(result):
    return int(re.search(r"Trial (\d+) is left off the front: it is below the floor", result.verdict)[1])


def test_a_smooth_model_gets_no_hard_copies_and_no_warning():
    result = search(sharpness=1)
    assert result.manifest.result.fp16_share == 1
    assert not rare(result) and "shifted" not in result.verdict


@pytest.fixture(params=["quick", "slow"])
def any_speed(request, monkeypatch):
    """A slow model takes as long for a sample as a text encoder of 12 layers does."""
    if request.param == "slow":
        monkeypatch.setattr("mpsearch.search.setup._run_seconds", lambda *_: 0.08)


def test_hard_copies_lead_the_search_to_a_fault_that_the_samples_miss(any_speed):
    result = search(sharpness=20)
    outcome = result.manifest.result
    assert outcome.all_fp16.similarity > 0.99 and outcome.fp16_share < 1 and outcome.tf32
    assert re.search(r"all-FP16 is broken with the values of sample \d shifted by \d+", result.verdict)
    assert result.verdict.count("with the values of a sample shifted") == 1
    assert not result.missed and not rare(result)


def test_the_winner_of_a_slow_and_smooth_model_is_run_on_a_few_copies(monkeypatch):
    monkeypatch.setattr("mpsearch.search.setup._run_seconds", lambda *_: 1.0)
    found, run = [], RareErrorCheck.run
    monkeypatch.setattr(RareErrorCheck, "run", lambda *arguments: found.append(run(*arguments)) or found[-1])
    assert search(sharpness=1, samples=16).manifest.result.fp16_share == 1
    assert [(item.copies, item.failed) for item in found if item] == [(16, 0)]


@pytest.mark.parametrize(
    ("body", "scale", "count"),
    [
        ("p = Softmax(x)  y = MatMul(p, x)", 10, 30),
        ("p = Softmax(x)  y = MatMul(p, x)", 1, 0),
        ("p = MatMul(x, x)  y = Softmax(p)", 10, 0),
    ],
    ids=["sharp attention", "smooth attention", "classifier"],
)
def test_only_sharp_attention_is_worth_the_time_of_many_slow_copies(body, scale, count):
    model = load_model(save(parse(f"g (float[8, 8] x) => (float[8, 8] y) {{ {body} }}")))
    reference = make_reference(model, open_cpu(model, ()), [{"x": scale * normal(8, 8)}], Progress())
    assert copies_to_try(model, reference, run_seconds=0.25, in_doubt=False) == count
    assert copies_to_try(model, reference, run_seconds=0.25, in_doubt=True) == 128


def test_hard_copies_turn_tf32_off():
    result = search(sharpness=50)
    assert not result.manifest.build.tf32 and not result.missed
    assert (
        float(re.search(r"even FP32 misses the floor or its margins \(similarity ([\d.]+)", result.verdict)[1]) < 0.993
    )


def test_a_winner_that_fails_on_a_copy_gives_way():
    result = search(sharpness=100)
    rejected = rejected_trial(result)
    assert "of 128 shifted copies" in result.verdict
    assert not result.missed and rejected not in [result.manifest.result.trial, *result.front.trial]
    (warning,) = rare(result)
    assert warning.startswith("Other trials fail on rare inputs. This trial passes 128 shifted copies")

    again = mpsearch.select("out")
    assert again.manifest.result.trial == result.manifest.result.trial and rare(again) == [warning]
    assert not rare(mpsearch.select("out", trial=0))

    asked = mpsearch.select("out", trial=rejected)
    assert asked.manifest.result.similarity > 0.998
    assert asked.missed and rare(asked)[0].startswith("It is below the floor on")
    assert not mpsearch.select("out", trial=rejected, min_similarity=0.9).missed


def test_the_winner_holds_on_unseen_clips_that_the_rejected_one_fails():
    unseen = clips(range(100, 400))
    result = search(sharpness=100, validate_data=unseen)
    assert not result.missed and result.manifest.result.validation_similarity >= 0.99
    asked = mpsearch.select("out", trial=rejected_trial(result), validate_data=unseen)
    assert asked.manifest.result.validation_similarity < 0.99


def test_a_trial_that_only_just_passes_its_copies_is_warned_of():
    result = search(sharpness=100)
    trial, lowest = rejected_trial(result), float(re.search(r"down to ([\d.]+)", result.verdict)[1])

    def warnings(load):
        chosen = mpsearch.select("out", trial=trial, min_similarity=1 - (1 - lowest) / load)
        return [text for text in chosen.manifest.result.warnings if "comes down to" in text]

    (warning,) = warnings(0.9)
    assert warning.startswith(f"On a shifted copy of a sample, 'y' comes down to {lowest} (emulated)")
    assert not warnings(0.7) and not warnings(1.1)


def test_a_winner_with_no_margin_on_its_copies_gives_way_to_one_that_holds_on_unseen_clips():
    unseen = clips(range(100, 1100))
    result = search(sharpness=10, validate_data=unseen)
    assert not result.missed and result.manifest.result.fp16_share > 0.7
    (warning,) = rare(result)
    assert warning.startswith("Other trials come close to the floor on rare inputs. This trial passes 128 shifted")
    found = re.search(
        r"shifted copies, the worst of which gives ([\d.]+), trial (\d+) falls to ([\d.]+)\.", result.verdict
    )
    assert 1 - float(found[3]) == pytest.approx(2 * (1 - float(found[1])), abs=1e-4) and float(found[1]) > 0.99

    asked = mpsearch.select("out", trial=int(found[2]), validate_data=unseen)
    assert asked.manifest.result.validation_similarity < 0.99
    assert not mpsearch.verify(asked.manifest, "model.onnx", data=clips(range(4)), backend="emulate").missed
    assert "comes down to" in mpsearch.select("out", trial=int(found[2]), min_similarity=0.986).verdict
    assert mpsearch.select("out", min_similarity=0.98).manifest.result.trial == int(found[2])


def test_a_trial_that_was_not_run_on_copies_is_warned_of_where_another_lacks_the_margin():
    goals = Goals(objective="qps", target_qps=None, min_similarity=0.99, floors={"y": 0.99})
    for cautious, count in [(0.985, 1), (0.992, 0)]:
        others = {1: RareErrors(copies=128, failed=0, lowest=0.994, cautious={"y": cautious})}
        assert len(list(rare_error_warnings(SimpleNamespace(trial=2), others, goals, 0))) == count


def test_verify_finds_a_rare_error_from_samples_that_pass():
    result, settings = search(sharpness=100), {"data": clips(range(4)), "backend": "emulate"}
    assert not mpsearch.verify(result.manifest, "model.onnx", **settings).missed
    rejected = mpsearch.select("out", trial=rejected_trial(result))
    found = mpsearch.verify(rejected.manifest, "model.onnx", **settings)
    assert found.similarity > 0.998
    assert found.missed == rare(rejected)


def test_tf32_that_was_asked_for_and_fails_on_copies_is_a_missed_goal():
    result = search(sharpness=100, tf32=True)
    assert result.missed and result.manifest.result.trial == 0


def text_model(attention):
    text = f"""g (int64[batch, 8] ids) => (float[batch, 8, 32] y) {{
        x = Gather(table, ids)
        keys = Transpose <perm = [0, 2, 1]> (x)
        scores = MatMul(x, keys)
        weights = {attention}(scores)
        y = MatMul(weights, x)
    }}"""
    return save(parse(text, table=normal(100, 32)))


def texts(samples, rows, seed):
    return [{"ids": ids} for ids in np.random.default_rng(seed).integers(0, 100, (samples, rows, 8))]


def about_texts(result):
    return [text for text in result.manifest.result.warnings if "rare texts" in text]


def test_too_few_texts_for_attention_are_warned_of_until_enough_others_are_validated():
    settings = {"backend": "emulate", "objective": "fp16-share", "out": "out", "build_check": False}
    result = mpsearch.optimize(text_model("Softmax"), data=texts(8, 2, seed=0), **settings)
    (warning,) = about_texts(result)
    assert warning.endswith("Check at least 112 others with --validate-data.") and not result.missed
    assert about_texts(mpsearch.select("out", validate_data=texts(1, 56, seed=1) * 2)) == [warning]
    assert not about_texts(mpsearch.select("out", validate_data=texts(2, 56, seed=1)))
    assert not about_texts(mpsearch.select("out"))


@pytest.mark.parametrize(("attention", "rows"), [("Softmax", 16), ("Sigmoid", 2)], ids=["enough", "no attention"])
def test_other_text_models_get_no_warning_about_their_texts(attention, rows):
    settings = {"backend": "emulate", "objective": "fp16-share", "out": "out", "build_check": False}
    result = mpsearch.optimize(text_model(attention), data=texts(8, rows, seed=0), **settings)
    assert result.manifest.result.fp16_share == 1 and not about_texts(result)


def test_a_check_that_the_timeout_cuts_short_says_so_and_is_finished_by_the_next_run(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Deadline, "has_timed_out", lambda self: True)
        (warning,) = rare(search(sharpness=1))
    assert warning.startswith("The check for rare errors was cut short. This trial passes 16 shifted copies")
    assert not rare(search(sharpness=1))


def test_a_record_with_no_outputs_counts_for_all_of_them():
    record = RareErrors(copies=128, failed=3, lowest=0.97)
    for floor, fails in [(0.99, True), (0.95, False)]:
        assert record.fails(Goals(objective="qps", target_qps=None, min_similarity=floor, floors={"y": floor})) is fails


@pytest.mark.parametrize(
    "marker", [{"mask": np.array([[1, 1, 1, 1, 0, 0]])}, {"lengths": np.array([4])}], ids=["mask", "length"]
)
def test_each_shift_comes_once_and_leaves_padding_in_place(marker):
    sample = {"x": np.array([1, 2, 3, 4, 0, 0], np.float32).reshape(1, 6, 1), **marker}
    specs = [InputSpec(name, array.dtype, array.shape) for name, array in sample.items()]
    copies = list(Padding(specs, [sample]).shifted(sample, np.random.default_rng(0)))
    assert sorted((amount, copy["x"].ravel().tolist()) for amount, copy in copies) == [
        (1, [4, 1, 2, 3, 0, 0]),
        (2, [3, 4, 1, 2, 0, 0]),
        (3, [2, 3, 4, 1, 0, 0]),
    ]
    assert all(np.array_equal(copy[name], marker[name]) for _, copy in copies for name in marker)


@pytest.mark.parametrize("array", [normal(8, 16), np.arange(16).reshape(1, 16)], ids=["rows", "integers"])
def test_rows_and_plain_integers_are_not_shifted(array):
    sample = {"x": array}
    padding = Padding([InputSpec("x", array.dtype, array.shape)], [sample])
    assert not list(padding.shifted(sample, np.random.default_rng(0)))


@pytest.mark.parametrize(
    ("dims", "shape", "channels", "axis"),
    [
        (("batch", 12, "past", 8), (1, 12, 6, 8), None, 2),
        (("batch", 12, "past", 8), (1, 12, 1, 8), None, None),
        (("batch", "past", 12, 8), (1, 6, 12, 8), None, 1),
        (("batch", "heads", "past", "size"), (1, 12, 6, 8), None, 2),
        ((1, 12, 6, 8), (1, 12, 6, 8), None, 2),
        (("batch", "channels", "height", "width"), (1, 4, 6, 8), 4, 2),
        ((1, 6, 8, 3), (1, 6, 8, 3), None, 2),
        (("batch", "channels", "time"), (1, 80, 6), 80, 2),
        (("batch", 80, "time"), (1, 80, 6), None, 2),
        (("batch", "time", 64), (1, 1, 64), None, None),
        ((2, 1, 64), (2, 1, 64), None, None),
        (("batch", "time"), (2, 50), None, 1),
        (("time",), (50,), None, None),
    ],
)
def test_only_time_and_space_are_shifted(dims, shape, channels, axis):
    x = normal(*shape)
    padding = Padding([InputSpec("x", x.dtype, dims, channels=channels)], [{"x": x}])
    copies = dict(padding.shifted({"x": x}, np.random.default_rng(0)))
    assert sorted(copies) == list(range(1, shape[axis] if axis else 0))
    assert all(np.array_equal(copy["x"], np.roll(x, amount, axis)) for amount, copy in copies.items())


def copies_of(text, samples, **constants):
    model = load_model(save(parse(text, **constants)))
    reference = make_reference(model, open_cpu(model, ()), samples, Progress())
    return [copy.sample for copy in shifted_copies(reference, np.random.default_rng(0))]


def test_a_long_vector_of_features_is_not_taken_for_audio():
    text = "g (float[1, 2048] x) => (float[1, 8] y) { y = MatMul(x, w) }"
    assert not copies_of(text, [{"x": normal(1, 2048)}], w=normal(2048, 8))


def test_a_state_stays_while_the_signal_is_shifted():
    text = """g (float[1, 6, 8] x, float[1, 6, 8] state) => (float[1, 6, 8] y, float[1, 6, 8] next_state) {
        next_state = Add(x, state)
        y = Tanh(next_state)
    }"""
    sample = {"x": normal(1, 6, 8, seed=1), "state": normal(1, 6, 8, seed=2)}
    copies = copies_of(text, [sample])
    assert len(copies) == 5 and all(np.array_equal(copy["state"], sample["state"]) for copy in copies)


def test_tokens_are_shifted_between_their_markers_and_positions_and_types_stay():
    sample = {
        "ids": np.array([[101, 9, 7, 8, 102, 0]]),
        "positions": np.array([[2, 3, 4, 5, 6, 1]]),
        "types": np.array([[0, 0, 1, 1, 1, 0]]),
        "mask": np.array([[1, 1, 1, 1, 1, 0]]),
    }
    specs = [
        InputSpec(name, x.dtype, x.shape, table_rows=None if name == "mask" else 200) for name, x in sample.items()
    ]
    copies = dict(Padding(specs, [sample]).shifted(sample, np.random.default_rng(0)))
    assert {amount: copy["ids"].tolist() for amount, copy in copies.items()} == {
        1: [[101, 8, 9, 7, 102, 0]],
        2: [[101, 7, 8, 9, 102, 0]],
    }
    assert all(np.array_equal(copy[name], sample[name]) for copy in copies.values() for name in set(sample) - {"ids"})


def test_each_text_of_a_padded_batch_is_shifted_within_its_own_tokens():
    ids = np.array([[101, 9, 7, 8, 102], [101, 5, 6, 102, 0], [0, 0, 0, 101, 102]])
    sample = {"ids": ids, "mask": np.minimum(ids, 1)}
    specs = [InputSpec("ids", ids.dtype, ids.shape, table_rows=200), InputSpec("mask", ids.dtype, ids.shape)]
    copies = dict(Padding(specs, [sample]).shifted(sample, np.random.default_rng(0)))
    assert {amount: copy["ids"].tolist() for amount, copy in copies.items()} == {
        1: [[101, 8, 9, 7, 102], [101, 6, 5, 102, 0], [0, 0, 0, 101, 102]],
        2: [[101, 7, 8, 9, 102], [101, 5, 6, 102, 0], [0, 0, 0, 101, 102]],
    }
