"""Prepares a search: the reference, the work and cost of each node, and what is pinned or guarded."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mpsearch.analysis.decisions import DecisionWatcher
from mpsearch.analysis.examiner import Examiner
from mpsearch.analysis.guards import Guards
from mpsearch.analysis.problem import Problem
from mpsearch.analysis.reference import Reference, make_reference, observed_shapes
from mpsearch.backends.cards import find_card
from mpsearch.backends.choice import Selection
from mpsearch.backends.cost import Cost, roofline, share_cost
from mpsearch.backends.refusals import refused_nodes
from mpsearch.backends.runtime import RuntimeSettings
from mpsearch.data.samples import Samples
from mpsearch.model.graph import Model
from mpsearch.model.layers import from_layers
from mpsearch.model.pins import resolve_pins
from mpsearch.model.work import measure_work
from mpsearch.pipeline.bench import reference_source
from mpsearch.pipeline.observation import Observer
from mpsearch.records.assignment import Mask, Precision
from mpsearch.records.errors import InputError
from mpsearch.records.findings import Profile
from mpsearch.records.front import Origin
from mpsearch.records.manifest import Manifest
from mpsearch.records.options import Options
from mpsearch.records.progress import Progress
from mpsearch.records.signature import Sample
from mpsearch.similarity import Comparer


@dataclass(frozen=True)
class Setup:
    problem: Problem
    comparer: Comparer
    roofline: Cost
    reference: Reference
    validation: Reference | None
    examiner: Examiner | None
    """None if the model does not run on the CPU."""
    earlier: Sequence[tuple[Mask, Origin]]
    """The answers of other searches, which this one tries too."""
    warnings: tuple[str, ...]
    """What the samples and their variants do not cover."""

    def profile(self) -> Profile:
        seen, work = self.reference.peaks, self.problem.work
        peaks = [
            max((seen[n].magnitude for n in node.writes if n in seen), default=0.0) for node in self.problem.model.nodes
        ]
        return Profile(multiply_adds=work.multiply_adds, activations=work.activations, peaks=np.array(peaks))


def require_something_to_search(model: Model) -> None:
    if any(node.flexible and node.op_type not in ("Cast", "Identity") for node in model.nodes):
        return
    if any(node.fixed is Precision.FP16 for node in model.nodes):
        raise InputError(f"{model.path} is already all FP16, so there is nothing to search. Give the FP32 original.")
    if not model.flexible.any():
        raise InputError(f"{model.path} has no FP32 node that can run in FP16, so there is nothing to search.")


def prepare(
    model: Model,
    samples: Samples,
    validation: Sequence[Sample],
    comparer: Comparer,
    selection: Selection,
    settings: RuntimeSettings,
    options: Options,
    progress: Progress,
) -> Setup:
    pinned, forced = resolve_pins(model, options.fp32, options.fp16)
    earlier = [from_layers(model, Manifest.load(path).layers).fp16 for path in filter(None, [options.from_manifest])]
    guards = Guards(model, comparer.metrics)
    decisions = DecisionWatcher(model, guards)
    with reference_source(model, selection, settings) as (run, on_cpu):
        reference = make_reference(model, run, samples.search, progress, decisions.observe)
        unseen = make_reference(model, run, validation, progress) if validation else None
        seen = Observer(model, run, on_cpu, options.custom_ops).observe(
            reference, comparer, samples.shapes, headroom=options.headroom, pad=True
        )
        work = measure_work(model, observed_shapes(run, samples.timing))
    del run
    reference, comparer = seen.reference, seen.comparer
    guarded = decisions.held() | seen.held | guards.held | refused_nodes(model)
    held = {position: reason for position, reason in guarded.items() if not forced[position]}
    held |= dict.fromkeys(np.flatnonzero(pinned).tolist(), "pinned by --fp32")
    # With an engine, the card only sets where the cost model starts; measurements then correct it.
    seconds = roofline(model, work, find_card(options.gpu), options.tf32)
    cost = seconds if options.objective == "qps" else share_cost(model, work)
    progress.stage("Emulator")
    examiner = Examiner(model, reference, comparer, options.headroom, options.custom_ops) if on_cpu else None
    return Setup(
        Problem(model, work, cost, comparer.goals, held, forced),
        comparer,
        seconds,
        reference,
        unseen,
        examiner,
        [(fp16, "manifest") for fp16 in earlier],
        seen.warnings,
    )
