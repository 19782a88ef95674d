"""The normalised model: a flat table of nodes, and who writes and reads each tensor."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from mpsearch.model.kinds import RANDOM, Kind, kind_of
from mpsearch.model.magnitudes import peak, range_problem
from mpsearch.model.protos import find_schema, formals, is_standard, opsets
from mpsearch.model.sums import Product, Reduction, running_sum
from mpsearch.records.assignment import Assignment
from mpsearch.records.formats import FORMATS, FP16, QUANTIZED, Array, Mask, Precision
from mpsearch.records.manifest import Scale
from mpsearch.records.reasons import Reason


@dataclass(frozen=True, eq=False)
class Node:
    position: int
    """Its place in `Model.nodes`, and so in every mask."""
    index: int
    """The number that users see, which also counts Constant nodes."""
    name: str
    op_type: str
    proto: onnx.NodeProto
    owner: int | None
    """The position of the If, Loop or Scan whose body holds it."""
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    flexible_reads: frozenset[int]
    """The slots of `reads` that have the node's format."""
    flexible_writes: frozenset[int]
    fixed: Precision | None
    """The precision of a float node that has no choice."""
    lock: Reason | None
    """Why it has none."""
    generated_name: bool

    @property
    def flexible(self) -> bool:
        return bool(self.flexible_reads or self.flexible_writes)

    @property
    def is_layer(self) -> bool:
        return self.flexible or self.fixed is not None

    @property
    def kind(self) -> Kind:
        return kind_of(self.op_type)

    def attribute(self, name: str, default: Any = None) -> Any:
        found = [onnx.helper.get_attribute_value(item) for item in self.proto.attribute if item.name == name]
        return found[0] if found else default


@dataclass(frozen=True)
class Tail:
    """The plugin nodes that a backend cannot run, with all that lies behind them."""

    plugins: tuple[str, ...]
    nodes: frozenset[str]
    compared: tuple[str, ...]
    """The model's outputs that lie before it, and the computed tensors that it reads."""


