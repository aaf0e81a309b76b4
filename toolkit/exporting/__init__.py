"""ONNX export: tracing, verification against PyTorch, and precision conversion."""
