"""Scores any tool's mixed ONNX file in one way. The error comes from the file alone, without mpsearch's emulator."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from mpsearch.cost.cards import find_card
from mpsearch.cost.kernels import KERNELS
from mpsearch.cost.roofline import roofline
from mpsearch.cost.work import measure_work
from mpsearch.data.samples import load_samples
from mpsearch.model.inputs import input_specs
from mpsearch.model.load import load_model
from mpsearch.observe.reference import observed_shapes, open_cpu
from mpsearch.records.assignment import Assignment
from mpsearch.records.formats import Mask
from mpsearch.records.options import Options

HALF = TensorProto.FLOAT16


@dataclass(frozen=True)
class Score:
    error: float
    """The worst relative L2 on the unseen samples."""
    multiply_adds: float
    activations: float
    qps: float
    """Estimated for an L4."""
    casts: int


def element_types(model: onnx.ModelProto) -> dict[str, int]:
    """Raises if the file is ill-typed."""
    del model.graph.value_info[:]
    graph = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph
    types = {info.name: info.type.tensor_type.elem_type for info in (*graph.input, *graph.value_info, *graph.output)}
    return types | {tensor.name: tensor.data_type for tensor in graph.initializer}


def round_honestly(model: onnx.ModelProto, types: dict[str, int]) -> None:
    """Makes a flat graph FP32, with each FP16 tensor rounded through a pair of Casts."""

    def widen(tensor: TensorProto) -> None:
        if tensor.data_type == HALF:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))

    nodes = []
    for tensor in model.graph.initializer:
        widen(tensor)
    for node in model.graph.node:
        for item in node.attribute:
            if item.HasField("t"):
                widen(item.t)
            if node.op_type == "Cast" and item.name == "to" and item.i == HALF:
                item.i = TensorProto.FLOAT
        nodes.append(node)
        for slot, name in enumerate(node.output):
            if types.get(name) == HALF:
                node.output[slot] = f"{name}:exact"
                nodes.append(helper.make_node("Cast", [f"{name}:exact"], [f"{name}:half"], to=HALF))
                nodes.append(helper.make_node("Cast", [f"{name}:half"], [name], to=TensorProto.FLOAT))
    del model.graph.node[:]
    model.graph.node.extend(nodes)


def run_all(model: onnx.ModelProto, samples: list[dict]) -> list[list[np.ndarray]]:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return [session.run(None, sample) for sample in samples]


class Scorer:
    """For a folder with model.onnx, search/ and heldout/."""

    def __init__(self, folder: Path) -> None:
        self.model = load_model(folder / "model.onnx")
        timing = load_samples(input_specs(self.model), Options(data=folder / "search")).timing
        self.work = measure_work(self.model, observed_shapes(open_cpu(self.model, ()), timing))
        self.cost = roofline(self.model, self.work, find_card("L4"), KERNELS["tensorrt"])
        self.unseen = [dict(np.load(path)) for path in sorted((folder / "heldout").glob("*.npz"))]
        self.expected = run_all(onnx.load(folder / "model.onnx"), self.unseen)

    def qps(self, fp16: Mask, wide: Mask | None = None) -> float:
        return 1 / self.cost.total(Assignment.of(fp16).with_wide(self.model.mask() if wide is None else wide))

    def score(self, path: Path) -> Score:
        mixed = onnx.load(path)
        types = element_types(mixed)
        wide, casts = self._wide(mixed, types), sum(node.op_type == "Cast" for node in mixed.graph.node)
        fp16 = self._assignment(mixed, types) | wide
        round_honestly(mixed, types)
        errors = [
            np.linalg.norm(got.astype(float) - want) / np.linalg.norm(want.astype(float))
            for expected, actual in zip(self.expected, run_all(mixed, self.unseen), strict=True)
            for want, got in zip(expected, actual, strict=True)
        ]
        shares = self.work.shares(fp16)
        error = float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())
        return Score(error, shares.multiply_adds, shares.activations, self.qps(fp16, wide), casts)

    def _wide(self, mixed: onnx.ModelProto, types: dict[str, int]) -> Mask:
        """The products and sums with Casts from FP16 before them and only one to FP16 after, which TensorRT fuses."""
        casts = [node for node in mixed.graph.node if node.op_type == "Cast"]
        raised = {node.output[0] for node in casts if types.get(node.input[0]) == HALF}
        lowered = {node.input[0] for node in casts if types.get(node.output[0]) == HALF}
        lowered -= {name for node in mixed.graph.node if node.op_type != "Cast" for name in node.input}
        names = [
            node.name
            for node in mixed.graph.node
            if lowered.issuperset(node.output)
            and raised.issuperset(name for name in node.input if types.get(name) == TensorProto.FLOAT)
        ]
        known = self.model.by_name
        return self.model.mask(known[name].position for name in names if name in known) & self.model.can_widen

    def _assignment(self, mixed: onnx.ModelProto, types: dict[str, int]) -> Mask:
        """The file's precisions on the original nodes. One that a tool fused away takes that of its reader."""
        model, fp16 = self.model, self.model.mask()
        kept = {node.name: node for node in mixed.graph.node}
        for node in reversed(model.nodes):
            if twin := kept.get(node.name):
                floats = [types[n] for n in (*twin.output, *twin.input) if types.get(n) in (TensorProto.FLOAT, HALF)]
                fp16[node.position] = floats[:1] == [HALF]
            elif name := next((name for name in node.writes if name in model.readers), None):
                fp16[node.position] = fp16[[reader.position for reader in model.readers[name] if reader.flexible]].all()
        return fp16 & model.flexible
