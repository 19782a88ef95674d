"""INT8 and FP8 at a floor of 0.9, beside ModelOpt's `quantize` and NNCF's accuracy control."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
from emulation import worst_error
from environments import ROOT, RUNS, exported, mpsearch, peer, timed
from scoring import Scorer, element_types, round_honestly, run_all
from texts import distinct_rows
from winners import emulated

from mpsearch import Manifest
from mpsearch.backends.onnxruntime.cpu import PlainSession
from mpsearch.model.load import load_model
from tests.graphs import samples_in

FORMATS = {"resnet-50-64": ("int8",), "minilm-64": ("int8", "fp8"), "t5-small-encoder-64": ("int8", "fp8")}
PEERS = {
    "resnet-50-64": ("modelopt-int8", "nncf", "nncf-margin"),
    "minilm-64": ("modelopt-int8", "modelopt-fp8", "nncf"),
}
MODELS = tuple(FORMATS)
FLOOR = 0.9
PEER_SECONDS = 1200


def judged(scorer: Scorer, path: Path) -> str:
    """The share of the multiply-adds whose factors both come out of a pair, and the error on the unseen samples."""
    model = onnx.load(path)
    paired = {node.output[0] for node in model.graph.node if node.op_type == "DequantizeLinear"}
    for node in model.graph.node:
        if node.op_type in ("Reshape", "Transpose") and node.input[0] in paired:
            paired.add(node.output[0])
    names = {node.name for node in model.graph.node if paired.issuperset(node.input[:2])}
    share = scorer.work.shares(scorer.model.mask(n.position for n in scorer.model.nodes if n.name in names))
    round_honestly(model, element_types(model))
    error = max(
        np.linalg.norm(got - want) / np.linalg.norm(want)
        for expected, actual in zip(scorer.expected, run_all(model, scorer.unseen), strict=True)
        for want, got in zip(expected, actual, strict=True)
    )
    return f"{share.multiply_adds:.1%} | {error:.2g}" + " (fails)" * (not error <= 1 - FLOOR)


def search(name: str, precisions: str) -> tuple[Path, float]:
    """The search is timed as the peers are, with no build. `select` then adds the build check."""
    shutil.rmtree(out := RUNS / name / precisions.rpartition(",")[2], ignore_errors=True)
    flags = ["--config", ROOT / "studies" / f"{name}.toml", "--precisions", precisions, "--out", out]
    seconds = timed(mpsearch("optimize", *flags, "--no-build-check"), out.with_suffix(".log"))[1]
    timed(mpsearch("select", out), out.with_suffix(".build.log"))
    return out, seconds


def padded_on_the_left(sample: dict) -> dict:
    return {name: np.roll(values, (sample["attention_mask"] == 0).sum(), 1) for name, values in sample.items()}


def first_half_masked(sample: dict) -> dict:
    mask = sample["attention_mask"]
    return sample | {"attention_mask": mask * (np.arange(mask.shape[1]) >= mask.sum() // 2)}


def print_further(name: str) -> None:
    """The emulated errors of the 8-bit winners on many more sentences, on very short ones, and on other padding."""
    folder = exported(name)
    model, further = load_model(folder / "model.onnx"), samples_in(folder / "further")
    unseen, exact = samples_in(folder / "heldout") + further, PlainSession(model).run
    runs = [emulated(model.path, RUNS / name / item) for item in FORMATS[name]]
    print(
        f"\n| Inputs | Sentences |{''.join(f' {item}: median / worst | Below the floor |' for item in FORMATS[name])}"
    )
    for label, samples in {
        "As they are": unseen,
        "Cut to 3 tokens": distinct_rows(unseen, 3),
        "Padded on the left": list(map(padded_on_the_left, unseen)),
        "With the first half masked": list(map(first_half_masked, unseen)),
    }.items():
        expected, cells = list(map(exact, samples)), []
        for run in runs:
            errors = np.array([worst_error(run, [item], [want]) for item, want in zip(samples, expected, strict=True)])
            cells.append(f"{np.median(errors):.2g} / {errors.max():.2g} | {(errors > 1 - FLOOR).sum()}")
        print(f"| {label} | {len(samples)} | {' | '.join(cells)} |", flush=True)


def main(names: list[str]) -> None:
    for name in names or MODELS:
        scorer = Scorer(exported(name))
        print(f"\n### {name}\n")
        print("| Tool | 8-bit multiply-adds | Error | Validation | Estimated QPS on an L4 | Builds | Seconds |")
        print("|---|--:|--:|--:|--:|---|--:|")
        for precisions in ("fp32,fp16", *(f"fp32,fp16,{item}" for item in FORMATS[name])):
            out, seconds = search(name, precisions)
            result = Manifest.load(out / "manifest.json").result
            unseen = 1 - result.validation_similarity
            figures = f"{judged(scorer, out / 'mixed.onnx')} | {unseen:.2g} | {result.qps:,.1f} | {result.built}"
            print(f"| mpsearch, {precisions} | {figures} | {seconds:.0f} |", flush=True)
        for tool in PEERS.get(name, ()):
            path, record = RUNS / name / f"{tool}.onnx", RUNS / name / f"{tool}.json"
            if not record.exists():
                outcome = timed(peer(tool, exported(name), path), path.with_suffix(".log"), PEER_SECONDS)
                record.write_text(json.dumps(outcome))
            figures = judged(scorer, path) if path.exists() else "no file |"
            print(f"| {tool} | {figures} | | | | {json.loads(record.read_text())[1]:.0f} |", flush=True)
        if name == "minilm-64":
            print_further(name)
