"""One image, from its source to the model's input."""

import io
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import create_color_image, create_smooth_image

from toolkit.data import decode as decoding
from toolkit.data import store as storing
from toolkit.data.cache import load_cached_images
from toolkit.data.decode import UnreadableError, decode_image
from toolkit.data.orientation import TRANSPOSES
from toolkit.data.resize import load_input, preprocess_batch
from toolkit.progress import ignore_progress
from toolkit.records.preprocessing import PreprocessingConfig

STORED = PreprocessingConfig(3, cap=320, aspects=(4 / 3,))
CURRENT = replace(STORED, single_resize=True)
# Stored sideways, with a rotation in the container and in EXIF, as iPhones do. Upright, it has four colored quadrants.
HEIC_PATH = Path(__file__).parent / "portrait.heic"


def encode_image(image, image_format="JPEG", **options):
    image.save(stream := io.BytesIO(), image_format, **options)
    return stream.getvalue()


def compute_error(pixels, image):
    """The absolute difference between `pixels` and Pillow's bilinear resize of the whole `image`."""
    expected = np.atleast_3d(image.resize(pixels.shape[:0:-1], Image.Resampling.BILINEAR))
    return np.abs(pixels.transpose(1, 2, 0).astype(int) - expected)


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("shape", [(1080, 1920), (577, 700), (375, 500), (100, 2000), (2000, 100), (30, 41), (1, 1)])
def test_array_is_resized_once(shape, mode):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)).convert(mode)
    pixels, image_shape = load_input(np.asarray(image), CURRENT, 128)
    assert (pixels.shape, image_shape) == ((3, 96, 128), shape)
    error = compute_error(pixels, image)
    assert error.max() <= 4
    assert error.mean() < 0.5
    assert np.array_equal(pixels, load_input(image, CURRENT, 128)[0])
    assert np.array_equal(pixels, preprocess_batch(decode_image(image, None)[0][None], CURRENT, 128)[0])


@pytest.mark.parametrize("preparation", [STORED, CURRENT, replace(CURRENT, channels=1), replace(STORED, crop=0.8)])
@pytest.mark.parametrize("shape", [(24, 32), (90, 70), (600, 800)])
def test_array_strides_do_not_change_the_input(shape, preparation):
    array = np.asarray(create_color_image((200, 120, 40), shape))
    expected, _ = load_input(array, preparation, 32)
    views = array[..., ::-1].copy()[..., ::-1], np.asfortranarray(array), array.repeat(2, axis=1)[:, ::2]
    assert all(np.array_equal(load_input(view, preparation, 32)[0], expected) for view in views)


def test_stored_preprocessing_downscales_to_the_cap_first():
    image = create_color_image((200, 120, 40), (600, 800))
    pixels, _ = load_input(np.asarray(image), STORED, 256)
    assert compute_error(pixels, image.resize((320, 240), Image.Resampling.BILINEAR)).max() <= 1
    assert compute_error(pixels, image).max() > 3


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("orientation", TRANSPOSES)
def test_jpeg_at_reduced_scale_is_upright_and_aligned(orientation, mode):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = create_smooth_image(orientation, (401, 609)).convert(mode)  # the sides are not multiples of 8
    upright = stored.transpose(TRANSPOSES[orientation]).convert("RGB")
    pixels, image_shape = load_input(encode_image(stored, quality=95, subsampling=0, exif=exif), CURRENT, 48)
    assert (pixels.shape, image_shape) == ((3, 36, 48), upright.size[::-1])
    assert compute_error(pixels, upright).mean() < 1


def test_jpeg_at_reduced_scale_is_validated(monkeypatch):
    content = encode_image(create_color_image((200, 120, 40), (600, 800)))
    with pytest.raises(UnreadableError, match="truncated"):
        load_input(content[: len(content) // 2], CURRENT, 48)
    monkeypatch.setattr(decoding, "MAX_PIXELS", 600 * 800 - 1)
    for source in (content, np.zeros((600, 800, 3), np.uint8)):
        with pytest.raises(UnreadableError, match="limit"):
            load_input(source, CURRENT, 48)


@pytest.mark.parametrize("preparation", [STORED, CURRENT, replace(CURRENT, channels=1), replace(STORED, cap=None)])
@pytest.mark.parametrize("max_decode_side", [320, 800])
@pytest.mark.parametrize("shapes", [[(600, 800)] * 2, [(600, 800), (240, 320), (2000, 300), (330, 330), (20, 30)]])
def test_store_gives_the_pixels_of_load_input(tmp_path, monkeypatch, shapes, max_decode_side, preparation):
    monkeypatch.setattr(storing, "MAX_CACHED_INPUT_BYTES", 20_000)
    paths = []
    for index, shape in enumerate(shapes):
        for suffix in ("jpg", "bmp"):
            paths.append(str(tmp_path / f"{index}.{suffix}"))
            create_color_image((200, 120, 40), shape, index).save(paths[-1])
    store = load_cached_images(tmp_path, paths, max_decode_side, ignore_progress)
    for size in (32, 32, 120):
        expected = [load_input(path, preparation, size)[0] for path in paths]
        batch = store.load_batch(np.arange(len(paths)), preparation, size, expected[0].shape[1:])
        assert np.array_equal(batch, expected)


def test_heic_is_upright():
    pixels, image_shape = decode_image(HEIC_PATH, None)
    assert image_shape == (96, 64)
    quadrants = pixels[:, 24::48, 16::32].transpose(1, 2, 0).reshape(4, 3)
    assert quadrants == pytest.approx(255 * np.array([(1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 1)]), abs=8)
    store = load_cached_images(HEIC_PATH.parent, [str(HEIC_PATH)], 320, ignore_progress)
    assert np.array_equal(store.get_image(0, 320), pixels)


@pytest.mark.parametrize("length", [12, 200, -20])
def test_truncated_heic_is_unreadable(length):
    with pytest.raises(UnreadableError):
        decode_image(HEIC_PATH.read_bytes()[:length], None)


def test_heic_decoder_is_imported_on_demand():
    create_color_image((200, 120, 40)).save("a.jpg")
    source = "import sys, toolkit.data.decode as d; d.decode_image('a.jpg', None); sys.exit('pi_heif' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", source], check=False).returncode == 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("image_format", "options"),
    [
        ("DIB", {}),
        ("PNG", {"exif": b"not a TIFF header"}),
        ("PNG", {"exif": b"II*\0\xff\xff"}),
        ("PNG", {"icc_profile": bytes(3 << 20)}),
        ("WEBP", {"exif": b"not a TIFF header", "lossless": True}),
    ],
    ids=["dib", "invalid exif", "truncated exif", "large profile", "webp exif"],
)
def test_valid_pixels_decode_whatever_the_metadata(image_format, options):
    image = create_color_image((200, 120, 40))
    pixels, _ = decode_image(encode_image(image, image_format, **options), None)
    assert np.array_equal(pixels.transpose(1, 2, 0), image)
