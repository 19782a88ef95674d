"""Checks every backend that works on this machine, and writes what it measured to one JSON file.

    python scripts/gpu_check.py [--out gpu_check.json] [--gpu CARD] [--seconds 480]

It starts with `mpsearch doctor`. Then it runs the backend contract suite and the demo search, and puts measured QPS
beside the estimate, and measured similarity beside the emulated one.
With TensorRT it also builds and verifies an engine from the manifest. Last, it verifies an emulated winner in
FP16 and in each 8-bit format.
It needs pytest and mpsearch's dependencies, but no network, and mpsearch need not be installed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import mpsearch
from mpsearch.backends.emulation.backend import estimate
from mpsearch.cost.cards import DEFAULT_CARD, card_in, find_card
from mpsearch.jobs.demo import write_demo
from mpsearch.jobs.doctor import doctor
from mpsearch.records.formats import FORMATS
from mpsearch.records.measurement import Environment
from mpsearch.search.choice import with_confirmations
from mpsearch.store.folder import OutputFolder
from mpsearch.store.studies import open_study
from tests import lavapipe
from tests.emulation import emulated_setup
from tests.quantized_models import dense, write


def run(*arguments: object, seconds: float) -> dict:
    """A Python module as a process of its own."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    command, settings = [sys.executable, "-m", *map(str, arguments)], os.environ | {"PYTHONPATH": paths}
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=max(seconds, 1), cwd=ROOT, env=settings)
    except subprocess.TimeoutExpired:
        return {"exit_status": None, "output": f"stopped after {seconds:.0f} s"}
    if "--json" in command and done.stdout.startswith("{"):
        return {"exit_status": done.returncode, "output": done.stderr[-3000:], "measured": json.loads(done.stdout)}
    return {"exit_status": done.returncode, "output": (done.stdout + done.stderr)[-3000:]}


def contract(backend: str, folder: Path, seconds: float) -> dict:
    report = folder / "contract.xml"
    done = run(
        "pytest", "tests/backends/test_contract.py", "-q", "-k", backend, f"--junitxml={report}", seconds=seconds
    )
    cases = ElementTree.parse(report).iter("testcase") if report.exists() else ()
    return done | {"tests": {case.get("name"): next((item.tag for item in case), "passed") for case in cases}}


def side_by_side(model_path: Path, data: Path, study: Path, backend: str, card: str) -> list[dict]:
    """Each trial of a measured study, beside its estimate and its emulation with that backend's kernels."""
    setup = emulated_setup(model_path, mpsearch.Options(data=data, backend=backend, gpu=card))
    with open_study(OutputFolder(study), None) as store:
        points = with_confirmations(store.points(), store.confirmations())
    return [
        {
            "trial": point.trial,
            "origin": point.origin,
            "fp16_share": point.measurement.shares.mean,
            "measured": point.measurement.timing and point.measurement.timing.model_dump(),
            "measured_twice": point.confirmed,
            "estimated_qps": estimate(setup.seconds, point.assignment).qps,
            "measured_similarity": point.similarity,
            "emulated_similarity": setup.screen.full(point.assignment).similarity,
            "failure": point.measurement.scores.failure,
        }
        for point in points
    ]


def formats(backend: str, card: str, width: int, folder: Path, end: float) -> dict:
    """Four products of that width in each format: the winner by TensorRT's kernels, and what `verify` measures."""
    found = {}
    with chdir(folder):
        settings = write(dense(width=width), count=16) | {"gpu": card, "build_check": False, "trials": 5}
        for name in ("fp16", "int8", "fp8"):
            if name in find_card(card).tflops and backend not in FORMATS[name].missing_backends:
                precisions = list(dict.fromkeys(["fp32", "fp16", name]))
                result = mpsearch.optimize("model.onnx", **settings | {"precisions": precisions, "out": name})
                outcome = result.manifest.result
                files = folder / name / "manifest.json", folder / "model.onnx", "--data", folder / "search"
                done = run("mpsearch", "verify", *files, "--backend", backend, "--json", seconds=end - time.monotonic())
                found[name] = done | {
                    "multiply_adds": outcome.format_shares[name].multiply_adds,
                    "estimated_qps": outcome.qps,
                    "emulated_similarity": outcome.similarity,
                }
    return found


def check(backend: str, environment: Environment, card: str | None, folder: Path, seconds: float) -> dict:
    end, listed = time.monotonic() + seconds, card_in(environment.gpu)
    card = card or (listed.name if listed else DEFAULT_CARD)
    found = {"estimates_for": card, "card_is_listed": listed is not None}
    steps = found["steps"] = {"contract": contract(backend, folder, 0.4 * seconds)}
    model, data, _ = write_demo(folder)
    out, timeout = folder / "study", max((end - time.monotonic()) * 0.4 - 10, 1)
    arguments = model, "--data", data, "--backend", backend
    steps["demo"] = run(
        "mpsearch", "optimize", *arguments, "--out", out, "--timeout", timeout, seconds=end - time.monotonic()
    )
    if (manifest := out / "manifest.json").exists():
        found["trials"] = side_by_side(model, data, out, backend, card)
        engine = ()
        if backend == "tensorrt":
            engine = "--engine", folder / "shipped.engine"
            steps["build"] = run("mpsearch", "build", manifest, model, "-o", engine[1], seconds=end - time.monotonic())
            found["kept"] = sorted(path.name for path in (*out.iterdir(), *out.glob(".mpsearch/timing.cache")))
        steps["verify"] = run("mpsearch", "verify", manifest, *arguments, *engine, seconds=end - time.monotonic())
    (products := folder / "products").mkdir()
    # A card needs wide products to show a gain, which a software adapter would take minutes for.
    steps |= formats(backend, card, 1024 if listed else 256, products, end)
    return found | {"passed": all(step["exit_status"] == 0 for step in steps.values())}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("gpu_check.json"))
    parser.add_argument("--gpu", help="the card to estimate for; default: the one found, else L4")
    parser.add_argument("--seconds", type=float, default=480, help="the limit for the whole check")
    arguments = parser.parse_args()
    end = time.monotonic() + arguments.seconds - 15
    lavapipe.use_if_installed()
    diagnosis = doctor()
    report, working = {"doctor": diagnosis.model_dump(mode="json")}, {}
    for backend, health in diagnosis.backends.items():
        if not health.environment:
            print(f"{backend} does not work: {health.cause}. {health.fix}")
        elif backend != "emulate":
            working[backend] = health.environment
    for done, (backend, environment) in enumerate(working.items()):
        with tempfile.TemporaryDirectory() as folder:
            seconds = (end - time.monotonic()) / (len(working) - done)
            report[backend] = check(backend, environment, arguments.gpu, Path(folder), seconds)
        print(f"{backend} on {environment.gpu}: {'passed' if report[backend]['passed'] else 'FAILED'}")
        arguments.out.write_text(json.dumps(report, indent=2) + "\n")
    arguments.out.write_text(json.dumps(report, indent=2) + "\n")
    print(f"Wrote {arguments.out}.")
    return (
        0 if working and not diagnosis.gpu_is_unusable and all(report[backend]["passed"] for backend in working) else 1
    )


if __name__ == "__main__":
    sys.exit(main())
