"""Prepares a search: checks what it is given, and then observes the FP32 model, its work, and what must stay FP32."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mpsearch.analysis.guards import DecisionWatcher, Guards
from mpsearch.analysis.observation import open_observer
from mpsearch.analysis.problem import Problem
from mpsearch.analysis.reference import Reference, make_reference, observed_shapes
from mpsearch.analysis.scoring import EmulatedScorer, Screen, usable_for_validation
from mpsearch.backends.isolation.runtime import RuntimeSettings
from mpsearch.backends.protocol import Platform
from mpsearch.backends.selection import select_platform
from mpsearch.backends.tensorrt.refusals import refused_nodes
from mpsearch.cost.cards import find_card
from mpsearch.cost.prices import Prices, share_prices
from mpsearch.cost.roofline import roofline
from mpsearch.cost.work import measure_work
from mpsearch.data.samples import Samples, load_samples
from mpsearch.export.manifest import Manifest
from mpsearch.model.graph import Model
from mpsearch.model.inputs import input_specs
from mpsearch.model.layers import from_layers
from mpsearch.model.pins import resolve_pins
from mpsearch.records.assignment import Assignment, Move
from mpsearch.records.errors import InputError
from mpsearch.records.formats import FP16, FP32
from mpsearch.records.manifest import BuildSettings
from mpsearch.records.measurement import Measurement, Origin, Scores, Timing
from mpsearch.records.options import Options
from mpsearch.records.reasons import Cause
from mpsearch.similarity.comparer import Comparer
from mpsearch.system.progress import Deadline, Progress

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    model: Model
    samples: Samples
    comparer: Comparer
    platform: Platform
    settings: RuntimeSettings
    options: Options


def load_inputs(model: Model, options: Options, recorded: BuildSettings | None = None) -> Inputs:
    """`recorded` holds a manifest's shapes, which count where the options give none."""
    comparer, specs = Comparer(model.outputs, options), input_specs(model)
    samples = load_samples(specs, options, recorded.shapes if recorded else None)
    build = BuildSettings(
        shapes=samples.shapes,
        dynamic_inputs=tuple(spec.name for spec in specs if spec.dims != samples.shapes[spec.name].opt),
        integer_inputs=samples.integer_inputs | (recorded.integer_inputs if recorded else {}),
        plugins=tuple(map(str, options.plugins)),
        **options.model_dump(include={"tf32", "workspace", "optimization_level", "include_transfers"}),
    )
    platform = select_platform(options, build.plugins)
    return Inputs(model, samples, comparer, platform, RuntimeSettings(build, options.custom_ops), options)


@dataclass(frozen=True)
class Setup:
    inputs: Inputs
    problem: Problem
    """The problem of the first move."""
    comparer: Comparer
    """It knows what the outputs are."""
    seconds: Prices
    reference: Reference
    validation: Reference | None
    screen: Screen | None
    """None if the model does not run on the CPU."""
    seeds: Sequence[tuple[Assignment, Origin]]
    """The answers of other searches, which this one tries too."""
    warnings: tuple[str, ...]
    """What the samples and their variants do not cover."""
    validation_warnings: tuple[str, ...]

    def measurement(self, assignment: Assignment, scores: Scores, timing: Timing | None) -> Measurement:
        model, narrowed = self.problem.model, assignment.narrowed
        return Measurement(
            scores=scores,
            similarity_source=self.inputs.platform.environment.similarity_source,
            timing=timing,
            shares=self.problem.work.shares(narrowed),
            fp32_layers=int((model.flexible & ~narrowed).sum()) + sum(node.fixed is FP32 for node in model.nodes),
        )


def require_something_to_search(model: Model) -> None:
    if any(node.flexible and node.op_type not in ("Cast", "Identity") for node in model.nodes):
        return
    if any(node.fixed is FP16 for node in model.nodes):
        raise InputError(f"{model.path} is already all FP16, so there is nothing to search. Give the FP32 original.")
    if not model.flexible.any():
        raise InputError(f"{model.path} has no FP32 node that can run in FP16, so there is nothing to search.")


def observe(inputs: Inputs, deadline: Deadline, progress: Progress) -> Setup:
    model, samples, options = inputs.model, inputs.samples, inputs.options
    pinned, pinned_fp16 = resolve_pins(model, options.fp32, options.fp16)
    seeds = [from_layers(model, Manifest.load(path).layers) for path in filter(None, [options.from_manifest])]
    validation, skipped = usable_for_validation(samples.validation, inputs.platform.environment.backend, samples.shapes)
    guards = Guards(model, inputs.comparer.metrics)
    decisions = DecisionWatcher(model, guards)
    with open_observer(model, inputs.platform, inputs.settings) as observer:
        reference = make_reference(model, observer.run, samples.search, progress, decisions.observe)
        unseen = make_reference(model, observer.run, validation, progress) if validation else None
        seen = observer.observe(reference, inputs.comparer, samples.shapes, headroom=options.headroom, pad=True)
        work, on_cpu = measure_work(model, observed_shapes(observer.run, samples.timing)), observer.on_cpu
    del observer
    for name, kind in seen.comparer.kinds.items():
        log.info("'%s' is judged as %s.", name, kind.describe())
    guarded = decisions.held() | seen.held | guards.held | refused_nodes(model)
    held = {position: reason for position, reason in guarded.items() if not pinned_fp16[position]}
    held |= dict.fromkeys(np.flatnonzero(pinned).tolist(), Cause.PINNED())
    # With an engine, the card only sets where the cost model starts; measurements then correct it.
    seconds = roofline(model, work, find_card(options.gpu), options.tf32)
    prices = seconds if options.objective == "qps" else share_prices(seconds.lowering, work)
    move = Move(model.all_fp32(), options.precisions[1])
    problem = Problem(
        model, work, prices, seen.comparer.goals, options.precisions, held, pinned_fp16, move, model.flexible
    )
    progress.stage("Emulator")
    screen = Screen(EmulatedScorer(model, seen.reference, seen.comparer, options, deadline)) if on_cpu else None
    earlier: list[tuple[Assignment, Origin]] = [(assignment, "manifest") for assignment in seeds]
    return Setup(
        inputs, problem, seen.comparer, seconds, seen.reference, unseen, screen, earlier, seen.warnings, skipped
    )
