"""ONNX Runtime never falls back to the CPU unnoticed."""

from contextlib import closing
from types import SimpleNamespace
from unittest import mock

import onnxruntime
import pytest

from mpsearch.backends.isolation.runtime import RuntimeSettings
from mpsearch.backends.onnxruntime.providers import ProviderRunner
from mpsearch.backends.protocol import temporary_backend
from mpsearch.records.errors import CandidateError
from mpsearch.records.manifest import BuildSettings
from tests.graphs import load, normal, parse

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


def test_a_runtime_that_lists_only_its_cpu_nodes_still_runs_on_the_device():
    session = mock.create_autospec(onnxruntime.InferenceSession, instance=True)
    shape = SimpleNamespace(name="size", op_type="Shape")
    session.get_provider_graph_assignment_info.return_value = [
        SimpleNamespace(ep_name="CPUExecutionProvider", get_nodes=lambda: [shape])
    ]
    session.get_outputs.return_value = session.get_input_memory_infos.return_value = []
    session.get_output_memory_infos.return_value = [SimpleNamespace(name="WebGPU_Buf")]
    assert ProviderRunner(session, "webgpu", False).placement().on_cpu == {"size": "Shape"}


def test_a_light_node_on_the_cpu_is_named_unless_it_works_on_shapes(webgpu, caplog):
    text = """g (float[n,2,2] x) => (float[n] y) { a = Relu(x) [light] d = Det(a)
        s = Shape(a) [sizes] n = Gather(s, first) r = Reshape(d, n) y = Relu(r) }"""
    model = load(parse(text, first=[0]))
    with temporary_backend(model, webgpu, SETTINGS) as backend, closing(backend.build(model.all_fp32())):
        assert "no GPU kernel for light, and" in caplog.text
