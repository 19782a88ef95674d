"""`mpsearch select`: exports another point of a study, with no new search."""

import os
import shlex
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from mpsearch.backends.isolation.runtime import ENGINE_FILE, RuntimeSettings
from mpsearch.backends.onnxruntime.cpu import runnable_part
from mpsearch.backends.protocol import temporary_backend
from mpsearch.backends.selection import select_platform
from mpsearch.data.samples import read_samples
from mpsearch.evidence.buildcheck import open_build_check
from mpsearch.evidence.scoring import final_run, usable_for_validation
from mpsearch.model.graph import Model
from mpsearch.model.inputs import input_specs
from mpsearch.model.layers import identify
from mpsearch.model.load import GivenModel, as_file
from mpsearch.observe.blindness import require_judgeable
from mpsearch.observe.feedback import feedback_of
from mpsearch.observe.observation import open_observer
from mpsearch.observe.reference import validation_reference
from mpsearch.records.assignment import Assignment
from mpsearch.records.errors import InputError, is_url
from mpsearch.records.manifest import BuildSettings
from mpsearch.records.options import Options, make_options, only
from mpsearch.records.study import Checks, Description, FinalRun, Request, Validation
from mpsearch.report.publish import Result, SearchResult, publish, settle
from mpsearch.report.results import StudyResults
from mpsearch.rewrite.exponents import replay
from mpsearch.similarity import Comparer
from mpsearch.similarity.comparer import make_goals, with_output_names
from mpsearch.similarity.task import require_useful_drop
from mpsearch.store.command import flags, select_command
from mpsearch.store.folder import MANIFEST, SIMPLIFIED, OutputFolder, files_read
from mpsearch.store.manifest import Manifest, as_searched, load_for
from mpsearch.store.recorded import named_floor, with_recorded_metric
from mpsearch.store.studies import open_study, require_same_metrics
from mpsearch.store.study import StoredStudy
from mpsearch.system.libraries import libraries_loaded_by, require_same
from mpsearch.system.progress import Deadline, Progress

_GOALS = ("target_qps", "min_similarity", "max_drop")
_SETTINGS = " ".join(_GOALS) + " validate_data metric output_metric task plugins custom_ops build_check out storage"


def select(
    folder: str | os.PathLike[str], *, trial: int | None = None, model: GivenModel | None = None, **settings: Any
) -> Result:
    """Exports another point of the study in `folder`. `settings` are the flags of `mpsearch select`."""
    options = only(settings, _SETTINGS, "select")
    with nullcontext() if model is None else as_file(model) as path:
        return run_select(Path(folder), options, trial, path, Progress())


def run_select(
    path: Path, options: Options, trial: int | None, model_path: Path | None, progress: Progress
) -> SearchResult:
    """A goal that `options` does not give stays as the last search had it."""
    if is_url(str(path)):
        raise InputError("select takes the folder of a study, not a URL. Give that folder, and the URL as --storage.")
    source = OutputFolder(path)
    target = OutputFolder(options.out) if options.out and options.out.resolve() != path.resolve() else source
    with open_study(source, options.storage) as study:
        description, request = study.description, _with_goals(study, options, path)
        storage = study.database.label if options.storage else None
        reach = select_command(path, storage, model_path, None if target is source else target.path)
        goals = flags(options, (*_GOALS, "plugins"))
        checked = flags(options, ("validate_data", "metric", "output_metric", "task", "custom_ops", "build_check"))
        again = shlex.join([*reach, *goals, *checked, *(() if trial is None else ("--trial", str(trial)))])
        request = request.model_copy(update={"command": f"{request.command}\n{again}"})
        model = load_for(description.build, model_path or _recorded_model(study, request, path))
        if identify(model).sha256 != description.model.sha256:
            raise InputError(
                f"{model.path} is not the model of this study, or has changed. Pass the original as --model."
            )
        model = as_searched(model, description.build, description.scales)
        model = replay(model, description.exponents).model
        checks = _known_checks(study, source)
        if options.model_fields_set & {"metric", "output_metric", "task"} and not options.validate_data:
            raise InputError(
                "select cannot change the metric or the task. Name the study's own only for --validate-data."
            )
        validator = _Validator(model, description, request, options) if options.validate_data else None
        inputs = [*model.files, *files_read(options)]
        with target.claimed(description.identity, storage, inputs, study.published() if target is source else None):
            with open_build_check(model, description, options, target.scratch, Deadline(), progress) as check:
                winner = settle(StudyResults.of(model, study, request, checks), check, trial)
            point, final = winner.choice.point, FinalRun()
            if validator:
                build, engines = winner.results.build_settings(point), source.engines(description.identity)
                final = validator.run(point.assignment, build, engines, progress)
            elif checks.validations and point.trial not in checks.validations:
                unchecked = f"Trial {point.trial} was not run on the validation samples. Pass --validate-data."
                final = FinalRun(warnings=(unchecked,))
            return publish(winner, final, source, target, [*reach, *goals])


