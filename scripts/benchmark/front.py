"""The front's hypervolume: beside exhaustive search on small models, and beside TPE and NSGA-II on the T5 encoder."""

import statistics
import tempfile
from pathlib import Path

import numpy as np
import optuna
from environments import RUNS, exported

from mpsearch.records.assignment import Assignment
from tests import cases
from tests.fronts import SMALL_CASES, Arena

SEEDS, EVALUATION_FACTOR = range(5), 5
SAMPLERS = {"TPE": optuna.samplers.TPESampler, "NSGA-II": optuna.samplers.NSGAIISampler}


def unseeded(arena: Arena, sampler: optuna.samplers.BaseSampler, evaluations: int) -> float:
    """A choice per node. The sampler is told the floor as a constraint, and gets the search's saturation for free."""
    study, positions = (
        optuna.create_study(directions=["maximize"] * 2, sampler=sampler),
        np.flatnonzero(arena.model.flexible),
    )
    space = {str(position): optuna.distributions.CategoricalDistribution([False, True]) for position in positions}
    pairs = []
    for _ in range(evaluations):
        trial = study.ask(space)
        fp16 = arena.model.mask(position for position in positions if trial.params[str(position)])
        pairs.append(arena.evaluate(Assignment.of(fp16)))
        trial.set_constraint("floor", arena.corner[1] - pairs[-1][1])
        study.tell(trial, pairs[-1])
    return arena.hypervolume(pairs)


def main() -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    RUNS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=RUNS) as name:
        for case in SMALL_CASES:
            cases.write(case, Path(name, case), 0)
            arena = Arena(Path(name, case), "fp16-share")
            shares = [arena.search(Path(name, f"{case}-{seed}"), seed)[0] / arena.exhaustive for seed in SEEDS]
            print(f"{case}: {len(arena.units)} units, {min(shares):.2%} to {max(shares):.2%} of exhaustive", flush=True)
        arena, volumes = Arena(exported("t5-small-encoder"), "qps"), {}
        for seed in SEEDS:
            volume, evaluations = arena.search(Path(name, str(seed)), seed)
            found = {"mpsearch": volume}
            found |= {
                n: unseeded(arena, make(seed=seed), EVALUATION_FACTOR * evaluations) for n, make in SAMPLERS.items()
            }
            print(f"T5 encoder, seed {seed}, {evaluations} evaluations: {found}", flush=True)
            for label, volume in found.items():
                volumes.setdefault(label, []).append(volume)
        print("Medians:", {label: statistics.median(values) for label, values in volumes.items()})
