"""Prepares a search: checks what it is given, and then observes the FP32 model, its work, and what must stay FP32."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mpsearch.backends.isolation.runtime import RuntimeSettings
from mpsearch.backends.onnxruntime.cpu import runnable_part
from mpsearch.backends.protocol import Platform
from mpsearch.backends.selection import select_platform
from mpsearch.backends.tensorrt.refusals import refused_nodes
from mpsearch.cost.kernels import Kernels
from mpsearch.cost.prices import Prices, share_prices
from mpsearch.cost.roofline import roofline
from mpsearch.cost.work import Work, cpu_seconds
from mpsearch.data.profiles import takes
from mpsearch.data.samples import Samples, load_samples
from mpsearch.evidence.copies import with_hard_copies
from mpsearch.evidence.input_ranges import range_variants, with_real_text
from mpsearch.evidence.scoring import EmulatedScorer, Screen, usable_for_validation
from mpsearch.mend.calibration.run import run_calibration
from mpsearch.mend.calibration.scales import Calibrator, GivenRanges
from mpsearch.mend.calibration.sources import given_ranges, require_same_at_raised_opset, scales_for
from mpsearch.mend.clamping import clamp_with_room
from mpsearch.model.ends import with_fp16_io
from mpsearch.model.graph import Model
from mpsearch.model.inputs import input_specs, shape_inputs
from mpsearch.model.kinds import Kind
from mpsearch.model.layer_precisions import listed_assignment, read_layer_precisions
from mpsearch.model.layers import carry_over, from_layers
from mpsearch.model.pins import resolve_pins
from mpsearch.model.placement import with_scales
from mpsearch.observe.blindness import require_judgeable
from mpsearch.observe.caveats import fused_caveats
from mpsearch.observe.feedback import feedback_of, with_state_names
from mpsearch.observe.guards import DecisionWatcher, Guards
from mpsearch.observe.inner_ranges import InnerRanges
from mpsearch.observe.observation import Observation, open_observer, padded_variants
from mpsearch.observe.reference import Reference, make_reference, observed_shapes, validation_reference
from mpsearch.observe.tracing import Trace, trace
from mpsearch.records.assignment import Assignment, Move
from mpsearch.records.errors import InputError
from mpsearch.records.formats import BF16, FORMATS, FP16, FP32, quantized_among
from mpsearch.records.manifest import BuildSettings, Scale
from mpsearch.records.measurement import Measurement, Origin, Scores, Timing
from mpsearch.records.options import Accumulate, Options
from mpsearch.records.reasons import Cause, Reason
from mpsearch.records.signature import Outputs, Sample, Variant
from mpsearch.records.study import Rescaling
from mpsearch.report.verdict import tf32_warning, tipping_warning
from mpsearch.rewrite.exponents import replay
from mpsearch.search.localization.accumulators import overflow_reasons
from mpsearch.search.moves import where_shapes_allow
from mpsearch.search.padded_errors import judging_short_texts
from mpsearch.search.problem import Problem, always_wide
from mpsearch.similarity.comparer import Comparer, with_output_names
from mpsearch.similarity.metrics import UNPADDED
from mpsearch.store.manifest import Manifest
from mpsearch.system.libraries import with_libraries
from mpsearch.system.progress import Deadline, Progress

_HARD_COPIES_SHARE = 0.2
"""Looking for hard samples may take this share of the time that is left."""
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    model: Model
    samples: Samples
    comparer: Comparer
    platform: Platform
    settings: RuntimeSettings
    options: Options
    """They name each input and output exactly."""
    asked: Options
    """The options as the user gave them."""
    given: GivenRanges | None = None
    """The ranges of 8-bit tensors, if a cache or the model has them."""

    def with_build(self, **changes: object) -> "Inputs":
        return replace(self, settings=replace(self.settings, build=self.settings.build.model_copy(update=changes)))


def load_inputs(model: Model, asked: Options, manifest: Manifest | None = None) -> Inputs:
    """The shapes and the card of a `manifest` count where the options give none."""
    quantizes = (
        bool(quantized_among(asked.precisions)) and not model.scales and (manifest is None or bool(asked.from_manifest))
    )
    model, given, replaces_pairs = given_ranges(model, asked) if quantizes else (model, None, False)
    recorded, model = manifest.build if manifest else None, with_fp16_io(model, asked.fp16_io)
    specs = input_specs(model)
    if recorded and not all(takes(specs, profile) for profile in recorded.profiles):
        log.warning("The model does not take the manifest's shapes, so they come from the flags and the samples.")
        recorded = None
    samples = load_samples(specs, asked, recorded.profiles if recorded else (), calibrates=quantizes and not given)
    build = BuildSettings(
        shapes=samples.shapes,
        more_profiles=tuple(samples.profiles[1:]),
        fp16_io=model.fp16_io,
        replaces_pairs=replaces_pairs,
        dynamic_inputs=tuple(spec.name for spec in specs if spec.dims != samples.shapes[spec.name].opt),
        integer_inputs=samples.integer_inputs | (recorded.integer_inputs if recorded else {}),
        shape_inputs=shape_inputs(model, samples.integer_inputs),
        **asked.model_dump(include={"tf32", "workspace", "optimization_level", "include_transfers"}),
    )
    build = with_libraries(build, asked)
    platform = select_platform(asked, manifest.environment if manifest else None)
    model = runnable_part(model, platform.environment.backend, asked.custom_ops)
    options = with_state_names(with_output_names(asked, model.compared), model)
    comparer, settings = Comparer(model.compared, options), RuntimeSettings(build, options.custom_ops, options.plugins)
    return Inputs(model, samples, comparer, platform, settings, _with_listed_pins(model, options), asked, given)


def _with_listed_pins(model: Model, options: Options) -> Options:
    if not options.pin_layer_precisions:
        return options
    listed = read_layer_precisions(model, options.layer_precisions)
    if set(listed.values()) - {FP32, FP16}:
        raise InputError("--pin-layer-precisions pins only fp32 and fp16. Drop it to try the list as it is.")
    pins = {
        p.value: (*getattr(options, p), *(model.nodes[at].name for at in listed if listed[at] is p))
        for p in (FP32, FP16)
    }
    return options.model_copy(update=pins | {"layer_precisions": ()})


@dataclass(frozen=True)
class Survey:
    """What running the FP32 model showed."""

    inputs: Inputs
    seen: Observation
    validation: Reference | None
    validation_warnings: tuple[str, ...]
    traced: Trace
    """The shapes and the trips when QPS is taken."""
    on_cpu: bool
    decided: Mapping[int, Reason]
    """The nodes that feed a decision with no safe margin."""
    guarded: Mapping[int, Reason]
    seeds: Sequence[Assignment]
    listed: Assignment | None
    """What `--layer-precisions` spells out."""
    near_decisions: Mapping[int, Reason]
    """The nodes that feed any decision, which stay out of 8 bits."""
    scales: tuple[Scale, ...]
    """Those of the user's model, with no exponents."""
    rescaling: Rescaling | None = None
    """How the model of `inputs` was made from the user's."""


