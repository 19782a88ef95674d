"""The time of each job that follows a search: as a command, and from Python once the imports are done."""

import shutil
import time
from collections.abc import Iterator
from functools import partial

from environments import RUNS, exported, timed
from environments import mpsearch as command

import mpsearch

MODELS = "minilm", "flan-t5-small"


def rows(name: str) -> Iterator[str]:
    model, data, runs = exported(name) / "model.onnx", exported(name) / "heldout", RUNS / "commands" / name
    shutil.rmtree(runs, ignore_errors=True)
    out, mixed, manifest = runs / "out", runs / "mixed.onnx", runs / "out" / "manifest.json"
    mpsearch.optimize(model, data=model.with_name("search"), out=out, build_check=False)
    jobs = {
        "apply": ((manifest, model, "-o", mixed), partial(mpsearch.apply, manifest, model, mixed)),
        "verify": ((manifest, model, "--data", data), partial(mpsearch.verify, manifest, model, data=data)),
        "select": ((out, "--no-build-check"), partial(mpsearch.select, out, build_check=False)),
        "estimate": ((model,), partial(mpsearch.estimate, model)),
        "debug": ((model, "--data", data, "--out", runs / "debug"), None),
    }
    for job, (arguments, function) in jobs.items():
        status, seconds = timed(command(job, *arguments), log := runs / f"{job}.log")
        if status not in (0, 3):
            raise SystemExit(f"{job} ended with status {status}. See {log}.")
        started, in_python = time.monotonic(), ""
        if function:
            function()
            in_python = f"{time.monotonic() - started:.1f} s"
        yield f"| {name} | `{job}` | {seconds:.1f} s | {in_python} |"


def main(names: list[str]) -> None:
    print("| Model | Job | Command | Python |\n|---|---|--:|--:|")
    for name in names or MODELS:
        for row in rows(name):
            print(row, flush=True)
