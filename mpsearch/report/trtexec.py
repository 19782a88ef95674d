"""A manifest as arguments of trtexec, quoted for a POSIX shell."""

import mmap
import shlex
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from mpsearch.backends.isolation.parent import Child, ChildSpec
from mpsearch.backends.isolation.runtime import TENSORRT_PARSER, RuntimeSettings
from mpsearch.backends.tensorrt.parser import CREATOR_SYMBOLS
from mpsearch.data.calibration_cache import to_cache
from mpsearch.data.profiles import BOUNDS, corner_of
from mpsearch.records.errors import InputError, MpsearchError, some
from mpsearch.records.formats import FP16, INT8, label
from mpsearch.records.manifest import BuildSettings, Layer
from mpsearch.records.signature import show_shape
from mpsearch.store.manifest import Manifest

_EXPANDED = """Attention Celu Clip ConvTranspose Gemm GroupNormalization GRU HardSwish InstanceNormalization
    LayerNormalization LogSoftmax LpNormalization LpPool LSTM Max Mean MeanVarianceNormalization Min Mish Mod ReduceL1
    ReduceL2 ReduceLogSum ReduceLogSumExp ReduceSumSquare RMSNormalization RNN RotaryEmbedding Shrink Sum Swish"""
"""Op types that TensorRT's parser may turn into several layers that compute."""


@dataclass(frozen=True)
class Arguments:
    words: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """What trtexec cannot be told. The words then build something other than the manifest."""
    cautions: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return shlex.join(self.words)


def strongly_typed(manifest: Manifest, mixed: str, plugins: Sequence[Path] = ()) -> Arguments:
    arguments = Arguments([f"--onnx={mixed}", "--stronglyTyped"])
    _add_build(arguments, manifest.build, plugins, "--staticPlugins")
    if any(layer.op_type == "Attention" for layer in manifest.layers):
        arguments.words.append("--decomposableAttentions=*")
    return arguments


def weakly_typed(manifest: Manifest, original: str, plugins: Sequence[Path] = ()) -> Arguments:
    """Returns the arguments for trtexec 8.4 to 10.x, which ignores a layer name that it does not find."""
    arguments = Arguments([f"--onnx={original}"])
    kept = [layer for layer in manifest.original_layers if layer.precision is not FP16 or layer.accumulator]
    if manifest.exponents or manifest.centred:
        arguments.problems.append(
            "the manifest rescales the model, and trtexec reads the original, whose values do not fit these "
            "precisions. Use --format trtexec, or search with --no-rescale"
        )
    if manifest.used_scales:
        arguments.problems.append("8-bit layers need the Q/DQ pairs of mixed.onnx. Use --format trtexec")
    if ends := some(manifest.build.fp16_io):
        arguments.problems.append(f"{ends} must be FP16, and are FP32 in the original. Use --format trtexec")
    if clamped := some(manifest.saturated_constants):
        arguments.cautions.append(f"mixed.onnx clamps {clamped}; a weakly typed build rounds by its own rule")
    if any(layer.accumulator for layer in kept):
        arguments.cautions.append(_given_as_fp32("layers with an FP32 accumulator"))
    if others := label(*dict.fromkeys(layer.precision for layer in kept if layer.precision is not FP16)):
        arguments.cautions.append(_given_as_fp32(f"the {others} layers"))
    if len(kept) < len(manifest.original_layers):
        arguments.words.append("--fp16")
        arguments.problems.extend(f"layer '{x.name}' must be FP32, but {why}" for x in kept if (why := _unwritable(x)))
        if writable := [layer for layer in kept if not _unwritable(layer)]:
            settings = RuntimeSettings(manifest.build, plugins=tuple(plugins))
            _add_pins(arguments, writable, _parsed_names(arguments, writable, settings, Path(original)))
    _add_build(arguments, manifest.build, plugins, "--plugins")
    newer = [word.partition("=")[0] for word in arguments.words if word.startswith(("--builderOpt", "--dynamicPl"))]
    arguments.cautions.extend(f"{flag} needs trtexec 8.6 or newer" for flag in dict.fromkeys(newer))
    return arguments


def _given_as_fp32(layers: str) -> str:
    return f"{layers} are given as FP32 here, so the manifest's QPS does not hold"


def _unwritable(layer: Layer) -> str | None:
    if layer.generated_name:
        return "it has no name of its own in the original model"
    if set(layer.name) & set(",'*"):
        return "trtexec cannot read a name with , ' or *"
    return None


