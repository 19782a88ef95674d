"""TensorRT and TensorRT-RTX build and run engines."""
