"""Peak memory: with a model over 2 GB, and with many samples."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from environments import RUNS, mpsearch
from onnx import TensorProto, helper
from speed import measured

from mpsearch.model.weights import make_stub
from tests import cases

WIDTH, LAYERS = 4096, 36


def write_large_model(folder: Path) -> float:
    """A chain of MatMul and Tanh, written a weight at a time. Returns its size in GB."""
    rng, nodes, weights = np.random.default_rng(0), [], []
    with (folder / "weights.bin").open("wb") as file:
        for layer in range(LAYERS):
            weights.append(TensorProto(name=f"w{layer}", data_type=TensorProto.FLOAT, dims=[WIDTH, WIDTH]))
            make_stub(weights[-1], "weights.bin", offset=file.tell(), length=4 * WIDTH**2)
            (rng.standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5).tofile(file)
            nodes.append(helper.make_node("MatMul", [f"x{layer}", f"w{layer}"], [f"m{layer}"]))
            nodes.append(helper.make_node("Tanh", [f"m{layer}"], [f"x{layer + 1}"]))
    first, last = ([helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, [1, 4, WIDTH])] for n in (0, LAYERS))
    graph = helper.make_graph(nodes, "large", first, last, weights)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), folder / "model.onnx"
    )
    return (folder / "weights.bin").stat().st_size / 1e9


def main() -> None:
    RUNS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=RUNS) as name:
        folder = Path(name)
        size, model, out = write_large_model(folder), folder / "model.onnx", folder / "out"
        for command in (
            ("optimize", model, "--backend=emulate", "--no-build-check", "--out", out),
            ("apply", out / "manifest.json", model, "-o", folder / "mixed.onnx"),
        ):
            took, peak = measured(mpsearch(*command))
            print(
                f"{command[0]}, {size:.2f} GB model: {took:.0f} s, peak {peak:.2f} GB ({peak / size:.1f}x)", flush=True
            )
        onnx.checker.check_model(folder / "mixed.onnx", full_check=True)

        cases.write("large_sum", folder, 0)
        peaks = {}
        for count in (10, 1000):
            np.save(folder / "x.npy", np.random.default_rng(0).standard_normal((count, 1, 3, 96, 96), np.float32))
            arguments = (
                "--data",
                folder / "x.npy",
                "--backend=emulate",
                "--no-build-check",
                "--out",
                folder / str(count),
            )
            peaks[count] = measured(mpsearch("optimize", model, *arguments))[1]
        own = 990 * (3 + 8) * 96 * 96 * 4 / 1e9
        print(f"990 more samples: {peaks[1000] - peaks[10]:.2f} GB more; their inputs and outputs are {own:.2f} GB")
