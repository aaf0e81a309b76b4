"""A fixed workload that `bench` times in each row's rounds, so that `compare` can cancel the machine's drift."""

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx.parser
import onnxruntime as ort

from toolkit.runtime.session import open_session

# Only timings with equal IDs are comparable. The runtime's version is part of the ID, because a slower runtime also
# slows the workload, and the ratio would hide that regression. Change the name if MODEL_TEXT changes.
WORKLOAD_ID = f"convolutions-1, ONNX Runtime {ort.__version__}"
INPUT_SHAPE = (1, 3, 64, 64)
# Dense convolutions are compute-bound; depthwise convolution and pooling are memory-bound. Classifiers mix the two.
MODEL_TEXT = """
<ir_version: 8, opset_import: ["" : 18]>
reference (float[1, 3, 64, 64] image) => (float[1, 64, 1, 1] features)
<int64[4] stem_shape = {32, 3, 3, 3}, int64[4] depthwise_shape = {32, 1, 3, 3},
 int64[4] pointwise_shape = {64, 32, 1, 1}, int64[4] dense_shape = {64, 64, 3, 3}>
{
    stem_weights = ConstantOfShape<value = float[1] {0.04}>(stem_shape)
    depthwise_weights = ConstantOfShape<value = float[1] {0.1}>(depthwise_shape)
    pointwise_weights = ConstantOfShape<value = float[1] {0.03}>(pointwise_shape)
    dense_weights = ConstantOfShape<value = float[1] {0.002}>(dense_shape)
    stem = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(image, stem_weights)
    depthwise = Conv<group = 32, pads = [1, 1, 1, 1]>(stem, depthwise_weights)
    pointwise = Conv(depthwise, pointwise_weights)
    pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(pointwise)
    dense = Conv<pads = [1, 1, 1, 1]>(pooled, dense_weights)
    features = GlobalAveragePool(dense)
}
"""


def create_reference_workload(thread_count: int) -> Callable[[], object]:
    """A function that runs the workload once on the CPU provider."""
    session = open_session(onnx.parser.parse_model(MODEL_TEXT).SerializeToString(), threads=thread_count)
    return partial(session.run, None, {"image": np.ones(INPUT_SHAPE, np.float32)})
