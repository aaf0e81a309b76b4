from dataclasses import replace

import numpy as np
import pytest
from backend_checks import (
    RUN_DIRECTORY,
    assert_deployment_matches_the_cpu,
    assert_matches_the_cpu,
    assert_outputs_are_named,
    assert_threads_can_share,
    generate_images,
    read_stored_export,
)
from support import QUICK_TIMING_OPTIONS, get_cli_error

from toolkit import Classifier, ToolkitError
from toolkit.runtime import session
from toolkit.runtime.backends import BACKENDS, CPU, CUDA, choose_backend, list_default_backends, list_default_precisions
from toolkit.runtime.backends.base import LoadedModel
from toolkit.runtime.backends.providers import Cpu
from toolkit.runtime.deployment import format_deployment
from toolkit.runtime.runner import Runner, list_expected_batches

TENSORRT = BACKENDS["tensorrt"]
CASES = [
    *(("cpu", mode) for mode in CPU.modes),
    *(pytest.param("cuda", mode, marks=pytest.mark.gpu) for mode in CUDA.modes),
]


@pytest.mark.parametrize(("name", "mode"), CASES)
def test_threads_can_share_each_mode(name, mode, tmp_path):
    assert_threads_can_share(choose_backend(name), mode, tmp_path / "m.onnx")


@pytest.mark.parametrize(("name", "mode"), CASES)
def test_each_mode_returns_outputs_by_name(name, mode, tmp_path):
    assert_outputs_are_named(choose_backend(name), mode, tmp_path / "m.onnx")


@pytest.mark.parametrize("mode", CPU.modes)
def test_each_mode_matches_plain_mode(mode):
    assert_matches_the_cpu(CPU, mode)


@pytest.mark.parametrize("has_cuda", [False, True])
def test_default_back_end_depends_on_precision(monkeypatch, has_cuda):
    monkeypatch.setattr(CUDA, "get_unavailable_reason", lambda: None if has_cuda else "no GPU")
    default_names = [choose_backend(None, precision).name for precision in ("fp32", "int8", "fp16")]
    assert default_names == (["cuda", "cpu", "cuda"] if has_cuda else ["cpu"] * 3)
    assert list_default_backends() == ([CPU, CUDA] if has_cuda else [CPU])
    assert list_default_precisions() == (("fp32", "int8", "fp16") if has_cuda else ("fp32", "int8"))


def test_unsupported_modes_precisions_and_profiling_are_rejected():
    with pytest.raises(ToolkitError, match="Use plain, pinned, binding"):
        Runner(read_stored_export(), CPU, mode="graph")
    assert "needs --provider openvino" in get_cli_error(
        "bench", RUN_DIRECTORY, "--precision", "bf16", *QUICK_TIMING_OPTIONS
    )
    assert "Unknown precision" in get_cli_error("bench", RUN_DIRECTORY, "--precision", "int4", *QUICK_TIMING_OPTIONS)
    with pytest.raises(ToolkitError, match="launch"):
        CUDA.profile(Runner(read_stored_export()).config, generate_images(1), 1)


@pytest.mark.parametrize(
    ("loaded", "expected_error"),
    [
        (LoadedModel(lambda _: {"total": np.zeros(1)}), "incorrect outputs"),
        (LoadedModel(lambda _: {"total": np.zeros(1)}, ("conv",)), "to the CPU"),
    ],
)
def test_self_test_detects_a_faulty_back_end(loaded, expected_error):
    faulty = Cpu(session.CPU)
    faulty.open = lambda config: lambda shape: loaded
    assert expected_error in faulty.self_test_error
    assert CPU.self_test_error is None


