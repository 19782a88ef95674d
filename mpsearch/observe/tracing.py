"""Finds the shape of every tensor, and the trips of every Loop, while running as little of the model as it can.

Shapes are inferred node by node. Where that needs a value, such as a Reshape's target, only the nodes that the value
comes from are run, and each of them once. A body is followed for its first iteration.
"""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from mpsearch.cost.work import Work, measure_work
from mpsearch.data.dimensions import Dimensions
from mpsearch.data.profiles import BOUNDS, corner_of
from mpsearch.data.random import default_shapes, parse_ranges, random_samples
from mpsearch.data.shapes import Shapes, complete, parse_shapes
from mpsearch.model.graph import Model
from mpsearch.model.inputs import input_specs
from mpsearch.model.protos import NOT_A_TENSOR, bodies, find_schema, is_standard, opsets
from mpsearch.observe.on_demand import OnDemand, operands_of
from mpsearch.records.errors import CandidateError, some
from mpsearch.records.formats import Array
from mpsearch.records.manifest import BuildSettings
from mpsearch.records.options import Options
from mpsearch.records.signature import Sample, Shape

_SETTING = 64
"""A tensor with no more elements may be a shape, a length or a scale."""
_SHAPED_BY_DATA = ("Compress", "If", "Loop", "NonMaxSuppression", "NonZero", "Scan", "Unique")
_BATCHED_SCAN_OPSET = 8
"""At this opset, every operand of a Scan has a batch axis that its body does not see."""
_TRIP_LIMITS = (2**8, 2**12, 2**16, 2**20)
_PATIENCE_SECONDS = 1.0
"""A while loop that has run this long, and may never end, gets no higher limit."""


@dataclass
class Trace:
    shapes: dict[str, Shape] = field(default_factory=dict)
    trips: dict[str, int] = field(default_factory=dict)
    """The iterations of each Loop, by its name."""
    by_data: bool = False
    """Whether any of these depends on the values of the inputs."""
    endless: list[str] = field(default_factory=list)
    """The loops that were stopped."""
    guessed: list[str] = field(default_factory=list)
    """The custom nodes that did not run. Their results are taken to have the shape of their first input."""
    failure: str | None = None
    """Why a node outside any body does not run. The shapes behind it are missing."""

    def caveats(self) -> list[str]:
        """Says what the count of a model's work could not be sure of."""
        texts = {
            f"{some(self.endless)} did not end, so its iterations are counted up to a limit.": self.endless,
            f"{some(self.guessed)} did not run, so the work of each is a guess. Pass --custom-ops.": self.guessed,
            f"The work behind one node is counted too low, since {self.failure}": self.failure,
        }
        return [text for text, applies in texts.items() if applies]

    def work(self, model: Model) -> Work:
        return measure_work(model, self.shapes, self.trips)


def trace(
    model: Model,
    known: Mapping[str, Shape],
    sample: Callable[[], Sample],
    custom_ops: Sequence[Path],
    made_up: bool = False,
) -> Trace:
    """`known` has the shapes of the inputs, and any that a run showed. `sample` is called only if values matter."""
    tracer = _Tracer(model, known, OnDemand(model, sample, custom_ops), made_up)
    if not known.keys() >= {name for node in model.nodes for name in node.writes if model.dtypes.get(name, 0) > 0}:
        for node in model.proto.graph.node:
            try:
                tracer.step(node)
            except CandidateError as error:
                tracer.found.failure = tracer.found.failure or f"'{node.name}' ({node.op_type}) fails: {error}"
    tracer.found.by_data = tracer.values.used_sample
    return tracer.found


def trace_made_up(model: Model, options: Options, recorded: BuildSettings | None = None) -> tuple[Shapes, Trace]:
    """Returns the input shapes and their trace, with no samples. A manifest's settings fill in for `--shapes`."""
    specs = input_specs(model)
    given, ranges = parse_shapes(options.shapes, specs, "--shapes"), parse_ranges(options.input_range, specs)
    if recorded:
        dimensions = Dimensions(specs, [corner_of(recorded.shapes, bound) for bound in BOUNDS])
        shapes = dimensions.solved(complete(given, corner_of(recorded.shapes, "opt"), specs), given, "--shapes")
    else:
        shapes = default_shapes(specs, given)

    def sample() -> Sample:
        drawn = dict(random_samples(specs, shapes, ranges, options.seed, count=1)[0])
        for name, item in recorded.integer_inputs.items() if recorded and not given else ():
            drawn[name] = drawn[name] if name in ranges else np.array(item.opt, drawn[name].dtype).reshape(shapes[name])
        return drawn

    return shapes, trace(model, shapes, sample, options.custom_ops, made_up=True)


