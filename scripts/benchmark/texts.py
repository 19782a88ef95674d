"""The default winners for text, emulated on many more sentences than they were searched on, and on very short ones."""

import shutil

import numpy as np
from environments import ROOT, RUNS, exported, mpsearch, timed

from mpsearch import Manifest
from mpsearch.backends.emulation.backend import Emulator
from mpsearch.backends.onnxruntime.cpu import PlainSession
from mpsearch.cost.kernels import KERNELS
from mpsearch.model.layers import from_layers
from mpsearch.model.load import load_model
from mpsearch.similarity.metrics import relative_l2
from tests.graphs import samples_in

MODELS = "minilm", "t5-small-encoder"
FLOOR, WIDTH = 0.99, 48


def as_row(sample: dict, length: int = WIDTH) -> dict:
    """Truncates a text as a tokenizer does, which keeps the last token, and pads it on the right with 0."""
    used = np.flatnonzero(sample["attention_mask"][0])
    kept = np.append(used[:-1][: length - 1], used[-1])
    return {name: np.pad(values[:, kept], ((0, 0), (0, WIDTH - len(kept)))) for name, values in sample.items()}


def errors(exact, run, sample: dict) -> tuple[float, float]:
    """The error of the whole first output, and that of the positions that are not padding."""
    want, got = (next(iter(outputs.values())).astype(float) for outputs in (exact(sample), run(sample)))
    used = sample["attention_mask"] > 0
    return relative_l2(want, got), relative_l2(want[used], got[used])


def main(names: list[str]) -> None:
    print("| Model | Tokens at most | Texts | Median / worst | Below the floor | Without padded positions |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in names or MODELS:
        model, more = load_model(exported(name) / "model.onnx"), exported(f"{name}-64")
        shutil.rmtree(out := RUNS / name / "texts", ignore_errors=True)
        flags = "--config", ROOT / "studies" / f"{name}.toml", "--no-build-check", "--out", out
        timed(mpsearch("optimize", *flags), out.with_suffix(".log"))
        winner = from_layers(model, Manifest.load(out / "manifest.json").layers)
        exact, run = PlainSession(model).run, Emulator(model, KERNELS["tensorrt"]).runner(winner)
        sentences = samples_in(more / "heldout") + samples_in(more / "further")
        for length in (WIDTH, 6, 4, 3):
            rows = {row["input_ids"].tobytes(): row for row in (as_row(sample, length) for sample in sentences)}
            found = np.array([errors(exact, run, row) for row in rows.values()])
            below, whole = (~(found <= 1 - FLOOR)).sum(0), found[:, 0]
            spread = f"{np.median(whole):.2g} / {whole.max():.2g}"
            print(f"| {name} | {length} | {len(rows)} | {spread} | {below[0]} | {below[1]} |", flush=True)
