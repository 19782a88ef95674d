"""Faults of range: activations that overflow, and constants that a format cannot hold.

The reference's value ranges name the suspects. Some are harmless, such as an attention mask, so each is tried in
the format with the rest of the model in FP32, where no other fault can hide it or be blamed on it.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from mpsearch.model.groups import label_components
from mpsearch.records.assignment import Assignment
from mpsearch.records.formats import FORMATS, Mask
from mpsearch.records.measurement import AMPLE_LOAD, Scores
from mpsearch.records.reasons import Cause
from mpsearch.records.study import Fault
from mpsearch.search.problem import Problem
from mpsearch.search.screen import Screen
from mpsearch.system.progress import Progress

_HARMLESS_NOISE = 1e-5
_GROSS_NOISE = 0.25
"""Rounding alone does not give an error of a half."""
_BY_CHANCE = 4.0
"""Two ways to round the same values differ by up to this factor in noise."""
_MOST_SAMPLES = 3


@dataclass
class RangeSuspects:
    problem: Problem
    screen: Screen
    tensors: list[str]
    """The suspects that are not yet shown to be harmless."""
    worst_samples: Mapping[str, str] = field(default_factory=dict)
    """Where to try a suspect, if not at its peak in the reference."""
    progress: Progress = field(default_factory=Progress)
    _tried: set[Assignment] = field(default_factory=set)

    def __post_init__(self) -> None:
        # With wide accumulators, the rounding of a running sum takes no blame.
        self.problem = self.problem.widening(self.problem.model.can_widen)
        self.tensors = [name for name in self.tensors if self.problem.free[self.problem.model.touching[name]].any()]

    @classmethod
    def of_range(cls, problem: Problem, screen: Screen, more: Mapping[str, str] | None = None) -> Self:
        """Suspects what comes near overflow, each constant that is out of range, and `more` on their worst samples."""
        scorer, target, more = screen.scorer, problem.move.target, more or {}
        seen = (name for name in scorer.stressed[target] if name in scorer.reference.peaks)
        return cls(problem, screen, [*seen, *problem.model.out_of_range(target), *more], more)

    def in_range(self) -> Mask:
        return self.problem.legal(~self._nodes(self.tensors))

    def prove(self, budget: int, singly: bool = True) -> None:
        """Releases what is harmless, in about `budget` experiments: twins together, then in parts, then `singly`."""
        families: dict[frozenset[int], list[list[str]]] = {}
        for cluster in self._clusters():
            families.setdefault(frozenset(map(self._role, cluster)), []).append(cluster)
        if len(families) > 1 and self._release(self.tensors):
            return
        guilty = [family for family in families.values() if not self._release([n for c in family for n in c])]
        for family in guilty:
            roles = dict.fromkeys(self._role(name) for name in family[0])
            for role in roles if len(roles) > 1 else ():
                if len(self._tried) < budget:
                    self._release([name for cluster in family for name in cluster if self._role(name) == role])
        for cluster in (cluster for family in guilty if singly and len(family) > 1 for cluster in family):
            if len(self._tried) < budget:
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
        scorer, assignment = self.screen.scorer, self.problem.move.alone(self.problem.legal(freed))
        self._tried.add(assignment)

        def scores_on(samples: Sequence[str]) -> Scores:
            return scorer.on(assignment, samples, scorer.headroom, tf32=False, strict=True)

        def is_gross_on(samples: Sequence[str]) -> bool:
            return (scores := scores_on(samples)).noise >= _GROSS_NOISE and self.problem.goals.load(scores) > AMPLE_LOAD

        def harmless_on(samples: Sequence[str]) -> bool:
            scores = scores_on(samples)
            if scores.noise <= _HARMLESS_NOISE or self.problem.goals.load(scores) <= AMPLE_LOAD:
                return True
            return scores.noise < _GROSS_NOISE and scores.noise <= _BY_CHANCE * self._noise_of_inputs(freed, samples)

        named = Counter(self.worst_samples[name] for name in tensors if self.worst_samples.get(name))
        worst = [key for key, _ in named.most_common()] or scorer.reference.peak_cases(tensors)
        likeliest = [*worst[: _MOST_SAMPLES - 1], self.screen.cases[0]]
        padded = [key for key in scorer.reference.stress if scorer.reference.cases[key].kind != "corner"]
        harmless = not is_gross_on(likeliest[:1]) and harmless_on(likeliest) and (not padded or harmless_on(padded))
        self.progress.advance()
        if harmless:
            self.tensors = staying
        return harmless

    def _noise_of_inputs(self, nodes: Mask, samples: Sequence[str]) -> float:
        """Moves only the nodes before these that are in range. As much noise there shows a fault of rounding."""
        problem = self.problem
        reads = (name for position in np.flatnonzero(nodes) for name in problem.model.nodes[position].reads)
        before = problem.model.mask(
            problem.model.writer[name].position for name in reads if name in problem.model.writer
        )
        assignment = problem.move.alone(problem.legal(before & self.in_range()))
        self._tried.add(assignment)
        noise = self.screen.scorer.on(assignment, samples, tf32=False, strict=True).noise
        return noise if noise < _GROSS_NOISE else 0.0

    def _explain(self, cluster: list[str]) -> Fault:
        reference, headroom = self.screen.scorer.reference, self.screen.scorer.headroom
        target = self.problem.move.target
        nodes, peaks = tuple(np.flatnonzero(self._nodes(cluster)).tolist()), reference.peaks
        limit = FORMATS[target].largest
        if not (hot := [name for name in cluster if name in peaks]):
            reason = Cause.CONSTANT_RANGE(
                tensor=cluster[0], problem=self.problem.model.out_of_range(target)[cluster[0]]
            )
            return Fault(kind="constant_range", nodes=nodes, reason=reason.text)
        name = max(hot, key=lambda name: peaks[name].on_samples)
        top, sample = peaks[name].on_samples, None
        if top * headroom <= limit:
            name = max(hot, key=lambda name: peaks[name].magnitude)
            top, sample = peaks[name].magnitude, reference.stress[peaks[name].case]
        cause = Cause.NEAR_OVERFLOW if top <= limit else Cause.OVERFLOW
        reason = cause(tensor=name, peak=top, headroom=headroom, format=target.name, limit=limit, sample=sample)
        return Fault(kind="overflow", nodes=nodes, reason=reason.text)
