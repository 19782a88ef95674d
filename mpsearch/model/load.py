"""Reads an ONNX file into a `Model`."""

import logging
import os
import re
import shlex
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, EncodeError
from onnx import TensorProto, numpy_helper

from mpsearch.model import weights
from mpsearch.model.graph import Model, Node
from mpsearch.model.kinds import Kind, kind_of
from mpsearch.model.magnitudes import range_problem
from mpsearch.model.normalise import TOO_DEEP, Normalised, normalise
from mpsearch.model.operands import Operands, classify, reads_of, writes_of
from mpsearch.model.protos import all_graphs, bodies, element_types, is_standard, opsets
from mpsearch.records.errors import InputError, brief
from mpsearch.records.formats import BF16, FP16, FP32, Array, Precision
from mpsearch.records.reasons import Cause

GivenModel = str | os.PathLike[str] | onnx.ModelProto
OLDEST_OPSET = 7
# It warns about what `normalise` reports or mends itself.
logging.getLogger("onnx_ir").setLevel(logging.ERROR)


def load_model(path: Path) -> Model:
    return from_proto(read_proto(path), path)


@contextmanager
def as_file(model: GivenModel) -> Iterator[Path]:
    """Yields the model's path. A proto is saved in a temporary file, and is not changed."""
    if not isinstance(model, onnx.ModelProto):
        yield Path(model)
        return
    if weights.data_files(model, Path()):
        raise InputError("The ModelProto refers to external data. Load that too, or pass the model's path.")
    with tempfile.TemporaryDirectory() as folder:
        try:
            (path := Path(folder, "model.onnx")).write_bytes(model.SerializeToString())
        except (EncodeError, ValueError):
            raise InputError("The ModelProto is over 2 GB. Save it with external data, and pass its path.") from None
        yield path


def read_proto(path: Path) -> onnx.ModelProto:
    """The file's proto, without its external data."""
    if path.suffix.lower() in (".caffemodel", ".prototxt"):
        files = map(path.with_suffix, (".prototxt", ".caffemodel"))
        raise InputError(
            f"{path} is a Caffe file, and mpsearch reads ONNX. This writes {path.with_suffix('.onnx')}: "
            "python -m venv caffe-env && caffe-env/bin/pip install caffe-onnx && "
            + shlex.join(["caffe-env/bin/caffe2onnx", *map(str, files), path.stem, str(path.parent)])
        )
    try:
        if path.is_file() and path.stat().st_size >= 2**31:
            raise InputError(f"{path} is over 2 GB, which no ONNX file can be. Export it with external data.")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the model {path}: {error.strerror}. Give the path of an .onnx file.") from None
    if content.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the model. Run `git lfs pull`.")
    try:
        proto = onnx.load_model_from_string(content)
    except DecodeError as error:
        if re.search("depth|nest", str(error), re.IGNORECASE):
            raise InputError(f"Cannot use {path}: {TOO_DEEP}.") from None
        proto = onnx.ModelProto()
    if not proto.graph.output or not proto.opset_import:
        raise InputError(
            f"{path} is not an ONNX model, or is truncated. Copy or export it again; convert other formats to ONNX."
        )
    if (version := opsets(proto).get("", OLDEST_OPSET)) < OLDEST_OPSET:
        raise InputError(f"{path} has opset {version}. Raise it to {OLDEST_OPSET} or more with onnx.version_converter.")
    return proto


def from_proto(proto: onnx.ModelProto, path: Path) -> Model:
    """Changes `proto`, which the caller must not use again. External data is looked for beside `path`."""
    arrays, data_files = weights.detach(proto, path)
    return assemble(proto, arrays, (path, *data_files))


