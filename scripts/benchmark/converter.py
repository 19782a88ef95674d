"""The time of the whole command beside that of one AutoCast conversion without its imports, on the same 8 samples."""

import re
import shutil
import statistics
from pathlib import Path

import zoo
from environments import RUNS, exported, mpsearch, peer, timed

MODELS = "resnet-50", "minilm", "t5-small-encoder", "flan-t5-small"
CASES = [f"zoo/{name}" for name in zoo.MODELS]


def with_eight_samples(name: str) -> Path:
    """Returns a folder that has the model and its samples where `convert.py` looks for them."""
    if name not in CASES:
        return exported(name)
    source, folder = zoo.exported(Path(name).name), RUNS / "converter" / name / "given"
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "search").mkdir(parents=True)
    (folder / "model.onnx").hardlink_to(source / "model.onnx")
    for number in range(8):
        shutil.copy(source / "a" / f"{number}.npz", folder / "search")
    return folder


def main(names: list[str]) -> None:
    ratios = []
    print("| Model | mpsearch | AutoCast | Ratio |\n|---|--:|--:|--:|")
    for name in names or MODELS:
        folder, runs = with_eight_samples(name), RUNS / "converter" / name
        shutil.rmtree(out := runs / "out", ignore_errors=True)
        arguments = "--data", folder / "search", "--no-build-check", "--out", out
        status, ours = timed(mpsearch("optimize", folder / "model.onnx", *arguments), log := runs / "mpsearch.log")
        if status:
            raise SystemExit(f"mpsearch ended with status {status}. See {log}.")
        timed(peer("autocast-data", folder, runs / "autocast.onnx"), log := runs / "autocast.log")
        if found := re.search(r"Seconds after the imports: (.*)", log.read_text()):
            ratios.append(ours / (theirs := float(found[1])))
        print(
            f"| {name} | {ours:.1f} s | " + (f"{theirs:.1f} s | {ratios[-1]:.2f} |" if found else "no file | |"),
            flush=True,
        )
    if ratios:
        print(f"\nThe geometric mean of the ratios is {statistics.geometric_mean(ratios):.2f}.")
