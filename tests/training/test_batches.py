"""The sampler, the image buffer and the augmenter."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import (
    change_recipe,
    create_context,
    create_smooth_image,
    iterate_batches,
    plan_run,
    write_class_directories,
)

from toolkit.data.dataset import TRAIN
from toolkit.training import devices
from toolkit.training.augmenter import resample_boxes
from toolkit.training.distributed import ProcessGroup
from toolkit.training.image_buffer import ImageBuffer
from toolkit.training.sampler import BOX_EXTENT, BOX_START, DATASET_INDEX, Sampler

SIDES = st.integers(2, 40)


@given(st.lists(st.tuples(SIDES, SIDES), min_size=1, max_size=3), st.tuples(SIDES, SIDES), st.booleans(), st.data())
def test_resampled_boxes_of_padded_images_match_pillow(image_shapes, shape, flip, data):
    pixels = np.random.default_rng(0).integers(0, 256, (len(image_shapes), 3, 40, 40), np.uint8)
    starts = []
    extents = []
    expected = []
    for padded, (height, width) in zip(pixels, image_shapes, strict=True):
        top, left = (data.draw(st.integers(0, side - 1)) for side in (height, width))
        bottom = data.draw(st.integers(top + 1, height))
        right = data.draw(st.integers(left + 1, width))
        image = Image.fromarray(padded[:, :height, :width].transpose(1, 2, 0))
        resized = np.asarray(image.resize(shape[::-1], Image.Resampling.BILINEAR, (left, top, right, bottom)))
        expected.append(resized[:, ::-1] if flip else resized)
        starts.append((top, right if flip else left))
        extents.append((bottom - top, left - right if flip else right - left))
    boxes = (torch.tensor(values, dtype=torch.float32) for values in (image_shapes, starts, extents))
    actual = 255 * resample_boxes(torch.from_numpy(pixels), *boxes, shape).permute(0, 2, 3, 1).numpy()
    assert np.abs(actual - expected).max() <= 1.05


def test_shifts_and_flips_at_stored_size_are_exact_with_edge_padding():
    record, splits = plan_run(sizes=(28,), epochs=8)
    observed_transforms = set()
    for batch in iterate_batches(record, splits):
        for image, index in zip(batch.groups[0], batch.dataset_indices, strict=True):
            padded = np.pad(splits.dataset.images.array[index, 0], 2, mode="edge")
            windows = np.lib.stride_tricks.sliding_window_view(padded, (28, 28))
            errors = np.abs(np.stack([windows, windows[..., ::-1]]) - 255 * image[0].numpy()).max(axis=(3, 4))
            assert errors.min() < 0.01
            observed_transforms.add(np.unravel_index(errors.argmin(), errors.shape))
    assert [len(set(values)) for values in zip(*observed_transforms, strict=True)] == [2, 5, 5]


@pytest.mark.parametrize(("image_count", "batch_size", "process_count"), [(96, 32, 1), (101, 16, 1), (101, 15, 2)])
def test_batch_size_is_constant_and_epoch_covers_every_image(image_count, batch_size, process_count):
    record, splits = plan_run(limit=image_count, batch_size=batch_size, recipe="classic")
    contexts = [replace(create_context(), processes=ProcessGroup(rank, process_count)) for rank in range(process_count)]
    indices = np.stack(
        [Sampler(splits, record, context).plan_epoch(1).table[..., DATASET_INDEX] for context in contexts]
    )
    assert set(indices.flat) == set(splits.get_indices(TRAIN))
    assert indices.shape[1] == -(-image_count // batch_size)
    assert indices.size - image_count < indices.shape[1] * process_count


def test_default_recipe_mixes_sizes_only_in_last_quarter():
    record, splits = plan_run(limit=600, batch_size=60, epochs=20)
    sampler = Sampler(splits, record, create_context())
    layouts = [layout for epoch in range(20) for layout in sampler.plan_epoch(epoch).layouts]
    assert (len(layouts), record.sizes, record.main_size) == (200, (28, 32, 40, 48, 56), 28)
    assert set(layouts[:150]) <= {(((size, size), 60),) for size in record.sizes}
    assert set(layouts[150:]) == {(((28, 28), 40), ((32, 32), 5), ((40, 40), 5), ((48, 48), 5), ((56, 56), 5))}


def test_batch_smaller_than_size_count_rotates_through_sizes():
    record, splits = plan_run(batch_size=4)
    layouts = Sampler(splits, change_recipe(record, mixed_phase=1.0), create_context()).plan_epoch(0).layouts
    assert {shape[0] for layout in layouts for shape, _ in layout} == set(record.sizes)


@pytest.fixture
def photo_plan(tmp_path):
    for index, shape in enumerate([(90, 120), (120, 90), (60, 60), (300, 320)] * 6):
        directory = tmp_path / "photos" / str(index % 3)
        directory.mkdir(parents=True, exist_ok=True)
        create_smooth_image(index, shape).convert("L" if index % 5 == 0 else "RGB").save(directory / f"{index}.png")
    return plan_run("torchvision:resnet18", "photos", random_weights=True, sizes=(30,), flip=True)


def test_random_crops_stay_in_bounds_and_respect_crop_area(photo_plan):
    record, splits = photo_plan
    table = np.concatenate([Sampler(splits, record, create_context()).plan_epoch(epoch).table for epoch in range(10)])
    edges = np.stack([table[..., BOX_START], table[..., BOX_START] + table[..., BOX_EXTENT]])
    assert 0 <= edges.min() <= edges.max() <= 1 + 1e-9
    signed_areas = table[..., BOX_EXTENT].prod(axis=-1)
    assert record.recipe.crop_area <= np.abs(signed_areas).min() < 0.75 < 0.95 < np.abs(signed_areas).max()
    assert (signed_areas < 0).mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("crop", [None, 1.0])
def test_unaugmented_batches_match_inference_preprocessing(photo_plan, crop):
    record, splits = photo_plan
    record = replace(
        change_recipe(record, crop_area=1.0, flip=False),
        preparation=replace(record.preparation, crop=crop, aspects=(1.0,)),
    )
    for batch in iterate_batches(record, splits):
        inference_images = splits.dataset.images.load_batch(
            batch.dataset_indices.numpy(), record.preparation, 30, (30, 30)
        )
        assert batch.labels.tolist() == splits.labels[batch.dataset_indices].tolist()
        assert np.abs(255 * batch.groups[0].numpy() - inference_images).mean() < 1


def test_prefetched_and_resident_images_give_identical_batches(photo_plan, monkeypatch):
    resident = [batch.groups[0] for batch in iterate_batches(*photo_plan)]
    monkeypatch.setattr(devices, "MAX_CPU_RESIDENT_BYTES", 0)
    prefetched = [batch.groups[0] for batch in iterate_batches(*photo_plan)]
    assert torch.equal(torch.cat(resident), torch.cat(prefetched))


def test_one_large_image_does_not_pad_all_others_to_its_size(tmp_path):
    write_class_directories(tmp_path / "data", {"red": 10, "blue": 10}, ((16, 16),) * 5 + ((300, 300),))
    record, splits = plan_run(dataset="data", sizes=(16,))
    images = ImageBuffer(splits.dataset.images, np.arange(20), record, 4, torch.device("cpu"))
    assert images.pixels.shape == (20, 3, 48, 48)
