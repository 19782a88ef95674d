"""`mpsearch select`: exports another point of a study, with no new search."""

import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mpsearch.analysis.reference import make_reference
from mpsearch.backends.choice import select_backend
from mpsearch.backends.runtime import ENGINE_FILE, RuntimeSettings
from mpsearch.data.samples import read_samples
from mpsearch.export.report import Appraisal
from mpsearch.model.graph import Model
from mpsearch.model.identity import identify
from mpsearch.model.inputs import input_specs
from mpsearch.model.load import load_model
from mpsearch.pipeline.appraisal import appraise, usable_for_validation
from mpsearch.pipeline.bench import reference_source, temporary_backend
from mpsearch.pipeline.buildcheck import open_build_check
from mpsearch.pipeline.folder import MANIFEST, SIMPLIFIED, OutputFolder
from mpsearch.pipeline.overwrite import files_read
from mpsearch.pipeline.publish import publish, record_in_study
from mpsearch.pipeline.recorded import with_recorded_metric
from mpsearch.pipeline.result import Result
from mpsearch.pipeline.standing import Standing
from mpsearch.pipeline.study import open_study, require_same_metrics
from mpsearch.pipeline.winner import settle
from mpsearch.records.assignment import Assignment
from mpsearch.records.checks import Checks, Validation
from mpsearch.records.errors import InputError
from mpsearch.records.manifest import Manifest
from mpsearch.records.options import Options, make_options
from mpsearch.records.progress import Deadline, Progress
from mpsearch.records.study import Description, Request
from mpsearch.search.store import Store
from mpsearch.similarity import Comparer
from mpsearch.similarity.goals import make_goals


def select(
    path: Path,
    options: Options,
    trial: int | None = None,
    model_path: Path | None = None,
    progress: Progress | None = None,
) -> Result:
    """A goal that `options` does not give stays as the last search had it."""
    source, progress = OutputFolder(path), progress or Progress()
    target = OutputFolder(options.out) if options.out and options.out.resolve() != path.resolve() else source
    with open_study(source, options.storage) as store:
        description, request = store.description, _with_goals(store, options, path, trial)
        model = load_model(model_path or _recorded_model(store, request, path))
        if identify(model).sha256 != description.model.sha256:
            raise InputError(
                f"{model.path} is not the model of this study, or has changed. Pass the original as --model."
            )
        checks = _known_checks(store, source)
        if options.model_fields_set & {"metric", "output_metric"} and not options.validate_data:
            raise InputError(
                "select cannot change the metric. --metric only names the study's own for --validate-data."
            )
        validator = _Validator(model, description, request, options) if options.validate_data else None
        storage, inputs = store.database.label if options.storage else None, [*model.files, *files_read(options)]
        with target.claimed(description.identity, storage, inputs, store.published() if target is source else None):
            with open_build_check(model, description, options, target.scratch, Deadline(), progress) as check:
                standing, choice, build = settle(
                    lambda now: Standing.of(model, store, request, now), checks, check, trial
                )
            appraisal, validation = Appraisal(), None
            if validator:
                appraisal, validation = validator.run(choice.point.assignment, source, progress)
            elif checks.validations and choice.point.trial not in checks.validations:
                unchecked = f"Trial {choice.point.trial} was not run on the validation samples. Pass --validate-data."
                appraisal = Appraisal(warnings=(unchecked,))
            standing = standing.with_validation(choice, validation)
            result = publish(standing, choice, build, appraisal, source, target)
        if target is source:
            record_in_study(store, source, choice, result)
        if standing.checks != store.checks() and (target is source or validation):
            store.attributes.save(standing.checks)
    return result


class _Validator:
    """Runs a point on `--validate-data`, with the study's backend and metrics."""

    def __init__(self, model: Model, description: Description, request: Request, options: Options) -> None:
        scoring = with_recorded_metric(
            options, description.metric, description.metric_settings, request.goals.min_similarity, request.output_floor
        )
        self._comparer = Comparer(model.outputs, scoring).knowing(description.output_kinds)
        require_same_metrics(description.identity, scoring)
        backend, self._model, self._options = description.environment.backend, model, options
        self._samples, self._warnings = usable_for_validation(
            read_samples(options.validate_data, input_specs(model)), backend, description.build.shapes
        )
        self._selection = select_backend(options.model_copy(update={"backend": backend}), description.build.plugins)
        self._settings = RuntimeSettings(description.build, options.custom_ops)

    def run(
        self, assignment: Assignment, source: OutputFolder, progress: Progress
    ) -> tuple[Appraisal, Validation | None]:
        model, engine = self._model, source.engines / assignment.key / ENGINE_FILE
        if not self._samples:
            return Appraisal(warnings=self._warnings), None
        with reference_source(model, self._selection, self._settings) as (run, _):
            unseen = make_reference(model, run, self._samples, progress)
        kept = {assignment: engine} if engine.exists() else {}
        with temporary_backend(model, self._selection, self._settings, kept) as backend:
            appraisal, validation = appraise(
                lambda: backend.build(assignment), None, unseen, self._comparer, self._options
            )
        return replace(appraisal, warnings=self._warnings), validation


def _known_checks(store: Store, source: OutputFolder) -> Checks:
    """The first release kept the result on --validate-data in the manifest alone."""
    checks = store.checks()
    with suppress(InputError):
        if not store.description.identity.is_current and not checks.validations:
            result = Manifest.load(source.path / MANIFEST).result
            if result.validation_similarity is not None:
                return checks.with_validation(result.trial, Validation(similarity=result.validation_similarity))
    return checks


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
