"""Chooses the backend, and checks that it works before any search."""

import logging

from mpsearch.backends.emulation.backend import EmulatedPlatform
from mpsearch.backends.isolation.backend import EnginePlatform
from mpsearch.backends.isolation.parent import ChildSpec, probe
from mpsearch.backends.isolation.runtime import RUNTIMES, RuntimeSettings
from mpsearch.backends.nvidia import busy_percent, gpu_present
from mpsearch.backends.onnxruntime.cpu import clashing_installs
from mpsearch.backends.protocol import Platform
from mpsearch.cost.cards import Card, card_in, find_card, nearest_card, require_format
from mpsearch.records.errors import BackendUnavailableError, CandidateError, InputError
from mpsearch.records.formats import FORMATS
from mpsearch.records.manifest import BuildSettings
from mpsearch.records.measurement import Environment
from mpsearch.records.options import Options

log = logging.getLogger(__name__)


def select_platform(options: Options, recorded: Environment | None = None) -> Platform:
    """A backend asked for by name never falls back, and a GPU that does not work never turns into an estimate.

    Emulation is for the card of an earlier search that is `recorded`, unless the options name one.
    """
    emulates = options.backend == "emulate" or (options.backend == "auto" and not gpu_present())
    card = card_for(recorded, None) if emulates and recorded and not options.gpu else find_card(options.gpu)
    for precision in options.precisions:
        if emulates:
            require_format(card, precision)
        if options.backend in FORMATS[precision].missing_backends:
            raise InputError(f"The {options.backend} backend has no {precision.name}. Choose another --backend.")
    if clash := clashing_installs():
        log.warning(clash)
    if emulates:
        why = "" if options.backend == "emulate" else ", because this machine has no NVIDIA GPU"
        log.info("Backend: emulate%s. QPS is estimated for %s (--gpu), and similarity is emulated.", why, card.name)
        if len(options.devices) > 1:
            raise InputError("--devices needs a backend that runs on GPUs, and this is `emulate`. Drop it.")
        return EmulatedPlatform(card)
    problems = []
    for name in ("tensorrt", "cuda") if options.backend == "auto" else (options.backend,):
        try:
            platform = _probe(name, options)
        except (BackendUnavailableError, CandidateError) as error:
            problems.append(f"The {name} backend is not available: {str(error).removesuffix('.')}.")
            continue
        why = " ".join(problems) or ("It is the first choice that works here." if options.backend == "auto" else "")
        log.info("Backend: %s, %s. %s", name, platform.environment.speed_label(), why)
        if options.gpu and platform.card != card:
            log.warning("--gpu names a card for estimates only; %s measures the device that it finds.", name)
        return platform
    found = "This machine has an NVIDIA GPU, but no backend can use it. " if options.backend == "auto" else ""
    raise BackendUnavailableError(f"{found}{' '.join(problems)} For estimates with no GPU, use --backend emulate.")


def _probe(name: str, options: Options) -> EnginePlatform:
    if name == "webgpu" and options.devices != (0,):
        raise InputError("--devices cannot choose a WebGPU adapter. Drop it, or use tensorrt or cuda.")
    settings = RuntimeSettings(BuildSettings(shapes={}), plugins=options.plugins)
    specs = tuple(ChildSpec(RUNTIMES[name], settings, device, options.trial_timeout) for device in options.devices)
    environments = []
    for spec in specs:
        if load := busy_percent(spec.device):
            log.warning("GPU %d is %d%% busy with other work, which will distort the timings.", spec.device, load)
        environments.append(probe(spec))
    if len(names := {str(environment.gpu) for environment in environments}) > 1:
        raise InputError(
            f"--devices mixes {' and '.join(sorted(names))}, whose QPS cannot be compared. Name one model."
        )
    for precision in options.precisions:
        if float(capability := environments[0].compute_capability or "inf") < FORMATS[precision].least_capability:
            raise InputError(
                f"The {names.pop()} (compute capability {capability}) has no {precision.name}. Search without it."
            )
    return EnginePlatform(environments[0], specs, card_for(environments[0], options.gpu))


def card_for(environment: Environment, named: str | None) -> Card:
    """Returns the figures of a device, or else those of the card that the user named, or else the nearest."""
    if card := card_in(environment.gpu) or (find_card(named) if named else None):
        return card
    if not environment.compute_capability:
        return find_card(None)
    card = nearest_card(float(environment.compute_capability))
    log.warning(
        "There are no figures for the %s, so estimates use those of the %s. --gpu names another card.",
        environment.gpu,
        card.name,
    )
    return card
