"""Workers that share a study through a real PostgreSQL server, and no files."""

import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import optuna
import pytest

import mpsearch
from tests.processes import builds, postgres, postgres_programs, started, wait_until

pytestmark = pytest.mark.skipif(postgres_programs() is None, reason="needs the PostgreSQL server")


@pytest.fixture
def server():
    with postgres() as running:
        yield running


def test_three_workers_outlive_a_kill_and_a_restart(server, case, stand_in):
    given, log = case("residual_overflow"), stand_in(sleep=2)
    arguments = *given.arguments, "--backend=cuda", "--objective=fp16-share", "--trials=14", "--storage", server.url
    arguments += ("--no-rescale",)
    with ExitStack() as stack:
        workers = [
            stack.enter_context(
                started("optimize", *arguments, f"--out=w{n}", f"--log=w{n}.log", module="tests.stand_in")
            )
            for n in range(3)
        ]
        building = wait_until(lambda: builds(log)[4:])[-1]
        parent = int(Path(f"/proc/{building['pid']}/stat").read_text().rpartition(") ")[2].split()[1])
        victim = next(worker for worker in workers if worker.pid == parent)
        victim.kill()
        wait_until(lambda: len(builds(log)) >= 8)
        server.stop()
        time.sleep(4)
        server.start()
        survivors = [worker for worker in workers if worker is not victim]
        for worker in survivors:
            assert worker.wait(240) == 0, worker.read()
        printed = "".join(worker.read() for worker in workers)

    study = server.study()
    complete = [trial for trial in study.trials if trial.values]
    assert len({trial.user_attrs["assignment"] for trial in complete}) == len(complete) == 14
    (lost,) = [trial for trial in study.trials if trial.state is optuna.trial.TrialState.FAIL]
    assert lost.user_attrs["assignment"] in {trial.user_attrs["assignment"] for trial in complete}
    # Builds after the last trial are those of the confirmation, which needs all finalists on one device.
    searching = [
        build["model"]
        for build in builds(log)
        if build["time"] < max(t.datetime_complete.timestamp() for t in complete)
    ]
    assert [model for model, count in Counter(searching).items() if count > 1] == [building["model"]]
    assert printed.count("All that is in range...") == 1 and "does not answer" in printed
    first, second = (mpsearch.Manifest.load(f"w{workers.index(worker)}/manifest.json") for worker in survivors)
    assert first == second and first.result.fp16_mac_share == pytest.approx(0.9)
    written = [path.read_bytes() for path in Path().rglob("*") if path.is_file()]
    assert not any(server.PASSWORD.encode() in content for content in (printed.encode(), *written))


def test_a_worker_that_does_not_compare_is_refused(server, case, stand_in, cli):
    given = case("external_data")
    common = "--backend=cuda", "--trials=2", "--storage", server.url
    cli("optimize", *given.arguments, *common, "--out=out")
    cli("select", "out", "--trial=0", "--storage", server.url)
    for behaviour, arguments, message in [
        ({"gpu": "other"}, given.arguments, "device: stand-in there, other here"),
        ({"version": "2"}, given.arguments, "version: 1 there, 2 here"),
        ({}, (given.model, "--data", given.folder / "heldout"), "samples:"),
        ({}, case("output_aliases").arguments, "model:"),
    ]:
        stand_in(**behaviour)
        assert message in cli("optimize", *arguments, *common, status=2).stderr
    cli("optimize", *case("output_aliases").arguments, *common, "--new-study")
    wrong = server.url.replace(server.PASSWORD, "wr0ng-Pw")
    refusal = cli("optimize", *given.arguments, "--backend=emulate", "--storage", wrong, status=2).output
    assert "authentication failed" in refusal and "wr0ng-Pw" not in refusal
