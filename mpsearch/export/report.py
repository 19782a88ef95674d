"""report.html: one page that works offline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jinja2
import numpy as np
from plotly.offline import get_plotlyjs

from mpsearch.export import charts
from mpsearch.export.reasons import fp32_patterns
from mpsearch.model.graph import Model
from mpsearch.records.assignment import Mask, Precision
from mpsearch.records.findings import Profile
from mpsearch.records.front import Choice, Point
from mpsearch.records.manifest import Manifest
from mpsearch.records.measurement import Scores
from mpsearch.records.study import Request


@dataclass(frozen=True)
class Appraisal:
    """A last look at the chosen point, which needs the samples."""

    metrics: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """Similarity by output and metric."""
    warnings: tuple[str, ...] = ()
    missed: tuple[str, ...] = ()


def render_report(
    model: Model,
    manifest: Manifest,
    choice: Choice,
    points: Sequence[Point],
    request: Request,
    profile: Profile,
    appraisal: Appraisal,
    *,
    verdict: str,
    missed: Sequence[str],
    validation: Scores | None,
) -> str:
    fp32 = model.mask(
        model.by_name[layer.name].position for layer in manifest.layers if layer.precision is Precision.FP32
    )
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("mpsearch.export", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    return pages.get_template("report.html").render(
        manifest=manifest,
        verdict=verdict,
        missed=missed,
        validation=validation,
        figures={
            "front": charts.front_chart(manifest, choice, points, request.goals),
            "precision": charts.precision_chart(model, fp32),
            "ranges": charts.range_chart(model, fp32, profile.peaks, manifest.result.headroom),
        },
        patterns=fp32_patterns(manifest.layers),
        scores=choice.point.measurement.scores.outputs,
        floors=request.goals.floors,
        appraisal=appraisal,
        metric_names=list(next(iter(appraisal.metrics.values()), ())),
        op_types=_op_type_rows(model, fp32, profile),
        command=request.command,
        plotly=get_plotlyjs(),
    )


def _op_type_rows(model: Model, fp32: Mask, profile: Profile) -> list[dict[str, Any]]:
    op_types = np.array([node.op_type if node.is_layer else "" for node in model.nodes])
    rows = [
        {
            "name": str(name),
            "layers": int(members.sum()),
            "fp32": int((members & fp32).sum()),
            "multiply_adds": profile.multiply_adds[members].sum() / (profile.multiply_adds.sum() or 1),
            "activations": profile.activations[members].sum() / (profile.activations.sum() or 1),
            "peak": profile.peaks[members].max(),
        }
        for name in np.unique(op_types[op_types != ""])
        for members in [op_types == name]
    ]
    return sorted(rows, key=lambda row: -row["multiply_adds"] - row["activations"])
