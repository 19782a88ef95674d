"""Reads what each output is, from the graph and from its FP32 values, for the default metric."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import chdtri

from mpsearch.analysis.pieces import piece_numbers, rankers, rounds_a_float
from mpsearch.analysis.reference import Reference, Run
from mpsearch.model.flow import value_sources
from mpsearch.model.graph import Model
from mpsearch.records.assignment import Array
from mpsearch.records.outputs import Filler, OutputKind, Part, Ranking
from mpsearch.records.signature import Outputs
from mpsearch.similarity import rows
from mpsearch.similarity.parts import find_fillers, select

_MOST_SAMPLES = 32
_MOST_ELEMENTS = 1 << 24
"""Of one output, over the samples that are read."""
_SCALE_RATIO = 8.0
"""Values this many times larger than others can hide those others' errors."""
_CHANCE = 1e-3
"""With which a position of ordinary size may look small, on the few values that the samples give."""
_NEGLIGIBLE = 1e-7
"""Positions this much smaller than the largest are below FP32's own precision."""
_LEAST_SHARE = 1 / 16
"""Small positions that are scattered and fewer than this are dead channels of an embedding, and no part."""
_MOST_PARTS, _MOST_SPANS = 16, 128
_FILLER_SHARE, _BACKGROUND_SHARE = 0.1, 0.8
"""Of the elements, from which one repeated number, or one label, counts as a filler."""
_FILLER_TOLERANCE = 0.01
_LEAST_LEVELS = 8
_LEVELS_PER_TYPICAL = 64
"""Rounded numbers are judged as if they were at least this large, so that one level in a dark image is small."""


def read_outputs(model: Model, names: Sequence[str], reference: Reference, run: Run) -> dict[str, OutputKind]:
    """`run` gives the FP32 tensors of a sample."""
    if not names:
        return {}
    tensors = {**reference.samples[0], **run(reference.samples[0])}
    sources = value_sources(model) if reference.rankings[0] else {}
    kinds = {}
    for name in names:
        candidates = (
            Ranking(node=node.name, axis=axis)
            for node in rankers(model, name, sources)
            if (ranked := reference.rankings[0].get(node.name))
            for axis in sorted(range(tensors[name].ndim), key=lambda at: at != _ranked_axis(model, node.name, tensors))
            if rows.fits(tensors[name].shape, axis, ranked)
        )
        kinds[name] = _read(model, name, reference, tensors).model_copy(update={"ranking": next(candidates, None)})
    return kinds


def _ranked_axis(model: Model, name: str, tensors: Outputs) -> int:
    node = model.by_name[name]
    return int(node.attribute("axis", -1) % tensors[node.writes[0]].ndim)


