"""The `cuda` and `webgpu` backends: ONNX Runtime with a GPU provider, and inputs and outputs on the device."""

import ctypes
import functools
import struct
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

import mpsearch
from mpsearch.backends.isolation.runtime import MODEL_FILE, Latencies, Placement, RuntimeSettings
from mpsearch.backends.isolation.selftest import self_test
from mpsearch.backends.nvidia import describe_gpu, require_cuda
from mpsearch.backends.onnxruntime.cpu import as_array, clashing_installs, session_options
from mpsearch.model.protos import all_nodes
from mpsearch.records.errors import CandidateError, SetupError
from mpsearch.records.measurement import Environment
from mpsearch.records.signature import Outputs, Sample

_CPU = "CPUExecutionProvider"
_CPU_ONLY_FIX = "Run `pip uninstall -y onnxruntime && pip install onnxruntime-gpu`."
_WEBGPU_RUNTIME = (1, 30)
_INSTANCE_CREATE_INFO = 1
_SOFTWARE = 4
_PREFERENCE = (2, 1, 3, 0, _SOFTWARE)
"""Vulkan's device types: discrete, integrated, virtual, other, and a CPU."""


class _ProviderRuntime:
    device: str
    fix: str

    def __init__(self, settings: RuntimeSettings) -> None:
        self.settings = settings

    def build(self, folder: Path) -> None:
        """ONNX Runtime compiles as it loads."""

    def environment(self) -> Environment:
        raise NotImplementedError

    def _select_provider(self, options: Any) -> dict[str, Any]:
        """Changes the session options, or returns arguments of the session."""
        raise NotImplementedError

    def load(self, folder: Path) -> "ProviderRunner":
        session = self._open(folder / MODEL_FILE, {"session.record_ep_graph_assignment_info": "1"})
        if session.get_providers()[0] == _CPU:
            raise CandidateError(f"ONNX Runtime could not start its {self.device} provider, and would use the CPU")
        parts = session.get_provider_graph_assignment_info()
        memories = (*session.get_input_memory_infos(), *session.get_output_memory_infos())
        seems_idle = all(part.ep_name == _CPU for part in parts) and all(item.name == "Cpu" for item in memories)
        if parts and seems_idle and not self._copies_to_device(folder / MODEL_FILE):
            raise CandidateError(f"the {self.device} provider takes no node of this model, so it would run on the CPU")
        return ProviderRunner(session, self.device, self.settings.build.include_transfers)

    def _open(self, model: Path, entries: Mapping[str, str], optimized: Path | None = None) -> Any:
        options = session_options(self.settings.custom_ops)
        options.optimized_model_filepath = str(optimized or "")
        for key, value in entries.items():
            options.add_session_config_entry(key, value)
        provider = self._select_provider(options)
        return onnxruntime.InferenceSession(str(model), options, enable_fallback=False, **provider)

    def _copies_to_device(self, model: Path) -> bool:
        """ONNX Runtime 1.30 lists no nodes for a plugin provider. Its work then shows only in the copies to it."""
        with tempfile.TemporaryDirectory(dir=model.parent) as folder:
            entries = {"session.optimized_model_external_initializers_file_name": "weights"}
            self._open(model, entries, optimized := Path(folder, MODEL_FILE))
            nodes = all_nodes(onnx.load(optimized, load_external_data=False).graph.node)
            return any(node.op_type.startswith("Memcpy") for node in nodes)


class CudaRuntime(_ProviderRuntime):
    device = "cuda"
    fix = "Install CUDA and cuDNN with the extra `cuda` of mpsearch, or `cuda-cu12` for CUDA 12."

    def environment(self) -> Environment:
        gpu = describe_gpu()
        if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
            raise SetupError("this ONNX Runtime has no CUDA provider", clashing_installs() or _CPU_ONLY_FIX)
        built_for = onnxruntime.cuda_version.partition(".")[0]
        require_cuda(gpu, f"ONNX Runtime {onnxruntime.__version__}", int(built_for) if built_for else None, "cuda-cu12")
        self_test(self, self.fix)
        versions = {"mpsearch": mpsearch.__version__, "backend": "cuda", "backend_version": onnxruntime.__version__}
        return Environment.model_validate(versions | gpu)

    def _select_provider(self, options: Any) -> dict[str, Any]:
        _preload_cuda()
        return {"providers": [("CUDAExecutionProvider", {"use_tf32": str(int(self.settings.build.tf32))})]}


@functools.cache
def _preload_cuda() -> None:
    """Finds the CUDA and cuDNN libraries that pip installed."""
    onnxruntime.preload_dlls()


