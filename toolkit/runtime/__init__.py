"""Inference back ends, ONNX file inspection, and `Classifier`."""
