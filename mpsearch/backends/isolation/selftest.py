"""Shows that a runtime works before any search, so that a broken set-up is never blamed on the user's model."""

import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

from mpsearch.backends.isolation.runtime import MODEL_FILE, Runtime
from mpsearch.records.errors import SetupError, brief

_SHAPE = (1, 8, 4, 4)
_MODEL = """<ir_version: 8, opset_import: ["" : 17]>
probe (float16[1,8,4,4] x) => (float16[1,8,4,4] y) { y = Conv(x, w) }"""
"""Needs FP16 support, and with ONNX Runtime's CUDA provider also cuDNN."""


def self_test(runtime: Runtime, fix: str) -> None:
    """Builds, runs and times a small model. Raises SetupError with the step that failed, and `fix`."""
    model, channels, step = onnx.parser.parse_model(_MODEL), _SHAPE[1], "build"
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((channels, channels, 1, 1), np.float16), "w"))
    sample = {"x": np.ones(_SHAPE, np.float16)}
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, Path(folder, MODEL_FILE))
        try:
            runtime.build(Path(folder))
            step = "run"
            with closing(runtime.load(Path(folder))) as runner:
                runner.placement()
                result = runner.run(sample)["y"]
                step = "run under a timer"
                runner.bind(sample)
                runner.latencies(2)
        except SetupError:
            raise
        except Exception as error:  # The libraries' errors share no base class.
            raise SetupError(f"a small FP16 model does not {step} ({brief(error, 400)})", fix) from None
    if not np.array_equal(result, channels * sample["x"]):
        raise SetupError("a small FP16 model gives a wrong result", fix)
