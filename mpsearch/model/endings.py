"""The last nodes before each output, as far as they add a level to what the model has learned, or pass a choice on."""

from dataclasses import dataclass

from mpsearch.model.flow import from_inputs, reachable, reversed_links, value_sources
from mpsearch.model.graph import Model, Node
from mpsearch.model.kinds import MOVES_DATA, Kind
from mpsearch.model.protos import is_standard

CHOICES = ("ArgMax", "ArgMin")
_ADDS = ("Add", "Sub", "Sum")
_KEEPS_LEVEL = ("Clip", "Div", "Max", "Min", "Mul", "Relu", "Where", *_ADDS)
_BIASED_BY_CHANNEL = ("BatchNormalization", "Conv", "ConvTranspose", "InstanceNormalization")
_LOOKUPS = {"ArrayFeatureExtractor": 1, "CategoryMapper": 0, "Gather": 1, "LabelEncoder": 0}
"""The slot of the index in each operator that can turn a class number into its label."""


@dataclass(frozen=True)
class Ending:
    """Nodes that compute some outputs again, once other values stand in for their `starts`."""

    starts: tuple[str, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]

    @property
    def reads(self) -> list[str]:
        """The starts, and the other tensors that the nodes need."""
        written = {name for node in self.nodes for name in node.writes}
        read = (name for node in self.nodes for name in node.reads if name and name not in written)
        return list(dict.fromkeys([*self.starts, *read]))


class Endings:
    def __init__(self, model: Model) -> None:
        self._model, self._sources = model, value_sources(model)
        users = reversed_links(self._sources)
        products = (name for node in model.nodes if node.kind is Kind.HEAVY for name in node.writes)
        self._computed = from_inputs(model, users)
        self.learned = reachable(self._computed.intersection(products), users)
        """The tensors that depend on a product."""

        def is_pointwise(name: str) -> bool:
            writer = model.writer[name]
            return writer.kind in (Kind.POINTWISE, Kind.VIEW) or writer.op_type == "Transpose"

        self._like_inputs = reachable(self._computed - model.writer.keys(), users, is_pointwise)

    def of_levels(self) -> Ending:
        """An output's level is what it would be if the learned part were zero.

        That is a bias, or a statistic of the inputs that is added back, such as a series' mean or its last value.
        The starts are the learned tensors, which `bias_of` may still give a level.
        """
        model, links, outputs = self._model, dict[str, list[str]](), list[str]()
        pending = [name for name in model.compared if name in self.learned and model.is_float(name)]
        for name in pending:
            if name not in links:
                links[name] = self._learned_operands(name)
                pending += links[name]
        for output in (name for name in model.compared if name in links):
            writers = ((name, model.writer[name]) for name in reachable([output], links))
            if any(node.op_type in _ADDS if links[name] else self.bias_of(name) for name, node in writers):
                outputs.append(output)
        return self._ending(outputs, links)

    def bias_of(self, name: str) -> tuple[str, float, bool] | None:
        """Returns the constant that a tensor's writer adds, its factor, and whether it lies along axis 1."""
        node = self._model.writer[name]
        if not is_standard(node.proto, "Gemm", "LayerNormalization", *_BIASED_BY_CHANNEL) or name != node.writes[0]:
            return None
        bias = next((item for item in node.reads[2:3] if item in self._model.constants), None)
        return None if bias is None else (bias, node.attribute("beta", 1.0), node.op_type in _BIASED_BY_CHANNEL)

    def of_choices(self) -> Ending:
        """The starts are the results of an ArgMax, and the outputs hold them as labels or as positions."""
        model, links = self._model, dict[str, list[str]]()
        for node in (node for node in model.nodes if node.owner is None and model.runs(node)):
            if is_standard(node.proto, *CHOICES):
                links[node.writes[0]] = []
            elif (chosen := [name for name in node.reads if name in links]) and self._passes_choice(node, chosen):
                links |= {name: chosen for name in node.writes if model.dtypes.get(name, 0) > 0}
        return self._ending([name for name in model.compared if name in links], links)

    def _ending(self, outputs: list[str], links: dict[str, list[str]]) -> Ending:
        names, writer = reachable(outputs, links), self._model.writer
        nodes = sorted({writer[name] for name in names if links[name]}, key=lambda node: node.position)
        return Ending(tuple(sorted(name for name in names if not links[name])), tuple(nodes), tuple(outputs))

    def _learned_operands(self, result: str) -> list[str]:
        """Returns the operands whose level a tensor's writer passes on; none if the search for a level ends here."""
        node = self._model.writer[result]
        floats = [name for name in self._sources[result] if self._model.is_float(name)]
        learned = [name for name in floats if name in self.learned]
        if is_standard(node.proto, *MOVES_DATA):
            return [node.reads[0]] * (learned == [node.reads[0]])
        if is_standard(node.proto, "Concat"):
            return learned if learned == floats else []
        # An input that is added whole is a state or a picture, which the user does not look past.
        adds_input = node.op_type in _ADDS and self._like_inputs.intersection(floats)
        divides = node.op_type == "Div" and node.reads[1] in learned
        passes = is_standard(node.proto, *_KEEPS_LEVEL) and len(learned) == 1 and not adds_input and not divides
        return learned if passes else []

    def _passes_choice(self, node: Node, chosen: list[str]) -> bool:
        """A choice that picks among computed values or among vectors goes on into floats, where a flip does harm."""
        if is_standard(node.proto, "Concat"):
            return True
        if self._computed.intersection(self._sources.get(node.writes[0], node.reads)).difference(chosen):
            return False
        if (slot := _LOOKUPS.get(node.op_type)) is not None and chosen == [node.reads[slot]]:
            table = self._model.constants.get(node.reads[0])
            return not slot or (table is not None and table.ndim == 1)
        return node.kind is Kind.POINTWISE or (is_standard(node.proto, *MOVES_DATA) and chosen == [node.reads[0]])
