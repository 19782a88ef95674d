"""Prints the result of a search."""

import json
from collections.abc import Sequence

import typer

from mpsearch.cli.terminal import GOAL_MISSED, INTERRUPTED, Terminal, make_table
from mpsearch.cost.estimates import trust_against_target
from mpsearch.records.errors import some
from mpsearch.records.formats import FLOATS, label, quantized_among
from mpsearch.report.layer_reasons import Pattern
from mpsearch.report.publish import SearchResult

_MOST_SHOWN = 8


def finish(screen: Terminal, result: SearchResult, interrupted: bool = False, command: str | None = None) -> None:
    """Shows the result, and exits with its status."""
    _show_front(screen, result)
    show_patterns(screen, result.patterns)
    _show_constants(screen, result)
    outcome = result.manifest.result
    headline, *details = result.verdict.splitlines()
    screen.say("", headline, style="bold")
    for line in details:
        screen.say(line, style="yellow" if line.startswith("Warning") else "")
    if outcome.qps_interval:
        screen.say(
            f"Measured: {outcome.qps_interval[0]:,.1f} to {outcome.qps_interval[1]:,.1f} QPS at 95% confidence, "
            f"{outcome.samples_per_second:,.1f} samples/s, latency {outcome.latency_p50_ms:.3g} ms at p50 "
            f"and {outcome.latency_p99_ms:.3g} ms at p99."
        )
    if outcome.validation_similarity is not None:
        screen.say(f"Similarity on --validate-data: {outcome.validation_similarity:.6g} ({outcome.similarity_source}).")
    if outcome.target_status == "met":
        screen.say(f"The target of {outcome.target_qps:,.10g} QPS is met.")
    elif outcome.target_status == "unverified" and not result.missed:
        why = "an estimate cannot show" if outcome.qps_source == "estimated" else "no second measurement shows"
        screen.say(f"The target of {outcome.target_qps:,.10g} QPS is unverified: {why} that it is met.")
    if outcome.target_qps and outcome.qps and outcome.qps_source == "estimated":
        screen.say(trust_against_target(outcome.qps, outcome.target_qps))
    screen.say(*result.missed, style="red")
    screen.say(f"Results are in {result.folder}; report.html shows them.")
    if command:
        screen.say("", "The same with `optimize`:", f"  {command}")
    status = INTERRUPTED if interrupted else GOAL_MISSED if result.missed else 0
    screen.document(
        {
            "folder": result.folder,
            "verdict": result.verdict,
            "missed": result.missed,
            "result": outcome.model_dump(mode="json"),
            "front": json.loads(result.front.to_json(orient="records", double_precision=15)),
            "exit_status": status,
        }
    )
    if interrupted:
        screen.note("Interrupted. The best so far is exported; the same command resumes the search.")
    raise typer.Exit(status)


def _show_front(screen: Terminal, result: SearchResult) -> None:
    outcome, trials = result.manifest.result, result.trials
    speed = "qps" if outcome.objective == "qps" else "fp16_share"
    baselines = {"fp32": outcome.baseline, "all-fp16": "all-FP16"}
    front = result.front["trial"].tolist()
    thinned = front[:: -(-len(front) // _MOST_SHOWN)]
    shown = trials[trials["trial"].isin(thinned) | trials["chosen"] | trials["origin"].isin(baselines)]
    quantized = quantized_among(outcome.format_shares)
    formats = "narrow" if quantized else "+".join(precision.name for precision in outcome.format_shares)
    table = make_table(
        ">trial", f">QPS\n{outcome.qps_source}", f">similarity\n{outcome.similarity_source}",
        f">{formats}\nmult-adds", f">{formats}\nactivations", *(f">{p.name}\nmult-adds" for p in quantized),
        ">FP32\nlayers", "",
    )  # fmt: skip
    for row in shown.sort_values(speed, ascending=False).to_dict("records"):
        notes = [baselines.get(row["origin"]), "chosen" * row["chosen"]]
        if not row["qualifies"]:
            notes.append(row["objection"])
        table.add_row(
            str(row["trial"]),
            f"{row['qps']:,.1f}" if row["qps"] and row["qps"] > 0 else "failed",
            "" if isinstance(row["failure"], str) else f"{row['similarity']:.6f}",
            f"{row['fp16_mac_share']:.1%}",
            f"{row['fp16_activation_share']:.1%}",
            *(f"{row[f'{precision}_mac_share']:.1%}" for precision in quantized),
            str(row["fp32_layers"]),
            ", ".join(filter(None, notes)),
            style="bold green" if row["chosen"] else "",
        )
    screen.say("", table)
    if len(thinned) < len(front):
        screen.say(f"pareto.csv has all {len(front)} points of the front.", style="dim")


def show_patterns(screen: Terminal, patterns: Sequence[Pattern]) -> None:
    """Lists the first few under their precisions, and counts the rest under theirs."""
    for precision in sorted({pattern.precision for pattern in patterns}, key=lambda name: (name != "FP32", name)):
        screen.say("", f"Kept in {precision}:")
        own = [pattern for pattern in patterns if pattern.precision == precision]
        shown = max(sum(pattern.precision == precision for pattern in patterns[:_MOST_SHOWN]), 1)
        for pattern in own[:shown]:
            count = f"{len(pattern.layers)} layers, " if len(pattern.layers) > 1 else ""
            screen.say(f"  {pattern.name} ({count}{some(pattern.op_types.split(', '), 6)})")
            screen.say(f"    {pattern.reason}", style="dim")
        if rest := len(own) - shown:
            screen.say(f"  and {rest} more pattern{'s' * (rest > 1)}, which the manifest lists.")


def _show_constants(screen: Terminal, result: SearchResult) -> None:
    formats = label(*(precision for precision in result.manifest.result.format_shares if precision in FLOATS))
    if clamped := result.manifest.saturated_constants:
        limit = result.manifest.build.clamp_to
        where = (
            f"{limit:g}, which leaves room for the scores that a mask is added to" if limit else f"the {formats} range"
        )
        screen.say(f"Clamped to {where}: {some(clamped, 3)}.")
    if tiny := result.manifest.underflowing_constants:
        screen.say(f"Values too small for {formats} become the least that it holds in: {some(tiny, 3)}.")
