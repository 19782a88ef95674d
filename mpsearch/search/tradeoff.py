"""The trade-off between cost and noise.

For one price of noise, the cheapest assignment is a minimum cut, with Casts and roundings as edges. Sweeping the
price gives a ladder of assignments from FP32 to the fastest, none with a narrow island that does not pay.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from mpsearch.cost.prices import MoveCost
from mpsearch.model.groups import split_by
from mpsearch.records.formats import Array, Floats, Mask
from mpsearch.search.localization.noise import NoiseModel

_CUTS = 16
"""Each cut finds one corner of the convex hull, and takes a second on a long model."""
_RUNGS = 64
_INFINITE = 2**30 - 1
"""SciPy's capacities are 32-bit."""


@dataclass(frozen=True, eq=False)
class Rung:
    moved: Mask
    cost: float
    noise: float


def cheapest(cost: MoveCost, allowed: Mask, forced: Mask, noise: NoiseModel | None = None, price: float = 0.0) -> Mask:
    """Returns the mask between `forced` and `allowed` with the least cost + price * noise."""
    size, gain = len(allowed), cost.gain * allowed
    scale = _INFINITE / 4 / (np.abs(gain).sum() + cost.cast.sum() + cost.saving.sum() or 1)
    source, sink, count = size, size + 1, size + 2
    edges: list[tuple[Array, Array, Array]] = []

    def link(tails: Array | int, heads: Array | int, capacities: Floats) -> None:
        whole = np.ceil(np.minimum(capacities * scale, _INFINITE))
        edges.append((np.broadcast_to(tails, whole.shape), np.broadcast_to(heads, whole.shape), whole))

    def charge(members: sparse.csr_array, prices: Floats, if_any_moves: bool) -> None:
        """Each row's price is paid if any of its nodes moves, or if any stays."""
        nonlocal count
        rows, nodes = members.nonzero()
        helpers = count + np.arange(len(prices))
        count += len(prices)
        if if_any_moves:
            link(nodes, helpers[rows], prices[rows])
            link(helpers, sink, prices)
        else:
            link(source, helpers, prices)
            link(helpers[rows], nodes, prices[rows])

    # The nodes on the source's side of the cut move.
    link(source, np.arange(size), np.where(forced, np.inf, np.maximum(gain, 0)))
    link(np.arange(size), sink, np.where(allowed | forced, np.maximum(-gain, 0), np.inf))
    casts = np.maximum(cost.cast, 1 / scale)
    charge(cost.deciders, casts, True)
    charge(cost.deciders[~cost.needs_fp32], casts[~cost.needs_fp32], False)
    charge(cost.fused, cost.saving, False)
    if noise and price:
        charge(noise.sites, noise.site_noise * price, True)
    tails, heads, capacities = map(np.concatenate, zip(*edges, strict=True))
    ends = tails.astype(np.int32), heads.astype(np.int32)
    network = sparse.csr_array((capacities.astype(np.int32), ends), shape=(count, count))
    network.eliminate_zeros()
    residual = network - maximum_flow(network, source, sink).flow
    residual.eliminate_zeros()
    side = np.zeros(count, bool)
    side[breadth_first_order(residual, source, return_predecessors=False)] = True
    return (side[:size] & allowed) | forced


def make_ladder(
    cost: MoveCost, noise: NoiseModel, allowed: Mask, forced: Mask, groups: Array, most_noise: float
) -> list[Rung]:
    """Ever cheaper and noisier assignments, closely spaced up to `most_noise`."""

    def rung(moved: Mask) -> Rung:
        return Rung(moved, cost.total(moved), noise.predict(moved))

    def gap(pair: tuple[Rung, Rung]) -> float:
        low, high = pair
        rise = math.sqrt(min(high.noise, most_noise)) - math.sqrt(min(low.noise, most_noise))
        return (low.cost - high.cost) * rise

    hull = [rung(forced), rung(cheapest(cost, allowed, forced))]
    open_gaps = [(hull[0], hull[1])]
    for _ in range(_CUTS):
        open_gaps = sorted((pair for pair in open_gaps if gap(pair) > 0 and pair[0].cost > pair[1].cost), key=gap)
        if not open_gaps:
            break
        low, high = open_gaps.pop()
        price = (low.cost - high.cost) / (high.noise - low.noise)
        middle = rung(cheapest(cost, allowed, forced, noise, price))
        if low.cost > middle.cost > high.cost:
            hull.append(middle)
            open_gaps += [(low, middle), (middle, high)]
    hull.sort(key=lambda item: -item.cost)

    # The cuts reach only the corners of the convex hull. Between two, groups are added by gain per noise.
    rungs, per_node, span = list(hull), noise.per_node(), hull[0].cost - hull[-1].cost
    for low, high in itertools.pairwise(hull):
        if low.noise < most_noise and low.cost > high.cost:
            parts = split_by(np.flatnonzero(high.moved & ~low.moved), groups)
            by_yield = sorted(parts, key=lambda part: -cost.gain[part].sum() / (per_node[part].sum() + 1e-30))
            steps = min(len(parts), math.ceil(_RUNGS * (low.cost - high.cost) / span) + 1)
            for order in (parts, by_yield):
                moved = low.moved
                for chunk in np.array_split(np.arange(len(parts)), max(steps, 1))[:-1]:
                    moved = moved.copy()
                    moved[np.concatenate([order[index] for index in chunk])] = True
                    rungs.append(rung(moved))
    ladder: list[Rung] = []
    for item in sorted(rungs, key=lambda item: (item.noise, item.cost)):
        if not ladder or item.cost < ladder[-1].cost:
            ladder.append(item)
    return ladder
