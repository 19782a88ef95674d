"""An ONNX file is loaded and normalised here."""
