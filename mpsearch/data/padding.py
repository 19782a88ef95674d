"""Finds how a model's inputs are padded, and derives samples from a given one: with more padding, none, or a shift."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mpsearch.data.random import LENGTH_NAME
from mpsearch.records.formats import Array
from mpsearch.records.signature import CaseInput, InputSpec, Sample

_MASK_NAME = re.compile("mask|pad", re.IGNORECASE)
_ADDITIVE = -1e4
"""A mask that is added to scores holds 0, and this or less."""
_USUAL_ADDITIVE = -1e9
LEAST_LENGTH = 4
_AUDIO_LENGTH = 1024
_SHORT_TEXTS = 2, 3
"""So many tokens make an empty text or one word, with the markers that a tokenizer adds."""


@dataclass(frozen=True)
class MaskInput:
    """An input that marks padded positions by one value: a mask, or token ids that the graph tests for padding."""

    name: str
    axis: int
    padded: float


@dataclass(frozen=True)
class LengthInput:
    """An input that says how much of another input's axis is used."""

    name: str
    of: str
    axis: int


@dataclass(frozen=True)
class PadToken:
    """The id that an input of token ids holds wherever a mask or a length marks padding."""

    name: str
    marker: MaskInput | LengthInput
    id: int


@dataclass(frozen=True)
class ClosedText:
    """An input of token ids whose texts all end in one token, as a tokenizer that adds markers makes them."""

    name: str
    marker: MaskInput | LengthInput


class _Track(NamedTuple):
    """The positions along an axis of an input, in some of its rows, that a shift moves."""

    name: str
    axis: int
    positions: Array
    rows: slice = slice(None)


