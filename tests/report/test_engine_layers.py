"""The inspector's words are taken from published outputs of TensorRT. No engine made these."""

import json

import pytest

from mpsearch.records.formats import INT8
from mpsearch.report.engine_layers import about_engine, read_layers
from tests.quantized_models import dense
from tests.rewrite.test_pairs import calibrated, everywhere


def layer(words, *nodes, kind="gemm", key="Format/Datatype"):
    metadata = "\x1f".join(f"[ONNX Layer: {name}]" for name in nodes)
    return {"LayerType": kind, "Inputs": [{"Name": "x_int8", key: words}], "Metadata": metadata}


def described(*layers):
    return json.dumps({"Layers": layers})


@pytest.mark.parametrize("key", ["Format/Datatype", "Datatype"])
@pytest.mark.parametrize(
    ("words", "precision"),
    [
        ("Thirty-two wide channel vectorized row major Int8 format", "int8"),
        ("Row major linear FP32", "fp32"),
        ("Channel major FP16 format where channel % 8 == 0", "fp16"),
        ("Half", "fp16"),
        ("Float", "fp32"),
        ("BFloat16", "bf16"),
        ("FP8", "fp8"),
    ],
)
def test_formats(words, precision, key):
    (found,) = read_layers(described(layer(words, "a[0]/b", "c", key=key), layer("Half", kind="Reformat")))
    assert (found.precision, found.nodes) == (precision, ("a[0]/b", "c"))


def test_pairs_that_did_not_fuse_are_named():
    model = calibrated(dense(), INT8)
    assignment = everywhere(model, INT8, half=True)
    notes, (unfused, unknown) = about_engine(
        described(layer("Int8", "left", "right"), layer("Half", "first")), model, assignment
    )
    assert notes == ["The engine's layers, after fusion: 1 in INT8, 1 in FP16."]
    assert "did not fuse the Q/DQ pairs of first." in unfused and "names last," in unknown
    assert "does not give the formats" in about_engine(described("names only"), model, assignment)[1][0]
    assert about_engine(described("names only"), model, model.all_fp16()) == ([], [])
