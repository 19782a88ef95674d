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


def time_interleaved(timers: Sequence[Timer]) -> list[Timing]:
    """Times each in turn, round after round, so that drift in clocks or load hits all alike."""
    calls = [_warm_up(timer) for timer in timers]
    rounds: list[list[Latencies]] = [[] for _ in timers]
    while len(rounds[0]) < LEAST_ROUNDS or (len(rounds[0]) < MOST_ROUNDS and _worth_more(rounds)):
        for timer, count, done in zip(timers, calls, rounds, strict=True):
            done.append(timer(count))
    return [summarize(done) for done in rounds]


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
    """Returns how many calls fill a round. The first call may compile kernels, and does not count."""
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
    return spent < 3 and max(widths) > WANTED_HALF_WIDTH
