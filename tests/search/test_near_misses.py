import numpy as np

import mpsearch
from mpsearch.records.formats import FP16
from mpsearch.search.localization.near_misses import retreats
from mpsearch.search.localization.noise import Attempt, NoiseModel
from tests.emulation import emulated_setup
from tests.graphs import normal, parse, save


def test_a_near_miss_loses_just_enough_of_its_noise():
    steps = " ".join(f"t{index + 1} = MatMul(t{index}, w{index})" for index in range(20))
    weights = {f"w{index}": normal(8, 8, seed=index) / 3 for index in range(20)}
    path = save(parse(f"g (float[4,8] t0) => (float[4,8] t20) {{ {steps} }}", **weights))
    problem = emulated_setup(path, mpsearch.Options(backend="emulate", objective="fp16-share")).problem
    cost, everything, noise = problem.cost, problem.model.flexible, NoiseModel.prior(problem.model, FP16)
    fp32 = cost.total(problem.forced)

    def steps_from(load, to_beat=fp32, *earlier):
        return list(retreats(problem, cost, noise, [Attempt(everything, load), *earlier], to_beat))

    (step,) = steps_from(1.1)
    assert 0.55 < noise.predict(step) / noise.predict(everything) <= (0.9 / 1.1) ** 2
    assert not np.array_equal(steps_from(1.1, fp32, Attempt(step, 5))[0], step)
    assert not steps_from(5) and not steps_from(0.9) and not steps_from(1.1, cost.total(step))
