"""wav2vec2, whose faults are of rounding, on short clips: the front and the winner for three splits of the samples."""

import re
import shutil

import numpy as np
import pandas as pd
from environments import RUNS, exported, mpsearch, timed
from scoring import Scorer

from mpsearch import Manifest

CLIP = 24_000
"""1.5 s at 16 kHz."""
SEEDS = range(3)


def main() -> None:
    source, clips = exported("wav2vec2-base"), []
    for path in (*sorted(source.glob("search/*.npz")), *sorted(source.glob("heldout/*.npz"))):
        sound = np.load(path)["input_values"][:, :CLIP]
        clips.append((sound - sound.mean()) / sound.std())
    print(
        "| Split | Exit status | Front | FP16 multiply-adds | Unseen error | Validation | Estimated QPS | Rare errors |"
    )
    print("|--:|--:|--:|--:|--:|--:|--:|--:|")
    for seed in SEEDS:
        shutil.rmtree(folder := RUNS / f"wav2vec2-split-{seed}", ignore_errors=True)
        order = np.random.default_rng(seed).permutation(len(clips))
        for part, indices in zip(("search", "heldout"), np.split(order, 2), strict=True):
            (folder / part).mkdir(parents=True)
            for number, index in enumerate(indices):
                np.savez(folder / part / f"{number}.npz", input_values=clips[index])
        (folder / "model.onnx").symlink_to(source / "model.onnx")
        flags = "--data", folder / "search", "--validate-data", folder / "heldout", "--out", folder / "out"
        command = mpsearch("optimize", folder / "model.onnx", "--backend=emulate", "--no-build-check", *flags)
        status, _ = timed(command, folder / "search.log")
        score, front = Scorer(folder).score(folder / "out/mixed.onnx"), pd.read_csv(folder / "out/pareto.csv")
        result = Manifest.load(folder / "out/manifest.json").result
        validation = 1 - result.validation_similarity
        rare = re.search(r"(\d+ of \d+) shifted", (folder / "search.log").read_text())
        figures = f"{score.multiply_adds:.1%} | {score.error:.2g} | {validation:.2g} | {result.qps:,.0f}"
        print(f"| {seed} | {status} | {front.on_front.sum()} | {figures} | {rare[1] if rare else 'none'} |", flush=True)
