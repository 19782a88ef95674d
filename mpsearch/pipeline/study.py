"""Names a study by what makes its measurements comparable, and finds or makes it."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager

from mpsearch.data.samples import show_shapes
from mpsearch.pipeline.folder import OutputFolder
from mpsearch.records.errors import InputError
from mpsearch.records.files import file_digest
from mpsearch.records.manifest import BuildSettings, DataIdentity, ModelIdentity
from mpsearch.records.measurement import Environment
from mpsearch.records.options import Options
from mpsearch.records.study import Description, Identity
from mpsearch.records.user_code import split_reference
from mpsearch.search.database import Database, holds_mpsearch_study
from mpsearch.search.store import Store, describe_studies

_PLAIN_PARTS = (
    *("threshold", "rtol", "atol", "ignore_output", "headroom", "fp32", "fp16", "simplify"),
    *("tf32", "workspace", "optimization_level", "include_transfers"),
)


def identify_study(
    model: ModelIdentity, data: DataIdentity, build: BuildSettings, environment: Environment, options: Options
) -> Identity:
    """An option at its default is left out, so that adding one in a later release renames no study."""
    parts = {
        "model": f"sha256 {model.sha256[:16]}",
        "samples": f"{data.count} {data.source}, sha256 {data.sha256[:16]}",
        "backend": environment.backend,
        "device": str(environment.gpu),
        "metric": _metric(options.metric),
        "objective": options.objective,
    }
    for bound in ("min", "opt", "max"):
        parts[f"{bound} shapes"] = show_shapes({name: getattr(item, bound) for name, item in build.shapes.items()})
    parts |= {f"metric of {name}": _metric(metric) for name, metric in options.output_metric.items()}
    for name in _PLAIN_PARTS:
        if (value := getattr(options, name)) != Options.model_fields[name].default:
            parts[name] = json.dumps(sorted(set(value)) if isinstance(value, tuple) else value)
    if libraries := sorted(path.name for path in (*options.plugins, *options.custom_ops)):
        parts["libraries"] = ", ".join(libraries)
    return Identity(parts=parts)


def _metric(text: str) -> str:
    """A user's metric is known by its code, wherever a worker keeps the file."""
    reference = split_reference(text)
    return f"{reference[1]}, sha256 {file_digest(reference[0])[:16]}" if reference else text


@contextmanager
def open_database(folder: OutputFolder, storage: str | None) -> Iterator[Database]:
    if storage is None and folder.study.exists() and folder.ledger() is None and not holds_mpsearch_study(folder.study):
        raise InputError(f"{folder.study} is not an mpsearch study, and will not be touched. Choose another folder.")
    with closing(Database.at_url(storage) if storage else Database.in_file(folder.study)) as database:
        yield database


def find_study(database: Database, identity: Identity, environment: Environment, new_study: bool) -> Store | None:
    """The study to join or resume, or None if it is yet to be made. Refuses one that does not compare."""
    descriptions = describe_studies(database)
    mine = next((item for item in descriptions if item.identity == identity), None)
    if mine:
        theirs, ours = mine.environment.backend_version, environment.backend_version
        if theirs == ours or environment.backend == "emulate":
            return Store(database, mine)
        differences = [f"{environment.backend} version: {theirs} there, {ours} here"]
    elif descriptions and not (new_study and database.shared):
        differences = min((item.identity.differences(identity) for item in descriptions), key=len)
    else:
        return None
    fix = "Choose another --out."
    if database.shared:
        fix = "Match the other workers, or " + (
            "use another database." if mine else "start a second study with --new-study."
        )
    raise InputError(f"The study in {database.label} is not comparable with this run ({'; '.join(differences)}). {fix}")


def create_study(database: Database, description: Description, objective: str) -> Store:
    environment = description.environment
    measured = environment.backend != "emulate"
    speed = (
        f"QPS ({environment.speed_label('measured' if measured else 'estimated')})"
        if objective == "qps"
        else "FP16 share"
    )
    return Store.create(database, description, [speed, f"similarity ({'measured' if measured else 'emulated'})"])
