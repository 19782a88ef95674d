"""mpsearch beside its peers on the five real models."""

import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from convert import TOOLS
from environments import NAMES, ROOT, RUNS, exported, mpsearch, peer, timed
from scoring import Scorer

from mpsearch.rewrite.mixed import write_mixed

PEER_SECONDS = 600
SEARCHES = {
    "mpsearch": [],
    "mpsearch, --no-rescale": ["--no-rescale"],
}


def conversions(name: str, scorer: Scorer) -> Iterator[tuple[str, Path, float | None]]:
    """Each tool's file and seconds. Peers run once, and their files are kept; mpsearch runs afresh."""
    folder = RUNS / name
    folder.mkdir(parents=True, exist_ok=True)
    for number, (label, arguments) in enumerate(SEARCHES.items()):
        out = folder / f"mpsearch-{number}"
        shutil.rmtree(out, ignore_errors=True)
        command = mpsearch(
            "optimize", "--config", ROOT / "studies" / f"{name}.toml", "--out", out, "--no-build-check", *arguments
        )
        yield label, out / "mixed.onnx", timed(command, out.with_suffix(".log"))[1]
    for tool in TOOLS:
        path, record = folder / f"{tool}.onnx", folder / f"{tool}.json"
        if not record.exists():
            record.write_text(
                json.dumps(timed(peer(tool, exported(name), path), path.with_suffix(".log"), PEER_SECONDS))
            )
        yield tool, path, json.loads(record.read_text())[1]
    write_mixed(scorer.model, scorer.model.all_fp16(), folder / "plain.onnx")
    yield "plain FP16", folder / "plain.onnx", None


def build_check(name: str) -> str:
    """What the build check says of the winner for QPS, and how long it takes."""
    folder = RUNS / name
    timed(mpsearch("select", folder / "mpsearch-0"), log := folder / "build.log")
    return " ".join(
        re.findall(r"^(?:The build check took|TensorRT-RTX|Warning: Not built).*", log.read_text(), re.MULTILINE)
    )


def main(names: list[str]) -> None:
    for name in names or NAMES:
        scorer = Scorer(exported(name))
        fp32, fp16 = scorer.qps(scorer.model.mask()), scorer.qps(scorer.model.flexible)
        print(f"\n### {name}\n\nEstimated QPS on an L4: {fp32:,.0f} in FP32, {fp16:,.0f} in all-FP16.\n")
        print("| Tool | Error | FP16 multiply-adds | FP16 activations | Estimated QPS | Gain | Casts | Seconds |")
        print("|---|--:|--:|--:|--:|--:|--:|--:|")
        for label, path, seconds in conversions(name, scorer):
            took = "" if seconds is None else f"{seconds:.0f}"
            try:
                score = scorer.score(path)
            except Exception as error:  # A peer's file can be missing or broken in any way.
                print(
                    f"| {label} | {'ill-typed file' if path.exists() else 'no file'} | | | | | | {took} |", flush=True
                )
                path.with_suffix(".error").write_text(str(error))
                continue
            digits = 3 if 0.009 < score.error < 0.011 else 2
            verdict = f"{score.error:.{digits}g}" + ("" if score.error <= 0.01 else " (fails)")
            gain = (score.qps - fp32) / (fp16 - fp32)
            figures = f"{score.multiply_adds:.1%} | {score.activations:.1%} | {score.qps:,.1f} | {gain:.0%}"
            print(f"| {label} | {verdict} | {figures} | {score.casts} | {took} |", flush=True)
        print(f"\n{build_check(name)}", flush=True)
