"""Where Q/DQ pairs go, so that TensorRT fuses them into 8-bit kernels.

A product has pairs on both factors, and none on its bias or result. A residual Add has one on its skip side alone,
since the other side is still inside the convolution's kernel. TensorRT moves a pair through MaxPool, Concat and views
by itself.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from mpsearch.model.graph import Model, Node
from mpsearch.model.protos import is_standard
from mpsearch.records.errors import InputError
from mpsearch.records.formats import FP8, QUANTIZED, Precision
from mpsearch.records.manifest import Scale

PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_POOLS = ("AveragePool", "GlobalAveragePool")
_KEEP_SCALE = ("Concat", "Flatten", "Identity", "MaxPool", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


def paired_slots(model: Model, node: Node, precision: Precision) -> tuple[int, ...]:
    """Returns the inputs that have a pair if the node is in this 8-bit format; none if it cannot be."""
    if not node.flexible or node.owner is not None or node.writes[0] in model.derived_from_constants:
        return ()
    if is_standard(node.proto, *PRODUCTS):
        grouped, transposed = node.attribute("group", 1) > 1, node.op_type == "ConvTranspose"
        lacks_kernel = (grouped or transposed) if precision is FP8 else (grouped and transposed)
        fixed_weight = "Conv" not in node.op_type or node.reads[1] in model.derived_from_constants
        slots: tuple[int, ...] = (0, 1) if fixed_weight and not lacks_kernel else ()
    elif is_standard(node.proto, "Add"):
        slots = _skip_side(model, node)
    else:
        slots = (0,) if is_standard(node.proto, *_POOLS) else ()
    writers = (model.writer.get(node.reads[slot]) for slot in slots)
    taken = any(writer and writer.op_type == "DequantizeLinear" for writer in writers)
    return () if taken or model.overridable.intersection(node.reads) else slots


def _skip_side(model: Model, add: Node) -> tuple[int, ...]:
    """Of two convolutions, the later one takes in the Add."""
    if not model.derived_from_constants.isdisjoint(add.reads) or add.reads[0] == add.reads[1]:
        return ()
    found = [(conv.position, slot) for slot, name in enumerate(add.reads) if (conv := _convolution_of(model, name))]
    return (1 - max(found)[1],) if found else ()


def _convolution_of(model: Model, name: str) -> Node | None:
    """Returns the convolution that writes a tensor for one reader, with only a bias or a batch norm in between."""
    while (writer := model.writer.get(name)) and name not in model.outputs:
        computed = [item for item in writer.reads if item and item not in model.derived_from_constants]
        if sum(reader.op_type != "Shape" for reader in model.readers[name]) > 1 or len(computed) != 1:
            break
        if is_standard(writer.proto, "Conv"):
            return writer
        if not is_standard(writer.proto, "Add", "BatchNormalization", "Mul"):
            break
        name = computed[0]
    return None


def calibrated_reads(model: Model, precision: Precision) -> Iterator[tuple[Node, int]]:
    """Yields each node and slot whose pair needs a range. A weight has its own."""
    for node in model.nodes:
        for slot in paired_slots(model, node, precision):
            if node.reads[slot] not in model.constants:
                yield node, slot


def channel_axis(model: Model, node: Node, slot: int) -> int | None:
    """Returns the axis of a weight's output channels, or None if the operand has one scale for all."""
    if slot != 1 or node.op_type not in PRODUCTS or node.reads[1] not in model.constants:
        return None
    if node.op_type == "MatMul":
        return 1 if model.constants[node.reads[1]].ndim == 2 else None
    return {"Conv": 0, "ConvTranspose": 1, "Gemm": int(not node.attribute("transB", 0))}[node.op_type]


def smoothing_axis(model: Model, node: Node) -> int | None:
    """Returns the axis of a weight that meets the channels of the first input, if factors can move between the two."""
    if (outer := channel_axis(model, node, 1)) is None or node.op_type == "ConvTranspose":
        return None
    return None if node.attribute("transA", 0) or node.attribute("group", 1) > 1 else 1 - outer


def input_channel_axis(node: Node) -> int:
    return 1 if node.op_type == "Conv" else -1


def keeps_scale(node: Node) -> bool:
    """Tells whether the node's result has only values of its data, so that it can work on 8-bit codes."""
    return node.flexible and node.owner is None and is_standard(node.proto, *_KEEP_SCALE)


def scale_families(model: Model) -> dict[str, str]:
    """Names one tensor for all that nodes which keep their scale connect. A tensor that stands alone is left out."""
    parent: dict[str, str] = {}

    def root(name: str) -> str:
        while parent.setdefault(name, name) != name:
            parent[name] = parent[parent[name]]
            name = parent[name]
        return name

    for node in filter(keeps_scale, model.nodes):
        for slot in sorted(node.flexible_reads):
            if node.reads[slot] not in model.derived_from_constants:
                parent[root(node.reads[slot])] = root(node.writes[0])
    return {name: root(name) for name in list(parent)}


def with_scales(model: Model, scales: Sequence[Scale]) -> Model:
    """Returns the model that may use these scales. They may have been edited by hand, so each is checked."""
    slots: dict[tuple[Node, Precision], list[int]] = {}
    for item in scales:
        if (node := model.by_name.get(item.layer)) is None:
            raise InputError(f"The manifest has a scale for '{item.layer}', which {model.path} does not have.")
        if problem := _problem_with(model, node, item):
            raise InputError(
                f"The manifest's {item.precision} scale for input {item.slot} of '{item.layer}' {problem}. "
                "Restore the line."
            )
        slots.setdefault((node, item.precision), []).append(item.slot)
    for (node, precision), given in slots.items():
        needed = {slot for slot in paired_slots(model, node, precision) if node.reads[slot] not in model.constants}
        if len(set(given)) < len(given) or not needed.issubset(given):
            raise InputError(f"The manifest needs one {precision} scale for each input of '{node.name}'. Restore them.")
    return replace(model, scales=tuple(scales)) if scales else model


def still_fitting(part: Model, scales: Sequence[Scale]) -> list[Scale]:
    """Returns the scales that apply in a part of their model. There, an Add may have lost its convolution."""
    inside = [item for item in scales if item.layer in part.by_name]
    lost = {(item.layer, item.precision) for item in inside if _problem_with(part, part.by_name[item.layer], item)}
    return [item for item in inside if (item.layer, item.precision) not in lost]


def _problem_with(model: Model, node: Node, item: Scale) -> str | None:
    if item.precision not in QUANTIZED or item.slot not in paired_slots(model, node, item.precision):
        return "belongs to no Q/DQ pair"

    def has(axis: int | None, count: int) -> bool:
        return axis is not None and model.constants[node.reads[1]].shape[axis] == count

    if isinstance(item.scale, tuple) and not has(channel_axis(model, node, item.slot), len(item.scale)):
        return "does not have a value for each output channel of a weight"
    if item.smoothing and (item.slot or not has(smoothing_axis(model, node), len(item.smoothing))):
        return "does not have a smoothing factor for each input channel of a weight"
    return None
