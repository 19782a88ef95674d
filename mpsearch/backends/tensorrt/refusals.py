"""Nodes whose schema allows FP16, but that TensorRT's parser or onnx.checker refuses in it.

`scripts/node_tests.py --tensorrt` finds them. They are guarded and not locked, so that manifests that have them
in FP16 still apply, and `--fp16` can overrule the list for another runtime.
"""

from mpsearch.model.graph import Model, Node
from mpsearch.model.protos import is_standard
from mpsearch.records.reasons import Cause, Reason

_SEQUENCE_LENS = 4
"""The slot of that input in LSTM, GRU and RNN."""


def refused_nodes(model: Model) -> dict[int, Reason]:
    """The reason for each, by position."""
    return {
        node.position: Cause.BUILD(complaint=why) for node in model.nodes if node.flexible and (why := _refusal(node))
    }


def _refusal(node: Node) -> str | None:
    if is_standard(node.proto, "LSTM", "GRU", "RNN") and any(node.proto.input[_SEQUENCE_LENS : _SEQUENCE_LENS + 1]):
        return f"TensorRT parses {node.op_type} with sequence_lens only in FP32"
    if is_standard(node.proto, "MeanVarianceNormalization"):
        return "TensorRT and onnx.checker take MeanVarianceNormalization only in FP32"
    if is_standard(node.proto, "Celu"):
        return "TensorRT parses Celu only in FP32"
    if is_standard(node.proto, "TensorScatter"):
        return "TensorRT updates a cache in place, so no Cast may stand before TensorScatter"
    return None
