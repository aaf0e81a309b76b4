"""`Classifier.predict` on iterators that reuse their storage, on 16-bit arrays and on torch tensors."""

import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence
from support import COLORS, create_color_image, write_onnx_file

import toolkit
from toolkit.data.decode import decode_image, snapshot_image
from toolkit.progress import ignore_progress
from toolkit.runtime.runner import Runner

EXPECTED = np.random.default_rng(0).integers(0, 3, 60).tolist()
FRAMES = np.stack(
    [create_color_image(list(COLORS.values())[label], (8, 12), seed) for seed, label in enumerate(EXPECTED)]
)


@pytest.fixture
def classifier():
    graph = "g (float[n,3,8,8] x) => (float[n,3] y) { p = GlobalAveragePool(x) y = Flatten(p) }"
    return toolkit.Classifier(write_onnx_file("model.onnx", graph), provider="cpu", progress=ignore_progress)


def predict_indices(classifier, images):
    return [prediction.index for prediction in classifier.predict(images)]


def encode_frame(frame):
    Image.fromarray(frame).save(stream := io.BytesIO(), "BMP")
    return stream.getvalue()


def iterate_reused_storage(kind):
    array = np.empty_like(FRAMES[0])
    image = Image.fromarray(FRAMES[0])
    encoded = bytearray(encode_frame(FRAMES[0]))
    for frame in FRAMES:
        array[:] = frame
        image.paste(Image.fromarray(frame))
        encoded[:] = encode_frame(frame)
        Path("frame.bmp").write_bytes(encoded)
        with Image.open("frame.bmp") as unloaded:
            yield {
                "array": array,
                "batch": array[None],
                "tensor": torch.from_numpy(array).permute(2, 0, 1),
                "image": image,
                "unloaded image": unloaded,
                "bytearray": encoded,
                "memoryview": memoryview(encoded),
                "path": "frame.bmp",
            }[kind]


@pytest.mark.parametrize(
    "kind", ["array", "batch", "tensor", "image", "unloaded image", "bytearray", "memoryview", "path"]
)
def test_each_frame_of_reused_storage_gets_its_own_prediction(classifier, kind):
    class Camera:
        def __iter__(self):
            return iterate_reused_storage(kind)

    assert predict_indices(classifier, iterate_reused_storage(kind)) == EXPECTED
    assert predict_indices(classifier, Camera()) == EXPECTED


@pytest.mark.parametrize("suffix", ["gif", "tiff", "png", "webp"])
def test_each_frame_of_an_image_sequence_gets_its_own_prediction(classifier, suffix):
    first, *others = map(Image.fromarray, FRAMES)
    first.save(f"clip.{suffix}", save_all=True, append_images=others, lossless=True)
    with Image.open(f"clip.{suffix}") as clip:
        assert predict_indices(classifier, ImageSequence.Iterator(clip)) == EXPECTED


def test_a_snapshot_keeps_the_format_of_a_loaded_image():
    Image.fromarray(np.full((4, 4), 32896, np.uint16)).save("wide.pgm")
    with Image.open("wide.pgm") as image:
        image.load()
        assert np.all(decode_image(snapshot_image(image), None)[0] == 128)


def test_an_iterator_keeps_paths_and_reports_every_unreadable_input(classifier):
    Image.fromarray(FRAMES[0]).save("a.png")
    assert classifier.predict(iter([Path("a.png")]))[0].path == "a.png"
    with pytest.raises(toolkit.ToolkitError, match=r"(?s)2 images.*missing\.png: No such file.*image 2: .* not int"):
        classifier.predict(iter(["missing.png", "a.png", 7]))


