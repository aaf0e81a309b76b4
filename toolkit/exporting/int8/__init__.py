"""Post-training quantization of an fp32 ONNX graph to standard QDQ form, without torch.

`simplification` normalizes the graph, and `placement` selects the layers and tensors to quantize. `calibration`
and `covariance` measure activation statistics and ranges, and `equalization` balances the channels that share one
scale. `weights` quantizes the weights, `qdq` writes the graph, and `search` selects the layers to keep in fp32 if
accuracy drops.

Graphs are analyzed with onnx-ir, so a tensor is identified by its `Value`.
"""
