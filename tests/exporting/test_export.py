import getpass
import shutil
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path

import msgspec
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import REPOSITORY_ROOT, get_cli_error, run_cli, write_onnx_file
from torch import nn

import toolkit
from toolkit.exporting import precision_conversion
from toolkit.exporting.limits import ShapeLimits
from toolkit.exporting.reference import ReferenceModel
from toolkit.exporting.trace import trace_module
from toolkit.models.architectures import REGISTRY
from toolkit.runtime.model import read_model

BIN_COUNTS = range(1, 9)


class AdaptivePools(nn.Module):
    def forward(self, x):
        pools = nn.functional.adaptive_max_pool2d, nn.functional.adaptive_avg_pool2d
        pooled = [
            pool(x, bins).flatten(1)
            for pool in pools
            for bin_count in BIN_COUNTS
            for bins in (bin_count, (bin_count, 9 - bin_count))
        ]
        partly_pooled = [pool(x, (3, None)).sum(3).flatten(1) for pool in pools]
        return torch.cat([*pooled, *partly_pooled, toolkit.SpatialPyramidPool((1, 2, 3, 6))(x)], dim=1)


@cache
def get_pooling_session():
    limits = ShapeLimits((1, 1), (True, True, True))
    return onnxruntime.InferenceSession(
        trace_module(ReferenceModel(AdaptivePools(), 2), limits, (56, 64)).model.SerializeToString(),
        providers=["CPUExecutionProvider"],
    )


@given(st.integers(1, 3), st.integers(1, 90), st.integers(1, 90))
def test_pooling_is_exact_at_any_shape_and_level(batch, height, width):
    images = torch.randn(batch, 2, height, width, generator=torch.Generator().manual_seed(0))
    np.testing.assert_allclose(
        get_pooling_session().run(None, {"image": images.numpy()})[0], AdaptivePools()(images), atol=1e-4
    )


@pytest.mark.parametrize("name", REGISTRY)
def test_every_architecture_matches_pytorch_at_unverified_shapes(name):
    run_cli("train", "--arch", name, "--limit", 100, "--epochs", 2, "--name", "run")
    run_cli("export", "--precision", "fp32")
    session = onnxruntime.InferenceSession("trained/run/model.fp32.onnx", providers=["CPUExecutionProvider"])
    for shape in ((1, 1, 8, 9), (7, 1, 37, 22), (1, 1, 60, 60), (2, 1, 151, 64)):
        images = torch.rand(shape)
        expected = toolkit.load_model("run")(images).detach().numpy()
        (actual,) = session.run(["logits"], {"image": images.numpy()})
        assert np.abs(actual - expected).max() <= 1e-4 * np.abs(expected).max()


def test_summary_lists_files_errors_and_next_command(sample_workflow):
    for expected in (
        "model.int8.onnx",
        "largest error",
        "shapes",
        "672 long at every size",
        "verdict",
        "Next: toolkit bench",
    ):
        assert expected in sample_workflow[2].out


@pytest.mark.parametrize("precision", ["fp32", "int8", "fp16"])
def test_file_is_standard_self_contained_and_has_no_private_paths(runs_directory, precision):
    if precision == "fp16":
        run_cli("export", "residual5-sample", "--precision", precision)
    path = runs_directory / f"residual5-sample/model.{precision}.onnx"
    onnx.checker.check_model(model := onnx.load(path), full_check=True)
    dimensions = model.graph.input[0].type.tensor_type.shape.dim
    assert [dimension.dim_param or dimension.dim_value for dimension in dimensions] == ["batch", 1, "height", "width"]
    assert {entry.domain for entry in model.opset_import} == {""}
    assert not list(path.parent.glob("*.data"))
    for private_text in (str(REPOSITORY_ROOT), "site-packages", f"/{getpass.getuser()}/", "pytest"):
        assert private_text.encode() not in path.read_bytes()
    card = read_model(path).card
    assert (card.precision, card.classes[1]) == (precision, "Trouser")
    assert (card.preparation.smallest, card.main_size) == ((8, 8), 28)
    assert [result.size for result in card.gates] == ([] if precision == "fp32" else [28, 40, 56])


def test_int8_weights_cannot_saturate_without_vnni(runs_directory):
    graph = onnx.load(runs_directory / "residual5-sample/model.int8.onnx").graph
    weights = [
        onnx.numpy_helper.to_array(tensor)
        for tensor in graph.initializer
        if tensor.data_type == onnx.TensorProto.INT8 and len(tensor.dims) > 1
    ]
    assert len(weights) >= 6
    assert max(np.abs(values.astype(int)).max() for values in weights) <= 64


def corrupt_int8_weights(model):
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.INT8 and len(tensor.dims) == 4:
            tensor.raw_data = tensor.raw_data[::-1]
    return model


