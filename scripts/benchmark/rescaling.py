"""The search with and without rescaling, and the rescaled winner on real FP16 kernels."""

import json
import shutil
import subprocess
from pathlib import Path

from environments import NAMES, RUNS, exported, mpsearch, timed
from scoring import Scorer

from mpsearch import Manifest
from tests import cases, lavapipe

MODELS = (*NAMES, "flan-t5-base-encoder")
CASES = ("layernorm_overflow", "residual_overflow", "large_sum")
"""They are too small to gain speed, so they are searched for their FP16 share."""


def search(folder: Path, out: Path, *flags: str) -> tuple[Manifest, float]:
    shutil.rmtree(out, ignore_errors=True)
    data = "--data", folder / "search", "--validate-data", folder / "heldout"
    command = mpsearch("optimize", folder / "model.onnx", *data, "--backend=emulate", "--no-build-check", *flags)
    status, seconds = timed([*command, "--out", out], out.with_suffix(".log"))
    if status:
        print(f"{out} exits with {status}")
    return Manifest.load(out / "manifest.json"), seconds


def on_lavapipe(folder: Path, out: Path) -> float:
    """The worst relative L2 on the unseen samples."""
    flags = "--data", folder / "heldout", "--backend=webgpu", "--metric=l2", "--json"
    done = subprocess.run(mpsearch("verify", out / "manifest.json", folder / "model.onnx", *flags), capture_output=True)
    return 1 - json.loads(done.stdout)["similarity"]


def row(name: str) -> str:
    runs, flags = RUNS / name, ["--objective=fp16-share"] * (name in CASES)
    if name in CASES:
        cases.write(name, runs, 0)
    folder = runs if name in CASES else exported(name)
    plain, plain_seconds = search(folder, runs / "plain", "--no-rescale", *flags)
    scaled, seconds = search(folder, runs / "rescaled", *flags)
    result, fp32, fp16 = scaled.result, plain.result.fp32.qps, plain.result.all_fp16.qps
    timed(mpsearch("select", runs / "rescaled"), runs / "build.log")
    search(folder, runs / "rescaled-wide", "--accumulate=fp32", *flags)
    speeds = [f"{item.result.qps:,.0f} ({(item.result.qps - fp32) / (fp16 - fp32):.0%})" for item in (plain, scaled)]
    cells = (
        name,
        f"{len(scaled.exponents)}, {len(scaled.layers) - len(scaled.original_layers)}",
        f"{result.fp16_mac_share:.1%} / {result.fp16_activation_share:.1%}",
        *(["", ""] if name in CASES else speeds),
        f"{Scorer(folder).score(runs / 'rescaled' / 'mixed.onnx').error:.2g} / {1 - result.validation_similarity:.2g}",
        f"{on_lavapipe(folder, runs / 'rescaled-wide'):.2g}",
        "yes" if Manifest.load(runs / "rescaled" / "manifest.json").result.built else "no",
        f"{plain_seconds:.0f} / {seconds:.0f}",
    )
    return f"| {' | '.join(cells)} |"


def main(names: list[str]) -> None:
    lavapipe.use_if_installed()
    print("| Model | Nodes, Muls | FP16 share | QPS without | With | Unseen error | On lavapipe | Builds | Seconds |")
    print("|---|--:|--:|--:|--:|--:|--:|---|--:|")
    for name in names or (*MODELS, *CASES):
        print(row(name), flush=True)
