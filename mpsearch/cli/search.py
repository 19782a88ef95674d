"""The commands that make and read a study."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mpsearch.cli import flags
from mpsearch.cli.flags import BACKEND, GOALS, OUTPUT, SEARCH, SIMILARITY, Words, argument, flag, gather
from mpsearch.cli.terminal import Terminal, terminal

if TYPE_CHECKING:
    from mpsearch.records.options import Options


def optimize(
    context: typer.Context,
    model: flags.OptionalModelFile = None,
    target_qps: flags.TargetQps = None,
    min_similarity: flags.MinSimilarity = None,
    max_drop: flags.MaxDrop = None,
    max_failure_rate: flags.MaxFailureRate = None,
    objective: Annotated[str | None, flag(GOALS, "qps (default), or fp16-share, which needs no hardware.", "O")] = None,
    precisions: Annotated[
        str | None, flag(GOALS, "What a layer may be: fp32,fp16 (default), and bf16, int8 or fp8.", "LIST")
    ] = None,
    headroom: Annotated[float | None, flag(GOALS, "How much values may grow on unseen data. Default: 2.", "X")] = None,
    data: flags.Data = None,
    validate_data: flags.ValidateData = None,
    shapes: flags.Shapes = None,
    min_shapes: flags.MinShapes = None,
    max_shapes: flags.MaxShapes = None,
    add_profile: flags.AddProfile = None,
    input_range: flags.InputRange = None,
    seed: flags.Seed = None,
    metric: flags.Metric = None,
    threshold: flags.Threshold = None,
    rtol: flags.Rtol = None,
    atol: flags.Atol = None,
    output_metric: flags.OutputMetric = None,
    output_floor: flags.OutputFloor = None,
    ignore_output: flags.IgnoreOutput = None,
    labels: flags.Labels = None,
    task: flags.Task = None,
    feed_back: flags.FeedBack = None,
    steps: flags.Steps = None,
    accumulate: flags.Accumulate = None,
    rescale: flags.Rescale = None,
    calibration: flags.Calibration = None,
    calibration_cache: flags.CalibrationCache = None,
    fp32: flags.Fp32 = None,
    fp16: Annotated[Words, flag(SEARCH, "Pin nodes to FP16, named as for --fp32.", "NODES")] = None,
    fp16_io: flags.Fp16Io = None,
    layer_precisions: Annotated[
        Words, flag(SEARCH, "Try and judge a --layerPrecisions list of trtexec.", "LIST")
    ] = None,
    pin_layer_precisions: Annotated[
        bool | None, flag(SEARCH, "Take that list as pins.", None, "--pin-layer-precisions")
    ] = None,
    trials: Annotated[int | None, flag(SEARCH, "Trials in the whole study. Default: up to 30 builds.", "N")] = None,
    timeout: Annotated[float | None, flag(SEARCH, "Stop after this long, with the best so far.", "SECONDS")] = None,
    from_manifest: Annotated[
        Path | None, flag(SEARCH, "Try this earlier answer, with its goals and build settings.", "FILE")
    ] = None,
    simplify: Annotated[bool | None, flag(SEARCH, "Run onnxslim first.", None, "--simplify")] = None,
    backend: flags.Backend = None,
    gpu: flags.Gpu = None,
    devices: flags.Devices = None,
    workspace: flags.Workspace = None,
    optimization_level: flags.OptimizationLevel = None,
    tf32: flags.Tf32 = None,
    plugins: flags.Plugins = None,
    custom_ops: flags.CustomOps = None,
    include_transfers: Annotated[
        bool | None, flag(BACKEND, "Time the copies to and from the device too.", None, "--include-transfers")
    ] = None,
    trial_timeout: Annotated[
        float | None, flag(BACKEND, "Limit for a build or a run. Default: 1800.", "SECONDS")
    ] = None,
    build_check: flags.BuildCheck = None,
    out: Annotated[Path | None, flag(OUTPUT, "Default: studies/<model>-<identity>.", "DIR")] = None,
    storage: flags.Storage = None,
    new_study: Annotated[
        bool | None, flag(OUTPUT, "Add a study to a --storage that holds others.", None, "--new-study")
    ] = None,
    config: flags.Config = None,
    log: Annotated[Path | None, flag(OUTPUT, "Append a detailed log to this file.", "FILE")] = None,
    as_json: flags.Json = False,
) -> None:
    """Find the layers that must stay FP32, and export the front, a manifest and the mixed model."""
    with terminal(as_json) as screen:
        _optimize(screen, *flags.gather_with_model(context.params), config=config)


def demo(
    context: typer.Context,
    out: Annotated[Path, typer.Option(help="The folder for the model and the results.", metavar="DIR")] = Path(
        "studies/demo"
    ),
    backend: flags.Backend = None,
    gpu: flags.Gpu = None,
    build_check: flags.BuildCheck = None,
    as_json: flags.Json = False,
) -> None:
    """Optimize a generated LSTM + attention + CNN model, whose all-FP16 version is wrong."""
    with terminal(as_json) as screen:
        from mpsearch.jobs.demo import write_demo
        from mpsearch.store.command import optimize_command

        gather(context.params)
        model, data, unseen = write_demo(out)
        options = gather(context.params | {"data": [data], "validate_data": [unseen]})[1]
        _optimize(screen, model, options, optimize_command(model, options))


def _optimize(
    screen: Terminal, model: Path, options: "Options", command: str | None = None, config: Path | None = None
) -> None:
    from mpsearch.cli.summary import finish
    from mpsearch.jobs.optimize import run_optimize
    from mpsearch.report.publish import Interrupted
    from mpsearch.store.logfile import logging_to

    try:
        with logging_to(options, model, [config] if config else []):
            result = run_optimize(model, options, screen)
    except Interrupted as stopped:
        finish(screen, stopped.result, interrupted=True)
    else:
        finish(screen, result, command=command)


def select(
    context: typer.Context,
    folder: Annotated[Path, argument("The folder of a study.", "DIR")],
    target_qps: flags.TargetQps = None,
    min_similarity: flags.MinSimilarity = None,
    max_drop: flags.MaxDrop = None,
    max_failure_rate: flags.MaxFailureRate = None,
    trial: Annotated[int | None, flag(GOALS, "Export this very trial.", "N")] = None,
    data: Annotated[
        Words, flag(flags.SAMPLES, "The samples to check on. Default: those of the search.", "PATH")
    ] = None,
    validate_data: flags.ValidateData = None,
    metric: Annotated[str | None, flag(SIMILARITY, "The study's own file.py:function, for the check.", "M")] = None,
    output_metric: Annotated[Words, flag(SIMILARITY, "The same, for one output. Repeatable.", "NAME=M")] = None,
    task: Annotated[str | None, flag(SIMILARITY, "The same, for the task.", "T")] = None,
    plugins: flags.Plugins = None,
    custom_ops: flags.CustomOps = None,
    build_check: flags.BuildCheck = None,
    model: Annotated[Path | None, flag(OUTPUT, "The study's model, if it has moved.", "MODEL")] = None,
    out: Annotated[Path | None, flag(OUTPUT, "Where to write. Default: the study's folder.", "DIR")] = None,
    storage: flags.Storage = None,
    as_json: flags.Json = False,
) -> None:
    """Export another point of a study, with no new search."""
    with terminal(as_json) as screen:
        from mpsearch.cli.summary import finish
        from mpsearch.jobs.select import run_select

        finish(screen, run_select(folder, gather(context.params)[1], trial, model, screen))


def dashboard(
    source: Annotated[str, argument("The folder of a study, or a storage URL.", "DIR")],
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port on 127.0.0.1.")] = 8080,
    storage: flags.Storage = None,
) -> None:
    """Browse a study in optuna-dashboard."""
    with terminal():
        from mpsearch.jobs.dashboard import serve

        serve(source, port, storage)
