"""The samples of a job, with the shapes that follow from them."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mpsearch.data.fitting import fit
from mpsearch.data.random import default_shapes, parse_ranges, random_samples
from mpsearch.data.shapes import Shapes, complete, integer_ranges, parse_shapes, resized, shape_ranges, shapes_of
from mpsearch.data.sources import check_size, read_feeds
from mpsearch.records.errors import InputError
from mpsearch.records.manifest import DataIdentity
from mpsearch.records.options import Options
from mpsearch.records.signature import InputSpec, Sample, ShapeRange, show_shape

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Samples:
    search: list[Sample]
    validation: list[Sample]
    timing: Sample
    """A sample at the opt shapes."""
    shapes: dict[str, ShapeRange]
    integer_inputs: dict[str, ShapeRange]
    identity: DataIdentity


def read_samples(sources: Sequence[Any], specs: Sequence[InputSpec]) -> list[Sample]:
    notes: set[str] = set()
    samples = [sample for feed in read_feeds(sources, specs) for sample in fit(feed, specs, notes)]
    for note in sorted(notes):
        log.warning(note)
    return samples


def load_samples(
    specs: Sequence[InputSpec], options: Options, recorded: Mapping[str, ShapeRange] | None = None
) -> Samples:
    """`recorded` is a manifest's profile. It serves where the options give no shapes, widened to the samples."""
    opt = parse_shapes(options.shapes, specs, "--shapes")
    if recorded and not (options.shapes or options.min_shapes or options.max_shapes):
        opt = {name: item.opt for name, item in recorded.items()}
    least = parse_shapes(options.min_shapes, specs, "--min-shapes")
    most = parse_shapes(options.max_shapes, specs, "--max-shapes")
    ranges = parse_ranges(options.input_range, specs)
    if options.data and ranges:
        raise InputError("--input-range shapes random inputs, and has no effect on --data. Drop one of them.")
    if options.data:
        search = read_samples(options.data, specs)
    else:
        shapes = _clipped(default_shapes(specs, opt), least, most, specs) | opt
        for spec in specs:
            check_size(shapes[spec.name], spec.dtype.itemsize, f"The input '{spec.name}'")
        search = random_samples(specs, shapes, ranges, options.seed)
        log.warning(
            "No --data: using %d random samples (%s). Real data is needed to trust the result.",
            len(search),
            show_shapes(shapes),
        )
    validation = read_samples(options.validate_data, specs)
    typical = sorted(search, key=lambda sample: sum(array.size for array in sample.values()))[len(search) // 2]
    opt = complete(opt, shapes_of(typical), specs)
    seen = [shapes_of(sample) for sample in search]
    if recorded and not (least or most):
        seen += [{name: getattr(item, bound) for name, item in recorded.items()} for bound in ("min", "max")]
    profile = shape_ranges(specs, seen, opt, least, most)
    timing = next((sample for sample in (typical, *search) if shapes_of(sample) == opt), None) or resized(typical, opt)
    identity = DataIdentity(sha256=_digest(search), count=len(search), source="real" if options.data else "random")
    return Samples(search, validation, timing, profile, integer_ranges(search, timing), identity)


def show_shapes(shapes: Shapes) -> str:
    return ", ".join(f"{name}:{show_shape(shape)}" for name, shape in shapes.items()) or "no inputs"


def _clipped(shapes: Shapes, least: Shapes, most: Shapes, specs: Sequence[InputSpec]) -> Shapes:
    for bound, pick in ((least, max), (most, min)):
        limits = complete(bound, shapes, specs)
        shapes = {name: tuple(map(pick, shape, limits[name])) for name, shape in shapes.items()}
    return shapes


def _digest(samples: Sequence[Sample]) -> str:
    """Of the values as the model gets them, so that it does not depend on the files' form."""
    digest = hashlib.sha256()
    for sample in samples:
        for name, array in sample.items():
            digest.update(f"{name} {array.dtype.name} {array.shape}".encode())
            digest.update(repr(array.tolist()).encode() if array.dtype.hasobject else array.reshape(-1).view("u1").data)
    return digest.hexdigest()
