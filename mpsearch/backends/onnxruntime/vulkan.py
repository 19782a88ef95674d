"""The name of the Vulkan adapter behind WebGPU, which ONNX Runtime does not tell."""

import ctypes
import struct

_INSTANCE_CREATE_INFO = 1
_DISCRETE, _INTEGRATED, _VIRTUAL, _OTHER, _CPU = 2, 1, 3, 0, 4
_PREFERENCE = (_DISCRETE, _INTEGRATED, _VIRTUAL, _OTHER, _CPU)


def best_adapter() -> tuple[str, bool] | None:
    """The name of the adapter that a high-performance request gets, and whether it is software."""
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
    return name, kind == _CPU
