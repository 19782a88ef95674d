"""Localization leaves in FP32 only what spares a rounding."""

from mpsearch import Options
from mpsearch.records.formats import FP16
from mpsearch.search.localization.localize import Localizer
from mpsearch.system.progress import Progress
from tests.emulation import emulated_setup
from tests.graphs import normal, parse, save

CANCELLING = """g (float[8,8] x) => (float[8,8] y) <float offset = {2000}> {
    a = MatMul(x, w) [island] t = Transpose(a) b = MatMul(t, w) [up] c = Add(b, offset) [down] y = Sub(c, offset) }"""


def test_a_view_between_two_fp16_nodes_does_not_stay_fp32(monkeypatch):
    path = save(parse(CANCELLING, w=normal(8, 8)))
    options = Options(data=[{"x": normal(8, 8, seed=1)}], backend="emulate", objective="fp16-share", tf32=False)
    setup = emulated_setup(path, options)
    model = setup.problem.model
    kept = model.mask(model.by_name[name].position for name in ("island", "up", "down"))

    # The ladder and the bisection skip steps of so little gain, so in a large model they can end here.
    monkeypatch.setattr("mpsearch.search.localization.localize.make_ladder", lambda *_: [])
    monkeypatch.setattr("mpsearch.search.localization.localize.retreats", lambda *_: iter(()))
    monkeypatch.setattr("mpsearch.search.localization.localize.descend", lambda *_: model.flexible & ~kept)
    answer = Localizer(setup.problem, setup.screen, 5e-5, Progress()).localize().answer
    assert [node.name for node in model.nodes if not answer.where(FP16)[node.position]] == ["up", "down"]
