"""The workspace of one run of `optimize`: it claims the folder, joins the study, and exports the winner."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from mpsearch.evidence.buildcheck import open_build_check
from mpsearch.model.layers import identify
from mpsearch.model.load import load_model
from mpsearch.records.manifest import Scale
from mpsearch.records.measurement import Choice, find_origin
from mpsearch.records.study import CLAMPED_WITH_ROOM, RESCALED, TF32_OFF, Request, Rescaling
from mpsearch.report.publish import SearchResult, checked_further, publish, settle
from mpsearch.report.results import StudyResults
from mpsearch.search.advice import (
    advice_on_floor,
    advice_on_fp16_io,
    advice_on_padding,
    advice_to_rescale,
    judgement_of_list,
)
from mpsearch.search.meters import open_meters
from mpsearch.search.setup import Inputs, Setup
from mpsearch.search.stages import Search
from mpsearch.store.command import flags, optimize_command, select_command
from mpsearch.store.database import Database, without_password
from mpsearch.store.folder import OutputFolder, files_read
from mpsearch.store.studies import (
    author_of,
    default_folder,
    earlier_fronts,
    find_study,
    identify_study,
    open_database,
    recorded_rescaling,
    recorded_scales,
    resume_or_create,
)
from mpsearch.store.study import StoredStudy
from mpsearch.store.trials import Worker
from mpsearch.store.workers import TrialRecorder, Workers
from mpsearch.system.files import staged
from mpsearch.system.progress import Deadline, Progress


class Workspace:
    """`open_workspace` makes one, and refuses a folder or a study that does not fit before any long work."""

    def __init__(self, path: Path, inputs: Inputs, stack: ExitStack, temporary: bool) -> None:
        """A model whose file is `temporary` is kept in the folder, where `select` finds it."""
        options, self._inputs, self._stack, self._path = inputs.options, inputs, stack, path
        self._storage = without_password(options.storage) if options.storage else None
        self._studies: dict[Search, StoredStudy] = {}
        self._model = identify(inputs.model)
        self._identity = identify_study(self._model, inputs)
        self.folder = OutputFolder(options.out or default_folder(path, self._identity))
        found = None
        if self._storage or self.folder.study.exists():
            found = find_study(self._database, self._identity, inputs.platform.environment, options.new_study)
        # Which marks the study gets is known only later. Until then the folder keeps the study that it has.
        if found and not self.folder.ledger():
            found = author_of(self.folder, self._database) or found
        last = self.folder.ledger() or (found.description if found else None)
        identity = last.identity if last and last.identity.marked() == self._identity else self._identity
        read, published = [*inputs.model.files, *files_read(options)], found.published() if found else None
        stack.enter_context(self.folder.claimed(identity, self._storage, read, published))
        if temporary:
            self._path = self.folder.given_model
            with self.folder.exclusive(), staged(self._path.parent) as staging:
                shutil.copyfile(path, staging / self._path.name)

    @cached_property
    def _database(self) -> Database:
        return self._stack.enter_context(open_database(self.folder, self._inputs.options.storage))

    def recorded_rescaling(self) -> Rescaling | None:
        exists = self._storage or self.folder.study.exists()
        return recorded_rescaling(self._database, self._identity) if exists else None

    def recorded_scales(self) -> tuple[Scale, ...]:
        exists = self._storage or self.folder.study.exists()
        return recorded_scales(self._database, self._identity) if exists else ()

    @contextmanager
    def searching(self, setup: Setup, deadline: Deadline, progress: Progress) -> Iterator[Search]:
        """Makes or joins the study, and yields this worker's search in it."""
        model, options, folder = setup.inputs.model, setup.inputs.options, self.folder
        searched = identify(load_model(model.path)) if options.simplify else self._model
        marks = {
            TF32_OFF: setup.inputs.settings.build.tf32 != options.tf32,
            RESCALED: setup.survey.rescaling,
            CLAMPED_WITH_ROOM: model.clamp_to,
        }
        identity = self._identity.marked(*(mark for mark, applies in marks.items() if applies))
        study = resume_or_create(self._database, setup, identity, searched)
        folder.follow(identity)
        self._request = Request(
            goals=setup.problem.goals,
            output_floor=options.output_floor,
            model_path=str(_lasting_path(model.path if options.simplify else self._path, len(model.files) > 1)),
            command=optimize_command(
                self._path, setup.inputs.asked.model_copy(update={"out": folder.path}), self._storage
            ),
            sample_names=setup.inputs.samples.names,
        )
        study.save(self._request)
        setup = replace(setup, seeds=[*setup.seeds, *earlier_fronts(self._database, identity)])
        workers = Workers(study, deadline)
        recorder = TrialRecorder(study, workers, model, self._request, folder.artifacts)
        engines = folder.engines(identity)
        with workers.beating(), open_meters(setup, engines, folder.timing_cache, deadline) as meters:
            self._studies[search := Search(setup, Worker(study, recorder, workers, deadline, progress), meters)] = study
            yield search

    def choice(self, search: Search) -> Choice | None:
        """Returns the point that a search would export if it builds; None if not even FP32 was measured."""
        study = self._studies[search]
        if not find_origin(study.points(), "fp32"):
            return None
        results = StudyResults.of(search.setup.inputs.model, study, self._request, study.checks())
        with search.worker.deadline.limited(None):
            checked = checked_further(results, search)
        if checked is not results:
            study.save(checked.checks)
        return checked.choose()

    def export(self, search: Search, notes: Sequence[str] = ()) -> SearchResult:
        """Settles on a winner that builds, runs it once more, and publishes it. Only a signal cuts this short."""
        study, inputs, deadline = self._studies[search], search.setup.inputs, search.worker.deadline
        progress = search.worker.progress
        if deadline.cancelled.is_set() and not find_origin(study.points(), "fp32"):
            raise KeyboardInterrupt
        results = StudyResults.of(inputs.model, study, self._request, study.checks())
        with (
            deadline.limited(None),
            open_build_check(
                inputs.model, study.description, inputs.options, self.folder.scratch, deadline, progress
            ) as check,
        ):
            winner = settle(results, check, search=search)
        progress.stage("Exporting")
        with self.folder.exclusive():
            final = search.run_again(winner.choice.point)
            setup, choice, reasons = search.setup, winner.choice, winner.results.reasons(winner.choice)
            notes = [
                *notes,
                *judgement_of_list(setup, choice, winner.results.points),
                *(() if inputs.options.rescale else advice_to_rescale(setup, choice, reasons, deadline)),
                *advice_on_fp16_io(setup, choice, reasons),
                *advice_on_padding(setup, choice, study.findings(setup.problem.move.target), deadline),
            ]
            # The advice knows only the search's samples, so it would be wrong where others have ruled out 8 bits.
            checked = {choice.point.trial, *winner.results.checks.on_calibration, *winner.results.checks.rare_errors}
            quantized = any(p.assignment.quantized.any() for p in winner.results.points if p.trial in checked)
            advises = not quantized and choice.target_status != "met"
            for target, problem in search.problems.items():
                if advises and problem.move.quantizes and (findings := study.findings(target)):
                    notes += advice_on_floor(setup, problem, findings, deadline)
            self.folder.follow(study.description.identity)
            select = [*select_command(self.folder.path, self._storage, None, None), *flags(inputs.options, ["plugins"])]
            return publish(winner, final.model_copy(update={"notes": tuple(notes)}), self.folder, self.folder, select)


def _lasting_path(path: Path, has_data_files: bool) -> Path:
    """A model's data files lie beside the path that was given, even if that is a link to a file elsewhere."""
    return path.parent.resolve() / path.name if has_data_files else path.resolve()


@contextmanager
def open_workspace(path: Path, inputs: Inputs, temporary: bool = False) -> Iterator[Workspace]:
    with ExitStack() as stack:
        yield Workspace(path, inputs, stack, temporary)
