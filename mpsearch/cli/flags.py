"""The flags that several commands share. Each is named as its field of `Options` is, which holds the default."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mpsearch.records.errors import InputError

if TYPE_CHECKING:
    from mpsearch.records.options import Options


def flag(panel: str, text: str, metavar: str | None = None, *names: str) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, rich_help_panel=panel, show_default=False)


def argument(text: str, metavar: str) -> Any:
    return typer.Argument(help=text, metavar=metavar, show_default=False)


GOALS, SAMPLES, SIMILARITY, SEARCH, BACKEND, OUTPUT = "Goals", "Samples", "Similarity", "Search", "Backend", "Output"
Words = list[str] | None

ModelFile = Annotated[Path, argument("The original ONNX model.", "MODEL")]
OptionalModelFile = Annotated[Path | None, argument("The FP32 ONNX model; may come from --config.", "MODEL")]
ManifestFile = Annotated[Path, argument("A manifest.json.", "MANIFEST")]
TargetQps = Annotated[float | None, flag(GOALS, "Inference calls per second to reach.", "N")]
MinSimilarity = Annotated[float | None, flag(GOALS, "The floor. Default: 0.99, or what suits the metric.", "X")]
Data = Annotated[
    Words, flag(SAMPLES, ".npz, .npy, Polygraphy JSON, a folder, or file.py:function. Repeatable.", "PATH")
]
Shapes = Annotated[Words, flag(SAMPLES, "Where QPS is taken, as x:1x3x224x224. Default: the median sample.", "SHAPES")]
MinShapes = Annotated[Words, flag(SAMPLES, "The smallest shapes of the engine. Default: from the samples.", "SHAPES")]
MaxShapes = Annotated[Words, flag(SAMPLES, "The largest shapes of the engine. Default: from the samples.", "SHAPES")]
AddProfile = Annotated[
    Words, flag(SAMPLES, "One more profile, as x:1x1..1x8..1x64 for min, opt and max. Repeatable.", "RANGES")
]
InputRange = Annotated[Words, flag(SAMPLES, "The range of a random input, as x:[0,1]. Repeatable.", "RANGE")]
Seed = Annotated[int | None, flag(SAMPLES, "For random inputs and the sampler. Default: 0.", "N")]
Metric = Annotated[
    str | None,
    flag(
        SIMILARITY,
        "auto (default), unpadded, l2, cosine, euclidean, relative, allclose, top1, or file.py:function.",
        "M",
    ),
]
Threshold = Annotated[float | None, flag(SIMILARITY, "For the metric relative. Default: 0.1.", "X")]
Rtol = Annotated[float | None, flag(SIMILARITY, "For the metric allclose. Default: 0.01.", "X")]
Atol = Annotated[float | None, flag(SIMILARITY, "For the metric allclose. Default: 0.001.", "X")]
OutputMetric = Annotated[Words, flag(SIMILARITY, "A metric for one output. Repeatable.", "NAME=M")]
OutputFloor = Annotated[Words, flag(SIMILARITY, "A floor for one output. Repeatable.", "NAME=X")]
IgnoreOutput = Annotated[Words, flag(SIMILARITY, "An output that does not count. Repeatable.", "NAME")]
Labels = Annotated[str | None, flag(SIMILARITY, "The key of the labels in each sample.", "KEY")]
Task = Annotated[
    str | None, flag(SIMILARITY, "A figure over all samples: accuracy (default) or file.py:function.", "T")
]
MaxDrop = Annotated[str | None, flag(GOALS, "How far the task's figure may fall. Default: 0.005, or 0.5%.", "X")]
MaxFailureRate = Annotated[
    str | None, flag(GOALS, "The share of inputs that may miss the floor, as 5%. It must then be shown.", "P")
]
AllowFailed = Annotated[bool, typer.Option("--allow-failed", help="Accept a manifest whose status is failed.")]
FeedBack = Annotated[
    Words, flag(SIMILARITY, "An output that is an input of the next call. Repeatable.", "OUTPUT=INPUT")
]
Steps = Annotated[int | None, flag(SIMILARITY, "With --feed-back, the number of calls. Default: 100.", "N")]
Fp16Io = Annotated[Words, flag(SEARCH, "Inputs and outputs that become FP16: a name or a glob. Repeatable.", "GLOB")]
Fp32 = Annotated[
    Words, flag(SEARCH, "Pin nodes to FP32: a name, glob, op type or range (200:500). Repeatable.", "NODES")
]
Accumulate = Annotated[
    str | None, flag(SEARCH, "auto (default): FP32 accumulators where needed. fp32: everywhere. fp16: nowhere.", "A")
]
Calibration = Annotated[
    str | None, flag(SEARCH, "For 8-bit scales: entropy, percentile, max, or auto (default), the best of them.", "M")
]
CalibrationCache = Annotated[Path | None, flag(SEARCH, "Take the 8-bit scales from this TensorRT cache.", "FILE")]
Rescale = Annotated[
    bool | None, flag(SEARCH, "Scale weights by exact powers of two, so that values fit FP16.", None, "--rescale")
]
Backend = Annotated[str | None, flag(BACKEND, "auto (default), tensorrt, cuda, webgpu or emulate.", "B")]
Gpu = Annotated[str | None, flag(BACKEND, "The card to estimate for, or a profile's .json file. Default: L4.", "CARD")]
Devices = Annotated[str | None, flag(BACKEND, "The GPUs to use, as 0,1,2. Default: 0.", "LIST")]
Workspace = Annotated[int | None, flag(BACKEND, "TensorRT's workspace limit.", "MIB")]
OptimizationLevel = Annotated[int | None, flag(BACKEND, "TensorRT's optimisation level, 0 to 5.", "N")]
Tf32 = Annotated[bool | None, flag(BACKEND, "Let FP32 layers use TF32. Default: yes.", None, "--tf32/--no-tf32")]
Plugins = Annotated[list[Path] | None, flag(BACKEND, "A TensorRT plugin library. Repeatable.", "LIB")]
CustomOps = Annotated[list[Path] | None, flag(BACKEND, "An ONNX Runtime custom-op library. Repeatable.", "LIB")]
Storage = Annotated[str | None, flag(OUTPUT, "A shared study, as postgresql://USER@HOST/DATABASE.", "URL")]
ValidateData = Annotated[Words, flag(SAMPLES, "More samples to check the winner on, which never steer.", "PATH")]
BuildCheck = Annotated[
    bool | None,
    flag(
        BACKEND,
        "Build the winner with TensorRT-RTX, if installed. Default: yes.",
        None,
        "--build-check/--no-build-check",
    ),
]
Config = Annotated[Path | None, flag(OUTPUT, "A TOML file of options, which flags override.", "FILE")]
Json = Annotated[bool, flag(OUTPUT, "Print one JSON document.", None, "--json")]
AllowNewWeights = Annotated[
    bool, typer.Option("--allow-new-weights", help="Accept a retrained model of the same structure.")
]


def gather(arguments: Mapping[str, Any]) -> tuple[Path | None, "Options"]:
    """The model and the options: from a command's arguments, over those of its `--config`."""
    from mpsearch.cli.definition import read_definition
    from mpsearch.records.options import Options, make_options

    model, defined = read_definition(Path(arguments["config"])) if arguments.get("config") else (None, {})
    given = {
        key: value for key, value in arguments.items() if key in Options.model_fields and value not in (None, [], ())
    }
    return Path(arguments["model"]) if arguments.get("model") else model, make_options(defined | given)


def gather_with_model(arguments: Mapping[str, Any]) -> tuple[Path, "Options"]:
    model, options = gather(arguments)
    if model is None:
        raise InputError("Name a model, as the first argument or as `model = ...` in --config.")
    return model, options
