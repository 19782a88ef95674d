"""`mpsearch apply`: a manifest and its model give the mixed model."""

import logging
from pathlib import Path

from mpsearch.model.graph import Model
from mpsearch.model.load import GivenModel, as_file
from mpsearch.model.protos import checker_complaint
from mpsearch.records.errors import InputError, brief
from mpsearch.store.folder import refuse_overwrite
from mpsearch.store.manifest import GivenManifest, GivenPath, load_to_ship, write_model
from mpsearch.system.files import staged

log = logging.getLogger(__name__)


def apply(
    manifest: GivenManifest,
    model: GivenModel,
    output: GivenPath,
    *,
    allow_new_weights: bool = False,
    allow_failed: bool = False,
) -> Path:
    """Writes `model` with the manifest's precisions to `output`, and returns that path.

    Raises InputError for another model than the manifest's; `allow_new_weights` admits one of the same structure.
    It raises one for a manifest that has failed too, unless you `allow_failed`.
    """
    path = Path(output)
    with as_file(model) as file:
        manifest, loaded, _, files = load_to_ship(manifest, file, allow_new_weights, allow_failed)
        refuse_overwrite([path, Path(f"{path}.data")], files)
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
