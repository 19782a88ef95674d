"""Says where the samples test nothing, so that passing them is no evidence."""

from collections.abc import Iterable, Iterator

from mpsearch.analysis.reference import Reference
from mpsearch.data.padding import Padding
from mpsearch.records.arrays import Array
from mpsearch.records.errors import some
from mpsearch.records.formats import is_float


def coverage_warnings(reference: Reference, padding: Padding, outputs: Iterable[str]) -> Iterator[str]:
    samples, results = reference.samples[: reference.given], reference.outputs[: reference.given]
    markers = {item.name for items in (padding.masks, padding.lengths) for item in items}
    tables = [name for name in samples[0] if any(sample[name].size != 1 for sample in samples)]
    data = [name for name in tables if name not in markers] or tables or list(samples[0])
    blank = [index for index, sample in enumerate(samples) if data and all(_is_blank(sample[name]) for name in data)]
    if len(blank) == len(samples):
        yield "Every sample is all zero, constant or empty, so the samples test nothing. Pass real ones with --data."
        return
    if blank:
        yield f"{len(blank)} of {len(samples)} samples are all zero, constant or empty, and test little: {some(blank)}."
    for name in data:
        if is_float(samples[0][name].dtype) and not any(sample[name].any() for sample in samples):
            yield f"The input '{name}' is all zero or empty in every sample, so other values of it are untested."
    for name in outputs:
        if all(not item[name].size or (item[name].size > 1 and not item[name].astype(bool).any()) for item in results):
            yield f"The output '{name}' is all zero or empty on every sample, so the samples test nothing of it."


def _is_blank(array: Array) -> bool:
    return not array.astype(bool).any() or (array.size > 1 and bool((array == array.flat[0]).all()))
