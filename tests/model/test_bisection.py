import itertools

import numpy as np
import pytest

from mpsearch.cost.cards import find_card
from mpsearch.cost.kernels import Kernels
from mpsearch.cost.roofline import roofline
from mpsearch.cost.work import measure_work
from mpsearch.model.bisection import descend
from mpsearch.model.groups import find_groups
from mpsearch.model.load import load_model
from mpsearch.observe.guards import Guards
from mpsearch.records.assignment import Move
from mpsearch.records.formats import FP16
from mpsearch.search.localization.noise import NoiseModel
from mpsearch.search.tradeoff import cheapest
from tests.graphs import load


def test_descent_finds_separate_faults_in_few_steps():
    faulty, tried = [3, 400, 401, 990], []

    def passes(fp16):
        tried.append(fp16)
        return not fp16[faulty].any()

    reached = descend(passes, np.zeros(1000, bool), np.ones(1000, bool), np.arange(1000), np.ones(1000), 200)
    assert np.flatnonzero(~reached).tolist() == faulty
    assert len(tried) < 50


def test_groups_hold_norm_chains_and_attention_cores(case):
    for name, members, outsider in [
        ("layernorm_overflow", ["Pow_6", "ReduceMean_7", "Add_8", "Sqrt_9", "Div_10"], "MatMul_11"),
        ("attention_mask_constant", ["MatMul_16", "Mul_17", "Add_18", "Softmax_19", "MatMul_20"], "MatMul_7"),
    ]:
        model = load_model(case(name).model)
        labels = dict(zip(model.by_name, find_groups(model), strict=True))
        assert {labels[member] for member in members} == {labels[members[0]]} != {labels[outsider]}


@pytest.mark.parametrize(
    ("name", "guarded"),
    [("float_index", ["Mul_4", "Add_5"]), ("resize_scales", ["Mul_6", "Concat_7"]), ("generated_tensors", ["Cast_5"])],
)
def test_floats_that_become_positions_are_guarded(case, name, guarded):
    model = load_model(case(name).model)
    assert [model.nodes[position].name for position in sorted(Guards(model, model.outputs).held)] == guarded


FORKED = """g (float[512,512] x) => (float[512,512] y, float[512,512] c) {
    a = MatMul(x, x) b = Relu(a) c = MatMul(b, x) d = Transpose(c) e = Add(d, b) f = Softmax(e)
    g = MatMul(f, f) h = Tanh(g) y = Mul(h, a) }"""


@pytest.mark.parametrize("price", [0, 1e-6, 4e-6, 1e-5, 1])
def test_the_cut_is_the_exhaustive_optimum(price):
    model = load(FORKED)
    cost = roofline(model, measure_work(model, {"x": (512, 512)}), find_card("T4"), Kernels()).of_move(
        Move(model.all_fp32(), FP16, model.mask())
    )
    sites = NoiseModel.prior(model, FP16).sites
    noise = NoiseModel(sites, np.random.default_rng(0).exponential(size=sites.shape[0]) ** 3)
    allowed = model.flexible & ~model.mask([5])

    def total(fp16):
        return cost.total(fp16) + price * noise.predict(fp16)

    best = min(total(np.array(bits) & allowed) for bits in itertools.product([False, True], repeat=9))
    assert total(cheapest(cost, allowed, model.mask(), noise, price)) == pytest.approx(best, rel=1e-6)


def test_the_noise_model_finds_a_loud_site_from_sums():
    model = load(FORKED)
    prior = NoiseModel.prior(model, FP16)
    truth = NoiseModel(prior.sites, np.where(np.arange(len(prior.site_noise)) == 4, 1e-3, 1e-8))
    masks = [model.mask([position]) for position in range(9)]
    fitted = prior.fit([(mask, truth.predict(mask)) for mask in masks])
    assert fitted.site_noise.argmax() == 4
    assert fitted.predict(model.flexible) == pytest.approx(1e-3, rel=0.05)
