"""How a search spends its trials. That depends on what one costs: an engine build, or a few emulated runs."""

from dataclasses import dataclass

import numpy as np

from mpsearch.analysis.problem import Problem
from mpsearch.analysis.reference import Reference
from mpsearch.records.options import Options

_ENGINE_TRIALS = 30
_ENGINE_PROMISE = 0.01
"""A build is worth its minutes only if it promises this much more hypervolume."""


@dataclass(frozen=True)
class Policy:
    trials: int
    least_promise: float = 0.0003
    """The share by which a candidate must promise to enlarge the front's hypervolume."""
    sampler_share: float = 0.0
    """The share of the trials that is kept for the sampler."""
    sampler_asks: int = 24
    sampler_optimism: float | None = None
    """By how much the forecast is brightened for the sampler's proposals. With None they need no promise or screen."""
    trials_per_ladder: int = 1
    ends_at_all_fp16: bool = False
    """Whether the search ends once a passing all-FP16 is the fastest."""
    confirmation_share: float = 0.0
    """The share of the time that is kept for measuring the front again. With 0 it is not measured again."""
    answer_is_free: bool = False
    """Whether localization has already measured its answer, which then gets its trial even after the deadline."""


def engine_policy(options: Options) -> Policy:
    """A user who names a number of trials wants the search to go on for small gains."""
    if options.trials:
        return Policy(options.trials, sampler_asks=96, sampler_optimism=0.3, confirmation_share=0.2)
    return Policy(
        _ENGINE_TRIALS,
        _ENGINE_PROMISE,
        sampler_optimism=0.0,
        ends_at_all_fp16=not options.target_qps,
        confirmation_share=0.2,
    )


def emulation_policy(options: Options, problem: Problem, reference: Reference) -> Policy:
    # Planning and storing a trial take about as long as six runs.
    runs = len(reference.samples) + 6
    affordable = problem.runs_in(10, reference.extra_seconds(reference.variants) / runs) // runs
    return Policy(
        options.trials or int(np.clip(affordable, 14, 40)),
        sampler_share=0.2,
        sampler_asks=96 if options.trials else 24,
        # The trials of a long model are cheaper than a new ladder.
        trials_per_ladder=1 + len(problem.model.nodes) // 1500,
        answer_is_free=True,
    )
