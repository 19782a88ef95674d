"""Pretrained models with no flag but --data, each on two sets of samples. Finished rows are kept, and not run again.

A name may end in /a or /b for one set, in /eight-1 to /eight-3 for 8 samples, or in /rate for 64 with a failure rate of
25%. Delete a row's folder under studies/benchmark/zoo to run it again.
"""

import json
import resource
import shutil
import subprocess
from pathlib import Path

import pandas as pd
from environments import HERE, RUNS, python_for, timed
from environments import MODELS as EXPORTS
from environments import mpsearch as command

import mpsearch
from mpsearch.data.samples import show_shapes

MODELS = """minilm e5-small mpnet-base reranker sst2 t5-small-encoder flan-t5-small distilgpt2 gpt2 resnet-50 vit-base
    dinov2-small detr ocr-segmenter ocr-reader wav2vec2-base""".split()  # noqa: SIM905
PARTS = {f"eight-{n + 1}": (range(8 * n, 8 * n + 8), ()) for n in range(3)}
PARTS["rate"] = range(64), ("--max-failure-rate", "25%")
"""Some of the samples of set a, with flags."""
CASES = [f"{name}/{part}" for name in MODELS for part in ("a", "b", *PARTS)]


def cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def exported(name: str) -> Path:
    folder = EXPORTS / "zoo" / name
    if not (folder / "further" / "99.npz").exists():
        subprocess.run([python_for("export"), HERE / "export_zoo.py", folder.parent, name], check=True)
    return folder


def measure(name: str, part: str) -> dict:
    folder, out = exported(name), RUNS / "zoo" / name / part
    shutil.rmtree(out, ignore_errors=True)
    model, started = folder / "model.onnx", cpu_seconds()
    numbers, flags = PARTS.get(part, ((), ()))
    data = [f"--data={folder}/a/{number}.npz" for number in numbers] or [f"--data={folder / part}"]
    timed(command("optimize", model, *data, *flags, "--out", out), out.with_suffix(".log"))
    seconds, manifest = cpu_seconds() - started, mpsearch.Manifest.load(out / "manifest.json")
    result, shapes = manifest.result, show_shapes({key: item.opt for key, item in manifest.build.shapes.items()})
    # The manifest's own baselines are mended, and may have TF32 off.
    fp32, fp16 = (item.qps for item in mpsearch.estimate(model, shapes=shapes.replace(" ", "")).precisions.values())
    further = mpsearch.verify(manifest, model, data=folder / "further", backend="emulate").evidence
    return {
        "model": name,
        "set": part,
        "status": result.status,
        "gain": (result.qps - fp32) / (fp16 - fp32),
        "all_fp16_speedup": fp16 / fp32,
        "fp16_mac_share": result.fp16_mac_share,
        "mends": " ".join(key for key in ("centred", "exponents") if getattr(manifest, key)),
        "bound": result.evidence.failure_rate,
        "further": further.unseen,
        "further_failures": further.failures,
        "cpu_seconds": round(seconds),
    }


def main(names: list[str]) -> None:
    rows = []
    for case in (case for name in names or MODELS for case in ([name] if "/" in name else [f"{name}/a", f"{name}/b"])):
        if not (kept := RUNS / "zoo" / case / "row.json").exists():
            row = measure(*case.split("/"))
            kept.write_text(json.dumps(row))
        rows.append(json.loads(kept.read_text()))
    table = pd.DataFrame(rows).astype({"bound": float})
    beyond = table.query("status == 'passed' and further_failures > bound * further")
    print(table.to_string(index=False, float_format="%.3f"))
    print(f"The median gain is {table.gain.median():.1%}. {len(beyond)} rows that have passed exceed their bound.")