@dataclass(frozen=True, eq=False)
class Model:
    """Nothing mutates a model, its proto or its arrays."""

    path: Path
    files: tuple[Path, ...]
    """The model file, then its data files."""
    proto: onnx.ModelProto
    """Large initializers are stubs, whose location is their name in `constants`."""
    nodes: tuple[Node, ...]
    """In topological order; the nodes of a body follow their owner."""
    dtypes: dict[str, int]
    constants: dict[str, Array]
    fp16_io: tuple[str, ...] = ()
    """The FP32 inputs and outputs that are FP16 in the mixed model."""
    tail: Tail | None = None
    """Its nodes are exported in FP32, and never run."""
    scales: tuple[Scale, ...] = ()
    """These make 8-bit formats possible. `with_scales` checks and sets them."""
    clamp_to: float | None = None
    """What a constant above FP16's range is clamped to, if not to the largest that FP16 holds."""
    _out_of_range: dict[Precision, dict[str, str]] = field(default_factory=dict, repr=False)

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(info.name for info in self.proto.graph.output))

    @property
    def compared(self) -> tuple[str, ...]:
        """The tensors that a run returns, and by which a candidate is judged."""
        return self.tail.compared if self.tail else self.outputs

    def runs(self, node: Node) -> bool:
        return not self.tail or node.name not in self.tail.nodes

    @cached_property
    def random(self) -> list[Node]:
        """The nodes that draw noise."""
        return [node for node in self.nodes if is_standard(node.proto, *RANDOM) and self.runs(node)]

    @cached_property
    def fused(self) -> list[Node]:
        """The flexible nodes that are ONNX Runtime's own operators."""
        versions = opsets(self.proto)
        return [node for node in self.nodes if node.flexible and not find_schema(node.proto, versions)]

    @cached_property
    def overridable(self) -> frozenset[str]:
        """Initializers that are inputs too, and so keep their type."""
        return frozenset(info.name for info in self.proto.graph.input if info.name in self.constants)

    @cached_property
    def by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def writer(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.writes if name}

    @cached_property
    def readers(self) -> dict[str, list[Node]]:
        readers: dict[str, list[Node]] = {}
        for node in self.nodes:
            for name in dict.fromkeys(filter(None, node.reads)):
                readers.setdefault(name, []).append(node)
        return readers

    @cached_property
    def flexible_writer(self) -> dict[str, int]:
        """For each tensor that has its writer's format, the writer's position."""
        return {node.writes[slot]: node.position for node in self.nodes for slot in sorted(node.flexible_writes)}

    @cached_property
    def touching(self) -> dict[str, list[int]]:
        """For each FP32 tensor, the positions of the nodes that round it if they are narrow."""
        touching = {name: [position] for name, position in self.flexible_writer.items()}
        for node in self.nodes:
            for name in dict.fromkeys(node.reads[slot] for slot in sorted(node.flexible_reads)):
                touching.setdefault(name, []).append(node.position)
        return touching

    @cached_property
    def flexible(self) -> Mask:
        return np.array([node.flexible for node in self.nodes], bool)

    @cached_property
    def sums(self) -> dict[int, Product | Reduction]:
        """The running sum of each flexible node that has one, by position."""
        weights = (self.constants.get(node.reads[1]) if len(node.reads) > 1 else None for node in self.nodes)
        found = map(running_sum, self.nodes, (None if weight is None else weight.shape for weight in weights))
        return {position: total for position, total in enumerate(found) if total}

    @cached_property
    def can_widen(self) -> Mask:
        """The nodes whose accumulator can be chosen."""
        return self.mask(position for position, total in self.sums.items() if total.can_widen)

    def fixed_accumulators(self, assignment: Assignment) -> int:
        """Counts the FP16 nodes whose accumulator cannot be chosen."""
        return int((self.mask(self.sums) & ~self.can_widen & assignment.where(FP16)).sum())

    @cached_property
    def scales_of(self) -> dict[Precision, dict[int, dict[int, Scale]]]:
        """The scales by format, by the position of their node and by slot."""
        table: dict[Precision, dict[int, dict[int, Scale]]] = {precision: {} for precision in QUANTIZED}
        for item in self.scales:
            table[item.precision].setdefault(self.by_name[item.layer].position, {})[item.slot] = item
        return table

    def supporting(self, precision: Precision) -> Mask:
        """Returns the flexible nodes that have scales for this format, or whose schema allows it at this opset."""
        if precision in QUANTIZED:
            return self.mask(self.scales_of[precision]) & self.flexible
        versions, wanted = opsets(self.proto), f"tensor({FORMATS[precision].dtype.name})"

        def allows(node: Node) -> bool:
            if (schema := find_schema(node.proto, versions)) is None:
                return False
            inputs = formals(schema.inputs, len(node.proto.input))
            outputs = formals(schema.outputs, len(node.proto.output))
            sides = (inputs, node.flexible_reads), (outputs, node.flexible_writes)
            return all(
                wanted in formal.types for side, slots in sides for slot, formal in enumerate(side) if slot in slots
            )

        # Having an FP16 form is what makes a node flexible.
        return self.flexible if precision is FP16 else np.array([n.flexible and allows(n) for n in self.nodes], bool)

    def out_of_range(self, precision: Precision) -> dict[str, str]:
        """Returns the constants that a format cannot hold and a flexible node reads, each with its problem."""
        if precision not in self._out_of_range:
            problems = {n: range_problem(self.constants[n], precision) for n in self.touching if n in self.constants}
            self._out_of_range[precision] = {name: problem for name, problem in problems.items() if problem}
        return self._out_of_range[precision]

    def constant_in(self, name: str, precision: Precision, saturate: bool) -> Array:
        """Returns a constant in a float format. With `saturate`, one that is out of range is clamped."""
        form, values, clamps = (
            FORMATS[precision],
            self.constants[name],
            saturate and name in self.out_of_range(precision),
        )
        if clamps and self.clamp_to and precision is FP16:
            beyond = np.isfinite(values) & (np.abs(values) > form.largest)
            values = np.where(beyond, np.copysign(self.clamp_to, values), values)
        return form.convert(values, clamps)

    @cached_property
    def derived_from_constants(self) -> frozenset[str]:
        """Tensors that an engine computes once, at build time."""
        known = set(self.constants)
        for node in self.nodes:
            if node.reads and all(name in known for name in node.reads if name):
                known.update(node.writes)
        return frozenset(known)

    def is_float(self, name: str) -> bool:
        return self.dtypes.get(name) in (TensorProto.FLOAT, TensorProto.FLOAT16)

    def element_size(self, name: str) -> int:
        """Returns the bytes per element, or those of FP32 if the type is not known."""
        dtype = self.dtypes.get(name, 0)
        return int(onnx.helper.tensor_dtype_to_np_dtype(dtype if dtype > 0 else TensorProto.FLOAT).itemsize)

    def mask(self, positions: Iterable[int] = ()) -> Mask:
        mask = np.zeros(len(self.nodes), bool)
        mask[list(positions)] = True
        return mask

    def saturated(self, assignment: Assignment) -> dict[str, bool]:
        """Returns the constants that are read in a format that cannot hold them: True if too large, else too small."""
        assignment = assignment.unquantized
        return {
            name: peak(self.constants[name]) > FORMATS[precision].largest
            for precision in assignment.precisions
            for name in sorted(self.out_of_range(precision))
            if assignment.where(precision)[self.touching[name]].any()
        }

    def all_fp16(self) -> Assignment:
        """The baseline: every node that can be FP16, with plain rounding and no guard."""
        return Assignment.of(self.flexible, saturate=not self.out_of_range(FP16))

    def all_fp32(self) -> Assignment:
        return Assignment.of(self.mask())
