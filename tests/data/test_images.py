import io
import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import create_color_image, get_test_data_path
from torchvision import transforms

from toolkit.data import decode as decoding
from toolkit.data.decode import UnreadableError, decode_image
from toolkit.data.resize import preprocess_batch, resize_batch
from toolkit.records.preprocessing import PreprocessingConfig
from toolkit.training.augmenter import resample_boxes

SHAPE_STRATEGY = st.tuples(st.integers(1, 70), st.integers(1, 70))
RAMP = np.arange(240, dtype=np.uint8).reshape(12, 20)


def encode_and_decode(image, image_format="PNG", max_decode_side=None, **options):
    image.save(stream := io.BytesIO(), image_format, **options)
    return decode_image(io.BytesIO(stream.getvalue()), max_decode_side)[0]


@given(SHAPE_STRATEGY, SHAPE_STRATEGY, st.sampled_from([1, 3]))
def test_batched_resize_matches_pillow_and_torch(source, target, channels):
    batch = np.random.default_rng(0).integers(0, 256, (2, channels, *source), np.uint8)
    actual = resize_batch(batch, target)
    expected = [
        [Image.fromarray(plane).resize(target[::-1], Image.Resampling.BILINEAR) for plane in image] for image in batch
    ]
    assert np.abs(actual.astype(int) - np.array(expected)).max() <= 1  # Pillow may round the two passes in either order
    assert np.array_equal(actual[1:], resize_batch(batch[1:], target))
    if min(target) > 1:
        shapes = torch.tensor(batch.shape[2:], dtype=torch.float32).repeat(len(batch), 1)
        resampled = resample_boxes(torch.from_numpy(batch), shapes, torch.zeros_like(shapes), shapes, target)
        assert np.abs(255 * resampled.numpy() - actual).max() <= 1.05


@pytest.mark.parametrize("shape", [(333, 500), (500, 375), (100, 101)])
def test_resize_and_crop_match_torchvision(shape):
    image = create_color_image((120, 90, 200), shape)
    expected = np.asarray(transforms.CenterCrop(224)(transforms.Resize(256)(image))).transpose(2, 0, 1)
    assert np.array_equal(
        preprocess_batch(decode_image(image, None)[0][None], PreprocessingConfig(3, crop=224 / 256), 224)[0], expected
    )


def test_integer_size_is_the_longer_side():
    preparation = PreprocessingConfig(3, smallest=(8, 8))
    image_shapes = (50, 50), (3000, 4000), (1920, 1080), (10, 900)
    assert [preparation.get_input_shape(shape, 64) for shape in image_shapes] == [
        (64, 64),
        (48, 64),
        (64, 36),
        (16, 64),
    ]
    assert preparation.get_input_shape((50, 50), (48, 64)) == (48, 64)


@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(("orientation", "angle"), [(3, 180), (6, 90), (8, 270)])
def test_exif_orientation_is_applied(image_format, orientation, angle):
    upright = create_color_image((100, 150, 200), (12, 20))
    exif = Image.Exif()
    exif[0x0112] = orientation
    for max_decode_side in (None, 10):
        rotated = encode_and_decode(
            upright.rotate(angle, expand=True), image_format, max_decode_side, exif=exif, lossless=True
        )
        assert np.array_equal(rotated, encode_and_decode(upright, max_decode_side=max_decode_side))


# For each EXIF orientation, the transpose from upright pixels to stored pixels.
EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def decode_all_source_types(path, max_decode_side=None):
    """Decode `path` as a path, as bytes and as PIL images. Assert that the results are equal, and return one."""
    with Image.open(path) as from_path, Image.open(io.BytesIO(path.read_bytes())) as in_memory:
        first, *others = (
            decode_image(source, max_decode_side) for source in (path, path.read_bytes(), from_path, in_memory)
        )
    assert all(np.array_equal(pixels, first[0]) and shape == first[1] for pixels, shape in others)
    return first


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "I;16", "I;16B", "F"])
def test_tiff_orientation_is_applied_in_every_mode(tmp_path, mode, compression):
    high_depth_arrays = {
        "I;16": (RAMP * 256.0).astype("<u2"),
        "I;16B": (RAMP * 256.0).astype(">u2"),
        "F": RAMP / np.float32(255),
    }
    upright = (
        Image.fromarray(high_depth_arrays[mode])
        if mode in high_depth_arrays
        else create_color_image((100, 150, 200), (12, 20)).convert(mode)
    )
    for orientation, transpose in EXIF_TRANSPOSES.items():
        upright.transpose(transpose).save(
            path := tmp_path / "a.tif", tiffinfo={274: orientation}, compression=compression
        )
        for max_decode_side in (None, 10):
            pixels, shape = decode_all_source_types(path, max_decode_side)
            assert np.array_equal(pixels, decode_image(upright, max_decode_side)[0])
            assert shape == (12, 20)


