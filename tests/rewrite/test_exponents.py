"""A rescaled model computes the very bits of the original in FP32."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpsearch.backends.onnxruntime.cpu import PlainSession
from mpsearch.mend.rescaling.exponents import Ranges, find_parts
from mpsearch.mend.rescaling.program import Hinge, Program
from mpsearch.mend.rescaling.proof import to_scalings
from mpsearch.mend.rescaling.spans import Span
from mpsearch.model.kinds import RANDOM
from mpsearch.model.scaling import operands, rule_of
from mpsearch.records.errors import CandidateError, InputError
from mpsearch.records.manifest import Scaling
from mpsearch.rewrite.exponents import replay, rescale
from tests.graphs import load, normal, parse, rewritten
from tests.node_cases import cases_with_fp32_inputs, with_constant_operands
from tests.rewrite.test_properties import QUICK, RandomGraph

STEPS = (
    "{out} = Div({a}, w)",
    "{out} = MatMul({a}, {b})",
    "{out} = Gemm<alpha = 0.3, transB = 1>({a}, w, {b})",
    '{out} = Einsum<equation = "ij,jk->ik">({a}, {b})',
    "{out} = Pow({a}, three)",
    "{out}s = Mul({a}, {a}) {out}m = ReduceMean({out}s, last) {out}e = Add({out}m, small) {out}r = Sqrt({out}e) "
    "{out}i = Reciprocal({out}r) {out} = Mul({a}, {out}i)",
    "{out} = LayerNormalization<epsilon = 0.1>({a}, row, row)",
    "{out} = BatchNormalization({a}, row, row, row, variance)",
    "{out}c = Greater({a}, {b}) {out} = Where({out}c, {a}, small)",
    "{out}j = Concat<axis = 0>({a}, {b}) {out}, {out}u = Split<num_outputs = 2>({out}j)",
    "{out} = Clip({a}, small, three)",
    "{out} = Softmax({a})",
    "{out} = Tanh({a})",
)


class RandomArithmetic(RandomGraph):
    """Ends each block with operators that multiply, normalise or take no factor."""

    def block(self, visible, prefix, depth):
        text, last = super().block(visible, prefix, depth)
        for index in range(self.rng.randint(1, 3)):
            text += "\n" + self.rng.choice(STEPS).format(out=f"{prefix}a{index}", a=last, b=self.rng.choice(visible))
            last = f"{prefix}a{index}"
        return text, last

    def model(self):
        proto = super().model()
        more = {"three": np.float32(3), "small": np.float32(0.01), "last": np.int64([-1]), "row": normal(4, seed=2)}
        more["variance"] = np.abs(normal(4, seed=3))
        proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), name) for name, v in more.items())
        return proto


def any_exponents(model, rng):
    """Gives each node random exponents that obey its rule, whatever its neighbours have."""
    program, variables = Program(), []
    for node in model.nodes:
        rule, own = rule_of(model, node), [program.variable() for _ in operands(node)]
        for slot, variable in enumerate(own):
            program.bound(variable, *((-6, 6) if slot in rule.slots else (0, 0)))
            wanted = int(rng.choice([-4, -2, 2, 4]))
            program.hinges += [Hinge(variable, wanted, sign * rng.uniform(1, 2)) for sign in (1, -1)]
        program.equations += [{own[slot]: k for slot, k in equation.items()} for equation in rule.equations]
        variables.append(own)
    values = program.solve()
    return {position: values[own].tolist() for position, own in enumerate(variables) if values[own].any()}


def assert_same_bits(model, scaled, feeds):
    assert [*scaled.proto.graph.input, *scaled.proto.graph.output] == [
        *model.proto.graph.input,
        *model.proto.graph.output,
    ]
    assert model.by_name.keys() <= scaled.by_name.keys()
    expected, actual = (PlainSession(item).run(feeds) for item in (model, load(rewritten(scaled, scaled.all_fp32()))))
    for name, want in expected.items():
        np.testing.assert_array_equal(actual[name], want)


def within_fp32(model, feeds):
    """A chain of cubes can leave the range of FP32 itself, where no factor is exact."""
    outputs = np.abs(np.concatenate([values.ravel() for values in PlainSession(model).run(feeds).values()]))
    return ((outputs < 1e20) & ((outputs > 1e-20) | (outputs == 0))).all()


@QUICK
@given(st.randoms(use_true_random=False), st.integers(0, 999))
def test_any_exponents_that_obey_the_rules_change_no_bit(random, seed):
    model, feeds = (
        load(RandomArithmetic(random).model()),
        {"x": normal(4, 4, seed=seed), "flag": np.array(seed % 2 > 0)},
    )
    scaled = rescale(model, any_exponents(model, np.random.default_rng(seed))).model
    rewritten(scaled, scaled.all_fp16())
    if within_fp32(model, feeds):
        assert_same_bits(model, scaled, feeds)


@QUICK
@given(st.randoms(use_true_random=False), st.integers(0, 999))
def test_the_exponents_that_are_found_change_no_bit_and_let_nothing_new_overflow(random, seed):
    model, rng = load(RandomArithmetic(random).model()), np.random.default_rng(seed)
    spans = {name: Span(top, top / 8, top / 4, False) for name in model.dtypes for top in [2 ** rng.uniform(0, 19)]}
    large = {name for name, span in spans.items() if span.peak > 2**15}
    parts = find_parts(model, Ranges(spans, large, (), {}, (), model.flexible, (), {}, 2.0))
    feeds = {"x": normal(4, 4, seed=seed), "flag": np.array(seed % 2 > 0)}
    for chosen in (parts, parts[::2]):
        rescaled = replay(model, to_scalings(model, chosen, spans))
        assert all(
            exponent <= 0 or spans[name].peak * 2**exponent <= 65504 for name, exponent in rescaled.versions.values()
        )
        if within_fp32(model, feeds):
            assert_same_bits(model, rescaled.model, feeds)


def test_each_rule_is_exact_on_the_node_tests_of_onnx():
    covered, rng = set(), np.random.default_rng(0)
    for case in (case for case in cases_with_fp32_inputs() if len(case.model.graph.node) == 1):
        model = load(with_constant_operands(case))
        is_random = model.nodes[0].op_type in RANDOM or "training" in case.name
        if len(model.proto.graph.input) > 1 or is_random or not rule_of(model, model.nodes[0]).slots:
            continue
        feeds = {model.proto.graph.input[0].name: np.asarray(case.data_sets[0][0][0])}
        try:
            PlainSession(model).run(feeds)
        except CandidateError:
            continue
        if exponents := any_exponents(model, rng):
            assert_same_bits(model, rescale(model, exponents).model, feeds)
            covered.add(model.nodes[0].op_type)
    assert len(covered) > 70 and covered >= {"Attention", "GroupNormalization", "RMSNormalization", "Resize", "Scan"}


@pytest.mark.parametrize(
    "call",
    [
        'y, "", "", s = com.microsoft.SkipLayerNormalization<epsilon = 0.5>(x, x, row, row, row)',
        'y, "", "", s = com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 0.5>(x, x, row, row)',
        "y = SimplifiedLayerNormalization<epsilon = 0.5>(x, row) s = Neg(x)",
    ],
)
def test_the_fused_norms_of_onnx_runtime(call):
    proto = parse(f"g (float[1,4,4] x) => (float[1,4,4] y, float[1,4,4] s) {{ {call} }}", row=normal(4))
    proto.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    model, feeds = load(proto), {"x": normal(1, 4, 4)}
    exponents = any_exponents(model, np.random.default_rng(1))
    assert exponents[0][0]
    expected, actual = (PlainSession(item).run(feeds) for item in (model, rescale(model, exponents).model))
    assert all(np.array_equal(expected[name], actual[name]) for name in "ys")


@pytest.mark.parametrize(
    "scalings, message",
    [
        ([("gone", (1,), (1,))], "exponents for 'gone', which .* does not have"),
        ([("product", (0, 2), (1,))], "'product' would change the result of that MatMul"),
        ([("product", (2,), (2,))], "'product' would change the result"),
        ([("squash", (1,), (1,))], "'squash' would change the result of that Tanh"),
        ([("product", (0, 2), (2,))] * 2, "exponents of 'product' twice"),
        ([("product", (0, 60), (60,))], "'w' times 2\\^60 is too large for FP32"),
    ],
)
def test_edited_exponents_that_would_change_a_result_are_refused(scalings, message):
    text = "g (float[4,4] x) => (float[4,4] y) { [product] h = MatMul(x, w) [squash] y = Tanh(h) }"
    model = load(parse(text, w=1e30 * normal(4, 4)))
    with pytest.raises(InputError, match=message):
        replay(model, [Scaling(layer=layer, reads=reads, writes=writes) for layer, reads, writes in scalings])
