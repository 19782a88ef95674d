"""Large tensors, kept out of the proto so that it stays cheap to copy and under protobuf's 2 GB.

In their place the proto holds stubs: tensors whose external data location is a key into a table of arrays.

onnx-ir's lazy and external tensors are not used for this. Shape inference, the checker and ONNX Runtime all take
protos, and onnx-ir loads a lazy tensor whenever it makes one. Its external tensors need a file, which the weights of
an ordinary model and those rounded on the fly do not have.
"""

import math
from collections.abc import Callable, Iterator
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from mpsearch.model.protos import all_graphs, all_nodes, bodies, is_standard
from mpsearch.records.errors import InputError
from mpsearch.records.formats import Array, is_float

LARGE = 16_384
"""Elements from which a tensor is kept outside the proto."""
INLINE_BYTES = 1 << 30
"""A file with more weights than this gets a data file beside it."""
_ALIGNMENT = 1 << 16
_PLAIN_TYPES = {
    getattr(TensorProto, name)
    for name in ("FLOAT", "FLOAT16", "DOUBLE", "BOOL", "INT8", "UINT8", "INT16", "UINT16", "INT32", "INT64")
}
_CONTENT = ("raw_data", "float_data", "int32_data", "int64_data", "double_data", "external_data", "data_location")


def is_stub(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def location(tensor: TensorProto) -> str:
    return next((entry.value for entry in tensor.external_data if entry.key == "location"), "")


def make_stub(tensor: TensorProto, where: str, **more: int) -> None:
    _clear(tensor)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": where, **more}.items():
        tensor.external_data.add(key=key, value=str(value))


def detach(model: onnx.ModelProto, path: Path) -> tuple[dict[str, Array], list[Path]]:
    """Replaces large tensors by stubs, and reads small external ones in.

    Returns the arrays by stub location, and the data files in name order. External arrays are memory-mapped.
    """
    arrays: dict[str, Array] = {}
    files: dict[str, Array] = {}
    for tensor, is_weight in _tensors(model):
        large = is_weight and tensor.data_type in _PLAIN_TYPES and math.prod(tensor.dims) >= LARGE
        try:
            if is_stub(tensor):
                raw = _external_bytes(tensor, path, files)
                if not large:
                    _clear(tensor)
                    tensor.raw_data = raw.tobytes()
                    continue
                array = raw.view(helper.tensor_dtype_to_np_dtype(tensor.data_type)).reshape(tensor.dims)
            elif large:
                array = numpy_helper.to_array(tensor)
            else:
                continue
        except ValueError as error:
            raise InputError(f"{path}: the data of '{tensor.name}' is damaged ({error}). Export it again.") from None
        make_stub(tensor, str(len(arrays)))
        arrays[location(tensor)] = array
    return arrays, [path.parent / name for name in sorted(files)]


def data_files(model: onnx.ModelProto, path: Path) -> list[Path]:
    """The external data files that the model at `path` names."""
    return [path.parent / name for name in {location(tensor) for tensor, _ in _tensors(model) if is_stub(tensor)}]


def save(model: onnx.ModelProto, weight: Callable[[str], Array], path: Path) -> None:
    """Writes `model`, with `weight(location)` for each stub. It changes the proto."""
    stubs = [tensor for graph in all_graphs(model.graph) for tensor in graph.initializer if is_stub(tensor)]
    if sum(_plain_size(tensor) for tensor in stubs) <= INLINE_BYTES:
        for tensor in stubs:
            _inline(tensor, weight(location(tensor)))
    else:
        data_path = path.with_name(path.name + ".data")
        with data_path.open("wb") as file:
            for tensor in stubs:
                array = np.ascontiguousarray(weight(location(tensor)))
                file.write(bytes(-file.tell() % _ALIGNMENT))
                make_stub(tensor, data_path.name, offset=file.tell(), length=array.nbytes)
                file.write(array.view(np.uint8).data)
    path.write_bytes(model.SerializeToString(deterministic=True))


def save_hollow(model: onnx.ModelProto, weight: Callable[[str], Array], path: Path) -> None:
    """As `save`, for a file of which only types and shapes are read. Its large float weights are all zeros."""
    stubs = [tensor for graph in all_graphs(model.graph) for tensor in graph.initializer if is_stub(tensor)]
    with (data_path := path.with_name(path.name + ".data")).open("wb") as file:
        file.truncate(max(map(_plain_size, stubs), default=0))
    for tensor in stubs:
        if is_float(helper.tensor_dtype_to_np_dtype(tensor.data_type)):
            make_stub(tensor, data_path.name, offset=0, length=_plain_size(tensor))
        else:
            _inline(tensor, weight(location(tensor)))
    path.write_bytes(model.SerializeToString())


def _inline(tensor: TensorProto, values: Array) -> None:
    _clear(tensor)
    tensor.raw_data = values.tobytes()


def _clear(tensor: TensorProto) -> None:
    for name in _CONTENT:
        tensor.ClearField(name)


def _plain_size(tensor: TensorProto) -> int:
    return int(math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize)


def _tensors(model: onnx.ModelProto) -> Iterator[tuple[TensorProto, bool]]:
    """Every tensor, and whether it is a weight and not some operator's attribute."""
    yield from ((tensor, True) for tensor in model.graph.initializer)
    for scope in (model.graph, *model.functions):
        for node in all_nodes(scope.node):
            for body in bodies(node):
                yield from ((tensor, True) for tensor in body.initializer)
            for item in node.attribute:
                for tensor in [item.t] if item.HasField("t") else item.tensors:
                    yield tensor, is_standard(node, "Constant")


def _external_bytes(tensor: TensorProto, model_path: Path, files: dict[str, Array]) -> Array:
    name = location(tensor)
    if name not in files:
        files[name] = _map_file(name, model_path)
    entries = {entry.key: entry.value for entry in tensor.external_data}
    start = int(entries.get("offset", 0))
    usual = _plain_size(tensor) if tensor.data_type in _PLAIN_TYPES else len(files[name]) - start
    end = start + (int(entries.get("length", 0)) or usual)
    if not 0 <= start <= end <= len(files[name]):
        raise InputError(
            f"{model_path.parent / name} is truncated: '{tensor.name}' ends at byte {end:,}, "
            f"and the file has {len(files[name]):,}. Copy it again."
        )
    return files[name][start:end]


def _map_file(name: str, model_path: Path) -> Array:
    path = model_path.parent / name
    # Model caches link both the model and its data into one folder of blobs, so that folder counts too.
    folders = model_path.parent.resolve(), model_path.resolve().parent
    spelled = PureWindowsPath(name)
    if spelled.anchor or ".." in spelled.parts or not any(map(path.resolve().is_relative_to, folders)):
        raise InputError(
            f"{model_path} names external data at '{name}', which leaves the model's folder. "
            "Save the model with its data file beside it."
        )
    if not path.is_file():
        raise InputError(f"{model_path} keeps its weights in {path}, which is missing. Copy it beside the model.")
    return np.asarray(np.memmap(path, np.uint8, "r")) if path.stat().st_size else np.empty(0, np.uint8)
