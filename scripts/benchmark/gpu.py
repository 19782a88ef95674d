"""The whole search on each backend that works here, with the winner beside its estimate and its emulation."""

import json
import shutil
import subprocess
from pathlib import Path

from environments import ROOT, RUNS, exported, mpsearch, timed

from mpsearch import Manifest
from mpsearch.jobs.doctor import doctor
from tests import lavapipe

SEARCHES = {
    "minilm": ("minilm",),
    "t5-small-encoder": ("t5-small-encoder",),
    "flan-t5-small": ("flan-t5-small",),
    "resnet-50": ("resnet-50",),
    "t5-small-encoder-64": ("t5-small-encoder-64", "--precisions=fp32,fp16", "--min-similarity=0.99"),
    "minilm-64-int8": ("minilm-64",),
    "minilm-64-fp8": ("minilm-64", "--precisions=fp32,fp16,fp8"),
}
"""The study definition of each, and flags that override it."""
MODELS = tuple(SEARCHES)


def working_backends() -> list[str]:
    lavapipe.use_if_installed()
    return [name for name, health in doctor().backends.items() if health.works and name != "emulate"]


def search(name: str, backend: str, *more: str) -> Path:
    study, *flags = SEARCHES[name]
    shutil.rmtree(out := RUNS / "gpu" / f"{name}-{backend}", ignore_errors=True)
    command = mpsearch("optimize", "--config", ROOT / "studies" / f"{study}.toml", *flags, *more)
    outcome = timed([*command, "--backend", backend, "--out", out], out.with_suffix(".log"))
    out.with_suffix(".json").write_text(json.dumps(outcome))
    return out


def answer(*arguments: object) -> dict:
    return json.loads(subprocess.run(mpsearch(*arguments, "--json"), capture_output=True, check=False).stdout)


def row(name: str, out: Path) -> str:
    (status, seconds), folder = json.loads(out.with_suffix(".json").read_text()), exported(SEARCHES[name][0])
    if not (path := out / "manifest.json").exists():
        return f"{status} | {seconds:.0f}"
    result, model = Manifest.load(path).result, folder / "model.onnx"
    estimated = answer("estimate", model, "--manifest", path)
    emulated = answer("verify", path, model, "--data", folder / "search", "--backend=emulate")
    cells = (
        f"{result.fp32.qps:,.0f} / {estimated['precisions']['fp32']['qps']:,.0f}",
        f"{result.qps:,.0f} / {estimated['manifest']['qps']:,.0f}",
        f"{result.similarity:.4f} / {emulated['similarity']:.4f}",
        f"{result.validation_similarity:.4f}",
    )
    return f"{status} | {seconds:.0f} | {' | '.join(cells)}"


def main(names: list[str]) -> None:
    print("Measured / estimated or emulated:")
    print("| Search | Backend | Exit | Seconds | FP32's QPS | The winner's | Its similarity | On unseen samples |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for backend in working_backends():
        for name in names or MODELS:
            exported(SEARCHES[name][0])
            print(f"| {name} | {backend} | {row(name, search(name, backend))} |", flush=True)
