"""No command damages a file of the user's or a study, and none ends in a raw or misleading error."""

import json
import os
import shutil
import subprocess
import sys
import tracemalloc
import urllib.request
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import optuna
import optuna_dashboard
import pytest

import mpsearch
from mpsearch.data.random import random_samples
from mpsearch.data.samples import read_samples
from mpsearch.records.signature import InputSpec
from mpsearch.system.files import staged
from tests.graphs import normal, parse, save
from tests.processes import ROOT, free_port, started, wait_until

SEARCH = "optimize", "m.onnx", "--data=data", "--backend=emulate", "--objective=fp16-share", "--trials=3"


@pytest.fixture
def study(cli):
    model = parse("g (float[2,32] x) => (float[2,32] y) { y = MatMul(x, w) }", w=normal(32, 32))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="weights.bin")
    Path("data").mkdir()
    np.savez("data/0.npz", x=normal(2, 32))
    cli(*SEARCH, "--out=out")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def python(code, *arguments, **streams):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run(
        [sys.executable, *code, *arguments], env=environment, stderr=subprocess.PIPE, text=True, **streams
    )


def test_no_spelling_of_a_path_overwrites_an_input_or_a_study(study, cli):
    Path("link.onnx").symlink_to("m.onnx")
    Path("hard.onnx").hardlink_to("m.onnx")
    Path("study.toml").write_text("trials = 3")
    before = contents()
    for path in ("new/../m.onnx", "link.onnx", "hard.onnx", "weights.bin", "out/manifest.json", "out/study.db"):
        for command in (("apply", "out/manifest.json", "m.onnx", "-o"), ("build", "out/manifest.json", "m.onnx", "-o")):
            assert path in cli(*command, path, status=2).stderr
        assert path in cli(*SEARCH, "--log", path, status=2).stderr
    for path in ("data/0.npz", "study.toml", "out/.mpsearch/ledger.json", "fresh/report.html"):
        assert path in cli(*SEARCH, "--config=study.toml", "--out=fresh", "--log", path, status=2).stderr
    assert contents() == before and not Path("new").exists()
    for _ in range(2):
        cli(*SEARCH, "--out=out", "--log=out/run.log")


def test_each_npy_of_a_folder_is_a_sample_and_what_is_skipped_is_named(caplog):
    caplog.set_level("INFO", "mpsearch")
    x, mask = (InputSpec(name, np.dtype("f"), (1, "n", 4)) for name in ("x", "x_mask"))
    for folder, names in {
        "one": ["x", "x_1", "x_hard", "long"],
        "two": ["x", "x_mask", "x_1", "x_mask_1", "x_2"],
    }.items():
        Path(folder).mkdir()
        for number, name in enumerate(names):
            np.save(f"{folder}/{name}.npy", np.full((1, 3 + (name == "long"), 4), number, "f"))
    np.save("one/labels.npy", np.arange(3))
    Path("one/tensor.pb").touch()
    assert [sample["x"].max() for _, sample in read_samples(["one"], [x], mpsearch.Options())] == [3, 0, 1, 2]
    assert [
        (item["x"].max(), item["x_mask"].max()) for _, item in read_samples(["two"], [x, mask], mpsearch.Options())
    ] == [(0, 1), (2, 3)]
    assert "in one: labels.npy, tensor.pb." in caplog.text and "in two: x_2.npy." in caplog.text


