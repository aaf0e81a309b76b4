"""12- and 16-bit data with a narrow range: selecting the range, decoding with it, and every command that reads it."""

import io
import json
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import QUICK_TIMING_OPTIONS, create_smooth_image, get_cli_error, run_cli, write_class_directories

import toolkit
from toolkit.benchmarking.mistakes import load_thumbnail
from toolkit.benchmarking.target import create_labelled_target
from toolkit.data.decode import UnreadableError, decode_image, snapshot_image
from toolkit.data.duplicates import remap_fingerprints
from toolkit.data.leakage import load_inherited_images
from toolkit.data.provenance import create_data_record, find_dataset, restore_splits
from toolkit.data.sources import open_dataset
from toolkit.data.splits import split_dataset
from toolkit.errors import ToolkitError
from toolkit.progress import ignore_progress
from toolkit.records.runs import find_run
from toolkit.runtime.locate import open_model
from toolkit.tuning.unlabelled import add_unlabelled_images

OFFSET = 29460
UINT8_PIXELS = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)
UINT16_SAMPLES = UINT8_PIXELS.astype(np.uint16) + 1000
SAMPLE_RANGE = (1000, 1255)
TRAIN_OPTIONS = ("--input-size", 32, "--device", "cpu")
BENCH_OPTIONS = ("--provider", "cpu", "--input-size", 32, *QUICK_TIMING_OPTIONS, "--json", "-")


def create_frame(seed, *, vertical=False, offset=OFFSET):
    """A 32x32 uint16 bar on a smooth background, with values from `offset` to `offset + 100`."""
    frame = np.asarray(create_smooth_image(seed, (32, 32)).getchannel(0)) * (40 / 255)
    start = 6 + seed // 2 % 16
    (frame.T if vertical else frame)[start : start + 4, 4:28] += 60
    return (offset + frame).astype(np.uint16)


def write_frames(directory, count=40, *, first_seed=0, offset=OFFSET, modify_frame=None):
    for index in range(count):
        frame = create_frame(first_seed + index, vertical=index % 2, offset=offset)
        if modify_frame:
            modify_frame(index, frame)
        path = Path(directory, ("horizontal", "vertical")[index % 2], f"{first_seed + index}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(frame).save(path)
    return str(directory)


def encode_png(samples):
    """A 16-bit PNG of [height, width, 2, 3 or 4] samples, which Pillow cannot write."""
    height, width, channels = samples.shape
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0),
        b"IDAT": zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        for name, data in chunks.items()
    )


