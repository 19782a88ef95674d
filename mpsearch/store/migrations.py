"""Reads what studies of the format versions 1 and 2 stored in another form. Renamed fields have aliases instead."""

from collections.abc import Mapping
from typing import Any

from mpsearch.records.evidence import Checks, Look
from mpsearch.records.measurement import OutputScore, Scores


def scores_of(similarities: Mapping[str, float], stress: str | None = None) -> Scores:
    """Returns the scores of a check that kept only the lowest similarity of each output."""
    outputs = {}
    for name, value in similarities.items():
        worst = (stress, value) if stress else None
        outputs[name] = OutputScore(similarity=1 if stress else value, similarity_bound=value, worst_stress=worst)
    return Scores(outputs=outputs, noise=0)


def read_checks(stored: dict[str, Any], outputs: list[str]) -> Checks:
    """The checks on --validate-data, on shifted copies and on the calibration samples each become a look."""
    checks = Checks.model_validate(stored)
    looks, bounds = list(checks.looks), dict(checks.bounds)
    for trial, item in stored.get("validations", {}).items():
        scores = item.get("scores") or scores_of(dict.fromkeys(outputs, item["similarity"]))
        looks.append(Look(trial=trial, validation=scores))
    for trial, item in stored.get("rare_errors", {}).items():
        lowest = item.get("by_output") or dict.fromkeys(outputs, item["lowest"])
        looks.append(Look(trial=trial, scores=scores_of(lowest, "on shifted copies of the samples")))
        # The FP32 baseline needed no margin.
        bounds[int(trial)] = item.get("cautious", {}) if int(trial) else {}
    for trial, lowest in stored.get("on_calibration", {}).items():
        looks.append(Look(trial=trial, scores=scores_of(lowest, "on the calibration samples")))
    return checks.model_copy(update={"looks": tuple(looks), "bounds": bounds})
