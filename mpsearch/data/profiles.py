"""The optimisation profiles of an engine: from the flags, the samples and a manifest's records."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from mpsearch.data.dimensions import Dimensions, Shapes
from mpsearch.data.shapes import complete, fits, parse_shapes
from mpsearch.records.errors import InputError
from mpsearch.records.options import Options
from mpsearch.records.signature import InputSpec, ShapeProfile, ShapeRange, show_shape

BOUNDS = ("min", "opt", "max")
_FLAGS = ("--min-shapes", "--shapes", "--max-shapes")
_SHAPE = r"(?:\[[^\]]*\]|scalar|\d+(?:[xX]\d+)*)"
Bounds = tuple[Shapes, Shapes, Shapes]


@dataclass(frozen=True)
class Request:
    """The shapes that the flags give, for some inputs each."""

    first: Bounds
    more: tuple[Bounds, ...]

    def admits(self, shapes: Shapes) -> bool:
        """Tells whether these shapes lie within the bounds that are given for the first profile."""
        least, _, most = self.first
        return _inside(shapes, least, most)


def parse_request(options: Options, specs: Sequence[InputSpec]) -> Request:
    texts = options.min_shapes, options.shapes, options.max_shapes
    least, opt, most = (parse_shapes(text, specs, flag) for text, flag in zip(texts, _FLAGS, strict=True))
    return Request((least, opt, most), tuple(_parse_profile(text, specs) for text in options.add_profile))


def _parse_profile(text: str, specs: Sequence[InputSpec]) -> Bounds:
    """A range is MIN..OPT..MAX, or MIN..MAX with the opt shape at MAX. A single shape is all three."""
    ranges = rf"(?<=:)\s*({_SHAPE})(?:\.\.({_SHAPE}))?\.\.({_SHAPE})(?=[\s,]|$)"
    picks = (lambda match: match[1]), (lambda match: match[2] or match[3]), (lambda match: match[3])
    least, opt, most = (parse_shapes([re.sub(ranges, pick, text)], specs, "--add-profile") for pick in picks)
    if not opt:
        raise InputError("--add-profile is empty. Write NAME:1x1..1x8..1x64, for its min, opt and max shapes.")
    return least, opt, most


def corner_of(profile: ShapeProfile, bound: str) -> Shapes:
    return {name: getattr(item, bound) for name, item in profile.items()}


def make_profiles(
    specs: Sequence[InputSpec], request: Request, typical: Shapes, seen: Sequence[Shapes], dimensions: Dimensions
) -> list[ShapeProfile]:
    """Returns the first profile and the added ones. Each of `seen` lies in one of them.

    What the flags leave open is `typical` at opt, and as wide as `seen` at the ends.
    """
    least, opt, most = request.first
    opt = dimensions.solved(complete(opt, typical, specs), opt, "--shapes")
    for name in opt:
        if len({len(item[name]) for item in (*seen, opt, least, most, *sum(request.more, ())) if name in item}) > 1:
            raise InputError(f"The shapes and samples of '{name}' differ in rank. One engine takes one rank.")
    columns = {name: list(zip(opt[name], *(shapes[name] for shapes in seen), strict=True)) for name in opt}
    low, high = ({name: tuple(map(pick, sizes)) for name, sizes in columns.items()} for pick in (min, max))
    low = dimensions.solved(complete(least, low, specs), least, "--min-shapes")
    high = dimensions.solved(complete(most, high, specs), most, "--max-shapes")
    profiles = [(low, opt, high)]
    for bounds in request.more:
        low, opt, high = (
            dimensions.solved(complete(given, default, specs), given, "--add-profile")
            for given, default in zip(bounds, profiles[0], strict=True)
        )
        _require_inside(opt, "the opt shape", low, high, ("--add-profile's min", "max"))
        profiles.append((low, opt, high))
    low, opt, high = profiles[0]
    _require_inside(opt, "the opt shape", low, high, _FLAGS[::2])
    for shapes in seen:
        if not any(_inside(shapes, other[0], other[2]) for other in profiles):
            _require_inside(shapes, "a sample", low, high, _FLAGS[::2])
    return [{name: ShapeRange(min=a[name], opt=b[name], max=c[name]) for name in b} for a, b, c in profiles]


def _inside(shapes: Shapes, least: Shapes, most: Shapes) -> bool:
    return all(
        ShapeRange(min=least.get(name, shape), opt=shape, max=most.get(name, shape)).holds(shape)
        for name, shape in shapes.items()
    )


def _require_inside(shapes: Shapes, what: str, least: Shapes, most: Shapes, flags: Sequence[str]) -> None:
    for name, shape in shapes.items():
        if not _inside({name: shape}, least, most):
            raise InputError(
                f"'{name}': {what} is {show_shape(shape)}, but min <= opt <= max must hold for {flags[0]} "
                f"{show_shape(least[name])} and {flags[1]} {show_shape(most[name])}. Widen the range."
            )


def changed_profiles(
    specs: Sequence[InputSpec], options: Options, recorded: Sequence[ShapeProfile]
) -> list[ShapeProfile]:
    """Returns a manifest's profiles with the shapes that the flags give. Added profiles replace its further ones."""
    request = parse_request(options, specs)
    dimensions = Dimensions(specs, [corner_of(profile, bound) for profile in recorded for bound in BOUNDS])
    low, typical, high = recorded_bounds(specs, request, recorded[0], dimensions)
    first, *more = make_profiles(specs, request, typical, [low, high], dimensions)
    return [first, *(more or recorded[1:])]


def recorded_bounds(
    specs: Sequence[InputSpec], request: Request, recorded: ShapeProfile, dimensions: Dimensions
) -> Bounds:
    """Returns a recorded profile with the ends that the flags give, and its opt shapes moved between those."""
    own = [corner_of(recorded, bound) for bound in BOUNDS]
    low, high = (
        dimensions.solved(complete(request.first[at], own[at], specs), request.first[at], _FLAGS[at]) for at in (0, 2)
    )
    return low, dimensions.solved(clipped(own[1], low, high)), high


def takes(specs: Sequence[InputSpec], profile: ShapeProfile) -> bool:
    """Tells whether a model with these inputs can have the profile."""
    return profile.keys() == {spec.name for spec in specs} and all(
        spec.dims is None or fits(corner_of(profile, bound)[spec.name], spec.dims) for spec in specs for bound in BOUNDS
    )


def clipped(shapes: Shapes, least: Shapes, most: Shapes) -> Shapes:
    return {name: tuple(map(min, map(max, shape, least[name]), most[name])) for name, shape in shapes.items()}
