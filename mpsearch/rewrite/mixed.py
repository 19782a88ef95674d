"""Writes the mixed model: lowers an assignment, and runs each transformation on a copy of the model."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
from onnx import helper

from mpsearch.model import weights
from mpsearch.model.graph import Model
from mpsearch.model.protos import all_nodes, clone
from mpsearch.records.assignment import Assignment
from mpsearch.rewrite.accumulators import widen_accumulators
from mpsearch.rewrite.casts import insert_casts, name_copies
from mpsearch.rewrite.constants import convert_constants
from mpsearch.rewrite.lone_products import shield_lone_products
from mpsearch.rewrite.lowering import Lowering
from mpsearch.rewrite.opset import opset_for, with_opset
from mpsearch.rewrite.pairs import pairs_of
from mpsearch.rewrite.quantization import insert_pairs
from mpsearch.rewrite.stand_ins import make_comparable

REASON_KEY = "mpsearch.reason"


def write_mixed(
    model: Model,
    assignment: Assignment,
    path: Path,
    notes: Mapping[str, str] | None = None,
    marks: Sequence[str] = (),
    comparable: bool = False,
    hollow: bool = False,
) -> None:
    """`notes` says, by node name, why a node is FP32. `marks` are inner tensors to add as outputs.

    A `comparable` file is for a trial and not for production: see `make_comparable`. A `hollow` one is for
    onnx.checker: see `save_hollow`.
    """
    assignment, exposed = assignment.only(model.flexible), (*marks, *(model.compared if comparable else ()))
    marks = [name for name in dict.fromkeys(exposed) if name not in model.outputs]
    plan, proto = Lowering(model, marks).lower(assignment), clone(model.proto)
    names = name_copies(model, plan, {*model.outputs, *marks})
    proto.graph.output.extend(helper.make_tensor_value_info(name, model.dtypes[name], None) for name in marks)
    values = convert_constants(proto.graph, model, plan, names, assignment.saturate)
    insert_casts(proto.graph, model, assignment.unquantized, plan, names)
    widen_accumulators(proto.graph, model, assignment.unquantized)
    shield_lone_products(proto.graph, model, assignment)
    if pairs := pairs_of(model, assignment):
        proto = with_opset(proto, max(opset_for(pair.precision, pair.float_type) for pair in pairs), model)
        values = insert_pairs(proto.graph, pairs, values)
    if comparable:
        make_comparable(proto, model)
    for node in all_nodes(proto.graph.node):
        if notes and (note := notes.get(node.name)):
            kept = [entry for entry in node.metadata_props if entry.key != REASON_KEY]
            del node.metadata_props[:]
            node.metadata_props.extend([*kept, onnx.StringStringEntryProto(key=REASON_KEY, value=note)])
            node.doc_string = node.doc_string or f"FP32: {note}"
    (weights.save_hollow if hollow else weights.save)(proto, values, path)
