"""The demo's model: LSTM, attention and convolutions, with a residual stream too large for its norms in FP16."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from mpsearch.model.builder import GraphBuilder, Operand
from mpsearch.model.protos import Namer
from mpsearch.records.errors import InputError
from mpsearch.system.files import write_atomically

BATCH, STEPS, FEATURES, WIDTH, HEADS, CLASSES, SAMPLES = 16, 16, 40, 384, 6, 32, 4
_OUTLIER_GAIN = 400.0
"""Trained transformers grow a few huge channels in the same way."""


class _Builder(GraphBuilder):
    """Names each node after its block, as exporters do."""

    def __init__(self) -> None:
        super().__init__(Namer(()), {})
        self.rng, self.block, self.proto.name = np.random.default_rng(0), "", "demo"

    def op(self, op_type: str, *operands: Operand, **attributes: Any) -> str:
        name = f"/{self.block}/{op_type}_{len(self.proto.node)}"
        reads = (self._named(item, f"{name}.weight{slot}") for slot, item in enumerate(operands))
        super().op(op_type, *reads, name=name, **attributes)
        self.proto.node[-1].output[0] = f"{name}.out"
        return f"{name}.out"

    def _named(self, operand: Operand, name: str) -> str:
        if isinstance(operand, str):
            return operand
        values = np.asarray(operand, "i8" if isinstance(operand, list) else "f")
        self._constants[name] = numpy_helper.from_array(values, name)
        return name

    def weight(self, *shape: int, fan_in: int) -> Any:
        return self.rng.standard_normal(shape) / fan_in**0.5

    def linear(self, x: str, rows: int = WIDTH, columns: int = WIDTH, gain: Any = 1.0) -> str:
        return self.op("MatMul", x, self.weight(rows, columns, fan_in=rows) * gain)

    def norm(self, x: str) -> str:
        mean_square = self.op("ReduceMean", self.op("Mul", x, x), axes=[-1])
        return self.op("Div", x, self.op("Sqrt", self.op("Add", mean_square, 1e-5)))

    def convolutions(self, x: str) -> str:
        self.block = "cnn"
        x = self.op("Transpose", x, perm=[0, 2, 1])
        for channels in (FEATURES, WIDTH, WIDTH):
            x = self.op(
                "Relu", self.op("Conv", x, 1.4 * self.weight(WIDTH, channels, 3, fan_in=3 * channels), pads=[1, 1])
            )
        return x

    def lstm(self, x: str) -> str:
        self.block = "lstm"
        matrices = [self.weight(1, 4 * WIDTH, WIDTH, fan_in=WIDTH) for _ in range(2)]
        states = self.op("LSTM", self.op("Transpose", x, perm=[2, 0, 1]), *matrices, hidden_size=WIDTH)
        return self.op("Transpose", self.op("Squeeze", states, [1]), perm=[1, 0, 2])

    def attention(self, x: str) -> str:
        self.block = "attention"
        normed = self.norm(x)
        query, key, value = (
            self.op("Transpose", self.op("Reshape", self.linear(normed), [0, 0, HEADS, -1]), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        weights = self.op("Softmax", self.op("Mul", self.op("MatMul", query, key), (HEADS / WIDTH) ** 0.5))
        mixed = self.op("Transpose", self.op("MatMul", weights, value), perm=[0, 2, 1, 3])
        return self.op("Add", x, self.linear(self.op("Reshape", mixed, [0, 0, WIDTH])))

    def feed_forward(self, x: str) -> str:
        self.block = "feed_forward"
        hidden = self.op("Relu", self.linear(self.norm(x), WIDTH, 4 * WIDTH))
        gain = np.where(np.arange(WIDTH) % 48 == 0, _OUTLIER_GAIN, 1.0)
        return self.op("Add", x, self.linear(hidden, 4 * WIDTH, WIDTH, gain))

    def head(self, x: str) -> None:
        self.block = "head"
        self.linear(self.norm(x), WIDTH, CLASSES)
        self.proto.node[-1].output[0] = "logits"


def demo_model() -> onnx.ModelProto:
    net = _Builder()
    net.head(net.feed_forward(net.attention(net.lstm(net.convolutions("features")))))
    return net.model({"features": (BATCH, STEPS, FEATURES)}, {"logits": (BATCH, STEPS, CLASSES)})


def write_demo(folder: Path) -> list[Path]:
    """Writes the model, its samples and others to check on, and returns their paths. It overwrites no other file."""
    contents, rng = {folder / "demo.onnx": demo_model().SerializeToString()}, np.random.default_rng(1)
    for name, count in (("demo_samples.npy", SAMPLES), ("demo_unseen.npy", 2 * SAMPLES)):
        np.save(samples := io.BytesIO(), rng.standard_normal((count, BATCH, STEPS, FEATURES), np.float32))
        contents[folder / name] = samples.getvalue()
    for path, content in contents.items():
        if path.exists() and path.read_bytes() != content:
            raise InputError(f"{path} is not the demo's file, and will not be overwritten. Choose another --out.")
    for path, content in contents.items():
        write_atomically(path, content)
    return list(contents)
