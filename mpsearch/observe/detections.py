"""Finds which boxes of a detector are near a threshold or a tie, by running its last nodes with every choice tipped.

The choices get their operands with a little noise, and all else stays exact. So each run gives rows that FP32 itself
computes, whatever the export does around its NonMaxSuppression: filters, a top k, classes, sorting or padding.
"""

import copy
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import onnx
from onnx import TensorProto, helper

from mpsearch.backends.onnxruntime.cpu import CpuSession
from mpsearch.model.flow import reachable, reversed_links
from mpsearch.model.graph import Model, Node
from mpsearch.model.kinds import COMPARISONS, Kind
from mpsearch.model.protos import Namer, all_graphs, is_standard, opsets, replace_nodes
from mpsearch.observe.on_demand import operands_of
from mpsearch.records.errors import CandidateError
from mpsearch.records.signature import Outputs
from mpsearch.similarity.detections import Detections, pool_detections
from mpsearch.similarity.rows import NEAR_TIE

NMS = "NonMaxSuppression"
_TIPPED_SLOTS = {NMS: (1, 3), **dict.fromkeys(("ArgMax", "ArgMin", "TopK", *COMPARISONS - {"Equal"}), (0,))}
_NOISE = 3 * NEAR_TIE
"""Single scores are off by this share where all together are within the usual error."""
_RUNS = 32


class Detector:
    """An NMS counts only if no product follows it. One that proposes regions for a second stage is a router."""

    def __init__(self, model: Model, learned: set[str]) -> None:
        self._model, self.choices, self.outputs, self.reads = model, set[Node](), list[str](), list[str]()
        if not any(node.op_type == NMS for node in model.nodes) or opsets(model.proto).get("", 0) < 11:
            return
        links = {name: node.reads for name, node in model.writer.items()}
        early = reachable((name for node in model.nodes if node.kind is Kind.HEAVY for name in node.reads), links)
        late = (node for node in model.nodes if model.runs(node) and early.isdisjoint(node.writes))
        found = [n for n in late if is_standard(n.proto, *_TIPPED_SLOTS) and learned.intersection(n.reads)]
        kept, users = [node.writes[0] for node in found if node.op_type == NMS], reversed_links(links)
        behind = reachable(kept, users)
        related = behind | reachable(kept, links)
        # A choice that other outputs depend on too is not the detector's own.
        related -= reachable((name for name in model.compared if name not in behind), links)
        self.choices = {node for node in found if related.intersection(node.writes)}
        self.outputs = [name for name in model.compared if name in behind and model.dtypes.get(name, 0) > 0]
        changed = reachable((name for node in self.choices for name in node.writes), users)
        changed &= reachable(self.outputs, links)
        self._nodes = [node.proto for node in model.nodes if node.owner is None and changed.intersection(node.writes)]
        written = {name for node in self._nodes for name in node.output}
        self.reads = list(dict.fromkeys(n for node in self._nodes for n in operands_of(node) if n not in written))

    def detections(self, tensors: Outputs) -> tuple[Detections, ...]:
        """Returns nothing unless `tensors` has all that it `reads`."""
        known = self._model.constants | tensors if self.outputs else {}
        if not (known and known.keys() >= set(self.reads)):
            return ()
        feeds, versions = {name: known[name] for name in self.reads}, [{name: known[name] for name in self.outputs}]
        with suppress(CandidateError):
            # A new session starts from the same seeds, so no sample depends on those before it.
            session = CpuSession(replace(self._model, tail=None, nodes=()), self._tipped(), ())
            versions += [session.run(feeds) for _ in range(_RUNS)]
        return tuple(pool_detections(versions))

    def _tipped(self) -> onnx.ModelProto:
        model, names = self._model, {node.name for node in self.choices}
        inputs = [helper.make_tensor_value_info(name, model.dtypes[name], None) for name in self.reads]
        outputs = [onnx.ValueInfoProto(name=name) for name in self.outputs]
        main, fresh = helper.make_graph(self._nodes, "tipped", inputs, outputs), Namer(model.dtypes)
        for graph in reversed(list(all_graphs(main))):
            parts = [self._with_noise(copy.copy(node), fresh) if node.name in names else [node] for node in graph.node]
            replace_nodes(graph, [node for part in parts for node in part])
        return helper.make_model(main, opset_imports=model.proto.opset_import, ir_version=8)

    def _with_noise(self, node: onnx.NodeProto, fresh: Namer) -> Iterable[onnx.NodeProto]:
        nodes, exact, choice = [], list(node.input), self._model.by_name[node.name]
        for slot in _TIPPED_SLOTS[node.op_type]:
            if slot < len(exact) and self._model.dtypes.get(exact[slot]) == TensorProto.FLOAT:
                noise, node.input[slot], seed = fresh.numbered(), fresh.numbered(), 4.0 * choice.position + slot + 1
                settings: dict[str, Any] = {"low": 1 - _NOISE, "high": 1 + _NOISE}
                nodes.append(helper.make_node("RandomUniformLike", [exact[slot]], [noise], seed=seed, **settings))
                nodes.append(helper.make_node("Mul", [exact[slot], noise], [node.input[slot]]))
        if node.op_type != "TopK":
            return [*nodes, node]
        values, node.output[0], axis = node.output[0], fresh.numbered(), choice.attribute("axis", -1)
        return [*nodes, node, helper.make_node("GatherElements", [exact[0], node.output[1]], [values], axis=axis)]
