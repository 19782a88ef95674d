"""Reads what each output is, from the graph and from its FP32 values, for the default metric."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from mpsearch.model.flow import value_sources
from mpsearch.model.graph import Model
from mpsearch.observe.offsets import SharedAxes, shared_axes, without_offset
from mpsearch.observe.parts import SCALE_RATIO, find_parts, piece_numbers, rankers, rounds_a_float
from mpsearch.observe.positions import find_positions
from mpsearch.observe.reference import Case, Reference, Run
from mpsearch.records.formats import Array, is_float
from mpsearch.records.manifest import KINDS_VERSION, Filler, OutputKind, Part, Ranking
from mpsearch.records.signature import Outputs
from mpsearch.similarity import rows
from mpsearch.similarity.parts import find_fillers, select, signal_of

_MOST_SAMPLES = 32
_SHAPES_TRACED = 3
"""Two shapes show how a concatenated output grows, and a third confirms it."""
_LEAST_ELEMENTS = 8
"""Fewer elements than this may all be small by chance."""
_MOST_ELEMENTS = 1 << 24
"""At most this many elements of one output are read, over all samples."""
_FILLER_SHARE = 0.1
"""A number that fills this share of an output is a filler."""
_BACKGROUND_SHARE = 0.8
"""So is a label that fills this share."""
_FILLER_TOLERANCE = 0.01
_LEAST_LEVELS = 8
_LEAST_SIGNAL = 1e-4
"""What is left without an offset counts as at least this share of the whole."""


def read_outputs(model: Model, names: Sequence[str], reference: Reference, run: Run) -> dict[str, OutputKind]:
    """`run` gives the FP32 tensors of a sample."""
    if not names:
        return {}
    first = reference.samples[0]
    tensors = {**first.sample, **run(first.sample)}
    pieces = _pieces(model, names, reference, run, tensors)
    rankings, learned = first.provenance.rankings, reference.reader.endings.learned
    sources = value_sources(model) if rankings else {}
    positions = find_positions(reference.padding, run, [case.sample for case in reference.samples], names)
    kinds = {}
    for name in names:
        candidates = (
            Ranking(node=node.name, axis=axis)
            for node in rankers(model, name, sources)
            if (ranked := rankings.get(node.name))
            for axis in sorted(range(tensors[name].ndim), key=lambda at: at != _ranked_axis(model, node.name, tensors))
            if rows.fits(tensors[name].shape, axis, ranked)
        )
        found = {"ranking": next(candidates, None), "positions": positions.get(name), "version": KINDS_VERSION}
        shared = shared_axes(model, learned, name, tensors, reference.batch.outputs.get(name, 0))
        kinds[name] = _read(model, name, reference, pieces[name], shared).model_copy(update=found)
    return kinds


def _ranked_axis(model: Model, name: str, tensors: Outputs) -> int:
    node = model.by_name[name]
    return int(node.attribute("axis", -1) % tensors[node.writes[0]].ndim)


def _pieces(
    model: Model, names: Sequence[str], reference: Reference, run: Run, first: Outputs
) -> dict[str, list[Array]]:
    """Each concatenated output's piece numbers, on a few samples that give it different shapes."""
    found: dict[str, list[Array]] = {name: [] for name in names}
    wanted = list(names)
    for number, case in enumerate(reference.samples):
        outputs = case.outputs
        new = [n for n in wanted if outputs[n].size and all(outputs[n].shape != item.shape for item in found[n])]
        tensors = {**case.sample, **run(case.sample)} if new and number else first
        for name in new:
            numbers = piece_numbers(model, name, tensors)
            if in_pieces := numbers.min() < numbers.max():
                found[name].append(numbers)
            if not in_pieces or len(found[name]) == _SHAPES_TRACED:
                wanted.remove(name)
    return found


