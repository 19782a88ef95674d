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
from mpsearch.data.samples import Samples, load_samples, show_shapes
from mpsearch.export.command import optimize_command
from mpsearch.export.report import Appraisal
from mpsearch.model.graph import Model
from mpsearch.model.identity import identify
from mpsearch.model.inputs import input_specs
from mpsearch.model.load import load_model
from mpsearch.pipeline.appraisal import appraise, usable_for_validation
from mpsearch.pipeline.bench import build_settings
from mpsearch.pipeline.buildcheck import open_build_check
from mpsearch.pipeline.folder import MANIFEST, OutputFolder
from mpsearch.pipeline.logfile import logging_to
from mpsearch.pipeline.overwrite import files_read
from mpsearch.pipeline.preparation import Setup, prepare, require_something_to_search
from mpsearch.pipeline.publish import publish, record_in_study
from mpsearch.pipeline.result import Interrupted, Result
from mpsearch.pipeline.searching import Search
from mpsearch.pipeline.simplify import simplify
from mpsearch.pipeline.standing import Standing
from mpsearch.pipeline.study import create_study, earlier_front, find_study, identify_study, open_database
from mpsearch.pipeline.winner import settle
from mpsearch.records.assignment import Mask
from mpsearch.records.checks import BuildOutcome, Checks
from mpsearch.records.front import Origin, Point, find_origin, judge
from mpsearch.records.manifest import BuildSettings, MetricSettings, ModelIdentity
from mpsearch.records.options import Options, make_options
from mpsearch.records.progress import Deadline, Progress
from mpsearch.records.signature import Sample
from mpsearch.records.study import Description, Identity, Request
from mpsearch.search.database import Database, without_password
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
    folder = OutputFolder(options.out or _default_folder(path, identity))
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
        description = _describe(setup, identity, model_identity, samples, build, selection, options)
        store = _resume_or_create(database, store, description, options.objective)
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
        attach = partial(_attach_manifest, setup.problem.model, store, request, folder)
        search = Search(setup, store, meters, options, deadline, progress, attach)
        search.run()
        if deadline.cancelled.is_set() and not find_origin(store.points(), "fp32"):
            raise KeyboardInterrupt
        result = _export(search, request, folder, skipped)
        if deadline.cancelled.is_set():
            raise Interrupted(result)
        return result


def _default_folder(model: Path, identity: Identity) -> Path:
    """Named after the identity; but a folder that an earlier release made for this run is used again."""
    own, earlier = (Path("studies", f"{model.stem}-{item.name}") for item in (identity, identity.predecessor()))
    ledger = None if own.exists() else OutputFolder(earlier).ledger()
    return earlier if ledger and ledger.identity in (identity, identity.predecessor()) else own


def _describe(
    setup: Setup,
    identity: Identity,
    model: ModelIdentity,
    samples: Samples,
    build: BuildSettings,
    selection: Selection,
    options: Options,
) -> Description:
    random = ["The inputs were random. Pass real samples with --data before you trust this."] * (not options.data)
    return Description(
        identity=identity,
        model=model,
        data=samples.identity,
        build=build,
        environment=selection.environment,
        metric=options.metric,
        metric_settings=MetricSettings.model_validate(options, from_attributes=True),
        headroom=options.headroom,
        batch_size=next((item.opt[0] for item in build.shapes.values() if len(item.opt) > 1), 1),
        held=setup.problem.held,
        profile=setup.profile(),
        output_kinds=setup.comparer.kinds,
        variants=tuple(setup.reference.labels.values()),
        warnings=(*random, *setup.warnings),
    )


def _resume_or_create(database: Database, found: Store | None, description: Description, objective: str) -> Store:
    if found:
        found.attributes.complete_copies()
        name, finished = found.description.identity.name, len(found.points())
        if found.description.identity.is_current:
            log.info("Resuming study %s, which has %d finished trials.", name, finished)
            return found
        log.info(
            "Keeping study %s, which has %d finished trials. An earlier release scored them in another way, so the "
            "search goes on in a new study beside it, from its front.",
            name,
            finished,
        )
    return create_study(database, description, objective)


def _attach_manifest(model: Model, store: Store, request: Request, folder: OutputFolder, point: Point) -> None:
    """For the dashboard. A finished trial takes no artifact, so every trial that may reach the front gets one."""
    points, goals = store.points(), request.goals
    beaten = any(other.qualifies(goals) and other.dominates(point, goals.objective) for other in points)
    if point.assignment.saturate and point.measurement.timing and not beaten:
        standing = Standing(model, store.description, request, store.findings(), Checks(), [*points, point], [])
        manifest = standing.manifest(judge(point, [], goals), BuildOutcome())
        store.attach(point.trial, folder.artifacts, MANIFEST, manifest.to_json())


def _export(search: Search, request: Request, folder: OutputFolder, warnings: tuple[str, ...]) -> Result:
    """Settles on a winner that builds, validates it, and writes the results. Only a signal cuts this short."""
    setup, store, deadline, options = search.setup, search.store, search.deadline, search.options
    model = setup.problem.model

    def standing_with(checks: Checks) -> Standing:
        if checks.refusals:
            store.attributes.save(checks)
            front = Standing.of(model, store, request, Checks()).contenders
            search.mend((point.assignment for point in front), checks.refused)
        return Standing.of(model, store, request, checks)

    with open_build_check(
        model, store.description, options, folder.scratch, deadline.part(None), search.progress
    ) as check:
        standing, choice, build = settle(standing_with, store.checks(), check)
    search.progress.stage("Exporting")
    with folder.exclusive():
        search.limit(Deadline())
        appraisal, validation = Appraisal(), None
        if deadline.cancelled.is_set():
            warnings += ("The run was interrupted, so --validate-data was not checked.",) * bool(setup.validation)
        elif deadline.remaining() or setup.validation:
            engine = partial(search.meters[0].build, choice.point.assignment)
            appraisal, validation = appraise(engine, setup.reference, setup.validation, setup.comparer, options)
        standing = standing.with_validation(choice, validation)
        store.attributes.save(standing.checks)
        warnings += search.meters[0].warnings
        result = publish(standing, choice, build, replace(appraisal, warnings=warnings), folder, folder)
        record_in_study(store, folder, choice, result)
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
