"""Where Q/DQ pairs stand in the file, and what they hold. TensorRT builds wrong axes, so only these tests see them."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from mpsearch.backends.emulation.backend import Emulator
from mpsearch.cost.kernels import Kernels
from mpsearch.mend.calibration.scales import Calibrator
from mpsearch.model.placement import with_scales
from mpsearch.model.protos import opsets
from mpsearch.observe.reference import open_cpu
from mpsearch.records.formats import FORMATS, FP8, INT8
from tests.graphs import load, rewritten, run_reference
from tests.quantized_models import attention, convolutional, dense


def calibrated(made, precision, method="auto"):
    model = load(made[0])
    calibrator, run = Calibrator(model, [precision]), open_cpu(model, ())
    for sample in ({"x": made[1](seed)} for seed in range(8)):
        calibrator.observe(sample | run(sample))
    return with_scales(model, calibrator.scales(method, 2.0))


def everywhere(model, precision, half=False):
    return (model.all_fp16() if half else model.all_fp32()).with_pairs(model.supporting(precision), precision)


def pairs(mixed):
    """By reader and slot: the QuantizeLinear, its source's values if it is a weight, its scale, zero point and axis."""
    writer = {node.output[0]: node for node in mixed.graph.node}
    values = {tensor.name: numpy_helper.to_array(tensor) for tensor in mixed.graph.initializer}
    found = {}
    for node in mixed.graph.node:
        for slot, name in enumerate(node.input):
            if name in writer and (back := writer[name]).op_type == "DequantizeLinear":
                forth = writer[back.input[0]]
                assert forth.op_type == "QuantizeLinear"
                assert (forth.input[1:], forth.attribute) == (back.input[1:], back.attribute)
                axis = next((item.i for item in forth.attribute if item.name == "axis"), None)
                found[node.name, slot] = forth.name, *map(values.get, forth.input), axis
    return found


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize(
    ("make", "axes"),
    [
        (convolutional, {"stem": 0, "inner": 0, "side": 0, "up": 1, "head": 0}),
        (dense, {"first": 1, "left": 1, "right": 0, "last": 1}),
    ],
)
def test_weights_have_a_scale_for_each_output_channel(make, axes, half):
    model = calibrated(make(), INT8, "max")
    model = with_scales(model, [item.without_smoothing() for item in model.scales])
    found = pairs(rewritten(model, everywhere(model, INT8, half)))
    for name, wanted in axes.items():
        _, stored, scale, zero, axis = found[name, 1]
        original = model.constants[f"w_{name}"]
        peaks = np.abs(np.moveaxis(original, wanted, 0)).reshape(original.shape[wanted], -1).max(axis=1)
        assert axis == wanted and scale.dtype == stored.dtype == (np.float16 if half else np.float32)
        assert scale.astype(float) == pytest.approx(peaks / 127, rel=1e-3)
        assert (zero.dtype, zero.shape, zero.any()) == (np.int8, scale.shape, False)


@pytest.mark.parametrize("precision", [INT8, FP8])
def test_an_activation_has_one_scale_from_its_peak(precision):
    model = calibrated(made := dense(), precision, "max")
    _, _, scale, zero, axis = pairs(rewritten(model, everywhere(model, precision)))["first", 0]
    top = max(np.abs(made[1](seed)).max() for seed in range(8))
    assert scale == pytest.approx(top / {INT8: 127, FP8: 448}[precision])
    assert (scale.shape, axis, zero.dtype) == ((), None, FORMATS[precision].dtype)


def test_pairs_stand_where_tensorrt_fuses_them():
    model = calibrated(convolutional(), INT8)
    found = pairs(rewritten(model, everywhere(model, INT8)))
    products = {(name, slot) for name in ("stem", "inner", "side", "up", "head") for slot in (0, 1)}
    assert found.keys() == products | {("residual", 1), ("mean", 0)}
    assert found["residual", 1][0] == found["inner", 0][0], "readers share a pair"
    assert found["side", 0][2] == found["up", 0][2], "both sides of a Concat have one scale"


def test_fp8_leaves_out_what_has_no_kernel():
    model = calibrated(convolutional(), FP8)
    assert not model.supporting(FP8)[model.by_name["up"].position]


@pytest.mark.parametrize(
    ("opset", "precision", "half", "wanted"),
    [(11, INT8, False, 13), (11, INT8, True, 19), (17, INT8, False, 17), (17, FP8, False, 19), (21, FP8, True, 21)],
)
def test_the_opset_is_raised_only_as_far_as_needed(opset, precision, half, wanted):
    model = calibrated(attention(opset), precision)
    mixed = rewritten(model, everywhere(model, precision, half))
    assert opsets(mixed)[""] == wanted
    assert {"Flatten", "Reshape"}.isdisjoint(node.op_type for node in mixed.graph.node), "attention must still fuse"


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("precision", [INT8, FP8])
@pytest.mark.parametrize("make", [convolutional, attention, dense, lambda opset: dense(opset, outlier=200)])
def test_the_emulator_agrees_with_the_file(make, precision, half):
    model = calibrated(made := make(19), precision)
    assignment, sample = everywhere(model, precision, half), {"x": made[1](50)}
    emulator = Emulator(model, Kernels(), ())
    exact, emulated = (emulator.run(item, sample)["y"] for item in (model.all_fp32(), assignment))
    actual = run_reference(rewritten(model, assignment), sample)["y"]
    error = np.linalg.norm(actual - exact)
    assert 0.002 < error / np.linalg.norm(exact) < 0.1
    assert np.linalg.norm(emulated - exact) == pytest.approx(error, rel=0.25)
    # In FP16, one rounding apart puts a value on the next code.
    assert half or np.linalg.norm(emulated - actual) < 0.1 * error


def test_smoothing_mends_an_outlier_channel():
    model = calibrated(made := dense(19, outlier=200), INT8)
    assert {item.layer for item in model.scales if item.smoothing} == {"first"}
    plain = with_scales(model, [item.without_smoothing() for item in model.scales])
    sample = {"x": made[1](50)}
    exact = run_reference(onnx.load(model.path), sample)["y"]
    smoothed, unsmoothed = (
        np.linalg.norm(run_reference(rewritten(item, everywhere(item, INT8)), sample)["y"] - exact)
        for item in (model, plain)
    )
    assert smoothed < 0.1 * unsmoothed
