"""Finds exact powers of two that bring a model's tensors into FP16's range. See docs/rescaling.md."""
