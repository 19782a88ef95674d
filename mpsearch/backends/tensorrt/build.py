"""Parses and builds with TensorRT. With TensorRT-RTX it needs no GPU."""

import ctypes
import functools
import importlib
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import mpsearch
from mpsearch.backends.isolation.runtime import ENGINE_FILE, MODEL_FILE, RuntimeSettings
from mpsearch.backends.nvidia import describe_gpu
from mpsearch.backends.tensorrt.memory import Gpu, open_gpu
from mpsearch.backends.tensorrt.run import TensorRtRunner, model_name
from mpsearch.records.errors import BackendUnavailableError, CandidateError, InputError, brief
from mpsearch.records.measurement import Environment
from mpsearch.system.files import write_atomically

_PACKAGES = ("tensorrt", "tensorrt_rtx")


def import_tensorrt(packages: Sequence[str] = _PACKAGES) -> Any:
    """The first of `packages` that is installed."""
    problem = "it is not installed"
    for name in packages:
        try:
            return importlib.import_module(name)
        except (ImportError, OSError) as error:
            if getattr(error, "name", None) != name:
                problem = f"{name} does not import ({brief(error, 200)})"
    raise BackendUnavailableError(f"{problem}. Run `pip install tensorrt` or `pip install tensorrt-rtx`.")


def network_flags(trt: Any) -> int:
    """The flags of a strongly typed network. Features are asked for, since RTX numbers its versions anew."""
    if hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED") and hasattr(trt, "int64"):
        return 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    if hasattr(trt.BuilderFlag, "FP16"):
        raise BackendUnavailableError(
            f"TensorRT {trt.__version__} is older than 10, and cannot build strongly typed networks. Upgrade it; or "
            "search with --backend cuda and build with `mpsearch export MANIFEST --format trtexec-weak`."
        )
    return 0


