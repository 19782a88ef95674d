"""With no data, nothing says which values an input takes. These samples try the other ranges that are usual."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from mpsearch.data.random import LENGTH_NAME, Range, parse_ranges, random_samples
from mpsearch.data.shapes import shapes_of
from mpsearch.model.flow import reachable, reversed_links, value_sources
from mpsearch.model.graph import Model, Node
from mpsearch.model.inputs import input_specs, tables
from mpsearch.observe.observation import Extrapolation
from mpsearch.observe.reference import Reference
from mpsearch.records.formats import FORMATS, FP16, Array, is_float
from mpsearch.records.options import Options
from mpsearch.records.signature import CaseInput, InputSpec, Sample

_USUAL_RANGES: tuple[Range, ...] = (0, 1), (0, 255)
_NO_RAW_DATA = re.compile("mask|past|cache|state|hidden|embed|latent|noise", re.IGNORECASE)
"""Such an input is made by a model, or for one."""
_ENOUGH_VALUES = 1 << 14
"""One sample of this size shows a range. Of smaller ones, it takes several."""
_MOST_SAMPLES = 4
_SHORT_TEXTS = 4, 16
_LOUDER_TEXT = 3.0
"""Attention rests on a few tokens of a real sentence, which can be this many times as large as any made-up one."""
_PASS_SQUARES_ON = ("Add", "Cast", "ReduceMean", "ReduceSum")


def range_variants(model: Model, sample: Sample, options: Options) -> Iterator[CaseInput]:
    """Yields samples of the shapes of this random one. An input that `--input-range` names keeps that range."""
    specs, rng = input_specs(model), np.random.default_rng([options.seed, 1])
    given = parse_ranges(options.input_range, specs)
    free = [spec for spec in specs if spec.name not in given and sample[spec.name].size]
    if raw := [spec for spec in free if _takes_raw_data(spec)]:
        count = int(np.clip(_ENOUGH_VALUES // sum(sample[spec.name].size for spec in raw), 1, _MOST_SAMPLES))
        for low, high in _USUAL_RANGES:
            ranges = {spec.name: (low, high) for spec in raw}
            for drawn in random_samples(raw, shapes_of(sample), ranges, int(rng.integers(2**32)), count):
                yield CaseInput(f"with values from {low} to {high}", "range", sample | drawn)
    if tokens := [spec for spec in free if spec.table_rows and "position" not in spec.name.lower()]:
        yield from _texts(model, sample, tokens, [spec for spec in free if spec not in tokens], rng)


def with_real_text(model: Model, reference: Reference, seen: Extrapolation, options: Options) -> Extrapolation:
    """Adds the peaks that the squares in a model's norms are expected to have on real text.

    The headroom allows for louder values, but not for their squares.
    """
    if not any(spec.table_rows for spec in input_specs(model)):
        return seen
    squares = (node.writes[0] for node in model.nodes if _is_square(model, node))
    users = reversed_links(value_sources(model))
    names = reachable(squares, users, lambda name: model.writer[name].op_type in _PASS_SQUARES_ON)
    peaks = {name: seen.peak(reference, name) * _LOUDER_TEXT**2 for name in sorted(names) if name in model.touching}
    large = {name: top for name, top in peaks.items() if top * options.headroom > FORMATS[FP16].largest}
    return Extrapolation(seen.peaks | large, "on real text")


def _is_square(model: Model, node: Node) -> bool:
    if node.op_type == "Pow":
        return bool(np.all(model.constants.get(node.reads[1]) == 2))
    return node.op_type == "ReduceSumSquare" or (node.op_type == "Mul" and node.reads[0] == node.reads[1])


def _takes_raw_data(spec: InputSpec) -> bool:
    is_image = spec.dtype.kind == "i" and spec.dtype.itemsize > 1 and bool(spec.channels)
    return (is_float(spec.dtype) or is_image) and not _NO_RAW_DATA.search(spec.name)


def _texts(
    model: Model, sample: Sample, tokens: Sequence[InputSpec], others: Sequence[InputSpec], rng: np.random.Generator
) -> Iterator[CaseInput]:
    """Ids that are drawn evenly hardly ever hit the few tokens that fill real text, or the few that are extreme."""

    def common(spec: InputSpec) -> Array:
        """Tokenizers give their markers and their commonest tokens the lowest ids."""
        return (np.power((spec.table_rows or 1) + 1.0, rng.random(sample[spec.name].shape)) - 1).astype(spec.dtype)

    extreme = {spec.name: _extreme_ids(model, spec, sample[spec.name], rng) for spec in tokens}
    yield CaseInput("with the largest and the smallest embeddings", "range", sample | extreme)
    yield CaseInput("with common tokens", "range", sample | {spec.name: common(spec) for spec in tokens})
    length = max(np.atleast_1d(sample[spec.name]).shape[-1] for spec in tokens)
    padded = [spec for spec in tokens if sample[spec.name].shape[-1:] == (length,)]
    for count in (count for count in _SHORT_TEXTS if count < length):
        used = np.arange(length) < count
        text = {spec.name: np.where(used, common(spec), spec.padding_id or 0).astype(spec.dtype) for spec in padded}
        for name, array in ((spec.name, sample[spec.name]) for spec in others):
            if "mask" in name.lower() and array.shape[-1:] == (length,):
                text[name] = (array * used).astype(array.dtype)
            elif LENGTH_NAME.search(name):
                text[name] = np.asarray(np.minimum(array, count))
        yield CaseInput(f"with a padded text of {count} tokens", "padding", sample | text)


def _extreme_ids(model: Model, spec: InputSpec, like: Array, rng: np.random.Generator) -> Array:
    table = min(tables(model, spec.name), key=len)
    rows = table.reshape(len(table), -1)
    order = np.argsort(np.maximum(rows.max(1), -rows.min(1).astype(float)))
    ids = np.resize(np.column_stack([order[::-1], order]), like.size)
    return rng.permutation(ids).reshape(like.shape).astype(like.dtype)
