import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

import mpsearch
from tests.cases import CASES
from tests.graphs import normal, parse, save

KINDS = {
    "epsilon_underflow": "underflow",
    "attention_mask_constant": "constant_range",
    "weights_out_of_range": "constant_range",
    "rotary_angles": "rounding",
    "float_index": "rounding",
}
TWO_FAULTS = """g (float[8,64] x) => (float[8,64] y) {
    [grow] a = Mul(x, big) [square] b = Mul(a, a) [root] c = Sqrt(b) [shrink] d = Div(c, big) e = Tanh(d) f = Neg(e)
    [offset] g = Add(f, far) [sine] y = Sin(g) }"""


@pytest.fixture
def debug(cli):
    def run(*arguments, backend="emulate", status=3):
        return json.loads(cli("debug", *arguments, "--backend", backend, "--json", status=status).stdout)["faults"]

    return run


@pytest.fixture
def two_faults():
    return save(parse(TWO_FAULTS, big=np.float32(1000), far=np.float32(5000)))


@pytest.mark.parametrize("mode", ["quick", "linear"])
@pytest.mark.parametrize("name", [name for name, (_, fails, *_) in CASES.items() if fails])
def test_each_numerical_case(debug, cli, case, name, mode):
    (fault,) = debug(*case(name).arguments, "--mode", mode)
    assert fault["kind"] == KINDS.get(name, "overflow")
    assert set(fault["nodes"]) & set(case(name).expect["known_fp32"])
    assert len(onnx.load(Path(fault["folder"], "model.onnx")).graph.node) <= 10
    cli(*shlex.split(fault["command"])[1:], status=3)
    cli(*shlex.split(fault["command"])[1:], "--precision", "fp32")
    expected, actual = (np.load(Path(fault["folder"], f"{part}.npz")) for part in ("expected", "actual"))
    assert all(not np.array_equal(expected[key], actual[key]) for key in expected)


def test_all_finds_the_fault_that_the_first_one_hides(debug, two_faults):
    found = [(fault["kind"], fault["nodes"]) for fault in debug(two_faults, "--all")]
    assert found == [("overflow", ["square", "root"]), ("rounding", ["offset", "sine"])]
    assert len(debug(two_faults)) == 1
    assert [fault["kind"] for fault in debug(two_faults, "--fp32", "square,root")] == ["rounding"]
    assert debug(two_faults, "--mode", "model") == []
    assert len(list(Path("studies/model-debug").iterdir())) == 4


def test_a_bad_tensor_that_the_outputs_do_not_mind_is_passed_over(debug):
    text = """g (float[8,64] x) => (float[8,64] y) {
        [mask] m = Mul(x, big) s = Softmax(x) p = Mul(m, m) t = Tanh(p) u = Add(s, t)
        [offset] g = Add(u, far) y = Sin(g) }"""
    (fault,) = debug(save(parse(text, big=np.float32(1000), far=np.float32(5000))))
    assert fault["kind"] == "rounding" and "offset" in fault["nodes"]


def test_a_manifests_assignment(debug, two_faults):
    mpsearch.optimize(two_faults, backend="emulate", objective="fp16-share", trials=3, out="out")
    assert debug(two_faults, "--manifest", "out/manifest.json", status=0) == []


def test_tolerances(debug, case):
    arguments = *case("external_data").arguments, "--rtol", "0", "--atol", "1e-4"
    assert debug(*arguments)[0]["kind"] == "rounding"
    assert debug(*arguments, "--ntol", "0.99", status=0) == []


def test_on_webgpu(debug, cli, webgpu, case):
    (fault,) = debug(*case("layernorm_overflow").arguments, backend="webgpu")
    assert fault["kind"] == "overflow" and "Pow_6" in fault["nodes"] and "--backend webgpu" in fault["command"]
    cli(*shlex.split(fault["command"])[1:], status=3)


def test_a_fault_that_marks_hide_is_a_fusion_fault(debug, stand_in):
    stand_in(fused="q")
    text = "g (float[8] x) => (float[8] y) { [a] p = Tanh(x) [b] q = Sin(p) [c] r = Exp(q) [d] y = Tanh(r) }"
    np.save("x.npy", normal(8))
    (fault,) = debug(save(text), "--data", "x.npy", "--precision", "fp32", backend="cuda")
    assert (fault["kind"], fault["nodes"]) == ("fusion", ["b", "c"]) and "Marking 'q'" in fault["diagnosis"]


def test_inspect(cli, case, rtx):
    output = cli("inspect", *case("weights_out_of_range").arguments).stdout
    for text in (
        "x: float32 [1, 3, 16, 16]",
        "w6 reaches 1.82e+06",
        "nearest to overflow:\n  Conv_3_out",
        "parses it: yes",
    ):
        assert text in output
    summary = json.loads(cli("inspect", case("generated_tensors").model, "--json").stdout)["summary"]
    assert summary["never_fp16"]["has no FP16 form at opset 17"] == ["Range_6"]
    assert summary["multiply_adds"] == 128 * 32 * 64 * 4
    listed = cli("inspect", case("generated_tensors").model, "--nodes", "1:3").stdout
    assert [line.split()[:2] for line in listed.splitlines()] == [["1", "Relu_1"], ["2", "MatMul_2"]]
    custom = save("g (float[2] x) => (float[2] y) { [mine] y = local.Odd(x) }")
    assert "no. TensorRT cannot parse the model: node 'mine'" in cli("inspect", custom).stdout
