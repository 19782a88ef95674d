"""Chooses the nodes of an 8-bit move where each can be tried by itself.

Different samples fail in different nodes, so one noise per node misleads. Here each node has a noise under each
condition, and an integer program finds the fastest set whose sums all fit.
"""

from collections.abc import Callable, Sequence

import numpy as np
import scipy
from scipy import sparse

from mpsearch.cost.prices import MoveCost
from mpsearch.records.formats import Floats, Mask
from mpsearch.records.measurement import LEAST_MARGIN, TIE
from mpsearch.search.problem import Problem
from mpsearch.search.screen import Screen, hardest_samples
from mpsearch.system.progress import Progress

_AIMED_LOAD = 0.98
_MOST_RAISES = 6
_MOST_LONG_SHOTS = 6
"""It ends when this many sets in a row were expected to fail, and did. A later one would pass only by luck."""
_SOLVER = {"node_limit": 200, "mip_rel_gap": 0.002}
"""No limit is by the clock, so that a seed gives one result on every machine."""
_Condition = tuple[str, float]
"""A case, and the headroom that it runs with."""


class Knapsack:
    """It learns of the conditions that matter from the sets that fail, up to `most_conditions`."""

    def __init__(self, problem: Problem, screen: Screen, nodes: Mask, most_conditions: int, progress: Progress) -> None:
        self._problem, self._screen, self._nodes, self._progress = problem, screen, nodes, progress
        self._most_conditions = most_conditions
        self._rows: dict[_Condition, Floats] = {}
        self._factors: dict[_Condition, float] = {}
        """How far the noise of a set lies from the sum of its row."""

    @property
    def noise_by_node(self) -> Floats:
        worst: Floats = np.max([*self._rows.values()], axis=0) / LEAST_MARGIN**2
        return worst

    def fill(self, attempt: Callable[[Mask], float], allowed_noise: float, most_steps: int) -> None:
        """`attempt` returns the load of a set. All of the nodes together are known to fail."""
        cost, budget, tried = self._problem.cost, 2 * allowed_noise, [self._nodes]
        best, long_shots = cost.total(self._problem.forced), 0
        self._learn_condition(self._nodes)
        for step in range(most_steps):
            loads = np.array([row * self._factors[key] for key, row in self._rows.items()])
            guesses = (_fastest_within(cost, self._nodes, loads / budget / 1.1**n, tried) for n in range(_MOST_RAISES))
            faster = ((n, x) for n, x in enumerate(guesses) if x is not None and cost.total(x) < best * (1 - TIE))
            if long_shots == _MOST_LONG_SHOTS or (guess := next(faster, None)) is None:
                return
            raises, moved = guess
            long_shots = long_shots + 1 if raises else 0
            tried.append(moved)
            if (load := attempt(moved)) <= 1:
                best, long_shots = cost.total(moved), 0
            elif self._learn_condition(moved):
                continue
            trust, noises = max(1 / (step + 1), 0.3), {key: self._noise(key, moved) for key in self._rows}
            for key, noise in noises.items():
                expected = self._factors[key] * self._rows[key] @ moved
                self._factors[key] *= float(np.clip(noise / (expected + 1e-30), 0.25, 4)) ** trust
            at_floor = max(noises.values()) * (_AIMED_LOAD / max(load, 1e-3)) ** 2
            budget *= np.clip(at_floor / budget, 0.1, 10) ** trust

    def _learn_condition(self, failing: Mask) -> bool:
        """Tries each node under the condition that this set does worst in. Returns whether that one was new."""
        scorer, scores = self._screen.scorer, self._screen.score(self._problem.move.apply(failing))
        hardest = hardest_samples(scores)
        conditions = [(key, 1.0) for key in (*hardest, *self._screen.cases)]
        conditions += [(key, scorer.headroom) for key in hardest]
        worst = max(conditions, key=lambda item: self._noise(item, failing))
        if worst in self._rows or len(self._rows) == self._most_conditions:
            return False
        row = np.zeros(len(failing))
        for position in np.flatnonzero(self._nodes).tolist():
            row[position] = self._noise(worst, self._problem.model.mask([position]), alone=True)
            self._progress.advance()
        self._rows[worst], self._factors[worst] = row, 1.0
        return True

    def _noise(self, condition: _Condition, moved: Mask, alone: bool = False) -> float:
        """Returns the noise with the margin that the goals put on it, which the headroom test does without."""
        (sample, headroom), move = condition, self._problem.move
        assignment = move.alone(moved) if alone else move.apply(moved)
        noise = self._screen.scorer.on(assignment, [sample], headroom, tf32=not alone).noise
        return noise * LEAST_MARGIN**2 if headroom == 1 else noise


def _fastest_within(cost: MoveCost, allowed: Mask, loads: Floats, tried: Sequence[Mask]) -> Mask | None:
    """Returns the cheapest set that is not in `tried`, and whose sum in each row of `loads` is at most 1."""
    nodes = np.flatnonzero(allowed)
    reachable = cost.fused @ ~allowed == 0
    paid, saved = cost.deciders[:, nodes], cost.fused[reachable][:, nodes]
    prices = np.concatenate([-cost.gain[nodes], cost.cast, -cost.saving[reachable]])
    # A helper follows the nodes. One that pays is at least each of its nodes, and one that saves is at most each.
    helpers, members = sparse.vstack([paid, saved]).nonzero()
    sign, each = np.where(helpers < paid.shape[0], 1.0, -1.0), np.arange(len(helpers))
    links = sparse.csr_array(
        (np.append(sign, -sign), (np.append(each, each), np.append(members, len(nodes) + helpers))),
        shape=(len(each), len(prices)),
    )
    rows = np.vstack([np.minimum(loads[:, nodes], 2), *(np.where(item[nodes], 1.0, -1.0) for item in tried)])
    limits = [*[1] * len(loads), *(item.sum() - 1 for item in tried)]
    found = scipy.optimize.milp(
        prices / np.abs(prices).sum() * 1e3,
        integrality=np.arange(len(prices)) < len(nodes),
        bounds=scipy.optimize.Bounds(0, 1),
        constraints=[
            scipy.optimize.LinearConstraint(links, ub=0),
            scipy.optimize.LinearConstraint(np.pad(rows, [(0, 0), (0, len(prices) - len(nodes))]), ub=limits),
        ],
        options=dict(_SOLVER),
    )
    if found.x is None:
        return None
    moved = np.zeros_like(allowed)
    moved[nodes] = found.x[: len(nodes)] > 0.5
    return moved
