"""report.html: one page that works offline."""

from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import numpy as np
from plotly.offline import get_plotlyjs

from mpsearch.export import charts
from mpsearch.export.manifest import Manifest
from mpsearch.export.reasons import Pattern
from mpsearch.model.graph import Model
from mpsearch.records.arrays import Mask
from mpsearch.records.findings import Profile
from mpsearch.records.formats import FP32, PRECISIONS
from mpsearch.records.front import Choice, Point
from mpsearch.records.measurement import Scores
from mpsearch.records.study import Request


def render_report(
    model: Model,
    manifest: Manifest,
    choice: Choice,
    points: Sequence[Point],
    request: Request,
    profile: Profile,
    *,
    metrics: Mapping[str, Mapping[str, float]],
    patterns: Sequence[Pattern],
    verdict: str,
    missed: Sequence[str],
    validation: Scores | None,
) -> str:
    codes = np.array(
        [
            PRECISIONS.index(node.fixed) if node.fixed else choice.point.assignment.codes[node.position]
            for node in model.nodes
        ]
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
            "precision": charts.precision_chart(model, codes),
            "ranges": charts.range_chart(model, codes, profile.peaks, manifest.result.headroom),
        },
        patterns=patterns,
        scores=choice.point.measurement.scores.outputs,
        floors=request.goals.floors,
        metrics=metrics,
        metric_names=list(next(iter(metrics.values()), ())),
        op_types=_op_type_rows(model, codes == 0, profile),
        colours={p.name: charts.COLOURS[p] for p in (*manifest.result.format_shares, FP32)},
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
