"""BF16 is offered where FP16's range fails, and kept where its own rounding passes."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import mpsearch
from tests.graphs import normal, parse, save, worst_error

ALL = {"backend": "emulate", "rescale": False, "objective": "fp16-share", "precisions": "fp32,fp16,bf16", "out": "out"}
SQUARES = """g (float[8,16] x) => (float[8,16] y) {
    [first] t = Tanh(x) [grow] h = Mul(t, gain) [square] s = Mul(h, h) [shrink] y = Div(s, big) }"""
WEIGHTS = {"gain": np.float32(1000), "big": np.float32(1024)}


def precisions(result):
    return {layer.name: layer.precision for layer in result.manifest.layers}


def test_bf16_takes_the_layers_that_overflow_and_the_result_builds(case, cli, built):
    given = case("residual_overflow")
    result = mpsearch.optimize(given.model, data=given.data, build_check=True, **ALL)
    manifest, shares = result.manifest, result.manifest.result.format_shares
    assert manifest.format_version == 2 and manifest.result.built is built and not result.missed
    assert shares["bf16"].multiply_adds > 0 and manifest.result.fp16_mac_share == 1
    assert all(layer.reason.startswith("overflow") for layer in manifest.layers if layer.precision == "bf16")
    assert worst_error(given.model, "out/mixed.onnx", given.folder / "heldout") < 0.01
    applied = mpsearch.apply("out/manifest.json", given.model, "applied.onnx")
    assert applied.read_bytes() == Path("out/mixed.onnx").read_bytes()
    verified = json.loads(cli("verify", "out/manifest.json", *given.arguments, "--json").stdout)
    assert verified["similarity"] == pytest.approx(manifest.result.similarity, abs=1e-4)
    assert json.loads(cli("select", "out", "--json").stdout)["result"]["trial"] == manifest.result.trial
    assert "BF16 layers are given as FP32" in cli("export", "out/manifest.json", "--format=trtexec-weak").stderr


def test_a_floor_that_bf16_rounding_misses_keeps_fp32():
    model = save(parse(SQUARES, **WEIGHTS))
    assert precisions(mpsearch.optimize(model, **ALL))["square"] == "bf16"
    strict = mpsearch.optimize(model, min_similarity=0.999, **ALL | {"out": "strict"})
    assert precisions(strict)["square"] == "fp32" and strict.manifest.format_version == 1


def test_bf16_is_not_offered_without_a_fault_of_range(case):
    given = case("external_data")
    result = mpsearch.optimize(given.model, data=given.data, **ALL)
    assert "bf16" not in precisions(result).values() and result.manifest.format_version == 1


def test_bf16_never_appears_unasked():
    result = mpsearch.optimize(save(parse(SQUARES, **WEIGHTS)), **ALL | {"precisions": "fp32,fp16"})
    assert precisions(result)["square"] == "fp32"
    casts = [node for node in onnx.load("out/mixed.onnx").graph.node if node.op_type == "Cast"]
    assert {node.attribute[0].i for node in casts} == {onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16}


def test_the_reason_names_an_opset_that_is_too_old():
    text = "g (float[1,4,8,8] x) => (float[1,4,8,8] y) { t = Tanh(x) [conv] h = Conv(t, w) y = Div(h, big) }"
    result = mpsearch.optimize(save(parse(text, w=3e4 * normal(4, 4, 1, 1), big=np.float32(1024))), **ALL)
    (conv,) = (layer for layer in result.manifest.layers if layer.name == "conv")
    assert conv.precision == "fp32" and conv.reason.endswith("has no BF16 form at opset 18")


def test_bf16_alone_and_on_an_engine(stand_in):
    model = save(parse(SQUARES, **WEIGHTS))
    alone = mpsearch.optimize(model, min_similarity=0.98, **ALL | {"precisions": "fp32,bf16"})
    assert set(precisions(alone).values()) == {"bf16"}
    measured = mpsearch.optimize(model, **ALL | {"backend": "cuda", "out": "engine", "trials": 8})
    assert precisions(measured)["square"] == "bf16" and measured.manifest.result.similarity_source == "measured"


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--precisions=fp32,fp16,bf16", "--gpu=T4"], "The T4 has no BF16"),
        (["--precisions=fp32,bf16", "--backend=webgpu"], "webgpu backend has no BF16"),
        (["--precisions=fp16,bf16"], "list fp32"),
        (["--precisions=fp32,fp64"], "'bf16', 'int8' or 'fp8'"),
    ],
)
def test_a_format_that_cannot_be_used_is_refused(cli, flags, message):
    assert message in cli("optimize", save(parse(SQUARES, **WEIGHTS)), *flags, status=2).stderr


def test_debug_takes_bf16(cli):
    model = save(parse(SQUARES, **WEIGHTS))
    assert "outputs pass" in cli("debug", model, "--precision=bf16", "--min-similarity=0.98").stdout
    assert "BF16 moves in steps" in cli("debug", model, "--precision=bf16", "--min-similarity=0.999", status=3).stdout
    assert "not a precision" in cli("debug", model, "--precision=half", status=2).stderr