@dataclass(frozen=True)
class Setup:
    survey: Survey
    inputs: Inputs
    """The survey's, but TF32 may be off."""
    problem: Problem
    """The problem of the first move."""
    comparer: Comparer
    """It knows what the outputs are."""
    seconds: Prices
    kernels: Kernels
    reference: Reference
    validation: Reference | None
    screen: Screen | None
    """None if the model does not run on the CPU."""
    seeds: Sequence[tuple[Assignment, Origin]]
    """The answers of other searches, which this one tries too."""
    warnings: tuple[str, ...]
    """What the samples and their variants do not cover."""

    def qps_without_tf32(self) -> float | None:
        """Returns the estimate for exact FP32, which an emulated study can give for any floor, if TF32 may go."""
        inputs, model = self.inputs, self.problem.model
        emulated = inputs.platform.environment.qps_source == "estimated"
        if not (emulated and self.kernels.tf32) or model.fp16_io or "tf32" in inputs.options.model_fields_set:
            return None
        exact = roofline(model, self.problem.work, inputs.platform.card, replace(self.kernels, tf32=False))
        return 1 / exact.total(model.all_fp32())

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
    if any(node.fixed in (FP16, BF16) for node in model.nodes):
        raise InputError(
            f"{model.path} is already all FP16 or BF16, so there is nothing to search. Give the FP32 original."
        )
    if not model.flexible.any():
        raise InputError(f"{model.path} has no FP32 node that can run in FP16, so there is nothing to search.")


def observe(inputs: Inputs, deadline: Deadline, progress: Progress) -> Setup:
    return prepare(survey_model(inputs, progress), deadline, progress)


