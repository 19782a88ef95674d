"""Turns latencies into QPS with a confidence interval."""

import math
import time
from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import stdtrit

from mpsearch.backends.isolation.runtime import Latencies
from mpsearch.records.measurement import Timing

Timer = Callable[[int], Latencies]
"""Times so many back-to-back calls."""
WARM_UP_SECONDS = 0.2
ROUND_SECONDS = 0.05
LEAST_ROUNDS = 10
MOST_ROUNDS = 30
WANTED_HALF_WIDTH = 0.01
"""Rounds go on until the interval is this tight, relatively."""
SUSTAINED_SECONDS = 3.0
"""As long as trtexec runs."""
_SETTLING_SECONDS = 1.0
"""The start of a sustained run does not count, so that the card's clock can settle."""
_MOST_SUSTAINED_CALLS = 200_000


def time_interleaved(timers: Sequence[Timer]) -> list[Timing]:
    """Times each in turn, round after round, so that drift in clocks or load hits all alike."""
    calls = [_warm_up(timer) for timer in timers]
    rounds: list[list[Latencies]] = [[] for _ in timers]
    while len(rounds[0]) < LEAST_ROUNDS or (len(rounds[0]) < MOST_ROUNDS and _worth_more(rounds)):
        for timer, count, done in zip(timers, calls, rounds, strict=True):
            done.append(timer(count))
    return [summarize(done) for done in rounds]


def confirm_sustained(timer: Timer, timing: Timing) -> Timing:
    """Times one run without gaps, in which a card at its power limit slows down. It counts if it is clearly slower."""
    calls = int(np.clip(SUSTAINED_SECONDS * timing.qps, LEAST_ROUNDS, _MOST_SUSTAINED_CALLS))
    run = timer(calls + int(calls * _SETTLING_SECONDS / SUSTAINED_SECONDS))
    stretches = np.array_split(run.seconds[-calls:], LEAST_ROUNDS)
    sustained = summarize([Latencies(stretch.tolist(), run.cuda_graph) for stretch in stretches])
    return sustained if timing.interval and sustained.qps < timing.interval[0] else timing


def summarize(rounds: Sequence[Latencies]) -> Timing:
    """Calls in one round are not independent, so the 95% interval is over the rounds' means."""
    means = np.array([np.mean(item.seconds) for item in rounds])
    # On a log scale, which keeps both ends positive.
    spread = math.exp(stdtrit(len(means) - 1, 0.975) * means.std(ddof=1) / means.mean() / math.sqrt(len(means)))
    qps = float(1 / means.mean())
    median, tail = np.percentile(np.concatenate([item.seconds for item in rounds]), [50, 99]) * 1000
    return Timing(
        qps=qps,
        source="measured",
        interval=(qps / spread, qps * spread),
        latency_p50_ms=median,
        latency_p99_ms=tail,
        cuda_graph=all(item.cuda_graph for item in rounds),
    )


def _warm_up(timer: Timer) -> int:
    """Returns how many calls fill a round. The first call loads the sample and may compile kernels."""
    timer(1)
    calls, end = 1, time.monotonic() + WARM_UP_SECONDS
    while True:
        seconds = timer(calls).seconds
        calls = int(np.clip(ROUND_SECONDS / max(np.median(seconds), 1e-9), 1, 2000))
        if time.monotonic() >= end:
            return calls


def _worth_more(rounds: Sequence[Sequence[Latencies]]) -> bool:
    """A slow model stops at about the three seconds that trtexec spends."""
    spent = max(sum(sum(item.seconds) for item in done) for done in rounds)
    widths = [timing.interval[1] / timing.qps - 1 for timing in map(summarize, rounds) if timing.interval]
    return spent < SUSTAINED_SECONDS and max(widths) > WANTED_HALF_WIDTH
