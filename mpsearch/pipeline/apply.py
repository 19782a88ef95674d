"""`mpsearch apply`: a manifest and its model give the mixed model."""

import logging
import os
from pathlib import Path

from mpsearch.model.graph import Model
from mpsearch.model.identity import identify
from mpsearch.model.layers import describe_difference, from_layers
from mpsearch.model.load import load_model
from mpsearch.model.rewrite import write_mixed
from mpsearch.model.validity import checker_complaint
from mpsearch.pipeline.overwrite import refuse_overwrite
from mpsearch.records.assignment import Precision
from mpsearch.records.errors import InputError, brief, some
from mpsearch.records.files import staged
from mpsearch.records.manifest import Manifest, ModelIdentity

log = logging.getLogger(__name__)


def apply(
    manifest: Manifest | str | os.PathLike[str],
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    allow_new_weights: bool = False,
) -> Path:
    """Writes `model` with the manifest's precisions to `output`, and returns that path.

    Raises InputError for another model than the manifest's; `allow_new_weights` admits one of the same structure.
    """
    inputs = [] if isinstance(manifest, Manifest) else [Path(manifest)]
    manifest = manifest if isinstance(manifest, Manifest) else Manifest.load(manifest)
    loaded, _ = load_matching(manifest, Path(model), allow_new_weights)
    path = Path(output)
    refuse_overwrite([path, Path(f"{path}.data")], [*inputs, *loaded.files])
    with staged(path.parent) as staging:
        write_model(loaded, manifest, staging / path.name)
        _require_valid(loaded, staging / path.name)
    return path


def _require_valid(model: Model, mixed: Path) -> None:
    if complaint := checker_complaint(mixed):
        cause = brief(Exception(complaint), 300)
        if not checker_complaint(model.path):
            raise InputError(f"onnx.checker refuses the mixed model: {cause} Set that layer to fp32 in the manifest.")
        log.warning("onnx.checker refuses the original model, and the mixed one too: %s", cause)


def load_matching(manifest: Manifest, path: Path, allow_new_weights: bool) -> tuple[Model, ModelIdentity]:
    model = load_model(path)
    found, wanted = identify(model), manifest.model
    if found.sha256 != wanted.sha256:
        retrained = found.structure_sha256 == wanted.structure_sha256
        if not (retrained and allow_new_weights):
            fix = "If it was retrained, pass --allow-new-weights." if retrained else f"It was made for {wanted.file}."
            difference = describe_difference(model, found, wanted, manifest.layers)
            raise InputError(f"{path} is not the manifest's model: {difference}. {fix}")
        log.warning("%s has new weights, so the manifest's figures do not hold for it. Run `mpsearch verify`.", path)
    return model, found


def write_model(model: Model, manifest: Manifest, path: Path) -> None:
    assignment = from_layers(model, manifest.layers)
    listed = {*manifest.saturated_constants, *manifest.underflowing_constants}
    if unlisted := [name for name in model.saturated(assignment.fp16) if name not in listed]:
        log.warning("Outside the FP16 range, and not in the manifest: %s. Run `mpsearch verify`.", some(unlisted))
    reasons = {
        layer.name: layer.reason for layer in manifest.layers if layer.precision is Precision.FP32 and layer.reason
    }
    write_mixed(model, assignment, path, reasons)
