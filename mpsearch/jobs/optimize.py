"""`mpsearch optimize`, the main job."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from mpsearch.data.samples import show_shapes
from mpsearch.model.load import load_model
from mpsearch.records.options import Options, make_options
from mpsearch.search.setup import load_inputs, observe, require_something_to_search
from mpsearch.system.progress import Deadline, Progress
from mpsearch.workspace.logfile import logging_to
from mpsearch.workspace.publish import Interrupted, Result, SearchResult
from mpsearch.workspace.run import open_workspace
from mpsearch.workspace.simplified import simplify

log = logging.getLogger(__name__)


def optimize(model: str | os.PathLike[str], options: Options | None = None, **settings: Any) -> Result:
    """Searches for the layers of an ONNX model that must stay FP32, and writes the results into a folder.

    `settings` are fields of `Options`, and override `options`. A missed goal is in `Result.missed`, and raises
    nothing. Raises InputError for bad input, and KeyboardInterrupt after exporting the best so far.
    """
    given = {name: getattr(options, name) for name in options.model_fields_set} if options else {}
    checked = make_options(given | settings)
    with logging_to(checked, Path(model)):
        return run_optimize(Path(model), checked, Progress())


def run_optimize(path: Path, options: Options, progress: Progress) -> SearchResult:
    deadline = Deadline(options.timeout)
    progress.stage("Loading")
    model = load_model(path)
    require_something_to_search(model)
    inputs = load_inputs(model, options)
    log.info("QPS is taken at %s.", show_shapes({name: item.opt for name, item in inputs.samples.shapes.items()}))
    with open_workspace(path, inputs) as workspace:
        if options.simplify:
            progress.stage("Simplifying")
            inputs = replace(inputs, model=simplify(model, inputs.samples.search, options, workspace.folder))
        setup = observe(inputs, deadline, progress)
        with workspace.searching(setup, deadline, progress) as search, _cancelling_on_signals(deadline):
            search.run()
            result = workspace.export(search)
    if deadline.cancelled.is_set():
        raise Interrupted(result)
    return result


@contextmanager
def _cancelling_on_signals(deadline: Deadline) -> Iterator[None]:
    """The first signal ends the search at its next safe point. A second one does what it would have done."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def cancel(*_: object) -> None:
        deadline.cancelled.set()
        restore()

    before = {number: signal.signal(number, cancel) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        restore()
