"""A manifest as arguments of trtexec, quoted for a POSIX shell."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from mpsearch.export.manifest import Manifest
from mpsearch.records.errors import some
from mpsearch.records.formats import FP16, label
from mpsearch.records.manifest import BuildSettings, Layer
from mpsearch.records.signature import show_shape


@dataclass(frozen=True)
class Arguments:
    words: list[str]
    problems: list[str]
    """What trtexec cannot be told. The words then build something other than the manifest."""
    cautions: Sequence[str] = ()

    def __str__(self) -> str:
        return shlex.join(self.words)


def strongly_typed(manifest: Manifest, mixed: str) -> Arguments:
    words, problems = _build_words(manifest.build)
    if any(layer.op_type == "Attention" for layer in manifest.layers):
        words.append("--decomposableAttentions=*")
    return Arguments([f"--onnx={mixed}", "--stronglyTyped", *words], problems)


def weakly_typed(manifest: Manifest, original: str) -> Arguments:
    """Returns the arguments for trtexec 8.4 to 10.x, which ignores a layer name that it does not find."""
    words, problems = _build_words(manifest.build)
    kept = [layer for layer in manifest.layers if layer.precision is not FP16 or layer.accumulator]
    problems += [f"layer '{layer.name}' must be FP32, but {why}" for layer in kept if (why := _unwritable(layer))]
    clamped = some(manifest.saturated_constants)
    cautions = [f"mixed.onnx clamps {clamped}; a weakly typed build rounds by its own rule"] if clamped else []
    if any(layer.accumulator for layer in kept):
        cautions.append("layers with an FP32 accumulator are given as FP32 here, so the manifest's QPS does not hold")
    if others := label(*dict.fromkeys(layer.precision for layer in kept if layer.precision is not FP16)):
        cautions.append(f"the {others} layers are given as FP32 here, so the manifest's QPS does not hold")
    head = [f"--onnx={original}"]
    if len(kept) < len(manifest.layers):
        head.append("--fp16")
        if writable := [layer for layer in kept if not _unwritable(layer)]:
            precisions = ",".join(f"{layer.name}:fp32" for layer in writable)
            # An output type on a layer that writes integers or booleans is an error.
            outputs = ",".join(f"{layer.name}:fp32" for layer in writable if layer.float_output)
            head += ["--precisionConstraints=obey", f"--layerPrecisions={precisions}"]
            head += [f"--layerOutputTypes={outputs}"] if outputs else []
    return Arguments([*head, *words], problems, cautions)


def _unwritable(layer: Layer) -> str | None:
    if layer.generated_name:
        return "it has no name of its own in the original model"
    if set(layer.name) & set(",'*"):
        return "trtexec cannot read a name with , ' or *"
    return None


def _build_words(build: BuildSettings) -> tuple[list[str], list[str]]:
    dynamic = {name: shapes for name, shapes in build.shapes.items() if name in build.dynamic_inputs}
    unwritable = [name for name in dynamic if set(name) & set(",'")]
    problems = [f"trtexec cannot read the input name '{name}', so its shapes are not set" for name in unwritable]
    words = []
    for bound in ("min", "opt", "max"):
        entries = [
            f"{name}:{show_shape(getattr(item, bound))}" for name, item in dynamic.items() if name not in unwritable
        ]
        words += [f"--{bound}Shapes={','.join(entries)}"] if entries else []
    words += [] if build.tf32 else ["--noTF32"]
    words += [] if build.workspace is None else [f"--memPoolSize=workspace:{build.workspace}"]
    words += [] if build.optimization_level is None else [f"--builderOptimizationLevel={build.optimization_level}"]
    return [*words, *(f"--staticPlugins={path}" for path in build.plugins)], problems
