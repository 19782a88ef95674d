"""The command that estimates a model's speed."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from mpsearch.cli import flags
from mpsearch.cli.flags import SEARCH, flag, takes
from mpsearch.cli.terminal import Terminal, make_table, plain, terminal

if TYPE_CHECKING:
    from mpsearch.jobs.estimate import Estimate

_MOST_LAYER_TYPES = 10


@takes("gpu tf32 custom_ops shapes data input_range")
def estimate(
    model: flags.ModelFile,
    formats: Annotated[
        str, flag(SEARCH, "Any of fp32, fp16, bf16, int8 and fp8. Default: fp32,fp16.", "LIST", "--precisions")
    ] = "fp32,fp16",
    manifest: Annotated[Path | None, flag(SEARCH, "Estimate this manifest's assignment too.", "FILE")] = None,
    as_json: flags.Json = False,
    **given: Any,
) -> None:
    """Estimate QPS in each precision, and where the time goes. It needs no GPU and no samples."""
    with terminal(as_json) as screen:
        from mpsearch.jobs.estimate import run_estimate

        found = run_estimate(model, flags.gather(given), formats, manifest)
        _show(screen, found)
        screen.document(asdict(found))


def _show(screen: Terminal, found: "Estimate") -> None:
    from mpsearch.data.samples import show_shapes

    speeds = {"FP32 (TF32)" if n == "fp32" and found.tf32 else n.upper(): item for n, item in found.precisions.items()}
    speeds |= {"manifest": found.manifest} if found.manifest else {}
    columns = list(speeds.values())
    table = make_table("", *(f">{title}" for title in speeds))
    table.add_row("QPS, estimated", *(f"{item.qps:,.1f}" if item.qps >= 1 else f"{item.qps:.2g}" for item in columns))
    table.add_row("latency in ms", *(f"{item.latency_ms:,.3f}" for item in columns))
    table.add_row("speed-up", *(f"{item.qps / columns[0].qps:.2f}x" for item in columns))
    table.add_row()
    shares = [{name: part / item.latency_ms for name, part in item.layer_types.items()} for item in columns]
    largest = {name: max(item.get(name, 0) for item in shares) for column in shares for name in column}
    for name in sorted(largest, key=lambda name: -largest[name])[:_MOST_LAYER_TYPES]:
        table.add_row(plain(name), *(f"{item[name]:.1%}" if name in item else "" for item in shares))
    latency, gain = found.expected_error["latency"], found.expected_error["fp16_gain"]
    screen.say(f"Estimated for {found.gpu}, at {show_shapes(found.shapes)}.", "", table, "")
    screen.say(
        "Expected error, from published TensorRT timings on listed cards: half of the latencies are within a factor "
        f"of {latency.median:g}, and nine in ten within {latency.p90:g}.",
        f"For the FP16 gain, those factors are {gain.median:g} and {gain.p90:g}.",
        "This says nothing about accuracy, which `mpsearch optimize` checks.",
    )
    screen.say(*(f"Warning: {text}" for text in found.warnings), style="yellow")