@pytest.mark.parametrize("name", ["cpu", "openvino", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_deployment_source_runs_with_each_setting(name):
    backend = choose_backend(name)
    for settings in backend.list_settings():
        runner = Runner(read_stored_export(), backend, 1).with_settings(settings)
        namespace = assert_deployment_matches_the_cpu(format_deployment(runner, 28, (28, 28)))
        assert namespace["classifier"]._runner.config.provider_options == settings.provider_options
        assert namespace["classifier"]._runner.mode == settings.mode
        if name != "openvino":
            is_pinned = namespace["session"].get_inputs()[0].shape == [1, 1, 28, 28]
            assert is_pinned == (settings.mode in ("pinned", "graph"))


def test_cuda_lists_each_option_set_with_and_without_capture():
    option_sets = ["", " prefer_nhwc=1", " fuse_conv_bias=1", " prefer_nhwc=1 fuse_conv_bias=1"]
    expected = {"plain", "binding", *(mode + options for mode in ("pinned", "graph") for options in option_sets)}
    assert set(map(str, CUDA.list_settings())) == expected
    source = "\n".join(
        Runner(read_stored_export(), CUDA, 1).with_settings(CUDA.list_settings()[-1]).generate_deployment_code((28, 28))
    )
    assert "'prefer_nhwc': '1', 'fuse_conv_bias': '1', 'enable_cuda_graph': '1'" in source
    assert source.index("preload_dlls()") < source.index("InferenceSession") < source.index("run_with_iobinding")


def test_unsupported_provider_options_are_refused():
    with pytest.raises(ToolkitError, match="'enable_cuda_graph', but cuda supports prefer_nhwc, fuse_conv_bias"):
        Runner(read_stored_export(), CUDA, provider_options={"enable_cuda_graph": 1})
    with pytest.raises(ToolkitError, match="cpu supports none"):
        Classifier(read_stored_export(), provider="cpu", provider_options={"prefer_nhwc": 1})


def test_tensorrt_gets_a_shape_range_fp16_and_a_cache_for_each_engine():
    def create_config(precision="fp32", largest=(56, 40)):
        return Runner(
            read_stored_export(precision), TENSORRT, expected_batches=[(1, (32, 32)), (8, (28, 48)), (1, largest)]
        ).config

    options = TENSORRT.build_provider_options(create_config())
    ranges = [options[f"trt_profile_{bound}_shapes"] for bound in ("min", "opt", "max")]
    assert ranges == ["image:1x1x28x32", "image:1x1x32x32", "image:8x1x56x48"]
    assert TENSORRT.shares_session(create_config(), (4, 1, 40, 40))
    assert not TENSORRT.shares_session(create_config(), (4, 1, 40, 64))
    fp16_config = replace(create_config(), precision="fp16")
    assert [
        TENSORRT.build_provider_options(engine_config)["trt_fp16_enable"]
        for engine_config in (create_config(), fp16_config)
    ] == ["False", "True"]
    configs = (
        create_config(),
        create_config(),
        fp16_config,
        replace(create_config("int8"), int8_scheme="symmetric"),
        create_config(largest=(64, 64)),
    )
    assert (
        len({TENSORRT.build_provider_options(engine_config)["trt_engine_cache_path"] for engine_config in configs}) == 4
    )


def test_tensorrt_enables_int8_unless_the_scheme_is_asymmetric():
    asymmetric = read_stored_export("int8")
    symmetric = replace(asymmetric, card=replace(asymmetric.card, int8_scheme="symmetric"))
    without_card = replace(asymmetric, card=None)
    for model, expected in ((read_stored_export(), "False"), (symmetric, "True"), (without_card, "True")):
        options = TENSORRT.build_provider_options(Runner(model, TENSORRT).config)
        assert (options["trt_int8_enable"], options["trt_fp16_enable"]) == (expected, "False")
    with pytest.raises(ToolkitError, match="--int8-scheme symmetric"):
        Runner(asymmetric, TENSORRT).compute_scores(generate_images(1))


def test_expected_batches_cover_every_image_shape():
    model = read_stored_export()
    expected = {shape for _, shape in list_expected_batches(model, 48)}
    assert {model.preparation.get_input_shape((100, width), 48) for width in range(5, 2000, 5)} == expected
    assert list_expected_batches(model, 48)[:2] == [(1, (48, 48)), (32, (48, 48))]
