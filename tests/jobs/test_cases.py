"""Every kind of trouble in tests/cases.py, from the search to an engine."""

import onnx
import pytest

import mpsearch
from tests.cases import CASES
from tests.graphs import worst_error


@pytest.mark.parametrize("name", CASES)
def test_case(case, name, built, tmp_path):
    given = case(name)
    result = mpsearch.optimize(
        given.model,
        data=given.data,
        backend="emulate",
        objective="fp16-share",
        trials=8,
        build_check=True,
        rescale=False,
    )
    mixed, outcome = result.folder / "mixed.onnx", result.manifest.result
    onnx.checker.check_model(mixed, full_check=True)
    assert worst_error(given.model, mixed, given.folder / "heldout") <= 0.01
    assert outcome.fp16_mac_share >= given.expect["min_fp16_macs"] - 0.02
    assert ((outcome.all_fp16.similarity or 0) < 0.99) is given.expect["all_fp16_fails"]
    assert all(layer.reason for layer in result.manifest.layers if layer.precision == "fp32")
    applied = mpsearch.apply(result.folder / "manifest.json", given.model, tmp_path / "applied.onnx")
    assert applied.read_bytes() == mixed.read_bytes()
    assert outcome.built is built and len(outcome.warnings) == (not built)
