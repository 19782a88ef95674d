"""The reference: true FP32 outputs for every sample, and how large each tensor gets."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from mpsearch.backends.onnxruntime.cpu import ExtremesSession, PlainSession
from mpsearch.backends.onnxruntime.missing import NO_KERNEL
from mpsearch.data.padding import Padding
from mpsearch.model.graph import Model
from mpsearch.model.inputs import input_specs
from mpsearch.model.magnitudes import peak
from mpsearch.observe.batches import Batch, find_batch
from mpsearch.observe.feedback import Feedback, Loop
from mpsearch.observe.provenance import ProvenanceReader
from mpsearch.records.errors import CandidateError, InputError, some
from mpsearch.records.formats import Floats, is_float
from mpsearch.records.measurement import TaskScore
from mpsearch.records.reasons import Cause
from mpsearch.records.signature import Outputs, Sample, Shape, Variant
from mpsearch.similarity.comparer import Comparer, Row, worst_of_calls
from mpsearch.similarity.metrics import BROKEN
from mpsearch.similarity.provenance import Provenance
from mpsearch.similarity.task import Task
from mpsearch.system.progress import Progress

Run = Callable[[Sample], Outputs]
Expected = tuple[Outputs, Provenance]
_MOST_KEPT_BYTES = 1 << 28
"""Loops whose outputs take more room are run again beside each candidate."""
_ARRAY_BYTES = 512
"""About what Python needs to keep an array, beside its values."""


class NoCpuReferenceError(InputError):
    """ONNX Runtime cannot load the model, though an engine might."""


@dataclass(frozen=True)
class Peak:
    magnitude: float
    sample: int
    on_samples: float
    """The largest magnitude without the variants."""


@dataclass(frozen=True)
class Reference:
    samples: Sequence[Sample]
    """The user's, then the variants. Of a loop, these are the inputs of its last call in FP32."""
    outputs: list[Outputs]
    peaks: dict[str, Peak]
    """The peaks of the float tensors outside bodies. There are none if the reference came from an engine."""
    provenances: list[Provenance]
    reader: ProvenanceReader
    padding: Padding
    batch: Batch = field(default_factory=Batch)
    variants: dict[int, Variant] = field(default_factory=dict)
    """The keys are sample indices."""
    shapes: dict[str, Shape] = field(default_factory=dict)
    """The largest size along each axis of the tensors that have a peak."""
    loops: dict[int, Loop] = field(default_factory=dict)
    """The calls that lead to each sample that has a fed-back state."""
    calls: dict[int, int] = field(default_factory=dict)
    """How many calls each of those loops makes."""
    expected_calls: dict[int, Callable[[], Iterator[Expected]]] = field(default_factory=dict)
    """For each of those loops, a function that yields what FP32 gives on every call."""
    unread_padding: frozenset[int] = frozenset()
    """The samples whose padded positions need only be finite."""
    _fp32_figures: dict[Task, Floats] = field(default_factory=dict, repr=False)

    @property
    def given(self) -> int:
        """How many of the samples are the user's."""
        return len(self.samples) - len(self.variants)

    @property
    def texts(self) -> int:
        """How many different texts the user's samples hold."""
        return self.padding.count_texts(self.samples[: self.given])

    @property
    def labels(self) -> dict[int, str]:
        return {index: variant.label for index, variant in self.variants.items()}

    def judge(self, comparer: Comparer, index: int, run: Run) -> tuple[Row, Outputs]:
        """Runs a candidate, and returns its scores and its outputs. Every call of a loop counts.

        The outputs of a loop are those of its last call, or of the first that is broken.
        """
        if index not in self.loops:
            return self.compare(comparer, index, actual := run(self.samples[index])), actual
        last: Outputs = {}

        def rows() -> Iterator[Row]:
            nonlocal last
            for (sample, last), expected in zip(self.loops[index].calls(run), self.expected_calls[index]()):  # noqa: B905
                yield (row := self._compare(comparer, sample, expected, last))
                if any(item is BROKEN for item in row.values()):
                    return

        return worst_of_calls(rows()), last

    def task_score(self, comparer: Comparer, results: Mapping[int, Outputs]) -> TaskScore | None:
        """Returns None without a task, or unless `results` has a candidate's outputs for all the user's samples."""
        if (task := comparer.task) is None or not results.keys() >= set(given := range(self.given)):
            return None
        samples = self.samples[: self.given]
        if task not in self._fp32_figures:
            self._fp32_figures[task] = task.figures(samples, self.outputs[: self.given])
        rows = (comparer.finite_row(self.outputs[index], results[index]) for index in given)
        usable = all(item.similarity for row in rows for item in row.values())
        figures = task.figures(samples, [results[index] for index in given]) if usable else None
        return task.score(self._fp32_figures[task], figures)

    def extra_seconds(self, indices: Iterable[int]) -> float:
        """How much longer than ordinary samples these take, by estimate."""
        return sum(self.variants[index].seconds for index in indices if index in self.variants)

    def loudest(self) -> int | None:
        """The user's sample on which the most tensors peak, of those that have no empty input.

        With no data, the samples of other ranges count as the user's.
        """
        counts = Counter(top.sample for top in self.peaks.values())
        ranges = (index for index, variant in self.variants.items() if variant.kind == "range")
        whole = (
            index
            for index in (*range(self.given), *ranges)
            if all(array.size for array in self.samples[index].values())
        )
        return max(whole, key=counts.__getitem__, default=None)

    def peak_samples(self, tensors: Iterable[str]) -> list[int]:
        """Returns the samples on which these tensors are largest, the most frequent first."""
        counts = Counter(self.peaks[name].sample for name in tensors if name in self.peaks)
        return [index for index, _ in counts.most_common()]

    def name(self, index: int) -> str:
        return f"a sample {self.variants[index].label}" if index in self.variants else f"sample {index}"

    def compare(self, comparer: Comparer, index: int, actual: Outputs) -> Row:
        if (variant := self.variants.get(index)) and variant.finite_only:
            return comparer.finite_row(self.outputs[index], actual)
        comparer = comparer.unpadded() if index in self.unread_padding else comparer
        row = self._compare(comparer, self.samples[index], (self.outputs[index], self.provenances[index]), actual)
        if variant and variant.weight != 1:
            return {name: item.times(variant.weight) for name, item in row.items()}
        return row

    def _compare(self, comparer: Comparer, sample: Sample, expected: Expected, actual: Outputs) -> Row:
        outputs, provenance = expected
        return comparer.row(sample, outputs, actual, provenance, self.padding.used_rows(sample), self.batch.outputs)


