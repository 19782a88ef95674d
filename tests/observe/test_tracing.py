from pathlib import Path

import numpy as np
import pytest
from onnx import helper

from mpsearch.data.shapes import shapes_of
from mpsearch.model.load import load_model
from mpsearch.observe import on_demand
from mpsearch.observe.reference import observed_shapes, open_cpu
from mpsearch.observe.tracing import trace
from tests import field_cases
from tests.graphs import load, normal, parse, samples_in


def traced(model, sample, **settings):
    return trace(model, shapes_of(sample), lambda: sample, (), **settings)


@pytest.fixture
def ran(monkeypatch):
    """The op types of the nodes that were run."""
    op_types, session = [], on_demand.PlainSession

    def watched(part, custom_ops):
        op_types.extend(node.op_type for node in part.proto.graph.node)
        return session(part, custom_ops)

    monkeypatch.setattr(on_demand, "PlainSession", watched)
    return op_types


def assert_traced_as_run(folder):
    model, sample = load_model(folder / "model.onnx"), samples_in(folder / "search")[0]
    found, real = traced(model, sample), observed_shapes(open_cpu(model, ()), sample)
    assert found.failure is None and {name: found.shapes.get(name) for name in real} == real


@pytest.mark.parametrize("name", ["attention_mask_constant", "resize_scales", "float_index", "generated_tensors"])
def test_the_shapes_are_those_of_a_real_run(case, name):
    assert_traced_as_run(case(name).folder)


@pytest.mark.parametrize("name", field_cases.CASES)
def test_the_shapes_of_the_field_cases_are_those_of_a_real_run(name):
    field_cases.write(name, Path())
    assert_traced_as_run(Path())


def test_a_computed_shape_runs_only_the_nodes_that_compute_it(ran):
    text = """g (float[n,8] x) => (y) <int64[1] two = {2}, int64[1] rest = {-1}> {
        a = MatMul(x, w) s = Shape<end = 1>(a) half = Div(s, two) target = Concat<axis = 0>(half, rest)
        b = Reshape(a, target) y = Relu(b) }"""
    found = traced(load(parse(text, w=normal(8, 8))), {"x": normal(6, 8)})
    assert (found.shapes["y"], found.by_data, ran) == ((3, 16), False, ["Div", "Concat"])


def test_a_shape_that_depends_on_data_runs_what_is_before_it_once_and_nothing_behind_it(ran):
    text = """g (float[100] x) => (y, z) { a = Relu(x) i = NonZero(a) f = Cast<to = 1>(i) y = Exp(f)
        b = Sub(a, x) z = NonZero(b) }"""
    found = traced(load(parse(text)), {"x": np.arange(100, dtype=np.float32) - 29})
    assert (found.shapes["y"], found.shapes["z"], found.by_data) == ((1, 70), (1, 29), True)
    assert ran == ["Relu", "NonZero", "Sub", "NonZero"]


LOOP = """g (float[t,4,8] x, float[4,8] start) => (y, rows) <int64 zero = {0}, int64 one = {1}, bool yes = {1}> {
    s = Shape(x) steps = Gather(s, zero)
    y, rows = Loop(LIMIT, yes, start) <body = body (int64 i, bool go, float[] h)
        => (bool again, float[] next, float[] row) {
        item = Gather(x, i) sum = Add(item, h) shape = Shape(sum) same = Reshape(sum, shape) next = MatMul(same, w)
        row = Identity(next) later = Add(i, one) again = CONDITION }> }"""


@pytest.mark.parametrize("steps", [10, 1000])
@pytest.mark.parametrize(("limit", "condition"), [("steps", "Identity(go)"), ('""', "Less(later, steps)")])
def test_a_loop_costs_each_of_its_trips(steps, limit, condition, ran):
    model = load(parse(LOOP.replace("LIMIT", limit).replace("CONDITION", condition), w=normal(8, 8) / 8))
    found = traced(model, {"x": normal(steps, 4, 8), "start": normal(4, 8)}, made_up=True)
    assert found.work(model).multiply_adds.sum() == steps * 4 * 8 * 8
    assert found.shapes["rows"] == (steps, 4, 8) and not found.caveats()
    assert ("Loop" in ran) is (limit != "steps")


def test_a_loop_that_never_ends_is_stopped_and_named(monkeypatch):
    monkeypatch.setattr("mpsearch.observe.tracing._PATIENCE_SECONDS", 0)
    text = """g (float[2] x) => (y) <bool yes = {1}> { [spin] y = Loop("", yes, x) <body = b
        (int64 i, bool go, float[2] h) => (bool again, float[2] next) { again = Identity(go) next = Neg(h) }> }"""
    found = traced(load(parse(text)), {"x": normal(2)}, made_up=True)
    assert found.trips == {"spin": 256} and "spin did not end" in found.caveats()[0]


def test_bodies_of_scan_and_if_get_their_shapes(ran):
    text = """g (float[3,5,8] x, bool c) => (y) {
        r = Scan<num_scan_inputs = 1, scan_input_axes = [1], body = b (float[a,b] row) => (float[a,c] out) {
            s = Shape(row) same = Reshape(row, s) out = MatMul(same, w) }>(x)
        y = If(c) <then_branch = t () => (float[] p) { p = Relu(r) }, else_branch = e () => (float[] q) {
            q = Concat<axis = 0>(r, r) }> }"""
    model = load(parse(text, w=normal(8, 2)))
    found = traced(model, {"x": normal(3, 5, 8), "c": np.array(False)})
    assert ran == []
    assert found.shapes["y"] == (10, 3, 2) and found.work(model).multiply_adds.sum() == 5 * 3 * 8 * 2


@pytest.mark.parametrize(
    ("call", "multiply_adds"),
    [
        ("FusedMatMul<transB = 1>(x, tall)", 20 * 32 * 96),
        ("Attention<num_heads = 2>(x, wide, bias)", 20 * 32 * 96 + 2 * 20 * 32 * 10),
        ("MultiHeadAttention<num_heads = 2>(x, x, x)", 2 * 20 * 32 * 10),
        ("FastGelu(x)", 0),
    ],
)
def test_operators_of_onnx_runtime_are_counted(call, multiply_adds):
    text = f"g (float[2,10,32] x) => (float[a,b,c] y) {{ t = com.microsoft.{call} y = Relu(t) }}"
    proto = parse(text, tall=normal(96, 32), wide=normal(32, 96), bias=normal(96))
    proto.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    model = load(proto)
    found = traced(model, {"x": normal(2, 10, 32)})
    work = found.work(model)
    assert work.multiply_adds.sum() == multiply_adds and work.activations.min() >= 20 * 32 and not found.caveats()


def test_a_plugin_is_guessed_and_named():
    model = load(
        parse("g (float[100,8] x) => (float[n,8] y) { [own] t = local.Own(x) y = MatMul(t, w) }", w=normal(8, 8))
    )
    found = traced(model, {"x": normal(100, 8)})
    assert found.work(model).multiply_adds.sum() == 100 * 8 * 8 and "own did not run" in found.caveats()[0]