def _stacked(shape: Shape | None, count: int, axis: int = 0) -> Shape | None:
    if shape is None:
        return None
    axis %= len(shape) + 1
    return *shape[:axis], count, *shape[axis:]


class _Tracer:
    def __init__(self, model: Model, known: Mapping[str, Shape], values: OnDemand, made_up: bool) -> None:
        self._model, self._versions, self._made_up, self.values = model, opsets(model.proto), made_up, values
        self.found = Trace({name: array.shape for name, array in model.constants.items()} | dict(known))
        self._shapes, self._dtypes = self.found.shapes, dict(model.dtypes)

    def step(self, node: onnx.NodeProto) -> None:
        """Finds the shapes of what the node writes, unless one that it reads is missing."""
        self.values.add(node)
        if not self._have(operands_of(node)):
            return
        if is_standard(node, "Shape", "Size") and node.input[0] in self._shapes:
            shape, ends = self._shapes[node.input[0]], {item.name: item.i for item in node.attribute}
            value = math.prod(shape) if node.op_type == "Size" else shape[ends.get("start") : ends.get("end")]
            self._know(node.output[0], np.array(value, np.int64))
        elif is_standard(node, "If"):
            self._enter_if(node)
        elif is_standard(node, "Loop"):
            self._enter_loop(node)
        elif is_standard(node, "Scan") and self._versions[""] > _BATCHED_SCAN_OPSET:
            self._enter_scan(node)
        if self._have(node.output) or self._infer(node):
            return
        first = 0 if is_standard(node, "ConstantOfShape", "Range") else 1
        if not (self.values.fetch(filter(self._is_setting, node.input[first:])) and self._infer(node)):
            self._run(node)

    def _have(self, names: Iterable[str]) -> bool:
        return all(not name or name in self._shapes or self._dtypes.get(name) == NOT_A_TENSOR for name in names)

    def _is_setting(self, name: str) -> bool:
        return name in self._shapes and math.prod(self._shapes[name]) <= _SETTING

    def _know(self, name: str, value: Array) -> None:
        self.values.known[name], self._shapes[name] = value, value.shape

    def _infer(self, node: onnx.NodeProto) -> bool:
        """Tells whether ONNX's own inference finds all the shapes."""
        schema, names = find_schema(node, self._versions), operands_of(node)
        if schema is None or not all(self._dtypes.get(name, 0) > 0 for name in names):
            return False
        types = {name: helper.make_tensor_type_proto(self._dtypes[name], self._shapes[name]) for name in names}
        known = self.values.known
        data = {
            name: numpy_helper.from_array(known[name]) for name in names if name in known and self._is_setting(name)
        }
        with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
            imports = self._model.proto.opset_import
            for name, kind in onnx.shape_inference.infer_node_outputs(schema, node, types, data, None, imports).items():
                dims = kind.tensor_type.shape.dim
                if kind.tensor_type.HasField("shape") and all(
                    d.HasField("dim_value") and d.dim_value >= 0 for d in dims
                ):
                    self._shapes[name] = tuple(dim.dim_value for dim in dims)
        return self._have(node.output)

    def _run(self, node: onnx.NodeProto) -> None:
        """Runs the node. Zeros stand in for its large operands, unless its shapes follow from their values."""
        names = () if is_standard(node, *_SHAPED_BY_DATA) else node.input
        zeros = {
            name: np.zeros(self._shapes[name], helper.tensor_dtype_to_np_dtype(self._dtypes[name]))
            for name in names
            if self._dtypes.get(name, 0) > 0 and name not in self.values.known and not self._is_setting(name)
        }
        try:
            results = self.values.run(node, zeros)
        except CandidateError:
            if find_schema(node, self._versions) or not node.input or node.input[0] not in self._shapes:
                raise
            self.found.guessed.append(node.name)
            self._shapes.update(dict.fromkeys(filter(None, node.output), self._shapes[node.input[0]]))
            return
        for name, value in results.items():
            self._shapes[name], self._dtypes[name] = value.shape, helper.np_dtype_to_tensor_dtype(value.dtype)

    def _walk(self, nodes: Iterable[onnx.NodeProto]) -> None:
        """Follows a body. One that these inputs never enter may not run on them."""
        for node in nodes:
            with suppress(CandidateError):
                self.step(node)

    def _results(self, body: onnx.GraphProto) -> list[Shape | None]:
        return [self._shapes.get(info.name) for info in body.output]

    def _enter_if(self, node: onnx.NodeProto) -> None:
        branches = {item.name: item.g for item in node.attribute}
        self._walk(inner for branch in branches.values() for inner in branch.node)
        results, others = self._results(branches["then_branch"]), self._results(branches["else_branch"])
        if results != others and not self._have(node.output) and not self.values.of(node.input[0]).item():
            results = others
        self._learn(node, results)

    def _learn(self, node: onnx.NodeProto, shapes: Iterable[Shape | None]) -> None:
        for name, shape in zip(node.output, shapes, strict=False):
            if name and shape is not None:
                self._shapes.setdefault(name, shape)

    def _hand_over(self, outer: Iterable[str], inner: Iterable[onnx.ValueInfoProto]) -> None:
        self._walk(helper.make_node("Identity", [name], [info.name]) for name, info in zip(outer, inner, strict=True))

    def _enter_scan(self, node: onnx.NodeProto) -> None:
        (body,), settings = bodies(node), {item.name: helper.get_attribute_value(item) for item in node.attribute}
        carried, names = len(body.input) - settings["num_scan_inputs"], node.input
        self._hand_over(names[:carried], body.input[:carried])
        self._know(start := f"{node.name}#start", np.array(0, np.int64))
        self._dtypes[start] = TensorProto.INT64
        axes = settings.get("scan_input_axes") or [0] * len(names)
        for name, info, axis in zip(names[carried:], body.input[carried:], axes, strict=False):
            self._walk([helper.make_node("Gather", [name, start], [info.name], axis=axis)])
        self._walk(body.node)
        results, steps = self._results(body), self._shapes[names[carried]][axes[0]]
        stacked = zip(results[carried:], settings.get("scan_output_axes") or [0] * len(results), strict=False)
        self._learn(node, [*results[:carried], *(_stacked(shape, steps, axis) for shape, axis in stacked)])

    def _enter_loop(self, node: onnx.NodeProto) -> None:
        (body,), (limit, condition, *carried) = bodies(node), [*node.input, "", ""][: max(len(node.input), 2)]
        self._know(body.input[0].name, np.array(0, np.int64))
        self._know(body.input[1].name, np.array(True))
        self._hand_over(carried, body.input[2:])
        self._walk(body.node)
        most = int(self.values.of(limit).item()) if limit else np.iinfo(np.int64).max
        most = max(most, 0) if not condition or self.values.of(condition).item() else 0
        if not (limit and self._never_breaks(body)):
            self._count_trips(node, most)
            return
        self.found.trips[node.name], results = most, self._results(body)[1:]
        if results[: len(carried)] == [self._shapes.get(name) for name in carried]:
            stacked = (_stacked(shape, most) for shape in results[len(carried) :])
            self._learn(node, [*results[: len(carried)], *stacked])

    def _never_breaks(self, body: onnx.GraphProto) -> bool:
        name = body.output[0].name
        while (writer := self._model.writer.get(name)) and writer.op_type in ("Cast", "Identity"):
            name = writer.reads[0]
        return name == body.input[1].name or bool(np.all(self._model.constants.get(name, False)))

    def _count_trips(self, node: onnx.NodeProto, most: int) -> None:
        """Runs a while loop with one more result, which has a row for each iteration."""
        counted, (limit, rows, row) = onnx.NodeProto(), (f"{node.name}#{part}" for part in ("limit", "rows", "row"))
        counted.CopyFrom(node)
        counted.input[:1], (body,) = [limit], bodies(counted)
        body.node.append(helper.make_node("Identity", [body.input[0].name], [row]))
        body.output.append(helper.make_tensor_value_info(row, TensorProto.INT64, None))
        counted.output.extend([*[""] * (len(body.output) - 2 - len(node.output)), rows])
        # Only a loop outside any body, on a real sample, is known to end.
        unsure = self._made_up or self._model.by_name[node.name].owner is not None
        for allowed in _TRIP_LIMITS if unsure else (most,):
            started = time.monotonic()
            results = self.values.run(counted, {limit: np.array(min(allowed, most), np.int64)})
            trips = len(results.pop(rows))
            if (ended := trips < allowed or trips == most) or time.monotonic() - started > _PATIENCE_SECONDS:
                break
        self.found.trips[node.name] = trips
        self.found.endless += [] if ended else [node.name]
        for name, value in results.items():
            self._know(name, value)