def encode_tiff(samples, *, byte_order="<", deflate=False, bits=16, photometric=None, orientation=1):
    height, width, channels = np.atleast_3d(samples).shape
    data = samples.astype(f"{byte_order}u2").tobytes()
    if bits == 12:
        data = bytes.fromhex("".join(f"{value:03x}" for value in samples.ravel().tolist()))
    data = zlib.compress(data) if deflate else data
    photometric = (2 if channels == 3 else 1) if photometric is None else photometric
    tags = {256: width, 257: height, 258: bits, 259: 8 if deflate else 1, 262: photometric, 273: 8, 274: orientation}
    tags |= {277: channels, 278: height, 279: len(data)}
    entries = b"".join(struct.pack(f"{byte_order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    header = (b"II*\0" if byte_order == "<" else b"MM\0*") + struct.pack(f"{byte_order}I", 8 + len(data))
    return header + data + struct.pack(f"{byte_order}H", len(tags)) + entries + bytes(4)


def write_encoded(directory, contents, suffix):
    for index, content in enumerate(contents):
        (path := Path(directory, str(index % 2), f"{index}.{suffix}")).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return directory


ENCODINGS = {
    "RGB PNG": (encode_png(UINT16_SAMPLES), 3),
    "RGBA PNG": (encode_png(np.dstack([UINT16_SAMPLES, np.full((12, 20), 65535)])), 3),
    "RGB TIFF": (encode_tiff(UINT16_SAMPLES), 3),
    "big-endian RGB TIFF": (encode_tiff(UINT16_SAMPLES, byte_order=">"), 3),
    "deflated RGB TIFF": (encode_tiff(UINT16_SAMPLES, byte_order=">", deflate=True), 3),
    "rotated RGB TIFF": (encode_tiff(np.rot90(UINT16_SAMPLES), orientation=6), 3),
    "rotated TIFF": (encode_tiff(np.rot90(UINT16_SAMPLES[..., 0]), orientation=6), 1),
    "12-bit TIFF": (encode_tiff(UINT16_SAMPLES[..., 0], bits=12), 1),
    "white-is-zero TIFF": (encode_tiff(65535 - UINT16_SAMPLES[..., 0], photometric=0), 1),
    "PGM": (b"P5 20 12 65535\n" + UINT16_SAMPLES[..., 0].astype(">u2").tobytes(), 1),
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_every_encoding_keeps_its_low_bits(name):
    content, channels = ENCODINGS[name]
    expected = UINT8_PIXELS.transpose(2, 0, 1)[:channels]
    path = Path(write_encoded("d", [content] * 2, "tif"), "0/0.tif")
    with Image.open(path) as image:
        for source in (content, path, image, snapshot_image(image), UINT16_SAMPLES[..., :channels]):
            assert np.array_equal(decode_image(source, None, SAMPLE_RANGE)[0], expected)
    store = open_dataset("d").images
    assert store.pixel_range == (UINT16_SAMPLES[..., :channels].min(), UINT16_SAMPLES[..., :channels].max())
    assert np.abs(store.get_image(0, None).astype(int) - expected).max() <= 2


@pytest.mark.parametrize(
    ("content", "suffix"),
    [
        (encode_png(UINT16_SAMPLES[..., :2]), "png"),
        (b"P6 20 12 65535\n" + UINT16_SAMPLES.astype(">u2").tobytes(), "ppm"),
    ],
    ids=["grayscale and alpha", "PPM"],
)
def test_narrow_range_that_pillow_truncates_is_refused(content, suffix):
    with pytest.raises(ToolkitError, match="only 8 bits"):
        open_dataset(write_encoded("d", [content] * 2, suffix))


def test_input_without_16_bits_is_refused():
    with (
        Image.open(io.BytesIO(encode_png(UINT16_SAMPLES))) as png,
        Image.open(io.BytesIO(encode_tiff(UINT16_SAMPLES))) as tiff,
    ):
        png.load()
        for source in (
            UINT8_PIXELS,
            UINT8_PIXELS / 255,
            UINT16_SAMPLES.astype(int),
            Image.fromarray(UINT8_PIXELS),
            png,
            tiff,
        ):
            with pytest.raises(UnreadableError, match=r"expected 16-bit values in 1000\.\.1255"):
                decode_image(source, None, SAMPLE_RANGE)


def test_one_range_preserves_levels_between_images():
    def offset_odd_frames(index, frame):
        frame[:] = create_frame(0) + 300 * (index % 2)

    store = open_dataset(write_frames("d", 4, modify_frame=offset_odd_frames)).images
    assert store.pixel_range == (create_frame(0).min(), create_frame(0).max() + 300)
    assert store.get_image(0, None).max() < store.get_image(3, None).min()
    assert np.array_equal(store.get_image(0, 16), decode_image(store.paths[0], 16, store.pixel_range)[0])


def test_defective_pixels_and_frames_do_not_widen_the_range():
    def add_defects(index, frame):
        frame[3, 3], frame[20, 9], frame[:, 30] = 60000, 12, 16383
        frame[10:13, :3], frame[28:, :4] = 0, 65535
        if index < 2:
            frame[:] = (0, 50000)[index]

    low, high = open_dataset(write_frames("d", 120, modify_frame=add_defects)).images.pixel_range
    assert OFFSET - 100 <= low < OFFSET
    assert OFFSET + 100 < high <= OFFSET + 200


@pytest.mark.parametrize(("side", "period", "expected_high"), [(2, 2, 3000), (3, 20, 3000), (1, 2, 200)])
def test_hot_spot_stays_distinct(side, period, expected_high):
    def add_hot_spot(index, frame):
        if index % period == 1:
            frame[:side, :side] = OFFSET + 3000

    store = open_dataset(write_frames("d", modify_frame=add_hot_spot)).images
    assert store.pixel_range[1] - OFFSET == pytest.approx(expected_high, abs=20)
    assert np.count_nonzero(store.array == 255) == side**2 * 40 // period


def test_source_test_split_does_not_change_the_range():
    expected = open_dataset(write_frames("d/train")).images.pixel_range
    write_frames("d/test", 10, first_seed=100, offset=OFFSET + 50)
    assert open_dataset("d").images.pixel_range == expected


def test_wide_and_8_bit_data_have_no_range_and_are_decoded_once(monkeypatch):
    monkeypatch.setenv("TOOLKIT_CACHE", str(Path("cache").resolve()))
    write_class_directories(Path("d"), {"red": 3, "blue": 3})
    assert open_dataset("d").images.pixel_range is None
    Image.fromarray(np.asarray(create_smooth_image(0).getchannel(0)).astype(np.uint16) * 257).save("d/red/wide.png")
    assert open_dataset("d").images.pixel_range is None
    assert len(list(Path("cache").rglob("*.bin"))) == 1


def test_narrow_range_mixed_with_8_bits_is_refused():
    write_frames("d")
    create_smooth_image(0).save("d/vertical/photo.jpg")
    for command in (("data", "d"), ("train", "--dataset", "d")):
        assert "photo.jpg is 8-bit" in get_cli_error(*command)


def test_near_duplicates_are_found_in_the_range():
    write_frames("d")
    Image.fromarray(create_frame(0)[:, ::-1].copy()).save("d/horizontal/mirrored.tif")
    survey = run_cli("data", "d", "--json", "-").json
    assert [[Path(path).name for path in paths] for paths in survey["copies"]] == [["0.png", "mirrored.tif"]]
    assert survey["pixel_range"] == list(open_dataset("d").images.pixel_range)


def test_fingerprints_convert_between_ranges():
    ranges = (OFFSET, OFFSET + 100), (OFFSET - 100, OFFSET + 300)
    old_fingerprints, new_fingerprints = (
        open_dataset(write_frames("d"), pixel_range=pixel_range).images.fingerprints for pixel_range in ranges
    )
    assert np.allclose(
        remap_fingerprints(old_fingerprints, *ranges)["spectrum"], new_fingerprints["spectrum"], atol=0.5
    )


def test_record_without_a_range_decodes_by_bit_depth():
    record = create_data_record(split_dataset(open_dataset(write_frames("d"), pixel_range=None)))
    assert open_dataset("d").images.array.max() == 255
    assert np.all(find_dataset(record, None, ignore_progress).images.array == 115)


@pytest.fixture(scope="module")
def thermal_job(tmp_path_factory):
    directory = tmp_path_factory.mktemp("thermal")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        write_frames("d", 200)
        write_frames("warmer", 40, first_seed=1000, offset=OFFSET + 5)
        run_cli("train", "--arch", "residual5", "--dataset", "d", "--name", "run", *TRAIN_OPTIONS)
        run_cli("export", "run", "--precision", "fp32")
    return directory


@pytest.fixture
def run(thermal_job, tmp_path):
    shutil.copytree(thermal_job, tmp_path, dirs_exist_ok=True)
    return find_run("run")


def test_classifier_serves_every_kind_of_input_with_the_recorded_range(run):
    assert run.record.results[0].top1 > 0.95
    classifier = toolkit.Classifier(shutil.copy(run.get_export_path("fp32"), "standalone.onnx"))
    paths = sorted(Path("warmer").glob("*/*.png"))
    frames = np.stack([np.asarray(Image.open(path)) for path in paths])
    expected = classifier.predict(paths)
    assert [prediction.label for prediction in expected] == [path.parent.name for path in paths]
    tensor = torch.from_numpy(frames[:, None])
    for images in (frames[..., None], iter(frames), map(Image.fromarray, frames), tensor, map(Image.open, paths)):
        assert [prediction.probability for prediction in classifier.predict(images)] == [
            prediction.probability for prediction in expected
        ]
    assert classifier.predict(frames[0] % 256) == classifier.predict(frames[0] * 0)
    create_smooth_image(0).save("photo.jpg")
    assert "expected 16-bit values" in get_cli_error("predict", "--model", "run", "photo.jpg")


def test_bench_export_and_report_use_the_recorded_range(run):
    low, high = run.record.preparation.pixel_range
    shutil.copy(run.get_export_path("fp32"), "standalone.onnx")
    for arguments in (("run",), ("run", "--dataset", "warmer"), ("standalone.onnx", "--dataset", "d")):
        result = run_cli("bench", *arguments, *BENCH_OPTIONS).json
        assert result["rows"][0]["top1"] > 0.95
        assert f"{low}..{high}" in result["preprocessing"][arguments[0]]
    assert run_cli("bench", "standalone.onnx", "--end-to-end", *BENCH_OPTIONS).json["rows"][0]["end_to_end_p50_ms"] > 0
    write_class_directories(Path("colors"), {"horizontal": 3, "vertical": 3})
    for dataset in ("colors", "sample"):
        assert "8-bit" in get_cli_error("bench", "run", "--dataset", dataset)
    run_cli("export", "run", "--precision", "int8", "--dataset", "warmer")
    run_cli("export", "standalone.onnx", "--precision", "int8", "--dataset", "d", "-o", "int8.onnx")
    for model in (run.get_export_path("int8"), "int8.onnx"):
        assert len(toolkit.mistakes(model, dataset="warmer")) <= 1
    target = create_labelled_target(open_model(run), find_dataset(run.record.data, None, ignore_progress))
    assert np.ptp(np.asarray(load_thumbnail(target, 0))) > 128


def test_init_keeps_the_range_only_if_it_fits_the_data(run):
    options = ("--init", "run", "--epochs", 2, *TRAIN_OPTIONS)
    run_cli("train", "--dataset", write_frames("more", 60, first_seed=2000), "--name", "same", *options)
    assert find_run("same").record.preparation.pixel_range == run.record.preparation.pixel_range
    write_frames("shifted", 60, first_seed=3000, offset=OFFSET + 40)
    assert "is replaced" in run_cli("train", "--dataset", "shifted", "--name", "other", *options).err
    assert find_run("other").record.preparation.pixel_range[1] > OFFSET + 120
    for index in range(20):
        Image.fromarray(create_frame(index, vertical=index % 2)).save(f"shifted/horizontal/copy{index}.tif")
    dataset = open_dataset("shifted")
    is_seen = load_inherited_images(run, dataset, ignore_progress).compute_seen_mask(dataset)
    assert is_seen.sum() >= 10
    assert all("copy" in dataset.images.paths[index] for index in np.flatnonzero(is_seen))
    run_cli("export", "other", "--precision", "fp32")
    differences = toolkit.mistakes("run", dataset="warmer", against="other")
    predictions = {
        prediction.path: prediction.label
        for prediction in toolkit.Classifier("other").predict(Path("warmer").resolve())
    }
    expected = {path for path, label in predictions.items() if label != Path(path).parent.name}
    assert {mistake.path for mistake in differences} == expected


def test_tune_gives_its_students_and_unlabelled_images_the_range(run):
    pixel_range = run.record.preparation.pixel_range
    splits = restore_splits(find_dataset(run.record.data, None, ignore_progress), run.record.data)
    store = add_unlabelled_images(splits, "warmer", ignore_progress).splits.dataset.images
    assert np.array_equal(store.array[-1], decode_image(store.paths[-1], None, pixel_range)[0])
    options = ("--unlabelled", "warmer", "--keep-accuracy", "80%", "--input-size", 32, "--students", "spp")
    result = run_cli("tune", "run", *options, "--threads", 1, "--provider", "cpu", "--json", "-").json
    assert any(candidate["epochs"] for candidate in result["candidates"])
    assert open_model(result["chosen"]["model"]).preparation.pixel_range == pixel_range
    assert result["test"]["candidate"] >= 0.8


def test_empty_stored_range_is_reported_as_damaged(run):
    record = json.loads((path := run.directory / "run.json").read_bytes())
    record["preparation"]["pixel_range"] = [5, 5]
    path.write_text(json.dumps(record), encoding="utf-8")
    assert "damaged" in get_cli_error("export", "run")