class _Validator:
    """Runs a point on `--validate-data`, with the study's backend and metrics."""

    def __init__(self, model: Model, description: Description, request: Request, options: Options) -> None:
        backend, goals, profiles = description.environment.backend, request.goals, description.build.profiles
        require_same(description.build, options, *libraries_loaded_by(backend))
        self._model, self._options = runnable_part(model, backend, options.custom_ops), options
        named, settings = with_output_names(options, self._model.compared), description.metric_settings
        scoring = with_recorded_metric(named, description.metric, settings, goals, request.output_floor)
        self._comparer = Comparer(self._model.compared, scoring).knowing(description.output_kinds)
        self._feedback = feedback_of(self._model, scoring, profiles)
        require_same_metrics(description.identity, scoring)
        samples = read_samples(options.validate_data, input_specs(model), scoring)
        self._samples, self._warnings = usable_for_validation(samples, backend, profiles)
        recorded = options.model_copy(update={"backend": backend, "precisions": description.precisions})
        self._platform = select_platform(recorded, description.environment)

    def run(self, assignment: Assignment, build: BuildSettings, engines: Path, progress: Progress) -> FinalRun:
        settings = RuntimeSettings(build, self._options.custom_ops, self._options.plugins)
        model, engine = self._model, engines / assignment.key / ENGINE_FILE
        if not self._samples:
            return FinalRun(warnings=self._warnings)
        with open_observer(model, self._platform, settings) as observer:
            unseen = validation_reference(model, observer.run, self._samples, progress, self._feedback)
        require_judgeable(unseen, self._comparer, validates=True)
        kept = {assignment: engine} if engine.exists() else {}
        with temporary_backend(model, self._platform, settings, kept) as backend:
            final = final_run(lambda: backend.build(assignment), None, unseen, self._comparer, self._options)
        return final.model_copy(update={"warnings": self._warnings})


def _known_checks(study: StoredStudy, source: OutputFolder) -> Checks:
    """The first release kept the result on --validate-data in the manifest alone."""
    checks = study.checks()
    with suppress(InputError):
        if study.description.identity.is_first and not checks.validations:
            result = Manifest.load(source.path / MANIFEST).result
            if result.validation_similarity is not None:
                return checks.with_validation(result.trial, Validation(similarity=result.validation_similarity))
    return checks


def _with_goals(study: StoredStudy, options: Options, path: Path) -> Request:
    description, last = study.description, study.request()
    if last is None:
        raise InputError(f"The study of {path} has no finished trial yet. Run `mpsearch optimize`.")
    given = options.model_dump(include=set(_GOALS), exclude_none=True)
    if "max_drop" in given and last.goals.max_drop is None:
        raise InputError(f"--max-drop needs a study with a task, and that of {path} has none.")
    if "max_drop" in given and not any(last.goals.floors.values()) and "min_similarity" not in given:
        require_useful_drop(given["max_drop"], description.drop_when_broken)
    settings = last.goals.model_dump(include={"objective", "target_qps", "max_drop"}) | {"metric": description.metric}
    settings |= {"min_similarity": named_floor(last.goals, description.metric)} | given
    settings |= {"task": description.metric_settings.task}
    settings |= {"output_metric": description.metric_settings.output_metric, "output_floor": last.output_floor}
    goals = make_goals(list(last.goals.floors), make_options(settings))
    return last.model_copy(update={"goals": goals})


def _recorded_model(study: StoredStudy, request: Request, folder: Path) -> Path:
    path = folder / SIMPLIFIED if "simplify" in study.description.identity.parts else Path(request.model_path)
    # The first two releases recorded where a link leads, and a model cache keeps no weights under their names there.
    if (typed := Path(shlex.split(request.command)[2])).is_symlink() and typed.resolve() == path:
        return typed
    if not path.is_file():
        raise InputError(f"The study's model is no longer at {path}. Pass it as --model.")
    return path