def test_uint16_pixels_within_0_to_255_are_refused(classifier):
    widened = FRAMES.astype(np.uint16)
    for images in (
        widened,
        widened[0].astype(">u2"),
        iter(widened),
        Image.fromarray(widened[0, :, :, 0]),
        torch.from_numpy(widened),
    ):
        with pytest.raises(toolkit.ToolkitError, match="convert 8-bit values to uint8"):
            classifier.predict(images)
    assert predict_indices(classifier, widened * 257) == EXPECTED
    assert classifier.predict(widened[0] * 0) == classifier.predict(FRAMES[0] * 0)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_torch_tensors_give_the_predictions_of_arrays(classifier, dtype):
    batch = torch.from_numpy(FRAMES).permute(0, 3, 1, 2)
    if dtype.is_floating_point:
        batch = (batch / 255).to(dtype).requires_grad_()
    for images in (batch, list(batch), iter(batch.split(7)), batch.permute(0, 2, 3, 1)):
        assert predict_indices(classifier, images) == EXPECTED
    assert predict_indices(classifier, batch[0]) == EXPECTED[:1]
    assert classifier.predict(batch[0, :1]) == classifier.predict(batch[0, 0])
    if dtype != torch.bfloat16:
        assert classifier.predict(batch) == classifier.predict(FRAMES)


def test_normalized_tensors_are_refused(classifier):
    with pytest.raises(toolkit.ToolkitError, match=r"must lie in 0\.\.1"):
        classifier.predict(torch.full((3, 8, 8), -0.5))


def test_predicting_arrays_does_not_import_torch(classifier):
    code = "import sys, numpy, toolkit; toolkit.Classifier('model.onnx').predict(iter(numpy.zeros((2, 8, 8))))"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True)


def test_bgr_order_applies_to_arrays_only(classifier):
    bgr_classifier = toolkit.Classifier("model.onnx", array_channel_order="bgr", progress=ignore_progress)
    frames = FRAMES[..., ::-1].copy()
    with_alpha = np.pad(frames, [(0, 0)] * 3 + [(0, 1)], constant_values=255)
    for images in (frames, list(frames), iter(frames), with_alpha, frames / 255, frames.astype(np.uint16) * 257):
        assert predict_indices(bgr_classifier, images) == EXPECTED
    for convert in (Image.fromarray, encode_frame, lambda frame: torch.from_numpy(frame).permute(2, 0, 1)):
        assert predict_indices(bgr_classifier, map(convert, FRAMES)) == EXPECTED
    assert classifier.predict(frames, array_channel_order="bgr") == classifier.predict(FRAMES)
    assert bgr_classifier.predict(FRAMES[0, :, :, 0]) == classifier.predict(FRAMES[0, :, :, 0])
    with pytest.raises(toolkit.ToolkitError, match="array_channel_order"):
        toolkit.Classifier("model.onnx", array_channel_order="grb")


@pytest.mark.parametrize("threads", [None, 1])
def test_long_list_keeps_its_order_and_reports_every_unreadable_input(classifier, threads):
    classifier = toolkit.Classifier(classifier.model, provider="cpu", threads=threads, progress=ignore_progress)
    images = [encode_frame(frame) for frame in FRAMES]
    assert predict_indices(classifier, images) == EXPECTED
    images[3] = images[55] = b"text"
    with pytest.raises(toolkit.ToolkitError, match=r"(?s)Cannot read 2 images.*image 3: .*image 55: "):
        classifier.predict(images)


@pytest.mark.parametrize("order", ["rgb", "bgr"])
@pytest.mark.parametrize("shape", [(8, 8, 3), (8, 8), (8, 12, 3)])
def test_single_array_gives_the_prediction_of_a_batch(classifier, shape, order):
    array = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    (single,) = classifier.predict(array, array_channel_order=order)
    expected = classifier.predict([array] * 8, top=2, array_channel_order=order)[0]
    assert (single.index, single.probability) == (expected.index, pytest.approx(expected.probability))


def test_large_inputs_run_one_at_a_time(monkeypatch):
    graph = "g (float[n,3,h,w] x) => (float[n,3] y) { p = GlobalAveragePool(x) y = Flatten(p) }"
    classifier = toolkit.Classifier(write_onnx_file("free.onnx", graph), provider="cpu", progress=ignore_progress)
    batch_sizes = []
    compute_outputs = Runner.compute_outputs

    def record_batch_size(self, images):
        batch_sizes.append(len(images))
        return compute_outputs(self, images)

    monkeypatch.setattr(Runner, "compute_outputs", record_batch_size)
    classifier.predict(np.zeros((6, 800, 800, 3), np.uint8), input_size="native")
    assert batch_sizes == [1] * 6
