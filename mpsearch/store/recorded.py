"""Options as a manifest or a study recorded them, under those that the user gives now."""

from collections.abc import Mapping

from mpsearch.records.errors import InputError
from mpsearch.records.formats import FP16, FP32, QUANTIZED, quantized_among
from mpsearch.records.manifest import BuildSettings, MetricSettings, Outcome
from mpsearch.records.measurement import Goals
from mpsearch.records.options import Options, make_options
from mpsearch.similarity.comparer import default_floor, same_scale
from mpsearch.store.manifest import Manifest
from mpsearch.system.user_code import function_name


def named_floor(recorded: Goals | Outcome, metric: str) -> float | None:
    """Returns the floor that the user gave; None if it was the default. Earlier releases did not record which."""
    default = default_floor(metric) if _max_drop(recorded) is None else 0.0
    return recorded.min_similarity if recorded.floor_named or recorded.min_similarity != default else None


def _max_drop(recorded: Goals | Outcome) -> float | None:
    return recorded.max_drop if isinstance(recorded, Goals) else recorded.task.max_drop if recorded.task else None


def recorded_metric(manifest: Manifest, options: Options) -> Options:
    result = manifest.result
    return with_recorded_metric(options, result.metric, result.metric_settings, result, result.output_floor)


def with_recorded_metric(
    options: Options, metric: str, settings: MetricSettings, goals: Goals | Outcome, output_floor: Mapping[str, float]
) -> Options:
    """A recorded floor holds only for its own metric. A record alone never makes mpsearch run a Python file."""
    given = options.model_fields_set
    unnamed = [] if "metric" in given else [metric]
    unnamed += [text for name, text in settings.output_metric.items() if name not in options.output_metric]
    if code := [text for text in unnamed if function_name(text)]:
        raise InputError(
            f"The search used the metric {code[0]}. To run that code, name it with --metric or --output-metric."
        )
    if settings.task and function_name(settings.task) and "task" not in given:
        raise InputError(f"The search used the task {settings.task}. To run that code, name it with --task.")
    general = options.metric if "metric" in given else metric
    metrics = settings.output_metric | options.output_metric
    floors = {
        name: value
        for name, value in output_floor.items()
        if same_scale(settings.output_metric.get(name, metric), metrics.get(name, general))
    }
    other_floor = None if _max_drop(goals) is None else default_floor(general)
    recorded = settings.model_dump() | {
        "min_similarity": named_floor(goals, metric) if same_scale(metric, general) else other_floor,
        "max_drop": _max_drop(goals),
    }
    update = {key: value for key, value in recorded.items() if key not in given}
    return options.model_copy(
        update=update | {"metric": general, "output_metric": metrics, "output_floor": floors | options.output_floor}
    )


def with_recorded_build(options: Options, build: BuildSettings) -> Options:
    """`options` with the recorded builder settings, where the user gives none."""
    recorded = build.model_dump(include={"tf32", "workspace", "optimization_level", "include_transfers"})
    return _with_defaults(options, recorded)


def with_recorded_search(options: Options, manifest: Manifest) -> Options:
    """Returns the options with the goals, the metrics and the builder settings of an earlier search as defaults."""
    result, given = manifest.result, options.model_fields_set
    recorded: dict[str, object] = {"headroom": result.headroom, "fp16_io": manifest.build.fp16_io}
    recorded["max_failure_rate"] = result.max_failure_rate
    # A flag also overrules the recorded goals that cannot stand beside it.
    if options.objective == "qps":
        recorded["target_qps"] = result.target_qps
    if not options.target_qps and not quantized_among(options.precisions):
        recorded["objective"] = result.objective
    if "precisions" in given and FP16 not in options.precisions:
        del recorded["fp16_io"]
    formats = set(result.format_shares) - set(QUANTIZED if options.objective != "qps" else ())
    recorded["precisions"] = (FP32, *(formats or [FP16]))
    return with_recorded_build(_with_defaults(recorded_metric(manifest, options), recorded), manifest.build)


def _with_defaults(options: Options, recorded: Mapping[str, object]) -> Options:
    """A recorded value that is the default anyway does not count as named. TF32 may then still be turned off."""
    others = {key: value for key, value in recorded.items() if value != Options.model_fields[key].default}
    return make_options(others | {name: getattr(options, name) for name in options.model_fields_set})
