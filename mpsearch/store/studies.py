"""Names a study by what makes its measurements comparable, and finds or makes it."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from hashlib import sha256
from pathlib import Path

import numpy as np

from mpsearch.data.profiles import BOUNDS, corner_of
from mpsearch.data.samples import show_shapes
from mpsearch.evidence.copies import missing_texts
from mpsearch.records.assignment import Assignment
from mpsearch.records.errors import InputError
from mpsearch.records.formats import format_version, label
from mpsearch.records.manifest import MetricSettings, ModelIdentity, Scale
from mpsearch.records.measurement import Environment, Origin
from mpsearch.records.options import Options
from mpsearch.records.study import (
    CURRENT_ESTIMATES,
    CURRENT_METHOD,
    ESTIMATES,
    EXTRAS,
    IMPORTED_CODE,
    LIBRARY_CODE,
    METHOD,
    RESCALED,
    SOLVED_SHAPES,
    Description,
    Identity,
    Profile,
    Rescaling,
)
from mpsearch.search.choice import pareto_front
from mpsearch.search.setup import Inputs, Setup
from mpsearch.similarity.task import ACCURACY
from mpsearch.store.database import Database, holds_mpsearch_study
from mpsearch.store.folder import OutputFolder
from mpsearch.store.study import StoredStudy, find_studies
from mpsearch.system.files import file_digest
from mpsearch.system.libraries import find_library
from mpsearch.system.user_code import identify_function, identify_imports

_PLAIN_PARTS = (
    *("threshold", "rtol", "atol", "ignore_output", "headroom", "fp32", "fp16", "simplify", "precisions"),
    *("accumulate", "labels", "feed_back", "steps", "calibration"),
    *("tf32", "workspace", "optimization_level", "include_transfers"),
)
log = logging.getLogger(__name__)


def identify_study(model: ModelIdentity, inputs: Inputs) -> Identity:
    """An option at its default is left out, so that adding one in a later release renames no study."""
    data, build = inputs.samples.identity, inputs.settings.build
    environment, options = inputs.platform.environment, inputs.options
    parts = {
        "model": f"sha256 {model.sha256[:16]}",
        "samples": f"{data.count} {data.source}, sha256 {data.sha256[:16]}",
        "backend": environment.backend,
        "device": str(environment.gpu),
        "objective": options.objective,
        METHOD: CURRENT_METHOD,
    }
    if environment.qps_source == "estimated":
        parts[ESTIMATES] = CURRENT_ESTIMATES
    parts |= {f"{bound} shapes": show_shapes(corner_of(inputs.samples.unsolved, bound)) for bound in BOUNDS}
    profiles = {SOLVED_SHAPES: build.shapes} if build.shapes != inputs.samples.unsolved else {}
    for key, profile in (profiles | {f"profile {n}": item for n, item in enumerate(build.more_profiles, 1)}).items():
        parts[key] = " .. ".join(show_shapes(corner_of(profile, bound)) for bound in BOUNDS)
    if digest := inputs.samples.extras_digest():
        parts[EXTRAS] = f"sha256 {digest[:16]}"
    if build.fp16_io:
        parts["fp16_io"] = json.dumps(build.fp16_io)
    if given := inputs.given:
        parts["scales"] = (
            f"{given.source}, sha256 {sha256(repr(sorted(given.ranges.items())).encode()).hexdigest()[:16]}"
        )
    if tail := inputs.model.tail:
        parts["compared before"] = json.dumps(tail.plugins)
    parts |= _metric_parts(options)
    for name in _PLAIN_PARTS:
        if (value := getattr(options, name)) != Options.model_fields[name].default:
            parts[name] = json.dumps(sorted(set(value)) if isinstance(value, tuple) else value, sort_keys=True)
    if libraries := sorted((*options.plugins, *options.custom_ops), key=lambda path: path.name):
        parts["libraries"] = ", ".join(path.name for path in libraries)
        parts[LIBRARY_CODE] = f"sha256 {file_digest(*filter(None, map(find_library, libraries)))[:16]}"
    return Identity(parts=parts)


def _metric_parts(options: Options) -> dict[str, str]:
    named = {"metric": options.metric, "task": options.task}
    named |= {f"metric of {name}": metric for name, metric in options.output_metric.items()}
    texts = {key: text for key, text in named.items() if text and text != ACCURACY}
    imported = identify_imports(texts.values())
    return {key: identify_function(text) for key, text in texts.items()} | (
        {IMPORTED_CODE: imported} if imported else {}
    )


def require_same_metrics(identity: Identity, options: Options) -> None:
    """Raises InputError if the options' metrics are not those of the study."""
    for key, text in _metric_parts(options).items():
        if identity.parts.get(key) != text and (key != IMPORTED_CODE or identity.is_current):
            raise InputError(
                f"The study's {key} is {identity.parts.get(key, 'the default')}, not {text}. Name that one."
            )


