"""Emulated winners on real FP16 kernels: each backend's measured error, beside the emulator's with its kernels."""

import shutil
from contextlib import closing
from functools import partial

import numpy as np
from environments import RUNS, exported, mpsearch, timed
from gpu import working_backends

from mpsearch import Manifest, Options
from mpsearch.backends.emulation.backend import Emulator
from mpsearch.backends.onnxruntime.cpu import PlainSession
from mpsearch.backends.protocol import temporary_backend
from mpsearch.cost.kernels import Kernels
from mpsearch.evidence.setup import load_inputs
from mpsearch.jobs.demo import write_demo
from mpsearch.model.layers import from_layers
from mpsearch.model.load import load_model
from mpsearch.similarity.metrics import relative_l2

MODELS = "demo", "minilm", "t5-small-encoder", "flan-t5-small"
ACCUMULATE = "auto", "fp32"


def files(name):
    """The model, the samples to search on, and those to score on."""
    if name == "demo":
        return write_demo(RUNS / name)
    return (exported(name) / part for part in ("model.onnx", "search", "heldout"))


def worst_error(run, samples, expected):
    errors = [
        relative_l2(want.astype(float), actual[name].astype(float))
        for actual, outputs in zip(map(run, samples), expected, strict=True)
        for name, want in outputs.items()
    ]
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())


def search(name: str) -> None:
    path, data, _ = files(name)
    for accumulate in ACCUMULATE:
        shutil.rmtree(out := RUNS / name / f"accumulate-{accumulate}", ignore_errors=True)
        flags = "--backend", "emulate", "--accumulate", accumulate, "--no-build-check", "--out", out
        timed(mpsearch("optimize", path, "--data", data, "--no-rescale", *flags), out.with_suffix(".log"))


def compare(name: str, backend_name: str) -> None:
    path, _, unseen = files(name)
    model, winners = load_model(path), {}
    for accumulate in ACCUMULATE:
        manifest = Manifest.load(RUNS / name / f"accumulate-{accumulate}" / "manifest.json")
        winners[f"`{accumulate}`"] = from_layers(model, manifest.layers), manifest.result.fp16_mac_share
    if (default := winners["`auto`"])[0].wide.any():
        winners["narrowed"] = default[0].with_wide(model.mask()), default[1]
    winners["FP32"] = model.all_fp32(), 0
    inputs = load_inputs(model, Options(backend=backend_name, data=unseen))
    samples, kernels = [inputs.samples.data[key].sample for key in inputs.samples.data.ids], inputs.platform.kernels
    expected = list(map(PlainSession(model).run, samples))
    emulators = Emulator(model, kernels), Emulator(model, Kernels(tf32=kernels.tf32))
    with temporary_backend(model, inputs.platform, inputs.settings) as backend:
        for label, (assignment, share) in winners.items():
            with closing(backend.build(assignment)) as engine:
                runs = [engine.run, *(partial(item.run, assignment, worst_case=True) for item in emulators)]
                errors = " | ".join(f"{worst_error(run, samples, expected):.2g}" for run in runs)
            print(
                f"| {name} | {backend_name} | {label} | {share:.1%} | {assignment.wide.sum()} | {errors} |", flush=True
            )


def main(names: list[str]) -> None:
    backends = working_backends()
    print("| Model | Backend | Assignment | FP16 multiply-adds | Wide | Measured | Emulated | Operands alone |")
    print("|---|---|---|--:|--:|--:|--:|--:|")
    for name in names or MODELS:
        search(name)
        for backend in backends:
            compare(name, backend)
