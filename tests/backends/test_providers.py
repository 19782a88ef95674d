"""ONNX Runtime never falls back to the CPU unnoticed."""

from contextlib import closing
from pathlib import Path

import onnxruntime
import pytest

from mpsearch.backends.isolation.runtime import RuntimeSettings
from mpsearch.backends.onnxruntime.providers import WebGpuRuntime
from mpsearch.backends.protocol import temporary_backend
from mpsearch.records.errors import CandidateError
from mpsearch.records.manifest import BuildSettings
from tests.graphs import load, normal, parse, save

SETTINGS = RuntimeSettings(BuildSettings(shapes={}))


def test_a_model_that_would_run_wholly_on_the_cpu_is_refused(webgpu):
    model = load("g (float[2,2] x) => (float y) { y = Det(x) }")
    with temporary_backend(model, webgpu, SETTINGS) as backend, pytest.raises(CandidateError, match="takes no node"):
        backend.build(model.all_fp32())


def test_a_heavy_node_on_the_cpu_is_named(webgpu, caplog):
    text = "g (float[3,1,4] x) => (float[3,1,1,4] y) { a = Relu(x) [recurrent] y = RNN<hidden_size=4>(a, w, w) }"
    model = load(parse(text, w=normal(1, 4, 4)))
    with temporary_backend(model, webgpu, SETTINGS) as backend, closing(backend.build(model.all_fp32())):
        assert "no GPU kernel for recurrent" in caplog.text


def test_a_runtime_that_lists_only_its_cpu_nodes_still_runs_on_the_device(webgpu, monkeypatch):
    """ONNX Runtime 1.30 does so. Here the model's input and output are on the CPU too."""
    listed = onnxruntime.InferenceSession.get_provider_graph_assignment_info
    monkeypatch.setattr(
        onnxruntime.InferenceSession,
        "get_provider_graph_assignment_info",
        lambda session: [part for part in listed(session) if part.ep_name == "CPUExecutionProvider"],
    )
    save("g (float[3,2,2] x) => (int64[1,n] y) { [a] d = Det(x) [b] e = Exp(d) [c] y = NonZero(e) }")
    with closing(WebGpuRuntime(SETTINGS).load(Path())) as runner:
        assert runner.placement().on_cpu == {"a": "Det", "c": "NonZero"}


def test_a_light_node_on_the_cpu_is_named_unless_it_works_on_shapes(webgpu, caplog):
    text = """g (float[n,2,2] x) => (float[n] y) { a = Relu(x) [light] d = Det(a)
        s = Shape(a) [sizes] n = Gather(s, first) r = Reshape(d, n) y = Relu(r) }"""
    model = load(parse(text, first=[0]))
    with temporary_backend(model, webgpu, SETTINGS) as backend, closing(backend.build(model.all_fp32())):
        assert "no GPU kernel for light, and" in caplog.text
