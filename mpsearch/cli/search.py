"""The commands that make and read a study."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mpsearch.cli import flags
from mpsearch.cli.flags import GOALS, OUTPUT, argument, flag, gather, takes
from mpsearch.cli.terminal import Terminal, terminal

if TYPE_CHECKING:
    from mpsearch.records.options import Options

_DEMO_TRIALS = 30
"""More than a search needs, so that the report and the dashboard have a full front to show."""


@takes()
def optimize(model: flags.OptionalModelFile = None, as_json: flags.Json = False, **given: Any) -> None:
    """Find the layers that must stay FP32, and export the front, a manifest and the mixed model."""
    with terminal(as_json) as screen:
        _optimize(screen, *flags.gather_with_model(model, given), config=given["config"])


@takes("backend gpu build_check")
def demo(
    out: Annotated[Path, flag(OUTPUT, "The folder for the model and the results.", "DIR")] = Path("studies/demo"),
    as_json: flags.Json = False,
    **given: Any,
) -> None:
    """Optimize a generated LSTM + attention + CNN model, whose all-FP16 version is wrong."""
    with terminal(as_json) as screen:
        from mpsearch.jobs.demo import write_demo
        from mpsearch.store.command import optimize_command

        gather(given := given | {"out": out})
        model, data, unseen = write_demo(out)
        # Rescaling would mend the planted faults, and the demo is there to show how they are found.
        options = gather(given | {"data": [data], "validate_data": [unseen], "rescale": False, "trials": _DEMO_TRIALS})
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


@takes(
    "target_qps min_similarity max_drop max_failure_rate validate_data plugins custom_ops build_check storage",
    data="The samples to check the point on. Default: those of the search.",
    **dict.fromkeys(("metric", "output_metric", "task"), "Name the study's own file.py:function again, for the check."),
    out="Where to write. Default: the study's folder.",
)
def select(
    folder: Annotated[Path, argument("The folder of a study.", "DIR")],
    trial: Annotated[int | None, flag(GOALS, "Export this very trial.", "N")] = None,
    model: Annotated[Path | None, flag(OUTPUT, "The study's model, if it has moved.", "MODEL")] = None,
    as_json: flags.Json = False,
    **given: Any,
) -> None:
    """Export another point of a study, with no new search."""
    with terminal(as_json) as screen:
        from mpsearch.cli.summary import finish
        from mpsearch.jobs.select import run_select

        finish(screen, run_select(folder, gather(given), trial, model, screen))


@takes("storage")
def dashboard(
    source: Annotated[str, argument("The folder of a study, or a storage URL.", "DIR")],
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port on 127.0.0.1.")] = 8080,
    **given: Any,
) -> None:
    """Browse a study in optuna-dashboard."""
    with terminal():
        from mpsearch.jobs.dashboard import serve

        serve(source, port, given["storage"])
