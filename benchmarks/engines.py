"""The inference engines that peers.py compares.

An engine is a function from a batch size and a thread count to an inference function, which maps a float32
`[batch, channels, height, width]` array to logits.
"""

import os

import onnx
import onnx_ir as ir
import onnxruntime as ort
import torch
from onnxruntime import quantization

from toolkit.exporting.output_suppression import suppress_output
from toolkit.runtime.backends import choose_backend
from toolkit.runtime.model import Model
from toolkit.runtime.runner import Runner
from toolkit.runtime.session import CPU, open_session

os.environ.update(NNCF_CI="1", CI="true")  # disables the telemetry of NNCF and OpenVINO


def create_toolkit_engine(model: Model, shape, provider="cpu", precision=None, mode="plain"):
    backend = choose_backend(provider, precision or model.precision)
    return lambda batch_size, thread_count: Runner(model, backend, thread_count, mode).get_call(batch_size, shape)


def create_onnxruntime_engine(path):
    def load(batch_size, thread_count):
        session = open_session(path, CPU, thread_count, dimension_overrides={"batch": batch_size})
        return lambda images: session.run(None, {"image": images})[0]

    return load


def create_torch_engine(network):
    def load(batch_size, thread_count):
        @torch.inference_mode()
        def run_inference(images):
            torch.set_num_threads(thread_count)
            return network(torch.from_numpy(images)).numpy()

        return run_inference

    return load


def create_openvino_engine(model, image_shape, precision):
    import openvino

    def load(batch_size, thread_count):
        static_model = model.clone()
        static_model.reshape([batch_size, *image_shape])
        config = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": thread_count,
            "INFERENCE_PRECISION_HINT": precision,
            "ENABLE_CPU_PINNING": False,
        }
        request = openvino.Core().compile_model(static_model, "CPU", config).create_infer_request()
        input_buffer = request.get_input_tensor().data
        output_buffer = request.get_output_tensor().data

        def run_inference(images):
            # OpenVINO's fastest path: the request's own buffers, without the Python wrapper's dispatch.
            input_buffer[...] = images
            openvino._pyopenvino.InferRequest.infer(request, {}, True, True)
            return output_buffer.copy()

        return run_inference

    return load


def fold_input_dimensions(model):
    """Replace each read of a fixed input dimension with a constant.

    With a dynamic batch size, ONNX Runtime does not fold these, and NNCF fails on the `If` nodes that then remain.
    """
    ir_model = ir.from_proto(model)
    (image,) = ir_model.graph.inputs
    shapes = [node.outputs[0] for node in image.consumers() if node.op_type == "Shape"]
    for gather in [node for shape in shapes for node in shape.consumers() if node.op_type == "Gather"]:
        index = ir.convenience.get_const_tensor(gather.inputs[1]).numpy()
        if index.ndim == 0 and isinstance(length := image.shape[int(index)], int):
            constant = ir.node("Constant", [], {"value_int": length})
            gather.graph.insert_before(gather, constant)
            gather.outputs[0].replace_all_uses_with(constant.outputs[0])
    return ir.to_proto(ir_model)


def write_fixed_size_model(source_path, shape, output_path):
    """Copy an ONNX file with its height and width fixed to `shape`, and its shape arithmetic constant-folded."""
    model = onnx.load(source_path)
    for dimension, length in zip(model.graph.input[0].type.tensor_type.shape.dim[2:], shape, strict=True):
        dimension.dim_value = length
    model = fold_input_dimensions(model)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(output_path)
    ort.InferenceSession(model.SerializeToString(), options, [CPU])
    return output_path


def is_transformer(path):
    """Whether the ONNX file has layer normalization, as a vision transformer and ConvNeXt do."""
    return any(node.op_type == "LayerNormalization" for node in onnx.load(path).graph.node)


def create_quantize_static_engine(source_path, calibration_images, cache_path):
    """ONNX Runtime on the output of `quantize_static` with its defaults, which is cached at `cache_path`."""

    class CalibrationReader(quantization.CalibrationDataReader):
        feeds = ({"image": image[None]} for image in calibration_images)

        def get_next(self):
            return next(self.feeds, None)

    if not cache_path.exists():
        with suppress_output():
            quantization.quantize_static(source_path, cache_path, CalibrationReader())
    return create_onnxruntime_engine(cache_path)


def create_openvino_engines(source_path, calibration_images, cache_path):
    """An engine per OpenVINO precision, by name. int8 uses NNCF's quantization, cached at `cache_path`.

    NNCF runs in its transformer mode if the graph has layer normalization, and otherwise with its defaults.
    """
    import nncf
    import openvino

    core = openvino.Core()
    image_shape = calibration_images.shape[1:]
    model = core.read_model(source_path)
    if not cache_path.exists():
        dataset = nncf.Dataset(list(calibration_images[:, None]))
        model_type = nncf.ModelType.TRANSFORMER if is_transformer(source_path) else None
        with suppress_output():
            quantized_model = nncf.quantize(model, dataset, subset_size=len(calibration_images), model_type=model_type)
        openvino.save_model(quantized_model, cache_path, compress_to_fp16=False)
    quantized_model = core.read_model(cache_path)
    engines = {
        "OpenVINO fp32": create_openvino_engine(model, image_shape, "f32"),
        "OpenVINO int8": create_openvino_engine(quantized_model, image_shape, "f32"),
    }
    if "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        engines["OpenVINO bf16"] = create_openvino_engine(model, image_shape, "bf16")
        engines["OpenVINO int8+bf16"] = create_openvino_engine(quantized_model, image_shape, "bf16")
    return engines
