"""Finds a study and its kin, or makes it."""

import glob
import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from mpsearch.records.assignment import Assignment
from mpsearch.records.errors import InputError
from mpsearch.records.measurement import Environment, Origin, pareto_front
from mpsearch.records.study import RESCALED, Description, Identity
from mpsearch.store.database import Database, holds_mpsearch_study
from mpsearch.store.folder import OutputFolder
from mpsearch.store.study import StoredStudy, find_studies

log = logging.getLogger(__name__)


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
        author = None if ledger else author_of(folder, database)
        known = ledger or (author.description if author else None)
        # A run that stopped before it made its own study leaves the ledger naming that one.
        found = list(related(database, (known or next(iter(studies.values()))).identity)) if studies else []
        latest = [item for item in found if item.description.identity.method == found[0].description.identity.method]
        named = [item for item in found if known and item.description.identity == known.identity]
        if not (known or (len(latest) == 1 and len(found) == len(studies))) or not found:
            raise InputError(f"{database.label} does not hold the study of {folder.path}. Run `mpsearch optimize`.")
        yield (named or latest)[0]


def author_of(folder: OutputFolder, database: Database) -> StoredStudy | None:
    """Returns the study that wrote the folder's results, which only the hidden ledger says otherwise."""
    studies = (StoredStudy(database, name, item) for name, item in find_studies(database).items())
    authors = (item for item in studies if not item.description.identity.is_first and folder.holds(item.published()))
    return next(authors, None)


def related(database: Database, identity: Identity) -> list[StoredStudy]:
    """Returns the studies of this run, those of earlier releases included. The latest method comes first."""
    kin = ((name, item) for name, item in find_studies(database).items() if not item.identity.differences(identity))
    return [StoredStudy(database, *item) for item in sorted(kin, key=lambda item: -item[1].identity.method)]


def _of_same_model(database: Database, identity: Identity) -> Iterator[StoredStudy]:
    rescaled = RESCALED in identity.parts
    return (study for study in related(database, identity) if bool(study.description.rescaling) == rescaled)


def find_study(database: Database, identity: Identity, environment: Environment, new_study: bool) -> StoredStudy | None:
    """Returns a study of this run, or of its predecessor, or None. Refuses one that does not compare."""
    studies = find_studies(database)
    if mine := next(iter(related(database, identity)), None):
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
            origin: Origin = "kin" if study.description.identity.is_current else "earlier-study"
            yield from ((point.assignment, origin) for point in pareto_front(study.points(), request.goals))


def default_folder(model: Path, identity: Identity) -> Path:
    """Named after the identity; but a folder that an earlier release made for this run is used again."""
    own = Path("studies", f"{model.stem}-{identity.name}")
    for path in (
        () if own.exists() else sorted(own.parent.glob(f"{glob.escape(model.stem)}-{'?' * len(identity.name)}"))
    ):
        with suppress(InputError):
            if (ledger := OutputFolder(path).ledger()) and not ledger.identity.differences(identity):
                return path
    return own


def resume_or_create(database: Database, description: Description, objectives: list[str]) -> StoredStudy:
    identity, others = description.identity, list(_of_same_model(database, description.identity))
    mends = description.centred, description.exponents
    if any((study.description.centred, study.description.exponents) != mends for study in others):
        raise InputError("Another worker has just started this study with other exponents. Run the command again.")
    if any(item.description.identity.is_current and item.description.scales != description.scales for item in others):
        raise InputError("Another worker has just started this study with other scales. Run the command again.")
    for study in others:
        study.complete_copies()
    if found := next((study for study in others if study.description.identity == identity), None):
        log.info("Resuming study %s, which has %d finished trials.", identity.name, len(found.points()))
        return found
    older = [study for study in related(database, identity) if not study.description.identity.is_current]
    for other in others or older:
        current = other.description.identity.marked() == identity.marked()
        kept = f"Keeping study {other.description.identity.name}, which has {len(other.points())} finished trials"
        why = "These goals need other settings" if current else "An earlier release scored them in another way"
        log.info("%s. %s, so the search goes on in a new study beside it, from its front.", kept, why)
    return StoredStudy.create(database, description, objectives)
