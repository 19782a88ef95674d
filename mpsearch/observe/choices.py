"""Finds the choices whose flips do harm, and what must stay FP32 for their sake.

A choice ranks, compares or rounds learned values. Where its ties are within reach of rounding, it flips on some input,
however many samples pass. So a tie is tipped on purpose: FP32 runs once with a value just short of the tie and once
with it just beyond, and the metric judges the difference. A router fails that test, and a leaky ReLU passes it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from onnx import helper

from mpsearch.backends.onnxruntime.cpu import CpuSession, fed_weights
from mpsearch.model.flow import reachable, value_sources
from mpsearch.model.graph import Model, Node
from mpsearch.model.kinds import COMPARISONS, ROUNDINGS
from mpsearch.model.protos import Namer, is_standard, replace_nodes
from mpsearch.observe.guards import Guards
from mpsearch.observe.reference import Case, Reference
from mpsearch.observe.ties import SELECTIONS, Ties, find_ties, is_out_of_reach
from mpsearch.records.errors import CandidateError
from mpsearch.records.formats import is_float
from mpsearch.records.reasons import Cause, Reason
from mpsearch.records.signature import CaseInput, Outputs, Sample
from mpsearch.similarity.comparer import Comparer, Row

_NUDGE = 1e-4
"""This share of the values' size is far above FP32's rounding, and far below FP16's."""


def _result(node: Node) -> str:
    return node.writes[node.op_type == "TopK"]


