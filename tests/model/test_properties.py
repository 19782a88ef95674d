"""Properties that hold for any graph and any assignment."""

import random

import numpy as np
import onnx
import pytest

from mpsearch.backends.emulator import Emulator
from mpsearch.model.load import load_model
from mpsearch.model.protos import all_graphs, all_nodes
from tests.graphs import normal, parse, rewritten, run_reference, save
from tests.node_cases import cases_with_fp32_inputs, check_case, check_rewrites


class RandomGraph:
    """Over 4x4 tensors, with nested If, Loop and Scan. Sibling scopes use the same names again."""

    def __init__(self, seed):
        self.rng = random.Random(seed)

    def block(self, visible, prefix, depth):
        lines, pick = [], self.rng.choice
        for index in range(self.rng.randint(2, 6)):
            out, a, b = f"{prefix}{index}", pick(visible[-3:]), pick(visible)
            kind = pick(
                ["unary", "binary", "binary", "cast", "call", "sequence", *["if", "loop", "scan"] * (depth < 2)]
            )
            name = pick(["", "[twin]", f"[{out}]"])
            if kind == "unary":
                lines.append(f"{name} {out} = {pick(['Relu', 'Neg', 'Transpose', 'Identity', 'Abs'])}({a})")
            elif kind == "binary":
                lines.append(f"{name} {out} = {pick(['Add', 'Sub', 'Max', 'Mul'])}({a}, {b})")
            elif kind == "cast":
                lines += [f"{out}c = Cast<to = {pick([1, 11])}>({a})", f"{name} {out} = Cast<to = 1>({out}c)"]
            elif kind == "call":
                lines.append(f"{name} {out} = local.Twice({a})")
            elif kind == "sequence":
                lines += [f"{out}s = SequenceConstruct({a}, {b})", f"{out} = SequenceAt({out}s, zero)"]
            elif kind == "if":
                branches = [self.body(visible, f"{out}_", depth, "", "") for _ in range(2)]
                lines.append(f"{name} {out} = If(flag) <then_branch = {branches[0]}, else_branch = {branches[1]}>")
            elif kind == "loop":
                inputs = f"int64 {out}i, bool {out}k, float[4,4] {out}v"
                body = self.body([*visible, f"{out}v"], f"{out}_", depth, inputs, f"bool {out}k, ")
                lines.append(f"{name} {out} = Loop(two, yes, {a}) <body = {body}>")
            else:
                body = f"s (float[4] {out}r) => (float[4] {out}t) {{ {out}t = Add({out}r, {out}r) }}"
                lines.append(f"{name} {out} = Scan({a}) <num_scan_inputs = 1, body = {body}>")
            visible = [*visible, out]
        return "\n".join(lines), visible[-1]

    def body(self, visible, prefix, depth, inputs, first_outputs):
        text, result = self.block(visible, prefix, depth + 1)
        return f"b ({inputs}) => ({first_outputs}float[4,4] {result}) {{ {text} }}"

    def model(self):
        text, result = self.block(["w", "x"], "t", 0)
        return parse(
            f"g (float[4,4] x, bool flag) => (float[4,4] {result}, float[4,4] t0) {{ {text} }}\n"
            '<domain: "local", opset_import: ["" : 18]> Twice (p) => (q) { m = Neg(p) q = Sub(p, m) }',
            w=normal(4, 4, seed=1),
            zero=np.int64(0),
            two=np.int64(2),
            yes=np.bool_(True),
        )


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs(seed):
    proto, feeds = RandomGraph(seed).model(), {"x": normal(4, 4, seed=seed), "flag": np.array(seed % 2 == 0)}
    model, assignment = check_rewrites(proto, feeds, run_reference(proto, feeds), seed)
    mixed = rewritten(model, assignment)
    assert rewritten(load_model(save(proto)), assignment).SerializeToString() == mixed.SerializeToString()
    # Each of these operators rounds once, so real FP16 arithmetic gives the very same bits.
    emulated = Emulator(model).run(assignment, feeds)
    for name, value in run_reference(mixed, feeds).items():
        np.testing.assert_array_equal(emulated[name], value)
    inserted = [node for node in all_nodes(mixed.graph.node) if node.name not in model.by_name]
    read = {name for node in all_nodes(mixed.graph.node) for name in node.input}
    read |= {info.name for graph in all_graphs(mixed.graph) for info in graph.output}
    sources = [node.input[0] for node in inserted]
    assert len(set(sources)) == len(sources) and not set(sources) & {"w", *(node.output[0] for node in inserted)}
    assert all(node.op_type == "Cast" and node.output[0] in read for node in inserted)
    onnx.checker.check_model(proto)


def test_a_seeded_part_of_the_onnx_node_tests():
    assert sum(map(check_case, random.Random(0).sample(cases_with_fp32_inputs(), 250))) > 150
