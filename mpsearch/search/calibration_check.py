"""Runs a winner on the samples that set its scales. They cannot show that it is right, only that it is wrong."""

from contextlib import closing

from mpsearch.analysis.reference import open_cpu
from mpsearch.analysis.scoring import compare_each
from mpsearch.records.errors import CandidateError
from mpsearch.records.measurement import Point
from mpsearch.records.signature import Variant
from mpsearch.search.meters import Meter
from mpsearch.search.setup import Setup
from mpsearch.search.study import Worker
from mpsearch.system.progress import OutOfTimeError


def check_on_calibration(setup: Setup, worker: Worker, meter: Meter, point: Point) -> dict[str, float] | None:
    """Returns the similarity of each output. Returns None if there is nothing to run, or a signal stopped it."""
    model, reference, comparer = setup.problem.model, setup.reference, setup.comparer
    if not (holdout := setup.inputs.samples.holdout) or reference.loops or not point.assignment.precisions:
        return None
    worker.progress.stage(f"Trial {point.trial} on the calibration samples", holdout.calibrating)
    exact, rows = open_cpu(model, setup.inputs.options.custom_ops), {}
    samples = (Variant("", "calibration", sample) for _, sample in holdout.calibration())
    try:
        with closing(meter.build(point.assignment)) as engine:
            for number, row in enumerate(compare_each(model, reference, comparer, exact, engine.run, samples)):
                worker.deadline.check()
                if row:
                    rows[number] = row
                worker.progress.advance()
    except OutOfTimeError:
        return None
    except CandidateError:
        return dict.fromkeys(comparer.metrics, 0.0)
    return {name: score.similarity for name, score in comparer.scores(rows).outputs.items()} if rows else None
