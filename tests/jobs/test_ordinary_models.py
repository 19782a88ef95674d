"""Searches on kinds of model that are easy to misjudge or to refuse, each checked without mpsearch's metric."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

import mpsearch
from tests.graphs import normal, parse, run_reference, save

SETTINGS = {"backend": "emulate", "rescale": False, "objective": "fp16-share", "trials": 4, "out": "out"}
W = normal(32, 32, seed=1) / 6
NORM = "[square] s = Mul(h, h) m = ReduceMean(s, last) e = Add(m, tiny) r = Sqrt(e) n = Div(h, r) y = MatMul(n, w)"
NORM_CONSTANTS = {"w": W, "last": np.array([-1]), "tiny": np.float32(1e-3)}


def search(model, samples=None, **settings):
    save(model)
    result = mpsearch.optimize("model.onnx", **SETTINGS | settings, **({"data": samples} if samples else {}))
    assert not result.missed
    return result


def fp32_layers(result):
    return {layer.name for layer in result.manifest.layers if layer.precision == "fp32"}


def error_on(sample, level=0):
    want, got = (run_reference(onnx.load(path), sample)["y"] for path in ("model.onnx", "out/mixed.onnx"))
    return np.linalg.norm(got - want) / np.linalg.norm(want - level)


def test_a_forecast_is_not_lost_in_its_level():
    text = """g (float[4,32] x) => (float[4,32] y) {
        [mean] m = ReduceMean(x, last) [centre] c = Sub(x, m) p = MatMul(c, w) [restore] y = Add(p, m) }"""
    series = [{"x": 1013 + normal(4, 32, seed=seed)} for seed in range(5)]
    result = search(parse(text, w=W, last=np.array([-1])), series[1:])
    assert fp32_layers(result) == {"mean", "centre", "restore"}
    assert error_on(series[0], series[0]["x"].mean(1, keepdims=True)) < 0.003


def test_verify_reads_the_outputs_of_an_earlier_manifest_again(cli):
    text = "g (float[4,32] x) => (float[4,32] y) <float far = {-100}> { p = MatMul(x, w) [add] y = Add(p, far) }"
    np.savez("data.npz", x=normal(4, 4, 32))
    search(parse(text, w=W), "data.npz", metric="l2")
    manifest = json.loads(Path("out/manifest.json").read_text())
    manifest["result"] |= {"metric": "auto", "output_kinds": {"y": {"kind": "values", "parts": [{"typical": 100}]}}}
    Path("earlier.json").write_text(json.dumps(manifest))
    cli("verify", "earlier.json", "model.onnx", "--data=data.npz", "--backend=emulate", status=3)


def test_a_scatter_that_counts_stays_fp32():
    text = """g (float[20000,32] x, int64[20000,1] cells) => (float[2,32] y) {
        h = MatMul(x, w) r = Relu(h) [total] y = ScatterND<reduction = "add">(zeros, cells, r) }"""
    samples = [{"x": normal(20000, 32, seed=seed), "cells": np.arange(20000)[:, None] % 2} for seed in range(2)]
    result = search(parse(text, w=W, zeros=np.zeros((2, 32), "f")), samples)
    assert fp32_layers(result) == {"total"} and result.manifest.result.all_fp16.similarity < 0.97


def test_with_no_data_the_usual_ranges_are_tried_unless_one_is_named():
    model = parse(f"g (float[4,32] x) => (float[4,32] y) {{ h = MatMul(x, w) {NORM} }}", **NORM_CONSTANTS)
    result, rng = search(model), np.random.default_rng(1)
    assert "square" in fp32_layers(result) and result.manifest.result.fp16_mac_share == 1
    for values in (normal(4, 32), rng.uniform(0, 1, (4, 32)), rng.uniform(0, 255, (4, 32))):
        assert error_on({"x": values.astype("f")}) < 0.005
    assert not fp32_layers(search(model, input_range="x:[0,1]", out="named"))


def test_with_no_data_debug_finds_a_fault_of_another_range(cli):
    save(parse(f"g (float[4,32] x) => (float[4,32] y) {{ h = MatMul(x, w) {NORM} }}", **NORM_CONSTANTS))
    assert "overflow" in cli("debug", "model.onnx", "--backend=emulate", status=3).stdout


def test_with_no_data_a_rare_token_and_short_texts_are_tried():
    table = normal(20_000, 32)
    table[12_345] *= 300
    text = f"""g (int64[1,24] input_ids, int64[1,24] attention_mask) => (float[1,24,32] y) {{
        h = Gather(table, input_ids) {NORM} }}"""
    result = search(parse(text, table=table, **NORM_CONSTANTS))
    assert error_on({"input_ids": np.full((1, 24), 12_345), "attention_mask": np.ones((1, 24), int)}) < 0.005
    assert "with a padded text of 4 tokens" in result.manifest.result.variants


def test_the_squares_of_made_up_text_are_taken_to_be_larger_on_real_text():
    text = f"g (int64[1,24] input_ids) => (float[1,24,32] y) {{ h = Gather(table, input_ids) {NORM} }}"
    model = parse(text, table=np.sign(normal(50, 32)) * 100, **NORM_CONSTANTS)
    assert not fp32_layers(search(model, [{"input_ids": np.arange(24)[None]}], out="real"))
    reasons = {layer.name: layer.reason for layer in search(model).manifest.layers}
    assert reasons["square"] == "overflow: 's' would reach 9e+04 on real text, by extrapolation"
    assert not fp32_layers(search(model, rescale=True, out="rescaled"))


GAPS = "gap = IsNaN(x) filled = Where(gap, zero, x) y = MatMul(filled, w)"


def with_gaps(seed):
    return {"x": np.where(normal(4, 32, seed=99 + seed) > 1, np.float32("nan"), normal(4, 32, seed=seed))}


def test_nan_that_the_graph_masks_is_a_sample_like_any_other():
    model = parse(f"g (float[4,32] x) => (float[4,32] y) {{ {GAPS} }}", w=W, zero=np.float32(0))
    assert search(model, list(map(with_gaps, range(4)))).manifest.result.fp16_mac_share == 1
    assert error_on(with_gaps(9)) < 0.003


def test_nan_that_reaches_the_output_is_refused():
    samples = [{"x": normal(4, 32)}, with_gaps(0)]
    with pytest.raises(mpsearch.InputError, match="'x' of sample 1 holds NaN, which the model does not mask"):
        search(parse("g (float[4,32] x) => (float[4,32] y) { y = MatMul(x, w) }", w=W), samples)


def test_an_output_that_is_always_infinite_is_refused():
    text = "g (float[4,32] x) => (float[4,32] y) <float zero = {0}> { p = MatMul(x, w) y = Div(p, zero) }"
    with pytest.raises(mpsearch.InputError, match="'y' is infinite on every sample"):
        search(parse(text, w=W))


def test_an_output_that_is_ignored_may_be_infinite():
    text = (
        "g (float[4,32] x) => (float[4,32] y, float[4,32] z) <float zero = {0}> { y = MatMul(x, w) z = Div(y, zero) }"
    )
    assert search(parse(text, w=W), ignore_output="z").manifest.result.fp16_mac_share == 1


def test_a_recurrent_node_may_give_only_its_last_state():
    text = 'g (float[5,1,32] x) => (float[1,1,32] y) { "", y = RNN<hidden_size = 32>(x, w, w) }'
    assert search(parse(text, w=W[None] / 2), [{"x": normal(5, 1, 32)}]).manifest.result.fp16_mac_share == 1


def zipmap_classifier(**labels):
    model = parse("g (float[n,32] x) => (float[n,3] y) { p = MatMul(x, w) y = Softmax(p) }", w=W[:, :3].copy())
    model.graph.node.append(helper.make_node("ZipMap", ["y"], ["chances"], domain="ai.onnx.ml", **labels))
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    key = TensorProto.STRING if "classlabels_strings" in labels else TensorProto.INT64
    entry = helper.make_map_type_proto(key, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    model.graph.output[0].CopyFrom(helper.make_value_info("chances", helper.make_sequence_type_proto(entry)))
    return model


@pytest.mark.parametrize("backend", ["emulate", "webgpu"])
@pytest.mark.parametrize("labels", [{"classlabels_int64s": [0, 1, 2]}, {"classlabels_strings": ["c", "a", "b"]}])
def test_a_classifier_that_ends_in_a_zipmap_keeps_it(labels, backend, backend_selection):
    backend_selection(backend)
    model, sample = zipmap_classifier(**labels), {"x": normal(16, 32, seed=9)}
    result = search(model, [{"x": normal(16, 32, seed=seed)} for seed in range(4)], backend=backend, trials=3)
    assert result.manifest.result.fp16_mac_share == 1 and 0.995 < result.manifest.result.similarity < 1
    assert onnx.load("out/mixed.onnx").graph.output == model.graph.output
    want, got = (onnxruntime.InferenceSession(path).run(None, sample)[0] for path in ("model.onnx", "out/mixed.onnx"))
    assert got == [pytest.approx(row, abs=0.003) for row in want]


@pytest.mark.parametrize(
    "graph",
    [
        "(float[4,32] x) => (float[4,32] y) { p = MatMul(x, w) h = Cast<to = 16>(p) [own] q = MatMul(h, v) y = Cast<to = 1>(q) }",  # noqa: E501
        "(bfloat16[4,32] x) => (bfloat16[4,32] y) { [own] q = MatMul(x, v) h = Cast<to = 1>(q) p = MatMul(h, w) y = Cast<to = 16>(p) }",  # noqa: E501
    ],
    ids=["inside", "at the ends"],
)
def test_a_bf16_part_stays_as_it_is(graph):
    model = parse(f"g {graph}", w=W, v=W.astype(ml_dtypes.bfloat16))
    result = search(model, [{"x": normal(4, 32, seed=seed)} for seed in range(4)])
    assert {layer.name: layer.precision for layer in result.manifest.layers}["own"] == "bf16"
    assert result.manifest.result.fp16_mac_share == 1
    assert mpsearch.apply(result.manifest, model, "again.onnx").read_bytes() == Path("out/mixed.onnx").read_bytes()
