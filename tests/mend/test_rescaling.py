"""The parts of the search for exponents."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from mpsearch.mend.rescaling.bodies import BodySession
from mpsearch.mend.rescaling.exponents import Part
from mpsearch.mend.rescaling.program import Hinge, Program
from mpsearch.mend.rescaling.proof import proven
from mpsearch.mend.rescaling.spans import span_of, statistics
from mpsearch.records.reasons import Cause
from tests.emulation import reference_of
from tests.graphs import load, normal, parse

ROWS = np.float32([[3, -4], [0, 0], [0.3, 0.4]])


def test_a_span_leaves_out_zero_rows_and_fillers():
    plain = span_of(statistics(ROWS))
    assert (plain.peak, plain.has_fillers) == (4, False)
    assert (plain.quiet, plain.typical) == pytest.approx((0.125**0.5, (12.5**0.5 + 0.125**0.5) / 3))
    for filler in (-1e9, np.finfo(np.float32).min, -np.inf):
        assert span_of(statistics(np.where(ROWS == 0, np.float32(filler), ROWS))) == replace(plain, has_fillers=True)
    loud = span_of(statistics(np.float32([-1e9, -5e7, 2e8])))
    assert (loud.peak, loud.has_fillers) == (1e9, False)


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("values", [ROWS, np.where(ROWS == 0, np.float32(-1e9), ROWS), np.float32(-2), ROWS[:0]])
def test_a_body_gives_the_same_figures_as_the_outer_graph(opset, values):
    text = """g (float[] x, bool flag) => (float[] y) { y = If(flag) <
        then_branch = t () => (float[] a) { a = Loop(two, flag, x) <
            body = b (int64 i, bool k, float[] v) => (bool going, float[] twice) {
                going = Identity(k) twice = Add(v, v) }> },
        else_branch = e () => (float[] b) { b = Neg(x) }> }"""
    session = BodySession(load(parse(text, opset, two=np.int64(2))), ())
    found = session.run({"x": np.asarray(values), "flag": np.array(True)})
    assert found.keys() == {"a", "v", "twice"}
    assert found["a"] == pytest.approx(statistics(np.asarray(4 * values)))
    assert found["v"] == pytest.approx(np.maximum(*(statistics(np.asarray(k * values)) for k in (1, 2))))


def test_one_large_step_is_preferred_to_several_small_ones():
    program = Program()
    chain = [program.variable() for _ in range(5)]
    program.bound(chain[0], 0, 0)
    steps = [program.step(start, end, 1, -14, 15) for start, end in pairwise(chain)]
    program.hinges += [
        Hinge(chain[2], -4, 50),
        Hinge(chain[4], -9, 50),
        Hinge(chain[1], 0, -1),
        Hinge(chain[2], -6, -0.1),
    ]
    assert program.solve()[steps].tolist() == [0, -9, 0, 0]


def test_an_overflow_that_cannot_be_mended_moves_nothing():
    program = Program()
    program.bound(stuck := program.variable(), lower=-3)
    program.equations.append({(square := program.variable()): 1, (root := program.variable()): -2})
    program.hinges += [Hinge(stuck, -5, 50, all_or_nothing=True), Hinge(square, -5, 50, all_or_nothing=True)]
    assert program.solve()[[stuck, square, root]].tolist() == [0, -6, -3]


def test_a_part_that_changes_an_output_is_dropped(caplog):
    text = """g (float[4,4] x) => (float[4,4] y, float[4,4] z) {
        [up] a = Mul(x, big) [down] y = Mul(a, small) [in] b = Mul(x, least) [out] z = Div(b, least) }"""
    model = load(parse(text, big=np.float32(1e5), small=np.float32(1e-5), least=np.float32(1e-30)))
    reference = reference_of(model, [{"x": normal(4, 4)}])
    sound = Part({0: {1: -4, 2: -4}, 1: {0: -4, 1: 4}}, {0: Cause.SCALED_DOWN(what="it", before=1e5, after=6e3)})
    # These values become subnormal in FP32 itself, and lose bits.
    lossy = Part({2: {1: -40, 2: -40}, 3: {0: -40, 1: -40}}, {2: sound.reasons[0]})
    assert [item.layer for item in proven(model, [lossy, sound], {}, reference, ())] == ["up", "down"]
    assert "Not rescaled around in, because the FP32 outputs would change" in caplog.text
