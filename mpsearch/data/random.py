"""Valid random inputs, for a run without `--data`."""

import math
import re
from collections.abc import Callable, Sequence

import numpy as np

from mpsearch.data.shapes import Shapes, check_symbols, parse_entries
from mpsearch.data.sources import MAX_ARRAY_BYTES
from mpsearch.records.errors import InputError
from mpsearch.records.formats import Array
from mpsearch.records.signature import InputSpec, Sample, Shape

SAMPLE_COUNT = 8
_CHUNK = 1 << 20
BATCH = 1
TOKENS = 128
IMAGE_SIDE = 224
AUDIO_LENGTH = 16_000
LENGTH_NAME = re.compile(r"(^|_)len(gth)?s?($|_)", re.IGNORECASE)
Range = tuple[float, float]


def default_shapes(specs: Sequence[InputSpec], given: Shapes) -> Shapes:
    """A size for every dynamic dimension, from its name and place. `given` is kept, and sets its symbols."""
    sizes = check_symbols(given, specs, "--shapes")

    def size_of(spec: InputSpec, axis: int, dim: int | str | None) -> int:
        if isinstance(dim, int):
            return dim
        if dim and re.fullmatch(r"\w+(\s*\+\s*\w+)+", dim):
            terms = re.findall(r"\w+", dim)
            return sum(int(term) if term.isdecimal() else size_of(spec, axis, term) for term in terms)
        guess = _guess_size(spec, axis, (dim or "").lower())
        return sizes.setdefault(dim, guess) if dim and dim[0].isalpha() and dim != "None" else guess

    shapes = dict(given)
    for spec in (spec for spec in specs if spec.name not in given):
        if spec.dims is None:
            raise InputError(f"The model gives no shape for the input '{spec.name}'. Pass --data or --shapes.")
        shapes[spec.name] = tuple(size_of(spec, axis, dim) for axis, dim in enumerate(spec.dims))
    return shapes


def _guess_size(spec: InputSpec, axis: int, symbol: str) -> int:
    rank, floats = len(spec.dims or ()), spec.dtype.kind == "f"
    if "batch" in symbol or (axis == 0 and not re.search("seq|time|len|token|frame", symbol)):
        return BATCH
    if "channel" in symbol or (axis == 1 and rank > 2 and spec.channels):
        return spec.channels or 3
    if rank == 4 and not re.search("seq|len|token", symbol):
        return IMAGE_SIDE
    return AUDIO_LENGTH if floats and spec.channels == 1 and rank <= 3 else TOKENS


def parse_ranges(texts: Sequence[str], specs: Sequence[InputSpec]) -> dict[str, Range]:
    ranges = {}
    for name, parts in parse_entries(texts, specs, "--input-range", "NAME:[MIN,MAX]").items():
        try:
            low, high = map(float, parts)
        except ValueError:
            raise InputError(f"--input-range: give '{name}' two numbers, as in {name}:[0,1].") from None
        if not -np.inf < low <= high < np.inf:
            raise InputError(f"--input-range: '{name}' needs finite bounds with MIN <= MAX, not [{low:g},{high:g}].")
        ranges[name] = low, high
    return ranges


def random_samples(
    specs: Sequence[InputSpec], shapes: Shapes, ranges: dict[str, Range], seed: int, count: int = SAMPLE_COUNT
) -> list[Sample]:
    size = count * sum(math.prod(shapes[spec.name]) * spec.dtype.itemsize for spec in specs)
    if size > MAX_ARRAY_BYTES:
        raise InputError(
            f"{count} random samples of these shapes take {size / 2**30:,.1f} GiB, and the limit is "
            f"{MAX_ARRAY_BYTES >> 30} GiB. Use smaller --shapes, or pass --data."
        )
    rng = np.random.default_rng(seed)
    return [
        {spec.name: _draw(spec, shapes, ranges.get(spec.name), rng, index) for spec in specs} for index in range(count)
    ]


def _draw(spec: InputSpec, shapes: Shapes, bounds: Range | None, rng: np.random.Generator, index: int) -> Array:
    shape, name, floats = shapes[spec.name], spec.name.lower(), spec.dtype.kind not in "biu"

    def in_chunks(draw: Callable[[int], Array]) -> Array:
        """NumPy draws 64-bit values, which would take several times the input's own size."""
        values = np.empty(math.prod(shape), spec.dtype)
        for start in range(0, len(values), _CHUNK):
            values[start : start + _CHUNK] = draw(min(_CHUNK, len(values) - start))
        return values.reshape(shape)

    def repeated(row: Array | int) -> Array:
        return np.full(shape, row, spec.dtype)

    if spec.dtype.kind == "O":
        raise InputError(f"The input '{spec.name}' takes strings, which cannot be made up. Pass --data.")
    if bounds and floats:
        return in_chunks(lambda size: rng.uniform(*bounds, size))
    if bounds:
        low, high = int(np.ceil(bounds[0])), int(np.floor(bounds[1]))
        limits = (0, 1) if spec.dtype.kind == "b" else (np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max)
        if not limits[0] <= low <= high <= limits[1]:
            raise InputError(f"--input-range: '{spec.name}' is {spec.dtype}, and cannot take {list(bounds)}.")
        return in_chunks(lambda size: rng.integers(low, high, size, endpoint=True))
    if "mask" in name and shape:
        return repeated(_padding_mask(shape, index))
    if floats:
        return in_chunks(rng.standard_normal)
    if "position" in name and shape:
        return repeated(np.arange(shape[-1]) % (spec.table_rows or shape[-1] or 1))
    if not spec.table_rows and LENGTH_NAME.search(name):
        return repeated(next((other[1] for other in shapes.values() if len(other) > 1), 1))
    end = spec.table_rows or (256 if spec.dtype == np.uint8 else 2)
    return in_chunks(lambda size: rng.integers(0, end, size))


def _padding_mask(shape: Shape, index: int) -> Array:
    """Ones, then padding: none in the first sample, and up to half in later ones."""
    kept = max(1, shape[-1] - shape[-1] * index // (2 * SAMPLE_COUNT))
    return np.arange(shape[-1]) < kept