class WebGpuRuntime(_ProviderRuntime):
    device = "webgpu"
    fix = "It needs a Vulkan loader and a GPU with FP16 shaders; docs/backends.md shows how to use lavapipe instead."

    def environment(self) -> Environment:
        device = _webgpu_device()
        self_test(self, self.fix)
        hardware = device.device
        described = hardware.metadata.get("Description") or f"{hardware.vendor} {hardware.device_id:#x}"
        name, software = (sys.platform == "linux" and best_adapter()) or (described, hardware.type.name == "CPU")
        version = f"{onnxruntime.__version__} with WebGPU plugin {device.ep_metadata.get('version')}"
        return Environment(
            mpsearch=mpsearch.__version__,
            backend="webgpu",
            backend_version=version,
            gpu=name,
            software_adapter=software,
        )

    def _select_provider(self, options: Any) -> dict[str, Any]:
        options.add_provider_for_devices([_webgpu_device()], {"powerPreference": "high-performance"})
        return {}


@functools.cache
def _webgpu_device() -> Any:
    try:
        import onnxruntime_ep_webgpu as plugin
    except ImportError:
        raise SetupError("its plugin is missing", "Run `pip install onnxruntime-ep-webgpu`.") from None
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < _WEBGPU_RUNTIME:
        raise SetupError(f"its plugin does not work with ONNX Runtime {onnxruntime.__version__}", "Upgrade to 1.30.")
    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    for device in onnxruntime.get_ep_devices():
        if device.ep_name == plugin.get_ep_name():
            return device
    raise SetupError("ONNX Runtime finds no WebGPU device", WebGpuRuntime.fix)


class ProviderRunner:
    """ONNX Runtime offers no device events, so calls are timed by the host's clock, each to its end on the device."""

    def __init__(self, session: Any, device: str, include_transfers: bool) -> None:
        self._session, self._device, self._include_transfers = session, device, include_transfers
        self._outputs = [output.name for output in session.get_outputs()]

    def placement(self) -> Placement:
        parts = self._session.get_provider_graph_assignment_info()
        return Placement({node.name: node.op_type for p in parts if p.ep_name == _CPU for node in p.get_nodes()})

    def run(self, sample: Sample) -> Outputs:
        return dict(zip(self._outputs, map(as_array, self._session.run(self._outputs, sample)), strict=True))

    def bind(self, sample: Sample) -> None:
        self._sample, self._binding = sample, None if self._include_transfers else self._io_binding(sample)
        # WebGPU calls return before the work is done. Reading a few bytes back waits for all that is queued.
        places = (self._device, "cpu") if self._device == "webgpu" else ()
        self._fence = [[onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(4, "f"), where)] for where in places]
        self.latencies(1)

    def latencies(self, calls: int) -> Latencies:
        binding, seconds = self._binding, []
        for _ in range(calls):
            start = time.perf_counter()
            if binding is None:
                self._session.run(self._outputs, self._sample)
            else:
                self._session.run_with_iobinding(binding)
                binding.synchronize_outputs()
                if self._fence:
                    onnxruntime.copy_tensors(*self._fence)
            seconds.append(time.perf_counter() - start)
        return Latencies(seconds)

    def close(self) -> None:
        # What is on the device must go before its session.
        self._binding, self._fence = None, []
        del self._session

    def _io_binding(self, sample: Sample) -> Any:
        """Each tensor goes where its node runs: shapes, for one, stay on the CPU."""
        session, binding = self._session, self._session.io_binding()

        def place(memory: Any) -> str:
            return "cpu" if memory.name == "Cpu" else self._device

        for info, memory in zip(session.get_inputs(), session.get_input_memory_infos(), strict=False):
            value = onnxruntime.OrtValue.ortvalue_from_numpy(sample[info.name], place(memory))
            binding.bind_ortvalue_input(info.name, value)
        for name, memory in zip(self._outputs, session.get_output_memory_infos(), strict=True):
            binding.bind_output(name, place(memory))
        return binding


def best_adapter() -> tuple[str, bool] | None:
    """Names the adapter that WebGPU gets, which ONNX Runtime does not tell, and says whether it is software."""
    try:
        vulkan = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return None
    instance, count = ctypes.c_void_p(), ctypes.c_uint32(16)
    request = ctypes.create_string_buffer(struct.pack("I", _INSTANCE_CREATE_INFO), 64)
    if vulkan.vkCreateInstance(request, None, ctypes.byref(instance)):
        return None
    devices = (ctypes.c_void_p * count.value)()
    adapters = []
    if vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), devices) >= 0:
        for device in devices[: count.value]:
            properties = ctypes.create_string_buffer(4096)
            vulkan.vkGetPhysicalDeviceProperties(ctypes.c_void_p(device), properties)
            # VkPhysicalDeviceProperties: four 32-bit ids, the device type, the name.
            kind, name = struct.unpack_from("16xI256s", properties.raw)
            adapters.append((kind, name.partition(b"\0")[0].decode()))
    vulkan.vkDestroyInstance(instance, None)
    if not adapters:
        return None
    kind, name = min(adapters, key=lambda adapter: _PREFERENCE.index(adapter[0]))
    return name, kind == _SOFTWARE
