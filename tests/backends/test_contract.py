"""What every backend must do. `scripts/gpu_check.py` runs this file on a GPU."""

import subprocess
from contextlib import ExitStack, closing

import numpy as np
import pytest

from mpsearch.backends.protocol import temporary_backend
from mpsearch.evidence.setup import load_inputs
from mpsearch.records.errors import CandidateError
from mpsearch.records.options import make_options
from tests.graphs import assign, load, normal, parse

ON_NVIDIA = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "tensorrt")]
SQUARES = """g (float[n,8] x, float[n,8] scale) => (float[n,8] y, float[n,8] x) {
    [mix] m = MatMul(x, w) [square] s = Mul(m, m) [shrink] y = Div(s, scale) }"""
SAMPLES = [{"x": np.full((rows, 8), 300, "f"), "scale": np.full((rows, 8), 1000, "f")} for rows in (2, 3, 5)]


@pytest.fixture(params=["emulate", "webgpu", *ON_NVIDIA])
def name(request):
    return request.param


@pytest.fixture
def open_backend(name, backend_selection):
    platform = backend_selection(name)
    with ExitStack() as stack:

        def open_for(proto, data, **settings):
            model, options = load(proto), make_options({"data": data} | settings)
            settings = load_inputs(model, options.model_copy(update={"backend": "emulate"})).settings
            return model, stack.enter_context(temporary_backend(model, platform, settings))

        yield open_for


def squares():
    return parse(SQUARES, w=np.eye(8, dtype="f"))


def test_every_shape_runs_and_outputs_keep_their_names_and_types(open_backend):
    model, backend = open_backend(squares(), SAMPLES, tf32=False, workspace=256, optimization_level=1)
    for assignment in (model.all_fp32(), assign(model, ["square", "shrink"])):
        with closing(backend.build(assignment)) as engine:
            for sample in SAMPLES:
                outputs = engine.run(sample)
                np.testing.assert_allclose(outputs["y"], np.full_like(sample["x"], 90), rtol=1e-5, strict=True)
                np.testing.assert_array_equal(outputs["x"], sample["x"], strict=True)


def test_fp16_really_overflows_and_marks_show_where(open_backend):
    model, backend = open_backend(squares(), SAMPLES)
    with closing(backend.build(model.all_fp16(), marks=["m", "s"])) as engine:
        outputs = engine.run(SAMPLES[0])
    assert (outputs["m"] == 300).all() and np.isinf(outputs["s"]).all()


@pytest.mark.parametrize("include_transfers", [False, True])
def test_a_timing_says_where_it_came_from(open_backend, name, include_transfers):
    model, backend = open_backend(squares(), SAMPLES, include_transfers=include_transfers)
    with closing(backend.build(model.all_fp32())) as engine:
        timing = engine.time(SAMPLES[1])
    if name == "emulate":
        assert timing is None
    else:
        assert timing.source == "measured" and 0 < timing.interval[0] <= timing.qps <= timing.interval[1]
        assert 0 < timing.latency_p50_ms <= timing.latency_p99_ms


def test_a_failed_run_raises_and_the_engine_goes_on(open_backend):
    model, backend = open_backend(squares(), SAMPLES)
    with closing(backend.build(model.all_fp32())) as engine:
        with pytest.raises(CandidateError):
            engine.run({key: np.ones((2, 7), "f") for key in SAMPLES[0]})
        assert engine.run(SAMPLES[0])["y"].shape == (2, 8)


def test_a_shape_tensor_input(open_backend, name):
    data = [{"x": normal(12), "shape": np.int64(shape)} for shape in ([3, 4], [3, 4])]
    model, backend = open_backend(
        "g (float[12] x, int64[2] shape) => (float[a,b] y) { r = Relu(x) y = Reshape(r, shape) }", data
    )
    with closing(backend.build(model.all_fp32())) as engine:
        np.testing.assert_array_equal(engine.run(data[0])["y"], np.maximum(normal(12), 0).reshape(3, 4))
        assert name == "emulate" or engine.time(data[0]).qps > 0


def test_an_output_whose_shape_depends_on_the_data(open_backend, name, backend_selection):
    if "RTX" in backend_selection(name).environment.backend_version:
        pytest.skip("TensorRT-RTX has no NonZero")
    data = [{"x": np.float32(values)} for values in ([1, -1, 2], [-1, -1, 2])]
    model, backend = open_backend("g (float[3] x) => (int64[1,n] y) { r = Relu(x) y = NonZero(r) }", data)
    with closing(backend.build(model.all_fp32())) as engine:
        assert [engine.run(sample)["y"].tolist() for sample in data] == [[[0, 2]], [[2]]]


@pytest.mark.parametrize("name", ON_NVIDIA)
def test_device_memory_does_not_grow_over_many_trials(open_backend):
    def used_mebibytes():
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--id=0"]
        return int(subprocess.check_output(query))

    sample = {"x": normal(1024, 1024)}
    model, backend = open_backend("g (float[1024,1024] x) => (float[1024,1024] y) { y = MatMul(x, x) }", [sample])
    used = []
    for trial in range(100):
        with closing(backend.build(model.all_fp16())) as engine:
            engine.run(sample)
        used += [used_mebibytes()] if trial in (9, 99) else []
    assert used[1] - used[0] < 128
