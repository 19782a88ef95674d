from pathlib import Path

import numpy as np
import onnx
import pytest

from mpsearch.cost.work import measure_work
from mpsearch.model.layers import identify
from mpsearch.model.load import load_model
from mpsearch.model.pins import resolve_pins
from mpsearch.records.errors import InputError
from tests.graphs import load, normal, parse, rewritten, save

FUNCTION = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'
MATMUL = "g (float[2,200] x) => (float[2,200] y) { y = MatMul(x, w) }"


def test_names_of_unnamed_duplicate_and_inlined_nodes():
    model = load(
        f"""g (float[2] x) => (float[2] y) {{
            [n] a = Relu(x) [n] b = Relu(a) c = Neg(b) [call] d = local.Outer(c) y = local.Inner(d) }}
        {FUNCTION} Outer (p) => (q) {{ [in] q = local.Inner(p) }}
        {FUNCTION} Inner (p) => (q) {{ [abs] t = Abs(p) q = Neg(t) }}"""
    )
    names = ["n", "n#1", "Neg#2", "call/in/abs", "call/in/Neg#1", "Inner#4/abs", "Inner#4/Neg#1"]
    assert [node.name for node in model.nodes] == names
    assert [node.generated_name for node in model.nodes] == [False] + [True] * 6
    assert not any(node.proto.metadata_props for node in model.nodes)


def test_a_long_unsorted_chain_with_stale_types():
    steps = " ".join(f"t{index + 1} = Relu(t{index})" for index in reversed(range(3000)))
    proto = parse(f"g (float[2] t0) => (float[2] t3000) {{ {steps} }}")
    proto.graph.value_info.append(onnx.helper.make_tensor_value_info("t5", onnx.TensorProto.INT8, [9, 9]))
    model = load(proto)
    assert model.flexible.all()
    assert len(rewritten(model, model.all_fp16()).graph.node) == 3002


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("g (float[2] x) => (float[2] y) { y = Add(x, nowhere) }", "gives nowhere"),
        ("g (float[2] x) => (float[2] y) { a = Add(x, y) y = Relu(a) }", "cycle"),
        (
            f"g (float[2] x) => (float[2] y) {{ y = local.F(x) }} {FUNCTION} F (p) => (q) {{ q = local.F(p) }}",
            "24 deep",
        ),
        (
            "g (float[2] x) => (float[2] y) { y = local.F20(x) }"
            + f"{FUNCTION} F0 (p) => (q) {{ q = Relu(p) }}"
            + "".join(f"{FUNCTION} F{i + 1} (p) => (q) {{ t = local.F{i}(p) q = local.F{i}(t) }}" for i in range(20)),
            "1,048,576 nodes, and the limit is 200,000",
        ),
    ],
)
def test_malformed_and_oversized_models_are_refused(text, message):
    with pytest.raises(InputError, match=message):
        load(text)


@pytest.fixture
def external(tmp_path):
    (tmp_path / "m").mkdir()
    path = tmp_path / "m" / "model.onnx"
    onnx.save(parse(MATMUL, w=normal(200, 200)), path, save_as_external_data=True, location="w.bin")
    return path


@pytest.mark.parametrize("where", ["../w.bin", "absolute", "link.bin"])
def test_external_data_must_stay_in_the_models_folder(external, tmp_path, where):
    outside = external.with_name("w.bin").rename(tmp_path / "w.bin")
    external.with_name("link.bin").symlink_to(outside)
    proto = onnx.load(external, load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = str(outside) if where == "absolute" else where
    external.write_bytes(proto.SerializeToString())
    with pytest.raises(InputError, match="leaves the model's folder"):
        load_model(external)


def test_a_cache_of_links_to_blobs_is_one_folder(external, tmp_path):
    for name in ("model.onnx", "w.bin"):
        (tmp_path / name).symlink_to(external.with_name(name))
    np.testing.assert_array_equal(load_model(tmp_path / "model.onnx").constants["w"], normal(200, 200))


def test_external_data_is_hashed_and_checked(external):
    before, data = identify(load_model(external)), external.with_name("w.bin")
    data.write_bytes(normal(200, 200, seed=1).tobytes())
    after = identify(load_model(external))
    assert after.sha256 != before.sha256 and after.structure_sha256 == before.structure_sha256
    data.write_bytes(b"short")
    with pytest.raises(InputError, match="truncated"):
        load_model(external)
    data.unlink()
    with pytest.raises(InputError, match=r"w\.bin, which is missing"):
        load_model(external)


PINNED = """g (float[2] x) => (float[2] y) { ["a/one"] p = Relu(x) k = Constant<value_float = 2.0>()
    ["a/two"] q = Mul(p, k) ["b:0"] r = Relu(q) [odd] y = local.Odd(r) }"""


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("b:0", ["b:0"]),
        ("a/*", ["a/one", "a/two"]),
        ("Relu", ["a/one", "b:0"]),
        ("1:3", ["a/two"]),
        ("3:", ["b:0"]),
        ("Mul,b:0", ["a/two", "b:0"]),
    ],
)
def test_pins(pattern, names):
    model = load(PINNED)
    assert [model.nodes[position].name for position in np.flatnonzero(resolve_pins(model, [pattern], [])[0])] == names


@pytest.mark.parametrize(
    ("fp32", "fp16", "message"),
    [(["Rleu"], [], "Did you mean 'Relu'"), (["Relu"], ["a/*"], "both match a/one"), ([], ["odd"], "custom operator")],
)
def test_bad_pins(fp32, fp16, message):
    with pytest.raises(InputError, match=message):
        resolve_pins(load(PINNED), fp32, fp16)


@pytest.mark.parametrize(
    ("node", "x", "w", "expected"),
    [
        ("MatMul(x, w)", (5, 2, 3), (3, 7), 5 * 2 * 3 * 7),
        ("Gemm<transA = 1>(x, w)", (3, 2), (3, 7), 2 * 3 * 7),
        ("Conv<group = 2>(x, w)", (1, 4, 6), (8, 2, 3), 8 * 4 * 2 * 3),
        ("ConvTranspose(x, w)", (1, 4, 6), (4, 5, 3), 4 * 6 * 5 * 3),
        ('Einsum<equation = "...ij,jk->...ik">(x, w)', (5, 2, 3), (3, 7), 5 * 2 * 3 * 7),
        ("RNN<hidden_size = 3>(x, w, w)", (5, 2, 3), (1, 3, 3), 5 * 2 * 18),
    ],
)
def test_multiply_adds(node, x, w, expected):
    model = load_model(save(parse(f"g (float[] x) => (float[] y) {{ y = {node} }}", w=normal(*w)), Path("m.onnx")))
    assert measure_work(model, {"x": x}).multiply_adds.sum() == expected
