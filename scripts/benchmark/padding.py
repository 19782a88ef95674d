"""Batches of padded text, searched with the default metric and with `unpadded`."""

import shutil

import numpy as np
from environments import RUNS, exported, mpsearch, timed
from winners import emulated, errors

from mpsearch import Manifest
from mpsearch.backends.onnxruntime.cpu import PlainSession
from mpsearch.model.load import load_model
from tests.graphs import samples_in

MODELS = "e5-small", "distilgpt2-prefill"


def main(names: list[str]) -> None:
    print("| Model | Metric | FP16 multiply-adds / activations | Estimated QPS on an L4 | Error: whole | Used |")
    print("|---|---|--:|--:|--:|--:|")
    for name in names or MODELS:
        model = (folder := exported(name)) / "model.onnx"
        exact = PlainSession(load_model(model)).run
        for metric in ("auto", "unpadded"):
            shutil.rmtree(out := RUNS / name / metric, ignore_errors=True)
            flags = "--data", folder / "search", "--metric", metric, "--backend=emulate", "--out", out
            timed(mpsearch("optimize", model, *flags), out.with_suffix(".log"))
            result, run = Manifest.load(out / "manifest.json").result, emulated(model, out)
            whole, used = np.max([errors(exact, run, sample) for sample in samples_in(folder / "heldout")], axis=0)
            shares = f"{result.fp16_mac_share:.1%} / {result.fp16_activation_share:.1%}"
            print(f"| {name} | `{metric}` | {shares} | {result.qps:,.0f} | {whole:.2g} | {used:.2g} |", flush=True)
