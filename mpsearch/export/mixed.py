"""Brings a manifest and its model together."""

import logging
from collections.abc import Sequence
from pathlib import Path

from mpsearch.export.manifest import Manifest
from mpsearch.model.graph import Model
from mpsearch.model.identity import identify
from mpsearch.model.layers import describe_difference, from_layers
from mpsearch.model.load import load_model
from mpsearch.records.errors import InputError, some
from mpsearch.records.formats import FP32, label
from mpsearch.records.manifest import ModelIdentity
from mpsearch.rewrite.mixed import write_mixed

log = logging.getLogger(__name__)


def with_plugins(manifest: Manifest, plugins: Sequence[Path]) -> Manifest:
    """The manifest with other paths for its plugin libraries, which a build server may keep elsewhere."""
    if not plugins:
        return manifest
    build = manifest.build.model_copy(update={"plugins": tuple(map(str, plugins))})
    return manifest.model_copy(update={"build": build})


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
    if unlisted := [name for name in model.saturated(assignment) if name not in listed]:
        log.warning(
            "Outside the %s range, and not in the manifest: %s. Run `mpsearch verify`.",
            label(*assignment.precisions),
            some(unlisted),
        )
    reasons = {layer.name: layer.reason for layer in manifest.layers if layer.precision is FP32 and layer.reason}
    write_mixed(model, assignment, path, reasons)
