"""States what FP16's range asks of the exponents as an integer program, and reads the answer in independent parts.

Costs are in units of one added Mul, and slopes are per power of two.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from onnx import TensorProto

from mpsearch.mend.rescaling.program import Hinge, Program
from mpsearch.mend.rescaling.spans import Span
from mpsearch.model import weights
from mpsearch.model.graph import Model, Node
from mpsearch.model.kinds import KEEPS_VALUES, Kind
from mpsearch.model.scaling import Rule, is_weight, operands, rule_of
from mpsearch.model.sums import Reduction
from mpsearch.records.formats import FORMATS, FP16, Array, Mask
from mpsearch.records.manifest import LARGEST_EXPONENT
from mpsearch.records.reasons import Cause, Reason

QUIET = 2 * float(FORMATS[FP16].limits.smallest_normal)
"""A row with this root mean square still has all of FP16's precision."""
_LARGEST = FORMATS[FP16].largest
_MUL_RANGE = (-14, 15)
"""The factor of an added Mul must be a normal FP16 number itself."""
_OVERFLOW_SLOPE = 50.0
_UNDERFLOW_SLOPE = 0.15
"""One operand alone is worth no Mul, since the tensor would still be rounded on that Mul's other side."""
_SUM_SLOPE = 0.1
"""A running sum that can have an FP32 accumulator is worth no Mul."""
_SPARE_SLOPES = ((0, 0.3), (6, 0.01))
"""The peak of a square on few samples may be 100 times too low, so room that costs no precision is taken too."""
_QUIET_SLOPES = ((0, 0.05), (3, 1.0))
"""So many powers of two below `QUIET`, a tensor that was sound costs this much more."""
_FAR_OUT = 64
"""A row may lie this much further from the peak than FP16 allows, and still keep a few bits."""
_COPY_PRICE = 0.3
"""For a second copy of a tied weight."""


@dataclass(frozen=True)
class Ranges:
    """What is known of a model's values."""

    spans: Mapping[str, Span]
    too_large: Collection[str]
    """The tensors whose overflow does harm."""
    too_small: Collection[str]
    sums: Mapping[int, float]
    """By position, the peak of a running sum or a bound on it. One that is over the limit is a true peak."""
    can_widen: Collection[int]
    """The nodes whose running sum may get an FP32 accumulator instead."""
    movable: Mask
    """The nodes that could be FP16 if their values fitted."""
    fixed: Collection[str]
    """The tensors that must keep the exponent 0."""
    sizes: Mapping[str, int]
    headroom: float


@dataclass(frozen=True)
class _Need:
    """A value that is out of range at one node."""

    position: int
    variable: int
    at: int
    """An overflow is mended at this exponent or below. An underflow, for which it is positive, gains from any rise."""
    what: str
    level: float
    power: float = 1.0

    def is_met(self, values: Array) -> bool:
        return bool(values[self.variable] > 0 if self.at > 0 else values[self.variable] <= self.at)

    def reason(self, values: Array) -> Reason:
        cause, after = Cause.SCALED_UP if self.at > 0 else Cause.SCALED_DOWN, 2 ** (self.power * values[self.variable])
        return cause(what=self.what, before=self.level, after=self.level * after)


@dataclass
class Part:
    """Exponents that can be applied without those of any other part."""

    exponents: dict[int, dict[int, int]] = field(default_factory=dict)
    """By position and slot."""
    reasons: dict[int, Reason] = field(default_factory=dict)
    """For each node at which it mends a value."""


def find_parts(model: Model, ranges: Ranges) -> list[Part]:
    """Returns the parts that mend more than they add."""
    statement = _Statement(model, ranges)
    if not statement.needs:
        return []
    values = statement.program.solve()
    labels, parts = statement.program.parts(values), dict[int, Part]()
    for position, variables in enumerate(statement.variables):
        for slot, variable in variables.items():
            if values[variable]:
                exponents = parts.setdefault(labels[variable], Part()).exponents
                exponents.setdefault(position, {})[slot] = int(values[variable])
    blocked = {need.position for need in statement.needs if need.at < 0 and not need.is_met(values)}
    for need in sorted(statement.needs, key=lambda need: -abs(need.at)):
        if need.is_met(values) and need.position not in blocked and labels[need.variable] in parts:
            parts[labels[need.variable]].reasons.setdefault(need.position, need.reason(values))
    # A Mul beside a value that still overflows stays FP32, so it must free more than one light node.
    wide_muls = Counter(
        labels[step]
        for step, name, ends in statement.muls
        if values[step] and ranges.spans[name].peak * 2.0 ** values[ends].max() > _LARGEST / ranges.headroom
    )
    return [
        part
        for label, part in parts.items()
        if sum(2 if model.nodes[position].kind is Kind.HEAVY else 1 for position in part.reasons) > wide_muls[label]
    ]