def _read(
    model: Model, name: str, reference: Reference, pieces: Sequence[Array], shared: Sequence[SharedAxes]
) -> OutputKind:
    samples = reference.samples
    first = samples[0].outputs[name]
    count = min(max(_MOST_ELEMENTS // (first.size or 1), 4), _MOST_SAMPLES, len(samples))
    places = np.linspace(0, len(samples) - 1, count).astype(int)
    spread = [samples[at] for at in places if samples[at].outputs[name].size]
    arrays = [case.outputs[name] for case in spread]
    if not (is_float(first.dtype) or first.dtype.kind in "biu") or not arrays:
        return OutputKind(kind="values" if is_float(first.dtype) else "labels")
    pooled = np.concatenate([array.ravel() for array in arrays])
    levels = pooled.dtype.kind in "iu" and rounds_a_float(model, name) and len(np.unique(pooled)) >= _LEAST_LEVELS
    if not is_float(pooled.dtype) and not levels:
        return OutputKind(kind="labels", fillers=_background(pooled, len(arrays)))
    fillers = [] if levels else _fillers(pooled)
    # Padding may bring out a filler that the samples do not show.
    for outputs in (reference.cases[key].outputs for key in reference.stress) if not levels else ():
        fillers += [item for item in _fillers(outputs[name].ravel(), fillers) if abs(item.value) > _peak(pooled, [])]
    filled = [find_fillers(array, fillers) for array in arrays]
    arrays = [np.where(where, 0, array) for array, where in zip(arrays, filled, strict=True)]
    parts = [Part(), *find_parts(arrays, pieces, by_scale=not levels)]
    offsets = [case.provenance.levels.get(name) for case in spread]
    parts += [item for part in parts if not levels for item in without_offset(part, arrays, offsets, filled, shared)]
    corners = [] if levels else reference.of_kind("corner")

    def signals(part: Part, cases: Sequence[Case]) -> Iterator[tuple[Array, int]]:
        """Yields the part's values on each sample, and how many of them are no fillers."""
        for case in cases:
            where = find_fillers(array := case.outputs[name], fillers)
            values = signal_of(part, np.where(where, 0, array), case.provenance.levels.get(name), where)
            yield np.asarray(values, float), int(np.count_nonzero(~select(where, part)))

    measured = (
        _within_corners(_with_scale(part, list(signals(part, spread)), arrays), signals(part, corners))
        for part in dict.fromkeys(parts)
    )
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
        apart = near.sum() > 1 and abs(extreme) > max(SCALE_RATIO * others, 1)
        if others and (apart or exact.sum() > max(_FILLER_SHARE * values.size, 4)):
            loose = apart and near.sum() > exact.sum()
            found.append(Filler(value=extreme, tolerance=_FILLER_TOLERANCE * loose))
            rest = rest[~(near if loose else exact)]
    return found


def _with_scale(part: Part, signals: Sequence[tuple[Array, int]], arrays: Sequence[Array]) -> Part:
    sizes = sorted(np.linalg.norm(values) / np.sqrt(count or 1) for values, count in signals)
    typical = least = float(sizes[len(sizes) // 2])
    if part.level or part.centred:
        # FP32 itself rounds what lies on a large offset.
        whole = np.median([np.linalg.norm(select(array, part).astype(float)) for array in arrays])
        least = max(typical, _LEAST_SIGNAL * float(whole))
    elif all(values.min(initial=0) >= 0 and values.max(initial=0) <= 1 for values, _ in signals):
        # Where nothing is found, all scores are tiny, and their errors count against the scores of real finds.
        least = max(values.max(initial=0) for values, _ in signals)
    return part.model_copy(update={"typical": float(f"{typical:.3g}"), "least_norm": float(f"{least:.3g}")})


def _within_corners(part: Part, corners: Iterable[tuple[Array, int]]) -> Part:
    """A part that shrinks with the shapes, as shares of a long sum do, is not all but zero there."""
    for values, _ in corners:
        size = float(np.sqrt(np.mean(np.square(values, dtype=float)))) if values.size >= _LEAST_ELEMENTS else 0
        if 0 < SCALE_RATIO * size < part.typical:
            part = part.model_copy(update={"typical": size, "least_norm": part.least_norm * size / part.typical})
    return part