def survey_model(inputs: Inputs, progress: Progress, recorded: Sequence[Scale] = ()) -> Survey:
    """The `recorded` scales of a study take the place of those that calibration finds."""
    model, samples, options = inputs.model, inputs.samples, inputs.options
    # A mistake in a pin or a list is reported before the long work.
    resolve_pins(model, options.fp32, options.fp16)
    earlier = [Manifest.load(path) for path in filter(None, [options.from_manifest])]
    _earlier_answers(model, options, earlier)
    calibrator = Calibrator(model, quantized_among(options.precisions))
    backend, feedback = inputs.platform.environment.backend, feedback_of(model, options, samples.profiles)
    validation, skipped = usable_for_validation(samples.validation, backend, samples.profiles)
    guards = Guards(model, inputs.comparer.metrics)
    decisions, inner = DecisionWatcher(model, guards), InnerRanges(model)

    def watch(tensors: Outputs) -> None:
        decisions.observe(tensors)
        inner.observe(tensors)
        if not samples.holdout:
            calibrator.observe(tensors)

    with open_observer(model, inputs.platform, inputs.settings) as observer:
        reference = make_reference(model, observer.run, samples.search, progress, watch, feedback)
        unseen = validation_reference(model, observer.run, validation, progress, feedback) if validation else None
        hard: list[Variant] = []
        if calibrator.seen and not observer.on_cpu:
            raise InputError("8-bit scales need the tensors of a run on the CPU, which this model does not allow.")
        if calibrator.seen and (holdout := samples.holdout):
            progress.stage("Calibrating", holdout.calibrating)
            hard = run_calibration(observer, holdout, calibrator, reference, feedback, options.headroom, progress)
        progress.stage("Derived samples")
        derived = [*hard, *range_variants(model, samples.search[0], options), *padded_variants(reference)]
        seen = observer.observe(reference, inputs.comparer, samples.profiles, also=derived)
        seen = with_real_text(model, seen, options)
        if unseen:
            require_judgeable(unseen, seen.comparer, validates=True)
        for variant in seen.reference.variants.values() if model.fused else ():
            if not variant.seconds:
                inner.observe({**variant.sample, **observer.run(variant.sample)})
        shapes = observed_shapes(observer.run, samples.timing)
    _require_ends_in_range(model, seen, options.headroom)
    traced = trace(model, shapes, lambda: samples.timing, options.custom_ops)
    _log_kinds(seen.comparer, reference)
    if backend == "emulate":
        seen = replace(seen, warnings=(*seen.warnings, *fused_caveats(model)))
    if tipping := next((variant for variant in hard if variant.kind == "fragile"), None):
        seen = replace(seen, warnings=(*seen.warnings, tipping_warning(tipping.label)))
    guarded = inner.held(options.headroom) | guards.held | refused_nodes(model)
    model = with_scales(model, recorded or scales_for(calibrator, options, inputs.given))
    if model.scales:
        require_same_at_raised_opset(model, reference, options)
    if FP16 in options.precisions:
        model = replace(model, clamp_to=clamp_with_room(model, seen.reference, seen.comparer, options))
    return Survey(
        replace(inputs, model=model).with_build(clamp_to=model.clamp_to),
        seen,
        unseen,
        skipped,
        traced,
        observer.on_cpu,
        decisions.held(),
        guarded,
        *_earlier_answers(model, options, earlier),
        guards.near_decisions() if model.scales else {},
        model.scales,
    )


def _log_kinds(comparer: Comparer, reference: Reference) -> None:
    for name, kind in comparer.kinds.items():
        words = [kind.describe()]
        if name in reference.batch.outputs and kind.kind != "labels":
            words.append("for each row of a batch")
        if comparer.metrics[name] == UNPADDED and (at := kind.positions):
            words.append(f"without what '{at.marker}' pads along axis {at.axis}")
        log.info("'%s' is judged as %s.", name, ", ".join(words))


def _require_ends_in_range(model: Model, seen: Observation, headroom: float) -> None:
    for name in model.fp16_io:
        if (top := seen.peak(name)) * headroom > FORMATS[FP16].largest:
            raise InputError(
                f"--fp16-io: '{name}' reaches {top:.3g}, and FP16 holds {FORMATS[FP16].largest:g}, with a --headroom "
                f"of {headroom:g}. Leave it out."
            )


def _earlier_answers(
    model: Model, options: Options, manifests: Sequence[Manifest]
) -> tuple[list[Assignment], Assignment | None]:
    """Returns the assignments of the manifests, and that of `--layer-precisions`."""
    seeds, listed = [], None
    for manifest in manifests:
        theirs = replay(with_scales(replace(model, scales=()), manifest.scales), manifest.exponents).model
        seeds.append(carry_over(from_layers(theirs, manifest.layers), theirs, model))
    if options.layer_precisions:
        listed = listed_assignment(model, read_layer_precisions(model, options.layer_precisions), options.precisions)
    return seeds, listed