@functools.cache
def _logger(trt: Any) -> Any:
    """TensorRT keeps the first logger of a process for good."""

    class Collector(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                self.errors.append(message)

        def take(self) -> str:
            errors, self.errors = self.errors, []
            return " ".join(dict.fromkeys(errors))[:1500] or "it gave no reason"

    return Collector()


class TensorRtRuntime:
    packages: Sequence[str] = _PACKAGES

    def __init__(self, settings: RuntimeSettings) -> None:
        self._settings, self.trt = settings, import_tensorrt(self.packages)
        self._flags, self._logger = network_flags(self.trt), _logger(self.trt)
        self._is_rtx = hasattr(self.trt.IBuilderConfig, "set_compute_capability")
        self._gpu: Gpu | None = None
        self._plugins = [self._load_plugin(path) for path in settings.build.plugins]
        self.trt.init_libnvinfer_plugins(self._logger, "")

    def environment(self) -> Environment:
        describe_gpu()
        self._gpu = self._gpu or open_gpu()
        return self.build_environment()

    def build_environment(self) -> Environment:
        """Raises BackendUnavailableError only if engines cannot even be built here."""
        try:
            gpu = describe_gpu()
        except BackendUnavailableError as error:
            if not self._is_rtx:
                raise BackendUnavailableError(f"{error} Only TensorRT-RTX builds without a GPU.") from None
            gpu = {}
        version = self.trt.__version__ + (" (RTX)" if self._is_rtx else "")
        return Environment.model_validate(
            {"mpsearch": mpsearch.__version__, "backend": "tensorrt", "backend_version": version} | gpu
        )

    def parse(self, path: Path) -> tuple[Any, Any, Any]:
        """The builder, the network, and the parser, which owns the weights."""
        self._logger.take()
        builder = self.trt.Builder(self._logger)
        network = builder.create_network(self._flags)
        parser = self.trt.OnnxParser(network, self._logger)
        if not parser.parse_from_file(str(path)):
            errors = [parser.get_error(index) for index in range(parser.num_errors)]
            named = [
                (f"node '{error.node_name()}' ({error.node_operator()}): " if error.node_name() else "") + error.desc()
                for error in errors[:3]
            ]
            raise CandidateError(f"TensorRT cannot parse the model: {'; '.join(named) or self._logger.take()}")
        return builder, network, parser

    def check_parses(self, path: Path) -> None:
        self.parse(path)

    def build(self, folder: Path) -> None:
        builder, network, _parser = self.parse(folder / MODEL_FILE)
        self._let_attention_decompose(network)
        config = self._configure(builder, network)
        cache = self._open_timing_cache(config)
        plan = builder.build_serialized_network(network, config)
        if plan is None:
            raise CandidateError(f"TensorRT cannot build the engine: {self._logger.take()}")
        write_atomically(folder / ENGINE_FILE, bytes(plan))
        if cache is not None and (path := self._settings.timing_cache):
            # Another worker may have added to the file meanwhile.
            with suppress(FileNotFoundError):
                if (theirs := config.create_timing_cache(path.read_bytes())) is not None:
                    cache.combine(theirs, False)
            write_atomically(path, bytes(cache.serialize()))

    def load(self, folder: Path) -> TensorRtRunner:
        self._gpu = self._gpu or open_gpu()
        runtime = self.trt.Runtime(self._logger)
        engine = runtime.deserialize_cuda_engine((folder / ENGINE_FILE).read_bytes())
        if engine is None:
            raise CandidateError(f"TensorRT cannot load the engine: {self._logger.take()}")
        transfers = self._settings.build.include_transfers
        return TensorRtRunner(self.trt, runtime, engine, self._gpu, self._logger.take, transfers)

    def _load_plugin(self, path: str) -> ctypes.CDLL:
        # A bare name that is not a file here is left to the loader's search path.
        path = str(Path(path).resolve()) if Path(path).exists() else path
        try:
            library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise InputError(f"--plugins: cannot load {path}: {brief(error)}") from None
        # Older libraries register themselves as they load.
        if hasattr(library, "getCreators"):
            self.trt.get_plugin_registry().load_library(path)
        return library

    def _let_attention_decompose(self, network: Any) -> None:
        """By default an Attention node builds only as a fused kernel, and there is none for FP32."""
        if not hasattr(self.trt.LayerType, "ATTENTION_INPUT"):
            return
        for layer in map(network.get_layer, range(network.num_layers)):
            if layer.type == self.trt.LayerType.ATTENTION_INPUT:
                layer.__class__ = self.trt.IAttentionInputLayer  # how the bindings downcast
                layer.attention.decomposable = True

    def _configure(self, builder: Any, network: Any) -> Any:
        trt, build, config = self.trt, self._settings.build, builder.create_builder_config()
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        if not build.tf32:
            config.clear_flag(trt.BuilderFlag.TF32)
        if build.workspace is not None:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, build.workspace << 20)
        if build.optimization_level is not None:
            config.builder_optimization_level = build.optimization_level
        if self._is_rtx and self._gpu:
            # RTX's default targets leave out Turing.
            config.num_compute_capabilities = 1
            config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)
        profile = builder.create_optimization_profile()
        for tensor in map(network.get_input, range(network.num_inputs)):
            if tensor.is_shape_tensor:
                values = build.integer_inputs[_recorded(tensor.name, build.integer_inputs)]
                profile.set_shape_input(tensor.name, values.min, values.opt, values.max)
            elif -1 in tuple(tensor.shape):
                shapes = build.shapes[_recorded(tensor.name, build.shapes)]
                profile.set_shape(tensor.name, shapes.min, shapes.opt, shapes.max)
        config.add_optimization_profile(profile)
        return config

    def _open_timing_cache(self, config: Any) -> Any:
        """RTX times no kernels while it builds, and has no use for one."""
        path = self._settings.timing_cache
        if path is None or self._is_rtx:
            return None
        for content in (path.read_bytes() if path.exists() else b"", b""):
            cache = config.create_timing_cache(content)
            if cache is not None and config.set_timing_cache(cache, False):
                return cache
        return None


class RtxRuntime(TensorRtRuntime):
    """TensorRT-RTX even where TensorRT is installed too, since only it builds without a GPU."""

    packages = ("tensorrt_rtx",)


def _recorded(engine_name: str, names: Collection[str]) -> str:
    if (name := model_name(engine_name, names)) not in names:
        raise CandidateError(f"TensorRT needs a range for the input '{name}', and the build settings have none")
    return name
