"""Assertions that the tests of every back end share."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
from support import REPOSITORY_ROOT, write_onnx_file

from toolkit.runtime.model import ModelMetadataOverrides, read_model
from toolkit.runtime.runner import Runner

RUN_DIRECTORY = REPOSITORY_ROOT / "tests/format1/run"


def read_stored_export(precision="fp32"):
    return read_model(RUN_DIRECTORY / f"model.{precision}.onnx")


def generate_images(count, shape=(28, 28), seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, 1, *shape), np.uint8)


def write_channel_mean_model(path, head="y = Sqrt(z)", outputs="float[n, 3] y"):
    """Write a file without toolkit metadata, in which `z` is each channel's mean."""
    body = f"{{ pooled = GlobalAveragePool(x) z = Flatten(pooled) {head} }}"
    return write_onnx_file(path, f"means (float[n, 3, 8, 8] x) => ({outputs}) {body}")


def assert_matches_the_cpu(backend, mode):
    """Each shape runs twice with different pixels, to detect a stale or overwritten output."""
    runner, cpu = Runner(read_stored_export(), backend, 1, mode), Runner(read_stored_export(), threads=1)
    batches = [generate_images(*case, seed) for seed in range(2) for case in ((1, (28, 28)), (3, (37, 50)))]
    for scores, batch in zip([runner.compute_scores(batch) for batch in batches], batches, strict=True):
        np.testing.assert_allclose(scores, cpu.compute_scores(batch), atol=1e-4)


def assert_deployment_matches_the_cpu(lines):
    """Execute `lines`, and compare its `run` with the CPU on several 28x28 images. Returns its namespace."""
    namespace = {}
    exec("\n".join(lines), namespace)
    reference = Runner(read_stored_export(), threads=1)
    batches = [generate_images(1, seed=seed) for seed in range(3)]
    outputs = [namespace["run"](reference.model.create_input_tensor(batch)) for batch in batches]
    np.testing.assert_allclose(outputs, [reference.compute_scores(batch) for batch in batches], atol=0.02)
    return namespace


def assert_outputs_are_named(backend, mode, path, batch_size=2):
    """Request three of four outputs, of different shapes and out of graph order. A later call must not change them."""
    body = "unused = Sqrt(z) negated = Neg(z) doubled = Add(x, x) squared = Mul(z, z)"
    declared = "float[n, 3] unused, float[n, 3] negated, float[n, 3, 8, 8] doubled, float[n, 3] squared"
    model = read_model(
        write_channel_mean_model(path, body, declared), overrides=ModelMetadataOverrides(output="negated")
    )
    config = replace(Runner(model, backend, 1, mode).config, outputs=("squared", "doubled", "negated"))
    tensors = np.random.default_rng(0).random((2, batch_size, 3, 8, 8), np.float32)
    call = backend.open(config)(tensors[0].shape).call
    for tensor, actual in zip(tensors, [call(tensor) for tensor in tensors], strict=True):
        channel_means = tensor.mean(axis=(2, 3))
        expected = {"squared": channel_means**2, "doubled": 2 * tensor, "negated": -channel_means}
        assert list(actual) == list(expected)
        for name in expected:
            np.testing.assert_allclose(actual[name], expected[name], atol=1e-5, strict=True)


def assert_threads_can_share(backend, mode, path):
    runner = Runner(read_model(write_channel_mean_model(path)), backend, 1, mode)

    def predict_brightest_channel(index):
        batch = np.zeros((1 + index % 2, 3, 8, 8), np.uint8)
        batch[:, index % 3] = 255
        return runner.compute_scores(batch)[0].argmax()

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(predict_brightest_channel, range(120))) == [0, 1, 2] * 40
