"""Faults of range: activations that overflow, and constants that FP16 cannot hold.

The reference's value ranges name the suspects. Some are harmless, such as an attention mask, so each is tried in
FP16 with the rest of the model in FP32, where no other fault can hide it or be blamed on it.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np

from mpsearch.analysis.examiner import Examiner
from mpsearch.analysis.groups import label_components
from mpsearch.analysis.problem import Problem
from mpsearch.records.assignment import FP16_MAX, Assignment, Mask
from mpsearch.records.findings import Fault, FaultKind

_HARMLESS_NOISE, _HARMLESS_LOAD = 1e-5, 0.5
_MOST_SAMPLES = 3


@dataclass
class RangeSuspects:
    problem: Problem
    examiner: Examiner
    tensors: list[str] = field(init=False)
    """Those not shown to be harmless."""

    def __post_init__(self) -> None:
        suspects = (*self.examiner.hot, *self.problem.model.out_of_range)
        self.tensors = [name for name in suspects if self._nodes([name]).any()]

    def in_range(self) -> Mask:
        return self.problem.legal(~self._nodes(self.tensors))

    def prove(self, budget: int) -> None:
        """Releases what is harmless, in about `budget` experiments: twins together, then alone, then in parts."""
        last = self.examiner.evaluations + budget
        families: dict[frozenset[int], list[list[str]]] = {}
        for cluster in self._clusters():
            families.setdefault(frozenset(map(self._role, cluster)), []).append(cluster)
        if len(families) > 1 and self._release(self.tensors):
            return
        guilty = [family for family in families.values() if not self._release([n for c in family for n in c])]
        for family in guilty:
            roles = dict.fromkeys(self._role(name) for name in family[0])
            for role in roles if len(roles) > 1 else ():
                if self.examiner.evaluations < last:
                    self._release([name for cluster in family for name in cluster if self._role(name) == role])
        for cluster in (cluster for family in guilty if len(family) > 1 for cluster in family):
            if self.examiner.evaluations < last:
                self._release(cluster)

    def faults(self) -> list[Fault]:
        return [self._explain(cluster) for cluster in self._clusters()]

    def _nodes(self, tensors: Iterable[str]) -> Mask:
        model = self.problem.model
        return model.mask(node for name in tensors for node in model.touching[name]) & self.problem.free

    def _role(self, name: str) -> int:
        return int(self.problem.twins[self.problem.model.touching[name][0]]) * 2 + (
            name in self.problem.model.constants
        )

    def _clusters(self) -> list[list[str]]:
        """Suspects that share a node."""
        model = self.problem.model
        labels = label_components(len(model.nodes), (model.touching[name] for name in self.tensors))
        clusters: dict[int, list[str]] = {}
        for name in self.tensors:
            clusters.setdefault(labels[model.touching[name][0]], []).append(name)
        return [clusters[label] for label in sorted(clusters)]

    def _release(self, tensors: Collection[str]) -> bool:
        leaving = set(tensors)
        staying = [name for name in self.tensors if name not in leaving]
        freed = self._nodes(self.tensors) & ~self._nodes(staying)
        if not freed.any():
            return False
        examiner, assignment = self.examiner, Assignment.of(self.problem.legal(freed))

        def harmless_on(samples: Iterable[int]) -> bool:
            scores = examiner.on(assignment, samples, examiner.headroom)
            return scores.noise <= _HARMLESS_NOISE or self.problem.goals.load(scores) <= _HARMLESS_LOAD

        likeliest = [*examiner.peak_samples(tensors)[: _MOST_SAMPLES - 1], examiner.screen[0]]
        padded = [index for index, variant in examiner.reference.variants.items() if variant.kind != "corner"]
        harmless = harmless_on(likeliest) and (not padded or harmless_on(padded))
        if harmless:
            self.tensors = staying
        return harmless

    def _explain(self, cluster: list[str]) -> Fault:
        model, peaks = self.problem.model, self.examiner.reference.peaks
        nodes = tuple(np.flatnonzero(self._nodes(cluster)).tolist())
        kind: FaultKind
        if hot := [name for name in cluster if name in peaks]:
            headroom, kind = self.examiner.headroom, "overflow"
            name = max(hot, key=lambda name: peaks[name].on_samples)
            top, where = peaks[name].on_samples, ""
            if top * headroom <= FP16_MAX:
                name = max(hot, key=lambda name: peaks[name].magnitude)
                top, where = peaks[name].magnitude, f", {self.examiner.reference.labels[peaks[name].sample]}"
            near = f"within {headroom:g}x of" if top <= FP16_MAX else "above"
            reason = f"'{name}' reaches {top:.3g}, {near} the FP16 maximum of 65504{where}"
        else:
            kind, reason = "constant_range", f"the constant '{cluster[0]}' {model.out_of_range[cluster[0]]}"
        return Fault(kind=kind, nodes=nodes, reason=f"{kind.replace('_', ' ')}: {reason}")