@pytest.mark.parametrize("released", [False, True])
def test_a_study_renamed_in_the_dashboard_keeps_its_trials(study, cli, released):
    folder, model = ("old", ROOT / "tests/fixtures/v1/model.onnx") if released else ("out", "m.onnx")
    Path("old").mkdir()
    shutil.copy(ROOT / "tests/fixtures/v1/study.db", "old")
    before, port = json.loads(cli("select", folder, "--model", model, "--json").stdout), free_port()
    body, headers = json.dumps({"study_name": "mine"}).encode(), {"Content-Type": "application/json"}

    def rename():
        request = urllib.request.Request(f"http://127.0.0.1:{port}/api/studies/1/rename", body, headers)
        with suppress(OSError), urllib.request.urlopen(request) as response:
            return response.status == 201

    with started("dashboard", folder, "--port", port):
        wait_until(rename)
    assert json.loads(cli("select", folder, "--model", model, "--json").stdout) == before
    if not released:
        assert f"which has {len(before['front'])} finished trials" in cli(*SEARCH, "--out=out").stderr
    assert optuna.get_all_study_names(f"sqlite:///{folder}/study.db") == ["mine"]


def test_the_users_note_survives(study, cli):
    stored = optuna.load_study(study_name=None, storage="sqlite:///out/study.db")
    optuna_dashboard.save_note(stored, f"Ship on Monday.\n\n{optuna_dashboard.get_note(stored)}\n\nAsk first.")
    cli("select", "out", "--trial=0")
    note = optuna_dashboard.get_note(stored)
    assert note.startswith("**The winner is trial 0.**") and note.count("winner") == 1 and "multiply-adds" not in note
    assert "Ship on Monday." in note and note.endswith("Ask first.")


def test_a_folder_copied_without_its_hidden_files_goes_on(study, cli, stand_in):
    cli(*SEARCH, "--backend=cuda", "--out=measured")
    for copy in ("other", "edited", "resumed"):
        shutil.copytree("measured", copy, ignore=shutil.ignore_patterns(".*"))
    cli("select", "other")
    assert Path("other/model.engine").read_bytes() == Path("measured/model.engine").read_bytes()
    assert "Resuming" in cli(*SEARCH, "--backend=cuda", "--out=resumed").stderr
    Path("edited/pareto.csv").write_text("mine")
    assert "was edited" in cli("select", "edited", status=2).stderr


def test_the_staging_folder_of_a_killed_command_is_removed_and_a_live_one_is_not(study, cli):
    code = (
        "import os, pathlib; from mpsearch.system.files import staged\nwith staged(pathlib.Path('ship')): os._exit(9)"
    )
    assert python(["-c", code]).returncode == 9 and list(Path("ship").iterdir())
    with staged(Path("ship")) as live:
        (live / "other").touch()
        cli("apply", "out/manifest.json", "m.onnx", "-o", "ship/mixed.onnx")
    assert sorted(path.name for path in Path("ship").iterdir()) == ["mixed.onnx", "other"]


@pytest.mark.parametrize(
    "damage", [lambda whole: whole[:9000], lambda whole: b"junk" * 9000, lambda w: w[:-40_000] + bytes(40_000)]
)
def test_a_damaged_study_is_called_damaged(study, cli, damage):
    Path("out/study.db").write_bytes(damage(Path("out/study.db").read_bytes()))
    for arguments in (("select", "out"), (*SEARCH, "--out=out")):
        message = cli(*arguments, status=2).stderr
        assert "study.db is damaged" in message and "space" not in message


