"""The private and experimental PyTorch names that the tracer imports.

PyTorch may move or remove any of them in a release. Importing this module then raises ExportError.
"""

import torch

from toolkit.errors import ExportError, summarize_error

TESTED_TORCH_VERSION = "2.16"

try:
    from torch import _check as check_condition
    from torch._C import _DisableTorchDispatch as DisableTorchDispatch
    from torch._decomp import decomposition_table
    from torch._dispatch.python import enable_python_dispatcher
    from torch._prims_common import make_contiguous_strides_for
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
    from torch.fx.experimental.sym_node import SymNode, wrap_node
    from torch.onnx._internal.exporter._building import OpRecorder
    from torch.onnx._internal.exporter._core import torch_dtype_to_onnx_dtype
    from torch.onnx._internal.exporter._registration import ONNXRegistry
    from torch.onnx._internal.exporter._tensors import SymbolicTensor
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
except ImportError as error:
    raise ExportError(
        f"Export needs a private interface that torch {torch.__version__} does not provide: {summarize_error(error)}\n"
        f'Upgrade onnx-cnn-toolkit, or install the tested release: pip install "torch=={TESTED_TORCH_VERSION}.*"'
    ) from error

__all__ = [
    "DisableTorchDispatch",
    "FakeTensor",
    "FakeTensorMode",
    "ONNXRegistry",
    "OpRecorder",
    "SymNode",
    "SymbolicTensor",
    "TorchDispatchMode",
    "check_condition",
    "decomposition_table",
    "enable_python_dispatcher",
    "make_contiguous_strides_for",
    "torch_dtype_to_onnx_dtype",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
    "tree_unflatten",
    "wrap_node",
]
