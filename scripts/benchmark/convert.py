"""Converts one model with one peer. Runs in the peers' environment: convert.py TOOL MODEL_FOLDER OUTPUT."""

import sys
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


TOOLS = {
    "autocast": autocast,
    "autocast-data": lambda folder: autocast(folder, calibration_data=str(folder / "search")),
    "autocast-65504": lambda folder: autocast(folder, calibration_data=str(folder / "search"), data_max=65504),
    "onnxconverter": onnxconverter,
}

if __name__ == "__main__":
    onnx.save(TOOLS[sys.argv[1]](Path(sys.argv[2])), sys.argv[3])
