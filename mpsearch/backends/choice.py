"""Chooses the backend, and checks that it works before any search."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mpsearch.backends.cards import find_card
from mpsearch.backends.cpu import clashing_installs
from mpsearch.backends.emulate import emulated_environment
from mpsearch.backends.isolation import Child, ChildSpec
from mpsearch.backends.nvidia import busy_percent, gpu_present
from mpsearch.backends.runtime import RuntimeSettings
from mpsearch.records.errors import BackendUnavailableError, CandidateError, InputError
from mpsearch.records.manifest import BuildSettings
from mpsearch.records.measurement import Environment
from mpsearch.records.options import Options

RUNTIMES = {
    "tensorrt": "mpsearch.backends.tensorrt_build:TensorRtRuntime",
    "cuda": "mpsearch.backends.providers:CudaRuntime",
    "webgpu": "mpsearch.backends.providers:WebGpuRuntime",
}
RTX_RUNTIME = "mpsearch.backends.tensorrt_build:RtxRuntime"
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Selection:
    environment: Environment
    children: tuple[ChildSpec, ...]
    """One for each device; none with `emulate`."""

    def with_settings(self, settings: RuntimeSettings) -> "Selection":
        return replace(self, children=tuple(replace(child, settings=settings) for child in self.children))


def select_backend(options: Options, plugins: Sequence[str] = ()) -> Selection:
    """A backend asked for by name never falls back, and a GPU that does not work never turns into an estimate."""
    card = find_card(options.gpu)
    if clash := clashing_installs():
        log.warning(clash)
    if options.backend == "emulate" or (options.backend == "auto" and not gpu_present()):
        why = "" if options.backend == "emulate" else ", because this machine has no NVIDIA GPU"
        log.info("Backend: emulate%s. QPS is estimated for %s (--gpu), and similarity is emulated.", why, card.name)
        if len(options.devices) > 1:
            raise InputError("--devices needs a backend that runs on GPUs, and this is `emulate`. Drop it.")
        return Selection(emulated_environment(card), ())
    problems = []
    for name in ("tensorrt", "cuda") if options.backend == "auto" else (options.backend,):
        try:
            selection = _probe(name, options, plugins)
        except (BackendUnavailableError, CandidateError) as error:
            problems.append(f"The {name} backend is not available: {str(error).removesuffix('.')}.")
            continue
        why = " ".join(problems) or ("It is the first choice that works here." if options.backend == "auto" else "")
        log.info("Backend: %s, %s. %s", name, selection.environment.speed_label("measured"), why)
        if options.gpu:
            log.warning("--gpu names a card for estimates only; %s measures the device that it finds.", name)
        return selection
    found = "This machine has an NVIDIA GPU, but no backend can use it. " if options.backend == "auto" else ""
    raise BackendUnavailableError(f"{found}{' '.join(problems)} For estimates with no GPU, use --backend emulate.")


def _probe(name: str, options: Options, plugins: Sequence[str]) -> Selection:
    if name == "webgpu" and options.devices != (0,):
        raise InputError("--devices cannot choose a WebGPU adapter. Drop it, or use tensorrt or cuda.")
    settings = RuntimeSettings(BuildSettings(shapes={}, plugins=tuple(plugins)))
    specs = tuple(ChildSpec(RUNTIMES[name], settings, device, options.trial_timeout) for device in options.devices)
    environments = []
    for spec in specs:
        if load := busy_percent(spec.device):
            log.warning("GPU %d is %d%% busy with other work, which will distort the timings.", spec.device, load)
        child = Child(spec)
        try:
            environments.append(child.request("runtime", "environment"))
        finally:
            child.close()
    if len(names := {environment.gpu for environment in environments}) > 1:
        raise InputError(
            f"--devices mixes {' and '.join(sorted(names))}, whose QPS cannot be compared. Name one model."
        )
    return Selection(environments[0], specs)