def inner_tensors(model: Model) -> list[str]:
    """The tensors that a run can return: those written outside bodies."""
    written = (name for node in model.nodes if node.owner is None and model.runs(node) for name in node.proto.output)
    return [name for name in written if model.dtypes.get(name, 0) > 0]


def open_cpu(model: Model, custom_ops: Sequence[Path]) -> Run:
    """Runs the model in FP32, returning every inner tensor too."""
    try:
        return PlainSession(model, custom_ops, inner_tensors(model)).run
    except CandidateError as error:
        custom = dict.fromkeys(node.op_type for node in model.nodes if node.lock == Cause.CUSTOM_OPERATOR())
        fix = (
            f"For {some(custom)}, pass --custom-ops LIBRARY, or --backend tensorrt --plugins LIBRARY." if custom else ""
        )
        if not fix and NO_KERNEL.search(str(error)):
            fix = "Only its CPU provider lacks that kernel. On a GPU, use --backend tensorrt or --backend cuda."
        raise NoCpuReferenceError(
            f"ONNX Runtime cannot load {model.path}: {error} {fix or 'Check it with onnx.checker, or export it again.'}"
        ) from None


def open_lean(model: Model, custom_ops: Sequence[Path]) -> Run:
    """Runs a sample whose activations do not all fit in memory, so most come back as their extremes."""
    return ExtremesSession(model, custom_ops, ProvenanceReader(model).needs).run


def open_outputs(model: Model, custom_ops: Sequence[Path]) -> Run:
    """Runs the model in FP32, and returns only what a comparison needs."""
    return PlainSession(model, custom_ops, dict.fromkeys([*model.compared, *ProvenanceReader(model).needs])).run


def run_checked(run: Run, sample: Sample, label: str) -> Outputs:
    try:
        return run(sample)
    except CandidateError as error:
        raise InputError(
            f"The FP32 model fails on {label}: {error} Check its shapes and values (--data, --shapes, --input-range)."
        ) from None


def make_reference(
    model: Model,
    run: Run,
    samples: Sequence[Sample],
    progress: Progress,
    watch: Callable[[Outputs], None] = lambda _: None,
    feedback: Feedback | None = None,
    stage: str = "Reference",
) -> Reference:
    """Holds one sample's activations at a time, and shows them to `watch`."""
    loops = dict(enumerate(feedback.loops(samples))) if feedback else {}
    progress.stage(stage, len(loops or samples))
    recorded, specs = list[Sample](), input_specs(model)
    reference = Reference(recorded, [], {}, [], ProvenanceReader(model), Padding(specs, samples), loops=loops)
    for index in range(len(loops or samples)):
        if index in loops:
            sample, tensors = _run_loop(model, reference, run, index)
        else:
            sample, tensors = samples[index], run_checked(run, samples[index], f"sample {index}")
        if index == len(samples):
            label = f"after {reference.calls[index]:,} calls with the same other inputs"
            reference.variants[index] = Variant(label, "steady", sample)
        recorded.append(sample)
        _record(model, reference, tensors := {**sample, **tensors})
        watch(tensors)
        del tensors
        progress.advance()
    _check_repeatable(model, run, reference)
    if loops:
        # The last call of a loop may have other shapes than its first.
        reference = replace(reference, padding=Padding(specs, recorded[: reference.given]))
    return replace(reference, batch=find_batch(model, run, recorded, reference.outputs))


def validation_reference(
    model: Model, run: Run, samples: Sequence[Sample], progress: Progress, feedback: Feedback | None
) -> Reference:
    return make_reference(model, run, samples, progress, feedback=feedback, stage="Reference for validation")


