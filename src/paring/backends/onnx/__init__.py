"""A network to ONNX, and the output folder."""
