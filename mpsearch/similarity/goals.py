"""The floor of each output, from the options."""

from collections.abc import Sequence

from mpsearch.records.errors import InputError, suggestion
from mpsearch.records.front import Goals
from mpsearch.records.options import Options
from mpsearch.similarity.metrics import AUTO, DEFAULT_FLOORS
from mpsearch.system.user_code import split_reference

_RELATIVE_L2 = {AUTO, "l2"}


def default_floor(metric: str) -> float:
    return DEFAULT_FLOORS.get(metric, DEFAULT_FLOORS[AUTO])


def same_scale(first: str, second: str) -> bool:
    """Whether a floor for one metric means the same for the other. A user's function may have moved."""
    functions = [reference[1] for reference in map(split_reference, (first, second)) if reference]
    return first == second or {first, second} == _RELATIVE_L2 or (len(functions) == 2 and len(set(functions)) == 1)


def make_goals(outputs: Sequence[str], options: Options) -> Goals:
    """An output's floor is its own; else the general one, if it has the general metric; else its metric's default."""
    for flag in ("output_metric", "output_floor", "ignore_output"):
        for name in getattr(options, flag):
            if name not in outputs:
                hint = suggestion(name, outputs) or f" The outputs are {', '.join(outputs)}."
                raise InputError(f"--{flag.replace('_', '-')}: the model has no output '{name}'.{hint}")
    for metric in (options.metric, *options.output_metric.values()):
        if metric not in DEFAULT_FLOORS and not split_reference(metric):
            raise InputError(f"Unknown metric '{metric}'. Choose {', '.join(DEFAULT_FLOORS)} or file.py:function.")

    def floor(metric: str) -> float:
        if (
            metric == options.metric or {metric, options.metric} == _RELATIVE_L2
        ) and options.min_similarity is not None:
            return options.min_similarity
        return default_floor(metric)

    floors = {
        name: options.output_floor.get(name, floor(options.output_metric.get(name, options.metric)))
        for name in outputs
        if name not in options.ignore_output
    }
    if not floors:
        raise InputError("--ignore-output leaves no output to compare. Keep at least one.")
    return Goals(
        objective=options.objective, target_qps=options.target_qps, min_similarity=floor(options.metric), floors=floors
    )
