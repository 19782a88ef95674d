"""The build half for real, with TensorRT-RTX. The run half on stand-ins, which is no run on hardware.

The stand-ins take their names from the real classes, so a call that TensorRT or cuda-bindings lacks fails here.
"""

import ctypes
import inspect
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from mpsearch.backends.isolation.runtime import ENGINE_FILE, RuntimeSettings
from mpsearch.backends.tensorrt.build import TensorRtRuntime, import_tensorrt, network_flags
from mpsearch.backends.tensorrt.memory import BindingsGpu
from mpsearch.backends.tensorrt.run import TensorRtRunner
from mpsearch.records.errors import BackendUnavailableError, CandidateError, InputError
from mpsearch.records.manifest import BuildSettings
from tests.graphs import parse, save


def runtime(timing_cache=None, **settings):
    return TensorRtRuntime(RuntimeSettings(BuildSettings(**{"shapes": {}} | settings), timing_cache=timing_cache))


def test_profiles_shape_tensors_and_builder_options(rtx, tmp_path):
    save("g (float[n] x, int64[2] s) => (float[a,b] y, float[n] x) { r = Relu(x) y = Reshape(r, s) }")
    built = runtime(
        shapes={"x": {"min": [4], "opt": [6], "max": [8]}},
        integer_inputs={"s": {"min": [2, 2], "opt": [2, 3], "max": [2, 4]}},
        workspace=64,
        optimization_level=2,
        tf32=False,
    )
    builder, network, _parser = built.parse(tmp_path / "model.onnx")
    config = built._configure(builder, network)
    assert config.get_memory_pool_limit(rtx.MemoryPoolType.WORKSPACE) == 64 << 20
    assert (config.builder_optimization_level, config.get_flag(rtx.BuilderFlag.TF32)) == (2, False)
    built.build(tmp_path)
    assert (tmp_path / ENGINE_FILE).stat().st_size > 1000


def test_an_attention_node_builds_in_fp32(rtx, tmp_path):
    heads = "float[1,2,16,64]"
    save(parse(f"g ({heads} q, {heads} k, {heads} v) => ({heads} y) {{ [a] y = Attention(q, k, v) }}", opset=23))
    runtime().build(tmp_path)
    assert (tmp_path / ENGINE_FILE).stat().st_size > 1000


def test_a_parser_error_names_the_node(rtx, tmp_path):
    save("g (float[2] x) => (float[2] y) { [mine] y = local.Odd(x) }")
    with pytest.raises(CandidateError, match=r"node 'mine' \(Odd\)"):
        runtime().build(tmp_path)
    with pytest.raises(InputError, match=r"cannot load gone\.so"):
        runtime(plugins=["gone.so"])


def test_features_tell_the_versions_apart():
    def module(creation, builder, **more):
        flags = {
            "NetworkDefinitionCreationFlag": SimpleNamespace(**creation),
            "BuilderFlag": SimpleNamespace(**builder),
        }
        return SimpleNamespace(__version__="8.6", **flags, **more)

    assert network_flags(module({"STRONGLY_TYPED": 1}, {"FP16": 0}, int64=1)) == 2
    assert network_flags(module({}, {}, int64=1)) == 0
    with pytest.raises(BackendUnavailableError, match="trtexec-weak"):
        network_flags(module({"EXPLICIT_BATCH": 0}, {"FP16": 0}))


