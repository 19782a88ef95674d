"""Compares the search's front with others on equal terms."""

import itertools
from functools import cached_property
from unittest import mock

import numpy as np

import mpsearch
from mpsearch.model.groups import split_by
from mpsearch.records.assignment import Assignment
from mpsearch.search.choice import hypervolume
from mpsearch.search.screen import EmulatedScorer
from tests.emulation import emulated_setup

SMALL_CASES = ("layernorm_overflow", "epsilon_underflow", "attention_mask_constant", "external_data", "existing_casts")
_MOST_UNITS = 14


class Arena:
    """For a folder with model.onnx and search/. The reference point is FP32's speed and the similarity floor."""

    def __init__(self, folder, objective):
        self.options = mpsearch.Options(
            data=folder / "search", backend="emulate", objective=objective, build_check=False
        )
        self.setup = emulated_setup(folder / "model.onnx", self.options)
        self.model = self.setup.problem.model
        self.corner = self.evaluate(self.model.all_fp32())[0], self.setup.problem.goals.min_similarity

    def evaluate(self, assignment):
        """Speed and similarity. One sample below the floor settles it, since such a point adds no volume."""
        scorer = self.setup.screen.scorer
        share = self.setup.problem.work.shares(assignment.narrowed).mean
        speed = 1 / self.setup.seconds.total(assignment) if self.options.objective == "qps" else share
        scores = scorer.on(assignment, [scorer.reference.samples[0].id])
        if not scorer.comparer.goals.shortfalls(scores):
            scores = scorer.on(assignment, scorer.reference.cases)
        return speed, scores.similarity

    def hypervolume(self, pairs):
        return hypervolume(pairs, self.corner)

    @cached_property
    def units(self):
        """Single nodes where they are few enough, else groups."""
        positions = np.flatnonzero(self.model.flexible)
        return split_by(
            positions, np.arange(len(self.model.nodes)) if len(positions) <= _MOST_UNITS else self.setup.problem.groups
        )

    @cached_property
    def exhaustive(self):
        choices = itertools.product([False, True], repeat=len(self.units))
        masks = (self.model.mask(itertools.chain(*itertools.compress(self.units, choice))) for choice in choices)
        return self.hypervolume([self.evaluate(Assignment.of(mask)) for mask in masks])

    def search(self, out, seed):
        """The hypervolume of mpsearch's front, and how many assignments it emulated in all."""
        with mock.patch.object(EmulatedScorer, "_row", autospec=True, side_effect=EmulatedScorer._row) as row:
            front = mpsearch.optimize(self.model.path, self.options, out=out, seed=seed).front
        speeds = front["qps" if self.options.objective == "qps" else "fp16_share"]
        return self.hypervolume(zip(speeds, front["similarity"], strict=True)), len(
            {call.args[1] for call in row.call_args_list}
        )
