"""Reads a `--layerPrecisions` list of trtexec 8.4 to 10.x."""

import fnmatch
import logging
import re
from collections.abc import Sequence

from mpsearch.model.graph import Model, Node
from mpsearch.records.assignment import Assignment
from mpsearch.records.errors import InputError, some
from mpsearch.records.formats import FORMATS, FP16, FP32, QUANTIZED, Precision
from mpsearch.records.options import Options

_FLAG = "--layer-precisions"
_NOT_FLOATS = ("int32", "int64", "uint8", "bool")
log = logging.getLogger(__name__)


def read_layer_precisions(model: Model, texts: Sequence[str]) -> dict[int, Precision]:
    """Returns the format of each flexible node that the list sets, by position. An exact name beats a pattern.

    `*:fp16` sets none, since it only says what `--fp16` allowed anyway.
    """
    entries = {}
    for entry in (part for text in texts for part in text.strip().removeprefix("--layerPrecisions=").split(",")):
        name, colon, precision = (part.strip(" \n'\"") for part in entry.rpartition(":"))
        if entry.strip() and not (colon and precision.lower() in (*FORMATS, *_NOT_FLOATS)):
            raise InputError(f"{_FLAG}: cannot read '{entry}'. Write NAME:fp32, NAME:fp16 and so on, with commas.")
        if precision.lower() in FORMATS and (name, precision.lower()) != ("*", FP16):
            entries[name] = Precision(precision.lower())
    nodes = {
        name: _nodes_named(model, name) for name in sorted(entries, key=lambda name: (name != "*", "*" not in name))
    }
    if (unknown := [name for name in nodes if not nodes[name]]) and len(unknown) == len(nodes):
        raise InputError(f"{_FLAG} names no node of {model.path}: {some(unknown)}. `mpsearch inspect` lists nodes.")
    if unknown:
        log.warning("%s: the model has no node for %s. trtexec ignored such names too.", _FLAG, some(unknown))
    return {node.position: entries[name] for name in nodes for node in nodes[name] if node.flexible}


def _nodes_named(model: Model, name: str) -> list[Node]:
    """TensorRT's parser names the further layers of a node `name_0`, `name_1` and so on."""
    for known in (name, re.sub(r"_\d+$", "", name)):
        if known in model.by_name and (known == name or known != model.by_name[known].op_type):
            return [model.by_name[known]]
    return [node for node in model.nodes if "*" in name and fnmatch.fnmatchcase(node.name, name)]


def listed_assignment(model: Model, listed: dict[int, Precision], precisions: Sequence[Precision]) -> Assignment:
    """Returns the assignment with the listed formats, and FP16 elsewhere."""
    assignment = Assignment.of(model.flexible & ~model.mask(listed))
    for precision in {FP16, *listed.values()} - {FP32}:
        if precision not in precisions:
            raise InputError(f"{_FLAG} needs {precision}, which --precisions leaves out. Add it there.")
        nodes = model.mask(position for position in listed if listed[position] is precision)
        if precision in QUANTIZED:
            # A listed node that reads no pair, such as an activation, runs in the kernel of one that does.
            assignment = assignment.with_precision(nodes, FP16).with_pairs(
                nodes & model.supporting(precision), precision
            )
        else:
            assignment = assignment.with_precision(nodes & model.supporting(precision), precision)
    return assignment


def with_listed_pins(model: Model, options: Options) -> Options:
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
