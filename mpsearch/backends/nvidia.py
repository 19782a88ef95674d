"""What NVIDIA hardware and driver this machine has, asked without any CUDA package."""

import ctypes
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import pynvml

from mpsearch.records.errors import SetupError

_COMPUTE_CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR
_BUSY_PERCENT = 10
_CUDA_13_CAPABILITY = 7.5
"""CUDA 13 dropped the cards before Turing."""
_DRIVER_FOR_CUDA = {12: 525, 13: 580}
_DRIVER_FIXES = {
    34: "That library is the toolkit's stub. Take its folder out of LD_LIBRARY_PATH.",
    803: "The kernel module and the driver's library differ in version. Reboot, or install the driver again.",
}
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


def device_variables(index: int) -> dict[str, str]:
    """Returns the variables that give a child that GPU. By default CUDA counts the fastest first, unlike nvidia-smi."""
    order = {} if "CUDA_VISIBLE_DEVICES" in os.environ else {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return order | {"CUDA_VISIBLE_DEVICES": visible_device(index)}


def list_gpus() -> list[str]:
    """Returns the names of the cards, in nvidia-smi's order."""

    def names() -> list[str]:
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return list(map(pynvml.nvmlDeviceGetName, handles))

    return _ask_nvml(names) or []


def driver_version() -> str | None:
    return _ask_nvml(pynvml.nvmlSystemGetDriverVersion)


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


def load_driver() -> Any:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        fix = "Install one; in a container, pass the GPU in with `--gpus all`."
        raise SetupError("there is no NVIDIA driver (libcuda)", fix) from None


def describe_gpu() -> dict[str, str | None]:
    """The fields of an `Environment` for the first visible GPU. Raises SetupError."""
    cuda = load_driver()
    device, version, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    if status := cuda.cuInit(0) or cuda.cuDeviceGet(ctypes.byref(device), 0):
        fix = _DRIVER_FIXES.get(status, "Check `nvidia-smi`, --devices and CUDA_VISIBLE_DEVICES.")
        raise SetupError(f"the NVIDIA driver finds no usable GPU (CUDA error {status})", fix)
    cuda.cuDeviceGetName(name, len(name), device)
    cuda.cuDriverGetVersion(ctypes.byref(version))
    capability = ctypes.c_int(), ctypes.c_int()
    for part, attribute in zip(capability, _COMPUTE_CAPABILITY_ATTRIBUTES, strict=True):
        cuda.cuDeviceGetAttribute(ctypes.byref(part), attribute, device)
    return {
        "gpu": name.value.decode(),
        "compute_capability": ".".join(str(part.value) for part in capability),
        "cuda": f"{version.value // 1000}.{version.value % 1000 // 10}",
        "driver": driver_version(),
    }


def cuda_version(gpu: Mapping[str, str | None]) -> tuple[int, ...]:
    """Returns the newest CUDA that the driver of a described GPU supports."""
    return tuple(map(int, str(gpu["cuda"]).split(".")))


def require_cuda(gpu: Mapping[str, str | None], package: str, major: int | None, extra: str) -> None:
    """Raises SetupError if a package that is built for that CUDA cannot run. `extra` installs it for CUDA 12."""
    if major is None:
        return
    older = f"install mpsearch with the extra `{extra}` in a new environment"
    if major >= 13 and float(gpu["compute_capability"] or 0) < _CUDA_13_CAPABILITY:
        raise SetupError(
            f"{package} is built for CUDA {major}, which has dropped the {gpu['gpu']}",
            "Install mpsearch with the extra `cuda-cu12` in a new environment, and use --backend cuda.",
        )
    if (supported := cuda_version(gpu)[0]) < major:
        newer = f"{_DRIVER_FOR_CUDA[major]} or newer" if major in _DRIVER_FOR_CUDA else f"one for CUDA {major}"
        raise SetupError(
            f"{package} is built for CUDA {major}, and the driver supports only CUDA {gpu['cuda']}",
            f"Upgrade the driver to {newer}{f', or {older}' if supported == 12 else ''}.",
        )
