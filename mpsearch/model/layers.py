"""Turns an assignment into a manifest's layers, and back."""

from collections.abc import Mapping, Sequence

from mpsearch.model.graph import Model
from mpsearch.records.assignment import Assignment, Precision
from mpsearch.records.errors import InputError, some, suggestion
from mpsearch.records.manifest import Layer, ModelIdentity


def to_layers(model: Model, assignment: Assignment, reasons: Mapping[int, str]) -> tuple[Layer, ...]:
    """`reasons` holds, by position, why each flexible FP32 node is FP32."""
    fp16, layers = assignment.fp16, []
    for node in model.nodes:
        if node.is_layer:
            precision = node.fixed or (Precision.FP16 if fp16[node.position] else Precision.FP32)
            reason = None if precision is Precision.FP16 else node.lock or reasons[node.position]
            layers.append(
                Layer(
                    name=node.name,
                    op_type=node.op_type,
                    precision=precision,
                    reason=reason,
                    generated_name=node.generated_name,
                    float_output=all(model.is_float(name) for name in node.proto.output if name),
                )
            )
    return tuple(layers)


def from_layers(model: Model, layers: Sequence[Layer]) -> Assignment:
    """The assignment that `layers` spell out, which may have been edited by hand."""
    fp16, seen = model.mask(), set()
    for layer in layers:
        node = model.by_name.get(layer.name)
        if node is None or not node.is_layer:
            hint = suggestion(layer.name, list(model.by_name)[:5000]) if node is None else ""
            raise InputError(f"The manifest names the layer '{layer.name}', which {model.path} does not have.{hint}")
        if layer.name in seen:
            raise InputError(f"The manifest lists the layer '{layer.name}' twice. Keep one line.")
        if node.fixed not in (None, layer.precision):
            raise InputError(f"Layer '{layer.name}' cannot be {layer.precision}: {node.lock}. Set it to {node.fixed}.")
        seen.add(layer.name)
        fp16[node.position] = node.flexible and layer.precision is Precision.FP16
    if missing := [node.name for node in model.nodes if node.flexible and node.name not in seen]:
        raise InputError(f"The manifest gives no precision for {some(missing)}. Restore the missing lines.")
    return Assignment.of(fp16)


def describe_difference(model: Model, found: ModelIdentity, wanted: ModelIdentity, layers: Sequence[Layer]) -> str:
    """How `model` differs from the model that `layers` were found for."""
    if found.structure_sha256 == wanted.structure_sha256:
        return f"it has the same structure but other weights (sha256 {found.sha256[:12]}, not {wanted.sha256[:12]})"
    then = {layer.name: layer.op_type for layer in layers}
    now = {node.name: node.op_type for node in model.nodes if node.is_layer}
    changes = {
        "it lacks the layers": [name for name in then if name not in now],
        "it adds the layers": [name for name in now if name not in then],
        "it changes": [f"{name} from {then[name]} to {op}" for name, op in now.items() if then.get(name, op) != op],
    }
    named = "; ".join(f"{what} {some(names, 3)}" for what, names in changes.items() if names)
    return f"its structure differs: {named or 'it has the same layers, with other shapes, attributes or wiring'}"
