"""Traces a PyTorch module to an ONNX graph that preserves the module's size-dependent branches.

`torch.export` reasons about sizes with sympy, which may not terminate on padding and windows, and it keeps one side of
each branch. Here a size is a formula together with its values at a few thousand sampled input shapes, so every query
about it is a lookup. Each branch that a sampled shape takes is recorded, and the branches are merged with ONNX's `If`.

The tracer builds on private PyTorch interfaces: symbolic numbers, fake tensors, dispatch modes and the ONNX registry.
`torch_internals` imports all of them.
"""