def prepare(survey: Survey, deadline: Deadline, progress: Progress, ranges_only: bool = False) -> Setup:
    """With `ranges_only`, it is quick to set up and serves to find exponents, but TF32 is not checked."""
    inputs, seen, unseen = survey.inputs, survey.seen, survey.validation
    model, options, work = inputs.model, inputs.options, survey.traced.work(inputs.model)
    pinned, pinned_fp16 = resolve_pins(model, options.fp32, options.fp16)
    guarded = {**survey.decided, **seen.overflowing_beyond(model, options.headroom), **survey.guarded}
    kernels, screen, objection, warnings = inputs.platform.kernels, None, None, seen.warnings
    kernels = replace(kernels, tf32=kernels.tf32 and options.tf32 and any(n.kind is Kind.HEAVY for n in model.nodes))
    run_seconds = _run_seconds(survey, work)
    progress.stage("Emulator")
    if survey.on_cpu:
        references = [seen.reference, *filter(None, [unseen])]
        scorer = EmulatedScorer(model, references, seen.comparer, kernels, options, deadline, ranges_only)
        if not ranges_only:
            with deadline.limited(None):
                scorer, unjudged = judging_short_texts(scorer)
            warnings = (*warnings, *unjudged)
            with deadline.limited(_HARD_COPIES_SHARE):
                scorer = scorer.with_variants(with_hard_copies(scorer, run_seconds, progress))
        if kernels.tf32 and "tf32" not in options.model_fields_set and not ranges_only:
            with deadline.limited(None):
                objection = _objection_to_tf32(scorer, survey.decided)
        screen = Screen(scorer.with_tf32(False) if objection else scorer)
        guarded = _overflowing_sums(screen.scorer, options.accumulate) | guarded
    if objection:
        warnings = (*warnings, tf32_warning(objection))
        inputs, kernels = inputs.with_build(tf32=False), replace(kernels, tf32=False)
    held = {position: reason for position, reason in guarded.items() if not pinned_fp16[position]}
    held |= dict.fromkeys(np.flatnonzero(pinned).tolist(), Cause.PINNED())
    # With an engine, the card only sets where the cost model starts; measurements then correct it.
    seconds = roofline(model, work, inputs.platform.card, kernels)
    prices = seconds if options.objective == "qps" else share_prices(seconds.lowering, work)
    move = Move.of(model.all_fp32(), first := options.precisions[1], always_wide(model, first, options.accumulate))
    held |= {node.position: Cause.BEHIND_PLUGIN() for node in model.nodes if node.lock == Cause.BEHIND_PLUGIN()}
    problem = Problem(
        model,
        work,
        prices,
        seen.comparer.goals,
        options.precisions,
        options.accumulate,
        held,
        pinned_fp16,
        move,
        where_shapes_allow(model, work, first),
        run_seconds,
        survey.near_decisions,
    )
    earlier: list[tuple[Assignment, Origin]] = [(assignment, "manifest") for assignment in survey.seeds]
    reference = screen.scorer.reference if screen else seen.reference
    return Setup(survey, inputs, problem, seen.comparer, seconds, kernels, reference, unseen, screen, earlier, warnings)


def _run_seconds(survey: Survey, work: Work) -> float:
    """Returns about how long two cores take to emulate one sample."""
    model, reference = survey.inputs.model, survey.seen.reference
    # 8 bits pay at large batches, and so their QPS is often taken at shapes far beyond the samples'.
    size = _relative_size(reference.samples[: reference.given], survey.inputs.samples.timing) if model.scales else 1
    weights = sum(array.size for array in model.constants.values())
    arithmetic = cpu_seconds(work.multiply_adds, work.activations) * size + weights * 4e-10
    return float(max(reference.calls.values(), default=1) * (arithmetic + 2e-5 * work.calls.sum()) + 1e-3)


def _relative_size(samples: Sequence[Sample], timing: Sample) -> float:
    """Returns the largest sample's number of values, as a share of those in the sample that is timed."""
    *sizes, timed = (sum(array.size for array in sample.values()) for sample in (*samples, timing))
    return min(max(sizes) / (timed or 1), 1)


def _objection_to_tf32(scorer: EmulatedScorer, decided: Collection[int]) -> str | None:
    """TF32 rounds the operands of FP32 products as FP16 does, so keeping a product in FP32 may not be enough."""
    model = scorer.model
    if any(model.nodes[position].kind is Kind.HEAVY for position in decided):
        return "its rounding could flip a decision"
    scores = scorer.on(model.all_fp32(), range(len(scorer.reference.samples)))
    if scorer.comparer.goals.passes(scores):
        return None
    lowest = min(scores.lowest.values())
    return f"with it even FP32 misses the floor or its margins (similarity {lowest:.6g}, emulated)"


def _overflowing_sums(scorer: EmulatedScorer, accumulate: Accumulate) -> dict[int, Reason]:
    """Holds the nodes whose running sum overflows and cannot be wide. A result that overflows is localization's."""
    model, stressed = scorer.model, set(scorer.stressed[FP16])
    fitting = model.mask(position for position in scorer.large_sums if model.nodes[position].writes[0] not in stressed)
    nodes = fitting & (~model.can_widen | (accumulate == "fp16"))
    return overflow_reasons(Cause.SUM_OVERFLOW, scorer.large_sums, nodes, scorer.headroom)
