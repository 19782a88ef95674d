"""`mpsearch optimize`, the main job."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from mpsearch.backends.choice import Selection, select_backend
from mpsearch.backends.engines import EngineBackend
from mpsearch.backends.isolation import Child
from mpsearch.backends.runtime import RuntimeSettings
from mpsearch.data.samples import load_samples, show_shapes
from mpsearch.export.command import optimize_command
from mpsearch.model.identity import identify
from mpsearch.model.inputs import input_specs
from mpsearch.model.load import load_model
from mpsearch.pipeline.appraisal import usable_for_validation
from mpsearch.pipeline.bench import build_settings
from mpsearch.pipeline.exporting import attach_manifest, export_winner
from mpsearch.pipeline.folder import OutputFolder
from mpsearch.pipeline.logfile import logging_to
from mpsearch.pipeline.overwrite import files_read
from mpsearch.pipeline.preparation import Setup, prepare, require_something_to_search
from mpsearch.pipeline.result import Interrupted, Result
from mpsearch.pipeline.searching import Search
from mpsearch.pipeline.simplify import simplify
from mpsearch.pipeline.study import (
    default_folder,
    describe_study,
    earlier_front,
    find_study,
    identify_study,
    open_database,
    resume_or_create,
)
from mpsearch.records.assignment import Mask
from mpsearch.records.front import Origin, find_origin
from mpsearch.records.options import Options, make_options
from mpsearch.records.progress import Deadline, Progress
from mpsearch.records.signature import Sample
from mpsearch.records.study import Request
from mpsearch.search.database import without_password
from mpsearch.search.measuring import EmulatedMeter, EngineMeter, Meter
from mpsearch.similarity import Comparer

log = logging.getLogger(__name__)


def optimize(model: str | os.PathLike[str], options: Options | None = None, **settings: Any) -> Result:
    """Searches for the layers of an ONNX model that must stay FP32, and writes the results into a folder.

    `settings` are fields of `Options`, and override `options`. A missed goal is in `Result.missed`, and raises
    nothing. Raises InputError for bad input, and KeyboardInterrupt after exporting the best so far.
    """
    given = {name: getattr(options, name) for name in options.model_fields_set} if options else {}
    checked = make_options(given | settings)
    with logging_to(checked, Path(model)):
        return run_optimize(Path(model), checked, Progress())


def run_optimize(path: Path, options: Options, progress: Progress) -> Result:
    deadline = Deadline(options.timeout)
    storage = without_password(options.storage) if options.storage else None
    progress.stage("Loading")
    model = load_model(path)
    require_something_to_search(model)
    comparer, specs = Comparer(model.outputs, options), input_specs(model)
    samples = load_samples(specs, options)
    build = build_settings(specs, samples, options)
    selection = select_backend(options, build.plugins)
    log.info("QPS is taken at %s.", show_shapes({name: item.opt for name, item in build.shapes.items()}))
    model_identity = identify(model)
    identity = identify_study(model_identity, samples.identity, build, selection.environment, options)
    folder = OutputFolder(options.out or default_folder(path, identity))
    settings = RuntimeSettings(build, options.custom_ops, folder.timing_cache)
    validation, skipped = usable_for_validation(samples.validation, selection.environment.backend, samples.shapes)

    with ExitStack() as stack:
        database = (
            stack.enter_context(open_database(folder, options.storage)) if storage or folder.study.exists() else None
        )
        store = find_study(database, identity, selection.environment, options.new_study) if database else None
        inputs = [*model.files, *files_read(options)]
        stack.enter_context(folder.claimed(identity, storage, inputs, store.published() if store else None))
        if options.simplify:
            progress.stage("Simplifying")
            model = simplify(model, samples.search, options, folder)
            model_identity = identify(model)
        setup = prepare(model, samples, validation, comparer, selection, settings, options, progress)
        for name, kind in setup.comparer.kinds.items():
            log.info("'%s' is judged as %s.", name, kind.describe())
        database = database or stack.enter_context(open_database(folder, None))
        description = describe_study(setup, identity, model_identity, samples, build, selection, options)
        store = resume_or_create(database, store, description, options.objective)
        seeds: list[tuple[Mask, Origin]] = [(fp16, "earlier-study") for fp16 in earlier_front(database, identity)]
        setup = replace(setup, earlier=[*setup.earlier, *seeds])
        request = Request(
            goals=comparer.goals,
            output_floor=options.output_floor,
            model_path=str(model.path.resolve()),
            command=optimize_command(path, options, storage),
        )
        store.attributes.save(request)
        meters = _meters(setup, selection.with_settings(settings), samples.timing, folder, stack)
        stack.enter_context(_cancelling_on_signals(deadline))
        attach = partial(attach_manifest, setup.problem.model, store, request, folder)
        search = Search(setup, store, meters, options, deadline, progress, attach)
        search.run()
        if deadline.cancelled.is_set() and not find_origin(store.points(), "fp32"):
            raise KeyboardInterrupt
        result = export_winner(search, request, folder, skipped)
        if deadline.cancelled.is_set():
            raise Interrupted(result)
        return result


def _meters(setup: Setup, selection: Selection, timing: Sample, folder: OutputFolder, stack: ExitStack) -> list[Meter]:
    problem = setup.problem
    if not selection.children:
        assert setup.examiner is not None
        return [EmulatedMeter(problem, setup.examiner, setup.roofline)]
    backends = (EngineBackend(problem.model, Child(spec), folder.engines) for spec in selection.children)
    return [
        EngineMeter(
            problem, stack.enter_context(closing(backend)), setup.reference, setup.comparer, timing, setup.examiner
        )
        for backend in backends
    ]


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
