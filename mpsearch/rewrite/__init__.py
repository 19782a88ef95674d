"""An assignment is lowered to the format of every operand, and written as an ONNX model."""
