"""Points and layers as rows, and rows as CSV."""

import csv
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mpsearch.cost.work import shares_of
from mpsearch.records.formats import Precision, quantized_among
from mpsearch.records.manifest import Figures, Scaling
from mpsearch.records.measurement import Choice, Goals, Measurement, Point
from mpsearch.records.study import Description, Profile
from mpsearch.store.manifest import Manifest

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


def figures(measurement: Measurement) -> Figures:
    timing, shares = measurement.timing, measurement.shares
    return Figures(
        qps=timing.qps if timing else None,
        qps_interval=timing.interval if timing else None,
        qps_source=timing.source if timing else "measured",
        fp16_share=shares.mean,
        fp16_mac_share=shares.multiply_adds,
        fp16_activation_share=shares.activations,
        similarity=None if measurement.scores.failure else measurement.scores.similarity,
        similarity_source=measurement.similarity_source,
    )


def front_row(point: Point, choice: Choice, goals: Goals, study: Description) -> dict[str, Any]:
    """The columns of pareto.csv. Each 8-bit format of the study adds one."""
    found = figures(point.measurement)
    low, high = found.qps_interval or (None, None)
    return {
        "trial": point.trial,
        "qps": found.qps,
        "qps_source": found.qps_source,
        "similarity": found.similarity,
        "similarity_source": found.similarity_source,
        "fp16_share": found.fp16_share,
        "fp32_layers": point.measurement.fp32_layers,
        "chosen": point.trial == choice.point.trial,
        "qps_low": low,
        "qps_high": high,
        "fp16_mac_share": found.fp16_mac_share,
        "fp16_activation_share": found.fp16_activation_share,
        "origin": point.origin,
        "on_front": _on_front(point, choice, goals),
    } | {f"{p}_mac_share": _mac_share(point, p, study.profile) for p in quantized_among(study.precisions)}


def _mac_share(point: Point, precision: Precision, profile: Profile) -> float:
    return shares_of(point.assignment.where(precision), profile.multiply_adds, profile.activations).multiply_adds


def _on_front(point: Point, choice: Choice, goals: Goals) -> bool:
    """The chosen point is listed with the front, but may be beaten or fail the goals."""
    beaten = any(other.qualifies(goals) and other.dominates(point, goals.objective) for other in choice.front)
    return point.qualifies(goals) and not beaten and any(other.trial == point.trial for other in choice.front)


def trial_rows(points: Iterable[Point], choice: Choice, goals: Goals, study: Description) -> list[dict[str, Any]]:
    return [
        front_row(point, choice, goals, study)
        | {
            "qualifies": point.qualifies(goals),
            "objection": point.objection(goals),
            "failure": point.measurement.scores.failure,
        }
        for point in points
    ]


def layer_rows(manifest: Manifest) -> list[dict[str, Any]]:
    """Later columns come last, so that those of earlier releases keep their places."""
    scalings = {item.layer: item for item in manifest.exponents}

    def exponents(name: str) -> dict[str, str]:
        sides = (scalings[name].reads, scalings[name].writes) if name in scalings else ((), ())
        texts = (str(list(side)) if side else "" for side in sides)
        return dict(zip(("read_exponents", "write_exponents"), texts, strict=True)) if scalings else {}

    return [
        layer.model_dump(mode="json", exclude={"generated_name", "accumulator", "float_type"})
        | {"accumulator": layer.accumulator}
        | exponents(layer.name)
        | ({"float_type": layer.float_type} if manifest.scales else {})
        for layer in manifest.layers
    ]


def furthest_first(scalings: Iterable[Scaling]) -> list[Scaling]:
    """Orders rescaled nodes by how far their result was from 1, which puts those that were out of range on top."""
    return sorted(scalings, key=lambda item: -abs(math.log(item.peak or 1)))


def to_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    """Text that a spreadsheet would run as a formula gets a `'` in front."""

    def cell(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value

    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerows([*map(list, rows[:1]), *([cell(value) for value in row.values()] for row in rows)])
    return text.getvalue()
