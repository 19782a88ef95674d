"""Puts the simulated libraries in place of NVIDIA's, in a test or in a backend's child process."""

import json
import os
import sys
from types import SimpleNamespace

import cuda.bindings
import pytest

from mpsearch.backends import nvidia
from mpsearch.backends.tensorrt.build import TensorRtRuntime
from tests.simulated import drivers
from tests.simulated.device import Device, Libcuda
from tests.simulated.tensorrt import TensorRt


def install(monkeypatch, memory="cuda-bindings", rtx=True, fails="", **settings):
    """`memory` names the packages for device memory that are installed. Returns the simulated TensorRT module."""
    trt = TensorRt(device := Device(**settings), rtx)
    trt.fails = fails
    monkeypatch.setattr(nvidia, "load_driver", lambda: Libcuda(device))
    monkeypatch.setattr(cuda.bindings, "driver", drivers.bindings(device))
    modules = {"tensorrt": None, "tensorrt_rtx": None, trt.__name__: trt}
    modules["pycuda"] = SimpleNamespace(driver=drivers.pycuda(device)) if "pycuda" in memory else None
    for name, module in (modules | ({} if "cuda-bindings" in memory else {"cuda": None})).items():
        monkeypatch.setitem(sys.modules, name, module)
    return trt


class SimulatedRuntime(TensorRtRuntime):
    """The variable SIMULATED holds the arguments of `install` as JSON."""

    def __init__(self, settings):
        install(pytest.MonkeyPatch(), **json.loads(os.environ["SIMULATED"]))
        super().__init__(settings)