def _room(peak: float, limit: float) -> int:
    """Returns the largest exponent at which `peak` stays within `limit`."""
    return min(math.floor(math.log2(limit / peak)), LARGEST_EXPONENT) if peak else LARGEST_EXPONENT


class _Statement:
    """Has a variable for each operand of each node. Those of one tensor are equal, but where a Mul may stand."""

    def __init__(self, model: Model, ranges: Ranges) -> None:
        self._model, self._ranges, self.program = model, ranges, Program()
        # A square or a cube grows faster than its input, so what is moved gets the headroom twice more if it can.
        self._spare = round(2 * math.log2(ranges.headroom))
        self._largest_size = max(ranges.sizes.values(), default=1) or 1
        self.variables: list[dict[int, int]] = []
        """By position and slot."""
        self.needs: list[_Need] = []
        self.muls: list[tuple[int, str, list[int]]] = []
        """For each place where a Mul may stand: its variable, its tensor, and the variables before and behind it."""
        written: dict[str, int] = {}
        reads: dict[str, list[tuple[Node | None, int]]] = {}
        for node in model.nodes:
            self.variables.append(variables := self._add_node(node, rule_of(model, node)))
            for name, variable, is_write in {
                (operands(node)[slot], at, slot >= len(node.reads)): None for slot, at in variables.items()
            }:
                if is_write:
                    written[name] = variable
                else:
                    reads.setdefault(name, []).append((node, variable))
        for name in model.outputs:
            reads.setdefault(name, []).append((None, self._zero()))
        for name, readers in reads.items():
            if is_weight(model, name):
                self._tie(name, [variable for _, variable in readers])
            else:
                self._connect(name, written[name] if name in written else self._zero(), readers)

    def _zero(self) -> int:
        self.program.bound(variable := self.program.variable(), 0, 0)
        return variable

    def _add_node(self, node: Node, rule: Rule) -> dict[int, int]:
        model, program, variables, movable = self._model, self.program, dict[int, int](), rule.slots
        shared: dict[str, int] = {}
        for slot, name in enumerate(operands(node)):
            if model.dtypes.get(name) == TensorProto.FLOAT:
                if name in shared and not is_weight(model, name):
                    variables[slot] = shared[name]
                else:
                    variables[slot] = shared[name] = program.variable()
                    self._limit(node, name, variables[slot], _is_addend(node, rule, slot))
                if slot not in movable:
                    program.bound(variables[slot], 0, 0)
        for equation in rule.equations:
            terms = Counter[int]()
            for slot, coefficient in equation.items():
                terms[variables[slot]] += coefficient
            program.equations.append({variable: k for variable, k in terms.items() if k})
        if rule.epsilon and rule.epsilon[0] > 0 and rule.epsilon[1] in variables:
            value, slot, power = rule.epsilon
            # It must stay a normal FP32 number, and within FP16's range.
            program.bound(variables[slot], -(_room(2.0**-120, value) // power), _room(value, _LARGEST) // power)
        if node.position in self._ranges.sums:
            self._limit_sum(node, variables)
        return variables

    def _limit(self, node: Node, name: str, variable: int, is_addend: bool) -> None:
        ranges, program, constant = self._ranges, self.program, name in self._model.constants
        if (span := ranges.spans.get(name)) is None or name in ranges.fixed:
            program.bound(variable, 0, 0)
            return
        spare, what = 0 if constant else self._spare, f"the constant '{name}'" if constant else f"'{name}'"
        room = _room(span.peak, _LARGEST / (1 if constant else ranges.headroom))
        program.bound(variable, upper=0 if span.has_fillers else room - spare)
        if room < 0 and name in ranges.too_large and ranges.movable[node.position]:
            self.needs.append(_Need(node.position, variable, room, what, span.peak))
            program.hinges.append(Hinge(variable, room, _OVERFLOW_SLOPE, all_or_nothing=True))
            if node is self._model.writer.get(name):
                program.hinges += [Hinge(variable, room - spare - more, slope) for more, slope in _SPARE_SLOPES]
        if math.isinf(level := span.quiet if self._quiet_row_counts(name) else span.typical):
            return
        least = -_room(QUIET, level)
        if least > 0 and name in ranges.too_small and ranges.movable[node.position]:
            self.needs.append(_Need(node.position, variable, least, what if constant else f"a row of {what}", level))
            program.hinges.append(Hinge(variable, least, -_UNDERFLOW_SLOPE))
        elif not (constant and is_addend):
            program.hinges += [Hinge(variable, min(least - depth, 0), -slope) for depth, slope in _QUIET_SLOPES]

    def _quiet_row_counts(self, name: str) -> bool:
        """A row says nothing if it is lost already and does no harm, or fits no exponent together with the peak."""
        model, ranges, writer = self._model, self._ranges, self._model.writer.get(name)
        if name in model.constants or name not in ranges.spans or name in ranges.too_small:
            return name in ranges.too_small and name not in model.constants
        if writer and writer.op_type == "Sqrt":
            return self._quiet_row_counts(writer.reads[0])
        return ranges.spans[name].quiet >= QUIET * max(1, ranges.spans[name].peak / _LARGEST / _FAR_OUT)

    def _limit_sum(self, node: Node, variables: Mapping[int, int]) -> None:
        total, peak = self._model.sums[node.position], self._ranges.sums[node.position]
        slot, power = (0, total.power) if isinstance(total, Reduction) else (len(node.reads), 1.0)
        if slot not in variables or not math.isfinite(peak):
            return
        variable, room = variables[slot], math.floor(_room(peak, _LARGEST / self._ranges.headroom) / power)
        if node.position in self._ranges.can_widen:
            self.program.hinges.append(Hinge(variable, room, _SUM_SLOPE))
            return
        self.program.bound(variable, upper=room)
        if room < 0 and self._ranges.movable[node.position]:
            self.needs.append(_Need(node.position, variable, room, "its running sum", peak, power))
            self.program.hinges.append(Hinge(variable, room, _OVERFLOW_SLOPE, all_or_nothing=True))

    def _tie(self, name: str, variables: list[int]) -> None:
        """A weight takes any exponent for each read, but a large one is better not copied."""
        for other in variables[1:] if self._model.constants[name].size >= weights.LARGE else ():
            self.program.step(variables[0], other, _COPY_PRICE, -LARGEST_EXPONENT, LARGEST_EXPONENT)

    def _connect(self, name: str, written: int, readers: list[tuple[Node | None, int]]) -> None:
        """A Mul may stand before each reader, or behind the writer for all of them."""
        writer = self._model.writer.get(name)
        if name not in self._ranges.spans or name in self._ranges.fixed:
            self.program.bound(written, 0, 0)
            return
        # A Mul before such a writer does the same as one behind it.
        movable = not (writer and writer.op_type in KEEPS_VALUES - {"Cast"})
        behind = bool(writer and writer.kind in (Kind.HEAVY, Kind.POINTWISE, Kind.REDUCE))
        if len(readers) > 1 and movable:
            self._add_mul(name, written, written := self.program.variable(), behind)
        for reader, variable in readers:
            before = bool(reader and reader.kind in (Kind.POINTWISE, Kind.REDUCE))
            if len(readers) > 1 or movable:
                self._add_mul(name, written, variable, before or (behind and len(readers) == 1))
            else:
                self.program.equations.append({written: 1, variable: -1})

    def _add_mul(self, name: str, start: int, end: int, fuses: bool) -> None:
        """A Mul costs more on a large tensor, and twice as much if it is a kernel of its own."""
        price = 1 + (not fuses) + 0.2 * self._ranges.sizes.get(name, 0) / self._largest_size
        self.muls.append((self.program.step(start, end, price, *_MUL_RANGE), name, [start, end]))


def _is_addend(node: Node, rule: Rule, slot: int) -> bool:
    """A constant that is added may vanish beside the sum, which has bounds of its own."""
    return any(len(item) == 2 and slot in item and not sum(item.values()) for item in rule.equations) and not (
        node.op_type.endswith("Normalization") and slot == 1
    )