@pytest.mark.parametrize("corrupt_count", [1, 2, 99])
def test_inaccurate_int8_keeps_layers_in_fp32_or_is_not_written(runs_directory, monkeypatch, corrupt_count):
    iterate_real_attempts = precision_conversion.iterate_int8_attempts

    def iterate_attempts(*arguments):
        for index, (settings, model) in enumerate(iterate_real_attempts(*arguments)):
            yield settings, corrupt_int8_weights(model) if index < corrupt_count else model

    monkeypatch.setattr(precision_conversion, "iterate_int8_attempts", iterate_attempts)
    output = run_cli("export", "residual5-sample", "--precision", "fp32,int8", status=int(corrupt_count == 99)).out
    assert ("int8 was not written" if corrupt_count == 99 else "safer settings") in output
    assert (runs_directory / "residual5-sample/model.int8.onnx").exists() == (corrupt_count < 99)


@pytest.mark.parametrize(
    ("milliseconds", "replaces_file", "written"), [(1, False, True), (3, False, False), (3, True, True)]
)
def test_partly_quantized_model_must_be_faster_unless_it_replaces_a_file(
    runs_directory, monkeypatch, milliseconds, replaces_file, written
):
    if replaces_file:
        run_cli("export", "residual5-sample", "-o", "m.onnx")
    previous_bytes = Path("m.int8.onnx").read_bytes() if replaces_file else b""

    def measure(tasks):
        tasks[0].rounds, tasks[1].rounds = [[milliseconds]], [[2]]

    iterate_real_attempts = precision_conversion.iterate_int8_attempts
    monkeypatch.setattr(
        precision_conversion,
        "iterate_int8_attempts",
        lambda *arguments: islice(iterate_real_attempts(*arguments), 1, None),
    )
    monkeypatch.setattr(precision_conversion, "time_tasks", measure)
    assert ("no faster than fp32" in run_cli("export", "residual5-sample", "-o", "m.onnx").out) != written
    assert (Path("m.int8.onnx").exists() and Path("m.int8.onnx").read_bytes() != previous_bytes) == written


def test_runtime_error_skips_only_that_precision(runs_directory, monkeypatch):
    failing_model = onnx.load(
        write_onnx_file(
            "f.onnx",
            "g (float[n,1,h,w] image) => (float[?,7777] logits) "
            "<int64[2] s = {-1,7777}> { logits = Reshape(image, s) }",
        )
    )
    monkeypatch.setattr(precision_conversion, "iterate_fp16_attempts", lambda model: [("", failing_model)])
    assert "fp16 was not written" in run_cli("export", "spp-sample", "--precision", "fp16,fp32", status=1).out


def test_another_models_files_are_renamed_as_stale(runs_directory):
    run_cli("export", "spp-sample", "-o", "m.onnx", "--precision", "fp32,int8")
    previous_bytes = Path("m.int8.onnx").read_bytes()
    assert "earlier export" not in run_cli("export", "spp-sample", "-o", "m.onnx", "--precision", "fp32").out
    assert "m.int8.onnx.stale" in run_cli("export", "residual5-sample", "-o", "m.onnx", "--precision", "fp32").out
    assert (Path("m.int8.onnx").exists(), Path("m.int8.onnx.stale").read_bytes()) == (False, previous_bytes)


def test_run_with_missing_data_exports_only_fp32(photo_directory):
    photo_directory.rename("elsewhere")
    shutil.rmtree("trained/[b]p/results")
    assert "int8 was not written. The run's data has moved" in run_cli("export").out
    assert "moved" in get_cli_error("export", "--precision", "int8")
    assert "balanced accuracy" in run_cli("export", "--dataset", "elsewhere", "--precision", "int8").out


def test_stale_missing_and_corrupt_exports_name_the_command_to_run(runs_directory):
    shutil.copy(
        runs_directory / "spp-sample/model.fp32.onnx", path := runs_directory / "residual5-sample/model.fp32.onnx"
    )
    arguments = "bench", "residual5-sample", "--precision", "fp32"
    assert "stale" in get_cli_error(*arguments)
    data = path.read_bytes()
    for corrupt_bytes in (data[:5000], data[:90_000] + b"oops" + data[90_004:]):
        path.write_bytes(corrupt_bytes)
        assert "damaged" in get_cli_error(*arguments)
    path.unlink()
    assert "toolkit export residual5-sample" in get_cli_error(*arguments)


def test_weights_that_mismatch_the_record_are_rejected(runs_directory):
    from toolkit.records.runs import find_run

    run = find_run("spp-sample")
    run.save_record(replace(run.record, network=msgspec.structs.replace(run.record.network, hidden=4096)))
    assert "does not fit" in get_cli_error("export", "spp-sample")
