"""Checks a model before it is exported: with onnx.checker, and by building it with TensorRT-RTX where installed."""

import importlib.util
import logging
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mpsearch.backends.isolation import parent
from mpsearch.backends.isolation.runtime import MODEL_FILE, RTX_RUNTIME, RuntimeSettings
from mpsearch.model.bisection import descend
from mpsearch.model.graph import Model
from mpsearch.model.protos import checker_complaint
from mpsearch.records.assignment import Assignment
from mpsearch.records.errors import CandidateError, MpsearchError
from mpsearch.records.evidence import BuildOutcome, Checks, Refusal
from mpsearch.records.formats import Mask, label
from mpsearch.records.options import Options
from mpsearch.records.reasons import Cause
from mpsearch.records.study import Description
from mpsearch.rewrite.mixed import write_mixed
from mpsearch.system.files import scratch
from mpsearch.system.libraries import require_same
from mpsearch.system.progress import Deadline, OutOfTimeError, Progress

_MOST_NAMED = 16
"""This many tries follow the nodes that the errors name, before bisection takes over."""
_MOST_BISECTION_STEPS = 24
Judge = Callable[[Path], str | None]
"""Gives its complaint about the model in a folder, or None."""
log = logging.getLogger(__name__)


@dataclass
class BuildCheck:
    model: Model
    description: Description
    folder: Path
    """The files that are tried go here."""
    child: parent.Child | None
    """None if nothing is built."""
    progress: Progress
    skipped: BuildOutcome
    """What is known without a build."""

    def check(self, assignment: Assignment, checks: Checks) -> BuildOutcome | list[Refusal]:
        """Refusals are given only if the FP32 model is accepted, and name nodes whose FP32 mends it."""
        if assignment.key in checks.built:
            return BuildOutcome(built=True, builder=checks.built[assignment.key])
        warnings = []
        if complaint := self._try(_check_file, assignment):
            if not (original := self._try(_check_file, self.model.all_fp32())):
                return self._locate(_check_file, "onnx.checker", assignment, complaint)
            warnings.append(f"onnx.checker refuses the original model, and so mixed.onnx too: {_clause(original)}.")
        outcome = self._build(assignment)
        if isinstance(outcome, list):
            return outcome
        return outcome.model_copy(update={"warnings": (*warnings, *outcome.warnings)})

    def _build(self, assignment: Assignment) -> BuildOutcome | list[Refusal]:
        if (child := self.child) is None:
            return self.skipped

        def build(folder: Path) -> str | None:
            try:
                parent.once_more_if_killed(lambda: child.request("runtime", "build", folder))
            except (parent.ChildTimeoutError, parent.ChildKilledError):
                raise
            except CandidateError as error:
                return str(error)
            return None

        self.progress.stage("Building the winner")
        started = time.monotonic()
        try:
            version = child.request("runtime", "build_environment").backend_version
            builder = f"TensorRT-RTX {version.removesuffix(' (RTX)')}"
            if not (complaint := self._try(build, assignment)):
                return BuildOutcome(built=True, builder=builder)
            if original := self._try(build, self.model.all_fp32()) if assignment.precisions else complaint:
                warning = f"Not built: {builder} refuses the original model too. {_clause(original)}."
                return BuildOutcome(built=False, builder=builder, warnings=(warning,))
            return self._locate(build, builder, assignment, complaint)
        except OutOfTimeError:
            return _not_built("the run was interrupted")
        except MpsearchError as error:
            return _not_built(_clause(str(error)))
        finally:
            log.info("The build check took %.1f s; --no-build-check skips it.", time.monotonic() - started)

    def _try(self, judge: Judge, assignment: Assignment) -> str | None:
        with scratch(self.folder) as work:
            write_mixed(self.model, assignment, work / MODEL_FILE, hollow=judge is _check_file)
            return judge(work)

    def _locate(self, judge: Judge, who: str, assignment: Assignment, complaint: str | None) -> list[Refusal]:
        """Holds the nodes that the errors name. Where they name none, bisects: over op types first, then nodes."""
        log.info("%s refuses the winner. Looking for the nodes at fault.", who)
        model, refusals, narrowed = self.model, [], assignment.narrowed

        def refuse(nodes: Mask, what: str, complaint: str) -> None:
            what = what.format(label(*assignment.only(nodes).precisions))
            reason = Cause.BUILD(complaint=f"{who} refuses {what}: {_clause(complaint, 200)}").text
            refusals.append(Refusal(nodes=tuple(np.flatnonzero(nodes).tolist()), reason=reason))

        while complaint and len(refusals) < _MOST_NAMED and (named := _named_nodes(model, complaint) & narrowed).any():
            refuse(named, "this node in {}", complaint)
            narrowed = narrowed & ~named
            complaint = self._try(judge, assignment.only(narrowed))
        if complaint:
            profile = self.description.profile
            shares = (part / (part.sum() or 1) for part in (profile.multiply_adds, profile.activations))
            weight = sum(shares, np.full(len(narrowed), 1e-3 / len(narrowed)))
            op_types = np.unique([node.op_type for node in model.nodes], return_inverse=True)[1]

            def passes(nodes: Mask) -> bool:
                return not self._try(judge, assignment.only(nodes))

            accepted = descend(passes, model.mask(), narrowed, op_types, weight, _MOST_BISECTION_STEPS)
            refuse(narrowed & ~accepted, "the model with {} in these layers, as bisection found", complaint)
        return refusals


@contextmanager
def open_build_check(
    model: Model, description: Description, options: Options, folder: Path, deadline: Deadline, progress: Progress
) -> Iterator[BuildCheck]:
    environment = description.environment
    if description.identity.is_first:
        skipped = BuildOutcome()
    elif environment.backend == "tensorrt" and not model.random:
        skipped = BuildOutcome(built=True, builder=f"TensorRT {environment.backend_version}")
    elif not options.build_check:
        skipped = _not_built("--no-build-check was given")
    elif importlib.util.find_spec("tensorrt_rtx") is None:
        skipped = _not_built("TensorRT-RTX, which builds without a GPU, is not installed (extra `tensorrt-rtx`)")
    else:
        require_same(description.build, options, "plugins")
        settings = RuntimeSettings(description.build, plugins=options.plugins)
        spec = parent.ChildSpec(RTX_RUNTIME, settings, options.devices[0], options.trial_timeout)
        with closing(parent.Child(spec, deadline)) as child:
            yield BuildCheck(model, description, folder, child, progress, BuildOutcome())
        return
    yield BuildCheck(model, description, folder, None, progress, skipped)


def _check_file(folder: Path) -> str | None:
    return checker_complaint(folder / MODEL_FILE)


def _not_built(why: str) -> BuildOutcome:
    return BuildOutcome(warnings=(f"Not built with TensorRT: {why}.",))


def _clause(complaint: str, most: int = 300) -> str:
    """The start of a message, which has the cause. TensorRT ends with errors about the missing GPU."""
    return textwrap.shorten(complaint, most, placeholder=" [...]").removesuffix(".")


def _named_nodes(model: Model, complaint: str) -> Mask:
    """The nodes that a message of TensorRT's parser or of onnx.checker names."""
    forms = ("node '{}' (", "node name: {})", "Name: {} OpType")
    return model.mask(node.position for node in model.nodes if any(f.format(node.name) in complaint for f in forms))