def test_random_inputs_take_their_own_size_and_too_many_are_refused(cli):
    tracemalloc.start()
    (sample,) = random_samples([InputSpec("x", np.dtype("f"), ("n",))], {"x": (1 << 24,)}, {}, 0, count=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * sample["x"].nbytes and np.array_equal(sample["x"], normal(1 << 24))
    model = save("g (float[n] x) => (float[n] y) { y = Relu(x) }")
    assert "the limit is 8 GiB" in cli("optimize", model, "--shapes=x:1500000000", status=2).stderr


def test_nesting_too_deep_for_protobuf_is_called_that(cli):
    def field(number, content):
        size, length = len(content), b""
        while size > 127:
            size, length = size >> 7, length + bytes([size & 127 | 128])
        return bytes([number << 3 | 2]) + length + bytes([size]) + content

    graph = b""
    for _ in range(40):
        graph = field(1, field(5, field(6, graph)))
    Path("deep.onnx").write_bytes(field(7, graph))
    assert "over 24 deep" in cli("inspect", "deep.onnx", status=2).stderr


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize(
    "arguments", ["export out/manifest.json --format=csv", "select out", "select out --json", "--help"]
)
def test_a_full_standard_output_gets_one_message(study, arguments):
    with Path("/dev/full").open("w") as full:
        done = python(["-m", "mpsearch"], *arguments.split(), stdout=full)
    assert done.returncode == 1 and done.stderr.count("No space") == 1
    assert done.stderr.endswith("Cannot write to standard output: No space left on device. Send it somewhere else.\n")


def test_ctrl_c_during_the_first_imports():
    code = """import os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
sys.addaudithook(lambda event, given: event == "import" and given[0] == "typer" and os.kill(os.getpid(), signal.SIGINT))
from mpsearch.__main__ import main
main()"""
    done = python(["-c", code], "--help")
    assert (done.returncode, done.stderr) == (130, "Error: Interrupted.\n")
    assert 'mpsearch = "mpsearch.__main__:main"' in (ROOT / "pyproject.toml").read_text()


def test_a_study_is_not_overwritten_whatever_its_file_is_called(study, cli):
    cli(*SEARCH, "--out=shared", "--storage=sqlite:///s.db")
    before = contents()
    for command in (("apply", "out/manifest.json", "m.onnx", "-o"), (*SEARCH, "--log")):
        for path in ("s.db", "s.db-journal"):
            assert "would overwrite a database" in cli(*command, path, status=2).stderr
    with pytest.raises(mpsearch.InputError, match="would overwrite a database"):
        mpsearch.Manifest.load("out/manifest.json").save("s.db")
    assert contents() == before


URL = "postgresql://me:hunter2@127.0.0.1/search"


@pytest.mark.parametrize(
    "words",
    [
        (*SEARCH, "--storage=postgresql://me:p@ss/hunter2@127.0.0.1/search"),
        (*SEARCH, "--storage=postgresql://me:p@ss?hunter2@127.0.0.1/search"),
        (*SEARCH, "--storage=postgresql:///me:hunter2@127.0.0.1/search"),
        (*SEARCH, "--storage=postgresql://127.0.0.1/search&password=hunter2"),
        (*SEARCH, "--storage=postgresql://127.0.0.1:1/search?password=a@hunter2"),
        (*SEARCH, f"--out={URL}"),
        (*SEARCH, f"--config={URL}"),
        (*SEARCH, f"--trials={URL}"),
        (*SEARCH, "--config=list.toml"),
        (*SEARCH, "--config=table.toml"),
        ("select", URL),
        ("select", "out", URL),
        ("dashboard", URL.replace("//", "/")),
    ],
    ids=lambda words: words[-1],
)
def test_no_error_shows_a_password(words, study, cli, monkeypatch):
    monkeypatch.setattr("mpsearch.jobs.dashboard._GRACE_SECONDS", 0)
    monkeypatch.setattr("mpsearch.store.database._FIRST_CONTACT_SECONDS", 0)
    Path("list.toml").write_text(f'storage = ["{URL}"]')
    Path("table.toml").write_text('storage = {user = "me", secret = "hunter2"}')
    assert "hunter2" not in cli(*words, status=2).output
    assert not list(Path().glob("postgresql*"))


def test_select_finds_the_weights_of_a_model_in_a_cache_of_links(study, cli, monkeypatch):
    for folder in ("blobs", "snapshot"):
        Path(folder).mkdir()
    for name, blob in (("m.onnx", "1f"), ("weights.bin", "2e")):
        Path(name).rename(f"blobs/{blob}")
        Path("snapshot", name).symlink_to(f"../blobs/{blob}")
    cli("optimize", "snapshot/m.onnx", *SEARCH[2:], "--out=linked")
    monkeypatch.chdir("data")
    cli("select", "../linked", "--out=again")
    assert Path("again/mixed.onnx").read_bytes() == Path("../linked/mixed.onnx").read_bytes()
