"""ONNX Runtime gives the reference on the CPU, and runs the `cuda` and `webgpu` backends."""
