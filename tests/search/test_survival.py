"""No finished trial is ever lost, and nothing of the user's is overwritten."""

import errno
import functools
import random
import shutil
import signal
import sqlite3
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import optuna
import pytest

import mpsearch
from mpsearch.report import publish
from mpsearch.search.localization.localize import Localizer
from tests.processes import builds, is_running, started, wait_until

SHARE = {"backend": "emulate", "rescale": False, "objective": "fp16-share", "out": "out"}
FLAGS = "--objective=fp16-share", "--no-rescale", "--out=out"


def finished(folder="out"):
    """The assignment and the values of each finished trial, by number."""
    if not Path(folder, "study.db").exists() or not optuna.get_all_study_names(f"sqlite:///{folder}/study.db"):
        return {}
    trials = optuna.load_study(study_name=None, storage=f"sqlite:///{folder}/study.db").trials
    return {trial.number: (trial.user_attrs["assignment"], trial.values) for trial in trials if trial.values}


def results():
    return {path.name: path.read_bytes() for path in Path("out").iterdir() if path.suffix not in ("", ".db")}


def test_a_rerun_reuses_everything_and_more_trials_extend(case, monkeypatch):
    given, optimize = case("residual_overflow"), functools.partial(mpsearch.optimize, tf32=False, **SHARE)
    optimize(given.model, data=given.data, trials=5)
    before, files = finished(), results()
    monkeypatch.delattr(Localizer, "localize")
    optimize(given.model, data=given.data, trials=5)
    assert (finished(), results()) == (before, files)
    tighter = optimize(given.model, data=given.data, trials=9, min_similarity=0.9996)
    assert tighter.manifest.result.similarity >= 0.9996 and tighter.manifest.result.fp16_share > 0
    assert before.items() <= finished().items() and len({assignment for assignment, _ in finished().values()}) == 9


def test_sigkill_at_ten_seeded_moments(case, tmp_path):
    given, rng = case("residual_overflow"), random.Random(0)
    stages = ["Emulator", "Baselines", "All that is in range", "Bisection", *["Trials"] * 4, "Exporting", "Exporting"]
    for moment, stage in enumerate(stages):
        out = f"out{moment}"
        with started(
            "optimize", *given.arguments, "--backend=emulate", *FLAGS[:2], "--trials=9", "--out", out
        ) as process:
            wait_until(lambda: f"{stage}..." in process.read())  # noqa: B023
            time.sleep(rng.uniform(0, 0.4))
        before = finished(out)
        result = mpsearch.optimize(given.model, data=given.data, trials=9, **SHARE | {"out": out})
        after = finished(out)
        assert before.items() <= after.items()
        assert len({assignment for assignment, _ in after.values()}) == len(after) == len(result.trials) == 9
        assert result.manifest.result.fp16_mac_share == pytest.approx(0.9)
        assert not list(Path(out).glob(".mpsearch-staging*"))


def test_after_sigkill_no_child_is_left_and_the_trial_is_retried_once(case, stand_in):
    given, log = case("layernorm_overflow"), stand_in(hang="MatMul_0")
    for count in (2, 3):
        with started("optimize", *given.arguments, "--backend=cuda", *FLAGS, module="tests.stand_in"):
            wait_until(lambda: len(builds(log)) == count)  # noqa: B023
        wait_until(lambda: not is_running(builds(log)[-1]["pid"]), 10)
    stand_in()
    result = mpsearch.optimize(given.model, data=given.data, trials=4, **SHARE | {"backend": "cuda"})
    assert sorted(Counter(build["model"] for build in builds(log)).values()) == [1, 1, 1, 1, 2]
    assert result.manifest.result.fp16_mac_share == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_exports_the_best_so_far(case, stand_in, cli, number):
    given, log = case("residual_overflow"), stand_in(sleep=1)
    with started("optimize", *given.arguments, "--backend=cuda", *FLAGS, module="tests.stand_in") as process:
        wait_until(lambda: len(builds(log)) == 4)
        process.send_signal(signal.SIGSTOP)
        assert "Another run is using out" in cli("select", "out", status=2).stderr
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)
        assert process.wait(60) == 130, process.read()
    assert not is_running(builds(log)[-1]["pid"])
    assert mpsearch.Manifest.load("out/manifest.json").result.fp16_mac_share == pytest.approx(0.9)


@pytest.fixture
def first_run(case):
    given = case("layernorm_overflow")
    mpsearch.optimize(given.model, data=given.data, trials=3, **SHARE)
    return given


def test_a_folder_of_another_study_is_refused_with_the_difference(first_run, case, stand_in):
    files = results()
    for change, message in [
        ({"model": case("external_data").model, "data": ()}, "model: sha256"),
        ({"data": first_run.folder / "heldout"}, "samples: 4 real"),
        ({"backend": "cuda"}, "backend: emulate there, cuda here"),
        ({"fp32": "Relu"}, "fp32: default there"),
    ]:
        with pytest.raises(mpsearch.InputError, match=message):
            mpsearch.optimize(**{"model": first_run.model, "data": first_run.data} | SHARE | change)
    assert results() == files


def test_an_edited_manifest_is_never_overwritten(first_run, cli):
    Path("out/manifest.json").write_text(Path("out/manifest.json").read_text().replace('"fp16"}', '"fp32"}', 1))
    files = results()
    assert "was edited" in cli("optimize", *first_run.arguments, "--backend=emulate", *FLAGS, status=2).stderr
    assert "was edited" in cli("select", "out", "--trial", 0, status=2).stderr
    cli("select", "out", "--trial", 0, "--out", "elsewhere")
    assert results() == files


@pytest.mark.parametrize("name", ["mixed.onnx", "report.html", "study.db"])
def test_the_users_own_files_are_left_alone(case, name):
    given = case("layernorm_overflow")
    Path("out").mkdir()
    with closing(sqlite3.connect(Path("out", name))) as database:
        database.execute("CREATE TABLE mine (x)")
    content = Path("out", name).read_bytes()
    with pytest.raises(mpsearch.InputError, match=name):
        mpsearch.optimize(given.model, trials=3, **SHARE)
    assert [(path.name, path.read_bytes()) for path in Path("out").iterdir()] == [(name, content)]


def test_the_input_model_is_never_an_output(case):
    Path("out").mkdir()
    with pytest.raises(mpsearch.InputError, match="overwrite the input"):
        mpsearch.optimize(shutil.copy(case("layernorm_overflow").model, "out/mixed.onnx"), **SHARE)


def test_a_full_disk_leaves_earlier_results_whole(first_run, cli, monkeypatch):
    def fill_the_disk(model, manifest, path):
        path.write_bytes(b"half a model")
        raise OSError(errno.ENOSPC, "No space left on device")

    files = results()
    monkeypatch.setattr(publish, "write_model", fill_the_disk)
    assert "No space left" in cli("select", "out", "--trial", 0, status=1).stderr
    assert results() == files and not list(Path("out").glob(".mpsearch-staging*"))


def test_a_folder_that_cannot_be_written(case, cli):
    Path("file").touch()
    message = cli("optimize", case("large_sum").model, "--backend=emulate", "--out", "file/out", status=1).stderr
    assert "Cannot write to file/out" in message
