"""`mpsearch optimize`, the main job."""

import logging
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from mpsearch.backends.choice import Selection, select_backend
from mpsearch.backends.engines import EngineBackend
from mpsearch.backends.isolation import Child
from mpsearch.backends.runtime import RuntimeSettings
from mpsearch.data.samples import Samples, load_samples, show_shapes
from mpsearch.data.shapes import within
from mpsearch.export.command import optimize_command
from mpsearch.export.report import Appraisal
from mpsearch.model.identity import identify
from mpsearch.model.inputs import input_specs
from mpsearch.model.load import load_model
from mpsearch.pipeline.appraisal import appraise
from mpsearch.pipeline.bench import build_settings
from mpsearch.pipeline.folder import MANIFEST, OutputFolder
from mpsearch.pipeline.logfile import logging_to
from mpsearch.pipeline.overwrite import files_read
from mpsearch.pipeline.preparation import Setup, prepare, require_something_to_search
from mpsearch.pipeline.publish import Standing, study_note
from mpsearch.pipeline.result import Interrupted, Result
from mpsearch.pipeline.searching import Search
from mpsearch.pipeline.simplify import simplify
from mpsearch.pipeline.study import create_study, find_study, identify_study, open_database
from mpsearch.records.front import Point, find_origin, judge
from mpsearch.records.manifest import MetricSettings
from mpsearch.records.options import Options, make_options
from mpsearch.records.progress import Deadline, Progress
from mpsearch.records.signature import Sample
from mpsearch.records.study import Description, Request
from mpsearch.search.database import without_password
from mpsearch.search.measuring import EmulatedMeter, EngineMeter, Meter
from mpsearch.search.store import Store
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
    folder = OutputFolder(options.out or Path("studies", f"{path.stem}-{identity.name}"))
    settings = RuntimeSettings(build, options.custom_ops, folder.timing_cache)

    with ExitStack() as stack:
        database = (
            stack.enter_context(open_database(folder, options.storage)) if storage or folder.study.exists() else None
        )
        store = find_study(database, identity, selection.environment, options.new_study) if database else None
        stack.enter_context(folder.claimed(identity, storage, [*model.files, *files_read(options)]))
        if options.simplify:
            progress.stage("Simplifying")
            model = simplify(model, samples.search, options, folder)
            model_identity = identify(model)
        setup = prepare(
            model, samples, _validation(samples, selection), comparer, selection, settings, options, progress
        )
        if store is None:
            description = Description(
                identity=identity,
                model=model_identity,
                data=samples.identity,
                build=build,
                environment=selection.environment,
                metric=options.metric,
                metric_settings=MetricSettings.model_validate(options, from_attributes=True),
                headroom=options.headroom,
                batch_size=next((item.opt[0] for item in build.shapes.values() if len(item.opt) > 1), 1),
                held=setup.problem.held,
                profile=setup.profile(),
            )
            database = database or stack.enter_context(open_database(folder, None))
            store = create_study(database, description, options.objective)
        elif finished := len(store.points()):
            log.info("Resuming study %s, which has %d finished trials.", identity.name, finished)
        request = Request(
            goals=comparer.goals,
            output_floor=options.output_floor,
            model_path=str(model.path.resolve()),
            command=optimize_command(path, options, storage),
        )
        store.save(request)
        meters = _meters(setup, selection.with_settings(settings), samples.timing, folder, stack)
        stack.enter_context(_cancelling_on_signals(deadline))
        return _search_and_publish(setup, store, meters, request, folder, options, deadline, progress)


def _search_and_publish(
    setup: Setup,
    store: Store,
    meters: Sequence[Meter],
    request: Request,
    folder: OutputFolder,
    options: Options,
    deadline: Deadline,
    progress: Progress,
) -> Result:
    model = setup.problem.model

    def attach_manifest(point: Point) -> None:
        """For the dashboard. A finished trial takes no artifact, so every trial that may reach the front gets one."""
        points, goals = store.points(), request.goals
        beaten = any(other.qualifies(goals) and other.dominates(point, goals.objective) for other in points)
        if point.assignment.saturate and point.measurement.timing and not beaten:
            standing = Standing(model, store.description, request, store.findings(), [*points, point], [])
            manifest = standing.manifest(judge(point, [], request.goals))
            store.attach(point.trial, folder.artifacts, MANIFEST, manifest.to_json())

    search = Search(setup, store, meters, options, deadline, progress, attach_manifest)
    search.run()
    if deadline.cancelled.is_set() and not find_origin(store.points(), "fp32"):
        raise KeyboardInterrupt
    progress.stage("Exporting")
    standing = Standing.of(model, store, request)
    choice = standing.choose()
    with folder.exclusive():
        wanted = deadline.remaining() or (setup.validation and not deadline.cancelled.is_set())
        search.limit(Deadline())
        appraisal = appraise(setup, meters[0], choice.point.assignment, options) if wanted else Appraisal()
        result = standing.publish(choice, appraisal, folder, folder)
    store.save_note(study_note(result))
    if deadline.cancelled.is_set():
        raise Interrupted(result)
    return result


def _validation(samples: Samples, selection: Selection) -> list[Sample]:
    if selection.environment.backend != "tensorrt":
        return samples.validation
    usable = [sample for sample in samples.validation if within(sample, samples.shapes)]
    if skipped := len(samples.validation) - len(usable):
        log.warning("%d validation samples lie outside --min-shapes and --max-shapes, and are skipped.", skipped)
    return usable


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
