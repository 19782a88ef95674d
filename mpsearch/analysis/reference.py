"""The reference: true FP32 outputs for every sample, and how large each tensor gets."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mpsearch.backends.cpu import PlainSession
from mpsearch.model.graph import Model
from mpsearch.model.kinds import RANDOM
from mpsearch.model.rounding import peak
from mpsearch.records.errors import CandidateError, InputError, some
from mpsearch.records.progress import Progress
from mpsearch.records.signature import Outputs, Sample, Shape

Run = Callable[[Sample], Outputs]
log = logging.getLogger(__name__)


class NoCpuReferenceError(InputError):
    """ONNX Runtime cannot load the model, though an engine might."""


@dataclass(frozen=True)
class Peak:
    magnitude: float
    sample: int


@dataclass(frozen=True)
class Reference:
    samples: Sequence[Sample]
    outputs: list[Outputs]
    peaks: dict[str, Peak]
    """Of the float tensors outside bodies; empty if the reference came from an engine."""


def inner_tensors(model: Model) -> list[str]:
    """The tensors that a run can return: those written outside bodies."""
    written = (name for node in model.nodes if node.owner is None for name in node.proto.output)
    return [name for name in written if model.dtypes.get(name, 0) > 0]


def open_cpu(model: Model, custom_ops: Sequence[Path]) -> Run:
    """Runs the model in FP32, returning every inner tensor too."""
    try:
        return PlainSession(model, custom_ops, inner_tensors(model)).run
    except CandidateError as error:
        custom = dict.fromkeys(node.op_type for node in model.nodes if node.lock == "custom operator")
        fix = (
            f"For {some(custom)}, pass --custom-ops LIBRARY, or --backend tensorrt --plugins LIBRARY." if custom else ""
        )
        raise NoCpuReferenceError(
            f"ONNX Runtime cannot load {model.path}: {error} {fix or 'Check it with onnx.checker, or export it again.'}"
        ) from None


def run_checked(run: Run, sample: Sample, label: str) -> Outputs:
    try:
        return run(sample)
    except CandidateError as error:
        raise InputError(
            f"The FP32 model fails on {label}: {error} Check its shapes and values (--data, --shapes, --input-range)."
        ) from None


def make_reference(model: Model, run: Run, samples: Sequence[Sample], progress: Progress) -> Reference:
    """Holds one sample's activations at a time."""
    progress.stage("Reference", len(samples))
    outputs, peaks = [], dict[str, Peak]()
    for index, sample in enumerate(samples):
        tensors = {**sample, **run_checked(run, sample, f"sample {index}")}
        outputs.append({name: tensors[name].copy() for name in model.outputs})
        for name, values in tensors.items():
            if values.dtype.kind == "f" and (largest := peak(values)) > (
                peaks[name].magnitude if name in peaks else -1
            ):
                peaks[name] = Peak(largest, index)
        del tensors
        progress.advance()
    reference = Reference(samples, outputs, peaks)
    _check_repeatable(model, run, reference)
    _check_finite(reference)
    return reference


def observed_shapes(run: Run, sample: Sample) -> dict[str, Shape]:
    tensors = {**sample, **run_checked(run, sample, "the opt shapes")}
    return {name: values.shape for name, values in tensors.items()}


def _check_repeatable(model: Model, run: Run, reference: Reference) -> None:
    random = [f"'{node.name}' ({node.op_type})" for node in model.nodes if node.op_type in RANDOM]
    for attempt in range(8 if random else 1):
        index = attempt % len(reference.samples)
        again = run_checked(run, reference.samples[index], f"sample {index}")
        for name, first in reference.outputs[index].items():
            if not _same(first, again[name]):
                cause = f"it has the random operators {some(random)}" if random else "is it in training mode?"
                raise InputError(
                    f"The FP32 output '{name}' of {model.path} differs between two runs ({cause}), so FP16 cannot be "
                    "compared with it. Export the model in eval mode, with any noise as an input."
                )
    if random:
        log.warning("The model has the random operators %s, but they do not change these outputs.", some(random))


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    """Parallel reductions may differ in the last bits."""
    if first.shape != second.shape or first.dtype.kind != "f":
        return np.array_equal(first, second)
    return np.allclose(first, second, rtol=0, atol=1e-5 * peak(first), equal_nan=True)


def _check_finite(reference: Reference) -> None:
    for name in reference.outputs[0]:
        arrays = [outputs[name] for outputs in reference.outputs if outputs[name].dtype.kind == "f"]
        if any(np.isnan(array).any() for array in arrays):
            if not any(np.isfinite(array).any() for array in arrays):
                raise InputError(
                    f"The FP32 output '{name}' is NaN on every sample, so there is nothing to compare with. "
                    "Give inputs that the model can take (--data, --input-range)."
                )
            log.warning("The FP32 output '%s' holds NaN on some samples; those elements are not compared.", name)