def _parsed_names(
    arguments: Arguments, layers: Sequence[Layer], settings: RuntimeSettings, original: Path
) -> Mapping[str, list[str]]:
    """Asks the installed parser for the layers of each node, since it numbers them with a counter of its own."""
    if not (expanded := [layer.name for layer in layers if layer.op_type in _EXPANDED.split()]):
        return {}
    names: dict[str, list[str]] = {}
    why = f"{original} is not here (--onnx)"
    if original.is_file():
        with closing(Child(ChildSpec(TENSORRT_PARSER, settings))) as child:
            try:
                names, version = child.request("runtime", "layer_names", original), child.request("runtime", "version")
                why = f"TensorRT {version} does not tell"
            except MpsearchError as error:
                why = f"TensorRT is not usable here: {str(error).removesuffix('.')}"
    if unknown := [name for name in expanded if name not in names]:
        arguments.problems.append(
            f"TensorRT may expand {some(unknown)} into several layers, of which only the first is pinned. "
            f"Only its parser knows the others' names, and {why}"
        )
    if several := [name for name in expanded if len(names.get(name, ())) > 1]:
        arguments.cautions.append(
            f"the layers of {some(several)} are named as TensorRT {version} names them. Another version's trtexec "
            "may ignore those names and use FP16, so export where its own Python package is installed"
        )
    return names


def _add_pins(arguments: Arguments, layers: Sequence[Layer], parsed: Mapping[str, list[str]]) -> None:
    precisions = [name for layer in layers for name in dict.fromkeys([layer.name, *parsed.get(layer.name, ())])]
    # An output type on a layer that writes integers or booleans is an error.
    outputs = [name for layer in layers for name in parsed.get(layer.name, [layer.name] * layer.float_output)]
    arguments.words.append("--precisionConstraints=obey")
    for flag, names in (("--layerPrecisions", precisions), ("--layerOutputTypes", outputs)):
        arguments.words.extend([f"{flag}={','.join(f'{name}:fp32' for name in names)}"] if names else [])


def _add_build(arguments: Arguments, build: BuildSettings, plugins: Sequence[Path], static_plugin_flag: str) -> None:
    _add_shapes(arguments, build)
    words = arguments.words
    words += [] if build.tf32 else ["--noTF32"]
    words += [] if build.workspace is None else [f"--memPoolSize=workspace:{build.workspace}"]
    words += [] if build.optimization_level is None else [f"--builderOptimizationLevel={build.optimization_level}"]
    for path in plugins:
        try:
            dynamic = _has_creators(path)
        except (OSError, ValueError):
            dynamic = False
            arguments.cautions.append(f"{path} cannot be read here; if it exports getCreators, use --dynamicPlugins")
        words.append(f"{'--dynamicPlugins' if dynamic else static_plugin_flag}={path}")


def _has_creators(library: Path) -> bool:
    """Looks for the symbol's name, because loading the library would run its code."""
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return any(content.find(b"\0%s\0" % symbol.encode()) >= 0 for symbol in CREATOR_SYMBOLS)


def _add_shapes(arguments: Arguments, build: BuildSettings) -> None:
    """trtexec takes the values of a shape tensor where it takes another input's shape."""
    values = {name: item for name, item in build.integer_inputs.items() if name in (build.shape_inputs or ())}
    if build.shape_inputs is None and build.integer_inputs:
        arguments.cautions.append(
            f"this manifest does not say whether {some(build.integer_inputs)} set a shape. If one does, add its values "
            "from build.integer_inputs to the shapes, or trtexec takes them as 1"
        )
    names = list(dict.fromkeys([*(name for name in build.shapes if name in build.dynamic_inputs), *values]))
    for name in [name for name in names if set(name) & set(",'")]:
        arguments.problems.append(f"trtexec cannot read the input name '{name}', so its shapes are not set")
        names.remove(name)
    for number, profile in enumerate(build.profiles if names else ()):
        arguments.words.extend([f"--profile={number}"] * bool(build.more_profiles))
        for bound in BOUNDS:
            shapes = corner_of(profile | values, bound)
            arguments.words.append(
                f"--{bound}Shapes={','.join(f'{name}:{show_shape(shapes[name])}' for name in names)}"
            )


CACHE_IS_UNCHECKED = (
    "With a cache, TensorRT 10 and older choose the INT8 layers themselves and smooth nothing, so the manifest's "
    "similarity does not hold for that engine. Build mixed.onnx to get the one that was checked."
)


def calibration_cache(manifest: Manifest) -> str:
    """Lists every tensor that has an INT8 scale, whether or not the winner uses it."""
    if not (scales := [item for item in manifest.scales if item.precision is INT8]):
        raise InputError("The manifest has no INT8 scales. Search with --precisions fp32,fp16,int8.")
    return to_cache(scales)
