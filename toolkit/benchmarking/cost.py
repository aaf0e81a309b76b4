"""A model's multiply-add count and time by operator."""

import math
import statistics
from collections import Counter, defaultdict

import numpy as np

from toolkit.records.bench_results import OperatorTime
from toolkit.runtime.model import Model
from toolkit.runtime.runner import Runner
from toolkit.runtime.session import profile_nodes

PROFILED_RUN_COUNT = 30
CONV_WEIGHT_INDICES = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3}
MATMUL_OPERATORS = ("Gemm", "MatMul", "MatMulInteger", "QLinearMatMul", "QGemm")


def count_multiply_adds(model: Model, tensor: np.ndarray) -> int:
    """The multiply-adds per image of the batch `tensor`, in the unoptimized convolutions and matrix products."""
    total = 0
    for event in profile_nodes(model.path, [{model.input: tensor}], optimize=False):
        details = event["args"]
        input_shapes = [next(iter(item.values())) for item in details["input_type_shape"]]
        output_shapes = [next(iter(item.values())) for item in details["output_type_shape"]]
        if details["op_name"] in CONV_WEIGHT_INDICES:
            total += math.prod(output_shapes[0]) * math.prod(input_shapes[CONV_WEIGHT_INDICES[details["op_name"]]][1:])
        elif details["op_name"] in MATMUL_OPERATORS:
            total += math.prod(output_shapes[0]) * input_shapes[0][-1]
    return total // len(tensor)


def profile_operators(runner: Runner, tensor: np.ndarray) -> tuple[OperatorTime, ...]:
    """Each node's median duration over `PROFILED_RUN_COUNT` runs, summed by operator. Includes profiling overhead."""
    durations = defaultdict(list)
    for operator, node, ms in runner.backend.profile(runner.config, tensor, PROFILED_RUN_COUNT):
        durations[operator, node].append(ms)
    operator_ms = defaultdict[str, float](float)
    call_counts = Counter[str]()
    for (operator, _), samples in durations.items():
        operator_ms[operator] += statistics.median(samples) * len(samples) / PROFILED_RUN_COUNT
        call_counts[operator] += len(samples) // PROFILED_RUN_COUNT
    total_ms = sum(operator_ms.values()) or 1.0
    return tuple(
        OperatorTime(name, call_counts[name], ms, ms / total_ms)
        for name, ms in sorted(operator_ms.items(), key=lambda item: -item[1])
    )
