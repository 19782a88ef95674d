"""Reads from a sample's FP32 tensors what the default metric needs: rankings, levels, near ties, detections."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from mpsearch.backends.onnxruntime.cpu import PartSession
from mpsearch.model.endings import Ending, Endings
from mpsearch.model.graph import Model, Node
from mpsearch.model.protos import is_standard
from mpsearch.observe.detections import Detector
from mpsearch.records.errors import CandidateError
from mpsearch.records.formats import Array
from mpsearch.records.signature import Outputs
from mpsearch.similarity.parts import STILL_ENDLESS
from mpsearch.similarity.provenance import Alternative, Provenance
from mpsearch.similarity.rows import NEAR_TIE, Ranked, observe_ranking

_MOST_RUNNERS_UP = 8


class ProvenanceReader:
    def __init__(self, model: Model) -> None:
        self.model, self.endings = model, Endings(model)
        self._levels, self._choices = self.endings.of_levels(), self.endings.of_choices()
        self.detector = Detector(model, self.endings.learned)
        self._sessions: dict[Ending, PartSession] = {}
        self._rankers = [n for n in model.nodes if n.owner is None and is_standard(n.proto, "TopK") and model.runs(n)]

    @property
    def needs(self) -> list[str]:
        """The inner tensors that a run must return whole."""
        ranked = (name for node in self._rankers for name in (node.reads[0], node.writes[0]))
        scores = (self.model.writer[name].reads[0] for name in self._choices.starts)
        names = dict.fromkeys([*ranked, *scores, *self._levels.reads, *self._choices.reads, *self.detector.reads])
        return [name for name in names if name in self.model.writer]

    def read(self, tensors: Outputs) -> Provenance:
        """An engine gives no inner tensors, and so shows nothing."""
        # A level belongs to the rows that FP32 kept, and a detector's may be others.
        levels = {name: item for name, item in self._levels_of(tensors).items() if name not in self.detector.outputs}
        detections = self.detector.detections(tensors)
        return Provenance(dict(self._rankings(tensors)), levels, self._alternatives(tensors), detections)

    def _rankings(self, tensors: Outputs) -> Iterator[tuple[str, Ranked]]:
        for node in self._rankers:
            if node.reads[0] in tensors and node.writes[0] in tensors:
                given, chosen = tensors[node.reads[0]], tensors[node.writes[0]]
                if ranked := observe_ranking(given, chosen, node.attribute("axis", -1), node.attribute("largest", 1)):
                    yield node.name, ranked

    def _levels_of(self, tensors: Outputs) -> Outputs:
        if not self._can_run(self._levels, tensors):
            return {}
        starts = {name: np.zeros_like(tensors[name]) for name in self._levels.starts}
        for name, values in starts.items():
            if found := self.endings.bias_of(name):
                bias, factor, by_channel = self.model.constants[found[0]], *found[1:]
                values += factor * (bias.reshape(-1, *[1] * (values.ndim - 2)) if by_channel else bias)
        return {name: _compact(level) for name, level in self._run(self._levels, tensors, starts).items()}

    def _alternatives(self, tensors: Outputs) -> dict[str, list[Alternative]]:
        nodes = {name: self.model.writer[name] for name in self._choices.starts}
        if not self._can_run(self._choices, tensors) or any(node.reads[0] not in tensors for node in nodes.values()):
            return {}
        found: dict[str, list[Alternative]] = {}
        others = {name: _runners_up(node, tensors[node.reads[0]], tensors[name]) for name, node in nodes.items()}
        while starts := {name: item for name, rest in others.items() if (item := next(rest, None)) is not None}:
            for name, values in self._run(self._choices, tensors, starts).items():
                places = np.flatnonzero(values != tensors[name])
                found.setdefault(name, []).append(Alternative(places, values.flat[places]))
        return found

    def _can_run(self, ending: Ending, tensors: Outputs) -> bool:
        return bool(ending.outputs) and all(name in tensors or name in self.model.constants for name in ending.reads)

    def _run(self, ending: Ending, tensors: Outputs, starts: Outputs) -> Outputs:
        """Returns the ending's outputs with other values at its starts, as far as they keep their shapes."""
        found = {name: tensors[name] if name in tensors else self.model.constants[name] for name in ending.reads}
        found |= starts
        with suppress(CandidateError):
            if ending.nodes:
                if ending not in self._sessions:
                    self._sessions[ending] = PartSession(self.model, ending.nodes, ending.reads, ending.outputs)
                found |= self._sessions[ending].run(found)
        return {
            name: found[name] for name in ending.outputs if name in found and found[name].shape == tensors[name].shape
        }


def _compact(level: Array) -> Array:
    """Keeps one position of each axis along which the level does not change."""
    level = np.nan_to_num(level, posinf=0, neginf=0)
    for axis in range(level.ndim if level.size else 0):
        if (level == (first := level.take([0], axis))).all():
            level = first
    return level


def _runners_up(node: Node, scores: Array, chosen: Array) -> Iterator[Array]:
    """Yields the node's result with the second best of each near tie, then with the third best, and so on."""
    axis = node.attribute("axis", 0)
    if not scores.size or scores.dtype.kind != "f":
        return
    rows = np.moveaxis(scores, axis, -1).reshape(-1, scores.shape[axis]) * (1 if node.op_type == "ArgMax" else -1)
    best, index = chosen.ravel(), np.arange(len(rows))
    top, rows[rows <= -STILL_ENDLESS] = rows[index, best], np.nan
    with np.errstate(all="ignore"):
        # A common offset must not widen a tie, and nor must a mask.
        sizes = np.nanstd(rows[~np.isnan(rows).all(1)], axis=1), np.abs(top)
        size = min((np.nanmedian(item) for item in sizes if not np.isnan(item).all()), default=np.nan)
    rows[index, best] = np.nan
    rows = np.where(rows >= (top - NEAR_TIE * size)[:, None], rows, -np.inf)
    for _ in range(_MOST_RUNNERS_UP):
        if not (tied := np.isfinite(rows[index, following := rows.argmax(1)])).any():
            return
        rows[index, following] = -np.inf
        yield np.where(tied, following, best).reshape(chosen.shape)
