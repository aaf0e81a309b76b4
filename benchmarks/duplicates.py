"""Near-duplicate detection from pixels alone: recall on synthetic variants, false merges and CPU time.

"merged" counts the data set's images that join another image's group. Each variant's value is the fraction of source
images whose copies or frames all get one group. "merged by variants" counts the sources that only a variant links.
"""

import io
import time
from collections import defaultdict
from itertools import islice

import numpy as np
from common import parse_arguments, report_results
from PIL import Image

from toolkit.data.dataset import Dataset
from toolkit.data.decode import decode_image
from toolkit.data.duplicates import match_pixels, merge_groups
from toolkit.data.sources import open_dataset
from toolkit.data.store import ImageStore

SOURCE_COUNT = 200
CLIP_COUNT = 20
FRAME_COUNT = 24
args = parse_arguments(__doc__, datasets="sample", large="")
rng = np.random.default_rng(0)


def reencode(image, scale=1, quality=90):
    """The fingerprint of `image` after resizing by `scale` and JPEG compression at `quality`."""
    stream = io.BytesIO()
    image.resize([round(side * scale) for side in image.size]).save(stream, "JPEG", quality=quality)
    return ImageStore.from_array(decode_image(stream, None)[0][None]).fingerprints


def add_noise(image):
    pixels = np.asarray(image)
    return Image.fromarray((pixels + rng.normal(0, 2, pixels.shape)).round().clip(0, 255).astype(np.uint8))


def crop_frame(image, index):
    """Pan a window of 3/4 of the width across `image` in FRAME_COUNT steps."""
    left = image.width / 4 * index / FRAME_COUNT
    return image.resize(image.size, box=(left, 0, left + image.width * 3 / 4, image.height))


# For each variant: the number of source images, and a function from a source image to its variants' fingerprints.
VARIANTS = {
    "JPEG 70": (SOURCE_COUNT, lambda image: [reencode(image, 1, 70)]),
    "JPEG 30": (SOURCE_COUNT, lambda image: [reencode(image, 1, 30)]),
    "x2": (SOURCE_COUNT, lambda image: [reencode(image, 2, 95)]),
    "x0.75": (SOURCE_COUNT, lambda image: [reencode(image, 0.75, 90)]),
    "x0.5, JPEG 60": (SOURCE_COUNT, lambda image: [reencode(image, 0.5, 60)]),
    "mirrored or rotated": (SOURCE_COUNT, lambda image: [reencode(image.transpose(Image.Transpose(rng.integers(7))))]),
    "24 copies": (CLIP_COUNT, lambda image: [reencode(image, 1, 70 + index) for index in range(FRAME_COUNT)]),
    "fixed camera": (CLIP_COUNT, lambda image: [reencode(add_noise(image)) for _ in range(FRAME_COUNT)]),
    "panning": (CLIP_COUNT, lambda image: [reencode(crop_frame(image, index)) for index in range(FRAME_COUNT)]),
}


def find_groups(fingerprints, labels):
    matches = match_pixels(fingerprints)
    return merge_groups(matches.duplicate_groups, matches.find_scenes(labels))


def measure_merging(name, store: ImageStore, labels):
    start_time = time.process_time()
    merged_count = len(labels) - len(np.unique(find_groups(store.fingerprints, labels)))
    return {"data": name, "images": len(labels), "seconds": time.process_time() - start_time, "merged": merged_count}


def measure_variants(dataset: Dataset, merged_count):
    store = dataset.images
    image_count = len(dataset.labels)
    total_source_count = sum(count for count, _ in VARIANTS.values())
    shuffled_indices = iter(np.resize(rng.permutation(image_count), total_source_count))
    fingerprints = [store.fingerprints]
    source_indices = list(range(image_count))
    expected_groups = defaultdict(list)
    for name, (source_count, generate_fingerprints) in VARIANTS.items():
        for source_index in islice(shuffled_indices, source_count):
            pixels = store.get_image(source_index, store.max_decode_side)
            image = Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
            variants = generate_fingerprints(image)
            members = list(range(len(source_indices), len(source_indices) + len(variants)))
            if name != "panning":  # a crop is not a near-duplicate of the whole image
                members.append(source_index)
            expected_groups[name].append(members)
            fingerprints += variants
            source_indices += [source_index] * len(variants)
    groups = find_groups(np.concatenate(fingerprints), dataset.labels[source_indices])
    total_merged_count = image_count - len(np.unique(merge_groups(groups, np.array(source_indices))))
    row = {"merged by variants": max(0, total_merged_count - merged_count)}
    for name, member_lists in expected_groups.items():
        row[name] = float(np.mean([len(set(groups[members])) == 1 for members in member_lists]))
    return row


rows = []
for source in args.datasets.split(","):
    dataset = open_dataset(source)
    row = measure_merging(dataset.name, dataset.images, dataset.labels)
    rows.append(row | measure_variants(dataset, row["merged"]))
if args.large:
    dataset = open_dataset(args.large)
    shifted = [np.roll(dataset.images.array, (down, right), (2, 3)) for down in (-3, 0, 3) for right in (-3, 0, 3)]
    store = ImageStore.from_array(np.concatenate(shifted))
    rows.append(measure_merging("shifted nine ways", store, np.tile(dataset.labels, len(shifted))))
report_results(args, "copies", rows)
