"""The result in words. Each sentence says only what the study's trials show."""

from collections.abc import Iterator, Sequence

from mpsearch.export.manifest import Manifest
from mpsearch.records.errors import some
from mpsearch.records.formats import FP32, label
from mpsearch.records.front import Choice, Goals, Point, find_origin

STOPPED_EARLY = (
    "The search stopped before it tried its best candidate, so a faster answer may exist. "
    "Run it again with more --timeout or --trials."
)
EARLIER_RELEASE = (
    "An earlier release made this study, and checked neither the corners of the shapes, nor padding, nor the build. "
    "Run `mpsearch optimize` again to check them."
)


def headline(manifest: Manifest, choice: Choice, points: Sequence[Point], goals: Goals, *, rejected: bool) -> str:
    """`rejected` says that the chosen point fails on --validate-data."""
    result = manifest.result
    speed = f"{result.qps or 0:,.1f} QPS ({manifest.environment.speed_label()})"
    similarity = f"similarity {result.similarity:.6g} ({result.similarity_source})"
    start = "Do not ship this: it fails on --validate-data. " if rejected else ""
    formats = label(*result.format_shares)
    if choice.buys_nothing:
        start += f"{formats} buys nothing for this model on this device"
        return f"{start}, so the answer is FP32: {speed}, {similarity}."
    if choice.point.origin == "fp32":
        faster = faster_than(choice.point, points, goals)
        why = ""
        if faster and not any(point.qualifies(goals) for point in faster):
            gain = "is faster" if goals.objective == "qps" else "was tried"
            why = f" {formats} {gain}, but no such trial qualifies{_all_fp16(points, goals)}."
        return f"{start}The answer is FP32: {speed}, {similarity}.{why}"
    kept = sum(layer.precision is FP32 for layer in manifest.layers)
    ratio = f", {result.qps / result.fp32.qps:.2f}x FP32," if result.qps and result.fp32 and result.fp32.qps else ""
    first, *others = result.format_shares.items()
    work = f"{first[1].multiply_adds:.1%} of the multiply-adds in {first[0].name}"
    work += "".join(f" and {shares.multiply_adds:.1%} in {precision.name}" for precision, shares in others)
    return (
        f"{start}With {kept:,} of {len(manifest.layers):,} layers in FP32 and {work}, "
        f"the model gives {speed}{ratio} at {similarity}{_all_fp16(points, goals)}."
    )


def faster_than(chosen: Point, points: Sequence[Point], goals: Goals) -> list[Point]:
    """The points that beat `chosen` by more than timing noise, fastest first."""
    most = chosen.speed_bounds(goals.objective)[1]
    faster = (p for p in points if p.measurement.timing and p.speed_bounds(goals.objective)[0] > most)
    return sorted(faster, key=lambda point: -point.speed(goals.objective))


def checks_passed(manifest: Manifest, choice: Choice, goals: Goals) -> Iterator[str]:
    result = manifest.result
    if result.variants and choice.point.qualifies(goals):
        yield f"It also holds on samples derived from yours: {'; '.join(result.variants)}."
    if result.built:
        yield f"{result.builder} builds it."


def exclusions(choice: Choice, points: Sequence[Point], goals: Goals) -> Iterator[str]:
    """Names the trials that are above the floor and would be on the front, but for a margin or a refusal."""
    excluded: dict[str | None, list[Point]] = {}
    for point in sorted(points, key=lambda point: -point.speed(goals.objective)):
        beaten = any(other.dominates(point, goals.objective) for other in choice.front)
        if point.trial != choice.point.trial and not beaten:
            excluded.setdefault(point.objection(goals), []).append(point)
    if unsafe := excluded.get("not safe"):
        expected = min(score.cautious for score in unsafe[0].measurement.scores.outputs.values())
        yield (
            f"Above the floor on your samples, but left off the front as not safe on others: {_trials(unsafe)}. "
            f"With the margin, the derived samples and the headroom, trial {unsafe[0].trial} falls to {expected:.6g}."
        )
    if refused := excluded.get("does not build"):
        yield f"Left off the front because the build check refused a node: {_trials(refused)}."


def _trials(points: Sequence[Point]) -> str:
    return f"trial{'s' * (len(points) > 1)} {some((point.trial for point in points), 8)}"


def _all_fp16(points: Sequence[Point], goals: Goals) -> str:
    if (point := find_origin(points, "all-fp16")) is None:
        return ""
    scores = point.measurement.scores
    if point.measurement.timing is None:
        return "; all-FP16 does not build or run"
    for name, floor in goals.floors.items():
        if scores.outputs[name].similarity < floor:
            return f"; all-FP16 is broken (similarity {scores.outputs[name].similarity:.6g})"
    for name, floor in goals.floors.items():
        if (variant := scores.outputs[name].worst_variant) and variant[1] < floor:
            return f"; all-FP16 is broken {variant[0]} (similarity {variant[1]:.6g})"
    return ""
