"""`mpsearch doctor`: says which backends work on this machine, and how to mend the others."""

import importlib.metadata
import os
import platform
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mpsearch
from mpsearch.backends.isolation.parent import ChildSpec, probe
from mpsearch.backends.isolation.runtime import RUNTIMES, RuntimeSettings
from mpsearch.backends.nvidia import driver_version, gpu_present, list_gpus
from mpsearch.records.base import Record
from mpsearch.records.errors import MpsearchError, SetupError, brief
from mpsearch.records.manifest import BuildSettings
from mpsearch.records.measurement import Environment
from mpsearch.system.progress import Deadline, OutOfTimeError

_SECONDS = 50.0
_PACKAGES = re.compile(r"onnx|tensorrt|cuda|pycuda|nvidia|numpy$|optuna$", re.IGNORECASE)
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER")


class Health(Record):
    works: bool
    cause: str | None = None
    fix: str | None = None
    environment: Environment | None = None


class Diagnosis(Record):
    """It is meant for a bug report, so it holds no names of users or hosts."""

    mpsearch: str
    python: str
    system: str
    nvidia_gpu: bool
    """Whether there is a card that CUDA_VISIBLE_DEVICES does not hide, working or not."""
    gpus: list[str]
    driver: str | None
    backends: dict[str, Health]
    auto: str | None
    """The backend that `--backend auto` would take."""
    packages: dict[str, str]
    variables: dict[str, str]

    @property
    def gpu_is_unusable(self) -> bool:
        found = [health.environment for health in self.backends.values() if health.environment]
        used = any(
            e.backend in ("tensorrt", "cuda") or (e.backend == "webgpu" and "NVIDIA" in str(e.gpu)) for e in found
        )
        return self.nvidia_gpu and not used


def doctor() -> Diagnosis:
    deadline, has_gpu = Deadline(_SECONDS), gpu_present()
    with ThreadPoolExecutor(len(RUNTIMES)) as pool:
        try:
            probes = {name: pool.submit(_probe, name, deadline) for name in RUNTIMES}
            emulate = _try_emulation()
            backends = {name: done.result() for name, done in probes.items()} | {"emulate": emulate}
        finally:
            deadline.cancelled.set()
    installed = {item.name: item.version for item in importlib.metadata.distributions() if item.name}
    return Diagnosis(
        mpsearch=mpsearch.__version__,
        python=platform.python_version(),
        system=platform.platform(),
        nvidia_gpu=has_gpu,
        gpus=list_gpus(),
        driver=driver_version(),
        backends=backends,
        auto=next((name for name in (("tensorrt", "cuda") if has_gpu else ("emulate",)) if backends[name].works), None),
        packages={name: version for name, version in sorted(installed.items()) if _PACKAGES.match(name)},
        variables={name: os.environ[name] for name in _VARIABLES if name in os.environ},
    )


def _probe(name: str, deadline: Deadline) -> Health:
    try:
        spec = ChildSpec(RUNTIMES[name], RuntimeSettings(BuildSettings(shapes={})))
        return Health(works=True, environment=probe(spec, deadline))
    except SetupError as error:
        return Health(works=False, cause=error.cause, fix=error.fix)
    except OutOfTimeError:
        fix = "Check that `nvidia-smi` answers and that the GPU is free, and try again."
        return Health(works=False, cause=f"it gave no answer in {_SECONDS:g} s", fix=fix)
    except MpsearchError as error:
        return Health(works=False, cause=str(error), fix="Install mpsearch and its extra again, in a new environment.")


def _try_emulation() -> Health:
    """Imports ONNX Runtime only here, so that the rest is reported even where that is broken."""
    try:
        import numpy as np
        import onnx.parser

        from mpsearch.backends.emulation.backend import EmulatedPlatform, Emulator
        from mpsearch.cost.cards import find_card
        from mpsearch.model.load import load_model

        emulated = EmulatedPlatform(find_card(None))
        with tempfile.TemporaryDirectory() as folder:
            text = '<ir_version: 8, opset_import: ["" : 17]> g (float[2,2] x) => (float[2,2] y) { y = MatMul(x, x) }'
            onnx.save(onnx.parser.parse_model(text), path := Path(folder, "model.onnx"))
            model = load_model(path)
            Emulator(model, emulated.kernels).run(model.all_fp16(), {"x": np.ones((2, 2), np.float32)})
    except Exception as error:  # A broken install fails in any way.
        fix = "Run `pip uninstall -y onnxruntime onnxruntime-gpu`, and install mpsearch again."
        return Health(works=False, cause=f"a small model does not run ({brief(error, 300)})", fix=fix)
    return Health(works=True, environment=emulated.environment)
