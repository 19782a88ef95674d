"""Parsing and building for real, with TensorRT-RTX, which needs no GPU."""

import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from mpsearch.backends.isolation.runtime import ENGINE_FILE, RuntimeSettings
from mpsearch.backends.tensorrt.build import TensorRtRuntime, network_flags
from mpsearch.backends.tensorrt.parser import import_tensorrt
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
    builder, network, _parser = built.parse(tmp_path / "model.onnx", network_flags(rtx))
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
        TensorRtRuntime(RuntimeSettings(BuildSettings(shapes={}), plugins=(Path("gone.so"),)))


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
    with pytest.raises(BackendUnavailableError, match="the extra `tensorrt`"):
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
    with mock.patch.multiple(built, is_rtx=False, parse=lambda *_: parsed, _configure=lambda *_: config):
        built.build(tmp_path)
    assert config.create_timing_cache.call_args_list == [mock.call(b"old")] * 2
    assert (cache.combine.call_count, (tmp_path / "cache").read_bytes()) == (1, b"new")