def assemble(proto: onnx.ModelProto, arrays: Mapping[str, Array], files: tuple[Path, ...]) -> Model:
    """Makes a model from a proto whose stubs are keys of `arrays`."""
    path = files[0]
    try:
        normalised = normalise(proto)
        constants = _constants(normalised.proto, arrays)
        dtypes = element_types(normalised.proto)
    except InputError as error:
        raise InputError(f"Cannot use {path}: {error}.") from None
    except Exception as error:  # onnx and onnx-ir raise many types for a malformed graph, and wrap the cause.
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InputError(f"{path} is not a valid ONNX model: {brief(cause)}. Export it again.") from error
    return from_normalised(normalised, dtypes, constants, files)


def from_normalised(
    normalised: Normalised, dtypes: dict[str, int], constants: dict[str, Array], files: tuple[Path, ...]
) -> Model:
    return Model(files[0], files, normalised.proto, tuple(_nodes(normalised, dtypes, constants)), dtypes, constants)


def _constants(proto: onnx.ModelProto, arrays: Mapping[str, Array]) -> dict[str, Array]:
    constants = {}
    for graph in all_graphs(proto.graph):
        # A Constant node is left only where it writes a graph output.
        for item in (item for node in graph.node for item in node.attribute if weights.is_stub(item.t)):
            item.t.CopyFrom(numpy_helper.from_array(arrays[weights.location(item.t)], item.t.name))
        for tensor in graph.initializer:
            if weights.is_stub(tensor):
                constants[tensor.name] = arrays[weights.location(tensor)]
                weights.make_stub(tensor, tensor.name)
            else:
                constants[tensor.name] = numpy_helper.to_array(tensor)
    return constants


def _walk(graph: onnx.GraphProto, owner: str | None) -> Iterator[tuple[onnx.NodeProto, str | None]]:
    for node in graph.node:
        yield node, owner
        for body in bodies(node):
            yield from _walk(body, node.name)


def _nodes(normalised: Normalised, dtypes: Mapping[str, int], constants: Mapping[str, Array]) -> Iterator[Node]:
    graph, versions = normalised.proto.graph, opsets(normalised.proto)
    listed = [info.name for info in graph.input if info.name in constants and dtypes[info.name] == TensorProto.FLOAT]
    wide_inputs = {name for name in listed if range_problem(constants[name])}
    dequantized: set[str] = set()
    positions: dict[str | None, int] = {}
    index = 0
    for position, (proto, owner) in enumerate(_walk(graph, None)):
        positions[proto.name] = position
        index = normalised.indices.get(proto.name, index)
        reads, writes = reads_of(proto), writes_of(proto)
        operands = classify(proto, dtypes, versions)
        if proto.op_type == "DequantizeLinear":
            dequantized.update(writes)
        elif kind_of(proto.op_type) is Kind.HEAVY and dequantized.issuperset(reads[:2]):
            operands = Operands(lock=Cause.QUANTIZED_KERNEL())
        elif wide_inputs.intersection(reads):
            operands = Operands(lock=Cause.WIDE_INPUT())
        fixed = None if operands.reads or operands.writes else _own_precision(proto, dtypes)
        yield Node(
            position=position,
            index=index,
            name=proto.name,
            op_type=proto.op_type,
            proto=proto,
            owner=positions.get(owner),
            reads=reads,
            writes=writes,
            flexible_reads=operands.reads,
            flexible_writes=operands.writes,
            fixed=fixed,
            lock=operands.lock if fixed is FP32 else Cause.ALREADY_NARROW(format=fixed.name) if fixed else None,
            generated_name=proto.name in normalised.generated,
        )


def _own_precision(node: onnx.NodeProto, dtypes: Mapping[str, int]) -> Precision | None:
    """The precision of a node that is left as it is; None if it computes in none that is searched."""
    if is_standard(node, "Shape", "Size", "Constant"):
        return None
    for names in (node.output, node.input):
        kinds = {dtypes.get(name, TensorProto.UNDEFINED) for name in names if name}
        if kinds & {TensorProto.FLOAT, TensorProto.UNDEFINED}:
            return FP32
        if TensorProto.FLOAT16 in kinds:
            return FP16
    return BF16 if any(dtypes.get(name) == TensorProto.BFLOAT16 for name in (*node.input, *node.output)) else None
