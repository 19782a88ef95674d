"""A meter measures candidates, by emulation and estimate or on an engine. Its policy says how to spend trials on it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np

from mpsearch.backends.emulation.backend import EmulatedEngine, estimate
from mpsearch.backends.isolation.backend import EngineBackend, EnginePlatform
from mpsearch.backends.protocol import Engine
from mpsearch.backends.timing import time_interleaved
from mpsearch.evidence.scoring import score_run, unusable_cases
from mpsearch.observe.reference import Reference
from mpsearch.records.assignment import Assignment
from mpsearch.records.errors import CandidateError
from mpsearch.records.measurement import NOTABLE_GAIN, Measurement, Scores
from mpsearch.records.options import Options
from mpsearch.search.problem import Problem
from mpsearch.search.screen import Screen, with_headroom
from mpsearch.search.setup import Setup
from mpsearch.system.progress import Deadline

_ENGINE_TRIALS = 30
_EMULATED_TRIALS = 10


@dataclass(frozen=True)
class Policy:
    trials: int
    enough_points: int = 0
    """Once the front has this many points, only a faster one in floats gets a trial. With 0, there is no such end."""
    quantized_trials: int = _ENGINE_TRIALS // 2
    """The trials that each move to 8 bits adds."""
    least_promise: float = 0.0003
    """The share by which a candidate must promise to enlarge the front's hypervolume."""
    sampler_share: float = 0.0
    """The share of the trials that is kept for the sampler."""
    sampler_asks: int = 24
    sampler_optimism: float | None = None
    """By how much the forecast is brightened for the sampler's proposals. With None they need no promise or screen."""
    trials_per_ladder: int = 1
    ends_at_all_fp16: bool = False
    """Whether the search ends once a passing all-FP16 is the fastest."""
    confirmation_share: float = 0.0
    """The share of the time that is kept for measuring the front again. With 0 it is not measured again."""
    answer_is_free: bool = False
    """Whether localization has already measured its answer, which then gets its trial even after the deadline."""


def engine_policy(options: Options) -> Policy:
    """A user who names a number of trials wants the search to go on for small gains."""
    if options.trials:
        return Policy(options.trials, sampler_asks=96, sampler_optimism=0.3, confirmation_share=0.2)
    return Policy(
        _ENGINE_TRIALS,
        least_promise=NOTABLE_GAIN,
        sampler_optimism=0.0,
        ends_at_all_fp16=not options.target_qps,
        confirmation_share=0.2,
    )


