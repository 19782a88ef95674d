"""Rescales a model: stores each weight with the exponents of its reads, and adds a Mul where an activation's changes.

The result has the same inputs, outputs and node names, and depends on nothing but the model and the exponents.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from mpsearch.model import weights
from mpsearch.model.ends import with_ends_of
from mpsearch.model.graph import Model, Node
from mpsearch.model.load import from_normalised
from mpsearch.model.normalise import Normalised
from mpsearch.model.protos import Namer, all_graphs, bodies, clone, replace_nodes
from mpsearch.model.scaling import is_weight, operands, rule_of
from mpsearch.records.errors import InputError
from mpsearch.records.formats import Array
from mpsearch.records.manifest import Mends, Scale, Scaling
from mpsearch.rewrite.centring import centre

ADDED = "#rescale"
"""The name of an added Mul is that of the node before it, with this."""
Exponents = Mapping[int, Sequence[int]]
"""By position, the exponent of each read and then each write. A node that is left out has only zeros."""
Version = tuple[str, int]
"""A tensor of the original, with an exponent."""


@dataclass(frozen=True)
class Rescaled:
    model: Model
    versions: dict[str, Version]
    """What each tensor holds, unless it is the original's of that name, unchanged."""


def mended(model: Model, mends: Mends) -> Model:
    """Returns the model as a manifest or a study has changed it."""
    return replay(centre(model, mends.centred), mends.exponents).model


def replay(model: Model, scalings: Sequence[Scaling]) -> Rescaled:
    """Applies recorded exponents. They may have been edited by hand, so any that would change a result are refused."""
    exponents: dict[int, Sequence[int]] = {}
    for item in scalings:
        if (node := model.by_name.get(item.layer)) is None:
            raise InputError(f"The manifest has exponents for '{item.layer}', which {model.path} does not have.")
        if node.position in exponents:
            raise InputError(f"The manifest lists the exponents of '{item.layer}' twice. Keep one line.")
        exponents[node.position] = given = (*item.reads, *item.writes)
        counted = (len(item.reads), len(item.writes)) == (len(node.reads), len(node.writes))
        if not counted or not rule_of(model, node).holds(given):
            raise InputError(
                f"The manifest's exponents for '{item.layer}' would change the result of that {node.op_type}. "
                "Restore the line, or search again."
            )
    return rescale(model, exponents)


def rescale(model: Model, exponents: Exponents) -> Rescaled:
    return _Rewriter(model, exponents).run() if exponents else Rescaled(model, {})


