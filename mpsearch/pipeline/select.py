"""`mpsearch select`: exports another point of a study, with no new search."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mpsearch.export.report import Appraisal
from mpsearch.model.identity import identify
from mpsearch.model.load import load_model
from mpsearch.pipeline.folder import SIMPLIFIED, OutputFolder
from mpsearch.pipeline.publish import Standing, study_note
from mpsearch.pipeline.result import Result
from mpsearch.pipeline.study import open_database
from mpsearch.records.errors import InputError
from mpsearch.records.options import Options, make_options
from mpsearch.records.study import Request
from mpsearch.search.store import Store, describe_studies
from mpsearch.similarity import make_goals


@contextmanager
def open_study(folder: OutputFolder, storage: str | None) -> Iterator[Store]:
    ledger = folder.ledger()
    if storage is None and not folder.study.is_file():
        if ledger and ledger.storage:
            raise InputError(f"The study of {folder.path} is in {ledger.storage}. Pass that as --storage.")
        raise InputError(f"{folder.path} holds no study. Give a folder that `mpsearch optimize` wrote.")
    with open_database(folder, storage) as database:
        found = [item for item in describe_studies(database) if ledger is None or item.identity == ledger.identity]
        if len(found) != 1:
            raise InputError(f"{database.label} does not hold the study of {folder.path}. Run `mpsearch optimize`.")
        yield Store(database, found[0])


def select(path: Path, options: Options, trial: int | None = None, model_path: Path | None = None) -> Result:
    """Of `options`, the goals, `out` and `storage` count. A goal that is not given stays as the last search had it."""
    source = OutputFolder(path)
    target = OutputFolder(options.out) if options.out and options.out.resolve() != path.resolve() else source
    with open_study(source, options.storage) as store:
        description, request = store.description, _with_goals(store, options, path, trial)
        model = load_model(model_path or _recorded_model(store, request, path))
        if identify(model).sha256 != description.model.sha256:
            raise InputError(
                f"{model.path} is not the model of this study, or has changed. Pass the original as --model."
            )
        standing = Standing.of(model, store, request)
        choice = standing.choose(trial)
        with target.claimed(description.identity, store.database.label if options.storage else None, model.files):
            result = standing.publish(choice, Appraisal(), source, target)
        if target is source:
            store.save_note(study_note(result))
    return result


def _with_goals(store: Store, options: Options, path: Path, trial: int | None) -> Request:
    description, last = store.description, store.request()
    if last is None:
        raise InputError(f"The study of {path} has no finished trial yet. Run `mpsearch optimize`.")
    given = options.model_dump(include={"target_qps", "min_similarity"}, exclude_none=True)
    settings = last.goals.model_dump(exclude={"floors"}) | given | {"metric": description.metric}
    settings |= {"output_metric": description.metric_settings.output_metric, "output_floor": last.output_floor}
    words = [
        f"--{key.replace('_', '-')}={value}" for key, value in (given | {"trial": trial}).items() if value is not None
    ]
    command = f"{last.command}\n{shlex.join(['mpsearch', 'select', str(path), *words])}"
    goals = make_goals(list(last.goals.floors), make_options(settings))
    return last.model_copy(update={"goals": goals, "command": command})


def _recorded_model(store: Store, request: Request, folder: Path) -> Path:
    path = folder / SIMPLIFIED if "simplify" in store.description.identity.parts else Path(request.model_path)
    if not path.is_file():
        raise InputError(f"The study's model is no longer at {path}. Pass it as --model.")
    return path