def test_a_missing_package_names_the_fix(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    with pytest.raises(BackendUnavailableError, match="pip install tensorrt"):
        import_tensorrt()


def test_the_timing_cache_is_read_merged_and_kept(rtx, tmp_path):
    (tmp_path / "cache").write_bytes(b"old")
    built = runtime(tmp_path / "cache")
    builder, config, cache = (
        mock.create_autospec(k, instance=True) for k in (rtx.Builder, rtx.IBuilderConfig, rtx.ITimingCache)
    )
    builder.build_serialized_network.return_value, cache.serialize.return_value = b"plan", b"new"
    config.create_timing_cache.return_value = cache
    parsed = builder, mock.create_autospec(rtx.INetworkDefinition, instance=True, num_layers=0), None
    with mock.patch.multiple(built, _is_rtx=False, parse=lambda _: parsed, _configure=lambda *_: config):
        built.build(tmp_path)
    assert config.create_timing_cache.call_args_list == [mock.call(b"old")] * 2
    assert (cache.combine.call_count, (tmp_path / "cache").read_bytes()) == (1, b"new")


class HostDriver:
    """cuda.bindings.driver on host memory. A call must fit the real function's signature."""

    def __init__(self, can_capture=True):
        self.real, self.can_capture = pytest.importorskip("cuda.bindings.driver"), can_capture
        self.live, self.calls = {}, []

    def __getattr__(self, name):
        real = getattr(self.real, name)
        if not name.startswith("cu"):
            return real

        def call(*arguments):
            inspect.signature(real).bind(*arguments)
            self.calls.append(name)
            result, status = 1, self.real.CUresult.CUDA_SUCCESS
            if name in ("cuMemAlloc", "cuMemAllocHost", "cuEventCreate", "cuGraphInstantiate", "cuStreamEndCapture"):
                if name == "cuStreamEndCapture" and not self.can_capture:
                    return self.real.CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, None
                buffer = ctypes.create_string_buffer(arguments[0] if "Mem" in name else 1)
                self.live[result := ctypes.addressof(buffer)] = buffer
            elif "Free" in name or "Destroy" in name:
                del self.live[arguments[0]]
            elif "Memcpy" in name:
                ctypes.memmove(*arguments[:3])
            return status, 2.0 if name == "cuEventElapsedTime" else result

        return call


def stand_in_runner(trt, driver, late):
    """y = the first `count` elements of x, doubled. `count` is a shape tensor, and x is an output too."""
    engine, context = (mock.create_autospec(kind, instance=True) for kind in (trt.ICudaEngine, trt.IExecutionContext))
    engine.create_runtime_config.return_value = mock.create_autospec(trt.IRuntimeConfig, instance=True, spec_set=True)
    engine.create_execution_context.return_value = context
    names, addresses, allocators = ["__x", "count", "y"], {}, {}
    engine.num_io_tensors, engine.get_tensor_name.side_effect = 3, names.__getitem__
    engine.get_tensor_mode.side_effect = lambda name: trt.TensorIOMode.OUTPUT if name == "y" else trt.TensorIOMode.INPUT
    engine.get_tensor_dtype.side_effect = lambda name: trt.int64 if name == "count" else trt.float32
    engine.get_tensor_location.side_effect = lambda name: trt.TensorLocation(name == "count")
    context.set_tensor_address.side_effect = lambda name, pointer: addresses.update({name: pointer}) or True
    context.set_output_allocator.side_effect = lambda name, allocator: allocators.update({name: allocator}) or True

    def count():
        return ctypes.c_int64.from_address(addresses["count"]).value

    def execute(stream):
        if late:
            addresses["y"] = allocators["y"].reallocate_output_async("y", 0, 4 * count(), 256, stream)
            allocators["y"].notify_shape("y", trt.Dims([count()]))
        x, y = ((ctypes.c_float * count()).from_address(addresses[name]) for name in ("__x", "y"))
        y[:] = [2 * value for value in x]
        return True

    context.get_tensor_shape.side_effect = lambda name: trt.Dims([-1 if late else count()])
    context.execute_async_v3.side_effect = execute
    return TensorRtRunner(trt, None, engine, BindingsGpu(driver), lambda: "the log", include_transfers=False)


@pytest.mark.parametrize(
    ("late", "can_capture", "graph"), [(False, True, True), (False, False, False), (True, True, False)]
)
def test_the_runner_binds_copies_times_and_frees(rtx, late, can_capture, graph):
    driver = HostDriver(can_capture)
    runner, sample = stand_in_runner(rtx, driver, late), {"x": np.float32([1, 2, 3]), "count": np.array(2)}
    assert runner.run(sample)["y"].tolist() == [2, 4]
    latencies = runner.latencies(sample, 5)
    assert (latencies.seconds, latencies.cuda_graph, "cuGraphLaunch" in driver.calls) == ([0.002] * 5, graph, graph)
    runner.context.execute_async_v3.side_effect = lambda stream: False
    with pytest.raises(CandidateError, match="cannot run the engine: the log"):
        runner.run(sample)
    runner.close()
    assert not driver.live