class _Rewriter:
    def __init__(self, model: Model, exponents: Exponents) -> None:
        self._model, self._exponents = model, exponents
        self._value_name, self._node_name = Namer([*model.dtypes, *model.writer]), Namer(model.by_name)
        self._dtypes, self._constants = dict(model.dtypes), dict(model.constants)
        self._factors: dict[int, TensorProto] = {}
        self._added: set[str] = set()
        self._stored: dict[str, int] = {}
        self._wanted: dict[str, set[int]] = {name: {0} for name in model.outputs}
        for node in model.nodes:
            for slot, (name, exponent) in enumerate(self._versions(node)):
                if slot < len(node.reads):
                    self._wanted.setdefault(name, set()).add(exponent)
                else:
                    self._stored[name] = exponent
        self._stored |= {name: min(found, key=abs) for name, found in self._wanted.items() if is_weight(model, name)}
        self._names: dict[Version, str] = {}
        for name in filter(None, dict.fromkeys([*self._wanted, *self._stored])):
            stored = self._stored.setdefault(name, 0)
            for exponent in sorted({stored, *self._wanted.get(name, ())}):
                keeps_name = exponent == (0 if name in model.outputs else stored)
                if exponent or not keeps_name:
                    self._names[name, exponent] = name if keeps_name else self._new_float(f"{name}_scaled")

    def run(self) -> Rescaled:
        model, proto = self._model, clone(self._model.proto)
        for graph in all_graphs(proto.graph):
            self._scale_weights(graph)
        self._rewire(proto.graph)
        proto.graph.initializer.extend(self._factors.values())
        generated = frozenset({*self._added, *(node.name for node in model.nodes if node.generated_name)})
        normalised = Normalised(proto, {node.name: node.index for node in model.nodes}, generated)
        scaled = from_normalised(normalised, self._dtypes, self._constants, model.files)
        scaled = replace(scaled, scales=tuple(map(self._scale_pair, model.scales)), clamp_to=model.clamp_to)
        return Rescaled(with_ends_of(scaled, model), {name: version for version, name in self._names.items()})

    def _scale_pair(self, item: Scale) -> Scale:
        factor = 2.0 ** self._versions(self._model.by_name[item.layer])[item.slot][1]
        scale = tuple(step * factor for step in item.scale) if isinstance(item.scale, tuple) else item.scale * factor
        return item.model_copy(update={"scale": scale, "unsmoothed": item.unsmoothed and item.unsmoothed * factor})

    def _versions(self, node: Node) -> list[Version]:
        names = operands(node)
        return list(zip(names, self._exponents.get(node.position, [0] * len(names)), strict=True))

    def _name(self, name: str, exponent: int) -> str:
        return self._names.get((name, exponent), name)

    def _others(self, name: str) -> list[int]:
        """Returns the exponents that a tensor is read with, and not stored with."""
        return sorted(self._wanted.get(name, set()) - {self._stored.get(name, 0)})

    def _new_float(self, wanted: str) -> str:
        self._dtypes[name := self._value_name(wanted)] = TensorProto.FLOAT
        return name

    def _constant(self, name: str, values: Array) -> TensorProto:
        self._constants[name] = values
        if values.size < weights.LARGE:
            return numpy_helper.from_array(values, name)
        weights.make_stub(tensor := TensorProto(name=name, data_type=TensorProto.FLOAT, dims=values.shape), name)
        return tensor

    def _scale_weights(self, graph: onnx.GraphProto) -> None:
        for tensor in [item for item in graph.initializer if is_weight(self._model, item.name)]:
            name = tensor.name
            for exponent in self._others(name):
                graph.initializer.append(self._constant(self._name(name, exponent), self._scaled(name, exponent)))
            if exponent := self._stored.get(name, 0):
                tensor.CopyFrom(self._constant(name, self._scaled(name, exponent)))

    def _scaled(self, name: str, exponent: int) -> Array:
        try:
            with np.errstate(over="raise"):
                return np.asarray(self._model.constants[name] * np.ldexp(np.float32(1), exponent))
        except FloatingPointError:
            raise InputError(f"The weight '{name}' times 2^{exponent} is too large for FP32. Search again.") from None

    def _rewire(self, graph: onnx.GraphProto) -> None:
        nodes = list(self._muls(info.name for info in graph.input))
        for proto in graph.node:
            node = self._model.by_name[proto.name]
            names = [self._name(*version) for version in self._versions(node)]
            proto.input[:], returned = names[: len(proto.input)], iter(names[len(proto.input) :])
            proto.output[:] = names[len(node.reads) :][: len(proto.output)]
            for body in bodies(proto):
                self._rewire(body)
                for info in body.output:
                    info.name = next(returned)
            self._scale_epsilon(node, proto)
            nodes += [proto, *self._muls(node.proto.output)]
        replace_nodes(graph, nodes)

    def _scale_epsilon(self, node: Node, proto: onnx.NodeProto) -> None:
        if node.position in self._exponents and (epsilon := rule_of(self._model, node).epsilon):
            value, slot, power = epsilon
            kept = [item for item in node.proto.attribute if item.name != "epsilon"]
            del proto.attribute[:]
            scaled = value * 2.0 ** (power * self._exponents[node.position][slot])
            proto.attribute.extend([*kept, helper.make_attribute("epsilon", scaled)])

    def _muls(self, tensors: Iterable[str]) -> Iterator[onnx.NodeProto]:
        """Each Mul stands right behind the writer, and is named after it, since a retrained model renames values."""
        for name in tensors:
            for exponent in self._others(name):
                stored, writer = self._stored[name], self._model.writer.get(name)
                if (step := exponent - stored) not in self._factors:
                    factor = np.array(2.0**step, np.float32)
                    self._factors[step] = self._constant(self._new_float(f"two_to_the_{step}"), factor)
                self._added.add(title := self._node_name(f"{writer.name if writer else name}{ADDED}"))
                reads = [self._name(name, stored), self._factors[step].name]
                yield helper.make_node("Mul", reads, [self._name(name, exponent)], title)
