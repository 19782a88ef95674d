"""`--simplify`: runs onnxslim, and accepts its model only if the outputs stay the same."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx

from mpsearch.backends.onnxruntime.cpu import PlainSession
from mpsearch.model import weights
from mpsearch.model.ends import with_ends_of
from mpsearch.model.graph import Model
from mpsearch.model.load import load_model
from mpsearch.observe.reference import run_checked
from mpsearch.records.errors import CandidateError, InputError, brief
from mpsearch.records.options import Options
from mpsearch.records.signature import CaseInput
from mpsearch.rewrite.mixed import write_mixed
from mpsearch.similarity.metrics import compare
from mpsearch.store.folder import SIMPLIFIED, SIMPLIFIED_FILES, OutputFolder

_SAME = 1 - 1e-4
"""Folding constants reorders FP32 arithmetic, but by far less than FP16 would."""
log = logging.getLogger(__name__)


def simplify(model: Model, samples: Sequence[CaseInput], options: Options, folder: OutputFolder) -> Model:
    """Writes the simplified model into `folder`, unless an earlier run did, and loads it from there."""
    path = folder.path / SIMPLIFIED
    if model.tail:
        raise InputError(f"--simplify cannot be checked, since '{model.tail.plugins[0]}' does not run here. Drop it.")
    with folder.exclusive():
        folder.check_ours(SIMPLIFIED_FILES)
        if not path.exists():
            with folder.publishing(SIMPLIFIED_FILES) as staging:
                _slim(model, staging / SIMPLIFIED)
                _check_same(model, load_model(staging / SIMPLIFIED), samples, options)
    simplified = with_ends_of(load_model(path), model)
    log.info(
        "Simplified from %d to %d nodes. The manifest belongs to %s.", len(model.nodes), len(simplified.nodes), path
    )
    return simplified


def _slim(model: Model, path: Path) -> None:
    import onnxslim

    # The normalised model, because onnxslim cannot take unsorted nodes, and reads links that the loader has checked.
    write_mixed(replace(model, fp16_io=()), model.all_fp32(), path)
    original = onnx.load(path)
    path.with_name(f"{path.name}.data").unlink(missing_ok=True)
    try:
        slim = onnxslim.slim(original)
    except Exception as error:
        raise InputError(f"onnxslim cannot simplify {model.path}: {brief(error)}. Run without --simplify.") from None
    slim.doc_string = slim.doc_string or model.proto.doc_string
    if not slim.metadata_props:
        slim.metadata_props.extend(model.proto.metadata_props)
    large = sum(len(tensor.raw_data) for tensor in slim.graph.initializer) > weights.INLINE_BYTES
    onnx.save(slim, path, save_as_external_data=large, location=f"{path.name}.data")


def _check_same(model: Model, simplified: Model, samples: Sequence[CaseInput], options: Options) -> None:
    try:
        before, after = (PlainSession(item, options.custom_ops) for item in (model, simplified))
        for given in samples:
            expected, actual = run_checked(before.run, given.sample, given.name), after.run(given.sample)
            for name in model.outputs:
                if name not in actual or compare("l2", expected[name], actual[name], options).similarity < _SAME:
                    raise CandidateError(f"'{name}' differs on {given.name}")
    except CandidateError as error:
        raise InputError(
            f"The simplified model cannot be shown to equal the original: {error}. Drop --simplify."
        ) from None
