"""The facts about a model that `mpsearch inspect` shows."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx

from mpsearch.backends.tensorrt.refusals import refused_nodes
from mpsearch.cost.work import Work
from mpsearch.model.graph import Model
from mpsearch.model.protos import opsets
from mpsearch.observe.guards import Guards
from mpsearch.observe.reference import Peak
from mpsearch.records.formats import FP16, FP32
from mpsearch.records.reasons import Reason
from mpsearch.records.signature import show_shape

_MOST = 10


@dataclass(frozen=True)
class OpTypeRow:
    op_type: str
    nodes: int
    multiply_add_share: float
    activation_share: float


@dataclass(frozen=True)
class Summary:
    nodes: int
    flexible: int
    opsets: dict[str, int]
    weight_bytes: int
    inputs: dict[str, str]
    outputs: dict[str, str]
    multiply_adds: float
    op_types: list[OpTypeRow]
    heaviest: dict[str, float]
    """The nodes with the most multiply-adds, with their share."""
    out_of_range: dict[str, str]
    never_fp16: dict[str, list[str]]
    """Node names by reason."""
    largest: dict[str, float]
    """The tensors nearest to overflow; empty without data."""


def summarize_model(model: Model, work: Work, peaks: Mapping[str, Peak]) -> Summary:
    graph, total = model.proto.graph, work.multiply_adds.sum() or 1
    names, labels = np.unique([node.op_type for node in model.nodes], return_inverse=True)
    shares = (
        np.bincount(labels, part / (part.sum() or 1), len(names)) for part in (work.multiply_adds, work.activations)
    )
    counts = Counter(node.op_type for node in model.nodes)
    rows = [OpTypeRow(str(name), counts[name], *map(float, pair)) for name, *pair in zip(names, *shares, strict=True)]
    never: dict[str, list[str]] = {}
    guarded: dict[int, Reason | str] = dict.fromkeys(
        Guards(model, model.outputs).held, "computes an index, a count, a shape or a scale"
    )
    guarded |= refused_nodes(model)
    for node in model.nodes:
        if node.fixed is FP32 or node.position in guarded:
            never.setdefault(str(node.lock or guarded[node.position]), []).append(node.name)
    heaviest = [
        position for position in np.argsort(-work.multiply_adds, kind="stable")[:5] if work.multiply_adds[position]
    ]
    largest = sorted(peaks, key=lambda name: -peaks[name].magnitude)[:_MOST]
    return Summary(
        nodes=len(model.nodes),
        flexible=int(model.flexible.sum()),
        opsets={domain or "ai.onnx": version for domain, version in opsets(model.proto).items()},
        weight_bytes=sum(array.nbytes for array in model.constants.values()),
        inputs={info.name: _describe(info) for info in graph.input if info.name not in model.constants},
        outputs={info.name: _describe(info) for info in graph.output},
        multiply_adds=float(work.multiply_adds.sum()),
        op_types=sorted(rows, key=lambda row: (-row.multiply_add_share - row.activation_share, -row.nodes)),
        heaviest={model.nodes[position].name: float(work.multiply_adds[position] / total) for position in heaviest},
        out_of_range=model.out_of_range(FP16),
        never_fp16=never,
        largest={name: peaks[name].magnitude for name in largest},
    )


def _describe(info: onnx.ValueInfoProto) -> str:
    tensor = info.type.tensor_type
    if not tensor.elem_type:
        return str(info.type.WhichOneof("value")).removesuffix("_type")
    dims = [dim.dim_value if dim.HasField("dim_value") else dim.dim_param or "?" for dim in tensor.shape.dim]
    shape = f"[{', '.join(map(str, dims))}]" if tensor.HasField("shape") else show_shape(None)
    return f"{onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)} {shape}"