def write_grayscale_tiff(path, data, bits, *, photometric=1, sample_format=1):
    """Write a TIFF with the shape of RAMP. Pillow cannot write all of these variants."""
    tags = {256: 20, 257: 12, 258: bits, 259: 1, 262: photometric, 273: 8, 278: 12, 279: len(data), 339: sample_format}
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    path.write_bytes(b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", 9) + entries + bytes(4))
    return path


def test_12_bit_and_white_is_zero_tiffs_are_scaled(tmp_path):
    packed_12_bit = bytes.fromhex("".join(f"{round(value * 4095 / 255):03x}" for value in RAMP.ravel().tolist()))
    inverse = 255 - RAMP
    for path in (
        write_grayscale_tiff(tmp_path / "12.tif", packed_12_bit, 12),
        write_grayscale_tiff(tmp_path / "8.tif", inverse.tobytes(), 8, photometric=0),
        write_grayscale_tiff(tmp_path / "16.tif", (inverse.astype("<u2") * 257).tobytes(), 16, photometric=0),
        write_grayscale_tiff(
            tmp_path / "f.tif", (inverse / 255).astype("<f4").tobytes(), 32, photometric=0, sample_format=3
        ),
    ):
        assert np.array_equal(decode_all_source_types(path)[0], RAMP[None]), path.name


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("image_format", decoding.FORMATS)
def test_damaged_file_decodes_or_raises_unreadable_error(image_format):
    create_color_image((100, 150, 200)).save(stream := io.BytesIO(), image_format)
    content = stream.getvalue()
    error_count = 0
    for start in range(0, min(len(content), 600), 8):
        try:
            assert decode_image(content[:start] + bytes(16) + content[start + 16 :], 16)[0].dtype == np.uint8
        except UnreadableError:
            error_count += 1
    assert error_count


def test_other_modes_convert_to_grayscale_or_rgb():
    grayscale = Image.fromarray(RAMP)
    color = create_color_image((100, 150, 200))
    uint16_image = Image.fromarray(RAMP.astype(np.uint16) * 257)
    for pixels in (
        encode_and_decode(uint16_image),
        encode_and_decode(uint16_image, "TIFF"),
        encode_and_decode(uint16_image, "PPM"),
        encode_and_decode(grayscale.convert("P")),
        encode_and_decode(grayscale.convert("LA")),
    ):
        assert np.array_equal(pixels, RAMP[None])
    assert np.array_equal(encode_and_decode(color.convert("CMYK"), "TIFF"), encode_and_decode(color))
    assert np.array_equal(encode_and_decode(color.quantize()), encode_and_decode(color.quantize().convert("RGB")))
    assert np.array_equal(encode_and_decode(Image.fromarray(RAMP > 99))[0], (RAMP > 99) * 255)


def test_transparent_pixels_become_white():
    transparent = create_color_image((10, 200, 30)).convert("RGBA")
    transparent.putalpha(0)
    assert (encode_and_decode(transparent) == 255).all()
    assert encode_and_decode(Image.fromarray(RAMP), transparency=0)[0, 0, :2].tolist() == [255, 1]


def test_array_dtypes_and_shapes_are_validated():
    for array in (RAMP, RAMP[..., None], RAMP / 255, RAMP.astype(np.uint16) * 257):
        assert np.array_equal(decode_image(array, None)[0], RAMP[None])
    for array in (RAMP.astype(float), RAMP.astype(int), np.zeros((3, 9, 9), np.uint8)):
        with pytest.raises(UnreadableError):
            decode_image(array, None)


def test_pixel_limit_is_enforced(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 200)
    with pytest.raises(UnreadableError, match="limit"):
        encode_and_decode(Image.fromarray(RAMP))


def test_public_exif_photos_decode_upright():
    scenes = [
        decode_image(path, 64)[0].astype(float) for path in sorted(get_test_data_path("images/exif").glob("*.jpg"))
    ]
    assert len(scenes) == 4
    assert all(np.abs(scene - scenes[0]).mean() < 3 for scene in scenes)


def test_pngsuite_images_decode():
    images = {path.stem: decode_image(path, None)[0] for path in get_test_data_path("images/png").glob("*.png")}
    assert {pixels.shape[1:] for pixels in images.values()} == {(32, 32)}
    assert len(np.unique(images["basn0g16"])) > 100
    assert all((images[name][:, 0, 0] == 255).all() for name in images if name.startswith("tb"))
