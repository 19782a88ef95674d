"""The hashes by which a manifest knows its model. Their definition is part of the manifest format."""

import hashlib
import json

import onnx

from mpsearch.model.graph import Model
from mpsearch.records.manifest import ModelIdentity
from mpsearch.system.files import file_digest


def identify(model: Model) -> ModelIdentity:
    return ModelIdentity(file=model.path.name, sha256=file_digest(*model.files), structure_sha256=_structure(model))


def _structure(model: Model) -> str:
    """Leaves out weights and the names of inner values, which both change when a model is trained again."""
    numbers: dict[str, int] = {}

    def value(name: str) -> object:
        number = numbers.setdefault(name, len(numbers))
        return [number, model.dtypes[name], model.constants[name].shape] if name in model.constants else number

    graph = model.proto.graph
    parts: list[object] = [
        sorted([entry.domain, entry.version] for entry in model.proto.opset_import),
        [[info.name, value(info.name), _declared(info)] for info in graph.input],
    ]
    for node in model.nodes:
        attributes = sorted(
            [item.name, item.i, item.f, item.s.hex(), [*item.ints], [*item.floats], [s.hex() for s in item.strings]]
            for item in node.proto.attribute
        )
        wiring = [[value(name) for name in names] for names in (node.reads, node.writes)]
        parts.append([node.name, node.proto.domain, node.op_type, wiring, attributes])
    parts.append([[info.name, value(info.name), _declared(info)] for info in graph.output])
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _declared(info: onnx.ValueInfoProto) -> object:
    return [info.type.tensor_type.elem_type, [dim.dim_value for dim in info.type.tensor_type.shape.dim]]
