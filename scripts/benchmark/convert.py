"""Converts one model with one peer. Runs in the peers' environment: convert.py TOOL MODEL_FOLDER OUTPUT."""

import importlib
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx


def autocast(folder: Path, **settings: object) -> onnx.ModelProto:
    from modelopt.onnx.autocast import convert_to_mixed_precision

    return convert_to_mixed_precision(str(folder / "model.onnx"), keep_io_types=True, providers=["cpu"], **settings)


def onnxconverter(folder: Path) -> onnx.ModelProto:
    """Its search takes one sample, and is given mpsearch's tolerance."""
    from onnxconverter_common.auto_mixed_precision import auto_convert_mixed_precision

    def close(expected: list[np.ndarray], actual: list[np.ndarray]) -> bool:
        return all(np.linalg.norm(a - b) <= 0.01 * np.linalg.norm(a) for a, b in zip(expected, actual, strict=True))

    feed = dict(np.load(folder / "search" / "0.npz"))
    return auto_convert_mixed_precision(onnx.load(folder / "model.onnx"), feed, close, keep_io_types=True)


def _samples(folder: Path) -> list[dict[str, np.ndarray]]:
    return [dict(np.load(path)) for path in sorted((folder / "search").glob("*.npz"))]


def modelopt_quantize(folder: Path, mode: str) -> onnx.ModelProto:
    """Leaves the other layers in FP32, which can only lower its error."""
    from modelopt.onnx.quantization import quantize

    samples = _samples(folder)
    with tempfile.TemporaryDirectory() as scratch:
        quantize(
            shutil.copy(folder / "model.onnx", scratch),  # it writes inferred shapes into the file that it is given
            mode,
            {name: np.concatenate([sample[name] for sample in samples]) for name in samples[0]},
            calibration_method="max",
            calibration_shapes=",".join(f"{n}:{'x'.join(map(str, array.shape))}" for n, array in samples[0].items()),
            calibration_eps=["cpu"],
            high_precision_dtype="fp32",
            output_path=(path := f"{scratch}/quantized.onnx"),
        )
        return onnx.load(path)


def nncf_accuracy_control(folder: Path, max_drop: float = 0.1) -> onnx.ModelProto:
    """Its metric is mpsearch's similarity on the worst sample.

    It writes unsigned activations, which TensorRT does not take, and refuses to be held to signed ones.
    """
    os.environ["NNCF_CI"] = "1"  # This turns its telemetry off.
    import nncf
    import onnxruntime

    model, samples = onnx.load(folder / "model.onnx"), _samples(folder)
    sessions: dict[int, tuple] = {}

    def run(candidate: onnx.ModelProto, sample: dict) -> np.ndarray:
        if id(candidate) not in sessions:
            sessions.clear()
            options = onnxruntime.SessionOptions()
            options.add_session_config_entry("session.disable_quant_qdq", "1")
            sessions[id(candidate)] = candidate, onnxruntime.InferenceSession(candidate.SerializeToString(), options)
        return sessions[id(candidate)][1].run(None, sample)[0]

    def similarity(candidate: onnx.ModelProto, items: list[tuple]) -> tuple[float, list[float]]:
        each = [float(1 - np.linalg.norm(run(candidate, x) - y) / np.linalg.norm(y)) for x, y in items]
        return min(each), each

    data = nncf.Dataset([(sample, run(model, sample)) for sample in samples], lambda item: item[0])
    kind = nncf.ModelType.TRANSFORMER if any(node.op_type == "Softmax" for node in model.graph.node) else None
    return nncf.quantize_with_accuracy_control(
        model,
        data,
        data,
        similarity,
        max_drop=max_drop,
        subset_size=len(samples),
        model_type=kind,
    )


QUANTIZERS = {
    "modelopt-int8": lambda folder: modelopt_quantize(folder, "int8"),
    "modelopt-fp8": lambda folder: modelopt_quantize(folder, "fp8"),
    "nncf": nncf_accuracy_control,
    "nncf-margin": lambda folder: nncf_accuracy_control(folder, 0.1 / 1.25),  # mpsearch's least margin
}
TOOLS = {
    "autocast": autocast,
    "autocast-data": lambda folder: autocast(folder, calibration_data=str(folder / "search")),
    "autocast-65504": lambda folder: autocast(folder, calibration_data=str(folder / "search"), data_max=65504),
    "onnxconverter": onnxconverter,
}

if __name__ == "__main__":
    if sys.argv[1].startswith("autocast"):
        importlib.import_module("modelopt.onnx.autocast")
    started = time.monotonic()
    onnx.save((TOOLS | QUANTIZERS)[sys.argv[1]](Path(sys.argv[2])), sys.argv[3])
    print(f"Seconds after the imports: {time.monotonic() - started:.2f}")