def emulation_policy(options: Options, problem: Problem, reference: Reference) -> Policy:
    # Planning and storing a trial take about as long as six runs.
    runs = len(reference.cases) + 6
    affordable = problem.runs_in(10, reference.extra_seconds(reference.cases) / runs) // runs
    return Policy(
        options.trials or _EMULATED_TRIALS,
        enough_points=0 if options.trials else int(np.clip(affordable // 10, 3, 5)),
        quantized_trials=int(np.clip(affordable, 4, 24)),
        sampler_share=0.2,
        sampler_asks=96 if options.trials else 24,
        # The trials of a long model are cheaper than a new ladder.
        trials_per_ladder=1 + len(problem.model.nodes) // 1500,
        answer_is_free=True,
    )


class Meter(Protocol):
    @property
    def policy(self) -> Policy: ...

    @property
    def warnings(self) -> tuple[str, ...]:
        """What its measurements so far did not test."""

    def rejection(self, assignment: Assignment) -> Scores | None:
        """Returns scores that show the assignment to fail, if it can find such for much less than a trial costs."""

    def measure(
        self, assignments: Sequence[Assignment], unusable: Mapping[str, str], final: bool = False
    ) -> list[Measurement]:
        """Measures them side by side. See `Scores.unusable`. Raises CandidateError if any does not build or run.

        A `final` timing must also hold in a sustained run.
        """

    def build(self, assignment: Assignment, for_any_input: bool = False) -> Engine:
        """Unless it is `for_any_input`, the engine is only for the search's own cases."""

    def worst_case(self, assignment: Assignment) -> float | None:
        """Returns the similarity if accumulators that cannot be chosen are FP16, where its scores leave that open."""

    def discard(self, assignments: Collection[Assignment]) -> None:
        """Frees what it keeps of these, which cannot win any more."""

    def close(self) -> None:
        """Frees the device. The meter takes it again when it is used."""


@contextmanager
def open_meters(setup: Setup, folder: Path, timing_cache: Path, deadline: Deadline) -> Iterator[Sequence[Meter]]:
    """Yields a meter for each device. Engines are kept in `folder`."""
    inputs = setup.inputs
    if isinstance(inputs.platform, EnginePlatform):
        settings, policy = replace(inputs.settings, timing_cache=timing_cache), engine_policy(inputs.options)
        with ExitStack() as stack:
            backends = inputs.platform.backends(inputs.model, settings, folder, deadline)
            yield [EngineMeter(setup, policy, stack.enter_context(closing(backend))) for backend in backends]
    else:
        assert setup.screen is not None
        yield [EmulatedMeter(setup, emulation_policy(inputs.options, setup.problem, setup.reference), setup.screen)]


def measure_one(
    meter: Meter, setup: Setup, assignment: Assignment, unusable: Mapping[str, str], final: bool = False
) -> Measurement:
    """A candidate that does not build or run gets its reason, and neither a similarity nor a timing."""
    try:
        return meter.measure([assignment], unusable, final)[0]
    except CandidateError as error:
        return setup.measurement(assignment, Scores.of_failure(error), None)


def _rejection_on_any_case(setup: Setup, assignment: Assignment) -> Scores | None:
    scores = setup.screen.score(assignment) if setup.screen else None
    return None if scores is None or setup.problem.goals.passes(scores) else scores


@dataclass(frozen=True)
class EmulatedMeter:
    setup: Setup
    policy: Policy
    screen: Screen
    warnings: tuple[str, ...] = ()

    def rejection(self, assignment: Assignment) -> Scores | None:
        if not self.policy.enough_points:
            return self.screen.rejection(assignment)
        return _rejection_on_any_case(self.setup, assignment)

    def measure(
        self, assignments: Sequence[Assignment], unusable: Mapping[str, str], final: bool = False
    ) -> list[Measurement]:
        setup = self.setup
        return [setup.measurement(item, self.screen.full(item), estimate(setup.seconds, item)) for item in assignments]

    def build(self, assignment: Assignment, for_any_input: bool = False) -> Engine:
        samples = self.setup.inputs.samples
        has_more = len(samples.data.entries) + len(samples.validation.entries) > len(samples.seen)
        return EmulatedEngine(self.screen.scorer.runner(assignment, for_any_input and has_more))

    def worst_case(self, assignment: Assignment) -> float | None:
        scorer = self.screen.scorer
        if not scorer.model.fixed_accumulators(assignment):
            return None
        run = scorer.emulator.runner(assignment, tf32=scorer.kernels.tf32, worst_case=True)
        scores = score_run(run, scorer.reference, scorer.comparer, scorer.reference.stress.values(), emulates=True)
        return None if scores.failure else scores.similarity

    def discard(self, assignments: Collection[Assignment]) -> None:
        pass

    def close(self) -> None:
        self.screen.scorer.emulator.forget_weights()


@dataclass(frozen=True)
class EngineMeter:
    """Measures on one device. Only the screen and the headroom test, which no engine can run, are emulated."""

    setup: Setup
    policy: Policy
    backend: EngineBackend

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.backend.warnings

    def rejection(self, assignment: Assignment) -> Scores | None:
        return _rejection_on_any_case(self.setup, assignment)

    def measure(
        self, assignments: Sequence[Assignment], unusable: Mapping[str, str], final: bool = False
    ) -> list[Measurement]:
        setup = self.setup
        with ExitStack() as stack:
            engines = [stack.enter_context(closing(self.backend.build(assignment))) for assignment in assignments]
            scores = list(map(partial(self._score, dict(unusable)), assignments, engines))
            timings = time_interleaved([engine.timer(setup.inputs.samples.timing) for engine in engines])
            if final:
                pairs = zip(engines, timings, strict=True)
                timings = [engine.sustained(setup.inputs.samples.timing, timing) for engine, timing in pairs]
        if setup.screen:
            scores = list(map(partial(with_headroom, setup.screen.scorer), assignments, scores))
        return list(map(setup.measurement, assignments, scores, timings))

    def build(self, assignment: Assignment, for_any_input: bool = False) -> Engine:
        return self.backend.build(assignment)

    def worst_case(self, assignment: Assignment) -> None:
        """The engine has shown what its kernels do."""

    def discard(self, assignments: Collection[Assignment]) -> None:
        self.backend.discard(assignments)

    def close(self) -> None:
        self.backend.close()

    def _score(self, unusable: dict[str, str], assignment: Assignment, engine: Engine) -> Scores:
        """The FP32 engine adds to `unusable`."""
        reference, comparer = self.setup.reference, self.setup.inputs.comparer
        if assignment.precisions:
            return score_run(engine.run, reference, comparer, unusable)
        untried = (reference.cases[key] for key, label in reference.stress.items() if label not in unusable)
        unusable |= unusable_cases(engine.run, reference, comparer, untried)
        return score_run(engine.run, reference, comparer, unusable).model_copy(update={"unusable": dict(unusable)})