@contextmanager
def open_database(folder: OutputFolder, storage: str | None) -> Iterator[Database]:
    if storage is None and folder.study.exists() and not holds_mpsearch_study(folder.study) and folder.ledger() is None:
        raise InputError(f"{folder.study} is not an mpsearch study, and will not be touched. Choose another folder.")
    with closing(Database.at_url(storage) if storage else Database.in_file(folder.study)) as database:
        yield database


@contextmanager
def open_study(folder: OutputFolder, storage: str | None) -> Iterator[StoredStudy]:
    """The study whose results are in `folder`. Where a new one goes on from an earlier release's, the new one."""
    ledger = folder.ledger()
    if storage is None and not folder.study.is_file():
        if ledger and ledger.storage:
            raise InputError(f"The study of {folder.path} is in {ledger.storage}. Pass that as --storage.")
        raise InputError(f"{folder.path} holds no study. Give a folder that `mpsearch optimize` wrote.")
    with open_database(folder, storage) as database:
        studies = find_studies(database)
        identities = [ledger.identity] if ledger else [item.identity for item in studies.values()]
        if not ledger and (author := author_of(folder, database)):
            identities = [author.description.identity]
        earlier = [item for identity in identities for item in identity.kin()[identity.kin().index(identity) + 1 :]]
        latest = [identity for identity in identities if identity not in earlier]
        stores = (_study_of(database, studies, identity) for identity in (*latest, *earlier))
        if len(latest) != 1 or (store := next(filter(None, stores), None)) is None:
            raise InputError(f"{database.label} does not hold the study of {folder.path}. Run `mpsearch optimize`.")
        yield store


def author_of(folder: OutputFolder, database: Database) -> StoredStudy | None:
    """Returns the study that wrote the folder's results, which only the hidden ledger says otherwise."""
    studies = (StoredStudy(database, name, item) for name, item in find_studies(database).items())
    return next(
        (item for item in studies if not item.description.identity.is_first and folder.holds(item.published())), None
    )


def _study_of(database: Database, studies: Mapping[str, Description], identity: Identity) -> StoredStudy | None:
    return next(
        (StoredStudy(database, name, item) for name, item in studies.items() if item.identity == identity), None
    )


def _related(database: Database, identity: Identity) -> Iterator[StoredStudy]:
    """Yields the studies of this run: its kin, those of earlier releases included."""
    studies = find_studies(database)
    return filter(None, (_study_of(database, studies, item) for item in identity.kin()))


def _of_same_model(database: Database, identity: Identity) -> Iterator[StoredStudy]:
    rescaled = RESCALED in identity.parts
    return (study for study in _related(database, identity) if bool(study.description.rescaling) == rescaled)


def recorded_rescaling(database: Database, identity: Identity) -> Rescaling | None:
    """All workers and later runs take the first one's exponents, since another CPU might give others."""
    return next((study.description.rescaling for study in _of_same_model(database, identity.marked(RESCALED))), None)


def recorded_scales(database: Database, identity: Identity) -> tuple[Scale, ...]:
    """As with the exponents, the first worker's count."""
    return next((study.description.scales for study in _related(database, identity)), ())


def find_study(database: Database, identity: Identity, environment: Environment, new_study: bool) -> StoredStudy | None:
    """Returns a study of this run, or of its predecessor, or None. Refuses one that does not compare."""
    studies = find_studies(database)
    if mine := next(_related(database, identity), None):
        theirs, ours = mine.description.environment.backend_version, environment.backend_version
        if theirs == ours or environment.backend == "emulate":
            return mine
        differences = [f"{environment.backend} version: {theirs} there, {ours} here"]
    elif studies and not (new_study and database.shared):
        differences = min((item.identity.differences(identity) for item in studies.values()), key=len)
    else:
        return None
    fix = "Choose another --out."
    if database.shared:
        fix = "Match the other workers, or " + (
            "use another database." if mine else "start a second study with --new-study."
        )
    raise InputError(f"The study in {database.label} is not comparable with this run ({'; '.join(differences)}). {fix}")


