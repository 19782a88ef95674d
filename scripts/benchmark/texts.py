"""The default winners for text, emulated on many more sentences than they were searched on, and on very short ones."""

import shutil

import numpy as np
from environments import ROOT, RUNS, exported, mpsearch, timed
from winners import emulated, errors

from mpsearch.backends.onnxruntime.cpu import PlainSession
from mpsearch.model.load import load_model
from tests.graphs import samples_in

MODELS = "minilm", "t5-small-encoder"
FLOOR, WIDTH = 0.99, 48
LENGTHS = WIDTH, 6, 4, 3


def as_row(sample: dict, length: int = WIDTH) -> dict:
    """Truncates a text as a tokenizer does, which keeps the last token, and pads it on the right with 0."""
    used = np.flatnonzero(sample["attention_mask"][0])
    kept = np.append(used[:-1][: length - 1], used[-1])
    return {name: np.pad(values[:, kept], ((0, 0), (0, WIDTH - len(kept)))) for name, values in sample.items()}


def distinct_rows(samples: list[dict], length: int = WIDTH) -> list[dict]:
    return list({row["input_ids"].tobytes(): row for row in (as_row(sample, length) for sample in samples)}.values())


def more_sentences(name: str) -> list[dict]:
    folder = exported(f"{name}-64")
    return samples_in(folder / "heldout") + samples_in(folder / "further")


def main(names: list[str]) -> None:
    print("| Model | Tokens at most | Texts | Median / worst | Below the floor | Without padded positions |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in names or MODELS:
        model, sentences = load_model(exported(name) / "model.onnx"), more_sentences(name)
        shutil.rmtree(out := RUNS / name / "texts", ignore_errors=True)
        flags = "--config", ROOT / "studies" / f"{name}.toml", "--no-build-check", "--out", out
        timed(mpsearch("optimize", *flags), out.with_suffix(".log"))
        exact, run = PlainSession(model).run, emulated(model.path, out)
        for length in LENGTHS:
            rows = distinct_rows(sentences, length)
            found = np.array([errors(exact, run, row) for row in rows])
            below, whole = (~(found <= 1 - FLOOR)).sum(0), found[:, 0]
            spread = f"{np.median(whole):.2g} / {whole.max():.2g}"
            print(f"| {name} | {length} | {len(rows)} | {spread} | {below[0]} | {below[1]} |", flush=True)
