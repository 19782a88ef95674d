"""`mpsearch optimize`, the main job."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from mpsearch.data.samples import brief_shapes
from mpsearch.jobs.workspace import Workspace, open_workspace
from mpsearch.mend.simplified import simplify
from mpsearch.model.load import GivenModel, as_file, load_model
from mpsearch.records.formats import quantized_among
from mpsearch.records.options import Options, with_settings
from mpsearch.report import verdict
from mpsearch.report.publish import Interrupted, Result, SearchResult
from mpsearch.search.rescaling import beats_any_unscaled, find_rescaling, is_better, rescaled_survey
from mpsearch.search.setup import Setup, Survey, load_inputs, prepare, require_something_to_search, survey_model
from mpsearch.search.stages import Search
from mpsearch.similarity.comparer import with_output_names
from mpsearch.store.logfile import logging_to
from mpsearch.store.manifest import Manifest, require_libraries
from mpsearch.store.recorded import with_recorded_search
from mpsearch.system.libraries import libraries_loaded_by
from mpsearch.system.progress import Deadline, OutOfTimeError, Progress

log = logging.getLogger(__name__)


def optimize(model: GivenModel, options: Options | None = None, **settings: Any) -> Result:
    """Searches for the layers of an ONNX model that must stay FP32, and writes the results into a folder.

    `settings` are fields of `Options`, and override `options`. A missed goal is in `Result.missed`, and raises
    nothing. Raises InputError for bad input, and KeyboardInterrupt after exporting the best so far.
    """
    checked = with_settings(options, settings)
    with as_file(model) as path, logging_to(checked, path):
        return run_optimize(path, checked, Progress(), temporary=isinstance(model, onnx.ModelProto))


def run_optimize(path: Path, options: Options, progress: Progress, temporary: bool = False) -> SearchResult:
    deadline = Deadline(options.timeout)
    progress.stage("Loading")
    model = load_model(path)
    if earlier := Manifest.load(options.from_manifest) if options.from_manifest else None:
        options = with_recorded_search(with_output_names(options, model.outputs), earlier)
    if not quantized_among(options.precisions):
        require_something_to_search(model)
    inputs = load_inputs(model, options, earlier)
    if earlier:
        require_libraries(earlier, options, *libraries_loaded_by(inputs.platform.environment.backend))
        log.info("%s gives the goals and the build settings that no flag does.", options.from_manifest)
    require_something_to_search(inputs.model)
    log.info("QPS is taken at %s.", brief_shapes({name: item.opt for name, item in inputs.samples.shapes.items()}))
    with open_workspace(path, inputs, temporary) as workspace:
        if options.simplify:
            progress.stage("Simplifying")
            inputs = replace(inputs, model=simplify(inputs.model, inputs.samples.search, options, workspace.folder))
        survey = survey_model(inputs, progress, workspace.recorded_scales())
        result = (_search_rescaled if options.rescale else _search)(workspace, survey, deadline, progress)
    if deadline.cancelled.is_set():
        raise Interrupted(result)
    return result


def _search(workspace: Workspace, survey: Survey, deadline: Deadline, progress: Progress) -> SearchResult:
    with _searched(workspace, prepare(survey, deadline, progress), deadline, progress) as search:
        return workspace.export(search)


def _search_rescaled(workspace: Workspace, survey: Survey, deadline: Deadline, progress: Progress) -> SearchResult:
    """Exports the better of both models. The original is not searched if the rescaled one beats all it could give."""
    if (rescaling := workspace.recorded_rescaling()) is None:
        with deadline.limited(None):
            rescaling = find_rescaling(survey, deadline, progress)
    if rescaling is None:
        with _searched(workspace, prepare(survey, deadline, progress), deadline, progress) as search:
            return workspace.export(search, [verdict.NOTHING_TO_RESCALE])
    setup = prepare(rescaled_survey(survey, rescaling), deadline, progress)
    with _searched(workspace, setup, deadline, progress) as scaled:
        if (choice := workspace.choice(scaled)) is None or beats_any_unscaled(setup, choice):
            return workspace.export(scaled)
        log.info("The original model might do as well, so it is searched too.")
        for meter in scaled.meters:
            meter.close()
        with suppress(OutOfTimeError):
            deadline.check()
            with _searched(workspace, prepare(survey, deadline, progress), deadline, progress) as plain:
                if not is_better(setup, choice, workspace.choice(plain)):
                    return workspace.export(plain, [verdict.RESCALING_WON_NOTHING])
        return workspace.export(scaled, [verdict.RESCALING_NOT_COMPARED] * (not deadline.remaining()))


@contextmanager
def _searched(workspace: Workspace, setup: Setup, deadline: Deadline, progress: Progress) -> Iterator[Search]:
    with workspace.searching(setup, deadline, progress) as search, _cancelling_on_signals(deadline):
        search.run()
        yield search


@contextmanager
def _cancelling_on_signals(deadline: Deadline) -> Iterator[None]:
    """The first signal ends the search at its next safe point. A second one does what it would have done."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def cancel(*_: object) -> None:
        deadline.cancelled.set()
        restore()

    before = {number: signal.signal(number, cancel) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        restore()
