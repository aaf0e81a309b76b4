import numpy as np
import pytest
from support import write_class_directories

from toolkit.data.sources import open_dataset
from toolkit.data.splits import split_dataset
from toolkit.evaluation.images import ImageSet
from toolkit.records.preprocessing import ASPECT_RATIOS, PreprocessingConfig


@pytest.mark.parametrize("worker_count", [1, 3])
def test_evaluate_preserves_image_order_across_shapes_and_workers(tmp_path, worker_count):
    write_class_directories(tmp_path / "data", {"red": 30, "blue": 30}, shapes=((40, 80), (80, 40), (50, 50)))
    images = ImageSet(split_dataset(open_dataset("data")), np.random.default_rng(0).permutation(60))
    preprocessing = PreprocessingConfig(3, aspects=ASPECT_RATIOS)

    def sum_pixels(batch):
        return batch.sum(axis=(1, 2, 3))

    expected = [images[index : index + 1].evaluate(sum_pixels, preprocessing, 200)[0] for index in range(60)]
    assert images.evaluate(sum_pixels, preprocessing, 200, worker_count).tolist() == expected
    assert len(set(expected)) > 50