class Padding:
    def __init__(self, specs: Sequence[InputSpec], samples: Sequence[Sample]) -> None:
        self._specs, self._tokens = specs, [spec.name for spec in specs if spec.table_rows]
        self.lengths = [found for spec in specs if (found := _as_length(spec, samples))]
        others = (spec for spec in specs if all(spec.name != length.name for length in self.lengths))
        self.masks = [mask for spec in others if (mask := _as_mask(spec, [item[spec.name] for item in samples]))]
        tokens = (spec.name for spec in specs if spec.table_rows and spec.padding_id is None)
        markers: list[MaskInput | LengthInput] = [*self.masks, *self.lengths]
        self._pad_tokens = [pad for name in tokens for item in markers if (pad := _pad_token(name, item, samples))]
        self._texts = [ClosedText(n, item) for n in self._tokens for item in markers if _is_closed(n, item, samples)]

    def variants(self, sample: Sample) -> Iterator[CaseInput]:
        """Ordinary inputs that a few samples seldom hold."""
        if not self.masks and not self.lengths:
            if padded := self._zero_padded(sample):
                yield CaseInput("with zero padding", "padding", sample | padded)
            return
        for count in _SHORT_TEXTS if self._texts else ():
            yield CaseInput(f"with a text of {count} tokens", "padding", self._cut(sample, count))
        if not self._texts:
            yield CaseInput("with all but one position padded", "padding", self._cut(sample, 1))
        if self.masks:
            yield CaseInput("with padding on the left", "padding", self._filled(self._padded_left(sample)))
            yield from self._emptied(sample)
        if min(self._kept_shares(sample)) < 0.5:
            yield CaseInput("with no padding", "padding", self.unpadded(sample))

    def unpadded(self, sample: Sample) -> Sample:
        """The sample with its used positions repeated over the padded ones."""
        result = dict(sample)
        for mask in self.masks:
            kept = _kept_in_every_row(sample[mask.name], mask)
            if len(used := np.flatnonzero(kept)):
                order = np.resize(used, len(kept))
                along = [(mask.name, mask.axis), *self.companions(sample, len(order))]
                result |= {name: sample[name].take(order, axis) for name, axis in along}
        for length in self.lengths:
            size, used_length = sample[length.of].shape[length.axis], int(sample[length.name].min())
            result[length.of] = sample[length.of].take(np.arange(size) % used_length, length.axis)
        return self.at_full_length(result)

    def shifted(
        self, sample: Sample, rng: np.random.Generator, states: Collection[str] = (), only: int = 0
    ) -> Iterator[tuple[int, Sample]]:
        """Yields each amount in random order, or `only` one, and the sample with its signals and tokens so rolled."""
        tracks: list[_Track] = []
        for spec in self._specs:
            array, is_mask = sample[spec.name], any(mask.name == spec.name for mask in self.masks)
            is_signal = (array.dtype.kind == "f" or array.dtype == np.uint8) and not is_mask and array.any()
            if is_signal and spec.name not in states and (axis := _axis_to_shift(spec, array)):
                tracks.append(_Track(spec.name, axis, self._used_positions(sample, spec.name, axis)))
            elif spec.table_rows and array.ndim > 1:
                tracks += self._words(sample, spec.name)
        most = max((len(item.positions) for item in tracks), default=0)
        for amount in [only] if only else rng.permutation(np.arange(1, most)).tolist():
            result = sample | {name: sample[name].copy() for name in {item.name for item in tracks}}
            for item in tracks:
                along = np.moveaxis(result[item.name][item.rows], item.axis, 0)
                along[item.positions] = along[np.roll(item.positions, amount)]
            yield amount, result

    def _words(self, sample: Sample, name: str) -> list[_Track]:
        """Returns the tokens of each text but its first and last. Those are often markers, which never move."""
        ids, axis = sample[name], sample[name].ndim - 1
        if masks := [used for used in self.used_rows(sample).values() if used.shape == ids.shape]:
            rows = enumerate(np.all(masks, axis=0))
            tracks = [_Track(name, axis, np.flatnonzero(used)[1:-1], slice(row, row + 1)) for row, used in rows]
        else:
            tracks = [_Track(name, axis, self._used_positions(sample, name, axis)[1:-1])]
        return tracks if any(_are_words(ids[item.rows][..., item.positions]) for item in tracks) else []

    def _used_positions(self, sample: Sample, name: str, axis: int) -> Array:
        """Returns the positions along an input's axis that no row pads. Only these are shifted."""
        used = np.ones(sample[name].shape[axis], bool)
        for mask in self.masks:
            if sample[mask.name].shape[mask.axis] == len(used):
                used &= _kept_in_every_row(sample[mask.name], mask)
        for length in self.lengths:
            if (length.of, length.axis) == (name, axis):
                used[sample[length.name].min() :] = False
        return np.flatnonzero(used)

    def at_full_length(self, sample: Sample) -> Sample:
        """The sample with each length input at the size of its axis."""
        return sample | {
            item.name: np.full_like(sample[item.name], sample[item.of].shape[item.axis]) for item in self.lengths
        }

    def used_rows(self, sample: Sample) -> dict[str, Array]:
        """Returns the used positions, as [rows, positions], by each mask or length that pads some but not all."""
        found = {}
        for mask in self.masks:
            used = sample[mask.name] != mask.padded
            rows = len(used) if mask.axis else 1
            if used.size == rows * used.shape[mask.axis]:
                found[mask.name] = used.reshape(rows, used.shape[mask.axis])
        for length in self.lengths:
            found[length.name] = np.arange(sample[length.of].shape[length.axis]) < sample[length.name].reshape(-1, 1)
        return {name: used for name, used in found.items() if used.any() and not used.all()}

    def _kept_shares(self, sample: Sample) -> Iterator[float]:
        yield from (float(np.mean(sample[mask.name] != mask.padded)) for mask in self.masks)
        yield from (sample[item.name].mean() / sample[item.of].shape[item.axis] for item in self.lengths)

    def companions(self, sample: Sample, size: int) -> list[tuple[str, int]]:
        """The other inputs that have an axis of the padded size, each with that axis."""
        own = {item.name for items in (self.masks, self.lengths) for item in items}
        shapes = {name: array.shape for name, array in sample.items() if name not in own}
        return [
            (name, shape.index(size, 1 if size in shape[1:] else 0)) for name, shape in shapes.items() if size in shape
        ]

    def _filled(self, sample: Sample) -> Sample:
        """Puts the pad token at every padded position. Its embedding is often unlike that of any word."""
        result = dict(sample)
        for pad in self._pad_tokens:
            if (where := _padded_ids(sample, pad.name, pad.marker)) is not None:
                result[pad.name] = np.where(where, pad.id, result[pad.name])
        return result

    def _cut(self, sample: Sample, count: int) -> Sample:
        """Pads all but the first `count` used positions. A text keeps its first and last token, around its middle."""
        result = sample | {item.name: np.asarray(np.minimum(sample[item.name], count)) for item in self.lengths}
        for text in self._texts:
            result[text.name] = sample[text.name].copy()
            for row, used in _text_rows(result[text.name], sample, text.name, text.marker):
                if (spare := len(used) - count) > 0:
                    row[used[1:count]] = row[[*used[1 + spare // 2 :][: count - 2], used[-1]]]
        along = [(item.of, item.axis) for item in self.lengths]
        for mask in self.masks:
            result[mask.name] = _pad_where(result[mask.name], mask, _rank(sample[mask.name], mask) > count)
            along += self.companions(sample, sample[mask.name].shape[mask.axis])
        zeroed = {n: _zeroed_from(sample[n], axis, count) for n, axis in along if sample[n].dtype.kind == "f"}
        return self._filled(result | zeroed)

    def _padded_left(self, sample: Sample) -> Sample:
        if moved := self._with_tokens_at_the_end(sample):
            return sample | moved
        result = dict(sample)
        for mask in self.masks:
            rank = _rank(sample[mask.name], mask)
            result[mask.name] = _pad_where(sample[mask.name], mask, 2 * rank <= rank.max(mask.axis, keepdims=True))
        return result

    def _with_tokens_at_the_end(self, sample: Sample) -> Sample:
        """Pads text on the left as a tokenizer does, after cutting it to half a row. Returns nothing for other inputs.

        The first and the last token stay. They are often markers that attention rests on, and no real input lacks them.
        """
        used, *others = (sample[mask.name] != mask.padded for mask in self.masks)
        shape = used.shape
        has_tokens = any(sample[name].shape == shape for name in self._tokens)
        is_one_text = all(np.array_equal(used, item) for item in others) and all(m.axis == 1 for m in self.masks)
        if not has_tokens or not is_one_text or len(shape) != 2 or shape[1] < LEAST_LENGTH:
            return {}
        rank = used.cumsum(1)
        kept = used & ((rank < shape[1] // 2) | (rank == rank[:, -1:]))
        rows, order = np.arange(shape[0])[:, None], np.argsort(kept, axis=1, kind="stable")
        padded = sample | {mask.name: _pad_where(sample[mask.name], mask, ~kept) for mask in self.masks}
        return {name: array[rows, order] for name, array in padded.items() if array.shape[:2] == shape}

    def _emptied(self, sample: Sample) -> Iterator[CaseInput]:
        """A batch whose last row is all padding. Nobody reads the result of an only row, or of a text with no token."""
        result, several = dict(sample), False
        for mask in self.masks:
            result[mask.name] = sample[mask.name].copy()
            result[mask.name][-1 if mask.axis else ...] = mask.padded
            several |= mask.axis > 0 and len(sample[mask.name]) > 1
        result = self._filled(result)
        unread = self._is_only_text(sample) or not several
        yield CaseInput("with a row that is all padding", "empty row", result, finite_only=unread)
        # A server that reuses its buffers may clear only the mask.
        words = {name: sample[name] for name in self._tokens if not np.array_equal(sample[name], result[name])}
        if words and any(mask.name not in words for mask in self.masks):
            yield CaseInput("with a masked row that keeps its words", "empty row", result | words, finite_only=True)

    def _is_only_text(self, sample: Sample) -> bool:
        """With any other input, such as a user beside an empty history, a row of padding still has a meaning."""
        size, masks = sample[self.masks[0].name].shape[self.masks[0].axis], {mask.name for mask in self.masks}
        per_token = (a.shape[-1:] == (size,) and (a.dtype.kind != "f" or n in masks) for n, a in sample.items())
        return bool(self._tokens) and all(per_token)

    def _zero_padded(self, sample: Sample) -> Sample:
        """Half of each sequence or image becomes zeros; all but one position, if the sample has such padding."""
        padded = {}
        for spec in self._specs:
            array = sample[spec.name]
            if array.dtype.kind == "f" and array.any() and (axis := _sequence_axis(spec, array)) is not None:
                end = array.shape[axis] // 2 if array.take(-1, axis).any() else 1
                padded[spec.name] = _zeroed_from(array, axis, end)
        return padded


def _kept_in_every_row(array: Array, mask: MaskInput) -> Array:
    """Marks the positions along the mask's axis that no row pads."""
    kept = np.moveaxis(array != mask.padded, mask.axis, -1)
    return np.asarray(kept.reshape(-1, kept.shape[-1]).all(0))


def _rank(array: Array, mask: MaskInput) -> Array:
    """How many positions are kept up to and including each."""
    counts: Array = np.cumsum(array != mask.padded, mask.axis)
    return counts


def _pad_where(array: Array, mask: MaskInput, where: Array) -> Array:
    return np.where(where, np.asarray(mask.padded, array.dtype), array)


def _zeroed_from(array: Array, axis: int, start: int) -> Array:
    result = array.copy()
    np.moveaxis(result, axis, 0)[start:] = 0
    return result


def _sequence_axis(spec: InputSpec, array: Array) -> int | None:
    """The axis of time, or of an image's height."""
    dynamic = [axis for axis, dim in enumerate(spec.dims or ()) if axis and not isinstance(dim, int)]
    if array.ndim > 2:
        guesses = [2 if array.shape[1] == spec.channels or array.shape[1] < LEAST_LENGTH else 1]
    else:
        guesses = [] if array.ndim < 2 else [1 if array.shape[1] >= _AUDIO_LENGTH and len(array) == 1 else 0]
    return next((axis for axis in (*dynamic, *guesses) if array.shape[axis] >= LEAST_LENGTH), None)


def _axis_to_shift(spec: InputSpec, array: Array) -> int | None:
    """The axis of time or of space, or None where that is in doubt.

    Rolled channels, heads or features would make an unreal input, on which a good winner may fail.
    """
    first = 2 if array.ndim > 2 and array.shape[1] == spec.channels else 1
    dynamic = [axis for axis, dim in enumerate(spec.dims or ()) if axis >= first and not isinstance(dim, int)]
    # Axis 2 is one of space in either layout of an image, and that of time in a cache.
    usual = 2 if array.ndim > 3 else first
    axis = dynamic[0] if dynamic and usual not in dynamic else usual
    if array.ndim < 2 or (spec.is_projected and axis == array.ndim - 1):
        return None
    if array.ndim == 2 and not dynamic:
        return axis if len(array) == 1 and array.shape[1] >= _AUDIO_LENGTH else None
    return axis if array.shape[axis] >= LEAST_LENGTH else None


def _as_mask(spec: InputSpec, arrays: Sequence[Array]) -> MaskInput | None:
    axes = [axis for axis in range(arrays[0].ndim) if any(array.shape[axis] > 1 for array in arrays)]
    if not axes or spec.dtype.kind not in "biuf" or (spec.table_rows and spec.padding_id is None):
        return None
    named, values = bool(_MASK_NAME.search(spec.name)), set[float]()
    # A short vector of zeros and ones is more likely a list of settings.
    if not named and (
        max(a.shape[axes[-1]] for a in arrays) < LEAST_LENGTH or (arrays[0].ndim < 2 and spec.dtype.kind == "f")
    ):
        return None
    for array in arrays:
        values.update(np.unique(array)[:3].tolist())
        if len(values) > 2:
            break
    if values == {0, 1}:
        # PyTorch's key padding masks are the other way round: 1 for padding.
        first = np.mean([array.take(0, axes[-1]).mean() for array in arrays if array.size])
        kept = 0 if first < 0.5 and "pad" in spec.name.lower() else 1
        return MaskInput(spec.name, axes[-1], 1 - kept)
    if values == {1}:
        return MaskInput(spec.name, axes[-1], 0)
    if values == {0} and named:
        return MaskInput(spec.name, axes[-1], _USUAL_ADDITIVE if spec.is_added else 1)
    if len(values) == 2 and max(values) == 0 and min(values) <= _ADDITIVE:
        return MaskInput(spec.name, axes[-1], min(values))
    return None if spec.padding_id is None else MaskInput(spec.name, axes[-1], spec.padding_id)


def _padded_ids(sample: Sample, name: str, marker: MaskInput | LengthInput) -> Array | None:
    """Marks the padded elements of an input. Returns None unless the marker has a value for each, or each row."""
    ids, given = sample[name], sample[marker.name]
    if isinstance(marker, MaskInput):
        fits = ids.squeeze().shape == given.squeeze().shape
        return np.reshape(given == marker.padded, ids.shape) if fits else None
    if marker.of != name or ids.size != given.size * ids.shape[marker.axis]:
        return None
    rows = np.arange(ids.shape[marker.axis]) >= given.reshape(-1, 1)
    return np.moveaxis(rows.reshape(np.moveaxis(ids, marker.axis, -1).shape), -1, marker.axis)


def _text_rows(ids: Array, sample: Sample, name: str, marker: MaskInput | LengthInput) -> list[tuple[Array, Array]]:
    """Returns a view of each row of `ids` that is not all padding, with its used positions."""
    if (padded := _padded_ids(sample, name, marker)) is None or ids.ndim != 2:
        return []
    rows = zip(ids, ~padded, strict=True) if marker.axis else zip(ids.T, ~padded.T, strict=True)
    return [(row, np.flatnonzero(used)) for row, used in rows if used.any()]


def _are_words(ids: Array) -> bool:
    """Positions and token types are no words, and never fall along a row."""
    return bool((ids[..., 1:] < ids[..., :-1]).any())


def _is_closed(name: str, marker: MaskInput | LengthInput, samples: Sequence[Sample]) -> bool:
    """It takes two different texts to tell."""
    if any(_padded_ids(sample, name, marker) is None for sample in samples):
        return False
    rows = (row for sample in samples for row in _text_rows(sample[name], sample, name, marker))
    texts = {tuple(row[used].tolist()) for row, used in rows}
    return len(texts) > 1 and len({text[-1] for text in texts}) == 1 and any(_are_words(np.array(t)) for t in texts)


def _pad_token(name: str, marker: MaskInput | LengthInput, samples: Sequence[Sample]) -> PadToken | None:
    """Takes the one id that the samples pad with. If none of them is padded, it takes 0, as most tokenizers do."""
    seen = set[int]()
    for sample in samples:
        if (where := _padded_ids(sample, name, marker)) is None:
            return None
        seen.update(sample[name][where].tolist())
    if seen:
        return PadToken(name, marker, seen.pop()) if len(seen) == 1 else None
    rows = (np.atleast_1d(sample[name].squeeze()) for sample in samples)
    return PadToken(name, marker, 0) if any(map(_are_words, rows)) else None


def _as_length(spec: InputSpec, samples: Sequence[Sample]) -> LengthInput | None:
    """Recognises a length by its name, or because its largest value is the size of an axis in every sample."""
    arrays = [sample[spec.name] for sample in samples]
    if spec.dtype.kind not in "iu" or any(not a.size or a.shape[1:] not in ((), (1,)) or a.min() < 1 for a in arrays):
        return None
    longest, named = np.array([array.max() for array in arrays]), LENGTH_NAME.search(spec.name)
    found = []
    for name, array in samples[0].items():
        for axis in range(array.ndim if name != spec.name else 0):
            spare = np.array([sample[name].shape[axis] for sample in samples]) - longest
            if (spare >= 0).all() and longest.max() > 1 and (named or (array.ndim > 1 and not spare.any())):
                found.append((int(spare.sum()), name, axis))
    return LengthInput(spec.name, *min(found)[1:]) if found else None
