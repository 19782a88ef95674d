"""Writes the small helper graphs that are added to a model to emulate or to measure it."""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from mpsearch.model.protos import Namer

Operand = str | float | list[int]


class GraphBuilder:
    """Collects nodes. An operand that is a number or a list becomes a constant of the main graph."""

    def __init__(self, name: Namer, constants: dict[str, TensorProto]) -> None:
        self.proto, self._name, self._constants = onnx.GraphProto(name="gate"), name, constants

    def op(self, op_type: str, *operands: Operand, **attributes: Any) -> str:
        reads = [item if isinstance(item, str) else self.constant(item) for item in operands]
        self.proto.node.append(helper.make_node(op_type, reads, [result := self._name.numbered()], **attributes))
        return result

    def results(self, count: int, op_type: str, *operands: Operand, **attributes: Any) -> list[str]:
        """Adds an operator that has several results."""
        self.op(op_type, *operands, **attributes)
        self.proto.node[-1].output.extend(self._name.numbered() for _ in range(count - 1))
        return list(self.proto.node[-1].output)

    def like(self, proto: onnx.NodeProto, *reads: str, without: str = "") -> str:
        """Adds the operator of `proto` with its attributes, on other operands."""
        result = self.op(proto.op_type, *reads)
        self.proto.node[-1].attribute.extend(item for item in proto.attribute if item.name != without)
        return result

    def declare(self, element_type: int, shape: list[int] | None = None) -> str:
        self.proto.input.append(helper.make_tensor_value_info(name := self._name.numbered(), element_type, shape))
        return name

    def returning(self, *names: str) -> onnx.GraphProto:
        self.proto.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        return self.proto

    def inner(self) -> "GraphBuilder":
        return GraphBuilder(self._name, self._constants)

    def constant(self, value: float | list[int] | tuple[float, ...]) -> str:
        if (key := repr(value)) not in self._constants:
            array = np.array(value, np.int64 if isinstance(value, list) else np.float32)
            self._constants[key] = numpy_helper.from_array(array, self._name.numbered())
        return self._constants[key].name