def _run_loop(model: Model, reference: Reference, run: Run, index: int) -> tuple[Sample, Outputs]:
    """Returns the last call. The ranges of all calls count, and their outputs are kept if they take little room."""
    loop, kept, room = reference.loops[index], list[Expected](), _MOST_KEPT_BYTES / len(reference.loops)
    try:
        for count, (sample, tensors) in enumerate(loop.calls(run), 1):
            reference.calls[index] = count
            _record_ranges(reference, {**sample, **tensors})
            room -= sum(tensors[name].nbytes + _ARRAY_BYTES for name in model.compared)
            # An engine, which gives no inner tensors, does not last until the candidates run.
            if room > 0 or tensors.keys() <= set(model.compared):
                kept.append(_expected(model, reference.reader, {**sample, **tensors}))
    except CandidateError as error:
        raise InputError(
            f"The FP32 model fails on call {reference.calls.get(index, 0) + 1} from sample {index}: {error} "
            "Check --feed-back, --steps and --max-shapes."
        ) from None

    def again() -> Iterator[Expected]:
        return (_expected(model, reference.reader, {**given, **found}) for given, found in loop.calls(run))

    reference.expected_calls[index] = kept.__iter__ if len(kept) == count else again
    return sample, tensors


def with_variant(model: Model, reference: Reference, variant: Variant, run: Run, comparer: Comparer) -> Reference:
    """The reference with one more sample. Raises CandidateError if it is no input for the FP32 model or the metric."""
    tensors, index = {**variant.sample, **run(variant.sample)}, len(reference.samples)
    for name in comparer.metrics:
        if _has_nan_or_inf(tensors[name]) and not any(_has_nan_or_inf(item[name]) for item in reference.outputs):
            raise CandidateError(f"'{name}' is not finite")
    grown = replace(
        reference,
        samples=[*reference.samples, variant.sample],
        outputs=[*reference.outputs],
        peaks=dict(reference.peaks),
        provenances=[*reference.provenances],
        variants=reference.variants | {index: variant},
        shapes=dict(reference.shapes),
        unread_padding=reference.unread_padding | {index} if variant.short_text else reference.unread_padding,
    )
    _record(model, grown, tensors)
    try:
        scores = comparer.scores({0: grown.compare(comparer, index, grown.outputs[index])})
    except InputError as error:
        raise CandidateError(str(error)) from None
    if not comparer.goals.passes(scores):
        raise CandidateError("the metric fails even FP32's own outputs")
    # Where a whole row is masked, everything is at the mask's value by design, and needs no headroom.
    # Shifted copies join when the emulator has already been opened for these peaks.
    return replace(grown, peaks=reference.peaks) if variant.kind in ("empty row", "shifted") else grown


def _has_nan_or_inf(values: np.ndarray) -> bool:
    return is_float(values.dtype) and not np.isfinite(values).all()


def _record_ranges(reference: Reference, tensors: Outputs) -> None:
    index, peaks = len(reference.outputs), reference.peaks
    for name, values in tensors.items():
        if is_float(values.dtype) and (largest := peak(values)) > (peaks[name].magnitude if name in peaks else -1):
            before = peaks[name].on_samples if name in peaks else 0.0
            peaks[name] = Peak(largest, index, before if index in reference.variants else largest)
    for name in tensors.keys() & peaks.keys():
        shape = tensors[name].shape
        known = reference.shapes.get(name, shape)
        reference.shapes[name] = tuple(map(max, shape, known)) if len(known) == len(shape) else shape


def _record(model: Model, reference: Reference, tensors: Outputs) -> None:
    """Appends what is kept of the next sample's tensors."""
    _record_ranges(reference, tensors)
    outputs, provenance = _expected(model, reference.reader, tensors)
    reference.outputs.append(outputs)
    reference.provenances.append(provenance)


def _expected(model: Model, reader: ProvenanceReader, tensors: Outputs) -> Expected:
    return {name: tensors[name].copy() for name in model.compared}, reader.read(tensors)


def observed_shapes(run: Run, sample: Sample) -> dict[str, Shape]:
    tensors = {**sample, **run_checked(run, sample, "the opt shapes")}
    return {name: values.shape for name, values in tensors.items()}


def _check_repeatable(model: Model, run: Run, reference: Reference) -> None:
    for attempt in range(8 if model.random else 1):
        index = attempt % len(reference.samples)
        again = run_checked(run, reference.samples[index], f"sample {index}")
        for name, first in reference.outputs[index].items():
            if not is_same(first, again[name]):
                raise InputError(
                    f"The FP32 output '{name}' of {model.path} differs between two runs, so FP16 cannot be compared "
                    "with it. Export the model in eval mode, and at opset 10 or later if it has random operators."
                )


def is_same(first: np.ndarray, second: np.ndarray) -> bool:
    """Parallel reductions may differ in the last bits."""
    if first.shape != second.shape or not is_float(first.dtype):
        return np.array_equal(first, second)
    return np.allclose(first, second, rtol=0, atol=1e-5 * peak(first), equal_nan=True)
