"""What NVIDIA hardware and driver this machine has, asked without any CUDA package."""

import ctypes
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import pynvml

from mpsearch.records.errors import BackendUnavailableError

_COMPUTE_CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR
_BUSY_PERCENT = 10
T = TypeVar("T")


def _ask_nvml(question: Callable[[], T]) -> T | None:
    """Returns None where NVIDIA's management library is missing or has no answer, as on Jetson."""
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            return question()
        finally:
            pynvml.nvmlShutdown()
    return None


def gpu_present() -> bool:
    """Whether there is a card, working or not. One hidden by CUDA_VISIBLE_DEVICES does not count."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return False
    for device in Path("/sys/bus/pci/devices").glob("*"):
        with suppress(OSError):
            if (device / "vendor").read_text().strip() == "0x10de" and (device / "class").read_text().startswith(
                "0x03"
            ):
                return True
    signs = ("/dev/nvidia0", "/etc/nv_tegra_release")
    return any(Path(path).exists() for path in signs) or bool(_ask_nvml(pynvml.nvmlDeviceGetCount))


def visible_device(index: int) -> str:
    """The value of CUDA_VISIBLE_DEVICES that leaves a child only this process's GPU number `index`."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return str(index)
    devices = listed.split(",")
    return devices[index].strip() if index < len(devices) else "-1"


def busy_percent(index: int) -> int | None:
    """The GPU's load, if something is using it."""
    name = visible_device(index)

    def utilization() -> int:
        handle = (
            pynvml.nvmlDeviceGetHandleByIndex(int(name)) if name.isdecimal() else pynvml.nvmlDeviceGetHandleByUUID(name)
        )
        return int(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu)

    load = _ask_nvml(utilization)
    return load if load and load > _BUSY_PERCENT else None


def describe_gpu() -> dict[str, str | None]:
    """The fields of an `Environment` for the first visible GPU. Raises BackendUnavailableError."""
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        raise BackendUnavailableError(
            "there is no NVIDIA driver (libcuda). Install one; in a container, pass the GPU in with `--gpus all`."
        ) from None
    device, version, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    if status := cuda.cuInit(0) or cuda.cuDeviceGet(ctypes.byref(device), 0):
        raise BackendUnavailableError(
            f"the NVIDIA driver finds no usable GPU (CUDA error {status}). "
            "Check `nvidia-smi`, --devices and CUDA_VISIBLE_DEVICES."
        )
    cuda.cuDeviceGetName(name, len(name), device)
    cuda.cuDriverGetVersion(ctypes.byref(version))
    capability = ctypes.c_int(), ctypes.c_int()
    for part, attribute in zip(capability, _COMPUTE_CAPABILITY_ATTRIBUTES, strict=True):
        cuda.cuDeviceGetAttribute(ctypes.byref(part), attribute, device)
    return {
        "gpu": name.value.decode(),
        "compute_capability": ".".join(str(part.value) for part in capability),
        "cuda": f"{version.value // 1000}.{version.value % 1000 // 10}",
        "driver": _ask_nvml(pynvml.nvmlSystemGetDriverVersion),
    }
