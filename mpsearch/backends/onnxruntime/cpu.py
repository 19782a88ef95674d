"""ONNX Runtime on the CPU, with no optimisation: the source of the reference, and the emulator's host."""

import importlib.metadata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from mpsearch.backends.onnxruntime.missing import NO_KERNEL, UNREGISTERED, complaints, retype_missing
from mpsearch.model.builder import GraphBuilder
from mpsearch.model.ends import up_to_plugins
from mpsearch.model.graph import Model, Node
from mpsearch.model.protos import Namer, all_graphs, clone, find_schema, opsets, replace_nodes
from mpsearch.model.weights import is_stub
from mpsearch.records.errors import CandidateError, InputError, brief
from mpsearch.records.formats import FORMATS, Array, Precision
from mpsearch.records.signature import Outputs
from mpsearch.rewrite.stand_ins import make_comparable

_FATAL_ONLY = 4
_SAFE_IR_VERSION = 10
"""ONNX Runtime refuses a newer IR version outright, although it reads the graph the same."""


def session_options(custom_ops: Sequence[str | Path]) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    for library in custom_ops:
        try:
            options.register_custom_ops_library(str(Path(library).resolve()))
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise InputError(f"--custom-ops: ONNX Runtime cannot load {library}: {brief(error)}") from None
    return options


def clashing_installs() -> str | None:
    """The fix, if both distributions of ONNX Runtime are installed."""
    try:
        for name in ("onnxruntime", "onnxruntime-gpu"):
            importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None
    return (
        "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other. "
        "Run `pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu`."
    )


def as_array(value: Any) -> Array:
    """An output as one array. A sequence of maps gives a row for each, and any other is flattened."""
    if isinstance(value, dict):
        return np.array([item for _, item in sorted(value.items())])
    if isinstance(value, list) and value and all(isinstance(x, dict) and x.keys() == value[0].keys() for x in value):
        return np.stack([as_array(item) for item in value])
    if isinstance(value, list):
        return np.concatenate([as_array(item).ravel() for item in value]) if value else np.empty(0)
    return np.empty(0) if value is None else np.asarray(value)


def fed_weights(
    model: Model, exposed: Iterable[str] = (), also: Collection[str] = ()
) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """Returns a copy of the proto whose large weights are inputs, as are those in `also`, and the arrays to feed.

    No weight is ever copied.
    """
    proto = clone(model.proto)
    proto.ir_version = min(proto.ir_version, _SAFE_IR_VERSION)
    inputs = [info for info in proto.graph.input if info.name not in model.constants]
    feeds: dict[str, Array] = {}
    for graph in all_graphs(proto.graph):
        feeds |= {x.name: model.constants[x.name] for x in graph.initializer if is_stub(x) or x.name in also}
        small = [tensor for tensor in graph.initializer if tensor.name not in feeds]
        del graph.initializer[:]
        graph.initializer.extend(small)
    inputs += [helper.make_tensor_value_info(name, model.dtypes[name], array.shape) for name, array in feeds.items()]
    del proto.graph.input[:]
    proto.graph.input.extend(inputs)
    declared = {info.name for info in proto.graph.output}
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in exposed if name not in declared)
    return proto, feeds


def _shield_cast_pairs(model: Model, proto: onnx.ModelProto) -> None:
    """Puts an Identity behind each Cast of a Cast.

    Even with no optimisation, ONNX Runtime drops a pair that undoes itself, and forgets the subgraphs that read it.
    """
    casts = {name: node for name, node in model.writer.items() if node.op_type == "Cast"}
    shielded = {name for name, node in casts.items() if node.reads[0] in casts}
    if not shielded:
        return
    fresh = Namer(model.dtypes)
    for graph in list(all_graphs(proto.graph)):
        for place, node in reversed(list(enumerate(graph.node))):
            if shielded.intersection(node.output):
                name, node.output[0] = node.output[0], fresh(f"{node.output[0]}.cast")
                graph.node.insert(place + 1, helper.make_node("Identity", node.output, [name]))


def _with_fp32_ends(model: Model, proto: onnx.ModelProto) -> dict[str, str]:
    """ONNX Runtime takes and gives no BF16 arrays. Returns the FP32 tensor that stands in for each such end."""
    graph, stand_ins = proto.graph, dict[str, str]()
    ends = [info for info in (*graph.input, *graph.output) if model.dtypes.get(info.name) == onnx.TensorProto.BFLOAT16]
    fresh, inputs = Namer(model.dtypes if ends else ()), {info.name for info in graph.input}
    for info in ends:
        if (name := info.name) not in stand_ins:
            stand_ins[name] = fresh(f"{name}.fp32")
            if name in inputs:
                graph.node.insert(0, helper.make_node("Cast", [stand_ins[name]], [name], to=model.dtypes[name]))
            else:
                graph.node.append(helper.make_node("Cast", [name], [stand_ins[name]], to=onnx.TensorProto.FLOAT))
        info.name, info.type.tensor_type.elem_type = stand_ins[name], onnx.TensorProto.FLOAT
    return stand_ins


def _open(proto: onnx.ModelProto, options: Any) -> Any:
    try:
        return onnxruntime.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise CandidateError(brief(error)) from None


@cache
def _rounding_session(precision: Precision) -> Any:
    graph = GraphBuilder(Namer(["values"]), {})
    rounded = graph.op("Cast", graph.op("Cast", "values", to=FORMATS[precision].onnx_type), to=onnx.TensorProto.FLOAT)
    options = session_options(())
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena, options.intra_op_num_threads = False, 1
    return _open(graph.model({"values": None}, {rounded: None}), options)


