"""Pretrained models with no flag but --data, each on two sets of samples. Finished rows are kept, and not run again.

A name may end in /a or /b for one set. Delete a row's folder under studies/benchmark/zoo to run it again.
"""

import json
import resource
import shutil
import subprocess

import pandas as pd
from environments import HERE, RUNS, python_for, timed
from environments import MODELS as EXPORTS
from environments import mpsearch as command

import mpsearch
from mpsearch.data.samples import show_shapes

MODELS = """minilm e5-small mpnet-base reranker sst2 t5-small-encoder flan-t5-small distilgpt2 gpt2 resnet-50 vit-base
    dinov2-small detr ocr-segmenter ocr-reader wav2vec2-base""".split()  # noqa: SIM905
CASES = [f"{name}/{part}" for name in MODELS for part in "ab"]


def cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure(name: str, part: str) -> dict:
    folder, out = EXPORTS / "zoo" / name, RUNS / "zoo" / name / part
    if not (folder / "further" / "99.npz").exists():
        subprocess.run([python_for("export"), HERE / "export_zoo.py", folder.parent, name], check=True)
    shutil.rmtree(out, ignore_errors=True)
    model, started = folder / "model.onnx", cpu_seconds()
    timed(command("optimize", model, "--data", folder / part, "--out", out), out.with_suffix(".log"))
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
    for case in (case for name in names or MODELS for case in CASES if name in (case, case[:-2])):
        if not (kept := RUNS / "zoo" / case / "row.json").exists():
            row = measure(*case.split("/"))
            kept.write_text(json.dumps(row))
        rows.append(json.loads(kept.read_text()))
    table = pd.DataFrame(rows)
    beyond = table.query("status == 'passed' and further_failures > bound * further")
    print(table.to_string(index=False, float_format="%.3f"))
    print(f"The median gain is {table.gain.median():.1%}. {len(beyond)} rows that have passed exceed their bound.")
