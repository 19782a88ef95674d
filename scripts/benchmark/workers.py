"""The trial rate of four workers beside one. A simulation: builds are a fixed sleep in the tests' stand-in backend."""

import json
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests import cases
from tests.processes import postgres, started

BUILD_SECONDS, TRIALS = 10, 24


def trials_per_minute(folder: Path, count: int) -> float:
    """From the first trial's start to the last one's end, localization included."""
    with postgres() as server, ExitStack() as stack:
        arguments = folder / "model.onnx", "--data", folder / "search", "--backend=cuda", "--objective=fp16-share"
        arguments += f"--trials={TRIALS}", "--storage", server.url, "--no-build-check"
        workers = [
            stack.enter_context(
                started("optimize", *arguments, "--out", folder / f"{count}-{n}", module="tests.stand_in")
            )
            for n in range(count)
        ]
        for worker in workers:
            if worker.wait():
                raise SystemExit(worker.read())
        done = [trial for trial in server.study().trials if trial.values]
    span = max(trial.datetime_complete for trial in done) - min(trial.datetime_start for trial in done)
    print(f"{count} workers: {len(done)} trials in {span.total_seconds():.0f} s", flush=True)
    return 60 * len(done) / span.total_seconds()


def main() -> None:
    os.environ["STAND_IN"] = json.dumps({"sleep": BUILD_SECONDS, "grace": 20})
    with tempfile.TemporaryDirectory() as name:
        cases.write("residual_overflow", Path(name), 0)
        four, one = (trials_per_minute(Path(name), count) for count in (4, 1))
    print(f"Simulated: four workers run {four / one:.2f} times the trial rate of one.")