class Choices:
    """It is shown the FP32 tensors of each sample, and then says which nodes the choices hold."""

    def __init__(self, model: Model, guards: Guards, outputs: Sequence[str], custom_ops: Sequence[Path]) -> None:
        self._model, self._guards, self._custom_ops, self._sources = model, guards, custom_ops, value_sources(model)
        into_floats = reachable(filter(model.is_float, reachable(outputs, self._sources)), self._sources)
        self._nodes = [
            node
            for node in model.nodes
            if node.position in guards.decisions or (self._is_choice(node) and _result(node) in into_floats)
        ]
        self._seen: dict[int, dict[str, tuple[Case, Ties]]] = {node.position: {} for node in self._nodes}
        self._nudged: _NudgedSession | None = None

    def _is_choice(self, node: Node) -> bool:
        truncates = is_standard(node.proto, "Cast", "CastLike") and self._model.dtypes.get(node.writes[0], 0) > 0
        truncates = truncates and not is_float(helper.tensor_dtype_to_np_dtype(self._model.dtypes[node.writes[0]]))
        chooses = truncates or is_standard(node.proto, *SELECTIONS, *COMPARISONS, *ROUNDINGS)
        return chooses and bool(self._guards.learned.intersection(self._sources.get(node.writes[0], ())))

    def observe(self, case: Case, tensors: Outputs) -> None:
        for node in self._nodes:
            known = [tensors.get(name, self._model.constants.get(name)) for name in node.reads]
            operands = [item for item in known if item is not None and item.size]
            slots = [slot for slot, name in enumerate(node.reads[:2]) if name in self._guards.learned]
            if slots and _result(node) in tensors and len(operands) == len(known):
                slot = max(slots, key=lambda at: operands[at].size)
                if ties := find_ties(self._model, node, slot, operands, tensors[_result(node)]):
                    self._seen[node.position][case.id] = case, ties

    def held(self, reference: Reference, comparer: Comparer) -> tuple[dict[int, Reason], dict[int, Reason]]:
        """Returns by position why nodes stay in FP32, and why they stay out of 8 bits."""
        ties = {node: [item for _, item in self._seen[node.position].values()] for node in self._nodes}
        clear = {_result(node) for node in self._nodes if is_out_of_reach(ties[node])}
        fp32, floats = dict[int, Reason](), dict[int, Reason]()
        detector = reference.reader.detector
        is_matched = all(case.provenance.detections for case in reference.samples)
        judged = detector.choices if is_matched and comparer.allows_near_ties(detector.outputs) else ()
        for node in reversed(self._nodes):
            if node in judged or node.position in fp32 or (node.position in floats and _result(node) in clear):
                continue
            if not ties[node]:
                reason = Cause.UNSEEN_DECISION(node=node.name) if self._may_do_harm(node) else None
            elif harm := self._harm(node, reference, comparer):
                reason = Cause.DECISION(node=node.name, margin=min(item.distance for item in ties[node]), harm=harm)
            else:
                reason = None
            if reason:
                floats |= dict.fromkeys(self._feeding(node, set()), Cause.FEEDS_DECISION(node=node.name))
                fp32 |= dict.fromkeys(() if _result(node) in clear else self._feeding(node, clear), reason)
        self._nudged = None
        return fp32, floats

    def _feeding(self, choice: Node, clear: set[str]) -> list[int]:
        """The choice, and the flexible nodes whose rounding can move it. None gets past a choice that is `clear`."""
        names, writer = reachable(choice.reads, self._sources, lambda name: name not in clear), self._model.writer
        return sorted({node.position for node in (choice, *(writer[n] for n in names if n in writer)) if node.flexible})

    def _may_do_harm(self, node: Node) -> bool:
        """Judges by the graph a choice whose ties cannot be tried. A Where that picks what was compared is smooth."""
        if node.position in self._guards.decisions:
            return True
        readers, compared = self._model.readers.get(_result(node), ()), self._guards.learned.intersection(node.reads)
        smooth = all(reader.op_type == "Where" and compared.intersection(reader.reads) for reader in readers)
        return node.owner is not None and not smooth

    def _harm(self, node: Node, reference: Reference, comparer: Comparer) -> str | None:
        """Says what tipping does, if the floor and the margin do not allow it. Many choices get few samples each."""
        seen, rows = list(self._seen[node.position].values()), dict[str, Row]()
        try:
            for case, ties in seen[: max(2 * len(seen) // len(self._nodes), 2)]:
                for row in self._tipped(node, case.sample, ties, reference, comparer):
                    rows[str(len(rows))] = row
                    for name, score in comparer.scores(rows).outputs.items():
                        if not score.similarity or score.similarity_bound < comparer.goals.floors[name]:
                            return f"brings the similarity of '{name}' down to {score.similarity:.4g}"
        except CandidateError:
            return "makes the model fail"
        return None

    def _tipped(
        self, node: Node, sample: Sample, ties: Ties, reference: Reference, comparer: Comparer
    ) -> Iterator[Row]:
        if self._nudged is None:
            tensors = {item.tensor for seen in self._seen.values() for _, item in seen.values()}
            exposed = [*reference.reader.needs, *(_result(item) for item in self._nodes if self._seen[item.position])]
            self._nudged = _NudgedSession(self._model, self._custom_ops, tensors, exposed)
        for element, gap in ties.nearest:
            if found := _across_tie(partial(self._nudged.run, sample, ties, element), _result(node), gap, ties.size):
                case = reference.case_of(CaseInput("at a tie", "corner", sample), lambda _: found[0])
                yield reference.compare(comparer, case, found[1])


def _across_tie(run: Callable[[float], Outputs], result: str, gap: float, size: float) -> list[Outputs]:
    """Returns the tensors just before and just after `result` changes, as a value moves by about `gap`, if it does."""
    step = math.copysign(_NUDGE * size, gap)
    # A threshold may follow the values, as their mean does. The tie is then found by bisection.
    for ends in ([gap - step, gap + step], [0, 2 * gap]):
        found = [run(end) for end in ends]
        if not np.array_equal(found[0][result], found[1][result]):
            while abs(ends[1] - ends[0]) > 3 * abs(step) > 0:
                tensors = run(middle := sum(ends) / 2)
                side = int(not np.array_equal(tensors[result], found[0][result]))
                ends[side], found[side] = middle, tensors
            return found
    return []


class _NudgedSession:
    """The FP32 model, with an input that is added to each of some tensors before any node reads it."""

    def __init__(self, model: Model, custom_ops: Sequence[Path], tensors: set[str], exposed: Sequence[str]) -> None:
        proto, self._feeds = fed_weights(model, dict.fromkeys([*model.compared, *exposed]))
        fresh, nodes, self._inputs = Namer(model.dtypes), [], dict[str, str]()
        for node in proto.graph.node:
            nodes.append(node)
            for slot, name in [(slot, name) for slot, name in enumerate(node.output) if name in tensors]:
                node.output[slot], self._inputs[name] = fresh.numbered(), (nudge := fresh.numbered())
                nodes.append(helper.make_node("Add", [node.output[slot], nudge], [name]))
                proto.graph.input.append(helper.make_tensor_value_info(nudge, model.dtypes[name], None))
                self._feeds[nudge] = np.zeros((), helper.tensor_dtype_to_np_dtype(model.dtypes[name]))
        replace_nodes(proto.graph, nodes)
        self._session = CpuSession(model, proto, custom_ops)

    def run(self, sample: Sample, ties: Ties, element: int, amount: float) -> Outputs:
        nudge = np.zeros(ties.shape, self._feeds[name := self._inputs[ties.tensor]].dtype)
        nudge.flat[element] = amount
        return self._session.run(self._feeds | sample | {name: nudge})