def rounded_to(precision: Precision, values: Array) -> Array:
    """Returns in FP32 what a float format holds of FP32 values. NumPy is slower on large arrays."""
    rounded: Array = _rounding_session(precision).run(None, {"values": values})[0]
    return rounded


def _complaint(custom_ops: Sequence[Path], proto: onnx.ModelProto) -> str:
    proto.ir_version = _SAFE_IR_VERSION
    try:
        _open(proto, session_options(custom_ops))
    except CandidateError as error:
        return str(error)
    return ""


def runnable_part(model: Model, backend: str, custom_ops: Sequence[Path]) -> Model:
    """Returns the model up to the plugins that this backend cannot run.

    TensorRT runs its plugins, and a GPU provider may have a kernel for an operator that ONNX Runtime knows.
    """
    versions = opsets(model.proto)
    foreign = [node for node in model.nodes if backend != "tensorrt" and not find_schema(node.proto, versions)]
    plugins = [
        node.name
        for node, text in complaints(model, foreign, partial(_complaint, custom_ops))
        if UNREGISTERED.search(text) or (NO_KERNEL.search(text) and (backend == "emulate" or "_TRT" in node.op_type))
    ]
    return up_to_plugins(model, plugins)


class CpuSession:
    """Runs `proto`, a copy of the model's, which it changes further."""

    def __init__(
        self,
        model: Model,
        proto: onnx.ModelProto,
        custom_ops: Sequence[Path],
        in_order: bool = False,
        concurrent: bool = False,
    ) -> None:
        make_comparable(proto, model)
        _shield_cast_pairs(model, proto)
        self._names = list(dict.fromkeys(info.name for info in proto.graph.output))
        self._stand_ins = _with_fp32_ends(model, proto)
        self._fetched = [self._stand_ins.get(name, name) for name in self._names]
        options = session_options(custom_ops)
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_mem_pattern = False
        # Threads wait for each other at the arena's lock.
        options.enable_cpu_mem_arena = not concurrent
        if any(node.op_type == "ScatterND" and node.attribute("reduction", b"none") != b"none" for node in model.nodes):
            # Its threads lose each other's updates of one cell.
            options.intra_op_num_threads = 1
        if in_order:
            options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        # Planning the reuse of buffers is slow on long graphs, and trusts declared shapes.
        options.enable_mem_reuse = False
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            self._session = _open(proto, options)
        except CandidateError as error:
            if not (NO_KERNEL.search(str(error)) and retype_missing(model, proto, partial(_complaint, custom_ops))):
                raise
            self._session = _open(proto, options)
        self._session.disable_fallback()

    def run(self, feeds: Mapping[str, Array]) -> Outputs:
        if stand_ins := self._stand_ins:
            feeds = {stand_ins.get(n, n): np.asarray(a, np.float32) if n in stand_ins else a for n, a in feeds.items()}
        try:
            values = self._session.run(self._fetched, feeds)
        except Exception as error:
            raise CandidateError(brief(error)) from None
        return {name: as_array(value) for name, value in zip(self._names, values, strict=True)}


class PlainSession:
    """The model as it is. `exposed` names inner tensors to return too."""

    def __init__(self, model: Model, custom_ops: Sequence[Path] = (), exposed: Iterable[str] = ()) -> None:
        proto, self._weights = fed_weights(model, exposed)
        self._session = CpuSession(model, proto, custom_ops)

    def run(self, sample: Mapping[str, Array]) -> Outputs:
        return self._session.run({**self._weights, **sample})


class PartSession(CpuSession):
    """Some nodes of the model, which must be given all that they `read`. It returns those `outputs` that they write."""

    def __init__(self, model: Model, nodes: Sequence[Node], reads: Sequence[str], outputs: Sequence[str]) -> None:
        inputs = [helper.make_tensor_value_info(name, model.dtypes[name], None) for name in reads]
        results = [onnx.ValueInfoProto(name=name) for name in outputs if name not in reads]
        graph = helper.make_graph([node.proto for node in nodes], "part", inputs, results)
        proto = helper.make_model(graph, opset_imports=model.proto.opset_import, ir_version=_SAFE_IR_VERSION)
        super().__init__(replace(model, tail=None), proto, ())


class ExtremesSession:
    """Returns the outputs and the tensors in `whole`. Each other FP32 tensor is freed, and gives its least and most."""

    def __init__(self, model: Model, custom_ops: Sequence[Path], whole: Sequence[str]) -> None:
        proto, self._weights = fed_weights(model, whole)
        graph, fresh = proto.graph, Namer(model.dtypes)
        self._extremes: dict[str, list[str]] = {}
        nodes, returned = [], {*model.compared, *(info.name for info in graph.output)}
        for node in graph.node:
            nodes.append(node)
            for name in node.output if model.runs(model.by_name[node.name]) else ():
                if model.dtypes.get(name) == onnx.TensorProto.FLOAT and name not in returned:
                    self._extremes[name] = ends = [fresh(f"{name}.least"), fresh(f"{name}.most")]
                    for op_type, end in zip(("ReduceMin", "ReduceMax"), ends, strict=True):
                        nodes.append(helper.make_node(op_type, [name], [end]))
                        graph.output.add(name=end)
        replace_nodes(graph, nodes)
        self._session = CpuSession(model, proto, custom_ops, in_order=True)

    def run(self, sample: Mapping[str, Array]) -> Outputs:
        found = self._session.run({**self._weights, **sample})
        extremes = {name: np.append(*map(found.pop, ends)) for name, ends in self._extremes.items()}
        return found | extremes