def _read(model: Model, name: str, reference: Reference, tensors: Outputs) -> OutputKind:
    count = min(max(_MOST_ELEMENTS // (tensors[name].size or 1), 4), _MOST_SAMPLES, reference.given)
    spread = np.linspace(0, reference.given - 1, count).astype(int)
    arrays = [array for index in spread if (array := reference.outputs[index][name]).size]
    if tensors[name].dtype.kind not in "biuf" or not arrays:
        return OutputKind(kind="values" if tensors[name].dtype.kind == "f" else "labels")
    pooled = np.concatenate([array.ravel() for array in arrays])
    levels = pooled.dtype.kind in "iu" and rounds_a_float(model, name) and len(np.unique(pooled)) >= _LEAST_LEVELS
    if pooled.dtype.kind != "f" and not levels:
        return OutputKind(kind="labels", fillers=_background(pooled, len(arrays)))
    fillers = [] if levels else _fillers(pooled)
    # Padding may bring out a filler that the samples do not show.
    for outputs in reference.outputs[reference.given :] if not levels else ():
        fillers += [item for item in _fillers(outputs[name].ravel(), fillers) if abs(item.value) > _peak(pooled, [])]
    filled = [find_fillers(array, fillers) for array in arrays]
    arrays = [np.where(where, 0, array) for array, where in zip(arrays, filled, strict=True)]
    parts = [Part()]
    if len({array.ndim for array in arrays}) == 1:
        pieces = piece_numbers(model, name, tensors) if tensors[name].size else None
        for axis in range(arrays[0].ndim):
            sizes = {array.shape[axis] for array in arrays}
            groupings = [_group_pieces(pieces, axis)] if pieces is not None and axis < pieces.ndim else []
            groupings += [_group_scales(arrays, axis)] if len(sizes) == 1 and not levels else []
            parts += [part for groups in groupings for part in _parts(groups, axis, sizes)]
    measured = (_with_scale(part, arrays, filled, levels) for part in dict.fromkeys(parts))
    return OutputKind(kind="levels" if levels else "values", parts=tuple(measured), fillers=tuple(fillers))


def _peak(values: Array, fillers: Sequence[Filler]) -> float:
    return float(np.abs(values[~find_fillers(values, fillers)]).max(initial=0))


def _background(labels: Array, samples: int) -> tuple[Filler, ...]:
    """The label of nearly all elements in a large output, such as a mask's background or the padding of tokens."""
    values, counts = np.unique(labels, return_counts=True)
    common = len(values) > 1 and labels.size >= 64 * samples and counts.max() >= _BACKGROUND_SHARE * labels.size
    return (Filler(value=float(values[counts.argmax()])),) if common else ()


def _fillers(values: Array, known: Sequence[Filler] = ()) -> list[Filler]:
    """Extreme values that stand far apart from all others, or that fill much of the output."""
    rest, found = values[~find_fillers(values, known)], list[Filler]()
    for pick in (np.min, np.min, np.max):
        if not rest.size or (rest.min() >= 0 and rest.max() <= 1) or not (extreme := float(pick(rest))):
            continue
        near = np.abs(rest.astype(float) - extreme) <= _FILLER_TOLERANCE * abs(extreme)
        exact, others = rest == extreme, _peak(rest[~near], [])
        apart = near.sum() > 1 and abs(extreme) > max(_SCALE_RATIO * others, 1)
        if others and (apart or exact.sum() > max(_FILLER_SHARE * values.size, 4)):
            loose = apart and near.sum() > exact.sum()
            found.append(Filler(value=extreme, tolerance=_FILLER_TOLERANCE * loose))
            rest = rest[~(near if loose else exact)]
    return found


def _group_pieces(pieces: Array, axis: int) -> Array:
    """A number per position along the axis, equal for positions that hold the same pieces."""
    by_position = np.moveaxis(pieces, axis, 0).reshape(pieces.shape[axis], -1)
    ends = np.stack([by_position.min(1), by_position.max(1)], 1)
    groups: Array = np.unique(ends, axis=0, return_inverse=True)[1].ravel()
    return groups


def _group_scales(arrays: Sequence[Array], axis: int) -> Array:
    """A number per position along the axis, equal for positions of about one scale; -1 for those of no part.

    Positions that hold only fractions share a scale however small they are, as probabilities do.
    """
    size, others = arrays[0].shape[axis], tuple(at for at in range(arrays[0].ndim) if at != axis)
    count = sum(array.size for array in arrays) // size
    scale = np.sqrt(sum(np.square(array, dtype=float).sum(others) for array in arrays) / np.float64(count))
    fractions = np.all([(array.min(others) >= 0) & (array.max(others) <= 1) for array in arrays], axis=0)
    fractions &= scale > 0
    scale[fractions] = scale[fractions].max(initial=0)
    most = scale / np.sqrt(chdtri(count, 1 - _CHANCE / size) / count)
    groups, rest = np.full(size, -1), scale > _NEGLIGIBLE * scale.max()
    for number in itertools.count():
        if not rest.any():
            break
        members = rest & (most * _SCALE_RATIO >= scale[rest].max())
        if (rest & ~members).any():
            # The cut goes into the widest gap, and not through the middle of positions that are alike.
            steps = np.append(np.sort(scale[members])[::-1], scale[rest & ~members].max())
            members &= scale >= steps[np.argmax(steps[:-1] / steps[1:])]
        at_an_end = len(spans := _spans(members)) == 1 and (spans[0][0] == 0 or spans[0][1] == size)
        if not number or members.mean() >= _LEAST_SHARE or at_an_end:
            groups[members] = number
        rest &= ~members
    return groups


def _spans(members: Array) -> tuple[tuple[int, int], ...]:
    edges = np.flatnonzero(np.diff(members, prepend=False, append=False)).tolist()
    return tuple(zip(edges[::2], edges[1::2], strict=True))


def _parts(groups: Array, axis: int, sizes: set[int]) -> Iterator[Part]:
    """`sizes` are those that the axis has in the samples. A pattern that repeats also fits an axis that varies."""
    numbers, size = np.unique(groups[groups >= 0]), len(groups)
    if not 1 < len(numbers) <= _MOST_PARTS:
        return
    divisors = np.flatnonzero(size % np.arange(1, size + 1) == 0) + 1
    period = next(int(step) for step in divisors if np.array_equal(groups[step:], groups[: size - step]))
    if sizes == {size} or (period < size and not any(other % period for other in sizes)):
        for number in numbers:
            if len(spans := _spans(groups[:period] == number)) <= _MOST_SPANS:
                yield Part(axis=axis, period=period, spans=spans)


def _with_scale(part: Part, arrays: Sequence[Array], filled: Sequence[Array], levels: bool) -> Part:
    values = [np.asarray(select(array, part), float) for array in arrays]
    counts = [np.count_nonzero(~select(where, part)) for where in filled]
    sizes = sorted(np.linalg.norm(item) / np.sqrt(count or 1) for item, count in zip(values, counts, strict=True))
    typical = least = float(sizes[len(sizes) // 2])
    if levels:
        least = _LEVELS_PER_TYPICAL * np.sqrt(min(counts))
    elif all(item.min(initial=0) >= 0 and item.max(initial=0) <= 1 for item in values):
        # Where nothing is found, all scores are tiny, and their errors count against the scores of real finds.
        least = max(item.max(initial=0) for item in values)
    return part.model_copy(update={"typical": float(f"{typical:.3g}"), "least_norm": float(f"{least:.3g}")})
