"""Asks onnx.checker about a written model."""

from pathlib import Path

import onnx


def checker_complaint(path: Path) -> str | None:
    """What the full check, with strict type and shape inference, objects to; None if nothing."""
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError, RuntimeError) as error:
        return str(error)
    return None
