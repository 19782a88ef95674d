"""A last look at the chosen point: every metric on every output, and the validation samples."""

import logging
from contextlib import closing

from mpsearch.analysis.examiner import score_run
from mpsearch.backends.emulate import EmulatedEngine
from mpsearch.backends.protocol import Engine
from mpsearch.export.report import Appraisal
from mpsearch.pipeline.preparation import Setup
from mpsearch.records.assignment import Assignment
from mpsearch.records.errors import CandidateError
from mpsearch.records.options import Options
from mpsearch.search.measuring import EngineMeter, Meter
from mpsearch.similarity import DEFAULT_FLOORS, Comparison, compare, summarize

log = logging.getLogger(__name__)


def appraise(setup: Setup, meter: Meter, assignment: Assignment, options: Options) -> Appraisal:
    engine: Engine
    try:
        if isinstance(meter, EngineMeter):
            engine = meter.backend.build(assignment)
        else:
            engine = EmulatedEngine(meter.examiner.emulator, assignment, None)
        with closing(engine):
            metrics = _all_metrics(setup, engine, options)
            validation = score_run(engine.run, setup.validation, setup.comparer) if setup.validation else None
    except CandidateError as error:
        log.warning("The chosen model could not be run again for the report: %s", error)
        return Appraisal()
    for sentence in setup.problem.goals.shortfalls(validation) if validation else ():
        log.warning("On --validate-data, the %s. Add such samples to --data.", sentence)
    return Appraisal(metrics, validation)


def _all_metrics(setup: Setup, engine: Engine, options: Options) -> dict[str, dict[str, float]]:
    found: dict[str, dict[str, dict[int, Comparison]]] = {
        name: {metric: {} for metric in DEFAULT_FLOORS} for name in setup.problem.goals.floors
    }
    for index, (sample, expected) in enumerate(zip(setup.reference.samples, setup.reference.outputs, strict=True)):
        actual = engine.run(sample)
        for name, by_metric in found.items():
            for metric, comparisons in by_metric.items():
                comparisons[index] = compare(metric, expected[name], actual[name], options)
    return {
        name: {metric: summarize(rows).similarity for metric, rows in table.items()} for name, table in found.items()
    }
