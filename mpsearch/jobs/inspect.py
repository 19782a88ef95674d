"""`mpsearch inspect`: a summary of a model, with no search."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from mpsearch.analysis.reference import Peak, make_reference, observed_shapes, open_cpu
from mpsearch.backends.isolation.parent import Child, ChildLostError, ChildSpec
from mpsearch.backends.isolation.runtime import RUNTIMES, RuntimeSettings
from mpsearch.cost.work import measure_work
from mpsearch.data.random import default_shapes, random_samples
from mpsearch.data.samples import load_samples
from mpsearch.data.shapes import Shapes, parse_shapes
from mpsearch.debug.summary import Summary, summarize_model
from mpsearch.model.graph import Model, Node
from mpsearch.model.inputs import input_specs
from mpsearch.model.load import load_model
from mpsearch.model.pins import select_nodes
from mpsearch.records.errors import BackendUnavailableError, CandidateError, InputError
from mpsearch.records.manifest import BuildSettings
from mpsearch.records.options import Options
from mpsearch.system.progress import Progress

_PARSE_SECONDS = 15.0


@dataclass(frozen=True)
class Inspection:
    summary: Summary
    shapes: Shapes
    """The input shapes at which the work is counted."""
    tensorrt: str


def list_nodes(path: Path, pattern: str) -> list[Node]:
    model = load_model(path)
    if not (nodes := select_nodes(model, pattern)):
        last = model.nodes[-1].index if model.nodes else 0
        raise InputError(f"--nodes '{pattern}' matches nothing. Give a range within 0:{last + 1}, a name or a glob.")
    return nodes


def inspect(path: Path, options: Options, progress: Progress) -> Inspection:
    model = load_model(path)
    with ThreadPoolExecutor(1) as pool:
        parsing = pool.submit(_ask_tensorrt, path, options)
        inputs, seen, peaks = _observe(model, options, progress)
        return Inspection(summarize_model(model, measure_work(model, seen), peaks), inputs, parsing.result())


def _observe(model: Model, options: Options, progress: Progress) -> tuple[Shapes, Shapes, dict[str, Peak]]:
    """The input shapes, all shapes that a run shows, and with data the value ranges."""
    if options.data:
        samples, run = load_samples(input_specs(model), options), open_cpu(model, options.custom_ops)
        peaks = make_reference(model, run, samples.search, progress).peaks
        return {name: item.opt for name, item in samples.shapes.items()}, observed_shapes(run, samples.timing), peaks
    inputs: Shapes = {}
    given = parse_shapes(options.shapes, input_specs(model), "--shapes") if options.shapes else {}
    try:
        specs = input_specs(model)
        inputs = default_shapes(specs, given)
        if all(spec.dims == inputs[spec.name] for spec in specs):
            return inputs, inputs, {}
        return (
            inputs,
            observed_shapes(open_cpu(model, options.custom_ops), random_samples(specs, inputs, {}, 0, count=1)[0]),
            {},
        )
    except InputError:
        # A model that does not run on made-up inputs still has a summary, from static shapes.
        return inputs, inputs, {}


def _ask_tensorrt(path: Path, options: Options) -> str:
    settings = RuntimeSettings(BuildSettings(shapes={}, plugins=tuple(map(str, options.plugins))))
    with closing(Child(ChildSpec(RUNTIMES["tensorrt"], settings, time_limit=_PARSE_SECONDS))) as child:
        try:
            child.request("runtime", "build_environment")
            child.request("runtime", "check_parses", path)
        except BackendUnavailableError as error:
            return f"not checked: {error}"
        except ChildLostError:
            return f"not checked: the parser crashed, or needs over {_PARSE_SECONDS:g} s."
        except CandidateError as error:
            return f"no. {error}"
    return "yes."