def earlier_fronts(database: Database, identity: Identity) -> Iterator[tuple[Assignment, Origin]]:
    """Yields the front of each other study of this run."""
    for study in _of_same_model(database, identity):
        if study.description.identity != identity and (request := study.request()):
            yield from ((point.assignment, "earlier-study") for point in pareto_front(study.points(), request.goals))


def default_folder(model: Path, identity: Identity) -> Path:
    """Named after the identity; but a folder that an earlier release made for this run is used again."""
    own, *earlier = (Path("studies", f"{model.stem}-{item.name}") for item in (identity, *identity.predecessors()))
    ledgers = ((path, OutputFolder(path).ledger()) for path in earlier if not own.exists())
    return next((path for path, ledger in ledgers if ledger and ledger.identity in identity.kin()), own)


def _describe(setup: Setup, identity: Identity, model: ModelIdentity) -> Description:
    inputs, problem, seen = setup.inputs, setup.problem, setup.reference.peaks
    options, build = inputs.options, inputs.settings.build
    peaks = [max((seen[n].magnitude for n in node.writes if n in seen), default=0.0) for node in inputs.model.nodes]
    random = ["The inputs were random. Pass real samples with --data before you trust this."] * (not options.data)
    return Description(
        format_version=format_version(
            options.precisions,
            setup.survey.rescaling,
            build.needs_version_2,
            inputs.model.fused,
            inputs.comparer.task,
            options.feed_back,
        ),
        identity=identity,
        model=model,
        data=inputs.samples.identity,
        build=build,
        environment=inputs.platform.environment,
        metric=options.metric,
        metric_settings=MetricSettings.model_validate(options, from_attributes=True),
        headroom=options.headroom,
        batch_size=next((item.opt[0] for item in build.shapes.values() if len(item.opt) > 1), 1),
        held={position: reason.text for position, reason in problem.held.items()},
        held_causes={position: reason.cause.name for position, reason in problem.held.items()},
        precisions=options.precisions,
        rescaling=setup.survey.rescaling,
        scales=setup.survey.scales,
        tf32=setup.kernels.tf32,
        qps_without_tf32=setup.qps_without_tf32(),
        profile=Profile(
            multiply_adds=problem.work.multiply_adds, activations=problem.work.activations, peaks=np.array(peaks)
        ),
        output_kinds=setup.comparer.kinds,
        drop_when_broken=setup.comparer.task.drop_when_broken if setup.comparer.task else None,
        variants=tuple(setup.reference.labels.values()),
        warnings=(*random, *setup.warnings),
        missing_texts=missing_texts(inputs.model, setup.reference, inputs.samples.identity.calibration),
    )


def resume_or_create(database: Database, setup: Setup, identity: Identity, model: ModelIdentity) -> StoredStudy:
    related, rescaling = list(_of_same_model(database, identity)), setup.survey.rescaling
    if rescaling and any(study.description.exponents != rescaling.exponents for study in related):
        raise InputError("Another worker has just started this study with other exponents. Run the command again.")
    if any(study.description.scales != setup.survey.scales for study in related):
        raise InputError("Another worker has just started this study with other scales. Run the command again.")
    if found := next((study for study in related if study.description.identity == identity), None):
        found.complete_copies()
        log.info("Resuming study %s, which has %d finished trials.", identity.name, len(found.points()))
        return found
    for other in related:
        other.complete_copies()
        current = other.description.identity.marked() == identity.marked()
        current &= other.description.build.clamp_to == setup.inputs.model.clamp_to
        log.info(
            "Keeping study %s, which has %d finished trials. %s, so the search goes on in a new study beside it, "
            "from its front.",
            other.description.identity.name,
            len(other.points()),
            "This floor needs another TF32 setting" if current else "An earlier release scored them in another way",
        )
    environment, options = setup.inputs.platform.environment, setup.inputs.options
    speed = (
        f"QPS ({environment.speed_label()})" if options.objective == "qps" else f"{label(*options.precisions)} share"
    )
    return StoredStudy.create(
        database, _describe(setup, identity, model), [speed, f"similarity ({environment.similarity_source})"]
    )
