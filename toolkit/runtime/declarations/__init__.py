"""Reads what a third-party ONNX file, or a configuration file near it, declares about its input and its classes."""
